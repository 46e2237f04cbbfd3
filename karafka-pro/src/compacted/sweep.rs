//! Takes what is due in the order of its place in the topic, so that a backlog is read in a few passes.

use std::collections::{BTreeMap, BTreeSet};

use karafka_core::Offset;

use super::Millis;

/// The most that one pass takes on. It is planned on the listener's thread.
const LONGEST: usize = 100_000;

/// One pass. What comes due meanwhile waits for the next, so nothing is overtaken for ever.
pub(crate) struct Sweep<K>(BTreeMap<(Offset, K), Millis>);

impl<K> Default for Sweep<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Copy> Sweep<K> {
    /// The pass's next entry that `times` still has.
    pub(crate) fn next(&mut self, times: &BTreeSet<(Millis, K)>, until: Millis) -> Option<(Millis, K)> {
        let mut entries = std::iter::from_fn(|| self.0.pop_first()).map(|((_, key), time)| (time, key));
        entries.find(|entry| entry.0 <= until && times.contains(entry))
    }

    /// A pass over the first of the `times` up to `until`.
    pub(crate) fn of(times: &BTreeSet<(Millis, K)>, until: Millis, place: impl Fn(K) -> Offset) -> Self {
        let due = times.iter().take_while(|(time, _)| *time <= until).take(LONGEST);
        Self(due.map(|&(time, key)| ((place(key), key), time)).collect())
    }

    /// Gives an entry a turn in this pass.
    pub(crate) fn add(&mut self, place: Offset, (time, key): (Millis, K)) {
        self.0.insert((place, key), time);
    }
}
