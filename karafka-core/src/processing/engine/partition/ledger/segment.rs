//! The messages of one drain. They share a buffer, so they count in full until all are done.

use std::ops::Range;
use std::time::Instant;

use crate::model::message::{Message, OVERHEAD, Offset};

/// What a segment costs besides its messages.
pub(super) const SEGMENT_OVERHEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Waiting,
    Running,
    Done,
}

pub(super) struct Segment {
    pub(super) messages: Vec<Message>,
    pub(super) first: Offset,
    pub(super) last: Offset,
    pub(super) arrived: Instant,
    states: Vec<State>,
    /// For each index, and one past the last, the size of the messages before it.
    sizes_before: Vec<usize>,
    /// The index of the first message that isn't done.
    front: usize,
    open: usize,
    /// The parts of [`bytes`](Self::bytes) that belong to messages that are running, and that are done.
    running: usize,
    garbage: usize,
}

impl Segment {
    pub(super) fn new(messages: Vec<Message>, arrived: Instant) -> Option<Self> {
        let (mut sizes_before, mut size) = (vec![0; messages.len() + 1], 0);
        for (message, through) in messages.iter().zip(&mut sizes_before[1..]) {
            size += message.size();
            *through = size;
        }
        Some(Self {
            first: messages.first()?.offset(),
            last: messages.last()?.offset(),
            arrived,
            states: vec![State::Waiting; messages.len()],
            sizes_before,
            front: 0,
            open: messages.len(),
            running: 0,
            garbage: 0,
            messages,
        })
    }

    #[inline]
    pub(super) fn size(&self, indices: Range<usize>) -> usize {
        self.sizes_before[indices.end] - self.sizes_before[indices.start]
    }

    /// What it counts for in the budget.
    pub(super) fn bytes(&self) -> usize {
        SEGMENT_OVERHEAD + self.size(0..self.messages.len()) + self.messages.len() * OVERHEAD
    }

    pub(super) fn garbage(&self) -> usize {
        self.garbage
    }

    pub(super) fn is_finished(&self) -> bool {
        self.open == 0
    }

    pub(super) fn running_bytes(&self) -> usize {
        self.running
    }

    pub(super) fn first_unfinished(&self) -> Offset {
        self.messages[self.front].offset()
    }

    #[inline]
    fn has_holes(&self) -> bool {
        self.last.since(self.first) + 1 != self.messages.len() as u64
    }

    /// The index of an unfinished message.
    #[inline]
    pub(super) fn find(&self, offset: Offset) -> Option<usize> {
        let index = if self.has_holes() {
            self.messages.binary_search_by_key(&offset, Message::offset).ok()?
        } else {
            usize::try_from(offset.get().checked_sub(self.first.get())?).ok()?
        };
        self.states.get(index).is_some_and(|state| *state != State::Done).then_some(index)
    }

    #[inline]
    pub(super) fn state(&self, index: usize) -> State {
        self.states[index]
    }

    /// The indices from `start` on, `most` at most, that have the state of the first.
    #[inline]
    fn alike(&self, start: usize, most: usize) -> Range<usize> {
        let (states, first) = (&self.states[start..start + most], self.states[start]);
        // Unlike a search, a fold is vectorised.
        let is_even = states.iter().fold(true, |is_even, state| is_even & (*state == first));
        start..start + if is_even { most } else { states.iter().take_while(|state| **state == first).count() }
    }

    /// The messages from `start` on that are in one state, and are the first of `offsets`. Those are in order.
    #[inline]
    pub(super) fn run_of(&self, start: usize, offsets: &[Offset]) -> Range<usize> {
        let most = offsets.len().min(self.messages.len() - start);
        if !self.has_holes() && offsets[most - 1].since(offsets[0]) + 1 == most as u64 {
            return self.alike(start, most);
        }
        let pairs = self.messages[start + 1..].iter().zip(&offsets[1..]);
        self.alike(start, 1 + pairs.take_while(|(message, offset)| message.offset() == **offset).count())
    }

    /// The messages from `start` on that are in one state, have consecutive offsets, and fit both limits.
    pub(super) fn run_within(&self, start: usize, count: usize, size: usize) -> Range<usize> {
        let (mut most, first) = (count.min(self.messages.len() - start), self.messages[start].offset());
        if self.has_holes() {
            let messages = self.messages[start..start + most].iter().zip(0..);
            most = messages.take_while(|(message, index)| message.offset().since(first) == *index).count();
        }
        let before = self.sizes_before[start];
        self.alike(start, self.sizes_before[start + 1..][..most].partition_point(|through| through - before <= size))
    }

    /// The messages must be unfinished, and in one state.
    #[inline]
    pub(super) fn set(&mut self, indices: Range<usize>, state: State) {
        let (count, was) = (indices.len(), self.states[indices.start]);
        self.states[indices.clone()].fill(state);
        let weight = self.size(indices.clone()) + count * OVERHEAD;
        self.running += weight * usize::from(state == State::Running);
        self.running -= weight * usize::from(was == State::Running);
        if state == State::Done {
            self.open -= count;
            self.garbage += weight;
            if self.front == indices.start {
                let later = self.states[indices.end..].iter().take_while(|state| **state == State::Done);
                self.front = indices.end + later.count();
            }
        }
    }

    pub(super) fn unfinished_from(&self, start: usize) -> impl Iterator<Item = &Message> + Clone {
        let start = start.max(self.front);
        let pairs = self.messages[start..].iter().zip(&self.states[start..]);
        pairs.filter(|(_, state)| **state != State::Done).map(|(message, _)| message)
    }
}
