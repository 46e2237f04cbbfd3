//! Which messages are dead-lettered, and in what form.

use std::time::{Duration, SystemTime};

use karafka_core::prelude::*;
use karafka_core::{Client, ErrorKind, Headers, PartitionState};
use karafka_tests::{Fixture, Log, Writer, eventually, until};
use rdkafka::message::{Header, Message as _, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_undecodable_message_goes_at_once_with_its_raw_bytes() {
    let fixture = Fixture::new(1);
    let garbage = b"{\xff\x00 not JSON";
    let value = |n: i64| if n == 22 { garbage.to_vec() } else { n.to_string().into_bytes() };
    fixture.write(&fixture.topic, (0..100).map(|n| (0, format!("key-{n}"), value(n))));
    let letters = fixture.another_topic("dlq", 1);
    let (route, handled) = judging(&fixture.topic, |message, _| message.json::<i64>().map(drop));
    // A single backoff would outlast the test.
    let route = route.backoff(Backoff::fixed(Duration::from_secs(3600)));
    let journal = consume_all(&fixture, route.dead_letter_queue(DeadLetterQueue::new(&letters).max_retries(5))).await;

    assert_eq!(handled.all(), all_but(0..100, &[22]));
    assert_eq!(contents(&read(&fixture, &letters, 0)), [(Some(&b"key-22"[..]), Some(&garbage[..]))]);
    assert_eq!(journal.errors(ErrorKind::HANDLER).len(), 1);
    assert_says(&journal.errors(ErrorKind::HANDLER)[0], &["offset 22", "JSON", &letters]);
}

/// Returns how many calls failed.
async fn only_57_is_dead_lettered(fail: fn(&Message) -> Failure) -> usize {
    let fixture = Fixture::new(1);
    fixture.fill(0, 100);
    let (handled, letters) = (Log::default(), fixture.another_topic("dlq", 1));
    let route = Route::batch_with(&fixture.topic, handled.clone(), move |handled, batch: Batch, _| async move {
        if let Some(bad) = batch.iter().find(|message| message.offset() == 57) {
            return Err(fail(bad));
        }
        batch.iter().for_each(|message| handled.push(message.offset().get()));
        Ok(())
    });
    let route = route.min_messages(100).max_wait_time(Duration::from_millis(300)).backoff(quickly());
    let journal = consume_all(&fixture, route.dead_letter_queue(DeadLetterQueue::new(&letters).max_retries(2))).await;

    assert_eq!(handled.all(), all_but(0..100, &[57]));
    assert_eq!(contents(&read(&fixture, &letters, 0)), [(Some(&b"key-57"[..]), Some(&b"57"[..]))]);
    journal.errors(ErrorKind::HANDLER).len()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_failing_batch_is_narrowed_down_to_its_culprit() {
    let (attempts, halvings) = (3, 7);
    assert!(only_57_is_dead_lettered(|_| "the insert failed".into()).await <= 2 * attempts + halvings);
    assert!(only_57_is_dead_lettered(|_| Failure::permanent("a row is invalid")).await <= 1 + halvings);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_named_culprit_goes_without_narrowing_and_those_before_it_still_run() {
    assert_eq!(only_57_is_dead_lettered(|bad| Failure::permanent("a row is invalid").at(bad)).await, 1);
    assert_eq!(only_57_is_dead_lettered(|bad| Failure::retryable("the insert failed").at(bad)).await, 3);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn null_and_empty_are_kept_apart() {
    let fixture = Fixture::new(1);
    write_contents(&fixture, &NULL_AND_EMPTY);
    let letters = fixture.another_topic("dlq", 1);
    consume_all(&fixture, refusing_all(&fixture.topic, &letters)).await;
    assert_eq!(contents(&read(&fixture, &letters, 0)), NULL_AND_EMPTY);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn odd_headers_reach_the_handler_and_the_dead_letter_in_order() {
    fn copy(headers: Headers<'_>) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        headers.map(|header| (header.name().to_vec(), header.value().map(<[u8]>::to_vec))).collect()
    }
    let fixture = Fixture::new(1);
    let (seen, letters) = (Log::default(), fixture.another_topic("dlq", 1));
    let route = Route::each_with(&fixture.topic, seen.clone(), |seen, message: Message, _| async move {
        seen.push(copy(message.headers()));
        Err(Failure::permanent("poison"))
    });
    let (running, _) = start(fixture.app(), route.dead_letter_queue(DeadLetterQueue::new(&letters))).await;
    // The rdkafka crate can neither write nor read a name that isn't UTF-8, so our own clients do.
    let record = Record::to(&fixture.topic).header("a", "1").null_header("b").header("a", "2").header("c", "");
    let record =
        record.header(*b"\xff\xfe", *b"\xc3\x28\x00").header("", "nameless").header("x\0y", "1").null_header("\0z");
    running.handle().producer().send(record).await.unwrap();
    fixture.caught_up().await;
    running.stop().await.unwrap();

    let expected: [(&[u8], Option<&[u8]>); 8] = [
        (b"a", Some(b"1")),
        (b"b", None),
        (b"a", Some(b"2")),
        (b"c", Some(b"")),
        (b"\xff\xfe", Some(b"\xc3\x28\x00")),
        (b"", Some(b"nameless")),
        (b"x\0y", Some(b"1")),
        (b"\0z", None),
    ];
    let expected = expected.map(|(name, value)| (name.to_vec(), value.map(<[u8]>::to_vec)));
    assert_eq!(seen.all(), std::slice::from_ref(&expected));
    let reader = Client::builder(&fixture.group).brokers(fixture.kafka.brokers()).topic(&letters).build().unwrap();
    let letter = eventually("the dead letter", async || reader.batch_poll(|| false).unwrap().pop()).await;
    assert_eq!(copy(letter.headers())[..8], expected);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_letter_says_where_it_came_from_and_a_second_one_does_not_pile_that_up() {
    let fixture = Fixture::new(2);
    fixture.fill(1, 3);
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    let headers = OwnedHeaders::new().insert(Header { key: "trace", value: Some("abc") });
    writer.send(BaseRecord::to(&fixture.topic).partition(1).timestamp(1_700_000_000_123).headers(headers));
    writer.flush();
    let (letters, graveyard) = (fixture.another_topic("dlq", 1), fixture.another_topic("graveyard", 1));
    let (route, _) = judging(&fixture.topic, |message, _| match message.offset().get() {
        3 => Err(anyhow::anyhow!("connection refused").context("cannot insert").into()),
        _ => Ok(()),
    });
    let app = fixture.app().route(refusing_all(&letters, &graveyard));
    let (running, journal) = start(app, route.dead_letter_queue(DeadLetterQueue::new(&letters).max_retries(2))).await;
    until("both letters", || dead_lettered(&journal).len() == 2).await;
    running.stop().await.unwrap();

    let expected = |topic: &str, partition, offset, timestamp, attempts, error| {
        let group = &fixture.group;
        format!(
            "trace=abc, source_topic={topic}, source_partition={partition}, source_offset={offset}, \
            source_timestamp={timestamp}, source_consumer_group={group}, source_attempts={attempts}, \
            source_error={error}"
        )
    };
    let (first, second) = (read(&fixture, &letters, 0).remove(0), read(&fixture, &graveyard, 0).remove(0));
    assert_eq!(
        header_lines(&first).join(", "),
        expected(&fixture.topic, 1, 3, 1_700_000_000_123, 3, "cannot insert: connection refused")
    );
    let sent = first.timestamp().to_millis().unwrap();
    assert_eq!(header_lines(&second).join(", "), expected(&letters, 0, 0, sent, 1, "poison"));
    // With its source's timestamp, retention could remove an old message's letter as it arrives.
    let age = (SystemTime::UNIX_EPOCH + Duration::from_millis(sent.unsigned_abs())).elapsed().unwrap();
    assert!(age < Duration::from_secs(3600));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_commit_waits_for_a_missing_topic_and_goes_on_when_a_narrower_one_is_made() {
    let fixture = Fixture::new(3);
    fixture.fill_all(10);
    let letters = format!("{}.dlq", fixture.topic);
    let (route, handled) = judging(&fixture.topic, |message, _| match message.offset().get() {
        4 => Err(Failure::permanent("poison")),
        _ => Ok(()),
    });
    let route = route.backoff(Backoff::fixed(Duration::from_millis(200)));
    let (running, journal) = start(fixture.app(), route.dead_letter_queue(DeadLetterQueue::new(&letters))).await;
    error_with(&journal, ErrorKind::DEAD_LETTER, &[&letters, "create the topic"]).await;
    // By now the producer has the topic down as missing, and refuses each letter at once.
    until("many failed letters", || journal.errors(ErrorKind::DEAD_LETTER).len() >= 30).await;
    let blocker = stuck_partition(&running.handle()).await.blocker.unwrap();
    assert_says(blocker.remedy.unwrap(), &[&letters]);
    assert_eq!([0, 1, 2].map(|partition| fixture.committed(partition)), [Some(4); 3]);

    fixture.another_topic("dlq", 1);
    fixture.caught_up().await;
    assert!(running.handle().status().await.partitions.iter().all(|status| status.state == PartitionState::Idle));
    running.stop().await.unwrap();
    assert_eq!((handled.len(), read(&fixture, &letters, 0).len()), (27, 3));
    assert_eq!(journal.errors(ErrorKind::HANDLER).len(), 3, "a letter is sent again without the handler");
}

/// A message of 3 MB that fails with an error of 2 MB, and a small one behind it.
fn huge_failure(letter_limit: &str) -> (Fixture, String, Vec<u8>, Route) {
    let fixture = topic_with(&[("max.message.bytes", "5000000")]);
    let letters = format!("{}.dlq", fixture.topic);
    fixture.kafka.create_topic_with(&letters, 1, &[("max.message.bytes", letter_limit)]).unwrap();
    let mut payload = vec![0; 3_000_000];
    fastrand::fill(&mut payload);
    fixture.write(&fixture.topic, [(0, "huge", &payload[..]), (0, "small", b"")]);
    let (route, _) = judging(&fixture.topic, |message, _| match message.offset().get() {
        0 => Err(Failure::permanent("é".repeat(1_000_000))),
        _ => Ok(()),
    });
    let route = route.backoff(Backoff::fixed(Duration::from_millis(200)));
    let route = route.dead_letter_queue(DeadLetterQueue::new(&letters));
    (fixture, letters, payload, route)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_huge_message_arrives_whole_with_its_error_cut() {
    let (fixture, letters, payload, route) = huge_failure("5000000");
    consume_all(&fixture, route).await;
    let [letter] = &read(&fixture, &letters, 0)[..] else { panic!("expected one letter") };
    assert!(letter.payload() == Some(&payload[..]));
    let error = header_lines(letter).pop().unwrap();
    assert!(error.starts_with("source_error=éé") && error.ends_with("é…") && error.len() < 1100, "{error:.2000}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_letter_too_large_for_its_topic_holds_the_partition_and_says_why() {
    let (fixture, letters, _, route) = huge_failure("1000000");
    // No try may be under way at the skip.
    let (running, journal) = start(fixture.app(), route.backoff(Backoff::fixed(Duration::from_secs(3600)))).await;
    error_with(&journal, ErrorKind::DEAD_LETTER, &[&letters, "too large", "max.message.bytes"]).await;
    running.handle().partition(&fixture.topic, 0).retry_now().await.unwrap();
    until("a second try", || journal.errors(ErrorKind::DEAD_LETTER).len() >= 2).await;
    let blocker = stuck_partition(&running.handle()).await.blocker.unwrap();
    assert_says(blocker.remedy.unwrap(), &["max.message.bytes"]);
    assert!(blocker.error.unwrap().len() < 10_000);
    assert_eq!((blocker.offset.get(), fixture.committed(0)), (0, Some(0)));

    running.handle().partition(&fixture.topic, 0).skip(0).await.unwrap();
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!(fixture.kafka.end_offset(&letters, 0).unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn padded_json_reads_as_clean_and_a_tombstone_is_told_from_bad_json() {
    let fixture = Fixture::new(1);
    let values: [Option<&[u8]>; 6] =
        [Some(b"[1,2]"), Some(b"\xEF\xBB\xBF[1,2]"), Some(b" \r\n[1,\r\n2]\r\n "), None, Some(b""), Some(b"[1,")];
    write_contents(&fixture, &values.map(|value| (None, value)));
    let (lenient, letters) = (Log::default(), fixture.another_topic("dlq", 1));
    let route = Route::each_with(&fixture.topic, lenient.clone(), |lenient, message: Message, _| async move {
        lenient.push(message.json_opt::<Vec<u8>>()?);
        message.json::<Vec<u8>>().map(drop)
    });
    let journal = consume_all(&fixture, route.dead_letter_queue(DeadLetterQueue::new(&letters))).await;

    assert_eq!(lenient.all(), [Some(vec![1, 2]), Some(vec![1, 2]), Some(vec![1, 2]), None]);
    assert_eq!(dead_lettered(&journal), [3, 4, 5]);
    let says_tombstone = |letter| header_lines(letter).pop().unwrap().contains("tombstone");
    assert_eq!(read(&fixture, &letters, 0).iter().map(says_tombstone).collect::<Vec<_>>(), [true, false, false]);
}
