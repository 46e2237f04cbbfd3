//! What needs a cluster of its own. Each start costs seconds, so each test covers much.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use karafka_testing::{BrokerError, Kafka, KafkaTool};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;

use crate::clients::{TIMEOUT, config, first_offset, produce};

const PASSWORD: &str = "s3cret =[pass]";

#[test]
fn bad_plans_fail_before_java_is_needed() {
    let plans = [
        Kafka::builder().brokers(0),
        Kafka::builder().config("listeners", "PLAINTEXT://127.0.0.1:1"),
        Kafka::builder().sasl_user("ann", "s3cret,"),
    ];
    for plan in plans {
        assert!(!format!("{plan:?}").contains("s3cret"));
        let error = plan.start().unwrap_err();
        assert!(matches!(error, BrokerError::Invalid { .. }), "{error}");
        assert!(!error.to_string().contains("s3cret"));
    }
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_setting_that_kafka_refuses_is_named() {
    let plan = Kafka::builder().config("num.partitions", "many");
    let error = plan.start().unwrap_err().to_string();
    assert!(error.contains("num.partitions"), "{error}");
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_secured_broker_serves_every_listener_after_a_restart_and_leaves_nothing() {
    let plan = Kafka::builder().tls().sasl_user("ann", PASSWORD).oauth();
    let kafka = plan.start().unwrap();
    kafka.create_topic("orders", 1).unwrap();
    produce(&kafka.brokers(), "orders", 3, 10);
    kafka.commit("g", "orders", 0, 2, b"").unwrap();
    kafka.restart_broker(0).unwrap();
    assert_eq!(kafka.committed("g", "orders", 0).unwrap(), Some(2));

    let ca = kafka.ca_certificate().unwrap();
    let ca = ("ssl.ca.location", ca.to_str().unwrap());
    let tls = [("security.protocol", "ssl"), ca];
    let scram = |mechanism, password| {
        [
            ("security.protocol", "sasl_ssl"),
            ca,
            ("sasl.mechanism", mechanism),
            ("sasl.username", "ann"),
            ("sasl.password", password),
        ]
    };
    let oauth = [
        ("security.protocol", "sasl_ssl"),
        ca,
        ("sasl.mechanism", "OAUTHBEARER"),
        ("enable.sasl.oauthbearer.unsecure.jwt", "true"),
        ("sasl.oauthbearer.config", "principal=ann"),
    ];
    for (brokers, settings) in [
        (kafka.tls_brokers(), &tls[..]),
        (kafka.sasl_brokers(), &scram("SCRAM-SHA-256", PASSWORD)),
        (kafka.sasl_brokers(), &scram("SCRAM-SHA-512", PASSWORD)),
        (kafka.oauth_brokers(), &oauth),
    ] {
        assert_eq!(first_offset(&brokers.unwrap(), "orders", settings), 0);
    }
    let wrong = scram("SCRAM-SHA-256", "wrong");
    assert_refuses_login(&kafka.sasl_brokers().unwrap(), &wrong);

    let (address, folder) = (kafka.brokers(), kafka.folder().unwrap());
    drop(kafka);
    assert!(TcpStream::connect(address).is_err());
    assert!(!folder.exists());
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn three_brokers_survive_a_kill_and_move_leaders_back() {
    let kafka = Kafka::builder().brokers(3).start().unwrap();
    let (no_tls, no_fourth) = (kafka.tls_brokers(), kafka.stop_broker(3));
    assert!(matches!(no_tls, Err(BrokerError::NoListener { .. })));
    assert!(matches!(no_fourth, Err(BrokerError::Invalid { .. })));
    kafka.create_topic("orders", 3).unwrap();
    produce(&kafka.brokers(), "orders", 5, 10);

    let first = kafka.leader("orders", 0).unwrap();
    kafka.kill_broker(first).unwrap();
    await_leader(&kafka, |leader| leader != first);
    produce(&kafka.brokers(), "orders", 5, 10);
    kafka.commit("g", "orders", 0, 10, b"").unwrap();

    kafka.start_broker(first).unwrap();
    let election = ["--election-type", "preferred", "--all-topic-partitions"];
    kafka.tool(KafkaTool::LeaderElection, election).unwrap();
    await_leader(&kafka, |leader| leader == first);
    assert_eq!(kafka.end_offset("orders", 0).unwrap(), 10);
    assert_eq!(kafka.committed("g", "orders", 0).unwrap(), Some(10));
}

fn await_leader(kafka: &Kafka, is_expected: impl Fn(usize) -> bool) {
    let started = Instant::now();
    while !is_expected(kafka.leader("orders", 0).unwrap()) {
        assert!(started.elapsed() < TIMEOUT, "the leader did not move");
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn assert_refuses_login(brokers: &str, settings: &[(&str, &str)]) {
    let mut config = config(brokers, settings);
    let consumer: BaseConsumer = config.set("group.id", "intruder").create().unwrap();
    consumer.subscribe(&["orders"]).unwrap();
    let started = Instant::now();
    loop {
        assert!(started.elapsed() < TIMEOUT, "the login was not refused");
        if let Some(result) = consumer.poll(Duration::from_millis(100))
            && result.unwrap_err().rdkafka_error_code() == Some(RDKafkaErrorCode::Authentication)
        {
            return;
        }
    }
}
