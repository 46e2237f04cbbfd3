//! Polling for messages and events.

use std::time::Instant;

use karafka_core::{ErrorKind, InitialOffset};
use karafka_tests::{Entry, Writer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::BaseRecord;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use super::*;
use crate::support::*;

/// Counts the times that events were served.
#[derive(Clone, Default)]
struct Polls(Log<()>);

impl Observe for Polls {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        if matches!(event, Event::EventsPolled { .. }) {
            self.0.push(());
        }
    }
}

fn brokerless() -> ClientBuilder {
    Client::builder("audit").brokers(closed_port()).topic("orders")
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_batch_ends_at_max_messages_or_when_nothing_more_is_waiting() {
    let (fixture, prefetched) = (Fixture::new(1), Prefetched::default());
    fixture.fill(0, 25);
    let (client, _) =
        joined(&fixture, prefetched.watching(member(&fixture)).max_messages(10).max_wait_time(Duration::MAX));
    prefetched.wait_for(&client, 25);
    let deadline = Instant::now() + TIMEOUT;
    let batches = [(); 3].map(|()| offsets(&client.batch_poll(|| Instant::now() > deadline).unwrap()));
    assert_eq!(batches, [all(0..10), all(10..20), all(20..25)]);
    assert!(Instant::now() < deadline, "the last batch waited to be filled");
}

#[test]
fn an_empty_poll_lasts_max_wait_time() {
    let wait = Duration::from_millis(200);
    let (client, started) = (brokerless().max_wait_time(wait).build().unwrap(), Instant::now());
    assert!(client.batch_poll(|| false).unwrap().is_empty());
    assert!(started.elapsed() >= wait);
}

#[test]
fn every_tick_serves_events_and_asks_the_breaker() {
    let (polls, journal) = (Polls::default(), Journal::default());
    let client = brokerless().max_wait_time(Duration::MAX).tick_interval(Duration::from_millis(5));
    let client = client.observer(polls.clone()).observer(journal.clone()).build().unwrap();
    let mut asked = 0;
    let breaker = || {
        asked += 1;
        asked >= 10 && !journal.errors(ErrorKind::CLIENT).is_empty()
    };
    assert!(client.batch_poll(breaker).unwrap().is_empty());
    assert_eq!(polls.0.len(), asked);
    client.events_poll().unwrap();
    assert_eq!(polls.0.len(), asked + 1);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn events_polls_pings_and_broken_polls_neither_hand_out_nor_drop_messages() {
    let (fixture, prefetched) = (Fixture::new(1), Prefetched::default());
    fixture.fill(0, 20);
    let (client, _) = joined(&fixture, prefetched.watching(member(&fixture)));
    prefetched.wait_for(&client, 20);
    client.ping();
    assert!(client.batch_poll(|| true).unwrap().is_empty());
    assert_eq!(offsets(&take(&client, 20)), all(0..20));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn partitions_get_fair_shares() {
    let (fixture, prefetched) = (Fixture::new(3), Prefetched::default());
    fixture.fill_all(100);
    let (client, _) = joined(&fixture, prefetched.watching(member(&fixture)).max_messages(10));
    prefetched.wait_for(&client, 100);
    let shares = |messages: &[Message]| [0, 1, 2].map(|number| of(&partition(&fixture, number), messages).len());
    let batches = [(); 3].map(|()| client.batch_poll(|| false).unwrap());
    assert!(batches.iter().flat_map(|batch| shares(batch)).all(|share| (3..=4).contains(&share)));
    assert_eq!(shares(&batches.concat()), [10; 3]);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_new_group_can_start_at_the_end() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (client, journal) = joined(&fixture, member(&fixture).initial_offset(InitialOffset::Latest));
    let positions =
        || journal.pick(|entry| if let Entry::Positioned(_, offset) = entry { Some(*offset) } else { None });
    serve_until(&[&client], "the end", || positions() == [10]);
    fixture.fill(0, 5);
    // Neither may make it look for the end again.
    client.pause(&partition(&fixture, 0), None).unwrap();
    client.resume(&partition(&fixture, 0)).unwrap();
    assert_eq!(offsets(&take(&client, 5)), all(10..15));
}

/// Two members read and mark a backlog while the second joins and leaves.
fn hands_over_without_gaps_or_repeats(protocol: impl Fn(&Fixture) -> ClientBuilder) {
    let fixture = Fixture::new(2);
    fixture.fill_all(5000);
    let (first, _) = joined(&fixture, protocol(&fixture).max_messages(2));
    assert_eq!(
        (first.last_rebalance().assigned(), first.last_rebalance().revoked()),
        (&first.assignment()[..], &[][..])
    );
    let mut read = Vec::new();
    let mut poll = |client: &Client| {
        let batch = client.batch_poll(|| false).unwrap();
        assert!(batch.iter().all(|message| client.assignment().contains(message.topic_partition())));
        assert!(batch.iter().all(|message| client.mark_as_consumed(message)));
        read.extend(batch);
        read.len()
    };
    wait_until("a start", || poll(&first) >= 20);
    let second = protocol(&fixture).max_messages(2).build().unwrap();
    wait_until("a partition each", || {
        [&first, &second].map(|client| (poll(client), client.assignment().len()).1) == [1; 2]
    });
    assert!(first.last_rebalance().revoked().contains(&second.assignment()[0]));
    let so_far = poll(&second);
    wait_until("the second member's messages", || poll(&second) > so_far);
    assert!(second.stop(TIMEOUT));
    wait_until("the rest", || (0..100).any(|_| poll(&first) >= 10_000));
    for number in 0..2 {
        assert!(offsets(of(&partition(&fixture, number), &read)) == all(0..5000));
    }
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_cooperative_rebalance_leaves_no_gap_and_no_repeat() {
    hands_over_without_gaps_or_repeats(member);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn an_eager_rebalance_leaves_no_gap_and_no_repeat() {
    hands_over_without_gaps_or_repeats(|fixture| member(fixture).kafka("partition.assignment.strategy", "range"));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_kip_848_rebalance_leaves_no_gap_and_no_repeat() {
    hands_over_without_gaps_or_repeats(|fixture| builder(fixture).kafka("group.protocol", "consumer"));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_rebalance_ends_a_poll_that_would_wait_for_ever() {
    let (fixture, deadline) = (Fixture::new(1), Instant::now() + TIMEOUT);
    let client = member(&fixture).max_wait_time(Duration::MAX).build().unwrap();
    assert!(client.batch_poll(|| Instant::now() > deadline).unwrap().is_empty());
    assert!(Instant::now() < deadline);
    assert_eq!(client.assignment(), [partition(&fixture, 0)]);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_rebalance_before_the_first_message_does_not_move_the_partition_that_stays() {
    let (fixture, prefetched) = (Fixture::new(2), Prefetched::default());
    fixture.fill_all(10);
    (0..2).for_each(|number| fixture.kafka.commit(&fixture.group, &fixture.topic, number, 4, b"").unwrap());
    let (first, _) = joined(&fixture, prefetched.watching(member(&fixture)));
    prefetched.wait_for(&first, 6);
    let _second = share(&first, member(&fixture));
    assert_eq!(offsets(&take(&first, 6)), all(4..10));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn pings_alone_serve_a_rebalance() {
    let fixture = Fixture::new(2);
    let ((first, _), second) = (joined(&fixture, member(&fixture)), member(&fixture).build().unwrap());
    wait_until("a partition each", || {
        first.ping();
        second.ping();
        first.assignment().len() == 1 && second.assignment().len() == 1
    });
    assert_ne!(first.assignment(), second.assignment());
}

#[test]
fn a_start_that_cannot_be_looked_up_is_reported_and_asked_for_again() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("orders", 1, 1).unwrap();
    let writer = Writer::new(&cluster.bootstrap_servers(), &[]);
    writer.send(BaseRecord::to("orders"));
    writer.flush();
    let (refusal, journal) = (RDKafkaRespErr::RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED, Journal::default());
    cluster.request_errors(RDKafkaApiKey::OffsetFetch, &[refusal; 2]);
    let client = Client::builder("audit").brokers(cluster.bootstrap_servers()).topic("orders");
    // A KIP-848 member's pings would get the refusals.
    let client = client.observer(journal.clone()).build().unwrap();
    assert_eq!(offsets(&take(&client, 1)), [0]);
    let reports = journal.errors(ErrorKind::POSITION);
    assert_eq!(reports.len(), 2);
    assert_says(&reports[0], &["authorization failed", "asked for again"]);
}
