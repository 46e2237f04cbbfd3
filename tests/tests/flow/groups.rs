//! Several topics, consumer groups and subscription groups in one app, and static membership.

use karafka_core::prelude::*;
use karafka_core::{CommandError, PartitionState, Phase};
use karafka_tests::{Entry, Fixture, until_eq};

use crate::process::Process;
use crate::support::{Member, Protocol, Seen, offsets, revocations, under_each_protocol};

async fn topics_consumer_groups_and_subscription_groups_keep_their_own_offsets(protocol: Protocol) {
    let fixture = Fixture::new(2);
    let (shared, apart) = (fixture.another_topic("shared", 1), fixture.another_topic("apart", 1));
    let audit = format!("{}-audit", fixture.group);
    fixture.fill_all(10);
    fixture.write(&shared, (0..20).map(|_| (0, "key", "value")));
    fixture.write(&apart, (0..30).map(|_| (0, "key", "value")));
    let seen: [Seen; 4] = Default::default();
    let app = protocol.app(&fixture).route(seen[1].route(&shared));
    let app = app.route(seen[2].route(&apart).subscription_group("apart"));
    let app = app.route(seen[3].route(&fixture.topic).consumer_group(&audit));
    let member = Member::start(app, seen[0].route(&fixture.topic)).await;
    until_eq("every route's messages", [20, 20, 30, 20], || seen.each_ref().map(Seen::len)).await;

    let partition = member.handle.partition(&fixture.topic, 0);
    assert!(matches!(partition.pause().await, Err(CommandError::Refused(_))), "two groups consume it");
    partition.in_group(&audit).seek(Offset::new(8)).await.unwrap();
    until_eq("the repeat", [offsets(0..10), offsets(8..10)].concat(), || seen[3].of(0)).await;
    member.stop().await;

    seen[0].assert_once_each(2, 10);
    seen[1].assert_once_each(1, 20);
    seen[2].assert_once_each(1, 30);
    let places = [(&fixture.group, &fixture.topic), (&fixture.group, &shared), (&fixture.group, &apart)];
    let committed = |(group, topic): (&String, &String)| fixture.kafka.committed(group, topic, 0).unwrap();
    assert_eq!((places.map(committed), committed((&audit, &fixture.topic))), ([10, 20, 30].map(Some), Some(10)));
}
under_each_protocol!(topics_consumer_groups_and_subscription_groups_keep_their_own_offsets);

async fn a_static_member_restarts_without_a_rebalance(protocol: Protocol) {
    let (fixture, seen) = (Fixture::new(4), Seen::default());
    let start =
        |id| Member::start(protocol.app(&fixture).consumer_kafka("group.instance.id", id), seen.route(&fixture.topic));
    let other = start("other").await;
    other.owns(4).await;
    let first = start("restarted").await;
    let owned = first.owns(2).await;
    other.owns(2).await;
    fixture.fill_all(10);
    fixture.caught_up().await;
    let before = other.journal.len();

    first.stop().await;
    fixture.fill_all(10);
    let second = start("restarted").await;
    assert_eq!(second.owns(2).await, owned);
    fixture.caught_up().await;
    let rebalances = other.journal.all().split_off(before);
    assert!(!rebalances.iter().any(|entry| matches!(entry, Entry::Revoked { .. })), "{rebalances:?}");
    assert_eq!(other.journal.assignment().len(), 2);
    second.stop().await;
    other.stop().await;
    seen.assert_once_each(4, 20);
}
under_each_protocol!(a_static_member_restarts_without_a_rebalance);

async fn subscription_groups_with_one_instance_id_do_not_fence_each_other(protocol: Protocol) {
    let (fixture, seen) = (Fixture::new(1), Seen::default());
    let apart = fixture.another_topic("apart", 1);
    let app = protocol.app(&fixture).consumer_kafka("group.instance.id", "pod-1");
    let member =
        Member::start(app.route(seen.route(&apart).subscription_group("apart")), seen.route(&fixture.topic)).await;
    member.owns(2).await;
    fixture.fill(0, 1);
    fixture.write(&apart, [(0, "key", "value")]);
    until_eq("both topics' messages", 2, || seen.len()).await;
    assert_eq!(member.handle.phase(), Phase::Running);
    assert!(!revocations(&member.stop().await).contains(&true));
}
under_each_protocol!(subscription_groups_with_one_instance_id_do_not_fence_each_other);

async fn of_two_processes_with_one_instance_id_one_fails_and_names_it(protocol: Protocol) {
    let fixture = Fixture::new(1);
    let start = || Process::start(&fixture, protocol, &["group.instance.id=pod-1"]);
    let first = start();
    first.prints("assigned 1").await;
    // A classic group fences the old member, and a KIP-848 group refuses the new one.
    let (mut loser, mut winner) = if protocol == Protocol::Kip848 { (start(), first) } else { (first, start()) };
    let (status, errors) = loser.exit().await;
    assert_eq!(status.code(), Some(1), "{errors}");
    assert!(errors.lines().any(|line| line.starts_with("Error") && line.contains("pod-1")), "{errors}");

    fixture.fill(0, 1);
    winner.prints("handled 0 0").await;
    winner.signal(libc::SIGTERM);
    winner.exits_cleanly().await;
}
under_each_protocol!(of_two_processes_with_one_instance_id_one_fails_and_names_it);

async fn partitions_that_are_added_to_the_topic_are_consumed(protocol: Protocol) {
    let (fixture, seen) = (Fixture::new(1), Seen::default());
    let app = protocol.app(&fixture).consumer_kafka("topic.metadata.refresh.interval.ms", 200);
    let member = Member::start(app, seen.route(&fixture.topic)).await;
    member.reaches(0, PartitionState::Idle).await;
    fixture.kafka.add_partitions(&fixture.topic, 3).unwrap();
    fixture.write(&fixture.topic, (0..3).map(|partition| (partition, "key", "value")));
    until_eq("each partition's message", 3, || seen.len()).await;
    member.stop().await;
    seen.assert_once_each(3, 1);
}
under_each_protocol!(partitions_that_are_added_to_the_topic_are_consumed);
