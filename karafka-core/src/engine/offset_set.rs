//! A set of offsets, kept as ranges.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::message::Offset;

/// From each range's start to its end. No two ranges touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct OffsetSet(BTreeMap<Offset, Offset>);

impl OffsetSet {
    #[inline]
    pub(crate) fn contains(&self, offset: Offset) -> bool {
        !self.0.is_empty() && self.first_outside(offset) > offset
    }

    /// The first offset from `offset` on that is not in the set.
    pub(crate) fn first_outside(&self, offset: Offset) -> Offset {
        self.0.range(..=offset).next_back().map_or(offset, |(_, end)| offset.max(*end))
    }

    pub(crate) fn insert(&mut self, Range { mut start, mut end }: Range<Offset>) {
        if start >= end {
            return;
        }
        while let Some((&first, &last)) = self.0.range(..=end).next_back().filter(|(_, last)| **last >= start) {
            self.0.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.0.insert(start, end);
    }

    pub(crate) fn remove(&mut self, Range { start, end }: Range<Offset>) {
        if start >= end {
            return;
        }
        while let Some((&first, &last)) = self.0.range(..end).next_back().filter(|(_, last)| **last > start) {
            self.0.remove(&first);
            self.0.extend([(first, start), (end, last)].into_iter().filter(|(from, to)| from < to));
        }
    }

    pub(crate) fn remove_below(&mut self, offset: Offset) {
        self.remove(Offset::new(i64::MIN)..offset);
    }

    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<Offset>> {
        self.0.iter().map(|(start, end)| *start..*end)
    }
}

impl Extend<Range<Offset>> for OffsetSet {
    fn extend<I: IntoIterator<Item = Range<Offset>>>(&mut self, ranges: I) {
        ranges.into_iter().for_each(|range| self.insert(range));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_plain_set(steps in prop::collection::vec((any::<bool>(), 0..40_i64, 0..40_i64), 0..30)) {
            let (mut set, mut model) = (OffsetSet::default(), BTreeSet::new());
            for (add, start, end) in steps {
                if add {
                    set.insert(start.into()..end.into());
                    model.extend(start..end);
                } else {
                    set.remove(start.into()..end.into());
                    model.retain(|offset| !(start..end).contains(offset));
                }
                for offset in 0..41 {
                    prop_assert_eq!(set.contains(offset.into()), model.contains(&offset));
                    prop_assert_eq!(Some(set.first_outside(offset.into()).get()), (offset..).find(|at| !model.contains(at)));
                }
            }
        }
    }
}
