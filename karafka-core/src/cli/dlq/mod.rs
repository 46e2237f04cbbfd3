//! `dlq list` and `dlq replay`.

mod criteria;
mod list;
mod replay;

use clap::Subcommand;

use super::console::Console;
use super::error::CliError;
use super::loaded_app::LoadedApp;
use crate::console::for_one_request;
use crate::kafka::reader::ReaderBuilder;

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
    let reader = for_one_request(session.app.dead_letter_reader());
    session.timeout.into_iter().fold(reader, ReaderBuilder::timeout)
}
