//! `dlq list` and `dlq replay`.

mod criteria;
mod list;
mod replay;

use std::fmt::Arguments;
use std::time::{Duration, Instant};

use clap::Subcommand;

use super::console::Console;
use super::error::CliError;
use super::loaded_app::LoadedApp;
use crate::kafka::reader::ReaderBuilder;
use crate::model::message::Message;
use crate::replay::{Counts, DlqRoute, Observer, ReplayError};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show the dead letters: where each came from, when, and why
    List(list::Arguments),
    /// Put dead letters through their route's handler again
    Replay(replay::Arguments),
}

pub(super) async fn run(command: Command, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    match command {
        Command::List(arguments) => list::run(arguments, session, console).await,
        Command::Replay(arguments) => replay::run(arguments, session, console).await,
    }
}

fn reader(session: &LoadedApp) -> ReaderBuilder {
    // Partitions are read one after the other, and each waits for the last fetch of the one before.
    let reader = session.app.dead_letter_reader().memory_budget(16 << 20).kafka("fetch.wait.max.ms", 10);
    session.timeout.into_iter().fold(reader, ReaderBuilder::timeout)
}

/// Prints warnings, and now and then a line of progress, on standard error.
struct Printer<'a, 'c> {
    console: &'a mut Console<'c>,
    last_progress: Instant,
}

impl<'a, 'c> Printer<'a, 'c> {
    fn new(console: &'a mut Console<'c>) -> Self {
        Self { console, last_progress: Instant::now() }
    }

    fn progress(&mut self, line: Arguments<'_>) {
        if self.last_progress.elapsed() >= PROGRESS_INTERVAL {
            self.last_progress = Instant::now();
            self.console.note(line);
        }
    }
}

impl Observer for Printer<'_, '_> {
    fn warn(&mut self, warning: String) {
        self.console.note(format_args!("warning: {warning}"));
    }

    fn scanned(&mut self, message: &Message) {
        self.progress(format_args!("reading {} at offset {}", message.topic_partition(), message.offset()));
    }

    fn advanced(&mut self, route: &DlqRoute, Counts { replayed, to_replay, requeued, .. }: &Counts) {
        self.progress(format_args!("{}: {replayed} of {to_replay} replayed, {requeued} requeued", route.spec.topic));
    }
}

impl From<ReplayError> for CliError {
    fn from(error: ReplayError) -> Self {
        let advice = "The next replay begins with it. --requeue-failed puts it back at the end, and goes on.";
        let mut fault = Self::failed(&error);
        fault.lines.extend(matches!(error, ReplayError::FailedAgain { .. }).then(|| advice.into()));
        fault
    }
}
