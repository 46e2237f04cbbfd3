//! With manual offsets: what one lane has handled and not marked, without the messages.

use std::collections::VecDeque;
use std::ops::Range;

use crate::model::message::Offset;

/// Beyond this many spans, neighbours are merged. That can hold a commit back, or make a rewind
/// repeat what other lanes have marked, but it loses nothing.
const MOST_SPANS: usize = 1024;

#[derive(Clone, Debug)]
struct Span {
    offsets: Range<Offset>,
    /// The lane got it after higher offsets, as in a collapse. Such a span is a single message, so that a repeat of
    /// an old mark can't fall inside it.
    late: bool,
}

/// Spans in the order that the lane was given them.
#[derive(Debug, Default)]
pub(crate) struct Unmarked {
    spans: VecDeque<Span>,
    highest: Option<Offset>,
}

impl Unmarked {
    /// Notes a job's offsets, of which those from `marked` on are not marked.
    pub(crate) fn push(&mut self, offsets: &[Offset], marked: usize) {
        let unmarked = offsets.get(marked..).unwrap_or_default();
        let (late, new) = unmarked.split_at(unmarked.partition_point(|offset| Some(*offset) <= self.highest));
        self.spans.extend(late.iter().map(|offset| Span { offsets: *offset..offset.next(), late: true }));
        for run in new.chunk_by(|a, b| a.next() == *b) {
            let (first, end, crowded) = (run[0], run[run.len() - 1].next(), self.spans.len() >= MOST_SPANS);
            match self.spans.back_mut() {
                Some(back) if !back.late && (crowded || back.offsets.end == first) => back.offsets.end = end,
                _ => self.spans.push_back(Span { offsets: first..end, late: false }),
            }
        }
        self.highest = self.highest.max(offsets.last().copied());
    }

    /// Marks an offset, and all that the lane was given before it. Returns how many offsets that covers.
    pub(crate) fn mark(&mut self, offset: Offset) -> u64 {
        // A late span is exactly that message, while a merged span may only surround it.
        let find = |late| self.spans.iter().position(|span| span.late == late && span.offsets.contains(&offset));
        let Some(index) = find(true).or_else(|| find(false)) else { return 0 };
        let start = std::mem::replace(&mut self.spans[index].offsets.start, offset.next());
        offset.next().since(start) + self.cover(index + usize::from(self.spans[index].offsets.is_empty()))
    }

    pub(crate) fn mark_all(&mut self) -> u64 {
        self.cover(self.spans.len())
    }

    fn cover(&mut self, spans: usize) -> u64 {
        self.spans.drain(..spans).map(|span| span.offsets.end.since(span.offsets.start)).sum()
    }

    /// Ranges that cover every unmarked offset, and once spans have been merged, other lanes' too.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<Offset>> {
        self.spans.iter().map(|span| span.offsets.clone())
    }

    pub(crate) fn lowest(&self) -> Option<Offset> {
        self.ranges().map(|range| range.start).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(unmarked: &mut Unmarked, offsets: &[i64]) {
        unmarked.push(&offsets.iter().copied().map(Offset::new).collect::<Vec<_>>(), 0);
    }

    #[test]
    fn a_mark_covers_what_was_given_before_it() {
        let mut unmarked = Unmarked::default();
        push(&mut unmarked, &[0, 1, 2]);
        push(&mut unmarked, &[10, 11]);
        let lowest = [1, 2, 11].map(|mark| {
            unmarked.mark(mark.into());
            unmarked.lowest().map(Offset::get)
        });
        assert_eq!(lowest, [Some(2), Some(10), None]);
    }

    #[test]
    fn the_repeat_of_an_old_mark_does_not_cover_lower_offsets_given_later() {
        let mut unmarked = Unmarked::default();
        push(&mut unmarked, &[0, 100]);
        unmarked.mark(100.into());
        push(&mut unmarked, &[50, 60, 120]);
        unmarked.mark(100.into());
        assert_eq!(unmarked.lowest(), Some(50.into()));
        unmarked.mark(120.into());
        assert_eq!(unmarked.lowest(), None);
    }

    #[test]
    fn a_mark_of_a_lower_offset_given_later_covers_the_higher_ones_before_it() {
        let mut unmarked = Unmarked::default();
        push(&mut unmarked, &[0, 100]);
        push(&mut unmarked, &[50, 60]);
        unmarked.mark(60.into());
        assert_eq!(unmarked.lowest(), None);
    }

    #[test]
    fn its_size_is_bounded_without_marks() {
        let mut unmarked = Unmarked::default();
        (0..10_000).for_each(|job| push(&mut unmarked, &[job * 2]));
        assert_eq!((unmarked.spans.len(), unmarked.lowest()), (MOST_SPANS, Some(0.into())));
        unmarked.mark(19_998.into());
        assert_eq!(unmarked.lowest(), None);
    }
}
