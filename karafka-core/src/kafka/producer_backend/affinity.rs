//! Picks the partition of a record with an [affinity](crate::Record::affinity). librdkafka's partitioners can't, so
//! we look up the topic's partition count ourselves.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use crate::kafka::ffi::{NativeProducer, spawn_thread};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Partition, Topic};

/// How many partitions a topic has.
#[derive(Clone, Copy, Default)]
pub(super) enum PartitionCount {
    #[default]
    Unknown,
    Asked,
    Known(NonZeroU32),
}

impl PartitionCount {
    /// `None` if the record must wait for the count. The first record that has to wait calls `ask`.
    pub(super) fn pick(
        &mut self,
        affinity: u32,
        ask: impl FnOnce() -> Result<(), KafkaError>,
    ) -> Result<Option<Partition>, KafkaError> {
        match *self {
            Self::Known(count) => return Ok(Some(Partition::new((affinity % count).cast_signed()))),
            Self::Asked => {}
            Self::Unknown => *self = ask().map(|()| Self::Asked)?,
        }
        Ok(None)
    }
}

/// The lookup blocks, so it gets its own thread: the polling thread may have to refresh an OAuth token for it.
pub(super) fn count_partitions(
    client: &Arc<NativeProducer>,
    timeout: Duration,
    topic: &Topic,
    answer: impl FnOnce(Result<NonZeroU32, KafkaError>) + Send + 'static,
) -> Result<(), KafkaError> {
    let (client, topic) = (Arc::clone(client), topic.clone());
    spawn_thread("karafka-lookup", move || {
        let none = || KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "it has no partitions");
        let count = client.count_partitions(&topic, timeout);
        answer(count.and_then(|count| u32::try_from(count).ok().and_then(NonZeroU32::new).ok_or_else(none)));
    })
}
