//! What a [`ClientCore`](super::ClientCore) needs from the library below it: librdkafka, or the
//! simulator's model of librdkafka.
#![allow(missing_docs, reason = "each variant's text covers its fields")]
#![allow(clippy::exhaustive_enums, clippy::exhaustive_structs, clippy::missing_errors_doc, reason = "not API")]

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::model::error::KafkaError;
use crate::model::message::{Commit, GroupMetadata, SeekTarget, Topic, TopicPartition};
use crate::model::protocol::{Answer, Descriptions, Drained, RequestId};
use crate::model::statistics::Statistics;

/// One consumer of a Kafka client library. No call waits for a broker, except the last.
pub trait ConsumerBackend {
    /// The library's name for this consumer.
    fn name(&self) -> String;

    /// The next event. Polling also resets `max.poll.interval.ms`.
    fn poll(&mut self) -> Option<BackendEvent>;

    /// The partitions that have had something to drain since the last call.
    fn take_readable(&mut self) -> Vec<TopicPartition>;

    /// `with_member` also reads the member id and generation, which costs a round trip to another thread.
    fn state(&self, with_member: bool) -> BackendState;

    /// Carries out a command. [`Command::Fetch`] may wait for the next [`sync`](Self::sync).
    fn execute(&mut self, command: Command) -> Result<(), KafkaError>;

    /// Takes prefetched messages, and the errors that were queued among them.
    fn drain(
        &mut self,
        partition: &TopicPartition,
        max_messages: usize,
        max_bytes: usize,
    ) -> (Drained, Vec<KafkaError>);

    /// Applies the pending [`Command::Fetch`]es. `may_reassign` is false during a rebalance or a
    /// commit, when an assignment would be taken for the answer to the rebalance.
    fn sync(&mut self, may_reassign: bool, now: Instant) -> Result<(), KafkaError>;

    /// When to call [`sync`](Self::sync) again.
    fn deadline(&self, now: Instant) -> Option<Instant>;

    /// Replaces a closed consumer by a new one with the same settings.
    fn recreate(&mut self) -> Result<(), KafkaError>;

    /// Frees a closed consumer. Returns by `deadline`.
    fn destroy(self, deadline: Instant);
}

/// What the library says of itself at one moment. It sends no event when these change.
#[derive(Clone, Debug, Default)]
pub struct BackendState {
    /// `None` if it was not asked for, or the consumer is closing.
    pub member: Option<GroupMetadata>,
    pub assignment_lost: bool,
    /// Events are waiting to be polled.
    pub has_events: bool,
    pub has_fatal_error: bool,
    pub is_closed: bool,
}

impl BackendState {
    /// A classic member's id is cleared when it leaves its group, or learns that it was evicted.
    pub(super) fn has_no_member_id(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.member_id.is_empty())
    }

    /// The generation, or under KIP-848 the member epoch, once the member has joined.
    pub(super) fn generation(&self) -> Option<i32> {
        self.member.as_ref().map(|member| member.generation).filter(|generation| *generation > 0)
    }
}

/// An instruction to the library.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Joins the group, or changes the subscription.
    Subscribe(Vec<Topic>),
    /// Leaves the group, after a last [`BackendEvent::Revoke`].
    Unsubscribe,
    /// Adds partitions, paused and without a position. Under the eager protocol they replace all others.
    Assign(Vec<TopicPartition>),
    /// Removes partitions: under the eager protocol, all of them.
    Unassign(Vec<TopicPartition>),
    /// Discards what was prefetched. `enabled` resumes or pauses the partition, and `from` seeks it.
    /// A position with a leader epoch is validated before it is fetched.
    Fetch {
        partition: TopicPartition,
        enabled: Option<bool>,
        from: Option<Commit>,
    },
    /// Pauses a partition until it is given a new position.
    ForgetPosition(TopicPartition),
    /// The result comes as [`BackendEvent::Answer`].
    Send {
        id: RequestId,
        request: Request,
        timeout: Duration,
    },
    /// The result comes as [`BackendEvent::Metadata`], before that of any later lookup of commits.
    RefreshMetadata {
        query: MetadataQuery,
        timeout: Duration,
    },
    /// Pings the coordinator at this interval, also while nobody polls. Each answer is a [`BackendEvent::Pong`].
    StartPinging {
        topic: Topic,
        interval: Duration,
    },
    StopPinging,
    /// The result comes as [`BackendEvent::SessionSettings`].
    FindSessionSettings,
    /// Begins to close. Events must be polled until [`BackendState::is_closed`].
    Close,
}

/// A request to the brokers, whose [`Answer`] has an entry for each partition. None may be named twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    Commit(Vec<(TopicPartition, Commit)>),
    /// The group's commits: under `read_committed`, once no transaction is about to change them.
    Committed(Vec<TopicPartition>),
    /// The offsets of the log's start, its end, or a time.
    Offsets(Vec<(TopicPartition, SeekTarget)>),
    /// A partition's end, with what open transactions have written.
    HighWatermark(TopicPartition),
    /// A topic's partitions, each without an offset.
    Partitions(Topic),
    /// A lookup that the group's coordinator can answer at once.
    Ping(Topic),
}

/// Which topics to ask the cluster about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MetadataQuery {
    /// Also list all topics that the routes' patterns match.
    pub list: bool,
    /// No name may come twice.
    pub describe: Vec<Topic>,
    /// Those of them to describe without their ids, if the controller can't be asked for ids.
    pub unseen: Vec<Topic>,
}

/// The answer to a [`MetadataQuery`].
#[derive(Debug)]
pub struct TopicMetadata {
    /// Each matching topic with its number of partitions, if a list was asked for.
    pub listed: Option<BTreeMap<Topic, i32>>,
    pub described: Descriptions,
    /// The cluster's id.
    pub cluster: Option<String>,
}

/// The timers of a KIP-848 group, which the brokers set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionSettings {
    pub timeout: Duration,
    pub heartbeat_interval: Duration,
}

/// A ping that the coordinator answered.
#[derive(Clone, Copy, Debug)]
pub struct Pong {
    pub sent: Instant,
    pub answered: Instant,
}

/// Something that the library reports.
#[derive(Debug)]
pub enum BackendEvent {
    /// The group gives the member partitions, and waits for [`Command::Assign`].
    Assign(Vec<TopicPartition>),
    /// The group wants partitions back, and waits for [`Command::Unassign`].
    Revoke(Vec<TopicPartition>),
    Answer {
        id: RequestId,
        result: Answer,
    },
    Metadata(Result<TopicMetadata, KafkaError>),
    SessionSettings(Result<SessionSettings, KafkaError>),
    Pong(Pong),
    /// The library has given up on a KIP-848 heartbeat.
    HeartbeatTimedOut,
    Statistics(Statistics),
    Error {
        error: KafkaError,
        partition: Option<TopicPartition>,
    },
}
