//! Which lane a message gets, how far lanes run apart, and what is committed meanwhile.

use std::collections::BTreeSet;

use karafka_core::prelude::*;
use karafka_pro::Partitioner;
use karafka_pro::prelude::*;
use karafka_testing::Harness;

use crate::support::*;

#[tokio::test]
async fn lanes_run_side_by_side_and_a_key_keeps_its_lane_and_its_order() {
    let calls = Calls::default();
    let route = calls.taking(|offset| 1 + offset as u32 % 3).max_messages(7);
    let harness = Harness::new(route.virtual_partitions(VirtualPartitions::by_key().max_partitions(4))).await;
    for _ in 0..2 {
        harness.send_all(distinct(30).chain(distinct(30))).await;
        harness.advance(200 * SECOND).await;
        harness.restart().await;
    }
    harness.assert_committed(0, 120);
    calls.assert_key_order();
    assert_eq!((calls.done(), calls.peak()), (Vec::from_iter(0..120), 4));
    let homes = BTreeSet::from_iter(calls.pick(|call| Some((call.key.clone(), call.lane))));
    assert_eq!(homes.len(), 30, "each key has one lane, in both processes");
}

#[tokio::test]
async fn messages_without_a_key_are_spread_evenly_though_they_come_one_by_one() {
    let calls = Calls::default();
    let lanes = VirtualPartitions::by_key().max_partitions(3);
    let harness = Harness::new(calls.taking(|_| 0).virtual_partitions(lanes)).await;
    for record in keyed("- - - - - -") {
        harness.send(record).await;
    }
    assert_eq!(sorted(calls.pick(|call| Some(call.lane))), [0, 0, 1, 1, 2, 2]);
}

#[tokio::test]
async fn a_key_function_and_a_reducer_pick_the_lane() {
    let calls = Calls::default();
    let lanes = VirtualPartitions::by(|message| Ok(message.payload().into())).max_partitions(3);
    let lanes = lanes.reducer(|key, lanes| Ok(key.len() % lanes));
    let harness = Harness::new(calls.taking(|_| 0).virtual_partitions(lanes)).await;
    harness.send_all(["x", "xx", "xxx", "xxxx"].map(|text| Record::to(TOPIC).key("same").payload(text))).await;
    assert_eq!(sorted(calls.pick(|call| Some((call.offset, call.lane)))), [(0, 1), (1, 2), (2, 0), (3, 1)]);
}

#[tokio::test]
async fn switched_off_or_with_one_lane_it_is_a_plain_route() {
    for lanes in [by_digit(4).enabled(false), by_digit(1)] {
        let calls = Calls::default();
        let route = calls.route(|offset, _| async move { fail_if(offset == 1).permanent() });
        let harness =
            Harness::new(route.dead_letter_queue(DeadLetterQueue::new("dlq")).virtual_partitions(lanes)).await;
        harness.send_all(keyed("3 2 1")).await;
        harness.assert_dead_lettered(0, [1]);
        harness.assert_committed(0, 3);
        let seen = calls.pick(|call| Some((call.offset, call.lane, call.collapsed)));
        assert_eq!(seen, [(0, 0, false), (1, 0, false), (2, 0, false)]);
    }
}

#[tokio::test]
async fn the_commit_is_the_end_of_the_unbroken_run_of_done_messages() {
    let calls = Calls::default();
    let route = calls.taking(|offset| [1, 3, 0, 5, 0][offset as usize]);
    let harness = Harness::new(route.virtual_partitions(by_digit(5))).await;
    harness.send_all(keyed("0 1 2 3 4")).await;
    assert_eq!(calls.done(), [2, 4]);
    for committed in [0, 1, 1, 3, 3, 5] {
        harness.assert_committed(0, committed);
        harness.advance(SECOND).await;
    }
}

#[tokio::test]
async fn a_lane_runs_ahead_of_a_slow_one_as_far_as_max_ahead() {
    let calls = Calls::default();
    let route = calls.taking(|offset| if offset == 0 { 60 } else { 0 }).max_messages(2);
    let harness = Harness::new(route.virtual_partitions(by_digit(2).max_ahead(10))).await;
    harness.send_all(keyed("0 1 1")).await;
    // The cap counts messages, not offsets.
    harness.skip_offsets(0, 100);
    harness.send_all(keyed(&"1 ".repeat(27))).await;
    assert_eq!(calls.done(), Vec::from_iter((1..3).chain(103..110)));
    harness.assert_committed(0, 0);
    harness.advance(60 * SECOND).await;
    harness.assert_committed(0, 130);
}

#[tokio::test]
async fn max_ahead_defaults_to_two_jobs_for_each_lane_and_at_least_a_thousand() {
    for (max_messages, window) in [(10, 1000), (300, 1200)] {
        let calls = Calls::default();
        let route = calls.taking(|offset| if offset == 0 { 60 } else { 0 }).max_messages(max_messages);
        let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
        harness.send_all(keyed(&format!("0 {}", "1 ".repeat(1500)))).await;
        assert_eq!(calls.len(), window);
    }
}

#[tokio::test]
async fn a_balanced_key_goes_to_the_least_loaded_lane_but_not_before_its_earlier_work_is_done() {
    let calls = Calls::default();
    let lanes = VirtualPartitions::by_key().max_partitions(2).balanced();
    let harness = Harness::new(calls.taking(|_| 1).virtual_partitions(lanes)).await;
    let lanes_of = |key: &str| calls.pick(|call| (call.key.as_deref() == Some(key.as_bytes())).then_some(call.lane));
    harness.send_all(keyed("a a")).await;
    harness.send_all(keyed("a")).await;
    assert_eq!(calls.running(), [0], "the other lane is idle, and the key still stays");
    harness.advance(10 * SECOND).await;

    harness.send_all(keyed("b b b")).await;
    harness.send_all(keyed("a")).await;
    harness.advance(10 * SECOND).await;
    assert_eq!((lanes_of("a"), lanes_of("b")), (vec![0, 0, 0, 1], vec![0, 0, 0]));
    calls.assert_key_order();
}

#[tokio::test]
async fn a_batch_whose_keys_are_unknown_runs_alone_on_the_first_lane_and_is_reported() {
    let digit = |key: &[u8], _| Ok(usize::from(key[0] - b'0'));
    let failing = VirtualPartitions::by(|message| fail_if(message.offset() == 3).map(|()| message.key().into()));
    let panicking = VirtualPartitions::by(|message| {
        assert!(message.offset() != 3, "no tenant");
        Ok(message.key().into())
    });
    let out_of_range = by_digit(8);
    for lanes in [failing.reducer(digit), panicking.reducer(digit), out_of_range] {
        let calls = Calls::default();
        let route = calls.taking(|offset| if offset == 0 { 2 } else { 1 });
        let harness = Harness::new(route.virtual_partitions(lanes)).await;
        for keys in ["1 2", "2 9 3", "4 5"] {
            harness.send_all(keyed(keys)).await;
        }
        for running in [&[0, 1][..], &[0], &[2], &[3], &[4], &[5, 6]] {
            assert_eq!(calls.running(), running);
            harness.advance(SECOND).await;
        }
        harness.assert_committed(0, 7);
        assert_eq!(calls.pick(|call| (call.lane == 0).then_some(call.offset)), [2, 3, 4]);
        let [error] = &harness.errors()[..] else { panic!("{:?}", harness.errors()) };
        let messages: Vec<_> = error.messages().iter().map(|message| message.offset().get()).collect();
        assert_eq!((error.kind(), error.offset(), messages), (Partitioner::ERROR, Some(3.into()), vec![2, 3, 4]));
    }
}

#[tokio::test]
async fn the_apps_concurrency_caps_the_lanes() {
    let calls = Calls::default();
    let app = app(calls.taking(|_| 1).virtual_partitions(by_digit(4))).concurrency(2);
    let harness = Harness::builder(app).start().await.unwrap();
    harness.send_all(keyed("0 1 2 3")).await;
    harness.advance(2 * SECOND).await;
    harness.assert_committed(0, 4);
    assert_eq!(calls.peak(), 2);
}
