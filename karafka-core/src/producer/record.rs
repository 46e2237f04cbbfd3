//! A message to be sent.

use std::time::SystemTime;

#[cfg(feature = "json")]
use crate::model::failure::Failure;
use crate::model::message::{Header, Message, Partition, Topic};
use crate::telemetry::traces::{PARENT, STATE, TraceContext};

/// A message to be sent. The key and the value are null until they are set, so a record without a payload is a
/// tombstone.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
// The key and the value may be personal or secret.
#[debug("Record {{ topic: {topic:?}, partition: {partition:?}, .. }}")]
#[must_use]
pub struct Record {
    topic: Topic,
    partition: Option<Partition>,
    affinity: Option<Affinity>,
    timestamp: Option<SystemTime>,
    key: Option<Vec<u8>>,
    payload: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    /// The trace headers are final: `send` adds none, even if there are none.
    pub(super) trace_as_is: bool,
    pub(crate) is_dead_letter: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Affinity {
    WithoutKey(u32),
    Always(u32),
}

impl Record {
    /// Starts a record for a topic.
    pub fn to(topic: impl Into<Topic>) -> Self {
        Self {
            topic: topic.into(),
            partition: None,
            affinity: None,
            timestamp: None,
            key: None,
            payload: None,
            headers: Vec::new(),
            trace_as_is: false,
            is_dead_letter: false,
        }
    }

    /// Sets the key, which picks the partition as Java's producer would.
    pub fn key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Sets the value.
    pub fn payload(mut self, payload: impl Into<Vec<u8>>) -> Self {
        self.payload = Some(payload.into());
        self
    }

    /// Sets the value to `value` as JSON.
    ///
    /// # Errors
    /// A permanent failure, if `value` has no JSON form.
    #[cfg(feature = "json")]
    pub fn json<T: serde::Serialize + ?Sized>(self, value: &T) -> Result<Self, Failure> {
        let unwritable =
            |error| Failure::permanent(format!("cannot write a record for {} as JSON: {error}", self.topic));
        serde_json::to_vec(value).map_err(unwritable).map(|payload| self.payload(payload))
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.into(), Some(value.into())));
        self
    }

    /// Adds a header whose value is null.
    pub fn null_header(mut self, name: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.into(), None));
        self
    }

    #[cfg(feature = "__schema-registry")]
    pub(crate) fn without_header(mut self, name: &str) -> Self {
        self.headers.retain(|(other, _)| other != name.as_bytes());
        self
    }

    /// Adds copies of headers, such as a message's.
    pub fn with_headers<'a>(mut self, headers: impl IntoIterator<Item = Header<'a>>) -> Self {
        self.headers
            .extend(headers.into_iter().map(|header| (header.name().to_vec(), header.value().map(<[u8]>::to_vec))));
        self
    }

    /// Takes a message's key and value as they are, null included.
    pub fn content_of(self, message: &Message) -> Self {
        Self { key: message.key().map(<[u8]>::to_vec), payload: message.payload().map(<[u8]>::to_vec), ..self }
    }

    /// Puts it in a message's trace, and in no other: its `traceparent` and `tracestate` headers
    /// become the message's, or it gets none if the message has no valid ones.
    ///
    /// What a per-message handler sends carries its message's trace on without this.
    ///
    /// ```
    /// use karafka_core::prelude::*;
    ///
    /// async fn copy(batch: Batch, ctx: Context) -> Result<(), Failure> {
    ///     let copies = batch.iter().map(|message| Record::to("copies").content_of(message).trace_of(message));
    ///     ctx.producer().send_all(copies).await?;
    ///     Ok(())
    /// }
    /// ```
    pub fn trace_of(mut self, message: &Message) -> Self {
        self.headers.retain(|(name, _)| name != PARENT.as_bytes() && name != STATE.as_bytes());
        Self { trace_as_is: true, ..self.with_trace(TraceContext::of(message).as_ref()) }
    }

    /// The bytes in the key, the value and the headers.
    pub(crate) fn size(&self) -> usize {
        let length = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
        let headers: usize = self.headers.iter().map(|(name, value)| name.len() + length(value)).sum();
        length(&self.key) + length(&self.payload) + headers
    }

    /// An upper bound on the record's size in an uncompressed batch.
    pub(crate) fn wire_size(&self) -> usize {
        // A record has one byte of attributes, a varint of 64 bits and five of 32; a header has two of 32.
        self.size() + 36 + 10 * self.headers.len()
    }

    /// Roughly the memory that the record holds until it is acknowledged.
    pub(super) fn weight(&self) -> usize {
        self.wire_size() + 256
    }

    /// Adds the sender's trace context, unless the record has its own.
    #[inline]
    pub(super) fn sent_from(self, context: Option<&TraceContext>) -> Self {
        if context.is_none() || self.trace_as_is || self.has_header(PARENT) { self } else { self.with_trace(context) }
    }

    fn with_trace(self, context: Option<&TraceContext>) -> Self {
        let Some(context) = context else { return self };
        let record = self.header(PARENT, context.parent());
        match context.state() {
            Some(state) if !record.has_header(STATE) => record.header(STATE, state),
            _ => record,
        }
    }

    fn has_header(&self, name: &str) -> bool {
        self.headers().any(|header| header.name() == name.as_bytes())
    }

    /// Picks the partition, in place of the key.
    pub fn partition(mut self, partition: impl Into<Partition>) -> Self {
        self.partition = Some(partition.into());
        self
    }

    /// Keeps records without a key in order: those with the same `number` go to one partition,
    /// which is that number modulo the topic's partitions. A key or a chosen partition overrides it.
    ///
    /// The producer asks for the topic's partitions once, so it doesn't spread such records over
    /// any that are added later.
    pub fn affinity(mut self, number: u32) -> Self {
        self.affinity = Some(Affinity::WithoutKey(number));
        self
    }

    /// Like [`affinity`](Self::affinity), but a key doesn't override it.
    pub fn strict_affinity(mut self, number: u32) -> Self {
        self.affinity = Some(Affinity::Always(number));
        self
    }

    /// Sets the timestamp, in place of the time of sending.
    pub fn timestamp(mut self, timestamp: SystemTime) -> Self {
        self.timestamp = Some(timestamp);
        self
    }

    /// The topic that it goes to.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// The key that was set.
    pub fn key_bytes(&self) -> Option<&[u8]> {
        self.key.as_deref()
    }

    /// The value that was set.
    pub fn payload_bytes(&self) -> Option<&[u8]> {
        self.payload.as_deref()
    }

    /// The headers, in order.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        self.headers.iter().map(|(name, value)| Header::new(name, value.as_deref()))
    }

    /// The partition that was picked, if one was.
    pub fn chosen_partition(&self) -> Option<Partition> {
        self.partition
    }

    /// The [affinity](Self::affinity), if that is what picks the partition.
    pub fn chosen_affinity(&self) -> Option<u32> {
        match self.affinity.filter(|_| self.partition.is_none())? {
            Affinity::WithoutKey(number) => self.key.is_none().then_some(number),
            Affinity::Always(number) => Some(number),
        }
    }

    /// The timestamp that was set, if one was.
    pub fn chosen_timestamp(&self) -> Option<SystemTime> {
        self.timestamp
    }
}
