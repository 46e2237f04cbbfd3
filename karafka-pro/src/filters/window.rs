//! A sliding window over the messages that handlers were given.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use karafka_core::InvalidSetting;
use karafka_core::extension::{Allowance, FilterPolicy, Setting};

/// A window keeps about this many buckets at most, whatever its count.
const BUCKETS: u32 = 256;
/// Longer periods are cut to this, and counts to 32 bits, so that no arithmetic overflows.
const LONGEST_PERIOD: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

/// At most `count` messages in any period of `per`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    pub(super) count: usize,
    pub(super) per: Duration,
}

impl Rate {
    pub(crate) fn new(count: usize, per: Duration) -> Self {
        Self { count: count.min(u32::MAX as usize), per: per.min(LONGEST_PERIOD) }
    }

    /// `keys` are those of the count and of the period.
    pub(super) fn settings(
        self,
        keys: [&'static str; 2],
        policy: fn(Self) -> Arc<dyn FilterPolicy>,
    ) -> Vec<Setting<'static, dyn FilterPolicy>> {
        vec![
            Setting::count(keys[0], self.count, move |count| policy(Self::new(count, self.per))),
            Setting::duration(keys[1], self.per, move |per| policy(Self::new(self.count, per))),
        ]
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
struct Bucket {
    first: Instant,
    last: Instant,
    count: usize,
}

/// A message counts from when it is handed out until a period after it has begun. So however long it waits for its
/// handler, no period has more handler starts than the count.
pub(super) struct Window {
    rate: Rate,
    counted: usize,
    buckets: VecDeque<Bucket>,
}

impl Window {
    pub(super) fn new(rate: Rate) -> Self {
        Self { rate, counted: 0, buckets: VecDeque::new() }
    }

    fn slide(&mut self, now: Instant) {
        while let Some(oldest) = self.buckets.front().filter(|oldest| oldest.last + self.rate.per <= now) {
            self.counted -= oldest.count;
            self.buckets.pop_front();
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
        let last_to_go = self.buckets.iter().find(|bucket| {
            excess = excess.saturating_sub(bucket.count);
            excess == 0
        });
        last_to_go.map_or(now, |bucket| bucket.last) + self.rate.per - now
    }

    pub(super) fn allowance(&mut self, now: Instant) -> Allowance {
        NonZeroUsize::new(self.free(now))
            .map_or_else(|| Allowance::Wait(self.time_until_free(1, now)), Allowance::Messages)
    }

    pub(super) fn hand_out(&mut self) {
        self.counted += 1;
    }

    pub(super) fn begun(&mut self, count: usize, now: Instant) {
        match self.buckets.back_mut().filter(|newest| now - newest.first <= self.rate.per / BUCKETS) {
            Some(newest) => (newest.last, newest.count) = (now, newest.count + count),
            None => self.buckets.push_back(Bucket { first: now, last: now, count }),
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
            assert!(window.buckets.len() <= BUCKETS as usize + 2);
        }
        assert!(begun.windows(count + 1).all(|run| run[count] - run[0] >= Duration::from_secs(1)));
        assert_eq!(begun.len(), 3 * count);
    }
}
