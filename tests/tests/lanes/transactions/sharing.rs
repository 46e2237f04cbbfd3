//! Transactions that have many jobs, of many partitions.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, SeekTarget};
use karafka_pro::prelude::*;
use karafka_testing::{Fact, Harness, TransactionFault};
use karafka_tests::{Gate, Log};
use tokio::time::sleep;

use super::{LETTERS, OUTPUTS, unforgiving};
use crate::support::{BACKOFF, Calls, HOUR, SECOND, TOPIC, app, fail_if, millis};

pub(super) const PARTITIONS: i32 = 4;
/// How long each message takes.
pub(super) const CALL: Duration = millis(15);

pub(super) fn place(message: &Message) -> (i32, i64) {
    (message.partition().get(), message.offset().get())
}

pub(super) fn output_of(message: &Message) -> Record {
    Record::to(OUTPUTS).payload(format!("{} {}", message.partition(), message.offset()))
}

/// Each job has one message, for which it sends, takes its time, and then does `then`.
pub(super) fn route<F, Fut>(calls: &Calls, then: F) -> Route
where
    F: Fn((i32, i64), Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let then = Arc::new(then);
    let handler = move |message: Message, ctx: Context| {
        let then = Arc::clone(&then);
        async move {
            ctx.producer().send(output_of(&message)).await?;
            sleep(CALL).await;
            then(place(&message), ctx).await
        }
    };
    calls.route_for(TOPIC, handler).max_messages(1).transactional("shop")
}

pub(super) async fn start(route: Route, each: i64) -> Harness {
    let harness = Harness::builder(app(route)).partitions(PARTITIONS as u16).start().await.unwrap();
    let partitions = (0..PARTITIONS).flat_map(|partition| (0..each).map(move |_| partition));
    harness.send_all(partitions.map(|partition| Record::to(TOPIC).partition(partition))).await;
    harness
}

pub(super) fn outputs(harness: &Harness, partition: i32) -> Vec<i64> {
    let of_partition = |output: &Message| output.text().unwrap().strip_prefix(&format!("{partition} "))?.parse().ok();
    harness.produced(OUTPUTS).iter().filter_map(of_partition).collect()
}

#[track_caller]
pub(super) fn assert_each_once(harness: &Harness, partitions: impl IntoIterator<Item = i32>, count: i64) {
    for partition in partitions {
        assert_eq!(outputs(harness, partition), Vec::from_iter(0..count), "partition {partition}");
        harness.assert_committed(partition, count);
    }
    harness.history().check().unwrap();
}

pub(super) fn commits(harness: &Harness) -> usize {
    let is_commit =
        |fact: &Fact| matches!(fact, Fact::Note(note) if note.starts_with("transaction") && note.ends_with("commits"));
    harness.history().entries().iter().filter(|entry| is_commit(&entry.fact)).count()
}

pub(super) fn most_attempts(calls: &Calls, but: (i32, i64)) -> Option<u32> {
    calls.pick(|call| ((call.partition, call.offset) != but).then_some(call.attempt)).into_iter().max()
}

#[tokio::test(start_paused = true)]
async fn a_busy_routes_jobs_share_one_transaction_for_each_interval_and_never_wait_for_it() {
    // 70 calls take 1,050 ms, and seven of them begin in 100 ms. The starts are committed together too.
    for (interval, transactions) in [(millis(100), 1 + 10), (millis(500), 1 + 3), (Duration::ZERO, 4 + 280)] {
        let calls = Calls::default();
        let settings = Transactions::new("shop").commit_interval(interval);
        let harness = start(route(&calls, async |_, _| Ok(())).transactional(settings), 70).await;
        harness.advance(70 * CALL).await;
        assert_each_once(&harness, 0..PARTITIONS, 70);
        assert!(commits(&harness).abs_diff(transactions) <= 1, "{} with {interval:?}", commits(&harness));
        assert_eq!((calls.len(), harness.errors().len()), (280, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_shows_or_counts_as_done_before_the_commit_and_an_idle_route_does_not_wait_for_the_interval() {
    let harness = start(route(&Calls::default(), async |_, _| Ok(())), 3).await;
    harness.advance(2 * CALL).await;
    assert_each_once(&harness, 0..PARTITIONS, 0);
    assert_eq!(harness.status(0).unwrap().done_until, Some(0.into()));
    harness.advance(CALL).await;
    assert_each_once(&harness, 0..PARTITIONS, 3);
}

#[tokio::test(start_paused = true)]
async fn a_failure_costs_only_its_own_message_an_attempt_and_no_other_partition_waits_for_its_backoff() {
    let calls = Calls::default();
    let harness = start(route(&calls, async |at, ctx| fail_if(at == (1, 3) && ctx.attempt() == 1)), 20).await;
    harness.advance(SECOND).await;
    assert_each_once(&harness, [0, 2, 3], 20);
    assert_each_once(&harness, [1], 3);
    harness.advance(BACKOFF).await;
    assert_each_once(&harness, 0..PARTITIONS, 20);
    assert!(calls.len() > 80 + 4, "the others' jobs were not aborted with it");
    assert_eq!((most_attempts(&calls, (1, 3)), harness.errors().len()), (Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_fails_before_it_has_sent_anything_aborts_nothing() {
    let calls = Calls::default();
    let route = calls.route_for(TOPIC, async |message, ctx| {
        sleep(CALL).await;
        fail_if(place(&message) == (1, 3) && ctx.attempt() == 1)?;
        ctx.producer().send(output_of(&message)).await?;
        Ok(())
    });
    let harness = start(route.max_messages(1).transactional("shop"), 20).await;
    harness.advance(BACKOFF + SECOND).await;
    assert_each_once(&harness, 0..PARTITIONS, 20);
    assert_eq!(calls.len(), 80 + 1);
}

#[tokio::test(start_paused = true)]
async fn a_refused_record_fails_every_send_of_its_transaction_and_only_its_own_message_is_blamed() {
    let route = route(&Calls::default(), async |at, ctx| {
        let topic = if at == (0, 3) { "refusing" } else { "totals" };
        ctx.producer().send(Record::to(topic)).await.map_err(Failure::permanent)?;
        Ok(())
    });
    let harness = start(unforgiving(route), 20).await;
    harness.fail_sends_to("refusing");
    harness.advance(SECOND).await;
    assert_each_once(&harness, 1..PARTITIONS, 20);
    harness.assert_dead_lettered(0, [3]);
    assert_eq!((harness.produced(LETTERS).len(), harness.errors().len()), (1, 1));
    assert_eq!(outputs(&harness, 0), Vec::from_iter((0..20).filter(|offset| *offset != 3)));
}

#[tokio::test(start_paused = true)]
async fn a_partition_that_is_a_little_slow_delays_commits_but_no_job() {
    let calls = Calls::default();
    let slow = async |(partition, _), _| {
        sleep(if partition == 0 { millis(300) } else { Duration::ZERO }).await;
        Ok(())
    };
    let harness = start(route(&calls, slow), 100).await;
    harness.advance(100 * CALL).await;
    assert_eq!(calls.pick(|call| (call.partition != 0 && call.succeeded).then_some(())).len(), 300);
    harness.advance(SECOND).await;
    assert_each_once(&harness, 1..PARTITIONS, 100);
}

#[tokio::test(start_paused = true)]
async fn a_slow_partition_is_left_behind_once_and_then_has_transactions_of_its_own() {
    let calls = Calls::default();
    let slow = async |(partition, _), _| {
        sleep(if partition == 0 { 10 * SECOND } else { Duration::ZERO }).await;
        Ok(())
    };
    let harness = start(unforgiving(route(&calls, slow)), 10).await;
    harness.advance(2 * SECOND).await;
    assert_each_once(&harness, 1..PARTITIONS, 10);
    for round in 2..8 {
        harness.advance(12 * SECOND).await;
        harness.send_all((0..10).map(|_| Record::to(TOPIC).partition(1))).await;
        harness.advance(10 * CALL).await;
        assert_each_once(&harness, [1], 10 * round);
    }
    harness.advance(HOUR).await;
    assert_each_once(&harness, [0], 10);
    assert_eq!((calls.pick(|call| (call.partition == 0).then_some(())).len(), harness.errors().len()), (11, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stall_that_makes_every_call_slow_sends_no_partition_off_alone() {
    let stalling = async |(_, offset), _| {
        sleep(if offset == 0 { 2 * SECOND } else { Duration::ZERO }).await;
        Ok(())
    };
    let calls = Calls::default();
    let harness = start(route(&calls, stalling), 70).await;
    harness.advance(2 * SECOND + 70 * CALL).await;
    assert_each_once(&harness, 0..PARTITIONS, 70);
    assert_eq!((commits(&harness) <= 13, calls.len()), (true, 280), "{} commits", commits(&harness));
}

#[tokio::test(start_paused = true)]
async fn a_long_job_of_single_messages_goes_on_in_the_next_transaction() {
    let calls = Calls::default();
    let harness = start(route(&calls, async |_, _| Ok(())).max_messages(500), 200).await;
    harness.advance(SECOND).await;
    assert!(harness.committed(0) > Some(55.into()), "{:?}", harness.committed(0));
    harness.advance(2 * SECOND).await;
    assert_each_once(&harness, 0..PARTITIONS, 200);
    assert_eq!(calls.len(), 800);
}

#[tokio::test(start_paused = true)]
async fn when_a_transaction_fails_so_does_the_next_which_has_the_messages_after_its_own() {
    use TransactionFault::*;
    for fault in [Fenced, Refused, AnswerLost, UnknownButCommitted, UnknownAndAborted] {
        // Partition 0 keeps the first transaction from committing until the others are well into the second.
        let late = async |at, _| {
            sleep(if at == (0, 6) { millis(50) } else { Duration::ZERO }).await;
            Ok(())
        };
        let calls = Calls::default();
        let harness = Harness::builder(app(unforgiving(route(&calls, late)))).partitions(4).start().await.unwrap();
        harness.fail_next_transaction(fault);
        harness.send_all((0..120).map(|number| Record::to(TOPIC).partition(number % PARTITIONS))).await;
        harness.advance(HOUR).await;
        assert_each_once(&harness, 0..PARTITIONS, 30);
        assert_eq!(
            (harness.errors_of(ErrorKind::HANDLER).len(), calls.len() > 120),
            (0, fault != AnswerLost),
            "{fault:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn failures_everywhere_make_a_route_stop_sharing_so_that_little_runs_twice() {
    let calls = Calls::default();
    let flaky = route(&calls, async |(partition, offset), ctx| {
        fail_if((offset + i64::from(partition)) % 5 == 0 && ctx.attempt() == 1)
    });
    let harness = start(flaky.backoff(Backoff::fixed(millis(1))), 1000).await;
    harness.advance(60 * SECOND).await;
    assert_each_once(&harness, 0..PARTITIONS, 1000);
    assert!(calls.len() < 4800 * 11 / 10, "{} calls", calls.len());
}

#[tokio::test(start_paused = true)]
async fn a_job_that_seeks_ahead_does_not_take_the_records_of_the_jobs_before_it() {
    let seeking = async |at, ctx: Context| {
        if at == (0, 3) {
            ctx.seek(SeekTarget::Offset(8.into())).await?;
        }
        Ok(())
    };
    let harness = start(route(&Calls::default(), seeking), 10).await;
    harness.advance(SECOND).await;
    assert_eq!(outputs(&harness, 0), [0, 1, 2, 8, 9]);
    assert_each_once(&harness, 1..PARTITIONS, 10);
}

#[tokio::test(start_paused = true)]
async fn what_came_before_a_job_that_keeps_pausing_is_committed() {
    let pausing = async |at, ctx: Context| Ok(if at == (0, 3) { ctx.pause(60 * SECOND) } else { Ok(()) }?);
    let harness = start(route(&Calls::default(), pausing), 10).await;
    harness.advance(61 * SECOND).await;
    assert_each_once(&harness, [0], 3);
    assert_each_once(&harness, 1..PARTITIONS, 10);
}

#[tokio::test(start_paused = true)]
async fn a_revocation_and_a_stop_commit_what_was_handled_without_waiting_for_the_interval() {
    let calls = Calls::default();
    let settings = Transactions::new("shop").commit_interval(5 * SECOND);
    let harness = start(route(&calls, async |_, _| Ok(())).transactional(settings), 1000).await;
    harness.advance(3 * CALL + millis(1)).await;
    harness.revoke(2).await;
    harness.advance(3 * CALL).await;
    assert_each_once(&harness, [2], 4);
    harness.stop().await.unwrap();
    assert_eq!((harness.produced(OUTPUTS).len(), harness.errors().len()), (calls.len(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_has_ended_cannot_send_into_the_transaction_that_goes_on() {
    let (kept, open) = (Log::<Context>::default(), Gate::default());
    let (keep, gate) = (kept.clone(), open.clone());
    let keeping = route(&Calls::default(), move |(_, offset), ctx| {
        keep.push(ctx);
        let gate = gate.clone();
        async move {
            if offset == 1 {
                gate.pass().await;
            }
            Ok(())
        }
    });
    let harness = start(keeping, 2).await;
    harness.advance(2 * CALL).await;
    kept.all()[0].producer().send(Record::to(OUTPUTS).payload("0 99")).await.unwrap_err();
    open.open();
    harness.settle().await;
    assert_each_once(&harness, 0..PARTITIONS, 2);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_whose_jobs_are_aborted_for_another_partition_is_recreated_and_ticks_only_on_what_is_committed() {
    struct Counter(i64, Log<(i32, i64)>);

    impl Consumer for Counter {
        async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
            ctx.producer().send(output_of(&batch[0])).await?;
            sleep(CALL).await;
            self.0 += 1;
            fail_if(place(&batch[0]) == (1, 3) && ctx.attempt() == 1)
        }

        async fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
            self.1.push((ctx.lane().partition().get(), std::mem::take(&mut self.0)));
            Ok(())
        }
    }

    let counts = Log::default();
    let note = counts.clone();
    let route = Route::consumer(TOPIC, move |_| std::future::ready(Ok(Counter(0, note.clone()))));
    let route = route.max_messages(1).tick_interval(millis(35)).backoff(Backoff::fixed(BACKOFF));
    let harness = start(route.transactional("shop"), 20).await;
    harness.advance(SECOND).await;
    assert_each_once(&harness, [0, 2, 3], 20);
    assert_eq!(counts.all().iter().filter(|(partition, _)| *partition == 0).map(|(_, count)| count).sum::<i64>(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_job_reads_the_offset_metadata_of_the_one_before_it_unless_that_was_aborted() {
    let counting = Calls::default().route_for(TOPIC, async |message, ctx| {
        ctx.producer().send(output_of(&message)).await?;
        sleep(CALL).await;
        let count: i64 = ctx.offset_metadata().map_or(Ok(0), |text| text.parse())?;
        ctx.producer().send(Record::to("counts").payload((count - message.offset().get()).to_string())).await?;
        ctx.mark_with_metadata(&message, &(count + 1).to_string())?;
        fail_if(place(&message) == (1, 10) && ctx.attempt() == 1)
    });
    let harness = start(counting.max_messages(1).transactional("shop"), 30).await;
    harness.advance(21 * CALL).await;
    harness.crash().await;
    harness.restart().await;
    harness.advance(HOUR).await;
    harness.assert_produced("counts", ["0"; 120]);
}

#[test]
fn an_interval_that_leaves_jobs_no_time_is_refused() {
    let settings = Transactions::new("shop").timeout(4 * SECOND).commit_interval(millis(1001));
    let route = route(&Calls::default(), async |_, _| Ok(())).transactional(settings);
    let error = app(route).brokers("127.0.0.1:1").build().unwrap_err().to_string();
    assert!(error.contains("at most a quarter of the timeout"), "{error}");
}
