//! `dlq list` and `dlq replay`.

mod criteria;
mod jobs;
mod list;
mod lock;
mod plan;
mod progress;
mod replay;
mod run;
mod scan;
mod stop;

use std::sync::Arc;

use clap::Subcommand;

use super::console::Console;
use super::fault::Fault;
use super::selection::Placed;
use super::session::Session;
use crate::dead_letter::DeadLetter;
use crate::error::KafkaError;
use crate::message::Topic;
use crate::reader::{GroupClient, ReaderBuilder};
use crate::routing::RouteSpec;
use crate::subscription::SubscriptionGroup;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show the dead letters: where each came from, when, and why
    List(list::Arguments),
    /// Put dead letters through their route's handler again
    Replay(replay::Arguments),
}

pub(super) async fn run(command: Command, session: &Session, console: &mut Console<'_>) -> Result<(), Fault> {
    match command {
        Command::List(arguments) => list::run(arguments, session, console).await,
        Command::Replay(arguments) => replay::run(arguments, session, console).await,
    }
}

/// A route that has a dead letter queue.
struct Sender {
    group: Arc<SubscriptionGroup>,
    route: Arc<RouteSpec>,
    queue: Topic,
}

impl Sender {
    fn new((group, route): Placed<'_>) -> Option<Self> {
        let queue = route.give_up()?.topic.clone()?;
        Some(Self { group: Arc::new(group.clone()), route: Arc::new(route.clone()), queue })
    }

    fn sent(&self, letter: &DeadLetter) -> bool {
        (letter.partition.topic(), &*letter.consumer_group) == (&self.queue, self.group.consumer_group())
            && self.route.takes_topic(letter.original.topic())
    }

    /// The group whose commits say which of its letters have been replayed. The name is a stored format.
    fn progress_group(&self) -> String {
        format!("{}.replay.{}", self.group.consumer_group(), self.route.topic)
    }

    /// A client that reads its progress, and disturbs no replay.
    fn onlooker(&self, session: &Session) -> Result<GroupClient, Fault> {
        Ok(reader(session).for_group(self.progress_group(), None)?)
    }
}

fn reader(session: &Session) -> ReaderBuilder {
    // Partitions are read one after the other, and each waits for the last fetch of the one before.
    let reader = session.app.dead_letter_reader().memory_budget(16 << 20).kafka("fetch.wait.max.ms", 10);
    session.timeout.into_iter().fold(reader, ReaderBuilder::timeout)
}

impl From<KafkaError> for Fault {
    fn from(error: KafkaError) -> Self {
        Self::failed(error)
    }
}
