//! Forwarding messages to another topic.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use karafka_core::prelude::*;
use karafka_core::{ErrorCode, Reader};
use karafka_pro::prelude::*;
use karafka_pro::{Start, TopicIterator};
use karafka_testing::Harness;
use karafka_tests::{Fixture, Log, Writer, until};
use rdkafka::producer::BaseRecord;

use crate::support::*;

fn piping(from: &str, to: &str) -> Route {
    Route::batch_with(from, to.to_owned(), async |to: String, batch: Batch, ctx: Context| {
        ctx.pipe_all(&batch, to).await?;
        Ok(())
    })
}

fn headers(message: &Message) -> String {
    let line = |header: karafka_core::Header<'_>| {
        format!("{}={}", header.name().escape_ascii(), header.text().unwrap_or("(null)"))
    };
    Vec::from_iter(message.headers().map(line)).join(" ")
}

fn number(message: &Message, header: &str) -> i64 {
    message.header(header).and_then(|header| header.text()?.parse().ok()).unwrap()
}

#[tokio::test]
async fn a_piped_message_keeps_its_content_and_names_its_source() {
    let harness = Harness::new(piping(TOPIC, "archive")).await;
    let full = Record::to(TOPIC).key("k").payload("v").header("a", "1").null_header("b").header("a", "2");
    let records = [full.timestamp(UNIX_EPOCH + millis(1234)), Record::to(TOPIC), Record::to(TOPIC).key("").payload("")];
    let (sent, piped) = (harness.send_all(records).await, harness.produced("archive"));
    assert!(piped.iter().map(|at| (at.key(), at.payload())).eq(sent.iter().map(|at| (at.key(), at.payload()))));
    let expected = "a=1 b=(null) a=2 source_topic=orders source_partition=0 source_offset=0 source_timestamp=1234 \
        source_consumer_group=harness";
    assert_eq!(headers(&piped[0]), expected);
    assert!(harness.dead_letters().is_empty());
}

#[tokio::test]
async fn source_headers_do_not_pile_up_and_a_piped_dead_letter_is_one_no_more() {
    let refusing = Route::each(TOPIC, |_: Message, _: Context| async { Err(Failure::permanent("no")) });
    let app = app(refusing.dead_letter_queue(DeadLetterQueue::new("letters")));
    let app = app.route(piping("letters", "second")).route(piping("second", "third").consumer_group("movers"));
    let harness = Harness::builder(app).start().await.unwrap();
    harness.send(Record::to(TOPIC).header("source_system", "till")).await;
    let stamp = harness.produced("second")[0].timestamp().unwrap().duration_since(UNIX_EPOCH).unwrap().as_millis();
    let expected = format!(
        "source_system=till source_topic=second source_partition=0 source_offset=0 source_timestamp={stamp} \
        source_consumer_group=movers"
    );
    assert_eq!((headers(&harness.produced("third")[0]), harness.dead_letters().len()), (expected, 1));
}

#[tokio::test]
async fn a_payload_can_be_replaced_and_a_failed_send_is_not_committed() {
    let route = Route::each(TOPIC, |message: Message, ctx: Context| async move {
        ctx.pipe(&message, "plain").await?;
        ctx.producer().send(ctx.piped(&message, "loud").payload(message.text()?.to_uppercase())).await?;
        Ok(())
    });
    let harness = Harness::new(route.backoff(Backoff::fixed(BACKOFF))).await;
    harness.fail_sends();
    harness.send(Record::to(TOPIC).payload("hello")).await;
    harness.assert_committed(0, 0);
    harness.heal_sends();
    harness.advance(BACKOFF).await;
    harness.assert_produced("plain", ["hello"]);
    harness.assert_produced("loud", ["HELLO"]);
    assert_eq!(number(&harness.produced("loud")[0], "source_offset"), 0);
}

/// Requires that each key of each source partition, and its messages without one, went to one
/// partition in order.
#[track_caller]
fn assert_order(piped: &[Message], partitions: i64) {
    let mut last = BTreeMap::new();
    for message in piped {
        let (source, offset) = (number(message, "source_partition"), number(message, "source_offset"));
        let partition = i64::from(message.partition().get());
        let before = last.insert((source, message.key()), (partition, offset));
        assert!(before.is_none_or(|before| before.0 == partition && before.1 < offset), "{}", headers(message));
        assert!(message.key().is_some() || partition == source % partitions, "{}", headers(message));
    }
}

#[tokio::test]
async fn messages_without_a_key_stay_together() {
    let sink = Route::each("archive", |_: Message, _: Context| async { Ok(()) });
    let harness = Harness::builder(app(piping(TOPIC, "archive")).route(sink)).partitions(4).start().await.unwrap();
    harness.send_all(keyed(&"- a - b ".repeat(25))).await;
    assert_eq!(harness.produced("archive").len(), 100);
    assert_order(&harness.produced("archive"), 4);
}

async fn read_all(fixture: &Fixture, topic: &str) -> Vec<Message> {
    let reader = Reader::builder().brokers(fixture.kafka.brokers()).build().unwrap();
    let mut iterator = TopicIterator::builder(reader).topic(topic, Start::Earliest).start().await.unwrap();
    let mut messages = Vec::new();
    while let Some(message) = iterator.next().await {
        messages.push(message.unwrap());
    }
    messages
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn order_is_kept_into_topics_with_fewer_and_with_more_partitions() {
    let fixture = Fixture::new(3);
    let (fewer, more) = (fixture.another_topic("fewer", 2), fixture.another_topic("more", 7));
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    for number in 0..900_usize {
        let mut record = BaseRecord::to(&fixture.topic).partition((number % 3) as i32);
        (record.key, record.payload) =
            ([None, Some(&b""[..]), None, Some(b"a"), Some(b"b")][number % 5], [None, Some(&b""[..])][number % 2]);
        writer.send(record);
    }
    writer.flush();
    let plain = piping(&fixture.topic, &fewer).max_messages(20);
    let in_transactions = piping(&fixture.topic, &more).max_messages(100).transactional(&*fixture.group);
    let running = start(fixture.app().route(plain).route(in_transactions.consumer_group(&more))).await;
    fixture.caught_up().await;
    let committed = || fixture.kafka.committed_offsets(&more, &fixture.topic).unwrap().into_values().sum::<i64>();
    until("the transactions", || committed() == 900).await;
    running.stop().await.unwrap();

    let content = |message: &Message| (message.key().map(<[u8]>::to_vec), message.payload().map(<[u8]>::to_vec));
    let place = |message: &Message| (i64::from(message.partition().get()), message.offset().get());
    let source = |message: &Message| (number(message, "source_partition"), number(message, "source_offset"));
    let originals =
        sorted(read_all(&fixture, &fixture.topic).await.iter().map(|at| (place(at), content(at))).collect());
    for (topic, partitions) in [(fewer, 2), (more, 7)] {
        let piped = karafka_tests::eventually("every transaction's end", async || {
            Some(read_all(&fixture, &topic).await).filter(|piped| piped.len() >= 900)
        })
        .await;
        assert_order(&piped, partitions);
        assert_eq!(sorted(piped.iter().map(|at| (source(at), content(at))).collect()), originals);
    }
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn piping_without_a_key_fails_while_the_topic_is_missing_and_works_once_it_exists() {
    let (fixture, errors) = (Fixture::new(1), Log::default());
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    writer.send(BaseRecord::to(&fixture.topic).payload(&b"."[..]));
    writer.flush();
    let state = (format!("{}.late", fixture.topic), errors.clone());
    let route =
        Route::each_with(&fixture.topic, state, async |(to, errors): (String, Log<_>), message, ctx: Context| {
            ctx.pipe(&message, to).await.inspect_err(|error| errors.push(error.clone()))?;
            Ok(())
        });
    let running = start(fixture.app().route(route.backoff(Backoff::fixed(millis(200))))).await;
    until("a failed send", || !errors.is_empty()).await;
    let error = errors.all().swap_remove(0);
    let unknown = error.code() == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
    assert!(unknown && error.to_string().contains("create the topic"), "{error}");
    let late = fixture.another_topic("late", 2);
    fixture.caught_up().await;
    assert_eq!(fixture.kafka.end_offset(&late, 0).unwrap(), 1);
    running.stop().await.unwrap();
}
