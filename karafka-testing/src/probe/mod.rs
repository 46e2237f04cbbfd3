//! Long-lived clients that look at a cluster from outside: its topics, offsets and commits.

mod commits;
mod metadata;
pub(crate) mod names;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::FromClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::metadata::Metadata;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

pub use commits::StoredCommit;

use crate::error::{BrokerError, Result};
use crate::wait::{AttemptError, retry};

/// How long one request may take before it is tried again.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Probe {
    brokers: String,
    /// How long a request is retried while the cluster can't answer it.
    timeout: Duration,
    client: BaseConsumer,
    /// One client for each `group.id`. The most recently used is last.
    group_clients: Mutex<VecDeque<(String, Arc<BaseConsumer>)>>,
}

impl Probe {
    pub(crate) fn new(brokers: String, timeout: Duration) -> Result<Self> {
        Ok(Self {
            client: connect(&brokers, &[("isolation.level", "read_uncommitted")])?,
            brokers,
            timeout,
            group_clients: Mutex::default(),
        })
    }

    pub(crate) fn brokers(&self) -> &str {
        &self.brokers
    }

    /// Repeats `attempt` until this probe's timeout.
    pub(crate) fn retry<T>(
        &self,
        action: impl std::fmt::Display,
        attempt: impl FnMut() -> Result<T, AttemptError>,
    ) -> Result<T> {
        let action = format!("{action} at {}", self.brokers);
        retry(action, self.timeout, attempt)
    }

    /// Fresh metadata, of one topic or of all.
    pub(crate) fn metadata(&self, topic: Option<&str>) -> Result<Metadata, AttemptError> {
        discard_events(&self.client);
        Ok(self.client.fetch_metadata(topic, REQUEST_TIMEOUT)?)
    }

    /// How many partitions `topic` has, if it exists.
    pub(crate) fn partition_count(&self, topic: &str) -> Result<Option<i32>, AttemptError> {
        let metadata = self.metadata(Some(topic))?;
        let Some(found) = metadata.topics().first() else {
            return Ok(None);
        };
        match found.error().map(RDKafkaErrorCode::from) {
            None => Ok(Some(found.partitions().len() as i32)),
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => Ok(None),
            Some(code) => Err(code.into()),
        }
    }

    /// Fails at once for a missing partition, where librdkafka would wait for it to appear.
    pub(crate) fn require_partition(&self, topic: &str, partition: i32) -> Result<(), AttemptError> {
        let count = self.partition_count(topic)?.unwrap_or(0);
        if (0..count).contains(&partition) {
            Ok(())
        } else {
            Err(self.not_found(format!("partition {partition} of topic {topic}")))
        }
    }

    pub(crate) fn end_offset(&self, topic: &str, partition: i32) -> Result<i64> {
        names::check_topic(topic)?;
        self.retry(format!("read the end of {topic}/{partition}"), || {
            self.require_partition(topic, partition)?;
            let (_, end) = self.client.fetch_watermarks(topic, partition, REQUEST_TIMEOUT)?;
            Ok(end)
        })
    }

    /// Waits until the leader of each of the first `count` partitions serves requests. Metadata
    /// names a leader before that broker has opened the log.
    pub(crate) fn await_leaders(&self, topic: &str, count: i32) -> Result<()> {
        self.retry(format!("reach the leaders of topic {topic}"), || {
            let known = self.partition_count(topic)?.unwrap_or(0);
            if known < count {
                return Err(AttemptError::NotYet(format!("{known} of {count} partitions exist")));
            }
            let mut ends = TopicPartitionList::new();
            for partition in 0..count {
                ends.add_partition_offset(topic, partition, Offset::End)?;
            }
            let ends = self.client.offsets_for_times(ends, REQUEST_TIMEOUT)?;
            Ok(ends.elements().iter().try_for_each(|end| end.error())?)
        })
    }

    fn not_found(&self, what: String) -> AttemptError {
        AttemptError::Failed(BrokerError::NotFound { what, brokers: self.brokers.clone() })
    }
}

/// The base config of every client in this crate. The first caller to initialise OpenSSL decides whether it is freed at
/// exit, which crashes if a client's thread is ending just then. Core turns that off when it first checks a property,
/// so it is made to go first.
pub(crate) fn client_config() -> ClientConfig {
    static CORE_FIRST: std::sync::Once = std::sync::Once::new();
    CORE_FIRST.call_once(|| drop(karafka_core::App::builder("kit").kafka("client.id", "kit").build()));
    ClientConfig::new()
}

/// A client that notices quickly when a broker comes back, and never creates a topic by asking.
pub(crate) fn connect<C: FromClientConfig>(brokers: &str, settings: &[(&str, &str)]) -> Result<C> {
    let mut config = client_config();
    config
        .set("bootstrap.servers", brokers)
        .set("client.id", "karafka-testing")
        .set("allow.auto.create.topics", "false")
        .set("enable.metrics.push", "false")
        .set("reconnect.backoff.ms", "20")
        .set("reconnect.backoff.max.ms", "200")
        .set("retry.backoff.ms", "20")
        .set("retry.backoff.max.ms", "200");
    for (key, value) in settings {
        config.set(*key, *value);
    }
    config.create().map_err(|error| BrokerError::refused(format_args!("make a client for {brokers}"), error))
}

/// Connection errors queue up in a client that nobody polls.
fn discard_events(client: &BaseConsumer) {
    while client.poll(Duration::ZERO).is_some() {}
}

impl From<KafkaError> for AttemptError {
    fn from(error: KafkaError) -> Self {
        match error.rdkafka_error_code() {
            Some(code) => code.into(),
            None => Self::Refused(error.to_string()),
        }
    }
}

impl From<RDKafkaErrorCode> for AttemptError {
    fn from(code: RDKafkaErrorCode) -> Self {
        use RDKafkaErrorCode::*;
        match code {
            AllBrokersDown
            | BrokerNotAvailable
            | BrokerTransportFailure
            | CoordinatorLoadInProgress
            | CoordinatorNotAvailable
            | FencedLeaderEpoch
            | LeaderNotAvailable
            | NetworkException
            | NotCoordinator
            | NotLeaderForPartition
            | OffsetNotAvailable
            | OperationTimedOut
            | ReplicaNotAvailable
            | RequestTimedOut
            | TimedOutQueue
            | UnknownLeaderEpoch
            | UnknownPartition
            | UnknownTopicId
            | UnknownTopicOrPartition
            | WaitingForCoordinator => Self::NotYet(code.to_string()),
            UnknownMemberId => Self::Refused(format!(
                "{code}; only a group without members takes a commit from outside, so stop its \
                 consumers first"
            )),
            _ => Self::Refused(code.to_string()),
        }
    }
}
