//! Another implementation of the protocol, brokers that lack something, and Azure's load balancers.

use std::process::Command;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, Producer};
use karafka_pro::prelude::*;
use karafka_testing::{Kafka, Proxy};
use karafka_tests::{Fixture, Peer, eventually, fetch};

use super::Copier;
use crate::support::*;

async fn kfake(release: &[&str]) -> (Peer, Fixture) {
    let peer = Peer::start(Command::new(fetch("kfake")).args(release));
    let address = eventually("kfake's address", async || peer.output.all().pop()).await;
    (peer, Fixture::on(Kafka::connect(&address).unwrap().into(), 1))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Go; run tests/run"]
async fn kfake_serves_both_group_protocols_dead_letters_and_transactions() {
    let (_kfake, first) = kfake(&[]).await;
    for app in [Fixture::app, Fixture::app_of_kip_848] {
        let fixture = Fixture::on(first.kafka.clone(), 1);
        let (copier, letters) = (Copier::new(&fixture), fixture.another_topic("dlq", 1));
        fixture.fill(0, 100);
        let refusing = refusing_all(&copier.copies, &letters).consumer_group(format!("{}-copies", fixture.group));
        let (running, journal) =
            start(app(&fixture).route(refusing), copier.route(&fixture).transactional("shop")).await;
        fixture.caught_up().await;
        karafka_tests::until_eq("the dead letters", 100, || dead_lettered(&journal).len()).await;
        running.stop().await.unwrap();
        assert_eq!((copier.handled.all(), read(&fixture, &letters, 0).len()), (all(0..100), 100));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Go; run tests/run"]
async fn before_2_5_plain_routes_work_and_transactions_are_refused_before_any_call() {
    let (_kfake, fixture) = kfake(&["2.4"]).await;
    let copier = Copier::new(&fixture);
    let route = copier
        .route(&fixture)
        .transactional("shop")
        .dead_letter_queue(DeadLetterQueue::new(&copier.copies).max_retries(0));
    let (running, journal) = start(fixture.app(), route).await;
    let is_named = || complaints(&journal).concat().contains("transactions need Kafka 2.5 or later");
    karafka_tests::until("the refusal, before any message", is_named).await;
    fixture.fill(0, 3);
    let is_unready = async || Some(running.handle().health().await).filter(|health| !health.ready);
    assert_says(eventually("health to show it", is_unready).await.problems.concat(), &["Kafka 2.5"]);
    _ = running.stop().await;
    assert_eq!((copier.handled.len(), fixture.committed(0)), (0, None));

    // It says that a group which has never had a member doesn't exist.
    let direct = Fixture::on(fixture.kafka.clone(), 1);
    direct.fill(0, 1);
    consume_all(&direct, accepting(&direct.topic).0.assign([0])).await;

    let (running, _) = start(fixture.app(), copier.route(&fixture)).await;
    copier.has_copied_all(&fixture).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_new_group_protocol_on_an_older_broker_stops_the_app_with_the_remedy() {
    for version in ["2.8", "3.9"] {
        let fixture = Fixture::on(Kafka::builder().version(version).start().unwrap().into(), 1);
        let (running, _) = start(
            App::builder("shop").brokers(fixture.kafka.brokers()).kafka("group.protocol", "consumer"),
            accepting(&fixture.topic).0,
        )
        .await;
        assert_says(outcome(&running).await.unwrap_err(), &["group.protocol=consumer needs Kafka 4.0"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_idle_limit_keeps_a_send_off_a_connection_that_the_network_has_forgotten() {
    let fixture = Fixture::new(1);
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    proxy.forget_idle_connections(Duration::from_secs(4));
    let sends_after_a_pause = async |idle_limit: u32| {
        let producer = Producer::builder().brokers(proxy.brokers()).kafka("connections.max.idle.ms", idle_limit);
        let producer = producer.kafka("message.timeout.ms", 10_000).build().unwrap();
        producer.send(Record::to(&fixture.topic)).await.unwrap();
        tokio::time::sleep(Duration::from_secs(6)).await;
        producer.send(Record::to(&fixture.topic)).await.is_ok()
    };
    assert_eq!(tokio::join!(sends_after_a_pause(2000), sends_after_a_pause(0)), (true, false));

    let (running, journal) = start(
        fixture.app().brokers(proxy.brokers()).kafka("connections.max.idle.ms", 2000),
        accepting(&fixture.topic).0,
    )
    .await;
    for _ in 0..2 {
        fixture.caught_up().await;
        tokio::time::sleep(Duration::from_secs(6)).await;
        fixture.fill(0, 1);
    }
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert!(journal.errors(ErrorKind::CLIENT).is_empty(), "{:?}", complaints(&journal));
}
