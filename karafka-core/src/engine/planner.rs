//! The means by which a scheduler puts a job together, within the route's limits.

use std::fmt;
use std::time::Instant;

use super::filters::Filters;
use super::lane::LaneState;
use super::ledger::Ledger;
use super::troubles::Troubles;
use crate::events::Source;
use crate::extension::FilterContext;
use crate::message::{LaneId, Message, Offset};
use crate::time::{Now, after, earliest};

/// What became of a message that was offered to a [`Planner`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Offered {
    /// It is in the job.
    Taken,
    /// It is done already. Forget it.
    Done,
    /// It waits for a backoff or for the dead letter topic, until it is
    /// [released](crate::extension::Coordinate::released).
    Held,
    /// It can't be in this job, which is full, or may not start with it during a stop or while a
    /// filter allows nothing. Offer it again for a later one.
    Refused,
}

/// The job so far.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) messages: Vec<Message>,
    pub(super) offsets: Vec<Offset>,
    bytes: usize,
    /// The message that has failed before. It leads the job, which takes its attempts and its limit.
    troubled: Option<Offset>,
    narrowed_to: Option<usize>,
    /// The most messages that filters allow it.
    allowed: Option<usize>,
    pub(super) failures: u32,
    /// What filters dropped on the way.
    pub(super) dropped: Vec<Offset>,
    /// When a batch that is too small has waited long enough.
    pub(super) ripens: Option<Instant>,
    pub(super) rewind: bool,
    pub(super) misuse: Option<String>,
}

/// Puts one job together for a [`Coordinate`](crate::extension::Coordinate).
pub struct Planner<'a> {
    pub(super) draft: Draft,
    pub(super) ledger: &'a mut Ledger,
    pub(super) troubles: &'a Troubles,
    pub(super) lanes: &'a [LaneState],
    pub(super) filters: &'a mut Filters,
    pub(super) cx: FilterContext<'a>,
    pub(super) source: &'a Source,
    /// The highest offset that a job may have. During a stop, only holes below what is handled are filled.
    pub(super) ceiling: Option<Offset>,
    /// No more messages can come for now, so no batch should wait for them.
    pub(super) cramped: bool,
    /// A job gets only one message.
    pub(super) serial: bool,
}

impl Planner<'_> {
    /// Whether a lane can have a job. One that is running a hook can't.
    #[inline]
    pub fn is_free(&self, lane: LaneId) -> bool {
        self.lanes.get(lane.index()).is_none_or(LaneState::is_free)
    }

    /// Whether `count` waiting messages, the oldest at `first`, should start now under the route's
    /// `min_messages`. If not, the scheduler is asked again when they have waited long enough.
    pub fn is_ripe(&mut self, first: Offset, count: usize) -> bool {
        let route = &self.cx.scope.route;
        if count >= route.min_messages || self.cramped || self.ceiling.is_some() || self.troubles.get(first).is_some() {
            return true;
        }
        let Some(place) = self.ledger.find(first) else { return true };
        let ripens = after(self.ledger.arrival(place), route.max_wait_time);
        if ripens > self.cx.now.instant() {
            self.draft.ripens = earliest([self.draft.ripens, Some(ripens)]);
        }
        ripens <= self.cx.now.instant()
    }

    /// Offers a message for the job. The job gets its messages in offset order, in whatever order
    /// they are offered.
    #[inline]
    pub fn add(&mut self, offset: Offset) -> Offered {
        let Some(place) = self.ledger.find(offset) else {
            return if offset < self.ledger.frontier() {
                Offered::Done
            } else {
                self.misused(offset, "was never admitted")
            };
        };
        if self.ledger.is_running(place) {
            return self.misused(offset, "is in a job already");
        }
        let trouble = self.troubles.get(offset);
        if trouble.is_some_and(|trouble| trouble.is_held()) {
            return Offered::Held;
        }
        let (message, draft, route) = (self.ledger.message(place), &self.draft, &self.cx.scope.route);
        let misfit =
            trouble.is_some() || Some(offset) < draft.troubled || draft.bytes + message.size() > route.max_bytes;
        let barred = draft.rewind || self.ceiling.is_some_and(|top| offset > top);
        if barred || (!draft.offsets.is_empty() && (misfit || self.is_full())) {
            return Offered::Refused;
        }
        if !self.filters.is_empty() {
            let leads = draft.offsets.is_empty();
            if leads {
                // A job's later calls would begin at a time that nobody can tell.
                let most = if route.handler.is_per_message() { 1 } else { usize::MAX };
                match self.filters.allowance(&self.cx) {
                    Some(0) => return Offered::Refused,
                    allowed => self.draft.allowed = allowed.map(|count| count.min(most)),
                }
            }
            if !self.filters.hand_out(message, leads, self.draft.allowed.is_some(), &self.cx) {
                self.ledger.finish(offset);
                self.draft.dropped.push(offset);
                return Offered::Done;
            }
        }
        let draft = &mut self.draft;
        if let Some(trouble) = trouble {
            (draft.troubled, draft.narrowed_to, draft.failures) =
                (Some(offset), trouble.narrowed_to, trouble.attempts.failures);
        }
        draft.bytes += message.size();
        draft.messages.push(message.clone());
        draft.offsets.push(offset);
        self.ledger.lend(place);
        Offered::Taken
    }

    /// Makes room for about this many messages at once, which spares growing the job bit by bit.
    pub fn reserve(&mut self, messages: usize) {
        let messages = messages.min(self.cx.scope.route.max_messages);
        self.draft.messages.reserve(messages);
        self.draft.offsets.reserve(messages);
    }

    /// Whether the job has as many messages as it may.
    #[inline]
    pub fn is_full(&self) -> bool {
        let most = if self.serial { 1 } else { self.draft.narrowed_to.unwrap_or(self.cx.scope.route.max_messages) };
        self.draft.offsets.len() >= self.draft.allowed.map_or(most, |allowed| allowed.min(most))
    }

    /// The messages taken so far, in the order that they were offered.
    pub fn taken(&self) -> &[Offset] {
        &self.draft.offsets
    }

    /// Whether the route's handler takes one message at a time.
    pub fn is_per_message(&self) -> bool {
        self.cx.scope.route.handler.is_per_message()
    }

    /// Whether [`Plan::shed_after`](crate::extension::Plan::shed_after) has an effect on this route.
    pub fn can_shed(&self) -> bool {
        self.cx.scope.route.handler.can_shed() && !self.cx.scope.route.manual_offsets
    }

    /// Whether only marks count as done, so that a lane's consumer may keep messages in a buffer.
    pub fn has_manual_offsets(&self) -> bool {
        self.cx.scope.route.manual_offsets
    }

    /// With manual offsets, the lowest offset that some lane has handled and not marked.
    pub fn lowest_unmarked(&self) -> Option<Offset> {
        self.lanes.iter().filter_map(|lane| lane.unmarked.lowest()).min()
    }

    /// Empties every buffer, which must happen before a key changes lanes: once no job runs, the
    /// instances are dropped, the scheduler is [cleared](crate::extension::Coordinate::clear), and
    /// what is unmarked comes again. Nothing more can be added until then.
    ///
    /// Returns whether it will. It won't if nothing is unmarked, or while the partition is being given up.
    /// One that still waits for a hook when that begins is called off.
    pub fn rewind(&mut self) -> bool {
        self.draft.rewind |= self.ceiling.is_none() && self.lowest_unmarked().is_some();
        self.draft.rewind
    }

    /// The route's `min_messages`.
    pub fn min_messages(&self) -> usize {
        self.cx.scope.route.min_messages
    }

    /// The route's `max_messages`.
    pub fn max_messages(&self) -> usize {
        self.cx.scope.route.max_messages
    }

    /// A message that isn't done.
    pub fn message(&self, offset: Offset) -> Option<&Message> {
        self.ledger.get(offset)
    }

    /// The first offset that hasn't been handled or given up on.
    pub fn done_until(&self) -> Offset {
        self.ledger.done_until()
    }

    /// The time. Use it in place of the system's clocks.
    pub fn now(&self) -> Now {
        self.cx.now
    }

    /// For reporting errors.
    pub fn source(&self) -> &Source {
        self.source
    }

    #[cold]
    fn misused(&mut self, offset: Offset, why: &str) -> Offered {
        self.draft.misuse = Some(format!("it planned offset {offset}, which {why}"));
        Offered::Refused
    }
}

impl fmt::Debug for Planner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Planner")
            .field("partition", self.cx.scope)
            .field("taken", &self.draft.offsets)
            .finish_non_exhaustive()
    }
}
