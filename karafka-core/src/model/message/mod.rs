//! Messages. The types of `ids` are re-exported, since most users of this module need them too.

mod batch;
mod builder;
mod chunk;
mod headers;
#[cfg(feature = "json")]
mod json;
mod member;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use batch::Batch;
pub use builder::MessageBuilder;
pub(crate) use chunk::{ChunkBuilder, repack};
pub use headers::{Header, Headers};
pub use member::GroupMetadata;

use crate::model::failure::Failure;
pub use crate::model::ids::{
    BrokerId, Commit, LaneId, LeaderEpoch, Offset, Partition, Position, SeekTarget, Topic, TopicId, TopicPartition,
};
use chunk::{Chunk, Entry};

/// The memory that the framework uses for a message besides its bytes: the index entry, the handles in the ledger and
/// in a job, and the place in a lane's queue.
pub(crate) const OVERHEAD: usize = 96;

/// One Kafka record.
///
/// Cloning is cheap. Messages that were fetched together share one buffer, which lives as long as
/// any of them does: to remember a message for a later mark, keep its [`position`](Self::position).
///
/// ```
/// use karafka_core::prelude::*;
///
/// let message = Message::builder(TopicPartition::new("orders", 3), Offset::new(41))
///     .key("ada")
///     .header("tenant", "north")
///     .build();
/// assert_eq!(message.key(), Some(&b"ada"[..]));
/// assert_eq!(message.payload(), None); // a tombstone
/// assert_eq!(message.header("tenant").and_then(|header| header.text()), Some("north"));
/// ```
///
/// # Limits
/// The memory budget stops counting a message once it is handled, even if a clone keeps the buffer alive. To keep part
/// of a message for long, copy that part.
///
/// A record batch that fails its checksum or can't be decompressed holds its partition, which is reported as stuck. The
/// messages before the batch are handled, and the batch is fetched again each second. Make a broker with a sound
/// replica the partition's leader, or seek past the batch.
#[derive(Clone, derive_more::Debug)]
// The key and the value may be personal or secret.
#[debug("Message {{ partition: {}, offset: {}, size: {}, .. }}", self.topic_partition(), self.offset(), self.size())]
pub struct Message {
    chunk: Arc<Chunk>,
    index: usize,
}

impl Message {
    /// Starts a message that no broker delivered, for tests.
    pub fn builder(partition: TopicPartition, offset: Offset) -> MessageBuilder {
        MessageBuilder::new(partition, offset)
    }

    #[inline]
    fn entry(&self) -> &Entry {
        &self.chunk.entries[self.index]
    }

    /// The topic that it was read from.
    #[inline]
    pub fn topic(&self) -> &Topic {
        self.chunk.partition.topic()
    }

    /// The partition that it was read from.
    #[inline]
    pub fn partition(&self) -> Partition {
        self.chunk.partition.partition()
    }

    /// The topic and the partition together.
    #[inline]
    pub fn topic_partition(&self) -> &TopicPartition {
        &self.chunk.partition
    }

    /// Its offset in the partition.
    #[inline]
    pub fn offset(&self) -> Offset {
        self.entry().offset
    }

    /// A small token that marks accept in place of the message.
    #[inline]
    pub fn position(&self) -> Position {
        Position::new(self.chunk.fingerprint, self.offset())
    }

    /// The key. A null key is `None`, which differs from an empty one.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.entry().key(&self.chunk.bytes)
    }

    /// The value. A tombstone is `None`, which differs from an empty value.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        self.entry().payload(&self.chunk.bytes)
    }

    /// The value as UTF-8 text.
    ///
    /// # Errors
    /// A permanent failure, if the message is a tombstone or its value isn't UTF-8.
    pub fn text(&self) -> Result<&str, Failure> {
        let payload = self.payload().ok_or_else(|| self.undecodable("text", "it is a tombstone"))?;
        std::str::from_utf8(payload).map_err(|error| self.undecodable("text", error))
    }

    /// The headers, in the order that they were written, with repeats.
    ///
    /// librdkafka reads at most 100,000 headers of a message. A message with more arrives without any, and a
    /// `client.error` names it.
    #[inline]
    pub fn headers(&self) -> Headers<'_> {
        Headers::new(self.entry().headers(&self.chunk.bytes))
    }

    #[inline]
    pub(crate) fn has_headers(&self) -> bool {
        self.entry().has_headers()
    }

    /// The last header with this name.
    pub fn header(&self, name: impl AsRef<[u8]>) -> Option<Header<'_>> {
        self.headers().filter(|header| header.name() == name.as_ref()).last()
    }

    /// When it was created or appended, depending on the topic's `message.timestamp.type`.
    pub fn timestamp(&self) -> Option<SystemTime> {
        let millis = u64::try_from(self.entry().timestamp).ok()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))
    }

    /// The bytes in its key, value and headers.
    #[inline]
    pub fn size(&self) -> usize {
        self.entry().size()
    }

    /// The bytes that the message counts for in the memory budget.
    #[inline]
    pub(crate) fn weight(&self) -> usize {
        self.size() + OVERHEAD
    }

    fn undecodable(&self, format: &str, cause: impl fmt::Display) -> Failure {
        Failure::permanent(format!("cannot read the value as {format}: {cause}")).at(self)
    }
}

impl From<&Message> for Position {
    #[inline]
    fn from(message: &Message) -> Self {
        message.position()
    }
}

/// Milliseconds since the epoch, as Kafka counts time. Earlier times count as the epoch.
pub(crate) fn epoch_millis(time: SystemTime) -> i64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn builder() -> MessageBuilder {
        Message::builder(TopicPartition::new("orders", 3), Offset::new(7))
    }

    #[test]
    fn null_and_empty_differ() {
        let null = builder().build();
        let empty = builder().key("").payload("").build();
        assert_eq!((null.key(), null.payload()), (None, None));
        assert_eq!((empty.key(), empty.payload()), (Some(&[][..]), Some(&[][..])));
    }

    #[test]
    fn headers_keep_order_repeats_and_nulls_through_a_repack() {
        let message = builder()
            .key("k")
            .payload("v")
            .header("a", "1")
            .null_header("b")
            .header("a", "2")
            .header([0xff], "")
            .build();
        let copy = repack([&message].into_iter()).remove(0);
        let seen: Vec<_> = copy.headers().map(|header| (header.name(), header.value())).collect();
        let expected: [(&[u8], Option<&[u8]>); 4] =
            [(b"a", Some(b"1")), (b"b", None), (b"a", Some(b"2")), (&[0xff], Some(b""))];
        assert_eq!(seen, expected);
        assert_eq!(copy.header("a").and_then(|header| header.value()), Some(&b"2"[..]));
        assert_eq!((copy.key(), copy.text().ok()), (Some(&b"k"[..]), Some("v")));
        assert_eq!(copy.position(), message.position());
    }

    #[test]
    fn debug_hides_the_content() {
        let shown = format!("{:?}", builder().key("secret").payload("secret").build());
        assert!(shown.contains("orders") && !shown.contains("secret") && !shown.contains("115"));
    }
}
