//! A seek takes no record away from a message that was handled.

use karafka_testing::{Harness, TransactionFault};
use karafka_tests::Gate;

use super::{Batches, assert_done, batch, copying, each, succeed_after};
use crate::support::{Calls, SECOND, distinct};

#[tokio::test(start_paused = true)]
async fn what_a_job_handled_before_its_seek_is_committed_before_the_partition_moves() {
    for (awaits, marks) in [(true, false), (false, false), (true, true), (false, true)] {
        let calls = Calls::default();
        let route = each(&calls, move |message, ctx| async move {
            if message.offset() == 2 {
                if marks {
                    ctx.mark_as_consumed(&message)?;
                }
                let reply = ctx.seek(6);
                if awaits {
                    reply.await?;
                }
            }
            Ok(())
        });
        let harness = Harness::new(route).await;
        harness.send_all(distinct(8)).await;
        assert_done(&harness, if marks { vec![0, 1, 2, 6, 7] } else { vec![0, 1, 6, 7] }, 8);
        assert_eq!(calls.begun(), if marks { vec![0, 1, 2, 6, 7] } else { vec![0, 1, 2, 0, 1, 6, 7] });
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_seeks_keeps_the_records_of_its_marked_messages_alone() {
    for marked in [None, Some(1)] {
        let (batches, sought) = (Batches::default(), Gate::default());
        let route = batch(&batches, move |batch, ctx| {
            let seeks = !sought.is_open();
            sought.open();
            async move {
                if seeks {
                    marked.into_iter().try_for_each(|index| ctx.mark_as_consumed(&batch[index]))?;
                    ctx.seek(4).await?;
                }
                Ok(())
            }
        });
        let harness = Harness::new(route).await;
        harness.send_all(distinct(6)).await;
        assert_done(&harness, if marked.is_some() { vec![0, 1, 4, 5] } else { vec![4, 5] }, 6);
    }
}

#[tokio::test(start_paused = true)]
async fn a_jobs_seek_outlasts_an_unknown_outcome_of_what_came_before_it() {
    for fault in [TransactionFault::UnknownButCommitted, TransactionFault::UnknownAndAborted] {
        let route = each(&Calls::default(), async |message, ctx| {
            Ok(if message.offset() == 2 { ctx.seek(6).await } else { Ok(()) }?)
        });
        let harness = Harness::new(route).await;
        harness.fail_next_transaction(fault);
        harness.send_all(distinct(8)).await;
        harness.advance(SECOND).await;
        assert_done(&harness, [0, 1, 6, 7], 8);
    }
}

#[tokio::test(start_paused = true)]
async fn an_operators_seek_aborts_the_running_job_and_is_committed_alone() {
    let harness = Harness::new(each(&Calls::default(), async |_, _| succeed_after(2).await)).await;
    harness.send_all(distinct(5)).await;
    harness.advance(3 * SECOND).await;
    harness.partition(0).seek(4).await.unwrap();
    harness.advance(2 * SECOND).await;
    assert_done(&harness, [], 4);
    harness.advance(2 * SECOND).await;
    assert_done(&harness, [4], 5);
}

#[tokio::test(start_paused = true)]
async fn no_job_runs_before_a_seek_is_committed_so_an_unknown_outcome_cannot_undo_it() {
    let harness = Harness::new(copying(&Calls::default())).await;
    harness.send_all(distinct(3)).await;
    harness.fail_next_transaction(TransactionFault::Refused);
    harness.fail_next_transaction(TransactionFault::UnknownAndAborted);
    harness.partition(0).seek(1).await.unwrap();
    harness.advance(2 * SECOND).await;
    assert_done(&harness, [0, 1, 2, 1, 2], 3);
}
