//! Picks the partition of a record with an [affinity](crate::Record::affinity), which librdkafka
//! can't do. That takes the number of its topic's partitions.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use crate::error::{ErrorCode, KafkaError};
use crate::message::{Partition, Topic};
use crate::native::NativeProducer;
use crate::properties::Properties;

/// How many partitions each topic has, or `None` while that is asked.
#[derive(Default)]
pub(super) struct PartitionCounts(HashMap<Topic, Option<NonZeroU32>>);

impl PartitionCounts {
    /// `None` if the record must wait for the count. The first to do so calls `ask`.
    pub(super) fn pick(
        &mut self,
        topic: &Topic,
        affinity: u32,
        ask: impl FnOnce() -> Result<(), KafkaError>,
    ) -> Result<Option<Partition>, KafkaError> {
        if let Some(count) = self.0.get(topic) {
            return Ok(count.map(|count| Partition::new((affinity % count).cast_signed())));
        }
        ask()?;
        self.0.insert(topic.clone(), None);
        Ok(None)
    }

    pub(super) fn learn(&mut self, topic: Topic, count: NonZeroU32) {
        self.0.insert(topic, Some(count));
    }

    /// The next record for the topic asks again.
    pub(super) fn forget(&mut self, topic: &Topic) {
        self.0.remove(topic);
    }
}

/// Asks on a thread of its own, since the serving thread may have to fetch a token for the answer.
/// It waits for as long as a record would.
pub(super) fn count_partitions(
    client: &Arc<NativeProducer>,
    properties: &Properties,
    topic: &Topic,
    answer: impl FnOnce(Topic, Result<NonZeroU32, KafkaError>) + Send + 'static,
) -> Result<(), KafkaError> {
    let (client, topic) = (Arc::clone(client), topic.clone());
    let limit = properties.get("message.timeout.ms").and_then(|millis| millis.parse().ok());
    let patience = limit.filter(|millis| *millis > 0).unwrap_or(i32::MAX);
    let ask = move || {
        let none = || KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "it has no partitions");
        let count = client.count_partitions(&topic, patience);
        answer(topic, count.and_then(|count| u32::try_from(count).ok().and_then(NonZeroU32::new).ok_or_else(none)));
    };
    let spawned = std::thread::Builder::new().name("karafka-lookup".into()).spawn(ask);
    spawned.map(drop).map_err(|error| KafkaError::new(ErrorCode::FAILED, format!("cannot start a thread: {error}")))
}
