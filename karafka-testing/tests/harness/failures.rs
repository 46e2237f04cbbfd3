//! Retries, dead letters and a producer that fails.

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState, RunError};
use karafka_testing::Harness;

use crate::support::{MINUTE, SECOND, TOPIC, forwarding, noting, order};

#[tokio::test]
async fn a_message_is_retried_after_each_ten_minute_backoff_and_then_dead_lettered() {
    let (route, seen) = noting();
    let route = route.backoff(Backoff::fixed(10 * MINUTE));
    let harness = Harness::new(route.dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(2))).await;
    harness.send_all([order("flaky").key("ann"), order("book")]).await;
    harness.advance(10 * MINUTE - SECOND).await;
    harness.assert_state(0, PartitionState::Retrying);
    assert_eq!(seen.all(), [0]);

    harness.advance(10 * MINUTE + SECOND).await;
    assert_eq!(seen.all(), [0, 0, 0, 1]);
    harness.assert_dead_lettered(0, [0]);
    harness.assert_committed(0, 2);
    let letter = &harness.dead_letters()[0];
    assert_eq!((letter.topic().as_str(), letter.key()), ("dlq", Some(&b"ann"[..])));
    assert_eq!(letter.header("source_attempts").unwrap().text(), Some("3"));
    assert_eq!(harness.errors_of(ErrorKind::HANDLER).len(), 3);
}

#[tokio::test]
async fn a_message_is_not_done_while_its_sends_fail() {
    let harness = Harness::new(forwarding()).await;
    harness.fail_sends();
    harness.send(order("book")).await;
    harness.advance(MINUTE).await;
    harness.assert_produced("invoices", []);
    harness.assert_committed(0, 0);

    harness.heal_sends();
    harness.advance(MINUTE).await;
    harness.assert_produced("invoices", ["book"]);
    harness.assert_committed(0, 1);
}

#[tokio::test]
async fn a_dead_letter_that_is_refused_holds_the_commit() {
    let route = Route::each(TOPIC, async |message: Message, ctx: Context| {
        ctx.producer().send(Record::to("audit").content_of(&message)).await?;
        Err(Failure::permanent("it makes no sense"))
    });
    let harness = Harness::new(route.dead_letter_queue(DeadLetterQueue::new("dlq"))).await;
    harness.fail_sends_to("dlq");
    harness.send(order("book")).await;
    harness.advance(MINUTE).await;
    harness.assert_produced("audit", ["book"]);
    harness.assert_dead_lettered(0, []);
    harness.assert_committed(0, 0);

    harness.heal_sends();
    harness.advance(MINUTE).await;
    harness.assert_dead_lettered(0, [0]);
    harness.assert_committed(0, 1);
}

#[tokio::test]
async fn an_operator_skips_a_message_that_is_stuck() {
    let harness = Harness::new(noting().0).await;
    harness.send_all(["poison", "book"].map(order)).await;
    harness.assert_state(0, PartitionState::Stuck);
    let blocker = harness.status(0).unwrap().blocker.unwrap();
    harness.partition(0).skip(blocker.offset).await.unwrap();
    harness.settle().await;
    harness.assert_committed(0, 2);
}

#[tokio::test]
async fn a_fatal_failure_is_what_the_stop_returns() {
    let harness = Harness::new(Route::each(TOPIC, async |_, _| Err(Failure::fatal("the disk is full")))).await;
    harness.send(order("book")).await;
    assert!(matches!(harness.stop().await, Err(RunError::Fatal(why)) if why.to_string().contains("the disk is full")));
    harness.assert_committed(0, 0);
}

#[tokio::test]
async fn an_operators_dead_letter_of_a_message_that_never_failed_says_so() {
    let route = Route::batch(TOPIC, async |_, _| Ok(())).min_messages(2).max_wait_time(10 * MINUTE);
    let harness = Harness::new(route.dead_letter_queue(DeadLetterQueue::new("dlq"))).await;
    harness.send(order("book")).await;
    harness.partition(0).dead_letter(0).await.unwrap();
    let letter = &harness.dead_letters()[0];
    let headers = ["source_attempts", "source_error"].map(|name| letter.header(name).unwrap().text());
    assert_eq!(headers, [Some("0"), Some("an operator's command")]);
}
