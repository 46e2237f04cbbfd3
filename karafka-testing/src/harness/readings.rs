//! What a harness can say of its run, and assertions that say what happened instead.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::SystemTime;

use karafka_core::{ErrorEvent, ErrorKind, Message, Offset, OutageStatus, PartitionState, PartitionStatus};

use super::{Harness, WhichPartition};
use crate::history::History;
use crate::simulated_cluster::source_of;

/// How many of the last entries a failed assertion shows.
const STORY: usize = 25;

impl Harness {
    /// The next offset to read, as the broker has it. If the app consumes the topic in several
    /// groups, the lowest.
    #[track_caller]
    pub fn committed(&self, partition: impl Into<WhichPartition>) -> Option<Offset> {
        let partition = self.resolve(partition);
        self.cluster.lock().committed(&partition).map(|commit| commit.offset())
    }

    /// What the app has sent to a topic, in order.
    ///
    /// A transaction's records show only once it has committed. Aborted records and transaction markers use up offsets,
    /// as on Kafka.
    pub fn produced(&self, topic: &str) -> Vec<Message> {
        self.cluster.lock().produced.iter().filter(|message| message.topic() == topic).cloned().collect()
    }

    /// The dead letters of all routes, in order, with their `source_*` headers. On a transactional route, a dead letter
    /// shows only once its transaction has committed.
    pub fn dead_letters(&self) -> Vec<Message> {
        self.cluster.lock().produced.iter().filter(|message| source_of(message).is_some()).cloned().collect()
    }

    /// What a partition is doing; `None` if the app doesn't own it.
    #[track_caller]
    pub fn status(&self, partition: impl Into<WhichPartition>) -> Option<PartitionStatus> {
        let partition = self.resolve(partition);
        self.statuses().into_iter().find(|status| status.partition == partition)
    }

    /// The routes that have an outage.
    pub fn outages(&self) -> Vec<OutageStatus> {
        self.cluster.lock().machines().flat_map(|(_, machine)| machine.outages()).collect()
    }

    /// Whether a handler or an operator has paused a partition.
    #[track_caller]
    pub fn is_paused(&self, partition: impl Into<WhichPartition>) -> bool {
        self.status(partition).is_some_and(|status| status.state == PartitionState::Paused)
    }

    /// The errors that have been reported, in order.
    pub fn errors(&self) -> Vec<ErrorEvent> {
        self.errors.lock().clone()
    }

    /// The errors of one kind that have been reported, in order.
    pub fn errors_of(&self, kind: ErrorKind) -> Vec<ErrorEvent> {
        self.errors.lock().iter().filter(|error| error.kind() == kind).cloned().collect()
    }

    /// Everything that has happened.
    pub fn history(&self) -> History {
        self.cluster.lock().writer.read(|history| history.clone())
    }

    /// The virtual wall clock, which stamps messages and which filters see.
    pub fn now(&self) -> SystemTime {
        self.cluster.lock().now().wall()
    }

    /// Asserts the next offset to read, as the broker has it.
    ///
    /// # Panics
    /// If it is another.
    #[track_caller]
    pub fn assert_committed(&self, partition: impl Into<WhichPartition>, offset: impl Into<Offset>) {
        let partition = self.resolve(partition);
        let found = self.committed(&partition).map_or("missing".into(), |offset| offset.to_string());
        self.expect(&format!("the commit of {partition}"), &offset.into().to_string(), &found);
    }

    /// Asserts which of a partition's offsets have been dead-lettered, in order.
    ///
    /// # Panics
    /// If others have.
    #[track_caller]
    pub fn assert_dead_lettered(&self, partition: impl Into<WhichPartition>, offsets: impl IntoIterator<Item = i64>) {
        let (partition, letters) = (self.resolve(partition), self.dead_letters());
        let found =
            letters.iter().filter_map(source_of).filter(|(source, _)| *source == partition).map(|(_, offset)| offset);
        let (expected, found) = (format!("{:?}", Vec::from_iter(offsets)), format!("{:?}", Vec::from_iter(found)));
        self.expect(&format!("the list of offsets dead-lettered from {partition}"), &expected, &found);
    }

    /// Asserts the values that have been sent to a topic, in order, as text.
    ///
    /// # Panics
    /// If others have.
    #[track_caller]
    pub fn assert_produced<'a>(&self, topic: &str, payloads: impl IntoIterator<Item = &'a str>) {
        let text = |message: &Message| {
            message.payload().map_or("(a tombstone)".into(), |bytes| String::from_utf8_lossy(bytes).into_owned())
        };
        let (expected, found) = (Vec::from_iter(payloads), Vec::from_iter(self.produced(topic).iter().map(text)));
        self.expect(&format!("what was sent to {topic}"), &format!("{expected:?}"), &format!("{found:?}"));
    }

    /// Asserts what a partition is doing.
    ///
    /// # Panics
    /// If it does something else, or the app doesn't own it.
    #[track_caller]
    pub fn assert_state(&self, partition: impl Into<WhichPartition>, state: PartitionState) {
        let partition = self.resolve(partition);
        let found = self.status(&partition).map_or("unassigned".into(), |status| format!("{:?}", status.state));
        self.expect(&format!("the state of {partition}"), &format!("{state:?}"), &found);
    }

    fn statuses(&self) -> Vec<PartitionStatus> {
        self.cluster.lock().machines().flat_map(|(_, machine)| machine.partitions()).collect()
    }

    #[track_caller]
    fn expect(&self, what: &str, expected: &str, found: &str) {
        assert!(expected == found, "{what} is {found}, not {expected}\n{}", self.story());
    }

    fn story(&self) -> String {
        let (mut story, history) = (String::new(), self.history());
        for status in self.statuses() {
            let _ = write!(story, "\n{} is {:?}", status.partition, status.state);
            if let Some(blocker) = status.blocker {
                let _ = write!(story, ": offset {} has failed {} times", blocker.offset, blocker.attempts);
                let next = blocker.next_retry.map(|wait| format!("the next attempt is in {wait:.1?}"));
                [blocker.error, next, blocker.remedy]
                    .into_iter()
                    .flatten()
                    .for_each(|more| _ = write!(story, "; {more}"));
            }
        }
        let topics: BTreeSet<_> = self.cluster.lock().produced.iter().map(|sent| sent.topic().to_string()).collect();
        if !topics.is_empty() {
            let _ = write!(story, "\nthe app has sent to: {}", Vec::from_iter(topics).join(", "));
        }
        story += "\n\nthe last that happened, by virtual second:";
        let entries = history.entries();
        entries[entries.len().saturating_sub(STORY)..].iter().for_each(|entry| _ = write!(story, "\n{entry}"));
        story
    }
}
