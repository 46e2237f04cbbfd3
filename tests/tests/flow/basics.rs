//! The main job, under each group protocol.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind};
use karafka_tests::{Fixture, Journal, Log};

async fn consumes_retries_and_dead_letters(fixture: &Fixture, app: AppBuilder) {
    fixture.fill_all(100);
    let (handled, journal) = (Log::default(), Journal::default());
    let handler = |handled: Log<(i32, i64)>, message: Message, ctx: Context| async move {
        match message.offset().get() {
            10 if ctx.attempt() < 3 => return Err("the database is away".into()),
            20 => return Err(Failure::permanent("poison")),
            offset => handled.push((message.partition().get(), offset)),
        }
        Ok(())
    };
    let letters = fixture.another_topic("dlq", 1);
    let route = Route::each_with(&fixture.topic, handled.clone(), handler)
        .backoff(Backoff::fixed(Duration::from_millis(10)))
        .dead_letter_queue(DeadLetterQueue::new(&letters));
    let running = app.route(route).observer(journal.clone()).build().unwrap().start().await.unwrap();
    fixture.caught_up().await;
    running.stop().await.unwrap();

    for partition in 0..3 {
        let offsets = handled.pick(|(which, offset)| (*which == partition).then_some(*offset));
        assert_eq!(offsets, (0..100).filter(|offset| *offset != 20).collect::<Vec<_>>());
    }
    assert_eq!(fixture.kafka.end_offset(&letters, 0).unwrap(), 3);
    assert_eq!(journal.errors(ErrorKind::HANDLER).len(), 9);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_cooperative_member_consumes_retries_and_dead_letters() {
    let fixture = Fixture::new(3);
    consumes_retries_and_dead_letters(&fixture, fixture.app()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_eager_member_consumes_retries_and_dead_letters() {
    let fixture = Fixture::new(3);
    consumes_retries_and_dead_letters(&fixture, fixture.app().consumer_kafka("partition.assignment.strategy", "range"))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_kip_848_member_consumes_retries_and_dead_letters() {
    let fixture = Fixture::new(3);
    consumes_retries_and_dead_letters(&fixture, fixture.app_of_kip_848()).await;
}
