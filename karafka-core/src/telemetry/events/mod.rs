//! What the framework tells observers. Every error, from whichever part, is an [`Event::Error`].

mod error;
mod logger;
mod observe;
mod source;
pub(crate) mod text;
mod throttle;

use std::time::Duration;

use serde::Serialize;

pub use error::{ErrorEvent, ErrorKind};
pub(crate) use observe::OnEvent;
pub use observe::{DecorateStatistics, Observe};
pub use source::Source;
pub(crate) use source::{Monitor, OffsetQuery};
pub(crate) use text::one_line;

use crate::model::failure::Failure;
use crate::model::message::{Commit, LaneId, Message, Offset, Topic, TopicPartition};
use crate::model::statistics::Statistics;
use crate::model::time::Now;
use crate::telemetry::status::OutageStatus;

/// Something that happened. Match with `..`, as variants and fields may be added.
///
/// ```
/// use karafka_core::{App, Event};
///
/// let app = App::builder("shop").on_event(|event| {
///     if let Event::Revoked { partitions, lost: true, .. } = event {
///         eprintln!("lost {partitions:?}");
///     }
/// });
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Event<'a> {
    /// The group gave this member partitions. The list may be empty.
    #[non_exhaustive]
    Assigned { partitions: &'a [TopicPartition] },
    /// Partitions are gone. If `lost`, the group took them without waiting for a last commit.
    #[non_exhaustive]
    Revoked { partitions: &'a [TopicPartition], lost: bool },
    /// A partition is no longer being fetched, so librdkafka's end offset for it is frozen. The event is repeated,
    /// without a resume in between, when the reason changes.
    #[non_exhaustive]
    Paused { partition: &'a TopicPartition, reason: PauseReason, now: Now },
    /// A partition is being fetched again.
    #[non_exhaustive]
    Resumed { partition: &'a TopicPartition },
    /// A partition's position was set to `offset`.
    #[non_exhaustive]
    Positioned { partition: &'a TopicPartition, offset: Offset, cause: PositionCause },
    /// A lane was given messages.
    #[non_exhaustive]
    JobStarted { partition: &'a TopicPartition, lane: LaneId, messages: &'a [Message], attempt: u32 },
    /// A lane has handled these messages. With manual offsets they may be `unmarked`, and then aren't done yet. A
    /// running job's progress is read at each commit.
    #[non_exhaustive]
    Handled { partition: &'a TopicPartition, lane: LaneId, offsets: &'a [Offset], unmarked: bool },
    /// A lane's job ended, having dealt with `handled` of its messages. In a transaction that goes on, they are
    /// [`Handled`](Self::Handled) only when it commits.
    #[non_exhaustive]
    JobEnded {
        partition: &'a TopicPartition,
        lane: LaneId,
        handled: usize,
        elapsed: Duration,
        failure: Option<&'a Failure>,
    },
    /// The dead letter topic acknowledged a message.
    #[non_exhaustive]
    DeadLettered { partition: &'a TopicPartition, offset: Offset, topic: &'a Topic },
    /// A message from the partition is stored in the deferral topic, so the commit may pass it.
    #[non_exhaustive]
    Deferred { partition: &'a TopicPartition, offset: Offset },
    /// A route's outage goes on. It comes every minute, after the [error](ErrorKind::OUTAGE) that began it.
    #[non_exhaustive]
    OutageContinues { outage: &'a OutageStatus },
    /// A route's outage is over. `route` is its topic, or its name if it has a pattern.
    #[non_exhaustive]
    OutageEnded { route: &'a Topic, lasted: Duration },
    /// A message was dropped: by a filter if `filtered`, or else by a skip rule or an operator.
    #[non_exhaustive]
    Skipped { partition: &'a TopicPartition, offset: Offset, filtered: bool },
    /// The broker acknowledged a commit.
    #[non_exhaustive]
    Committed { partition: &'a TopicPartition, commit: &'a Commit },
    /// New statistics, with the decorators' changes.
    #[non_exhaustive]
    Statistics { statistics: &'a Statistics, now: Now },
    /// The client's event queue was polled. A running app does so about every 100 ms, which makes this the clock for an
    /// observer's periodic work.
    #[non_exhaustive]
    EventsPolled { now: Now },
    /// The client was closed and forgot its pauses. It has a new name when it reconnects.
    Reset,
    /// The subscription group entered a phase.
    #[non_exhaustive]
    PhaseChanged { phase: Phase },
    /// Something went wrong. Most errors are transient, and the framework retries.
    Error(&'a ErrorEvent),
}

/// Why a partition's position was set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PositionCause {
    /// An assignment begins at the group's commit.
    Commit,
    /// An assignment begins where the route's `start_from` says.
    StartFrom,
    /// An assignment begins at the route's initial offset, as the group has no commit.
    InitialOffset,
    /// A handler, a filter or an operator asked for it.
    Seek,
    /// The offset to read was not in the log.
    OutOfRange,
    /// With manual offsets, a failure or a collapse of its lanes rewinds the partition to the lowest unmarked offset.
    Rewind,
}

/// Why a partition isn't being fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PauseReason {
    /// A handler, an operator or a [`Client`](crate::Client)'s caller asked for it.
    User,
    /// A message waits for a retry, and the ones behind it fill the partition's share of memory.
    Backoff,
    /// A filter holds the partition, and the waiting messages fill its share of memory.
    Filter,
    /// The handler is slower than the broker, and the partition's share of memory is full.
    Backpressure,
}

/// An app's lifecycle phase. It only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Consuming.
    Running,
    /// Finishing the jobs that are running, to stay in the group without working.
    Quieting,
    /// In the group, with nothing running and everything committed.
    Quiet,
    /// Finishing, committing and leaving the group.
    Stopping,
    /// Out of the group.
    Stopped,
}
