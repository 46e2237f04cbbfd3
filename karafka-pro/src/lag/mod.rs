//! True lag for partitions that aren't being fetched.

mod refresher;
mod registry;

use std::time::Duration;

use karafka_core::InvalidSetting;

pub use refresher::Refresher;

/// Keeps lag true while a partition is paused, in backoff or under backpressure.
///
/// librdkafka learns a partition's end from fetch replies, so its lag freezes just when an
/// operator or an autoscaler needs it. This asks the brokers instead.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// let app = App::builder("shop").lag_compensation(LagCompensation::every(Duration::from_secs(10)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LagCompensation {
    interval: Duration,
    pause_age: Duration,
}

impl LagCompensation {
    /// Asks at most once in each `interval`, with one request to each broker.
    pub fn every(interval: Duration) -> Self {
        Self { interval, pause_age: Duration::from_secs(30) }
    }

    /// How long a partition must have been paused, without a break, before it is asked about.
    /// Default: 30 s.
    pub fn pause_age(self, age: Duration) -> Self {
        Self { pause_age: age, ..self }
    }

    pub(crate) fn check(&self) -> Option<InvalidSetting> {
        self.interval.is_zero().then(|| InvalidSetting::new("lag_compensation", "the interval must be more than zero"))
    }
}
