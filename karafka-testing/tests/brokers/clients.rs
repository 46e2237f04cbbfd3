//! Plain clients, standing in for the code that a user would test.

use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn unique(name: &str) -> String {
    format!("{name}-{:x}", fastrand::u64(..))
}

pub(crate) fn config(brokers: &str, settings: &[(&str, &str)]) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers);
    for (key, value) in settings {
        config.set(*key, *value);
    }
    config
}

/// Sends `count` messages of `size` bytes to partition 0.
pub(crate) fn send(producer: &BaseProducer, topic: &str, count: usize, size: usize) {
    let payload = vec![b'x'; size];
    for _ in 0..count {
        let record = BaseRecord::<(), _>::to(topic).partition(0);
        producer.send(record.payload(&payload)).unwrap();
    }
    producer.flush(TIMEOUT).unwrap();
}

pub(crate) fn produce(brokers: &str, topic: &str, count: usize, size: usize) {
    send(&config(brokers, &[]).create().unwrap(), topic, count, size);
}

/// Joins a new group, and returns the offset of the first message that it is given.
pub(crate) fn first_offset(brokers: &str, topic: &str, settings: &[(&str, &str)]) -> i64 {
    let consumer: BaseConsumer = config(brokers, settings)
        .set("group.id", unique("reader"))
        .set("auto.offset.reset", "earliest")
        .create()
        .unwrap();
    consumer.subscribe(&[topic]).unwrap();
    let started = Instant::now();
    let mut last_error = None;
    while started.elapsed() < TIMEOUT {
        match consumer.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => return message.offset(),
            Some(Err(error)) => last_error = Some(error),
            None => {}
        }
    }
    panic!("nothing came from {topic} with {settings:?}; last error: {last_error:?}");
}

pub(crate) fn commit(brokers: &str, group: &str, topic: &str, offset: i64) -> KafkaResult<()> {
    let consumer: BaseConsumer = config(brokers, &[("group.id", group)]).create()?;
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, 0, Offset::Offset(offset))?;
    consumer.commit(&list, CommitMode::Sync)
}
