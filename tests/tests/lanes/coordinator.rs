//! What a partition's `Coordinator` knows in a running app, and what the app decides from it.

use std::time::Duration;

use karafka_core::extension::{
    Cleared, Coordinate, Filter, FilterContext, JobEnd, LaneQueues, Plan, Planner, Strategy, Verdict,
};
use karafka_core::prelude::*;
use karafka_core::{CommandError, ErrorKind, LaneId, PartitionState, PauseReason, Source};
use karafka_pro::prelude::*;
use karafka_testing::{Harness, TransactionFault};
use karafka_tests::Log;

use crate::support::*;

/// The coordinator, as a strategy saw it.
#[derive(Clone, Debug)]
struct Seen {
    running: usize,
    failed: bool,
    succeeded: bool,
    first_lane: Option<Result<(), String>>,
    seek_offset: Option<Offset>,
    manual_seek: bool,
}

/// A strategy in which a key's first digit is its lane. It looks at the coordinator whenever it has no job to start.
#[derive(Clone, Default)]
struct Watching(Log<Seen>);

struct WatchingLanes(LaneQueues, Log<Seen>);

impl Watching {
    fn now(&self) -> Seen {
        self.0.all().pop().unwrap()
    }
}

impl Strategy for Watching {
    fn coordinate(&self, _: &TopicPartition) -> Box<dyn Coordinate> {
        Box::new(WatchingLanes(LaneQueues::new(3), self.0.clone()))
    }
}

impl Coordinate for WatchingLanes {
    fn admit(&mut self, messages: &[Message], _: &Source) {
        for message in messages {
            self.0.push(LaneId::new((message.key().unwrap()[0] - b'0').into()), message.offset());
        }
    }

    fn next_job(&mut self, planner: &mut Planner<'_>) -> Option<Plan> {
        let coordinator = planner.coordinator();
        self.1.push(Seen {
            running: coordinator.running_jobs(),
            failed: coordinator.has_failed(),
            succeeded: coordinator.has_succeeded(),
            first_lane: coordinator.result(LaneId::FIRST).map(|result| result.map_err(|failure| failure.to_string())),
            seek_offset: coordinator.seek_offset(),
            manual_seek: coordinator.is_manual_seek(),
        });
        self.0.next_job(planner).map(Plan::on)
    }

    fn job_ended(&mut self, end: &JobEnd<'_>) {
        self.0.job_ended(end);
    }

    fn released(&mut self, offset: Offset) {
        self.0.released(offset);
    }

    fn clear(&mut self, _: Cleared) {
        self.0.clear();
    }

    fn wants_more(&self) -> bool {
        true
    }
}

#[tokio::test]
async fn a_failure_stands_while_other_lanes_start_and_is_cleared_by_a_start_on_the_idle_partition() {
    let (calls, watching) = (Calls::default(), Watching::default());
    let route = calls.route(|offset, ctx| async move {
        work(if offset == 0 { 1 } else { 3 }).await;
        fail_if(offset == 0 && ctx.attempt() == 1)
    });
    let harness = Harness::new(route.strategy(watching.clone())).await;
    let state = || Some(watching.now()).map(|seen| (seen.running, seen.failed, seen.succeeded)).unwrap();
    harness.send_all(keyed("0 1")).await;
    assert_eq!(state(), (2, false, false));
    harness.advance(SECOND).await;
    assert_eq!(state(), (1, true, false));
    harness.send_all(keyed("2")).await;
    assert_eq!(state(), (2, true, false), "a start beside a running job clears nothing");
    harness.advance(BACKOFF - SECOND).await;
    assert_eq!((state(), watching.now().first_lane), ((0, true, false), Some(Err("the database is away".into()))));

    harness.advance(SECOND).await;
    assert_eq!((state(), watching.now().first_lane), ((1, false, false), None));
    harness.advance(SECOND).await;
    assert_eq!((state(), watching.now().first_lane), ((0, false, true), Some(Ok(()))));
}

#[tokio::test]
async fn the_seek_offset_starts_at_the_first_message_and_moves_only_by_marks_and_seeks() {
    let (calls, watching) = (Calls::default(), Watching::default());
    let harness =
        Harness::new(calls.taking(|_| 5).min_messages(2).max_wait_time(SECOND).strategy(watching.clone())).await;
    let state = || Some(watching.now()).map(|seen| (seen.seek_offset.unwrap().get(), seen.manual_seek)).unwrap();
    harness.send_all(keyed("0 0 1 1")).await;
    assert_eq!((calls.running(), state()), (vec![0, 2], (0, false)));
    harness.advance(10 * SECOND).await;
    harness.send_all(keyed("2")).await;
    assert_eq!(state(), (4, false));
    harness.advance(10 * SECOND).await;

    harness.partition(0).seek(Offset::new(4)).await.unwrap();
    harness.settle().await;
    assert_eq!(state(), (4, true));
    harness.advance(SECOND).await;
    assert_eq!((calls.running(), state()), (vec![4], (4, false)), "starting work clears the user's seek");
}

#[tokio::test]
async fn a_bad_very_first_message_is_dead_lettered_and_does_not_loop() {
    for set_up in [|route| route, Route::manual_offsets, |route: Route| route.transactional("shop")] {
        let calls = Calls::default();
        let route = calls.route_for(TOPIC, |message, ctx| async move {
            fail_if(message.offset() == 0).permanent()?;
            Ok(ctx.mark_as_consumed(&message)?)
        });
        let harness = Harness::new(set_up(route.dead_letter_queue(DeadLetterQueue::new("dlq")))).await;
        harness.send_all(keyed("a b")).await;
        harness.advance(BACKOFF).await;
        harness.assert_dead_lettered(0, [0]);
        harness.assert_committed(0, 2);
        assert_eq!(calls.begun(), [0, 1]);
    }
}

#[tokio::test]
async fn a_transactional_partition_runs_nothing_after_a_seek_until_the_new_offset_is_committed() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 0).transactional("shop")).await;
    harness.send_all(keyed("a b")).await;
    harness.fail_next_transaction(TransactionFault::Refused);
    harness.partition(0).seek(Offset::new(0)).await.unwrap();
    harness.settle().await;
    harness.assert_state(0, PartitionState::Positioning);
    assert_eq!(calls.begun(), [0, 1]);
    harness.advance(SECOND).await;
    assert_eq!(calls.begun(), [0, 1, 0, 1]);
}

/// Buffers each batch, and flushes when the partition's end is reached. A flush fails unless the last key is "ok".
struct Flushing(Log<i64>, Option<Message>);

impl Flushing {
    fn route(seen: &Log<i64>) -> Route {
        let seen = seen.clone();
        let route = Route::consumer(TOPIC, move |_| std::future::ready(Ok(Self(seen.clone(), None))));
        route.manual_offsets().backoff(Backoff::exponential(BACKOFF, HOUR).without_jitter())
    }
}

impl Consumer for Flushing {
    async fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
        offsets(batch).into_iter().for_each(|offset| self.0.push(offset));
        self.1 = batch.last().cloned();
        Ok(())
    }

    async fn eofed(&mut self, ctx: &Context) -> Result<(), Failure> {
        let Some(last) = self.1.take() else { return Ok(()) };
        fail_if(last.key() != Some(b"ok"))?;
        Ok(ctx.mark_as_consumed(&last)?)
    }
}

/// Checks that the next attempt comes after `wait`, and not before.
async fn assert_retries_after(wait: Duration, harness: &Harness, seen: &Log<i64>) {
    let before = seen.len();
    harness.advance(wait - SECOND).await;
    assert_eq!(seen.len(), before, "too soon for {wait:?}");
    harness.advance(SECOND).await;
    assert!(seen.len() > before, "no attempt after {wait:?}");
}

#[tokio::test]
async fn a_partitions_backoff_grows_with_its_attempts_until_a_mark_makes_progress() {
    let seen = Log::default();
    let harness = Harness::new(Flushing::route(&seen)).await;
    harness.send_all(keyed("bad")).await;
    assert_retries_after(BACKOFF, &harness, &seen).await;
    harness.send_all(keyed("ok")).await;
    assert_retries_after(2 * BACKOFF, &harness, &seen).await;
    harness.assert_committed(0, 2);

    harness.send_all(keyed("bad")).await;
    assert_retries_after(BACKOFF, &harness, &seen).await;
    assert_eq!(seen.all(), [0, 0, 0, 1, 2, 2], "a retry resumes after the last mark");
}

#[tokio::test]
async fn the_users_pause_is_told_from_a_backoff_and_wins_while_it_lasts() {
    let seen = Log::default();
    let harness = Harness::new(Flushing::route(&seen)).await;
    let state = || harness.status(0).map(|status| (status.state, status.paused)).unwrap();
    harness.send_all(keyed("bad")).await;
    assert_eq!(state(), (PartitionState::Retrying, Some(PauseReason::Backoff)));
    harness.partition(0).pause_for(2 * SECOND).await.unwrap();
    assert_eq!(state(), (PartitionState::Paused, Some(PauseReason::User)));
    harness.advance(2 * SECOND).await;
    assert_eq!(state(), (PartitionState::Retrying, Some(PauseReason::Backoff)));

    harness.partition(0).pause_for(3 * BACKOFF).await.unwrap();
    assert_retries_after(3 * BACKOFF, &harness, &seen).await;
}

#[tokio::test]
async fn a_handler_that_pauses_and_fails_waits_for_its_pause_and_not_for_the_backoff() {
    let calls = Calls::default();
    let route = calls.route(|_, ctx| async move {
        if ctx.attempt() == 1 {
            ctx.pause(SECOND)?;
        }
        fail_if(ctx.attempt() == 1)
    });
    let harness = Harness::new(route).await;
    harness.send_all(keyed("a")).await;
    harness.advance(SECOND).await;
    harness.assert_committed(0, 1);
}

#[tokio::test]
async fn the_users_seek_wins_over_a_pending_retry() {
    let seen = Log::default();
    let harness = Harness::new(Flushing::route(&seen)).await;
    harness.send_all(keyed("bad")).await;
    harness.send_all(keyed("ok")).await;
    harness.partition(0).seek(Offset::new(1)).await.unwrap();
    harness.settle().await;
    harness.assert_committed(0, 2);
    assert_eq!(seen.all(), [0, 1]);
}

/// Seeks back to the start at every other sight of offset 1.
struct GoingBack(bool);

impl Filter for GoingBack {
    fn check(&mut self, message: &Message, _: &FilterContext<'_>) -> Verdict {
        self.0 ^= message.offset() == 1;
        if self.0 && message.offset() == 1 { Verdict::Seek(SeekTarget::Start) } else { Verdict::Pass }
    }
}

#[tokio::test]
async fn a_filter_that_seeks_back_again_after_the_users_seek_is_not_slowed_down() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 0).filter(|_| GoingBack(false))).await;
    harness.send_all(keyed("a b")).await;
    harness.partition(0).seek(SeekTarget::Start).await.unwrap();
    harness.advance(SECOND).await;
    assert_eq!(calls.begun(), [0, 0, 1, 0, 0, 1]);
    assert!(harness.errors_of(ErrorKind::POSITION).is_empty());
}

#[tokio::test]
async fn a_running_job_sees_a_lost_assignment_at_once() {
    let (calls, contexts) = (Calls::default(), Log::default());
    let keep = contexts.clone();
    let route = calls.route(move |_, ctx| {
        keep.push(ctx);
        std::future::pending()
    });
    let harness = Harness::new(route).await;
    let message = harness.send_all(keyed("a")).await.remove(0);
    let ctx = contexts.all().remove(0);
    assert!(!ctx.is_revoked());
    harness.lose().await;
    assert!(ctx.is_revoked() && ctx.is_stopping());
    assert!(matches!(ctx.mark_as_consumed(&message), Err(CommandError::NotOwner(_))));
}

#[tokio::test]
async fn without_a_partitioner_every_message_runs_on_lane_zero() {
    let calls = Calls::default();
    let harness = Harness::new(calls.taking(|_| 1)).await;
    harness.send_all(distinct(6)).await;
    harness.advance(6 * SECOND).await;
    assert_eq!((calls.pick(|call| Some(call.lane)), calls.peak()), (vec![0; 6], 1));
}
