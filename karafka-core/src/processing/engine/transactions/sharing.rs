//! Decides whether a route's jobs share transactions. A shared one that is lost takes other partitions' work with it, so
//! while that happens often, each job gets its own.

use std::time::{Duration, Instant};

use crate::model::time::after;

/// Lost transactions may take about one part in so many of the time.
const ONE_PART_IN: u32 = 10;
/// The least that a loss counts for, so that quick ones add up too.
const LEAST_LOSS: Duration = Duration::from_millis(100);
/// The debt that a route may have and still share. It lets two quick losses pass.
const CREDIT: Duration = Duration::from_secs(2);
/// A loss may have lasted as long as a broker's outage, which says nothing about the time after it.
const MOST_DEBT: Duration = Duration::from_secs(30);

pub(crate) struct SharingPolicy {
    interval: Duration,
    /// When the losses so far will have been made up for.
    even_at: Option<Instant>,
}

impl SharingPolicy {
    pub(crate) fn new(interval: Duration) -> Self {
        Self { interval, even_at: None }
    }

    pub(crate) fn interval(&self) -> Duration {
        self.interval
    }

    pub(crate) fn allows(&self, now: Instant) -> bool {
        !self.interval.is_zero() && self.even_at.is_none_or(|at| at <= after(now, CREDIT))
    }

    /// A transaction of several partitions, which was opened at `since`, won't commit.
    pub(super) fn lost(&mut self, since: Instant, now: Instant) {
        let debt = self.even_at.map_or(Duration::ZERO, |at| at.saturating_duration_since(now));
        let cost = (now - since).max(LEAST_LOSS).saturating_mul(ONE_PART_IN);
        self.even_at = Some(after(now, debt.saturating_add(cost).min(MOST_DEBT)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sharing_stops_while_losses_take_over_a_tenth_of_the_time() {
        let (mut policy, now) = (SharingPolicy::new(Duration::from_millis(100)), Instant::now());
        let allowed = [(); 3].map(|()| {
            policy.lost(now, now);
            policy.allows(now)
        });
        assert_eq!(allowed, [true, true, false]);
        assert!(policy.allows(now + Duration::from_secs(1)));
        let later = now + Duration::from_secs(3600);
        policy.lost(now, later);
        assert_eq!([27, 28].map(|seconds| policy.allows(later + Duration::from_secs(seconds))), [false, true]);
    }
}
