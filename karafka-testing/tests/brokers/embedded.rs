use std::net::TcpStream;
use std::time::{Duration, Instant};

use karafka_testing::{BrokerError, EmbeddedBroker, Kafka};

use crate::clients::{commit, first_offset, produce};

fn with_orders(count: usize, size: usize) -> EmbeddedBroker {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("orders", 2).unwrap();
    produce(&broker.brokers(), "orders", count, size);
    broker
}

#[test]
fn both_brokers_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<EmbeddedBroker>();
    shareable::<Kafka>();
}

#[tokio::test]
async fn offsets_can_be_read_inside_a_runtime() {
    let broker = with_orders(5, 10);
    assert_eq!(broker.end_offset("orders", 0).unwrap(), 5);
    assert_eq!(broker.committed("g", "orders", 0).unwrap(), None);
    commit(&broker.brokers(), "g", "orders", 3).unwrap();
    assert_eq!(broker.committed("g", "orders", 0).unwrap(), Some(3));
    broker.stop().unwrap();
}

#[test]
fn groups_of_both_protocols_form() {
    let broker = with_orders(1, 10);
    for protocol in ["classic", "consumer"] {
        let settings = [("group.protocol", protocol)];
        assert_eq!(first_offset(&broker.brokers(), "orders", &settings), 0);
    }
}

#[test]
fn an_outage_keeps_the_messages() {
    let broker = with_orders(5, 10);
    broker.set_down().unwrap();
    assert!(TcpStream::connect(broker.brokers()).is_err());
    broker.check().unwrap();
    broker.set_up().unwrap();
    assert_eq!(broker.end_offset("orders", 0).unwrap(), 5);
}

#[test]
fn latency_delays_answers() {
    let broker = with_orders(1, 10);
    broker.end_offset("orders", 0).unwrap();
    broker.set_latency(Duration::from_millis(200)).unwrap();
    let started = Instant::now();
    broker.end_offset("orders", 0).unwrap();
    assert!(started.elapsed() >= Duration::from_millis(200));
}

#[test]
fn exactly_the_next_commits_are_rejected() {
    let broker = with_orders(5, 10);
    let accepted = |offset| commit(&broker.brokers(), "g", "orders", offset).is_ok();
    broker.reject_next_commits(2).unwrap();
    assert_eq!([1, 2, 3].map(accepted), [false, false, true]);
    broker.reject_next_commits(9).unwrap();
    broker.reject_next_commits(0).unwrap();
    assert!(accepted(4));
}

#[test]
fn a_partition_under_the_cap_passes_the_check() {
    with_orders(40, 100_000).stop().unwrap();
}

#[test]
fn lost_messages_fail_every_reading_even_in_an_outage() {
    let broker = with_orders(80, 100_000);
    assert!(broker.end_offset("orders", 0).is_err());
    assert!(broker.committed("g", "orders", 0).is_err());
    broker.set_down().unwrap();
    let error = broker.stop().unwrap_err();
    assert!(
        matches!(&error, BrokerError::MessagesLost { topic, partition: 0, lost: 1.., .. } if topic == "orders"),
        "{error}"
    );
}

#[test]
#[should_panic(expected = "keeps only 5 MiB")]
fn lost_messages_panic_on_drop_if_nobody_asked() {
    with_orders(80, 100_000);
}

#[test]
fn bad_arguments_are_errors() {
    let broker = with_orders(0, 0);
    let invalid = [
        broker.create_topic("a\0b", 1),
        broker.create_topic(&"x".repeat(600), 1),
        broker.create_topic("empty", 0),
        broker.committed("", "orders", 0).map(drop),
        broker.committed("g", "orders", -1).map(drop),
        broker.reject_next_commits(usize::MAX),
    ];
    for result in invalid {
        assert!(matches!(result, Err(BrokerError::Invalid { .. })));
    }
    for (topic, partition) in [("missing", 0), ("orders", 2)] {
        let result = broker.end_offset(topic, partition);
        assert!(matches!(result, Err(BrokerError::NotFound { .. })));
    }
    let error = broker.create_topic("orders", 1).unwrap_err().to_string();
    assert!(error.contains("already exists"), "{error}");
}
