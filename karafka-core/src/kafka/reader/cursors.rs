//! How far each partition has been read, and which may be fetched. There is no I/O here.
//!
//! librdkafka's limits apply to each partition's queue, so only so many partitions that are behind
//! are fetched at once, in turns. One that has caught up needs no turn until it falls behind again.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Instant;

use litemap::LiteMap;

use super::Fetched;
use crate::kafka::client::ClientTraits;
use crate::kafka::client::queue_size::full_queue;
use crate::model::message::{Message, Offset, TopicPartition};
use crate::model::protocol::Drained;

/// A turn lasts for this many fetches while others wait. Ending it discards about three.
const FETCHES_IN_A_TURN: usize = 32;
/// The size that messages are taken to have. Larger ones make a full queue cost less.
const SMALL_MESSAGE: usize = 100;

/// Names one call to read, so that what an earlier one fetched can be told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ReadId(pub(super) u64);

pub(super) struct Cursor {
    pub(super) read_id: ReadId,
    /// What is left to read.
    pub(super) offsets: Range<Offset>,
}

struct Turn {
    bytes: usize,
    heard_at: Instant,
}

pub(super) struct Cursors {
    cursors: LiteMap<TopicPartition, Cursor>,
    turns: LiteMap<TopicPartition, Turn>,
    /// Partitions that are fetched without a turn.
    caught_up: BTreeSet<TopicPartition>,
    line: VecDeque<(TopicPartition, ReadId)>,
    /// Partitions whose fetching is to stop.
    pauses: Vec<TopicPartition>,
    most_turns: usize,
    turn_bytes: usize,
}

impl Cursors {
    pub(super) fn new(budget: usize, traits: &ClientTraits) -> Self {
        let most_turns = (budget / full_queue(SMALL_MESSAGE, *traits)).max(1);
        Self::with_turns(most_turns, FETCHES_IN_A_TURN.saturating_mul(traits.fetch_bytes))
    }

    fn with_turns(most_turns: usize, turn_bytes: usize) -> Self {
        let (cursors, turns, caught_up, line, pauses) = Default::default();
        Self { cursors, turns, caught_up, line, pauses, most_turns, turn_bytes }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.cursors.is_empty()
    }

    /// Whether some partition waits for a turn.
    pub(super) fn has_line(&self) -> bool {
        !self.line.is_empty()
    }

    pub(super) fn next_offset(&self, partition: &TopicPartition) -> Option<Offset> {
        self.cursors.get(partition).map(|cursor| cursor.offsets.start)
    }

    pub(super) fn partitions(&self) -> Vec<TopicPartition> {
        self.cursors.keys().cloned().collect()
    }

    pub(super) fn insert(&mut self, partition: TopicPartition, cursor: Cursor) {
        self.rest(&partition);
        self.line.push_back((partition.clone(), cursor.read_id));
        self.cursors.insert(partition, cursor);
    }

    pub(super) fn remove(&mut self, partition: &TopicPartition) -> Option<Cursor> {
        self.rest(partition);
        self.cursors.remove(partition)
    }

    /// Stops fetching a partition, and keeps its cursor.
    pub(super) fn rest(&mut self, partition: &TopicPartition) {
        if self.turns.remove(partition).is_some() | self.caught_up.remove(partition) {
            self.pauses.push(partition.clone());
        }
    }

    fn send_to_the_back(&mut self, partition: &TopicPartition) {
        self.rest(partition);
        self.line.extend(self.cursors.get(partition).map(|cursor| (partition.clone(), cursor.read_id)));
    }

    /// Messages are waiting in the partition's queue.
    pub(super) fn fell_behind(&mut self, partition: &TopicPartition, now: Instant) {
        if let Some(turn) = self.turns.get_mut(partition) {
            turn.heard_at = now;
        } else if self.turns.len() < self.most_turns && self.line.is_empty() && self.caught_up.remove(partition) {
            self.turns.insert(partition.clone(), Turn { bytes: 0, heard_at: now });
        } else if self.caught_up.contains(partition) {
            self.send_to_the_back(partition);
        }
    }

    pub(super) fn is_fetched(&self, partition: &TopicPartition) -> bool {
        self.turns.contains_key(partition) || self.caught_up.contains(partition)
    }

    /// Moves a cursor past what was drained, and returns the part of it that was asked for.
    pub(super) fn advance(
        &mut self,
        partition: &TopicPartition,
        drained: Drained,
        now: Instant,
    ) -> Option<(ReadId, Fetched)> {
        let Drained { mut messages, end, left, .. } = drained;
        let Cursor { read_id, offsets } = self.cursors.get_mut(partition)?;
        offsets.start = end.or(messages.last().map(|last| last.offset().next()))?;
        messages.truncate(messages.partition_point(|message| message.offset() < offsets.end));
        let (read_id, is_last) = (*read_id, offsets.is_empty());
        let spent = self.turns.get_mut(partition).map_or(0, |turn| {
            turn.bytes += messages.iter().map(Message::weight).sum::<usize>();
            turn.heard_at = now;
            turn.bytes
        });
        if is_last {
            self.remove(partition);
        } else if end.is_some() && left == 0 {
            self.turns.remove(partition);
            self.caught_up.insert(partition.clone());
        } else if spent >= self.turn_bytes && !self.line.is_empty() {
            self.send_to_the_back(partition);
        }
        Some((read_id, Fetched { partition: partition.clone(), messages, end, is_last }))
    }

    /// The partitions to pause. That must come before the next [`grant_turn`](Self::grant_turn).
    pub(super) fn take_pauses(&mut self) -> Vec<TopicPartition> {
        std::mem::take(&mut self.pauses)
    }

    /// A partition to fetch, and from where.
    pub(super) fn grant_turn(&mut self, now: Instant) -> Option<(TopicPartition, Offset)> {
        while self.turns.len() < self.most_turns {
            let (partition, read_id) = self.line.pop_front()?;
            if let Some(cursor) = self.cursors.get(&partition).filter(|cursor| cursor.read_id == read_id) {
                self.turns.insert(partition.clone(), Turn { bytes: 0, heard_at: now });
                return Some((partition, cursor.offsets.start));
            }
        }
        None
    }

    /// Ends the turns in which nothing has arrived for a time that is `too_long`, and names them.
    pub(super) fn end_silent_turns(&mut self, too_long: impl Fn(Instant) -> bool) -> Vec<TopicPartition> {
        let silent = self.turns.iter().filter(|(_, turn)| too_long(turn.heard_at));
        let silent: Vec<_> = silent.map(|(partition, _)| partition.clone()).collect();
        silent.iter().for_each(|partition| self.send_to_the_back(partition));
        silent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partition(number: i32) -> TopicPartition {
        TopicPartition::new("orders", number)
    }

    fn reading(partitions: i32, until: i64, turns: usize) -> Cursors {
        let mut cursors = Cursors::with_turns(turns, 1000);
        for number in 0..partitions {
            cursors.insert(partition(number), Cursor { read_id: ReadId(1), offsets: 0.into()..until.into() });
        }
        cursors
    }

    fn granted(cursors: &mut Cursors) -> Vec<(i32, i64)> {
        let turns = std::iter::from_fn(|| cursors.grant_turn(Instant::now()));
        turns.map(|(partition, from)| (partition.partition().get(), from.get())).collect()
    }

    fn drain(cursors: &mut Cursors, number: i32, offsets: impl IntoIterator<Item = i64>, end: Option<i64>) -> Fetched {
        let messages = offsets.into_iter().map(|at| Message::builder(partition(number), at.into()).build()).collect();
        let drained = Drained { messages, end: end.map(Offset::new), ..Drained::default() };
        cursors.advance(&partition(number), drained, Instant::now()).unwrap().1
    }

    #[test]
    fn a_range_ends_at_its_last_offset_at_a_later_message_or_at_the_partitions_end() {
        let mut cursors = reading(3, 5, 3);
        granted(&mut cursors);
        assert!(!drain(&mut cursors, 0, [0, 3], None).is_last());
        assert!(drain(&mut cursors, 0, [4], None).is_last());
        let beyond = drain(&mut cursors, 1, [2, 7], None);
        assert_eq!((beyond.messages().len(), beyond.is_last()), (1, true));
        assert!(!drain(&mut cursors, 2, [], Some(4)).is_last());
        assert!(drain(&mut cursors, 2, [], Some(5)).is_last());
        assert!(cursors.is_empty() && cursors.take_pauses().len() == 3);
    }

    #[test]
    fn of_a_thousand_partitions_only_so_many_that_are_behind_are_fetched() {
        let mut cursors = reading(1000, i64::MAX, 2);
        for first in (0..1000).step_by(2) {
            assert_eq!(granted(&mut cursors), [(first, 0), (first + 1, 0)]);
            drain(&mut cursors, first, [0], Some(1));
            drain(&mut cursors, first + 1, [0], Some(1));
        }
        assert!(cursors.take_pauses().is_empty());
        (0..1000).for_each(|number| cursors.fell_behind(&partition(number), Instant::now()));
        assert_eq!((0..1000).filter(|number| cursors.is_fetched(&partition(*number))).count(), 2);
        assert_eq!(cursors.take_pauses().len(), 998);
        drain(&mut cursors, 0, [1], Some(2));
        assert_eq!(granted(&mut cursors), [(2, 1)]);
    }

    #[test]
    fn a_partition_that_never_catches_up_or_never_answers_gives_way() {
        let mut cursors = reading(2, i64::MAX, 1);
        assert_eq!(granted(&mut cursors), [(0, 0)]);
        drain(&mut cursors, 0, 0..50, None);
        assert_eq!((cursors.take_pauses(), granted(&mut cursors)), (vec![partition(0)], vec![(1, 0)]));
        assert_eq!(cursors.end_silent_turns(|_| true), [partition(1)]);
        assert_eq!(granted(&mut cursors), [(0, 50)]);
    }
}
