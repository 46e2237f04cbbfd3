//! `dlq list`.

use std::collections::BTreeSet;
use std::time::SystemTime;

use clap::Args;
use serde::Serialize;

use super::Printer;
use super::criteria::Criteria;
use crate::cli::console::{Console, or_dash};
use crate::cli::error::CliError;
use crate::cli::loaded_app::LoadedApp;
use crate::model::message::{Message, Offset, TopicPartition};
use crate::producer::dead_letter::{DeadLetter, ParseError};
use crate::replay::{DlqRoute, Observer, Progress, Scan, watermarks};

/// The most characters of a key, an error or a payload that the table shows.
const WIDEST_CELL: usize = 100;

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    /// Show at most this many letters
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    limit: u64,
    /// Leave out the letters that have been replayed
    #[arg(long)]
    pending: bool,
    /// Show payloads too
    #[arg(long)]
    payloads: bool,
    #[command(flatten)]
    criteria: Criteria,
}

#[derive(Serialize)]
struct Report<'a> {
    letters: &'a [Row],
    has_more: bool,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    partition: TopicPartition,
    offset: Offset,
    time: Option<String>,
    source: Option<Origin>,
    attempts: Option<u32>,
    error: Option<String>,
    /// `None` if no route of this app sent it, or the progress can't be read.
    replayed: Option<bool>,
    unreadable: Option<String>,
    key: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<Option<Bytes>>,
}

#[derive(Serialize)]
struct Origin {
    #[serde(flatten)]
    partition: TopicPartition,
    offset: Offset,
    time: Option<String>,
    consumer_group: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Bytes {
    Text(String),
    Binary { hex: String },
}

impl Bytes {
    fn of(bytes: &[u8]) -> Self {
        let binary = |_| Self::Binary { hex: bytes.iter().map(|byte| format!("{byte:02x}")).collect() };
        std::str::from_utf8(bytes).map_or_else(binary, |text| Self::Text(text.to_owned()))
    }

    fn cell(&self) -> String {
        match self {
            Self::Text(text) => cut(text),
            Self::Binary { hex } => format!("0x{}", cut(hex)),
        }
    }
}

impl Row {
    fn new(message: &Message, letter: Result<DeadLetter, ParseError>, replayed: Option<bool>, payloads: bool) -> Self {
        let (unreadable, letter) = (letter.as_ref().err().map(ToString::to_string), letter.ok());
        Self {
            partition: message.topic_partition().clone(),
            offset: message.offset(),
            time: message.timestamp().and_then(utc),
            source: letter.as_ref().map(|DeadLetter { original, consumer_group, .. }| Origin {
                partition: original.topic_partition().clone(),
                offset: original.offset(),
                time: original.timestamp().and_then(utc),
                consumer_group: consumer_group.clone(),
            }),
            attempts: letter.as_ref().and_then(|letter| letter.attempts),
            error: letter.and_then(|letter| letter.error),
            replayed,
            unreadable,
            key: message.key().map(Bytes::of),
            payload: payloads.then(|| message.payload().map(Bytes::of)),
        }
    }

    fn cells(&self) -> [String; 8] {
        let (source, unreadable) = (self.source.as_ref(), self.unreadable.as_ref());
        [
            format!("{}@{}", self.partition, self.offset),
            or_dash(self.time.as_ref()),
            or_dash(source.map(|source| format!("{}@{}", source.partition, source.offset))),
            or_dash(source.map(|source| cut(&source.consumer_group))),
            or_dash(self.attempts),
            or_dash(self.replayed.map(|replayed| if replayed { "yes" } else { "no" })),
            or_dash(self.key.as_ref().map(Bytes::cell)),
            or_dash(unreadable.map(|error| format!("(unreadable: {error})")).or(self.error.as_deref().map(cut))),
        ]
    }
}

pub(super) async fn run(arguments: Arguments, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let (rows, has_more) = find(&arguments, session, &mut Printer::new(console)).await?;
    if rows.is_empty() {
        console.say("There are no such dead letters.");
    } else if arguments.payloads {
        let with_payload = |row: &Row| {
            let [a, b, c, d, e, f, g, h] = row.cells();
            [a, b, c, d, e, f, g, h, or_dash(row.payload.iter().flatten().map(Bytes::cell).next())]
        };
        let header = ["LETTER", "TIME", "SOURCE", "GROUP", "ATTEMPTS", "REPLAYED", "KEY", "ERROR", "PAYLOAD"];
        console.table(header, rows.iter().map(with_payload));
    } else {
        let header = ["LETTER", "TIME", "SOURCE", "GROUP", "ATTEMPTS", "REPLAYED", "KEY", "ERROR"];
        console.table(header, rows.iter().map(Row::cells));
    }
    console.json(&Report { letters: &rows, has_more });
    if has_more {
        console.note(format_args!("There are more than these {}. Raise --limit, or add conditions.", rows.len()));
    }
    Ok(())
}

/// The rows, and whether the limit left some out.
async fn find(
    arguments: &Arguments,
    session: &LoadedApp,
    printer: &mut Printer<'_, '_>,
) -> Result<(Vec<Row>, bool), CliError> {
    let routes = arguments.criteria.routes(session)?;
    let (mut reader, mut rows) = (super::reader(session).build()?, Vec::new());
    for queue in routes.iter().map(|route| &route.queue).collect::<BTreeSet<_>>() {
        let (logs, mut progresses) = (watermarks(&reader, queue).await.map_err(CliError::failed)?, Vec::new());
        for route in routes.iter().filter(|route| route.queue == *queue) {
            let client = super::reader(session).for_group(route.progress_group(), None)?;
            match Progress::load(client, route, &logs, printer).await {
                Ok(progress) => progresses.push((route, progress)),
                Err(error) if arguments.pending => return Err(CliError::failed(error)),
                // A principal that may read the topic but not the progress group still gets the list.
                Err(error) => printer.warn(error.to_string()),
            }
        }
        let mut scan = Scan::new(&mut reader, logs);
        while let Some(message) = scan.next(printer).await.map_err(CliError::failed)? {
            printer.scanned(&message);
            let letter = DeadLetter::read(&message);
            let sent = |route: &DlqRoute| letter.as_ref().is_ok_and(|letter| route.sent(letter));
            let progress = progresses.iter().find(|(route, _)| sent(route));
            let replayed = progress.map(|(_, progress)| progress.is_done(message.topic_partition(), message.offset()));
            let is_chosen = (!arguments.criteria.names_routes() || routes.iter().any(sent))
                && arguments.criteria.matches(&message, letter.as_ref().ok());
            if !is_chosen || arguments.pending && replayed == Some(true) {
                continue;
            } else if rows.len() as u64 == arguments.limit {
                return Ok((rows, true));
            }
            rows.push(Row::new(&message, letter, replayed, arguments.payloads));
        }
    }
    Ok((rows, false))
}

fn utc(time: SystemTime) -> Option<String> {
    jiff::Timestamp::try_from(time).ok().map(|time| format!("{time:.3}"))
}

fn cut(text: &str) -> String {
    text.char_indices().nth(WIDEST_CELL).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
