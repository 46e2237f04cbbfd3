//! Trace context without an OpenTelemetry layer.

use std::sync::{Arc, OnceLock};

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Log, until};

use super::{OUT, TOPIC, forward, forwarders, headers, parent, traced, untraced};

/// The headers of what a route sends when it is given these records.
async fn sent(route: Route, records: impl IntoIterator<Item = Record>) -> Vec<String> {
    let harness = Harness::new(route).await;
    harness.send_all(records).await;
    harness.produced(OUT).iter().map(headers).collect()
}

fn only(number: u64) -> String {
    format!("traceparent={}", parent(number))
}

#[tokio::test]
async fn a_per_message_handler_carries_each_messages_own_context_on() {
    for route in forwarders() {
        let with_state = traced(2).header("tracestate", "a=1, ,b@c=two words").header("other", "x");
        let records = [traced(1), untraced(), with_state, untraced().header("other", "x")];
        let expected = [only(1), String::new(), only(2) + " tracestate=a=1,b@c=two words", String::new()];
        assert_eq!(sent(route, records).await, expected);
    }
}

#[tokio::test]
async fn a_send_before_the_handlers_future_is_traced_too() {
    let eager = |_: Message, ctx: Context| {
        let delivery = ctx.producer().send(Record::to(OUT));
        async { Ok(delivery.await.map(drop)?) }
    };
    assert_eq!(sent(Route::each(TOPIC, eager), [traced(1)]).await, [only(1)]);
}

#[tokio::test]
async fn calls_that_interleave_keep_their_own_traces() {
    let harness = Harness::new(Route::each(TOPIC, forward).parallel_keys(ParallelKeys::unordered())).await;
    harness.send_all((1..=200).map(traced)).await;
    let produced = harness.produced(OUT);
    assert_eq!(produced.len(), 200);
    produced.iter().for_each(|sent| assert_eq!(headers(sent), only(sent.text().unwrap().parse().unwrap())));
}

#[tokio::test]
async fn a_context_that_is_kept_brings_no_old_trace() {
    let reuse = |first: Arc<OnceLock<Context>>, _: Message, ctx: Context| async move {
        first.get_or_init(|| ctx).producer().send(Record::to(OUT)).await?;
        Ok(())
    };
    let route = Route::each_with(TOPIC, Arc::default(), reuse);
    assert_eq!(sent(route, [traced(1), untraced(), traced(3)]).await, [only(1), String::new(), only(3)]);
}

#[tokio::test]
async fn a_records_own_context_wins() {
    let handler = |message: Message, ctx: Context| async move {
        let elsewhere = Message::builder(message.topic_partition().clone(), 0.into()).build();
        let record = || Record::to(OUT);
        let own = [record().header("traceparent", "mine"), record().with_headers(message.headers())];
        let copied = [own[1].clone().trace_of(&message), record().trace_of(&elsewhere)];
        ctx.producer().send_all(own.into_iter().chain(copied).chain([record()])).await?;
        Ok(())
    };
    let whole = only(1) + " tracestate=a=1";
    let found = sent(Route::each(TOPIC, handler), [traced(1).header("tracestate", "a=1")]).await;
    assert_eq!(found, ["traceparent=mine", &whole, &whole, "", &whole]);
}

#[tokio::test]
async fn a_batch_handler_names_the_message() {
    let handler = |batch: Batch, ctx: Context| async move {
        let each = batch.iter().map(|message| Record::to(OUT).trace_of(message));
        ctx.producer().send_all(each.chain([Record::to(OUT)])).await?;
        Ok(())
    };
    let found = sent(Route::batch(TOPIC, handler), [traced(1), untraced(), traced(3)]).await;
    assert_eq!(found, [only(1), String::new(), only(3), String::new()]);
}

#[tokio::test]
async fn an_invalid_traceparent_is_ignored_with_its_state() {
    let good = parent(0xab);
    let texts = [
        String::new(),
        good.to_uppercase(),
        good[..54].to_owned(),
        format!("{good}-more"),
        format!("{good}\n"),
        format!("ff{}", &good[2..]),
        format!("01{}0", &good[2..]),
        format!("00-+{}", &good[4..]),
        format!("00-é{}", &good[5..]),
        format!("00-{:032x}-{:016x}-01", 0, 1),
        format!("00-{:032x}-{:016x}-01", 1, 0),
    ];
    let values = texts.into_iter().map(String::into_bytes).chain([vec![0xff; 55]]);
    let records = values.map(|value| untraced().header("traceparent", value));
    let records =
        records.chain([untraced().null_header("traceparent")]).map(|record| record.header("tracestate", "a=1"));
    assert_eq!(sent(Route::each(TOPIC, forward), records).await, [""; 13]);
}

#[tokio::test]
async fn an_invalid_tracestate_is_dropped_alone() {
    let many = Vec::from_iter((0..33).map(|key| format!("k{key}=1"))).join(",");
    let states = [
        "",
        "no pair",
        "Upper=1",
        "_a=1",
        "@a=1",
        "a=",
        "a=b=c",
        "a=1\r\nb=2",
        &format!("a={}", "x".repeat(257)),
        &many,
    ];
    let found = sent(Route::each(TOPIC, forward), states.map(|state| traced(1).header("tracestate", state))).await;
    assert_eq!(found, vec![only(1); states.len()]);
}

#[tokio::test]
async fn a_later_version_goes_on_as_the_known_one_and_the_last_header_counts() {
    let later = untraced().header("traceparent", format!("07-{:032x}-{:016x}-ff-more", 1, 1));
    let twice = traced(9).header("traceparent", parent(2));
    assert_eq!(sent(Route::each(TOPIC, forward), [later, twice]).await, [only(1), only(2)]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_trace_crosses_two_topics_on_kafka() {
    let (fixture, seen) = (Fixture::new(1), Log::default());
    let next = fixture.another_topic("next", 1);
    let first = Route::each_with(&fixture.topic, next.clone(), |next: String, _: Message, ctx: Context| async move {
        ctx.producer().send(Record::to(next)).await?;
        Ok(())
    });
    let second = Route::each_with(&next, seen.clone(), |seen: Log<String>, message: Message, _: Context| async move {
        seen.push(headers(&message));
        Ok(())
    });
    let running = fixture.app().route(first).route(second).build().unwrap().start().await.unwrap();
    let record = Record::to(&fixture.topic).header("traceparent", parent(1)).header("tracestate", "a=1");
    running.handle().producer().send(record).await.unwrap();
    until("the second message", || !seen.is_empty()).await;
    assert_eq!(seen.all(), [only(1) + " tracestate=a=1"]);
    running.stop().await.unwrap();
}

#[tokio::test]
async fn repeated_states_are_joined_and_unknown_flags_are_not_passed_on() {
    let flagged = |flags: &str| format!("00-{:032x}-{:016x}-{flags}", 7, 7);
    let repeated = traced(1).header("tracestate", "a=1,b=2").header("tracestate", "").header("tracestate", "0c=3,a=4");
    let found = sent(Route::each(TOPIC, forward), [repeated, untraced().header("traceparent", flagged("ff"))]).await;
    assert_eq!(found, [only(1) + " tracestate=a=1,b=2,0c=3", format!("traceparent={}", flagged("03"))]);
}
