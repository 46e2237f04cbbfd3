//! Work that is done behind a stuck key stays done for the next owner.

use karafka_core::ErrorKind;
use karafka_pro::prelude::*;
use karafka_testing::{Harness, HarnessBuilder};
use karafka_tests::Gate;

use super::keys;
use crate::support::*;

/// Offsets 1 and 4 fail until the gate is opened.
fn stuck(settings: ParallelKeys) -> (HarnessBuilder, Calls, Gate) {
    let (calls, mended) = (Calls::default(), Gate::default());
    let gate = mended.clone();
    let route = calls.route(move |offset, _| std::future::ready(fail_if([1, 4].contains(&offset) && !gate.is_open())));
    (Harness::builder(app(route.parallel_keys(settings))), calls, mended)
}

#[tokio::test]
async fn done_work_survives_a_crash_a_stop_a_revocation_and_a_loss_twice_over() {
    for how in ["crash", "stop", "revoke", "lose"] {
        let (builder, calls, mended) = stuck(keys(4));
        let harness = builder.start().await.unwrap();
        for round in 0..2 {
            harness.send_all(keyed("a b c b d")).await;
            harness.skip_offsets(0, 10);
            harness.send_all(keyed("a c")).await;
            match how {
                "crash" => harness.crash().await,
                "stop" => harness.stop().await.unwrap(),
                "revoke" => harness.revoke(0).await,
                _ => harness.lose().await,
            }
            harness.assert_committed(0, 1);
            if round == 1 {
                mended.open();
            }
            if ["crash", "stop"].contains(&how) { harness.restart().await } else { harness.reassign().await }
        }
        harness.assert_committed(0, 34);
        assert_eq!(calls.done(), Vec::from_iter((0..5).chain(15..22).chain(32..34)), "{how}");
        calls.assert_key_order();
        assert!(harness.errors_of(ErrorKind::METADATA).is_empty());
    }
}

#[tokio::test]
async fn a_crash_repeats_only_what_was_done_since_the_last_commit() {
    let (builder, calls, mended) = stuck(keys(4));
    let harness = builder.commit_on_interval().start().await.unwrap();
    harness.send_all(distinct(10)).await;
    harness.advance(SECOND).await;
    harness.send_all(keyed("x y")).await;
    harness.crash().await;
    mended.open();
    harness.restart().await;
    assert_eq!(calls.done(), sorted((0..12).chain(10..12).collect()));
}

#[tokio::test]
async fn what_does_not_fit_in_the_metadata_is_repeated() {
    // One digit after the 34 bytes of the head, the notes and `.d` describes the first run alone.
    for (limit, repeated) in [(0, &[2, 3, 5, 6][..]), (35, &[5, 6]), (4096, &[])] {
        let (builder, calls, mended) = stuck(keys(4).metadata_limit(limit));
        let harness = builder.start().await.unwrap();
        harness.send_all(distinct(7)).await;
        harness.crash().await;
        mended.open();
        harness.restart().await;
        assert_eq!(calls.done(), sorted((0..7).chain(repeated.iter().copied()).collect()), "{limit}");
    }
}

#[tokio::test]
async fn a_stop_starts_nothing_to_close_holes_that_the_commit_can_describe() {
    for (limit, committed) in [(4096, 1), (0, 4)] {
        let calls = Calls::default();
        let route = calls.taking(|offset| if offset < 3 { 2 } else { 0 });
        let harness = Harness::new(route.parallel_keys(keys(4).metadata_limit(limit))).await;
        harness.send_all(keyed("a a a b")).await;
        harness.stop().await.unwrap();
        harness.assert_committed(0, committed);
        harness.restart().await;
        harness.advance(5 * SECOND).await;
        assert_eq!(calls.done(), [0, 1, 2, 3]);
    }
}

#[tokio::test]
async fn an_operators_seek_forgets_what_was_done_for_this_owner_and_the_next() {
    for crashes in [false, true] {
        let (builder, calls, mended) = stuck(keys(4));
        let harness = builder.start().await.unwrap();
        harness.send_all(distinct(6)).await;
        harness.restart().await;
        harness.partition(0).pause().await.unwrap();
        // The commit's offset stays the same, so only its metadata can show the seek.
        harness.partition(0).seek(1).await.unwrap();
        harness.settle().await;
        mended.open();
        if crashes {
            harness.crash().await;
            harness.restart().await;
        } else {
            harness.partition(0).resume().await.unwrap();
            harness.settle().await;
        }
        assert_eq!(calls.done(), [0, 1, 2, 2, 3, 3, 4, 5, 5]);
    }
}
