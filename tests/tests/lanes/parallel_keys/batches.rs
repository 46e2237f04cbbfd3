//! Parallel keys with handlers that take batches, keep instances, or block.

use std::collections::HashMap;

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Gate, Log, until};
use tokio::time::Instant;

use super::keys;
use crate::support::*;

#[tokio::test]
async fn a_batch_holds_many_keys_in_order_and_no_key_is_in_two_running_batches() {
    let batches = Log::default();
    let handler = |batches: Log<(Batch, Instant, Instant)>, batch: Batch, _| async move {
        let began = Instant::now();
        work(1 + batch[0].offset().get() as u32 % 3).await;
        batches.push((batch, began, Instant::now()));
        Ok(())
    };
    let route = Route::batch_with(TOPIC, batches.clone(), handler).max_messages(16);
    let harness = Harness::new(route.parallel_keys(keys(4))).await;
    let mut random = fastrand::Rng::with_seed(1);
    harness.send_all((0..600).map(|_| Record::to(TOPIC).key(random.u8(..40).to_string()))).await;
    harness.advance(600 * SECOND).await;
    harness.assert_committed(0, 600);

    let (batches, mut last) = (batches.all(), HashMap::new());
    for (index, (batch, began, ended)) in batches.iter().enumerate() {
        assert!(batch.len() <= 16);
        for message in batch {
            if let Some((offset, other, free)) = last.insert(message.key(), (message.offset(), index, ended)) {
                assert!(offset < message.offset() && (other == index || free <= began), "{message:?}");
            }
        }
    }
    assert_eq!(batches.iter().map(|(batch, ..)| batch.len()).sum::<usize>(), 600);
    assert!(batches.iter().any(|(batch, ..)| batch.iter().any(|message| message.key() != batch[0].key())));
    assert_eq!(batches.iter().filter(|(_, began, _)| *began == batches[0].1).count(), 4, "all slots are used at once");
}

#[tokio::test]
async fn one_bad_message_in_a_batch_fails_only_itself_named_or_not() {
    for names_it in [true, false] {
        let done = Log::default();
        let handler = move |done: Log<i64>, batch: Batch, _| async move {
            if let Some(bad) = batch.iter().find(|message| message.offset() == 5) {
                return if names_it { fail_if(true).at(bad) } else { fail_if(true) };
            }
            offsets(&batch).into_iter().for_each(|offset| done.push(offset));
            Ok(())
        };
        let route = Route::batch_with(TOPIC, done.clone(), handler).backoff(Backoff::fixed(BACKOFF));
        let route = route.dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(1));
        let harness = Harness::new(route.parallel_keys(keys(1))).await;
        harness.send_all(distinct(8).chain(distinct(8))).await;
        let others = Vec::from_iter((0..16).filter(|offset| ![5, 13].contains(offset)));
        assert_eq!(sorted(done.all()), others, "other keys wait for no backoff");

        harness.advance(BACKOFF).await;
        harness.assert_dead_lettered(0, [5]);
        harness.assert_committed(0, 16);
        assert_eq!(done.all()[14..], [13]);
    }
}

#[tokio::test]
async fn a_batch_that_asks_for_a_retry_after_waits_as_a_whole_while_other_keys_go_on() {
    let batches = Log::default();
    let handler = |batches: Log<Vec<i64>>, batch: Batch, _| async move {
        batches.push(offsets(&batch));
        if batches.len() == 1 { Err(Failure::retry_after(60 * SECOND)) } else { Ok(()) }
    };
    let harness = Harness::new(Route::batch_with(TOPIC, batches.clone(), handler).parallel_keys(keys(1))).await;
    harness.send_all(keyed("a b c")).await;
    harness.send_all(keyed("b d")).await;
    assert_eq!(batches.all(), [&[0, 1, 2][..], &[4]]);
    harness.advance(60 * SECOND).await;
    assert_eq!(batches.all()[2..].concat(), [0, 1, 2, 3]);
    harness.assert_committed(0, 5);
}

#[tokio::test]
async fn a_consumer_has_an_instance_for_each_slot_in_use_and_each_is_shut_down() {
    struct Slot(Log<&'static str>);

    impl Consumer for Slot {
        async fn consume(&mut self, _: &Batch, _: &Context) -> Result<(), Failure> {
            work(1).await;
            Ok(())
        }

        async fn shutdown(&mut self, _: &Context) -> Result<(), Failure> {
            self.0.push("shutdown");
            Ok(())
        }
    }

    let notes = Log::default();
    let log = notes.clone();
    let open = move |_| {
        log.push("open");
        std::future::ready(Ok(Slot(log.clone())))
    };
    let harness = Harness::new(Route::consumer(TOPIC, open).parallel_keys(keys(100))).await;
    for _ in 0..5 {
        harness.send_all(distinct(3)).await;
        harness.advance(SECOND).await;
    }
    harness.stop().await.unwrap();
    harness.assert_committed(0, 15);
    assert_eq!(notes.all(), [["open"; 3], ["shutdown"; 3]].concat());
}

#[tokio::test]
async fn a_blocking_handlers_failure_parks_only_its_key() {
    let done = Log::default();
    let log = done.clone();
    let handler = move |message: Message, ctx: Context| {
        fail_if(message.offset() == 0 && ctx.attempt() == 1).map(|()| log.push(message.offset().get()))
    };
    let route = Route::each_blocking(TOPIC, handler).backoff(Backoff::fixed(BACKOFF));
    let harness = Harness::new(route.parallel_keys(keys(4))).await;
    harness.send_all(keyed("a b a c")).await;
    assert_eq!(sorted(done.all()), [1, 3]);
    harness.advance(BACKOFF).await;
    assert_eq!(done.all()[2..], [0, 2]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn on_kafka_batches_pass_one_that_is_held_and_each_key_keeps_its_order() {
    let (fixture, done, gate) = (Fixture::new(1), Log::default(), Gate::default());
    fixture.write(&fixture.topic, (0..2000).map(|offset| (0, (offset % 100).to_string(), "")));
    let handler = async |(done, gate): (Log<i64>, Gate), batch: Batch, _| {
        if offsets(&batch).contains(&0) {
            gate.pass().await;
        }
        offsets(&batch).into_iter().for_each(|offset| done.push(offset));
        Ok(())
    };
    let route = Route::batch_with(&fixture.topic, (done.clone(), gate.clone()), handler).max_messages(10);
    let running = start(fixture.app().route(route.parallel_keys(keys(4)))).await;
    until("the keys outside the held batch are done", || done.len() >= 1800).await;
    assert!(fixture.committed(0).is_none_or(|offset| offset == 0) && done.all().iter().all(|offset| offset % 100 != 0));

    gate.open();
    fixture.caught_up().await;
    running.stop().await.unwrap();
    for key in 0..100 {
        assert_eq!(
            done.pick(|offset| (offset % 100 == key).then_some(*offset)),
            Vec::from_iter((key..2000).step_by(100))
        );
    }
}
