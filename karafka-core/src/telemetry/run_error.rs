//! The errors with which an app's run can end.

use std::fmt;

use crate::model::error::KafkaError;
use crate::model::failure::Failure;
use crate::telemetry::events::ErrorEvent;

/// Why an app could not start, or did not stop cleanly.
///
/// ```
/// use std::process::ExitCode;
///
/// use karafka_core::{App, RunError};
///
/// async fn run(app: App) -> ExitCode {
///     match app.run().await {
///         Ok(()) => ExitCode::SUCCESS,
///         Err(RunError::Fatal(error)) if error.cause().find::<std::io::Error>().is_some() => ExitCode::from(74),
///         Err(_) => ExitCode::FAILURE,
///     }
/// }
/// ```
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// A client could not be made, or met an error that it can't recover from; or the producer had
    /// to drop records that were unacknowledged when the stop's time ran out.
    #[error(transparent)]
    Kafka(#[from] KafkaError),
    /// A handler, an extension or a route's policy stopped the app. The event's kind says which,
    /// and it has the failure that was returned.
    #[error("{0}")]
    Fatal(ErrorEvent),
    /// Finished work could not be committed before the deadline, so the next owner repeats it.
    /// There is an error for each partition.
    #[error("{}", first_of(.0))]
    LastCommitFailed(Vec<ErrorEvent>),
    /// A [task](crate::Running::spawn) failed, panicked, or didn't end in time.
    #[error("the task {name:?} failed: {failure}")]
    Task {
        /// The task's name.
        name: String,
        /// What it returned, or what became of it.
        failure: Failure,
    },
    /// The operating system refused a thread or a signal handler, a listener (a client's thread) died or hung, or the
    /// tokio runtime has no timers or shut down before the app.
    #[error("{0}")]
    System(String),
}

impl RunError {
    /// Combines the errors of two listeners into the app's.
    pub(crate) fn and(self, later: Self) -> Self {
        match (self, later) {
            (Self::LastCommitFailed(first), Self::LastCommitFailed(more)) => {
                Self::LastCommitFailed([first, more].concat())
            }
            // A fatal error says more than the failed commit that it may have caused elsewhere.
            (Self::LastCommitFailed(_), error) | (error, _) => error,
        }
    }
}

fn first_of(errors: &[ErrorEvent]) -> String {
    match errors {
        [] => "the last commit failed".into(),
        [only] => only.to_string(),
        [first, rest @ ..] => format!("{first}; likewise for {} more", rest.len()),
    }
}

/// Prints the message, because `main` returning an error shows this.
impl fmt::Debug for RunError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
