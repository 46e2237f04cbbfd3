//! Picks the partition of a record with an [affinity](crate::Record::affinity), which librdkafka
//! can't do. That takes the number of its topic's partitions.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{ErrorCode, KafkaError};
use crate::message::{Partition, Topic};
use crate::native::NativeProducer;

/// How many partitions a topic has.
#[derive(Clone, Copy, Default)]
pub(super) enum PartitionCount {
    #[default]
    Unknown,
    Asked,
    Known(NonZeroU32),
}

impl PartitionCount {
    /// `None` if the record must wait for the count. The first to do so calls `ask`.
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

/// Asks on a thread of its own, since the serving thread may have to fetch a token for the answer.
pub(super) fn count_partitions(
    client: &Arc<NativeProducer>,
    patience: Duration,
    topic: &Topic,
    answer: impl FnOnce(Result<NonZeroU32, KafkaError>) + Send + 'static,
) -> Result<(), KafkaError> {
    let (client, topic) = (Arc::clone(client), topic.clone());
    let patience = i32::try_from(patience.as_millis()).unwrap_or(i32::MAX);
    let ask = move || {
        let none = || KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "it has no partitions");
        let count = client.count_partitions(&topic, patience);
        answer(count.and_then(|count| u32::try_from(count).ok().and_then(NonZeroU32::new).ok_or_else(none)));
    };
    let spawned = std::thread::Builder::new().name("karafka-lookup".into()).spawn(ask);
    spawned.map(drop).map_err(|error| KafkaError::new(ErrorCode::FAILED, format!("cannot start a thread: {error}")))
}
