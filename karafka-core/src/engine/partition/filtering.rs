//! The filters' place in a partition: between the ledger and the scheduler, and around each job's start.

use super::Owned;
use crate::engine::env::{Env, Work};
use crate::engine::filters::Sifted;
use crate::events::{ErrorKind, Event};
use crate::extension::FilterContext;
use crate::failure::Failure;
use crate::message::Offset;

impl Owned {
    /// Lets up to a job's worth of messages through the filters. Returns whether it got anywhere.
    pub(super) fn filter(&mut self, env: &mut Env) -> bool {
        if self.filters.is_empty() {
            return false;
        }
        // An operator may have skipped the held message.
        let is_done = |offset| offset < self.ledger.frontier() && self.ledger.find(offset).is_none();
        if self.filters.waits.held_message().is_some_and(is_done) {
            self.filters.waits.end_hold();
        }
        // A batch that is too small wants more as well.
        if self.filters.is_blocking() || !(self.ripens.is_some() || self.wants_more()) {
            return false;
        }
        let (cx, afresh, ceiling) =
            (FilterContext { scope: &self.scope, now: env.now }, self.has_finished_what_passed(), self.ceiling());
        // During a stop, a hole may be one that was fetched again.
        let messages = self.ledger.unfinished_from(self.filters.cursor).take(self.scope.route.max_messages);
        let messages = messages.take_while(|message| ceiling.is_none_or(|top| message.offset() <= top));
        let Sifted { passed, dropped } = Failure::catch(|| self.filters.sift(messages, afresh, &cx))
            .map_err(|panic| self.scheduler.fail(panic))
            .unwrap_or_default();
        self.progress.out_of_turn = self.progress.out_of_turn.max(dropped.last().copied());
        self.count_as_dropped(&dropped, env);
        if !passed.is_empty() {
            self.scheduler.call(|scheduler| scheduler.admit(&passed, &env.source));
        }
        !passed.is_empty() || !dropped.is_empty()
    }

    fn has_finished_what_passed(&self) -> bool {
        self.ledger.done_until() >= self.filters.cursor
    }

    pub(super) fn count_as_dropped(&mut self, offsets: &[Offset], env: &Env) {
        for &offset in offsets {
            self.finish(offset);
            env.source.emit(Event::Skipped { partition: self.partition(), offset, filtered: true });
        }
        if !offsets.is_empty() {
            self.meters().filtered.increment(offsets.len() as u64);
        }
    }

    pub(super) fn start_filtered_jobs(&mut self, cramped: bool, env: &mut Env) {
        // After the user's seek, a filter that seeks back again is not going round in circles.
        if self.scope.coordinator.is_manual_seek() {
            self.filters.waits.forget_seeks();
        }
        let earlier = env.work.len();
        self.start_jobs(cramped, env);
        if !self.filters.is_empty() {
            let jobs = env.work[earlier..].iter().filter_map(|work| match work {
                Work::Start { job, .. } => Some(job),
                _ => None,
            });
            self.filters.follow(jobs, env.instant());
        }
    }

    pub(super) fn expire_filter_waits(&mut self, env: &Env) {
        let cx = FilterContext { scope: &self.scope, now: env.now };
        if !self.filters.is_empty()
            && let Err(panic) = Failure::catch(|| self.filters.expire(self.dormant, &cx))
        {
            self.scheduler.fail(panic);
        }
    }

    /// Whether more messages would only wait for the filters.
    pub(super) fn filters_have_enough(&self) -> bool {
        !self.filters.is_empty()
            && (self.filters.is_blocking() || self.ledger.unfinished_from(self.filters.cursor).next().is_some())
    }

    /// Whether filters keep it from doing anything for a good while.
    pub(super) fn is_held_for_long(&self) -> bool {
        self.filters.is_blocking() && self.filters.waits.is_long(self.has_finished_what_passed())
    }

    /// A filter's seek from the message at `from` has arrived. One that goes round in circles is slowed down.
    pub(super) fn filter_has_sought(&mut self, from: Offset, env: &Env) {
        let to = self.filters.cursor;
        if to <= from
            && let Some(wait) = self.filters.waits.went_back(from)
        {
            self.filters.waits.hold_from(to, wait, env.instant());
            let cause = format!("a filter has sought back again, to offset {to}, without having got any further");
            let error = self.error(ErrorKind::POSITION, cause).with_offset(from);
            env.source.report(error.with_consequence(format!("the partition is held for {wait:.1?}")));
        }
    }
}
