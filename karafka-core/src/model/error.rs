//! The errors that the framework returns.

use std::fmt;

use crate::model::message::{Offset, TopicPartition};

/// An error from a broker or from the client library.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct KafkaError {
    code: ErrorCode,
    text: String,
    fatal: bool,
}

/// The number of a [`KafkaError`]: positive from the Kafka protocol, negative from librdkafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
pub struct ErrorCode(i32);

impl ErrorCode {
    /// The offset is not in the log.
    pub const OFFSET_OUT_OF_RANGE: Self = Self(1);
    /// The broker has no such topic or partition.
    pub const UNKNOWN_TOPIC_OR_PARTITION: Self = Self(3);
    /// The message is larger than the topic or the producer allows.
    pub const MESSAGE_TOO_LARGE: Self = Self(10);
    /// A commit's metadata is longer than the broker's `offset.metadata.max.bytes`.
    pub const METADATA_TOO_LARGE: Self = Self(12);
    /// The request's generation is not the group's current one.
    pub const ILLEGAL_GENERATION: Self = Self(22);
    /// The group doesn't know this member.
    pub const UNKNOWN_MEMBER: Self = Self(25);
    /// The group is rebalancing.
    pub const REBALANCE_IN_PROGRESS: Self = Self(27);
    /// No answer came in time.
    pub const TIMED_OUT: Self = Self(-185);
    /// The broker refused the credentials.
    pub const AUTHENTICATION: Self = Self(-169);
    /// The call's input can't be used.
    pub const INVALID_ARGUMENT: Self = Self(-186);
    /// The client is closed.
    pub const CLOSED: Self = Self(-197);
    pub(crate) const ALL_BROKERS_DOWN: Self = Self(-187);
    pub(crate) const ASSIGNMENT_LOST: Self = Self(-142);
    pub(crate) const BAD_COMPRESSION: Self = Self(-198);
    pub(crate) const CLUSTER_AUTHORIZATION: Self = Self(31);
    pub(crate) const FAILED: Self = Self(-196);
    pub(crate) const FATAL: Self = Self(-150);
    pub(crate) const FENCED_INSTANCE: Self = Self(82);
    pub(crate) const FENCED_MEMBER_EPOCH: Self = Self(110);
    pub(crate) const BAD_MESSAGE: Self = Self(-199);
    pub(crate) const GROUP_AUTHORIZATION: Self = Self(30);
    pub(crate) const INCONSISTENT_GROUP_PROTOCOL: Self = Self(23);
    pub(crate) const INVALID_RECORD: Self = Self(87);
    pub(crate) const INVALID_SESSION_TIMEOUT: Self = Self(26);
    pub(crate) const INVALID_TRANSACTION_STATE: Self = Self(48);
    pub(crate) const MESSAGE_TIMED_OUT: Self = Self(-192);
    pub(crate) const NO_LEADER: Self = Self(-156);
    pub(crate) const NOT_IMPLEMENTED: Self = Self(-170);
    pub(crate) const OFFSET_RESET: Self = Self(-140);
    pub(crate) const PARTITION_EOF: Self = Self(-191);
    pub(crate) const PURGED_IN_FLIGHT: Self = Self(-151);
    pub(crate) const PURGED_IN_QUEUE: Self = Self(-152);
    pub(crate) const QUEUE_FULL: Self = Self(-184);
    pub(crate) const STALE_MEMBER_EPOCH: Self = Self(113);
    pub(crate) const TLS_FAILED: Self = Self(-181);
    pub(crate) const TOPIC_AUTHORIZATION: Self = Self(29);
    pub(crate) const TRANSACTION_AUTHORIZATION: Self = Self(53);
    pub(crate) const TRANSACTION_TIMEOUT_INVALID: Self = Self(50);
    pub(crate) const UNKNOWN_PARTITION: Self = Self(-190);
    pub(crate) const UNKNOWN_TOPIC: Self = Self(-188);
    /// Kafka's `CORRUPT_MESSAGE`.
    pub(crate) const CORRUPT_MESSAGE: Self = Self(2);
    pub(crate) const UNRELEASED_INSTANCE: Self = Self(111);
    pub(crate) const UNSUPPORTED_FEATURE: Self = Self(-165);
    pub(crate) const UNSUPPORTED_VERSION: Self = Self(35);
    /// A send into a transaction that has failed, among others.
    pub(crate) const WRONG_STATE: Self = Self(-172);

    /// Wraps a number.
    pub const fn new(code: i32) -> Self {
        Self(code)
    }

    /// The number.
    pub const fn get(self) -> i32 {
        self.0
    }

    /// Whether the request may have reached the broker, and may yet be carried out.
    pub(crate) fn means_no_answer(self) -> bool {
        const TRANSPORT: ErrorCode = ErrorCode(-195);
        const REQUEST_TIMED_OUT: ErrorCode = ErrorCode(7);
        matches!(self, Self::TIMED_OUT | TRANSPORT | REQUEST_TIMED_OUT)
    }

    /// Whether this error, in a partition's fetch queue, means a record batch that can't be decoded.
    pub(crate) fn means_bad_batch(self) -> bool {
        matches!(self, Self::BAD_MESSAGE | Self::BAD_COMPRESSION | Self::NOT_IMPLEMENTED | Self::CORRUPT_MESSAGE)
    }

    pub(crate) fn means_no_such_topic(self) -> bool {
        const UNKNOWN_TOPIC_ID: ErrorCode = ErrorCode(100);
        matches!(
            self,
            Self::UNKNOWN_TOPIC_OR_PARTITION | Self::UNKNOWN_TOPIC | Self::UNKNOWN_PARTITION | UNKNOWN_TOPIC_ID
        )
    }

    /// Whether a broker answered that the topic is missing or not authorised.
    pub(crate) fn is_about_topic(self) -> bool {
        self == Self::TOPIC_AUTHORIZATION || self.means_no_such_topic()
    }

    /// Whether the coordinator rejected a request because this member may no longer own its partitions.
    pub(crate) fn means_ownership_in_doubt(self) -> bool {
        matches!(
            self,
            Self::ILLEGAL_GENERATION
                | Self::UNKNOWN_MEMBER
                | Self::REBALANCE_IN_PROGRESS
                | Self::ASSIGNMENT_LOST
                | Self::FENCED_INSTANCE
                | Self::FENCED_MEMBER_EPOCH
                | Self::STALE_MEMBER_EPOCH
        )
    }
}

impl KafkaError {
    /// Makes an error, as a simulated broker does.
    pub fn new(code: ErrorCode, text: impl Into<String>) -> Self {
        Self { code, text: text.into(), fatal: false }
    }

    /// Its number.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// Whether the client can't be used any more.
    pub fn is_fatal(&self) -> bool {
        self.fatal
    }

    pub(crate) fn into_fatal(self) -> Self {
        Self { fatal: true, ..self }
    }

    pub(crate) fn reworded(self, text: String) -> Self {
        Self { text, ..self }
    }

    /// Prefixes the message with the operation that failed.
    pub(crate) fn during(self, what: impl fmt::Display) -> Self {
        Self { text: format!("{what}: {}", self.text), ..self }
    }

    /// Appends a remedy to the message.
    pub(crate) fn advise(self, remedy: impl fmt::Display) -> Self {
        Self { text: format!("{}; {remedy}", self.text), ..self }
    }
}

/// Why a mark, a commit, a pause, a seek or an operator's command was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CommandError {
    /// The partition is not assigned to this process. Its owner, if it has one, is another.
    #[error("this process does not own {0}")]
    NotOwner(TopicPartition),
    /// A seek has moved the partition since the job began, so the job's marks and commands are ignored.
    #[error("a seek has moved {0} since this job began")]
    Superseded(TopicPartition),
    /// The message is from another partition, or this lane hasn't been given it.
    #[error("cannot mark offset {offset}: this lane of {partition} was not given that message")]
    #[non_exhaustive]
    ForeignMessage {
        /// The job's partition.
        partition: TopicPartition,
        /// The message's offset.
        offset: Offset,
    },
    /// The offset is outside the log. The partition stays where it was.
    #[error("cannot seek {partition} to offset {wanted}: the log runs from {start} to {end}")]
    #[non_exhaustive]
    OutOfRange {
        /// The partition.
        partition: TopicPartition,
        /// The requested offset.
        wanted: Offset,
        /// The oldest offset in the log.
        start: Offset,
        /// The next offset to be written.
        end: Offset,
    },
    /// The command doesn't apply to the partition as it is now. The text says why.
    #[error("{0}")]
    Refused(String),
    /// The broker or the client library failed.
    #[error(transparent)]
    Kafka(#[from] KafkaError),
    /// The app or the client has stopped.
    #[error("the consumer has stopped")]
    Stopped,
}

/// One invalid setting.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{setting}: {reason}")]
pub struct InvalidSetting {
    setting: String,
    reason: String,
}

impl InvalidSetting {
    /// Names a setting, and says what is wrong with it and what to do.
    pub fn new(setting: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { setting: setting.into(), reason: reason.into() }
    }

    /// The setting's name, prefixed with its route if it belongs to one.
    pub fn setting(&self) -> &str {
        &self.setting
    }

    /// What is wrong.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    pub(crate) fn within(self, owner: impl fmt::Display) -> Self {
        Self { setting: format!("{owner}: {}", self.setting), ..self }
    }
}

/// All the settings that a builder refused.
#[derive(Clone, PartialEq, Eq, derive_more::Debug, thiserror::Error)]
#[debug("{self}")] // `main` returning an error shows this.
pub struct BuildError {
    invalid: Vec<InvalidSetting>,
}

impl BuildError {
    /// Each invalid setting.
    pub fn settings(&self) -> &[InvalidSetting] {
        &self.invalid
    }

    #[cfg(feature = "settings")]
    pub(crate) fn map(self, change: impl FnMut(InvalidSetting) -> InvalidSetting) -> Self {
        Self { invalid: self.invalid.into_iter().map(change).collect() }
    }

    pub(crate) fn check(found: Vec<InvalidSetting>) -> Result<(), Self> {
        let mut invalid = Vec::new();
        for setting in found {
            if !invalid.contains(&setting) {
                invalid.push(setting);
            }
        }
        if invalid.is_empty() { Ok(()) } else { Err(Self { invalid }) }
    }
}

impl fmt::Display for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("invalid settings:")?;
        self.invalid.iter().try_for_each(|setting| write!(f, "\n  - {setting}"))
    }
}

impl From<InvalidSetting> for BuildError {
    fn from(setting: InvalidSetting) -> Self {
        Self { invalid: vec![setting] }
    }
}
