//! Sound records near a limit on size: a topic's `max.message.bytes`, or librdkafka's own.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind};
use karafka_pro::prelude::*;
use karafka_testing::{Kafka, KafkaTool};
use karafka_tests::{Fixture, Journal, Writer, until};
use rdkafka::message::Message as _;
use rdkafka::producer::BaseRecord;

use crate::support::*;

/// About 1.8 MB, which any codec packs into less than the default limit.
fn large_json() -> Vec<u8> {
    let rows: Vec<_> = (0..40_000).map(|n| format!(r#"{{"sku":{n},"state":"in stock","site":"north"}}"#)).collect();
    rows.join(",").into_bytes()
}

/// 1.5 MB with repeats that are too far apart for any codec but zstd.
fn only_for_zstd() -> Vec<u8> {
    noise(100_000).repeat(15)
}

fn limited(fixture: &Fixture, limit: usize) -> String {
    let topic = format!("{}.limited-{limit}", fixture.topic);
    fixture.kafka.create_topic_with(&topic, 1, &[("max.message.bytes", &limit.to_string())]).unwrap();
    topic
}

/// Runs until all is committed, and fails at the first error of a handler.
async fn run_cleanly(fixture: &Fixture, app: AppBuilder, route: Route) -> Journal {
    let (running, journal) = start(app, route.backoff(quickly())).await;
    let end = fixture.kafka.end_offset(&fixture.topic, 0).ok();
    until("the commit", || fixture.committed(0) == end || !journal.errors(ErrorKind::HANDLER).is_empty()).await;
    running.stop().await.unwrap();
    assert!(journal.errors(ErrorKind::HANDLER).is_empty(), "{:#?}", complaints(&journal));
    journal
}

/// Sends these values for each message, with their numbers as keys.
fn sending(fixture: &Fixture, out: &str, values: &[Vec<u8>]) -> Route {
    let record = |(number, value): (usize, &Vec<u8>)| Record::to(out).key(number.to_string()).payload(&value[..]);
    let records: Vec<_> = values.iter().enumerate().map(record).collect();
    Route::each_with(&fixture.topic, records, async |records: Vec<Record>, _, ctx: Context| {
        ctx.producer().send_all(records).await?;
        Ok(())
    })
}

/// Requires each value once, in order, and nothing else but a transaction's marker.
#[track_caller]
fn assert_holds(fixture: &Fixture, topic: &str, values: &[Vec<u8>]) {
    fixture.write(topic, [(0, "end", "")]);
    let found = read(fixture, topic, 0);
    assert_eq!(found.len(), values.len() + 1, "records in {topic}");
    assert!(found.iter().zip(values).all(|(record, value)| record.payload() == Some(value)), "order in {topic}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn small_records_reach_a_topic_with_a_low_limit_once_and_in_order() {
    for transactional in [false, true] {
        for (limit, size) in [(262_144, 2048), (3000, 700), (300, 20)] {
            let fixture = Fixture::new(1);
            fixture.fill(0, 1);
            let (out, values) = (limited(&fixture, limit), Vec::from_iter((0..300).map(|_| noise(size))));
            let route = sending(&fixture, &out, &values);
            run_cleanly(&fixture, fixture.app(), if transactional { route.transactional("test") } else { route }).await;
            assert_holds(&fixture, &out, &values);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_limit_that_is_lowered_while_the_app_runs_is_learnt_from_the_first_refusal() {
    let fixture = Fixture::new(1);
    let out = limited(&fixture, 2_000_000);
    let app = fixture.app().route(accepting(&fixture.topic).0).build().unwrap();
    let (admin, running) = (app.admin(), app.start().await.unwrap());
    let producer = running.handle().producer().clone();
    let burst = || producer.send_all((0..300).map(|_| Record::to(&out).payload(noise(2048))));
    burst().await.unwrap();
    admin
        .alter_topic_configs(&out, &[karafka_core::admin::ConfigChange::set("max.message.bytes", 10_000)])
        .await
        .unwrap();
    let _ = burst().await;
    burst().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn without_the_right_to_read_configs_small_and_large_records_still_arrive() {
    let kafka = Kafka::builder().acls().config("super.users", "");
    let kafka = Arc::new(kafka.config("allow.everyone.if.no.acl.found", "true").start().unwrap());
    let fixtures = [(); 3].map(|()| Fixture::on(Arc::clone(&kafka), 1));
    let outs = [(0, 262_144), (1, 262_144), (2, 3000)].map(|(at, limit)| limited(&fixtures[at], limit));
    let topics = outs.iter().flat_map(|topic| ["--topic", topic]);
    let acl = ["--add", "--allow-principal", "User:ANONYMOUS", "--operation", "Write", "--operation", "Read"];
    kafka.tool(KafkaTool::Acls, acl.into_iter().chain(topics)).unwrap();
    let admin = fixtures[0].app().route(accepting("orders").0).build().unwrap().admin();
    karafka_tests::eventually("the ACL", async || admin.topic_configs(&outs[2]).await.err()).await;

    let small = || (0..300).map(|_| noise(2048));
    let values = Vec::from_iter(small().chain([vec![7; 400_000], noise(200_000)]).chain(small()));
    fixtures.iter().for_each(|fixture| fixture.fill(0, 1));
    run_cleanly(&fixtures[0], fixtures[0].app(), sending(&fixtures[0], &outs[0], &values)).await;
    assert_holds(&fixtures[0], &outs[0], &values);

    let values = Vec::from_iter(small());
    run_cleanly(&fixtures[1], fixtures[1].app(), sending(&fixtures[1], &outs[1], &values).transactional("test")).await;
    assert_holds(&fixtures[1], &outs[1], &values);

    // A limit below what the producer then assumes costs a few attempts.
    consume_all(&fixtures[2], sending(&fixtures[2], &outs[2], &values).backoff(quickly())).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_record_that_fits_only_compressed_keeps_its_place_among_others() {
    for codec in ["none", "lz4"] {
        let fixture = Fixture::new(1);
        fixture.fill(0, 1);
        let out = fixture.another_topic("out", 1);
        let values = [noise(10), large_json(), noise(10), only_for_zstd(), noise(10)];
        let app = fixture.app().producer_kafka("compression.type", codec);
        run_cleanly(&fixture, app, sending(&fixture, &out, &values)).await;
        assert_holds(&fixture, &out, &values);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_message_that_fit_only_compressed_fits_a_dead_letter_topic_with_the_same_limit() {
    let sources =
        [("gzip", b"small".to_vec()), ("gzip", large_json()), ("zstd", only_for_zstd()), ("zstd", vec![0; 70 << 20])];
    for transactional in [false, true] {
        let fixture = Fixture::new(1);
        for (codec, value) in &sources {
            let properties = [("compression.type", *codec), ("message.max.bytes", "100000000")];
            let writer = Writer::new(&fixture.kafka.brokers(), &properties);
            writer.send(BaseRecord::to(&fixture.topic).payload(&value[..]));
            writer.flush();
        }
        let letters = fixture.another_topic("dlq", 1);
        let route = refusing_all(&fixture.topic, &letters);
        let (running, journal) =
            start(fixture.app(), if transactional { route.transactional("test") } else { route }).await;
        let refusals = || journal.errors(ErrorKind::DEAD_LETTER).len();
        until("all letters", || dead_lettered(&journal).len() == sources.len() || refusals() > 5).await;
        running.stop().await.unwrap();
        assert!(refusals() <= if transactional { 5 } else { 0 }, "{:#?}", complaints(&journal));
        assert_holds(&fixture, &letters, &sources.clone().map(|(_, value)| value));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_zstd_batch_that_unpacks_to_almost_100_megabytes_is_read() {
    // The broker packs the batch again, and Java's frames don't say how large they unpack.
    let fixture = topic_with(&[("compression.type", "zstd")]);
    let one_batch = [("linger.ms", "60000"), ("batch.num.messages", "980"), ("batch.size", "99000000")];
    let properties = [&one_batch[..], &[("compression.type", "gzip"), ("message.max.bytes", "99000000")]].concat();
    let (writer, value) = (Writer::new(&fixture.kafka.brokers(), &properties), "0.0,".repeat(25_000));
    (0..980).for_each(|_| writer.send(BaseRecord::to(&fixture.topic).payload(value.as_bytes())));
    writer.flush();
    let (route, handled) = accepting(&fixture.topic);
    let (running, journal) = start(fixture.app().shutdown_timeout(Duration::from_secs(60)), route).await;
    until("the batch", || handled.len() == 980 || !journal.errors(ErrorKind::STUCK).is_empty()).await;
    assert_eq!(handled.len(), 980, "{:#?}", complaints(&journal));
    running.stop().await.unwrap();
}
