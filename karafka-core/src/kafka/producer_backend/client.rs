//! One librdkafka producer, and its in-flight records.

use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::codec::Codec;
use crate::kafka::client::Diagnosis;
use crate::kafka::ffi::{NativeProducer, spawn_thread};
use crate::kafka::properties::Properties;
use crate::model::error::KafkaError;
use crate::model::wakeup::Wakeup;
use crate::producer::{Receipt, Record};

/// The settings in which a backend's clients differ. It takes several clients, because librdkafka has one
/// `batch.size` for all of a client's topics, and one codec for all of a topic's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Profile {
    Configured,
    SmallBatches(usize),
    Compressing(Codec),
}

impl Profile {
    fn apply(self, mut properties: Properties) -> Properties {
        match self {
            Self::Configured => properties,
            Self::SmallBatches(bytes) => {
                properties.set("batch.size", bytes);
                properties
            }
            Self::Compressing(codec) => {
                codec.settings().iter().for_each(|(name, value)| properties.set(*name, value));
                properties.with_room_for_any_record()
            }
        }
    }
}

/// A record whose delivery report has not come.
pub(super) struct InFlight {
    pub(super) receipt: Receipt,
    /// The index of its topic's queue.
    pub(super) topic: usize,
    pub(super) wire_size: usize,
    pub(super) since: Instant,
    /// If the broker may reject the record as too large: a copy for resending, and the codec that is being tried.
    pub(super) oversized: Option<Box<(Record, Codec)>>,
}

pub(super) struct Client {
    pub(super) profile: Profile,
    pub(super) native: Arc<NativeProducer>,
    pub(super) diagnosis: Diagnosis,
    /// The broker has rejected a batch, which leaves a gap in the producer's sequence numbers.
    pub(super) has_sequence_gap: bool,
    /// By the tag that librdkafka reports a record with.
    pub(super) in_flight: Slab<InFlight>,
}

impl Client {
    pub(super) fn new(profile: Profile, properties: &Properties, wakeup: &Arc<Wakeup>) -> Result<Self, KafkaError> {
        let (config, wakeup) = (profile.apply(properties.clone()).to_client_config()?, Arc::clone(wakeup));
        let native = Arc::new(NativeProducer::new(config, Arc::new(move || wakeup.wake()))?);
        Ok(Self { profile, native, diagnosis: Diagnosis::default(), has_sequence_gap: false, in_flight: Slab::new() })
    }

    /// Destroys the client in the background, and returns its in-flight records.
    pub(super) fn abandon(self) -> impl Iterator<Item = InFlight> {
        let native = self.native;
        // Destroying a client joins its threads, which has no deadline.
        let _ = spawn_thread("karafka-producer", move || native.purge());
        self.in_flight.into_iter().map(|(_, record)| record)
    }
}
