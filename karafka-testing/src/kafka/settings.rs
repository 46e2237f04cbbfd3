//! Writes each node's `server.properties`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use super::KafkaBuilder;
use super::port::Port;
use super::security::{Certificate, KEYSTORE_PASSWORD, SCRAM_MECHANISMS};
use super::version::Quorum;

/// Overrides of the Kafka defaults that don't suit a cluster which runs for seconds. A setting that differs can hide a
/// bug from every test, so each needs a reason, here and in the table in the documentation of `Kafka`.
const FOR_TESTS: &[(&str, &str)] = &[
    // Every test would wait 3 s for its group to form.
    ("group.initial.rebalance.delay.ms", "0"),
    // Lower bounds only: a test may choose to have a dead member noticed quickly.
    ("group.min.session.timeout.ms", "100"),
    ("group.consumer.min.session.timeout.ms", "500"),
    ("group.consumer.min.heartbeat.interval.ms", "50"),
    // A KIP-848 client can't choose these itself, and each step of a rebalance waits for a heartbeat.
    ("group.consumer.session.timeout.ms", "6000"),
    ("group.consumer.heartbeat.interval.ms", "200"),
    // Fifty partitions each are slow to create. Three still give each broker a coordinator.
    ("offsets.topic.num.partitions", "3"),
    ("transaction.state.log.num.partitions", "3"),
    ("share.coordinator.state.topic.num.partitions", "3"),
    // The transaction of a killed process would block its successor for up to 10 s more.
    ("transaction.abort.timed.out.transaction.cleanup.interval.ms", "1000"),
    // A broker joins at its next heartbeat, and a killed one is replaced when its session ends.
    ("broker.heartbeat.interval.ms", "200"),
    ("broker.session.timeout.ms", "5000"),
    // By default, no test would live to see retention or compaction act.
    ("log.initial.task.delay.ms", "1000"),
    ("log.retention.check.interval.ms", "1000"),
    ("log.cleaner.backoff.ms", "1000"),
    // The default takes 128 MiB of each JVM's heap.
    ("log.cleaner.dedupe.buffer.size", "8388608"),
    // Tests date their messages freely, and the checks above would delete old ones within a second.
    ("log.retention.ms", "-1"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Listener {
    Plain,
    Tls,
    Scram,
    OAuth,
    Controller,
}

impl Listener {
    /// The listeners that each broker has for clients.
    pub(super) fn wanted(plan: &KafkaBuilder) -> impl Iterator<Item = Self> {
        [(Self::Plain, true), (Self::Tls, plan.tls), (Self::Scram, !plan.users.is_empty()), (Self::OAuth, plan.oauth)]
            .into_iter()
            .filter_map(|(listener, wanted)| wanted.then_some(listener))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAINTEXT",
            Self::Tls => "TLS",
            Self::Scram => "SCRAM",
            Self::OAuth => "OAUTH",
            Self::Controller => "CONTROLLER",
        }
    }

    fn protocol(self, tls: bool) -> &'static str {
        match self {
            Self::Plain | Self::Controller => "PLAINTEXT",
            Self::Tls => "SSL",
            Self::Scram | Self::OAuth if tls => "SASL_SSL",
            Self::Scram | Self::OAuth => "SASL_PLAINTEXT",
        }
    }
}

/// A node's listeners, which also decide its roles.
pub(super) type Ports = BTreeMap<Listener, Port>;

/// What all nodes of a cluster have in common.
pub(super) struct Settings(BTreeMap<String, String>, pub(super) Quorum);

impl Settings {
    /// `voter` is the controller or ZooKeeper, as `id@host:port`.
    pub(super) fn new(plan: &KafkaBuilder, quorum: Quorum, voter: &str, certificate: Option<&Certificate>) -> Self {
        let mut settings = Self(BTreeMap::new(), quorum);
        for (key, value) in FOR_TESTS {
            settings.set(key, value);
        }
        let authorizer = if quorum == Quorum::KRaft {
            settings.set("controller.quorum.voters", voter);
            settings.set("controller.listener.names", Listener::Controller.name());
            "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
        } else {
            settings.set("zookeeper.connect", voter.rsplit('@').next().unwrap_or(voter));
            // As `broker.session.timeout.ms` above.
            settings.set("zookeeper.session.timeout.ms", 5000);
            settings.set("zookeeper.connection.timeout.ms", 60_000);
            "kafka.security.authorizer.AclAuthorizer"
        };
        if plan.acls {
            settings.set("authorizer.class.name", authorizer);
            settings.set("super.users", "User:ANONYMOUS");
        }
        settings.set("inter.broker.listener.name", Listener::Plain.name());
        settings.replicate(plan.brokers);
        settings.secure(plan, certificate);
        settings.0.extend(plan.config.clone());
        settings
    }

    /// How many partitions the group coordinators are spread over.
    pub(super) fn coordinator_partitions(&self) -> usize {
        let count = self.0.get("offsets.topic.num.partitions");
        count.and_then(|n| n.trim().parse().ok()).unwrap_or(1)
    }

    /// The properties file of one node.
    pub(super) fn for_node(&self, id: usize, ports: &Ports, data: &Path) -> String {
        let roles = [(Listener::Plain, "broker"), (Listener::Controller, "controller")];
        let roles = roles.iter().filter(|(sign, _)| ports.contains_key(sign));
        let listeners = ports.iter().map(|(listener, port)| format!("{}://{}", listener.name(), port.address()));

        let mut node = Self(self.0.clone(), self.1);
        node.set("listeners", list(listeners));
        node.set("log.dirs", data.display());
        match (self.1, ports.get(&Listener::Controller)) {
            (Quorum::KRaft, _) => {
                node.set("node.id", id);
                node.set("process.roles", list(roles.map(|(_, role)| *role)));
            }
            (Quorum::ZooKeeper, None) => node.set("broker.id", id),
            (Quorum::ZooKeeper, Some(port)) => {
                node.0.clear();
                node.set("dataDir", data.display());
                node.set("clientPort", port.address().rsplit(':').next().unwrap_or_default());
                let fixed = [
                    ("clientPortAddress", "127.0.0.1"),
                    ("admin.enableServer", "false"),
                    ("forceSync", "no"),
                    ("tickTime", "500"),
                ];
                fixed.into_iter().for_each(|(key, value)| node.set(key, value));
            }
        }
        node.0.iter().map(|(key, value)| escape(key) + "=" + &escape(value) + "\n").collect()
    }

    /// Kafka's defaults want three brokers for internal topics, and give other topics one replica,
    /// which wouldn't outlive a stopped broker.
    fn replicate(&mut self, brokers: usize) {
        let replicas = brokers.min(3);
        let in_sync = if replicas == 3 { 2 } else { 1 };
        self.set("default.replication.factor", replicas);
        self.set("offsets.topic.replication.factor", replicas);
        self.set("transaction.state.log.replication.factor", replicas);
        self.set("share.coordinator.state.topic.replication.factor", replicas);
        self.set("min.insync.replicas", in_sync);
        self.set("transaction.state.log.min.isr", in_sync);
        self.set("share.coordinator.state.topic.min.isr", in_sync);
    }

    fn secure(&mut self, plan: &KafkaBuilder, certificate: Option<&Certificate>) {
        let protocols = Listener::wanted(plan)
            .chain([Listener::Controller])
            .map(|listener| format!("{}:{}", listener.name(), listener.protocol(plan.tls)));
        self.set("listener.security.protocol.map", list(protocols));
        if let Some(certificate) = certificate {
            self.set("ssl.keystore.type", "PKCS12");
            self.set("ssl.keystore.location", certificate.keystore.display());
            self.set("ssl.keystore.password", KEYSTORE_PASSWORD);
        }
        if !plan.users.is_empty() {
            self.set("listener.name.scram.sasl.enabled.mechanisms", list(SCRAM_MECHANISMS));
            for mechanism in SCRAM_MECHANISMS.map(str::to_lowercase) {
                self.set(
                    &format!("listener.name.scram.{mechanism}.sasl.jaas.config"),
                    "org.apache.kafka.common.security.scram.ScramLoginModule required;",
                );
            }
        }
        if plan.oauth {
            self.set("listener.name.oauth.sasl.enabled.mechanisms", "OAUTHBEARER");
            self.set(
                "listener.name.oauth.oauthbearer.sasl.jaas.config",
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required \
                 unsecuredLoginStringClaim_sub=\"broker\";",
            );
        }
    }

    fn set(&mut self, key: &str, value: impl ToString) {
        self.0.insert(key.to_owned(), value.to_string());
    }
}

fn list(items: impl IntoIterator<Item = impl Into<String>>) -> String {
    let items: Vec<String> = items.into_iter().map(Into::into).collect();
    items.join(",")
}

/// Java reads a properties file as Latin-1, and gives some characters a meaning.
pub(super) fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ (b'\\' | b'=' | b':' | b'#' | b'!' | b' ')) => {
                escaped.extend(['\\', char::from(byte)]);
            }
            Ok(byte) if byte.is_ascii_graphic() => escaped.push(char::from(byte)),
            _ => _ = write!(escaped, "\\u{unit:04x}"),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_cannot_start_another_setting() {
        assert_eq!(escape("a\nb=é \\"), r"a\u000ab\=\u00e9\ \\");
    }

    #[test]
    fn the_users_setting_wins() {
        let plan = KafkaBuilder::new().config("offsets.topic.num.partitions", "7");
        assert_eq!(Settings::new(&plan, Quorum::KRaft, "", None).coordinator_partitions(), 7);
    }
}
