//! Direct assignment on real Kafka.

use karafka_core::prelude::*;
use karafka_core::{CommandError, ErrorEvent, ErrorKind, Handle};
use karafka_pro::prelude::*;
use karafka_tests::{Entry, Fixture, Journal, Log, eventually, until, until_eq};

use super::noting;
use crate::support::{millis, ready, sorted, start};

async fn unready(handle: &Handle, words: &str) {
    eventually(words, async || {
        let health = handle.health().await;
        (health.live && !health.ready && health.problems.concat().contains(words)).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn processes_share_a_groups_commits_without_joining_it_or_disturbing_each_other() {
    let (fixture, journal, seen, others) = (Fixture::new(3), Journal::default(), Log::default(), Log::default());
    let queue = fixture.another_topic("dlq", 1);
    let route = noting(&fixture.topic, &seen).assign([0, 2]).dead_letter_queue(DeadLetterQueue::new(&queue));
    let app = fixture.app().route(route.backoff(Backoff::fixed(millis(10)))).observer(journal.clone());
    fixture.write(&fixture.topic, [(0, "key", "flaky"), (1, "key", "good"), (2, "key", "bad")]);
    let running = start(app.clone()).await;
    ready(&running.handle()).await;
    let refusal = running.handle().partition(&fixture.topic, 1).pause().await;
    assert!(matches!(refusal, Err(CommandError::NotOwner(_))), "{refusal:?}");

    // What the app's settings say about membership doesn't apply to it.
    let other = start(fixture.app_of_kip_848().route(noting(&fixture.topic, &others).assign([1]))).await;
    fixture.caught_up().await;
    assert_eq!(app.clone().build().unwrap().admin().members(&fixture.group).await.unwrap(), []);
    other.stop().await.unwrap();
    assert_eq!(journal.pick(|entry| matches!(entry, Entry::Revoked { .. }).then_some(())).len(), 0);
    running.stop().await.unwrap();

    fixture.fill(2, 1);
    let running = start(app).await;
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!((sorted(seen.all()), others.all()), (vec![(0, 0), (0, 0), (2, 0), (2, 1)], vec![(1, 0)]));
    assert_eq!(fixture.kafka.end_offset(&queue, 0).unwrap(), 1);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_missing_partition_is_an_error_and_keeps_the_app_unready_until_it_is_added() {
    let (fixture, journal, seen) = (Fixture::new(1), Journal::default(), Log::default());
    let route = noting(&fixture.topic, &seen).assign([0, 1]).discovery_interval(millis(100));
    fixture.fill(0, 1);
    let running = start(fixture.app().route(route).observer(journal.clone())).await;
    unready(&running.handle(), "cannot assign partition 1").await;
    fixture.caught_up().await;

    fixture.kafka.add_partitions(&fixture.topic, 2).unwrap();
    fixture.fill(1, 1);
    until_eq("the messages", vec![(0, 0), (1, 0)], || seen.all()).await;
    ready(&running.handle()).await;
    running.stop().await.unwrap();
    assert_eq!((journal.errors(ErrorKind::CLIENT).len(), fixture.committed(1)), (1, Some(1)));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn all_partitions_follows_a_topic_that_is_made_grown_deleted_and_made_again() {
    let (fixture, seen) = (Fixture::new(1), Log::default());
    let topic = format!("{}.late", fixture.topic);
    let running = start(fixture.app().route(noting(&topic, &seen).assign_all().discovery_interval(millis(100)))).await;
    unready(&running.handle(), "it was not found").await;

    fixture.another_topic("late", 1);
    ready(&running.handle()).await;
    fixture.kafka.add_partitions(&topic, 2).unwrap();
    fixture.write(&topic, [(0, "key", "old"), (1, "key", "old")]);
    let commits = || fixture.kafka.committed_offsets(&fixture.group, &topic).unwrap().into_values().collect();
    until_eq("the commits", vec![1, 1], commits).await;

    fixture.kafka.delete_topic(&topic).unwrap();
    unready(&running.handle(), "it was not found").await;
    fixture.another_topic("late", 1);
    fixture.write(&topic, [(0, "key", "new"), (0, "key", "newer")]);
    until_eq("the commits", vec![2], commits).await;
    running.stop().await.unwrap();
    assert_eq!(sorted(seen.all()), [(0, 0), (0, 0), (0, 1), (1, 0)]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn commits_that_a_group_with_members_refuses_are_explained_and_succeed_once_it_has_none() {
    for app_of_member in [Fixture::app, Fixture::app_of_kip_848] {
        let (fixture, journal, seen) = (Fixture::new(1), Journal::default(), Log::default());
        let elsewhere = fixture.another_topic("elsewhere", 1);
        let member = start(app_of_member(&fixture).route(noting(&elsewhere, &Log::default()))).await;
        ready(&member.handle()).await;
        fixture.fill(0, 1);
        let app = fixture.app().route(noting(&fixture.topic, &seen).assign([0])).observer(journal.clone());

        let running = start(app.clone()).await;
        let explains = |error: &ErrorEvent| error.to_string().contains("has members");
        until("the refusal is explained", || journal.errors(ErrorKind::COMMIT).iter().any(explains)).await;
        let stopped = running.stop().await.unwrap_err().to_string();
        assert!(stopped.contains("has members"), "{stopped}");

        let running = start(app).await;
        member.stop().await.unwrap();
        fixture.caught_up().await;
        running.stop().await.unwrap();
        assert_eq!(seen.all(), [(0, 0)]);
    }
}
