//! Builds the job that a scheduler is planning, and enforces the route's limits on it.

use std::time::{Instant, SystemTime};

use super::commit_mode::CommitMode;
use super::deferrals::Deferrals;
use super::filters::Filters;
use super::lanes::Lanes;
use super::ledger::Ledger;
use super::paused_keys::PausedKeys;
use super::retries::Retries;
use crate::model::message::{LaneId, Message, Offset};
use crate::model::time::{after, earliest};
use crate::routing::extension::{BuildJob, FilterContext, Offered};

/// The job so far.
#[derive(Default)]
pub(crate) struct Draft {
    pub(crate) messages: Vec<Message>,
    pub(crate) offsets: Vec<Offset>,
    bytes: usize,
    /// A message that has failed before. It comes first in its job, which inherits its attempts and its size limit.
    retried: Option<Offset>,
    narrowed_to: Option<usize>,
    /// The most messages that the filters allow in the job.
    allowed: Option<usize>,
    pub(crate) failures: u32,
    /// The messages that filters dropped during planning.
    pub(crate) dropped: Vec<Offset>,
    /// The messages that went to wait behind deferred ones of their keys.
    pub(crate) diverted: Vec<Offset>,
    /// The messages whose keys are paused, each with the end of its pause.
    pub(crate) paused: Vec<(Offset, SystemTime)>,
    /// When a batch that is too small has waited long enough.
    pub(crate) batch_deadline: Option<Instant>,
    pub(crate) rewind: bool,
    pub(crate) misuse: Option<String>,
}

pub(crate) struct JobBuilder<'a> {
    pub(crate) draft: Draft,
    pub(crate) ledger: &'a mut Ledger,
    pub(crate) retries: &'a Retries,
    pub(crate) lanes: &'a Lanes,
    pub(crate) mode: &'a CommitMode,
    pub(crate) filters: &'a mut Filters,
    pub(crate) deferrals: Option<&'a mut Deferrals>,
    pub(crate) cx: FilterContext<'a>,
    /// The highest offset that the job may have: during a handover, before a deferred seek, or at a crash's
    /// culprit.
    pub(crate) ceiling: Option<Offset>,
    /// No more messages can come for now, so no batch should wait for them.
    pub(crate) no_room: bool,
    pub(crate) paused_keys: &'a PausedKeys,
    /// The most messages that a job may get, whatever the route allows.
    pub(crate) most: usize,
    pub(crate) is_probe: bool,
}

impl JobBuilder<'_> {
    /// The most messages that this job may have.
    #[inline]
    fn most(&self) -> usize {
        let most = self.draft.narrowed_to.unwrap_or(self.cx.scope.route.max_messages).min(self.most);
        self.draft.allowed.map_or(most, |allowed| allowed.min(most))
    }

    #[cold]
    fn misused(&mut self, offset: Offset, why: &str) -> Offered {
        self.draft.misuse = Some(format!("it planned offset {offset}, which {why}"));
        Offered::Refused
    }
}

impl BuildJob for JobBuilder<'_> {
    #[inline]
    fn is_free(&self, lane: LaneId) -> bool {
        self.lanes.is_free(lane)
    }

    fn is_ripe(&mut self, first: Offset) -> bool {
        let route = &self.cx.scope.route;
        if self.no_room || self.ceiling.is_some() || self.retries.get(first).is_some() {
            return true;
        }
        let Some(place) = self.ledger.find(first) else { return true };
        let batch_deadline = after(self.ledger.arrival(place), route.max_wait_time);
        if batch_deadline > self.cx.now.instant() {
            self.draft.batch_deadline = earliest([self.draft.batch_deadline, Some(batch_deadline)]);
        }
        batch_deadline <= self.cx.now.instant()
    }

    #[inline]
    fn add(&mut self, offset: Offset) -> Offered {
        if self.deferrals.as_mut().is_some_and(|deferrals| deferrals.take_listed(offset)) {
            return Offered::Done;
        }
        let Some(place) = self.ledger.find(offset) else {
            return if offset < self.ledger.frontier() || self.deferrals.is_some() {
                Offered::Done
            } else {
                self.misused(offset, "was never admitted")
            };
        };
        if self.ledger.is_running(place) {
            // A message may come back from the store before the scheduler has dropped it, and is then listed twice.
            return if self.deferrals.is_some() { Offered::Done } else { self.misused(offset, "is in a job already") };
        }
        let retry = self.retries.get(offset);
        if retry.is_some_and(|retry| retry.is_held()) {
            return Offered::Held;
        }
        let (message, draft, route) = (self.ledger.message(place), &self.draft, &self.cx.scope.route);
        let misfit = retry.is_some() || Some(offset) < draft.retried || draft.bytes + message.size() > route.max_bytes;
        let barred = draft.rewind || self.ceiling.is_some_and(|top| offset > top);
        if barred || (!draft.offsets.is_empty() && (misfit || self.is_full())) {
            return Offered::Refused;
        }
        if let Some(deferrals) = &mut self.deferrals
            && deferrals.intercept(message, self.ledger.is_recalled(offset), self.cx.now)
        {
            self.filters.leave_line();
            self.ledger.forget_recalled(offset);
            self.draft.diverted.push(offset);
            return Offered::Done;
        }
        if !self.paused_keys.is_empty()
            && let Some(until) = self.paused_keys.until(message, route, self.cx.now.wall())
        {
            self.draft.paused.push((offset, until));
            return Offered::Held;
        }
        if !self.filters.is_empty() {
            let leads = draft.offsets.is_empty();
            if leads {
                // A throttle can't tell when a per-message job's later calls begin, so such a job gets one message.
                let most = if route.handler.is_per_message() { 1 } else { usize::MAX };
                match self.filters.allowance(&self.cx) {
                    Some(0) => return Offered::Refused,
                    allowed => self.draft.allowed = allowed.map(|count| count.min(most)),
                }
            }
            if !self.filters.hand_out(message, leads, self.draft.allowed.is_some(), &self.cx) {
                self.ledger.finish(&[offset]);
                self.draft.dropped.push(offset);
                return Offered::Done;
            }
        }
        let draft = &mut self.draft;
        if let Some(retry) = retry {
            (draft.retried, draft.narrowed_to, draft.failures) = (Some(offset), retry.narrowed_to(), retry.failures());
        }
        draft.bytes += message.size();
        draft.messages.push(message.clone());
        draft.offsets.push(offset);
        self.ledger.lend(place);
        Offered::Taken
    }

    fn add_run(&mut self, first: Offset, count: usize) -> usize {
        let is_plain = self.deferrals.is_none() && self.paused_keys.is_empty() && self.filters.is_empty();
        if !is_plain || !self.retries.is_empty() || self.ceiling.is_some() || self.draft.rewind {
            return 0;
        }
        let count = count.min(self.most().saturating_sub(self.draft.offsets.len()));
        let room = self.cx.scope.route.max_bytes.saturating_sub(self.draft.bytes);
        let (messages, size) = self.ledger.lend_run(first, count, room);
        self.draft.bytes += size;
        self.draft.messages.extend_from_slice(messages);
        self.draft.offsets.extend((0..messages.len() as i64).map(|index| Offset::new(first.get() + index)));
        messages.len()
    }

    fn reserve(&mut self, messages: usize) {
        let messages = messages.min(self.cx.scope.route.max_messages);
        self.draft.messages.reserve(messages);
        self.draft.offsets.reserve(messages);
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.draft.offsets.len() >= self.most()
    }

    fn taken(&self) -> &[Offset] {
        &self.draft.offsets
    }

    fn lowest_unmarked(&self) -> Option<Offset> {
        self.mode.lowest_unmarked()
    }

    fn rewind(&mut self) -> bool {
        self.draft.rewind |= self.ceiling.is_none() && self.lowest_unmarked().is_some();
        self.draft.rewind
    }

    fn message(&self, offset: Offset) -> Option<&Message> {
        self.ledger.get(offset)
    }

    fn is_probe(&self) -> bool {
        self.is_probe
    }

    fn done_until(&self) -> Offset {
        self.ledger.done_until()
    }
}
