//! Users' values that panic when they are dropped, and runtimes that are dropped or unfit.

use karafka_core::extension::Filter;
use karafka_core::prelude::*;
use karafka_core::{ErrorKind, Phase, RunError};
use karafka_testing::Harness;
use karafka_tests::{Fixture, Gate, Log, until};

use crate::support::{HOUR, Member, Seen, millis, offsets};

struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("it was dropped unflushed");
    }
}

impl Filter for Bomb {}

/// Does what each message's key says.
struct Fragile {
    seen: Seen,
    _bomb: Bomb,
}

impl Fragile {
    fn route(seen: &Seen) -> Route {
        let seen = seen.clone();
        let open = move |_| std::future::ready(Ok(Self { seen: seen.clone(), _bomb: Bomb }));
        Route::consumer("orders", open).max_messages(1).dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(0))
    }
}

impl Consumer for Fragile {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        match batch[0].key().unwrap_or_default() {
            b"hangs" => std::future::pending().await,
            b"panics" => panic!("a bug"),
            b"fails" => return Err("poison".into()),
            _ => self.seen.note(&batch[0]),
        }
        Ok(ctx.mark_as_consumed(&batch[0])?)
    }
}

fn keyed(keys: &str) -> impl Iterator<Item = Record> {
    keys.split(' ').map(|key| Record::to("orders").key(key))
}

fn bombs(harness: &Harness, kind: ErrorKind) -> usize {
    harness.errors_of(kind).iter().filter(|error| error.to_string().contains("dropped unflushed")).count()
}

#[tokio::test]
async fn an_instance_that_panics_when_it_is_replaced_gets_no_message_dead_lettered() {
    let seen = Seen::default();
    let harness = Harness::new(Fragile::route(&seen).manual_offsets()).await;
    harness.send_all(keyed("good fails good good")).await;
    harness.advance(HOUR).await;
    harness.assert_dead_lettered(0, [1]);
    harness.partition(0).seek(Offset::new(3)).await.unwrap();
    harness.advance(HOUR).await;

    harness.assert_dead_lettered(0, [1]);
    harness.assert_committed(0, 4);
    assert_eq!((seen.of(0), bombs(&harness, ErrorKind::HOOK)), (vec![0, 2, 3, 3], 2));
    harness.stop().await.unwrap();
    assert_eq!(bombs(&harness, ErrorKind::HOOK), 3);
}

#[tokio::test]
async fn a_call_that_panics_again_as_it_is_cancelled_has_still_timed_out() {
    let function = Route::each("orders", |message: Message, _| async move {
        if message.key() == Some(b"hangs") {
            let _bomb = Bomb;
            std::future::pending::<()>().await;
        }
        Ok(())
    });
    let function = function.dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(0));
    for route in [function, Fragile::route(&Seen::default())] {
        let harness = Harness::new(route.timeout(millis(1000))).await;
        harness.send_all(keyed("good hangs good")).await;
        harness.advance(millis(2000)).await;
        harness.assert_dead_lettered(0, [1]);
        harness.assert_committed(0, 3);
        assert!(harness.errors_of(ErrorKind::HANDLER)[0].to_string().contains("timed out"));
        assert_eq!(bombs(&harness, ErrorKind::HOOK), 1);
    }
}

#[tokio::test]
async fn a_consumer_that_panics_and_then_panics_in_its_drop_does_not_abort_the_process() {
    let seen = Seen::default();
    let harness = Harness::new(Fragile::route(&seen)).await;
    harness.send_all(keyed("good panics good")).await;
    harness.assert_dead_lettered(0, [1]);
    assert_eq!((seen.of(0), bombs(&harness, ErrorKind::HOOK)), (vec![0, 2], 1));
}

#[tokio::test]
async fn a_start_from_that_panics_as_it_is_cancelled_is_asked_again() {
    let (seen, asked) = (Seen::default(), Log::default());
    let route = seen.route("orders").timeout(millis(1000)).start_from(move |_| {
        asked.push(());
        let hangs = asked.len() == 1;
        async move {
            if hangs {
                let _bomb = Bomb;
                std::future::pending::<()>().await;
            }
            Ok(Some(1.into()))
        }
    });
    let harness = Harness::new(route).await;
    harness.send_all(keyed("a b c")).await;
    harness.advance(HOUR).await;
    assert_eq!((seen.of(0), bombs(&harness, ErrorKind::HOOK)), (vec![1, 2], 1));
}

#[tokio::test]
async fn filters_that_panic_when_their_partition_goes_leave_the_others_working() {
    let seen = Seen::default();
    let route = seen.route("orders").filter(|_| Bomb).filter(|_| Bomb);
    let harness = Harness::builder(App::builder("shop").route(route)).partitions(2).start().await.unwrap();
    harness.revoke(0).await;
    harness.send(Record::to("orders").partition(1)).await;
    harness.assert_committed(1, 1);
    harness.stop().await.unwrap();
    assert_eq!(bombs(&harness, ErrorKind::EXTENSION), 4);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn an_app_whose_runtime_shuts_down_commits_and_hands_its_partitions_on() {
    let runtime = || tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (fixture, seen, gate) = (Fixture::new(1), Seen::default(), Gate::default());
    fixture.fill(0, 10);
    let (noted, held) = (seen.clone(), gate.clone());
    let route = Route::each_blocking(&fixture.topic, move |message, _| {
        if message.offset() == 5 {
            held.pass_blocking();
        }
        noted.note(&message);
        Ok(())
    });
    let orphan = runtime().block_on(async {
        let member = Member::start(fixture.app().commit_interval(HOUR).shutdown_timeout(HOUR), route).await;
        until("the handler to block", || gate.waiting() == 1).await;
        member
    });

    runtime().block_on(async {
        until("the stop", || orphan.handle.phase() == Phase::Stopped).await;
        let error = orphan.handle.stopped().await.unwrap_err();
        assert!(matches!(&error, RunError::System(text) if text.contains("runtime")), "{error}");
        assert_eq!(fixture.committed(0), Some(5));
        gate.open();
        until("the abandoned call to end", || seen.len() > 5).await;
        let rest = Seen::default();
        let next = Member::start(fixture.app(), rest.route(&fixture.topic)).await;
        fixture.caught_up().await;
        next.stop().await;
        assert_eq!((seen.of(0), rest.of(0)), (offsets(0..6), offsets(5..10)));
    });
}

#[test]
fn a_runtime_without_timers_is_refused_at_the_start() {
    let app = App::builder("shop").brokers("127.0.0.1:1").route(Seen::default().route("orders")).build().unwrap();
    let error = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(app.start()).unwrap_err();
    assert!(matches!(&error, RunError::System(text) if text.contains("enable_all")), "{error}");
}
