//! Replays dead letters through their route's handler: [`Plan::make`] chooses them, and [`run`] handles them.
//!
//! Nothing here prints, parses arguments or listens for signals. The caller supplies an [`Observer`] and a [`Stop`].

mod jobs;
mod plan;
mod progress;
mod retries;
mod run;
mod scan;
mod stop;

use std::fmt;
use std::sync::Arc;

pub(crate) use plan::{Counts, Plan, Request};
pub(crate) use progress::Progress;
pub(crate) use run::{Options, run};
pub(crate) use scan::{Ranges, Scan, watermarks};
pub(crate) use stop::Stop;

use crate::kafka::reader::ReadError;
use crate::model::error::KafkaError;
use crate::model::failure::Failure;
use crate::model::message::{Message, Topic};
use crate::model::subscription::SubscriptionGroup;
use crate::producer::dead_letter::DeadLetter;
use crate::routing::RouteSpec;

/// Hears how a replay is going.
pub(crate) trait Observer: Send {
    fn warn(&mut self, warning: String);

    /// Called for every message, so most lines should be dropped unformatted.
    fn progress(&mut self, line: fmt::Arguments<'_>);

    /// Called after each dead letter.
    fn replayed(&mut self, route: &Topic, Counts { replayed, to_replay, requeued, .. }: &Counts) {
        self.progress(format_args!("{route}: {replayed} of {to_replay} replayed, {requeued} requeued"));
    }

    fn scanned(&mut self, message: &Message) {
        self.progress(format_args!("reading {} at offset {}", message.topic_partition(), message.offset()));
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReplayError {
    #[error(transparent)]
    Kafka(#[from] KafkaError),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(
        "another replay of {topic} is running, as a member of group {group}; nothing was replayed, so try again when it has ended"
    )]
    AlreadyRunning { topic: Topic, group: String },
    #[error("{0} is paused; resume it, or replay with --despite-pauses (despite_pauses=true over HTTP)")]
    Paused(String),
    #[error("{letter} failed again: {failure}")]
    FailedAgain { letter: String, failure: Failure },
    /// A fatal failure, which requeueing doesn't get past.
    #[error("{0}")]
    Fatal(String),
}

/// Says which pause holds a dead letter's message, if any does.
pub(crate) type Pauses<'a> = &'a (dyn Fn(&DlqRoute, &Message) -> Option<String> + Sync);

/// A route that has a dead letter queue.
pub(crate) struct DlqRoute {
    pub(crate) group: Arc<SubscriptionGroup>,
    pub(crate) spec: Arc<RouteSpec>,
    pub(crate) queue: Topic,
}

impl DlqRoute {
    pub(crate) fn new((group, spec): (&SubscriptionGroup, &RouteSpec)) -> Option<Self> {
        let queue = spec.give_up()?.topic.clone()?;
        Some(Self { group: Arc::new(group.clone()), spec: Arc::new(spec.clone()), queue })
    }

    /// Whether the dead letter came from this route. Several routes may share a dead letter topic.
    pub(crate) fn sent(&self, letter: &DeadLetter) -> bool {
        (letter.partition.topic(), &*letter.consumer_group) == (&self.queue, self.group.consumer_group())
            && self.spec.takes_topic(letter.original.topic())
    }

    /// The consumer group whose commits store the route's [`Progress`]. The name is a stored format.
    pub(crate) fn progress_group(&self) -> String {
        format!("{}.replay.{}", self.group.consumer_group(), self.spec.topic)
    }
}

/// Such as "1 letter" or "2 letters".
pub(crate) fn letters(count: u64) -> String {
    format!("{count} letter{}", if count == 1 { "" } else { "s" })
}
