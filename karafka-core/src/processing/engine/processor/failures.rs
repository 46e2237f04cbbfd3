//! Finds the message behind a failure, and carries out the [failure policy](crate::processing::engine::failure_policy)'s
//! decision: a backoff, a smaller batch, a dead letter or a skip.

use std::borrow::Cow;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PartitionProcessor;
use crate::model::error::{CommandError, KafkaError};
use crate::model::failure::{Failure, FailureKind};
use crate::model::message::{Offset, Topic};
use crate::model::reply::Replier;
use crate::model::time::{after, broker_backoff};
use crate::processing::engine::env::{Env, Work};
use crate::processing::engine::failure_policy::{Blame, Culprit, FailedJob, GUARDED, RetryDecision};
use crate::processing::engine::partition::{lanes::RunningJob, retries::Retry};
use crate::producer::dead_letter;
use crate::routing::handler::{FailedStep, Hook, Job, JobOutcome, Signal};
use crate::telemetry::events::{ErrorEvent, ErrorKind, Event};

pub(super) const UNKNOWN_OUTCOME: &str =
    "the transaction may have committed, so the partition resumes from the group's offset";

impl PartitionProcessor {
    /// Returns the message that is held as a result.
    pub(super) fn handle_failure(
        &mut self,
        ended: &RunningJob,
        outcome: &JobOutcome,
        failure: &Failure,
        env: &mut Env,
    ) -> Option<Offset> {
        let (job, blameless) = (&ended.job, outcome.is_blameless());
        let kind = match outcome.failed_step {
            FailedStep::Handler => ErrorKind::HANDLER,
            FailedStep::CreateConsumer | FailedStep::StartThread => ErrorKind::HOOK,
            FailedStep::Transaction { .. } => ErrorKind::TRANSACTION,
        };
        let error = self.error(kind, failure.clone());
        if self.mode.has_unknown_outcome() {
            env.report(error, UNKNOWN_OUTCOME);
            return None;
        }
        let rewinds = self.mode.manual().is_some() && !blameless;
        if rewinds {
            self.distrust_buffers(job, failure);
        }
        if failure.kind() == FailureKind::Fatal {
            return None;
        }
        let known = self.culprit(ended, failure).filter(|_| !blameless);
        // A per-message handler that marked its message and then failed hasn't touched the next one.
        let is_untouched = !blameless && self.scope.route.handler.is_per_message() && ended.done() > job.failed_at();
        let first = ended.unfinished().first().copied().filter(|_| !is_untouched);
        let Some(offset) = known.or(self.first_after_marks(ended).filter(|_| !blameless)).or(first) else {
            if rewinds {
                self.back_off_partition(env);
            }
            env.report(error, "the job had already marked its messages, so they are not retried");
            return None;
        };
        let culprit = match known {
            Some(_) => Culprit::Known,
            None if self.has_buffer(job) => Culprit::InBuffer,
            None => Culprit::InBatch { narrowing: self.retries.get(offset).and_then(Retry::narrowed_to).is_some() },
        };
        let blame = self.blame(offset, outcome, failure, env);
        let failed = FailedJob { blame, failure, outcome, plan: ended.plan, messages: ended.offsets().len(), culprit };
        let number = env.routes[self.route].outage.failures();
        let attempts = self.retries.failed(offset, job.lane, failure, number, env.instant());
        let decision = self.policy.decide(&failed, attempts, env.now, &mut env.random);
        let error = error.with_offset(offset).with_messages(self.ledger.get(offset).cloned().into_iter().collect());
        let consequence = match decision {
            RetryDecision::Retry(wait) => {
                // A batch without a culprit waits as a whole.
                let is_alone = known.is_some() || self.scope.route.handler.is_per_message();
                let waiting = if is_alone { std::slice::from_ref(&offset) } else { ended.unfinished() };
                self.defer(waiting, wait, blame, job, env).unwrap_or_else(|| self.back_off(offset, wait, job, env))
            }
            RetryDecision::Stuck { wait, remedy } => {
                self.declare_stuck(offset, failure.clone(), remedy.into(), env);
                // Only another message's success can tell the guard that this one is bad.
                let makes_room = remedy == GUARDED && self.is_in_the_way(offset);
                let deferred = makes_room.then(|| self.defer(&[offset], wait, blame, job, env)).flatten();
                if let Some(deferrals) = self.deferrals.as_mut().filter(|_| deferred.is_some()) {
                    // The store rounds its times up.
                    deferrals.await_guarded(after(env.instant(), wait.saturating_add(Duration::from_secs(1))));
                }
                deferred.unwrap_or_else(|| self.back_off(offset, wait, job, env))
            }
            RetryDecision::Narrow => self.narrow(ended, env),
            RetryDecision::GiveUp => {
                if blame != Blame::Message {
                    env.routes[self.route].outage.gave_up(env.now.instant());
                }
                self.give_up(offset, error, env);
                return self.dead_letter_topic().map(|_| offset);
            }
        };
        if failure.is_error() {
            let prefix = if outcome.failed_step == FailedStep::CreateConsumer {
                "the consumer could not be created, and "
            } else {
                ""
            };
            env.report(error.in_outage(blame != Blame::Message), format!("{prefix}{consequence}"));
        }
        self.retries.get(offset)?.is_held().then_some(offset)
    }

    pub(super) fn hook_ended(&mut self, hook: Hook, ended: &RunningJob, outcome: &JobOutcome, env: &mut Env) {
        let route = &mut env.routes[self.route];
        route.has_tick &= !(hook == Hook::Tick && outcome.default_hook);
        route.has_eofed &= !(hook == Hook::Eofed && outcome.default_hook);
        let Some(failure) = outcome.failure() else { return };
        let mut consequence = format!("that was the {} hook", hook.name());
        if outcome.failed_step == FailedStep::CreateConsumer {
            consequence = format!("the consumer could not be created for its {} hook", hook.name());
        } else if self.real_failure(outcome).is_none() {
            return;
        } else if self.mode.manual().is_some() && ended.job.is_current() {
            if self.culprit(ended, failure).is_some() {
                self.handle_failure(ended, outcome, failure, env);
                return;
            }
            self.distrust_buffers(&ended.job, failure);
            self.back_off_partition(env);
            consequence += "; what is not marked comes again";
        }
        if failure.kind() != FailureKind::Fatal {
            env.report(self.error(ErrorKind::HOOK, failure.clone()), consequence);
        }
    }

    /// With manual offsets, a send that nobody awaits has failed between two jobs.
    pub(crate) fn send_failed(&mut self, job: &Job, failure: Failure, env: &mut Env) {
        if job.is_current() {
            self.distrust_buffers(job, &failure);
            self.back_off_partition(env);
            env.report(self.error(ErrorKind::HANDLER, failure), "what is not marked comes again");
        }
    }

    /// The message that the failure is known to belong to.
    fn culprit(&self, ended: &RunningJob, failure: &Failure) -> Option<Offset> {
        let unfinished = |offset: &Offset| ended.unfinished().binary_search(offset).is_ok();
        // With manual offsets, a flush can fail on a message that an earlier job buffered.
        let buffered = |offset: Offset| {
            self.mode.manual().is_some_and(|manual| manual.is_buffered(ended.job.lane, offset))
                && self.ledger.find(offset).is_none()
        };
        let alone = self.scope.route.handler.is_per_message() || ended.offsets().len() == 1;
        let current = ended.offsets().get(ended.job.failed_at()).copied().filter(|offset| alone && unfinished(offset));
        let named = failure.culprit().and_then(|position| position.offset_in(self.scope.fingerprint));
        let named =
            named.filter(|offset| buffered(*offset) || (unfinished(offset) && (!alone || current == Some(*offset))));
        named.or(current.filter(|_| !self.has_buffer(&ended.job)))
    }

    /// Whether the job's failure may be due to a message that an earlier call left unmarked.
    fn has_buffer(&self, job: &Job) -> bool {
        self.mode.manual().is_some_and(|manual| manual.has_buffer(job.lane))
    }

    /// With manual offsets, a consumer that failed may hold part of a batch. It never runs again,
    /// and the recorded failure rewinds the partition.
    fn distrust_buffers(&mut self, job: &Job, failure: &Failure) {
        self.lanes.invalidate_consumer(job.lane);
        self.coordinator().record_failure(job.lane, failure.clone());
        self.recall_jobs();
    }

    /// For a failure that belongs to no message.
    fn back_off_partition(&self, env: &mut Env) {
        self.coordinator().count_attempt();
        let wait = self.scope.route.backoff.after(self.coordinator().pause_tracker().attempts(), &mut env.random);
        self.coordinator().back_off(after(env.instant(), wait));
    }

    /// A handler that paused and then failed has chosen its own wait.
    pub(super) fn is_paused_by(&self, job: &Job, env: &Env) -> bool {
        job.has(Signal::OwnMarksOnly) && self.coordinator().pause_tracker().is_manual(env.instant())
    }

    fn back_off(&mut self, offset: Offset, wait: Duration, job: &Job, env: &Env) -> String {
        self.meters().retries.increment(1);
        if self.is_paused_by(job, env) {
            return "it is tried again after the pause".into();
        }
        let until = after(env.instant(), wait);
        self.retries.hold(offset, Some(until));
        if self.awaits_rewind() {
            self.coordinator().back_off(until);
        }
        format!(
            "attempt {} follows in {wait:.1?}",
            self.retries.get(offset).map_or(0, Retry::failures).saturating_add(1)
        )
    }

    /// Ends the messages' backoffs that are over. In an outage they end [one at a time](Self::retry_as_probe).
    pub(super) fn end_backoffs(&mut self, env: &Env) {
        let is_over = self.retries.deadline().is_none() || self.cursor.deadline().is_some_and(|at| at <= env.instant());
        if is_over && !self.filters.is_blocking() {
            self.cursor.end_eviction();
        }
        while !self.is_probing(env) && self.end_backoff(env.instant()) {}
    }

    /// Returns whether a backoff was over.
    pub(super) fn end_backoff(&mut self, now: Instant) -> bool {
        let Some((offset, may_run)) = self.retries.expire(now) else { return false };
        if may_run {
            self.scheduler.call(|scheduler| scheduler.released(offset));
        }
        self.cursor.end_eviction();
        true
    }

    /// Halves a batch. Each half then runs on its own, and is halved again at once if it fails.
    fn narrow(&mut self, ended: &RunningJob, env: &Env) -> String {
        let count = ended.unfinished().len();
        for half in ended.unfinished().chunks(count.div_ceil(2).max(1)) {
            self.retries.narrow(half[0], ended.job.lane, half.len(), env.instant());
        }
        format!("the batch of {count} is split to find the message at fault, which Failure::at() would name")
    }

    pub(super) fn declare_stuck(&mut self, offset: Offset, cause: Failure, remedy: Cow<'static, str>, env: &Env) {
        if self.retries.set_stuck(offset, remedy.clone()) {
            let is_guarded = self.is_probing(env) && remedy == GUARDED;
            env.report(self.error_at(ErrorKind::STUCK, cause, offset).in_outage(is_guarded), remedy);
        }
    }

    pub(super) fn forget_retries(&mut self, range: impl RangeBounds<Offset>) {
        self.retries.within(range).into_iter().for_each(|offset| self.forget_retry(offset));
    }

    pub(super) fn forget_retry(&mut self, offset: Offset) {
        let refusal = || CommandError::Refused(format!("offset {offset} was dealt with in another way first"));
        let Some(was_held) = self.retries.remove(offset, refusal) else { return };
        self.handover.iter_mut().for_each(|handover| handover.failure_resolved(offset));
        if was_held {
            self.cursor.end_eviction();
            self.scheduler.call(|scheduler| scheduler.released(offset));
        }
    }

    pub(super) fn dead_letter_topic(&self) -> Option<&Topic> {
        self.scope.route.give_up()?.topic.as_ref()
    }

    /// Reports `error`, and dead-letters or skips its message, as the route says.
    pub(super) fn give_up(&mut self, offset: Offset, error: ErrorEvent, env: &Env) {
        if let Some(topic) = self.dead_letter_topic() {
            env.report(error, format!("it goes to {topic}"));
            self.queue_dead_letter(offset, None, env);
        } else {
            env.report(error, "it is skipped");
            self.skip(offset, env);
        }
    }

    pub(super) fn skip(&mut self, offset: Offset, env: &Env) {
        self.count_as_given_up(offset);
        env.source.emit(Event::Skipped { partition: self.partition(), offset, filtered: false });
    }

    fn count_as_given_up(&mut self, offset: Offset) {
        self.finish(offset);
        self.lanes.handled(&[offset]);
        self.mode.given_up().into_iter().for_each(|given_up| given_up.insert(offset..offset.next()));
    }

    pub(super) fn queue_dead_letter(&mut self, offset: Offset, reply: Option<Replier>, env: &Env) {
        if self.retries.queue_dead_letter(offset, reply, env.instant()) {
            self.cursor.end_eviction();
        }
    }

    /// Sends the dead letters that are due. One whose message has left memory waits until that is fetched again.
    pub(super) fn send_dead_letters(&mut self, env: &mut Env) {
        if self.retries.due_dead_letters().is_empty() || self.is_past_jobs() {
            return;
        }
        for offset in self.retries.due_dead_letters().clone() {
            let message = self.ledger.get(offset).filter(|_| self.may_send_dead_letter(offset));
            let (Some(message), Some(retry), Some(topic)) =
                (message, self.retries.get(offset), self.dead_letter_topic())
            else {
                continue;
            };
            let (group, error) =
                (self.scope.services.group.consumer_group(), retry.error().unwrap_or("an operator's command"));
            let (record, ticket) = (dead_letter::record(message, topic, group, retry.failures(), error), env.ticket());
            self.retries.dead_letter_sent(offset, ticket);
            if self.is_transactional() {
                self.send_dead_letter_in_txn(offset, ticket, record, env);
            } else {
                env.work.push(Work::SendDeadLetter { scope: Arc::clone(&self.scope), offset, ticket, record });
            }
        }
    }

    pub(crate) fn dead_letter_answered(
        &mut self,
        offset: Offset,
        ticket: u64,
        result: Result<(), KafkaError>,
        env: &mut Env,
    ) {
        let Some(attempts) = self.retries.dead_letter_answered(offset, ticket, &result) else { return };
        let Err(error) = result else {
            self.count_as_given_up(offset);
            if let Some(topic) = self.dead_letter_topic() {
                env.source.emit(Event::DeadLettered { partition: self.partition(), offset, topic });
            }
            return;
        };
        if self.mode.has_unknown_outcome() {
            return env.report(self.error_at(ErrorKind::DEAD_LETTER, error, offset), UNKNOWN_OUTCOME);
        }
        attempts.waits = attempts.waits.saturating_add(1);
        // A rebalance rejects a dead letter's transaction just as it does a job's.
        let (waits, is_routine) = (attempts.waits, error.code().means_ownership_in_doubt());
        let wait =
            if is_routine { broker_backoff(waits - 1) } else { self.scope.route.backoff.after(waits, &mut env.random) };
        let cause = self.retries.get(offset).and_then(Retry::error).unwrap_or_default().into();
        self.retries.hold(offset, Some(after(env.instant(), wait)));
        if !is_routine {
            self.declare_stuck(offset, cause, format!("its dead letter is not acknowledged: {error}").into(), env);
        }
        let consequence = format!("the commit waits for this dead letter, which is sent again in {wait:.1?}");
        env.report(self.error_at(ErrorKind::DEAD_LETTER, error, offset), consequence);
    }
}
