//! Choosing which jobs start, and what follows a failure.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::{Planner, Setting};
use crate::model::error::InvalidSetting;
use crate::model::failure::Failure;
use crate::model::message::{LaneId, Message, Offset, TopicPartition};
use crate::telemetry::events::Source;

/// A route's way of working through its partitions.
pub trait Strategy: Send + Sync + 'static {
    /// Called for each assignment of each partition.
    fn coordinate(&self, partition: &TopicPartition) -> Box<dyn Coordinate>;

    /// What `build()` should refuse: the strategy's own settings, and combinations with the route's.
    fn check(&self, route: &RouteOutline) -> Vec<InvalidSetting> {
        let _ = route;
        Vec::new()
    }

    /// What an operator may change. Default: nothing.
    fn settings(&self) -> Vec<Setting<'_, dyn Strategy>> {
        Vec::new()
    }

    /// The most jobs that the route may run at once in this process, shared fairly among its partitions.
    fn concurrency(&self) -> Option<usize> {
        None
    }

    /// How many bytes of a commit's metadata may describe the offsets that are done beyond it, for
    /// the next owner to leave out. While they fit, a stop closes no holes. It has no effect with
    /// manual offsets. Default: none.
    fn done_offsets_limit(&self) -> usize {
        0
    }

    /// Whether messages with the same [`key_of`](Coordinate::key_of) always finish in offset order. If the done offsets
    /// then don't fit, a commit names the keys that wait instead. A route that defers needs this to be true. Default:
    /// no.
    fn orders_by_key(&self) -> bool {
        false
    }

    /// The key by which a message keeps its order, if it has one. A deferred message holds up the later ones with the
    /// same key. It must not panic. Default: the message's own.
    fn ordering_key<'a>(&self, message: &'a Message) -> Option<Cow<'a, [u8]>> {
        message.key().map(Cow::Borrowed)
    }
}

/// What a [`Strategy`] may need to know about its route.
#[derive(Clone, Copy, Debug)]
pub struct RouteOutline {
    pub(crate) manual_offsets: bool,
    pub(crate) per_message: bool,
}

impl RouteOutline {
    /// Whether only marks count as done.
    pub fn has_manual_offsets(&self) -> bool {
        self.manual_offsets
    }

    /// Whether the handler takes one message at a time.
    pub fn is_per_message(&self) -> bool {
        self.per_message
    }
}

/// Schedules one partition's messages.
///
/// It deals in offsets. The framework keeps the messages, the ledger, the attempts and every timer,
/// so the worst that a faulty implementation can do is stall or reorder a partition.
///
/// [`LaneQueues`](super::LaneQueues) does the bookkeeping for lanes that are queues.
///
/// # Limits
/// The app stops if an implementation plans an offset that was never admitted or is running, a job without messages, or
/// a job on a lane that isn't free.
///
/// Under manual offsets, a lane's consumer may still buffer what it has handled. So move a key to another lane only
/// while [`Planner::lowest_unmarked`] is `None`, which [`Planner::rewind`] brings about.
pub trait Coordinate: Send + 'static {
    /// New messages, in offset order, that have passed the filters. On a route that defers, a message that is due may
    /// have a lower offset than those before it, though not than those of its key that can still run.
    fn admit(&mut self, messages: &[Message], source: &Source);

    /// Puts one job together with [`Planner::add`], and names its lane. It is called until it
    /// returns `None`, which it must do only if it added nothing.
    fn next_job(&mut self, planner: &mut Planner<'_>) -> Option<Plan>;

    /// A job that it planned has ended, or has [shed](Plan::shed_after) all but one message.
    fn job_ended(&mut self, end: &JobEnd<'_>);

    /// A held message is held no more: its backoff is over, or it is done. The offset may be one
    /// that the implementation doesn't know.
    fn released(&mut self, offset: Offset);

    /// Everything admitted is void, and nothing more is heard of jobs that are still running.
    fn clear(&mut self, why: Cleared);

    /// Whether a job could start if only more messages came. The partition may then use more
    /// than its share of the memory budget.
    fn wants_more(&self) -> bool;

    /// Whether it has a message that could start, though others are held. Status then expects an outage's next probe
    /// before any backoff ends. Default: no.
    fn has_ready_keys(&self) -> bool {
        false
    }

    /// The key by which a message keeps its order, which status shows for one that holds the commit
    /// back. Default: its own.
    fn key_of(&self, message: &Message) -> Option<Vec<u8>> {
        message.key().map(<[u8]>::to_vec)
    }

    /// State for handlers, which they reach with [`Context::extension`](crate::Context::extension).
    fn shared(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        None
    }
}

/// Why a [`Coordinate`] is cleared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cleared {
    /// The partition goes on from another offset.
    Seek,
    /// The unfinished messages will be fetched and admitted again. No job is running.
    Refetch,
}

/// The lane of a planned job, and what may follow if it fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Plan {
    pub(crate) lane: LaneId,
    pub(crate) may_give_up: bool,
    pub(crate) isolates: bool,
    pub(crate) sheds_after: Option<Duration>,
}

impl Plan {
    /// A job on a lane that is [free](Planner::is_free).
    pub fn on(lane: LaneId) -> Self {
        Self { lane, may_give_up: true, isolates: false, sheds_after: None }
    }

    /// A failure of this job only leads to a retry: no dead letter, and no skip.
    pub fn retry_only(self) -> Self {
        Self { may_give_up: false, ..self }
    }

    /// If this job fails without naming a culprit, it is narrowed down at once, so that the other
    /// messages wait for no backoff.
    pub fn isolate_failures(self) -> Self {
        Self { isolates: true, ..self }
    }

    /// If an async per-message handler waits for `timeout` on one message, the job gives back its
    /// later ones and goes on with that one alone. So unrelated messages can share a job, and a
    /// slow one delays the others only that long. With zero, any wait at all counts.
    pub fn shed_after(self, timeout: Duration) -> Self {
        Self { sheds_after: Some(timeout), ..self }
    }
}

/// How a job ended.
#[derive(Clone, Copy, Debug)]
pub struct JobEnd<'a> {
    pub(crate) lane: LaneId,
    pub(crate) unfinished: &'a [Offset],
    pub(crate) held: Option<Offset>,
    pub(crate) failure: Option<&'a Failure>,
    pub(crate) still_running: Option<Offset>,
    pub(crate) elapsed: Duration,
    pub(crate) busy_for: Option<Duration>,
}

impl<'a> JobEnd<'a> {
    pub(crate) fn new(lane: LaneId, unfinished: &'a [Offset], elapsed: Duration) -> Self {
        Self { lane, unfinished, held: None, failure: None, still_running: None, elapsed, busy_for: None }
    }

    /// Its lane.
    pub fn lane(&self) -> LaneId {
        self.lane
    }

    /// The messages that must be planned again, in offset order.
    pub fn unfinished(&self) -> &[Offset] {
        self.unfinished
    }

    /// The message that now waits for a backoff or for the dead letter topic, until it is
    /// [released](Coordinate::released).
    pub fn held(&self) -> Option<Offset> {
        self.held
    }

    /// If the job has only [shed](Plan::shed_after) its later messages: the one that it goes on
    /// with. Those before it are done, and the job's real end follows.
    pub fn still_running(&self) -> Option<Offset> {
        self.still_running
    }

    /// The time since it was planned.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// How long an async per-message handler took over the job, if it succeeded and never waited.
    pub fn busy_for(&self) -> Option<Duration> {
        self.busy_for
    }

    /// Its failure.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure
    }
}
