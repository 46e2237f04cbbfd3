//! Records which of a partition's messages are done. Commits follow from the ledger and from nothing else.
//!
//! It keeps only unfinished messages. Any other offset below the frontier is done, or was never a
//! message, so holes from compaction and transaction markers need no entry. A deferred message counts as done. While it is
//! back in memory to run, it is kept apart, and holds no commit back.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use crate::model::message::{Message, OVERHEAD, Offset, repack};
use crate::processing::engine::offset_set::OffsetSet;

/// What a segment costs besides its messages.
const SEGMENT_OVERHEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Waiting,
    Running,
    Done,
}

/// The messages of one drain. They share a buffer, so they count in full until all are done.
struct Segment {
    messages: Vec<Message>,
    states: Vec<State>,
    first: Offset,
    last: Offset,
    /// The index of the first message that isn't done.
    front: usize,
    open: usize,
    running: usize,
    bytes: usize,
    /// The part of `bytes` that belongs to messages that are done.
    garbage: usize,
    arrived: Instant,
}

impl Segment {
    fn new(messages: Vec<Message>, arrived: Instant) -> Option<Self> {
        Some(Self {
            states: vec![State::Waiting; messages.len()],
            first: messages.first()?.offset(),
            last: messages.last()?.offset(),
            front: 0,
            open: messages.len(),
            running: 0,
            bytes: SEGMENT_OVERHEAD + messages.iter().map(Message::weight).sum::<usize>(),
            garbage: 0,
            arrived,
            messages,
        })
    }

    #[inline]
    fn index_of(&self, offset: Offset) -> Option<usize> {
        if self.last.since(self.first) + 1 == self.messages.len() as u64 {
            usize::try_from(offset.get().checked_sub(self.first.get())?)
                .ok()
                .filter(|index| *index < self.messages.len())
        } else {
            self.messages.binary_search_by_key(&offset, Message::offset).ok()
        }
    }

    fn unfinished_from(&self, start: usize) -> impl Iterator<Item = &Message> + Clone {
        let start = start.max(self.front);
        let pairs = self.messages[start..].iter().zip(&self.states[start..]);
        pairs.filter(|(_, state)| **state != State::Done).map(|(message, _)| message)
    }
}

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
            Some(segment) => segment.messages[segment.front].offset(),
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
        self.open += segment.open;
        self.bytes += segment.bytes;
        self.segments.push_back(segment);
        &self.segments[self.segments.len() - 1].messages
    }

    /// The sizes of the messages that were just [pushed](Self::push), without adding them up again.
    pub(crate) fn newest_size(&self) -> usize {
        self.segments.back().map_or(0, |newest| newest.bytes - SEGMENT_OVERHEAD - newest.messages.len() * OVERHEAD)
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
        let fetched = self.segments.get(self.hint.get()).and_then(|segment| {
            let index = segment.index_of(offset).filter(|index| segment.states[*index] != State::Done)?;
            Some(Place::Fetched { segment: self.hint.get(), index })
        });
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
            Place::Fetched { segment, index } => self.segments[segment].states[index] == State::Running,
            Place::Recalled(offset) => self.recalled[&offset].is_running,
        }
    }

    #[inline]
    fn set_running(&mut self, place: Place, is_running: bool) {
        match place {
            Place::Fetched { segment, index } => {
                let segment = &mut self.segments[segment];
                let state = if is_running { State::Running } else { State::Waiting };
                let was_running = std::mem::replace(&mut segment.states[index], state) == State::Running;
                segment.running = segment.running + usize::from(is_running) - usize::from(was_running);
            }
            Place::Recalled(offset) => _ = self.recalled.entry(offset).and_modify(|it| it.is_running = is_running),
        }
    }

    /// Records that a job is running the message.
    #[inline]
    pub(crate) fn lend(&mut self, place: Place) {
        self.set_running(place, true);
    }

    /// Records that the message's job has ended without finishing it.
    pub(crate) fn take_back(&mut self, offset: Offset) {
        self.find(offset).into_iter().for_each(|place| self.set_running(place, false));
    }

    /// Records that the message is done, whether it is in memory or is yet to be fetched again.
    #[inline]
    pub(crate) fn finish(&mut self, offset: Offset) {
        let (number, index) = match self.find(offset) {
            Some(Place::Fetched { segment, index }) => (segment, index),
            Some(Place::Recalled(_)) => {
                self.forget_recalled(offset);
                return;
            }
            None if offset >= self.frontier => return self.done_ahead.insert(offset..offset.next()),
            None => return,
        };
        let segment = &mut self.segments[number];
        let (was, weight) = (segment.states[index], segment.messages[index].weight());
        segment.states[index] = State::Done;
        segment.running -= usize::from(was == State::Running);
        segment.open -= 1;
        segment.garbage += weight;
        self.garbage += weight;
        self.open -= 1;
        if segment.open == 0 {
            self.bytes -= segment.bytes;
            self.garbage -= segment.garbage;
            self.stubborn = self.stubborn.min(self.garbage);
            self.segments.remove(number);
        } else {
            while segment.states[segment.front] == State::Done {
                segment.front += 1;
            }
        }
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
        for segment in self.segments.iter_mut().filter(|old| old.running == 0 && old.garbage > old.bytes / 4) {
            if let Some(copy) = Segment::new(repack(segment.unfinished_from(0)), segment.arrived) {
                self.bytes -= segment.bytes - copy.bytes;
                self.garbage -= segment.garbage;
                *segment = copy;
            }
        }
        self.stubborn = self.garbage;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::TopicPartition;

    #[derive(Clone, Debug)]
    enum Step {
        /// So many messages, after going back so many for a batch that comes twice.
        Fetch(usize, usize),
        Lend(usize),
        TakeBack(usize),
        Finish(usize),
        Compact,
        Rewind,
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            3 => (1..12_usize, 0..3_usize).prop_map(|(count, back)| Step::Fetch(count, back)),
            2 => any::<usize>().prop_map(Step::Lend),
            1 => any::<usize>().prop_map(Step::TakeBack),
            9 => any::<usize>().prop_map(Step::Finish),
            1 => Just(Step::Compact),
            1 => Just(Step::Rewind),
        ]
    }

    fn message(offset: i64) -> Message {
        Message::builder(TopicPartition::new("orders", 0), offset.into()).payload(vec![offset as u8; 200]).build()
    }

    proptest! {
        #[test]
        fn it_agrees_with_a_naive_model(
            log in prop::collection::btree_set(0..120_i64, 1..60),
            steps in prop::collection::vec(step(), 0..200),
        ) {
            let log: Vec<_> = log.into_iter().collect();
            let (mut ledger, now) = (Ledger::default(), Instant::now());
            let (mut held, mut done) = (BTreeSet::new(), BTreeSet::new());
            for step in steps {
                let pick = |index: usize| held.iter().nth(index % held.len().max(1)).copied();
                match step {
                    Step::Fetch(count, back) => {
                        let first = log.partition_point(|offset| *offset < ledger.frontier().get()).saturating_sub(back);
                        let fetched = log.iter().skip(first).take(count).copied();
                        let new: Vec<_> = fetched.clone().filter(|at| !held.contains(at) && !done.contains(at)).collect();
                        let taken = ledger.push(fetched.map(message).collect(), now);
                        prop_assert_eq!(&taken.iter().map(|message| message.offset().get()).collect::<Vec<_>>(), &new);
                        held.extend(new);
                    }
                    Step::Lend(index) => pick(index).into_iter().for_each(|at| ledger.lend(ledger.find(at.into()).unwrap())),
                    Step::TakeBack(index) => pick(index).into_iter().for_each(|at| ledger.take_back(at.into())),
                    Step::Finish(index) => {
                        if let Some(offset) = pick(index) {
                            ledger.finish(offset.into());
                            held.remove(&offset);
                            done.insert(offset);
                        }
                    }
                    Step::Compact => ledger.compact(),
                    Step::Rewind => {
                        let mut ahead = OffsetSet::default();
                        ahead.extend(ledger.done_ranges(ledger.done_until()));
                        ledger = Ledger::new(ledger.done_until(), ahead);
                        held.clear();
                    }
                }
                let until = ledger.done_until().get();
                prop_assert!(log.iter().all(|offset| *offset >= until || done.contains(offset)));
                prop_assert!(held.first().is_none_or(|first| *first == until));
                prop_assert!(!done.contains(&until));
                prop_assert_eq!(ledger.len(), held.len());
                prop_assert_eq!(ledger.bytes() == 0, held.is_empty());
                prop_assert!(ledger.bytes() >= held.len() * 200);
                for offset in 0..120 {
                    let first_byte = ledger.get(offset.into()).map(|message| message.payload().unwrap()[0]);
                    prop_assert_eq!(first_byte, held.contains(&offset).then_some(offset as u8));
                }
            }
        }
    }

    #[test]
    fn compaction_frees_what_is_done_around_a_stuck_message() {
        let mut ledger = Ledger::default();
        ledger.push((0..100).map(message).collect(), Instant::now());
        (1..100).for_each(|offset| ledger.finish(offset.into()));
        ledger.compact();
        assert_eq!((ledger.done_until().get(), ledger.bytes()), (0, SEGMENT_OVERHEAD + message(0).weight()));
    }
}
