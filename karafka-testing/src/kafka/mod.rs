//! Apache Kafka itself, launched without Docker.

mod brokers;
mod builder;
mod cluster;
mod group;
mod jars;
mod java;
mod node;
mod offsets;
mod port;
mod process;
mod security;
mod settings;
mod tool;
mod topics;
mod version;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use rdkafka::admin::AdminClient;
use rdkafka::client::DefaultClientContext;

pub use builder::KafkaBuilder;
pub use group::{GroupDescription, PartitionLag};
pub use tool::KafkaTool;

use self::cluster::Cluster;
use self::settings::Listener;
use crate::error::{BrokerError, Result};
use crate::probe::{self, Probe};

/// How long a request is repeated while the cluster can't serve it.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A real Apache Kafka cluster on loopback, or an existing one that `KARAFKA_BROKERS` names.
///
/// Launching needs Unix, Java 17 or later, and Maven the first time. The JVMs end and their data is removed when the
/// `Kafka` is dropped. A watchdog does the same if the process ends in any other way, even by SIGKILL, so a `Kafka` can
/// live in a `static`.
///
/// Methods block, and use no async runtime, so they are safe on a runtime's threads. Those that
/// ask the cluster something keep trying for 30 s while it can't answer.
///
/// ```no_run
/// use karafka_testing::Kafka;
///
/// let kafka = Kafka::from_env_or_start()?;
/// kafka.create_topic("orders", 3)?;
/// // Point the code under test at `kafka.brokers()`.
/// assert_eq!(kafka.committed("billing", "orders", 0)?, Some(100));
/// # Ok::<(), karafka_testing::BrokerError>(())
/// ```
///
/// # Starting
///
/// The first start downloads about 54 MB of jars through Maven, and processes that start together share one download.
/// After that, one broker starts in about 4 s and three in about 10 s (single runs on 2 cores with OpenJDK 17).
///
/// | Variable | Meaning |
/// |---|---|
/// | `KARAFKA_BROKERS` | An existing plaintext cluster, for [`from_env_or_start`](Self::from_env_or_start). |
/// | `KARAFKA_BROKER_VERSION` | The release to launch, unless the builder has a [`version`](KafkaBuilder::version). |
/// | `KARAFKA_CACHE` | The folder for the jars. The default is `karafka` in the user's cache folder. |
/// | `JAVA_HOME` | The Java to use. The default is the one on `PATH`. |
///
/// [`start`](Self::start) ignores `KARAFKA_BROKERS`. The brokers of an existing cluster can't be stopped or restarted.
///
/// # Differences from Kafka's defaults
///
/// A setting that differs from production can hide a bug, so a launched cluster changes only those below.
/// [`KafkaBuilder::config`] restores any of them. In particular, `auto.create.topics.enable` stays on, so a client that
/// allows it creates a missing topic by asking for it.
///
/// | Setting | Kafka | Here | Why |
/// |---|---|---|---|
/// | `group.initial.rebalance.delay.ms` | 3 s | 0 | Every test would wait for its group to form. |
/// | `group.min.session.timeout.ms` | 6 s | 100 ms | Tests can have a dead member noticed quickly. |
/// | `group.consumer.session.timeout.ms` | 45 s | 6 s | A KIP-848 client can't choose its own. |
/// | `group.consumer.heartbeat.interval.ms` | 5 s | 200 ms | KIP-848 rebalances wait for heartbeats. |
/// | `group.consumer.min.session.timeout.ms` | 45 s | 500 ms | It allows the shorter session. |
/// | `group.consumer.min.heartbeat.interval.ms` | 5 s | 50 ms | It allows the shorter interval. |
/// | Partitions of each internal topic | 50 | 3 | The cluster starts sooner. |
/// | `transaction.abort.timed.out.transaction.cleanup.interval.ms` | 10 s | 1 s | Abandoned transactions end sooner. |
/// | `broker.heartbeat.interval.ms` | 2 s | 200 ms | Brokers join sooner. |
/// | `broker.session.timeout.ms` | 9 s | 5 s | A killed broker is replaced sooner. |
/// | `zookeeper.session.timeout.ms` | 18 s | 5 s | The same, on a release that runs with ZooKeeper. |
/// | `zookeeper.connection.timeout.ms` | 18 s | 60 s | The short session doesn't also limit the first connection. |
/// | `log.initial.task.delay.ms` | 30 s | 1 s | Tests see retention act. |
/// | `log.retention.check.interval.ms` | 5 min | 1 s | Tests see retention act. |
/// | `log.cleaner.backoff.ms` | 15 s | 1 s | Tests see compaction act. |
/// | `log.cleaner.dedupe.buffer.size` | 128 MiB | 8 MiB | The heap can be smaller. |
/// | `log.retention.ms` | 7 days | unlimited | Tests can give their messages any timestamp. |
/// | Replicas of a topic | 1; internal topics 3 | one per broker, up to 3 | One broker is enough for a cluster. |
/// | `min.insync.replicas` | 1 | 2 with 3 replicas, else 1 | Any one of three brokers can stop without a loss. |
///
/// So a test on this cluster doesn't show that, with Kafka's defaults:
///
/// - a group's first join takes seconds, and KIP-848 handovers are slow;
/// - the brokers refuse a short session timeout, or a KIP-848 group's short heartbeat interval;
/// - a crashed process's transaction stays open for up to 9 s longer;
/// - a killed broker's partitions have no leader for 4 s longer;
/// - a record that is sent with an old timestamp is deleted early;
/// - writes are lost with their only replica.
pub struct Kafka {
    // The clients are declared first, so that they close while the brokers are still there.
    probe: Probe,
    admin: AdminClient<DefaultClientContext>,
    /// `None` for a cluster that somebody else runs.
    cluster: Option<Cluster>,
}

impl Kafka {
    /// The version of Apache Kafka that is launched by default.
    pub const VERSION: &'static str = version::LATEST;

    /// Begins to describe a cluster with more brokers, other settings or security.
    pub fn builder() -> KafkaBuilder {
        KafkaBuilder::new()
    }

    /// Starts one broker, and returns when it is ready.
    ///
    /// # Errors
    /// As [`KafkaBuilder::start`].
    pub fn start() -> Result<Self> {
        Self::builder().start()
    }

    /// Uses the cluster that `KARAFKA_BROKERS` names, or starts one broker if it is unset or empty.
    ///
    /// Tests that share a cluster this way need topic and group names of their own.
    ///
    /// # Errors
    /// As [`KafkaBuilder::start_or_use_env`].
    pub fn from_env_or_start() -> Result<Self> {
        Self::builder().start_or_use_env()
    }

    /// The `bootstrap.servers` of the listener without encryption or authentication.
    pub fn brokers(&self) -> String {
        self.probe.brokers().to_owned()
    }

    /// The `bootstrap.servers` of the listener that [`KafkaBuilder::tls`] adds.
    ///
    /// # Errors
    /// If the cluster has no such listener.
    pub fn tls_brokers(&self) -> Result<String> {
        self.addresses(Listener::Tls).ok_or_else(|| no_listener("TLS", "tls()"))
    }

    /// The `bootstrap.servers` of the listener that [`KafkaBuilder::sasl_user`] adds.
    ///
    /// # Errors
    /// If the cluster has no such listener.
    pub fn sasl_brokers(&self) -> Result<String> {
        self.addresses(Listener::Scram).ok_or_else(|| no_listener("SCRAM", "sasl_user(name, password)"))
    }

    /// The `bootstrap.servers` of the listener that [`KafkaBuilder::oauth`] adds.
    ///
    /// # Errors
    /// If the cluster has no such listener.
    pub fn oauth_brokers(&self) -> Result<String> {
        self.addresses(Listener::OAuth).ok_or_else(|| no_listener("OAuth", "oauth()"))
    }

    /// The PEM file to give clients as `ssl.ca.location`. It goes when the cluster does.
    ///
    /// # Errors
    /// If the cluster has no TLS listener.
    pub fn ca_certificate(&self) -> Result<PathBuf> {
        let certificate = self.cluster.as_ref().and_then(|c| c.certificate.as_ref());
        certificate.map(|certificate| certificate.pem.clone()).ok_or_else(|| no_listener("TLS", "tls()"))
    }

    /// The temporary folder of a launched cluster. Broker 0 logs to `broker-0/server.log` in it.
    pub fn folder(&self) -> Option<PathBuf> {
        Some(self.cluster.as_ref()?.folder().to_owned())
    }

    /// The version of a launched cluster, such as `3.9.2`.
    pub fn version(&self) -> Option<String> {
        Some(self.cluster.as_ref()?.version.to_string())
    }

    fn launch(plan: &KafkaBuilder) -> Result<Self> {
        let cluster = Cluster::start(plan)?;
        let brokers = cluster.addresses(Listener::Plain).unwrap_or_default();
        let kafka = Self::with_clients(brokers, Some(cluster))?;
        kafka.await_ready()?;
        if plan.quorum()? == version::Quorum::ZooKeeper {
            plan.users.iter().try_for_each(|user| kafka.add_user(user))?;
        }
        Ok(kafka)
    }

    /// Uses a cluster that somebody else runs, at a listener without encryption or authentication.
    ///
    /// # Errors
    /// If it doesn't answer.
    pub fn connect(brokers: impl AsRef<str>) -> Result<Self> {
        let brokers = brokers.as_ref();
        let kafka = Self::with_clients(brokers.to_owned(), None)?;
        let action = "reach the cluster (from KARAFKA_BROKERS or connect)";
        kafka.probe.retry(action, || kafka.probe.metadata(Some("__consumer_offsets")).map(drop))?;
        Ok(kafka)
    }

    fn with_clients(brokers: String, cluster: Option<Cluster>) -> Result<Self> {
        Ok(Self { admin: probe::connect(&brokers, &[])?, probe: Probe::new(brokers, TIMEOUT)?, cluster })
    }

    fn addresses(&self, listener: Listener) -> Option<String> {
        self.cluster.as_ref()?.addresses(listener)
    }
}

fn no_listener(listener: &str, method: &str) -> BrokerError {
    BrokerError::NoListener { listener: listener.into(), method: method.into() }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka")
            .field("brokers", &self.probe.brokers())
            .field("folder", &self.folder())
            .finish_non_exhaustive()
    }
}
