//! Logs with holes, and commits that others have left.

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, RunError};
use karafka_tests::{Fixture, TIMEOUT, eventually, until, until_eq};
use rdkafka::Message as _;
use rdkafka::producer::{BaseRecord, Producer as _};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_commit_gets_past_an_aborted_transaction_at_the_end() {
    let fixture = Fixture::new(1);
    let producer = transactional_producer(&fixture);
    let write = |count| {
        producer.begin_transaction().unwrap();
        (0..count).for_each(|_| producer.send(BaseRecord::to(&fixture.topic).key("k").payload("v")).unwrap());
        producer.flush(TIMEOUT).unwrap();
    };
    write(100);
    producer.commit_transaction(TIMEOUT).unwrap();
    write(10);
    producer.abort_transaction(TIMEOUT).unwrap();
    until_eq("the last marker", 112, || fixture.kafka.end_offset(&fixture.topic, 0).unwrap()).await;

    let (route, handled) = accepting(&fixture.topic);
    let (running, _) = start(fixture.app(), route).await;
    let status = partition_where(&running.handle(), |status| status.committed == Some(Offset::new(112))).await;
    assert_eq!((status.lag, fixture.committed(0), handled.all()), (Some(0), Some(112), all(0..100)));
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn aborted_messages_beyond_the_budget_are_passed_and_an_open_transaction_is_waited_for() {
    let fixture = Fixture::new(1);
    let (producer, value) = (transactional_producer(&fixture), [b'x'; 1000]);
    let begin = |count| {
        producer.begin_transaction().unwrap();
        (0..count).for_each(|_| producer.send(BaseRecord::to(&fixture.topic).key("k").payload(&value)).unwrap());
        producer.flush(TIMEOUT).unwrap();
    };
    for _ in 0..5 {
        begin(999);
        producer.abort_transaction(TIMEOUT).unwrap();
    }
    begin(10);
    fixture.fill(0, 5);

    let (route, handled) = accepting(&fixture.topic);
    let (running, journal) = start(fixture.app().memory_budget(1 << 20), route).await;
    until_eq("the commit", Some(5000), || fixture.committed(0)).await;
    running.stop().await.unwrap();
    assert_eq!((handled.len(), fixture.committed(0), complaints(&journal)), (0, Some(5000), vec![]));

    // A group that starts at the end must not start beyond what the transaction will bring.
    let late = Fixture {
        group: format!("{}.late", fixture.group),
        topic: fixture.topic.clone(),
        kafka: fixture.kafka.clone(),
        ..fixture
    };
    let (route, handled) = accepting(&late.topic);
    let (running, _) = start(late.app(), route.initial_offset(InitialOffset::Latest)).await;
    until_eq("the start", Some(5000), || late.committed(0)).await;
    producer.commit_transaction(TIMEOUT).unwrap();
    until_eq("the commit", Some(5016), || late.committed(0)).await;
    running.stop().await.unwrap();
    assert_eq!(handled.all(), all(5000..5015));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_commit_in_a_hole_that_compaction_left_loses_nothing_and_is_no_error() {
    let fixture =
        topic_with(&[("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")]);
    let key = |number: i64| if number % 25 == 0 { format!("once-{number}") } else { format!("often-{}", number % 10) };
    fixture.write(&fixture.topic, (0..100).map(|number| (0, key(number), "value")));
    fixture.kafka.commit(&fixture.group, &fixture.topic, 0, 30, b"").unwrap();
    // Only a write closes a segment, and only closed ones are compacted.
    until("the compaction", || {
        fixture.write(&fixture.topic, [(0, fastrand::u64(..).to_string(), "value")]);
        read(&fixture, &fixture.topic, 0).iter().filter(|message| message.offset() < 90).count() == 4
    })
    .await;

    let (route, handled) = accepting(&fixture.topic);
    let (running, journal) = start(fixture.app(), route).await;
    let end = fixture.kafka.end_offset(&fixture.topic, 0).unwrap();
    let status = partition_where(&running.handle(), |status| status.committed == Some(Offset::new(end))).await;
    running.stop().await.unwrap();
    assert_eq!(handled.all(), [vec![50, 75], all(90..end)].concat());
    assert_eq!((status.lag, status.remaining, complaints(&journal)), (Some(0), Some(0), vec![]));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_commit_that_another_tool_set_far_beyond_the_end_is_reported_and_skips_nothing() {
    for commit in [11, i64::MAX] {
        let fixture = Fixture::new(1);
        fixture.fill(0, 10);
        fixture.kafka.commit(&fixture.group, &fixture.topic, 0, commit, b"").unwrap();
        let (route, handled) = accepting(&fixture.topic);
        let (running, journal) = start(fixture.app(), route).await;
        let status = partition_where(&running.handle(), |status| status.committed == Some(Offset::new(10))).await;
        running.stop().await.unwrap();
        assert_eq!((handled.all(), status.lag), (all(0..10), Some(0)));
        let [error] = &complaints(&journal)[..] else { panic!("{:?}", complaints(&journal)) };
        assert_says(error, &[&format!("offset {commit}"), "from 0 to 10", "goes on from 0"]);
    }
}

/// A log from 500 to 600, and a commit at 100.
fn overtaken_by_retention() -> Fixture {
    let fixture = Fixture::new(1);
    fixture.fill(0, 600);
    fixture.kafka.commit(&fixture.group, &fixture.topic, 0, 100, b"").unwrap();
    fixture.kafka.delete_records(&fixture.topic, 0, 500).unwrap();
    fixture
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn by_default_reading_goes_on_from_what_retention_left_and_the_loss_is_reported() {
    let fixture = overtaken_by_retention();
    let (route, handled) = accepting(&fixture.topic);
    let journal = consume_all(&fixture, route).await;
    assert_eq!(handled.all(), all(500..600));
    let [error] = &journal.errors(ErrorKind::OUT_OF_RANGE)[..] else { panic!("{:?}", complaints(&journal)) };
    assert_says(error, &["offset 100", "starts at 500", "the 400 offsets", "goes on from 500"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_latest_policy_goes_on_from_the_end_and_reports_the_loss() {
    let fixture = overtaken_by_retention();
    let (route, handled) = accepting(&fixture.topic);
    let (running, journal) = start(fixture.app(), route.out_of_range(OutOfRange::Latest)).await;
    fixture.caught_up().await;
    fixture.fill(0, 5);
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!(handled.all(), all(600..605));
    let [error] = &journal.errors(ErrorKind::OUT_OF_RANGE)[..] else { panic!("{:?}", complaints(&journal)) };
    assert_says(error, &["offset 100", "starts at 500", "goes on from 600"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_stop_policy_names_both_offsets_and_leaves_the_commit() {
    let fixture = overtaken_by_retention();
    let (route, handled) = accepting(&fixture.topic);
    let (running, _) = start(fixture.app(), route.out_of_range(OutOfRange::Stop)).await;
    let Err(RunError::Fatal(why)) = outcome(&running).await else { panic!("expected a fatal error") };
    assert_says(why, &[&fixture.topic, "offset 100", "starts at 500"]);
    assert_eq!((handled.len(), fixture.committed(0)), (0, Some(100)));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn another_tools_commit_metadata_does_not_move_the_start() {
    let foreign: [&[u8]; 4] = [b"moved by hand", b"\x01\xff\x00\xfe\x80", br#"{"offset":9,"done":["#, &[b'A'; 4000]];
    let fixture = Fixture::new(4);
    fixture.fill_all(10);
    for (partition, metadata) in (0..).zip(foreign) {
        fixture.kafka.commit(&fixture.group, &fixture.topic, partition, 7, metadata).unwrap();
    }
    let (route, handled) = accepting(&fixture.topic);
    let journal = consume_all(&fixture, route).await;

    let mut handled = handled.all();
    handled.sort();
    assert_eq!(handled, [[7; 4], [8; 4], [9; 4]].concat());
    assert!(complaints(&journal).len() <= foreign.len(), "{:?}", complaints(&journal));
}

#[tokio::test]
async fn a_seek_to_a_time_that_the_leader_does_not_answer_fails_and_skips_nothing() {
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    let cluster = rdkafka::mocking::MockCluster::new(1).unwrap();
    cluster.create_topic("orders", 1, 1).unwrap();
    let writer = karafka_tests::Writer::new(&cluster.bootstrap_servers(), &[]);
    (0..5).for_each(|_| writer.send(rdkafka::producer::BaseRecord::to("orders").payload(&b"x"[..])));
    writer.flush();
    let route = Route::each("orders", |_: Message, _: Context| async { Err(Failure::retry_after(TIMEOUT)) });
    let app = App::builder("shop").brokers(cluster.bootstrap_servers()).kafka("group.protocol", "consumer");
    let running = app.route(route).build().unwrap().start().await.unwrap();
    let handle = running.handle();
    let waiting = async || handle.status().await.partitions.into_iter().find(|status| status.blocker.is_some());
    eventually("the first message to wait", waiting).await;

    // The end is asked for first, and then the time.
    let answers = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR, RDKafkaRespErr::RD_KAFKA_RESP_ERR__TRANSPORT];
    cluster.request_errors(RDKafkaApiKey::ListOffsets, &answers);
    let error = handle.partition("orders", 0).seek(std::time::SystemTime::UNIX_EPOCH).await.unwrap_err();
    assert!(error.to_string().contains("no answer"), "{error}");
    assert_eq!(waiting().await.unwrap().done_until, Some(Offset::new(0)));
}
