//! Messages made without a broker.

use std::time::SystemTime;

use super::{ChunkBuilder, Message, Offset, TopicPartition, epoch_millis};

/// Makes a [`Message`] for a test. The key and the value are null until they are set.
#[derive(Clone, Debug)]
#[must_use]
pub struct MessageBuilder {
    partition: TopicPartition,
    offset: Offset,
    timestamp: Option<SystemTime>,
    key: Option<Vec<u8>>,
    payload: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl MessageBuilder {
    pub(super) fn new(partition: TopicPartition, offset: Offset) -> Self {
        Self { partition, offset, timestamp: None, key: None, payload: None, headers: Vec::new() }
    }

    /// Sets the key.
    pub fn key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Sets the value.
    pub fn payload(mut self, payload: impl Into<Vec<u8>>) -> Self {
        self.payload = Some(payload.into());
        self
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

    /// Sets the timestamp, which keeps whole milliseconds.
    pub fn timestamp(mut self, timestamp: SystemTime) -> Self {
        self.timestamp = Some(timestamp);
        self
    }

    /// Makes the message.
    pub fn build(self) -> Message {
        let mut chunk = ChunkBuilder::with_capacity(1, 0);
        let timestamp = self.timestamp.map_or(-1, epoch_millis);
        chunk.push(self.offset, timestamp, self.key.as_deref(), self.payload.as_deref());
        for (name, value) in &self.headers {
            chunk.push_header(name, value.as_deref());
        }
        chunk.finish(&self.partition).swap_remove(0)
    }
}
