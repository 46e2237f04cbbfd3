//! Describes a partition's progress by the keys that wait, when the list of done offsets is too long
//! for a commit; and turns such a description back into offsets.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use crate::model::commit_metadata::WaitingKeys;
use crate::model::message::Offset;
use crate::processing::engine::offset_set::OffsetSet;

/// Stands for an ordering key within this process. A message without one has `None`.
pub(crate) type KeyHash = Option<u64>;

pub(crate) fn hash(key: Option<Vec<u8>>) -> KeyHash {
    key.map(|key| BuildHasherDefault::<DefaultHasher>::default().hash_one(key))
}

/// Caches the keys of unfinished messages, in offset order. That saves calling the key function at each commit, and
/// still works after the messages have left memory.
#[derive(Default)]
pub(crate) struct KeyIndex(Vec<(Offset, KeyHash)>);

impl KeyIndex {
    /// Describes the `done` ranges beyond `commit` as far as `most_keys` allow. `key_at` gives
    /// `None` for a message that isn't in memory.
    pub(crate) fn describe(
        &mut self,
        commit: Offset,
        done: impl Iterator<Item = Range<Offset>>,
        most_keys: usize,
        mut key_at: impl FnMut(Offset) -> Option<KeyHash>,
    ) -> WaitingKeys {
        let mut earlier = std::mem::take(&mut self.0).into_iter().peekable();
        let (mut firsts, mut seen, mut until) = (Vec::new(), HashSet::new(), commit);
        'ranges: for range in done {
            for offset in (until.get()..range.start.get()).map(Offset::new) {
                while earlier.next_if(|(known, _)| *known < offset).is_some() {}
                let known = earlier.next_if(|(known, _)| *known == offset).map(|(_, key)| key);
                let Some(key) = known.or_else(|| key_at(offset)) else { break 'ranges };
                self.0.push((offset, key));
                if key.is_none_or(|key| seen.insert(key)) {
                    firsts.push(offset);
                }
                if firsts.len() > most_keys {
                    break 'ranges;
                }
            }
            until = range.end;
        }
        firsts.retain(|first| *first < until);
        let (count, checksum) = digest(self.0.iter().map(|(offset, _)| *offset).take_while(|offset| *offset < until));
        self.0.extend(earlier);
        WaitingKeys { firsts, until, count, checksum }
    }
}

fn digest(offsets: impl Iterator<Item = Offset>) -> (u64, u32) {
    let mut crc = crc32fast::Hasher::new();
    let count = offsets.inspect(|offset| crc.update(&offset.get().to_be_bytes())).count();
    (count as u64, crc.finalize())
}

/// Reads a described range once, without keeping its messages, to learn which are unfinished.
pub(crate) struct KeyScan {
    described: WaitingKeys,
    from: Offset,
    next: Offset,
    waiting: HashSet<u64>,
    unfinished: Vec<(Offset, KeyHash)>,
}

impl KeyScan {
    pub(crate) fn new(from: Offset, described: WaitingKeys) -> Self {
        Self { described, from, next: from, waiting: HashSet::new(), unfinished: Vec::new() }
    }

    /// The next offset to read.
    pub(crate) fn next(&self) -> Offset {
        self.next
    }

    pub(crate) fn covers(&self, offset: Offset) -> bool {
        offset < self.described.until
    }

    pub(crate) fn read(&mut self, offset: Offset, key: impl FnOnce() -> KeyHash) {
        if offset >= self.next && self.covers(offset) && !self.is_over() {
            let (key, is_first) = (key(), self.described.firsts.binary_search(&offset).is_ok());
            if is_first || key.is_some_and(|key| self.waiting.contains(&key)) {
                self.waiting.extend(key);
                self.unfinished.push((offset, key));
            }
        }
        self.skip_to(offset.next());
    }

    pub(crate) fn skip_to(&mut self, offset: Offset) {
        self.next = self.next.max(offset);
    }

    pub(crate) fn is_over(&self) -> bool {
        !self.covers(self.next) || self.unfinished.len() as u64 > self.described.count
    }

    /// Returns the done offsets, if the scan found exactly the unfinished messages that the commit's writer had.
    pub(crate) fn finish(self) -> Option<(OffsetSet, KeyIndex)> {
        let offsets = || self.unfinished.iter().map(|(offset, _)| *offset);
        if self.covers(self.next) || digest(offsets()) != (self.described.count, self.described.checksum) {
            return None;
        }
        let (starts, ends) =
            ([self.from].into_iter().chain(offsets().map(Offset::next)), offsets().chain([self.described.until]));
        let mut done = OffsetSet::default();
        done.extend(starts.zip(ends).map(|(start, end)| start..end));
        Some((done, KeyIndex(self.unfinished)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each offset's key; 0 stands for none.
    fn key(keys: &[u64], offset: Offset) -> KeyHash {
        Some(keys[offset.get() as usize]).filter(|key| *key != 0)
    }

    fn scanned(described: WaitingKeys, keys: &[u64]) -> Option<OffsetSet> {
        let mut scan = KeyScan::new(0.into(), described);
        (0..keys.len() as i64).map(Offset::new).for_each(|offset| scan.read(offset, || key(keys, offset)));
        scan.finish().map(|(done, _)| done)
    }

    proptest! {
        #[test]
        fn the_same_keys_give_the_same_offsets_and_others_never_give_more(
            messages in prop::collection::vec((0..6_u64, 0..6_u64, prop::bool::weighted(0.1)), 1..80),
            most_keys in 1..8_usize,
        ) {
            let (keys, other_keys): (Vec<_>, Vec<_>) = messages.iter().map(|(key, other, _)| (*key, *other)).unzip();
            let (mut done, mut waiting) = (OffsetSet::default(), HashSet::new());
            for (offset, (key, _, fails)) in (0..).map(Offset::new).zip(&messages) {
                if *fails || offset == 0 || (*key != 0 && waiting.contains(key)) {
                    waiting.insert(*key);
                } else {
                    done.insert(offset..offset.next());
                }
            }
            let mut index = KeyIndex::default();
            let described = index.describe(0.into(), done.ranges(), most_keys, |offset| Some(key(&keys, offset)));
            prop_assert_eq!(&index.describe(0.into(), done.ranges(), most_keys, |_| None), &described);
            prop_assert!(described.firsts.len() <= most_keys);
            prop_assert!(described.until >= done.ranges().last().map_or(0.into(), |last| last.end) || waiting.len() > most_keys || waiting.contains(&0));

            done.remove(described.until..Offset::new(i64::MAX));
            prop_assert_eq!(scanned(described.clone(), &keys), Some(done.clone()));
            prop_assert!(scanned(described, &other_keys).is_none_or(|found| found == done));
        }
    }
}
