//! Open transactions at a revocation, a loss, a stop and a crash.

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::{Harness, TransactionFault};

use super::{Batches, LETTERS, assert_done, batch, copying, each, succeed_after};
use crate::support::{Calls, HOUR, SECOND, TOPIC, app, distinct, fail_if, work};

/// Each batch takes so many seconds, and a revocation or a stop allows 10.
async fn busy_with_three_messages(seconds: u32) -> (Harness, Batches) {
    let batches = Batches::default();
    let route = batch(&batches, move |_, _| async move { succeed_after(seconds).await });
    let app = app(route).revoke_timeout(10 * SECOND).shutdown_timeout(10 * SECOND);
    let harness = Harness::builder(app).start().await.unwrap();
    harness.send_all(distinct(3)).await;
    (harness, batches)
}

fn transactions_that(harness: &Harness, ended: &str) -> usize {
    let lines = harness.history().to_string();
    lines.lines().filter(|line| line.contains("transaction") && line.ends_with(ended)).count()
}

#[tokio::test(start_paused = true)]
async fn a_job_that_ends_within_the_deadline_commits_and_one_that_does_not_aborts() {
    for (seconds, stops) in [(5, false), (5, true), (12, false), (12, true)] {
        let ((harness, batches), in_time) = (busy_with_three_messages(seconds).await, seconds < 10);
        if stops {
            harness.stop().await.unwrap();
        } else {
            harness.revoke(0).await;
            harness.advance(10 * SECOND).await;
        }
        let done = if in_time { 3 } else { 0 };
        assert_done(&harness, 0..done, done);
        assert_eq!(transactions_that(&harness, "aborts"), usize::from(!in_time));
        harness.restart().await;
        harness.reassign().await;
        harness.advance(HOUR).await;
        assert_done(&harness, 0..3, 3);
        assert_eq!(batches.len(), if in_time { 1 } else { 2 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_assignment_aborts_at_once_and_a_crash_leaves_it_to_the_timeout() {
    for crashes in [false, true] {
        let (harness, _) = busy_with_three_messages(5).await;
        if crashes {
            harness.crash().await
        } else {
            harness.lose().await
        }
        assert_eq!(transactions_that(&harness, "aborts"), usize::from(!crashes));
        harness.restart().await;
        harness.reassign().await;
        harness.advance(HOUR).await;
        assert_eq!(transactions_that(&harness, "times out"), usize::from(crashes));
        assert_done(&harness, 0..3, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_was_dropped_from_its_group_cannot_commit() {
    let (harness, batches) = busy_with_three_messages(5).await;
    harness.lose_unnoticed(8 * SECOND).await;
    harness.advance(6 * SECOND).await;
    assert!(harness.errors_of(ErrorKind::TRANSACTION)[0].to_string().contains("unknown member"));
    assert_done(&harness, [], 0);
    harness.reassign().await;
    harness.advance(HOUR).await;
    assert_done(&harness, 0..3, 3);
    assert_eq!(batches.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_per_message_job_commits_what_it_has_handled_when_it_goes_quiet() {
    let harness = Harness::new(each(&Calls::default(), async |_, _| succeed_after(2).await)).await;
    harness.send_all(distinct(5)).await;
    harness.advance(3 * SECOND).await;
    harness.quiet().await;
    harness.advance(HOUR).await;
    harness.assert_state(0, PartitionState::Quiet);
    assert_done(&harness, 0..2, 2);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_breaks_off_for_a_stop_commits_only_if_it_marked_everything() {
    for (marked, done) in [(1, 0), (2, 3)] {
        let route = batch(&Batches::default(), move |batch, ctx| async move {
            ctx.stopping().await;
            Ok(ctx.mark_as_consumed(&batch[marked])?)
        });
        let harness = Harness::new(route).await;
        harness.send_all(distinct(3)).await;
        harness.stop().await.unwrap();
        assert_done(&harness, 0..done, done);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_commits_a_skip_without_waiting_for_the_interval() {
    let route = each(&Calls::default(), async |_, _| fail_if(true));
    let harness = Harness::builder(app(route).commit_interval(HOUR)).commit_on_interval().start().await.unwrap();
    harness.send_all(distinct(1)).await;
    harness.partition(0).skip(0).await.unwrap();
    harness.advance(SECOND).await;
    harness.assert_committed(0, 0);
    harness.fail_next_transaction(TransactionFault::UnknownAndAborted);
    harness.stop().await.unwrap();
    harness.assert_committed(0, 1);
}

#[tokio::test(start_paused = true)]
async fn an_outcome_that_is_unknown_at_a_stop_is_left_to_the_next_owner() {
    for fault in [TransactionFault::UnknownButCommitted, TransactionFault::UnknownAndAborted] {
        let harness = Harness::new(copying(&Calls::default())).await;
        harness.fail_next_transaction(fault);
        harness.send_all(distinct(2)).await;
        harness.restart().await;
        assert_done(&harness, 0..2, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_that_waits_for_a_producer_is_not_sent_once_its_partition_is_gone() {
    let route = each(&Calls::default(), async |message, _| {
        work(if message.partition() == 1 { 12 } else { 0 }).await;
        fail_if(message.partition() == 0)
    });
    let route = route.transactional(Transactions::new("shop").producers(1)).backoff(Backoff::fixed(HOUR));
    let app = app(route.dead_letter_queue(DeadLetterQueue::new(LETTERS))).revoke_timeout(SECOND);
    let harness = Harness::builder(app).partitions(2).start().await.unwrap();
    harness.send(Record::to(TOPIC).partition(0)).await;
    harness.send(Record::to(TOPIC).partition(1)).await;
    let reply = harness.partition(0).dead_letter(0);
    harness.revoke(0).await;
    harness.advance(20 * SECOND).await;
    assert!(reply.await.is_err());
    assert!(!harness.history().to_string().contains("has the dead letter"));
    harness.assert_committed(1, 1);
}
