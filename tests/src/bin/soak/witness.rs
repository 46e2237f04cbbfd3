//! What the brokers say happened, read from their logs with a client that shares no code with ours.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use karafka_core::{Topic, TopicPartition};
use karafka_testing::{Entry, Fact, Kafka};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::clock::{self, WallClock};
use crate::leftovers::DeferralRecord;
use crate::options::{Mode, Protocol};
use crate::outputs::Output;
use crate::round::wait_for;
use crate::traffic::Payload;

/// The log of every commit that the brokers have stored, whether or not its sender lived to hear so.
pub(crate) const COMMITS: &str = "__consumer_offsets";
pub(crate) const COMMIT_PARTITIONS: i32 = 3;
const TIMEOUT: Duration = Duration::from_secs(60);
const COMMITTED: &str = "read_committed";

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
        read(self.kafka, topic.as_str(), partitions, COMMITTED, |message| {
            let payload = Payload::decode(message.payload())?;
            let order = Some(if mode == Mode::OneLane { 0 } else { payload.key.into() });
            let partition = TopicPartition::new(&topic, message.partition());
            self.add(payload.sent, partition, Fact::Written { offset: message.offset(), order });
            Ok(())
        })
    }

    pub(crate) fn dead_letters(&mut self) -> Result<()> {
        read(self.kafka, &self.protocol.dead_letter_topic(), 1, COMMITTED, |letter| {
            let header = |name| {
                let found = letter.headers().and_then(|all| all.iter().find(|header| header.key == name)?.value);
                anyhow::Ok(str::from_utf8(found.with_context(|| format!("a dead letter has no {name}"))?)?)
            };
            let partition = TopicPartition::new(header("source_topic")?, header("source_partition")?.parse::<i32>()?);
            let offset = header("source_offset")?.parse()?;
            let (cause, error) = (Payload::decode(letter.payload())?.dead_letter_cause(), header("source_error")?);
            // A message that deserves its letter may still be blamed for something else, such as a crash.
            ensure!(
                cause.is_some_and(|cause| error.contains(cause)),
                "{partition}: offset {offset} was dead-lettered for what it didn't do: {error}"
            );
            self.add(self.wall.earliest(millis(letter)?), partition, Fact::GivenUp { offset });
            Ok(())
        })
    }

    /// Waits until the deferral topic has a tombstone for each of its records. Returns the keys of those that get none,
    /// each with when it landed.
    pub(crate) fn unerased(&self, partitions: i32) -> Result<BTreeMap<String, Duration>> {
        let mut keys = BTreeMap::new();
        wait_for(TIMEOUT, || {
            read(self.kafka, &self.protocol.deferral_topic(), partitions, COMMITTED, |record| {
                let key = str::from_utf8(record.key().unwrap_or_default())?;
                let landed = self.wall.latest(millis(record)?);
                _ = if record.payload().is_some() { keys.insert(key.to_owned(), landed) } else { keys.remove(key) };
                Ok(())
            })?;
            Ok(keys.is_empty())
        })?;
        Ok(keys)
    }

    pub(crate) fn deferrals(&mut self, partitions: i32) -> Result<()> {
        read(self.kafka, &self.protocol.deferral_topic(), partitions, COMMITTED, |record| {
            let DeferralRecord { partition, offset, is_postponement } =
                DeferralRecord::parse(str::from_utf8(record.key().unwrap_or_default())?)?;
            if record.payload().is_some() && !is_postponement {
                self.add(self.wall.earliest(millis(record)?), partition, Fact::Deferred { offset });
            }
            Ok(())
        })
    }

    /// The transactional route's committed outputs, in order, and how many others were aborted.
    pub(crate) fn outputs(&self) -> Result<(Vec<Output>, usize)> {
        let (input, topic) = (Topic::from(self.protocol.topic(Mode::Transactional)), self.protocol.output_topic());
        let (mut outputs, mut all) = (Vec::new(), 0);
        read(self.kafka, &topic, 1, COMMITTED, |record| {
            let text = str::from_utf8(record.payload().unwrap_or_default())?;
            let (partition, offset) = text.split_once(' ').context("an output doesn't name its message")?;
            outputs.push(Output {
                partition: TopicPartition::new(&input, partition.parse::<i32>()?),
                offset: offset.parse()?,
            });
            Ok(())
        })?;
        read(self.kafka, &topic, 1, "read_uncommitted", |_| {
            all += 1;
            Ok(())
        })?;
        let aborted = all - outputs.len();
        Ok((outputs, aborted))
    }

    pub(crate) fn commits(&mut self) -> Result<()> {
        let (group, mut last) = (self.protocol.group(), Duration::ZERO);
        read(self.kafka, COMMITS, COMMIT_PARTITIONS, COMMITTED, |record| {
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

/// Shows `each` all that a topic has now, once its transactions have ended.
fn read(
    kafka: &Kafka,
    topic: &str,
    partitions: i32,
    isolation_level: &str,
    mut each: impl FnMut(&BorrowedMessage<'_>) -> Result<()>,
) -> Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", kafka.brokers()).set("group.id", "witness").set("enable.auto.commit", "false");
    config.set("fetch.queue.backoff.ms", "10").set("fetch.wait.max.ms", "10");
    config.set("isolation.level", isolation_level).set("enable.partition.eof", "true");
    let (consumer, mut list) = (config.create::<BaseConsumer>()?, TopicPartitionList::new());
    for partition in 0..partitions {
        let end = kafka.end_offset(topic, partition)?;
        // A `read_committed` client's watermark is the last stable offset.
        let is_stable =
            || Ok(consumer.fetch_watermarks(topic, partition, TIMEOUT).is_ok_and(|(_, stable)| stable >= end));
        ensure!(wait_for(TIMEOUT, is_stable)?, "a transaction in {topic}/{partition} never ended");
        list.add_partition_offset(topic, partition, Offset::Beginning)?;
    }
    consumer.assign(&list)?;
    let (mut unread, mut progress) = (BTreeSet::from_iter(0..partitions), Instant::now());
    while !unread.is_empty() {
        ensure!(progress.elapsed() < TIMEOUT, "cannot read the partitions {unread:?} of {topic} to their end");
        match consumer.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => each(&message)?,
            Some(Err(KafkaError::PartitionEOF(partition))) => _ = unread.remove(&partition),
            Some(Err(_)) | None => continue,
        }
        progress = Instant::now();
    }
    Ok(())
}
