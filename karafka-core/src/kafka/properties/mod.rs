//! librdkafka properties: the defaults that the framework picks, and the checks on a user's own.

mod check;
mod names;

use std::fmt;
use std::time::Duration;

#[cfg(feature = "settings")]
pub(crate) use check::{Checker, is_plain, shown_name};
#[cfg(feature = "cli")]
pub(crate) use names::is_secret;
#[cfg(feature = "settings")]
pub(crate) use names::{JAVA_NAMES, known_names};
pub(crate) use names::{names_brokers, same_property};

use crate::kafka::ffi::Config;
use crate::model::error::KafkaError;

/// librdkafka unpacks a zstd batch into buffers that triple in size, and gives up when the next would exceed
/// `receive.message.max.bytes`. So this reads any batch of up to 116 MB. The limit stays below 352 MB, the frame size
/// that a TLS alert parses as, so that a plaintext client still detects a TLS port.
const RECEIVE_LIMIT: usize = 350_000_000;
const PRODUCER_QUEUE_KBYTES: usize = 64 << 10;
/// The most that librdkafka allows as `message.max.bytes`.
const LARGEST_RECORD: usize = 1_000_000_000;

/// Properties in the order that they apply: of two that set the same thing, the later wins.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Properties(Vec<(String, String)>);

impl Properties {
    pub(crate) fn set(&mut self, name: impl Into<String>, value: impl ToString) {
        self.0.push((name.into(), value.to_string()));
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rev().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Forgets a property, under any of its names.
    #[cfg(feature = "settings")]
    pub(crate) fn remove(&mut self, name: &str) {
        self.0.retain(|(known, _)| !same_property(known, name));
    }

    /// The properties that no later one overrides.
    pub(crate) fn in_effect(&self) -> impl Iterator<Item = (&str, &str)> {
        let overridden = |at: usize, name| self.0[at + 1..].iter().any(|(later, _)| same_property(later, name));
        let all = self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        all.enumerate().filter_map(move |(at, property)| (!overridden(at, property.0)).then_some(property))
    }

    /// Appends `later`, which overrides these properties.
    pub(crate) fn and(mut self, later: &Self) -> Self {
        self.0.extend(later.0.iter().cloned());
        self
    }

    /// Removes the properties for whose name `unwanted` is true.
    pub(crate) fn without(mut self, unwanted: impl Fn(&str) -> bool) -> Self {
        self.0.retain(|(name, _)| !unwanted(name));
        self
    }

    /// Removes the group's properties, for a consumer that doesn't join one.
    pub(crate) fn without_membership(self) -> Self {
        self.without(|name| name.starts_with("group.") || name == "partition.assignment.strategy")
    }

    pub(crate) fn has_brokers(&self) -> bool {
        self.0.iter().any(|(name, value)| names_brokers(name) && !value.trim().is_empty())
    }

    pub(crate) fn brokers(&self) -> &str {
        self.0.iter().rev().find(|(name, _)| names_brokers(name)).map_or("", |(_, value)| value)
    }

    pub(crate) fn follows_kip_848(&self) -> bool {
        self.get("group.protocol").is_some_and(|protocol| protocol.eq_ignore_ascii_case("consumer"))
    }

    pub(crate) fn to_config(&self) -> Result<Config, KafkaError> {
        let mut config = Config::new();
        for (name, value) in &self.0 {
            config.set(name, value)?;
        }
        Ok(config)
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
        // librdkafka raises the limit to fit a fetch only if it is not set.
        let fetch_limit = user.get("fetch.max.bytes").and_then(|bytes| bytes.trim().parse().ok()).unwrap_or(0_usize);
        properties.set("receive.message.max.bytes", RECEIVE_LIMIT.max(fetch_limit.saturating_add(512)));
        if !user.follows_kip_848() {
            properties.set("partition.assignment.strategy", "cooperative-sticky");
        }
        properties.set("group.id", group);
        // Otherwise a batch that was corrupted on a broker's disk would reach handlers.
        properties.set("check.crcs", true);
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
        properties.set("message.max.bytes", LARGEST_RECORD);
        properties.set("queue.buffering.max.kbytes", PRODUCER_QUEUE_KBYTES);
        properties.set("message.timeout.ms", 60_000);
        // How long a send to a topic that doesn't exist takes to fail.
        properties.set("topic.metadata.propagation.max.ms", 3000);
        properties
    }

    /// Makes the producer's queue large enough for a record of any size, unless the user has set a limit.
    pub(crate) fn with_room_for_any_record(mut self) -> Self {
        if self.get("queue.buffering.max.kbytes") == Some(&PRODUCER_QUEUE_KBYTES.to_string()) {
            self.set("queue.buffering.max.kbytes", LARGEST_RECORD >> 10);
        }
        self
    }

    /// Adds the properties of a transactional producer, whose transactions may be open for `timeout`.
    pub(crate) fn transactional(mut self, id: &str, timeout: Duration) -> Self {
        // The producer serves one job at a time, so there are no other jobs' records to wait for.
        self.0.insert(0, ("linger.ms".into(), "1".into()));
        self.set("transactional.id", id);
        self.set("enable.idempotence", true);
        // A re-bootstrap, which follows any loss of all connections, discards the brokers but not librdkafka's cached
        // group coordinator, so the next transactional offset commit waits for ever. A producer that can't reach the
        // brokers that it knows is replaced instead.
        self.set("metadata.recovery.strategy", "none");
        self.set("transaction.timeout.ms", timeout.as_millis());
        // librdkafka refuses waits that are longer than the transaction.
        self.set("message.timeout.ms", timeout.as_millis());
        self.set("socket.timeout.ms", timeout.as_millis().min(60_000));
        self
    }

    fn for_any_client() -> Self {
        let mut properties = Self::default();
        properties.set("client.id", "karafka");
        // Otherwise a broker with Kafka's defaults would create a topic for a misspelt name.
        properties.set("allow.auto.create.topics", false);
        properties.set("socket.keepalive.enable", true);
        properties.set("socket.nagle.disable", true);
        properties.set("reconnect.backoff.max.ms", 2000);
        properties
    }
}

/// Shows names alone, since any value may be a secret.
impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(name, _)| check::shown_name(name))).finish()
    }
}
