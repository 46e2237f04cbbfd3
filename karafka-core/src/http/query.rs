//! Parses an operator's command from its name and its query string.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use humantime::{format_duration, format_rfc3339};
use jiff::Timestamp;

use super::api_error::ApiError;
use crate::model::message::{Offset, SeekTarget};
use crate::model::reply::Reply;
use crate::processing::operator::PartitionHandle;

pub(super) struct Command {
    /// What it does, for the log and the response.
    pub(super) text: String,
    pub(super) send_to: Box<dyn FnOnce(PartitionHandle) -> Reply + Send>,
}

impl Command {
    fn new(text: impl Into<String>, send_to: impl FnOnce(PartitionHandle) -> Reply + Send + 'static) -> Self {
        Self { text: text.into(), send_to: Box::new(send_to) }
    }

    pub(super) fn read(name: &str, query: Vec<(String, String)>) -> Result<Self, ApiError> {
        let given = |allowed: &[&str]| Parameters::new(name, &query, allowed);
        let command = match name {
            "pause" => match given(&["for"])?.get("for").map(duration).transpose()? {
                Some(time) => Self::new(format!("pause for {}", format_duration(time)), move |at| at.pause_for(time)),
                None => Self::new("pause", |at| at.pause()),
            },
            "resume" => given(&[]).map(|_| Self::new("resume", |at| at.resume()))?,
            "retry" => match given(&["waiting"])?.get("waiting") {
                None | Some("false") => Self::new("retry now", |at| at.retry_now()),
                Some("true") => Self::new("retry now, waiting messages too", |at| at.retry_all_now()),
                Some(text) => {
                    return Err(ApiError::bad_request(format!("`waiting` must be true or false, not {text:?}")));
                }
            },
            "seek" => {
                let (target, place) = given(&["offset", "to", "time"])?.target()?;
                Self::new(format!("seek to {place}"), move |at| at.seek(target))
            }
            "skip" => {
                let offset = given(&["offset"])?.offset()?;
                Self::new(format!("skip offset {offset}"), move |at| at.skip(offset))
            }
            "dead-letter" => {
                let offset = given(&["offset"])?.offset()?;
                Self::new(format!("dead-letter offset {offset}"), move |at| at.dead_letter(offset))
            }
            _ => {
                let error = format!("unknown command {name:?}; use pause, resume, retry, seek, skip or dead-letter");
                return Err(ApiError::new(StatusCode::NOT_FOUND, "unknown_command", error));
            }
        };
        let Some((_, group)) = query.into_iter().find(|(name, _)| name == "consumer_group") else { return Ok(command) };
        Ok(Self::new(format!("{} in group {group:?}", command.text), move |at| (command.send_to)(at.in_group(&group))))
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

    fn offset(&self) -> Result<Offset, ApiError> {
        let text =
            self.get("offset").ok_or_else(|| ApiError::bad_request("an offset is required, as in ?offset=42"))?;
        let offset = text.parse::<i64>().ok().filter(|number| *number >= 0).map(Offset::new);
        offset.ok_or_else(|| ApiError::bad_request(format!("offset must be a number from 0, not {text:?}")))
    }

    /// Where to seek, and that in words.
    fn target(&self) -> Result<(SeekTarget, String), ApiError> {
        match (self.get("offset"), self.get("to"), self.get("time")) {
            (Some(_), None, None) => self.offset().map(|at| (SeekTarget::Offset(at), format!("offset {at}"))),
            (None, Some("start"), None) => Ok((SeekTarget::Start, "the start".into())),
            (None, Some("end"), None) => Ok((SeekTarget::End, "the end".into())),
            (None, Some(text), None) => Err(ApiError::bad_request(format!("`to` must be start or end, not {text:?}"))),
            (None, None, Some(text)) => time(text).map(|at| (SeekTarget::Time(at), format_rfc3339(at).to_string())),
            _ => Err(ApiError::bad_request("seek takes exactly one of offset, to and time")),
        }
    }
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
