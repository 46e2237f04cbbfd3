//! Retention overtakes a partition that isn't being fetched. The client can only assign it anew
//! between two commits, so another partition keeps those coming.

use karafka_core::{ErrorKind, PauseReason, Route};
use karafka_tests::{Fixture, Gate, Writer, eventually, until};
use rdkafka::producer::BaseRecord;
use tokio::task::JoinSet;

use crate::support::{Member, Protocol, Seen, commit_reaches, millis, offsets, under_each_protocol};

/// Starts a member, and traffic on partition 1 that lasts until the set is dropped.
async fn busy_member(fixture: &Fixture, protocol: Protocol, route: Route) -> (Member, JoinSet<()>) {
    let (writer, topic) = (Writer::new(&fixture.kafka.brokers(), &[("linger.ms", "0")]), fixture.topic.clone());
    let mut traffic = JoinSet::new();
    traffic.spawn(async move {
        loop {
            writer.send(BaseRecord::to(&topic).partition(1).payload(&[0][..]));
            tokio::time::sleep(millis(1)).await;
        }
    });
    let member = Member::start(protocol.app(fixture).commit_interval(millis(1)).memory_budget(1 << 20), route).await;
    until("steady commits", || member.journal.commits(1).len() > 10).await;
    (member, traffic)
}

/// Waits for partition 0 to reach `end`, and requires that its gap was reported and that the other had none.
async fn recovers(fixture: &Fixture, member: Member, seen: &Seen, end: i64) {
    commit_reaches(fixture, 0, end).await;
    let before = member.journal.commits(1).len();
    until("more commits of the other partition", || member.journal.commits(1).len() > before + 10).await;
    let reports = member.stop().await.errors(ErrorKind::OUT_OF_RANGE);
    assert!(matches!(&reports[..], [only] if only.partition().unwrap().partition() == 0), "{reports:?}");
    assert_eq!(seen.of(1), offsets(0..fixture.committed(1).unwrap()));
}

async fn a_partition_recovers_from_retention_during_its_pause(protocol: Protocol) {
    let (fixture, seen) = (Fixture::new(2), Seen::default());
    fixture.fill(0, 10);
    let (member, _traffic) = busy_member(&fixture, protocol, seen.route(&fixture.topic)).await;
    commit_reaches(&fixture, 0, 10).await;
    let partition = member.handle.partition(&fixture.topic, 0);
    partition.pause().await.unwrap();
    fixture.fill(0, 20);
    fixture.kafka.delete_records(&fixture.topic, 0, 25).unwrap();
    partition.resume().await.unwrap();

    recovers(&fixture, member, &seen, 30).await;
    assert_eq!(seen.of(0), [offsets(0..10), offsets(25..30)].concat());
}
under_each_protocol!(a_partition_recovers_from_retention_during_its_pause);

async fn a_partition_recovers_from_retention_while_it_is_backed_up(protocol: Protocol) {
    let (fixture, seen, gate) = (Fixture::new(2), Seen::default(), Gate::default());
    fixture.write(&fixture.topic, (0..8000).map(|_| (0, "key", [b'x'; 1000])));
    let state = (seen.clone(), gate.clone());
    let route = Route::each_with(&fixture.topic, state, |(seen, gate), message, _| async move {
        seen.note(&message);
        if message.partition() == 0 {
            gate.pass().await;
        }
        Ok(())
    });
    let (member, _traffic) = busy_member(&fixture, protocol, route).await;
    eventually("backpressure", async || {
        let mut statuses = member.handle.status().await.partitions.into_iter();
        statuses.find(|status| status.partition.partition() == 0 && status.paused == Some(PauseReason::Backpressure))
    })
    .await;
    fixture.kafka.delete_records(&fixture.topic, 0, 7990).unwrap();
    gate.open();

    recovers(&fixture, member, &seen, 8000).await;
    let fetched_in_time = seen.of(0).len() as i64 - 10;
    assert_eq!(seen.of(0), [offsets(0..fetched_in_time), offsets(7990..8000)].concat());
}
under_each_protocol!(a_partition_recovers_from_retention_while_it_is_backed_up);
