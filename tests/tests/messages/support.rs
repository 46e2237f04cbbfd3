//! What these scenarios share.

use std::net::TcpListener;
use std::ops::Range;
use std::time::{Duration, Instant};

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind, Handle, PartitionState, PartitionStatus, RunError, Running};
use karafka_tests::{Entry, Fixture, Journal, Log, TIMEOUT, Writer, eventually, shared_kafka};
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::message::{Headers as _, Message as _, OwnedMessage};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _};
use rdkafka::{ClientConfig, TopicPartitionList};

pub(crate) fn quickly() -> Backoff {
    Backoff::fixed(Duration::from_millis(10))
}

pub(crate) async fn start(app: AppBuilder, route: Route) -> (Running, Journal) {
    let journal = Journal::default();
    (app.route(route).observer(journal.clone()).build().unwrap().start().await.unwrap(), journal)
}

/// Runs an app until it has committed the whole topic.
pub(crate) async fn consume_all(fixture: &Fixture, route: Route) -> Journal {
    let (running, journal) = start(fixture.app(), route).await;
    fixture.caught_up().await;
    running.stop().await.unwrap();
    journal
}

/// A route that retries quickly, and the offsets that `judge` has let through.
pub(crate) fn judging(
    topic: &str,
    judge: impl Fn(&Message, &Context) -> Result<(), Failure> + Send + Sync + 'static,
) -> (Route, Log<i64>) {
    let handled = Log::default();
    let route = Route::each_with(topic, handled.clone(), move |handled, message, ctx| {
        std::future::ready(judge(&message, &ctx).map(|()| handled.push(message.offset().get())))
    });
    (route.backoff(quickly()), handled)
}

pub(crate) fn accepting(topic: &str) -> (Route, Log<i64>) {
    judging(topic, |_, _| Ok(()))
}

pub(crate) fn all(offsets: Range<i64>) -> Vec<i64> {
    offsets.collect()
}

pub(crate) fn all_but(offsets: Range<i64>, left_out: &[i64]) -> Vec<i64> {
    offsets.filter(|offset| !left_out.contains(offset)).collect()
}

pub(crate) fn dead_lettered(journal: &Journal) -> Vec<i64> {
    journal.pick(|entry| if let Entry::DeadLettered(_, offset) = entry { Some(*offset) } else { None })
}

/// The errors of every kind, as they print.
pub(crate) fn complaints(journal: &Journal) -> Vec<String> {
    journal.pick(|entry| if let Entry::Error(error) = entry { Some(error.to_string()) } else { None })
}

/// Waits for an error of a kind that has all these words, and returns its text.
pub(crate) async fn error_with(journal: &Journal, kind: ErrorKind, words: &[&str]) -> String {
    let find = async || {
        let mut texts = journal.errors(kind).into_iter().map(|error| error.to_string());
        texts.find(|text| words.iter().all(|word| text.contains(word)))
    };
    eventually(&format!("a {kind} with {words:?}"), find).await
}

pub(crate) async fn partition_where(app: &Handle, holds: impl Fn(&PartitionStatus) -> bool) -> PartitionStatus {
    eventually("a partition in the state wanted", async || app.status().await.partitions.into_iter().find(&holds)).await
}

pub(crate) async fn stuck_partition(app: &Handle) -> PartitionStatus {
    partition_where(app, |status| status.state == PartitionState::Stuck).await
}

#[track_caller]
pub(crate) fn assert_says(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "expected {words:?} in: {text}");
}

/// A fixture whose topic has these settings.
pub(crate) fn topic_with(config: &[(&str, &str)]) -> Fixture {
    let (kafka, id) = (shared_kafka(), fastrand::u64(..));
    let (topic, group) = (format!("topic-{id:x}"), format!("group-{id:x}"));
    kafka.create_topic_with(&topic, 1, config).unwrap();
    Fixture { kafka, topic, group, partitions: 1 }
}

/// Bytes that no codec makes smaller.
pub(crate) fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::fill(&mut noise);
    noise
}

pub(crate) fn refusing_all(topic: &str, letters: &str) -> Route {
    judging(topic, |_, _| Err(Failure::permanent("poison"))).0.dead_letter_queue(DeadLetterQueue::new(letters))
}

/// A loopback address that was free a moment ago.
pub(crate) fn closed_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// A key and a value, either of which may be null.
pub(crate) type Content<'a> = (Option<&'a [u8]>, Option<&'a [u8]>);

pub(crate) const NULL_AND_EMPTY: [Content<'static>; 5] =
    [(Some(b"k"), None), (Some(b"k"), Some(b"")), (None, Some(b"v")), (Some(b""), Some(b"v")), (None, None)];

/// Writes to partition 0.
pub(crate) fn write_contents(fixture: &Fixture, contents: &[Content<'_>]) {
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    for &(key, payload) in contents {
        writer.send(BaseRecord { key, payload, ..BaseRecord::to(&fixture.topic).partition(0) });
    }
    writer.flush();
}

pub(crate) fn contents(messages: &[OwnedMessage]) -> Vec<Content<'_>> {
    messages.iter().map(|message| (message.key(), message.payload())).collect()
}

/// All of a partition, through a consumer that shares no code with the one under test.
pub(crate) fn read(fixture: &Fixture, topic: &str, partition: i32) -> Vec<OwnedMessage> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", fixture.kafka.brokers()).set("group.id", format!("{}-reader", fixture.group));
    let reader: BaseConsumer = config.set("enable.auto.commit", "false").create().unwrap();
    let mut from_the_start = TopicPartitionList::new();
    from_the_start.add_partition_offset(topic, partition, rdkafka::Offset::Offset(0)).unwrap();
    reader.assign(&from_the_start).unwrap();
    let (end, deadline) = (fixture.kafka.end_offset(topic, partition).unwrap(), Instant::now() + TIMEOUT);
    let mut messages = Vec::new();
    while messages.last().map_or(0, |last: &OwnedMessage| last.offset() + 1) < end {
        assert!(Instant::now() < deadline, "read only {} of {end} messages", messages.len());
        messages.extend(reader.poll(Duration::from_millis(50)).map(|message| message.unwrap().detach()));
    }
    messages
}

/// The headers that have text values, each as `name=value`.
pub(crate) fn header_lines(message: &OwnedMessage) -> Vec<String> {
    let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
    headers.filter_map(|header| Some(format!("{}={}", header.key, str::from_utf8(header.value?).ok()?))).collect()
}

pub(crate) fn transactional_producer(fixture: &Fixture) -> BaseProducer {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", fixture.kafka.brokers()).set("transactional.id", &fixture.group);
    let producer: BaseProducer = config.create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    producer
}

/// How an app that stops by itself has ended.
pub(crate) async fn outcome(running: &Running) -> Result<(), RunError> {
    tokio::time::timeout(TIMEOUT, running.handle().stopped()).await.expect("the app stops by itself")
}

/// Blocks the thread until `holds` does.
#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "waited {TIMEOUT:?} in vain for: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
