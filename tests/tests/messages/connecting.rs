//! Compressed topics, and mistakes in where to connect.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind};
use karafka_tests::{Fixture, Log, Writer, until};
use rdkafka::producer::BaseRecord;

use crate::support::*;

/// How soon a mistake must be named.
const SECONDS: Duration = Duration::from_secs(10);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn every_compression_codec_is_read() {
    let (fixture, seen) = (Fixture::new(1), Log::default());
    let mut written = Vec::new();
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        let writer = Writer::new(&fixture.kafka.brokers(), &[("compression.type", codec)]);
        // librdkafka sends a batch as it is unless compression makes it smaller.
        for value in (0..50).map(|n| format!("{codec} {n} ").repeat(100)) {
            writer.send(BaseRecord::to(&fixture.topic).payload(value.as_bytes()));
            written.push(value);
        }
        writer.flush();
    }
    let route = Route::each_with(&fixture.topic, seen.clone(), |seen, message: Message, _| async move {
        seen.push(message.text()?.to_owned());
        Ok(())
    });
    consume_all(&fixture, route).await;
    assert!(seen.all() == written);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_address_without_a_broker_is_named_and_the_app_is_live_but_not_ready() {
    let (address, started) = (closed_port(), Instant::now());
    let (running, journal) = start(App::builder("shop").brokers(&address), accepting("orders").0).await;
    error_with(&journal, ErrorKind::CLIENT, &["no broker answers at", &address]).await;
    assert!(started.elapsed() < SECONDS);
    let health = running.handle().health().await;
    assert_eq!((health.live, health.ready), (true, false));
    assert_says(health.problems.concat(), &[&address]);
    running.stop().await.unwrap();
}

/// Waits until the app is not ready for a reason that has these words, and no error denies that there was an answer.
pub(crate) async fn cannot_connect(app: AppBuilder, words: &[&str]) {
    let (running, journal) = start(app, accepting("orders").0).await;
    until("a second error", || complaints(&journal).len() >= 2).await;
    let health = running.handle().health().await;
    running.stop().await.unwrap();
    assert_eq!((health.live, health.ready), (true, false));
    assert_says(health.problems.concat(), words);
    assert!(!complaints(&journal).concat().contains("no broker answers"), "{:?}", complaints(&journal));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_port_that_speaks_another_protocol_is_named_as_such() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten().take(100) {
            let mut request = [0; 4096];
            // The client may hang up at any point.
            let _ = (
                client.read(&mut request),
                client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n"),
                client.read(&mut request),
            );
        }
    });
    cannot_connect(App::builder("shop").brokers(&address), &[&address, "not Kafka's protocol"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn tls_to_a_port_without_it_is_named() {
    cannot_connect(Fixture::new(1).app().kafka("security.protocol", "SSL"), &["speaks TLS"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn dead_addresses_beside_a_good_one_keep_nothing_from_working() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 3);
    let letters = fixture.another_topic("dlq", 1);
    let brokers = [closed_port(), closed_port(), fixture.kafka.brokers(), closed_port()].join(",");
    let (running, journal) = start(fixture.app().brokers(brokers), refusing_all(&fixture.topic, &letters)).await;
    fixture.caught_up().await;
    assert!(running.handle().health().await.ready);
    running.stop().await.unwrap();
    assert_eq!(dead_lettered(&journal), all(0..3));
}

async fn names_a_misspelt_topic(fixture: &Fixture, app: AppBuilder) {
    fixture.fill(0, 3);
    let (misspelt, started) = (format!("{}.odrers", fixture.topic), Instant::now());
    let (route, handled) = accepting(&fixture.topic);
    let (running, journal) = start(app.route(route), accepting(&misspelt).0).await;
    error_with(&journal, ErrorKind::CLIENT, &[&misspelt, "check the topic's name"]).await;
    assert!(started.elapsed() < SECONDS);
    until("the other topic's messages", || handled.len() == 3).await;
    running.stop().await.unwrap();
    let errors = journal.errors(ErrorKind::CLIENT);
    assert!(errors.iter().all(|error| error.to_string().contains(&misspelt)), "{errors:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_misspelt_topic_is_named_and_the_others_flow() {
    let fixture = Fixture::new(1);
    names_a_misspelt_topic(&fixture, fixture.app()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_misspelt_topic_is_named_in_a_kip_848_group_too() {
    let fixture = Fixture::new(1);
    names_a_misspelt_topic(&fixture, fixture.app_of_kip_848()).await;
}

#[test]
fn an_unknown_property_is_named_before_anything_connects() {
    let app = App::builder("shop").brokers(closed_port()).kafka("sesion.timeout.ms", 6000);
    let error = app.route(accepting("orders").0).build().unwrap_err();
    assert_says(error, &["sesion.timeout.ms", "no such property", "did you mean session.timeout.ms?"]);
}
