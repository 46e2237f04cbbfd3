//! One partition's fetching, and the estimated size of its queue in librdkafka.

use super::{Demand, Flow};
use crate::kafka::client::queue_size::{QUEUED_OVERHEAD, WIRE_OVERHEAD, capacity, queue_of};
use crate::model::message::{Message, OVERHEAD, TopicPartition};
use crate::model::protocol::{Action, Drained};
use crate::processing::engine::env::{EngineSettings, Env};
use crate::telemetry::events::{Event, PauseReason};

/// The size that messages are taken to have until some have come.
pub(super) const GUESSED_SIZE: usize = 1024;

/// The least that a queue's keys and headers must come to, for it to be paused and not left unread.
const LEAST_OVERFLOW: usize = 4 << 20;

/// What a drain that empties the queue shows about its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    CaughtUp,
    /// Its fetches come back full.
    Behind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FetchState {
    /// Paused at the partition's own request.
    Stopped,
    /// Paused until it gets a prefetch permit.
    Parked,
    /// Being fetched, with nothing to drain.
    Empty,
    Readable,
    /// The queue is presumed full, so librdkafka has stopped fetching.
    BackedUp,
    /// Backed up, and not drained since the memory budget last had no room for it.
    Blocked,
}

/// The line in which a partition waits for a drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Line {
    Ready,
    /// It holds no messages, and the whole budget is taken.
    Starved,
}

/// What a partition's queue takes if it is left unread.
#[derive(Clone, Copy)]
pub(super) struct QueueCost {
    pub(super) bytes: usize,
    /// Its messages are mostly keys and headers, which librdkafka doesn't count, so it would outgrow the budget.
    pub(super) overflows: bool,
}

pub(super) struct PartitionFetch {
    pub(super) partition: TopicPartition,
    pub(super) demand: Demand,
    pub(super) line: Option<Line>,
    state: FetchState,
    /// A fetch has been answered, with messages or with the partition's end.
    answered: bool,
    mean_size: usize,
    /// Known once messages have come.
    cost: Option<QueueCost>,
    /// The messages drained since the queue was last empty.
    burst: usize,
    reported: Option<PauseReason>,
}

impl PartitionFetch {
    pub(super) fn new(partition: TopicPartition, demand: Demand) -> Self {
        let (line, answered, cost, burst, reported) = Default::default();
        Self {
            partition,
            demand,
            line,
            state: FetchState::Stopped,
            answered,
            mean_size: GUESSED_SIZE,
            cost,
            burst,
            reported,
        }
    }

    pub(super) fn state(&self) -> FetchState {
        self.state
    }

    pub(super) fn cost(&self) -> Option<QueueCost> {
        self.cost
    }

    pub(super) fn pause_reason(&self) -> Option<PauseReason> {
        self.reported
    }

    pub(super) fn awaits_first_fetch(&self) -> bool {
        self.state == FetchState::Empty && !self.answered
    }

    pub(super) fn can_drain(&self) -> bool {
        matches!(self.state, FetchState::Readable | FetchState::BackedUp | FetchState::Blocked) && self.demand.may_drain
    }

    /// A drain of about `bytes`, and of one message at least.
    pub(super) fn drain(&self, bytes: usize) -> Action {
        let max_messages = (bytes / (self.mean_size + OVERHEAD)).max(1);
        Action::Drain { partition: self.partition.clone(), max_messages, max_bytes: bytes.max(1) }
    }

    pub(super) fn start(&mut self, env: &mut Env) {
        let Demand { from, epoch, .. } = self.demand;
        env.actions.push_back(Action::Fetch { partition: self.partition.clone(), from, epoch });
        (self.state, self.burst) = (FetchState::Empty, 0);
    }

    /// `state` is `Stopped` or `Parked`.
    pub(super) fn pause(&mut self, state: FetchState, env: &mut Env) {
        if !matches!(std::mem::replace(&mut self.state, state), FetchState::Stopped | FetchState::Parked) {
            env.actions.push_back(Action::Pause { partition: self.partition.clone() });
        }
    }

    pub(super) fn set_readable(&mut self) {
        if self.state == FetchState::Empty {
            self.state = FetchState::Readable;
        }
    }

    /// Returns whether it wasn't blocked before.
    pub(super) fn block(&mut self) -> bool {
        std::mem::replace(&mut self.state, FetchState::Blocked) != FetchState::Blocked
    }

    pub(super) fn drained(&mut self, drained: &Drained, settings: &EngineSettings) -> Option<Pace> {
        let (count, left, traits) = (drained.messages.len(), drained.left, settings.traits);
        if let Some(mean) = drained.messages.iter().map(Message::size).sum::<usize>().checked_div(count) {
            let values = drained.messages.iter().filter_map(Message::payload).map(<[u8]>::len).sum::<usize>() / count;
            let uncounted = capacity(values, traits).saturating_mul(mean - values);
            let overflows = uncounted > LEAST_OVERFLOW.max(settings.prefetch_bytes / 4);
            let full = queue_of(capacity(if overflows { mean } else { values }, traits), mean, traits);
            // The limits on a fetch apply before decompression, so a queue may be far larger than they say.
            let seen = (count + left).saturating_mul(mean + QUEUED_OVERHEAD).max(full);
            let bytes = self.cost.filter(|_| self.burst > 0).map_or(seen, |cost| cost.bytes.max(seen));
            (self.mean_size, self.cost) = (mean, Some(QueueCost { bytes, overflows }));
        }
        let is_full = left >= traits.queue_messages || left * self.mean_size >= traits.queue_bytes;
        self.state = match self.state {
            _ if left == 0 => FetchState::Empty,
            FetchState::BackedUp | FetchState::Blocked if is_full => FetchState::BackedUp,
            _ => FetchState::Readable,
        };
        self.burst += count;
        self.answered |= count > 0 || (left == 0 && drained.end.is_some());
        if left > 0 || (self.burst == 0 && drained.end.is_none()) {
            return None;
        }
        let full = std::mem::take(&mut self.burst) * (self.mean_size + WIRE_OVERHEAD) >= traits.fetch_bytes / 2;
        Some(if full && drained.end.is_none() { Pace::Behind } else { Pace::CaughtUp })
    }

    /// Tells observers when fetching has stopped or resumed.
    pub(super) fn report(&mut self, env: &Env) {
        let is_held_back = matches!(self.state, FetchState::Parked | FetchState::BackedUp | FetchState::Blocked);
        let reason = (is_held_back || self.demand.flow == Flow::Paused).then_some(self.demand.reason);
        if self.demand.flow != Flow::Off && std::mem::replace(&mut self.reported, reason) != reason {
            let (partition, now) = (&self.partition, env.now);
            env.source.emit(reason.map_or(Event::Resumed { partition }, |reason| Event::Paused {
                partition,
                reason,
                now,
            }));
        }
    }
}
