//! Which message gets a free slot.

use karafka_core::Event;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;

use super::keys;
use crate::support::*;

#[tokio::test]
async fn a_free_slot_takes_the_oldest_ready_key() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|offset| if offset == 0 { 3 } else { 1 }).parallel_keys(keys(2))).await;
    harness.send_all(keyed("a a b c b d e")).await;
    for running in [&[0, 2][..], &[0, 3], &[0, 4], &[1, 5], &[6]] {
        assert_eq!(calls.running(), running);
        harness.advance(SECOND).await;
    }
    harness.assert_committed(0, 7);
}

#[tokio::test]
async fn thousands_are_in_flight_from_one_partition_and_no_more_than_the_concurrency() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 1).parallel_keys(keys(2000))).await;
    harness.send_all(distinct(3000).chain(distinct(3000))).await;
    harness.advance(3 * SECOND).await;
    harness.assert_committed(0, 6000);
    assert_eq!((calls.peak(), calls.done()), (2000, Vec::from_iter(0..6000)));
    calls.assert_key_order();
}

#[tokio::test]
async fn a_hot_key_does_not_hold_up_the_keys_behind_it() {
    let calls = Calls::default();
    let route = calls.route(|_, _| async {
        tokio::time::sleep(millis(50)).await;
        Ok(())
    });
    let harness = Harness::new(route.parallel_keys(keys(8))).await;
    harness.send_all(keyed(&"hot ".repeat(500)).into_iter().chain(distinct(100))).await;
    harness.advance(30 * SECOND).await;
    harness.assert_committed(0, 600);
    let last_other = calls.pick(|call| call.ended.filter(|_| call.offset >= 500)).into_iter().max().unwrap();
    assert!(last_other < calls.pick(|call| (call.offset == 29).then_some(call.began))[0]);
    calls.assert_key_order();
}

#[tokio::test]
async fn messages_without_a_key_run_side_by_side_while_a_key_among_them_keeps_order() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 1).parallel_keys(keys(1000))).await;
    harness.send_all(keyed(&format!("key {}", "- ".repeat(19)).repeat(50))).await;
    assert_eq!(calls.running().len(), 951);
    harness.advance(50 * SECOND).await;
    harness.assert_committed(0, 1000);
    assert_eq!(calls.pick(|call| call.key.as_ref().map(|_| call.offset)), Vec::from_iter((0..1000).step_by(20)));
    calls.assert_key_order();
}

#[tokio::test]
async fn an_empty_key_is_a_key() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 1).parallel_keys(keys(8))).await;
    harness.send_all([Record::to(TOPIC).key(""), Record::to(TOPIC).key("")]).await;
    assert_eq!(calls.running(), [0]);
}

#[tokio::test]
async fn a_function_gives_the_key_and_unordered_has_none() {
    let by_parity = ParallelKeys::by(|message| Ok((message.offset().get() % 2).into()));
    for (settings, running) in [(ParallelKeys::by_key(), 1), (by_parity, 2), (ParallelKeys::unordered(), 4)] {
        let calls = Calls::default();
        let harness = Harness::new(calls.taking(|_| 1).parallel_keys(settings)).await;
        harness.send_all(keyed("a a a a")).await;
        assert_eq!(calls.running(), Vec::from_iter(0..running));
    }
}

#[tokio::test]
async fn messages_whose_key_function_fails_are_reported_and_keep_order_with_each_other() {
    let calls = Calls::default();
    let settings = ParallelKeys::by(|message| {
        assert!(message.offset() != 1, "a bug");
        fail_if(message.offset() == 2).map(|()| message.key().into())
    });
    let harness = Harness::new(calls.taking(|_| 1).parallel_keys(settings)).await;
    harness.send_all(keyed("a b c d")).await;
    assert_eq!(calls.running(), [0, 1, 3]);
    harness.advance(2 * SECOND).await;
    harness.assert_committed(0, 4);
    let reported: Vec<_> = harness.errors_of(ParallelKeys::ERROR).iter().map(|error| error.offset().unwrap()).collect();
    assert_eq!(reported, [1, 2]);
}

async fn send_distinct(harness: &Harness, partition: i32, count: usize) {
    harness.send_all(distinct(count).map(|record| record.partition(partition))).await;
}

#[tokio::test]
async fn partitions_share_the_routes_slots_evenly_and_one_alone_gets_them_all() {
    let calls = Calls::default();
    let app = app(calls.taking(|_| 1).parallel_keys(keys(12)));
    let harness = Harness::builder(app).partitions(3).start().await.unwrap();
    let shares = || [0, 1, 2].map(|partition| harness.status(partition).unwrap().running_jobs);
    for (partition, expected) in [(0, [12, 0, 0]), (1, [6, 6, 0]), (2, [4, 4, 4])] {
        send_distinct(&harness, partition, 200).await;
        harness.advance(2 * SECOND).await;
        assert_eq!(shares(), expected);
    }
    assert_eq!(calls.peak(), 12);
}

#[tokio::test]
async fn a_partition_whose_handlers_all_hang_leaves_a_slot_for_another() {
    let calls = Calls::default();
    let route = calls.route(|_, ctx| async move {
        work(if ctx.lane().partition() == 0 { 3600 } else { 0 }).await;
        Ok(())
    });
    let harness = Harness::builder(app(route.parallel_keys(keys(16)))).partitions(2).start().await.unwrap();
    send_distinct(&harness, 0, 100).await;
    send_distinct(&harness, 1, 100).await;
    harness.assert_committed(1, 100);
}

#[tokio::test]
async fn each_route_has_slots_of_its_own() {
    let calls = Calls::default();
    let route = |topic| calls.route_for(topic, |_, _| std::future::pending()).parallel_keys(keys(3));
    let harness = Harness::builder(app(route(TOPIC)).route(route("refunds"))).start().await.unwrap();
    harness.send_all([TOPIC, "refunds"].repeat(10).into_iter().map(Record::to)).await;
    assert_eq!(calls.running(), [0, 0, 1, 1, 2, 2]);
}

#[tokio::test]
async fn a_hung_message_does_not_hold_up_those_that_shared_its_job() {
    let (calls, jobs) = (Calls::default(), Log::default());
    let log = jobs.clone();
    let route = calls.taking(|offset| if offset == 50 { 3600 } else { 0 }).parallel_keys(keys(2));
    let app = app(route).on_event(move |event| {
        if let Event::JobStarted { messages, .. } = event {
            log.push(messages[0].offset().get()..=messages[messages.len() - 1].offset().get());
        }
    });
    let harness = Harness::builder(app).start().await.unwrap();
    harness.send_all(distinct(100)).await;
    assert!(jobs.all().iter().any(|job| job.contains(&50) && job.contains(&51)), "a fast handler's keys share jobs");
    assert_eq!(calls.done(), Vec::from_iter((0..100).filter(|offset| *offset != 50)));
    harness.assert_committed(0, 50);
}
