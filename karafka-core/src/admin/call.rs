//! One call of an [`Admin`]: its deadline, its retries and the words of its errors.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::links::Miss;
use super::{Admin, AdminError};
use crate::client::advise;
use crate::error::{ErrorCode, KafkaError};
use crate::native::{NativeAdmin, Pending};
use crate::subscription::check_group_name;

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// After this long a request that may be repeated is sent again, on a new client. One that met a
/// lost connection can otherwise wait in librdkafka for ever, though the broker is back.
const FIRST_PATIENCE: Duration = Duration::from_secs(5);
/// How long a change that was made is given to show in what the brokers answer.
const LONGEST_SETTLING: Duration = Duration::from_secs(5);

/// Refusals that pass once the cluster has chosen a leader, a controller or a coordinator.
const PASSING: [ErrorCode; 6] = [
    ErrorCode::new(5),  // LEADER_NOT_AVAILABLE
    ErrorCode::new(6),  // NOT_LEADER_OR_FOLLOWER
    ErrorCode::new(14), // COORDINATOR_LOAD_IN_PROGRESS
    ErrorCode::new(41), // NOT_CONTROLLER
    ErrorCode::new(78), // OFFSET_NOT_AVAILABLE
    ErrorCode::NO_LEADER,
];

/// Refusals that pass only if the coordinator is looked up again.
const MOVED: [ErrorCode; 2] = [
    ErrorCode::new(15), // COORDINATOR_NOT_AVAILABLE
    ErrorCode::new(16), // NOT_COORDINATOR
];

/// When a request is sent again, besides after a refusal that passes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repeat {
    /// A second copy would fail if the first was carried out.
    Never,
    /// Likewise, and it names its coordinator, which only [`Call::follow_coordinator`] can replace.
    NeverNorElsewhere,
    IfUnanswered,
    /// It is about a topic that one broker has just described, and another may not know of yet.
    IfUnansweredOrUnknown,
}

impl Repeat {
    fn is_harmless(self) -> bool {
        !matches!(self, Self::Never | Self::NeverNorElsewhere)
    }

    fn covers(self, code: ErrorCode) -> bool {
        PASSING.contains(&code)
            || (self != Self::NeverNorElsewhere && MOVED.contains(&code))
            || (self.is_harmless() && is_unanswered(code))
            || (self == Self::IfUnansweredOrUnknown && code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }
}

fn is_unanswered(code: ErrorCode) -> bool {
    // librdkafka drops the brokers that it knows once all are down, and fails their requests so.
    const BROKER_DROPPED: ErrorCode = ErrorCode::new(-137);
    code.means_no_answer() || code == BROKER_DROPPED
}

pub(super) struct Call<'a> {
    pub(super) admin: &'a Admin,
    /// Put before its errors.
    cannot: String,
    deadline: Instant,
}

impl Admin {
    /// `what` completes "cannot".
    pub(super) fn call(&self, what: impl Display) -> Call<'_> {
        Call { admin: self, cannot: format!("cannot {what}"), deadline: Instant::now() + self.timeout }
    }
}

impl Call<'_> {
    pub(super) async fn ask<T>(
        &self,
        repeat: Repeat,
        send: impl Fn(&NativeAdmin) -> Result<Pending<T>, KafkaError>,
    ) -> Result<T, AdminError> {
        self.persist(None, repeat, send).await
    }

    /// Every request about a group must come this way: see [`NativeAdmin::new`].
    pub(super) async fn ask_about<T>(
        &self,
        group: &str,
        repeat: Repeat,
        send: impl Fn(&NativeAdmin) -> Result<Pending<T>, KafkaError>,
    ) -> Result<T, AdminError> {
        match check_group_name("a group's name", group) {
            Some(flaw) => Err(AdminError::Invalid(format!("{} {}", flaw.setting(), flaw.reason()))),
            None => self.persist(Some(group), repeat, send).await,
        }
    }

    /// Repeats an `attempt` that looks the coordinator up and asks it, while that has moved in between.
    pub(super) async fn follow_coordinator<T, F: Future<Output = Result<T, AdminError>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, AdminError> {
        let mut backoff = FIRST_BACKOFF;
        loop {
            match attempt().await {
                Err(AdminError::Kafka(error)) if MOVED.contains(&error.code()) => {
                    if timeout_at(self.deadline, sleep(backoff)).await.is_err() {
                        return Err(self.timed_out(Some(error)));
                    }
                    backoff = LONGEST_BACKOFF.min(backoff * 2);
                }
                outcome => return outcome,
            }
        }
    }

    /// Waits until a change that was made `shows`, so that the caller's next call sees it. The
    /// change stands even if it doesn't, so that is no error.
    pub(super) async fn settle<F: Future<Output = Result<bool, AdminError>>>(&self, shows: impl Fn() -> F) {
        let wait = async {
            while shows().await == Ok(false) {
                sleep(FIRST_BACKOFF).await;
            }
        };
        let _ = timeout_at(self.deadline.min(Instant::now() + LONGEST_SETTLING), wait).await;
    }

    async fn persist<T>(
        &self,
        group: Option<&str>,
        repeat: Repeat,
        send: impl Fn(&NativeAdmin) -> Result<Pending<T>, KafkaError>,
    ) -> Result<T, AdminError> {
        let (links, mut outage, mut refusal) = (&self.admin.links, None, None);
        let attempts = async {
            let mut backoff = FIRST_BACKOFF;
            let mut patience = if repeat.is_harmless() { FIRST_PATIENCE } else { Duration::MAX };
            loop {
                match timeout(patience, links.exchange(group, &send, &mut outage)).await {
                    Ok(Err(Miss::Refused(error))) if repeat.covers(error.code()) => {
                        // A broker has answered, so an earlier connection's failure isn't the cause.
                        outage.take_if(|_| !is_unanswered(error.code()) && error.code() != ErrorCode::NO_LEADER);
                        refusal = Some(error);
                    }
                    Ok(outcome) => return outcome,
                    Err(_) => patience = patience.saturating_mul(2),
                }
                sleep(backoff).await;
                backoff = LONGEST_BACKOFF.min(backoff * 2);
            }
        };
        let outcome = timeout_at(self.deadline, attempts).await;
        let limit = self.admin.timeout;
        Err(match (outcome, outage) {
            (Ok(Ok(answer)), _) => return Ok(answer),
            (Ok(Err(Miss::Barred(error))), _) => {
                AdminError::Authentication(advise(error, links.properties()).during(&self.cannot))
            }
            (Ok(Err(Miss::Refused(error))), _) if is_unanswered(error.code()) => {
                AdminError::Kafka(error.during(&self.cannot).advise("it may have been done all the same"))
            }
            (Ok(Err(Miss::Refused(error))), _) if error.code() == ErrorCode::INVALID_ARGUMENT => {
                AdminError::Invalid(error.during(&self.cannot).to_string())
            }
            (Ok(Err(Miss::Refused(error))), _) => AdminError::Kafka(error.during(&self.cannot)),
            (Err(_), Some(outage)) => {
                let brokers = links.properties().brokers();
                let error = outage.during(format_args!("no answer from the brokers at {brokers} within {limit:?}"));
                AdminError::Unreachable(
                    error.during(&self.cannot).advise("check the address and the security settings"),
                )
            }
            (Err(_), None) => self.timed_out(refusal),
        })
    }

    fn timed_out(&self, refusal: Option<KafkaError>) -> AdminError {
        let last = refusal.map(|error| format!("; the last attempt met: {error}")).unwrap_or_default();
        let text = format!("{}: not done within {:?}{last}", self.cannot, self.admin.timeout);
        AdminError::TimedOut(KafkaError::new(ErrorCode::TIMED_OUT, text))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// What becomes of attempts of which the first `refused` end with `code`, and how many there were.
    async fn follow(code: ErrorCode, refused: u32) -> (Result<(), AdminError>, u32) {
        let (admin, attempts) = (Admin::builder().brokers("127.0.0.1:1").build().unwrap(), Cell::new(0));
        let attempt = || async {
            let is_refused = attempts.replace(attempts.get() + 1) < refused;
            if is_refused { Err(AdminError::Kafka(KafkaError::new(code, "not here"))) } else { Ok(()) }
        };
        (admin.call("delete").follow_coordinator(attempt).await, attempts.get())
    }

    #[tokio::test(start_paused = true)]
    async fn a_coordinator_that_has_moved_is_looked_up_again_until_the_deadline() {
        for code in MOVED {
            assert!(Repeat::Never.covers(code) && !Repeat::NeverNorElsewhere.covers(code));
            assert_eq!(follow(code, 2).await, (Ok(()), 3));
            let (outcome, _) = follow(code, u32::MAX).await;
            assert!(matches!(&outcome, Err(AdminError::TimedOut(error)) if error.to_string().ends_with("not here")));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_may_have_been_carried_out_is_not_sent_to_another_coordinator() {
        assert!(!Repeat::NeverNorElsewhere.covers(ErrorCode::TIMED_OUT));
        assert!(matches!(follow(ErrorCode::TIMED_OUT, 1).await, (Err(AdminError::Kafka(_)), 1)));
    }
}
