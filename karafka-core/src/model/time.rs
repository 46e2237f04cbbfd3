//! Time as the state machine sees it: an argument, never a call to a clock.

use std::time::{Duration, Instant, SystemTime};

/// Longer waits are cut to this, so that adding one to an instant can't overflow.
const FOR_EVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

/// One moment, on the monotonic clock and on the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now {
    instant: Instant,
    wall: SystemTime,
}

impl Now {
    /// A moment of a real or a virtual clock.
    pub fn new(instant: Instant, wall: SystemTime) -> Self {
        Self { instant, wall }
    }

    /// Reads the system's clocks.
    pub fn system() -> Self {
        Self::new(Instant::now(), SystemTime::now())
    }

    /// For deadlines and durations.
    pub fn instant(self) -> Instant {
        self.instant
    }

    /// For comparing with message timestamps.
    pub fn wall(self) -> SystemTime {
        self.wall
    }
}

/// `start + wait`, for a `wait` that may be `Duration::MAX`.
pub(crate) fn after(start: Instant, wait: Duration) -> Instant {
    start + wait.min(FOR_EVER)
}

/// Like [`after`], on the wall clock.
pub(crate) fn wall_after(start: SystemTime, wait: Duration) -> SystemTime {
    start + wait.min(FOR_EVER)
}

/// The first of some optional deadlines.
pub(crate) fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

/// The wait before asking a broker again, after this many failures in a row.
pub(crate) fn broker_backoff(failures: u32) -> Duration {
    Duration::from_millis(50 << failures.min(5))
}
