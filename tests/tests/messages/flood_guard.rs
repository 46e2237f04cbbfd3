//! An outage must not empty a topic into its dead letter queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use karafka_core::ErrorKind;
use karafka_core::prelude::*;
use karafka_tests::{Fixture, Log, until};

use crate::support::*;

/// Fails everything until the partition has been stuck for a while, and expects `burst` letters.
async fn only_the_burst_goes(fixture: &Fixture, route: Route, handled: Log<i64>, mend: impl FnOnce(), burst: i64) {
    fixture.fill(0, 300);
    let (running, journal) = start(fixture.app(), route.backoff(Backoff::fixed(Duration::from_millis(1)))).await;
    error_with(&journal, ErrorKind::STUCK, &["flood guard"]).await;
    let failures = journal.errors(ErrorKind::HANDLER).len();
    until("many more attempts", || journal.errors(ErrorKind::HANDLER).len() > failures + 20).await;
    assert_eq!(stuck_partition(&running.handle()).await.blocker.unwrap().offset, burst);
    assert!(running.handle().health().await.live);

    mend();
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!((dead_lettered(&journal), handled.all()), (all(0..burst), all(burst..300)));
}

fn outage(failure: Failure) -> (impl Fn() -> Result<(), Failure> + Send + Sync + 'static, impl FnOnce()) {
    let over = Arc::new(AtomicBool::new(false));
    let end = Arc::clone(&over);
    (move || if over.load(SeqCst) { Ok(()) } else { Err(failure.clone()) }, move || end.store(true, SeqCst))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_outage_costs_the_burst_and_the_rest_succeed_afterwards() {
    let (fixture, (database, mend)) = (Fixture::new(1), outage("the database is away".into()));
    let (route, handled) = judging(&fixture.topic, move |_, _| database());
    let queue = DeadLetterQueue::new(fixture.another_topic("dlq", 1)).max_retries(1);
    only_the_burst_goes(&fixture, route.dead_letter_queue(queue), handled, mend, 9).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_outage_costs_a_batch_handler_no_more() {
    let (fixture, handled, (database, mend)) = (Fixture::new(1), Log::default(), outage("the database is away".into()));
    let route = Route::batch_with(&fixture.topic, handled.clone(), move |handled, batch: Batch, _| {
        std::future::ready(database().map(|()| batch.iter().for_each(|message| handled.push(message.offset().get()))))
    });
    let queue = DeadLetterQueue::new(fixture.another_topic("dlq", 1)).max_retries(1);
    let route = route.dead_letter_queue(queue.flood_guard(FloodGuard::new().burst(20)));
    only_the_burst_goes(&fixture, route, handled, mend, 20).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn permanent_failures_can_be_put_under_the_guard() {
    let (fixture, (decoder, mend)) = (Fixture::new(1), outage(Failure::permanent("unknown schema")));
    let (route, handled) = judging(&fixture.topic, move |_, _| decoder());
    let guard = FloodGuard::new().burst(5).including_permanent();
    let queue = DeadLetterQueue::new(fixture.another_topic("dlq", 1)).flood_guard(guard);
    only_the_burst_goes(&fixture, route.dead_letter_queue(queue), handled, mend, 5).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_run_of_bad_messages_longer_than_the_burst_says_why_it_holds_and_gets_through() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 50);
    let (route, handled) = judging(&fixture.topic, |message, _| match message.offset().get() {
        10..25 => Err("no such customer".into()),
        _ => Ok(()),
    });
    let guard = FloodGuard::new().burst(10).refill_every(Duration::from_secs(1));
    let queue = DeadLetterQueue::new(fixture.another_topic("dlq", 1)).max_retries(0).flood_guard(guard);
    let journal = consume_all(&fixture, route.dead_letter_queue(queue)).await;

    assert_says(&journal.errors(ErrorKind::STUCK)[0], &["no such customer", "flood guard", "refill"]);
    assert_eq!(dead_lettered(&journal), all(10..25));
    assert_eq!(handled.all(), [all(0..10), all(25..50)].concat());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn successes_refill_the_guard_and_permanent_failures_take_nothing_from_it() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 40);
    let (route, _) = judging(&fixture.topic, |message, _| match message.offset().get() {
        0..10 => Err(Failure::permanent("poison")),
        offset if offset % 2 == 0 => Err("no such customer".into()),
        _ => Ok(()),
    });
    let queue = DeadLetterQueue::new(fixture.another_topic("dlq", 1)).max_retries(0);
    let journal = consume_all(&fixture, route.dead_letter_queue(queue.flood_guard(FloodGuard::new().burst(1)))).await;
    assert_eq!((dead_lettered(&journal).len(), journal.errors(ErrorKind::STUCK).len()), (25, 0));
}
