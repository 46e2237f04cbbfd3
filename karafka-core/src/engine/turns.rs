//! The budget for librdkafka's queues.
//!
//! A queue that is drained as fast as it fills costs next to nothing. One that is left unread fills
//! to librdkafka's limit, which applies to each partition, so only so many may be. The others are
//! paused, and wait for a turn when they run out of work.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use crate::client::ClientTraits;
use crate::handler::AssignmentId;

/// How long a partition keeps its turn after its first messages, while others wait.
const TURN: Duration = Duration::from_millis(250);
/// How long it keeps a turn in which nothing arrives.
const EMPTY_TURN: Duration = Duration::from_secs(5);
/// What librdkafka spends on a queued message besides its bytes.
const QUEUED_OVERHEAD: usize = 300;

struct Turn {
    bytes: usize,
    ends: Instant,
    served: bool,
}

pub(super) struct Turns {
    budget: usize,
    traits: ClientTraits,
    used: usize,
    turns: BTreeMap<AssignmentId, Turn>,
    by_end: BTreeSet<(Instant, AssignmentId)>,
    /// Who waits, and for how many bytes.
    line: VecDeque<(AssignmentId, usize)>,
    in_line: BTreeSet<AssignmentId>,
}

impl Turns {
    pub(super) fn new(budget: usize, traits: ClientTraits) -> Self {
        let (turns, by_end, line, in_line) = Default::default();
        Self { budget, traits, used: 0, turns, by_end, line, in_line }
    }

    /// What a full queue of messages of this size takes, with the fetch that overshoots it.
    fn cost(&self, size: usize) -> usize {
        let queued = self.traits.queue_messages.min(self.traits.queue_bytes / size.max(1));
        // On the wire, even an empty message takes several bytes.
        let fetched = self.traits.fetch_bytes / (size + 10);
        (queued + fetched + 2).saturating_mul(size + QUEUED_OVERHEAD)
    }

    fn fits(&self, bytes: usize) -> bool {
        self.turns.is_empty() || self.used.saturating_add(bytes) <= self.budget
    }

    fn grant(&mut self, id: AssignmentId, bytes: usize, served: bool, now: Instant) {
        let ends = now + if served { TURN } else { EMPTY_TURN };
        self.used += bytes;
        self.by_end.insert((ends, id));
        self.turns.insert(id, Turn { bytes, ends, served });
    }

    fn end(&mut self, id: AssignmentId) -> Option<Turn> {
        let turn = self.turns.remove(&id)?;
        self.by_end.remove(&(turn.ends, id));
        self.used -= turn.bytes;
        Some(turn)
    }

    /// Whether a flowing partition may be left unread.
    pub(super) fn claim(&mut self, id: AssignmentId, size: usize, now: Instant) -> bool {
        let bytes = self.cost(size);
        if !self.turns.contains_key(&id) && self.line.is_empty() && self.fits(bytes) {
            self.grant(id, bytes, true, now);
        }
        self.turns.contains_key(&id)
    }

    /// A paused partition wants to be fetched.
    pub(super) fn ask(&mut self, id: AssignmentId, size: usize) {
        if self.in_line.insert(id) {
            self.line.push_back((id, self.cost(size)));
        }
    }

    /// Messages have arrived, so the turn's time begins to run.
    pub(super) fn served(&mut self, id: AssignmentId, now: Instant) {
        if self.turns.get(&id).is_some_and(|turn| !turn.served)
            && let Some(turn) = self.end(id)
        {
            self.grant(id, turn.bytes, true, now);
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

    /// The next change: a partition, and whether it gains a turn or loses one.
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
            let turn = self.end(id)?;
            if !keeps(id) {
                return Some((id, false));
            }
            self.grant(id, turn.bytes, true, now);
        }
    }
}
