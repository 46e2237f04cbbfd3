//! Estimates the timestamps of messages that aren't in memory, for lag in time: those that are unmarked, evicted or
//! not yet fetched.

use std::collections::BTreeMap;
use std::time::SystemTime;

use crate::model::message::{Message, Offset};

/// Beyond this many notes every other one is dropped, which makes messages seem older.
const MOST_NOTES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Ages {
    /// The messages from each offset to the next one here are taken to be from that time.
    notes: BTreeMap<Offset, SystemTime>,
    /// The frontier, when it was last known to be the partition's end.
    level_at: Option<Offset>,
}

impl Ages {
    /// The message is about to leave memory without being done.
    pub(crate) fn remember(&mut self, message: &Message) {
        self.notes.extend(message.timestamp().map(|written| (message.offset(), written)));
    }

    /// Messages after the last fetched one are no older than it.
    pub(crate) fn fetched(&mut self, last: &Message) {
        self.level_at = None;
        self.notes.extend(last.timestamp().map(|written| (last.offset().next(), written)));
    }

    /// If the end offset grows past a partition that had caught up, the next message is new, however old the last
    /// one is.
    pub(crate) fn saw_end(&mut self, end: Offset, frontier: Offset, now: SystemTime) {
        if end <= frontier {
            self.level_at = Some(frontier);
        } else if self.level_at.take() == Some(frontier) {
            self.notes.insert(frontier, now);
        }
    }

    pub(crate) fn written(&self, offset: Offset) -> Option<SystemTime> {
        self.notes.range(..=offset).next_back().map(|(_, written)| *written)
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.notes.len() > MOST_NOTES
    }

    /// Makes room, and keeps the answer for `done_until` as it is.
    pub(crate) fn thin(&mut self, done_until: Offset) {
        if let Some((&first, _)) = self.notes.range(..=done_until).next_back() {
            self.notes = self.notes.split_off(&first);
        }
        if self.notes.len() > MOST_NOTES / 2 {
            self.notes = std::mem::take(&mut self.notes).into_iter().step_by(2).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::TopicPartition;

    #[test]
    fn thinning_keeps_the_oldest_exact_and_makes_none_younger() {
        let (mut ages, time) = (Ages::default(), |offset| SystemTime::UNIX_EPOCH + Duration::from_secs(offset as u64));
        for offset in 0..10_000_i64 {
            let message = Message::builder(TopicPartition::new("orders", 0), offset.into()).timestamp(time(offset));
            ages.remember(&message.build());
            if ages.is_crowded() {
                ages.thin(7.into());
            }
            assert!(ages.notes.len() <= MOST_NOTES);
        }
        assert_eq!(ages.written(7.into()), Some(time(7)));
        assert!((7..10_000).all(|offset| ages.written(offset.into()).is_some_and(|written| written <= time(offset))));
    }
}
