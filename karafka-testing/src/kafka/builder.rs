//! The choices made before a cluster starts.

use std::collections::BTreeMap;
use std::fmt;

use super::Kafka;
use super::java::Tuning;
use super::security::ScramUser;
use super::version::{LATEST, Quorum, Version};
use crate::error::{BrokerError, Result};

const MOST_BROKERS: usize = 9;

/// Settings that the launcher must control to find, restart and remove its brokers.
const RESERVED: [&str; 13] = [
    "advertised.listeners",
    "broker.id",
    "controller.listener.names",
    "controller.quorum.voters",
    "inter.broker.listener.name",
    "listener.security.protocol.map",
    "listeners",
    "log.dir",
    "log.dirs",
    "metadata.log.dir",
    "node.id",
    "process.roles",
    "zookeeper.connect",
];

/// Describes a cluster for [`Kafka`] to start. Made by [`Kafka::builder`].
///
/// Every cluster has a listener without encryption or authentication, at [`Kafka::brokers`]. The
/// others are added to it.
#[derive(Clone)]
#[must_use = "nothing starts until `start` is called"]
pub struct KafkaBuilder {
    version: Option<String>,
    pub(super) brokers: usize,
    pub(super) config: BTreeMap<String, String>,
    pub(super) tls: bool,
    pub(super) users: Vec<ScramUser>,
    pub(super) oauth: bool,
    pub(super) acls: bool,
    pub(super) java_properties: BTreeMap<String, String>,
    pub(super) tuning: Tuning,
}

impl KafkaBuilder {
    pub(super) fn new() -> Self {
        Self {
            version: None,
            brokers: 1,
            config: BTreeMap::new(),
            tls: false,
            users: Vec::new(),
            oauth: false,
            acls: false,
            java_properties: BTreeMap::new(),
            tuning: Tuning::QuickStart,
        }
    }

    /// The release to launch: `2.8`, `3.3`, `3.9` or `4.4`, or any since 2.8.0 with all three numbers. Default: the
    /// variable `KARAFKA_BROKER_VERSION`, or else [`Kafka::VERSION`].
    ///
    /// One before 3.3 runs with ZooKeeper, as does one before 3.5 that has a [SASL user](Self::sasl_user).
    pub fn version(mut self, version: impl Into<String>) -> Self {
        self.version = Some(version.into());
        self
    }

    /// How many brokers to run, from 1 (the default) to 9. Each is a JVM.
    ///
    /// Several brokers get one more JVM as their controller, so that any of them can be stopped.
    /// Topics have up to 3 replicas; with 3, a write needs 2 in sync.
    pub fn brokers(mut self, count: usize) -> Self {
        self.brokers = count;
        self
    }

    /// Sets a broker setting, such as `message.max.bytes`, over the launcher's own.
    ///
    /// Listeners, roles, ids and folders can't be set.
    pub fn config(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.config.insert(key.into(), value.into());
        self
    }

    /// Adds a TLS listener at [`Kafka::tls_brokers`], trusted through [`Kafka::ca_certificate`].
    ///
    /// It also turns the SCRAM and OAuth listeners from `SASL_PLAINTEXT` into `SASL_SSL`.
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Adds a user for SCRAM-SHA-256 and SCRAM-SHA-512, and a listener at [`Kafka::sasl_brokers`].
    ///
    /// Both values are printable ASCII without `,` or `"`. They pass through a command line, so
    /// never use a real password.
    pub fn sasl_user(mut self, name: impl Into<String>, password: impl Into<String>) -> Self {
        let (name, password) = (name.into(), password.into());
        self.users.retain(|user| user.name != name);
        self.users.push(ScramUser { name, password });
        self
    }

    /// Adds an OAUTHBEARER listener at [`Kafka::oauth_brokers`]. It accepts any unsecured JWT
    /// (`"alg":"none"`) that has a `sub` and an `exp` in the future.
    pub fn oauth(mut self) -> Self {
        self.oauth = true;
        self
    }

    /// Turns on the release's authorizer, so that [ACLs](super::KafkaTool::Acls) apply. The listener without
    /// authentication stays a super user's.
    pub fn acls(mut self) -> Self {
        self.acls = true;
        self
    }

    /// Sets a system property of each broker's JVM, such as `java.security.krb5.conf`.
    pub fn java_property(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.java_properties.insert(key.into(), value.into());
        self
    }

    /// Gives each broker the optimising compiler and a 2 GiB heap, for benchmarks. The default
    /// starts sooner but serves more slowly.
    pub fn full_speed(mut self) -> Self {
        self.tuning = Tuning::FullSpeed;
        self
    }

    /// Starts the cluster, and returns when its brokers and group coordinators answer.
    ///
    /// The first call on a machine downloads Kafka through Maven.
    ///
    /// # Errors
    /// If a setting is invalid, Java or Maven is missing, or a broker doesn't come up.
    pub fn start(self) -> Result<Kafka> {
        self.check()?;
        Kafka::launch(&self)
    }

    /// Uses the cluster that `KARAFKA_BROKERS` names, as it is and whatever was asked of this
    /// builder. If the variable is unset or empty, does [`start`](Self::start).
    ///
    /// # Errors
    /// If that cluster doesn't answer, and as `start`.
    pub fn start_or_use_env(self) -> Result<Kafka> {
        let brokers = std::env::var_os("KARAFKA_BROKERS").unwrap_or_default();
        match brokers.to_string_lossy().trim() {
            "" => self.start(),
            brokers => Kafka::connect(brokers),
        }
    }

    pub(super) fn chosen_version(&self) -> Result<Version> {
        let of_environment = std::env::var("KARAFKA_BROKER_VERSION").ok().filter(|version| !version.is_empty());
        Version::parse(self.version.as_deref().or(of_environment.as_deref()).unwrap_or(LATEST))
    }

    pub(super) fn quorum(&self) -> Result<Quorum> {
        Ok(Quorum::of(self.chosen_version()?, !self.users.is_empty()))
    }

    fn check(&self) -> Result<()> {
        if !(1..=MOST_BROKERS).contains(&self.brokers) {
            return Err(BrokerError::invalid(
                format_args!("number of brokers, {}", self.brokers),
                format_args!("use 1 to {MOST_BROKERS}"),
            ));
        }
        if let Some(key) = RESERVED.iter().find(|key| self.config.contains_key(**key)) {
            return Err(BrokerError::invalid(
                format_args!("broker setting {key}"),
                "the launcher sets it, so leave it out",
            ));
        }
        if let Some(user) = self.users.iter().find(|user| !user.is_expressible()) {
            return Err(BrokerError::invalid(
                format_args!("name or password of SASL user {:?}", user.name),
                "use one or more printable ASCII characters, without `,` or `\"`",
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for KafkaBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaBuilder")
            .field("version", &self.version)
            .field("brokers", &self.brokers)
            // Values can be secrets.
            .field("config", &self.config.keys())
            .field("tls", &self.tls)
            .field("users", &self.users)
            .field("oauth", &self.oauth)
            .field("acls", &self.acls)
            .field("tuning", &self.tuning)
            .finish_non_exhaustive()
    }
}
