//! What status and health say of a route that gets no messages, and of one that isn't fetching.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, Health, PartitionState};
use karafka_testing::{ApiKey, Harness, Proxy};
use karafka_tests::{Fixture, eventually};

use crate::support::*;

async fn health_where(member: &Member, what: &str, holds: impl Fn(&Health) -> bool) -> Health {
    eventually(what, async || Some(member.handle.health().await).filter(&holds)).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_leader_that_falls_silent_shows_long_before_any_session_ends() {
    let (fixture, seen) = (Fixture::new(1), Seen::default());
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    let app = Protocol::Cooperative.app(&fixture).brokers(proxy.brokers());
    let member = Member::start(app, seen.route(&fixture.topic)).await;
    member.reaches(0, PartitionState::Idle).await;
    proxy.hold_responses();
    let status = member.reaches(0, PartitionState::Stalled).await;
    assert!(status.error.as_ref().unwrap().contains("has not answered"), "{status:?}");
    let health = member.handle.health().await;
    assert!(health.live && !health.ready && health.problems.concat().contains("/0 is stalled"), "{health:?}");
    assert!(member.journal.errors(ErrorKind::CLIENT).iter().any(|error| error.consequence() == Some("it is stalled")));

    proxy.heal();
    health_where(&member, "the app to be ready again", |health| health.ready && health.problems.is_empty()).await;
    member.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_partition_that_cannot_find_its_position_is_not_ready() {
    let fixture = Fixture::new(1);
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    proxy.hold_responses_to(ApiKey::OffsetFetch);
    let app = Protocol::Cooperative.app(&fixture).brokers(proxy.brokers());
    let member = Member::start(app, Seen::default().route(&fixture.topic)).await;
    member.owns(1).await;
    health_where(&member, "the cause", |health| {
        !health.ready && health.problems.concat().contains("finding its position")
    })
    .await;
    proxy.heal();
    health_where(&member, "the app to be ready", |health| health.ready).await;
    member.stop().await;
}

async fn a_topic_that_is_missing_shows_for_as_long_as_it_is(protocol: Protocol) {
    let (fixture, seen) = (Fixture::new(1), Seen::default());
    let missing = format!("{}.later", fixture.topic);
    let app = protocol.app(&fixture).consumer_kafka("topic.metadata.refresh.interval.ms", 500);
    let member = Member::start(app.route(seen.route(&missing)), seen.route(&fixture.topic)).await;
    member.reaches(0, PartitionState::Idle).await;
    let (status, health) = (member.handle.status().await, member.handle.health().await);
    assert!(!health.ready && health.problems == status.problems, "{health:?}");
    assert!(status.problems.concat().contains(&format!("{missing}: it does not exist")), "{status:?}");
    fixture.another_topic("later", 1);
    health_where(&member, "the app to be ready", |health| health.ready).await;
    member.owns(2).await;
    member.stop().await;
}
under_each_protocol!(a_topic_that_is_missing_shows_for_as_long_as_it_is);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stuck_message_is_named_in_health_and_leaves_the_app_ready() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 1);
    let member =
        Member::start(fixture.app(), Route::each(&fixture.topic, async |_, _| Err(Failure::permanent("bad")))).await;
    member.reaches(0, PartitionState::Stuck).await;
    let health = member.handle.health().await;
    assert!(
        health.live && health.ready && health.problems.concat().ends_with("/0 is stuck at offset 0: bad"),
        "{health:?}"
    );
    member.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_lag_follows_the_log_while_a_partition_is_paused_or_backed_up() {
    let fixture = Fixture::new(2);
    let fill = |partition, count| fixture.write(&fixture.topic, (0..count).map(|_| (partition, "k", "x".repeat(1000))));
    let route = Route::each(&fixture.topic, async |_, _| Err(Failure::retry_after(HOUR)));
    let member = Member::start(fixture.app().memory_budget(1 << 20), route).await;
    member.reaches(0, PartitionState::Idle).await;
    member.handle.partition(&*fixture.topic, 0).pause().await.unwrap();
    fill(1, 5000);
    let stopped = async || member.handle.status().await.partitions.iter().all(|it| it.paused.is_some()).then_some(());
    eventually("fetching to stop", stopped).await;
    for round in 1..=2 {
        [0, 1].map(|partition| fill(partition, 500));
        let wanted = [Some(500 * round), Some(5000 + 500 * round)];
        let lags = async || member.handle.status().await.partitions.iter().map(|it| it.lag).eq(wanted).then_some(());
        eventually("the true lags", lags).await;
    }
    member.stop().await;
}

#[tokio::test]
async fn work_that_a_strategy_never_starts_counts_as_a_stall() {
    use karafka_core::extension::{Cleared, Coordinate, JobEnd, Plan, Planner, Strategy};

    struct Never;

    impl Strategy for Never {
        fn coordinate(&self, _: &TopicPartition) -> Box<dyn Coordinate> {
            Box::new(Self)
        }
    }

    impl Coordinate for Never {
        fn admit(&mut self, _: &[Message], _: &karafka_core::Source) {}
        fn next_job(&mut self, _: &mut Planner<'_>) -> Option<Plan> {
            None
        }
        fn job_ended(&mut self, _: &JobEnd<'_>) {}
        fn released(&mut self, _: Offset) {}
        fn clear(&mut self, _: Cleared) {}
        fn wants_more(&self) -> bool {
            false
        }
    }

    let harness = Harness::new(Seen::default().route("orders").strategy(Never)).await;
    harness.advance(HOUR).await;
    harness.assert_state(0, PartitionState::Idle);
    harness.send(Record::to("orders").payload("x")).await;
    harness.advance(Duration::from_secs(60)).await;
    harness.assert_state(0, PartitionState::Stalled);
    assert!(harness.status(0).unwrap().error.unwrap().contains("its strategy starts no job"));
}
