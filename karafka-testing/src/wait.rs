//! Blocking waits that need no async runtime, so they are safe on a runtime's own threads.

use std::fmt::Display;
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{BrokerError, Result};

const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Why one attempt of [`retry`] failed.
pub(crate) enum AttemptError {
    /// A later attempt may succeed. The text explains a timeout, if this attempt is the last.
    NotYet(String),
    /// The other side said no, and would again.
    Refused(String),
    /// A failure that has its own error.
    Failed(BrokerError),
}

impl From<BrokerError> for AttemptError {
    fn from(error: BrokerError) -> Self {
        Self::Failed(error)
    }
}

/// Repeats `attempt` until it succeeds, fails for good, or `patience` runs out.
pub(crate) fn retry<T>(
    action: impl Display,
    patience: Duration,
    mut attempt: impl FnMut() -> Result<T, AttemptError>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(AttemptError::Failed(error)) => return Err(error),
            Err(AttemptError::Refused(reason)) => return Err(BrokerError::refused(action, reason)),
            Err(AttemptError::NotYet(last)) if started.elapsed() >= patience => {
                return Err(BrokerError::TimedOut { action: action.to_string(), waited: patience, last });
            }
            Err(AttemptError::NotYet(_)) => thread::sleep(RETRY_INTERVAL),
        }
    }
}
