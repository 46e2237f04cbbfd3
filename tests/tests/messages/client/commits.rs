//! Storing, committing and reading offsets.

use karafka_core::{CommandError, Commit, ErrorCode, ErrorKind, Offset};
use rdkafka::producer::Producer as _;
use rdkafka::{TopicPartitionList, bindings};

use super::*;
use crate::support::*;

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_stored_offset_and_its_metadata_go_with_the_next_commit() {
    let fixture = Fixture::new(2);
    fixture.fill(0, 10);
    let (client, journal) = joined(&fixture, member(&fixture));
    let (messages, [first, second]) = (take(&client, 10), [0, 1].map(|number| partition(&fixture, number)));
    assert_eq!(client.commit_offsets_and_wait(), Ok(true), "nothing to commit is success");
    client.store_offset(&messages[4], Some("by hand")).unwrap();
    assert_eq!(client.committed(None).unwrap(), [(first.clone(), None), (second.clone(), None)]);

    assert_eq!(client.commit_offsets_and_wait(), Ok(true));
    let commit = |metadata| Some(Commit::new(Offset::new(5)).with_metadata(metadata));
    assert_eq!(client.committed(None).unwrap(), [(first.clone(), commit("by hand")), (second, None)]);
    assert_eq!((fixture.committed(0), journal.commits(0)), (Some(5), vec![5]));

    client.store_offset(&messages[4], Some("only this differs")).unwrap();
    client.store_offset(&messages[1], None).unwrap();
    assert_eq!(client.commit_offsets_and_wait(), Ok(true));
    assert_eq!(client.committed(None).unwrap()[0], (first, commit("only this differs")));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn commits_are_read_for_any_partitions_in_the_order_given() {
    let fixture = Fixture::new(1);
    let other = TopicPartition::new(fixture.another_topic("other", 1), 0);
    fixture.kafka.commit(&fixture.group, other.topic(), 0, 7, b"theirs").unwrap();
    let (client, own) = (member(&fixture).build().unwrap(), partition(&fixture, 0));
    let theirs = (other.clone(), Some(Commit::new(Offset::new(7)).with_metadata("theirs")));
    let found = client.committed(Some(&[other.clone(), own.clone(), other]));
    assert_eq!(found.unwrap(), [theirs.clone(), (own, None), theirs]);
    assert_eq!(client.committed(Some(&[])).unwrap(), []);
    for invalid in [TopicPartition::new("nul\0", 0), TopicPartition::new("x".repeat(600), 0), partition(&fixture, -1)] {
        let Err(CommandError::Kafka(error)) = client.committed(Some(&[invalid])) else { panic!("expected an error") };
        assert_eq!(error.code(), ErrorCode::INVALID_ARGUMENT);
    }
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn marks_are_committed_with_or_without_waiting() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (client, journal) = joined(&fixture, member(&fixture));
    let messages = take(&client, 10);
    assert_eq!(client.mark_as_consumed_and_commit(&messages[0]), Ok(true));
    assert_eq!(fixture.committed(0), Some(1));
    for message in &messages[1..] {
        assert!(client.mark_as_consumed(message));
        assert_eq!(client.commit_offsets(), Ok(true));
    }
    serve_until(&[&client], "the last commit", || journal.commits(0).last() == Some(&10));
    assert!(journal.commits(0).is_sorted());
    assert_eq!(fixture.committed(0), Some(10));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn only_the_waiting_commit_vouches_for_the_broker() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (client, journal) = joined(&fixture, member(&fixture));
    let (messages, too_long) = (take(&client, 10), "x".repeat(5000));
    client.store_offset(&messages[0], Some(&too_long)).unwrap();
    let Err(CommandError::Kafka(error)) = client.commit_offsets_and_wait() else { panic!("expected a refusal") };
    assert_eq!((error.code(), journal.errors(ErrorKind::COMMIT).len()), (ErrorCode::METADATA_TOO_LARGE, 1));

    // The refused offset is still stored, so this sends it again. Its failure is not the next commit's.
    assert_eq!(client.commit_offsets(), Ok(true));
    assert_eq!(client.mark_as_consumed_and_commit(&messages[1]), Ok(true));
    assert_eq!((fixture.committed(0), journal.errors(ErrorKind::COMMIT).len()), (Some(2), 2));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_revocation_commits_what_is_stored_and_later_marks_are_refused() {
    let fixture = Fixture::new(2);
    fixture.fill_all(10);
    let (first, _) = joined(&fixture, member(&fixture));
    let messages = take(&first, 20);
    messages
        .iter()
        .filter(|message| message.offset() == 2)
        .for_each(|message| assert!(first.mark_as_consumed(message)));
    let (second, moved) = share(&first, member(&fixture));
    let old = of(&moved, &messages)[5];
    assert_eq!(first.store_offset(old, None), Err(CommandError::NotOwner(moved.clone())));
    assert_eq!((first.mark_as_consumed(old), first.mark_as_consumed_and_commit(old)), (false, Ok(false)));
    assert!(!first.assignment_lost());

    let rest = take(&second, 7);
    assert_eq!(offsets(&rest), all(3..10));
    assert!(second.mark_as_consumed(&rest[6]));
    take_back(&first, &second);
    assert_eq!(first.mark_as_consumed_and_commit(old), Ok(false), "it belongs to an earlier assignment");
    assert_eq!(fixture.committed(moved.partition().get()), Some(10));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_lost_assignment_refuses_marks_and_commits_until_the_next() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let impatient = member(&fixture).kafka("session.timeout.ms", 2000).kafka("max.poll.interval.ms", 2000);
    let (client, journal) = joined(&fixture, impatient);
    let messages = take(&client, 10);
    assert!(client.mark_as_consumed(&messages[3]));
    wait_until("the group to give up on a member that doesn't poll", || client.assignment_lost());
    assert!(!client.mark_as_consumed(&messages[4]));
    assert_eq!((client.commit_offsets(), client.commit_offsets_and_wait()), (Ok(false), Ok(false)));
    assert_eq!(client.assignment(), []);

    assert_eq!(offsets(&take(&client, 10)), all(0..10));
    assert_eq!((client.assignment_lost(), fixture.committed(0)), (false, None));
    assert!(journal.all().iter().any(|entry| matches!(entry, karafka_tests::Entry::Revoked { lost: true, .. })));
}

#[test]
#[ignore = "needs Java; run tests/run"]
#[allow(unsafe_code, reason = "the rdkafka crate can't read serialised group metadata")]
fn group_metadata_lets_a_transaction_commit_offsets() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (producer, (client, _)) = (transactional_producer(&fixture), joined(&fixture, member(&fixture)));
    let (metadata, mut offsets) = (client.group_metadata().unwrap(), TopicPartitionList::new());
    offsets.add_partition_offset(&fixture.topic, 0, rdkafka::Offset::Offset(6)).unwrap();
    producer.begin_transaction().unwrap();
    let (bytes, mut group) = (metadata.as_bytes(), std::ptr::null_mut());
    // SAFETY: the bytes, the producer and the list outlive the calls, and the group is freed once.
    unsafe {
        assert!(
            bindings::rd_kafka_consumer_group_metadata_read(&mut group, bytes.as_ptr().cast(), bytes.len()).is_null()
        );
        let producer = producer.client().native_ptr();
        assert!(bindings::rd_kafka_send_offsets_to_transaction(producer, offsets.ptr(), group, 60_000).is_null());
        bindings::rd_kafka_consumer_group_metadata_destroy(group);
    }
    producer.commit_transaction(TIMEOUT).unwrap();
    assert_eq!(client.committed(None).unwrap()[0].1, Some(Commit::new(Offset::new(6))));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_commit_that_timed_out_is_sent_again_before_any_later_one() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let proxy = karafka_testing::Proxy::start(fixture.kafka.brokers()).unwrap();
    let (client, journal) =
        joined(&fixture, builder(&fixture).brokers(proxy.brokers()).kafka("socket.timeout.ms", 1500));
    let messages = take(&client, 10);
    proxy.hold_responses_to(karafka_testing::ApiKey::OffsetCommit);
    assert!(client.mark_as_consumed(&messages[2]) && client.commit_offsets().unwrap());
    serve_until(&[&client], "the commit to time out", || !journal.errors(karafka_core::ErrorKind::COMMIT).is_empty());
    proxy.heal();
    assert!(client.mark_as_consumed_and_commit(&messages[9]).unwrap());
    assert_eq!((journal.commits(0), fixture.committed(0)), (vec![3, 10], Some(10)));
}
