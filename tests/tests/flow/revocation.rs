//! Revocations that don't drain: hung handlers, and assignments that are lost.

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind, Event};
use karafka_tests::{Fixture, Gate, until, until_eq};

use crate::hooks::{Call, Calls};
use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, millis, offsets, revocations, under_each_protocol};

/// Takes one of two partitions from a member whose handlers hang at offset 5. Returns both members,
/// and that partition.
async fn take_over(
    [resident, guest]: [AppBuilder; 2],
    fixture: &Fixture,
    route: Route,
    gate: &Gate,
) -> ([Member; 2], i32) {
    fixture.fill_all(10);
    let resident = Member::start(resident.commit_interval(HOUR), route).await;
    until("both handlers to hang", || gate.waiting() == 2).await;
    let seen = Seen::default();
    let guest = Member::start(guest, seen.route(&fixture.topic)).await;
    let moved = guest.owns(1).await[0];
    commit_reaches(fixture, moved, 10).await;

    assert!(!revocations(&resident.journal).contains(&true), "the group did not wait");
    assert_eq!(seen.of(moved), offsets(5..10));
    let abandoned = resident.journal.errors(ErrorKind::ABANDONED);
    assert!(abandoned[0].to_string().contains("cancelled lane 0 at offset 5"), "{abandoned:?}");
    ([resident, guest], moved)
}

async fn at_the_revoke_deadline_an_async_handler_is_cancelled(protocol: Protocol) {
    let fixture = Fixture::new(2);
    cancel_at_the_deadline(protocol.app(&fixture).revoke_timeout(millis(1000)), &fixture).await;
}
under_each_protocol!(at_the_revoke_deadline_an_async_handler_is_cancelled);

/// The group's clock starts when the guest joins, and the resident hears of that only with its next heartbeat.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_revoke_deadline_comes_before_the_group_gives_up_on_a_member_that_heard_late() {
    let fixture = Fixture::new(2);
    let app = Protocol::Eager.app(&fixture).consumer_kafka("heartbeat.interval.ms", 4000);
    let app = app.consumer_kafka("session.timeout.ms", 12_000).consumer_kafka("max.poll.interval.ms", 12_000);
    cancel_at_the_deadline(app, &fixture).await;
}

/// An observer that blocks stalls the listener, as a starved or frozen process would.
async fn a_listener_that_oversleeps_every_deadline_still_commits(protocol: Protocol) {
    let (fixture, gate, stalls) = (Fixture::new(2), Gate::default(), Gate::default());
    let stall = stalls.clone();
    let app = protocol.app(&fixture).revoke_timeout(millis(1000)).on_event(move |event| {
        if matches!(event, Event::EventsPolled { .. }) && stall.waiting() > 0 && !stall.is_open() {
            stall.open();
            // The length of the stall is what is tested.
            std::thread::sleep(millis(1200));
        }
    });
    let state = (gate.clone(), stalls);
    let route = Route::each_with(&fixture.topic, state, |(gate, stalls), message: Message, ctx| async move {
        if message.offset() == 5 {
            let asks_for_the_stall = async {
                ctx.stopping().await;
                stalls.pass().await;
                std::future::pending().await
            };
            tokio::select! {
                () = gate.pass() => {}
                () = asks_for_the_stall => {}
            }
        }
        Ok(())
    });
    let (members, _) = take_over([app, protocol.app(&fixture)], &fixture, route, &gate).await;
    gate.open();
    for member in members {
        member.stop().await;
    }
}
under_each_protocol!(a_listener_that_oversleeps_every_deadline_still_commits);

async fn cancel_at_the_deadline(app: AppBuilder, fixture: &Fixture) {
    let gate = Gate::default();
    let route = Seen::default().gated_route(&fixture.topic, 5, &gate);
    let (members, _) = take_over([app.clone(), app], fixture, route, &gate).await;
    until_eq("the handlers that still hang", 1, || gate.waiting()).await;
    gate.open();
    for member in members {
        member.stop().await;
    }
}

async fn at_the_revoke_deadline_a_blocking_handler_is_abandoned_and_gets_no_more(protocol: Protocol) {
    let (fixture, seen, gate) = (Fixture::new(2), Seen::default(), Gate::default());
    let state = (seen.clone(), gate.clone());
    let route = Route::each_blocking(&fixture.topic, move |message, _| {
        if message.offset() == 5 {
            state.1.pass_blocking();
        }
        state.0.note(&message);
        Ok(())
    });
    let apps = [protocol.app(&fixture).revoke_timeout(millis(1000)), protocol.app(&fixture)];
    let (members, moved) = take_over(apps, &fixture, route, &gate).await;
    gate.open();
    until("the abandoned call to end", || seen.of(moved).contains(&5)).await;
    until("the partition that stayed", || seen.of(1 - moved).contains(&9)).await;
    for member in members {
        member.stop().await;
    }
    assert_eq!((seen.of(moved), fixture.committed(moved)), (offsets(0..6), Some(10)));
}
under_each_protocol!(at_the_revoke_deadline_a_blocking_handler_is_abandoned_and_gets_no_more);

/// A member that stalls is replaced by one that starts at once, which begins a rebalance that the first
/// never answers, or else by one that starts when the first has overstayed its poll interval.
async fn lose_an_assignment(protocol: Protocol, in_mid_rebalance: bool) {
    let fixture = Fixture::new(1);
    let buffered = fixture.another_topic("buffered", 1);
    fixture.fill(0, 10);
    fixture.write(&buffered, (0..10).map(|_| (0, "key", "value")));
    let (seen, calls, gate) = (Seen::default(), Calls::default(), Gate::default());
    // An observer that blocks stalls the listener, as a frozen process would.
    let (freeze, thaw) = (Gate::default(), Gate::default());
    let frost = (freeze.clone(), thaw.clone());
    let app = protocol.impatient_app(&fixture).commit_interval(HOUR).on_event(move |event| {
        if matches!(event, Event::EventsPolled { .. }) && frost.0.is_open() {
            frost.1.pass_blocking();
        }
    });
    let app = app.route(calls.buffering_route(&buffered));
    let frozen = Member::start(app, seen.gated_route(&fixture.topic, 5, &gate)).await;
    until("work that isn't committed", || gate.waiting() == 1 && calls.of(0).contains(&Call::Eofed)).await;
    freeze.open();
    until("the listener to stall", || thaw.waiting() == 1).await;
    if !in_mid_rebalance {
        // The length of the stall is what is tested: the client checks its poll interval of 3 s twice a second.
        tokio::time::sleep(millis(4000)).await;
    }

    let repeated = Seen::default();
    let app = protocol.impatient_app(&fixture).route(Seen::default().route(&buffered).manual_offsets());
    let heir = Member::start(app, repeated.route(&fixture.topic)).await;
    fixture.caught_up().await;
    assert_eq!(repeated.of(0), offsets(0..10));
    thaw.open();
    until("the handler to be cancelled", || gate.waiting() == 0).await;
    until("the hook", || calls.of(0).contains(&Call::Revoked { lost: true, marked: false })).await;
    assert_eq!(revocations(&frozen.journal)[..2], [true; 2]);
    assert!(frozen.journal.commits(0).iter().all(|offset| *offset == 0));
    assert_eq!(fixture.committed(0), Some(10));
    assert_eq!(fixture.kafka.committed(&fixture.group, &buffered, 0).unwrap(), Some(0));

    // It is a member again, and goes on from the other's commit.
    heir.stop().await;
    fixture.fill(0, 5);
    until_eq("the new messages", [offsets(0..6), offsets(10..15)].concat(), || seen.of(0)).await;
    frozen.stop().await;
}

async fn a_lost_assignment_cancels_at_once_and_commits_nothing(protocol: Protocol) {
    lose_an_assignment(protocol, false).await;
}
under_each_protocol!(a_lost_assignment_cancels_at_once_and_commits_nothing);

async fn an_assignment_that_is_lost_in_mid_rebalance_counts_as_lost(protocol: Protocol) {
    lose_an_assignment(protocol, true).await;
}
under_each_protocol!(an_assignment_that_is_lost_in_mid_rebalance_counts_as_lost);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_hook_that_hangs_is_cancelled_in_time_for_the_last_commit() {
    struct Stubborn(Gate);

    impl Consumer for Stubborn {
        async fn consume(&mut self, _: &Batch, _: &Context) -> Result<(), Failure> {
            self.0.open();
            Ok(())
        }

        async fn shutdown(&mut self, _: &Context) -> Result<(), Failure> {
            std::future::pending().await
        }
    }

    let (fixture, consumed) = (Fixture::new(1), Gate::default());
    fixture.fill(0, 1);
    let gate = consumed.clone();
    let route = Route::consumer(&fixture.topic, move |_| std::future::ready(Ok(Stubborn(gate.clone()))));
    let member = Member::start(fixture.app().commit_interval(HOUR).shutdown_timeout(millis(3000)), route).await;
    until("the message", || consumed.is_open()).await;
    let abandoned = member.stop().await.errors(ErrorKind::ABANDONED);
    assert!(abandoned[0].to_string().contains("the shutdown hook"), "{abandoned:?}");
    assert_eq!(fixture.committed(0), Some(1));
}
