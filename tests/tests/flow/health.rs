//! What an app says of itself.

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState, Phase};
use karafka_tests::{Fixture, Gate, eventually};

use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, millis, under_each_protocol};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn only_a_hung_handler_fails_liveness_and_it_is_named() {
    let (fixture, gate) = (Fixture::new(4), Gate::default());
    (1..3).for_each(|partition| fixture.fill(partition, 5));
    let route = Route::each_with(&fixture.topic, gate.clone(), |gate, message: Message, ctx| async move {
        match (message.partition().get(), message.offset().get()) {
            (1, 2) => ctx.pause(HOUR)?,
            (2, 2) => return Err("the database is away".into()),
            (3, 2) => gate.pass().await,
            _ => {}
        }
        Ok(())
    });
    let member = Member::start(fixture.app().hung_after(millis(500)), route.backoff(Backoff::fixed(HOUR))).await;
    member.reaches(0, PartitionState::Idle).await;
    member.reaches(1, PartitionState::Paused).await;
    member.reaches(2, PartitionState::Retrying).await;

    fixture.fill(3, 5);
    let blocker = member.reaches(3, PartitionState::Hung).await.blocker.unwrap();
    assert_eq!((blocker.offset.get(), blocker.key.as_deref()), (2, Some("key-2")));
    let health = member.handle.health().await;
    let named = format!("{}/3 is hung at offset 2", fixture.topic);
    assert!(!health.live && health.problems.len() == 1 && health.problems[0].contains(&named), "{health:?}");

    gate.open();
    commit_reaches(&fixture, 3, 5).await;
    let health = member.handle.health().await;
    assert!(health.live && health.ready && health.problems.is_empty(), "{health:?}");
    assert_eq!(member.stop().await.errors(ErrorKind::STUCK).len(), 1);
}

async fn a_member_without_partitions_is_live_and_ready(protocol: Protocol) {
    let fixture = Fixture::new(1);
    let start = || Member::start(protocol.app(&fixture), Seen::default().route(&fixture.topic));
    let members = [start().await, start().await];
    for member in &members {
        let ready = async || Some(member.handle.health().await).filter(|health| health.ready);
        assert!(eventually("readiness", ready).await.live);
    }
    for member in members {
        member.stop().await;
    }
}
under_each_protocol!(a_member_without_partitions_is_live_and_ready);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_status_of_a_stuck_partition_has_its_offsets_its_error_and_the_remedy() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let route = Route::each(&fixture.topic, |message: Message, _| async move {
        if message.offset() == 4 { Err(Failure::permanent("poison")) } else { Ok(()) }
    });
    let member = Member::start(fixture.app(), route.backoff(Backoff::fixed(HOUR))).await;
    member.reaches(0, PartitionState::Stuck).await;
    let settled = async || Some(member.handle.status().await).filter(|status| status.partitions[0].lag == Some(6));
    let status = eventually("the lag", settled).await;
    member.stop().await;

    assert!(status.phase == Phase::Running && status.unresponsive.is_empty());
    let [stuck] = &status.partitions[..] else { panic!("{status:?}") };
    let places = [stuck.committed, stuck.done_until, stuck.fetched_until, stuck.end];
    assert_eq!(places, [4, 4, 10, 10].map(|offset| Some(Offset::new(offset))));
    assert_eq!((&stuck.consumer_group, stuck.unfinished, stuck.running_jobs), (&fixture.group, 6, 0));
    let blocker = stuck.blocker.as_ref().unwrap();
    assert_eq!((blocker.offset.get(), blocker.attempts, blocker.error.as_deref()), (4, 1, Some("poison")));
    assert!(blocker.remedy.as_ref().unwrap().contains("dead_letter_queue") && blocker.next_retry > Some(HOUR / 2));
}
