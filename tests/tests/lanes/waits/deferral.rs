//! Long waits in a topic: durable, in key order, and with the commit moving on.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;

use super::{DAY, MINUTE, Service};
use crate::support::*;

const STORE: &str = "orders.deferred";

fn deferring(route: Route, parallel: bool) -> Route {
    if parallel { route.parallel_keys(ParallelKeys::by_key()) } else { route }.defer(Defer::to(STORE))
}

/// Offset 0 asks to wait for a day, until the service is mended.
fn putting_off_the_first(calls: &Calls, service: &Service) -> Route {
    let service = service.clone();
    calls.route(move |offset, _| {
        std::future::ready(if offset == 0 && service.is_down() { Err(Failure::retry_after(DAY)) } else { Ok(()) })
    })
}

async fn disturb(harness: &Harness, how: &str) {
    match how {
        "crash" => harness.crash().await,
        "revoke" => harness.revoke(0).await,
        "lose" => harness.lose().await,
        _ => harness.stop().await.unwrap(),
    }
    if ["crash", "stop"].contains(&how) { harness.restart().await } else { harness.reassign().await }
}

#[tokio::test]
async fn a_wait_of_a_day_outlasts_its_owners_with_its_key_behind_it_and_ends_on_time() {
    for parallel in [false, true] {
        let (calls, service) = (Calls::default(), Service::default());
        let harness = Harness::new(deferring(putting_off_the_first(&calls, &service), parallel)).await;
        let due = harness.now() + DAY;
        for (round, how) in (1..).zip(["crash", "stop", "revoke", "lose"]) {
            harness.send_all(keyed("a b a")).await;
            harness.assert_committed(0, 3 * round);
            harness.advance(HOUR).await;
            disturb(&harness, how).await;
            let status = harness.status(0).unwrap();
            assert_eq!((status.deferred, status.held_bytes), (2 * round as u64, 0), "{how}");
            assert_eq!((status.state, status.lag_time), (PartitionState::Idle, Some(Duration::ZERO)), "{how}");
        }
        service.mend();
        harness.advance(due.duration_since(harness.now()).unwrap() - millis(10)).await;
        assert_eq!(sorted(calls.begun()), [0, 1, 4, 7, 10]);
        harness.advance(millis(100)).await;
        assert_eq!(calls.done(), Vec::from_iter(0..12));
        calls.assert_key_order();

        disturb(&harness, "crash").await;
        harness.advance(MINUTE).await;
        assert_eq!((calls.len(), harness.status(0).unwrap().deferred), (13, 0));
        harness.history().check().unwrap();
    }
}

#[tokio::test]
async fn a_handover_leaves_no_hole_behind_a_stuck_message_from_the_topic_and_the_next_owner_runs_it_at_once() {
    for how in ["stop", "revoke"] {
        let (calls, service, has_waited) = (Calls::default(), Service::default(), Service::default());
        let broken = service.clone();
        let route = calls.route(move |offset, _| {
            let result = match offset {
                0 if has_waited.is_down() => Err(Failure::retry_after(2 * MINUTE)),
                0 if broken.is_down() => Err(Failure::permanent("a bad release")),
                _ => Ok(()),
            };
            has_waited.mend();
            std::future::ready(result)
        });
        let route = route.backoff(Backoff::fixed(HOUR)).parallel_keys(ParallelKeys::by_key().metadata_limit(0));
        let harness = Harness::new(route.defer(Defer::to(STORE))).await;
        harness.send_all(keyed("a")).await;
        harness.advance(3 * MINUTE).await;
        harness.assert_state(0, PartitionState::Stuck);
        harness.send_all(keyed("a b")).await;
        harness.assert_committed(0, 1);

        service.mend();
        disturb(&harness, how).await;
        harness.advance(SECOND).await;
        assert_eq!(calls.begun(), [0, 0, 2, 0, 1], "{how}");
        harness.assert_committed(0, 3);
    }
}

#[tokio::test]
async fn attempts_are_kept_and_the_handler_and_the_dead_letter_see_the_original() {
    let seen = Log::default();
    let route = Route::each_with(TOPIC, seen.clone(), async |seen: Log<_>, message: Message, ctx: Context| {
        seen.push((ctx.attempt(), message));
        fail_if(true)
    });
    let route = route.backoff(Backoff::fixed(HOUR)).dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(2));
    let harness = Harness::new(deferring(route, false)).await;
    harness.skip_offsets(0, 7);
    let sent = harness.send(Record::to(TOPIC).key("a").payload("one book").header("tenant", "north")).await;
    for _ in 0..2 {
        disturb(&harness, "crash").await;
        harness.advance(HOUR + SECOND).await;
    }
    let content = |it: &Message| {
        format!(
            "{:?}",
            (
                it.position(),
                it.timestamp(),
                it.key(),
                it.payload(),
                Vec::from_iter(it.headers().map(|it| (it.name(), it.value())))
            )
        )
    };
    assert_eq!(seen.pick(|(attempt, it)| Some((*attempt, content(it)))), [1, 2, 3].map(|n| (n, content(&sent))));
    harness.assert_dead_lettered(0, [7]);
    let letter = &harness.dead_letters()[0];
    let header = |name| letter.header(name).and_then(|header| header.text());
    assert_eq!(["tenant", "source_attempts", "deferred_key"].map(header), [Some("north"), Some("3"), None]);
    assert_eq!(harness.status(0).unwrap().deferred, 0);
}

#[tokio::test]
async fn a_batch_waits_until_the_time_that_it_names() {
    for parallel in [false, true] {
        let handled = Log::default();
        let route = Route::batch_with(TOPIC, handled.clone(), async |handled: Log<i64>, batch: Batch, ctx: Context| {
            for message in &batch {
                let due = message.timestamp().unwrap() + if message.offset() == 1 { DAY } else { Duration::ZERO };
                if ctx.now() < due {
                    return Err(Failure::retry_at(due).at(message));
                }
                handled.push(message.offset().get());
                ctx.mark_as_consumed(message)?;
            }
            Ok(())
        });
        let harness = Harness::new(deferring(route, parallel)).await;
        harness.send_all(keyed("a b a b c")).await;
        harness.assert_committed(0, 5);
        disturb(&harness, "crash").await;
        harness.advance(DAY - SECOND).await;
        assert_eq!(sorted(handled.all()), [0, 2, 4]);
        harness.advance(SECOND).await;
        assert_eq!(handled.all()[3..], [1, 3]);
    }
}

#[tokio::test]
async fn no_commit_passes_a_message_that_is_not_stored() {
    let (calls, service) = (Calls::default(), Service::default());
    let harness = Harness::new(deferring(putting_off_the_first(&calls, &service), false)).await;
    harness.fail_sends_to(STORE);
    harness.send_all(keyed("a b a")).await;
    harness.advance(MINUTE).await;
    harness.assert_committed(0, 0);
    harness.assert_state(0, PartitionState::Stuck);
    assert!(harness.errors_of(Defer::ERROR)[0].to_string().contains("cannot store"));
    harness.heal_sends();
    harness.advance(MINUTE).await;
    harness.assert_committed(0, 3);
    assert_eq!((calls.begun(), harness.status(0).unwrap().deferred), (vec![0, 1], 2));
}

/// What an owner that hasn't noticed its loss would still write.
async fn write_again(harness: &Harness, record: &Message) {
    harness.send(Record::to(STORE).content_of(record).with_headers(record.headers())).await;
}

fn is_erased(harness: &Harness) -> bool {
    let records = harness.produced(STORE);
    let last: HashMap<_, _> = records.iter().map(|it| (it.key(), it.payload())).collect();
    last.values().all(Option::is_none)
}

#[tokio::test]
async fn what_an_earlier_owner_writes_late_brings_no_message_back() {
    let (calls, service) = (Calls::default(), Service::default());
    let harness = Harness::new(deferring(putting_off_the_first(&calls, &service), false)).await;
    harness.send_all(keyed("a a")).await;
    harness.advance(DAY + MINUTE).await;
    let late = harness.produced(STORE);
    assert_eq!(late.len(), 3, "two copies and a postponement");
    disturb(&harness, "lose").await;
    service.mend();
    harness.advance(DAY).await;
    harness.send_all(keyed("a")).await;
    assert_eq!(calls.done(), [0, 1, 2]);

    let before = calls.len();
    for how in ["crash", "stop"] {
        let written = harness.produced(STORE).len();
        for record in &late {
            write_again(&harness, record).await;
        }
        disturb(&harness, how).await;
        harness.advance(2 * DAY).await;
        assert_eq!((calls.len(), harness.status(0).unwrap().deferred), (before, 0));
        assert_eq!(Vec::from_iter(harness.produced(STORE)[written..].iter().map(Message::payload)), [None; 3]);
    }
    let errors = harness.errors_of(Defer::ERROR);
    assert!(errors.len() == 2 && errors.iter().all(|it| it.to_string().contains("2 late copies")), "{errors:?}");
}

#[tokio::test]
async fn a_message_that_is_read_again_keeps_its_wait_in_a_copy_of_its_new_owner() {
    let (calls, service) = (Calls::default(), Service::default());
    let harness = Harness::new(deferring(putting_off_the_first(&calls, &service), false)).await;
    harness.send_all(keyed("a")).await;
    disturb(&harness, "crash").await;
    harness.partition(0).seek(karafka_core::Offset::new(0)).await.unwrap();
    harness.advance(HOUR).await;
    let copies = harness.produced(STORE);
    assert!(copies.len() == 2 && copies[0].key() != copies[1].key(), "{copies:?}");
    disturb(&harness, "crash").await;
    service.mend();
    harness.advance(DAY - HOUR - MINUTE).await;
    assert_eq!((calls.len(), harness.status(0).unwrap().deferred), (1, 1));
    harness.advance(HOUR).await;
    assert!(calls.done() == [0] && is_erased(&harness));
}

#[tokio::test]
async fn a_guarded_message_that_fills_the_room_alone_is_given_up_on_in_one_outage() {
    let route = Route::each(TOPIC, async |message: Message, ctx: Context| -> Result<(), Failure> {
        let due = message.timestamp().unwrap() + HOUR;
        Err(if ctx.now() < due { Failure::retry_at(due) } else { "it is bad".into() })
    });
    let route = route.max_bytes(100).flood_guard(karafka_core::FloodGuard::new().burst(1));
    let harness =
        Harness::new(deferring(route.dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(0)), false)).await;
    harness.send_all(["a", "b"].map(|key| Record::to(TOPIC).key(key).payload([0; 1000]))).await;
    harness.advance(HOUR + 9 * MINUTE).await;
    harness.assert_dead_lettered(0, [0, 1]);
    assert_eq!(harness.errors_of(ErrorKind::OUTAGE).len(), 1);
}

#[tokio::test]
async fn a_foreign_record_is_reported_and_the_rest_go_on() {
    let (calls, service) = (Calls::default(), Service::default());
    let harness = Harness::new(deferring(putting_off_the_first(&calls, &service), false)).await;
    harness.send(Record::to(STORE).key("mine").payload("hello")).await;
    harness.send_all(keyed("a a")).await;
    disturb(&harness, "stop").await;
    assert!(harness.errors_of(Defer::ERROR)[0].to_string().contains("offset 0, and it is not a deferred message"));
    service.mend();
    harness.advance(DAY).await;
    assert_eq!(calls.done(), [0, 1]);
}

#[tokio::test]
async fn an_operator_can_skip_the_first_of_a_key_or_run_all_now() {
    let (calls, service) = (Calls::default(), Service::default());
    let route = calls.route(move |offset, ctx| {
        let is_early = [0, 2].contains(&offset) && service.is_down();
        std::future::ready(if is_early { Err(Failure::retry_at(ctx.now() + DAY)) } else { Ok(()) })
    });
    let harness = Harness::new(deferring(route, true)).await;
    harness.send_all(keyed("a a b")).await;
    assert!(harness.partition(0).skip(1).await.unwrap_err().to_string().contains("behind offset 0"));
    harness.partition(0).skip(0).await.unwrap();
    harness.partition(0).retry_now().await.unwrap();
    harness.advance(SECOND).await;
    assert_eq!((sorted(calls.begun()), calls.done()), (vec![0, 1, 2], vec![1]));
    harness.partition(0).retry_waiting_now().await.unwrap();
    harness.advance(SECOND).await;
    assert_eq!(calls.attempts(2).len(), 2);
}

#[tokio::test]
async fn many_keys_with_long_queues_come_back_in_order_within_a_small_budget() {
    let calls = Calls::default();
    let route = calls.route_for(TOPIC, |message, ctx| {
        let due: SystemTime = message.timestamp().unwrap() + HOUR;
        std::future::ready(if ctx.now() < due { Err(Failure::retry_at(due)) } else { Ok(()) })
    });
    let harness = Harness::builder(app(deferring(route, true)).memory_budget(64 << 10)).start().await.unwrap();
    harness.send_all((0..3000).map(|n| Record::to(TOPIC).key(format!("{}", n % 3 * (n % 50))).payload([0; 200]))).await;
    harness.advance(MINUTE).await;
    harness.assert_committed(0, 3000);
    harness.advance(HOUR).await;
    assert_eq!(calls.done(), Vec::from_iter(0..3000));
    calls.assert_key_order();
    assert!(harness.errors_of(ErrorKind::STUCK).is_empty());
}
