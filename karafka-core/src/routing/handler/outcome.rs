//! How a job ended, as its worker reports it to the listener.

use super::StreakId;
use crate::model::error::KafkaError;
use crate::model::failure::Failure;
use crate::producer::Uncommitted;

/// The step at which a job failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailedStep {
    /// The handler's call or one of its sends. Only these failures count against a message.
    Handler,
    CreateConsumer,
    /// A blocking handler was refused a thread.
    StartThread,
    /// The transaction failed. Unless it is known to be `aborted`, it may have committed.
    Transaction {
        aborted: bool,
    },
}

#[derive(Debug)]
pub(crate) struct JobOutcome {
    pub(crate) result: Result<(), Failure>,
    /// `Handler` if the job succeeded.
    pub(crate) failed_step: FailedStep,
    /// Set if the failure is the kind that an outage causes.
    pub(crate) streak: Option<StreakId>,
    /// The job used half of its transaction's timeout.
    pub(crate) overdue: bool,
    /// The job ran a hook that the consumer doesn't implement, so that hook needn't run again.
    pub(crate) default_hook: bool,
}

impl JobOutcome {
    pub(crate) fn failed(failed_step: FailedStep, failure: Failure) -> Self {
        Self { failed_step, ..Err(failure).into() }
    }

    pub(crate) fn uncommitted(why: Uncommitted) -> Self {
        let aborted = matches!(why, Uncommitted::Aborted(_));
        Self::failed(FailedStep::Transaction { aborted }, KafkaError::from(why).into())
    }

    pub(crate) fn failure(&self) -> Option<&Failure> {
        self.result.as_ref().err()
    }

    /// Whether the job failed before or after the handler's call, so that no message is at fault.
    pub(crate) fn is_blameless(&self) -> bool {
        self.failed_step != FailedStep::Handler
    }

    pub(crate) fn transaction_failed(&self) -> bool {
        matches!(self.failed_step, FailedStep::Transaction { .. })
    }
}

impl From<Result<(), Failure>> for JobOutcome {
    fn from(result: Result<(), Failure>) -> Self {
        Self { result, failed_step: FailedStep::Handler, streak: None, overdue: false, default_hook: false }
    }
}
