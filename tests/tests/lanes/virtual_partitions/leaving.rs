//! Revocation, stop and loss while lanes are apart.

use karafka_core::ErrorKind;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Gate;

use crate::support::*;

#[tokio::test]
async fn a_stop_or_a_revocation_closes_the_holes_and_repeats_nothing() {
    for stops in [true, false] {
        let calls = Calls::default();
        let route = calls.taking(|offset| if offset % 2 == 0 { 3 } else { 0 });
        let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
        harness.send_all(keyed("0 1 0 1 0 1 0 0 0")).await;
        assert_eq!(calls.done(), [1, 3, 5]);
        if stops {
            harness.stop().await.unwrap();
        } else {
            harness.revoke(0).await;
            harness.advance(20 * SECOND).await;
        }
        harness.assert_committed(0, 6);
        assert_eq!(calls.len(), 6, "nothing starts above what is done");

        if stops {
            harness.restart().await
        } else {
            harness.reassign().await
        }
        harness.advance(10 * SECOND).await;
        assert_eq!(calls.done(), Vec::from_iter(0..9));
    }
}

#[tokio::test]
async fn a_stop_waits_for_no_retry_and_the_next_owner_starts_spread_at_the_failure() {
    let (calls, mended) = (Calls::default(), Gate::default());
    let gate = mended.clone();
    let route = calls.route(move |offset, _| std::future::ready(fail_if(offset == 1 && !gate.is_open())));
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1 0")).await;
    harness.stop().await.unwrap();
    harness.assert_committed(0, 1);
    assert_eq!(calls.attempts(1), [1]);

    mended.open();
    harness.restart().await;
    harness.assert_committed(0, 3);
    assert_eq!((calls.done(), calls.collapsed()), (vec![0, 1, 2, 2], vec![]));
}

#[tokio::test]
async fn a_hung_lane_is_cancelled_at_the_deadline_and_the_commit_stops_at_it() {
    let calls = Calls::default();
    let route = calls.taking(|offset| if offset == 1 { 3600 } else { 0 });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1 0")).await;
    harness.revoke(0).await;
    harness.advance(20 * SECOND).await;
    assert_eq!((harness.status(0), calls.running()), (None, vec![]));
    assert_eq!(harness.errors_of(ErrorKind::ABANDONED).len(), 1);
    harness.assert_committed(0, 1);
}

#[tokio::test]
async fn a_lost_assignment_cancels_every_lane_and_commits_nothing() {
    let calls = Calls::default();
    let route = calls.taking(|offset| if offset == 0 { 0 } else { 5 }).virtual_partitions(by_digit(3));
    let harness = Harness::builder(app(route).commit_interval(HOUR)).commit_on_interval().start().await.unwrap();
    harness.send_all(keyed("0 1 2")).await;
    assert_eq!((calls.done(), calls.running()), (vec![0], vec![1, 2]));
    harness.lose().await;
    assert_eq!(calls.running(), [0; 0]);
    harness.assert_committed(0, 0);
    harness.reassign().await;
    harness.advance(5 * SECOND).await;
    assert_eq!(calls.done(), [0, 0, 1, 2]);
}
