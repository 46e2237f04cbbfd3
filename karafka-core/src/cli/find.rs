//! `find`: a route's messages, and what became of them.

use std::time::SystemTime;

use clap::{Args, value_parser};
use serde_json::json;
use tokio::sync::{Notify, watch};

use super::console::{Console, or_dash};
use super::error::{CliError, Exit};
use super::loaded_app::LoadedApp;
use super::operate::{KeyChoice, RouteChoice};
use super::selection::Selection;
use crate::app::Signals;
use crate::console::input;
use crate::console::scan::{DEFAULT_DEPTH, GREATEST_DEPTH, Progress};
use crate::console::search::{DEFAULT_LIMIT, Fate, Findings, Found, GREATEST_LIMIT, Query};
use crate::fleet::values::{Time, shortened};
use crate::model::message::Offset;
use crate::replay::Observer;

/// The most characters of a key, an error or a payload that the table shows.
const WIDEST_CELL: usize = 100;

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    route: RouteChoice,
    #[command(flatten)]
    key: KeyChoice,
    /// Only with this header, or with this value of it
    #[arg(long, value_name = "NAME[=VALUE]")]
    header: Option<String>,
    /// Only with this text in the key, a header's value or the payload
    #[arg(long, value_name = "TEXT")]
    text: Option<String>,
    /// Only from this time on, such as 2025-03-01T14:30:00Z or '90m ago'
    #[arg(long, value_name = "TIME", value_parser = input::moment)]
    since: Option<SystemTime>,
    /// Only from before this time
    #[arg(long, value_name = "TIME", value_parser = input::moment)]
    until: Option<SystemTime>,
    /// Only in this partition
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Only at this offset
    #[arg(long, value_name = "N", value_parser = input::offset)]
    offset: Option<Offset>,
    /// Show the newest so many
    #[arg(long, value_name = "N", default_value_t = DEFAULT_LIMIT as u16, value_parser = value_parser!(u16).range(1..=GREATEST_LIMIT as i64))]
    limit: u16,
    /// Read the newest so many offsets of each topic
    #[arg(long, value_name = "N", default_value_t = DEFAULT_DEPTH, value_parser = value_parser!(u64).range(1..=GREATEST_DEPTH))]
    depth: u64,
}

fn row(Found { message, fate }: &Found) -> [String; 5] {
    let error = |error: &Option<String>| shortened(error.as_deref().unwrap_or_default(), WIDEST_CELL);
    let fate = match fate {
        Fate::Waiting => "waiting".into(),
        Fate::Handled => "handled".into(),
        Fate::Skipped { skip } => format!("skipped by {} at {}: {}", skip.by, skip.time, skip.command),
        Fate::Deferred { until, .. } if *until > Time::now() => format!("deferred until {until}"),
        Fate::Deferred { .. } => "deferred, and due or behind an earlier message of its key".into(),
        Fate::DeadLettered { letter } => format!("dead-lettered: {}", error(&letter.error)),
        Fate::Replayed { letter } => format!("replayed, after: {}", error(&letter.error)),
        Fate::Unknown => "not known".into(),
    };
    let payload =
        message.decoded.as_ref().map(ToString::to_string).or(message.payload.as_ref().map(ToString::to_string));
    let cell = |text: Option<String>| or_dash(text.map(|text| shortened(&text, WIDEST_CELL)));
    let (place, key) =
        (format!("{}@{}", message.partition, message.offset), message.key.as_ref().map(ToString::to_string));
    [place, or_dash(message.time), cell(key), fate, cell(payload)]
}

pub(super) async fn run(arguments: Arguments, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let Arguments { route, key, header, text, since, until, partition, offset, limit, depth } = arguments;
    let (route, key, partition, limit) = (route.name(), key.bytes(), partition.map(Into::into), limit.into());
    let query = Query { route, partition, offset, key, header, text, since, until, limit, depth };
    Selection::in_one_group(&session.app, &[query.route.topic.to_string()], query.route.consumer_group.as_deref())?;

    let ((updates, mut latest), fleet, cancelled) =
        (watch::channel(Findings::default()), session.console(), Notify::new());
    let progress = async {
        while latest.changed().await.is_ok() {
            if let Progress { reading: Some(topic), read, total, .. } = &latest.borrow().progress {
                console.progress(format_args!("reading {topic}: {read} of {total} offsets"));
            }
        }
    };
    tokio::select! {
        outcome = fleet.find(&query, &updates) => outcome?,
        () = progress => {}
        () = Signals::listen(false)?.forward(|| cancelled.notify_one(), || {}) => {}
        () = cancelled.notified() => {}
    }

    let findings = updates.borrow();
    match findings.messages.as_slice() {
        [] => console.say(format_args!("None of the {} messages that were read matches.", findings.progress.scanned)),
        found => console.table(&["MESSAGE", "TIME", "KEY", "FATE", "PAYLOAD"], found.iter().map(row)),
    }
    console.json(json!(*findings));
    if findings.messages.iter().any(|found| matches!(found.fate, Fate::Handled)) {
        console.note(
            "\"handled\" means that a commit covers it. One that its route filtered out or skipped looks the same.",
        );
    }
    if findings.has_more {
        console.note("Older messages match too. Raise --limit, or add conditions.");
    }
    let cancelled = (!findings.progress.is_done).then(|| "A signal stopped the search.".to_owned());
    let lines = Vec::from_iter(findings.progress.notes.iter().map(|note| format!("warning: {note}")).chain(cancelled));
    if lines.is_empty() { Ok(()) } else { Err(CliError::of_lines(Exit::Incomplete, lines)) }
}
