//! A queue of offsets that keeps consecutive ones as one range.

use std::collections::VecDeque;
use std::ops::Range;

use crate::model::message::Offset;

#[derive(Debug, Default)]
pub(crate) struct OffsetQueue {
    /// None is empty.
    ranges: VecDeque<Range<i64>>,
    len: usize,
}

impl OffsetQueue {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn front(&self) -> Option<Offset> {
        self.ranges.front().map(|range| Offset::new(range.start))
    }

    /// The first offset, and how many consecutive ones begin with it.
    #[inline]
    pub(crate) fn front_run(&self) -> Option<(Offset, usize)> {
        self.ranges.front().map(|range| (Offset::new(range.start), (range.end - range.start) as usize))
    }

    /// Removes `count` offsets of the [first run](Self::front_run).
    #[inline]
    pub(crate) fn advance(&mut self, count: usize) {
        let Some(range) = self.ranges.front_mut() else { return };
        range.start = range.start.saturating_add(count as i64);
        self.len -= count;
        if range.is_empty() {
            self.ranges.pop_front();
        }
    }

    /// Adds offsets at the back. They must be in order.
    #[inline]
    pub(crate) fn push_back<T>(&mut self, items: &[T], offset: impl Fn(&T) -> Offset) {
        self.len += items.len();
        for run in runs(items, offset) {
            match self.ranges.back_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => self.ranges.push_back(run),
            }
        }
    }

    /// Adds offsets at the front. They must be in order.
    pub(crate) fn push_front(&mut self, offsets: &[Offset]) {
        self.len += offsets.len();
        for run in runs(offsets, |offset| *offset).rev() {
            match self.ranges.front_mut() {
                Some(first) if first.start == run.end => first.start = run.start,
                _ => self.ranges.push_front(run),
            }
        }
    }

    pub(crate) fn into_offsets(self) -> impl Iterator<Item = Offset> {
        self.ranges.into_iter().flatten().map(Offset::new)
    }
}

/// One range if the offsets have no hole, and otherwise one for each.
#[inline]
fn runs<T>(items: &[T], offset: impl Fn(&T) -> Offset) -> impl DoubleEndedIterator<Item = Range<i64>> {
    debug_assert!(items.is_sorted_by(|a, b| offset(a) < offset(b)));
    let span = items.first().zip(items.last()).map(|(first, last)| offset(last).since(offset(first)));
    let length = if span.is_some_and(|span| span + 1 == items.len() as u64) { items.len() } else { 1 };
    items.chunks(length).map(move |run| offset(&run[0]).get()..offset(&run[length - 1]).next().get())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_plain_queue(
            steps in prop::collection::vec((0..3, prop::collection::btree_set(0..6_i64, 0..6), 0..20_i64), 0..40),
        ) {
            let (mut queue, mut model) = (OffsetQueue::default(), Vec::new());
            for (step, offsets, base) in steps {
                let offsets: Vec<_> = offsets.into_iter().map(|offset| Offset::new(base + offset)).collect();
                match (step, queue.front_run()) {
                    (0, Some((first, run))) => {
                        let count = run.min(offsets.len());
                        prop_assert!(model.drain(..count).eq((first.get()..).take(count).map(Offset::new)));
                        queue.advance(count);
                    }
                    (1, _) => {
                        queue.push_front(&offsets);
                        model.splice(..0, offsets);
                    }
                    _ => {
                        queue.push_back(&offsets, |offset| *offset);
                        model.extend(offsets);
                    }
                }
                prop_assert_eq!((queue.len(), queue.front()), (model.len(), model.first().copied()));
            }
            prop_assert_eq!(Vec::from_iter(queue.into_offsets()), model);
        }
    }
}
