//! Messages on their way into the simulated logs.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::driver::{ProducerBackend, Receipt, TransactionalBackend};
use karafka_core::{ErrorCode, KafkaError, Message, Offset, Record, TopicPartition};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::log::Slot;
use super::reads::Read;
use super::transactions::{Producer, Request};
use super::{Conditions, Due, SimulatedCluster};
use crate::history::Fact;

/// What the apps have sent, until the cluster gets to it.
pub(crate) struct Outbox {
    sends: Mutex<Vec<(Record, Receipt)>>,
    requests: Mutex<Vec<(Arc<Producer>, Request)>>,
    reads: Mutex<Vec<Read>>,
    crashes: Mutex<Vec<u32>>,
    bell: Arc<Notify>,
}

impl Outbox {
    pub(super) fn new(bell: Arc<Notify>) -> Self {
        let (sends, requests, reads, crashes) = Default::default();
        Self { sends, requests, reads, crashes, bell }
    }

    pub(super) fn read(&self, read: Read) {
        self.reads.lock().push(read);
        self.bell.notify_one();
    }

    /// Kills a process from inside one of its handlers.
    pub(crate) fn crash(&self, process: u32) {
        self.crashes.lock().push(process);
        self.bell.notify_one();
    }

    pub(super) fn take_crashes(&self) -> Vec<u32> {
        std::mem::take(&mut self.crashes.lock())
    }

    pub(super) fn backend(self: &Arc<Self>, process: u32) -> Arc<dyn ProducerBackend> {
        Arc::new(ProcessBackend { outbox: Arc::clone(self), process })
    }

    pub(super) fn request(&self, producer: &Arc<Producer>, request: Request) {
        self.requests.lock().push((Arc::clone(producer), request));
        self.bell.notify_one();
    }
}

struct ProcessBackend {
    outbox: Arc<Outbox>,
    process: u32,
}

impl ProducerBackend for ProcessBackend {
    fn send(&self, record: Record, receipt: Receipt) {
        self.outbox.sends.lock().push((record, receipt));
        self.outbox.bell.notify_one();
    }

    fn transactional(&self, id: &str, timeout: Duration) -> Result<Arc<dyn TransactionalBackend>, KafkaError> {
        Ok(Producer::backend(&self.outbox, self.process, id, timeout))
    }
}

impl Conditions {
    pub(super) fn refuses(&self, record: &Record) -> bool {
        self.outage || self.sends_fail || self.failing_topics.contains(record.topic())
    }
}

pub(super) fn unacknowledged() -> KafkaError {
    KafkaError::new(ErrorCode::TIMED_OUT, "the simulated broker did not acknowledge it")
}

impl SimulatedCluster {
    /// A producer that belongs to no member.
    pub(crate) fn producer(&self) -> karafka_core::Producer {
        karafka_core::driver::producer(self.outbox.backend(0))
    }

    /// Adds a record to its topic, which is made with one partition if it doesn't exist.
    pub(crate) fn append(&mut self, record: &Record) -> Result<Message, KafkaError> {
        let message = self.place(record)?;
        self.store(message.topic_partition(), Slot::Message(message.clone()));
        Ok(message)
    }

    /// What a record will be if it is stored next.
    pub(super) fn place(&mut self, record: &Record) -> Result<Message, KafkaError> {
        let (topic, wall) = (record.topic(), self.now().wall());
        let count = self.partitions_of(topic).max(1);
        let number = match (record.chosen_partition(), record.chosen_affinity(), record.key_bytes()) {
            (Some(chosen), ..) => chosen.get(),
            (_, Some(affinity), _) => (affinity % count.cast_unsigned()).cast_signed(),
            (.., Some(key)) => (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff).cast_signed() % count,
            _ => self.random.i32(0..count),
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
            Message::builder(partition, log.next_offset()).timestamp(record.chosen_timestamp().unwrap_or(wall));
        builder = record.key_bytes().into_iter().fold(builder, |builder, key| builder.key(key));
        builder = record.payload_bytes().into_iter().fold(builder, |builder, payload| builder.payload(payload));
        let with_headers = record.headers().fold(builder, |builder, header| match header.value() {
            Some(value) => builder.header(header.name(), value),
            None => builder.null_header(header.name()),
        });
        Ok(with_headers.build())
    }

    pub(super) fn store(&mut self, partition: &TopicPartition, slot: Slot) {
        let Some(log) = self.logs.get_mut(partition) else { return };
        log.push(slot);
        log.stabilise(|message| {
            self.writer.write(
                0,
                partition,
                Fact::Written { offset: message.offset().get(), order: (self.order_of)(message) },
            );
        });
        self.grown(partition);
    }

    /// Uses offsets up without a message, as compaction and transaction markers do.
    pub(crate) fn leave_hole(&mut self, partition: &TopicPartition, offsets: i64) {
        self.store(partition, Slot::Hole(offsets));
    }

    pub(crate) fn expire(&mut self, partition: &TopicPartition, below: Offset) {
        self.logs.entry(partition.clone()).and_modify(|log| log.start = below.clamp(log.start, log.end));
        self.writer.write(0, partition, Fact::Expired { below: below.get() });
    }

    pub(super) fn store_sends(&mut self) {
        let requests = std::mem::take(&mut *self.outbox.requests.lock());
        requests.into_iter().for_each(|(producer, request)| self.take_request(producer, request));
        let sends = std::mem::take(&mut *self.outbox.sends.lock());
        for (record, receipt) in sends {
            let stored = if self.conditions.refuses(&record) { Err(unacknowledged()) } else { self.append(&record) };
            if let Some((source, offset)) = copy_of(&record) {
                let fact = if stored.is_ok() { Fact::Deferred { offset } } else { Fact::DeferralRefused { offset } };
                self.writer.write(0, &source, fact);
            }
            if let Ok(message) = &stored {
                source_of(message)
                    .into_iter()
                    .for_each(|(source, offset)| self.writer.write(0, &source, Fact::GivenUp { offset }));
                self.produced.push(message.clone());
            }
            // A record may be stored and its acknowledgement lost.
            match stored.and_then(|message| {
                if self.chance(self.conditions.failures) { Err(unacknowledged()) } else { Ok(message) }
            }) {
                Ok(message) => {
                    let wait = self.latency();
                    self.schedule(wait, Due::Acknowledge(receipt, message.partition(), message.offset()));
                }
                Err(error) => receipt.fail(error),
            }
        }
        let reads = std::mem::take(&mut *self.outbox.reads.lock());
        reads.into_iter().for_each(|read| self.serve_read(read));
    }
}

/// Where a message came from, if it is a dead letter.
pub(crate) fn source_of(message: &Message) -> Option<(TopicPartition, i64)> {
    let header = |name| message.header(name)?.text();
    header("source_error")?;
    let partition = TopicPartition::new(header("source_topic")?, header("source_partition")?.parse::<i32>().ok()?);
    Some((partition, header("source_offset")?.parse().ok()?))
}

/// Where a message came from, if it is the copy of a deferred one.
fn copy_of(record: &Record) -> Option<(TopicPartition, i64)> {
    let key = str::from_utf8(record.key_bytes().filter(|_| record.payload_bytes().is_some())?).ok()?;
    let mut parts = key.strip_prefix("karafka:deferred:1:")?.split(':');
    parts.clone().nth(5).filter(|writer| *writer != "wait")?;
    Some((TopicPartition::new(parts.next()?, parts.next()?.parse::<i32>().ok()?), parts.next()?.parse().ok()?))
}
