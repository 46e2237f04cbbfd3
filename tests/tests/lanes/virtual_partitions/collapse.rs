//! Collapse after a failure and on request, with retries, dead letters and skips.

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;

use crate::support::*;

#[tokio::test]
async fn a_failure_gathers_the_lanes_runs_what_is_unfinished_in_order_and_spreads_again() {
    let calls = Calls::default();
    let route = calls.route(|offset, ctx| async move {
        work(if offset == 1 { 3 } else { 1 }).await;
        fail_if(offset == 0 && ctx.attempt() == 1)
    });
    let harness = Harness::new(route.virtual_partitions(by_digit(3))).await;
    harness.send_all(keyed("0 1 2 0 2 0")).await;
    harness.advance(SECOND).await;
    harness.send_all(keyed("1 2")).await;
    harness.advance(BACKOFF - SECOND).await;
    assert_eq!((calls.done(), calls.len()), (vec![1, 2, 4], 4), "running jobs have ended, and none has started");
    harness.assert_committed(0, 0);

    for running in [&[0][..], &[3], &[5], &[6, 7]] {
        harness.advance(SECOND).await;
        assert_eq!(calls.running(), running);
    }
    harness.advance(SECOND).await;
    harness.assert_committed(0, 8);
    assert_eq!(calls.pick(|call| call.collapsed.then_some((call.offset, call.lane))), [(0, 0), (3, 0), (5, 0)]);
    assert_eq!(calls.done(), Vec::from_iter(0..8));
}

#[tokio::test]
async fn a_job_that_outlasts_the_backoff_is_waited_for() {
    let calls = Calls::default();
    let route = calls.route(|offset, ctx| async move {
        work(if offset == 1 { 60 } else { 0 }).await;
        fail_if(offset == 0 && ctx.attempt() == 1)
    });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1")).await;
    harness.advance(59 * SECOND).await;
    assert_eq!(calls.attempts(0), [1]);
    harness.advance(SECOND).await;
    harness.assert_committed(0, 2);
}

#[tokio::test]
async fn only_a_collapsed_run_dead_letters_or_skips() {
    for skips in [false, true] {
        let calls = Calls::default();
        let route = calls.route(|offset, _| async move { fail_if(offset == 1).permanent() });
        let route = match skips {
            true => route.skip(SkipRule::permanent_failures()),
            false => route.dead_letter_queue(DeadLetterQueue::new("dlq")),
        };
        let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
        harness.send_all(keyed("0 1 1 0")).await;
        harness.assert_dead_lettered(0, []);
        harness.assert_committed(0, 1);

        harness.advance(BACKOFF).await;
        harness.assert_dead_lettered(0, (!skips).then_some(1));
        harness.assert_committed(0, 4);
        assert_eq!((calls.collapsed(), calls.done()), (vec![1, 2], vec![0, 2, 3]));
    }
}

#[tokio::test]
async fn attempts_go_on_counting_through_a_collapse() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| async move { fail_if(offset == 1) });
    let route = route.dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(2));
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1 0")).await;
    harness.advance(2 * BACKOFF).await;
    harness.assert_dead_lettered(0, [1]);
    harness.assert_committed(0, 3);
    assert_eq!(calls.attempts(1), [1, 2, 3]);
}

#[tokio::test]
async fn a_collapsed_batch_is_narrowed_down_to_its_culprit() {
    let done = Log::default();
    let handler = |done: Log<i64>, batch: Batch, _| async move {
        fail_if(offsets(&batch).contains(&5)).permanent()?;
        offsets(&batch).into_iter().for_each(|offset| done.push(offset));
        Ok(())
    };
    let route = Route::batch_with(TOPIC, done.clone(), handler).dead_letter_queue(DeadLetterQueue::new("dlq"));
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1 0 1 0 1 0 1")).await;
    harness.advance(60 * SECOND).await;
    harness.assert_dead_lettered(0, [5]);
    harness.assert_committed(0, 8);
    assert_eq!(done.all(), [0, 2, 4, 6, 1, 3, 7]);
}

#[tokio::test]
async fn a_dead_letter_that_is_not_acknowledged_holds_the_commit_and_its_key() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| async move { fail_if(offset == 0).permanent() });
    let harness =
        Harness::new(route.dead_letter_queue(DeadLetterQueue::new("dlq")).virtual_partitions(by_digit(2))).await;
    harness.fail_sends();
    harness.send_all(keyed("1 0 1")).await;
    harness.advance(5 * BACKOFF).await;
    harness.assert_committed(0, 0);
    assert_eq!(calls.done(), [1]);
    harness.heal_sends();
    harness.advance(BACKOFF).await;
    harness.assert_dead_lettered(0, [0]);
    harness.assert_committed(0, 3);
}

#[tokio::test]
async fn a_panic_and_a_timeout_collapse_like_any_failure() {
    let calls = Calls::default();
    let route = calls.route(|offset, ctx| async move {
        assert!(offset != 0 || ctx.attempt() > 1, "a bug");
        work(if offset == 1 && ctx.attempt() == 1 { 3600 } else { 0 }).await;
        Ok(())
    });
    let harness = Harness::new(route.timeout(5 * SECOND).virtual_partitions(by_digit(3))).await;
    harness.send_all(keyed("2 1 0")).await;
    harness.advance(5 * SECOND + BACKOFF).await;
    harness.assert_committed(0, 3);
    assert_eq!((calls.collapsed(), harness.errors_of(ErrorKind::HANDLER).len()), (vec![0, 1], 2));
}

#[tokio::test]
async fn an_operator_can_skip_the_message_that_keeps_it_collapsed() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| async move { fail_if(offset == 0).permanent() });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("1 0 1")).await;
    harness.advance(BACKOFF).await;
    harness.assert_state(0, PartitionState::Stuck);
    harness.partition(0).skip(0).await.unwrap();
    harness.send_all(keyed("1")).await;
    harness.assert_committed(0, 4);
    assert_eq!(calls.collapsed(), [0, 2]);
}

#[tokio::test]
async fn the_highest_request_for_a_collapse_wins_even_before_those_messages_exist() {
    let calls = Calls::default();
    let route = calls.route(|offset, ctx| async move {
        work(1 + u32::from(offset == 1)).await;
        if offset < 2 {
            ctx.collapse_until([5, 3][offset as usize]);
        }
        Ok(())
    });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    for keys in ["0 1", "1 0 1", "1 0 1"] {
        harness.send_all(keyed(keys)).await;
        harness.advance(5 * SECOND).await;
    }
    harness.assert_committed(0, 8);
    assert_eq!(calls.collapsed(), [2, 3, 4, 5]);
    assert_eq!(sorted(calls.pick(|call| (call.lane == 1).then_some(call.offset))), [1, 7]);
}

#[tokio::test]
async fn a_request_does_nothing_without_virtual_partitions() {
    let calls = Calls::default();
    let route = calls.route(|_, ctx| async move {
        ctx.collapse_until(100);
        Ok(())
    });
    let harness = Harness::new(route.max_messages(1)).await;
    harness.send_all(keyed("0 1")).await;
    assert_eq!((calls.done(), calls.collapsed()), (vec![0, 1], vec![]));
}

#[tokio::test]
async fn other_partitions_stay_spread() {
    let calls = Calls::default();
    let route = calls.route(|_, ctx| async move {
        work(1).await;
        fail_if(ctx.lane().partition() == 0)
    });
    let harness = Harness::builder(app(route.virtual_partitions(by_digit(2)))).partitions(2).start().await.unwrap();
    harness.send(Record::to(TOPIC).key("0").partition(0)).await;
    harness.advance(BACKOFF + 3 * SECOND).await;
    assert_eq!(calls.collapsed(), [0]);
    harness.send_all(keyed("0 1").into_iter().map(|record| record.partition(1))).await;
    harness.advance(SECOND).await;
    harness.assert_committed(1, 2);
    assert_eq!(calls.collapsed(), [0]);
}

#[tokio::test]
async fn a_collapse_merges_the_lanes_waiting_messages_into_offset_order_across_jobs() {
    let calls = Calls::default();
    let route = calls.route(|offset, ctx| async move {
        work(1).await;
        fail_if(offset < 2 && ctx.attempt() == 1)
    });
    let harness = Harness::new(route.max_messages(2).virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("1 0 1 0")).await;
    harness.advance(2 * BACKOFF).await;
    assert_eq!(calls.collapsed(), [0, 1, 2, 3]);
}
