//! Parses an operator's command from its name and its query string.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use jiff::Timestamp;

use super::api_error::ApiError;
use crate::model::message::{Offset, SeekTarget};
use crate::model::reply::Reply;
use crate::processing::operator::PartitionHandle;

/// A command, and the consumer group that it is for.
pub(super) struct Command {
    action: Action,
    group: Option<String>,
}

enum Action {
    Pause(Option<Duration>),
    Resume,
    Retry,
    Seek(SeekTarget),
    Skip(Offset),
    DeadLetter(Offset),
}

impl Command {
    pub(super) fn read(command: &str, query: Vec<(String, String)>) -> Result<Self, ApiError> {
        let given = |allowed: &[&str]| Parameters::new(command, &query, allowed);
        let action = match command {
            "pause" => Action::Pause(given(&["for"])?.get("for").map(duration).transpose()?),
            "resume" => given(&[]).map(|_| Action::Resume)?,
            "retry" => given(&[]).map(|_| Action::Retry)?,
            "seek" => Action::Seek(given(&["offset", "to", "time"])?.target()?),
            "skip" => Action::Skip(given(&["offset"])?.required_offset()?),
            "dead-letter" => Action::DeadLetter(given(&["offset"])?.required_offset()?),
            _ => {
                let error = format!("unknown command {command:?}; use pause, resume, retry, seek, skip or dead-letter");
                return Err(ApiError::new(StatusCode::NOT_FOUND, "unknown_command", error));
            }
        };
        Ok(Self { action, group: query.into_iter().find(|(name, _)| name == "consumer_group").map(|(_, group)| group) })
    }

    pub(super) fn send_to(&self, mut partition: PartitionHandle) -> Reply {
        if let Some(group) = &self.group {
            partition = partition.in_group(group);
        }
        match self.action {
            Action::Pause(None) => partition.pause(),
            Action::Pause(Some(duration)) => partition.pause_for(duration),
            Action::Resume => partition.resume(),
            Action::Retry => partition.retry_now(),
            Action::Seek(target) => partition.seek(target),
            Action::Skip(offset) => partition.skip(offset),
            Action::DeadLetter(offset) => partition.dead_letter(offset),
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.action {
            Action::Pause(None) => f.write_str("pause"),
            Action::Pause(Some(duration)) => write!(f, "pause for {}", humantime::format_duration(duration)),
            Action::Resume => f.write_str("resume"),
            Action::Retry => f.write_str("retry now"),
            Action::Seek(SeekTarget::Offset(offset)) => write!(f, "seek to offset {offset}"),
            Action::Seek(SeekTarget::Start) => f.write_str("seek to the start"),
            Action::Seek(SeekTarget::End) => f.write_str("seek to the end"),
            Action::Seek(SeekTarget::Time(time)) => write!(f, "seek to {}", humantime::format_rfc3339(time)),
            Action::Skip(offset) => write!(f, "skip offset {offset}"),
            Action::DeadLetter(offset) => write!(f, "dead-letter offset {offset}"),
        }?;
        self.group.iter().try_for_each(|group| write!(f, " in group {group:?}"))
    }
}

/// Query parameters that are all known and not repeated. Ignoring a mistyped one could widen a command's effect.
struct Parameters<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Parameters<'a> {
    fn new(command: &str, query: &'a [(String, String)], allowed: &[&str]) -> Result<Self, ApiError> {
        let (allowed, mut values) = ([allowed, &["consumer_group"]].concat(), BTreeMap::new());
        for (name, value) in query {
            let flaw = if !allowed.contains(&name.as_str()) {
                format!("{command} has no parameter {name:?}; it takes {}", allowed.join(", "))
            } else if value.is_empty() {
                format!("the parameter {name} has no value")
            } else if values.insert(name.as_str(), value.as_str()).is_some() {
                format!("the parameter {name} is given twice")
            } else {
                continue;
            };
            return Err(ApiError::bad_request(flaw));
        }
        Ok(Self(values))
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).copied()
    }

    fn required_offset(&self) -> Result<Offset, ApiError> {
        offset(self.get("offset").ok_or_else(|| ApiError::bad_request("an offset is required, as in ?offset=42"))?)
    }

    fn target(&self) -> Result<SeekTarget, ApiError> {
        match (self.get("offset"), self.get("to"), self.get("time")) {
            (Some(text), None, None) => offset(text).map(SeekTarget::Offset),
            (None, Some("start"), None) => Ok(SeekTarget::Start),
            (None, Some("end"), None) => Ok(SeekTarget::End),
            (None, Some(text), None) => Err(ApiError::bad_request(format!("`to` must be start or end, not {text:?}"))),
            (None, None, Some(text)) => time(text).map(SeekTarget::Time),
            _ => Err(ApiError::bad_request("seek takes exactly one of offset, to and time")),
        }
    }
}

fn offset(text: &str) -> Result<Offset, ApiError> {
    let number = text.parse::<i64>().ok().filter(|number| *number >= 0);
    number
        .map(Offset::new)
        .ok_or_else(|| ApiError::bad_request(format!("offset must be a number from 0, not {text:?}")))
}

fn duration(text: &str) -> Result<Duration, ApiError> {
    let duration = humantime::parse_duration(text).ok().filter(|duration| !duration.is_zero());
    let error = || format!("the pause length must be above zero and have a unit, such as 90s or 15m, not {text:?}");
    duration.ok_or_else(|| ApiError::bad_request(error()))
}

fn time(text: &str) -> Result<SystemTime, ApiError> {
    // In a query string `+` means a space, and users rarely escape the one before a UTC offset.
    let unescaped = || text.rsplit_once(' ').and_then(|(clock, zone)| format!("{clock}+{zone}").parse().ok());
    let time = text.parse::<Timestamp>().ok().or_else(unescaped).filter(|time| *time >= Timestamp::UNIX_EPOCH);
    let error = || format!("the time must be from 1970 on and have a zone, as in 2026-03-01T02:30:00Z, not {text:?}");
    time.and_then(|time| time.try_into().ok()).ok_or_else(|| ApiError::bad_request(error()))
}
