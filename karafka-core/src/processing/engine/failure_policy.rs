//! Decides what follows a message's failure: a retry, a smaller batch, or giving up. It reads no
//! clock and knows nothing of partitions.

use std::time::{Duration, Instant};

use crate::model::error::KafkaError;
use crate::model::failure::{Failure, FailureKind};
use crate::model::time::{Now, broker_backoff};
use crate::routing::extension::Plan;
use crate::routing::handler::JobOutcome;
use crate::routing::{Backoff, FloodGuard, GiveUp, RouteSpec};

const LONGEST_OUTAGE_WAIT: Duration = Duration::from_secs(30);

const NO_WAY_OUT: &str = "the failure is permanent and the route can't give up on a message: fix the handler, \
    add a dead_letter_queue() or a skip() rule, or skip this offset with an operator's command";
pub(crate) const GUARDED: &str = "so many messages are failing that the flood guard lets none be given up on: fix the \
    cause, dead-letter this offset with an operator's command, or wait for the guard to refill";
const UNTRACEABLE: &str = "the consumer holds unmarked messages, and any of them may be the cause, so none is given \
    up on: name the one at fault with Failure::at(), or skip it with an operator's command";
const TOO_SLOW: &str = "the message alone outlasts its transaction: raise the transactions' timeout(), or give the \
    route a shorter timeout(), so that the call fails and spends an attempt";

/// One message's retry counters.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempts {
    /// Failures that count towards `max_retries`.
    pub(crate) failures: u32,
    /// Failures that don't. They are counted so that their backoff grows too.
    pub(crate) waits: u32,
}

/// What is known of the message that caused a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Culprit {
    Known,
    /// One of the job's messages. `narrowing` says that the job is already half of a batch that failed.
    InBatch {
        narrowing: bool,
    },
    /// Possibly a message that an earlier job left unmarked, which splitting this batch can't find.
    InBuffer,
}

/// Whether a failure counts against its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    Message,
    /// `may_give_up` says that nothing else could be tried for so long that one message may go all the same.
    Outage {
        may_give_up: bool,
    },
}

pub(crate) struct FailedJob<'a> {
    pub(crate) blame: Blame,
    pub(crate) failure: &'a Failure,
    pub(crate) outcome: &'a JobOutcome,
    pub(crate) plan: Plan,
    pub(crate) messages: usize,
    pub(crate) culprit: Culprit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetryDecision {
    Retry(Duration),
    /// Keep retrying at the longest backoff, though only the `remedy` is likely to help.
    Stuck {
        wait: Duration,
        remedy: &'static str,
    },
    /// Split the batch and run both halves at once, to find the culprit.
    Narrow,
    /// Dead-letter or skip the message.
    GiveUp,
}

/// A route's retry rules, with one partition's flood guard.
pub(crate) struct FailurePolicy {
    backoff: Backoff,
    give_up: Option<GiveUp>,
    tokens: TokenBucket,
}

impl FailurePolicy {
    pub(crate) fn new(route: &RouteSpec, now: Instant) -> Self {
        let tokens = TokenBucket::new(route.flood_guard, now);
        Self { backoff: route.backoff, give_up: route.give_up().cloned(), tokens }
    }

    /// Counts a failure that is an outage's. Those make the backoff grow only so far, or the message would go on
    /// waiting for hours after the outage.
    fn wait_in_outage(&self, attempts: &mut Attempts, random: &mut fastrand::Rng) -> Duration {
        attempts.waits = attempts.waits.saturating_add(1);
        let grown = self.backoff.after(attempts.failures.saturating_add(attempts.waits), random);
        grown.min(LONGEST_OUTAGE_WAIT).max(self.backoff.after(attempts.failures, random))
    }

    /// Each success refills the flood guard by one token.
    pub(crate) fn succeeded(&mut self, messages: u64) {
        self.tokens.add(messages);
    }

    /// Counts the failure in `attempts`, and says what follows. A fatal failure is the caller's to handle.
    pub(crate) fn decide(
        &mut self,
        job: &FailedJob<'_>,
        attempts: &mut Attempts,
        now: Now,
        random: &mut fastrand::Rng,
    ) -> RetryDecision {
        let (kind, backoff) = (job.failure.kind(), self.backoff);
        if kind == FailureKind::Unavailable {
            return RetryDecision::Retry(self.wait_in_outage(attempts, random));
        }
        let mut stuck = |remedy| RetryDecision::Stuck { wait: backoff.after(u32::MAX, random), remedy };
        if let Some(wait) = kind.chosen_wait(now.wall()) {
            return RetryDecision::Retry(wait);
        }
        if kind == FailureKind::Interrupted || job.outcome.is_blameless() {
            attempts.waits = attempts.waits.saturating_add(1);
            return match job.failure.error().downcast_ref::<KafkaError>().filter(|_| job.outcome.transaction_failed()) {
                // Every rebalance rejects a transaction or two, and the route's backoff may be minutes.
                Some(cause) if cause.code().means_ownership_in_doubt() => {
                    RetryDecision::Retry(broker_backoff(attempts.waits - 1))
                }
                Some(_) if job.outcome.overdue && job.messages == 1 => stuck(TOO_SLOW),
                _ => RetryDecision::Retry(backoff.after(attempts.waits, random)),
            };
        }
        let permanent = kind == FailureKind::Permanent;
        let is_spent = |rule: &GiveUp, tries| permanent || rule.max_retries.is_some_and(|max| tries > max);
        if let Blame::Outage { may_give_up } = job.blame {
            let tries = attempts.failures.saturating_add(attempts.waits).saturating_add(1);
            let would_go = job.plan.may_give_up && self.give_up.as_ref().is_some_and(|rule| is_spent(rule, tries));
            if would_go && may_give_up && job.culprit == Culprit::Known && self.tokens.has_token(now.instant()) {
                attempts.failures = attempts.failures.saturating_add(1);
                self.tokens.take(1);
                return RetryDecision::GiveUp;
            }
            let wait = self.wait_in_outage(attempts, random);
            return if would_go { RetryDecision::Stuck { wait, remedy: GUARDED } } else { RetryDecision::Retry(wait) };
        }
        if let Culprit::InBatch { narrowing } = job.culprit
            && (job.plan.isolates || (job.plan.may_give_up && narrowing))
        {
            return RetryDecision::Narrow;
        }
        attempts.failures = attempts.failures.saturating_add(1);
        match &self.give_up {
            None if permanent && job.plan.may_give_up => stuck(NO_WAY_OUT),
            Some(rule) if job.plan.may_give_up && is_spent(rule, attempts.failures) => {
                let guarded = !permanent || self.tokens.guard.covers_permanent;
                match job.culprit {
                    Culprit::InBuffer => stuck(UNTRACEABLE),
                    _ if guarded && !self.tokens.has_token(now.instant()) => stuck(GUARDED),
                    Culprit::InBatch { .. } => RetryDecision::Narrow,
                    Culprit::Known => {
                        self.tokens.take(guarded.into());
                        RetryDecision::GiveUp
                    }
                }
            }
            _ => RetryDecision::Retry(backoff.after(attempts.failures, random)),
        }
    }
}

/// The flood guard's tokens. Giving up on a message takes one.
struct TokenBucket {
    guard: FloodGuard,
    tokens: u64,
    refilled: Instant,
}

impl TokenBucket {
    fn new(guard: FloodGuard, now: Instant) -> Self {
        Self { guard, tokens: guard.most_beyond_successes(), refilled: now }
    }

    fn add(&mut self, tokens: u64) {
        self.tokens = self.tokens.saturating_add(tokens).min(self.guard.most_beyond_successes());
    }

    fn has_token(&mut self, now: Instant) -> bool {
        let earned = now.saturating_duration_since(self.refilled).as_nanos() / self.guard.refill.as_nanos().max(1);
        let earned = u32::try_from(earned).unwrap_or(u32::MAX);
        self.add(earned.into());
        self.refilled = if self.tokens == self.guard.most_beyond_successes() {
            now
        } else {
            self.refilled + self.guard.refill * earned
        };
        self.tokens > 0
    }

    fn take(&mut self, tokens: u64) {
        self.tokens = self.tokens.saturating_sub(tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_allows_a_burst_and_refills_by_success_and_by_time() {
        let (start, minute) = (Instant::now(), Duration::from_secs(60));
        let mut bucket = TokenBucket::new(FloodGuard::new().burst(3).refill_every(minute), start);
        let empty = |bucket: &mut TokenBucket, now| {
            std::iter::from_fn(|| bucket.has_token(now).then(|| bucket.take(1))).count()
        };
        assert_eq!(empty(&mut bucket, start + 60 * minute), 3);
        bucket.add(1);
        assert_eq!(empty(&mut bucket, start + 60 * minute), 1);
        assert_eq!(empty(&mut bucket, start + 62 * minute + minute / 2), 2);
        assert_eq!(empty(&mut bucket, start + 63 * minute), 1);
    }
}
