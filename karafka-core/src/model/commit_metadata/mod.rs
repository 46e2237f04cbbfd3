//! The metadata string of an offset commit. These are stored formats: later releases must read them.
//!
//! Routes write [version 2](v2) and read both. Replay progress is in [version 1](v1).

mod gamma;
pub(crate) mod v1;
mod v2;

use std::num::NonZeroU32;
use std::ops::{Range, RangeInclusive};

pub(crate) use v2::{Draft, Parts, ROOM_FOR_NOTES, TEXT_OVERHEAD};

use crate::model::message::{Commit, Offset, Topic, TopicId, TopicPartition};

const PREFIX: &[u8] = b"karafka:";

/// Why metadata with the `karafka:` prefix can't be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("the commit's metadata is in a format of a later release")]
    Version,
    #[error("the commit's metadata is damaged, or was written for another offset")]
    Damaged,
}

/// A commit's decoded metadata. Another tool's metadata decodes to the default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Metadata {
    pub(crate) notes: Notes,
    /// Offsets beyond the commit that are done.
    pub(crate) done: Vec<Range<Offset>>,
    /// The done offsets in a shorter form, which must be checked against the log.
    pub(crate) waiting: Option<WaitingKeys>,
    /// The user's own metadata text.
    pub(crate) text: String,
}

impl Metadata {
    /// How many of the offsets from the commit to the log's end are not known to be done.
    #[cfg(feature = "admin")]
    pub(crate) fn remaining(&self, offsets: Range<Offset>) -> u64 {
        let (waiting, from) =
            self.waiting.as_ref().map_or((0, offsets.start), |it| (it.count, it.until.max(offsets.start)));
        let done: u64 = self.done.iter().map(|done| done.end.min(offsets.end).since(done.start.max(from))).sum();
        waiting.saturating_add(offsets.end.since(from).saturating_sub(done)).min(offsets.end.since(offsets.start))
    }
}

/// What a partition's owner records for the next owner, besides its progress.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notes {
    pub(crate) origin: Origin,
    /// Under `InitialOffset::Latest`: how many partitions the topic had when the group first read it.
    pub(crate) first_partitions: Option<i32>,
    pub(crate) crashes: CrashRecord,
    pub(crate) fence: Option<FenceNote>,
}

/// Says that from an offset of a deferral topic on, only one writer's records count.
///
/// Kafka takes records from a member that has lost its partition, but no commits. So each owner puts its fence in the
/// group's commit, and the next can tell which records came too late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fence {
    /// A random number that names one assignment.
    pub writer: NonZeroU32,
    /// How far it had read the topic when it began.
    pub from: Offset,
}

impl Fence {
    /// The arguments are the fields, in their order.
    pub fn new(writer: NonZeroU32, from: Offset) -> Self {
        Self { writer, from }
    }
}

/// A fence, with a hash of the name of the topic that it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FenceNote {
    topic: u32,
    fence: Fence,
}

impl FenceNote {
    pub(crate) fn new(topic: &Topic, fence: Fence) -> Self {
        Self { topic: crc32fast::hash(topic.as_str().as_bytes()), fence }
    }

    /// `None` if the route deferred to another topic then.
    pub(crate) fn of(self, topic: &Topic) -> Option<Fence> {
        (self == Self::new(topic, self.fence)).then_some(self.fence)
    }
}

/// Which topic a commit belongs to, as short hashes of the ids that are known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Origin {
    cluster: Option<u32>,
    topic: Option<u32>,
}

impl Origin {
    pub(crate) fn new(cluster: Option<&str>, topic: Option<TopicId>) -> Self {
        let hash = |bytes: &[u8]| (crc32fast::hash(bytes) & v2::TOPIC_MASK).max(1);
        Self { cluster: cluster.map(|id| hash(id.as_bytes())), topic: topic.map(|id| hash(&id.get().to_be_bytes())) }
    }

    /// `self`, unless only `other` has a topic id.
    pub(crate) fn or(self, other: Self) -> Self {
        if self.topic.is_some() || other.topic.is_none() { self } else { other }
    }

    /// Whether a mirroring tool has copied the commit here. The topic's id then differs too, and proves nothing.
    pub(crate) fn is_other_cluster(self, other: Self) -> bool {
        self.cluster.zip(other.cluster).is_some_and(|(ours, theirs)| ours != theirs)
    }

    /// Whether the topic was deleted and recreated between the two.
    pub(crate) fn is_other_topic(self, other: Self) -> bool {
        !self.is_other_cluster(other) && self.topic.zip(other.topic).is_some_and(|(ours, theirs)| ours != theirs)
    }
}

/// What was running in a partition, for the next owner to read if this process dies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CrashRecord {
    /// The writer still owned the partition, so this was not its final commit.
    pub(crate) owned: bool,
    /// How many owners in a row ended without releasing the partition.
    pub(crate) crashes: u32,
    /// Messages below this offset were running at a crash.
    pub(crate) suspects_until: Option<Offset>,
    /// How many crash-causing messages were dead-lettered or skipped since the handler last returned.
    pub(crate) culprits: u32,
    /// Every message that may be running lies in this range, which is recorded only after repeated crashes.
    pub(crate) running: Option<RangeInclusive<Offset>>,
    pub(crate) suspect: Option<Suspect>,
}

/// A message that was the only one running in its partition at a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Suspect {
    pub(crate) offset: Offset,
    /// The crashes in a row while it was the only suspect running in its app.
    pub(crate) strikes: u32,
    /// The least time, in seconds, for which it had been running at those crashes.
    pub(crate) seconds: u32,
    /// The message is deliberately not being run, so a crash now shows that it is not the cause.
    pub(crate) withheld: bool,
}

/// Every offset from the commit up to `until` is done, except `firsts` and the later messages with their keys.
///
/// No key is stored: the next owner reads the range, and applies its own key function. It trusts the result only if
/// that has the same `count` and `checksum`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct WaitingKeys {
    /// The first unfinished message of each key, and those without a key, in order.
    pub(crate) firsts: Vec<Offset>,
    pub(crate) until: Offset,
    /// How many messages below `until` are unfinished.
    pub(crate) count: u64,
    /// The CRC-32 of their offsets, each as eight bytes in big-endian order.
    pub(crate) checksum: u32,
}

pub(crate) fn decode(partition: &TopicPartition, commit: &Commit) -> Result<Metadata, Unreadable> {
    let Some(versioned) = commit.metadata().strip_prefix(PREFIX) else { return Ok(Metadata::default()) };
    let read = match versioned {
        [b'1', b':', rest @ ..] => v1::decode(partition, commit.offset(), rest),
        [b'2', b':', rest @ ..] => v2::decode(partition, commit.offset(), rest),
        [b'0'..=b'9', rest @ ..] if rest.contains(&b':') => return Err(Unreadable::Version),
        _ => None,
    };
    read.ok_or(Unreadable::Damaged)
}

/// Covers the partition and the offset too, so that metadata which is copied to another commit is rejected.
fn checksum(partition: &TopicPartition, offset: Offset, body: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    crc.update(format!("{}/{}@{offset}:", partition.topic(), partition.partition()).as_bytes());
    crc.update(body);
    crc.finalize()
}
