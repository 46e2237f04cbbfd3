//! No commit covers a message that isn't done.

use karafka_core::extension::{Filter, FilterContext, Verdict};
use karafka_core::prelude::*;
use karafka_core::{CommandError, ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Gate, Log, until, until_eq};

use crate::process::Process;
use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, millis, offsets, under_each_protocol};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn after_a_failed_seek_what_was_not_marked_comes_again() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 100);
    let (batches, seeks, gate) = (Log::default(), Log::default(), Gate::default());
    let state = (batches.clone(), seeks.clone(), gate.clone());
    let route = Route::batch_with(&fixture.topic, state, |(batches, seeks, gate), batch: Batch, ctx| async move {
        batches.push((batch[0].offset().get(), batch.len()));
        if batch[0].offset() == 0 {
            ctx.mark_as_consumed(&batch[39])?;
            seeks.push(ctx.seek(Offset::new(5000)).await);
        } else {
            ctx.commit().await?;
            gate.pass().await;
        }
        Ok(())
    });
    let member = Member::start(fixture.app(), route.min_messages(60).max_wait_time(HOUR)).await;
    until("the second batch", || gate.waiting() == 1).await;
    assert_eq!(fixture.committed(0), Some(40));
    gate.open();
    fixture.caught_up().await;

    assert_eq!(batches.all(), [(0, 100), (40, 60)]);
    assert!(matches!(seeks.all()[..], [Err(CommandError::OutOfRange { .. })]), "{seeks:?}");
    assert_eq!(member.stop().await.errors(ErrorKind::POSITION).len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_message_that_a_killed_process_was_blocked_on_comes_again() {
    let fixture = Fixture::new(2);
    fixture.fill(0, 20);
    let mut first = Process::start(&fixture, Protocol::Cooperative, &["hang-at=5"]);
    first.prints("began 0 5").await;
    // The other partition's commits show that intervals have passed.
    for count in 1..=3 {
        fixture.fill(1, 1);
        commit_reaches(&fixture, 1, count).await;
    }
    first.signal(libc::SIGKILL);
    first.exit().await;
    assert_eq!(fixture.committed(0), Some(5));

    let seen = Seen::default();
    let next = Member::start(fixture.app(), seen.route(&fixture.topic)).await;
    fixture.caught_up().await;
    next.stop().await;
    assert_eq!(seen.of(0), offsets(5..20));
}

#[test]
fn storing_offsets_as_they_are_fetched_is_refused() {
    let (name, route) = ("enable.auto.offset.store", || Seen::default().route("orders"));
    let app = || App::builder("shop").brokers("127.0.0.1:1");
    for app in [
        app().kafka(name, true).route(route()),
        app().consumer_kafka(name, true).route(route()),
        app().route(route().kafka(name, true)),
    ] {
        let error = app.build().unwrap_err().to_string();
        assert!(error.contains(name) && error.contains("cannot be set"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_group_that_starts_at_the_end_keeps_that_start_when_its_owner_dies() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 100);
    let settings = ["initial=latest", "hang-at=100", "commit-ms=3600000"];
    let mut first = Process::start(&fixture, Protocol::Cooperative, &settings);
    commit_reaches(&fixture, 0, 100).await;
    fixture.fill(0, 50);
    first.prints("began 0 100").await;
    first.signal(libc::SIGKILL);
    first.exit().await;

    let seen = Seen::default();
    let next = Member::start(fixture.app(), seen.route(&fixture.topic).initial_offset(InitialOffset::Latest)).await;
    fixture.caught_up().await;
    next.stop().await;
    assert_eq!(seen.of(0), offsets(100..150));
}

async fn a_group_that_starts_at_the_end_reads_an_added_partition_whole(protocol: Protocol) {
    let (fixture, seen, thaw) = (Fixture::new(1), Seen::default(), Gate::default());
    fixture.fill(0, 10);
    let held = thaw.clone();
    // This gives producers the head start that they have when consumers learn of the partition later.
    let route = seen.route(&fixture.topic).initial_offset(InitialOffset::Latest).start_from(move |partition| {
        let held = held.clone();
        async move {
            if partition.partition() == 1 {
                held.pass().await;
            }
            Ok(None)
        }
    });
    let app = protocol.app(&fixture).consumer_kafka("topic.metadata.refresh.interval.ms", 200);
    let member = Member::start(app, route).await;
    commit_reaches(&fixture, 0, 10).await;
    fixture.kafka.add_partitions(&fixture.topic, 2).unwrap();
    fixture.fill(1, 5);
    thaw.open();
    commit_reaches(&fixture, 1, 5).await;
    member.stop().await;
    assert_eq!([seen.of(0), seen.of(1)], [vec![], offsets(0..5)]);
}
under_each_protocol!(a_group_that_starts_at_the_end_reads_an_added_partition_whole);

async fn what_a_filter_holds_at_a_handover_is_left_for_the_next_owner(protocol: Protocol) {
    /// Drops every odd offset, and holds offset 10.
    struct Picky;

    impl Filter for Picky {
        fn check(&mut self, message: &Message, _: &FilterContext<'_>) -> Verdict {
            match message.offset().get() {
                10 => Verdict::Hold(HOUR),
                offset if offset % 2 == 1 => Verdict::Drop,
                _ => Verdict::Pass,
            }
        }
    }

    let (fixture, first, rest) = (Fixture::new(2), Seen::default(), Seen::default());
    fixture.fill_all(20);
    let route = first.route(&fixture.topic).filter(|_| Picky).parallel_keys(ParallelKeys::by_key());
    let app = protocol.app(&fixture).commit_interval(HOUR).revoke_timeout(HOUR).shutdown_timeout(HOUR);
    let resident = Member::start(app, route).await;
    resident.reaches(0, PartitionState::Held).await;
    resident.reaches(1, PartitionState::Held).await;
    let guest = Member::start(protocol.app(&fixture), rest.route(&fixture.topic)).await;
    commit_reaches(&fixture, guest.owns(1).await[0], 20).await;
    resident.stop().await;
    fixture.caught_up().await;
    guest.stop().await;
    assert_eq!((first.len(), [rest.of(0), rest.of(1)]), (10, [offsets(10..20), offsets(10..20)]));
}
under_each_protocol!(what_a_filter_holds_at_a_handover_is_left_for_the_next_owner);

async fn rebalances_over_a_backlog_miss_and_repeat_nothing(protocol: Protocol) {
    let fixture = Fixture::new(32);
    fixture.fill_all(3000);
    let (seen, hurry) = (Seen::default(), Gate::default());
    let state = (seen.clone(), hurry.clone());
    let route = Route::batch_with(&fixture.topic, state, |(seen, hurry), batch: Batch, _| async move {
        batch.iter().for_each(|message| seen.note(message));
        if !hurry.is_open() {
            tokio::time::sleep(millis(40)).await;
        }
        Ok(())
    });
    // Reading only a little ahead leaves messages in the client's queues when a rebalance comes.
    let route = route.max_messages(10).max_bytes(4096);
    let resident = Member::start(protocol.app(&fixture), route.clone()).await;
    for _ in 0..5 {
        resident.owns(32).await;
        let guest = Member::start(protocol.app(&fixture), route.clone()).await;
        let taken = guest.owns(16).await[0];
        let before = seen.of(taken).len();
        until("the guest to work", || seen.of(taken).len() >= (before + 20).min(3000)).await;
        guest.stop().await;
    }
    hurry.open();
    fixture.caught_up().await;
    resident.stop().await;
    seen.assert_once_each(32, 3000);
}
under_each_protocol!(rebalances_over_a_backlog_miss_and_repeat_nothing);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn unmarked_messages_far_beyond_the_budget_stall_nothing_and_come_again_after_a_failure() {
    let fixture = Fixture::new(1);
    fixture.write(&fixture.topic, (0..4000).map(|_| (0, "key", [b'x'; 1000])));
    let (seen, gate) = (Seen::default(), Gate::default());
    let state = (seen.clone(), gate.clone());
    let route = Route::each_with(&fixture.topic, state, |(seen, gate), message: Message, ctx| async move {
        seen.note(&message);
        match message.offset().get() {
            9 => ctx.mark_as_consumed(&message)?,
            3999 if !gate.is_open() => {
                gate.pass().await;
                return Err("the flush failed".into());
            }
            _ => {}
        }
        Ok(())
    });
    let route = route.manual_offsets().backoff(Backoff::fixed(millis(10)));
    let member = Member::start(fixture.app().memory_budget(256 << 10), route).await;
    until("the last message", || gate.waiting() == 1).await;
    assert!(member.handle.status().await.partitions[0].held_bytes < 256 << 10);
    gate.open();
    until_eq("both passes", 4000 + 3990, || seen.len()).await;
    member.stop().await;

    assert!(seen.of(0).into_iter().eq((0..4000).chain(10..4000)));
    assert_eq!(fixture.committed(0), Some(10));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_batch_that_returns_early_for_a_stop_commits_only_its_marks() {
    for (marks, committed) in [(true, 40), (false, 0)] {
        let fixture = Fixture::new(1);
        fixture.fill(0, 500);
        let gate = Gate::default();
        let route = Route::batch_with(&fixture.topic, gate.clone(), move |gate, batch: Batch, ctx| async move {
            for message in &batch {
                if message.offset() == 40 {
                    gate.open();
                    ctx.stopping().await;
                }
                if ctx.is_stopping() {
                    break;
                } else if marks {
                    ctx.mark_as_consumed(message)?;
                }
            }
            Ok(())
        });
        let member = Member::start(fixture.app(), route.min_messages(500).max_wait_time(HOUR)).await;
        until("message 40", || gate.is_open()).await;
        member.stop().await;
        assert_eq!(fixture.committed(0), Some(committed));
    }
}
