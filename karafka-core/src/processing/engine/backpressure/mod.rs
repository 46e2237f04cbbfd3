//! Decides which partition is drained next and by how much, and which are fetched at all.
//!
//! Ledgers share one memory budget. A quarter of it is divided evenly, so that no partition can take
//! another's share, and half is a pool. The rest is for partitions that are assigned when the others
//! have filled their larger shares, and for messages larger than a share.
//!
//! A partition without room is left unread, so librdkafka stops fetching it once its queue is full.
//! A full queue needs a [prefetch permit](prefetch_permits). A queue that would never count as full is paused.
//!
//! Pausing is the last resort, because a pause makes librdkafka discard what it has prefetched for the partition.

mod fetch_state;
mod prefetch_permits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use super::env::Env;
use crate::kafka::client::queue_size::full_queue;
use crate::model::message::{LeaderEpoch, Offset, TopicPartition};
use crate::model::protocol::{Action, Drained};
use crate::routing::handler::AssignmentId;
use crate::telemetry::events::PauseReason;
use fetch_state::{FetchState, GUESSED_SIZE, Line, Pace, PartitionFetch, QueueCost};
use prefetch_permits::PrefetchPermits;

/// The most that one drain takes, so that partitions alternate and the copy stays in the cache.
const DRAIN_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// The partition has no position yet, or is being given up.
    Off,
    Paused,
    On,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Enough,
    /// The partition can get no more messages for now.
    None,
    /// The partition could use more messages, but its own fill all the budget that it can get.
    Full,
}

/// What a partition needs, as of its last change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub(super) flow: Flow,
    /// The reason to report if fetching stops.
    pub(super) reason: PauseReason,
    pub(super) from: Offset,
    pub(super) epoch: Option<LeaderEpoch>,
    /// `from` is not where the last drain ended.
    pub(super) moved: bool,
    pub(super) may_drain: bool,
    pub(super) held: usize,
    /// The most bytes that the partition has a use for.
    pub(super) wanted: usize,
    /// The partition is only waiting, so its messages may be freed and fetched again later.
    pub(super) evictable: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct FetchStatus {
    pub(super) paused: Option<PauseReason>,
    /// The partition has nothing to work on, for lack of memory.
    pub(super) starved: bool,
    pub(super) room: Room,
    /// The part of the budget that no other partition can take.
    pub(super) share: usize,
}

pub(super) struct Backpressure {
    partitions: BTreeMap<AssignmentId, PartitionFetch>,
    budget: usize,
    held: usize,
    /// Each partition's own part of the budget, and how much all of them hold beyond theirs.
    share: usize,
    pooled: usize,
    ready: VecDeque<AssignmentId>,
    starved: VecDeque<AssignmentId>,
    evictable: BTreeSet<AssignmentId>,
    permits: PrefetchPermits,
    /// The last cost that was measured, for partitions that have had no messages yet.
    typical_cost: QueueCost,
    /// Some partition may be waiting for its first fetch.
    has_first_fetches: bool,
    /// The partition whose drain is unanswered.
    draining: Option<AssignmentId>,
}

impl Backpressure {
    pub(super) fn new(env: &Env) -> Self {
        let (partitions, held, share, pooled, ready, starved, evictable, has_first_fetches, draining) =
            Default::default();
        let (budget, permits) = (env.settings.held_bytes, PrefetchPermits::new(env.settings.prefetch_bytes));
        let typical_cost = QueueCost { bytes: full_queue(GUESSED_SIZE, env.settings.traits), overflows: false };
        Self {
            partitions,
            budget,
            held,
            share,
            pooled,
            ready,
            starved,
            evictable,
            permits,
            typical_cost,
            has_first_fetches,
            draining,
        }
    }

    pub(super) fn held(&self) -> usize {
        self.held
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.permits.deadline()
    }

    /// [`reshare`](Self::reshare) must follow.
    pub(super) fn add(&mut self, id: AssignmentId, partition: TopicPartition, demand: Demand) {
        self.partitions.insert(id, PartitionFetch::new(partition, demand));
    }

    /// [`reshare`](Self::reshare) must follow.
    pub(super) fn remove(&mut self, id: AssignmentId) {
        self.partitions.remove(&id);
        self.evictable.remove(&id);
        self.starved.retain(|other| *other != id);
        self.permits.forget(id);
    }

    pub(super) fn reshare(&mut self) {
        let held = self.partitions.values().map(|fetch| fetch.demand.held);
        self.share = self.budget / 4 / self.partitions.len().max(1);
        (self.held, self.pooled) = (held.clone().sum(), held.map(|held| held.saturating_sub(self.share)).sum());
    }

    pub(super) fn status(&self, id: AssignmentId) -> FetchStatus {
        let Some(fetch) = self.partitions.get(&id) else {
            return FetchStatus { paused: None, starved: false, room: Room::Enough, share: self.share };
        };
        let (demand, pool_is_full) = (&fetch.demand, self.pooled + DRAIN_BYTES >= self.budget / 2);
        let room = match fetch.state() {
            FetchState::Blocked | FetchState::Parked
                if pool_is_full && demand.wanted == usize::MAX && demand.held > self.share =>
            {
                Room::Full
            }
            FetchState::Blocked | FetchState::Parked => Room::None,
            _ => Room::Enough,
        };
        let starved = fetch.line == Some(Line::Starved) || fetch.state() == FetchState::Parked;
        FetchStatus { paused: fetch.pause_reason(), starved, room, share: self.share }
    }

    pub(super) fn update(&mut self, id: AssignmentId, demand: Demand, env: &mut Env) {
        let Some(fetch) = self.partitions.get_mut(&id) else { return };
        let old = std::mem::replace(&mut fetch.demand, demand);
        self.held = self.held - old.held + demand.held;
        self.pooled = self.pooled - old.held.saturating_sub(self.share) + demand.held.saturating_sub(self.share);
        if demand.evictable && demand.held > 0 {
            self.evictable.insert(id);
        } else if old.evictable {
            self.evictable.remove(&id);
        }
        if demand.flow != Flow::On {
            fetch.pause(FetchState::Stopped, env);
            self.permits.forget(id);
        } else if fetch.state() == FetchState::Parked {
            // A queue that overflows is paused again, and loses what it fetched, unless there is room for a drain.
            let margin = if fetch.cost().is_some_and(|cost| cost.overflows) { DRAIN_BYTES } else { 0 };
            let has_use = demand.wanted == usize::MAX && self.pooled + margin < self.budget / 2;
            let runs_low = has_use || (!demand.evictable && demand.held <= self.share.min(demand.wanted) / 2);
            if fetch.line != Some(Line::Starved) && (demand.held == 0 || runs_low) {
                self.permits.ask(id, fetch.cost().unwrap_or(self.typical_cost).bytes);
            }
        } else if demand.moved || fetch.state() == FetchState::Stopped {
            fetch.start(env);
            self.has_first_fetches |= fetch.awaits_first_fetch();
        }
        fetch.report(env);
        self.line_up(id);
    }

    pub(super) fn readable(&mut self, id: AssignmentId) {
        self.partitions.entry(id).and_modify(PartitionFetch::set_readable);
        self.line_up(id);
    }

    fn line_up(&mut self, id: AssignmentId) {
        if let Some(fetch) = self.partitions.get_mut(&id).filter(|fetch| fetch.can_drain() && fetch.line.is_none()) {
            fetch.line = Some(Line::Ready);
            self.ready.push_back(id);
        }
    }

    /// A partition that should free its messages, because another can't get any memory.
    pub(super) fn next_to_evict(&mut self) -> Option<AssignmentId> {
        if self.starved.is_empty() || self.held < self.budget { None } else { self.evictable.pop_first() }
    }

    /// The next drain. Partitions that turn out to have no room are added to `changed`.
    pub(super) fn next_drain(&mut self, changed: &mut Vec<AssignmentId>, env: &mut Env) -> Option<Action> {
        loop {
            let first_starved = if self.held < self.budget { self.starved.pop_front() } else { None };
            let id = first_starved.or_else(|| self.ready.pop_front())?;
            let Some(fetch) = self.partitions.get_mut(&id) else { continue };
            fetch.line = None;
            if !fetch.can_drain() {
                // A parked partition that has waited for the budget may now ask for a permit.
                changed.extend(first_starved.filter(|_| fetch.state() == FetchState::Parked));
                continue;
            }
            let Demand { held, wanted, .. } = fetch.demand;
            let allowed = self.share.saturating_sub(held) + (self.budget / 2).saturating_sub(self.pooled);
            let room =
                allowed.min(wanted.saturating_sub(held)).min(self.budget.saturating_sub(self.held)).min(DRAIN_BYTES);
            // Tiny drains cost more than they bring, but a partition that holds nothing always gets a message.
            if self.held < self.budget && (held == 0 || room > (held / 4).min(DRAIN_BYTES / 4)) {
                self.draining = Some(id);
                return Some(fetch.drain(room));
            }
            changed.extend(fetch.block().then_some(id));
            fetch.report(env);
            let overflows = fetch.cost().unwrap_or(self.typical_cost).overflows;
            if overflows {
                fetch.pause(FetchState::Parked, env);
                self.permits.forget(id);
                changed.push(id);
            }
            if (overflows || self.keep_fetching(id, changed, env)) && held == 0 {
                self.partitions.entry(id).and_modify(|fetch| fetch.line = Some(Line::Starved));
                self.starved.push_back(id);
            }
        }
    }

    /// Gets a partition a permit, or else parks it. Parked partitions are added to `changed`.
    fn keep_fetching(&mut self, id: AssignmentId, changed: &mut Vec<AssignmentId>, env: &mut Env) -> bool {
        let Some(fetch) = self.partitions.get_mut(&id) else { return false };
        if self.permits.claim(id, fetch.cost().unwrap_or(self.typical_cost).bytes, env.instant()) {
            return true;
        }
        fetch.pause(FetchState::Parked, env);
        changed.push(id);
        // Partitions that wait for their first fetch are probably behind too, and that fetch would be thrown away.
        if std::mem::take(&mut self.has_first_fetches) {
            for (id, other) in
                self.partitions.iter_mut().filter(|(id, other)| other.awaits_first_fetch() && !self.permits.has(**id))
            {
                other.pause(FetchState::Parked, env);
                changed.push(*id);
            }
        }
        false
    }

    /// Takes in the result of the last drain, and returns its partition.
    pub(super) fn drained(
        &mut self,
        drained: &Drained,
        changed: &mut Vec<AssignmentId>,
        env: &mut Env,
    ) -> Option<AssignmentId> {
        let id = self.draining.take()?;
        let fetch = self.partitions.get_mut(&id)?;
        let pace = fetch.drained(drained, &env.settings);
        if let Some(cost) = fetch.cost().filter(|_| !drained.messages.is_empty()) {
            self.typical_cost = cost;
            self.permits.served(id, cost.bytes, env.instant());
        }
        match pace {
            Some(Pace::CaughtUp) => self.permits.forget(id),
            Some(Pace::Behind) => _ = self.keep_fetching(id, changed, env),
            None => {}
        }
        Some(id)
    }

    /// Passes permits on to the partitions that wait for one. Those that gain or lose one are added to `changed`.
    pub(super) fn rotate(&mut self, changed: &mut Vec<AssignmentId>, env: &mut Env) {
        // A starved partition keeps its permit, or it would lose its place in the line for memory too.
        let is_starved = |fetch: &PartitionFetch| fetch.line == Some(Line::Starved);
        while let Some((id, granted)) =
            self.permits.rotate(env.instant(), |id| self.partitions.get(&id).is_some_and(is_starved))
        {
            let Some(fetch) = self.partitions.get_mut(&id) else { continue };
            if granted {
                fetch.start(env)
            } else {
                fetch.pause(FetchState::Parked, env)
            }
            changed.push(id);
        }
    }
}
