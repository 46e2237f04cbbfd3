//! Why an administrative call failed.

use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Offset, Topic, TopicPartition};

/// Why a call of an [`Admin`](super::Admin) failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AdminError {
    /// No connection could be made or kept until the deadline. The text has the last reason.
    #[error(transparent)]
    Unreachable(KafkaError),
    /// The credentials were refused, the token provider failed, or the TLS handshake did. The call fails at once,
    /// without waiting for its deadline.
    #[error(transparent)]
    Authentication(KafkaError),
    /// The deadline passed. A change may still have been applied.
    #[error(transparent)]
    TimedOut(KafkaError),
    /// The cluster has no such topic.
    #[error("there is no topic {0}")]
    UnknownTopic(Topic),
    /// The topic has no such partition.
    #[error("there is no partition {0}")]
    UnknownPartition(TopicPartition),
    /// A topic of that name exists.
    #[error("topic {0} exists already")]
    TopicExists(Topic),
    /// The cluster has no such group.
    #[error("there is no group {0:?}")]
    UnknownGroup(String),
    /// Kafka changes only a group that has no members. A member that was killed counts until its session times out.
    #[error("group {0:?} still has members; stop them, and if one was killed wait for its session to time out")]
    GroupInUse(String),
    /// The offset is outside the log. Nothing was moved.
    #[error("cannot move {partition} to offset {wanted}: the log runs from {start} to {end}")]
    #[non_exhaustive]
    OutOfRange {
        /// The partition.
        partition: TopicPartition,
        /// The requested offset.
        wanted: Offset,
        /// The oldest offset in the log.
        start: Offset,
        /// The log's end.
        end: Offset,
    },
    /// The arguments can't be used. The text says why.
    #[error("{0}")]
    Invalid(String),
    /// The broker or the client library refused for another reason. For a missing ACL on a topic or a group, the text
    /// names the operation to allow.
    #[error(transparent)]
    Kafka(KafkaError),
}

impl AdminError {
    /// Replaces a Kafka error that has this `code` with a more specific variant.
    pub(super) fn map_code(self, code: ErrorCode, better: impl FnOnce() -> Self) -> Self {
        if matches!(&self, Self::Kafka(error) if error.code() == code) { better() } else { self }
    }

    pub(super) fn map_unknown_topic(self, topic: &Topic) -> Self {
        self.map_code(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, || Self::UnknownTopic(topic.clone()))
    }
}

/// Checks that a topic's name is legal in Kafka.
pub(super) fn valid_topic(topic: impl Into<Topic>) -> Result<Topic, AdminError> {
    let topic = topic.into();
    topic.flaw().map_or(Ok(topic), |flaw| Err(AdminError::Invalid(flaw)))
}
