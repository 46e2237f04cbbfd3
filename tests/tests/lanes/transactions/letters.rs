//! Messages that are given up on: dead letters, skips and filters.

use karafka_core::extension::{Filter, FilterContext, Verdict};
use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::{Harness, TransactionFault};

use super::{Batches, LETTERS, assert_done, batch, copying, each, unforgiving};
use crate::support::{BACKOFF, Calls, SECOND, TOPIC, app, distinct, fail_if, offsets};

fn failing_at(offset: i64) -> Route {
    each(&Calls::default(), move |message, _| async move { fail_if(message.offset() == offset) })
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_takes_the_place_of_its_messages_records() {
    let unnamed = batch(&Batches::default(), async |batch, _| fail_if(offsets(&batch).contains(&2)));
    for route in [failing_at(2), unnamed] {
        let harness = Harness::new(unforgiving(route)).await;
        harness.send_all(distinct(5)).await;
        harness.assert_dead_lettered(0, [2]);
        assert_done(&harness, [0, 1, 3, 4], 5);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_that_cannot_be_sent_holds_the_commit_at_its_message() {
    let harness = Harness::new(unforgiving(failing_at(2))).await;
    harness.fail_sends_to(LETTERS);
    harness.send_all(distinct(4)).await;
    harness.advance(3 * BACKOFF).await;
    assert_done(&harness, 0..2, 2);
    harness.assert_state(0, PartitionState::Stuck);
    assert_eq!(harness.errors_of(ErrorKind::DEAD_LETTER).len(), 4);
    harness.heal_sends();
    harness.advance(BACKOFF).await;
    harness.assert_dead_lettered(0, [2]);
    assert_done(&harness, [0, 1, 3], 4);
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_is_stored_once_whatever_befalls_its_transaction() {
    use TransactionFault::*;
    for fault in [Refused, AnswerLost, UnknownButCommitted, UnknownAndAborted] {
        let route = Route::each(TOPIC, async |message: Message, _: Context| fail_if(message.offset() == 0));
        let route = route.transactional("shop").backoff(Backoff::fixed(BACKOFF));
        let harness = Harness::new(route.dead_letter_queue(DeadLetterQueue::new(LETTERS).max_retries(1))).await;
        harness.send_all(distinct(1)).await;
        harness.fail_next_transaction(fault);
        // Only a letter that may be lost makes its message come again, with new attempts.
        harness.advance(SECOND + BACKOFF * if fault == UnknownAndAborted { 2 } else { 1 }).await;
        assert_eq!(harness.errors_of(ErrorKind::STUCK).len(), 0, "{fault:?}");
        harness.assert_dead_lettered(0, [0]);
        assert_done(&harness, [], 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_operators_dead_letter_waits_for_the_messages_before_it() {
    let harness = Harness::new(failing_at(1).dead_letter_queue(DeadLetterQueue::new(LETTERS).max_retries(99))).await;
    harness.send_all(distinct(5)).await;
    let later = harness.partition(0).dead_letter(3);
    harness.advance(2 * BACKOFF).await;
    harness.assert_dead_lettered(0, []);
    assert_done(&harness, [0], 1);
    harness.partition(0).dead_letter(1).await.unwrap();
    later.await.unwrap();
    harness.settle().await;
    harness.assert_dead_lettered(0, [1, 3]);
    assert_done(&harness, [0, 2, 4], 5);
}

#[tokio::test(start_paused = true)]
async fn a_skipped_message_has_no_records_and_is_committed_though_no_job_follows() {
    let harness = Harness::new(failing_at(2).skip(SkipRule::permanent_failures().max_retries(1))).await;
    harness.send_all(distinct(3)).await;
    assert_done(&harness, 0..2, 2);
    harness.advance(BACKOFF).await;
    assert_done(&harness, 0..2, 3);
}

#[tokio::test(start_paused = true)]
async fn a_skip_beyond_the_commit_outlasts_an_unknown_outcome() {
    let harness = Harness::new(failing_at(0)).await;
    harness.send_all(distinct(4)).await;
    harness.partition(0).skip(2).await.unwrap();
    harness.fail_next_transaction(TransactionFault::UnknownAndAborted);
    harness.partition(0).skip(0).await.unwrap();
    harness.advance(SECOND).await;
    assert_done(&harness, [1, 3], 4);
}

#[tokio::test(start_paused = true)]
async fn what_a_filter_drops_is_committed_with_the_next_job_or_alone() {
    struct Even;

    impl Filter for Even {
        fn check(&mut self, message: &Message, _: &FilterContext<'_>) -> Verdict {
            if message.offset().get() % 2 == 0 { Verdict::Pass } else { Verdict::Drop }
        }
    }

    let route = copying(&Calls::default()).filter(|_| Even);
    let harness = Harness::builder(app(route)).commit_on_interval().start().await.unwrap();
    harness.send_all(distinct(5)).await;
    assert_done(&harness, [0, 2, 4], 5);
    harness.send_all(distinct(1)).await;
    harness.advance(10 * SECOND).await;
    assert_done(&harness, [0, 2, 4], 6);
}
