//! `dlq list`.

use std::collections::BTreeSet;
use std::time::SystemTime;

use clap::Args;
use serde_json::{Value, json};

use super::criteria::Criteria;
use crate::cli::console::{Console, or_dash};
use crate::cli::error::CliError;
use crate::cli::loaded_app::LoadedApp;
use crate::console::messages::Decoder;
use crate::fleet::values::{Bytes, shortened};
use crate::model::message::Message;
use crate::producer::dead_letter::{DeadLetter, ParseError};
use crate::replay::{DlqRoute, Observer, Progress, Scan, watermarks};

/// The most characters of a key, an error or a payload that the table shows.
const WIDEST_CELL: usize = 100;
const HEADER: [&str; 9] = ["LETTER", "TIME", "SOURCE", "GROUP", "ATTEMPTS", "REPLAYED", "KEY", "ERROR", "PAYLOAD"];

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    /// Show at most this many dead letters
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    limit: u64,
    /// Leave out the dead letters that have been replayed
    #[arg(long)]
    pending: bool,
    /// Show payloads too, decoded through the schema registry if there is one
    #[arg(long)]
    payloads: bool,
    #[command(flatten)]
    criteria: Criteria,
}

/// A message of a dead letter topic, for the table and for `--json`.
struct Row {
    cells: [String; HEADER.len()],
    json: Value,
}

impl Row {
    /// `replayed` is `None` if no route of this app sent the dead letter, or the progress can't be read.
    fn new(message: &Message, letter: Result<DeadLetter, ParseError>, replayed: Option<bool>, payloads: bool) -> Self {
        let (unreadable, letter) = (letter.as_ref().err().map(ToString::to_string), letter.as_ref().ok());
        let (attempts, error) = (letter.and_then(|it| it.attempts), letter.and_then(|it| it.error.as_deref()));
        let payload = message.payload().filter(|_| payloads);
        let place = |message: &Message| format!("{}@{}", message.topic_partition(), message.offset());
        let cells = [
            place(message),
            or_dash(message.timestamp().and_then(utc)),
            or_dash(letter.map(|letter| place(&letter.original))),
            or_dash(letter.map(|letter| cut(&letter.consumer_group))),
            or_dash(attempts),
            or_dash(replayed.map(|replayed| if replayed { "yes" } else { "no" })),
            or_dash(message.key().map(bytes_cell)),
            or_dash(unreadable.as_ref().map(|error| format!("(unreadable: {error})")).or(error.map(cut))),
            or_dash(payload.map(bytes_cell)),
        ];
        let source = letter.map(|letter| located(&letter.original, json!({ "consumer_group": letter.consumer_group })));
        let mut details = json!({
            "source": source,
            "attempts": attempts,
            "error": error,
            "replayed": replayed,
            "unreadable": unreadable,
            "key": message.key().map(Bytes::from),
        });
        if payloads {
            details["payload"] = json!(payload.map(Bytes::from));
        }
        Self { cells, json: located(message, details) }
    }

    fn with_decoded(mut self, payload: Value) -> Self {
        self.cells[HEADER.len() - 1] = cut(&payload.to_string());
        self.json["decoded"] = payload;
        self
    }
}

/// Adds to a JSON object where and when the message was written.
fn located(message: &Message, mut object: Value) -> Value {
    object["topic"] = json!(message.topic());
    object["partition"] = json!(message.partition());
    object["offset"] = json!(message.offset());
    object["time"] = json!(message.timestamp().and_then(utc));
    object
}

fn bytes_cell(bytes: &[u8]) -> String {
    cut(&Bytes::from(bytes).to_string())
}

pub(super) async fn run(arguments: Arguments, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let (rows, has_more) = find(&arguments, session, console).await?;
    let columns = HEADER.len() - usize::from(!arguments.payloads);
    if rows.is_empty() {
        console.say("There are no such dead letters.");
    } else {
        console.table(&HEADER[..columns], rows.iter().map(|row| &row.cells[..columns]));
    }
    console.json(json!({ "letters": Vec::from_iter(rows.iter().map(|row| &row.json)), "has_more": has_more }));
    if has_more {
        console.note(format_args!("There are more than these {}. Raise --limit, or add conditions.", rows.len()));
    }
    Ok(())
}

/// The rows, and whether the limit left some out.
async fn find(
    arguments: &Arguments,
    session: &LoadedApp,
    console: &mut Console<'_>,
) -> Result<(Vec<Row>, bool), CliError> {
    let (routes, filter) = (arguments.criteria.routes(session)?, arguments.criteria.filter());
    let (mut reader, mut rows) = (super::reader(session).build()?, Vec::new());
    let mut decoder = if arguments.payloads { Decoder::of(&session.app)? } else { Decoder::default() };
    for queue in routes.iter().map(|route| &route.queue).collect::<BTreeSet<_>>() {
        let (logs, mut progresses) = (watermarks(&reader, queue).await.map_err(CliError::failed)?, Vec::new());
        for route in routes.iter().filter(|route| route.queue == *queue) {
            let client = super::reader(session).for_group(route.progress_group(), None)?;
            match Progress::load(client, route, &logs, console).await {
                Ok(progress) => progresses.push((route, progress)),
                Err(error) if arguments.pending => return Err(CliError::failed(error)),
                // A principal that may read the topic but not the progress group still gets the list.
                Err(error) => console.warn(error.to_string()),
            }
        }
        let mut scan = Scan::new(&mut reader, logs);
        while let Some(message) = scan.next(console).await.map_err(CliError::failed)? {
            console.scanned(&message);
            let letter = DeadLetter::read(&message);
            let sent = |route: &DlqRoute| letter.as_ref().is_ok_and(|letter| route.sent(letter));
            let progress = progresses.iter().find(|(route, _)| sent(route));
            let replayed = progress.map(|(_, progress)| progress.is_done(message.topic_partition(), message.offset()));
            let is_chosen = (!arguments.criteria.names_routes() || routes.iter().any(sent))
                && filter.matches(&message, letter.as_ref().ok());
            if !is_chosen || arguments.pending && replayed == Some(true) {
                continue;
            } else if rows.len() as u64 == arguments.limit {
                return Ok((rows, true));
            }
            let row = Row::new(&message, letter, replayed, arguments.payloads);
            rows.push(decoder.decode(&message).await.into_iter().fold(row, Row::with_decoded));
            decoder.warning.take().into_iter().for_each(|warning| console.warn(warning));
        }
    }
    Ok((rows, false))
}

fn utc(time: SystemTime) -> Option<String> {
    jiff::Timestamp::try_from(time).ok().map(|time| format!("{time:.3}"))
}

fn cut(text: &str) -> String {
    shortened(text, WIDEST_CELL)
}
