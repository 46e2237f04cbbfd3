//! The buffer that the messages of one drain share.

use std::sync::Arc;

use super::{Message, Offset, TopicPartition, headers};

/// The length that stands for null. Kafka's own lengths are `i32`.
pub(super) const NULL: u32 = u32::MAX;

pub(super) struct Chunk {
    pub(super) partition: TopicPartition,
    pub(super) fingerprint: u64,
    pub(super) bytes: Vec<u8>,
    pub(super) entries: Vec<Entry>,
}

/// Locates one message in the buffer, where its key, value and headers follow each other.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) offset: Offset,
    /// Milliseconds since the epoch; negative if there is none.
    pub(super) timestamp: i64,
    start: usize,
    key: u32,
    payload: u32,
    headers: usize,
}

#[inline]
fn stored(length: u32) -> usize {
    if length == NULL { 0 } else { length as usize }
}

#[inline]
pub(super) fn length_of(bytes: Option<&[u8]>) -> u32 {
    bytes.map_or(NULL, |bytes| u32::try_from(bytes.len()).unwrap_or(NULL - 1))
}

impl Entry {
    #[inline]
    pub(super) fn key<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        (self.key != NULL).then(|| &bytes[self.start..][..self.key as usize])
    }

    #[inline]
    pub(super) fn payload<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        (self.payload != NULL).then(|| &bytes[self.start + stored(self.key)..][..self.payload as usize])
    }

    #[inline]
    pub(super) fn headers<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.start + stored(self.key) + stored(self.payload)..][..self.headers]
    }

    #[inline]
    pub(super) fn has_headers(&self) -> bool {
        self.headers > 0
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        stored(self.key) + stored(self.payload) + self.headers
    }
}

/// Copies messages into one buffer.
pub(crate) struct ChunkBuilder {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
}

impl ChunkBuilder {
    pub(crate) fn with_capacity(messages: usize, bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), entries: Vec::with_capacity(messages) }
    }

    #[inline]
    pub(crate) fn push(&mut self, offset: Offset, timestamp: i64, key: Option<&[u8]>, payload: Option<&[u8]>) {
        let start = self.bytes.len();
        let entry = Entry { offset, timestamp, start, key: length_of(key), payload: length_of(payload), headers: 0 };
        self.entries.push(entry);
        self.bytes.extend_from_slice(key.unwrap_or_default());
        self.bytes.extend_from_slice(payload.unwrap_or_default());
    }

    /// The size of the messages so far, with their headers.
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Adds a header to the message pushed last.
    pub(crate) fn push_header(&mut self, name: &[u8], value: Option<&[u8]>) {
        if let Some(entry) = self.entries.last_mut() {
            entry.headers += headers::encode(name, value, &mut self.bytes);
        }
    }

    pub(crate) fn finish(mut self, partition: &TopicPartition) -> Vec<Message> {
        if self.entries.is_empty() {
            return Vec::new();
        }
        // The memory budget counts lengths, so spare capacity would go unaccounted for.
        self.bytes.shrink_to_fit();
        self.entries.shrink_to_fit();
        let count = self.entries.len();
        let chunk = Arc::new(Chunk {
            partition: partition.clone(),
            fingerprint: partition.fingerprint(),
            bytes: self.bytes,
            entries: self.entries,
        });
        (0..count).map(|index| Message { chunk: Arc::clone(&chunk), index }).collect()
    }
}

/// Copies messages of one partition into a buffer of their own, so that the old one can be freed.
pub(crate) fn repack<'a>(messages: impl Iterator<Item = &'a Message> + Clone) -> Vec<Message> {
    let Some(first) = messages.clone().next() else { return Vec::new() };
    let mut builder = ChunkBuilder::with_capacity(messages.clone().count(), messages.clone().map(Message::size).sum());
    for message in messages {
        let entry = message.entry();
        builder.entries.push(Entry { start: builder.bytes.len(), ..*entry });
        builder.bytes.extend_from_slice(&message.chunk.bytes[entry.start..][..entry.size()]);
    }
    builder.finish(first.topic_partition())
}
