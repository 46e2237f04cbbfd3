//! A failing key holds up only itself, and can be seen.

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Gate;

use super::keys;
use crate::support::*;

#[tokio::test]
async fn a_failure_or_a_retry_after_parks_only_its_key_and_frees_its_slot() {
    for (failure, wait, attempts) in
        [(Failure::from("away"), BACKOFF, [1, 2]), (Failure::retry_after(60 * SECOND), 60 * SECOND, [1, 1])]
    {
        let (calls, mended) = (Calls::default(), Gate::default());
        let gate = mended.clone();
        let route = calls.route(move |offset, _| {
            std::future::ready(if offset == 0 && !gate.is_open() { Err(failure.clone()) } else { Ok(()) })
        });
        let harness = Harness::new(route.parallel_keys(keys(1))).await;
        harness.send_all(keyed("a b a c b")).await;
        mended.open();
        harness.advance(wait - SECOND).await;
        harness.send_all(keyed("a d")).await;
        assert_eq!(calls.done(), [1, 3, 4, 6]);
        harness.assert_committed(0, 0);

        harness.advance(SECOND).await;
        harness.assert_committed(0, 7);
        assert_eq!((calls.attempts(0), calls.len(), calls.collapsed()), (attempts.to_vec(), 8, vec![]));
        calls.assert_key_order();
    }
}

#[tokio::test]
async fn each_key_has_its_own_attempts_and_goes_on_after_its_dead_letter() {
    let calls = Calls::default();
    let route = calls.route(|offset, ctx| async move {
        fail_if(offset == 0).permanent()?;
        fail_if(offset == 1 || (offset == 2 && ctx.attempt() == 1))
    });
    let route = route.dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(2));
    let harness = Harness::new(route.parallel_keys(keys(4))).await;
    harness.send_all(keyed("a b c a b c")).await;
    harness.assert_dead_lettered(0, [0]);
    assert_eq!(calls.done(), [3]);
    harness.advance(2 * BACKOFF).await;
    harness.assert_dead_lettered(0, [0, 1]);
    harness.assert_committed(0, 6);
    assert_eq!([0, 1, 2, 4].map(|offset| calls.attempts(offset)), [&[1][..], &[1, 2, 3], &[1, 2], &[1]]);
    calls.assert_key_order();
}

#[tokio::test]
async fn a_key_waits_for_its_dead_letter_to_be_acknowledged() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| async move { fail_if(offset == 0).permanent() });
    let harness = Harness::new(route.dead_letter_queue(DeadLetterQueue::new("dlq")).parallel_keys(keys(4))).await;
    harness.fail_sends();
    harness.send_all(keyed("a a b")).await;
    harness.advance(3 * BACKOFF).await;
    assert_eq!(calls.done(), [2]);
    harness.assert_committed(0, 0);
    harness.heal_sends();
    harness.advance(BACKOFF).await;
    harness.assert_committed(0, 3);
}

#[tokio::test]
async fn the_flood_guard_keeps_an_outage_from_emptying_the_topic() {
    let queue = DeadLetterQueue::new("dlq").max_retries(0).flood_guard(FloodGuard::new().burst(5).refill_every(HOUR));
    let route = Calls::default().route(|_, _| async { fail_if(true) }).dead_letter_queue(queue);
    let harness = Harness::new(route.parallel_keys(keys(50))).await;
    harness.send_all(distinct(200)).await;
    harness.advance(5 * BACKOFF).await;
    assert_eq!(harness.dead_letters().len(), 5);
    harness.assert_state(0, PartitionState::Stuck);
}

#[tokio::test]
async fn status_names_the_stuck_key_and_tells_unfinished_work_from_lag() {
    let by_value = ParallelKeys::by(|message| Ok(message.payload().into()));
    let route = Calls::default().route(|offset, _| async move { fail_if(offset == 1) });
    let harness = Harness::new(route.parallel_keys(by_value)).await;
    let customers = ["ada", "bob", "eve", "bob", "ada", "eve"];
    harness.send_all(customers.map(|name| Record::to(TOPIC).key("unused").payload(name))).await;
    harness.advance(2 * BACKOFF + SECOND).await;

    let status = harness.status(0).unwrap();
    assert_eq!((status.lag, status.remaining, status.unfinished, status.memory_full), (Some(5), Some(2), 2, false));
    let blocker = status.blocker.unwrap();
    assert_eq!((blocker.key.as_deref(), blocker.offset.get(), blocker.attempts), (Some("bob"), 1, 3));
    assert_eq!((blocker.age.as_secs(), blocker.error.as_deref()), (21, Some("the database is away")));

    harness.partition(0).skip(blocker.offset).await.unwrap();
    harness.settle().await;
    harness.assert_committed(0, 6);
}

#[tokio::test]
async fn status_names_a_key_that_is_only_slow() {
    let route = Calls::default().taking(|offset| if offset == 0 { 60 } else { 0 });
    let harness = Harness::new(route.parallel_keys(keys(4))).await;
    harness.send_all(keyed("slow quick")).await;
    harness.advance(30 * SECOND).await;
    let blocker = harness.status(0).unwrap().blocker.unwrap();
    assert_eq!((blocker.key.as_deref(), blocker.age.as_secs(), blocker.error), (Some("slow"), 30, None));
}

#[tokio::test]
async fn a_stuck_keys_backlog_stays_within_the_budget_and_is_reported_once_when_it_fills_it() {
    const BUDGET: usize = 2 << 20;
    let route = Calls::default().route(|offset, _| async move { fail_if(offset == 0) }).parallel_keys(keys(4));
    let harness = Harness::builder(app(route).memory_budget(BUDGET)).start().await.unwrap();
    let backlog = |count| (0..count).map(|_| Record::to(TOPIC).key("stuck").payload([0; 1000]));
    harness.send_all(backlog(10)).await;
    assert!(!harness.status(0).unwrap().memory_full);

    harness.send_all(backlog(4990)).await;
    harness.advance(3 * BACKOFF + SECOND).await;
    let status = harness.status(0).unwrap();
    assert!(status.memory_full && status.held_bytes <= BUDGET / 2, "{status:?}");
    let [report] = &harness.errors_of(ErrorKind::STUCK)[..] else { panic!("{:?}", harness.errors()) };
    assert!(report.offset() == Some(0.into()) && report.to_string().contains("fill the memory budget"), "{report}");

    harness.partition(0).skip(0).await.unwrap();
    harness.advance(SECOND).await;
    harness.assert_committed(0, 5000);
    assert!(!harness.status(0).unwrap().memory_full);
}

#[tokio::test]
async fn what_is_done_behind_a_stuck_key_takes_no_memory() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| async move { fail_if(offset == 0) }).parallel_keys(keys(4));
    let harness = Harness::builder(app(route).memory_budget(256 << 10)).start().await.unwrap();
    harness.send_all(distinct(5000).map(|record| record.payload([0; 1000]))).await;
    harness.advance(SECOND).await;
    assert_eq!((calls.done().len(), harness.status(0).unwrap().unfinished), (4999, 1));
}

#[tokio::test]
async fn a_partition_that_lacked_memory_during_one_keys_long_wait_reads_the_other_keys_again() {
    // A burst that fills the budget makes it give its message back. A smaller one only keeps it from being fetched.
    let cases = [(20, 0, 16 << 10), (20, 500, 256 << 10), (8, 100, 64 << 10)];
    for ((burst, own_backlog, budget), is_paused) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
        let wait = |offset| if offset == 0 { Err(Failure::retry_after(3600 * SECOND)) } else { Ok(()) };
        let route = Calls::default().route(move |offset, _| std::future::ready(wait(offset))).parallel_keys(keys(4));
        let slow = Calls::default().route_for("burst", |_, _| async { Err(Failure::from("not yet")) });
        let app = app(route)
            .route(slow.skip(SkipRule::permanent_failures().max_retries(1)).flood_guard(FloodGuard::off()))
            .memory_budget(budget);
        let harness = Harness::builder(app).partitions(20).start().await.unwrap();
        harness.send(Record::to(TOPIC).partition(0).key("waits")).await;
        if is_paused {
            harness.partition(0).pause_for(60 * SECOND).await.unwrap();
        }
        harness
            .send_all((0..burst).map(|number| Record::to("burst").partition(number).payload(vec![0; budget / 8])))
            .await;
        harness.send_all((0..own_backlog).map(|_| Record::to(TOPIC).partition(0).key("busy").payload([0; 1000]))).await;
        harness.advance(120 * SECOND).await;

        harness.send(Record::to(TOPIC).partition(0).key("other")).await;
        harness.advance(120 * SECOND).await;
        let status = harness.status(0).unwrap();
        assert_eq!(status.remaining, Some(1), "{burst}, {own_backlog}, {budget}: {status:?}");
    }
}
