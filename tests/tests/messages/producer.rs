//! The app's producer.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorCode, ErrorKind, Producer, Running};
use karafka_pro::prelude::*;
use karafka_testing::Kafka;
use karafka_tests::{Fixture, Journal, eventually};
use rdkafka::message::Message as _;

use crate::support::*;

async fn producer_of(fixture: &Fixture, app: AppBuilder) -> (Running, Producer) {
    let (running, _) = start(app, accepting(&fixture.topic).0).await;
    let producer = running.handle().producer().clone();
    (running, producer)
}

/// `Utils.murmur2` of Kafka's Java client.
fn murmur2(key: &[u8]) -> u32 {
    const M: u32 = 0x5bd1_e995;
    let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
    let mut hash = 0x9747_b28c ^ key.len() as u32;
    for chunk in key.chunks(4) {
        let mixed = word(chunk).wrapping_mul(M);
        hash = match chunk.len() {
            4 => hash.wrapping_mul(M) ^ (mixed ^ mixed >> 24).wrapping_mul(M),
            _ => (hash ^ word(chunk)).wrapping_mul(M),
        };
    }
    hash = (hash ^ hash >> 13).wrapping_mul(M);
    hash ^ hash >> 15
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn keys_land_where_javas_producer_puts_them() {
    // Values of the Java function, which vouch for the copy above.
    assert_eq!([&b"21"[..], b"foobar", b"abc"].map(|key| murmur2(key) as i32), [-973932308, -790332482, 479470107]);
    let fixture = Fixture::new(7);
    let (_running, producer) = producer_of(&fixture, fixture.app()).await;
    let mut random = fastrand::Rng::with_seed(1);
    let keys = (0..100).map(|length| (0..length).map(|_| random.u8(..)).collect::<Vec<_>>());
    let sent: Vec<_> = keys.map(|key| (murmur2(&key), producer.send(Record::to(&fixture.topic).key(key)))).collect();
    for (hash, delivery) in sent {
        assert_eq!(delivery.await.unwrap().partition(), ((hash & 0x7fff_ffff) % 7) as i32);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_record_arrives_as_it_was_made_with_null_and_empty_apart() {
    let fixture = Fixture::new(2);
    let (_running, producer) = producer_of(&fixture, fixture.app()).await;
    for (key, payload) in NULL_AND_EMPTY {
        let record = key.into_iter().fold(Record::to(&fixture.topic).partition(0), Record::key);
        producer.send(payload.into_iter().fold(record, Record::payload)).await.unwrap();
    }
    assert_eq!(contents(&read(&fixture, &fixture.topic, 0)), NULL_AND_EMPTY);

    let record = Record::to(&fixture.topic).partition(1).header("a", "1").header("b", "").header("a", "2");
    let record = record.timestamp(SystemTime::UNIX_EPOCH + Duration::from_millis(1234)).json(&[1, 2]).unwrap();
    let delivered = producer.send(record).await.unwrap();
    assert_eq!((delivered.partition().get(), delivered.offset().get()), (1, 0));
    let message = read(&fixture, &fixture.topic, 1).remove(0);
    assert_eq!((message.payload(), message.timestamp().to_millis()), (Some(&b"[1,2]"[..]), Some(1234)));
    assert_eq!(header_lines(&message), ["a=1", "b=", "a=2"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn sends_keep_their_order_through_a_full_queue() {
    let fixture = Fixture::new(1);
    let (_running, producer) =
        producer_of(&fixture, fixture.app().producer_kafka("queue.buffering.max.messages", 20)).await;
    let sent: Vec<_> = (0..1000).map(|_| producer.send(Record::to(&fixture.topic))).collect();
    for (offset, delivery) in (0..).zip(sent) {
        assert_eq!(delivery.await.unwrap().offset(), offset);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_refused_record_says_why_and_harms_no_other() {
    let fixture = Fixture::new(1);
    let (_running, producer) =
        producer_of(&fixture, fixture.app().producer_kafka("queue.buffering.max.kbytes", 4096)).await;
    let to_topic = || Record::to(&fixture.topic);
    let refused = [
        (Record::to("no spaces"), "ASCII letters"),
        (Record::to("nul\0"), "ASCII letters"),
        (Record::to("x".repeat(600)), "at most 249"),
        (to_topic().partition(-1), "no partition -1"),
        (to_topic().partition(9), "the topic has no such partition"),
        (to_topic().payload(noise(2 << 20)), "max.message.bytes"),
        (to_topic().payload(vec![0; 5 << 20]), "queue.buffering.max.kbytes"),
    ];
    for (offset, (record, why)) in (0..).zip(refused) {
        let (bad, good) = (producer.send(record), producer.send(to_topic()));
        assert_says(bad.await.unwrap_err(), &["cannot send to topic", why]);
        assert_eq!(good.await.unwrap().offset(), offset);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_missing_topic_or_partition_is_found_once_it_is_made() {
    let fixture = Fixture::new(1);
    let (_running, producer) = producer_of(&fixture, fixture.app()).await;
    let later = format!("{}.later", fixture.topic);
    assert_says(producer.send(Record::to(&later)).await.unwrap_err(), &[&later, "create the topic"]);
    fixture.another_topic("later", 1);
    eventually("a send to the new topic", async || producer.send(Record::to(&later)).await.ok()).await;

    let to_second = || producer.send(Record::to(&later).partition(1));
    to_second().await.unwrap_err();
    fixture.kafka.add_partitions(&later, 2).unwrap();
    eventually("a send to the new partition", async || to_second().await.ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stop_flushes_what_was_sent_and_refuses_more() {
    let fixture = Fixture::new(1);
    let (running, producer) = producer_of(&fixture, fixture.app()).await;
    let pending = producer.send(Record::to(&fixture.topic));
    running.stop().await.unwrap();
    assert_eq!(pending.wait().unwrap().offset(), 0);
    assert_eq!(producer.send(Record::to(&fixture.topic)).await.unwrap_err().code(), ErrorCode::CLOSED);
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_broker_a_send_times_out_and_the_address_is_named() {
    let address = closed_port();
    let app = App::builder("shop").brokers(&address).producer_kafka("message.timeout.ms", 300);
    let (running, journal) = start(app, accepting("orders").0).await;
    let error = running.handle().producer().send(Record::to("invoices")).await.unwrap_err();
    assert_says(&error, &["invoices", "message.timeout.ms"]);
    assert_eq!(error.code(), ErrorCode::TIMED_OUT);
    error_with(&journal, ErrorKind::PRODUCER, &["no broker answers at", &address]).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn no_client_makes_a_broker_create_a_missing_topic() {
    let kafka = Kafka::builder().config("auto.create.topics.enable", "true").start().unwrap();
    let fixture = Fixture::on(Arc::new(kafka), 1);
    fixture.fill(0, 1);
    let in_transactions = refusing_all(&fixture.topic, "typo.transactional").transactional("test");
    let app = fixture.app().route(in_transactions.consumer_group("other")).route(accepting("typo.consumed").0);
    let journal = Journal::default();
    let app = app.route(refusing_all(&fixture.topic, "typo.dlq")).observer(journal.clone()).build().unwrap();
    let (admin, running) = (app.admin(), app.start().await.unwrap());

    let producer = running.handle().producer().clone();
    producer.send(Record::to("typo.sent")).await.unwrap_err();
    producer.send(Record::to("typo.piped").affinity(1)).await.unwrap_err();
    admin.topic_configs("typo.admin").await.unwrap_err();
    error_with(&journal, ErrorKind::DEAD_LETTER, &["typo.dlq", "create the topic"]).await;
    error_with(&journal, ErrorKind::DEAD_LETTER, &["typo.transactional"]).await;
    running.stop().await.unwrap();
    let topics = admin.topics().await.unwrap();
    assert!(!topics.iter().any(|topic| topic.starts_with("typo")), "{topics:?}");
}
