//! One topic's records: the queue of those that wait for librdkafka, and the bytes in flight.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::client::Profile;
use super::codec::Codec;
use super::limits::{Fit, SizeLimit};
use crate::model::message::Topic;
use crate::producer::{Receipt, Record};

pub(super) struct Waiting {
    pub(super) record: Record,
    pub(super) receipt: Receipt,
    pub(super) since: Instant,
    /// The weakest codec with which the broker has not rejected the record.
    pub(super) codec: Codec,
}

#[derive(Clone, Copy)]
pub(super) enum PartitionCount {
    Unknown,
    Asked,
    Known(NonZeroU32),
}

pub(super) struct TopicQueue {
    pub(super) name: Topic,
    pub(super) waiting: VecDeque<Waiting>,
    pub(super) partitions: PartitionCount,
    pub(super) limit: Arc<Mutex<SizeLimit>>,
    /// When the size limit was requested, while that request is in flight.
    pub(super) requested_at: Option<Instant>,
    /// In a transactional backend, the topic's codec. Its first record fixes it.
    pub(super) codec: Option<Codec>,
    pub(super) last_acknowledged: Option<Instant>,
    in_flight: Option<InFlightBytes>,
}

/// A topic's in-flight records. They all go through one client, since two clients would not keep their order.
struct InFlightBytes {
    profile: Profile,
    fit: Fit,
    bytes: usize,
}

impl TopicQueue {
    pub(super) fn new(name: Topic, limit: Arc<Mutex<SizeLimit>>) -> Self {
        Self {
            name,
            waiting: VecDeque::new(),
            partitions: PartitionCount::Unknown,
            limit,
            requested_at: None,
            codec: None,
            last_acknowledged: None,
            in_flight: None,
        }
    }

    /// Whether a record may be produced now, through a client whose batches have up to `batch_size` bytes.
    pub(super) fn may_produce(&self, wire_size: usize, fit: Fit, profile: Profile, batch_size: usize) -> bool {
        // Room for a batch's header, rounded up.
        const BATCH_OVERHEAD: usize = 64;
        self.in_flight.as_ref().is_none_or(|in_flight| {
            // If the client's `batch.size` exceeds the topic's limit, cap the bytes in flight, which caps its
            // batches.
            let fits = batch_size <= fit.batch || in_flight.bytes + wire_size + BATCH_OVERHEAD <= fit.batch;
            in_flight.profile == profile && !in_flight.fit.oversized && !fit.oversized && fits
        })
    }

    pub(super) fn add_in_flight(&mut self, wire_size: usize, fit: Fit, profile: Profile) {
        self.in_flight.get_or_insert(InFlightBytes { profile, fit, bytes: 0 }).bytes += wire_size;
    }

    /// Takes a record out of flight. Returns the limit on batches that it was sent under.
    pub(super) fn remove_in_flight(&mut self, wire_size: usize) -> Option<usize> {
        let in_flight = self.in_flight.as_mut()?;
        in_flight.bytes -= wire_size;
        let batch = in_flight.fit.batch;
        self.in_flight.take_if(|in_flight| in_flight.bytes == 0);
        Some(batch)
    }
}
