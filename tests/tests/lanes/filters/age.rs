//! Delay and expiry.

use karafka_core::PartitionState;
use karafka_testing::Harness;

use super::*;

const AGE: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_delayed_message_is_never_early_and_at_most_100_ms_late() {
    for mode in MODES {
        let (times, mut sent) = (Times::default(), Vec::new());
        let harness = Harness::new(mode(times.each(TOPIC, at_once)).delay(AGE)).await;
        for (record, gap) in distinct(60).zip([0, 1, 30, 450, 2300, 9000].into_iter().cycle()) {
            sent.push(Instant::now());
            harness.send(record).await;
            harness.advance(millis(gap)).await;
        }
        harness.advance(AGE).await;
        assert_eq!(times.offsets(), Vec::from_iter(0..60));
        for waited in times.all().into_iter().zip(sent).map(|(handled, sent)| handled - sent) {
            assert!((AGE..=AGE + millis(100)).contains(&waited), "{waited:?}");
        }
    }
}

#[tokio::test]
async fn a_message_from_the_future_waits_its_time_and_older_ones_wait_behind_it() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 0).delay(AGE)).await;
    let now = harness.now();
    harness.send_all([now - HOUR, now + HOUR, now - HOUR].map(|time| Record::to(TOPIC).timestamp(time))).await;
    harness.advance(HOUR + AGE - SECOND).await;
    assert_eq!(calls.begun(), [0]);
    harness.assert_state(0, PartitionState::Held);
    harness.advance(SECOND).await;
    assert_eq!(calls.begun(), [0, 1, 2]);
}

#[tokio::test]
async fn a_delay_follows_a_wall_clock_that_jumps() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 0).delay(AGE)).await;
    harness.send_all(distinct(1)).await;
    harness.set_now(harness.now() - HOUR);
    harness.advance(10 * AGE).await;
    assert_eq!(calls.len(), 0);
    harness.set_now(harness.now() + HOUR);
    harness.advance(SECOND).await;
    assert_eq!(calls.len(), 1);
}

#[tokio::test]
async fn the_longest_delay_holds_and_the_longest_expiry_keeps() {
    let quick = || Calls::default().taking(|_| 0);
    for (route, committed) in [(quick().delay(Duration::MAX), 0), (quick().expire_after(Duration::MAX), 1)] {
        let harness = Harness::new(route).await;
        harness.send_all(distinct(1)).await;
        harness.advance(HOUR).await;
        harness.assert_committed(0, committed);
        assert!(harness.errors().is_empty());
    }
}

#[tokio::test]
async fn expired_messages_are_dropped_wherever_they_stand() {
    for mode in MODES {
        let calls = Calls::default();
        let harness = Harness::new(mode(calls.taking(|_| 0)).expire_after(AGE)).await;
        let now = harness.now();
        let stamps = [now - AGE, now - AGE + SECOND, now - HOUR, now + HOUR, now - HOUR];
        harness.send_all(stamps.map(|time| Record::to(TOPIC).timestamp(time))).await;
        assert_eq!(calls.done(), [1, 3]);
        harness.assert_committed(0, 5);
    }
}

#[tokio::test]
async fn a_failing_message_expires_at_a_retry_and_is_no_dead_letter() {
    for mode in MODES {
        let calls = Calls::default();
        let route = mode(calls.route(|offset, _| async move { fail_if(offset == 0) }));
        let route = route.dead_letter_queue(DeadLetterQueue::new("letters").max_retries(5));
        let harness = Harness::new(route.expire_after(BACKOFF * 5 / 2)).await;
        harness.send_all(keyed("a")).await;
        harness.advance(2 * BACKOFF).await;
        harness.send_all(keyed("a")).await;
        harness.advance(2 * BACKOFF).await;
        assert_eq!(calls.begun(), [0, 0, 0, 1]);
        harness.assert_committed(0, 2);
        harness.assert_dead_lettered(0, []);
        harness.assert_state(0, PartitionState::Idle);
    }
}

#[tokio::test]
async fn a_message_expires_while_it_waits_in_a_job() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 25).expire_after(AGE)).await;
    harness.send_all(distinct(100)).await;
    harness.advance(HOUR).await;
    assert_eq!(calls.done(), [0, 1, 2]);
    harness.assert_committed(0, 100);

    let times = Times::default();
    let app = app(times.batches(at_once).expire_after(AGE)).route(times.each("hog", |_| 2 * AGE)).concurrency(1);
    let harness = Harness::builder(app).start().await.unwrap();
    harness.send(Record::to("hog")).await;
    harness.send_all(distinct(5)).await;
    harness.advance(HOUR).await;
    assert_eq!(times.all().len(), 1);
    harness.assert_committed(0, 5);
}
