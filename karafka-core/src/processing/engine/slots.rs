//! Shares a route's cap on running jobs, and an operator's throttle, among its partitions. The one with the fewest jobs
//! goes first.

use std::collections::BTreeSet;
use std::time::Instant;

use super::throttle::Throttle;
use crate::routing::handler::AssignmentId;
use crate::routing::steering::Rate;

/// A partition's place in the line, ordered by its running jobs and then by its arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Waiting(usize, u64, AssignmentId);

#[derive(Debug, Default)]
pub(crate) struct Slots {
    cap: Option<usize>,
    throttle: Option<Throttle>,
    running: usize,
    /// The partitions that have no job.
    idle: usize,
    line: BTreeSet<Waiting>,
    arrivals: u64,
}

impl Slots {
    pub(super) fn new(cap: Option<usize>) -> Self {
        Self { cap, ..Self::default() }
    }

    pub(super) fn limit(&mut self, cap: Option<usize>, rate: Option<Rate>, now: Instant) {
        self.cap = cap;
        if self.throttle.as_ref().map(Throttle::rate) != rate {
            self.throttle = rate.map(|rate| Throttle::new(rate, now));
        }
    }

    pub(super) fn refill(&mut self, now: Instant) {
        self.throttle.iter_mut().for_each(|throttle| throttle.refill(now));
    }

    /// When the throttle lets a waiting partition go on.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.throttle.as_ref().filter(|_| !self.line.is_empty())?.deadline()
    }

    /// The most messages that the next job may have.
    #[inline]
    pub(super) fn allowance(&self) -> usize {
        self.throttle.as_ref().map_or(usize::MAX, Throttle::allowance)
    }

    /// Whether a partition waits for a slot.
    pub(super) fn is_contended(&self) -> bool {
        self.cap.is_some() && !self.line.is_empty()
    }

    pub(super) fn refund(&mut self, messages: usize) {
        self.throttle.iter_mut().for_each(|throttle| throttle.refund(messages));
    }

    pub(super) fn add_partition(&mut self) {
        self.idle += 1;
    }

    /// The partition must have no job, and no place in the line.
    pub(super) fn remove_partition(&mut self) {
        self.idle -= 1;
    }

    /// Whether a partition that runs `own` jobs may start another. If not, `place` holds its place in the line.
    #[inline]
    pub(super) fn ask(&mut self, id: AssignmentId, own: usize, place: &mut Option<Waiting>) -> bool {
        if self.cap.is_none() && self.throttle.is_none() && place.is_none() {
            return true;
        }
        let old = place.take();
        self.leave_line(old);
        self.arrivals += 1;
        let new = Waiting(own, old.map_or(self.arrivals, |Waiting(_, arrival, _)| arrival), id);
        let granted = self.has_room_for(own) && self.line.first().is_none_or(|first| new < *first);
        if !granted {
            self.line.insert(new);
            *place = Some(new);
        }
        granted
    }

    pub(super) fn leave_line(&mut self, place: Option<Waiting>) {
        if let Some(place) = place {
            self.line.remove(&place);
        }
    }

    /// The partition that would get a slot if it asked now.
    pub(super) fn next(&self) -> Option<AssignmentId> {
        self.line.first().filter(|Waiting(own, ..)| self.has_room_for(*own)).map(|Waiting(.., id)| *id)
    }

    /// A few slots are kept for idle partitions, so that one whose handlers hang can't take all.
    fn has_room_for(&self, own: usize) -> bool {
        let kept = |cap: usize| if own == 0 { 0 } else { self.idle.min(cap / 16) };
        self.cap.is_none_or(|cap| self.running + kept(cap) < cap) && self.allowance() > 0
    }

    /// `own` is the partition's number of jobs without this one.
    pub(super) fn started(&mut self, own: usize, messages: usize) {
        self.throttle.iter_mut().for_each(|throttle| throttle.spend(messages));
        self.running += 1;
        self.idle -= usize::from(own == 0);
    }

    /// `own` is the partition's number of jobs without this one.
    pub(super) fn ended(&mut self, own: usize) {
        self.running -= 1;
        self.idle += usize::from(own == 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: AssignmentId = AssignmentId(1);
    const B: AssignmentId = AssignmentId(2);

    fn two_partitions(cap: usize) -> Slots {
        let mut slots = Slots::new(Some(cap));
        slots.add_partition();
        slots.add_partition();
        slots
    }

    #[test]
    fn a_freed_slot_goes_to_the_partition_that_waited() {
        let (mut slots, mut a, mut b) = (two_partitions(1), None, None);
        assert!(slots.ask(A, 0, &mut a));
        slots.started(0, 1);
        assert!(!slots.ask(B, 0, &mut b));
        assert_eq!(slots.next(), None);
        slots.ended(0);
        assert!(!slots.ask(A, 0, &mut a));
        assert_eq!(slots.next(), Some(B));
        assert!(slots.ask(B, 0, &mut b));
    }

    #[test]
    fn a_cap_that_is_lifted_empties_the_line() {
        let (mut slots, mut b) = (two_partitions(1), None);
        slots.started(0, 1);
        assert!(!slots.ask(B, 0, &mut b));
        slots.limit(None, None, Instant::now());
        assert_eq!((slots.next(), slots.ask(B, 0, &mut b), slots.next()), (Some(B), true, None));
    }

    #[test]
    fn a_busy_partition_leaves_a_slot_for_an_idle_one() {
        let (mut slots, mut a) = (two_partitions(32), None);
        let taken =
            (0..).take_while(|own| slots.ask(A, *own, &mut a).then(|| slots.started(*own, 1)).is_some()).count();
        assert_eq!((taken, slots.ask(B, 0, &mut None)), (31, true));
    }
}
