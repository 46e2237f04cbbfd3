//! The partitioner's promises, in a running app.

use karafka_core::prelude::*;
use karafka_pro::Partitioner;
use karafka_pro::prelude::*;
use karafka_testing::Harness;

use crate::support::*;

fn lanes_by_offset(calls: &Calls) -> Vec<u16> {
    sorted(calls.pick(|call| Some((call.offset, call.lane)))).into_iter().map(|(_, lane)| lane).collect()
}

/// The values are XXH3's of "a" and "abc". A release must not move a key to another lane.
#[tokio::test]
async fn the_default_reducer_is_stable_across_releases() {
    let calls = Calls::default();
    let lanes = VirtualPartitions::by_key().max_partitions(1000);
    let harness = Harness::new(calls.taking(|_| 0).virtual_partitions(lanes)).await;
    harness.send_all(keyed("a abc")).await;
    assert_eq!(
        lanes_by_offset(&calls),
        [0xe6c6_32b6_1e96_4e1f_u64, 0x78af_5f94_892f_3950].map(|hash| (hash % 1000) as u16)
    );
}

#[tokio::test]
async fn the_default_reducer_spreads_similar_keys_evenly() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 0).virtual_partitions(VirtualPartitions::by_key())).await;
    harness.send_all((0..1600).map(|number| Record::to(TOPIC).key(format!("user-{}", number * 8)))).await;
    let lanes = lanes_by_offset(&calls);
    assert!((0..8).all(|lane| (150..250).contains(&lanes.iter().filter(|other| **other == lane).count())));
}

#[tokio::test]
async fn the_key_function_is_not_called_when_off_or_with_one_lane() {
    let lanes = VirtualPartitions::by(|_| Err("the key is not needed".into()));
    for lanes in [lanes.clone().enabled(false), lanes.max_partitions(1)] {
        let calls = Calls::default();
        let harness = Harness::new(calls.taking(|_| 0).virtual_partitions(lanes)).await;
        harness.send_all(keyed("a b")).await;
        assert_eq!((lanes_by_offset(&calls), harness.errors().len()), (vec![0, 0], 0));
    }
}

#[tokio::test]
async fn a_failing_reducer_is_reported_under_the_documented_type_with_its_error() {
    let calls = Calls::default();
    let lanes = VirtualPartitions::by_key().reducer(|_, _| Err("no such tenant".into()));
    let harness = Harness::new(calls.taking(|_| 0).virtual_partitions(lanes)).await;
    harness.send_all(keyed("a b")).await;
    harness.assert_committed(0, 2);
    let [error] = &harness.errors()[..] else { panic!("{:?}", harness.errors()) };
    assert_eq!(error.kind().as_str(), "virtual_partitions.partitioner.error");
    assert!(error.to_string().contains("no such tenant"), "{error}");
}

#[tokio::test]
async fn it_can_be_a_routes_plain_partitioner_and_still_sees_the_lanes_load() {
    let calls = Calls::default();
    let settings = VirtualPartitions::by_key().max_partitions(2).balanced();
    let harness = Harness::new(calls.taking(|_| 5).partitioner(move |_| Partitioner::new(&settings))).await;
    for key in ["a", "b", "b"] {
        harness.send_all(keyed(key)).await;
    }
    harness.advance(10 * SECOND).await;
    assert_eq!(lanes_by_offset(&calls), [0, 1, 1]);
}

#[tokio::test]
async fn of_two_requests_for_a_collapse_in_one_call_the_highest_wins() {
    let calls = Calls::default();
    let route = calls.route(|offset, ctx| async move {
        [3, 1].into_iter().filter(|_| offset == 0).for_each(|until| ctx.collapse_until(until));
        Ok(())
    });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    for keys in ["0", "1 1 1 1"] {
        harness.send_all(keyed(keys)).await;
    }
    assert_eq!(calls.collapsed(), [1, 2, 3]);
}
