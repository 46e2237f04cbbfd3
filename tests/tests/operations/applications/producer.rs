//! A producer that needs no app.

use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_core::{ErrorCode, ErrorKind, Producer};
use karafka_testing::{EmbeddedBroker, Harness};
use karafka_tests::{Fixture, Journal, Log, TIMEOUT, until, until_eq};

use super::{SECOND, TOPIC};
use crate::settings::{assert_refuses, shop};

fn producer(fixture: &Fixture) -> Producer {
    Producer::builder().brokers(fixture.kafka.brokers()).kafka("linger.ms", 300).build().unwrap()
}

fn send_unawaited(producer: &Producer, topic: &str, count: usize) {
    (0..count).for_each(|_| drop(producer.send(Record::to(topic).payload("order"))));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn flush_close_and_drop_all_deliver_what_nobody_awaited() {
    let fixture = Fixture::new(1);
    let (first, stored) = (producer(&fixture), || fixture.kafka.end_offset(&fixture.topic, 0).unwrap());
    send_unawaited(&first, &fixture.topic, 1000);
    first.flush().await.unwrap();
    assert_eq!(stored(), 1000);

    send_unawaited(&first, &fixture.topic, 1000);
    first.clone().close(TIMEOUT).await.unwrap();
    assert_eq!(stored(), 2000);
    assert_eq!(first.send(Record::to(&fixture.topic)).await.unwrap_err().code(), ErrorCode::CLOSED);

    send_unawaited(&producer(&fixture), &fixture.topic, 1000);
    until_eq("the records of a dropped producer", 3000, stored).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_flush_tells_once_of_failures_that_nobody_saw() {
    let (fixture, errors) = (Fixture::new(1), Log::default());
    let seen = errors.clone();
    let producer = Producer::builder()
        .brokers(fixture.kafka.brokers())
        .on_error(move |error| seen.push(error.kind()))
        .build()
        .unwrap();
    producer.send(Record::to("no such topic")).await.unwrap_err();
    producer.flush().await.unwrap();
    send_unawaited(&producer, &format!("{}.missing", fixture.topic), 3);
    producer.clone().flush().await.unwrap_err();
    let error = producer.flush().await.unwrap_err().to_string();
    assert!(error.contains("3 sends have failed") && error.contains(".missing"), "{error}");
    until("the report", || errors.all().contains(&ErrorKind::PRODUCER)).await;
    producer.close(TIMEOUT).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_close_without_a_broker_says_what_it_dropped() {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic(TOPIC, 1).unwrap();
    broker.set_down().unwrap();
    let producer = Producer::builder().brokers(broker.brokers()).build().unwrap();
    send_unawaited(&producer, TOPIC, 2);
    let error = producer.close(SECOND / 4).await.unwrap_err().to_string();
    assert!(error.contains("dropped 2 records"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_app_shares_it_waits_for_it_at_a_stop_and_leaves_it_open() {
    let (fixture, journal) = (Fixture::new(1), Journal::default());
    let (producer, out) = (producer(&fixture), fixture.another_topic("out", 1));
    let route = Route::each(&fixture.topic, async |_, ctx: Context| {
        ctx.producer().close(SECOND).await?;
        Err(Failure::permanent("it is bad"))
    });
    let app = fixture.app().producer(producer.clone()).observer(journal.clone());
    let running =
        app.route(route.dead_letter_queue(DeadLetterQueue::new(&out))).build().unwrap().start().await.unwrap();
    producer.send(Record::to(&fixture.topic)).await.unwrap();
    fixture.caught_up().await;
    send_unawaited(&producer, "no such topic", 1);
    until("the app to hear of it", || !journal.errors(ErrorKind::PRODUCER).is_empty()).await;

    send_unawaited(&producer, &out, 10);
    running.stop().await.unwrap();
    assert_eq!(fixture.kafka.end_offset(&out, 0).unwrap(), 11);
    producer.send(Record::to(&out)).await.unwrap();
}

#[tokio::test]
async fn a_jobs_flush_waits_for_its_own_records_and_tells_of_their_failure() {
    let flushed = Log::default();
    let route = Route::each_with(TOPIC, flushed.clone(), async |flushed: Log<bool>, message: Message, ctx: Context| {
        drop(ctx.producer().send(Record::to(message.text()?)));
        flushed.push(ctx.producer().flush().await.is_ok());
        Ok(())
    });
    let harness = Harness::new(route).await;
    harness.fail_sends_to("nowhere");
    harness.send_all(["invoices", "nowhere"].map(|topic| Record::to(TOPIC).payload(topic))).await;
    assert_eq!(flushed.all(), [true, false]);
    harness.assert_committed(0, 1);
}

#[tokio::test]
async fn the_harness_lends_a_producer_that_outlives_a_crash() {
    let forward = async |producer: Producer, message: Message, _| {
        Ok(_ = producer.send(Record::to("out").content_of(&message)).await?)
    };
    let app = move |producer: Producer| {
        App::builder("shop").producer(producer.clone()).route(Route::each_with(TOPIC, producer, forward))
    };
    let harness = Harness::builder_with(app).start().await.unwrap();
    harness.crash().await;
    harness.producer().send(Record::to(TOPIC).payload("one book")).await.unwrap();
    harness.restart().await;
    harness.assert_produced("out", ["one book"]);
}

#[test]
fn it_takes_an_apps_settings_and_refuses_what_an_app_would() {
    let settings = Settings::new()
        .set("brokers", "localhost:9092")
        .set("routes.orders.timeout", "5s")
        .set("producer_kafka.linger.ms", 7);
    let producer = Producer::builder().settings(settings.clone()).build().unwrap();
    assert!(shop().settings(settings.clone()).producer(producer.clone()).build().is_ok());
    let moved = shop().settings(settings.clone().set("brokers", "localhost:9093")).producer(producer.clone());
    assert_refuses(moved, &[("brokers", "would not reach the shared producer")]);
    assert_refuses(
        shop().producer_kafka("linger.ms", 8).producer(producer),
        &[("linger.ms\")", "would have no effect")],
    );
    for (builder, says) in [
        (Producer::builder(), "brokers: none is given"),
        (Producer::builder().settings(settings.clone().set("kafka.lingr.ms", 1)), "did you mean kafka.linger.ms?"),
        (Producer::builder().settings(settings).kafka("acks", 0), "acks"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(says), "{error}");
    }
}

#[tokio::test]
async fn a_jobs_producer_that_outlives_it_still_flushes() {
    let kept = Log::default();
    let keep = async |kept: Log<Producer>, _, ctx: Context| {
        kept.push(ctx.producer().clone());
        Ok(())
    };
    let harness = Harness::new(Route::each_with(TOPIC, kept.clone(), keep)).await;
    harness.fail_sends_to("nowhere");
    harness.send_all([Record::to(TOPIC)]).await;
    let producer = kept.all().remove(0);
    send_unawaited(&producer, "nowhere", 1);
    let (flushed, ()) = tokio::join!(producer.flush(), harness.advance(SECOND));
    assert!(flushed.is_err());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_record_that_a_shared_producer_loses_during_a_stop_fails_the_stop() {
    let fixture = Fixture::new(1);
    let (producer, route) = (producer(&fixture), Route::each(&fixture.topic, async |_, _| Ok(())));
    let running = fixture.app().producer(producer.clone()).route(route).build().unwrap().start().await.unwrap();
    fixture.caught_up().await;
    send_unawaited(&producer, &format!("{}.missing", fixture.topic), 1);
    let error = running.stop().await.unwrap_err().to_string();
    assert!(error.contains(".missing"), "{error}");
}
