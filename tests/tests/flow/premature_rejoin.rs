//! A topic grows while a member is still finishing with a partition that its group has asked for.
//! librdkafka then joins again without waiting for the member's answer.

use karafka_core::{AppBuilder, PartitionState};
use karafka_tests::{Fixture, Gate, eventually, until};

use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, revocations, under_each_protocol};

fn watchful(protocol: Protocol, fixture: &Fixture) -> AppBuilder {
    let app = protocol.app(fixture).consumer_kafka("topic.metadata.refresh.interval.ms", 200);
    app.revoke_timeout(HOUR).shutdown_timeout(HOUR)
}

async fn a_topic_that_grows_during_a_revocation_is_taken_for_a_loss_and_stalls_nobody(protocol: Protocol) {
    let (fixture, gate, seen) = (Fixture::new(2), Gate::default(), Seen::default());
    fixture.fill_all(10);
    let slow = Member::start(watchful(protocol, &fixture), seen.gated_route(&fixture.topic, 5, &gate)).await;
    until("both handlers to wait", || gate.waiting() == 2).await;
    let guest = Member::start(watchful(protocol, &fixture), seen.route(&fixture.topic)).await;
    let leaving = async || {
        let status = slow.handle.status().await;
        status.partitions.into_iter().find(|partition| partition.state == PartitionState::Leaving)
    };
    eventually("the group to ask for a partition", leaving).await;

    fixture.kafka.add_partitions(&fixture.topic, 4).unwrap();
    // A KIP-848 group waits for the partition, and hands out only the new ones meanwhile.
    let is_classic = protocol != Protocol::Kip848;
    until("the rebalance", || guest.journal.assignment().len() > usize::from(is_classic)).await;
    if is_classic {
        until("the loss", || revocations(&slow.journal).contains(&true)).await;
    }
    gate.open();

    (0..4).for_each(|partition| fixture.fill(partition, 10));
    for (partition, end) in (0..).zip([20, 20, 10, 10]) {
        commit_reaches(&fixture, partition, end).await;
    }
    guest.stop().await;
    slow.owns(4).await;
    (0..4).for_each(|partition| fixture.fill(partition, 10));
    for (partition, end) in (0..).zip([30, 30, 20, 20]) {
        commit_reaches(&fixture, partition, end).await;
    }
    assert_eq!(revocations(&slow.stop().await).contains(&true), is_classic);
}
under_each_protocol!(a_topic_that_grows_during_a_revocation_is_taken_for_a_loss_and_stalls_nobody);
