//! Only a partition's owner works on it and commits, and a clean handover repeats nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use karafka_core::prelude::*;
use karafka_core::{CommandError, ErrorKind, PartitionState};
use karafka_testing::EmbeddedBroker;
use karafka_tests::{Fixture, Gate, Log, Writer, until, until_eq};
use parking_lot::Mutex;
use rdkafka::producer::BaseRecord;

use crate::support::{Member, Protocol, Seen, commit_reaches, millis, offsets, revocations, under_each_protocol};

async fn a_handler_from_an_earlier_assignment_cannot_move_the_commit_back(protocol: Protocol) {
    let fixture = Fixture::new(2);
    fixture.fill_all(1000);
    let (seen, gate, late_marks) = (Seen::default(), Gate::default(), Log::default());
    let state = (seen.clone(), gate.clone(), late_marks.clone());
    let route = Route::each_blocking(&fixture.topic, move |message, ctx| {
        let (seen, gate, late_marks) = &state;
        seen.note(&message);
        if message.offset() == 100 {
            gate.pass_blocking();
            late_marks.push((message.partition().get(), ctx.mark_as_consumed(&message)));
        }
        Ok(())
    });
    let a = Member::start(protocol.app(&fixture).revoke_timeout(millis(1000)), route).await;
    until("both partitions to be stuck", || gate.waiting() == 2).await;
    let b = Member::start(protocol.app(&fixture), Seen::default().route(&fixture.topic)).await;
    let moved = b.owns(1).await[0];
    commit_reaches(&fixture, moved, 1000).await;
    b.stop().await;
    a.reaches(moved, PartitionState::Idle).await;

    gate.open();
    let late_mark = || late_marks.pick(|(partition, result)| (*partition == moved).then(|| result.clone()));
    until("the old handler to end", || !late_mark().is_empty()).await;
    fixture.fill(moved, 10);
    fixture.caught_up().await;
    let commits = a.stop().await.commits(moved);

    assert!(matches!(late_mark()[..], [Err(CommandError::NotOwner(_))]), "{late_marks:?}");
    assert_eq!(seen.of(moved), [offsets(0..101), offsets(1000..1010)].concat());
    assert!(commits.is_sorted() && commits.iter().all(|offset| !(101..1000).contains(offset)), "{commits:?}");
}
under_each_protocol!(a_handler_from_an_earlier_assignment_cannot_move_the_commit_back);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn resuming_a_running_partition_repeats_nothing() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 500);
    let seen = Seen::default();
    let route = Route::each_with(&fixture.topic, seen.clone(), |seen, message: Message, ctx| async move {
        seen.note(&message);
        tokio::time::sleep(millis(1)).await;
        Ok(ctx.resume()?)
    });
    let member = Member::start(fixture.app(), route.max_messages(7).max_bytes(500)).await;
    for round in 0..50 {
        until("progress", || seen.len() > round * 5).await;
        member.handle.partition(&fixture.topic, 0).resume().await.unwrap();
    }
    fixture.caught_up().await;
    member.stop().await;
    seen.assert_once_each(1, 500);
}

async fn a_member_that_joins_and_leaves_causes_no_repeat_and_no_overlap(protocol: Protocol) {
    let fixture = Fixture::new(4);
    fixture.fill_all(400);
    let (seen, hurry, overlaps) = (Seen::default(), Gate::default(), Log::default());
    let state = (seen.clone(), hurry.clone(), overlaps.clone(), Arc::new(Mutex::new(BTreeSet::new())));
    let route =
        Route::each_with(&fixture.topic, state, |(seen, hurry, overlaps, busy), message: Message, _| async move {
            if !busy.lock().insert(message.partition()) {
                overlaps.push(message.position());
            }
            seen.note(&message);
            if !hurry.is_open() {
                tokio::time::sleep(millis(50)).await;
            }
            busy.lock().remove(&message.partition());
            Ok(())
        });
    let resident = Member::start(protocol.app(&fixture), route.clone()).await;
    until("work to begin", || seen.len() >= 12).await;
    let guest = Member::start(protocol.app(&fixture), route).await;
    let taken = guest.owns(2).await[0];
    until("the guest to work", || !guest.journal.commits(taken).is_empty()).await;
    guest.stop().await;
    resident.owns(4).await;
    hurry.open();
    fixture.caught_up().await;
    resident.stop().await;

    seen.assert_once_each(4, 400);
    assert_eq!(overlaps.all(), []);
}
under_each_protocol!(a_member_that_joins_and_leaves_causes_no_repeat_and_no_overlap);

async fn a_group_that_commits_often_grows_and_shrinks_without_losing_an_assignment(protocol: Protocol) {
    let fixture = Fixture::new(12);
    fixture.fill_all(2000);
    let (seen, hurry) = (Seen::default(), Gate::default());
    let state = (seen.clone(), hurry.clone());
    let route = Route::each_with(&fixture.topic, state, |(seen, hurry), message: Message, _| async move {
        seen.note(&message);
        if !hurry.is_open() {
            tokio::time::sleep(millis(10)).await;
        }
        Ok(())
    });
    let (mut members, mut journals) = (Vec::<Member>::new(), Vec::new());
    for size in [1, 2, 3, 4, 3, 2, 1] {
        if members.len() < size {
            // Slow heartbeats keep the members that have joined waiting for the others, with commits to make.
            let app = protocol.app(&fixture);
            let app = if size == 2 && protocol != Protocol::Kip848 {
                app.consumer_kafka("heartbeat.interval.ms", 500)
            } else {
                app
            };
            members.push(Member::start(app, route.clone()).await);
        } else {
            journals.push(members.pop().unwrap().stop().await);
        }
        for member in &members {
            member.owns(12 / size).await;
        }
    }
    hurry.open();
    fixture.caught_up().await;
    journals.push(members.pop().unwrap().stop().await);

    assert!(journals.iter().flat_map(revocations).all(|lost| !lost), "an assignment was lost");
    seen.assert_once_each(12, 2000);
}
under_each_protocol!(a_group_that_commits_often_grows_and_shrinks_without_losing_an_assignment);

async fn members_that_stop_while_they_join_leave_nobody_for_the_group_to_wait_for(protocol: Protocol) {
    let fixture = Fixture::new(2);
    let start = || Member::start(protocol.app(&fixture), Seen::default().route(&fixture.topic));
    let resident = start().await;
    resident.owns(2).await;
    // The lifetimes sweep over the steps of joining.
    for lifetime in 0..30 {
        let guest = start().await;
        tokio::time::sleep(millis(lifetime)).await;
        guest.stop().await;
    }
    let guest = start().await;
    guest.owns(1).await;
    guest.stop().await;
    resident.stop().await;
}
under_each_protocol!(members_that_stop_while_they_join_leave_nobody_for_the_group_to_wait_for);

async fn a_seek_during_a_revocation_is_where_the_next_owner_starts(protocol: Protocol) {
    let (fixture, gate, seeks) = (Fixture::new(2), Gate::default(), Log::default());
    fixture.fill_all(20);
    let state = (gate.clone(), seeks.clone());
    let route = Route::each_with(&fixture.topic, state, |(gate, seeks), message: Message, ctx| async move {
        if message.offset() == 15 {
            tokio::select! {
                () = gate.pass() => return Ok(()),
                () = ctx.stopping() => {}
            }
            // Neither the commit that is on its way nor the later mark may undo the seek.
            ctx.mark_as_consumed(&message)?;
            let commit = ctx.commit();
            seeks.push((ctx.seek(Offset::new(3)).await, commit.await, ctx.mark_as_consumed(&message)));
        }
        Ok(())
    });
    let resident = Member::start(protocol.app(&fixture), route).await;
    until("both handlers", || gate.waiting() == 2).await;
    let seen = Seen::default();
    let guest = Member::start(protocol.app(&fixture), seen.route(&fixture.topic)).await;
    let moved = guest.owns(1).await[0];
    gate.open();
    fixture.caught_up().await;
    guest.stop().await;
    resident.stop().await;

    assert_eq!(seen.of(moved), offsets(3..20));
    let as_promised = |outcome: &_| matches!(outcome, (Ok(()), Ok(()), Err(CommandError::Superseded(_))));
    assert!(!seeks.is_empty() && seeks.all().iter().all(as_promised), "{seeks:?}");
}
under_each_protocol!(a_seek_during_a_revocation_is_where_the_next_owner_starts);

#[tokio::test(flavor = "multi_thread")]
async fn rejected_commits_are_reported_and_tried_again_without_more_traffic() {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("orders", 1).unwrap();
    let app = App::builder("shop").brokers(broker.brokers()).commit_interval(millis(50));
    let member = Member::start(app, Seen::default().route("orders")).await;
    member.reaches(0, PartitionState::Idle).await;

    broker.reject_next_commits(3).unwrap();
    let writer = Writer::new(&broker.brokers(), &[]);
    writer.send(BaseRecord::to("orders").payload(b"order".as_slice()));
    writer.flush();
    until_eq("the commit", Some(1), || broker.committed("shop", "orders", 0).unwrap()).await;
    assert_eq!(member.stop().await.errors(ErrorKind::COMMIT).len(), 3);
    broker.stop().unwrap();
}
