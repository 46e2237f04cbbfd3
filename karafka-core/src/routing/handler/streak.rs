//! Tells whether any of a route's messages has succeeded between two failures.
//!
//! Jobs record that themselves. The listener hears of a job's successes only at its end or at a commit, so it would
//! take old successes for new ones, and see failures as consecutive that were far apart.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Names a run of failures with no success between them. A later run has a greater id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreakId(u64);

/// The number is odd during a run of failures.
#[derive(Default)]
pub(crate) struct Streaks(AtomicU64);

impl Streaks {
    pub(crate) fn failed(&self) -> StreakId {
        StreakId(self.0.fetch_or(1, Relaxed) | 1)
    }

    /// It writes nothing unless a failure came before.
    #[inline]
    pub(crate) fn succeeded(&self) {
        let current = self.0.load(Relaxed);
        if current & 1 == 1 {
            _ = self.0.compare_exchange(current, current + 1, Relaxed, Relaxed);
        }
    }

    pub(crate) fn has_ended(&self, streak: StreakId) -> bool {
        self.0.load(Relaxed) > streak.0
    }
}
