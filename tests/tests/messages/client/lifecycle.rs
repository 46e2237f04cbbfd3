//! Resets, stops, and use from several threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use karafka_core::{CommandError, Offset, Rebalance, SeekTarget};
use karafka_testing::Kafka;
use karafka_tests::Entry;

use super::*;
use crate::support::*;

fn resets(journal: &Journal) -> usize {
    journal.pick(|entry| matches!(entry, Entry::Reset).then_some(())).len()
}

#[track_caller]
fn assert_refuses_everything(client: &Client, message: &Message) {
    let partition = message.topic_partition();
    client.reset();
    client.ping();
    let results = [
        client.batch_poll(|| false).map(drop),
        client.events_poll(),
        client.store_offset(message, None),
        client.commit_offsets().map(drop),
        client.commit_offsets_and_wait().map(drop),
        client.committed(None).map(drop),
        client.committed(Some(std::slice::from_ref(partition))).map(drop),
        client.pause(partition, Some(Offset::new(0))),
        client.resume(partition),
        client.seek(partition, SeekTarget::Start).map(drop),
        client.group_metadata().map(drop),
    ];
    assert!(results.iter().all(|result| *result == Err(CommandError::Stopped)), "{results:?}");
    assert_eq!((client.mark_as_consumed(message), client.mark_as_consumed_and_commit(message)), (false, Ok(false)));
    assert_eq!((client.name(), client.assignment(), client.assignment_lost()), (None, vec![], false));
    assert_eq!(client.last_rebalance(), Rebalance::default());
    assert!(client.stop(Duration::MAX));
}

#[test]
fn a_client_knows_its_id_and_its_group_and_shows_no_property() {
    let builder =
        || Client::builder("audit").brokers(closed_port()).topic("a").topic("b").kafka("sasl.password", "pw1");
    let (client, other) = (builder().build().unwrap(), builder().build().unwrap());
    assert_ne!(client.id(), other.id());
    assert_ne!(client.name(), other.name());
    assert_eq!(client.subscription_group().consumer_group(), "audit");
    assert_eq!(client.subscription_group().topics(), ["a", "b"]);
    assert!(!format!("{client:?} {:?}", builder()).contains("pw1"));
}

#[test]
fn a_client_that_never_connected_can_be_reset_and_stopped() {
    let journal = Journal::default();
    let client = Client::builder("audit").brokers(closed_port()).topic("a").observer(journal.clone()).build().unwrap();
    client.reset();
    assert!(client.stop(Duration::ZERO));
    assert_refuses_everything(&client, &Message::builder(TopicPartition::new("a", 0), Offset::new(0)).build());
    assert_eq!(resets(&journal), 1);
}

#[test]
fn another_threads_reset_or_stop_ends_a_poll() {
    let client =
        Client::builder("audit").brokers(closed_port()).topic("a").max_wait_time(Duration::MAX).build().unwrap();
    let interrupted_by = |interrupt: fn(&Client)| {
        let (ticks, deadline) = (AtomicUsize::new(0), Instant::now() + TIMEOUT);
        thread::scope(|scope| {
            let poll =
                scope.spawn(|| client.batch_poll(|| ticks.fetch_add(1, SeqCst) > 0 && Instant::now() > deadline));
            wait_until("the poll to begin", || ticks.load(SeqCst) > 0);
            interrupt(&client);
            let result = poll.join().unwrap();
            assert!(Instant::now() < deadline);
            result.map(|messages| messages.len())
        })
    };
    assert_eq!(interrupted_by(Client::reset), Ok(0));
    assert_eq!(interrupted_by(|client| _ = client.stop(Duration::from_secs(1))), Err(CommandError::Stopped));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_reset_forgets_pauses_and_reconnects_under_a_new_name() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (client, journal) = joined(&fixture, member(&fixture));
    let (id, name, messages) = (client.id().to_owned(), client.name().unwrap(), take(&client, 10));
    assert_eq!(client.mark_as_consumed_and_commit(&messages[3]), Ok(true));
    client.pause(&partition(&fixture, 0), None).unwrap();
    assert!(client.mark_as_consumed(&messages[8]));
    client.reset();

    assert_eq!((resets(&journal), client.assignment()), (1, vec![]));
    assert_eq!(offsets(&take(&client, 6)), all(4..10));
    assert!(client.id() == id && client.name().unwrap() != name);
}

/// A session far longer than the test's patience shows that the member left, and didn't time out.
#[test]
#[ignore = "needs Java; run tests/run"]
fn a_topic_that_is_recreated_longer_is_read_from_its_start() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 5);
    let (client, journal) = joined(&fixture, member(&fixture));
    assert!(client.mark_as_consumed_and_commit(&take(&client, 5)[4]).unwrap());
    // A paused partition can't find its offset out of range while the new topic fills.
    client.pause(&partition(&fixture, 0), None).unwrap();
    fixture.kafka.delete_topic(&fixture.topic).unwrap();
    fixture.kafka.create_topic(&fixture.topic, 1).unwrap();
    fixture.fill(0, 20);
    client.resume(&partition(&fixture, 0)).unwrap();
    let mut read = Vec::new();
    wait_until("the new topic from its start", || {
        let messages = client.batch_poll(|| false).unwrap();
        messages.iter().for_each(|message| _ = client.mark_as_consumed(message));
        client.commit_offsets().unwrap();
        read.extend(offsets(&messages));
        read.ends_with(&Vec::from_iter(0..20))
    });
    assert!(journal.all().iter().any(|entry| matches!(entry, karafka_tests::Entry::Reset)));
}

/// librdkafka lets a static member that was dropped in mid-rebalance keep its partitions.
#[test]
#[ignore = "needs Java; run tests/run"]
fn a_readmitted_static_member_goes_on_from_the_groups_commit() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 5);
    let proxy = karafka_testing::Proxy::start(fixture.kafka.brokers()).unwrap();
    let settings = member(&fixture).brokers(proxy.brokers()).kafka("group.instance.id", "pod-0");
    let (first, journal) = joined(&fixture, settings.kafka("session.timeout.ms", 2000));
    assert!(first.mark_as_consumed_and_commit(&take(&first, 5)[4]).unwrap());
    proxy.hold_responses_to(karafka_testing::ApiKey::JoinGroup);
    let second = member(&fixture).build().unwrap();
    serve_until(&[&first, &second], "the second member to take over", || second.assignment().len() == 1);
    fixture.fill(0, 5);
    assert!(second.mark_as_consumed_and_commit(&take(&second, 5)[4]).unwrap() && second.stop(TIMEOUT));

    let assignments = || journal.pick(|entry| matches!(entry, karafka_tests::Entry::Assigned(_)).then_some(())).len();
    proxy.hold_responses_to(karafka_testing::ApiKey::OffsetFetch);
    proxy.reset();
    serve_until(&[&first], "the partition to be assigned anew", || assignments() > 1);
    serve_until(&[&first], "the commit to be asked for", || proxy.held_responses() > 0);
    (0..5).for_each(|_| assert_eq!(offsets(&first.batch_poll(|| false).unwrap()), [0; 0]));
    proxy.heal();
    fixture.fill(0, 1);
    assert_eq!(offsets(&take(&first, 1)), [10]);
}

fn commits_and_leaves(protocol: impl Fn(&Fixture) -> ClientBuilder) {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (client, _) = joined(&fixture, protocol(&fixture).kafka("session.timeout.ms", 200_000));
    let messages = take(&client, 10);
    assert!(client.mark_as_consumed(&messages[6]));
    assert!(client.stop(TIMEOUT));
    assert_refuses_everything(&client, &messages[9]);
    assert_eq!(offsets(&take(&protocol(&fixture).build().unwrap(), 3)), all(7..10));
    assert_eq!(messages[9].text().unwrap(), "9", "messages outlive their client");
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_cooperative_member_commits_and_leaves_when_stopped_and_then_refuses_every_call() {
    commits_and_leaves(member);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn an_eager_member_commits_and_leaves_when_stopped_and_then_refuses_every_call() {
    commits_and_leaves(|fixture| member(fixture).kafka("partition.assignment.strategy", "range"));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn with_the_broker_gone_nothing_vouches_for_a_commit_and_a_stop_keeps_its_deadline() {
    let fixture = Fixture::on(Arc::new(Kafka::start().unwrap()), 1);
    fixture.fill(0, 1);
    let in_group = |group| Client::builder(group).brokers(fixture.kafka.brokers()).topic(&fixture.topic);
    let ((stopped, _), (reset, journal)) = (joined(&fixture, in_group("a")), joined(&fixture, in_group("b")));
    assert!([&stopped, &reset].iter().all(|client| client.mark_as_consumed(&take(client, 1)[0])));
    fixture.kafka.kill_broker(0).unwrap();

    thread::scope(|scope| {
        let commit = scope.spawn(|| reset.commit_offsets_and_wait());
        // Only the commit's wait serves this client's events.
        wait_until("the commit to wait", || !complaints(&journal).is_empty());
        scope.spawn(|| reset.reset());

        let started = Instant::now();
        assert!(!stopped.stop(Duration::from_secs(1)));
        assert!(started.elapsed() < Duration::from_secs(5));
        assert_eq!(commit.join().unwrap(), Ok(false));
    });
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn queries_that_an_outage_outlasts_fail_and_the_client_goes_on_after_it() {
    let fixture = Fixture::on(Arc::new(Kafka::start().unwrap()), 1);
    fixture.fill(0, 10);
    let ((client, _), own) = (joined(&fixture, member(&fixture).max_messages(1)), partition(&fixture, 0));
    assert_eq!(client.mark_as_consumed_and_commit(&take(&client, 3)[2]), Ok(true));
    fixture.kafka.kill_broker(0).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| client.seek(&own, SeekTarget::End).unwrap_err());
        client.committed(None).unwrap_err();
    });

    fixture.kafka.start_broker(0).unwrap();
    let commit = || client.committed(Some(std::slice::from_ref(&own))).ok()?.remove(0).1;
    wait_until("an answer", || commit().is_some_and(|commit| commit.offset() == 3));
    assert_eq!(offsets(&take(&client, 7)), all(3..10));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn threads_share_the_messages_and_each_waiting_commit_is_kept() {
    let (fixture, read) = (Fixture::new(3), Log::default());
    fixture.fill_all(500);
    let (client, _) = joined(&fixture, member(&fixture).max_messages(20));
    let work = || {
        wait_until("every message", || {
            for message in client.batch_poll(|| false).unwrap() {
                assert!(client.mark_as_consumed(&message));
                read.push((message.partition().get(), message.offset().get()));
                if message.offset().get() % 10 == 9 {
                    assert_eq!(client.commit_offsets_and_wait(), Ok(true));
                    assert!(fixture.committed(message.partition().get()) > Some(message.offset().get()));
                }
            }
            read.len() >= 1500
        })
    };
    thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(work));
        for flickering in (0..30).map(|round| partition(&fixture, round % 3)) {
            client.pause(&flickering, None).unwrap();
            client.committed(None).unwrap();
            client.resume(&flickering).unwrap();
        }
    });
    let mut read = read.all();
    read.sort();
    assert!(read.into_iter().eq((0..3).flat_map(|number| (0..500).map(move |offset| (number, offset)))));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn resets_and_a_stop_among_busy_threads_end_every_call() {
    let (fixture, rounds) = (Fixture::new(1), AtomicUsize::new(0));
    fixture.fill(0, 100);
    let ((client, _), busy) = (joined(&fixture, member(&fixture).max_messages(1)), partition(&fixture, 0));
    let message = take(&client, 1).remove(0);
    let calls: [&(dyn Fn() -> Result<(), CommandError> + Sync); 5] = [
        &|| client.batch_poll(|| false).map(|batch| batch.iter().for_each(|one| _ = client.mark_as_consumed(one))),
        &|| client.commit_offsets_and_wait().map(drop),
        &|| client.committed(Some(std::slice::from_ref(&busy))).map(|found| assert_eq!(found[0].0, busy)),
        &|| client.pause(&busy, None).and_then(|()| client.resume(&busy)),
        &|| {
            assert_eq!(client.seek(&busy, SeekTarget::Start)?, 0, "it got the answer to another question");
            rounds.fetch_add(1, SeqCst);
            Ok(())
        },
    ];
    thread::scope(|scope| {
        for call in calls {
            scope.spawn(move || wait_until("the stop", || call() == Err(CommandError::Stopped)));
        }
        for _ in 0..3 {
            client.reset();
            let before = rounds.load(SeqCst);
            wait_until("work on the new connection", || rounds.load(SeqCst) > before + 1);
        }
        client.stop(Duration::from_secs(10));
    });
    assert_refuses_everything(&client, &message);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_client_whose_topic_grows_while_a_revocation_waits_for_its_next_poll_joins_again() {
    let fixture = Fixture::new(2);
    let watchful = || member(&fixture).kafka("topic.metadata.refresh.interval.ms", 200);
    let (busy, journal) = joined(&fixture, watchful());
    (0..2).for_each(|number| busy.pause(&partition(&fixture, number), None).unwrap());
    let guest = watchful().build().unwrap();
    // The round that gives the guest nothing asks the other for a partition.
    serve_until(&[&guest], "the first round", || guest.group_metadata().is_ok_and(|member| member.generation() > 0));
    fixture.kafka.add_partitions(&fixture.topic, 4).unwrap();
    serve_until(&[&guest], "the group to go on", || guest.assignment().len() == 2);

    serve_until(&[&busy, &guest], "the reset", || {
        journal.all().iter().any(|entry| matches!(entry, karafka_tests::Entry::Reset))
    });
    serve_until(&[&busy, &guest], "even shares", || [&busy, &guest].map(|client| client.assignment().len()) == [2, 2]);
    assert!(guest.stop(TIMEOUT));
    serve_until(&[&busy], "all partitions", || busy.assignment().len() == 4);

    fixture.fill(0, 1);
    for _ in 0..3 {
        fixture.fill(2, 1);
        assert!(take(&busy, 1).iter().all(|message| message.partition() == 2), "a pause was forgotten");
    }
    busy.resume(&partition(&fixture, 0)).unwrap();
    assert_eq!(take(&busy, 1)[0].partition(), 0);
}
