//! How the simulated cluster writes its history.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use karafka_core::{Message, Offset, TopicPartition};
use parking_lot::Mutex;

use super::{Entry, Fact, History};

/// Adds to a shared history, on the virtual clock.
#[derive(Clone, Debug)]
pub(crate) struct HistoryWriter {
    history: Arc<Mutex<History>>,
    /// Where and when logs were truncated.
    truncations: Arc<Mutex<Vec<(TopicPartition, Offset, SystemTime)>>>,
    began: tokio::time::Instant,
}

impl HistoryWriter {
    pub(crate) fn new() -> Self {
        Self { history: Arc::default(), truncations: Arc::default(), began: tokio::time::Instant::now() }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub(crate) fn write(&self, member: u32, partition: &TopicPartition, fact: Fact) {
        self.history.lock().push(Entry { at: self.elapsed(), member, partition: Some(partition.clone()), fact });
    }

    pub(crate) fn note(&self, member: u32, partition: Option<&TopicPartition>, note: impl Into<String>) {
        self.history.lock().push(Entry {
            at: self.elapsed(),
            member,
            partition: partition.cloned(),
            fact: Fact::Note(note.into()),
        });
    }

    /// Writes a note, and returns its place, where a fact may stand once a transaction is decided.
    pub(crate) fn reserve(&self, member: u32, partition: &TopicPartition, note: String) -> usize {
        let entries = &mut self.history.lock().0;
        entries.push(Entry { at: self.elapsed(), member, partition: Some(partition.clone()), fact: Fact::Note(note) });
        entries.len() - 1
    }

    pub(crate) fn amend(&self, place: usize, fact: Fact) {
        if let Some(entry) = self.history.lock().0.get_mut(place) {
            entry.fact = fact;
        }
    }

    /// A log has lost its messages from an offset on. Those that replace them must have later timestamps.
    pub(crate) fn truncate(&self, partition: &TopicPartition, from: Offset, now: SystemTime) {
        self.truncations.lock().push((partition.clone(), from, now));
        self.write(0, partition, Fact::Truncated { from: from.get() });
    }

    /// Whether a message is still the one that its log has at its offset.
    pub(crate) fn is_in_log(&self, message: &Message) -> bool {
        !self.truncations.lock().iter().any(|(partition, from, at)| {
            message.topic_partition() == partition && message.offset() >= *from && message.timestamp() <= Some(*at)
        })
    }

    pub(crate) fn has_truncations(&self) -> bool {
        !self.truncations.lock().is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.history.lock().0.len()
    }

    /// The entries from a place on in which a member gets or gives up a partition, each with its place.
    pub(crate) fn ownership_changes(&self, first: usize) -> Vec<(usize, TopicPartition, Fact)> {
        let history = self.history.lock();
        let entries = history.0.iter().enumerate().skip(first);
        let changes = entries.filter(|(_, entry)| matches!(entry.fact, Fact::Assigned | Fact::Released | Fact::Lost));
        changes.filter_map(|(place, entry)| Some((place, entry.partition.clone()?, entry.fact.clone()))).collect()
    }

    /// Whether, before a place, the member has committed since it was assigned the partition.
    pub(crate) fn has_begun(&self, member: u32, partition: &TopicPartition, before: usize) -> bool {
        let history = self.history.lock();
        let own =
            history.0[..before].iter().filter(|it| it.member == member && it.partition.as_ref() == Some(partition));
        let mut facts = own.rev().map(|entry| &entry.fact).take_while(|fact| **fact != Fact::Assigned);
        facts.any(|fact| matches!(fact, Fact::CommitSent { .. } | Fact::Transacted { .. }))
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&mut History) -> T) -> T {
        read(&mut self.history.lock())
    }
}
