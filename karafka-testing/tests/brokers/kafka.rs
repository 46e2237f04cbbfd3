//! What works on any cluster. These tests share one.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use karafka_testing::{BrokerError, Kafka, KafkaTool};
use rdkafka::producer::{BaseProducer, Producer};

use crate::clients::{TIMEOUT, config, first_offset, produce, send, unique};

static KAFKA: LazyLock<Kafka> = LazyLock::new(|| Kafka::from_env_or_start().unwrap_or_else(|error| panic!("{error}")));

fn topic_with_messages(count: usize) -> String {
    let topic = unique("orders");
    KAFKA.create_topic(&topic, 2).unwrap();
    produce(&KAFKA.brokers(), &topic, count, 10);
    topic
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_topic_can_be_grown_trimmed_and_recreated_inside_a_runtime() {
    let topic = topic_with_messages(10);
    let missing = KAFKA.end_offset(&topic, 2);
    assert!(matches!(missing, Err(BrokerError::NotFound { .. })));
    KAFKA.add_partitions(&topic, 3).unwrap();
    assert_eq!(KAFKA.end_offset(&topic, 2).unwrap(), 0);

    KAFKA.delete_records(&topic, 0, 4).unwrap();
    assert_eq!(first_offset(&KAFKA.brokers(), &topic, &[]), 4);
    assert!(KAFKA.delete_records(&topic, 0, 11).is_err());

    assert!(KAFKA.create_topic(&topic, 1).is_err());
    KAFKA.delete_topic(&topic).unwrap();
    let small = [("max.message.bytes", "1000")];
    KAFKA.create_topic_with(&topic, 1, &small).unwrap();
    produce(&KAFKA.brokers(), &topic, 1, 2000);
    produce(&KAFKA.brokers(), &topic, 1, 10);
    assert_eq!(KAFKA.end_offset(&topic, 0).unwrap(), 1);
}

/// A broker that refused would hide clients that create topics by accident.
#[test]
#[ignore = "needs Java; run tests/run"]
fn a_client_that_allows_it_creates_a_missing_topic_and_our_questions_do_not() {
    let (written, asked_for) = (unique("written"), unique("asked-for"));
    assert!(matches!(KAFKA.end_offset(&asked_for, 0), Err(BrokerError::NotFound { .. })));
    let impatient = [("topic.metadata.propagation.max.ms", "10000")];
    send(&config(&KAFKA.brokers(), &impatient).create().unwrap(), &written, 1, 10);
    assert_eq!(KAFKA.end_offset(&written, 0).unwrap(), 1);
    assert!(matches!(KAFKA.end_offset(&asked_for, 0), Err(BrokerError::NotFound { .. })));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn commits_are_seen_by_us_and_by_kafkas_tool() {
    let (topic, group) = (topic_with_messages(10), unique("two words"));
    assert_eq!(KAFKA.committed(&group, &topic, 0).unwrap(), None);

    KAFKA.commit(&group, &topic, 0, 7, b"a\0b").unwrap();
    let commit = KAFKA.committed_with_metadata(&group, &topic, 0).unwrap();
    assert_eq!(commit.unwrap().metadata, b"a\0b");
    let offsets = KAFKA.committed_offsets(&group, &topic).unwrap();
    assert_eq!(offsets, BTreeMap::from([(0, 7)]));

    KAFKA.commit(&group, &topic, 1, 0, b"\xff").unwrap();
    let commit = KAFKA.committed_with_metadata(&group, &topic, 1).unwrap();
    assert_eq!(commit.unwrap().metadata, "\u{fffd}".as_bytes());

    let description = KAFKA.describe_group(&group).unwrap();
    let row = description.partition(&topic, 0).unwrap();
    assert_eq!((row.offset, row.log_end), (Some(7), Some(10)));
    assert_eq!(description.total_lag(), Some(3));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_tools_failure_shows_what_it_printed() {
    let error = KAFKA.describe_group(&unique("nobody")).unwrap_err();
    assert!(["not found", "does not exist"].iter().any(|words| error.to_string().contains(words)), "{error}");
    let error = KAFKA.tool(KafkaTool::Topics, ["--nonsense"]).unwrap_err();
    assert!(error.to_string().contains("kafka-topics failed"), "{error}");
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn transactions_and_short_sessions_work() {
    let topic = topic_with_messages(0);
    let producer: BaseProducer = config(&KAFKA.brokers(), &[("transactional.id", &topic)]).create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    producer.begin_transaction().unwrap();
    send(&producer, &topic, 10, 10);
    producer.abort_transaction(TIMEOUT).unwrap();
    producer.begin_transaction().unwrap();
    send(&producer, &topic, 1, 10);
    producer.commit_transaction(TIMEOUT).unwrap();

    let classic = [("session.timeout.ms", "1500"), ("heartbeat.interval.ms", "100")];
    let is_older = std::env::var("KARAFKA_BROKER_VERSION").is_ok_and(|version| version.starts_with(['2', '3']));
    for settings in [&classic[..], &[("group.protocol", "consumer")]].into_iter().take(if is_older { 1 } else { 2 }) {
        assert_eq!(first_offset(&KAFKA.brokers(), &topic, settings), 11);
    }
    assert_eq!(KAFKA.end_offset(&topic, 0).unwrap(), 13);
}
