//! Records which of a partition's messages are done. Commits follow from the ledger and from nothing else.
//!
//! It keeps only unfinished messages. Any other offset below the frontier is done, or was never a
//! message, so holes from compaction and transaction markers need no entry. A deferred message counts as done. While it is
//! back in memory to run, it is kept apart, and holds no commit back.

mod segment;

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use crate::model::message::{Message, Offset, repack};
use crate::processing::engine::offset_set::OffsetSet;
use segment::{SEGMENT_OVERHEAD, Segment, State};

/// Where an unfinished message is kept, until the ledger next changes.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Fetched { segment: usize, index: usize },
    Recalled(Offset),
}

/// A deferred message that is due.
struct Recalled {
    message: Message,
    is_running: bool,
    arrived: Instant,
}

#[derive(Default)]
pub(crate) struct Ledger {
    segments: VecDeque<Segment>,
    /// The next offset to fetch.
    frontier: Offset,
    /// Offsets from the frontier on that are done already.
    done_ahead: OffsetSet,
    open: usize,
    bytes: usize,
    garbage: usize,
    /// The garbage that the last compaction could not free.
    stubborn: usize,
    /// The segment of the last lookup, which is nearly always that of the next.
    hint: Cell<usize>,
    recalled: BTreeMap<Offset, Recalled>,
    recalled_bytes: usize,
}

impl Ledger {
    /// An empty ledger that goes on from `frontier`, and leaves out what is in `done_ahead`.
    pub(crate) fn new(frontier: Offset, done_ahead: OffsetSet) -> Self {
        let mut ledger = Self { frontier, done_ahead, ..Self::default() };
        ledger.skip_done();
        ledger
    }

    /// Moves the frontier past the offsets there that are done already. Returns whether there were any.
    pub(crate) fn skip_done(&mut self) -> bool {
        let before = self.frontier;
        self.advance(self.done_ahead.first_outside(before));
        self.frontier > before
    }

    pub(crate) fn frontier(&self) -> Offset {
        self.frontier
    }

    /// How many fetched messages are unfinished.
    pub(crate) fn len(&self) -> usize {
        self.open
    }

    /// The unfinished messages, and the offsets up to `end` that are neither fetched nor done.
    pub(crate) fn remaining(&self, end: Offset) -> u64 {
        let done: u64 = self.done_ahead.ranges().map(|range| range.end.min(end).since(range.start)).sum();
        self.open as u64 + end.since(self.frontier) - done
    }

    /// What the messages in memory count for in the budget.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes + self.recalled_bytes
    }

    /// The part of that which is [lent](Self::lend), apart from deferred messages.
    pub(crate) fn lent_bytes(&self) -> usize {
        self.segments.iter().map(Segment::running_bytes).sum()
    }

    pub(crate) fn recalled_bytes(&self) -> usize {
        self.recalled_bytes
    }

    /// Takes a deferred message that is due. No unfinished message may have its offset.
    pub(crate) fn recall(&mut self, message: Message, now: Instant) {
        self.recalled_bytes += SEGMENT_OVERHEAD + message.weight();
        self.recalled.insert(message.offset(), Recalled { message, is_running: false, arrived: now });
    }

    #[inline]
    pub(crate) fn is_recalled(&self, offset: Offset) -> bool {
        self.recalled.contains_key(&offset)
    }

    /// Returns whether there was such a message.
    pub(crate) fn forget_recalled(&mut self, offset: Offset) -> bool {
        let gone = self.recalled.remove(&offset);
        gone.map(|gone| self.recalled_bytes -= SEGMENT_OVERHEAD + gone.message.weight()).is_some()
    }

    /// Whether a fetch could bring a message with the same offset as a recalled one, which is then from an earlier log.
    pub(crate) fn has_recalled_ahead(&self) -> bool {
        self.recalled.last_key_value().is_some_and(|(offset, _)| *offset >= self.frontier)
    }

    /// The first offset that isn't done.
    pub(crate) fn done_until(&self) -> Offset {
        match self.segments.front() {
            Some(segment) => segment.first_unfinished(),
            None => self.done_ahead.first_outside(self.frontier),
        }
    }

    /// What [`done_until`](Self::done_until) will be once all up to `offset` is done.
    pub(crate) fn done_until_after(&self, offset: Offset) -> Offset {
        let next = self.unfinished_from(offset.next()).next().map(Message::offset);
        next.unwrap_or_else(|| self.done_ahead.first_outside(self.frontier.max(offset.next())))
    }

    /// Takes fetched messages, and returns those that are new and not done.
    pub(crate) fn push(&mut self, mut messages: Vec<Message>, now: Instant) -> &[Message] {
        let (count, mut next) = (messages.len(), self.frontier);
        messages.retain(|message| {
            let new = message.offset() >= next;
            next = next.max(message.offset().next());
            new && !self.done_ahead.contains(message.offset())
        });
        self.advance(next);
        if messages.len() < count {
            messages = repack(messages.iter());
        }
        let Some(segment) = Segment::new(messages, now) else { return &[] };
        self.open += segment.messages.len();
        self.bytes += segment.bytes();
        self.segments.push_back(segment);
        &self.segments[self.segments.len() - 1].messages
    }

    /// The sizes of the messages that were just [pushed](Self::push), without adding them up again.
    pub(crate) fn newest_size(&self) -> usize {
        self.segments.back().map_or(0, |newest| newest.size(0..newest.messages.len()))
    }

    /// The log has no more messages below `offset`.
    pub(crate) fn advance(&mut self, offset: Offset) {
        self.frontier = self.frontier.max(offset);
        self.done_ahead.remove_below(self.frontier);
    }

    /// Forgets what was done from `offset` on, and is yet to be fetched. Returns whether there was any.
    pub(crate) fn forget_done_from(&mut self, offset: Offset) -> bool {
        let any = self.done_ahead.ranges().any(|range| range.end > offset);
        self.done_ahead.remove(offset..Offset::new(i64::MAX));
        any
    }

    /// Finds an unfinished message.
    #[inline(always)]
    pub(crate) fn find(&self, offset: Offset) -> Option<Place> {
        let covers = |segment: &Segment| segment.first <= offset && offset <= segment.last;
        if !self.segments.get(self.hint.get()).is_some_and(covers) {
            self.hint.set(self.segments.partition_point(|segment| segment.last < offset));
        }
        let index = self.segments.get(self.hint.get()).and_then(|segment| segment.find(offset));
        let fetched = index.map(|index| Place::Fetched { segment: self.hint.get(), index });
        fetched.or_else(|| self.is_recalled(offset).then_some(Place::Recalled(offset)))
    }

    #[inline]
    pub(crate) fn message(&self, place: Place) -> &Message {
        match place {
            Place::Fetched { segment, index } => &self.segments[segment].messages[index],
            Place::Recalled(offset) => &self.recalled[&offset].message,
        }
    }

    pub(crate) fn get(&self, offset: Offset) -> Option<&Message> {
        Some(self.message(self.find(offset)?))
    }

    /// Whether the offset has been fetched, and is done or was never a message.
    pub(crate) fn is_done(&self, offset: Offset) -> bool {
        offset < self.frontier && self.find(offset).is_none()
    }

    pub(crate) fn arrival(&self, place: Place) -> Instant {
        match place {
            Place::Fetched { segment, .. } => self.segments[segment].arrived,
            Place::Recalled(offset) => self.recalled[&offset].arrived,
        }
    }

    #[inline]
    pub(crate) fn is_running(&self, place: Place) -> bool {
        match place {
            Place::Fetched { segment, index } => self.segments[segment].state(index) == State::Running,
            Place::Recalled(offset) => self.recalled[&offset].is_running,
        }
    }

    /// Records that a job is running the message.
    #[inline]
    pub(crate) fn lend(&mut self, place: Place) {
        match place {
            Place::Fetched { segment, index } => self.segments[segment].set(index..index + 1, State::Running),
            Place::Recalled(offset) => _ = self.recalled.entry(offset).and_modify(|it| it.is_running = true),
        }
    }

    /// Lends waiting messages with consecutive offsets from `first` on, within both limits. It may lend fewer than fit,
    /// or none. Also returns their size.
    pub(crate) fn lend_run(&mut self, first: Offset, count: usize, size: usize) -> (&[Message], usize) {
        let Some(Place::Fetched { segment, index }) = self.find(first).filter(|place| !self.is_running(*place)) else {
            return (&[], 0);
        };
        let segment = &mut self.segments[segment];
        let run = segment.run_within(index, count, size);
        segment.set(run.clone(), State::Running);
        (&segment.messages[run.clone()], segment.size(run))
    }

    /// Records that the messages' job has ended without finishing them. They must be in order.
    pub(crate) fn take_back(&mut self, mut offsets: &[Offset]) {
        debug_assert!(offsets.is_sorted_by(|a, b| a < b));
        while let Some(&first) = offsets.first() {
            let mut count = 1;
            match self.find(first) {
                Some(Place::Fetched { segment, index }) => {
                    let run = self.segments[segment].run_of(index, offsets);
                    count = run.len();
                    self.segments[segment].set(run, State::Waiting);
                }
                Some(Place::Recalled(_)) => _ = self.recalled.entry(first).and_modify(|it| it.is_running = false),
                None => {}
            }
            offsets = &offsets[count..];
        }
    }

    /// Records that the messages are done, whether they are in memory or yet to be fetched again. They must be in order.
    #[inline]
    pub(crate) fn finish(&mut self, mut offsets: &[Offset]) {
        debug_assert!(offsets.is_sorted_by(|a, b| a < b));
        while let Some(&first) = offsets.first() {
            let mut count = 1;
            match self.find(first) {
                Some(Place::Fetched { segment, index }) => count = self.finish_run(segment, index, offsets),
                Some(Place::Recalled(_)) => _ = self.forget_recalled(first),
                None if first >= self.frontier => self.done_ahead.insert(first..first.next()),
                None => {}
            }
            offsets = &offsets[count..];
        }
    }

    /// Finishes the first of `offsets`, which is at `index`, and any that follow it there. Returns how many.
    #[inline]
    fn finish_run(&mut self, number: usize, index: usize, offsets: &[Offset]) -> usize {
        let segment = &mut self.segments[number];
        let (run, before) = (segment.run_of(index, offsets), segment.garbage());
        segment.set(run.clone(), State::Done);
        self.garbage += segment.garbage() - before;
        self.open -= run.len();
        if segment.is_finished() {
            self.bytes -= segment.bytes();
            self.garbage -= segment.garbage();
            self.stubborn = self.stubborn.min(self.garbage);
            self.segments.remove(number);
        }
        run.len()
    }

    /// The unfinished messages from `offset` on.
    pub(crate) fn unfinished_from(&self, offset: Offset) -> impl Iterator<Item = &Message> {
        let first = self.segments.partition_point(|segment| segment.last < offset);
        self.segments.range(first..).flat_map(move |segment| {
            segment.unfinished_from(segment.messages.partition_point(|message| message.offset() < offset))
        })
    }

    /// The ranges from `start` on that hold no unfinished message, in order. Neighbours may touch.
    pub(crate) fn done_ranges(&self, start: Offset) -> impl Iterator<Item = Range<Offset>> {
        let stops = self.unfinished_from(start).map(Message::offset).chain([self.frontier]);
        let gaps = stops.scan(start, |from, stop| Some(std::mem::replace(from, stop.next())..stop));
        gaps.filter(|gap| !gap.is_empty()).chain(self.done_ahead.ranges())
    }

    /// No job is running, so none keeps a buffer from being compacted.
    pub(crate) fn all_jobs_ended(&mut self) {
        self.stubborn = 0;
    }

    /// Frees the memory of messages that are done but share a buffer with some that aren't.
    pub(crate) fn compact(&mut self) {
        if self.garbage - self.stubborn <= self.bytes / 4 {
            return;
        }
        // A job's messages would keep the old buffer alive beside the copy.
        for segment in
            self.segments.iter_mut().filter(|old| old.running_bytes() == 0 && old.garbage() > old.bytes() / 4)
        {
            if let Some(copy) = Segment::new(repack(segment.unfinished_from(0)), segment.arrived) {
                self.bytes -= segment.bytes() - copy.bytes();
                self.garbage -= segment.garbage();
                *segment = copy;
            }
        }
        self.stubborn = self.garbage;
    }
}

#[cfg(test)]
mod tests;
