//! Pause, seek, marks and `synchronize` among lanes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use karafka_core::CommandError;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Gate, Log};

use crate::support::*;

#[tokio::test]
async fn one_lanes_pause_holds_all_and_outlasts_anothers_success() {
    let (calls, first) = (Calls::default(), Arc::new(AtomicBool::new(true)));
    let route = calls.route(move |offset, ctx| {
        let pauses = offset == 0 && first.swap(false, SeqCst);
        async move {
            work(if offset == 0 { 1 } else { 2 }).await;
            if pauses { Ok(ctx.pause(60 * SECOND)?) } else { Ok(()) }
        }
    });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1 0 1")).await;
    harness.advance(60 * SECOND).await;
    assert!(harness.is_paused(0));
    harness.assert_committed(0, 0);
    assert_eq!(sorted(calls.begun()), [0, 1]);

    harness.advance(10 * SECOND).await;
    harness.assert_committed(0, 4);
    assert_eq!((calls.done(), calls.collapsed()), (vec![0, 0, 1, 2, 3], vec![]), "only the pausing call repeats");
}

#[tokio::test]
async fn an_operators_pause_outlasts_the_backoff_and_the_collapse_follows_it() {
    let calls = Calls::default();
    let route = calls.route(|offset, ctx| async move { fail_if(offset == 0 && ctx.attempt() == 1) });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("1 0 1")).await;
    harness.partition(0).pause().await.unwrap();
    harness.advance(5 * BACKOFF).await;
    assert_eq!(calls.done(), [1]);
    harness.partition(0).resume().await.unwrap();
    harness.settle().await;
    harness.assert_committed(0, 3);
    assert_eq!(calls.collapsed(), [0, 2]);
}

#[tokio::test]
async fn after_a_seek_a_late_failure_collapses_nothing_and_the_replay_waits_for_it() {
    let (calls, sought) = (Calls::default(), Gate::default());
    let route = calls.route({
        let sought = sought.clone();
        move |offset, _| {
            let late = offset == 1 && !sought.is_open();
            async move {
                work(if late { 5 } else { 1 }).await;
                fail_if(late)
            }
        }
    });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1 0")).await;
    harness.advance(2 * SECOND).await;
    harness.partition(0).seek(0).await.unwrap();
    sought.open();
    harness.advance(SECOND).await;
    harness.assert_committed(0, 0);
    assert_eq!(calls.running(), [1]);
    harness.advance(4 * SECOND).await;
    harness.assert_committed(0, 3);
    assert_eq!((calls.done(), calls.collapsed()), (vec![0, 0, 1, 2, 2], vec![]));
}

#[tokio::test]
async fn a_seek_ends_a_collapse() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| async move { fail_if(offset == 0) });
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("1 1 1")).await;
    harness.advance(BACKOFF).await;
    harness.partition(0).seek(1).await.unwrap();
    harness.settle().await;
    harness.assert_committed(0, 3);
    assert_eq!((calls.collapsed(), calls.done()), (vec![0], vec![1, 2]));
}

#[tokio::test]
async fn a_mark_covers_only_its_own_lanes_earlier_messages() {
    let handler = |batch: Batch, ctx: Context| async move {
        work(if ctx.lane().id() == 0 { 0 } else { 5 }).await;
        ctx.mark_as_consumed(&batch[1])?;
        ctx.commit().await?;
        work(60).await;
        Ok(())
    };
    let harness = Harness::new(Route::batch(TOPIC, handler).virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1 0 1 0 1")).await;
    harness.assert_committed(0, 1);
    harness.advance(5 * SECOND).await;
    harness.assert_committed(0, 4);
}

#[tokio::test]
async fn a_lane_cannot_finish_another_lanes_message_by_marking_it() {
    let (positions, results) = (Log::default(), Log::default());
    let handler = |(positions, results): (Log<Position>, Log<Result<(), CommandError>>),
                   message: Message,
                   ctx: Context| async move {
        if ctx.lane().id() == 0 {
            positions.push(message.position());
            work(60).await;
        } else {
            work(1).await;
            positions.all().into_iter().for_each(|position| results.push(ctx.mark_as_consumed(position)));
        }
        Ok(())
    };
    let route = Route::each_with(TOPIC, (positions, results.clone()), handler);
    let harness = Harness::new(route.virtual_partitions(by_digit(2))).await;
    harness.send_all(keyed("0 1")).await;
    harness.advance(2 * SECOND).await;
    assert_eq!(results.len(), 1);
    harness.assert_committed(0, 0);
}

#[tokio::test]
async fn synchronize_excludes_a_partitions_other_lanes_through_marks_and_waits() {
    let handler = |message: Message, ctx: Context| async move {
        let _alone = ctx.synchronize().await;
        work(1).await;
        ctx.mark_as_consumed(&message)?;
        Ok(ctx.commit().await?)
    };
    let app = app(Route::each(TOPIC, handler).virtual_partitions(by_digit(3)));
    let harness = Harness::builder(app).partitions(2).start().await.unwrap();
    let records = |partition| keyed("0 1 2").into_iter().map(move |record| record.partition(partition));
    harness.send_all(records(0).chain(records(1))).await;
    for unfinished in [2, 1, 0] {
        harness.advance(SECOND).await;
        assert_eq!([0, 1].map(|partition| harness.status(partition).unwrap().unfinished), [unfinished; 2]);
    }
    harness.assert_committed(0, 3);
}

#[tokio::test]
async fn blocking_lanes_run_at_once_synchronize_and_collapse() {
    let (arrived, inside, seen) = (AtomicUsize::new(0), AtomicBool::new(false), Log::default());
    let log = seen.clone();
    let handler = move |message: Message, ctx: Context| {
        // No lane gets past this until all three are in their handlers.
        arrived.fetch_add(1, SeqCst);
        let deadline = std::time::Instant::now() + karafka_tests::TIMEOUT;
        while arrived.load(SeqCst) < 3 {
            fail_if(std::time::Instant::now() > deadline).fatal()?;
            std::thread::sleep(millis(1));
        }
        let _alone = ctx.synchronize_blocking();
        fail_if(inside.swap(true, SeqCst)).fatal()?;
        std::thread::sleep(millis(5));
        inside.store(false, SeqCst);
        log.push((message.offset().get(), ctx.is_collapsed()));
        fail_if(message.offset() == 1).permanent()
    };
    let route = Route::each_blocking(TOPIC, handler).backoff(Backoff::fixed(BACKOFF));
    let harness =
        Harness::new(route.dead_letter_queue(DeadLetterQueue::new("dlq")).virtual_partitions(by_digit(3))).await;
    harness.send_all(keyed("0 1 2 1")).await;
    harness.advance(BACKOFF).await;
    harness.stop().await.unwrap();
    harness.assert_dead_lettered(0, [1]);
    harness.assert_committed(0, 4);
    assert_eq!(sorted(seen.all()), [(0, false), (1, false), (1, true), (2, false), (3, true)]);
}
