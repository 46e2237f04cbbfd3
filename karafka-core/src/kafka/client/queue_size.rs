//! Estimates the memory that a partition's queue takes in librdkafka.

use super::ClientTraits;
pub(crate) use crate::kafka::ffi::QUEUED_OVERHEAD;

/// On the wire, even an empty message takes several bytes.
pub(crate) const WIRE_OVERHEAD: usize = 10;

/// How many messages fill a queue. librdkafka counts only the bytes of their values.
pub(crate) fn capacity(value_size: usize, traits: ClientTraits) -> usize {
    traits.queue_messages.min(traits.queue_bytes / value_size.max(1))
}

/// What a queue of so many messages of this size takes, with the fetch that overshoots it.
pub(crate) fn queue_of(count: usize, size: usize, traits: ClientTraits) -> usize {
    (count + traits.fetch_bytes / (size + WIRE_OVERHEAD) + 2).saturating_mul(size + QUEUED_OVERHEAD)
}

/// What a full queue takes, of messages whose values have this size.
pub(crate) fn full_queue(size: usize, traits: ClientTraits) -> usize {
    queue_of(capacity(size, traits), size, traits)
}
