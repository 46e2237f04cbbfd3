//! Reading and writing a group's offsets without joining it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};

use super::{Probe, REQUEST_TIMEOUT, connect, discard_events, metadata, names};
use crate::error::{BrokerError, Result};
use crate::wait::AttemptError;

/// Each client costs a few threads, so those of groups that are no longer asked about must go.
const MOST_GROUP_CLIENTS: usize = 16;

/// What a group has committed for one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredCommit {
    /// The offset of the next message that the group will read.
    pub offset: i64,
    /// The metadata stored with the offset; empty if there is none.
    pub metadata: Vec<u8>,
}

impl Probe {
    pub(crate) fn committed(&self, group: &str, topic: &str, partition: i32) -> Result<Option<StoredCommit>> {
        names::check_topic(topic)?;
        if !(0..i32::MAX).contains(&partition) {
            return Err(BrokerError::invalid(
                format_args!("partition {partition} of topic {topic}"),
                "partitions count from 0",
            ));
        }
        let client = self.group_client(group)?;
        let action = format!("read the commit of group {group} for {topic}/{partition}");
        self.retry(action, || Ok(fetch(&client, topic, partition..partition + 1)?.remove(&partition)))
    }

    pub(crate) fn committed_all(&self, group: &str, topic: &str) -> Result<BTreeMap<i32, StoredCommit>> {
        names::check_topic(topic)?;
        let client = self.group_client(group)?;
        let action = format!("read the commits of group {group} for topic {topic}");
        self.retry(action, || match self.partition_count(topic)? {
            Some(count) => fetch(&client, topic, 0..count),
            None => Err(self.not_found(format!("topic {topic}"))),
        })
    }

    pub(crate) fn commit(&self, group: &str, topic: &str, partition: i32, offset: i64, metadata: &[u8]) -> Result<()> {
        names::check_topic(topic)?;
        names::check_offset(offset)?;
        if metadata.len() > i16::MAX as usize {
            return Err(BrokerError::invalid(
                format_args!("commit metadata of {} bytes", metadata.len()),
                "the protocol carries at most 32,767",
            ));
        }
        let client = self.group_client(group)?;
        let action = format!("commit offset {offset} of {topic}/{partition} for group {group}");
        self.retry(action, || {
            self.require_partition(topic, partition)?;
            let mut list = TopicPartitionList::new();
            metadata::add_commit(&mut list, topic, partition, offset, metadata);
            Ok(client.commit(&list, CommitMode::Sync)?)
        })
    }

    fn group_client(&self, group: &str) -> Result<Arc<BaseConsumer>> {
        names::check_group(group)?;
        let mut clients = self.group_clients.lock();
        let known = clients.iter().position(|(name, _)| name == group);
        let client = match known.and_then(|index| clients.remove(index)) {
            Some((_, client)) => client,
            None => Arc::new(connect(
                &self.brokers,
                &[
                    ("group.id", group),
                    ("enable.auto.commit", "false"),
                    // Otherwise an open transaction with offsets in it blocks the answer.
                    ("isolation.level", "read_uncommitted"),
                    // Bounds how long a commit waits for a coordinator that is down.
                    ("session.timeout.ms", "6000"),
                ],
            )?),
        };
        clients.push_back((group.to_owned(), Arc::clone(&client)));
        let evicted = (clients.len() > MOST_GROUP_CLIENTS).then(|| clients.pop_front());
        // Closing a client takes a while, and other threads need not wait for it.
        drop(clients);
        drop(evicted);
        Ok(client)
    }
}

fn fetch(
    client: &BaseConsumer,
    topic: &str,
    partitions: Range<i32>,
) -> Result<BTreeMap<i32, StoredCommit>, AttemptError> {
    discard_events(client);
    let mut list = TopicPartitionList::new();
    for partition in partitions {
        list.add_partition(topic, partition);
    }
    let list = match client.committed_offsets(list, REQUEST_TIMEOUT) {
        Err(error) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::GroupIdNotFound) => {
            return Ok(BTreeMap::new());
        }
        list => list?,
    };
    let mut commits = BTreeMap::new();
    for (element, metadata) in list.elements().iter().zip(metadata::read_all(&list)) {
        match element.error() {
            Err(error) if is_unknown_partition(&error) => continue,
            other => other?,
        }
        if let Offset::Offset(offset) = element.offset() {
            commits.insert(element.partition(), StoredCommit { offset, metadata });
        }
    }
    Ok(commits)
}

/// Brokers differ on whether a partition that doesn't exist is an error or has no commit.
fn is_unknown_partition(error: &KafkaError) -> bool {
    error.rdkafka_error_code() == Some(RDKafkaErrorCode::UnknownTopicOrPartition)
}
