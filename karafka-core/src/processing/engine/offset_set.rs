//! A set of offsets, kept as ranges.

use std::ops::Range;

use rangemap::RangeSet;

use crate::model::message::Offset;

/// Unlike a bare [`RangeSet`], it ignores an empty range instead of panicking.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct OffsetSet(RangeSet<Offset>);

impl OffsetSet {
    #[inline]
    pub(crate) fn contains(&self, offset: Offset) -> bool {
        !self.0.is_empty() && self.0.contains(&offset)
    }

    /// The first offset from `offset` on that is not in the set.
    pub(crate) fn first_outside(&self, offset: Offset) -> Offset {
        self.0.get(&offset).map_or(offset, |range| range.end)
    }

    pub(crate) fn insert(&mut self, range: Range<Offset>) {
        if !range.is_empty() {
            self.0.insert(range);
        }
    }

    pub(crate) fn remove(&mut self, range: Range<Offset>) {
        if !range.is_empty() {
            self.0.remove(range);
        }
    }

    pub(crate) fn remove_below(&mut self, offset: Offset) {
        self.remove(Offset::new(i64::MIN)..offset);
    }

    /// In order. No two of them touch.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<Offset>> {
        self.0.iter().cloned()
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
