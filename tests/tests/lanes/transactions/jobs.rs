//! What a job's end does to its transaction.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{ErrorCode, ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Gate, Log};

use super::{Batches, OUTPUTS, assert_done, batch, copying, each, output_of, succeed_after, unforgiving, unshared};
use crate::support::{BACKOFF, Calls, HOUR, SECOND, TOPIC, app, distinct, fail_if, offsets, work};

/// Sends for each message, and notes all that it has been given. It fails on the first attempt at offset 2.
struct Tally(Vec<i64>, Log<Vec<i64>>);

impl Consumer for Tally {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        ctx.producer().send_all(batch.iter().map(output_of)).await?;
        self.0.extend(offsets(batch));
        self.1.push(self.0.clone());
        fail_if(batch[0].offset() == 2 && ctx.attempt() == 1)
    }
}

fn tally(seen: &Log<Vec<i64>>, opens_in: u32) -> Route {
    let seen = seen.clone();
    let open = move |_| {
        let seen = seen.clone();
        async move {
            work(opens_in).await;
            Ok(Tally(Vec::new(), seen))
        }
    };
    Route::consumer(TOPIC, open).backoff(Backoff::fixed(BACKOFF)).transactional("shop")
}

#[tokio::test(start_paused = true)]
async fn records_and_offsets_appear_together_when_the_job_ends_and_marks_commit_nothing_before() {
    let route = each(&Calls::default(), async |message, ctx| {
        ctx.mark_as_consumed(&message)?;
        work(2).await;
        Ok(())
    });
    let harness = Harness::new(route).await;
    harness.send_all(distinct(3)).await;
    harness.advance(5 * SECOND).await;
    assert_done(&harness, [], 0);
    assert_eq!(harness.status(0).unwrap().done_until, Some(0.into()));
    harness.advance(SECOND).await;
    assert_done(&harness, 0..3, 3);
    assert_eq!(harness.errors().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_blocking_handlers_sends_are_in_its_transaction_though_it_does_not_wait_for_them() {
    let route = Route::each_blocking(TOPIC, |message: Message, ctx: Context| {
        drop(ctx.producer().send(output_of(&message)));
        fail_if(message.offset() == 1 && ctx.attempt() == 1)
    });
    let harness = Harness::new(route.transactional("shop")).await;
    harness.send_all(distinct(3)).await;
    harness.advance(HOUR).await;
    assert_done(&harness, 0..3, 3);
}

#[tokio::test(start_paused = true)]
async fn a_failure_a_panic_or_a_timeout_aborts_and_what_came_before_runs_again_alone() {
    for how in ["fails", "panics", "hangs"] {
        let calls = Calls::default();
        let route = each(&calls, move |message, ctx| async move {
            ctx.mark_as_consumed(&message)?;
            match how {
                _ if message.offset() != 2 || ctx.attempt() > 1 => Ok(()),
                "fails" => fail_if(true),
                "panics" => std::panic::resume_unwind(Box::new("a bug")),
                _ => std::future::pending().await,
            }
        });
        let harness = Harness::new(route.timeout(SECOND)).await;
        harness.send_all(distinct(4)).await;
        harness.advance(2 * SECOND).await;
        assert_done(&harness, 0..2, 2);
        harness.advance(BACKOFF).await;
        assert_done(&harness, 0..4, 4);
        assert_eq!((calls.begun(), calls.attempts(1)), (vec![0, 1, 2, 0, 1, 2, 3], vec![1, 1]), "it {how}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_marks_as_it_goes_gets_through_though_it_is_too_long_for_the_routes_timeout() {
    let route = batch(&Batches::default(), async |batch, ctx| {
        for message in &batch {
            work(2).await;
            ctx.mark_as_consumed(message)?;
        }
        Ok(())
    });
    let harness = Harness::new(route.timeout(7 * SECOND)).await;
    harness.send_all(distinct(10)).await;
    harness.advance(14 * SECOND).await;
    assert_done(&harness, 0..3, 3);
    harness.advance(HOUR).await;
    assert_done(&harness, 0..10, 10);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_is_kept_after_a_commit_and_recreated_after_an_abort() {
    let alone = vec![vec![2], vec![2, 3]];
    let shared = vec![vec![0], vec![0, 1], vec![0, 1, 2], vec![0, 1, 2, 3]];
    for (settings, after_the_abort) in [(unshared(), alone), ("shop".into(), shared)] {
        let seen = Log::default();
        let harness = Harness::new(tally(&seen, 0).max_messages(1).transactional(settings)).await;
        harness.send_all(distinct(4)).await;
        harness.advance(BACKOFF).await;
        assert_eq!(seen.all(), [vec![vec![0], vec![0, 1], vec![0, 1, 2]], after_the_abort].concat());
        assert_done(&harness, 0..4, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_takes_half_the_timeout_to_make_still_gets_its_messages() {
    let harness = Harness::new(tally(&Log::default(), 20).max_messages(1)).await;
    harness.send_all(distinct(4)).await;
    harness.advance(120 * SECOND).await;
    assert_done(&harness, 0..4, 4);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_pauses_with_messages_left_aborts_and_its_marked_ones_run_again_alone() {
    let batches = Batches::default();
    let route = batch(&batches, async |batch, ctx| {
        if batch.len() > 3 {
            ctx.mark_as_consumed(&batch[1])?;
            ctx.pause(HOUR)?;
        }
        Ok(())
    });
    let harness = Harness::new(route).await;
    harness.send_all(distinct(5)).await;
    assert_done(&harness, [], 0);
    harness.advance(HOUR).await;
    assert_eq!(batches.all(), [vec![0, 1, 2, 3, 4], vec![0, 1], vec![2, 3, 4]]);
    assert_done(&harness, 0..5, 5);
}

#[tokio::test(start_paused = true)]
async fn a_per_message_handler_that_pauses_commits_only_if_it_marked_its_message() {
    for marks in [true, false] {
        let (calls, paused) = (Calls::default(), Gate::default());
        let route = each(&calls, move |message, ctx| {
            let pauses = message.offset() == 1 && !paused.is_open();
            if pauses {
                paused.open();
            }
            async move {
                if pauses && marks {
                    ctx.mark_as_consumed(&message)?;
                }
                Ok(if pauses { ctx.pause(HOUR) } else { Ok(()) }?)
            }
        });
        let harness = Harness::new(route).await;
        harness.send_all(distinct(3)).await;
        let done = if marks { 2 } else { 0 };
        assert_done(&harness, 0..done, done);
        harness.advance(HOUR).await;
        assert_done(&harness, 0..3, 3);
        assert_eq!(calls.len(), if marks { 3 } else { 5 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_per_message_job_commits_once_it_has_taken_half_the_timeout() {
    let calls = Calls::default();
    let route = each(&calls, async |_, _| succeed_after(4).await);
    let harness = Harness::new(route).await;
    harness.send_all(distinct(20)).await;
    harness.advance(17 * SECOND).await;
    assert_done(&harness, 0..4, 4);
    harness.advance(HOUR).await;
    assert_done(&harness, 0..20, 20);
    assert_eq!((calls.len(), harness.errors().len()), (20, 0));
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_outlasts_its_transaction_is_halved_and_no_message_is_blamed() {
    for sends_last in [false, true] {
        let batches = Batches::default();
        let route = batch(&batches, move |batch, ctx| async move {
            work(12 * batch.len() as u32).await;
            if sends_last {
                ctx.producer().send(Record::to("totals")).await.at(&batch[0])?;
            }
            Ok(())
        });
        let harness = Harness::new(unforgiving(route)).await;
        harness.send_all(distinct(4)).await;
        harness.advance(HOUR).await;
        assert_eq!(batches.all(), [vec![0, 1, 2, 3], vec![0, 1], vec![2, 3]]);
        assert_done(&harness, 0..4, 4);
        assert_eq!(harness.errors().iter().map(|error| error.kind()).collect::<Vec<_>>(), [ErrorKind::TRANSACTION]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_alone_outlasts_its_transaction_is_stuck_with_a_remedy_after_those_before_it() {
    let route =
        each(&Calls::default(), async |message, _| succeed_after(if message.offset() == 3 { 40 } else { 0 }).await);
    let harness = Harness::new(route).await;
    harness.send_all(distinct(500)).await;
    harness.advance(160 * SECOND).await;
    assert_done(&harness, 0..3, 3);
    harness.assert_state(0, PartitionState::Stuck);
    let blocker = harness.status(0).unwrap().blocker.unwrap();
    assert!(blocker.offset == 3 && blocker.remedy.as_ref().unwrap().contains("timeout()"), "{blocker:?}");
}

#[tokio::test(start_paused = true)]
async fn a_message_that_fails_after_outlasting_its_transaction_spends_an_attempt() {
    let route =
        each(&Calls::default(), async |message, _| succeed_after(if message.offset() == 1 { 3600 } else { 0 }).await);
    let harness = Harness::new(unforgiving(route.timeout(Duration::from_secs(60)))).await;
    harness.send_all(distinct(3)).await;
    harness.advance(61 * SECOND).await;
    harness.assert_dead_lettered(0, [1]);
    assert_done(&harness, [0, 2], 3);
}

#[tokio::test(start_paused = true)]
async fn a_job_cannot_commit_early_and_its_producer_takes_nothing_once_it_has_ended() {
    let kept = Log::<Context>::default();
    let keep = kept.clone();
    let route = each(&Calls::default(), move |_, ctx| {
        keep.push(ctx.clone());
        async move {
            assert!(ctx.commit().await.unwrap_err().to_string().contains("only after it ends"));
            succeed_after(1).await
        }
    });
    let harness = Harness::new(route.max_messages(1)).await;
    harness.send_all(distinct(2)).await;
    harness.advance(SECOND).await;
    let late = kept.all()[0].producer().send(Record::to(OUTPUTS).payload("late")).await;
    assert_eq!((kept.len(), late.unwrap_err().code()), (2, ErrorCode::CLOSED));
    harness.advance(SECOND).await;
    assert_done(&harness, 0..2, 2);
}

#[tokio::test(start_paused = true)]
async fn a_hook_sends_outside_any_transaction_and_cannot_mark() {
    struct Reporter(Option<Position>);

    impl Consumer for Reporter {
        async fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
            self.0 = Some(batch[0].position());
            Ok(())
        }

        async fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
            ctx.producer().send(Record::to("reports").payload("bye")).await?;
            Ok(ctx.mark_as_consumed(self.0.unwrap())?)
        }
    }

    let harness = Harness::new(Route::consumer(TOPIC, |_| async { Ok(Reporter(None)) }).transactional("shop")).await;
    harness.send_all(distinct(1)).await;
    harness.stop().await.unwrap();
    harness.assert_produced("reports", ["bye"]);
    assert!(harness.errors_of(ErrorKind::HOOK)[0].to_string().contains("a hook has no transaction"));
}

#[tokio::test(start_paused = true)]
async fn partitions_that_share_no_transaction_run_side_by_side_as_far_as_there_are_producers() {
    for producers in [1, 3, 32] {
        let calls = Calls::default();
        let route = calls.taking(|_| 1).transactional(unshared().producers(producers));
        let harness = Harness::builder(app(route)).partitions(6).start().await.unwrap();
        harness.send_all((0..6).map(|partition| Record::to(TOPIC).partition(partition))).await;
        harness.advance(7 * SECOND).await;
        (0..6).for_each(|partition| harness.assert_committed(partition, 1));
        assert_eq!((calls.peak(), calls.len()), (producers.min(6), 6));
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_paused_while_it_waits_for_a_producer_does_not_run() {
    let batches = Batches::default();
    let route = batch(&batches, async |_, _| succeed_after(5).await).transactional(unshared().producers(1));
    let harness = Harness::builder(app(route)).partitions(2).start().await.unwrap();
    harness.send(Record::to(TOPIC).partition(0)).await;
    harness.send(Record::to(TOPIC).partition(1)).await;
    harness.partition(1).pause_for(HOUR).await.unwrap();
    harness.advance(20 * SECOND).await;
    assert_eq!(batches.len(), 1);
    harness.advance(HOUR).await;
    harness.assert_committed(1, 1);
}

#[tokio::test(start_paused = true)]
async fn a_route_that_reads_anothers_output_sees_none_that_is_aborted_and_commits_past_the_markers() {
    let (read, downstream) = (Log::<String>::default(), Calls::default());
    let note = read.clone();
    let first = each(&Calls::default(), async |message, ctx| fail_if(message.offset() == 1 && ctx.attempt() == 1));
    let second = downstream.route_for(OUTPUTS, move |message, _| {
        note.push(message.text().unwrap().to_owned());
        async { Ok(()) }
    });
    let harness = Harness::builder(app(first).route(second.transactional("books"))).start().await.unwrap();
    harness.send_all(distinct(2)).await;
    harness.advance(BACKOFF).await;
    assert_eq!((read.all(), downstream.begun()), (vec!["0".to_owned(), "1".to_owned()], vec![3, 5]));
    harness.assert_committed((OUTPUTS, 0), 7);
}

#[tokio::test(start_paused = true)]
async fn an_idle_partition_makes_no_transactions_but_three_a_minute_that_renew_its_commit() {
    let harness = Harness::new(copying(&Calls::default())).await;
    harness.send_all(distinct(2)).await;
    let entries = harness.history().entries().len();
    // A longer advance would leave renewals out.
    for _ in 0..12 {
        harness.advance(HOUR / 12).await;
    }
    let history = harness.history();
    let committed = |entry: &karafka_testing::Entry| match entry.fact {
        karafka_testing::Fact::Transacted { offset } => Some(offset),
        _ => None,
    };
    assert_eq!(history.entries()[entries..].iter().filter_map(committed).collect::<Vec<_>>(), [2; 180]);
}

#[tokio::test(start_paused = true)]
async fn offset_metadata_is_stored_only_by_a_transaction_that_commits() {
    let read = Log::<Option<String>>::default();
    let note = read.clone();
    let route = each(&Calls::default(), move |message, ctx| {
        note.push(ctx.offset_metadata());
        async move {
            ctx.mark_with_metadata(&message, &format!("at {}", message.offset()))?;
            fail_if(message.offset() == 1 && ctx.attempt() == 1)
        }
    });
    let harness = Harness::new(route.max_messages(1).transactional(unshared())).await;
    harness.send_all(distinct(2)).await;
    harness.advance(BACKOFF).await;
    harness.crash().await;
    harness.restart().await;
    harness.send_all(distinct(1)).await;
    let read = read.all();
    assert_eq!(Vec::from_iter(read.iter().map(Option::as_deref)), [None, Some("at 0"), Some("at 0"), Some("at 1")]);
}
