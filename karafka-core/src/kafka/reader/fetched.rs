//! What a reader hands out.

use std::fmt;
use std::ops::Range;

use crate::model::error::KafkaError;
use crate::model::message::{Message, Offset, TopicPartition};

/// Some messages of one partition, or the news that it has no more for now.
#[derive(Clone, Debug)]
pub struct Fetched {
    pub(super) partition: TopicPartition,
    pub(super) messages: Vec<Message>,
    pub(super) end: Option<Offset>,
    pub(super) is_last: bool,
}

impl Fetched {
    /// The partition.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// The messages, in offset order. There may be none.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Takes the messages.
    pub fn into_messages(self) -> Vec<Message> {
        self.messages
    }

    /// The partition's end, if reading has caught up with it. A partition that is followed
    /// reports it each time that happens.
    pub fn end(&self) -> Option<Offset> {
        self.end
    }

    /// Whether all the offsets that were asked for have now been read.
    pub fn is_last(&self) -> bool {
        self.is_last
    }
}

/// An error from [`Reader::next`](crate::Reader::next), which may be called again after any of them.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// Retention has removed offsets that were still to be read. Reading goes on after them.
    #[error("offsets {} to {} of {partition} were removed before they were read", offsets.start, offsets.end.get() - 1)]
    #[non_exhaustive]
    Removed {
        /// The partition.
        partition: TopicPartition,
        /// The offsets.
        offsets: Range<Offset>,
    },
    /// A partition can't be read: it doesn't exist, the principal may not read it, a batch can't be decoded, or its log
    /// is shorter than the offset or was truncated below it. The reader stops reading that partition, and goes on with
    /// the others.
    #[error("cannot read {partition}: {error}")]
    #[non_exhaustive]
    Partition {
        /// The partition.
        partition: TopicPartition,
        /// The cause.
        error: KafkaError,
    },
    /// The brokers have not answered within the timeout, or have refused the credentials. The reader keeps trying, and
    /// returns this error again after each timeout.
    #[error(transparent)]
    Kafka(#[from] KafkaError),
}

/// Prints the message, because `main` returning an error shows this.
impl fmt::Debug for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
