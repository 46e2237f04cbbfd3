//! The budget for librdkafka's queues.
//!
//! The queue of a partition that has caught up costs next to nothing. A lagging partition's queue fills to
//! librdkafka's per-partition limit, so only a few may be fetched at once, and each needs a permit. The others are
//! paused, and ask for a permit when they run out of work.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use litemap::LiteMap;

use crate::routing::handler::AssignmentId;

/// How long a partition keeps its permit after its first messages, while others wait.
const LIFETIME: Duration = Duration::from_millis(500);
/// How long a partition keeps a permit while no message arrives.
const UNUSED_LIFETIME: Duration = Duration::from_secs(5);

struct Permit {
    bytes: usize,
    ends: Instant,
    served: bool,
}

pub(super) struct PrefetchPermits {
    budget: usize,
    used: usize,
    permits: LiteMap<AssignmentId, Permit>,
    by_end: BTreeSet<(Instant, AssignmentId)>,
    /// The partitions that wait, and for how many bytes.
    line: VecDeque<(AssignmentId, usize)>,
    in_line: BTreeSet<AssignmentId>,
}

impl PrefetchPermits {
    pub(super) fn new(budget: usize) -> Self {
        let (permits, by_end, line, in_line) = Default::default();
        Self { budget, used: 0, permits, by_end, line, in_line }
    }

    pub(super) fn has(&self, id: AssignmentId) -> bool {
        self.permits.contains_key(&id)
    }

    fn fits(&self, bytes: usize) -> bool {
        self.permits.is_empty() || self.used.saturating_add(bytes) <= self.budget
    }

    fn grant(&mut self, id: AssignmentId, bytes: usize, served: bool, now: Instant) {
        let ends = now + if served { LIFETIME } else { UNUSED_LIFETIME };
        self.used += bytes;
        self.by_end.insert((ends, id));
        self.permits.insert(id, Permit { bytes, ends, served });
    }

    fn end(&mut self, id: AssignmentId) -> Option<Permit> {
        let permit = self.permits.remove(&id)?;
        self.by_end.remove(&(permit.ends, id));
        self.used -= permit.bytes;
        Some(permit)
    }

    /// Whether a partition that is behind, and whose queue takes `bytes`, may go on being fetched.
    pub(super) fn claim(&mut self, id: AssignmentId, bytes: usize, now: Instant) -> bool {
        if !self.permits.contains_key(&id) && self.line.is_empty() && self.fits(bytes) {
            self.grant(id, bytes, true, now);
        }
        self.permits.contains_key(&id)
    }

    /// A paused partition wants to be fetched.
    pub(super) fn ask(&mut self, id: AssignmentId, bytes: usize) {
        if self.in_line.insert(id) {
            self.line.push_back((id, bytes));
        }
    }

    /// Messages have arrived, which shows the queue's real size. The first ones start the permit's lifetime.
    pub(super) fn served(&mut self, id: AssignmentId, bytes: usize, now: Instant) {
        match self.permits.get_mut(&id) {
            Some(permit) if permit.served => {
                self.used = self.used - std::mem::replace(&mut permit.bytes, bytes) + bytes
            }
            Some(_) => {
                self.end(id);
                self.grant(id, bytes, true, now);
            }
            None => {}
        }
    }

    pub(super) fn forget(&mut self, id: AssignmentId) {
        self.end(id);
        if self.in_line.remove(&id) {
            self.line.retain(|(other, _)| *other != id);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.line.front().and(self.by_end.first()).map(|(ends, _)| *ends)
    }

    /// The next change: a partition, and whether it gains a permit or loses one.
    pub(super) fn rotate(
        &mut self,
        now: Instant,
        keeps: impl Fn(AssignmentId) -> bool,
    ) -> Option<(AssignmentId, bool)> {
        let (first, bytes) = *self.line.front()?;
        if self.fits(bytes) {
            self.line.pop_front();
            self.in_line.remove(&first);
            self.grant(first, bytes, false, now);
            return Some((first, true));
        }
        loop {
            let (_, id) = *self.by_end.first().filter(|(ends, _)| *ends <= now)?;
            let permit = self.end(id)?;
            if !keeps(id) {
                return Some((id, false));
            }
            self.grant(id, permit.bytes, true, now);
        }
    }
}
