//! Records of what an app did.

use std::sync::Arc;

use karafka_core::extension::Observe;
use karafka_core::{ErrorEvent, ErrorKind, Event, PauseReason, Phase, Source, TopicPartition};
use parking_lot::Mutex;

/// A list that handlers add to and a test reads. Clones share it.
#[derive(Debug)]
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: Clone> Log<T> {
    /// Adds an item.
    pub fn push(&self, item: T) {
        self.0.lock().push(item);
    }

    /// The items so far.
    pub fn all(&self) -> Vec<T> {
        self.0.lock().clone()
    }

    /// How many items there are.
    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What `pick` makes of each item that it wants.
    pub fn pick<U>(&self, pick: impl FnMut(&T) -> Option<U>) -> Vec<U> {
        self.0.lock().iter().filter_map(pick).collect()
    }
}

/// An event, kept.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "they mirror the events")]
pub enum Entry {
    Assigned(TopicPartition),
    Revoked { partition: TopicPartition, lost: bool },
    Paused(TopicPartition, PauseReason),
    Resumed(TopicPartition),
    Positioned(TopicPartition, i64),
    DeadLettered(TopicPartition, i64),
    Skipped(TopicPartition, i64),
    Committed(TopicPartition, i64),
    Phase(Phase),
    Reset,
    Error(ErrorEvent),
}

/// An observer that keeps the events, but for those of jobs, statistics and polls.
pub type Journal = Log<Entry>;

impl Journal {
    /// The errors of one kind.
    pub fn errors(&self, kind: ErrorKind) -> Vec<ErrorEvent> {
        self.pick(|entry| match entry {
            Entry::Error(error) if error.kind() == kind => Some(error.clone()),
            _ => None,
        })
    }

    /// The acknowledged commits of the partitions with this number, in order.
    pub fn commits(&self, partition: i32) -> Vec<i64> {
        self.pick(|entry| match entry {
            Entry::Committed(which, offset) if which.partition() == partition => Some(*offset),
            _ => None,
        })
    }

    /// The partitions that are assigned now.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        let mut owned = Vec::new();
        for entry in self.0.lock().iter() {
            match entry {
                Entry::Assigned(partition) => owned.push(partition.clone()),
                Entry::Revoked { partition, .. } => owned.retain(|other| other != partition),
                _ => {}
            }
        }
        owned.sort();
        owned
    }
}

impl Observe for Journal {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        let mut entries = self.0.lock();
        match *event {
            Event::Assigned { partitions, .. } => entries.extend(partitions.iter().cloned().map(Entry::Assigned)),
            Event::Revoked { partitions, lost, .. } => {
                entries.extend(partitions.iter().cloned().map(|partition| Entry::Revoked { partition, lost }));
            }
            Event::Paused { partition, reason, .. } => entries.push(Entry::Paused(partition.clone(), reason)),
            Event::Resumed { partition, .. } => entries.push(Entry::Resumed(partition.clone())),
            Event::Positioned { partition, offset, .. } => {
                entries.push(Entry::Positioned(partition.clone(), offset.get()))
            }
            Event::DeadLettered { partition, offset, .. } => {
                entries.push(Entry::DeadLettered(partition.clone(), offset.get()))
            }
            Event::Skipped { partition, offset, .. } => entries.push(Entry::Skipped(partition.clone(), offset.get())),
            Event::Committed { partition, commit, .. } => {
                entries.push(Entry::Committed(partition.clone(), commit.offset().get()))
            }
            Event::PhaseChanged { phase, .. } => entries.push(Entry::Phase(phase)),
            Event::Reset => entries.push(Entry::Reset),
            Event::Error(error) => entries.push(Entry::Error(error.clone())),
            _ => {}
        }
    }
}
