//! Builds the job that a scheduler is planning, and enforces the route's limits on it.

use std::time::Instant;

use super::filters::Filters;
use super::lane::LaneState;
use super::ledger::Ledger;
use super::troubles::Troubles;
use crate::extension::{BuildJob, FilterContext, Offered};
use crate::message::{LaneId, Message, Offset};
use crate::time::{after, earliest};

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

pub(super) struct JobBuilder<'a> {
    pub(super) draft: Draft,
    pub(super) ledger: &'a mut Ledger,
    pub(super) troubles: &'a Troubles,
    pub(super) lanes: &'a [LaneState],
    pub(super) filters: &'a mut Filters,
    pub(super) cx: FilterContext<'a>,

    /// The highest offset that a job may have. During a stop, only holes below what is handled are filled.
    pub(super) ceiling: Option<Offset>,
    /// No more messages can come for now, so no batch should wait for them.
    pub(super) cramped: bool,
    /// A job gets only one message.
    pub(super) serial: bool,
}

impl JobBuilder<'_> {
    #[cold]
    fn misused(&mut self, offset: Offset, why: &str) -> Offered {
        self.draft.misuse = Some(format!("it planned offset {offset}, which {why}"));
        Offered::Refused
    }
}

impl BuildJob for JobBuilder<'_> {
    #[inline]
    fn is_free(&self, lane: LaneId) -> bool {
        self.lanes.get(lane.index()).is_none_or(LaneState::is_free)
    }

    fn is_ripe(&mut self, first: Offset) -> bool {
        let route = &self.cx.scope.route;
        if self.cramped || self.ceiling.is_some() || self.troubles.get(first).is_some() {
            return true;
        }
        let Some(place) = self.ledger.find(first) else { return true };
        let ripens = after(self.ledger.arrival(place), route.max_wait_time);
        if ripens > self.cx.now.instant() {
            self.draft.ripens = earliest([self.draft.ripens, Some(ripens)]);
        }
        ripens <= self.cx.now.instant()
    }

    #[inline]
    fn add(&mut self, offset: Offset) -> Offered {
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

    fn reserve(&mut self, messages: usize) {
        let messages = messages.min(self.cx.scope.route.max_messages);
        self.draft.messages.reserve(messages);
        self.draft.offsets.reserve(messages);
    }

    #[inline]
    fn is_full(&self) -> bool {
        let most = if self.serial { 1 } else { self.draft.narrowed_to.unwrap_or(self.cx.scope.route.max_messages) };
        self.draft.offsets.len() >= self.draft.allowed.map_or(most, |allowed| allowed.min(most))
    }

    fn taken(&self) -> &[Offset] {
        &self.draft.offsets
    }

    fn lowest_unmarked(&self) -> Option<Offset> {
        self.lanes.iter().filter_map(|lane| lane.unmarked.lowest()).min()
    }

    fn rewind(&mut self) -> bool {
        self.draft.rewind |= self.ceiling.is_none() && self.lowest_unmarked().is_some();
        self.draft.rewind
    }

    fn message(&self, offset: Offset) -> Option<&Message> {
        self.ledger.get(offset)
    }

    fn done_until(&self) -> Offset {
        self.ledger.done_until()
    }
}
