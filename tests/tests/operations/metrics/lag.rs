//! The lag in time, and the form of durations in a serialised status.

use karafka_core::PartitionState;
use karafka_core::prelude::*;
use karafka_testing::Harness;
use serde_json::Value;

use super::{HOUR, SECOND, TOPIC, app, orders, scripted, start};

/// In whole seconds, since each of the harness's calls takes a little time.
fn lag(harness: &Harness) -> Option<u64> {
    harness.status(0).unwrap().lag_time.map(|lag| lag.as_secs())
}

fn aged(harness: &Harness, payload: &str, seconds: u32) -> Record {
    Record::to(TOPIC).payload(payload).timestamp(harness.now() - seconds * SECOND)
}

#[tokio::test]
async fn it_is_the_age_of_the_first_message_that_is_not_done() {
    let harness = start(scripted()).await;
    assert_eq!(lag(&harness), Some(0));
    harness.send_all([aged(&harness, "ok", 500), aged(&harness, "flaky", 100), aged(&harness, "ok", 50)]).await;
    assert_eq!(lag(&harness), Some(100));
    harness.partition(0).pause().await.unwrap();
    harness.advance(HOUR).await;
    assert_eq!(lag(&harness), Some(3700));
    harness.partition(0).resume().await.unwrap();
    harness.advance(HOUR).await;
    assert_eq!(lag(&harness), Some(0));
}

#[tokio::test]
async fn a_timestamp_in_the_future_is_no_lag() {
    let harness = start(scripted()).await;
    harness.send(Record::to(TOPIC).payload("flaky").timestamp(harness.now() + HOUR)).await;
    assert_eq!(lag(&harness), Some(0));
}

#[tokio::test]
async fn it_survives_giving_the_memory_back() {
    let harness = Harness::builder(app(scripted()).memory_budget(4096)).partitions(2).start().await.unwrap();
    harness.send(aged(&harness, "flaky", 100).key(vec![0; 8192]).partition(0)).await;
    harness.send(Record::to(TOPIC).payload("ok").partition(1)).await;
    harness.set_insights(0, |figures| figures.set_end_offset(1.into())).await;
    harness.advance(60 * SECOND).await;
    assert_eq!((harness.status(0).unwrap().held_bytes, lag(&harness)), (0, Some(160)));
}

#[tokio::test]
async fn an_unmarked_message_is_not_done() {
    let mark_flushes = |message: Message, ctx: Context| async move {
        if message.text()? == "flush" {
            ctx.mark_as_consumed(&message)?;
        }
        Ok(())
    };
    let harness = start(Route::each(TOPIC, mark_flushes).manual_offsets()).await;
    for _ in 0..200 {
        harness.send(aged(&harness, "keep", 0)).await;
        harness.advance(10 * SECOND).await;
    }
    assert_eq!((harness.status(0).unwrap().unfinished, lag(&harness)), (0, Some(2000)));
    harness.send_all([aged(&harness, "flush", 9), aged(&harness, "keep", 5)]).await;
    assert_eq!(lag(&harness), Some(5));
}

#[tokio::test]
async fn what_arrives_during_a_pause_is_as_old_as_the_news_of_it() {
    let harness = start(scripted()).await;
    harness.send(aged(&harness, "ok", 10_000)).await;
    harness.partition(0).pause().await.unwrap();
    harness.advance(HOUR).await;
    harness.send_all(orders("ok")).await;
    harness.set_insights(0, |figures| figures.set_end_offset(2.into())).await;
    harness.advance(30 * SECOND).await;
    harness.set_insights(0, |figures| figures.set_end_offset(2.into())).await;
    assert_eq!(lag(&harness), Some(30));
}

#[tokio::test]
async fn it_is_unknown_after_a_seek_until_a_message_is_fetched() {
    let harness = start(scripted()).await;
    harness.send_all(orders("ok ok")).await;
    harness.partition(0).pause().await.unwrap();
    harness.partition(0).seek(0).await.unwrap();
    assert_eq!(lag(&harness), None);
}

#[tokio::test]
async fn durations_are_serialised_as_seconds() {
    let harness = start(scripted()).await;
    harness.send(aged(&harness, "flaky", 100)).await;
    harness.advance(SECOND * 5 / 2).await;
    harness.assert_state(0, PartitionState::Retrying);
    let status = serde_json::to_value(harness.status(0).unwrap()).unwrap();
    let tenths = |seconds: &Value| (seconds.as_f64().unwrap() * 10.0).round();
    let found = [&status["lag_seconds"], &status["blocker"]["age_seconds"], &status["blocker"]["next_retry_seconds"]];
    assert_eq!(found.map(tenths), [1025.0, 25.0, 35_975.0]);
    assert!(!status.to_string().contains("nanos"), "{status}");
}
