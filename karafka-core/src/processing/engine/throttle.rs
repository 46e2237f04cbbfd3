//! An operator's throttle on a running route: a token bucket that spreads its messages evenly.

use std::time::{Duration, Instant};

use crate::model::time::after;
use crate::routing::steering::Rate;

/// The bucket holds what is earned in this time, which bounds a burst.
const BURST: Duration = Duration::from_millis(100);
/// A job waits for what is earned in this time, so that a high rate doesn't make many tiny jobs.
const LEAST: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Throttle {
    rate: Rate,
    /// A message costs the nanoseconds of the period, and each nanosecond earns the count.
    credit: u128,
    at: Instant,
}

impl Throttle {
    /// It starts empty, so that changing it again and again lets nothing extra through.
    pub(super) fn new(rate: Rate, now: Instant) -> Self {
        Self { rate, credit: 0, at: now }
    }

    pub(super) fn rate(&self) -> Rate {
        self.rate
    }

    fn cost(&self) -> u128 {
        self.rate.per.as_nanos().max(1)
    }

    fn earned_in(&self, time: Duration) -> u128 {
        time.as_nanos() * u128::from(self.rate.count.get())
    }

    pub(super) fn refill(&mut self, now: Instant) {
        let earned = self.earned_in(now.saturating_duration_since(self.at));
        (self.credit, self.at) = ((self.credit + earned).min(self.cost() + self.earned_in(BURST)), now.max(self.at));
    }

    fn lacking(&self) -> u128 {
        self.cost().max(self.earned_in(LEAST)).saturating_sub(self.credit)
    }

    /// How many messages a job may have now.
    pub(super) fn allowance(&self) -> usize {
        if self.lacking() > 0 { 0 } else { usize::try_from(self.credit / self.cost()).unwrap_or(usize::MAX) }
    }

    /// When a job may start, if none may now.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let nanos = Some(self.lacking()).filter(|lacking| *lacking > 0)?.div_ceil(self.rate.count.get().into());
        Some(after(self.at, Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))))
    }

    /// The next refill caps it.
    pub(super) fn refund(&mut self, messages: usize) {
        self.credit += messages as u128 * self.cost();
    }

    pub(super) fn spend(&mut self, messages: usize) {
        self.credit = self.credit.saturating_sub(messages as u128 * self.cost());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn throttle(count: u32, seconds: u64, now: Instant) -> Throttle {
        Throttle::new(Rate { count: count.try_into().unwrap(), per: Duration::from_secs(seconds) }, now)
    }

    #[test]
    fn a_caller_that_wakes_a_little_late_still_gets_the_rate() {
        for (count, seconds) in [(1, 10), (7, 1), (1_000_000, 1)] {
            let start = Instant::now();
            let (mut throttle, mut taken) = (throttle(count, seconds, start), 0);
            while let Some(now) = throttle.deadline().filter(|at| *at <= start + Duration::from_secs(100)) {
                throttle.refill(now + Duration::from_millis(3));
                taken += throttle.allowance() as u64;
                throttle.spend(throttle.allowance());
            }
            let wanted = u64::from(count) * 100 / seconds;
            assert!(taken.abs_diff(wanted) <= wanted / 1000, "{taken} of {wanted}");
        }
    }

    #[test]
    fn an_idle_hour_saves_up_only_a_short_burst() {
        let start = Instant::now();
        let mut throttle = throttle(1000, 1, start);
        assert_eq!(throttle.allowance(), 0);
        throttle.refill(start + Duration::from_secs(3600));
        assert_eq!((throttle.allowance(), throttle.deadline()), (101, None));
    }
}
