//! Both throttles, by the times at which handlers are called.

use karafka_core::{ErrorKind, PartitionState};
use karafka_testing::Harness;

use super::*;

const THROTTLES: [fn(Route, usize, Duration) -> Route; 2] = [Route::throttle, Route::throttle_route];

impl Consumer for Times {
    async fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
        self.note(batch);
        Ok(())
    }
}

#[tokio::test]
async fn each_partition_gets_its_count_in_each_period_and_no_more() {
    for (mode, batches) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        let times = Times::default();
        let route = if batches { times.batches(at_once) } else { times.each(TOPIC, at_once) };
        let harness = with_partitions(app(mode(route).throttle(10, SECOND)), 2).await;
        harness.send_all(backlog(0..2, 100)).await;
        harness.advance(millis(4500)).await;
        for partition in 0..2 {
            assert_eq!((times.of(partition).len(), busiest(times.of(partition), SECOND)), (50, 10));
            harness.assert_state(partition, PartitionState::Held);
            harness.assert_committed(partition, 50);
        }
    }
}

#[tokio::test]
async fn messages_that_waited_behind_a_slow_one_do_not_run_in_a_burst() {
    for (mode, throttle) in MODES.into_iter().flat_map(|mode| THROTTLES.map(|throttle| (mode, throttle))) {
        let times = Times::default();
        let slow_at_times =
            |offset| millis([950, 0, 0, 5300, 0][offset as usize / 10 % 5] * u64::from(offset % 10 == 0));
        let harness = Harness::new(throttle(mode(times.each(TOPIC, slow_at_times)), 10, SECOND)).await;
        harness.send_all((0..150).map(|number| Record::to(TOPIC).key((number % 2).to_string()))).await;
        harness.advance(60 * SECOND).await;
        assert_eq!((times.all().len(), busiest(times.all(), SECOND)), (150, 10));
    }
}

#[tokio::test]
async fn nor_do_those_that_waited_for_the_apps_concurrency_or_for_a_consumer() {
    for throttle in THROTTLES {
        let times = Times::default();
        let hog = Times::default().each("hog", |_| millis(2900));
        let app = app(throttle(times.batches(at_once), 10, SECOND)).route(hog).concurrency(1);
        let harness = with_partitions(app, 1).await;
        harness.send(Record::to("hog")).await;
        harness.send_all(distinct(50)).await;
        harness.advance(60 * SECOND).await;
        assert_eq!((times.all().len(), busiest(times.all(), SECOND)), (50, 10));

        let times = Times::default();
        let instance = times.clone();
        let slow_to_open = Route::consumer(TOPIC, move |_| {
            let instance = instance.clone();
            async {
                spend(millis(2900)).await;
                Ok(instance)
            }
        });
        let harness = Harness::new(throttle(MODES[1](slow_to_open), 10, SECOND)).await;
        harness.send_all(distinct(50)).await;
        harness.advance(60 * SECOND).await;
        assert_eq!((times.all().len(), busiest(times.all(), SECOND)), (50, 10));
    }
}

#[tokio::test]
async fn slow_calls_that_run_side_by_side_still_begin_at_the_full_rate() {
    for throttle in THROTTLES {
        let times = Times::default();
        let harness = Harness::new(throttle(MODES[2](times.each(TOPIC, |_| 5 * SECOND)), 10, SECOND)).await;
        harness.send_all(distinct(300)).await;
        harness.advance(20 * SECOND).await;
        assert!((195..=201).contains(&times.all().len()), "{}", times.all().len());
        assert_eq!(busiest(times.all(), SECOND), 10);
    }
}

#[tokio::test]
async fn retries_count_and_dropped_messages_do_not() {
    for throttle in THROTTLES {
        let calls = Calls::default();
        let route = calls.route(|_, _| async { fail_if(true) }).backoff(Backoff::fixed(millis(1)));
        let route = ruled(route, |offset| if offset < 50 { Verdict::Drop } else { Verdict::Pass }).0;
        let harness = Harness::new(throttle(route, 3, HOUR)).await;
        harness.send_all(distinct(51)).await;
        harness.advance(HOUR - SECOND).await;
        assert_eq!(calls.begun(), [50; 3]);
        harness.assert_committed(0, 50);
    }
}

#[tokio::test]
async fn a_message_that_is_fetched_twice_counts_once() {
    let times = Times::default();
    let app = app(times.each(TOPIC, at_once).throttle(2, 100 * SECOND)).memory_budget(16 << 10);
    let harness = with_partitions(app, 20).await;
    harness.send_all(backlog(0..20, 10).map(|record| record.payload([0; 2000]))).await;
    harness.advance(290 * SECOND).await;
    assert!((0..20).any(|partition| harness.status(partition).unwrap().held_bytes == 0));
    assert_eq!(Vec::from_iter((0..20).map(|partition| times.of(partition).len())), [6; 20]);
}

#[tokio::test]
async fn neither_a_rebalance_nor_a_seek_renews_the_allowance() {
    for throttle in THROTTLES {
        let times = Times::default();
        let harness = Harness::new(throttle(times.each(TOPIC, |_| SECOND), 3, HOUR)).await;
        harness.send_all(distinct(10)).await;
        harness.advance(millis(2500)).await;
        harness.lose().await;
        harness.reassign().await;
        harness.revoke(0).await;
        harness.reassign().await;
        harness.partition(0).seek(0).await.unwrap();
        harness.advance(HOUR / 2).await;
        assert_eq!(times.all().len(), 3);
        harness.advance(5 * HOUR).await;
        harness.assert_committed(0, 10);
        assert_eq!(busiest(times.all(), HOUR), 3);
    }
}

#[tokio::test]
async fn apps_from_clones_of_one_route_share_nothing() {
    for throttle in THROTTLES {
        let times = Times::default();
        let route = throttle(times.each(TOPIC, at_once), 3, HOUR);
        for harness in [Harness::new(route.clone()).await, Harness::new(route).await] {
            harness.send_all(distinct(10)).await;
            harness.assert_committed(0, 3);
        }
    }
}

#[tokio::test]
async fn a_stuck_key_does_not_use_up_the_others_allowance() {
    let calls = Calls::default();
    let route = calls.route_for(TOPIC, |message, _| async move { fail_if(message.key() == Some(b"stuck")) });
    let harness = Harness::new(MODES[2](route).backoff(Backoff::fixed(HOUR)).throttle(10, SECOND)).await;
    harness.send_all(keyed(&"stuck ".repeat(50)).into_iter().chain(distinct(19))).await;
    harness.advance(millis(1900)).await;
    assert_eq!(calls.done().len(), 19);
}

#[tokio::test]
async fn lanes_stay_together_so_that_a_stop_repeats_nothing() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 0).virtual_partitions(by_digit(4)).throttle(10, SECOND)).await;
    harness.send_all(keyed(&"0 0 0 0 0 0 0 0 0 1 ".repeat(30))).await;
    harness.advance(millis(9500)).await;
    harness.restart().await;
    harness.advance(60 * SECOND).await;
    assert_eq!((calls.done(), harness.errors_of(ErrorKind::ABANDONED).len()), (Vec::from_iter(0..300), 0));
}

#[tokio::test]
async fn the_largest_settings_work() {
    for (throttle, count, handled) in THROTTLES.into_iter().flat_map(|with| [(with, 1, 1), (with, usize::MAX, 5)]) {
        let harness = Harness::new(throttle(Times::default().batches(at_once), count, Duration::MAX)).await;
        harness.send_all(distinct(5)).await;
        harness.advance(HOUR).await;
        harness.assert_committed(0, handled);
    }
}
