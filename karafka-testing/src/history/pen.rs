//! How the simulated world writes its history.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::TopicPartition;
use parking_lot::Mutex;

use super::{Entry, Fact, History};

/// Adds to a shared history, on the virtual clock.
#[derive(Clone, Debug)]
pub(crate) struct Pen {
    history: Arc<Mutex<History>>,
    began: tokio::time::Instant,
}

impl Pen {
    pub(crate) fn new() -> Self {
        Self { history: Arc::default(), began: tokio::time::Instant::now() }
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

    pub(crate) fn read<T>(&self, read: impl FnOnce(&mut History) -> T) -> T {
        read(&mut self.history.lock())
    }
}
