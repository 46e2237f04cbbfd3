//! The topics that contenders read.

use anyhow::Result;
use karafka_testing::Kafka;
use karafka_tests::Writer;
use rdkafka::producer::BaseRecord;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Data {
    pub(crate) partitions: i32,
    pub(crate) messages: u64,
    /// Each value's size.
    pub(crate) bytes: usize,
    /// How many keys the messages take in turn; 0 gives them none.
    pub(crate) keys: u64,
}

impl Data {
    fn name(&self) -> String {
        format!("bench-{}p-{}m-{}b-{}k", self.partitions, self.messages, self.bytes, self.keys)
    }
}

/// Writes each data set when it is first needed. A cluster that has it from an earlier run keeps it.
pub(crate) struct Topics<'a> {
    kafka: &'a Kafka,
    written: Vec<Data>,
}

impl<'a> Topics<'a> {
    pub(crate) fn new(kafka: &'a Kafka) -> Self {
        Self { kafka, written: Vec::new() }
    }

    pub(crate) fn get(&mut self, data: Data) -> Result<String> {
        let topic = data.name();
        if !self.written.contains(&data) {
            if self.kafka.create_topic(&topic, data.partitions).is_ok() {
                eprintln!("writing {topic}");
                self.write(&topic, data);
            }
            self.written.push(data);
        }
        Ok(topic)
    }

    fn write(&self, topic: &str, data: Data) {
        let writer = Writer::new(&self.kafka.brokers(), &[("linger.ms", "50"), ("batch.size", "65536")]);
        let mut random = fastrand::Rng::with_seed(1);
        let noise: Vec<_> = std::iter::repeat_with(|| random.alphanumeric() as u8).take(data.bytes + 4096).collect();
        for (number, partition) in (0..data.messages).zip((0..data.partitions).cycle()) {
            let key = number.checked_rem(data.keys).map(|key| format!("key-{key}"));
            let mut record =
                BaseRecord::to(topic).partition(partition).payload(&noise[random.usize(..4096)..][..data.bytes]);
            record.key = key.as_ref().map(String::as_bytes);
            writer.send(record);
        }
        writer.flush();
    }
}
