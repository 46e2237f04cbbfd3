//! Routes that are assigned their partitions.

mod kafka;

use karafka_core::ErrorKind;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;

use crate::support::{BACKOFF, TOPIC, app, fail_if, sorted};

/// Notes each attempt's partition and offset. `bad` always fails, and `flaky` once.
fn noting(topic: &str, seen: &Log<(i32, i64)>) -> Route {
    Route::each_with(topic, seen.clone(), |seen, message: Message, ctx: Context| async move {
        seen.push((message.partition().get(), message.offset().get()));
        match message.text()? {
            "bad" => Err(Failure::permanent("it makes no sense")),
            value => fail_if(value == "flaky" && ctx.attempt() == 1),
        }
    })
}

#[tokio::test]
async fn only_the_assigned_partitions_are_consumed_with_retries_dead_letters_and_lanes() {
    let seen = Log::default();
    let route = noting(TOPIC, &seen)
        .assign([2, 0, 2])
        .parallel_keys(ParallelKeys::by_key())
        .backoff(Backoff::fixed(BACKOFF).without_jitter())
        .dead_letter_queue(DeadLetterQueue::new("orders.dlq"));
    let harness = Harness::builder(app(route)).partitions(3).start().await.unwrap();
    let record = |(partition, value): (i32, &str)| Record::to(TOPIC).partition(partition).key(value).payload(value);
    harness.send_all([(0, "flaky"), (0, "good"), (1, "good"), (2, "bad")].map(record)).await;
    assert_eq!(sorted(seen.all()), [(0, 0), (0, 1), (2, 0)]);
    harness.assert_dead_lettered(2, [0]);

    harness.advance(BACKOFF).await;
    harness.restart().await;
    assert_eq!([0, 1, 2].map(|partition| harness.committed(partition).map(Offset::get)), [Some(2), None, Some(1)]);
    assert_eq!((seen.len(), harness.status(1)), (4, None));
}

#[tokio::test]
async fn a_partition_that_does_not_exist_is_reported_once_and_the_others_are_consumed() {
    let seen = Log::default();
    let harness = Harness::builder(app(noting(TOPIC, &seen).assign([1, 5]))).partitions(2).start().await.unwrap();
    harness.send(Record::to(TOPIC).partition(1).payload("good")).await;
    harness.create_topic("another").await;
    harness.assert_committed(1, 1);
    let errors = harness.errors_of(ErrorKind::CLIENT);
    let expected = "cannot assign partition 5 of orders: the topic's partitions are 0 to 1";
    assert!(matches!(&errors[..], [only] if only.to_string().contains(expected)), "{errors:?}");
}
