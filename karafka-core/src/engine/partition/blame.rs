//! What follows a failure: which message is blamed, and whether it waits, is narrowed down to, or
//! is given up on.

use std::borrow::Cow;
use std::time::Duration;

use super::Owned;
use super::transactions::UNSURE;
use crate::engine::env::Env;
use crate::engine::lane::Running;
use crate::error::KafkaError;
use crate::events::ErrorKind;
use crate::failure::{Failure, FailureKind};
use crate::handler::{Flag, Job};
use crate::message::Offset;
use crate::time::{after, broker_backoff};

const NO_WAY_OUT: &str = "the failure is permanent and the route can't give up on a message: mend the handler, \
    add a dead_letter_queue() or a skip() rule, or skip this offset with an operator's command";
const GUARDED: &str = "the flood guard has no token left, because so many messages in a row have failed: mend the \
    cause, dead-letter this offset with an operator's command, or wait for the guard to refill";

const UNTRACEABLE: &str = "the consumer holds unmarked messages, and any of them may be the cause, so none is given \
    up on: name the one at fault with Failure::at(), or skip it with an operator's command";

const TOO_SLOW: &str = "the message alone outlasts its transaction: raise the transactions' timeout(), or give the \
    route a shorter timeout(), so that the call fails and spends an attempt";

enum Sentence {
    Wait(Duration),
    Stuck(&'static str),
    Narrow,
    GiveUp,
}

impl Owned {
    /// Returns the message that is held as a result.
    pub(super) fn blame(&mut self, ended: &Running, failure: &Failure, env: &mut Env) -> Option<Offset> {
        let (job, blameless) = (&ended.job, ended.job.is_blameless());
        let culprit = if blameless { None } else { self.culprit(ended, failure) };
        // A per-message handler that marked its message and then failed has done nothing to the next.
        let innocent = !blameless && self.scope.route.handler.is_per_message() && ended.done > ended.job.failed_at();
        let front = ended.offsets.get(ended.done).copied().filter(|_| !innocent);
        let front = self.first_unmarked(ended).filter(|_| !blameless).or(front);
        let kind = match () {
            () if job.has(Flag::Uncommitted) => ErrorKind::TRANSACTION,
            () if blameless => ErrorKind::HOOK,
            () => ErrorKind::HANDLER,
        };
        let report = self.error(kind, failure.clone());
        if self.transactions.is_unsure() {
            env.source.report(report.with_consequence(UNSURE));
            return None;
        }
        let rewinds = self.scope.route.manual_offsets && !blameless;
        if rewinds {
            self.begin_recovery(job);
        }
        if failure.kind() == FailureKind::Fatal {
            return None;
        }
        let Some(offset) = culprit.or(front) else {
            if rewinds {
                self.recover_after_backoff(env);
            }
            env.source.report(report.with_consequence("the job had marked what it was given, which stays done"));
            return None;
        };

        self.troubles.entry(offset, job.lane, env.instant());
        self.troubles.set_error(offset, failure);
        let report = report.with_offset(offset).with_messages(self.ledger.get(offset).cloned().into_iter().collect());
        let consequence = match self.sentence(offset, culprit.is_some(), ended, failure, env) {
            Sentence::Wait(wait) => self.back_off(offset, wait, job, env),
            Sentence::Stuck(remedy) => {
                self.declare_stuck(offset, failure.clone(), remedy.into(), env);
                self.back_off(offset, self.scope.route.backoff.after(u32::MAX, &mut env.random), job, env)
            }
            Sentence::Narrow => self.narrow(ended, env),
            Sentence::GiveUp => {
                let topic = self.scope.route.give_up().and_then(|rule| rule.topic.clone());
                let fate = topic.as_ref().map_or("it is skipped".into(), |topic| format!("it goes to {topic}"));
                env.source.report(report.with_consequence(fate));
                if topic.is_some() {
                    self.queue_letter(offset, None, env)
                } else {
                    self.skip(offset, env)
                }
                return topic.map(|_| offset);
            }
        };
        if matches!(failure.kind(), FailureKind::Retryable | FailureKind::Permanent) {
            let prefix = if job.has(Flag::Opening) { "the consumer could not be made, and " } else { "" };
            env.source.report(report.with_consequence(format!("{prefix}{consequence}")));
        }
        self.troubles.get(offset)?.is_held().then_some(offset)
    }

    /// The message that the failure is known to belong to.
    pub(super) fn culprit(&self, ended: &Running, failure: &Failure) -> Option<Offset> {
        let unfinished = |offset: &Offset| ended.offsets[ended.done..].binary_search(offset).is_ok();
        // With manual offsets, a flush can fail on a message that an earlier job buffered.
        let buffered = |offset: &Offset| {
            self.lanes[ended.job.lane.index()].unmarked.ranges().any(|range| range.contains(offset))
                && !self.given_up.contains(*offset)
                && self.ledger.find(*offset).is_none()
        };
        let named = failure.culprit().and_then(|position| position.offset_in(self.scope.fingerprint));
        let alone = self.scope.route.handler.is_per_message() || ended.offsets.len() == 1;
        let in_hand = ended.offsets.get(ended.job.failed_at()).copied().filter(|offset| alone && unfinished(offset));
        let named =
            named.filter(|offset| buffered(offset) || (unfinished(offset) && (!alone || in_hand == Some(*offset))));
        named.or(in_hand.filter(|_| !self.has_buffer(ended)))
    }

    /// Whether the job's failure may be due to a message that an earlier call left unmarked.
    fn has_buffer(&self, ended: &Running) -> bool {
        self.lanes[ended.job.lane.index()].unmarked.lowest().is_some()
    }

    fn sentence(&mut self, offset: Offset, known: bool, ended: &Running, failure: &Failure, env: &mut Env) -> Sentence {
        let (route, plan, now) = (&self.scope.route, ended.plan, env.instant());
        // Halving a batch can't find a message that an earlier one left in a buffer.
        let untraceable = !known && self.has_buffer(ended);
        let trouble = self.troubles.entry(offset, plan.lane, now);
        if let FailureKind::RetryAfter(wait) = failure.kind() {
            return Sentence::Wait(wait);
        }
        if failure.kind() == FailureKind::Interrupted || ended.job.is_blameless() {
            trouble.waits = trouble.waits.saturating_add(1);
            let cause = failure.error().downcast_ref::<KafkaError>().filter(|_| ended.job.has(Flag::Uncommitted));
            return match cause {
                // Any rebalance refuses a transaction or two, and the route's backoff may be minutes.
                Some(cause) if cause.code().questions_ownership() => Sentence::Wait(broker_backoff(trouble.waits - 1)),
                Some(_) if ended.job.has(Flag::Overdue) && ended.offsets.len() == 1 => Sentence::Stuck(TOO_SLOW),
                _ => Sentence::Wait(route.backoff.after(trouble.waits, &mut env.random)),
            };
        }
        if !known && !untraceable && (plan.isolates || (plan.may_give_up && trouble.narrowed_to.is_some())) {
            return Sentence::Narrow;
        }
        trouble.failures = trouble.failures.saturating_add(1);
        let permanent = failure.kind() == FailureKind::Permanent;
        match route.give_up() {
            _ if !plan.may_give_up => {}
            None if permanent => return Sentence::Stuck(NO_WAY_OUT),
            Some(rule) if permanent || rule.max_retries.is_some_and(|retries| trouble.failures > retries) => {
                if untraceable {
                    return Sentence::Stuck(UNTRACEABLE);
                }
                let guarded = !permanent || rule.guard.covers_permanent;
                if guarded && !self.bucket.has_token(now) {
                    return Sentence::Stuck(GUARDED);
                }
                if known && guarded {
                    self.bucket.take();
                }
                return if known { Sentence::GiveUp } else { Sentence::Narrow };
            }
            _ => {}
        }
        Sentence::Wait(route.backoff.after(trouble.failures, &mut env.random))
    }

    fn back_off(&mut self, offset: Offset, wait: Duration, job: &Job, env: &Env) -> String {
        let now = env.instant();
        self.meters().retries.increment(1);
        self.scope.coordinator.back_off(now, after(now, wait));
        // A job that paused and then failed has said itself how long to wait.
        if job.has(Flag::OwnMarksOnly) && self.scope.coordinator.pause_tracker().is_manual(now) {
            return "it is tried again after the pause".into();
        }
        self.troubles.hold(offset, Some(after(now, wait)));
        if self.recovery.rewind {
            self.recovery.until = self.recovery.until.max(Some(after(now, wait)));
        }
        let attempt = self.troubles.get(offset).map_or(0, |trouble| trouble.failures).saturating_add(1);
        format!("attempt {attempt} follows in {wait:.1?}")
    }

    /// Halves a batch. Each half then runs on its own, and is halved at once if it fails.
    fn narrow(&mut self, ended: &Running, env: &Env) -> String {
        let unfinished = &ended.offsets[ended.done..];
        let (low, high) = unfinished.split_at(unfinished.len().div_ceil(2));
        for half in [low, high].into_iter().filter(|half| !half.is_empty()) {
            self.troubles.entry(half[0], ended.job.lane, env.instant()).narrowed_to = Some(half.len());
        }
        format!(
            "the batch of {} is split to find the message at fault, which Failure::at() would name",
            unfinished.len()
        )
    }

    pub(super) fn declare_stuck(&mut self, offset: Offset, cause: Failure, remedy: Cow<'static, str>, env: &Env) {
        let Some(trouble) = self.troubles.get_mut(offset) else { return };
        if trouble.remedy.replace(remedy.clone()).is_none() && trouble.error.is_some() {
            env.source.report(self.error(ErrorKind::STUCK, cause).with_offset(offset).with_consequence(remedy));
        }
    }

    /// With manual offsets, a failed instance may hold part of a batch, so it never runs again.
    pub(super) fn begin_recovery(&mut self, job: &Job) {
        self.lanes[job.lane.index()].seat.iter().for_each(|seat| seat.spoil());
        (self.recovery.rewind, self.recovery.optional) = (true, false);
        self.recall_jobs();
    }

    /// With manual offsets, a send that nobody awaits has failed between two jobs.
    pub(in crate::engine) fn send_failed(&mut self, job: &Job, failure: Failure, env: &mut Env) {
        if job.is_current() {
            self.begin_recovery(job);
            self.recover_after_backoff(env);
            env.source
                .report(self.error(ErrorKind::HANDLER, failure).with_consequence("what is not marked comes again"));
        }
    }

    pub(super) fn recover_after_backoff(&mut self, env: &mut Env) {
        self.recovery.failures = self.recovery.failures.saturating_add(1);
        let wait = self.scope.route.backoff.after(self.recovery.failures, &mut env.random);
        self.recovery.until = self.recovery.until.max(Some(after(env.instant(), wait)));
    }
}
