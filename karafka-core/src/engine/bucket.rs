//! The flood guard's tokens.

use std::time::Instant;

use crate::routing::FloodGuard;

pub(super) struct Bucket {
    guard: FloodGuard,
    tokens: u64,
    refilled: Instant,
}

impl Bucket {
    pub(super) fn new(guard: FloodGuard, now: Instant) -> Self {
        Self { guard, tokens: guard.burst, refilled: now }
    }

    pub(super) fn add(&mut self, tokens: u64) {
        self.tokens = self.tokens.saturating_add(tokens).min(self.guard.burst);
    }

    pub(super) fn has_token(&mut self, now: Instant) -> bool {
        let earned = now.saturating_duration_since(self.refilled).as_nanos() / self.guard.refill.as_nanos().max(1);
        let earned = u32::try_from(earned).unwrap_or(u32::MAX);
        self.add(earned.into());
        self.refilled = if self.tokens == self.guard.burst { now } else { self.refilled + self.guard.refill * earned };
        self.tokens > 0
    }

    pub(super) fn take(&mut self) {
        self.tokens = self.tokens.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_allows_a_burst_and_refills_by_success_and_by_time() {
        let (start, minute) = (Instant::now(), Duration::from_secs(60));
        let mut bucket = Bucket::new(FloodGuard::new().burst(3).refill_every(minute), start);
        let empty =
            |bucket: &mut Bucket, now| std::iter::from_fn(|| bucket.has_token(now).then(|| bucket.take())).count();
        assert_eq!(empty(&mut bucket, start + 60 * minute), 3);
        bucket.add(1);
        assert_eq!(empty(&mut bucket, start + 60 * minute), 1);
        assert_eq!(empty(&mut bucket, start + 62 * minute + minute / 2), 2);
        assert_eq!(empty(&mut bucket, start + 63 * minute), 1);
    }
}
