//! What the intake knows of one partition's fetching.

use super::{Demand, Flow};
use crate::client::ClientTraits;
use crate::engine::env::{EngineSettings, Env};
use crate::events::{Event, PauseReason};
use crate::message::{Message, TopicPartition};
use crate::protocol::{Action, Drained};

/// What librdkafka spends on a queued message besides its bytes.
const QUEUED_OVERHEAD: usize = 300;
/// On the wire, even an empty message takes several bytes.
const WIRE_OVERHEAD: usize = 10;
/// The size that messages are taken to have until some have come.
pub(super) const GUESSED_SIZE: usize = 1024;

/// The least that a queue's keys and headers must come to, for it to be paused and not left unread.
const LEAST_OVERFLOW: usize = 4 << 20;

/// How many messages fill a queue. librdkafka counts only the bytes of their values.
fn capacity(value_size: usize, traits: ClientTraits) -> usize {
    traits.queue_messages.min(traits.queue_bytes / value_size.max(1))
}

/// What a queue of so many messages of this size takes, with the fetch that overshoots it.
fn queue_of(count: usize, size: usize, traits: ClientTraits) -> usize {
    (count + traits.fetch_bytes / (size + WIRE_OVERHEAD) + 2).saturating_mul(size + QUEUED_OVERHEAD)
}

/// What a full queue takes, of messages whose values have this size.
pub(crate) fn full_queue(size: usize, traits: ClientTraits) -> usize {
    queue_of(capacity(size, traits), size, traits)
}

/// What the drain that empties a queue says of its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    CaughtUp,
    /// Its fetches come back full.
    Behind,
}

pub(super) struct Account {
    pub(super) partition: TopicPartition,
    pub(super) demand: Demand,
    pub(super) flowing: bool,
    pub(super) readable: bool,
    /// It waits for a drain: among the ready, or among the starved.
    pub(super) in_line: bool,
    pub(super) starved: bool,
    /// It had something to read and no room, and hasn't been drained since.
    pub(super) blocked: bool,
    /// librdkafka's queue is presumed full, so nothing is being fetched.
    pub(super) backed_up: bool,
    /// It is paused for want of a turn.
    pub(super) parked: bool,
    /// A fetch has been answered, with messages or with the partition's end.
    pub(super) heard_from: bool,
    pub(super) mean_size: usize,
    /// What its queue takes if left unread, once messages have come.
    pub(super) queue_cost: Option<usize>,
    /// Its messages are mostly keys and headers, so its queue would outgrow the budget if left unread.
    pub(super) overflows: bool,
    /// The messages drained since the queue was last empty.
    burst: usize,
    pub(super) reported: Option<PauseReason>,
}

impl Account {
    pub(super) fn new(partition: TopicPartition, demand: Demand) -> Self {
        Self {
            partition,
            demand,
            flowing: false,
            readable: false,
            in_line: false,
            starved: false,
            blocked: false,
            backed_up: false,
            parked: false,
            heard_from: false,
            mean_size: GUESSED_SIZE,
            queue_cost: None,
            overflows: false,
            burst: 0,
            reported: None,
        }
    }

    pub(super) fn can_drain(&self) -> bool {
        self.flowing && self.readable && self.demand.may_drain
    }

    pub(super) fn set_flowing(&mut self, flowing: bool, env: &mut Env) {
        if flowing {
            let Demand { from, epoch, .. } = self.demand;
            env.actions.push_back(Action::Fetch { partition: self.partition.clone(), from, epoch });
        } else if self.flowing {
            env.actions.push_back(Action::Pause { partition: self.partition.clone() });
        }
        (self.flowing, self.readable, self.blocked, self.backed_up, self.parked) =
            (flowing, false, false, false, false);
        self.burst = 0;
    }

    pub(super) fn park(&mut self, env: &mut Env) {
        self.set_flowing(false, env);
        self.parked = true;
    }

    pub(super) fn drained(&mut self, drained: &Drained, settings: &EngineSettings) -> Option<Pace> {
        let (count, left, traits) = (drained.messages.len(), drained.left, settings.traits);
        if let Some(mean) = drained.messages.iter().map(Message::size).sum::<usize>().checked_div(count) {
            let values = drained.messages.iter().filter_map(Message::payload).map(<[u8]>::len).sum::<usize>() / count;
            let uncounted = capacity(values, traits).saturating_mul(mean - values);
            self.overflows = uncounted > LEAST_OVERFLOW.max(settings.prefetch_bytes / 4);
            let full = queue_of(capacity(if self.overflows { mean } else { values }, traits), mean, traits);
            // The limits on a fetch apply before decompression, so a queue may be far larger than they say.
            let seen = (count + left).saturating_mul(mean + QUEUED_OVERHEAD).max(full);
            (self.mean_size, self.queue_cost) = (mean, self.queue_cost.filter(|_| self.burst > 0).max(Some(seen)));
        }
        self.backed_up &= left >= traits.queue_messages || left * self.mean_size >= traits.queue_bytes;
        (self.readable, self.blocked, self.burst) = (left > 0, false, self.burst + count);
        if left > 0 || (self.burst == 0 && drained.end.is_none()) {
            self.heard_from |= count > 0;
            return None;
        }
        self.heard_from = true;
        let full = std::mem::take(&mut self.burst) * (self.mean_size + WIRE_OVERHEAD) >= traits.fetch_bytes / 2;
        Some(if full && drained.end.is_none() { Pace::Behind } else { Pace::CaughtUp })
    }

    /// Tells observers when its fetching has stopped or gone on.
    pub(super) fn report(&mut self, env: &Env) {
        let stopped = self.demand.flow == Flow::Paused || self.parked || self.backed_up;
        let (partition, reason, now) = (&self.partition, stopped.then_some(self.demand.reason), env.now);
        if self.demand.flow != Flow::Off && std::mem::replace(&mut self.reported, reason) != reason {
            env.source.emit(reason.map_or(Event::Resumed { partition }, |reason| Event::Paused {
                partition,
                reason,
                now,
            }));
        }
    }
}
