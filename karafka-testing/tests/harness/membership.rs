//! Partitions that go and come back, and processes that end.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Instant;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_testing::Harness;

use crate::support::{LaneForEachLetter, Log, MINUTE, SECOND, TOPIC, app, noting, order};

/// Notes each call of its methods.
struct Diarist(Log<&'static str>);

impl Consumer for Diarist {
    async fn consume(&mut self, _: &Batch, _: &Context) -> Result<(), Failure> {
        self.0.push("consume");
        Ok(())
    }

    async fn revoked(&mut self, revocation: Revocation, _: &Context) -> Result<(), Failure> {
        self.0.push(if revocation.is_lost() { "lost" } else { "revoked" });
        Ok(())
    }

    async fn shutdown(&mut self, _: &Context) -> Result<(), Failure> {
        self.0.push("shutdown");
        Ok(())
    }
}

impl BlockingConsumer for Diarist {
    fn consume(&mut self, _: &Batch, _: &Context) -> Result<(), Failure> {
        self.0.push("consume");
        Ok(())
    }
}

#[tokio::test]
async fn each_way_of_ending_runs_its_own_hook_and_a_crash_runs_none() {
    let diary = Log::default();
    let shared = diary.clone();
    let harness = Harness::new(Route::consumer(TOPIC, move |_| std::future::ready(Ok(Diarist(shared.clone()))))).await;
    harness.send(order("a")).await;
    harness.revoke(0).await;
    harness.reassign().await;
    harness.send(order("b")).await;
    harness.lose().await;
    harness.reassign().await;
    harness.send(order("c")).await;
    harness.crash().await;
    harness.restart().await;
    harness.send(order("d")).await;
    harness.stop().await.unwrap();
    assert_eq!(diary.all(), ["consume", "revoked", "consume", "lost", "consume", "consume", "shutdown"]);
    harness.history().check().unwrap();
}

#[tokio::test]
async fn a_revoked_partition_finishes_its_job_and_stays_away_while_the_other_goes_on() {
    let (route, seen) = noting();
    let harness = Harness::builder(app(route)).partitions(2).start().await.unwrap();
    harness.send_all([order("5").partition(0), order("x").partition(0)]).await;
    harness.revoke(0).await;
    harness.assert_state(0, PartitionState::Leaving);
    harness.advance(5 * SECOND).await;
    harness.send(order("x").partition(1)).await;
    assert_eq!(harness.status(0), None);
    harness.assert_committed(0, 1);
    harness.assert_committed(1, 1);

    harness.reassign().await;
    assert_eq!(seen.all(), [0, 0, 1]);
    harness.assert_committed(0, 2);
}

#[tokio::test]
async fn a_loss_cancels_the_job_and_its_message_comes_again() {
    let (route, seen) = noting();
    let harness = Harness::new(route).await;
    harness.send(order("5")).await;
    harness.lose().await;
    harness.advance(MINUTE).await;
    harness.assert_committed(0, 0);
    harness.reassign().await;
    assert_eq!(seen.all(), [0, 0]);
}

#[tokio::test]
async fn a_crash_repeats_what_was_done_since_the_last_commit_and_a_restart_repeats_nothing() {
    let (route, seen) = noting();
    let harness = Harness::builder(app(route).commit_interval(MINUTE)).commit_on_interval().start().await.unwrap();
    harness.send(order("a")).await;
    harness.advance(MINUTE + SECOND).await;
    harness.send(order("b")).await;
    harness.assert_committed(0, 1);
    harness.crash().await;
    harness.restart().await;
    harness.restart().await;
    assert_eq!(seen.all(), [0, 1, 1]);
    harness.assert_committed(0, 2);
}

#[tokio::test]
async fn a_quiet_app_keeps_its_partition_and_takes_no_message() {
    let (route, seen) = noting();
    let harness = Harness::new(route).await;
    harness.quiet().await;
    harness.send(order("a")).await;
    harness.assert_state(0, PartitionState::Quiet);
    assert!(seen.all().is_empty());
}

#[tokio::test]
async fn a_stop_abandons_a_hung_handler_within_the_shutdown_timeout() {
    let harness = Harness::new(noting().0).await;
    harness.send(order("86400")).await;
    let asked = harness.now();
    harness.stop().await.unwrap();
    assert!((19..25).contains(&harness.now().duration_since(asked).unwrap().as_secs()));
    assert_eq!(harness.errors_of(ErrorKind::ABANDONED).len(), 1);
    harness.assert_committed(0, 0);
}

#[tokio::test]
async fn a_failure_above_the_holes_during_a_stop_does_not_keep_other_lanes_from_closing_theirs() {
    let route = Route::each(TOPIC, async |message: Message, _| {
        tokio::time::sleep(SECOND * message.text()?.parse::<u32>()?).await;
        if message.key() == Some(b"c") { Err("the database is away".into()) } else { Ok(()) }
    });
    let harness = Harness::new(route.partitioner(|_| LaneForEachLetter)).await;
    harness.send_all([("a", "5"), ("a", "0"), ("b", "0"), ("c", "2")].map(|(key, secs)| order(secs).key(key))).await;
    harness.stop().await.unwrap();
    assert_eq!(harness.errors_of(ErrorKind::HANDLER).len(), 1);
    harness.assert_committed(0, 3);
}

/// Leaves a message waiting in a partition that is away. In an empty one, an instance is made for `eofed`.
async fn with_a_backlog(route: Route) -> Harness {
    let harness = Harness::new(route).await;
    harness.revoke(0).await;
    harness.send(order("a")).await;
    harness
}

#[tokio::test]
async fn a_factory_that_outlasts_a_lost_assignment_consumes_nothing() {
    let (diary, slow) = (Log::default(), Arc::new(AtomicBool::new(false)));
    let shared = (diary.clone(), Arc::clone(&slow));
    let open = move |_| {
        let (diary, slow) = shared.clone();
        async move {
            if slow.load(SeqCst) {
                diary.push("opening");
                tokio::time::sleep(MINUTE).await;
            }
            Ok(Diarist(diary))
        }
    };
    let harness = with_a_backlog(Route::consumer(TOPIC, open)).await;
    slow.store(true, SeqCst);
    harness.reassign().await;
    harness.lose().await;
    harness.advance(2 * MINUTE).await;
    assert_eq!(diary.all(), ["revoked", "opening"]);
}

#[tokio::test]
async fn a_blocking_factory_that_outlasts_a_lost_assignment_consumes_nothing() {
    let (diary, slow, lost) = (Log::default(), Arc::new(AtomicBool::new(false)), Arc::new(Barrier::new(2)));
    let shared = (diary.clone(), Arc::clone(&slow), Arc::clone(&lost));
    let open = move |_| {
        let (diary, slow, lost) = &shared;
        if slow.load(SeqCst) {
            diary.push("opening");
            lost.wait();
        }
        Ok(Diarist(diary.clone()))
    };
    let harness = with_a_backlog(Route::blocking_consumer(TOPIC, open)).await;
    slow.store(true, SeqCst);
    // The clock stands still while a blocking call runs, so neither of the harness's calls returns before it does.
    tokio::join!(harness.reassign(), async {
        yield_until(|| !diary.all().is_empty()).await;
        tokio::join!(harness.lose(), async {
            yield_until(|| harness.status(0).is_none()).await;
            lost.wait();
        });
    });
    assert_eq!(diary.all(), ["opening"]);
    harness.assert_committed(0, 0);
}

async fn yield_until(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < MINUTE, "it has not come true");
        tokio::task::yield_now().await;
    }
}
