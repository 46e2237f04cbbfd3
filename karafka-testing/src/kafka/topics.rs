//! Administration of topics.

use rdkafka::admin::{AdminOptions, NewPartitions, NewTopic, TopicReplication, TopicResult};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};

use super::{Kafka, TIMEOUT};
use crate::error::{BrokerError, Result};
use crate::probe::names;
use crate::wait::AttemptError;

/// Asks for the cluster's `default.replication.factor`.
const DEFAULT_REPLICAS: TopicReplication<'_> = TopicReplication::Fixed(-1);

impl Kafka {
    /// Creates a topic, and returns when every partition's leader is ready.
    ///
    /// # Errors
    /// If it exists, the name or the count is invalid, or the cluster doesn't answer.
    pub fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        self.create_topic_with(name, partitions, &[])
    }

    /// Like [`create_topic`](Self::create_topic), with settings such as `max.message.bytes`.
    ///
    /// # Errors
    /// If a setting is refused, and as [`create_topic`](Self::create_topic).
    pub fn create_topic_with(&self, name: &str, partitions: i32, config: &[(&str, &str)]) -> Result<()> {
        names::check_topic(name)?;
        names::check_partition_count(name, partitions)?;
        let mut topic = NewTopic::new(name, partitions, DEFAULT_REPLICAS);
        topic.config = config.to_vec();
        let action = format!("create topic {name}");
        // Under ZooKeeper, a deleted topic leaves the metadata a moment before its name is free.
        let outcome = self.probe.retry(&action, || {
            let outcome = pollster::block_on(self.admin.create_topics([&topic], &options()));
            let is_taken = matches!(outcome.as_deref(), Ok([Err((_, RDKafkaErrorCode::TopicAlreadyExists))]));
            if is_taken && self.probe.partition_count(name)?.is_none() {
                return Err(AttemptError::NotYet("a topic of that name is being deleted".into()));
            }
            Ok(outcome)
        })?;
        self.finish(&action, std::future::ready(outcome))?;
        self.probe.await_leaders(name, partitions)
    }

    /// Deletes a topic, and returns when it is gone from the metadata.
    ///
    /// # Errors
    /// If there is no such topic, or the cluster doesn't answer.
    pub fn delete_topic(&self, name: &str) -> Result<()> {
        names::check_topic(name)?;
        let action = format!("delete topic {name}");
        self.finish(&action, self.admin.delete_topics(&[name], &options()))?;
        self.probe.retry(action, || match self.probe.partition_count(name)? {
            Some(_) => Err(AttemptError::NotYet("it is still listed".into())),
            None => Ok(()),
        })
    }

    /// Grows a topic to `total` partitions, and returns when their leaders are ready.
    ///
    /// # Errors
    /// If there is no such topic, it has so many already, or the cluster doesn't answer.
    pub fn add_partitions(&self, topic: &str, total: i32) -> Result<()> {
        names::check_topic(topic)?;
        names::check_partition_count(topic, total)?;
        let partitions = NewPartitions::new(topic, total as usize);
        let request = self.admin.create_partitions([&partitions], &options());
        let action = format!("grow topic {topic} to {total} partitions");
        self.finish(&action, request)?;
        self.probe.await_leaders(topic, total)
    }

    /// Removes a partition's messages below offset `before`, as retention would.
    ///
    /// # Errors
    /// If there is no such partition, `before` is beyond its end, or the cluster doesn't answer.
    pub fn delete_records(&self, topic: &str, partition: i32, before: i64) -> Result<()> {
        names::check_topic(topic)?;
        names::check_offset(before)?;
        let action = format!("delete the records of {topic}/{partition} before {before}");
        self.probe.retry(action, || {
            self.probe.require_partition(topic, partition)?;
            let mut list = TopicPartitionList::new();
            list.add_partition_offset(topic, partition, Offset::Offset(before))?;
            let outcome = pollster::block_on(self.admin.delete_records(&list, &options()))?;
            Ok(outcome.elements().iter().try_for_each(|e| e.error())?)
        })
    }

    /// The index of the broker that leads a partition. Waits for an election if there is none.
    ///
    /// A killed broker is named until the cluster notices its death.
    ///
    /// # Errors
    /// If there is no such partition, or the cluster doesn't answer.
    pub fn leader(&self, topic: &str, partition: i32) -> Result<usize> {
        names::check_topic(topic)?;
        let action = format!("find the leader of {topic}/{partition}");
        self.probe.retry(action, || {
            self.probe.require_partition(topic, partition)?;
            let metadata = self.probe.metadata(Some(topic))?;
            let mut partitions = metadata.topics().iter().flat_map(|t| t.partitions());
            partitions
                .find(|candidate| candidate.id() == partition)
                .and_then(|found| usize::try_from(found.leader()).ok())
                .ok_or_else(|| AttemptError::NotYet("it has none".into()))
        })
    }

    /// Waits for a request that changes a topic. It is not repeated, as it may have taken effect.
    fn finish(&self, action: &str, request: impl Future<Output = KafkaResult<Vec<TopicResult>>>) -> Result<()> {
        let action = format!("{action} at {}", self.probe.brokers());
        let results = pollster::block_on(request).map_err(|error| BrokerError::refused(&action, error))?;
        match results.into_iter().find_map(|result| result.err()) {
            Some((_, code)) => Err(BrokerError::refused(action, format_args!("{code}{}", remedy(code)))),
            None => Ok(()),
        }
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

fn remedy(code: RDKafkaErrorCode) -> &'static str {
    match code {
        RDKafkaErrorCode::TopicAlreadyExists => "; delete it first, or use another name",
        RDKafkaErrorCode::UnknownTopicOrPartition => "; create the topic first",
        RDKafkaErrorCode::InvalidPartitions => "; give the new total, which must be larger",
        RDKafkaErrorCode::InvalidConfig => "; check the names and values of the topic's settings",
        _ => "",
    }
}
