//! Messages on their way into the simulated logs.

use std::sync::Arc;

use karafka_core::driver::{Outlet, Receipt};
use karafka_core::{ErrorCode, KafkaError, Message, Offset, Record, TopicPartition};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Due, World};
use crate::history::Fact;

/// What the apps have sent, until the world gets to it.
pub(super) struct Outbox {
    sends: Mutex<Vec<(Record, Receipt)>>,
    bell: Arc<Notify>,
}

impl Outbox {
    pub(super) fn new(bell: Arc<Notify>) -> Self {
        Self { sends: Mutex::default(), bell }
    }
}

impl Outlet for Outbox {
    fn send(&self, record: Record, receipt: Receipt) {
        self.sends.lock().push((record, receipt));
        self.bell.notify_one();
    }
}

impl World {
    /// Adds a record to its topic, which is made with one partition if it doesn't exist.
    pub(crate) fn append(&mut self, record: &Record) -> Result<Message, KafkaError> {
        let (topic, wall) = (record.topic(), self.now().wall());
        let count = self.partitions_of(topic).max(1);
        let number = match (record.chosen_partition(), record.key_bytes()) {
            (Some(chosen), _) => chosen.get(),
            (None, Some(key)) => (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff).cast_signed() % count,
            (None, None) => match record.chosen_affinity() {
                Some(affinity) => (affinity % count.cast_unsigned()).cast_signed(),
                None => self.random.i32(0..count),
            },
        };
        let partition = TopicPartition::new(topic, number);
        if !(0..count).contains(&number) {
            return Err(KafkaError::new(
                ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                format!("{partition} does not exist: the topic has {count}"),
            ));
        }
        let log = self.logs.entry(partition.clone()).or_default();
        let mut builder =
            Message::builder(partition.clone(), log.end).timestamp(record.chosen_timestamp().unwrap_or(wall));
        builder = record.key_bytes().into_iter().fold(builder, |builder, key| builder.key(key));
        builder = record.payload_bytes().into_iter().fold(builder, |builder, payload| builder.payload(payload));
        let with_headers = record.headers().fold(builder, |builder, header| match header.value() {
            Some(value) => builder.header(header.name(), value),
            None => builder.null_header(header.name()),
        });
        let message = with_headers.build();
        log.end = log.end.next();
        log.messages.push(message.clone());
        self.pen.write(
            0,
            &partition,
            Fact::Written { offset: message.offset().get(), order: (self.order_of)(&message) },
        );
        self.grown(&partition);
        Ok(message)
    }

    /// Uses offsets up without a message, as compaction and transaction markers do.
    pub(crate) fn leave_hole(&mut self, partition: &TopicPartition, offsets: i64) {
        self.logs.entry(partition.clone()).and_modify(|log| log.end = Offset::new(log.end.get() + offsets));
        self.grown(partition);
    }

    pub(crate) fn expire(&mut self, partition: &TopicPartition, below: Offset) {
        self.logs.entry(partition.clone()).and_modify(|log| log.start = below.clamp(log.start, log.end));
        self.pen.write(0, partition, Fact::Expired { below: below.get() });
    }

    pub(super) fn store_sends(&mut self) {
        let sends = std::mem::take(&mut *self.outbox.sends.lock());
        for (record, receipt) in sends {
            let weather = &self.weather;
            let refused = weather.outage || weather.sends_fail || weather.failing_topics.contains(record.topic());
            let timed_out = || KafkaError::new(ErrorCode::TIMED_OUT, "the simulated broker did not acknowledge it");
            let stored = if refused { Err(timed_out()) } else { self.append(&record) };
            if let Ok(message) = &stored {
                source_of(message)
                    .into_iter()
                    .for_each(|(source, offset)| self.pen.write(0, &source, Fact::GivenUp { offset }));
                self.produced.push(message.clone());
            }
            // A record may be stored and its acknowledgement lost.
            match stored
                .and_then(|message| if self.chance(self.weather.failures) { Err(timed_out()) } else { Ok(message) })
            {
                Ok(message) => {
                    let wait = self.latency();
                    self.schedule(wait, Due::Acknowledge(receipt, message.partition(), message.offset()));
                }
                Err(error) => receipt.fail(error),
            }
        }
    }
}

/// Where a message came from, if it is a dead letter.
pub(crate) fn source_of(message: &Message) -> Option<(TopicPartition, i64)> {
    let header = |name| message.header(name)?.text();
    header("source_error")?;
    let partition = TopicPartition::new(header("source_topic")?, header("source_partition")?.parse::<i32>().ok()?);
    Some((partition, header("source_offset")?.parse().ok()?))
}
