//! True lag for partitions that aren't being fetched.

mod refresher;
mod registry;

use std::time::Duration;

use karafka_core::InvalidSetting;

pub use refresher::Refresher;

/// Keeps the lag in statistics true while a partition is paused, in backoff, held by a filter or under backpressure.
///
/// librdkafka learns a partition's end from fetch responses, so its lag freezes while the partition isn't fetched.
/// Compensation asks the brokers for the end instead, and corrects the statistics before insights and observers see
/// them. The status and the metrics don't need compensation, since core asks for their ends itself. They use its
/// answers too, which puts core's own query off.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// let app = App::builder("shop").lag_compensation(LagCompensation::every(Duration::from_secs(10)));
/// ```
///
/// # Queries
///
/// A query is one `ListOffsets` request to each broker that leads a paused partition, however many such partitions
/// there are. It uses the client's credentials and isolation level, and the listener doesn't wait for the answer. While
/// one query is unanswered, no other is sent. [`requests_sent("ListOffsets")`](karafka_core::Statistics::requests_sent)
/// counts these requests along with core's.
///
/// - A partition that resumes is no longer asked about. Its last end is kept until librdkafka's overtakes it, so that
///   the lag doesn't snap back.
/// - If a partition is revoked or the client is reset, the partition's end is dropped, along with the ends that were
///   kept for resumed partitions. A late response is discarded.
/// - A partition that stays paused and assigned through a cooperative rebalance goes on being refreshed.
/// - A failed query is reported as [`Refresher::ERROR`]. The last end stays, and the next interval tries again.
/// - Nothing is asked while the app is quiet or stopping.
///
/// # Limits
///
/// - The figure is frozen for the first [`pause_age`](Self::pause_age). After that, while the brokers answer, it is at
///   most as old as the interval plus the app's `statistics_interval`.
/// - With `statistics_interval` at zero, there are no statistics to correct.
/// - Only the end and the lag are corrected. The high watermark is raised to the end if it is lower, and the start
///   offset stays as it was.
/// - Decorators of statistics run in the order in which they were added, so one that is added before `lag_compensation`
///   sees the frozen figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LagCompensation {
    interval: Duration,
    pause_age: Duration,
}

impl LagCompensation {
    /// Has each client send at most one query in each `interval`, which must be more than zero.
    pub fn every(interval: Duration) -> Self {
        Self { interval, pause_age: Duration::from_secs(30) }
    }

    /// How long a partition must have been paused, without a break, before it is asked about. A change of the pause's
    /// reason is not a break. Default: 30 s.
    pub fn pause_age(self, age: Duration) -> Self {
        Self { pause_age: age, ..self }
    }

    pub(crate) fn check(&self) -> Option<InvalidSetting> {
        self.interval.is_zero().then(|| InvalidSetting::new("lag_compensation", "the interval must be more than zero"))
    }
}
