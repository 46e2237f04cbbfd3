//! The defaults that the framework picks. librdkafka refuses many pairs of values, so each default gives way to the
//! user's properties as far as it must.

use std::time::Duration;

use super::Properties;

/// librdkafka unpacks a zstd batch into buffers that triple in size, and gives up when the next would exceed
/// `receive.message.max.bytes`. So this reads any batch of up to 116 MB. The limit stays below 352 MB, the frame size
/// that a TLS alert parses as, so that a plaintext client still detects a TLS port.
const RECEIVE_LIMIT: usize = 350_000_000;
/// By this much, `receive.message.max.bytes` must exceed `fetch.max.bytes`.
const FETCH_OVERHEAD: usize = 512;
const PRODUCER_QUEUE_KBYTES: usize = 64 << 10;
/// The most that librdkafka allows as `message.max.bytes`.
const LARGEST_RECORD: usize = 1_000_000_000;
const MOST_IDEMPOTENT_IN_FLIGHT: usize = 5;

impl Properties {
    /// A value that is no number is reported by the check of the properties.
    fn number(&self, name: &str) -> Option<usize> {
        self.get(name)?.trim().parse::<f64>().ok().filter(|number| *number >= 0.0).map(|number| number as usize)
    }

    /// The user's properties over the defaults of a consumer that may prefetch about `prefetch` bytes in all.
    pub(crate) fn for_consumer(group: &str, prefetch: usize, user: &Self) -> Self {
        let per_fetch = (prefetch / 256).clamp(64 << 10, 1 << 20);
        let room = user.number("receive.message.max.bytes").unwrap_or(usize::MAX).saturating_sub(FETCH_OVERHEAD);
        let fetch_limit = user.number("fetch.max.bytes").unwrap_or((prefetch / 64).clamp(1 << 20, 16 << 20).min(room));
        let mut properties = Self::for_any_client(user);
        for (name, value) in [
            ("fetch.message.max.bytes", per_fetch),
            ("fetch.max.bytes", fetch_limit),
            ("receive.message.max.bytes", RECEIVE_LIMIT.max(fetch_limit.saturating_add(FETCH_OVERHEAD))),
            // librdkafka applies the `queued.*` limits to each partition's queue, counts only payloads, and overshoots
            // them by a fetch, so they are derived from the prefetch budget. A queue holds two uncompressed fetches, so
            // that not every fetch is followed by a backoff.
            ("queued.max.messages.kbytes", 2 * per_fetch / 1024),
            ("queued.min.messages", per_fetch / 48),
            // `FetchWaits` shortens these two for a fast partition. A backoff of 0 spins a core.
            ("fetch.queue.backoff.ms", 10),
            // A resume, a seek or an offset query waits for the fetch that is in flight.
            ("fetch.wait.max.ms", 100),
            ("topic.metadata.refresh.interval.ms", 30_000),
        ] {
            properties.set(name, value);
        }
        if !user.follows_kip_848() {
            // A session may not outlast the time between two polls, and must see a few heartbeats.
            let longest = user.number("max.poll.interval.ms").unwrap_or(usize::MAX);
            let three_beats = user.number("heartbeat.interval.ms").unwrap_or(0).saturating_mul(3);
            let session = user.number("session.timeout.ms").unwrap_or(longest.min(three_beats.max(45_000)));
            properties.set("session.timeout.ms", session);
            properties.set("heartbeat.interval.ms", (session / 3).clamp(1, 3000));
            properties.set("max.poll.interval.ms", session.max(300_000));
            properties.set("partition.assignment.strategy", "cooperative-sticky");
        }
        properties.set("group.id", group);
        // librdkafka doesn't verify checksums by default, so a batch that was corrupted on a broker's disk would reach
        // handlers.
        properties.set("check.crcs", true);
        properties.set("enable.auto.commit", false);
        properties.set("enable.auto.offset.store", false);
        properties.set("enable.partition.eof", true);
        // A consumer gets larger messages all the same, since a broker always gives it a whole batch.
        let mut properties = properties.and(user);
        properties.set("message.max.bytes", fetch_limit.clamp(1000, 1_000_000));
        properties
    }

    /// The user's property that rules an idempotent producer out, if any. Java's then does without, too.
    pub(crate) fn against_idempotence(&self) -> Option<&'static str> {
        let has_fewer_acks =
            self.get("acks").is_some_and(|acks| !matches!(&*acks.trim().to_ascii_lowercase(), "all" | "-1"));
        has_fewer_acks.then_some("acks").or((self.number("retries") == Some(0)).then_some("retries"))
    }

    /// What a producer with these properties risks, if they lower its guarantees.
    pub(crate) fn risk(&self) -> Option<String> {
        let name = self.against_idempotence()?;
        let loss = if name == "acks" { "lost with its leader, a dead letter too, or " } else { "" };
        Some(format!(
            "with this value of {name} the producer is not idempotent, and a record may be {loss}repeated or reordered"
        ))
    }

    /// The user's properties over a producer's defaults.
    pub(crate) fn for_producer(user: &Self) -> Self {
        let mut properties = Self::for_any_client(user);
        properties.set("enable.idempotence", user.against_idempotence().is_none());
        if user.against_idempotence().is_some() {
            // With more, a batch that is sent again would often land behind a later one.
            properties.set("max.in.flight", 1);
        }
        // Keys land on the partitions where Java's producer puts them.
        properties.set("partitioner", "murmur2_random");
        // The topic's own limit decides whether a large dead letter fits, not ours.
        properties.set("message.max.bytes", LARGEST_RECORD);
        properties.set("queue.buffering.max.kbytes", PRODUCER_QUEUE_KBYTES);
        properties.set("message.timeout.ms", user.number("linger.ms").unwrap_or(0).saturating_mul(2).max(60_000));
        // How long a send to a topic that doesn't exist takes to fail.
        properties.set("topic.metadata.propagation.max.ms", 3000);
        let properties = properties.and(user);
        if properties.is_idempotent() { properties.with_few_in_flight() } else { properties }
    }

    pub(crate) fn is_idempotent(&self) -> bool {
        self.to_config().ok().and_then(|config| config.get("enable.idempotence")).is_none_or(|value| value == "true")
    }

    /// The user's value is an upper bound, which a lower one keeps to.
    fn with_few_in_flight(mut self) -> Self {
        if self.number("max.in.flight") > Some(MOST_IDEMPOTENT_IN_FLIGHT) {
            self.set("max.in.flight", MOST_IDEMPOTENT_IN_FLIGHT);
        }
        self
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
        // A job ends only when its records are acknowledged, and the transaction waits for the job.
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
        self.with_few_in_flight()
    }

    fn for_any_client(user: &Self) -> Self {
        let mut properties = Self::default();
        properties.set("client.id", "karafka");
        // librdkafka's producers ask for missing topics to be created by default, so a broker with Kafka's defaults
        // would create a topic for a misspelt name.
        properties.set("allow.auto.create.topics", false);
        properties.set("socket.keepalive.enable", true);
        properties.set("socket.nagle.disable", true);
        let first = user
            .number("reconnect.backoff.ms")
            .unwrap_or(user.number("reconnect.backoff.max.ms").unwrap_or(100).min(100));
        properties.set("reconnect.backoff.ms", first);
        properties.set("reconnect.backoff.max.ms", first.max(2000));
        // Azure's load balancers forget a connection after four idle minutes, and tell neither end.
        properties.set("connections.max.idle.ms", 180_000);
        properties
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_client_closes_an_idle_connection_before_azure_forgets_it() {
        let user = Properties::default();
        for properties in [Properties::for_producer(&user), Properties::for_consumer("shop", 0, &user)] {
            let limit = properties.to_config().unwrap().get("connections.max.idle.ms").unwrap();
            assert!((1..240_000).contains(&limit.parse::<u32>().unwrap()));
        }
    }
}
