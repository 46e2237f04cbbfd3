//! Paces the repeats of a read or a write that has failed.

use karafka_core::Failure;

use super::Millis;

#[derive(Default)]
pub(crate) struct Trouble {
    error: Option<Failure>,
    failures: u32,
    retry_at: Option<Millis>,
}

impl Trouble {
    /// Returns whether this failure begins a wait. Those during the wait have the same cause.
    pub(crate) fn failed(&mut self, error: Failure, now: Millis) -> bool {
        self.error = Some(error);
        let begins = self.retry_at.is_none();
        if begins {
            (self.retry_at, self.failures) = (Some(Millis(now.0 + (100 << self.failures))), (self.failures + 1).min(6));
        }
        begins
    }

    pub(crate) fn take_retry(&mut self, now: Millis) -> bool {
        // The wall clock may have been set back.
        self.retry_at.take_if(|at| *at <= now || at.0 > now.0 + (100 << self.failures)).is_some()
    }

    pub(crate) fn retry_at(&self) -> Option<Millis> {
        self.retry_at
    }

    pub(crate) fn error(&self) -> Option<&Failure> {
        self.error.as_ref()
    }
}
