//! How a partition's messages become done and get committed, with the state that each way needs.

use std::time::{Duration, Instant};

use super::txn_parts::TxnParts;
use super::unmarked::Unmarked;
use crate::kafka::client::position_resolver::LogPosition;
use crate::model::message::{LaneId, Offset};
use crate::model::time::broker_backoff;
use crate::processing::engine::offset_set::OffsetSet;
use crate::routing::handler::Scope;

pub(crate) enum CommitMode {
    /// A message is done when its handler succeeds.
    Auto,
    /// A message is done when it is marked. Until then a consumer may hold it in a buffer.
    Manual(ManualOffsets),
    /// A message is done when its job's transaction commits.
    Transactional(Transactions),
}

impl CommitMode {
    pub(crate) fn of(scope: &Scope) -> Self {
        match scope.transact {
            Some(_) => Self::Transactional(Transactions::default()),
            None if scope.route.manual_offsets => Self::Manual(ManualOffsets::default()),
            None => Self::Auto,
        }
    }

    #[inline]
    pub(crate) fn manual(&self) -> Option<&ManualOffsets> {
        if let Self::Manual(manual) = self { Some(manual) } else { None }
    }

    #[inline]
    pub(crate) fn transactions(&self) -> Option<&Transactions> {
        if let Self::Transactional(transactions) = self { Some(transactions) } else { None }
    }

    pub(crate) fn transactions_mut(&mut self) -> Option<&mut Transactions> {
        if let Self::Transactional(transactions) = self { Some(transactions) } else { None }
    }

    /// The lowest offset that is handled and not marked.
    pub(crate) fn lowest_unmarked(&self) -> Option<Offset> {
        self.manual()?.unmarked.iter().filter_map(Unmarked::lowest).min()
    }

    /// Marks what a lane's earlier jobs left unmarked, up to `until` or else all. Returns about how many that is.
    pub(crate) fn mark_buffered(&mut self, lane: LaneId, until: Option<Offset>) -> u64 {
        let Self::Manual(manual) = self else { return 0 };
        let Some(unmarked) = manual.unmarked.get_mut(lane.index()) else { return 0 };
        match until {
            Some(offset) => unmarked.mark(offset),
            None => unmarked.mark_all(),
        }
    }

    pub(crate) fn set_rewind_requested(&mut self, requested: bool) {
        if let Self::Manual(manual) = self {
            manual.rewind_requested = requested;
        }
    }

    /// The offsets that were dead-lettered or skipped, if a rewind could otherwise deliver them again.
    pub(crate) fn given_up(&mut self) -> Option<&mut OffsetSet> {
        if let Self::Manual(manual) = self { Some(&mut manual.given_up) } else { None }
    }

    /// Whether a transaction without a handler is open.
    pub(crate) fn has_standalone_txn(&self) -> bool {
        self.transactions().is_some_and(|transactions| transactions.parts.has_standalone())
    }

    /// Whether jobs have work in a transaction, or in one that has aborted and is yet to be taken back.
    pub(crate) fn has_uncommitted_jobs(&self) -> bool {
        self.transactions().is_some_and(|transactions| transactions.parts.has_jobs())
    }

    pub(crate) fn has_unknown_outcome(&self) -> bool {
        self.transactions().is_some_and(|transactions| transactions.unknown_outcome)
    }

    /// The highest offset that a job may have before a deferred seek.
    pub(crate) fn ceiling(&self) -> Option<Offset> {
        self.transactions()?.deferred_seek.map(|(after, _)| after)
    }

    /// The partition has moved. If only `to_commit`, to settle an unknown outcome, a deferred seek still stands.
    pub(crate) fn restart(&mut self, to_commit: bool) {
        match self {
            Self::Auto => {}
            Self::Manual(manual) => *manual = ManualOffsets::default(),
            Self::Transactional(transactions) => {
                transactions.unknown_outcome = false;
                transactions.deferred_seek.take_if(|_| !to_commit);
                transactions.alone.iter_mut().for_each(|alone| _ = alone.through.take_if(|_| !to_commit));
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct ManualOffsets {
    /// Indexed by lane.
    unmarked: Vec<Unmarked>,
    given_up: OffsetSet,
    /// The scheduler wants the buffers emptied. Unlike after a failure no buffer is in doubt, so a stop may skip that.
    rewind_requested: bool,
}

impl ManualOffsets {
    pub(crate) fn is_rewind_requested(&self) -> bool {
        self.rewind_requested
    }

    /// Records the offsets that a job handled, of which those from index `marked` on are not marked.
    pub(crate) fn buffer(&mut self, lane: LaneId, offsets: &[Offset], marked: usize) {
        self.unmarked.resize_with(self.unmarked.len().max(lane.index() + 1), Unmarked::default);
        self.unmarked[lane.index()].push(offsets, marked);
    }

    pub(crate) fn has_buffer(&self, lane: LaneId) -> bool {
        self.unmarked.get(lane.index()).and_then(Unmarked::lowest).is_some()
    }

    pub(crate) fn is_buffered(&self, lane: LaneId, offset: Offset) -> bool {
        let mut ranges = self.unmarked.get(lane.index()).into_iter().flat_map(Unmarked::ranges);
        ranges.any(|range| range.contains(&offset)) && !self.given_up.contains(offset)
    }

    /// Drops the buffers. Returns the part of `handled` that needn't be delivered again.
    pub(crate) fn rewind(&mut self, mut handled: OffsetSet) -> OffsetSet {
        self.unmarked.drain(..).for_each(|lane| lane.ranges().for_each(|range| handled.remove(range)));
        handled.extend(self.given_up.ranges());
        self.rewind_requested = false;
        handled
    }
}

/// All of the partition's commits travel in transactions, which commit one after the other. A plain commit beside
/// them could land late and undo one.
#[derive(Default)]
pub(crate) struct Transactions {
    pub(crate) parts: TxnParts,
    /// Records may have been committed. Nothing runs until the group's commit has been looked up.
    unknown_outcome: bool,
    /// A job's own seek, and the last message that the job had handled. Seeking before that is
    /// committed would abort those messages' records and then skip the messages.
    deferred_seek: Option<(Offset, LogPosition)>,
    /// When to retry a standalone commit, unless a job's transaction has carried it by then.
    retry_at: Option<Instant>,
    /// Consecutive standalone failures and unknown outcomes.
    failures: u32,
    alone: Option<Alone>,
}

/// A partition's jobs share no transaction until one of them commits after this time, and beyond this offset.
#[derive(Clone, Copy)]
struct Alone {
    until: Instant,
    through: Option<Offset>,
}

impl Transactions {
    pub(crate) fn may_share(&self) -> bool {
        self.alone.is_none() && self.deferred_seek.is_none() && !self.has_failed()
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.alone.is_some()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failures > 0
    }

    pub(crate) fn keep_alone(&mut self, until: Instant, through: Option<Offset>) {
        let alone = self.alone.get_or_insert(Alone { until, through });
        (alone.until, alone.through) = (alone.until.max(until), alone.through.max(through));
    }

    pub(crate) fn job_committed(&mut self, now: Instant, done_until: Offset) {
        self.alone.take_if(|alone| alone.until <= now && alone.through < Some(done_until));
    }

    pub(crate) fn defer_seek(&mut self, after: Offset, target: LogPosition) {
        self.deferred_seek = Some((after, target));
    }

    pub(crate) fn take_due_seek(&mut self, done_until: Offset) -> Option<LogPosition> {
        self.deferred_seek.take_if(|(after, _)| *after < done_until).map(|(_, target)| target)
    }

    pub(crate) fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    pub(crate) fn take_due_retry(&mut self, now: Instant) -> bool {
        self.retry_at.take_if(|at| *at <= now).is_some()
    }

    pub(crate) fn backoff(&self) -> Duration {
        broker_backoff(self.failures)
    }

    pub(crate) fn committed(&mut self) {
        (self.failures, self.retry_at) = (0, None);
    }

    /// Returns the number of consecutive failures.
    pub(crate) fn standalone_failed(&mut self, now: Instant) -> u32 {
        (self.retry_at, self.failures) = (Some(now + self.backoff()), self.failures.saturating_add(1));
        self.failures
    }

    pub(crate) fn set_unknown_outcome(&mut self) {
        (self.unknown_outcome, self.failures) = (true, self.failures.saturating_add(1));
    }
}
