//! Messages that are damaged, or of a shape that nobody expects.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Gate, Log, Writer, until, until_eq};
use rdkafka::message::{Header, Headers as _, Message as _, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use crate::security::secured;
use crate::support::*;

/// Writes two more batches of three messages, and flips a bit in the first on the broker's disk.
/// Calling what it returns flips the bit back.
fn damage(fixture: &Fixture, codec: &str) -> impl Fn() {
    let path = fixture.kafka.folder().unwrap().join(format!("broker-0/data/{}-0/{:020}.log", fixture.topic, 0));
    let log = OpenOptions::new().read(true).write(true).open(path).unwrap();
    let writer = Writer::new(&fixture.kafka.brokers(), &[("compression.type", codec), ("linger.ms", "500")]);
    let [at, _] = [(); 2].map(|()| {
        (0..3).for_each(|_| writer.send(BaseRecord::to(&fixture.topic).partition(0).payload(&[b'x'; 200][..])));
        writer.flush();
        log.metadata().unwrap().len() - 12
    });
    let flip = move || {
        let mut byte = [0];
        log.read_exact_at(&mut byte, at).unwrap();
        log.write_all_at(&[byte[0] ^ 1], at).unwrap();
    };
    flip();
    flip
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_damaged_batch_holds_its_partition_and_says_why_until_it_is_mended_or_passed() {
    for (codec, mended) in [("none", true), ("gzip", false)] {
        let fixture = secured();
        let mend = damage(&fixture, codec);
        let (route, handled) = accepting(&fixture.topic);
        let (running, journal) = start(fixture.app(), route).await;
        error_with(&journal, ErrorKind::STUCK, &["offset 3", "cannot read a batch", "seek past"]).await;
        until("another try", || journal.errors(ErrorKind::CLIENT).len() >= 2).await;
        assert_says(stuck_partition(&running.handle()).await.error.unwrap(), &["CRC"]);
        until_eq("the commit", Some(3), || fixture.committed(0)).await;
        assert_eq!(handled.all(), all(0..3));

        if mended {
            mend();
        } else {
            running.handle().partition(&fixture.topic, 0).seek(Offset::new(6)).await.unwrap();
        }
        fixture.caught_up().await;
        partition_where(&running.handle(), |status| status.state == PartitionState::Idle).await;
        running.stop().await.unwrap();
        assert_eq!(handled.all(), all_but(0..9, if mended { &[] } else { &[3, 4, 5] }));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_compacted_dead_letter_topic_that_refuses_a_null_key_holds_the_partition_and_says_why() {
    let (fixture, letters) = (Fixture::new(1), topic_with(&[("cleanup.policy", "compact")]).topic);
    write_contents(&fixture, &[(Some(b"a"), Some(b"1")), (None, Some(b"2")), (Some(b"c"), Some(b"3"))]);
    let route = refusing_all(&fixture.topic, &letters).backoff(Backoff::fixed(Duration::from_millis(200)));
    let (running, journal) = start(fixture.app(), route).await;
    error_with(&journal, ErrorKind::DEAD_LETTER, &["offset 1", &letters, "compacted", "without a key"]).await;
    assert_says(stuck_partition(&running.handle()).await.blocker.unwrap().remedy.unwrap(), &["compacted"]);
    until_eq("the commit", Some(1), || fixture.committed(0)).await;

    // No skip is taken while a letter is on its way.
    let partition = running.handle().partition(&fixture.topic, 0);
    karafka_tests::eventually("the skip", async || partition.skip(1).await.ok()).await;
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!(Vec::from_iter(read(&fixture, &letters, 0).iter().map(|letter| letter.key().unwrap()[0])), b"ac");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn absurd_and_missing_timestamps_upset_neither_the_status_nor_filters_nor_dead_letters() {
    const TIMES: [i64; 4] = [-1, -5000, 1, i64::MAX];
    // Before Kafka 4, any time is allowed by default.
    let any_time = [("message.timestamp.after.max.ms", "9223372036854775807")];
    let fixture = topic_with(if karafka_tests::older_release().is_some() { &[] } else { &any_time });
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    for time in TIMES {
        writer.send(BaseRecord::to(&fixture.topic).timestamp(time));
        writer.flush();
    }
    let (letters, seen) = (fixture.another_topic("dlq", 1), Log::default());
    let route = Route::each_with(&fixture.topic, seen.clone(), |seen, message: Message, _| async move {
        seen.push(message.timestamp().map(|time| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis()));
        Err(Failure::permanent(format!("{message:?}")))
    });
    let route = route.expire_after(Duration::from_secs(1 << 40)).dead_letter_queue(DeadLetterQueue::new(&letters));
    let (delayed, passed) = accepting(&fixture.topic);
    let delayed = delayed.delay(Duration::from_secs(1)).consumer_group(format!("{}.delayed", fixture.group));
    let (running, _) = start(fixture.app().route(delayed), route).await;
    fixture.caught_up().await;
    let held = partition_where(&running.handle(), |status| status.state == PartitionState::Held).await;
    serde_json::to_string(&running.handle().status().await).unwrap();
    running.stop().await.unwrap();

    assert_eq!((held.lag_time, passed.all()), (Some(Duration::ZERO), all(0..3)));
    assert_eq!(seen.all(), [None, None, Some(1), Some(i64::MAX as u128)]);
    let times = Vec::from_iter(read(&fixture, &letters, 0).iter().map(|letter| header_lines(letter).remove(3)));
    assert_eq!(times, [-1, -1, 1, i64::MAX].map(|time| format!("source_timestamp={time}")));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn thousands_of_headers_and_deep_json_are_dead_lettered_whole_and_too_many_headers_are_reported() {
    let (fixture, deep) = (Fixture::new(1), "[".repeat(200_000));
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    for count in [20_000, 100_001] {
        let add = |headers: OwnedHeaders, _| headers.insert(Header { key: "h", value: Some("v") });
        let headers = (0..count).fold(OwnedHeaders::new_with_capacity(count), add);
        writer.send(BaseRecord::to(&fixture.topic).payload(deep.as_bytes()).headers(headers));
        writer.flush();
    }
    let letters = fixture.another_topic("dlq", 1);
    let (route, _) = judging(&fixture.topic, |message, _| message.json::<serde_json::Value>().map(drop));
    let journal = consume_all(&fixture, route.dead_letter_queue(DeadLetterQueue::new(&letters))).await;

    let letter = read(&fixture, &letters, 0).remove(0);
    assert!(letter.payload() == Some(deep.as_bytes()));
    assert_eq!(letter.headers().unwrap().count(), 20_007);
    assert_says(&journal.errors(ErrorKind::HANDLER)[0], &["recursion limit"]);
    assert_says(&journal.errors(ErrorKind::CLIENT)[0], &["offset 1 comes without its headers"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn null_keys_run_side_by_side_while_a_key_among_them_keeps_order() {
    let (fixture, gate, keyed) = (Fixture::new(1), Gate::default(), Log::default());
    let content = |number| -> Content<'_> { ((number % 20 == 0).then_some(b"key"), Some(b"value")) };
    write_contents(&fixture, &Vec::from_iter((0..1000).map(content)));
    let state = (gate.clone(), keyed.clone());
    let route = Route::each_with(&fixture.topic, state, |(gate, keyed), message: Message, _| async move {
        let note = || message.key().into_iter().for_each(|_| keyed.push(message.offset().get()));
        note();
        gate.pass().await;
        tokio::task::yield_now().await;
        note();
        Ok(())
    });
    let (running, _) = start(fixture.app(), route.parallel_keys(ParallelKeys::by_key().concurrency(1000))).await;
    until_eq("the calls that run at once", 951, || gate.waiting()).await;
    gate.open();
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!(keyed.all(), Vec::from_iter((0..1000).step_by(20).flat_map(|offset| [offset; 2])));
}
