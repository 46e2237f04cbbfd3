//! How large jobs are, and how many run at once.

use std::time::Instant;

use karafka_core::prelude::*;
use karafka_tests::{Fixture, Gate, Log, eventually, until, until_eq};

use crate::support::{HOUR, Member, Seen, millis};

fn sizes_of_batches(topic: &str, sizes: &Log<usize>) -> Route {
    Route::batch_with(topic, sizes.clone(), |sizes, batch: Batch, _| async move {
        sizes.push(batch.len());
        Ok(())
    })
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_lane_waits_for_min_messages_but_a_stop_does_not() {
    let (fixture, sizes) = (Fixture::new(1), Log::default());
    let route = sizes_of_batches(&fixture.topic, &sizes).min_messages(10).max_messages(10).max_wait_time(HOUR);
    let member = Member::start(fixture.app(), route).await;
    for (written, waiting) in [(4, 4), (5, 9), (14, 3)] {
        fixture.fill(0, written);
        let holds = async || (member.handle.status().await.partitions.first()?.unfinished == waiting).then_some(());
        eventually("the messages to wait", holds).await;
    }
    member.stop().await;
    assert_eq!((sizes.all(), fixture.committed(0)), (vec![10, 10], Some(20)));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_small_batch_starts_after_max_wait_time() {
    let (fixture, sizes) = (Fixture::new(1), Log::default());
    let route = sizes_of_batches(&fixture.topic, &sizes).min_messages(10).max_wait_time(millis(700));
    let member = Member::start(fixture.app(), route).await;
    member.owns(1).await;
    let written = Instant::now();
    fixture.fill(0, 3);
    until_eq("the batch", vec![3], || sizes.all()).await;
    assert!(written.elapsed() >= millis(700));
    member.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_batch_that_the_budget_cannot_fill_does_not_wait() {
    let (fixture, sizes) = (Fixture::new(1), Log::default());
    fixture.write(&fixture.topic, (0..500).map(|_| (0, "key", [b'x'; 1000])));
    let route = sizes_of_batches(&fixture.topic, &sizes).min_messages(500).max_wait_time(HOUR);
    let member = Member::start(fixture.app().memory_budget(64 << 10), route).await;
    until("all but the last batch", || sizes.all().iter().sum::<usize>() > 450).await;
    member.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn concurrency_caps_the_jobs_of_all_subscription_groups_together() {
    let fixture = Fixture::new(4);
    fixture.fill_all(5);
    let (seen, gate) = (Seen::default(), Gate::default());
    let route = seen.gated_route(&fixture.topic, 0, &gate);
    let app = fixture.app().concurrency(3).route(route.clone().consumer_group(format!("{}-2", fixture.group)));
    let member = Member::start(app, route).await;
    let jobs = async || member.handle.status().await.partitions.iter().map(|it| it.running_jobs).sum::<usize>();
    eventually("a job for each partition", async || (jobs().await == 8 && gate.waiting() >= 3).then_some(())).await;
    assert_eq!(seen.len(), 3);
    gate.open();
    until_eq("all messages", 40, || seen.len()).await;
    member.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn partitions_take_turns_at_a_concurrency_of_one() {
    let (fixture, seen, gate) = (Fixture::new(4), Seen::default(), Gate::default());
    fixture.fill_all(200);
    let counts = Log::default();
    let state = (seen.clone(), gate.clone(), counts.clone());
    let route = Route::each_with(&fixture.topic, state, |(seen, gate, counts), message: Message, _| async move {
        gate.pass().await;
        tokio::time::sleep(millis(1)).await;
        seen.note(&message);
        if message.offset() == 199 {
            counts.push([0, 1, 2, 3].map(|partition| seen.of(partition).len()));
        }
        Ok(())
    });
    let member = Member::start(fixture.app().concurrency(1), route.max_messages(10)).await;
    let jobs = async || member.handle.status().await.partitions.iter().map(|it| it.running_jobs).sum::<usize>();
    eventually("a job for each partition", async || (jobs().await == 4).then_some(())).await;
    gate.open();
    fixture.caught_up().await;
    member.stop().await;
    assert!(counts.all()[0].iter().all(|count| *count >= 100), "when the first partition ended: {counts:?}");
}
