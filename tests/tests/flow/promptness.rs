//! Work starts when it arrives, and not when some timer comes round.
//!
//! A harness's clock stands still, so whatever has happened after a `send` took no time.

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Event, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Gate, Log, until, until_eq};

use crate::support::{HOUR, Member, Seen, millis, offsets};

/// Runs routes that no commit wakes.
async fn undisturbed(app: AppBuilder, partitions: u16) -> Harness {
    Harness::builder(app.commit_interval(HOUR)).partitions(partitions).commit_on_interval().start().await.unwrap()
}

#[tokio::test]
async fn a_partition_that_was_paused_or_backing_off_works_at_once_when_it_comes_back() {
    for (pauses, lost) in [(true, false), (true, true), (false, false), (false, true)] {
        let (seen, mended) = (Seen::default(), Gate::default());
        let state = (seen.clone(), mended.clone());
        let route = Route::each_with("orders", state, move |(seen, mended), message: Message, ctx| async move {
            match () {
                () if mended.is_open() => seen.note(&message),
                () if pauses => ctx.pause(HOUR)?,
                () => return Err(Failure::retry_after(HOUR)),
            }
            Ok(())
        });
        let harness = undisturbed(App::builder("shop").route(route), 1).await;
        harness.send(Record::to("orders")).await;
        harness.assert_state(0, if pauses { PartitionState::Paused } else { PartitionState::Waiting });
        mended.open();
        if lost {
            harness.lose().await;
        } else {
            harness.revoke(0).await;
        }
        harness.reassign().await;
        harness.send(Record::to("orders")).await;
        assert_eq!(seen.of(0), [0, 1]);
    }
}

#[tokio::test]
async fn each_burst_after_a_lull_is_handled_at_once() {
    let seen = Seen::default();
    let harness = undisturbed(App::builder("shop").route(seen.route("orders")), 1).await;
    for burst in 1..=6 {
        for _ in 0..burst * 10 {
            harness.set_insights(0, |_| {}).await;
            harness.advance(millis(100)).await;
        }
        harness.send_all((0..3).map(|_| Record::to("orders"))).await;
        assert_eq!(seen.of(0), offsets(0..burst * 3));
    }
}

#[tokio::test]
async fn beside_a_slow_topic_with_a_backlog_beyond_the_budget_a_new_message_is_handled_at_once() {
    let (slow, fast) = (Seen::default(), Seen::default());
    let crawling = Route::each_with("slow", slow.clone(), |slow, message: Message, _| async move {
        slow.note(&message);
        tokio::time::sleep(millis(1000)).await;
        Ok(())
    });
    let app = App::builder("shop").memory_budget(1 << 20).route(crawling).route(fast.route("fast"));
    let harness = undisturbed(app, 4).await;
    harness.send_all((0..8000).map(|n| Record::to("slow").partition(n % 4).payload(vec![b'x'; 1000]))).await;
    for count in 1..=20 {
        harness.send(Record::to("fast").partition(0)).await;
        assert_eq!(fast.len(), count);
        harness.advance(millis(370)).await;
    }
    assert!((4..100).contains(&slow.len()), "the slow topic has had {} calls", slow.len());
}

/// The listener also wakes by itself, which hides a lost signal, but tells observers each time.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_message_wakes_the_listener() {
    const HOPS: i64 = 100;
    let (fixture, pulses, hops) = (Fixture::new(1), Log::default(), Log::default());
    let state = (pulses.clone(), hops.clone());
    let route = Route::each_with(&fixture.topic, state, |(pulses, hops), message: Message, ctx| async move {
        hops.push(pulses.len());
        if message.offset().get() + 1 < HOPS {
            // The job's end wakes the listener too, so that comes first.
            let (producer, next) = (ctx.producer().clone(), Record::to(message.topic()));
            tokio::spawn(async move { producer.send(next).await.unwrap() });
        }
        Ok(())
    });
    let app = fixture.app().commit_interval(HOUR).statistics_interval(millis(0)).on_event(move |event| {
        if matches!(event, Event::EventsPolled { .. }) {
            pulses.push(());
        }
    });
    let member = Member::start(app, route).await;
    fixture.fill(0, 1);
    until_eq("each message to bring the next", HOPS as usize, || hops.len()).await;
    member.stop().await;
    assert!(hops.all().windows(2).any(|pair| pair[0] == pair[1]), "each message waited for the listener's timer");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_hundred_keys_behind_a_hot_one_end_before_its_thirtieth_message() {
    let fixture = Fixture::new(1);
    let key = |offset| if offset < 500 { "hot".to_owned() } else { format!("key-{offset}") };
    fixture.write(&fixture.topic, (0..600).map(|offset| (0, key(offset), "")));
    let (ended, hurry) = (Seen::default(), Gate::default());
    let state = (ended.clone(), hurry.clone());
    let route = Route::each_with(&fixture.topic, state, |(ended, hurry), message: Message, _| async move {
        if !hurry.is_open() {
            tokio::time::sleep(millis(50)).await;
        }
        ended.note(&message);
        Ok(())
    });
    let member = Member::start(fixture.app(), route.parallel_keys(ParallelKeys::by_key().concurrency(8))).await;
    until("the hot key's thirtieth message", || ended.of(0).contains(&29)).await;
    hurry.open();
    fixture.caught_up().await;
    member.stop().await;

    let ended = ended.of(0);
    assert_eq!(ended.iter().take_while(|offset| **offset != 29).filter(|offset| **offset >= 500).count(), 100);
    assert_eq!(Vec::from_iter(ended.iter().copied().filter(|offset| *offset < 500)), offsets(0..500));
    assert_eq!(ended.len(), 600);
}
