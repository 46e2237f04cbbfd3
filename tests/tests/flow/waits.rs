//! Stops and rebalances that find a partition waiting for something. Their deadlines are an hour
//! off, so one that waits as well fails its test.

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind, PartitionState, Phase};
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Gate, Journal, Log, eventually, until, until_eq};

use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, offsets, under_each_protocol};

fn patient(app: AppBuilder) -> AppBuilder {
    app.commit_interval(HOUR).revoke_timeout(HOUR).shutdown_timeout(HOUR)
}

async fn stop_at_once(member: Member) -> Journal {
    member.handle.stop();
    until_eq("the phase", Phase::Stopped, || member.handle.phase()).await;
    member.stop().await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stop_waits_for_no_backoff_pause_throttle_fuller_batch_or_start_from() {
    let (fixture, asking) = (Fixture::new(1), Gate::default());
    let topics = ["backoff", "pause", "throttle", "batch", "start"].map(|name| fixture.another_topic(name, 1));
    topics.iter().for_each(|topic| fixture.write(topic, (0..10).map(|_| (0, "key", "value"))));
    let (seen, held) = (Seen::default(), asking.clone());
    let failing = Route::each(&topics[0], |message: Message, _| async move {
        if message.offset() == 4 { Err("the database is away".into()) } else { Ok(()) }
    });
    let pausing = Route::each(&topics[1], |message: Message, ctx: Context| async move {
        Ok(if message.offset() == 5 { ctx.pause(HOUR) } else { Ok(()) }?)
    });
    let starting = seen.route(&topics[4]).start_from(move |_| {
        let held = held.clone();
        async move {
            held.pass().await;
            Ok(None)
        }
    });
    let app = patient(fixture.app()).route(failing.backoff(Backoff::fixed(HOUR))).route(pausing);
    let app = app.route(seen.route(&topics[2]).throttle(6, HOUR));
    let app = app.route(seen.route(&topics[3]).min_messages(11).max_wait_time(HOUR));
    let member = Member::start(app, starting).await;
    use PartitionState::{Held, Paused, Positioning, Retrying, Working};
    for state in [Retrying, Paused, Held, Working, Positioning] {
        member.reaches(0, state).await;
    }
    until("the throttle's allowance, and start_from", || seen.len() == 6 && asking.waiting() == 1).await;

    let journal = stop_at_once(member).await;
    let commits = topics.map(|topic| fixture.kafka.committed(&fixture.group, &topic, 0).unwrap());
    assert_eq!(commits, [Some(4), Some(5), Some(6), Some(0), None]);
    assert_eq!((seen.len(), journal.errors(ErrorKind::ABANDONED).len()), (6, 0));
    until("start_from to be cancelled", || asking.waiting() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stop_commits_past_a_dead_letter_only_if_that_arrives() {
    for (exists, committed) in [(true, 6), (false, 5)] {
        let (fixture, gate) = (Fixture::new(1), Gate::default());
        fixture.fill(0, 10);
        let letters = if exists { fixture.another_topic("dlq", 1) } else { format!("{}.missing", fixture.topic) };
        // It fails once the stop has begun, so its letter is sent during that.
        let route = Route::each_with(&fixture.topic, gate.clone(), |gate, message: Message, ctx| async move {
            if message.offset() == 5 {
                gate.open();
                ctx.stopping().await;
                return Err(Failure::permanent("poison"));
            }
            Ok(())
        });
        let route = route.backoff(Backoff::fixed(HOUR)).dead_letter_queue(DeadLetterQueue::new(&letters));
        let member = Member::start(patient(fixture.app()), route).await;
        until("the poison", || gate.is_open()).await;
        let journal = stop_at_once(member).await;

        assert_eq!(fixture.committed(0), Some(committed));
        assert_eq!(journal.errors(ErrorKind::DEAD_LETTER).len(), usize::from(!exists));
        assert!(!exists || fixture.kafka.end_offset(&letters, 0).unwrap() == 1);
    }
}

async fn a_start_from_that_hangs_holds_no_rebalance_and_is_asked_anew(protocol: Protocol) {
    let (fixture, seen, database, answers) = (Fixture::new(2), Seen::default(), Gate::default(), Log::default());
    fixture.fill_all(10);
    let (gate, stored) = (database.clone(), answers.clone());
    // It reads its answer before it hangs, so one from an earlier assignment would be stale.
    let route = seen.route(&fixture.topic).start_from(move |partition| {
        let offset = if stored.all().contains(&partition.partition().get()) { 10 } else { 0 };
        let gate = gate.clone();
        async move {
            gate.pass().await;
            Ok(Some(offset.into()))
        }
    });
    let resident = Member::start(patient(protocol.app(&fixture)), route).await;
    until("both questions", || database.waiting() == 2).await;
    let guest = Member::start(protocol.app(&fixture), Seen::default().route(&fixture.topic)).await;
    let moved = guest.owns(1).await[0];
    commit_reaches(&fixture, moved, 10).await;
    answers.push(moved);
    guest.stop().await;
    resident.owns(2).await;

    database.open();
    fixture.fill(moved, 2);
    until_eq("both partitions' messages", 12, || seen.len()).await;
    stop_at_once(resident).await;
    assert_eq!([seen.of(moved), seen.of(1 - moved)], [offsets(10..12), offsets(0..10)]);
}
under_each_protocol!(a_start_from_that_hangs_holds_no_rebalance_and_is_asked_anew);

async fn a_stop_in_the_middle_of_a_revocation_finishes_both_and_repeats_nothing(protocol: Protocol) {
    let (fixture, seen, gate) = (Fixture::new(2), Seen::default(), Gate::default());
    fixture.fill_all(10);
    let resident = Member::start(patient(protocol.app(&fixture)), seen.gated_route(&fixture.topic, 5, &gate)).await;
    until("both handlers", || gate.waiting() == 2).await;
    let guest = Member::start(protocol.app(&fixture), seen.route(&fixture.topic)).await;
    let asked_back = async || {
        resident.handle.status().await.partitions.into_iter().find(|status| status.state == PartitionState::Leaving)
    };
    eventually("the revocation", asked_back).await;
    resident.handle.stop();
    resident.reaches(0, PartitionState::Leaving).await;
    resident.reaches(1, PartitionState::Leaving).await;
    gate.open();
    stop_at_once(resident).await;
    fixture.caught_up().await;
    guest.stop().await;
    seen.assert_once_each(2, 10);
}
under_each_protocol!(a_stop_in_the_middle_of_a_revocation_finishes_both_and_repeats_nothing);
