//! Backpressure: which partition is drained next and by how much, and which are fetched at all.
//!
//! Ledgers share one budget. A quarter of it is divided evenly, so that no partition can take
//! another's part, and half is a pool. The rest is for partitions that arrive when the others have
//! filled their larger parts, and for messages larger than a part.
//!
//! A partition without room is left unread, which makes librdkafka stop fetching it once its queue
//! is full. That queue then needs a [turn](super::turns).

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use super::env::Env;
use super::turns::Turns;
use crate::events::{Event, PauseReason};
use crate::handler::AssignmentId;
use crate::message::{Message, OVERHEAD, Offset, TopicPartition};
use crate::protocol::{Action, Drained};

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
    /// `from` is not where the last drain ended.
    pub(super) moved: bool,
    pub(super) may_drain: bool,
    pub(super) held: usize,
    /// The most that it has a use for.
    pub(super) appetite: usize,
    /// It only waits, so it can give its memory back.
    pub(super) resting: bool,
}

struct Account {
    partition: TopicPartition,
    demand: Demand,
    flowing: bool,
    readable: bool,
    /// It is in `ready` or in `starved`.
    in_line: bool,
    starved: bool,
    /// It had something to read and no room, and hasn't been drained since.
    blocked: bool,
    /// librdkafka's queue is presumed full, so nothing is being fetched.
    backed_up: bool,
    /// It is paused for want of a turn.
    parked: bool,
    mean_size: usize,
    reported: Option<PauseReason>,
}

impl Account {
    fn can_drain(&self) -> bool {
        self.flowing && self.readable && self.demand.may_drain
    }

    fn set_flowing(&mut self, flowing: bool, env: &mut Env) {
        let (partition, from) = (self.partition.clone(), self.demand.from);
        if flowing {
            env.actions.push_back(Action::Fetch { partition, from });
        } else if self.flowing {
            env.actions.push_back(Action::Pause { partition });
        }
        (self.flowing, self.readable, self.blocked, self.backed_up) = (flowing, false, false, false);
    }

    fn report(&mut self, env: &Env) {
        let stopped = self.demand.flow == Flow::Paused || self.parked || self.backed_up;
        let (partition, reason) = (&self.partition, stopped.then_some(self.demand.reason));
        if self.demand.flow != Flow::Off && std::mem::replace(&mut self.reported, reason) != reason {
            env.source.emit(reason.map_or(Event::Resumed { partition }, |reason| Event::Paused {
                partition,
                reason,
                now: env.now,
            }));
        }
    }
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
            turns: Turns::new(env.settings.prefetch_bytes, env.settings.traits),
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
        let account = Account {
            partition,
            demand,
            flowing: false,
            readable: false,
            in_line: false,
            starved: false,
            blocked: false,
            backed_up: false,
            parked: false,
            mean_size: 1024,
            reported: None,
        };
        self.accounts.insert(id, account);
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
            account.parked = false;
            self.turns.forget(id);
        } else if account.parked {
            let has_use = demand.appetite == usize::MAX && self.pooled < self.budget / 2;
            if demand.held == 0 || (!demand.resting && (has_use || demand.held <= self.share.min(demand.appetite) / 2))
            {
                self.turns.ask(id, account.mean_size);
            }
        } else if demand.moved || !account.flowing {
            account.set_flowing(true, env);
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
            if !self.turns.claim(id, account.mean_size, env.instant()) {
                account.set_flowing(false, env);
                account.parked = true;
                cramped.push(id);
            } else if held == 0 {
                (account.in_line, account.starved) = (true, true);
                self.starved.push_back(id);
            }
            account.report(env);
        }
    }

    /// Takes in the answer to the last drain, and says whose it is.
    pub(super) fn drained(&mut self, drained: &Drained, env: &Env) -> Option<AssignmentId> {
        let id = self.draining.take()?;
        let account = self.accounts.get_mut(&id)?;
        if let Some(mean) =
            drained.messages.iter().map(Message::size).sum::<usize>().checked_div(drained.messages.len())
        {
            account.mean_size = mean;
            self.turns.served(id, env.instant());
        }
        let traits = env.settings.traits;
        account.backed_up &=
            drained.left >= traits.queue_messages || drained.left * account.mean_size >= traits.queue_bytes;
        (account.readable, account.blocked) = (drained.left > 0, false);
        if drained.end.is_some() {
            self.turns.forget(id);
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
                account.set_flowing(granted, env);
                account.parked = !granted;
                changed.push(id);
            }
        }
    }
}
