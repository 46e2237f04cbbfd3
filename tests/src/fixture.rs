//! A topic and a group of one test's own, on real Kafka.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use karafka_core::{App, AppBuilder};
use karafka_testing::Kafka;
use rdkafka::ClientConfig;
use rdkafka::client::ClientContext;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};

use crate::wait::{TIMEOUT, until_eq};

/// The cluster that `tests/run` started, or else one for this process.
pub fn shared_kafka() -> Arc<Kafka> {
    static KAFKA: LazyLock<Arc<Kafka>> = LazyLock::new(|| Arc::new(Kafka::from_env_or_start().expect("Kafka starts")));
    Arc::clone(&KAFKA)
}

/// The release that `KARAFKA_BROKER_VERSION` names, such as `3.9`, if it is one before 4.
pub fn older_release() -> Option<String> {
    std::env::var("KARAFKA_BROKER_VERSION").ok().filter(|it| it.starts_with(['2', '3']))?.get(..3).map(str::to_owned)
}

/// A fresh topic and a fresh consumer group.
#[derive(Debug)]
pub struct Fixture {
    /// The cluster.
    pub kafka: Arc<Kafka>,
    /// The topic.
    pub topic: String,
    /// The consumer group.
    pub group: String,
    /// How many partitions the topic has.
    pub partitions: i32,
}

impl Fixture {
    /// On the shared cluster.
    pub fn new(partitions: i32) -> Self {
        Self::on(shared_kafka(), partitions)
    }

    /// On a cluster that the test may harm.
    pub fn on(kafka: Arc<Kafka>, partitions: i32) -> Self {
        let id = fastrand::u64(..);
        let topic = format!("topic-{id:x}");
        kafka.create_topic(&topic, partitions).expect("the topic is made");
        Self { kafka, topic, group: format!("group-{id:x}"), partitions }
    }

    /// Makes one more topic, and returns its name.
    pub fn another_topic(&self, suffix: &str, partitions: i32) -> String {
        let topic = format!("{}.{suffix}", self.topic);
        self.kafka.create_topic(&topic, partitions).expect("the topic is made");
        topic
    }

    /// An app in the group, which commits often and notices rebalances quickly.
    pub fn app(&self) -> AppBuilder {
        let app = App::builder(&self.group).brokers(self.kafka.brokers()).commit_interval(Duration::from_millis(50));
        app.consumer_kafka("heartbeat.interval.ms", 100)
    }

    /// Like [`app`](Self::app), in a KIP-848 group. An older broker has none, so there a test that tries each protocol
    /// repeats the classic one, with the same session.
    pub fn app_of_kip_848(&self) -> AppBuilder {
        if older_release().is_some() {
            return self.app().consumer_kafka("session.timeout.ms", 6000);
        }
        let app = App::builder(&self.group).brokers(self.kafka.brokers()).commit_interval(Duration::from_millis(50));
        app.consumer_kafka("group.protocol", "consumer")
    }

    /// Adds `count` messages to a partition. The nth has the key `key-n` and the value `n`.
    pub fn fill(&self, partition: i32, count: usize) {
        self.write(&self.topic, (0..count).map(|n| (partition, format!("key-{n}"), n.to_string())));
    }

    /// Adds `count` messages to every partition, as [`fill`](Self::fill) does.
    pub fn fill_all(&self, count: usize) {
        let messages = |partition| (0..count).map(move |n| (partition, format!("key-{n}"), n.to_string()));
        self.write(&self.topic, (0..self.partitions).flat_map(messages));
    }

    /// Writes messages, each a partition, a key and a value, and waits until the broker has them.
    pub fn write(&self, topic: &str, messages: impl IntoIterator<Item = (i32, impl AsRef<[u8]>, impl AsRef<[u8]>)>) {
        let writer = Writer::new(&self.kafka.brokers(), &[]);
        for (partition, key, value) in messages {
            writer.send(BaseRecord::to(topic).partition(partition).key(key.as_ref()).payload(value.as_ref()));
        }
        writer.flush();
    }

    /// The group's commit for a partition, as the broker has it.
    pub fn committed(&self, partition: i32) -> Option<i64> {
        self.kafka.committed(&self.group, &self.topic, partition).expect("the commit is read")
    }

    /// Waits until the group has committed the end of every partition.
    pub async fn caught_up(&self) {
        for partition in 0..self.partitions {
            let end = self.kafka.end_offset(&self.topic, partition).expect("the end is read");
            until_eq(&format!("the commit of partition {partition}"), Some(end), || self.committed(partition)).await;
        }
    }
}

#[derive(Debug, Default)]
struct Refusals(AtomicUsize);

impl ClientContext for Refusals {}

impl ProducerContext for Refusals {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.0.fetch_add(usize::from(result.is_err()), SeqCst);
    }
}

/// A producer that shares no code with the one under test.
pub struct Writer(BaseProducer<Refusals>);

impl Writer {
    /// An idempotent producer with these further properties.
    pub fn new(brokers: &str, properties: &[(&str, &str)]) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", brokers).set("enable.idempotence", "true").set("message.max.bytes", "10000000");
        config.extend(properties.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        Self(config.create_with_context(Refusals::default()).expect("the producer is made"))
    }

    /// Queues a record, waiting for room if need be.
    pub fn send(&self, mut record: BaseRecord<'_, [u8], [u8]>) {
        while let Err((error, unsent)) = self.0.send(record) {
            assert_eq!(error.rdkafka_error_code(), Some(rdkafka::types::RDKafkaErrorCode::QueueFull), "{error}");
            self.0.poll(Duration::from_millis(5));
            record = unsent;
        }
    }

    /// Takes in the acknowledgements that have come.
    pub fn poll(&self) {
        self.0.poll(Duration::ZERO);
    }

    /// Waits until the broker has acknowledged everything.
    pub fn flush(&self) {
        let deadline = std::time::Instant::now() + TIMEOUT;
        while self.0.in_flight_count() > 0 {
            assert!(std::time::Instant::now() < deadline, "the broker acknowledges in time");
            self.0.poll(Duration::from_millis(2));
        }
        assert_eq!(self.0.context().0.load(SeqCst), 0, "messages that the broker refused");
    }
}

impl std::fmt::Debug for Writer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Writer").finish_non_exhaustive()
    }
}
