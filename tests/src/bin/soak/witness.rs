//! What the brokers say happened, read from their logs with a client that shares no code with ours.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use karafka_core::{Topic, TopicPartition};
use karafka_testing::{Entry, Fact, Kafka};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::clock::{self, WallClock};
use crate::options::{Mode, Protocol};
use crate::traffic::Payload;

/// The log of every commit that the brokers have stored, whether or not its sender lived to hear so.
pub(crate) const COMMITS: &str = "__consumer_offsets";
pub(crate) const COMMIT_PARTITIONS: i32 = 3;
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Witness<'a> {
    pub(crate) kafka: &'a Kafka,
    pub(crate) protocol: Protocol,
    pub(crate) wall: WallClock,
    pub(crate) entries: Vec<Entry>,
}

impl Witness<'_> {
    fn add(&mut self, at: Duration, partition: TopicPartition, fact: Fact) {
        self.entries.push(Entry::new(at, 0, Some(partition), fact));
    }

    pub(crate) fn messages(&mut self, mode: Mode, partitions: i32) -> Result<()> {
        let topic = Topic::from(self.protocol.topic(mode));
        read(self.kafka, topic.as_str(), partitions, |message| {
            let payload = Payload::decode(message.payload())?;
            let order = Some(if mode == Mode::OneLane { 0 } else { payload.key.into() });
            let partition = TopicPartition::new(&topic, message.partition());
            self.add(payload.sent, partition, Fact::Written { offset: message.offset(), order });
            Ok(())
        })
    }

    pub(crate) fn dead_letters(&mut self) -> Result<()> {
        read(self.kafka, &self.protocol.dead_letter_topic(), 1, |letter| {
            let header = |name| {
                let found = letter.headers().and_then(|all| all.iter().find(|header| header.key == name)?.value);
                anyhow::Ok(str::from_utf8(found.with_context(|| format!("a dead letter has no {name}"))?)?)
            };
            let partition = TopicPartition::new(header("source_topic")?, header("source_partition")?.parse::<i32>()?);
            let offset = header("source_offset")?.parse()?;
            let deserved = Payload::decode(letter.payload())?.deserves_a_dead_letter();
            ensure!(
                deserved,
                "{partition}: offset {offset} is sound, and was dead-lettered: {}",
                header("source_error")?
            );
            self.add(self.wall.earliest(millis(letter)?), partition, Fact::GivenUp { offset });
            Ok(())
        })
    }

    pub(crate) fn commits(&mut self) -> Result<()> {
        let (group, mut last) = (self.protocol.group(), Duration::ZERO);
        read(self.kafka, COMMITS, COMMIT_PARTITIONS, |record| {
            if let Some((partition, offset)) = commit_in(record, &group) {
                // The log's order is the true one.
                last = last.max(self.wall.latest(millis(record)?));
                self.add(last, partition, Fact::CommitStored { offset });
            }
            Ok(())
        })
    }

    /// Asks `kafka-consumer-groups` where the group has got to, and returns what it printed.
    pub(crate) fn final_offsets(&mut self, topics: &[(String, i32)]) -> Result<String> {
        let described = self.kafka.describe_group(&self.protocol.group())?;
        for (topic, count) in topics {
            for number in 0..*count {
                let row = described.partition(topic, number);
                let end = row.and_then(|row| row.log_end).map_or_else(|| self.kafka.end_offset(topic, number), Ok)?;
                let fact = Fact::Settled { committed: row.and_then(|row| row.offset), end };
                self.add(clock::now(), TopicPartition::new(topic.as_str(), number), fact);
            }
        }
        Ok(described.output)
    }
}

fn millis(record: &BorrowedMessage<'_>) -> Result<u64> {
    Ok(record.timestamp().to_millis().context("a record has no timestamp")?.try_into()?)
}

/// A commit's key has the version 0 or 1, the group, the topic and the partition. Its value has a
/// version and then the offset.
fn commit_in(record: &BorrowedMessage<'_>, group: &str) -> Option<(TopicPartition, i64)> {
    fn string(bytes: &[u8]) -> Option<(&str, &[u8])> {
        let (length, rest) = bytes.split_first_chunk()?;
        let (text, rest) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
        Some((str::from_utf8(text).ok()?, rest))
    }
    let [0, 0 | 1, key @ ..] = record.key()? else { return None };
    let (topic, partition) = string(string(key).filter(|(name, _)| *name == group)?.1)?;
    let offset = i64::from_be_bytes(*record.payload()?.get(2..)?.first_chunk()?);
    Some((TopicPartition::new(topic, i32::from_be_bytes(*partition.first_chunk()?)), offset))
}

/// Shows `each` all that a topic has now.
fn read(
    kafka: &Kafka,
    topic: &str,
    partitions: i32,
    mut each: impl FnMut(&BorrowedMessage<'_>) -> Result<()>,
) -> Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", kafka.brokers()).set("group.id", "witness").set("enable.auto.commit", "false");
    config.set("fetch.queue.backoff.ms", "10").set("fetch.wait.max.ms", "10");
    let (consumer, mut list, mut ends) = (config.create::<BaseConsumer>()?, TopicPartitionList::new(), BTreeMap::new());
    for partition in 0..partitions {
        let end = kafka.end_offset(topic, partition)?;
        if end > 0 {
            list.add_partition_offset(topic, partition, Offset::Beginning)?;
            ends.insert(partition, end);
        }
    }
    consumer.assign(&list)?;
    let mut progress = Instant::now();
    while !ends.is_empty() {
        ensure!(progress.elapsed() < PATIENCE, "cannot read {topic} up to the offsets {ends:?}");
        if let Some(Ok(message)) = consumer.poll(Duration::from_millis(100)) {
            each(&message)?;
            if ends.get(&message.partition()).is_some_and(|end| message.offset() + 1 >= *end) {
                ends.remove(&message.partition());
            }
            progress = Instant::now();
        }
    }
    Ok(())
}
