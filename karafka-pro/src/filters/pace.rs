//! A token bucket that spreads messages evenly over a period, once they have reached the limit.

use std::time::{Duration, Instant};

use super::window::Rate;

/// Messages are earned a little faster than the limit, so that the window stays what limits them.
const RATE_PERCENT: u128 = 110;

/// Holds at most one period's messages, and starts full.
pub(super) struct Pace {
    count: u128,
    /// The nanoseconds in which `count` messages are earned.
    per: u128,
    /// What was saved at `at`, where a message costs `per`.
    saved: u128,
    at: Option<Instant>,
}

impl Pace {
    pub(super) fn new(rate: Rate) -> Self {
        let (count, per) = (rate.count as u128, (rate.per.as_nanos() * 100).div_ceil(RATE_PERCENT));
        Self { count, per, saved: count * per, at: None }
    }

    /// How many messages have been earned.
    pub(super) fn earned(&mut self, now: Instant) -> usize {
        let at = self.at.get_or_insert(now);
        let earned = now.saturating_duration_since(*at).as_nanos() * self.count;
        (self.saved, *at) = ((self.saved + earned).min(self.count * self.per), now.max(*at));
        (self.saved / self.per) as usize
    }

    pub(super) fn spend(&mut self) {
        self.saved = self.saved.saturating_sub(self.per);
    }

    /// Earns nothing until `at`, and then starts with `messages`.
    pub(super) fn restart_at(&mut self, at: Instant, messages: usize) {
        (self.saved, self.at) = (messages as u128 * self.per, Some(at));
    }

    pub(super) fn time_until(&self, wanted: usize, now: Instant) -> Duration {
        let nanos = (wanted as u128 * self.per).saturating_sub(self.saved).div_ceil(self.count);
        let until_it_runs = self.at.map_or(Duration::ZERO, |at| at.saturating_duration_since(now));
        until_it_runs + Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
    }
}
