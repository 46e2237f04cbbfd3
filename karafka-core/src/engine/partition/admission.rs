//! Messages on their way in: into the ledger and to the scheduler, within the memory budget.

use super::Owned;
use crate::engine::env::Env;
use crate::engine::intake::{Demand, Flow};
use crate::engine::ledger::Ledger;
use crate::engine::offset_set::OffsetSet;
use crate::error::ErrorCode;
use crate::events::{Event, PauseReason, PositionCause};
use crate::extension::Cleared;
use crate::message::Offset;
use crate::protocol::Drained;

impl Owned {
    pub(in crate::engine) fn drained(&mut self, drained: Drained, env: &mut Env) {
        if !drained.messages.is_empty() || drained.end.is_some() || drained.failure.is_some() {
            self.stalls.fetch_error =
                drained.failure.clone().filter(|error| error.code() != ErrorCode::UNREADABLE_BATCH);
        }
        if self.progress.is_scanning() {
            return self.scan(drained, env);
        }
        drained.epochs.iter().for_each(|(first, epoch)| self.enter_epoch(*first, Some(*epoch), env));
        let before = self.ledger.frontier();
        let new = self.ledger.push(drained.messages, env.instant());
        if let Some(last) = new.last() {
            self.ages.fetched(last);
            self.hooks.at_end = false;
            if self.filters.is_empty() {
                self.scheduler.call(|scheduler| scheduler.admit(new, &env.source));
            }
            let count = new.len();
            self.meters().fetched(count, self.ledger.newest_size());
        }
        if let Some(end) = drained.end {
            self.ledger.advance(end);
            self.ages.saw_end(end, self.ledger.frontier(), env.now.wall());
            self.hooks.at_end = true;
            self.end.set(self.ledger.frontier(), env.instant());
            self.crashes.reached_end(end);
        } else if self.ledger.frontier() > before {
            self.end.fetched_until(self.ledger.frontier());
        }
        self.thin_ages();
        self.bad_batch.take_if(|_| self.ledger.frontier() > before);
        self.forget_vanished(before);
        if drained.out_of_range {
            self.find_range(drained.divergence, env);
        }
    }

    /// A message that failed may have been compacted or deleted before it was fetched again.
    pub(super) fn forget_vanished(&mut self, from: Offset) {
        for offset in self.troubles.within(from..self.ledger.frontier()) {
            if self.ledger.find(offset).is_none() {
                self.forget_trouble(offset);
            }
        }
    }

    pub(super) fn wants_more(&mut self) -> bool {
        self.scheduler.call(|scheduler| scheduler.wants_more()).unwrap_or(false)
    }

    /// What it needs of the client and of the memory budget.
    pub(in crate::engine) fn demand(&mut self, env: &Env) -> Demand {
        let backing_off = self.troubles.deadline().is_some() || self.is_backing_off(env);
        let reason = match () {
            () if self.is_paused(env) => PauseReason::User,
            () if self.filters.is_blocking() => PauseReason::Filter,
            () if backing_off && self.consuming() == 0 => PauseReason::Backoff,
            () => PauseReason::Backpressure,
        };
        let flow = match () {
            () if !self.positioned || self.leaving.is_some() || self.is_anchoring() => Flow::Off,
            () if self.is_paused(env) || self.dormant || self.is_backing_off(env) => Flow::Paused,
            () => Flow::On,
        };
        let can_work =
            flow == Flow::On && self.waiting.is_none() && !self.filters_have_enough() && self.may_start_jobs(env);
        let only_waits = self.is_paused(env) || backing_off || self.is_held_for_long();
        Demand {
            flow,
            reason,
            from: self.fetch_position(),
            epoch: self.epoch,
            moved: std::mem::take(&mut self.moved),
            may_drain: self.moving.is_none() && !self.awaits_rewind(),
            held: self.held_bytes(),
            appetite: if can_work && self.wants_more() {
                usize::MAX
            } else {
                self.scope.route.max_bytes.saturating_mul(2)
            },
            resting: only_waits && self.consuming() == 0 && self.filters.seek.is_none(),
        }
    }

    /// Frees its messages, to fetch them again when its wait is over. No job may have any.
    pub(in crate::engine) fn give_memory_back(&mut self, env: &Env) {
        // Which notes the keys of its messages, if later commits will need them.
        self.describe(env.routes[self.route].metadata_limit, env);
        let from = self.ledger.done_until();
        let mut done = OffsetSet::default();
        done.extend(self.ledger.done_ranges(from));
        self.refetch(from, done);
        self.dormant = true;
        self.filters.waits.gave_memory_back();
    }

    /// With manual offsets, after a failure or for the scheduler: starts again at the lowest unmarked
    /// offset, with fresh instances, so that no buffer gets a message twice.
    pub(super) fn rewind_if_due(&mut self, env: &Env) {
        let coordinator = &self.scope.coordinator;
        let is_due = if coordinator.has_succeeded() { self.rewind_requested } else { coordinator.running_jobs() == 0 };
        if !self.scope.route.manual_offsets || !is_due || self.running_hooks > 0 || self.leaving.is_some() {
            return;
        }
        let done_until = self.done_until();
        coordinator.mark(done_until);
        coordinator.retry();
        // A truncation can take back offsets that were marked.
        let from = coordinator.seek_offset().map_or(done_until, |offset| offset.min(done_until));
        let mut done = OffsetSet::default();
        done.extend(self.ledger.done_ranges(from));
        for lane in &mut self.lanes {
            lane.unmarked.ranges().for_each(|range| done.remove(range));
            lane.forget_offsets();
            lane.seat.iter().for_each(|seat| seat.invalidate());
        }
        done.extend(self.given_up.ranges());
        self.scope.next_generation();
        (self.rewind_requested, self.highest_handled) = (false, None);
        self.refetch(from, done);
        env.source.emit(Event::Positioned { partition: self.partition(), offset: from, cause: PositionCause::Rewind });
    }

    fn refetch(&mut self, from: Offset, done: OffsetSet) {
        self.remember_age(self.ledger.done_until());
        self.ledger = Ledger::new(from, done);
        self.filters.restart_at(from);
        (self.moved, self.hooks.at_end) = (true, false);
        self.scheduler.call(|scheduler| scheduler.clear(Cleared::Refetch));
        self.forget_troubles_below(self.done_until());
    }
}
