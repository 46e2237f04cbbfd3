//! A broker inside this process: librdkafka's mock cluster.

mod host;
mod overflow;

use std::fmt;
use std::time::Duration;

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use self::host::Host;
use self::overflow::Overflow;
use crate::error::{BrokerError, Result};
use crate::probe::{Probe, StoredCommit, names};

const BROKER_ID: i32 = 1;
const TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REJECTIONS: usize = 1_000_000;

/// A broker inside this process, which starts in milliseconds and needs nothing installed.
///
/// It speaks Kafka's protocol on a loopback port and runs classic and KIP-848 groups. It lacks
/// transactions, administration, offsets by time, compaction, TLS and SASL: use
/// [`Kafka`](crate::Kafka) for those.
///
/// ```
/// use karafka_testing::EmbeddedBroker;
///
/// let broker = EmbeddedBroker::start()?;
/// broker.create_topic("orders", 3)?;
/// // Point the code under test at `broker.brokers()`.
/// assert_eq!(broker.committed("billing", "orders", 0)?, None);
/// broker.stop()?;
/// # Ok::<(), karafka_testing::BrokerError>(())
/// ```
///
/// # Differences from Kafka
///
/// - A client with `allow.auto.create.topics` creates a missing topic, with 4 partitions. An app's clients have that
///   property off by default, so create their topics first.
/// - A rebalance of a classic group takes the session timeout less 1 s. To keep tests short, give consumers
///   `session.timeout.ms=1500` and `heartbeat.interval.ms=100`.
/// - An `Admin` can list and describe topics, read watermarks and `lag`, and reset a group to an offset. Its other
///   calls need Kafka.
///
/// # Panics
///
/// A partition keeps only its newest 5 MiB, and at most 100,000 batches. As soon as a partition loses messages, the
/// loss is printed to standard error. From then on [`check`](Self::check) and every reading of an offset fail, and
/// dropping the broker panics. [`stop`](Self::stop) returns the error instead.
pub struct EmbeddedBroker {
    // Declared before the host, so that its clients close while the broker is still there.
    probe: Probe,
    host: Host,
    overflow: Overflow,
    stopped: bool,
}

impl EmbeddedBroker {
    /// Starts a broker on a free loopback port.
    ///
    /// # Errors
    /// If the system refuses a port or a thread.
    pub fn start() -> Result<Self> {
        let overflow = Overflow::default();
        let host = Host::start(overflow.clone())?;
        let brokers = host.run("read the address", |mock| Ok(mock.bootstrap_servers()))?;
        Ok(Self { probe: Probe::new(brokers, TIMEOUT)?, host, overflow, stopped: false })
    }

    /// The address to give clients as `bootstrap.servers`.
    pub fn brokers(&self) -> String {
        self.probe.brokers().to_owned()
    }

    /// Creates a topic.
    ///
    /// # Errors
    /// If it exists, or the name or the count is invalid.
    pub fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        names::check_topic(name)?;
        names::check_partition_count(name, partitions)?;
        let topic = name.to_owned();
        self.host.run(&format!("create topic {name}"), move |mock| mock.create_topic(&topic, partitions, 1))
    }

    /// The offset that `group` has committed for a partition, if any. Cheap enough to poll.
    ///
    /// It sends a real request, so it is affected by [`set_down`](Self::set_down) and
    /// [`set_latency`](Self::set_latency).
    ///
    /// # Errors
    /// If a name is invalid, no answer comes in 10 s, or messages were [lost](Self::check).
    pub fn committed(&self, group: &str, topic: &str, partition: i32) -> Result<Option<i64>> {
        let commit = self.committed_with_metadata(group, topic, partition)?;
        Ok(commit.map(|commit| commit.offset))
    }

    /// Like [`committed`](Self::committed), with the commit's metadata.
    ///
    /// # Errors
    /// As [`committed`](Self::committed).
    pub fn committed_with_metadata(&self, group: &str, topic: &str, partition: i32) -> Result<Option<StoredCommit>> {
        self.check()?;
        self.probe.committed(group, topic, partition)
    }

    /// The offset that the next message of a partition will get.
    ///
    /// # Errors
    /// If there is no such partition, and as [`committed`](Self::committed).
    pub fn end_offset(&self, topic: &str, partition: i32) -> Result<i64> {
        self.check()?;
        self.probe.end_offset(topic, partition)
    }

    /// Closes every connection and refuses new ones. Messages and commits are kept.
    ///
    /// # Errors
    /// If the broker's thread has ended.
    pub fn set_down(&self) -> Result<()> {
        self.host.run("begin an outage", |mock| mock.broker_down(BROKER_ID))
    }

    /// Accepts connections again, at the same address.
    ///
    /// # Errors
    /// If the broker's thread has ended.
    pub fn set_up(&self) -> Result<()> {
        self.host.run("end an outage", |mock| mock.broker_up(BROKER_ID))
    }

    /// Delays every response by `latency`. Zero ends the delay.
    ///
    /// # Errors
    /// If the broker's thread has ended.
    pub fn set_latency(&self, latency: Duration) -> Result<()> {
        self.host.run("set the latency", move |mock| mock.broker_round_trip_time(BROKER_ID, latency))
    }

    /// Answers the next `count` commit requests, of any group, with `UNKNOWN_SERVER_ERROR`, which
    /// librdkafka neither retries nor answers with a rebalance.
    ///
    /// Replaces any rejections left from an earlier call, so 0 cancels them.
    ///
    /// # Errors
    /// If `count` is over a million.
    pub fn reject_next_commits(&self, count: usize) -> Result<()> {
        if count > MOST_REJECTIONS {
            return Err(BrokerError::invalid(
                format_args!("number of commits to reject, {count}"),
                format_args!("use at most {MOST_REJECTIONS}"),
            ));
        }
        let errors = vec![RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN; count];
        self.host.run("reject commits", move |mock| {
            mock.clear_request_errors(RDKafkaApiKey::OffsetCommit);
            mock.request_errors(RDKafkaApiKey::OffsetCommit, &errors);
            Ok(())
        })
    }

    /// Checks whether any partition has outgrown the size cap.
    ///
    /// # Errors
    /// [`BrokerError::MessagesLost`], if one has.
    pub fn check(&self) -> Result<()> {
        self.host.run("look for lost messages", |_| Ok(()))?;
        self.overflow.check()
    }

    /// Stops the broker, and returns the result of a last [`check`](Self::check).
    ///
    /// # Errors
    /// As [`check`](Self::check).
    pub fn stop(mut self) -> Result<()> {
        self.stopped = true;
        self.check()
    }
}

impl Drop for EmbeddedBroker {
    fn drop(&mut self) {
        if self.stopped || std::thread::panicking() {
            return;
        }
        if let Err(error @ BrokerError::MessagesLost { .. }) = self.check() {
            panic!("{error}");
        }
    }
}

impl fmt::Debug for EmbeddedBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EmbeddedBroker").field("brokers", &self.probe.brokers()).finish_non_exhaustive()
    }
}
