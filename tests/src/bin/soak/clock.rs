//! One time line for all the processes of a run.

use std::time::{Duration, SystemTime};

/// `CLOCK_MONOTONIC`, which unlike an `Instant` can be compared between processes.
#[expect(unsafe_code, reason = "the standard library doesn't show the clock's reading")]
pub(crate) fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value of the type that the call fills.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Bounds on how far the wall clock, by which brokers stamp records, is ahead of [`now`].
#[derive(Clone, Copy)]
pub(crate) struct WallClock {
    least: Duration,
    most: Duration,
}

impl WallClock {
    pub(crate) fn read() -> Self {
        let reading = |_| {
            let (before, wall, after) = (now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), now());
            Self { least: wall.saturating_sub(after), most: wall.saturating_sub(before) }
        };
        (0..10).map(reading).min_by_key(|clock| clock.most - clock.least).expect("there are ten readings")
    }

    /// Widens the bounds, in case the wall clock has been set since.
    pub(crate) fn read_again(self) -> Self {
        let again = Self::read();
        Self { least: self.least.min(again.least), most: self.most.max(again.most) }
    }

    /// The earliest that a record with this timestamp can have been stamped.
    pub(crate) fn earliest(self, millis: u64) -> Duration {
        Duration::from_millis(millis).saturating_sub(self.most)
    }

    /// The latest.
    pub(crate) fn latest(self, millis: u64) -> Duration {
        Duration::from_millis(millis + 1).saturating_sub(self.least)
    }
}
