//! How long to wait before a retry.

use std::time::Duration;

use crate::model::error::InvalidSetting;

/// The waits between a message's attempts. Default: 1 s, doubling to 30 s, with jitter.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::prelude::*;
///
/// let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) })
///     .backoff(Backoff::exponential(Duration::from_millis(100), Duration::from_secs(10)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Backoff {
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
    pub(crate) jitter: bool,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Duration::from_secs(1), Duration::from_secs(30))
    }
}

impl Backoff {
    /// Starts at `first` and doubles up to `longest`. Each wait is shortened by up to a fifth at
    /// random, so that partitions that failed together don't all come back together.
    pub fn exponential(first: Duration, longest: Duration) -> Self {
        Self { first, longest, jitter: true }
    }

    /// Always exactly `wait`.
    pub fn fixed(wait: Duration) -> Self {
        Self::exponential(wait, wait).without_jitter()
    }

    /// Makes the waits exact.
    pub fn without_jitter(self) -> Self {
        Self { jitter: false, ..self }
    }

    /// The wait after a number of failures in a row.
    pub(crate) fn after(&self, failures: u32, random: &mut fastrand::Rng) -> Duration {
        let doubled = 1_u32.checked_shl(failures.saturating_sub(1)).and_then(|factor| self.first.checked_mul(factor));
        let wait = doubled.map_or(self.longest, |wait| wait.min(self.longest));
        if self.jitter { wait - wait / 1000 * random.u32(..=200) } else { wait }
    }

    pub(crate) fn check(&self) -> Option<InvalidSetting> {
        let reason = if self.first.is_zero() {
            "the first wait must be more than zero, or a failing message would spin a core".into()
        } else if self.first > self.longest {
            format!("the first wait, {:?}, is longer than the longest, {:?}", self.first, self.longest)
        } else {
            return None;
        };
        Some(InvalidSetting::new("backoff", reason))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_longest() {
        let mut random = fastrand::Rng::with_seed(1);
        let waits = [1, 2, 3, 5, 6, 40, u32::MAX]
            .map(|failures| Backoff::default().without_jitter().after(failures, &mut random).as_secs());
        assert_eq!(waits, [1, 2, 4, 16, 30, 30, 30]);
    }

    #[test]
    fn jitter_shortens_a_wait_by_a_fifth_at_most() {
        let mut random = fastrand::Rng::with_seed(1);
        let waits: Vec<_> = (0..500).map(|_| Backoff::default().after(1, &mut random).as_millis()).collect();
        assert!(waits.iter().all(|wait| (800..=1000).contains(wait)));
        assert!(waits.iter().any(|wait| *wait < 850) && waits.iter().any(|wait| *wait > 950));
    }
}
