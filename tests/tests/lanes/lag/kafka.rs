//! Compensated lag against what Kafka itself says.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use karafka_core::extension::DecorateStatistics;
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Client, PartitionStatistics, PauseReason, Running, Source, Statistics};
use karafka_pro::Refresher;
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Gate, Journal, Log, TIMEOUT, eventually, until, until_eq};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::support::*;

const INTERVAL: Duration = millis(200);

fn compensation() -> LagCompensation {
    LagCompensation::every(INTERVAL).pause_age(INTERVAL)
}

/// The statistics, as they are at its place among the decorators.
#[derive(Clone, Default)]
struct Reports(Log<Arc<Statistics>>);

impl DecorateStatistics for Reports {
    fn decorate(&self, statistics: &mut Statistics, _: &Source) {
        self.0.push(Arc::new(statistics.clone()));
    }
}

impl Reports {
    /// By partition, in the last report.
    fn lags(&self) -> Vec<u64> {
        self.0.all().last().iter().flat_map(|last| last.partitions()).filter_map(PartitionStatistics::lag).collect()
    }

    fn queries(&self) -> u64 {
        self.0.all().last().map_or(0, |last| last.requests_sent("ListOffsets"))
    }

    /// Waits until no fetch has been sent for five reports, so that none is still to be answered.
    async fn fetching_ends(&self) {
        let from = self.0.len();
        let still = |five: &[Arc<Statistics>]| five[0].requests_sent("Fetch") == five[4].requests_sent("Fetch");
        until("the fetching to end", || self.0.all()[from..].last_chunk::<5>().is_some_and(|five| still(five))).await;
    }

    async fn more_queries(&self, count: u64) {
        let before = self.queries();
        until("more queries", || self.queries() >= before + count).await;
    }
}

/// An app, with its statistics before and after any compensation.
struct Watched {
    running: Running,
    live: Reports,
    shown: Reports,
    journal: Journal,
}

impl Watched {
    async fn start(app: AppBuilder, compensation: Option<LagCompensation>) -> Self {
        let (live, shown, journal) = (Reports::default(), Reports::default(), Journal::default());
        let app = app.statistics_interval(millis(100)).observer(journal.clone()).statistics_decorator(live.clone());
        let app = compensation.into_iter().fold(app, AppBuilder::lag_compensation);
        Self { running: start(app.statistics_decorator(shown.clone())).await, live, shown, journal }
    }

    async fn shows(&self, lags: &[u64]) {
        until_eq("the lags", lags.to_vec(), || self.shown.lags()).await;
    }

    async fn stop(self) {
        assert!(self.journal.errors(Refresher::ERROR).is_empty(), "{:?}", self.journal.errors(Refresher::ERROR));
        self.running.stop().await.unwrap();
    }
}

/// Pauses each partition at its first message.
fn pausing(fixture: &Fixture) -> Route {
    Route::each(&fixture.topic, |_, ctx: Context| async move { Ok(ctx.pause(HOUR)?) })
}

fn lags_by_kafkas_tool(fixture: &Fixture) -> Vec<u64> {
    let rows = fixture.kafka.describe_group(&fixture.group).unwrap().partitions;
    rows.iter().map(|row| row.lag.unwrap().cast_unsigned()).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_paused_partitions_lag_freezes_without_compensation_and_is_true_with_it_until_revoked() {
    let fixture = Fixture::new(2);
    fixture.fill_all(10);
    let elsewhere = pausing(&fixture).consumer_group(format!("{}.plain", fixture.group));
    let plain = Watched::start(fixture.app().route(elsewhere), None).await;
    let compensated = Watched::start(fixture.app().route(pausing(&fixture)), Some(compensation())).await;
    for app in [&plain, &compensated] {
        app.shows(&[10, 10]).await;
        app.live.fetching_ends().await;
    }

    fixture.fill_all(1000);
    compensated.shows(&[1010, 1010]).await;
    assert_eq!(lags_by_kafkas_tool(&fixture), [1010, 1010]);
    assert_eq!(plain.shown.lags(), [10, 10]);
    let status = compensated.running.handle().status().await;
    assert_eq!(Vec::from_iter(status.partitions.iter().map(|partition| partition.lag)), [Some(1010); 2]);

    let joiner = start(fixture.app().route(pausing(&fixture))).await;
    compensated.shows(&[1010]).await;
    fixture.fill_all(5);
    compensated.shows(&[1015]).await;
    assert_eq!(compensated.shown.0.all().pop().unwrap().partitions().len(), 1);
    joiner.stop().await.unwrap();
    tokio::join!(plain.stop(), compensated.stop());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_lag_agrees_with_kafkas_tool_under_backoff_and_backpressure() {
    let (fixture, gate) = (Fixture::new(2), Gate::default());
    fixture.write(&fixture.topic, (0..20_000).map(|number| (number % 2, "key", [0; 400])));
    let handler = |gate: Gate, message: Message, _| async move {
        if message.offset() == 7 && !gate.is_open() {
            fail_if(message.partition() == 0)?;
            gate.pass().await;
        }
        Ok(())
    };
    let route = Route::each_with(&fixture.topic, gate.clone(), handler).backoff(Backoff::fixed(HOUR)).max_bytes(4096);
    let app = Watched::start(fixture.app().memory_budget(32 << 20).route(route), Some(compensation())).await;
    let handle = app.running.handle();
    eventually("both partitions to stop being fetched", async || {
        let reasons = Vec::from_iter(handle.status().await.partitions.iter().map(|partition| partition.paused));
        (reasons == [Some(PauseReason::Backoff), Some(PauseReason::Backpressure)]).then_some(())
    })
    .await;
    app.live.fetching_ends().await;

    fixture.fill_all(1000);
    app.shows(&[10_993, 10_993]).await;
    assert_eq!(lags_by_kafkas_tool(&fixture), [10_993, 10_993]);
    assert_eq!(app.live.lags(), [9993, 9993], "librdkafka's own figures are frozen");

    gate.open();
    handle.partition(&fixture.topic, 0).retry_now().await.unwrap();
    app.shows(&[0, 0]).await;
    app.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_open_transaction_counts_as_lag_only_under_read_uncommitted() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let start_under = async |isolation: &str| {
        let route = pausing(&fixture).consumer_group(format!("{}.{isolation}", fixture.group));
        let app = fixture.app().consumer_kafka("isolation.level", isolation).route(route);
        let app = Watched::start(app, Some(compensation())).await;
        app.shows(&[10]).await;
        app.live.fetching_ends().await;
        app
    };
    let (committed, uncommitted) = tokio::join!(start_under("read_committed"), start_under("read_uncommitted"));

    fixture.fill(0, 5);
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", fixture.kafka.brokers()).set("transactional.id", &fixture.group);
    let producer: BaseProducer = config.create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    producer.begin_transaction().unwrap();
    (0..100).for_each(|_| producer.send(BaseRecord::<(), _>::to(&fixture.topic).payload("open")).unwrap());
    producer.flush(TIMEOUT).unwrap();
    uncommitted.shows(&[115]).await;
    committed.shown.more_queries(3).await;
    assert_eq!(committed.shown.lags(), [15]);

    producer.commit_transaction(TIMEOUT).unwrap();
    // The transaction's marker takes an offset too.
    committed.shows(&[116]).await;
    tokio::join!(committed.stop(), uncommitted.stop());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_hundred_paused_partitions_cost_one_query_for_each_broker_and_interval_while_another_runs() {
    let fixture = Fixture::new(101);
    fixture.fill_all(1);
    let handler = |message: Message, ctx: Context| async move {
        if message.partition() == 100 { Ok(()) } else { Ok(ctx.pause(HOUR)?) }
    };
    let app = Watched::start(fixture.app().route(Route::each(&fixture.topic, handler)), Some(compensation())).await;
    let lags = |paused| [vec![paused; 100], vec![0]].concat();
    app.shows(&lags(1)).await;
    app.shown.more_queries(3).await;

    // The count is read from reports, so the time runs from before the first to after the last.
    let (began, reports) = (Instant::now(), app.shown.0.len());
    until("a fresh report", || app.shown.0.len() > reports + 1).await;
    let before = app.shown.queries();
    for round in 2..=6 {
        fixture.fill_all(1);
        app.shows(&lags(round)).await;
    }
    let (queries, intervals) = (app.shown.queries() - before, began.elapsed().div_duration_f64(INTERVAL) as u64 + 2);
    let last = app.shown.0.all().pop().unwrap();
    let brokers = BTreeSet::from_iter(last.partitions().iter().map(PartitionStatistics::leader)).len() as u64;
    assert!((4..=intervals * brokers).contains(&queries), "{queries} queries to {brokers} in {intervals} intervals");
    app.stop().await;
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_client_alone_is_compensated_and_forgets_its_pauses_on_a_reset() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (refresher, live, shown) = (Refresher::new(compensation()), Reports::default(), Reports::default());
    let client = Client::builder(&fixture.group).brokers(fixture.kafka.brokers()).topic(&fixture.topic);
    let client = client.kafka("statistics.interval.ms", 100).max_wait_time(millis(50)).observer(refresher.clone());
    let client = client.statistics_decorator(live.clone()).statistics_decorator(refresher);
    let client = client.statistics_decorator(shown.clone()).build().unwrap();
    let end = |reports: &Reports| Some(reports.0.all().last()?.partitions().first()?.end_offset()?.get());
    let poll_until = |what: &str, holds: &dyn Fn() -> bool| {
        let deadline = Instant::now() + TIMEOUT;
        while !holds() {
            assert!(Instant::now() < deadline, "waited in vain for {what}");
            client.batch_poll(|| false).unwrap();
        }
    };
    let poll_for_reports = |count| {
        let before = shown.0.len();
        poll_until("more reports", &|| shown.0.len() >= before + count);
    };
    poll_until("the end", &|| end(&shown) == Some(10));
    client.pause(&TopicPartition::new(&fixture.topic, 0), None).unwrap();
    poll_for_reports(5);
    fixture.fill(0, 1000);
    poll_until("the new end", &|| end(&shown) == Some(1010));
    assert_eq!(end(&live), Some(10));

    client.reset();
    poll_until("the partition to flow again", &|| end(&live) == Some(1010));
    let queries = shown.queries();
    poll_for_reports(10);
    assert_eq!(shown.queries(), queries);
}
