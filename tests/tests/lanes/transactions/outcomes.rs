//! Transactions that fail, and those whose outcome is unknown.

use karafka_core::extension::{GroupCommit, Pending, Transact, Transaction, Uncommitted};
use karafka_core::prelude::*;
use karafka_core::{ErrorKind, KafkaError, Producer};
use karafka_pro::prelude::*;
use karafka_testing::{Harness, TransactionFault};

use super::{assert_done, copying, each, unforgiving, unshared};
use crate::support::{BACKOFF, Calls, SECOND, distinct};

fn transaction_errors(harness: &Harness) -> Vec<String> {
    assert_eq!(harness.errors().len(), harness.errors_of(ErrorKind::TRANSACTION).len(), "{:?}", harness.errors());
    harness.errors().iter().map(ToString::to_string).collect()
}

#[tokio::test(start_paused = true)]
async fn a_job_that_a_rebalance_refuses_runs_again_soon_and_spends_no_attempt() {
    let calls = Calls::default();
    let harness = Harness::new(unforgiving(copying(&calls))).await;
    (0..3).for_each(|_| harness.fail_next_transaction(TransactionFault::Refused));
    harness.send_all(distinct(2)).await;
    assert_done(&harness, [], 0);
    harness.advance(SECOND).await;
    assert_done(&harness, 0..2, 2);
    assert_eq!((calls.attempts(0), transaction_errors(&harness).len()), (vec![1; 4], 3));
}

#[tokio::test(start_paused = true)]
async fn a_send_that_fails_for_a_fenced_producer_spends_no_attempt() {
    let harness = Harness::new(unforgiving(copying(&Calls::default()))).await;
    harness.fail_next_transaction(TransactionFault::Fenced);
    harness.send_all(distinct(2)).await;
    harness.advance(BACKOFF).await;
    assert_done(&harness, 0..2, 2);
    assert!(matches!(&transaction_errors(&harness)[..], [only] if only.contains("fenced")));
}

#[tokio::test(start_paused = true)]
async fn a_send_that_fails_aborts_the_transaction_though_the_handler_ignores_it() {
    let route = each(&Calls::default(), async |_, ctx| {
        _ = ctx.producer().send(Record::to("audit").payload("seen")).await;
        Ok(())
    });
    let harness = Harness::new(route).await;
    harness.fail_sends_to("audit");
    harness.send_all(distinct(1)).await;
    assert_done(&harness, [], 0);
    harness.heal_sends();
    harness.advance(BACKOFF).await;
    assert_done(&harness, [0], 1);
    harness.assert_produced("audit", ["seen"]);
}

#[tokio::test(start_paused = true)]
async fn a_commit_without_an_answer_is_asked_for_again() {
    let calls = Calls::default();
    let harness = Harness::new(copying(&calls)).await;
    harness.fail_next_transaction(TransactionFault::AnswerLost);
    harness.send_all(distinct(2)).await;
    assert_eq!(harness.status(0).unwrap().done_until, Some(0.into()));
    harness.advance(SECOND).await;
    assert_eq!(harness.status(0).unwrap().done_until, Some(2.into()));
    assert_done(&harness, 0..2, 2);
    assert_eq!((calls.len(), harness.errors().len()), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn after_an_unknown_outcome_the_partition_goes_on_from_the_groups_commit() {
    for (fault, settings, begun) in [
        (TransactionFault::UnknownButCommitted, unshared(), vec![0, 1, 2, 3]),
        (TransactionFault::UnknownAndAborted, unshared(), vec![0, 1, 0, 1, 2, 3]),
        (TransactionFault::UnknownButCommitted, "shop".into(), vec![0, 1, 2, 3]),
        (TransactionFault::UnknownAndAborted, "shop".into(), vec![0, 1, 2, 3, 0, 1, 2, 3]),
    ] {
        let calls = Calls::default();
        let harness = Harness::new(unforgiving(copying(&calls).max_messages(2).transactional(settings))).await;
        harness.fail_next_transaction(fault);
        harness.send_all(distinct(4)).await;
        harness.advance(SECOND).await;
        assert_done(&harness, 0..4, 4);
        assert_eq!(calls.begun(), begun);
        assert!(matches!(&transaction_errors(&harness)[..], [only] if only.contains("it is unknown whether")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_alone_that_a_rebalance_refuses_is_no_error_unless_that_goes_on() {
    for (refusals, errors) in [(2, 0), (7, 2)] {
        let harness = Harness::new(copying(&Calls::default())).await;
        harness.send_all(distinct(2)).await;
        (0..refusals).for_each(|_| harness.fail_next_transaction(TransactionFault::Refused));
        harness.partition(0).seek(1).await.unwrap();
        harness.advance(10 * SECOND).await;
        assert_done(&harness, [0, 1, 1], 2);
        assert_eq!(harness.errors_of(ErrorKind::COMMIT).len(), errors);
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_jobs_transaction_stops_the_app_and_blames_no_message() {
    /// Commits that have no job succeed.
    struct Brittle;

    impl Transact for Brittle {
        fn begin(&self) -> Pending<Result<Box<dyn Transaction>, KafkaError>> {
            Box::pin(async { Ok(Box::new(Self) as _) })
        }

        fn timeout(&self) -> std::time::Duration {
            30 * SECOND
        }
    }

    impl Transaction for Brittle {
        fn producer(&self) -> Producer {
            panic!("no producer")
        }

        fn commit(self: Box<Self>, _: GroupCommit) -> Pending<Result<(), Uncommitted>> {
            Box::pin(async { Ok(()) })
        }

        fn abort(self: Box<Self>) -> Pending<Result<(), KafkaError>> {
            Box::pin(async { Ok(()) })
        }
    }

    let route = copying(&Calls::default()).skip(SkipRule::permanent_failures().max_retries(0));
    let harness = Harness::new(route.transaction_source(|_| Brittle)).await;
    harness.send_all(distinct(1)).await;
    let error = harness.stop().await.unwrap_err().to_string();
    assert!(error.contains("transactions panicked: no producer"), "{error}");
    assert_eq!(harness.errors_of(ErrorKind::HANDLER).len(), 0);
}
