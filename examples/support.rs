//! What the examples need in order to run anywhere: a broker, and names of their own.

use std::time::{Duration, SystemTime};

use karafka_testing::{BrokerError, EmbeddedBroker, Kafka};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// A name of its own lets an example run on one cluster any number of times.
pub(crate) fn new_group(example: &str) -> String {
    let group = format!("{example}-{:x}", SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros());
    println!("consumer group: {group}\n");
    group
}

/// The cluster that `KARAFKA_BROKERS` names, or else a broker inside the process.
pub(crate) enum Broker {
    Embedded(EmbeddedBroker),
    Cluster(Kafka),
}

impl Broker {
    pub(crate) fn start() -> Result<Self, BrokerError> {
        let named = std::env::var("KARAFKA_BROKERS").unwrap_or_default();
        if named.trim().is_empty() {
            println!("using the embedded broker; set KARAFKA_BROKERS to use a cluster");
            EmbeddedBroker::start().map(Self::Embedded)
        } else {
            println!("using the cluster at {named}");
            Kafka::from_env_or_start().map(Self::Cluster)
        }
    }

    pub(crate) fn address(&self) -> String {
        match self {
            Self::Embedded(broker) => broker.brokers(),
            Self::Cluster(kafka) => kafka.brokers(),
        }
    }

    pub(crate) fn create_topic(&self, topic: &str, partitions: i32) -> Result<(), BrokerError> {
        match self {
            Self::Embedded(broker) => broker.create_topic(topic, partitions),
            Self::Cluster(kafka) => kafka.create_topic(topic, partitions),
        }
    }

    /// The messages that the group has not committed, as the broker sees it.
    pub(crate) fn lag(&self, group: &str, topic: &str, partitions: i32) -> Result<i64, BrokerError> {
        let lag_of = |partition| {
            let (end, committed) = match self {
                Self::Embedded(broker) => {
                    (broker.end_offset(topic, partition), broker.committed(group, topic, partition))
                }
                Self::Cluster(kafka) => (kafka.end_offset(topic, partition), kafka.committed(group, topic, partition)),
            };
            Ok(end? - committed?.unwrap_or(0))
        };
        (0..partitions).map(lag_of).sum()
    }
}
