//! The messages that have failed, with their attempts, their backoffs and their dead letters.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;
use std::time::{Duration, Instant};

use crate::model::error::{CommandError, KafkaError};
use crate::model::failure::Failure;
use crate::model::message::{LaneId, Offset};
use crate::model::reply::Replier;
use crate::processing::engine::failure_policy::Attempts;
use crate::telemetry::status::{Blocker, PAUSED_KEY};

/// What a failing message counts for in the memory budget, besides its own bytes.
pub(crate) const RETRY_WEIGHT: usize = 384;
/// The bytes kept of an error: a little more than a dead letter carries, so that the dead letter shows the cut.
const LONG_ERROR: usize = 1028;
/// With more failing messages than this, those after the first keep only `SHORT_ERROR` bytes while they wait.
const MANY: usize = 64;
const SHORT_ERROR: usize = 96;
const STATUS_ERROR_CHARS: usize = 1000;
/// A message that is held for this long has no next attempt.
const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Default)]
struct DeadLetter {
    /// Set while a send is unanswered.
    ticket: Option<u64>,
    /// The operator who asked for it.
    reply: Option<Replier>,
}

/// A message's first failure in this assignment.
#[derive(Clone, Copy)]
struct FirstFailure {
    at: Instant,
    /// How many of the route's jobs had failed by then.
    number: u64,
}

/// Why a message last had to wait.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Failure,
    /// The handler has chosen the wait, so nothing is wrong.
    Postponement,
    PausedKey,
}

/// One message that has failed, that its handler has postponed, or whose key is paused.
pub(crate) struct Retry {
    first_failure: Option<FirstFailure>,
    cause: Cause,
    attempts: Attempts,
    narrowed_to: Option<usize>,
    dead_letter: Option<DeadLetter>,
    /// The start of the last error's text. The error itself could hold any amount of memory.
    error: Option<Box<str>>,
    /// What the user should do, if retries alone won't get the message through.
    remedy: Option<Cow<'static, str>>,
    lane: LaneId,
    since: Instant,
    backoff: Option<Instant>,
}

impl Retry {
    pub(crate) fn failures(&self) -> u32 {
        self.attempts.failures
    }

    pub(crate) fn attempts(&self) -> Attempts {
        self.attempts
    }

    /// Whether it waits on purpose.
    pub(crate) fn is_postponed(&self) -> bool {
        self.cause != Cause::Failure && self.dead_letter.is_none()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.cause == Cause::PausedKey && self.is_backing_off()
    }

    /// The most messages in a job that starts with this one.
    pub(crate) fn narrowed_to(&self) -> Option<usize> {
        self.narrowed_to
    }

    pub(crate) fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    pub(crate) fn since(&self) -> Instant {
        self.first_failure.map_or(self.since, |first| first.at)
    }

    pub(crate) fn is_stuck(&self) -> bool {
        self.remedy.is_some()
    }

    pub(crate) fn is_backing_off(&self) -> bool {
        self.backoff.is_some()
    }

    /// How long the next owner should wait with a message that has failed here, unless it is being given up on or its
    /// key is paused. One that is stuck doesn't wait, since the next owner may have the fix.
    pub(crate) fn wait_after_handover(&self, now: Instant) -> Option<Duration> {
        let is_retried = self.error.is_some() && self.dead_letter.is_none() && self.cause != Cause::PausedKey;
        let until = self.backoff.filter(|_| !self.is_stuck());
        is_retried.then(|| until.map_or(Duration::ZERO, |until| until.saturating_duration_since(now)))
    }

    /// Whether the message may not be put into a job.
    pub(crate) fn is_held(&self) -> bool {
        self.backoff.is_some() || self.dead_letter.is_some()
    }

    pub(crate) fn has_waiting_operator(&self) -> bool {
        self.dead_letter.as_ref().is_some_and(|dead_letter| dead_letter.reply.is_some())
    }

    pub(crate) fn blocker(&self, offset: Offset, now: Instant) -> Blocker {
        let error = if self.is_paused() { Some(PAUSED_KEY) } else { self.error() };
        Blocker {
            offset,
            lane: self.lane,
            key: None,
            attempts: self.failures(),
            error: error.map(|error| error.chars().take(STATUS_ERROR_CHARS).collect()),
            remedy: self.remedy.as_deref().map(str::to_owned),
            age: now - if self.cause == Cause::Failure { self.since() } else { self.since },
            next_retry: self.backoff.map(|at| at - now).filter(|wait| *wait < NEVER),
        }
    }
}

#[derive(Default)]
pub(crate) struct Retries {
    messages: BTreeMap<Offset, Retry>,
    timers: BTreeSet<(Instant, Offset)>,
    dead_letters_due: BTreeSet<Offset>,
    dead_letters_in_flight: usize,
}

impl Retries {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.messages.len()
    }

    #[inline]
    pub(crate) fn get(&self, offset: Offset) -> Option<&Retry> {
        if self.is_empty() { None } else { self.messages.get(&offset) }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Offset, &Retry)> {
        self.messages.iter().map(|(offset, retry)| (*offset, retry))
    }

    /// The range must not run backwards.
    pub(crate) fn within(&self, range: impl RangeBounds<Offset>) -> Vec<Offset> {
        self.messages.range(range).map(|(offset, _)| *offset).collect()
    }

    fn entry(&mut self, offset: Offset, lane: Option<LaneId>, since: Instant) -> &mut Retry {
        let retry = self.messages.entry(offset).or_insert(Retry {
            first_failure: None,
            cause: Cause::Failure,
            attempts: Attempts::default(),
            narrowed_to: None,
            dead_letter: None,
            error: None,
            remedy: None,
            lane: LaneId::FIRST,
            since,
            backoff: None,
        });
        retry.lane = lane.unwrap_or(retry.lane);
        retry
    }

    /// Records a message's failure, and returns its counters for the failure policy to update. `number` is how many
    /// of the route's jobs have failed.
    pub(crate) fn failed(
        &mut self,
        offset: Offset,
        lane: LaneId,
        failure: &Failure,
        number: u64,
        now: Instant,
    ) -> &mut Attempts {
        let retry = self.entry(offset, Some(lane), now);
        retry.cause = if failure.is_postponement() { Cause::Postponement } else { Cause::Failure };
        if retry.cause == Cause::Postponement {
            retry.remedy = None;
        } else {
            retry.first_failure.get_or_insert(FirstFailure { at: now, number });
        }
        retry.error = Some(start_of(&failure.to_string(), LONG_ERROR));
        &mut retry.attempts
    }

    /// A deferred message is back, with the counters that it left with.
    pub(crate) fn resume(&mut self, offset: Offset, attempts: Attempts, now: Instant) {
        self.entry(offset, None, now).attempts = attempts;
    }

    /// Whether the message has failed, in this assignment or before it was deferred.
    pub(crate) fn has_failed(&self, offset: Offset) -> bool {
        self.get(offset).is_some_and(|retry| retry.attempts.failures > 0 || retry.attempts.waits > 0)
    }

    /// How many of the route's jobs had failed when this message first did.
    pub(crate) fn first_failure(&self, offset: Offset) -> Option<u64> {
        Some(self.get(offset)?.first_failure?.number)
    }

    /// Makes backoffs end at `now`.
    pub(crate) fn hurry(&mut self, postponed_too: bool, now: Instant) {
        for (_, offset) in self.timers.clone() {
            if postponed_too || !self.get(offset).is_some_and(Retry::is_postponed) {
                self.hold(offset, Some(now));
            }
        }
    }

    /// Holds a message because its key is paused. It keeps its attempts.
    pub(crate) fn pause(&mut self, offset: Offset, until: Instant, now: Instant) {
        let retry = self.entry(offset, None, now);
        (retry.cause, retry.remedy) = (Cause::PausedKey, None);
        self.hold(offset, Some(until));
    }

    /// Has the messages of paused keys offered again.
    pub(crate) fn unpause(&mut self, now: Instant) {
        let paused = Vec::from_iter(self.iter().filter(|(_, retry)| retry.is_paused()).map(|(offset, _)| offset));
        paused.into_iter().for_each(|offset| self.hold(offset, Some(now)));
    }

    /// Limits the jobs that start at `offset` to so many messages.
    pub(crate) fn narrow(&mut self, offset: Offset, lane: LaneId, messages: usize, now: Instant) {
        self.entry(offset, Some(lane), now).narrowed_to = Some(messages);
    }

    /// Returns whether a message that has failed became stuck just now.
    pub(crate) fn set_stuck(&mut self, offset: Offset, remedy: Cow<'static, str>) -> bool {
        self.messages
            .get_mut(&offset)
            .is_some_and(|retry| retry.remedy.replace(remedy).is_none() && retry.error.is_some())
    }

    /// Sets or ends a message's backoff.
    pub(crate) fn hold(&mut self, offset: Offset, until: Option<Instant>) {
        let is_crowded = self.len() > MANY && self.messages.keys().next() != Some(&offset);
        let Some(retry) = self.messages.get_mut(&offset) else { return };
        if is_crowded && until.is_some() {
            retry.error = retry.error.take().map(|error| start_of(&error, SHORT_ERROR));
        }
        if let Some(old) = std::mem::replace(&mut retry.backoff, until) {
            self.timers.remove(&(old, offset));
        }
        self.timers.extend(until.map(|until| (until, offset)));
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    /// Ends the first backoff if it is over. Returns its message, and whether that may run again. If not, its dead
    /// letter is due again.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<(Offset, bool)> {
        let (_, offset) = *self.timers.first().filter(|(at, _)| *at <= now)?;
        self.hold(offset, None);
        let is_dead_letter = self.get(offset)?.dead_letter.is_some();
        self.dead_letters_due.extend(is_dead_letter.then_some(offset));
        Some((offset, !is_dead_letter))
    }

    /// Forgets a message, and returns whether it was held. An operator who waits for its dead letter gets `refusal`.
    pub(crate) fn remove(&mut self, offset: Offset, refusal: impl FnOnce() -> CommandError) -> Option<bool> {
        let was_held = self.get(offset)?.is_held();
        self.hold(offset, None);
        if let Some(DeadLetter { ticket, reply }) = self.messages.remove(&offset)?.dead_letter {
            self.dead_letters_due.remove(&offset);
            self.dead_letters_in_flight -= usize::from(ticket.is_some());
            if let Some(reply) = reply {
                reply.send(Err(refusal()));
            }
        }
        Some(was_held)
    }

    /// Makes a message's dead letter due. Returns false if it is in flight already.
    pub(crate) fn queue_dead_letter(&mut self, offset: Offset, reply: Option<Replier>, now: Instant) -> bool {
        let retry = self.entry(offset, None, now);
        (retry.attempts.waits, retry.remedy) = (0, None);
        if retry.cause == Cause::PausedKey {
            retry.cause = Cause::Failure;
        }
        let dead_letter = retry.dead_letter.get_or_insert_default();
        dead_letter.reply = reply;
        if dead_letter.ticket.is_some() {
            return false;
        }
        self.hold(offset, None);
        self.dead_letters_due.insert(offset);
        true
    }

    pub(crate) fn due_dead_letters(&self) -> &BTreeSet<Offset> {
        &self.dead_letters_due
    }

    pub(crate) fn has_dead_letters_in_flight(&self) -> bool {
        self.dead_letters_in_flight > 0
    }

    pub(crate) fn dead_letter_sent(&mut self, offset: Offset, ticket: u64) {
        if let Some(dead_letter) = self.messages.get_mut(&offset).and_then(|retry| retry.dead_letter.as_mut()) {
            dead_letter.ticket = Some(ticket);
            self.dead_letters_due.remove(&offset);
            self.dead_letters_in_flight += 1;
        }
    }

    pub(crate) fn awaits_dead_letter(&self, offset: Offset, ticket: u64) -> bool {
        self.get(offset).and_then(|retry| retry.dead_letter.as_ref()?.ticket) == Some(ticket)
    }

    /// Passes a send's result to the operator who waits for it. Returns the message's counters, unless the send is outdated.
    pub(crate) fn dead_letter_answered(
        &mut self,
        offset: Offset,
        ticket: u64,
        result: &Result<(), KafkaError>,
    ) -> Option<&mut Attempts> {
        let retry = self.messages.get_mut(&offset)?;
        let dead_letter = retry.dead_letter.as_mut()?;
        dead_letter.ticket.take_if(|sent| *sent == ticket)?;
        self.dead_letters_in_flight -= 1;
        if let Some(reply) = dead_letter.reply.take() {
            reply.send(result.clone().map_err(Into::into));
        }
        Some(&mut retry.attempts)
    }
}

fn start_of(text: &str, bytes: usize) -> Box<str> {
    match (0..=bytes).rfind(|end| text.is_char_boundary(*end)).filter(|end| *end < text.len()) {
        Some(end) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}
