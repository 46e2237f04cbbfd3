//! librdkafka properties: the defaults that the framework picks, and the checks on a user's own.

use std::fmt;

use crate::error::{InvalidSetting, KafkaError};
use crate::native::{Config, NativeConsumer, NativeProducer};

/// Properties in the order that they apply: of two with one meaning, the later wins.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Properties(Vec<(String, String)>);

/// Properties that the framework's guarantees rest on: each with the one value that it may be
/// given, if any, and what to do instead.
const RESERVED: [(&str, Option<&str>, &str); 8] = [
    ("enable.auto.commit", Some("false"), "librdkafka would commit messages that are not done; use commit_interval()"),
    ("auto.commit.enable", Some("false"), "librdkafka would commit messages that are not done; use commit_interval()"),
    (
        "enable.auto.offset.store",
        Some("false"),
        "messages would count as done when fetched; success and marks decide that",
    ),
    ("enable.partition.eof", Some("true"), "commits need it to get past transaction markers"),
    ("auto.offset.reset", None, "use initial_offset(), and a route's out_of_range()"),
    ("group.id", None, "the group is the builder's name, or a route's consumer_group()"),
    ("log.queue", Some("false"), "librdkafka's log goes to tracing"),
    ("delivery.report.only.error", Some("false"), "a send would never be acknowledged"),
];

impl Properties {
    pub(crate) fn set(&mut self, name: impl Into<String>, value: impl ToString) {
        self.0.push((name.into(), value.to_string()));
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rev().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// These, overridden by `later`.
    pub(crate) fn and(mut self, later: &Self) -> Self {
        self.0.extend(later.0.iter().cloned());
        self
    }

    pub(crate) fn has_brokers(&self) -> bool {
        self.0.iter().any(|(name, value)| names_brokers(name) && !value.trim().is_empty())
    }

    pub(crate) fn brokers(&self) -> &str {
        self.0.iter().rev().find(|(name, _)| names_brokers(name)).map_or("", |(_, value)| value)
    }

    pub(crate) fn to_config(&self) -> Result<Config, KafkaError> {
        let mut config = Config::new();
        for (name, value) in &self.0 {
            config.set(name, value)?;
        }
        Ok(config)
    }

    /// What is wrong with each of a user's properties, taken alone.
    pub(crate) fn check(&self) -> Vec<InvalidSetting> {
        let mut config = Config::new();
        let mut flaw = |name: &str, value: &str| {
            let plain = name.strip_prefix("topic.").unwrap_or(name);
            match RESERVED.iter().find(|(reserved, ..)| *reserved == plain) {
                Some((_, allowed, why)) if *allowed != Some(value) => Some(format!("cannot be set: {why}")),
                _ if name == "client.id" && value.contains(|c: char| c == '"' || c == '\\' || c.is_control()) => Some(
                    "must have no quotes, backslashes or control characters, which break librdkafka's statistics"
                        .into(),
                ),
                _ => config.set(name, value).err().map(|error| explain(name, value, &error)),
            }
        };
        let invalid = |(name, value): &(String, String)| {
            Some(InvalidSetting::new(format!("kafka({name:?})"), flaw(name, value)?))
        };
        self.0.iter().filter_map(invalid).collect()
    }

    /// Makes a consumer that has no broker to connect to, to find what only shows then: properties
    /// that contradict each other, and files that can't be read.
    pub(crate) fn check_consumer(&self) -> Option<InvalidSetting> {
        let made = self.offline().and_then(|config| NativeConsumer::new(config, Box::new(|| {})));
        made.err().map(|error| InvalidSetting::new("consumer properties", error.to_string()))
    }

    /// Likewise for a producer.
    pub(crate) fn check_producer(&self) -> Option<InvalidSetting> {
        let made = self.offline().and_then(|config| {
            if config.get("acks").as_deref() == Some("0") {
                return Err(KafkaError::new(
                    crate::ErrorCode::INVALID_ARGUMENT,
                    "acks=0 would count a send as done with no acknowledgement",
                ));
            }
            NativeProducer::new(config, Box::new(|| {}))
        });
        made.err().map(|error| InvalidSetting::new("producer properties", error.to_string()))
    }

    fn offline(&self) -> Result<Config, KafkaError> {
        Self(self.0.iter().filter(|(name, _)| !names_brokers(name)).cloned().collect()).to_config()
    }

    /// The defaults of a consumer that may prefetch about `prefetch` bytes in all.
    pub(crate) fn for_consumer(group: &str, prefetch: usize, user: &Self) -> Self {
        let per_fetch = (prefetch / 256).clamp(64 << 10, 1 << 20);
        let mut properties = Self::for_any_client();
        for (name, value) in [
            ("fetch.message.max.bytes", per_fetch),
            ("fetch.max.bytes", (prefetch / 64).clamp(1 << 20, 16 << 20)),
            // A queue must hold more than one fetch, or every fetch is followed by a backoff.
            ("queued.max.messages.kbytes", 2 * per_fetch / 1024),
            ("queued.min.messages", per_fetch / 48),
            // The default of 1000 cuts throughput by more than half, and 0 spins a core.
            ("fetch.queue.backoff.ms", 10),
            // A resume, a seek or an offset query waits for the fetch that is in flight.
            ("fetch.wait.max.ms", 100),
            ("topic.metadata.refresh.interval.ms", 30_000),
        ] {
            properties.set(name, value);
        }
        if !user.get("group.protocol").is_some_and(|protocol| protocol.eq_ignore_ascii_case("consumer")) {
            properties.set("partition.assignment.strategy", "cooperative-sticky");
        }
        properties.set("group.id", group);
        properties.set("enable.auto.commit", false);
        properties.set("enable.auto.offset.store", false);
        properties.set("enable.partition.eof", true);
        properties
    }

    pub(crate) fn for_producer() -> Self {
        let mut properties = Self::for_any_client();
        properties.set("enable.idempotence", true);
        // Keys land on the partitions where Java's producer puts them.
        properties.set("partitioner", "murmur2_random");
        // The topic's own limit decides whether a large dead letter fits, not ours.
        properties.set("message.max.bytes", 64 << 20);
        properties.set("queue.buffering.max.kbytes", 64 << 10);
        properties.set("message.timeout.ms", 60_000);
        // How long a send to a topic that doesn't exist takes to fail.
        properties.set("topic.metadata.propagation.max.ms", 3000);
        properties
    }

    fn for_any_client() -> Self {
        let mut properties = Self::default();
        properties.set("client.id", "karafka");
        properties.set("socket.keepalive.enable", true);
        properties.set("socket.nagle.disable", true);
        properties.set("reconnect.backoff.max.ms", 2000);
        properties
    }
}

fn names_brokers(name: &str) -> bool {
    matches!(name, "bootstrap.servers" | "metadata.broker.list")
}

fn is_secret(name: &str) -> bool {
    ["password", "secret", "passphrase", "jaas", "key.pem", "oauthbearer.config", "private.key"]
        .iter()
        .any(|word| name.contains(word))
}

fn explain(name: &str, value: &str, error: &KafkaError) -> String {
    let mut text = error.to_string();
    if is_secret(name) && !value.is_empty() {
        text = text.replace(value, "[hidden]");
    }
    if text.contains("OpenSSL not available") {
        text += "; enable the Cargo feature `tls` of karafka-core";
    } else if text.contains("libzstd not available") {
        text += "; enable the Cargo feature `zstd` of karafka-core";
    }
    text
}

/// Shows names alone, since any value may be a secret.
impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorCode;

    #[test]
    fn a_missing_library_names_its_cargo_feature() {
        let explained = |text| explain("any", "value", &KafkaError::new(ErrorCode::INVALID_ARGUMENT, text));
        assert!(
            explained("Unsupported value \"ssl\": OpenSSL not available at build time")
                .ends_with("feature `tls` of karafka-core")
        );
        assert!(
            explained("Unsupported value \"zstd\": libzstd not available at build time")
                .ends_with("feature `zstd` of karafka-core")
        );
    }

    #[test]
    fn secrets_reach_neither_errors_nor_debug() {
        let mut properties = Properties::default();
        properties.set("sasl.password", "hunter2\0");
        properties.set("sasl.jaas.config", "hunter2");
        let shown = format!("{properties:?} {:?}", properties.check());
        assert_eq!(properties.check().len(), 2);
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}
