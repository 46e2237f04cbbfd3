//! What `build()` refuses. None of this needs a broker.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, BuildError, Client};

use crate::support::*;

fn route(topic: &str) -> Route {
    accepting(topic).0
}

fn valid() -> AppBuilder {
    App::builder("shop").brokers(closed_port()).route(route("orders"))
}

#[track_caller]
fn assert_refuses(error: &BuildError, expected: &[&str]) {
    let mut named: Vec<_> = error.settings().iter().map(|invalid| invalid.setting()).collect();
    let mut expected = expected.to_vec();
    named.sort();
    expected.sort();
    assert_eq!(named, expected);
    assert_eq!(error.to_string().lines().count(), 1 + expected.len(), "{error}");
}

#[test]
fn an_app_reports_every_invalid_setting_together() {
    let orders = route("orders")
        .max_messages(0)
        .timeout(Duration::ZERO)
        .backoff(Backoff::exponential(Duration::from_secs(2), Duration::from_secs(1)))
        .dead_letter_queue(DeadLetterQueue::new("orders").flood_guard(FloodGuard::new().burst(0)))
        .kafka("fetch.wait.max.ms", "soon");
    let app = App::builder("").memory_budget(256).concurrency(0).commit_interval(Duration::ZERO);
    let app = app.kafka("no.such.property", 1).consumer_kafka("enable.auto.offset.store", true);
    let error = app.route(orders).route(route("new\nline")).route(route("orders")).build().unwrap_err();
    let expected = [
        "consumer group",
        "brokers",
        "memory_budget",
        "concurrency",
        "commit_interval",
        r#"kafka("no.such.property")"#,
        r#"kafka("enable.auto.offset.store")"#,
        "route",
        "route orders: max_messages",
        "route orders: timeout",
        "route orders: backoff",
        "route orders: dead_letter_queue",
        "route orders: flood_guard",
        r#"route orders: kafka("fetch.wait.max.ms")"#,
        r"route new\nline: topic",
    ];
    assert_refuses(&error, &expected);
}

#[test]
fn properties_that_would_break_a_guarantee_are_refused() {
    valid().kafka("enable.auto.commit", false).build().map(drop).unwrap();
    for (name, value) in [
        ("enable.auto.commit", "true"),
        ("enable.auto.offset.store", "true"),
        ("auto.offset.reset", "latest"),
        ("topic.auto.offset.reset", "latest"),
        ("group.id", "other"),
    ] {
        assert_says(valid().kafka(name, value).build().unwrap_err(), &[name, "cannot be set"]);
    }
    let unacknowledged = valid().producer_kafka("enable.idempotence", false).producer_kafka("acks", 0);
    assert_says(unacknowledged.build().unwrap_err(), &["acks=0"]);
}

#[test]
fn a_misspelt_property_gets_a_suggestion() {
    assert_says(valid().kafka("sasl.pasword", "").build().unwrap_err(), &["did you mean sasl.password?"]);
    assert_says(valid().kafka("send.buffer.bytes", 1).build().unwrap_err(), &["Java", "socket.send.buffer.bytes"]);
}

#[test]
fn a_number_that_librdkafka_would_misread_is_refused() {
    valid().kafka("linger.ms", 0.5).kafka("client.rack", "01").kafka("check.crcs", 1).build().map(drop).unwrap();
    for (value, read) in [("45s", "as 45"), ("45,000", "as 45"), ("010", "as 8"), ("4294967396", "as 100")] {
        assert_says(valid().kafka("fetch.wait.max.ms", value).build().unwrap_err(), &["plain number", read]);
    }
}

#[test]
fn properties_that_fail_only_together_are_found_without_a_broker() {
    let folder = tempfile::tempdir().unwrap();
    let app = valid().concurrency(0).consumer_kafka("group.protocol", "consumer");
    let app = app.consumer_kafka("session.timeout.ms", 6000).producer_kafka("security.protocol", "SSL");
    let error = app.producer_kafka("ssl.ca.location", folder.path().join("absent.pem").display()).build().unwrap_err();
    assert_refuses(&error, &["concurrency", "consumer properties", "producer properties"]);
    assert_says(error, &["session.timeout.ms", "ssl.ca.location"]);
}

#[test]
fn a_client_reports_every_invalid_setting_together() {
    let client = Client::builder(" ").topic("a b").max_messages(0).tick_interval(Duration::ZERO);
    let client = client.kafka("enable.auto.commit", true).oauth(|| async { Err("unused".into()) });
    let expected = [
        "consumer group",
        "brokers",
        "topic",
        "max_messages",
        "tick_interval",
        "oauth",
        r#"kafka("enable.auto.commit")"#,
    ];
    assert_refuses(&client.build().unwrap_err(), &expected);
}
