//! A sliding window over the messages that handlers were given.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use karafka_core::InvalidSetting;
use karafka_core::extension::Allowance;

/// A window remembers about this many moments at most, whatever its count.
const MOMENTS: u32 = 256;
/// Longer periods are cut to this, and counts to 32 bits, so that no arithmetic overflows.
const LONGEST_PERIOD: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

/// So many messages in so much time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    pub(super) count: usize,
    pub(super) per: Duration,
}

impl Rate {
    pub(crate) fn new(count: usize, per: Duration) -> Self {
        Self { count: count.min(u32::MAX as usize), per: per.min(LONGEST_PERIOD) }
    }

    pub(super) fn check(self, setting: &str) -> Vec<InvalidSetting> {
        [(self.count == 0, "the count must be at least 1"), (self.per.is_zero(), "the period must be more than zero")]
            .into_iter()
            .filter(|(wrong, _)| *wrong)
            .map(|(_, reason)| InvalidSetting::new(setting, reason))
            .collect()
    }
}

/// Messages that began close together. They all count as having begun with the last.
struct Moment {
    first: Instant,
    last: Instant,
    count: usize,
}

/// A message counts from when it is handed out until a period after it has begun. So however long
/// it is on its way to the handler, no period has more beginnings than the count.
pub(super) struct Window {
    rate: Rate,
    counted: usize,
    moments: VecDeque<Moment>,
}

impl Window {
    pub(super) fn new(rate: Rate) -> Self {
        Self { rate, counted: 0, moments: VecDeque::new() }
    }

    fn slide(&mut self, now: Instant) {
        while let Some(oldest) = self.moments.front().filter(|oldest| oldest.last + self.rate.per <= now) {
            self.counted -= oldest.count;
            self.moments.pop_front();
        }
    }

    pub(super) fn is_empty(&mut self, now: Instant) -> bool {
        self.slide(now);
        self.counted == 0
    }

    /// How many messages may be handed out now.
    pub(super) fn free(&mut self, now: Instant) -> usize {
        self.slide(now);
        self.rate.count.saturating_sub(self.counted)
    }

    /// The least time until `wanted` are [free](Self::free). Messages that haven't begun stay for a period at least.
    pub(super) fn time_until_free(&self, wanted: usize, now: Instant) -> Duration {
        let mut excess = self.counted.saturating_add(wanted).saturating_sub(self.rate.count);
        if excess == 0 {
            return Duration::ZERO;
        }
        let last_to_go = self.moments.iter().find(|moment| {
            excess = excess.saturating_sub(moment.count);
            excess == 0
        });
        last_to_go.map_or(now, |moment| moment.last) + self.rate.per - now
    }

    pub(super) fn allowance(&mut self, now: Instant) -> Allowance {
        NonZeroUsize::new(self.free(now))
            .map_or_else(|| Allowance::Wait(self.time_until_free(1, now)), Allowance::Messages)
    }

    pub(super) fn hand_out(&mut self) {
        self.counted += 1;
    }

    pub(super) fn begun(&mut self, count: usize, now: Instant) {
        match self.moments.back_mut().filter(|newest| now - newest.first <= self.rate.per / MOMENTS) {
            Some(newest) => (newest.last, newest.count) = (now, newest.count + count),
            None => self.moments.push_back(Moment { first: now, last: now, count }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_count_takes_little_memory_and_little_off_the_rate() {
        let (count, start) = (50_000, Instant::now());
        let (mut window, mut begun) = (Window::new(Rate::new(count, Duration::from_secs(1))), Vec::new());
        for now in (0..300_000).map(|step| start + Duration::from_micros(10 * step)) {
            if matches!(window.allowance(now), Allowance::Messages(_)) {
                window.hand_out();
                window.begun(1, now);
                begun.push(now);
            }
            assert!(window.moments.len() <= MOMENTS as usize + 2);
        }
        assert!(begun.windows(count + 1).all(|run| run[count] - run[0] >= Duration::from_secs(1)));
        assert_eq!(begun.len(), 3 * count);
    }
}
