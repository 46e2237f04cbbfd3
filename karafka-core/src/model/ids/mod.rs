//! Types for topics, partitions, positions and commits.

mod numbers;

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::SystemTime;

use derive_more::{AsRef, Debug, Deref, Display, From};
use serde::{Deserialize, Serialize, Serializer};

pub use numbers::{BrokerId, LaneId, LeaderEpoch, Offset, Partition, TopicId};

/// A topic's name. Cheap to clone.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, AsRef, Deref, From, Deserialize)]
#[as_ref(str)]
#[debug("{_0:?}")]
#[deref(forward)]
#[from(&str, String)]
#[serde(from = "String")]
pub struct Topic(Arc<str>);

impl Topic {
    /// The name.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Why Kafka would refuse this name, if it would.
    pub(crate) fn flaw(&self) -> Option<String> {
        let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        if matches!(self.as_str(), "" | "." | "..") {
            Some(format!("{self:?} cannot name a topic"))
        } else if self.len() > 249 {
            Some(format!("a topic name has at most 249 characters, and this has {}", self.len()))
        } else {
            let found = self.chars().find(|c| !legal(*c))?;
            Some(format!("topic name {self:?} has {found:?}; use ASCII letters, digits, '.', '_' and '-'"))
        }
    }
}

impl Borrow<str> for Topic {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl From<&String> for Topic {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl From<&Topic> for Topic {
    fn from(topic: &Topic) -> Self {
        topic.clone()
    }
}

impl PartialEq<str> for Topic {
    fn eq(&self, other: &str) -> bool {
        self.as_str() == other
    }
}

impl PartialEq<&str> for Topic {
    fn eq(&self, other: &&str) -> bool {
        self.as_str() == *other
    }
}

impl Serialize for Topic {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

/// One partition of one topic. Prints as `orders/3`.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[debug("{self}")]
#[display("{topic}/{partition}")]
pub struct TopicPartition {
    topic: Topic,
    partition: Partition,
}

impl TopicPartition {
    /// Names a partition.
    pub fn new(topic: impl Into<Topic>, partition: impl Into<Partition>) -> Self {
        Self { topic: topic.into(), partition: partition.into() }
    }

    /// The topic.
    #[inline]
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// The partition's number.
    #[inline]
    pub fn partition(&self) -> Partition {
        self.partition
    }

    /// A hash that identifies this partition inside a [`Position`].
    pub(crate) fn fingerprint(&self) -> u64 {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        BuildHasherDefault::<DefaultHasher>::default().hash_one(self)
    }
}

/// A message's partition and offset, without its content. Marks accept it, so a consumer that buffers work needn't keep
/// messages in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    fingerprint: u64,
    offset: Offset,
}

impl Position {
    #[inline]
    pub(crate) fn new(fingerprint: u64, offset: Offset) -> Self {
        Self { fingerprint, offset }
    }

    /// The message's offset.
    #[inline]
    pub fn offset(self) -> Offset {
        self.offset
    }

    #[inline]
    pub(crate) fn offset_in(self, fingerprint: u64) -> Option<Offset> {
        (self.fingerprint == fingerprint).then_some(self.offset)
    }
}

impl From<&Position> for Position {
    fn from(position: &Position) -> Self {
        *position
    }
}

/// Where a seek goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, From)]
#[non_exhaustive]
pub enum SeekTarget {
    /// This offset. It must lie in the log, or be its end.
    #[from(Offset, i64)]
    Offset(Offset),
    /// The first message whose timestamp is at or after this time; the end if there is none.
    #[from]
    Time(SystemTime),
    /// The oldest message that the broker still has.
    Start,
    /// The next message to be written.
    End,
}

/// A consumer group's committed offset for one partition. Two commits are equal if their offsets and their metadata
/// are.
#[derive(Clone, Debug)]
pub struct Commit {
    offset: Offset,
    leader_epoch: Option<LeaderEpoch>,
    metadata: Vec<u8>,
}

impl PartialEq for Commit {
    fn eq(&self, other: &Self) -> bool {
        (self.offset, &self.metadata) == (other.offset, &other.metadata)
    }
}

impl Eq for Commit {}

impl Hash for Commit {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.offset, &self.metadata).hash(state);
    }
}

impl Commit {
    /// A commit after which reading goes on at `offset`.
    pub fn new(offset: Offset) -> Self {
        Self { offset, leader_epoch: None, metadata: Vec::new() }
    }

    /// Adds a leader epoch under which the log was read up to the offset.
    #[must_use]
    pub fn with_leader_epoch(self, leader_epoch: Option<LeaderEpoch>) -> Self {
        Self { leader_epoch, ..self }
    }

    /// Adds metadata.
    #[must_use]
    pub fn with_metadata(mut self, metadata: impl Into<Vec<u8>>) -> Self {
        self.metadata = metadata.into();
        self
    }

    /// The next offset to read.
    pub fn offset(&self) -> Offset {
        self.offset
    }

    /// The leader epoch that was committed with it, by which the next reader notices a truncated log.
    pub fn leader_epoch(&self) -> Option<LeaderEpoch> {
        self.leader_epoch
    }

    /// What was stored beside the offset. Other tools may have written any bytes.
    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }
}
