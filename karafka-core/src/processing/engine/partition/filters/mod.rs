//! Runs a partition's filters, and combines their answers.

mod handouts;
mod waits;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::model::message::{Message, Offset, SeekTarget};
use crate::model::time::{Now, earliest};
use crate::routing::extension::{Allowance, Filter, FilterContext, Verdict};
use crate::routing::handler::Job;
use handouts::Handouts;
use waits::Waits;

/// How long messages that wait for a busy lane count against the allowance, which keeps later messages from
/// passing.
const BUSY_LANE_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Filters {
    filters: Vec<Box<dyn Filter>>,
    /// The messages from here on haven't passed yet.
    cursor: Offset,
    /// Where to go once the messages before the cursor are done.
    seek: Option<SeekTarget>,
    waits: Waits,
    ahead: Ahead,
    handouts: Handouts,
}

/// The messages that have passed and are in no job yet. They are kept within the allowance, or
/// some lanes would run far ahead of others, and a stop could not close the holes.
#[derive(Default)]
struct Ahead {
    count: usize,
    /// How many of them have waited too long to count.
    excused: usize,
    excuse_at: Option<Instant>,
}

/// What one round of checks has let through and dropped.
#[derive(Default)]
pub(crate) struct Sifted {
    pub(crate) passed: Vec<Message>,
    pub(crate) dropped: Vec<Offset>,
}

impl Filters {
    pub(crate) fn new(filters: Vec<Box<dyn Filter>>) -> Self {
        Self { filters, ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.filters.is_empty()
    }

    pub(crate) fn take(&mut self) -> Vec<Box<dyn Filter>> {
        std::mem::take(&mut self.filters)
    }

    pub(crate) fn is_blocking(&self) -> bool {
        self.waits.holds(self.cursor) || self.stops_jobs() || self.wants_seek()
    }

    /// Whether not even the messages that have passed may run.
    pub(crate) fn stops_jobs(&self) -> bool {
        self.waits.is_throttled()
    }

    pub(crate) fn cursor(&self) -> Offset {
        self.cursor
    }

    pub(crate) fn wants_seek(&self) -> bool {
        self.seek.is_some()
    }

    pub(crate) fn take_seek(&mut self) -> Option<SeekTarget> {
        self.seek.take()
    }

    /// Holds every message from the cursor on.
    pub(crate) fn hold_for(&mut self, wait: Duration, now: Instant) {
        self.waits.hold_from(self.cursor, wait, now);
    }

    pub(crate) fn waits(&mut self) -> &mut Waits {
        &mut self.waits
    }

    /// Whether the filters block the partition for so long that it may as well free its messages.
    pub(crate) fn blocks_for_long(&self, done_until: Offset) -> bool {
        self.is_blocking() && self.waits.is_long(done_until >= self.cursor)
    }

    pub(crate) fn restart_at(&mut self, offset: Offset) {
        (self.cursor, self.seek, self.ahead) = (offset, None, Ahead::default());
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.waits.deadline(), self.ahead.excuse_at, self.handouts.deadline()])
    }

    /// Ends the waits that are over. An `evicted` partition has no message to ask about, so its allowance is
    /// renewed here.
    pub(crate) fn expire(&mut self, evicted: bool, cx: &FilterContext<'_>) {
        let (now, was_throttled) = (cx.now, self.waits.is_throttled());
        self.waits.expire(now);
        if evicted && was_throttled {
            self.allowance(cx);
        }
        if self.ahead.excuse_at.take_if(|at| *at <= now.instant()).is_some() {
            self.ahead.excused = self.ahead.count;
        }
        let begun = self.handouts.review(now.instant());
        if begun > 0 {
            self.filters.iter_mut().for_each(|filter| filter.begun(begun, cx));
        }
    }

    /// Checks messages from the cursor on, until one must wait. `none_pending` says that all that passed earlier
    /// are done.
    pub(crate) fn sift<'a>(
        &mut self,
        messages: impl Iterator<Item = &'a Message>,
        none_pending: bool,
        cx: &FilterContext<'_>,
    ) -> Sifted {
        if none_pending {
            self.ahead = Ahead::default();
        }
        let (mut sifted, mut allowed) = (Sifted::default(), None);
        for message in messages {
            self.cursor = message.offset();
            if self.waits.holds(self.cursor) {
                break;
            }
            match self.check(message, cx) {
                Verdict::Pass => {
                    let allowance = *allowed.get_or_insert_with(|| self.allowance(cx));
                    if !self.may_pass(allowance, cx.now) {
                        break;
                    }
                    self.filters.iter_mut().for_each(|filter| filter.passed(message, cx));
                    self.ahead.count += 1;
                    sifted.passed.push(message.clone());
                }
                Verdict::Drop => sifted.dropped.push(message.offset()),
                Verdict::Hold(wait) => self.waits.hold_message(self.cursor, wait, None, cx.now),
                Verdict::HoldUntil(time) => self.waits.hold_message(self.cursor, Duration::ZERO, Some(time), cx.now),
                Verdict::Seek(target) => self.seek = Some(target),
            }
            if self.is_blocking() {
                break;
            }
            self.cursor = message.offset().next();
        }
        sifted
    }

    fn check(&mut self, message: &Message, cx: &FilterContext<'_>) -> Verdict {
        let mut verdict = Verdict::Pass;
        for filter in &mut self.filters {
            verdict = stronger(verdict, filter.check(message, cx), cx.now.wall());
            if verdict == Verdict::Drop {
                break;
            }
        }
        verdict
    }

    fn may_pass(&mut self, allowance: Option<usize>, now: Now) -> bool {
        let fits = allowance.is_none_or(|allowed| self.ahead.count - self.ahead.excused < allowed);
        if !fits && !self.waits.is_throttled() {
            self.ahead.excuse_at.get_or_insert(now.instant() + BUSY_LANE_TIMEOUT);
        }
        fits
    }

    /// How many messages may be handed out now, if there is a limit.
    pub(crate) fn allowance(&mut self, cx: &FilterContext<'_>) -> Option<usize> {
        if self.waits.is_throttled() {
            return Some(0);
        }
        let (mut counts, mut waits) = (None, None);
        for filter in &mut self.filters {
            match filter.allowance(cx) {
                Allowance::Unlimited => {}
                Allowance::Messages(count) => counts = lowest(counts, Some(count.get())),
                Allowance::Wait(wait) => waits = lowest(waits, Some(wait)),
            }
        }
        self.waits.throttle_for(waits, cx.now.instant());
        if waits.is_none() {
            return counts;
        }
        (self.ahead.excused, self.ahead.excuse_at) = (0, None);
        Some(0)
    }

    /// A message that has passed no longer waits for a job.
    pub(crate) fn leave_line(&mut self) {
        self.ahead.count = self.ahead.count.saturating_sub(1);
        self.ahead.excused = self.ahead.excused.min(self.ahead.count);
    }

    /// Whether a verdict holds the messages from the cursor on.
    pub(crate) fn is_holding(&self) -> bool {
        self.waits.held_message().is_some()
    }

    /// Whether a message goes into the job being planned. It `leads` if it is the job's first, and is `limited` if
    /// an allowance applies.
    pub(crate) fn hand_out(&mut self, message: &Message, leads: bool, limited: bool, cx: &FilterContext<'_>) -> bool {
        self.leave_line();
        if !self.filters.iter_mut().all(|filter| filter.keep(message, cx)) {
            return false;
        }
        let keep_for = self.filters.iter_mut().filter_map(|filter| filter.keep_for(message, cx)).min();
        self.handouts.add(leads, limited, keep_for);
        if limited {
            self.filters.iter_mut().for_each(|filter| filter.handed_out(message, cx));
        }
        true
    }

    /// Starts tracking the jobs that were planned since the last call, which must come in order.
    pub(crate) fn follow<'a>(&mut self, jobs: impl Iterator<Item = &'a Arc<Job>>, now: Instant) {
        self.handouts.follow(jobs, now);
    }
}

fn lowest<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}

fn stronger(a: Verdict, b: Verdict, wall: SystemTime) -> Verdict {
    // An offset and a time can't be compared without asking the broker, so the first of them stands.
    let is_lower = |new, old| match (new, old) {
        (SeekTarget::Offset(new), SeekTarget::Offset(old)) => new < old,
        (SeekTarget::Time(new), SeekTarget::Time(old)) => new < old,
        (new, old) => new == SeekTarget::Start || old == SeekTarget::End,
    };
    let wait = |verdict| match verdict {
        Verdict::Hold(wait) => Some(wait),
        Verdict::HoldUntil(time) => Some(time.duration_since(wall).unwrap_or_default()),
        _ => None,
    };
    match (a, b) {
        (_, Verdict::Drop) | (Verdict::Pass, _) | (Verdict::Hold(_) | Verdict::HoldUntil(_), Verdict::Seek(_)) => b,
        (Verdict::Seek(old), Verdict::Seek(new)) if is_lower(new, old) => b,
        _ if wait(b).is_some_and(|new| Some(new) < wait(a)) => b,
        _ => a,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_wins_then_the_lowest_seek_then_the_shortest_hold() {
        let (seek, hold) =
            (|at| Verdict::Seek(Offset::new(at).into()), |secs| Verdict::Hold(Duration::from_secs(secs)));
        let (start, end, now) = (Verdict::Seek(SeekTarget::Start), Verdict::Seek(SeekTarget::End), SystemTime::now());
        let until = Verdict::HoldUntil(now + Duration::from_secs(5));
        let weakest_first = [Verdict::Pass, hold(9), until, hold(1), end, seek(9), seek(1), start, Verdict::Drop];
        for (index, weak) in weakest_first.iter().enumerate() {
            for strong in &weakest_first[index..] {
                assert_eq!((stronger(*weak, *strong, now), stronger(*strong, *weak, now)), (*strong, *strong));
            }
        }
    }
}
