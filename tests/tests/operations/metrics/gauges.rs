//! Gauges, and their end.

use karafka_core::PartitionState;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, until, until_eq};

use super::{HOUR, Prometheus, SECOND, app, orders, scripted, start};

/// The gauge lines that report.
fn reporting(prometheus: &Prometheus) -> Vec<String> {
    let is_gauge = |line: &&str| {
        ["karafka_partition", "karafka_memory", "karafka_jobs_running"].iter().any(|start| line.starts_with(start))
    };
    prometheus.text().lines().filter(is_gauge).filter(|line| !line.ends_with(" NaN")).map(str::to_owned).collect()
}

#[tokio::test]
async fn a_stuck_partition_shows_and_then_recovers() {
    let prometheus = Prometheus::install();
    let harness = Harness::builder(app(scripted()).memory_budget(2 << 20)).partitions(2).start().await.unwrap();
    harness.send_all(orders("ok bad ok").map(|record| record.partition(1))).await;
    harness.advance(60 * SECOND).await;

    let (stuck, sound) = ("group=shop topic=orders partition=1", "partition=0");
    prometheus.assert("partition_stuck", stuck, 1);
    prometheus.assert("partition_stuck", sound, 0);
    prometheus.assert("partition_lag_messages", stuck, 2);
    prometheus.assert("partition_lag_seconds", sound, 0);
    prometheus.assert("partition_committed_offset", stuck, 1);
    prometheus.assert("partitions", "topic=orders state=stuck", 1);
    prometheus.assert("partitions", "topic=orders state=idle", 1);
    for age in ["partition_lag_seconds", "partition_failing_seconds"] {
        assert_eq!(prometheus.values(age, stuck)[0].round(), 60.0, "{age}");
    }
    let held = u32::try_from(harness.status(1).unwrap().held_bytes).unwrap();
    assert!(held > 0);
    prometheus.assert("partition_held_bytes", stuck, held);
    prometheus.assert("memory_held_bytes", "group=shop subscription_group=default", held);
    prometheus.assert("memory_budget_bytes", "group=shop subscription_group=default", 1 << 20);

    harness.partition(1).skip(1).await.unwrap();
    harness.settle().await;
    harness.advance(2 * SECOND).await;
    for gauge in ["stuck", "lag_messages", "lag_seconds", "failing_seconds", "held_bytes"] {
        prometheus.assert(&format!("partition_{gauge}"), stuck, 0);
    }
}

#[tokio::test]
async fn a_hung_handler_is_stuck_and_a_retry_is_not() {
    let prometheus = Prometheus::install();
    let harness = Harness::builder(app(scripted()).hung_after(10 * SECOND)).partitions(3).start().await.unwrap();
    harness.send_all(orders("endless flaky").zip(0..).map(|(record, partition)| record.partition(partition))).await;
    harness.partition(2).pause().await.unwrap();
    harness.advance(20 * SECOND).await;
    for (partition, state, stuck) in [(0, "hung", 1), (1, "retrying", 0), (2, "paused", 0)] {
        prometheus.assert("partition_stuck", &format!("partition={partition}"), stuck);
        prometheus.assert("partitions", &format!("state={state}"), 1);
    }
    prometheus.assert("partitions_paused", "reason=user", 1);
    prometheus.assert("jobs_running", "topic=orders", 1);
}

#[tokio::test]
async fn a_failing_key_that_fills_the_memory_is_stuck() {
    let prometheus = Prometheus::install();
    let app = app(scripted().parallel_keys(ParallelKeys::by_key())).memory_budget(64 << 10);
    let harness = Harness::builder(app).start().await.unwrap();
    harness.send_all(orders(&"flaky ".repeat(2000)).map(|record| record.key("one"))).await;
    harness.advance(2 * SECOND).await;
    harness.assert_state(0, PartitionState::Retrying);
    prometheus.assert("partition_stuck", "partition=0", 1);
}

#[tokio::test]
async fn status_names_the_stuck_message_though_an_earlier_one_is_retrying() {
    let prometheus = Prometheus::install();
    let harness = start(scripted().parallel_keys(ParallelKeys::unordered())).await;
    harness.send_all(orders("flaky bad")).await;
    harness.advance(2 * SECOND).await;
    prometheus.assert("partition_stuck", "partition=0", 1);
    let blocker = harness.status(0).unwrap().blocker.unwrap();
    assert_eq!((blocker.offset.get(), blocker.remedy.is_some()), (1, true));
}

#[tokio::test]
async fn a_revoked_partitions_series_stop_at_once_and_come_back_with_it() {
    let prometheus = Prometheus::install();
    let harness = Harness::builder(app(scripted())).partitions(2).start().await.unwrap();
    let series_of = |partition| {
        reporting(&prometheus).iter().filter(|line| line.contains(&format!("partition=\"{partition}\""))).count()
    };
    harness.advance(2 * SECOND).await;
    assert_eq!((series_of(0), series_of(1)), (9, 9));
    harness.revoke(1).await;
    assert_eq!((series_of(0), series_of(1)), (9, 0));
    harness.advance(HOUR).await;
    assert_eq!((series_of(0), series_of(1)), (9, 0));
    harness.reassign().await;
    harness.advance(2 * SECOND).await;
    assert_eq!((series_of(0), series_of(1)), (9, 9));
    harness.lose().await;
    assert_eq!((series_of(0), series_of(1)), (0, 0));
}

#[tokio::test]
async fn no_gauge_outlives_its_app() {
    let prometheus = Prometheus::install();
    let harness = start(scripted()).await;
    harness.advance(2 * SECOND).await;
    assert!(!reporting(&prometheus).is_empty());
    harness.stop().await.unwrap();
    assert_eq!(reporting(&prometheus), [""; 0]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn the_lag_of_a_paused_partition_grows_on_kafka() {
    let (prometheus, fixture) = (Prometheus::install(), Fixture::new(1));
    let route = Route::each(&fixture.topic, |_: Message, _: Context| async { Ok(()) });
    let often = SECOND / 10;
    let app = fixture.app().route(route).statistics_interval(often);
    let app = app.lag_compensation(LagCompensation::every(often).pause_age(often));
    let running = prometheus.follow(app).build().unwrap().start().await.unwrap();
    let (partition, gauge) =
        (running.handle().partition(&fixture.topic, 0), |name| prometheus.values(name, "partition=0"));
    fixture.fill(0, 3);
    until_eq("the commit", vec![3.0], || gauge("partition_committed_offset")).await;

    partition.pause().await.unwrap();
    fixture.fill(0, 5);
    until_eq("the lag", vec![5.0], || gauge("partition_lag_messages")).await;
    let first = gauge("partition_lag_seconds")[0];
    until("the lag in time to grow", || gauge("partition_lag_seconds")[0] > first).await;

    partition.resume().await.unwrap();
    until_eq("no lag in time", vec![0.0], || gauge("partition_lag_seconds")).await;
    running.stop().await.unwrap();
    assert_eq!(reporting(&prometheus), [""; 0]);
}
