//! One call of an [`Admin`]: its deadline, its retries and its error messages.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Admin, AdminError};
use crate::kafka::client::advise;
use crate::kafka::ffi::{NativeAdmin, Pending};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::subscription::check_group_name;

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// An idempotent request that is unanswered for this long is resent on a new client. If its connection was lost,
/// librdkafka can otherwise hold it for ever, even once the broker is back.
const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for a change to show in the brokers' metadata.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(5);

/// Errors that end once the cluster has elected a leader, a controller or a coordinator.
const RETRIABLE: [ErrorCode; 6] = [
    ErrorCode::new(5),  // LEADER_NOT_AVAILABLE
    ErrorCode::new(6),  // NOT_LEADER_OR_FOLLOWER
    ErrorCode::new(14), // COORDINATOR_LOAD_IN_PROGRESS
    ErrorCode::new(41), // NOT_CONTROLLER
    ErrorCode::new(78), // OFFSET_NOT_AVAILABLE
    ErrorCode::NO_LEADER,
];

/// Errors that end only if the coordinator is looked up again.
const COORDINATOR_MOVED: [ErrorCode; 2] = [
    ErrorCode::new(15), // COORDINATOR_NOT_AVAILABLE
    ErrorCode::new(16), // NOT_COORDINATOR
];

/// When a request is resent, besides after a [`RETRIABLE`] error.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Resend {
    /// The request is not idempotent: a second copy would fail if the first was applied.
    Never,
    /// As `Never`, for a request that names its coordinator, which only [`Call::follow_coordinator`] can replace.
    NeverAndPinned,
    IfUnanswered,
    /// For a topic that one broker has just described, and that another may not know of yet.
    IfUnansweredOrUnknown,
}

impl Resend {
    fn is_idempotent(self) -> bool {
        !matches!(self, Self::Never | Self::NeverAndPinned)
    }

    fn applies_to(self, code: ErrorCode) -> bool {
        RETRIABLE.contains(&code)
            || (self != Self::NeverAndPinned && COORDINATOR_MOVED.contains(&code))
            || (self.is_idempotent() && is_unanswered(code))
            || (self == Self::IfUnansweredOrUnknown && code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }
}

fn is_unanswered(code: ErrorCode) -> bool {
    // Once all brokers are down, librdkafka destroys its handles for them and fails their requests with this code.
    const BROKER_DROPPED: ErrorCode = ErrorCode::new(-137);
    code.means_no_answer() || code == BROKER_DROPPED
}

async fn back_off(wait: &mut Duration) {
    sleep(std::mem::replace(wait, MAX_BACKOFF.min(*wait * 2))).await;
}

pub(super) struct Call<'a> {
    pub(super) admin: &'a Admin,
    /// The prefix of this call's errors, such as "cannot list the topics".
    error_prefix: String,
    /// The operation that an ACL must allow for it.
    operation: &'static str,
    deadline: Instant,
}

impl Admin {
    /// Starts a call and its deadline. Its errors begin with "cannot {what}".
    pub(super) fn call(&self, what: impl Display, operation: &'static str) -> Call<'_> {
        Call { admin: self, error_prefix: format!("cannot {what}"), operation, deadline: Instant::now() + self.timeout }
    }
}

impl Call<'_> {
    pub(super) async fn send<T>(
        &self,
        resend: Resend,
        send: impl Fn(&NativeAdmin) -> Result<Pending<T>, KafkaError>,
    ) -> Result<T, AdminError> {
        self.send_with_retries(None, resend, send).await
    }

    /// Every request about a group must use this method: see [`NativeAdmin::new`].
    pub(super) async fn send_group<T>(
        &self,
        group: &str,
        resend: Resend,
        send: impl Fn(&NativeAdmin) -> Result<Pending<T>, KafkaError>,
    ) -> Result<T, AdminError> {
        match check_group_name("a group's name", group) {
            Some(flaw) => Err(AdminError::Invalid(format!("{} {}", flaw.setting(), flaw.reason()))),
            None => self.send_with_retries(Some(group), resend, send).await,
        }
    }

    /// Retries `attempt`, which finds the coordinator and sends it a request, while the coordinator moves in between.
    pub(super) async fn follow_coordinator<T, F: Future<Output = Result<T, AdminError>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, AdminError> {
        let mut backoff = FIRST_BACKOFF;
        loop {
            match attempt().await {
                Err(AdminError::Kafka(error)) if COORDINATOR_MOVED.contains(&error.code()) => {
                    timeout_at(self.deadline, back_off(&mut backoff)).await.map_err(|_| self.timed_out(Some(error)))?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Waits until `shows` sees a change in the metadata, so that the caller's next call sees it too. A timeout is not
    /// an error, because the change has been applied anyway.
    pub(super) async fn await_propagation<F: Future<Output = Result<bool, AdminError>>>(&self, shows: impl Fn() -> F) {
        let wait = async {
            while shows().await == Ok(false) {
                sleep(FIRST_BACKOFF).await;
            }
        };
        let _ = timeout_at(self.deadline.min(Instant::now() + PROPAGATION_TIMEOUT), wait).await;
    }

    async fn send_with_retries<T>(
        &self,
        group: Option<&str>,
        resend: Resend,
        send: impl Fn(&NativeAdmin) -> Result<Pending<T>, KafkaError>,
    ) -> Result<T, AdminError> {
        let (pool, mut outage, mut last_error) = (&self.admin.pool, None, None);
        let attempts = async {
            let mut backoff = FIRST_BACKOFF;
            let mut attempt_timeout = if resend.is_idempotent() { FIRST_ATTEMPT_TIMEOUT } else { Duration::MAX };
            loop {
                match timeout(attempt_timeout, pool.request(group, &send, &mut outage)).await {
                    Ok(Err(AdminError::Kafka(error))) if resend.applies_to(error.code()) => {
                        // A broker has answered, so an earlier connection's failure isn't the cause.
                        outage.take_if(|_| !is_unanswered(error.code()) && error.code() != ErrorCode::NO_LEADER);
                        last_error = Some(error);
                    }
                    Ok(outcome) => return outcome,
                    Err(_) => attempt_timeout = attempt_timeout.saturating_mul(2),
                }
                back_off(&mut backoff).await;
            }
        };
        match (timeout_at(self.deadline, attempts).await, outage) {
            (Ok(outcome), _) => outcome.map_err(|error| self.explain(error)),
            (Err(_), Some(outage)) => {
                let (brokers, limit) = (pool.properties.brokers(), self.admin.timeout);
                let error = outage.during(format_args!("no answer from the brokers at {brokers} within {limit:?}"));
                let error = error.during(&self.error_prefix).advise("check the address and the security settings");
                Err(AdminError::Unreachable(error))
            }
            (Err(_), None) => Err(self.timed_out(last_error)),
        }
    }

    fn explain(&self, error: AdminError) -> AdminError {
        let prefix = &self.error_prefix;
        match error {
            AdminError::Authentication(error) => {
                AdminError::Authentication(advise(error, &self.admin.pool.properties).during(prefix))
            }
            AdminError::Kafka(error) if is_unanswered(error.code()) => {
                AdminError::Kafka(error.during(prefix).advise("the broker may still have applied the request"))
            }
            AdminError::Kafka(error) if error.code() == ErrorCode::INVALID_ARGUMENT => {
                AdminError::Invalid(error.during(prefix).to_string())
            }
            AdminError::Kafka(error) => AdminError::Kafka(
                match error.code() {
                    ErrorCode::TOPIC_AUTHORIZATION => self.advise_acl(error, "topic"),
                    ErrorCode::GROUP_AUTHORIZATION => self.advise_acl(error, "group"),
                    _ => error,
                }
                .during(prefix),
            ),
            other => other,
        }
    }

    fn advise_acl(&self, error: KafkaError, resource: &str) -> KafkaError {
        error.advise(format_args!("give this principal an ACL that allows {} on the {resource}", self.operation))
    }

    fn timed_out(&self, last_error: Option<KafkaError>) -> AdminError {
        let last = last_error.map(|error| format!("; the last error was: {error}")).unwrap_or_default();
        let text = format!("{}: not done within {:?}{last}", self.error_prefix, self.admin.timeout);
        AdminError::TimedOut(KafkaError::new(ErrorCode::TIMED_OUT, text))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The outcome, and the number of attempts, when the first `refused` attempts fail with `code`.
    async fn follow(code: ErrorCode, refused: u32) -> (Result<(), AdminError>, u32) {
        let (admin, attempts) = (Admin::builder().brokers("127.0.0.1:1").build().unwrap(), Cell::new(0));
        let attempt = || async {
            let is_refused = attempts.replace(attempts.get() + 1) < refused;
            if is_refused { Err(AdminError::Kafka(KafkaError::new(code, "not here"))) } else { Ok(()) }
        };
        (admin.call("delete", "Delete").follow_coordinator(attempt).await, attempts.get())
    }

    #[tokio::test(start_paused = true)]
    async fn a_coordinator_that_has_moved_is_looked_up_again_until_the_deadline() {
        for code in COORDINATOR_MOVED {
            assert!(Resend::Never.applies_to(code) && !Resend::NeverAndPinned.applies_to(code));
            assert_eq!(follow(code, 2).await, (Ok(()), 3));
            let (outcome, _) = follow(code, u32::MAX).await;
            assert!(matches!(&outcome, Err(AdminError::TimedOut(error)) if error.to_string().ends_with("not here")));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_may_have_been_carried_out_is_not_sent_to_another_coordinator() {
        assert!(!Resend::NeverAndPinned.applies_to(ErrorCode::TIMED_OUT));
        assert!(matches!(follow(ErrorCode::TIMED_OUT, 1).await, (Err(AdminError::Kafka(_)), 1)));
    }
}
