//! What a strategy uses to put a job together, within the route's limits.

use std::fmt;

use super::offset_queue::OffsetQueue;
use crate::model::failure::Failure;
use crate::model::message::{LaneId, Message, Offset};
use crate::model::time::Now;
use crate::routing::coordinator::Coordinator;
use crate::routing::handler::Scope;
use crate::telemetry::events::Source;

/// What became of a message that was offered to a [`Planner`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Offered {
    /// It is in the job.
    Taken,
    /// It is done already, or deferred. Forget it.
    Done,
    /// It waits for a backoff or for the dead letter topic, until it is
    /// [released](crate::routing::extension::Coordinate::released).
    Held,
    /// It can't be in this job, which is full, or may not start with it during a stop or while a
    /// filter allows nothing. Offer it again for a later one.
    Refused,
}

/// The engine's side of a [`Planner`], whose methods of the same names have the documentation.
pub(crate) trait BuildJob {
    fn is_free(&self, lane: LaneId) -> bool;
    fn is_ripe(&mut self, first: Offset) -> bool;
    fn add(&mut self, offset: Offset) -> Offered;
    fn reserve(&mut self, messages: usize);
    fn is_full(&self) -> bool;
    fn taken(&self) -> &[Offset];
    fn lowest_unmarked(&self) -> Option<Offset>;
    fn rewind(&mut self) -> bool;
    fn message(&self, offset: Offset) -> Option<&Message>;
    fn done_until(&self) -> Offset;
    fn is_probe(&self) -> bool;

    /// Takes as many of the `count` consecutive offsets from `first` on as need no look of their own, and says how many.
    fn add_run(&mut self, first: Offset, count: usize) -> usize;

    /// Moves messages from the front of `queue` into the job, in one virtual call. Returns the
    /// message that stopped it, if that one is held.
    fn add_from(&mut self, queue: &mut OffsetQueue) -> Option<Offset> {
        self.reserve(queue.len());
        while let Some((first, count)) = queue.front_run() {
            let taken = if count > 1 { self.add_run(first, count) } else { 0 };
            match if taken > 0 { Offered::Taken } else { self.add(first) } {
                Offered::Taken | Offered::Done => queue.advance(taken.max(1)),
                offered => return (offered == Offered::Held).then_some(first),
            }
        }
        None
    }
}

/// Puts one job together for a [`Coordinate`](super::Coordinate).
pub struct Planner<'a> {
    pub(crate) job: &'a mut dyn BuildJob,
    pub(crate) scope: &'a Scope,
    pub(crate) now: Now,
    pub(crate) source: &'a Source,
}

impl Planner<'_> {
    /// Whether a lane can have a job. One that is running a hook can't.
    #[inline]
    pub fn is_free(&self, lane: LaneId) -> bool {
        self.job.is_free(lane)
    }

    /// Whether `count` waiting messages, the oldest at `first`, should start now under the route's
    /// `min_messages`. If not, the scheduler is asked again when they have waited long enough.
    pub fn is_ripe(&mut self, first: Offset, count: usize) -> bool {
        count >= self.min_messages() || self.job.is_ripe(first)
    }

    /// Offers a message for the job. The job gets its messages in offset order, in whatever order
    /// they are offered.
    #[inline]
    pub fn add(&mut self, offset: Offset) -> Offered {
        self.job.add(offset)
    }

    /// Allocates room for about this many messages at once.
    pub fn reserve(&mut self, messages: usize) {
        self.job.reserve(messages);
    }

    /// Whether the job has as many messages as it may.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.job.is_full()
    }

    /// Whether the job is to find out if an outage is over. Offer a message that is unlike the last ones that failed.
    pub fn is_probe(&self) -> bool {
        self.job.is_probe()
    }

    /// The messages taken so far, in the order that they were offered.
    pub fn taken(&self) -> &[Offset] {
        self.job.taken()
    }

    /// The partition's running jobs and their results.
    pub fn coordinator(&self) -> CoordinatorView<'_> {
        CoordinatorView(&self.scope.coordinator)
    }

    /// Whether the route's handler takes one message at a time.
    pub fn is_per_message(&self) -> bool {
        self.scope.route.handler.is_per_message()
    }

    /// Whether [`Plan::shed_after`](super::Plan::shed_after) has an effect on this route.
    pub fn can_shed(&self) -> bool {
        self.scope.route.handler.can_shed() && !self.has_manual_offsets()
    }

    /// Whether only marks count as done, so that a lane's consumer may keep messages in a buffer.
    pub fn has_manual_offsets(&self) -> bool {
        self.scope.route.manual_offsets
    }

    /// With manual offsets, the lowest offset that some lane has handled and not marked.
    pub fn lowest_unmarked(&self) -> Option<Offset> {
        self.job.lowest_unmarked()
    }

    /// Empties every consumer's buffer, which must happen before a key changes lanes. Once no job
    /// runs, the instances are dropped, the scheduler is [cleared](super::Coordinate::clear), and
    /// the unmarked messages are admitted again. Nothing more can be added until then.
    ///
    /// Returns false, and does nothing, if nothing is unmarked or the partition is being given up.
    /// A rewind that is still waiting when a stop or a revocation begins is cancelled.
    pub fn rewind(&mut self) -> bool {
        self.job.rewind()
    }

    /// The concurrency that an operator has set for the running route, in place of
    /// [the strategy's](super::Strategy::concurrency). The framework enforces it. A strategy needs it only to use more lanes.
    #[inline]
    pub fn operator_concurrency(&self) -> Option<usize> {
        self.scope.limits.concurrency()
    }

    /// The route's `min_messages`.
    pub fn min_messages(&self) -> usize {
        self.scope.route.min_messages
    }

    /// The route's `max_messages`.
    pub fn max_messages(&self) -> usize {
        self.scope.route.max_messages
    }

    /// A message that isn't done.
    pub fn message(&self, offset: Offset) -> Option<&Message> {
        self.job.message(offset)
    }

    /// The first offset that hasn't been handled or given up on.
    pub fn done_until(&self) -> Offset {
        self.job.done_until()
    }

    /// The time. Use it in place of the system's clocks.
    pub fn now(&self) -> Now {
        self.now
    }

    /// For reporting errors.
    pub fn source(&self) -> &Source {
        self.source
    }
}

impl fmt::Debug for Planner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Planner").field("partition", self.scope).field("taken", &self.taken()).finish_non_exhaustive()
    }
}

/// The partition's [`Coordinator`] as a strategy sees it. It is read-only, so that a strategy can't move an offset.
#[derive(Clone, Copy, Debug)]
pub struct CoordinatorView<'a>(&'a Coordinator);

impl CoordinatorView<'_> {
    /// See [`Coordinator::running_jobs`].
    pub fn running_jobs(self) -> usize {
        self.0.running_jobs()
    }

    /// See [`Coordinator::has_failed`].
    pub fn has_failed(self) -> bool {
        self.0.has_failed()
    }

    /// See [`Coordinator::has_succeeded`].
    pub fn has_succeeded(self) -> bool {
        self.0.has_succeeded()
    }

    /// See [`Coordinator::result`].
    pub fn result(self, lane: LaneId) -> Option<Result<(), Failure>> {
        self.0.result(lane)
    }

    /// See [`Coordinator::seek_offset`].
    pub fn seek_offset(self) -> Option<Offset> {
        self.0.seek_offset()
    }

    /// See [`Coordinator::is_manual_seek`].
    pub fn is_manual_seek(self) -> bool {
        self.0.is_manual_seek()
    }
}
