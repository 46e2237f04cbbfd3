//! Backpressure: which partition is drained next and by how much, and which are fetched at all.
//!
//! Ledgers share one budget. A quarter of it is divided evenly, so that no partition can take
//! another's part, and half is a pool. The rest is for partitions that arrive when the others have
//! filled their larger parts, and for messages larger than a part.
//!
//! A partition without room is left unread, which makes librdkafka stop fetching it once its queue
//! is full. That queue then needs a [turn](turns). One that librdkafka would never call full is paused.

mod account;
mod turns;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use super::env::Env;
use crate::events::PauseReason;
use crate::handler::AssignmentId;
use crate::message::{LeaderEpoch, OVERHEAD, Offset, TopicPartition};
use crate::protocol::{Action, Drained};
pub(crate) use account::full_queue;
use account::{Account, GUESSED_SIZE, Pace};
use turns::Turns;

/// The most that one drain takes, so that partitions alternate and the copy stays in the cache.
const DRAIN_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Flow {
    /// It has no position yet, or is leaving.
    #[default]
    Off,
    Paused,
    On,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Room {
    Enough,
    /// It can get no more messages for now.
    Cramped,
    /// It has a use for more, and all the budget that it can get is taken by those that it has.
    Full,
}

/// What a partition needs, as of its last change.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub(super) flow: Flow,
    /// Why it isn't fetched, whenever it isn't.
    pub(super) reason: PauseReason,
    pub(super) from: Offset,
    pub(super) epoch: Option<LeaderEpoch>,
    /// `from` is not where the last drain ended.
    pub(super) moved: bool,
    pub(super) may_drain: bool,
    pub(super) held: usize,
    /// The most that it has a use for.
    pub(super) appetite: usize,
    /// It only waits, so it can give its memory back.
    pub(super) resting: bool,
}

pub(super) struct Intake {
    accounts: BTreeMap<AssignmentId, Account>,
    budget: usize,
    held: usize,
    /// Each partition's own part of the budget, and how much all hold beyond theirs.
    share: usize,
    pooled: usize,
    ready: VecDeque<AssignmentId>,
    /// Those that hold nothing, and found the whole budget taken.
    starved: VecDeque<AssignmentId>,
    resting: BTreeSet<AssignmentId>,
    turns: Turns,
    /// The last cost of a queue that was learnt, for partitions that have had no messages yet.
    queue_cost: usize,
    /// Likewise, whether it overflows.
    overflows: bool,
    /// Some partition may be flowing that hasn't been heard from.
    has_strangers: bool,
    /// The partition whose drain is unanswered.
    draining: Option<AssignmentId>,
}

impl Intake {
    pub(super) fn new(env: &Env) -> Self {
        Self {
            accounts: BTreeMap::new(),
            budget: env.settings.held_bytes,
            held: 0,
            share: 0,
            pooled: 0,
            ready: VecDeque::new(),
            starved: VecDeque::new(),
            resting: BTreeSet::new(),
            turns: Turns::new(env.settings.prefetch_bytes),
            queue_cost: full_queue(GUESSED_SIZE, env.settings.traits),
            has_strangers: false,
            overflows: false,
            draining: None,
        }
    }

    pub(super) fn held(&self) -> usize {
        self.held
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.turns.deadline()
    }

    /// [`reshare`](Self::reshare) must follow.
    pub(super) fn add(&mut self, id: AssignmentId, partition: TopicPartition, demand: Demand) {
        self.accounts.insert(id, Account::new(partition, demand));
    }

    /// [`reshare`](Self::reshare) must follow.
    pub(super) fn remove(&mut self, id: AssignmentId) {
        self.accounts.remove(&id);
        self.resting.remove(&id);
        self.starved.retain(|other| *other != id);
        self.turns.forget(id);
    }

    pub(super) fn reshare(&mut self) {
        let held = self.accounts.values().map(|account| account.demand.held);
        self.share = self.budget / 4 / self.accounts.len().max(1);
        (self.held, self.pooled) = (held.clone().sum(), held.map(|held| held.saturating_sub(self.share)).sum());
    }

    pub(super) fn room(&self, id: AssignmentId) -> Room {
        match self.accounts.get(&id).filter(|account| account.blocked || account.parked).map(|account| account.demand) {
            None => Room::Enough,
            Some(demand)
                if demand.appetite == usize::MAX
                    && demand.held > self.share
                    && self.pooled + DRAIN_BYTES >= self.budget / 2 =>
            {
                Room::Full
            }
            Some(_) => Room::Cramped,
        }
    }

    /// Why it isn't being fetched, and whether it has nothing to work on for that reason.
    pub(super) fn status(&self, id: AssignmentId) -> (Option<PauseReason>, bool) {
        self.accounts.get(&id).map_or((None, false), |account| (account.reported, account.starved || account.parked))
    }

    pub(super) fn update(&mut self, id: AssignmentId, demand: Demand, env: &mut Env) {
        let Some(account) = self.accounts.get_mut(&id) else { return };
        let old = std::mem::replace(&mut account.demand, demand);
        self.held = self.held - old.held + demand.held;
        self.pooled = self.pooled - old.held.saturating_sub(self.share) + demand.held.saturating_sub(self.share);
        if demand.resting && demand.held > 0 {
            self.resting.insert(id);
        } else if old.resting {
            self.resting.remove(&id);
        }
        if demand.flow != Flow::On {
            account.set_flowing(false, env);
            self.turns.forget(id);
        } else if account.parked {
            // One that overflows would lose what it fetched, unless there is room for it.
            let margin = if account.overflows { DRAIN_BYTES } else { 0 };
            let has_use = demand.appetite == usize::MAX && self.pooled + margin < self.budget / 2;
            let runs_low = !demand.resting && (has_use || demand.held <= self.share.min(demand.appetite) / 2);
            if !account.starved && (demand.held == 0 || runs_low) {
                self.turns.ask(id, account.queue_cost.unwrap_or(self.queue_cost));
            }
        } else if demand.moved || !account.flowing {
            account.set_flowing(true, env);
            self.has_strangers |= !account.heard_from;
        }
        account.report(env);
        self.line_up(id);
    }

    pub(super) fn readable(&mut self, id: AssignmentId) {
        self.accounts.entry(id).and_modify(|account| account.readable = true);
        self.line_up(id);
    }

    fn line_up(&mut self, id: AssignmentId) {
        if let Some(account) = self.accounts.get_mut(&id).filter(|account| account.can_drain() && !account.in_line) {
            account.in_line = true;
            self.ready.push_back(id);
        }
    }

    /// A partition that should give its memory back, because another can't get any.
    pub(super) fn next_to_give_back(&mut self) -> Option<AssignmentId> {
        if self.starved.is_empty() || self.held < self.budget { None } else { self.resting.pop_first() }
    }

    /// The next drain. Partitions that turn out to have no room are added to `cramped`.
    pub(super) fn next_drain(&mut self, cramped: &mut Vec<AssignmentId>, env: &mut Env) -> Option<Action> {
        loop {
            let first_starved = if self.held < self.budget { self.starved.pop_front() } else { None };
            let id = first_starved.or_else(|| self.ready.pop_front())?;
            let Some(account) = self.accounts.get_mut(&id) else { continue };
            (account.in_line, account.starved) = (false, false);
            if !account.can_drain() {
                // It has waited for the budget, and may now ask for a turn.
                cramped.extend((account.parked && first_starved.is_some()).then_some(id));
                continue;
            }
            let Demand { held, appetite, .. } = account.demand;
            let allowed = self.share.saturating_sub(held) + (self.budget / 2).saturating_sub(self.pooled);
            let room =
                allowed.min(appetite.saturating_sub(held)).min(self.budget.saturating_sub(self.held)).min(DRAIN_BYTES);
            // Tiny drains cost more than they bring. One that holds nothing always gets a message.
            if self.held < self.budget && (held == 0 || room > (held / 4).min(DRAIN_BYTES / 4)) {
                let max_messages = (room / (account.mean_size + OVERHEAD)).max(1);
                self.draining = Some(id);
                return Some(Action::Drain {
                    partition: account.partition.clone(),
                    max_messages,
                    max_bytes: room.max(1),
                });
            }
            if !std::mem::replace(&mut account.blocked, true) {
                cramped.push(id);
            }
            account.backed_up = true;
            account.report(env);
            let overflows = account.queue_cost.map_or(self.overflows, |_| account.overflows);
            if overflows {
                account.park(env);
                self.turns.forget(id);
                cramped.push(id);
            }
            if (overflows || self.keep_flowing(id, cramped, env)) && held == 0 {
                self.accounts.entry(id).and_modify(|account| (account.in_line, account.starved) = (true, true));
                self.starved.push_back(id);
            }
        }
    }

    /// Gets a partition a turn, or else parks it. Those that are parked are added to `changed`.
    fn keep_flowing(&mut self, id: AssignmentId, changed: &mut Vec<AssignmentId>, env: &mut Env) -> bool {
        let Some(account) = self.accounts.get_mut(&id) else { return false };
        if self.turns.claim(id, account.queue_cost.unwrap_or(self.queue_cost), env.instant()) {
            return true;
        }
        account.park(env);
        changed.push(id);
        // Those that haven't had their first fetch are likely to be behind too, and it would be thrown away.
        if std::mem::take(&mut self.has_strangers) {
            for (id, other) in &mut self.accounts {
                if other.flowing && !other.heard_from && !other.readable && !self.turns.has(*id) {
                    other.park(env);
                    changed.push(*id);
                }
            }
        }
        false
    }

    /// Takes in the answer to the last drain. Says whose it is.
    pub(super) fn drained(
        &mut self,
        drained: &Drained,
        changed: &mut Vec<AssignmentId>,
        env: &mut Env,
    ) -> Option<AssignmentId> {
        let id = self.draining.take()?;
        let account = self.accounts.get_mut(&id)?;
        let pace = account.drained(drained, &env.settings);
        if let Some(cost) = account.queue_cost.filter(|_| !drained.messages.is_empty()) {
            (self.queue_cost, self.overflows) = (cost, account.overflows);
            self.turns.served(id, cost, env.instant());
        }
        match pace {
            Some(Pace::CaughtUp) => self.turns.forget(id),
            Some(Pace::Behind) => _ = self.keep_flowing(id, changed, env),
            None => {}
        }
        Some(id)
    }

    /// Gives turns to the partitions that wait for one. Those whose state changes are added to `changed`.
    pub(super) fn rotate(&mut self, changed: &mut Vec<AssignmentId>, env: &mut Env) {
        // One that waits for the budget keeps its turn, or it would lose its place in that line too.
        while let Some((id, granted)) =
            self.turns.rotate(env.instant(), |id| self.accounts.get(&id).is_some_and(|at| at.starved))
        {
            if let Some(account) = self.accounts.get_mut(&id) {
                if granted {
                    account.set_flowing(true, env)
                } else {
                    account.park(env)
                }
                changed.push(id);
            }
        }
    }
}
