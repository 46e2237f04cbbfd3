//! The error events that every component reports.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::model::failure::Failure;
use crate::model::message::{Message, Offset, TopicPartition};

/// The component that reported an error, as a dotted name. Extensions add their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct ErrorKind(&'static str);

impl ErrorKind {
    /// The consumer's connection, authentication, ACLs, subscription or fetches, or a stalled partition.
    ///
    /// librdkafka reads no more than 100,000 headers of a message. A message with more reaches the handler without any,
    /// and an error of this kind names it.
    pub const CLIENT: Self = Self("client.error");
    /// A commit was not acknowledged.
    pub const COMMIT: Self = Self("commit.error");
    /// A commit's metadata has this framework's prefix but can't be decoded, or is too long for the broker's limit.
    pub const METADATA: Self = Self("commit.metadata");
    /// A partition's owners keep dying, and a message is the suspected or proven cause.
    pub const CRASH: Self = Self("process.crash");
    /// A dead letter was not acknowledged.
    pub const DEAD_LETTER: Self = Self("dead_letter.error");
    /// An extension panicked or broke its contract.
    pub const EXTENSION: Self = Self("extension.error");
    /// The app is stopping because of this error.
    pub const FATAL: Self = Self("fatal.error");
    /// The fleet's topic can't be read or written.
    pub const FLEET: Self = Self("fleet.error");
    /// A handler failed, panicked or timed out.
    pub const HANDLER: Self = Self("handler.error");
    /// A consumer's factory, one of its hooks, its drop, or `start_from` failed.
    pub const HOOK: Self = Self("hook.error");
    /// The offset to read is not in the log, or the log was truncated or recreated.
    pub const OUT_OF_RANGE: Self = Self("offset.out_of_range");
    /// A route's messages all fail, so something that they need seems to be down. It is reported once, as it begins.
    pub const OUTAGE: Self = Self("route.outage");
    /// A starting position or the target of a seek could not be found.
    pub const POSITION: Self = Self("position.error");
    /// The producer's connection or authentication, or a failed send that no job owns.
    pub const PRODUCER: Self = Self("producer.error");
    /// A job's transaction could not be begun or committed.
    pub const TRANSACTION: Self = Self("transaction.error");
    /// A partition will not move until somebody acts, or a long time has passed.
    ///
    /// It is also reported when a handler call has outlasted `hung_after`, and when the messages behind a failing one
    /// fill the memory budget.
    pub const STUCK: Self = Self("partition.stuck");
    /// Work was cancelled at a deadline or on a lost assignment, or a stop left unfinished offsets below finished ones.
    pub const ABANDONED: Self = Self("job.abandoned");

    /// All of the above that a consumer can report.
    pub(crate) const OF_CONSUMERS: &[Self] = &[
        Self::CLIENT,
        Self::COMMIT,
        Self::METADATA,
        Self::CRASH,
        Self::DEAD_LETTER,
        Self::EXTENSION,
        Self::FATAL,
        Self::HANDLER,
        Self::HOOK,
        Self::OUT_OF_RANGE,
        Self::OUTAGE,
        Self::POSITION,
        Self::TRANSACTION,
        Self::STUCK,
        Self::ABANDONED,
    ];

    /// A kind of an extension's own.
    pub const fn new(name: &'static str) -> Self {
        Self(name)
    }

    /// The dotted name.
    pub const fn as_str(self) -> &'static str {
        self.0
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// An error, with where it happened. It prints what happened, where, and what follows.
#[derive(Clone, Debug)]
pub struct ErrorEvent {
    kind: ErrorKind,
    cause: Failure,
    consequence: Option<String>,
    partition: Option<TopicPartition>,
    offset: Option<Offset>,
    messages: Vec<Message>,
    is_part_of_outage: bool,
}

impl ErrorEvent {
    /// An error that belongs to no partition.
    pub fn new(kind: ErrorKind, cause: impl Into<Failure>) -> Self {
        let (consequence, partition, offset, messages, is_part_of_outage) = Default::default();
        Self { kind, cause: cause.into(), consequence, partition, offset, messages, is_part_of_outage }
    }

    pub(crate) fn in_outage(self, is_part_of_outage: bool) -> Self {
        Self { is_part_of_outage, ..self }
    }

    /// Whether it is one of the failures of an [outage](ErrorKind::OUTAGE), which was reported already. Those are
    /// logged only at `DEBUG`.
    pub fn is_part_of_outage(&self) -> bool {
        self.is_part_of_outage
    }

    pub(crate) fn session_in_doubt(silent_for: Duration) -> Self {
        let cause = format!(
            "the group's coordinator has not answered for {silent_for:.0?}, so this member's session may have expired"
        );
        Self::new(ErrorKind::CLIENT, cause)
            .with_consequence("no message is handled until the group confirms its partitions")
    }

    /// Names the partition.
    #[must_use]
    pub fn with_partition(mut self, partition: &TopicPartition) -> Self {
        self.partition = Some(partition.clone());
        self
    }

    /// Names the offset.
    #[must_use]
    pub fn with_offset(mut self, offset: Offset) -> Self {
        self.offset = Some(offset);
        self
    }

    /// Attaches the messages concerned.
    #[must_use]
    pub fn with_messages(mut self, messages: Vec<Message>) -> Self {
        self.messages = messages;
        self
    }

    /// Says what happens next, or what to do.
    #[must_use]
    pub fn with_consequence(mut self, consequence: impl Into<String>) -> Self {
        self.consequence = Some(consequence.into());
        self
    }

    /// The component that reported the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The error itself.
    pub fn cause(&self) -> &Failure {
        &self.cause
    }

    /// The partition, if it concerns one.
    pub fn partition(&self) -> Option<&TopicPartition> {
        self.partition.as_ref()
    }

    /// The offset, if it concerns one.
    pub fn offset(&self) -> Option<Offset> {
        self.offset
    }

    /// What happens next, or what to do.
    pub fn consequence(&self) -> Option<&str> {
        self.consequence.as_deref()
    }

    /// The messages concerned, if any.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }
}

impl fmt::Display for ErrorEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.partition, self.offset) {
            (Some(partition), Some(offset)) => write!(f, "{partition} at offset {offset}: ")?,
            (Some(partition), None) => write!(f, "{partition}: ")?,
            (None, _) => {}
        }
        write!(f, "{}", self.cause)?;
        self.consequence.iter().try_for_each(|consequence| write!(f, "; {consequence}"))
    }
}
