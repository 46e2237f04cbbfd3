//! Members whose session ends, or may have, while the network hides that from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use karafka_core::prelude::*;
use karafka_core::{Client, PartitionState, Phase};
use karafka_testing::{ApiKey, Proxy};
use karafka_tests::{Entry, Fixture, Log, eventually, until};

use crate::support::*;

/// A route that notes when each call begins, and takes a moment over it.
fn timing(topic: &str, calls: &Log<Instant>) -> Route {
    Route::each_with(topic, calls.clone(), async |calls: Log<Instant>, _, _| {
        calls.push(Instant::now());
        tokio::time::sleep(millis(20)).await;
        Ok(())
    })
}

async fn is_in_doubt(member: &Member) {
    member.reaches(0, PartitionState::Stalled).await;
    let doubts =
        async || member.handle.health().await.problems.concat().contains("session may have expired").then_some(());
    eventually("the member to doubt its session", doubts).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_kip_848_member_that_is_cut_off_stops_calling_its_handler_and_joins_again_afterwards() {
    let (fixture, old, new) = (Fixture::new(1), Log::default(), Log::default());
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    fixture.fill(0, 20_000);
    let cut_off = Member::start(fixture.app_of_kip_848().brokers(proxy.brokers()), timing(&fixture.topic, &old)).await;
    until("some calls", || old.len() > 10).await;
    proxy.black_hole();
    let successor = Member::start(fixture.app_of_kip_848(), timing(&fixture.topic, &new)).await;
    until("the successor's calls", || new.len() > 100).await;
    // A busy machine may delay the listener, but not for as long as these calls took.
    let late = old.all().into_iter().filter(|began| *began > new.all()[50]).count();
    assert_eq!(late, 0, "calls beside the new owner's");
    is_in_doubt(&cut_off).await;

    let calls = old.len();
    proxy.heal();
    cut_off.owns(0).await;
    assert_eq!(old.len(), calls, "an answer from the coordinator doesn't make it the owner");
    let losses = cut_off.journal.pick(|entry| if let Entry::Revoked { lost, .. } = entry { Some(*lost) } else { None });
    assert_eq!(losses, [true], "its hooks must not be told that the partition is still theirs");
    successor.stop().await;
    until("the first member to take over again", || old.len() > calls).await;
    cut_off.stop().await;
}

/// librdkafka doesn't time a classic session out while the member waits for a rebalance.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_classic_member_that_is_cut_off_in_a_rebalance_stops_calling_its_handler() {
    let (fixture, old, new) = (Fixture::new(1), Log::default(), Log::default());
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    fixture.fill(0, 20_000);
    let app = || fixture.app().consumer_kafka("session.timeout.ms", 3000);
    let cut_off = Member::start(app().brokers(proxy.brokers()), timing(&fixture.topic, &old)).await;
    until("some calls", || old.len() > 10).await;
    proxy.hold_responses_to(ApiKey::JoinGroup);
    let successor = Member::start(app(), timing(&fixture.topic, &new)).await;
    until("the successor's calls", || new.len() > 200).await;
    assert_eq!(old.all().into_iter().filter(|began| *began > new.all()[150]).count(), 0);
    is_in_doubt(&cut_off).await;
    proxy.heal();
    successor.stop().await;
    let calls = old.len();
    until("the first member to take over again", || old.len() > calls).await;
    cut_off.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_evicted_member_that_loses_a_heartbeats_answer_gets_its_partition_at_any_log_level() {
    let (fixture, seen) = (Fixture::new(1), Seen::default());
    let (proxy, blocks) = (Proxy::start(fixture.kafka.brokers()).unwrap(), Arc::new(AtomicBool::new(false)));
    let app = Protocol::Kip848.impatient_app(&fixture).brokers(proxy.brokers()).consumer_kafka("log_level", 0);
    let wanted = Arc::clone(&blocks);
    let app = app.on_event(move |event| {
        // For longer than `max.poll.interval.ms`, so that librdkafka leaves the group.
        while matches!(event, karafka_core::Event::EventsPolled { .. }) && wanted.load(SeqCst) {
            std::thread::sleep(millis(10));
        }
    });
    let member = Member::start(app, seen.route(&fixture.topic)).await;
    member.owns(1).await;
    fixture.caught_up().await;
    let standby = Member::start(fixture.app_of_kip_848(), seen.route(&fixture.topic)).await;
    blocks.store(true, SeqCst);
    standby.owns(1).await;
    blocks.store(false, SeqCst);
    member.owns(0).await;
    let admin = fixture.app().route(seen.route(&fixture.topic)).build().unwrap().admin();
    let members = async || admin.members(&fixture.group).await.unwrap();
    eventually("the member to join again", async || (members().await.len() == 2).then_some(())).await;

    // A join that loses its answer is sent again, so the assignment must come in a later one.
    proxy.hold_responses_to(ApiKey::ConsumerGroupHeartbeat);
    standby.stop().await;
    let has_owner = || fixture.kafka.describe_group(&fixture.group).unwrap().output.contains("/127.0.0.1");
    until("the coordinator to state the assignment", has_owner).await;
    let connections = proxy.connections();
    until("librdkafka to give up on it", || proxy.held_responses() == 0 || proxy.connections() != connections).await;
    proxy.heal();
    fixture.fill(0, 5);
    fixture.caught_up().await;
    member.stop().await;
    seen.assert_once_each(1, 5);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_kip_848_client_keeps_its_place_through_a_batch_that_outlasts_the_session() {
    let (fixture, journal) = (Fixture::new(1), karafka_tests::Journal::default());
    let client = Client::builder(&fixture.group).brokers(fixture.kafka.brokers()).topic(&fixture.topic);
    let client = client.kafka("group.protocol", "consumer").observer(journal.clone()).build().unwrap();
    for _ in 0..2 {
        fixture.fill(0, 1);
        until("a message", || client.batch_poll(|| false).unwrap().iter().any(|it| client.mark_as_consumed(it))).await;
        assert!(client.commit_offsets_and_wait().unwrap());
        // The work on that batch. The test broker's session is 6 s.
        tokio::time::sleep(millis(7000)).await;
    }
    assert_eq!((revocations(&journal), journal.errors(karafka_core::ErrorKind::CLIENT).len()), (vec![], 0));
}

/// A join from a connection that has timed out looks to the group like another process's.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_static_member_that_is_fenced_right_after_a_stall_joins_again() {
    let (fixture, seen) = (Fixture::new(1), Seen::default());
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    let app = fixture.app().brokers(proxy.brokers()).consumer_kafka("group.instance.id", "pod-0");
    let member = Member::start(app.consumer_kafka("session.timeout.ms", 6000), seen.route(&fixture.topic)).await;
    member.owns(1).await;
    let late_join = Client::builder(&fixture.group).brokers(fixture.kafka.brokers()).topic(&fixture.topic);
    let late_join = late_join.kafka("group.instance.id", "pod-0").build().unwrap();
    proxy.black_hole();
    member.owns(0).await;
    proxy.heal();
    member.owns(1).await;
    assert!(late_join.name().is_some());

    let was_replaced = || !member.journal.pick(|entry| matches!(entry, Entry::Reset).then_some(())).is_empty();
    until("a new client, or the end", || was_replaced() || member.handle.phase() != Phase::Running).await;
    assert_eq!(member.handle.phase(), Phase::Running);
    drop(late_join);
    fixture.fill(0, 5);
    fixture.caught_up().await;
    member.stop().await;
    seen.assert_once_each(1, 5);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_static_kip_848_member_whose_join_loses_its_answer_waits_for_its_own_id() {
    let (fixture, seen) = (Fixture::new(1), Seen::default());
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    proxy.hold_responses_to(ApiKey::ConsumerGroupHeartbeat);
    let app = fixture.app_of_kip_848().brokers(proxy.brokers()).consumer_kafka("group.instance.id", "pod-0");
    let member = Member::start(app, seen.route(&fixture.topic)).await;
    until("the join's answer to be held", || proxy.held_responses() > 0).await;
    proxy.reset();
    proxy.heal();
    fixture.fill(0, 5);
    until("the messages, or the end", || seen.len() == 5 || member.handle.phase() != Phase::Running).await;
    member.stop().await;
}
