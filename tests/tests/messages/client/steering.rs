//! Pausing, resuming and seeking.

use std::time::SystemTime;

use karafka_core::{CommandError, ErrorKind, InitialOffset, Offset, PauseReason, SeekTarget};
use karafka_tests::{Entry, Writer};
use rdkafka::producer::BaseRecord;

use super::*;
use crate::support::*;

fn pauses_and_resumes(journal: &Journal) -> Vec<&'static str> {
    journal.pick(|entry| match entry {
        Entry::Paused(_, PauseReason::User) => Some("paused"),
        Entry::Resumed(_) => Some("resumed"),
        _ => None,
    })
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_pause_commits_and_holds_one_partition_which_resumes_after_the_last_message_delivered() {
    let fixture = Fixture::new(2);
    fixture.fill(0, 20);
    let (client, journal) = joined(&fixture, member(&fixture).max_messages(1));
    let (messages, paused) = (take(&client, 5), partition(&fixture, 0));
    assert!(client.mark_as_consumed(&messages[1]));
    client.pause(&paused, None).unwrap();
    wait_until("the pause's commit", || fixture.committed(0) == Some(2));
    fixture.fill(1, 10);
    assert!(take(&client, 10).iter().all(|message| message.partition() == 1));

    assert!(client.mark_as_consumed(&messages[4]));
    client.resume(&paused).unwrap();
    serve_until(&[&client], "the resume's commit", || fixture.committed(0) == Some(5));
    assert_eq!(offsets(&take(&client, 15)), all(5..20));
    assert_eq!(pauses_and_resumes(&journal), ["paused", "resumed"]);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_pause_with_an_offset_restarts_there() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let ((client, _), paused) = (joined(&fixture, member(&fixture)), partition(&fixture, 0));
    for restart in [7, 3, 0] {
        client.pause(&paused, Some(Offset::new(restart))).unwrap();
        assert!(client.batch_poll(|| false).unwrap().is_empty());
        client.resume(&paused).unwrap();
        assert_eq!(offsets(&take(&client, 10 - restart as usize)), all(restart..10));
    }
    assert!(matches!(client.pause(&paused, Some(Offset::new(-1))), Err(CommandError::Refused(_))));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_pause_before_the_first_message_resumes_at_the_commit() {
    let (fixture, prefetched) = (Fixture::new(1), Prefetched::default());
    fixture.fill(0, 10);
    fixture.kafka.commit(&fixture.group, &fixture.topic, 0, 4, b"").unwrap();
    let (client, _) = joined(&fixture, prefetched.watching(member(&fixture)));
    prefetched.wait_for(&client, 6);
    client.pause(&partition(&fixture, 0), None).unwrap();
    client.resume(&partition(&fixture, 0)).unwrap();
    assert_eq!(offsets(&take(&client, 6)), all(4..10));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn resuming_a_partition_that_is_not_paused_does_nothing() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 50);
    let (client, journal) = joined(&fixture, member(&fixture).max_messages(1));
    for expected in 0..50 {
        assert_eq!(offsets(&take(&client, 1)), [expected]);
        client.resume(&partition(&fixture, 0)).unwrap();
    }
    client.resume(&TopicPartition::new("nul\0", -1)).unwrap();
    assert_eq!(pauses_and_resumes(&journal), [""; 0]);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_partition_resumed_while_it_was_revoked_flows_when_it_comes_back() {
    let fixture = Fixture::new(2);
    let (first, _) = joined(&fixture, member(&fixture));
    first.assignment().iter().for_each(|partition| first.pause(partition, None).unwrap());
    fixture.fill_all(5);
    let (second, moved) = share(&first, member(&fixture));
    assert_eq!(first.pause(&moved, None), Err(CommandError::NotOwner(moved.clone())));
    assert_eq!(first.seek(&moved, SeekTarget::End), Err(CommandError::NotOwner(moved.clone())));
    first.resume(&moved).unwrap();
    take_back(&first, &second);
    let messages = take(&first, 5);
    assert_eq!((offsets(of(&moved, &messages)), messages.len()), (all(0..5), 5));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_pause_lasts_through_a_revocation_until_it_is_resumed() {
    let fixture = Fixture::new(2);
    fixture.fill_all(10);
    (0..2).for_each(|number| fixture.kafka.commit(&fixture.group, &fixture.topic, number, 4, b"").unwrap());
    let (first, _) = joined(&fixture, member(&fixture));
    take(&first, 12);
    first.assignment().iter().for_each(|partition| first.pause(partition, None).unwrap());
    let (second, moved) = share(&first, member(&fixture));
    take_back(&first, &second);
    assert!((0..5).all(|_| first.batch_poll(|| false).unwrap().is_empty()));
    first.resume(&moved).unwrap();
    assert_eq!(offsets(&take(&first, 6)), all(4..10));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_seek_goes_to_an_offset_a_time_the_start_or_the_end() {
    let fixture = Fixture::new(1);
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    (0..10).for_each(|second| writer.send(BaseRecord::to(&fixture.topic).timestamp(1000 * (second + 1))));
    writer.flush();
    fixture.kafka.delete_records(&fixture.topic, 0, 2).unwrap();
    let ((client, _), sought) = (joined(&fixture, member(&fixture).max_messages(1)), partition(&fixture, 0));
    let time = |millis| SeekTarget::Time(SystemTime::UNIX_EPOCH + Duration::from_millis(millis));
    for (target, next) in [(Offset::new(8).into(), 8), (time(4500), 4), (SeekTarget::Start, 2), (time(0), 2)] {
        assert_eq!(client.seek(&sought, target), Ok(Offset::new(next)));
        let message = take(&client, 1).remove(0);
        assert_eq!(client.mark_as_consumed_and_commit(&message), Ok(true));
        assert_eq!((message.offset().get(), fixture.committed(0)), (next, Some(next + 1)));
    }
    for target in [SeekTarget::End, time(99_000), Offset::new(10).into()] {
        assert_eq!(client.seek(&sought, target), Ok(Offset::new(10)));
    }
    fixture.fill(0, 1);
    assert_eq!(offsets(&take(&client, 1)), [10]);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_failed_seek_skips_nothing_and_a_seek_ends_no_pause() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let ((client, _), sought) = (joined(&fixture, member(&fixture).max_messages(1)), partition(&fixture, 0));
    take(&client, 3);
    for wanted in [11, -1, i64::MAX] {
        assert_says(client.seek(&sought, Offset::new(wanted)).unwrap_err(), &["the log runs from 0 to 10"]);
    }
    assert_eq!(offsets(&take(&client, 7)), all(3..10));

    client.pause(&sought, None).unwrap();
    client.seek(&sought, Offset::new(5)).unwrap();
    assert!((0..3).all(|_| client.batch_poll(|| false).unwrap().is_empty()));
    client.resume(&sought).unwrap();
    assert_eq!(offsets(&take(&client, 5)), all(5..10));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_seek_right_after_the_assignment_wins_over_the_initial_offset() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let ((client, _), sought) =
        (joined(&fixture, member(&fixture).initial_offset(InitialOffset::Latest)), partition(&fixture, 0));
    client.pause(&sought, Some(Offset::new(2))).unwrap();
    // Its answer comes after the one that would have placed the partition.
    assert_eq!(client.committed(None).unwrap(), [(sought.clone(), None)]);
    client.resume(&sought).unwrap();
    assert_eq!(offsets(&take(&client, 8)), all(2..10));
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn an_offset_outside_the_log_is_reported_and_reading_goes_on_from_the_initial_offset() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    fixture.kafka.delete_records(&fixture.topic, 0, 4).unwrap();
    fixture.kafka.commit(&fixture.group, &fixture.topic, 0, 2, b"").unwrap();
    let ((client, journal), own) = (joined(&fixture, member(&fixture)), partition(&fixture, 0));
    let messages = take(&client, 6);
    assert_eq!(offsets(&messages), all(4..10));
    assert_eq!(client.mark_as_consumed_and_commit(&messages[5]), Ok(true));

    // As after a truncation, the log then goes on below what was read.
    client.pause(&own, Some(Offset::new(50))).unwrap();
    client.resume(&own).unwrap();
    let messages = take(&client, 6);
    assert_eq!(offsets(&messages), all(4..10));
    assert_eq!((client.mark_as_consumed_and_commit(&messages[0]), fixture.committed(0)), (Ok(true), Some(5)));
    let reports = journal.errors(ErrorKind::OUT_OF_RANGE);
    assert_eq!(reports.len(), 2);
    assert_says(&reports[0], &["not in the log", "goes on from 4"]);
}
