//! What follows a failure: which message is blamed, and whether it waits, is narrowed down to, or
//! is given up on.

use std::borrow::Cow;
use std::time::Duration;

use super::Owned;
use super::transactions::UNSURE;
use crate::engine::env::Env;
use crate::engine::failure_policy::{Culprit, FailedJob, RetryDecision};
use crate::engine::lane::Running;
use crate::events::ErrorKind;
use crate::failure::{Failure, FailureKind};
use crate::handler::{FailedStep, Job, JobOutcome, Signal};
use crate::message::Offset;
use crate::time::after;

impl Owned {
    /// Returns the message that is held as a result.
    pub(super) fn blame(
        &mut self,
        ended: &Running,
        outcome: &JobOutcome,
        failure: &Failure,
        env: &mut Env,
    ) -> Option<Offset> {
        let (job, blameless) = (&ended.job, outcome.is_blameless());
        let culprit = if blameless { None } else { self.culprit(ended, failure) };
        // A per-message handler that marked its message and then failed has done nothing to the next.
        let innocent = !blameless && self.scope.route.handler.is_per_message() && ended.done > ended.job.failed_at();
        let front = ended.offsets.get(ended.done).copied().filter(|_| !innocent);
        let front = self.first_unmarked(ended).filter(|_| !blameless).or(front);
        let kind = match () {
            () if outcome.transaction_failed() => ErrorKind::TRANSACTION,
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
            self.begin_recovery(job, &failure);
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
        let has_buffer = self.has_buffer(ended);
        let trouble = self.troubles.entry(offset, job.lane, env.instant());
        let culprit = match culprit {
            Some(_) => Culprit::Known,
            None if has_buffer => Culprit::InBuffer,
            None => Culprit::InBatch { narrowing: trouble.narrowed_to.is_some() },
        };
        let failed = FailedJob { failure, outcome, plan: ended.plan, messages: ended.offsets.len(), culprit };
        let consequence = match self.policy.decide(&failed, &mut trouble.attempts, env.instant(), &mut env.random) {
            RetryDecision::Retry(wait) => self.back_off(offset, wait, job, env),
            RetryDecision::Stuck { wait, remedy } => {
                self.declare_stuck(offset, failure.clone(), remedy.into(), env);
                self.back_off(offset, wait, job, env)
            }
            RetryDecision::Narrow => self.narrow(ended, env),
            RetryDecision::GiveUp => {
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
            let prefix = if outcome.failed_step == FailedStep::CreateConsumer {
                "the consumer could not be made, and "
            } else {
                ""
            };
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

    fn back_off(&mut self, offset: Offset, wait: Duration, job: &Job, env: &Env) -> String {
        let now = env.instant();
        self.meters().retries.increment(1);

        // A job that paused and then failed has said itself how long to wait.
        if job.has(Signal::OwnMarksOnly) && self.scope.coordinator.pause_tracker().is_manual(now) {
            return "it is tried again after the pause".into();
        }
        self.troubles.hold(offset, Some(after(now, wait)));
        if self.awaits_rewind() {
            self.scope.coordinator.back_off(after(now, wait));
        }
        let attempt = self.troubles.get(offset).map_or(0, |trouble| trouble.attempts.failures).saturating_add(1);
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
    pub(super) fn begin_recovery(&mut self, job: &Job, failure: &Failure) {
        self.lanes[job.lane.index()].seat.iter().for_each(|seat| seat.invalidate());
        self.scope.coordinator.record_failure(job.lane, failure.clone());
        self.recall_jobs();
    }

    /// With manual offsets, a send that nobody awaits has failed between two jobs.
    pub(in crate::engine) fn send_failed(&mut self, job: &Job, failure: Failure, env: &mut Env) {
        if job.is_current() {
            self.begin_recovery(job, &failure);
            self.recover_after_backoff(env);
            env.source
                .report(self.error(ErrorKind::HANDLER, failure).with_consequence("what is not marked comes again"));
        }
    }

    pub(super) fn recover_after_backoff(&mut self, env: &mut Env) {
        self.scope.coordinator.count_attempt();
        let wait = self.scope.route.backoff.after(self.scope.coordinator.pause_tracker().attempts(), &mut env.random);
        self.scope.coordinator.back_off(after(env.instant(), wait));
    }
}
