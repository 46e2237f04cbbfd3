//! A failed assertion says what happened instead, and misuse says what to do.

use karafka_core::PartitionState;
use karafka_core::prelude::*;
use karafka_testing::Harness;

use crate::support::{MINUTE, SECOND, app, forwarding, noting, order};

#[track_caller]
fn fails_saying(assertion: impl FnOnce(), parts: &[&str]) {
    let text = Failure::catch(assertion).expect_err("the assertion fails").to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is missing from:\n{text}"));
}

#[tokio::test]
async fn a_wrong_commit_is_told_with_the_message_that_holds_it_back_and_the_last_events() {
    let harness = Harness::new(noting().0.backoff(Backoff::fixed(MINUTE))).await;
    harness.send_all(["book", "flaky", "writer"].map(order)).await;
    harness.advance(MINUTE + 20 * SECOND).await;
    let parts = [
        "the commit of orders/0 is 1, not 3",
        "orders/0 is Retrying: offset 1 has failed 2 times; the database is away; the next attempt is in 40.0s",
        "job 2 started [1, 2]",
    ];
    fails_saying(|| harness.assert_committed(0, 3), &parts);
}

#[tokio::test]
async fn a_missing_dead_letter_is_told_with_the_remedy() {
    let harness = Harness::new(noting().0).await;
    harness.send(order("poison")).await;
    let parts = ["the list of offsets dead-lettered from orders/0 is [], not [0]", "add a dead_letter_queue()"];
    fails_saying(|| harness.assert_dead_lettered(0, [0]), &parts);
    fails_saying(|| harness.assert_state(0, PartitionState::Idle), &["the state of orders/0 is Stuck, not Idle"]);
}

#[tokio::test]
async fn wrong_output_is_shown_beside_what_was_expected() {
    let harness = Harness::new(forwarding()).await;
    harness.send_all([order("book"), Record::to("orders")]).await;
    let parts = [r#"what was sent to invoices is ["book", "(a tombstone)"], not ["writer"]"#];
    fails_saying(|| harness.assert_produced("invoices", ["writer"]), &parts);
    fails_saying(|| harness.assert_produced("invoice", ["book"]), &["the app has sent to: invoices"]);
}

#[tokio::test]
async fn a_partition_that_is_away_or_does_not_exist_is_said_to_be() {
    let harness = Harness::new(noting().0).await;
    harness.revoke(0).await;
    fails_saying(|| harness.assert_state(0, PartitionState::Idle), &["the state of orders/0 is unassigned, not Idle"]);
    fails_saying(|| harness.assert_committed(1, 0), &["there is no orders/1", "HarnessBuilder::partitions"]);
}

#[tokio::test]
#[should_panic = "there is no order/0: the routes are for orders"]
async fn a_message_for_a_topic_without_a_route_is_refused() {
    Harness::new(noting().0).await.send(Record::to("order")).await;
}

#[tokio::test]
async fn invalid_settings_are_reported_as_build_would() {
    let error = Harness::builder(app(noting().0.max_messages(0))).start().await.unwrap_err();
    assert!(error.to_string().contains("max_messages"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
#[should_panic = "needs a plain #[tokio::test]"]
async fn a_runtime_whose_clock_cannot_be_paused_is_refused() {
    Harness::new(noting().0).await;
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_is_paused_already_will_do() {
    let harness = Harness::new(noting().0).await;
    harness.send(order("book")).await;
    harness.assert_committed(0, 1);
}

#[tokio::test]
async fn a_harness_without_partitions_is_refused() {
    let app = App::builder("shop").route(Route::each("orders", |_: Message, _: Context| async { Ok(()) }));
    let error = Harness::builder(app).partitions(0).start().await.unwrap_err();
    assert!(error.to_string().contains("partitions: must be at least 1"), "{error}");
}
