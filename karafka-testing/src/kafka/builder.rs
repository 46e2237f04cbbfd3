//! The choices made before a cluster starts.

use std::collections::BTreeMap;
use std::fmt;

use super::Kafka;
use super::java::Tuning;
use super::security::ScramUser;
use crate::error::{BrokerError, Result};

const MOST_BROKERS: usize = 9;

/// Settings that the launcher must control to find, restart and remove its brokers.
const RESERVED: [&str; 12] = [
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
];

/// Describes a cluster for [`Kafka`] to start. Made by [`Kafka::builder`].
///
/// Every cluster has a listener without encryption or authentication, at [`Kafka::brokers`]. The
/// others are added to it.
#[derive(Clone)]
#[must_use = "nothing starts until `start` is called"]
pub struct KafkaBuilder {
    pub(super) brokers: usize,
    pub(super) config: BTreeMap<String, String>,
    pub(super) tls: bool,
    pub(super) users: Vec<ScramUser>,
    pub(super) oauth: bool,
    pub(super) tuning: Tuning,
}

impl KafkaBuilder {
    pub(super) fn new() -> Self {
        Self {
            brokers: 1,
            config: BTreeMap::new(),
            tls: false,
            users: Vec::new(),
            oauth: false,
            tuning: Tuning::QuickStart,
        }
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
            .field("brokers", &self.brokers)
            // Values can be secrets.
            .field("config", &self.config.keys())
            .field("tls", &self.tls)
            .field("users", &self.users)
            .field("oauth", &self.oauth)
            .field("tuning", &self.tuning)
            .finish()
    }
}
