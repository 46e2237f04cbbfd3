//! What one job's trouble may cost the others in its transaction.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, FloodGuard};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use tokio::time::sleep;

use super::sharing::{CALL, PARTITIONS, assert_each_once, commits, output_of, outputs, place, route, start};
use super::{LETTERS, OUTPUTS, unforgiving};
use crate::support::{Calls, SECOND, TOPIC, app, distinct, millis};

#[tokio::test(start_paused = true)]
async fn one_slow_message_among_quick_ones_is_left_behind_only_once() {
    let calls = Calls::default();
    let route = calls.route_for(TOPIC, async |message, ctx| {
        ctx.producer().send(output_of(&message)).await?;
        match place(&message) {
            (0, 30) => sleep(25 * SECOND).await,
            (0, _) => {}
            _ => sleep(millis(50)).await,
        }
        Ok(())
    });
    let harness = start(route.transactional("shop"), 1000).await;
    harness.advance(52 * SECOND).await;
    assert_each_once(&harness, [0], 1000);
    assert_eq!(calls.pick(|call| ((call.partition, call.offset) == (0, 30)).then_some(call.attempt)), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn readers_do_not_wait_for_a_slow_call_and_its_later_sends_cost_it_nothing() {
    let (downstream, calls) = (Calls::default(), Calls::default());
    let first = calls.route_for(TOPIC, async |message, ctx| {
        sleep(if message.partition() == 0 { 10 * SECOND } else { CALL }).await;
        ctx.producer().send(output_of(&message)).await.map_err(Failure::fatal)?;
        Ok(())
    });
    let second = downstream.route_for(OUTPUTS, async |_, _| Ok(()));
    let app = app(unforgiving(first.transactional("shop"))).route(second);
    let harness = Harness::builder(app).partitions(2).start().await.unwrap();
    harness.send_all([0, 1, 1, 1].map(|partition| Record::to(TOPIC).partition(partition))).await;
    harness.advance(2 * SECOND).await;
    assert_eq!(downstream.len(), 3);
    harness.advance(20 * SECOND).await;
    assert_eq!((outputs(&harness, 0), harness.errors().len()), (vec![0], 0));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_ignores_a_refused_record_costs_neither_the_next_job_nor_other_partitions_anything() {
    for partitions in [1, PARTITIONS] {
        let ignoring = route(&Calls::default(), async |at, ctx| {
            if at == (0, 5) {
                ctx.producer().send(Record::to("refusing")).await.unwrap_err();
            }
            Ok(())
        });
        let harness = Harness::builder(app(unforgiving(ignoring))).partitions(partitions as u16).start().await.unwrap();
        harness.fail_sends_to("refusing");
        harness.send_all((0..20 * partitions).map(|number| Record::to(TOPIC).partition(number % partitions))).await;
        harness.advance(SECOND).await;
        assert_each_once(&harness, [0], 5);
        assert_each_once(&harness, 1..partitions, 20);
        let errors = harness.errors();
        let errors = Vec::from_iter(errors.iter().map(|error| (error.kind(), error.offset())));
        assert_eq!((errors, harness.produced(LETTERS).len()), (vec![(ErrorKind::TRANSACTION, Some(5.into()))], 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_partition_shares_again_soon_after_a_seek_far_back() {
    let harness = Harness::new(route(&Calls::default(), async |_, _| Ok(()))).await;
    harness.send_all(distinct(1000)).await;
    harness.advance(900 * CALL + millis(1)).await;
    harness.partition(0).seek(0).await.unwrap();
    harness.advance(6 * SECOND).await;
    let before = commits(&harness);
    harness.advance(SECOND).await;
    assert!(commits(&harness) - before <= 10, "{} commits in a second", commits(&harness) - before);
}

#[tokio::test(start_paused = true)]
async fn what_one_job_aborts_by_breaking_off_for_a_stop_is_handled_again_before_the_stop() {
    let breaking_off = route(&Calls::default(), async |(partition, _), ctx| {
        _ = partition == 0 && ctx.is_stopping();
        Ok(())
    });
    let harness = start(breaking_off, 100).await;
    harness.advance(3 * CALL + millis(1)).await;
    harness.stop().await.unwrap();
    assert_each_once(&harness, [0], 3);
    assert_each_once(&harness, 1..PARTITIONS, 4);
    assert_eq!(harness.errors().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn successes_that_are_not_committed_yet_let_the_flood_guard_skip_the_next_failure() {
    let route = Calls::default().route_for(TOPIC, async |message, ctx| {
        crate::support::fail_if(message.offset().get() % 50 == 49)?;
        ctx.producer().send(output_of(&message)).await?;
        Ok(())
    });
    let route = route
        .max_messages(1)
        .skip(SkipRule::permanent_failures().max_retries(0).flood_guard(FloodGuard::new().burst(1)));
    let harness = Harness::new(route.transactional("shop")).await;
    harness.send_all(distinct(500)).await;
    harness.advance(SECOND).await;
    harness.assert_committed(0, 500);
}

#[tokio::test(start_paused = true)]
async fn an_interval_that_is_over_before_a_job_begins_still_lets_it_handle_a_message() {
    let settings = Transactions::new("shop").commit_interval(Duration::from_nanos(1));
    let harness =
        start(route(&Calls::default(), async |_, _| Ok(())).max_messages(5).transactional(settings), 20).await;
    harness.advance(SECOND).await;
    assert_each_once(&harness, 0..PARTITIONS, 20);
}
