//! What a consumer client and the state machine say to each other.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{
    Commit, GroupMetadata, LeaderEpoch, Message, Offset, SeekTarget, Topic, TopicId, TopicPartition,
};
use crate::model::statistics::Statistics;

/// Ties an [`Answer`] to the [`Action`] that asked for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// A broker's answer: an error for the whole request, or a result for each partition.
///
/// A result is the commit that was stored or found, or an offset in the log as a commit without
/// metadata. The log's end comes with its leader's current epoch. A result is `None` if the group has no commit, or no message is as late as the time asked for.
pub type Answer = Result<Vec<PartitionAnswer>, KafkaError>;

pub(crate) type PartitionAnswer = (TopicPartition, Result<Option<Commit>, KafkaError>);

/// What the cluster says of a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicDescription {
    /// Brokers before Kafka 2.8 give none.
    pub id: Option<TopicId>,
    /// How many partitions it has.
    pub partitions: i32,
}

impl TopicDescription {
    /// Makes one, as a simulated client does.
    #[cfg(feature = "__driver")]
    pub fn new(id: Option<TopicId>, partitions: i32) -> Self {
        Self { id, partitions }
    }

    /// Whether the topic was recreated between the two. An upgrade of the cluster gives a topic an
    /// id, and doesn't make it another.
    pub(crate) fn is_other_than(self, other: Self) -> bool {
        self.id.zip(other.id).is_some_and(|(one, other)| one != other)
    }
}

/// Topics by name: `None` for one that doesn't exist, and an error for one that the client may not see.
pub type Descriptions = BTreeMap<Topic, Result<Option<TopicDescription>, KafkaError>>;

/// Where a truncated log parts from the one that was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Divergence {
    /// The two agree below `offset`, which is where this epoch now ends.
    #[allow(missing_docs, reason = "the variant's text covers its fields")]
    At { offset: Offset, epoch: LeaderEpoch },
    /// The leader has never had the epoch that was read, so its log is another one.
    Everywhere,
}

/// Something that a client tells its user.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Notice {
    /// The partitions are ours, and paused until an [`Action::Fetch`].
    Assigned(Vec<TopicPartition>),
    /// The group wants partitions back, and waits for an [`Action::Release`]. It comes again if
    /// they are then lost.
    Revoked { partitions: Vec<TopicPartition>, lost: bool },
    /// The topics that exist, of those that patterns match or that have fixed partitions, each with
    /// its number of partitions.
    Topics(BTreeMap<Topic, i32>),
    /// What has become of the topics that routes name, and of those that are assigned. It precedes
    /// the answer to the first query for an assignment's commits, and any notice that follows from it.
    Described { cluster: Option<String>, topics: Descriptions },
    /// The coordinator has been silent for so long that the group may have dropped this member, and
    /// given its partitions to others. No handler may be called until [`Notice::SessionConfirmed`].
    SessionInDoubt { silent_for: Duration },
    /// The partitions that the member still has are its own.
    SessionConfirmed,
    /// Assigned partitions no longer exist, or may no longer be read, and are paused. The group may yet ask for them.
    Deleted(Vec<TopicPartition>),
    /// The topics of assigned partitions were deleted and made again, so their offsets mean nothing.
    Recreated(Vec<TopicPartition>),
    /// A partition has something to drain. It is due after each fetch action, and after each
    /// drain that left nothing, as soon as there is something.
    Readable(TopicPartition),
    /// A commit or a query has been answered.
    Answer { request: RequestId, result: Answer },
    /// The answer to an [`Action::Identify`].
    Identified { request: RequestId, result: Result<GroupMetadata, KafkaError> },
    /// The result of an [`Action::Drain`].
    Drained(Drained),
    /// The client has replaced its librdkafka consumer by one of this name, and has no partitions.
    ClientReplaced { name: String },
    /// The end of an [`Action::Close`]. `left` says that the group was told.
    Closed { left: bool },
    /// The client's periodic report.
    Statistics(Statistics),
    /// An error that belongs to no request.
    Error { error: KafkaError, partition: Option<TopicPartition> },
}

/// Something that the state machine wants of its client.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Action {
    /// Discard what was prefetched, and fetch from this offset, once the leader has confirmed that
    /// the log below it is the one that was read under `epoch`.
    #[non_exhaustive]
    Fetch { partition: TopicPartition, from: Offset, epoch: Option<LeaderEpoch> },
    /// Stop fetching, and discard what was prefetched.
    #[non_exhaustive]
    Pause { partition: TopicPartition },
    /// Hand over about `max_bytes` of prefetched messages, and one at least if there is any. The
    /// machine must get the result before anything else.
    #[non_exhaustive]
    Drain { partition: TopicPartition, max_messages: usize, max_bytes: usize },
    /// Look up the group's commits.
    #[non_exhaustive]
    FindCommitted { request: RequestId, partitions: Vec<TopicPartition> },
    /// Look up starts, ends and times in the log.
    #[non_exhaustive]
    FindOffsets { request: RequestId, targets: Vec<(TopicPartition, SeekTarget)> },
    /// Commit. No other is asked for until this one is answered.
    #[non_exhaustive]
    Commit { request: RequestId, commits: Vec<(TopicPartition, Commit)> },
    /// Say the member's id and generation, for a transaction; or fail, if it may have lost its
    /// partitions. The answer must come before any notice of a later assignment.
    #[non_exhaustive]
    Identify { request: RequestId },
    /// Give back the partitions that the group asked for.
    Release,
    /// Leave the group. This is the last action.
    #[non_exhaustive]
    Close { deadline: Instant },
}

/// The result of an [`Action::Drain`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Drained {
    /// The messages, in offset order.
    pub messages: Vec<Message>,
    /// The partition's end, if these messages reach it.
    pub end: Option<Offset>,
    /// How many prefetched messages are left.
    pub left: usize,
    /// The broker doesn't have the offset that was being fetched, so fetching has stopped.
    pub out_of_range: bool,
    /// Set if that is because the log was truncated below the position.
    pub divergence: Option<Divergence>,
    /// Why the last fetch failed. The client tries again by itself.
    pub failure: Option<KafkaError>,
    /// Each leader epoch above those that the fetch has known, with the first offset seen of it.
    pub epochs: Vec<(Offset, LeaderEpoch)>,
    /// The latest leader epoch under which the partition has been read.
    pub last_epoch: Option<LeaderEpoch>,
}

/// An [`Answer`], for looking partitions up.
pub(crate) struct Answers(Answer);

impl Answers {
    pub(crate) fn new(mut answer: Answer) -> Self {
        if let Ok(entries) = &mut answer {
            entries.sort_by(|(a, _), (b, _)| a.cmp(b));
        }
        Self(answer)
    }

    pub(crate) fn all(&self) -> Result<&[PartitionAnswer], KafkaError> {
        self.0.as_deref().map_err(Clone::clone)
    }

    pub(crate) fn of(&self, partition: &TopicPartition) -> Result<Option<Commit>, KafkaError> {
        let entries = self.0.as_ref().map_err(Clone::clone)?;
        let index = entries.binary_search_by(|(other, _)| other.cmp(partition));
        let left_out = || KafkaError::new(ErrorCode::FAILED, "the broker's answer leaves the partition out");
        index.map_or_else(|_| Err(left_out()), |index| entries[index].1.clone())
    }

    pub(crate) fn offset_of(&self, partition: &TopicPartition) -> Result<Option<Offset>, KafkaError> {
        Ok(self.of(partition)?.map(|found| found.offset()))
    }
}
