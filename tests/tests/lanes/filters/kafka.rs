//! Filters on real Kafka.

use std::time::{SystemTime, UNIX_EPOCH};

use karafka_core::{AppBuilder, Event, PartitionState, PartitionStatistics, Running};
use karafka_tests::{Fixture, Gate, Writer, eventually, until};
use rdkafka::producer::BaseRecord;

use super::*;

const SIZE: usize = 10_000;

/// Fills each partition with 20 messages, and returns their size in all.
fn fill_with_large_messages(fixture: &Fixture) -> u64 {
    let messages = |partition| (0..20).map(move |_| (partition, "", vec![7; SIZE]));
    fixture.write(&fixture.topic, (0..fixture.partitions).flat_map(messages));
    (fixture.partitions as usize * 20 * SIZE) as u64
}

/// Starts an app, and gives the bytes that it had fetched as of each report.
async fn start_metered(app: AppBuilder) -> (Running, Log<u64>) {
    let reports = Log::default();
    let log = reports.clone();
    let app = app.statistics_interval(millis(100)).on_event(move |event| {
        if let Event::Statistics { statistics, .. } = event {
            log.push(statistics.partitions().iter().map(PartitionStatistics::fetched_bytes).sum());
        }
    });
    (start(app).await, reports)
}

/// Waits until every partition is held and ten reports show no fetch. Returns the bytes fetched.
async fn fetched_once_held(running: &Running, fixture: &Fixture, reports: &Log<u64>) -> u64 {
    eventually("every partition to be held", async || {
        let partitions = running.handle().status().await.partitions;
        let held = partitions.iter().filter(|status| status.state == PartitionState::Held).count();
        (held == fixture.partitions as usize).then_some(())
    })
    .await;
    let from = reports.len();
    let still = || reports.all()[from..].last_chunk::<10>().filter(|ten| ten[0] == ten[9]).map(|ten| ten[9]);
    eventually("the fetching to end", async || still()).await
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_filter_that_holds_again_and_again_fetches_each_message_once() {
    let (fixture, times, gate) = (Fixture::new(2), Times::default(), Gate::default());
    let (size, open) = (fill_with_large_messages(&fixture), gate.clone());
    let rule = move |offset| match offset {
        5 if !open.is_open() => Verdict::Hold(millis(10)),
        0..3 | 15.. => Verdict::Drop,
        _ => Verdict::Pass,
    };
    let (running, reports) =
        start_metered(fixture.app().route(ruled(times.each(&fixture.topic, at_once), rule).0)).await;
    assert_eq!(fetched_once_held(&running, &fixture, &reports).await, size);
    gate.open();
    fixture.caught_up().await;
    let seen = reports.len();
    until("another report", || reports.len() > seen).await;
    assert_eq!((reports.all().pop(), times.all().len()), (Some(size), 2 * 12));
    running.stop().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn many_held_partitions_in_little_memory_are_not_fetched_over_and_over() {
    let fixture = Fixture::new(12);
    let size = fill_with_large_messages(&fixture);
    let route = Times::default().each(&fixture.topic, at_once).delay(HOUR);
    let (running, reports) = start_metered(fixture.app().route(route).memory_budget(64 << 10)).await;
    let fetched = fetched_once_held(&running, &fixture, &reports).await;
    // A partition that loses its turn before it is first read loses one fetch.
    assert!(fetched <= 2 * size, "{fetched} bytes were fetched of {size}");
    let partitions = running.handle().status().await.partitions;
    assert!(partitions.iter().filter(|status| status.held_bytes == 0).count() >= 6);
    running.stop().await.unwrap();
    assert!((0..12).all(|partition| fixture.committed(partition) == Some(0)));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn both_throttles_keep_their_limits_and_fetch_each_message_once() {
    let (fixture, times, per) = (Fixture::new(3), Times::default(), millis(200));
    let size = fill_with_large_messages(&fixture);
    let route = MODES[1](times.each(&fixture.topic, at_once)).throttle(4, per).throttle_route(9, per);
    let (running, reports) = start_metered(fixture.app().route(route)).await;
    fixture.caught_up().await;
    assert!((0..3).all(|partition| busiest(times.of(partition), per) <= 4) && busiest(times.all(), per) <= 9);
    assert_eq!((times.all().len(), reports.all().pop()), (60, Some(size)));
    running.stop().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn timestamps_decide_delay_and_expiry_and_a_message_without_one_passes_both() {
    let (fixture, handled) = (Fixture::new(1), Log::default());
    let route = Route::each_with(&fixture.topic, handled.clone(), async |handled: Log<_>, message: Message, _| {
        let old_enough = message.timestamp().map(|time| time + SECOND <= SystemTime::now());
        handled.push((message.offset().get(), old_enough));
        Ok(())
    });
    let running = start(fixture.app().route(route.delay(SECOND).expire_after(HOUR))).await;
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    let send = |millis: i64| {
        writer.send(BaseRecord::to(&fixture.topic).payload(&b"."[..]).timestamp(millis));
        writer.flush();
    };
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    send(-1);
    until("the first message", || !handled.is_empty()).await;
    [now() - 7_200_000, now(), now() + 500, now() - 60_000].into_iter().for_each(send);
    fixture.caught_up().await;
    assert_eq!(handled.all(), [(0, None), (2, Some(true)), (3, Some(true)), (4, Some(true))]);
    running.stop().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn with_required_insights_the_first_call_knows_the_lag_and_a_filter_can_seek() {
    let (fixture, lags) = (Fixture::new(1), Log::default());
    fixture.fill(0, 10);
    let route = Route::each_with(&fixture.topic, lags.clone(), async |lags: Log<_>, message: Message, ctx: Context| {
        lags.push((message.offset().get(), ctx.insights().and_then(|figures| figures.lag()).is_some()));
        Ok(())
    });
    let route = ruled(route.require_insights(), once_at(2, Verdict::Seek(8.into()))).0;
    let running = start(fixture.app().route(route).statistics_interval(SECOND)).await;
    fixture.caught_up().await;
    assert_eq!(lags.all(), [0, 1, 8, 9].map(|offset| (offset, true)));
    running.stop().await.unwrap();
}
