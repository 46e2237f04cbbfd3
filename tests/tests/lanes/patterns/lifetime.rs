//! A found topic, from its first message to its deletion.

use karafka_core::prelude::*;
use karafka_core::{CommandError, ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::{EmbeddedBroker, Harness};
use karafka_tests::{Gate, Journal, Log, eventually, until_eq};

use super::noting;
use crate::support::{HOUR, SECOND, app, millis, ready, start};

const EVENTS: &str = r"events\..+";

fn values(topic: &str, values: &str) -> Vec<Record> {
    values.split_whitespace().map(|value| Record::to(topic).payload(value)).collect()
}

#[tokio::test]
async fn the_first_call_has_insights_though_no_statistics_have_come() {
    let seen = Log::default();
    let route = Route::each_with("events", seen.clone(), |seen, _: Message, ctx: Context| async move {
        seen.push(ctx.insights().map(|figures| (figures.committed_offset(), figures.lag())));
        Ok(())
    });
    let harness = Harness::new(route.matching(EVENTS)).await;
    harness.create_topic("events.a").await;
    harness.revoke(0).await;
    harness.send_all(values("events.a", "1 2 3")).await;
    harness.reassign().await;
    assert_eq!(seen.all()[0], Some((Some(0.into()), Some(3))));
}

#[tokio::test]
async fn a_found_topic_has_dead_letters_commits_and_an_operators_commands() {
    let seen = Log::default();
    let queue = DeadLetterQueue::new("events.dlq");
    let harness = Harness::new(noting("events", &seen).matching(EVENTS).dead_letter_queue(queue)).await;
    harness.create_topic("events.a").await;
    harness.send_all(values("events.a", "1 bad")).await;
    harness.assert_dead_lettered(("events.a", 0), [1]);

    harness.partition(("events.a", 0)).pause().await.unwrap();
    harness.send_all(values("events.a", "2")).await;
    harness.assert_state(("events.a", 0), PartitionState::Paused);
    harness.assert_committed(("events.a", 0), 2);
    harness.restart().await;
    harness.assert_committed(("events.a", 0), 3);
    assert_eq!(seen.all(), ["events events.a 1", "events events.a bad", "events events.a 2"]);
}

#[tokio::test]
async fn a_deleted_topic_takes_its_jobs_and_insights_with_it_and_leaves_the_others_alone() {
    let (gate, contexts) = (Gate::default(), Log::default());
    let state = (gate.clone(), contexts.clone());
    let route = Route::each_with("events", state, |(gate, contexts), _: Message, ctx: Context| async move {
        contexts.push(ctx);
        gate.pass().await;
        Ok(())
    });
    let harness = Harness::new(route.matching(EVENTS)).await;
    for topic in ["events.gone", "events.kept"] {
        harness.create_topic(topic).await;
        harness.send_all(values(topic, "1")).await;
    }
    let commands = harness.partition(("events.gone", 0));
    harness.delete_topic("events.gone").await;
    assert_eq!(gate.waiting(), 1);
    assert_eq!(contexts.pick(|ctx| Some(ctx.insights().is_some())), [false, true]);
    assert!(matches!(commands.pause().await, Err(CommandError::NotOwner(_))));

    gate.open();
    harness.advance(HOUR).await;
    harness.assert_committed(("events.kept", 0), 1);
    harness.stop().await.unwrap();
    let errors = harness.errors();
    let is_the_cancelled_job = errors[0].kind() == ErrorKind::ABANDONED && errors[0].to_string().contains("is deleted");
    assert!(errors.len() == 1 && is_the_cancelled_job && contexts.len() == 2, "{errors:?}");
}

#[tokio::test]
async fn a_topic_that_is_made_again_is_read_from_its_start() {
    let seen = Log::default();
    let harness = Harness::new(noting("events", &seen).matching(EVENTS)).await;
    for messages in ["old", "new newer"] {
        harness.create_topic("events.a").await;
        harness.send_all(values("events.a", messages)).await;
        harness.delete_topic("events.a").await;
        harness.advance(SECOND).await;
    }
    assert_eq!(seen.all(), ["events events.a old", "events events.a new", "events events.a newer"]);
    assert!(harness.errors().is_empty(), "{:?}", harness.errors());
}

#[tokio::test]
async fn an_app_with_no_topic_is_ready_again_after_an_outage_and_goes_on_looking() {
    let (broker, journal) = (EmbeddedBroker::start().unwrap(), Journal::default());
    let route = noting("events", &Log::default()).matching(EVENTS).discovery_interval(millis(100));
    // Without statistics, only the search for topics can show that the broker is back.
    let running = start(app(route).brokers(broker.brokers()).statistics_interval(HOUR).observer(journal.clone())).await;
    ready(&running.handle()).await;
    broker.set_down().unwrap();
    eventually("the outage is noticed", async || (!running.handle().health().await.ready).then_some(())).await;
    broker.set_up().unwrap();
    ready(&running.handle()).await;

    broker.create_topic("events.a", 1).unwrap();
    until_eq("the assignment", vec![TopicPartition::new("events.a", 0)], || journal.assignment()).await;
    running.stop().await.unwrap();
}
