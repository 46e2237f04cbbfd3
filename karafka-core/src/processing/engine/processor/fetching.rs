//! Messages on their way in: into the ledger, through the filters and to the scheduler, within the memory budget.

use std::time::Duration;

use super::{PartitionProcessor, WorkKind};
use crate::model::error::KafkaError;
use crate::model::failure::Failure;
use crate::model::message::Offset;
use crate::model::protocol::Drained;
use crate::processing::engine::backpressure::{Demand, Flow};
use crate::processing::engine::env::Env;
use crate::processing::engine::offset_set::OffsetSet;
use crate::processing::engine::partition::{
    commit_mode::CommitMode, deferrals::Deferrals, filters::Sifted, ledger::Ledger, metadata::ScanResult,
};
use crate::routing::extension::{Cleared, FilterContext};
use crate::telemetry::events::{ErrorKind, Event, PauseReason, PositionCause};

/// A partition whose other keys could run stays evicted for this long at most, however long its own messages wait.
const LONGEST_EVICTION: Duration = Duration::from_secs(10);

impl PartitionProcessor {
    pub(crate) fn drained(&mut self, drained: Drained, env: &mut Env) {
        self.stalls.drained(&drained);
        if self.metadata.scan_position().is_some() {
            return self.scan_waiting_keys(&drained, env);
        }
        drained.epochs.iter().for_each(|(first, epoch)| self.enter_epoch(*first, Some(*epoch), env));
        let before = self.ledger.frontier();
        let new = self.ledger.push(drained.messages, env.instant());
        if let Some(last) = new.last() {
            self.ages.fetched(last);
            self.hooks.set_at_end(false);
            if self.filters.is_empty() {
                self.scheduler.call(|scheduler| scheduler.admit(new, &env.source));
            }
            let count = new.len();
            self.meters().fetched(count, self.ledger.newest_size());
        }
        if let Some(end) = drained.end {
            // librdkafka's batch call swallows transaction markers, so only the end offset shows that they were passed.
            // The end offset counts as done once every message before it is done.
            self.ledger.advance(end);
            self.ages.saw_end(end, self.ledger.frontier(), env.now.wall());
            self.hooks.set_at_end(true);
            self.log_end.set(self.ledger.frontier(), env.instant());
            self.crashes.reached_end(end);
            // Offsets beyond the end are done. Fetching after them makes the leader say whether they were truncated.
            if self.ledger.skip_done() {
                self.cursor.set_moved();
            }
        } else if self.ledger.frontier() > before {
            self.log_end.fetched_until(self.ledger.frontier());
        }
        self.thin_ages();
        if self.ledger.frontier() > before {
            self.stalls.set_bad_batch(None);
            self.forget_vanished(before);
        }
        if drained.out_of_range {
            self.find_log_bounds(drained.divergence, env);
        }
    }

    fn scan_waiting_keys(&mut self, drained: &Drained, env: &Env) {
        let offset = self.ledger.frontier();
        match self.metadata.scan(drained, self.cursor.epoch(), &mut self.scheduler) {
            ScanResult::Continues => return,
            ScanResult::Done(done) => self.ledger = Ledger::new(offset, done),
            ScanResult::Mismatch => {
                let cause = "the commit lists waiting keys, but the key function or the log has changed since";
                env.report(
                    self.error_at(ErrorKind::METADATA, cause, offset),
                    "whatever was done beyond this offset comes again",
                );
            }
        }
        self.cursor.set_moved();
    }

    /// The client retries an unreadable record batch by itself.
    pub(crate) fn met_bad_batch(&mut self, error: &KafkaError, env: &Env) {
        if self.stalls.set_bad_batch(Some(error)) {
            env.source.report(self.error_at(ErrorKind::STUCK, error.clone(), self.ledger.frontier()));
        }
    }

    /// Forgets failed messages that compaction or retention removed before they were fetched again.
    pub(super) fn forget_vanished(&mut self, from: Offset) {
        for offset in self.retries.within(from..self.ledger.frontier().max(from)) {
            if self.ledger.find(offset).is_none() {
                self.forget_retry(offset);
            }
        }
    }

    /// The next offset to fetch.
    pub(super) fn fetch_position(&self) -> Offset {
        self.metadata.scan_position().unwrap_or(self.ledger.frontier())
    }

    /// What the partition needs from the client and from the memory budget.
    pub(crate) fn demand(&mut self, env: &Env) -> Demand {
        let (pause, now, is_idle) =
            (self.coordinator().pause_tracker(), env.instant(), self.coordinator().running_jobs() == 0);
        let backing_off = self.retries.deadline().is_some() || pause.is_backing_off(now);
        let reason = if pause.is_manual(now) {
            PauseReason::User
        } else if self.filters.is_blocking() {
            PauseReason::Filter
        } else if backing_off && is_idle {
            PauseReason::Backoff
        } else {
            PauseReason::Backpressure
        };
        let flow = if !self.position.is_known() || self.position.is_anchoring() || self.handover.is_some() {
            Flow::Off
        } else if pause.expiry(now).is_some() || self.cursor.is_evicted() {
            Flow::Paused
        } else {
            Flow::On
        };
        let can_work = flow == Flow::On
            && !self.scheduler.waits_for_slot()
            && !self.filters_have_enough()
            && self.may_start(WorkKind::Job, env);
        let only_waits = pause.is_manual(now) || backing_off || self.filters.blocks_for_long(self.ledger.done_until());
        let is_deferring = self.deferrals.as_ref().is_some_and(Deferrals::holds_messages);
        let is_uncommitted = self.mode.has_uncommitted_jobs();
        let uncommitted = if is_uncommitted { self.ledger.lent_bytes() } else { 0 };
        let two_jobs = self.scope.route.max_bytes.saturating_mul(2).saturating_add(uncommitted);
        Demand {
            flow,
            reason,
            from: self.fetch_position(),
            epoch: self.cursor.epoch(),
            moved: self.cursor.take_moved(),
            may_drain: !self.position.is_moving() && !self.awaits_rewind() && !self.ledger.has_recalled_ahead(),
            held: self.held_bytes(),
            wanted: if can_work && self.scheduler.wants_more() { usize::MAX } else { two_jobs },
            evictable: only_waits && is_idle && !self.filters.wants_seek() && !is_deferring && !is_uncommitted,
        }
    }

    /// Frees the partition's messages, which it fetches again when its wait is over. No job may be running.
    pub(crate) fn evict(&mut self, env: &Env) {
        // Describing the commit indexes the messages' keys, which later commits may need.
        self.describe(env.routes[self.route].metadata_limit, env);
        let (from, could_go_on) = (self.ledger.done_until(), !self.scheduler.is_blocked());
        self.refetch(from, self.handled_from(from));
        self.cursor.evict(could_go_on.then(|| env.instant() + LONGEST_EVICTION));
        self.filters.waits().messages_evicted();
    }

    /// With manual offsets, whether a failure or the scheduler needs every consumer's buffer emptied.
    pub(super) fn awaits_rewind(&self) -> bool {
        self.mode.manual().is_some_and(|manual| self.coordinator().has_failed() || manual.is_rewind_requested())
    }

    /// Once nothing runs, goes back to the lowest unmarked offset. Consumers are recreated, so
    /// that no buffer gets a message twice.
    pub(super) fn rewind_if_due(&mut self, env: &Env) {
        let (Some(manual), coordinator) = (self.mode.manual(), self.coordinator()) else { return };
        let is_due =
            if coordinator.has_succeeded() { manual.is_rewind_requested() } else { coordinator.running_jobs() == 0 };
        if !is_due || self.lanes.running_hooks() > 0 || self.handover.is_some() {
            return;
        }
        let done_until = self.done_until();
        coordinator.mark(done_until);
        coordinator.retry();
        // A log truncation can take back offsets that were marked.
        let from = coordinator.seek_offset().map_or(done_until, |offset| offset.min(done_until));
        let handled = self.handled_from(from);
        let CommitMode::Manual(manual) = &mut self.mode else { return };
        let done = manual.rewind(handled);
        self.lanes.restart(true);
        self.scope.next_generation();
        self.refetch(from, done);
        env.source.emit(Event::Positioned { partition: self.partition(), offset: from, cause: PositionCause::Rewind });
    }

    pub(super) fn handled_from(&self, from: Offset) -> OffsetSet {
        let mut handled = OffsetSet::default();
        handled.extend(self.ledger.done_ranges(from));
        handled
    }

    fn refetch(&mut self, from: Offset, done: OffsetSet) {
        self.remember_age(self.ledger.done_until());
        self.ledger = Ledger::new(from, done);
        self.deferrals.iter_mut().for_each(Deferrals::reset);
        self.filters.restart_at(from);
        self.cursor.set_moved();
        self.hooks.set_at_end(false);
        self.scheduler.call(|scheduler| scheduler.clear(Cleared::Refetch));
        self.forget_retries(..self.done_until());
    }

    /// Runs up to a job's worth of messages through the filters. Returns whether any passed or was dropped.
    pub(super) fn filter(&mut self, env: &mut Env) -> bool {
        if self.filters.is_empty() {
            return false;
        }
        // An operator may have skipped the message that a filter holds.
        if self.filters.waits().held_message().is_some_and(|offset| self.ledger.is_done(offset)) {
            self.filters.waits().end_hold();
        }
        if self.filters.is_blocking() || !(self.scheduler.batch_deadline().is_some() || self.scheduler.wants_more()) {
            return false;
        }
        let (cx, cursor) = (FilterContext { scope: &self.scope, now: env.now }, self.filters.cursor());
        // During a handover, a hole may have been fetched again and need filtering again.
        let (ceiling, none_pending) = (self.handover_ceiling(), self.ledger.done_until() >= cursor);
        let messages = self.ledger.unfinished_from(cursor).take(self.scope.route.max_messages);
        let messages = messages.take_while(|message| ceiling.is_none_or(|top| message.offset() <= top));
        let sifted = Failure::catch(|| self.filters.sift(messages, none_pending, &cx));
        let Sifted { passed, dropped } = sifted.map_err(|panic| self.scheduler.fail(panic)).unwrap_or_default();
        self.metadata.finished_out_of_order(dropped.last().copied());
        self.count_as_dropped(&dropped, env);
        if !passed.is_empty() {
            self.scheduler.call(|scheduler| scheduler.admit(&passed, &env.source));
        }
        !passed.is_empty() || !dropped.is_empty()
    }

    pub(super) fn count_as_dropped(&mut self, offsets: &[Offset], env: &Env) {
        for &offset in offsets {
            self.finish(offset);
            env.source.emit(Event::Skipped { partition: self.partition(), offset, filtered: true });
        }
        if !offsets.is_empty() {
            self.meters().filtered(offsets.len());
        }
    }

    pub(super) fn expire_filter_waits(&mut self, env: &Env) {
        let cx = FilterContext { scope: &self.scope, now: env.now };
        if !self.filters.is_empty()
            && let Err(panic) = Failure::catch(|| self.filters.expire(self.cursor.is_evicted(), &cx))
        {
            self.scheduler.fail(panic);
        }
    }

    /// Whether more messages would only wait for the filters.
    fn filters_have_enough(&self) -> bool {
        !self.filters.is_empty()
            && (self.filters.is_blocking() || self.ledger.unfinished_from(self.filters.cursor()).next().is_some())
    }
}
