//! One topic's records: those that wait for librdkafka, in order, and how many are on their way.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::affinity::PartitionCount;
use super::client::Profile;
use super::codec::Codec;
use super::limits::{Fit, SizeLimit};
use crate::message::Topic;
use crate::producer::{Receipt, Record};

pub(super) struct Waiting {
    pub(super) record: Record,
    pub(super) receipt: Receipt,
    pub(super) since: Instant,
    /// The weakest codec with which it has not been refused.
    pub(super) codec: Codec,
}

pub(super) struct TopicQueue {
    pub(super) name: Topic,
    pub(super) waiting: VecDeque<Waiting>,
    pub(super) partitions: PartitionCount,
    pub(super) limit: Arc<Mutex<SizeLimit>>,
    /// When its limit was asked for, until the answer comes.
    pub(super) asked: Option<Instant>,
    /// In a transactional outlet, the codec that its first record has fixed.
    pub(super) codec: Option<Codec>,
    pub(super) last_acknowledged: Option<Instant>,
    flight: Option<Flight>,
}

/// The records on their way. They all go through one client, since two would not keep their order.
struct Flight {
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
            asked: None,
            codec: None,
            last_acknowledged: None,
            flight: None,
        }
    }

    /// Whether a record may go now, through a client whose batches have up to `batch_size` bytes.
    pub(super) fn may_depart(&self, wire_size: usize, fit: Fit, profile: Profile, batch_size: usize) -> bool {
        // The room that librdkafka leaves for a batch's header, and more.
        const SPARE: usize = 64;
        self.flight.as_ref().is_none_or(|flight| {
            // A client whose batches may be too large can't make one of less than it is given.
            let fits = batch_size <= fit.batch || flight.bytes + wire_size + SPARE <= fit.batch;
            flight.profile == profile && !flight.fit.doubtful && !fit.doubtful && fits
        })
    }

    pub(super) fn departed(&mut self, wire_size: usize, fit: Fit, profile: Profile) {
        self.flight.get_or_insert(Flight { profile, fit, bytes: 0 }).bytes += wire_size;
    }

    /// A record has been reported on. Returns the limit on batches that it was sent under.
    pub(super) fn landed(&mut self, wire_size: usize) -> Option<usize> {
        let flight = self.flight.as_mut()?;
        flight.bytes -= wire_size;
        let batch = flight.fit.batch;
        self.flight.take_if(|flight| flight.bytes == 0);
        Some(batch)
    }
}
