//! Messages that wait on purpose are neither late nor failing.

use std::time::Duration;

use karafka_core::PartitionState;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;

use super::{DAY, MINUTE};
use crate::support::*;

#[tokio::test]
async fn a_postponed_key_is_counted_apart_hides_no_failure_and_is_retried_only_when_asked() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| {
        std::future::ready(if offset == 0 { Err(Failure::retry_after(DAY)) } else { fail_if(offset == 3) })
    });
    let harness = Harness::new(route.backoff(Backoff::fixed(DAY)).parallel_keys(ParallelKeys::by_key())).await;
    harness.send_all(keyed("a a b")).await;
    harness.advance(HOUR).await;
    let status = harness.status(0).unwrap();
    assert_eq!((status.state, status.waiting, status.lag_time), (PartitionState::Waiting, 2, Some(Duration::ZERO)));

    harness.send_all(keyed("c")).await;
    let status = harness.status(0).unwrap();
    assert_eq!((status.state, status.blocker.unwrap().offset), (PartitionState::Retrying, 3.into()));

    harness.partition(0).retry_now().await.unwrap();
    harness.settle().await;
    assert_eq!((calls.attempts(0).len(), calls.attempts(3).len()), (1, 2));
    harness.partition(0).retry_waiting_now().await.unwrap();
    harness.settle().await;
    assert_eq!((calls.attempts(0).len(), calls.attempts(3).len()), (2, 3));
}

#[tokio::test]
async fn keys_that_are_not_fetched_because_a_postponed_one_fills_the_memory_are_late() {
    let calls = Calls::default();
    let route =
        calls.route(|offset, _| std::future::ready(if offset == 0 { Err(Failure::retry_after(DAY)) } else { Ok(()) }));
    let app = app(route.parallel_keys(ParallelKeys::by_key())).memory_budget(16 << 10);
    let harness = Harness::builder(app).start().await.unwrap();
    let record = |key| Record::to(TOPIC).key(key).payload(vec![0; 1000]);
    harness.send_all(std::iter::repeat_n("a", 100).chain(["b"]).map(record)).await;
    harness.advance(HOUR).await;

    let status = harness.status(0).unwrap();
    assert!(status.memory_full && calls.attempts(100).is_empty(), "{status:?}");
    assert!(status.lag_time >= Some(HOUR), "{status:?}");
}

#[tokio::test]
async fn a_delay_is_not_lag() {
    let harness = Harness::new(Calls::default().taking(|_| 0).delay(HOUR)).await;
    harness.send_all(distinct(5)).await;
    harness.advance(30 * MINUTE).await;
    let status = harness.status(0).unwrap();
    assert_eq!((status.waiting, status.lag_time), (5, Some(Duration::ZERO)));
}

#[tokio::test]
async fn an_idle_day_costs_the_harness_a_few_commits() {
    let harness = Harness::new(Calls::default().taking(|_| 0)).await;
    let (began, entries) = (harness.now(), harness.history().entries().len());
    harness.advance(DAY).await;
    assert!((began + DAY..began + DAY + SECOND).contains(&harness.now()));
    assert!(harness.history().entries().len() - entries <= 20);
}
