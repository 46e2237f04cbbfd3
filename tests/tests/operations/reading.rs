//! Reading without a group: core's reader, and pro's iterator.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{FutureExt, StreamExt};
use karafka_core::{
    AppBuilder, ErrorCode, Message, Offset, ReadError, Reader, ReaderBuilder, Route, SeekTarget, TopicPartition,
};
use karafka_pro::{Start, TopicIterator, TopicIteratorBuilder};
use karafka_testing::{EmbeddedBroker, Kafka, KafkaTool};
use karafka_tests::{Fixture, TIMEOUT, Writer, eventually};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

fn reader_of(app: AppBuilder) -> ReaderBuilder {
    app.route(Route::each("unused", |_, _| async { Ok(()) })).build().unwrap().reader().timeout(TIMEOUT)
}

fn reader(fixture: &Fixture) -> Reader {
    reader_of(fixture.app()).build().unwrap()
}

fn iterator(fixture: &Fixture) -> TopicIteratorBuilder {
    TopicIterator::builder(reader(fixture))
}

fn partition(fixture: &Fixture, number: i32) -> TopicPartition {
    TopicPartition::new(&fixture.topic, number)
}

async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.expect("it ends in time")
}

/// The offsets that come before the reader has nothing left to read, by partition.
async fn rest(reader: &mut Reader) -> BTreeMap<i32, Vec<i64>> {
    let mut offsets = BTreeMap::<_, Vec<_>>::new();
    while let Some(fetched) = in_time(reader.next()).await {
        for message in fetched.unwrap().messages() {
            offsets.entry(message.partition().get()).or_default().push(message.offset().get());
        }
    }
    offsets
}

/// Each message's `partition:value`, with partitions in order.
async fn collect(iterator: TopicIterator) -> String {
    let mut messages: Vec<Message> = in_time(iterator.map(Result::unwrap).collect()).await;
    messages.sort_by_key(|message| message.topic_partition().clone());
    let shown: Vec<_> = messages.iter().map(|at| format!("{}:{}", at.partition(), at.text().unwrap())).collect();
    shown.join(" ")
}

async fn iterate(fixture: &Fixture, start: Start) -> String {
    collect(iterator(fixture).topic(&fixture.topic, start).start().await.unwrap()).await
}

#[track_caller]
fn assert_says(error: impl ToString, words: &[&str]) {
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} in {text:?}");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_reader_reads_the_ranges_that_it_is_given_and_commits_nothing() {
    let fixture = Fixture::new(3);
    fixture.fill_all(10);
    let member =
        fixture.app_of_kip_848().consumer_kafka("group.instance.id", "one").kafka("message.max.bytes", 2 << 20);
    let mut reader = reader_of(member).build().unwrap();
    let partitions = reader.partitions(&fixture.topic).await.unwrap();
    assert_eq!(partitions, [0, 1, 2].map(|number| partition(&fixture, number)));
    let ends = reader.offsets(&partitions, SeekTarget::End).await.unwrap();
    assert_eq!(ends.into_values().collect::<Vec<_>>(), [10, 10, 10]);

    reader.read(&partitions[0], 7.into()..10.into());
    reader.read(&partitions[2], 0.into()..2.into());
    assert_eq!(rest(&mut reader).await, [(0, vec![7, 8, 9]), (2, vec![0, 1])].into());
    for group in [&fixture.group, "karafka-reader"] {
        assert_eq!(fixture.kafka.committed_offsets(group, &fixture.topic).unwrap(), BTreeMap::new());
    }
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_followed_partition_reports_its_end_and_can_be_moved_past_what_was_fetched() {
    let fixture = Fixture::new(1);
    let (mut reader, only) = (reader(&fixture), partition(&fixture, 0));
    reader.follow(&only, 0.into());
    let empty = in_time(reader.next()).await.unwrap().unwrap();
    assert_eq!((empty.messages().len(), empty.end(), empty.is_last()), (0, Some(0.into()), false));

    fixture.fill(0, 5000);
    assert_eq!(in_time(reader.next()).await.unwrap().unwrap().messages()[0].offset(), 0);
    reader.read(&only, 3.into()..5.into());
    assert_eq!(rest(&mut reader).await, [(0, vec![3, 4])].into());
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_small_budget_and_cancelled_calls_lose_nothing() {
    let fixture = Fixture::new(12);
    fixture.fill_all(3000);
    let reader = reader_of(fixture.app()).memory_budget(4096).kafka("fetch.wait.max.ms", 5).build().unwrap();
    let mut messages = TopicIterator::builder(reader).topic(&fixture.topic, Start::Earliest).start().await.unwrap();
    let (mut next, mut cancelled) = ([0; 12], 0);
    in_time(async {
        loop {
            match messages.next().now_or_never() {
                Some(Some(message)) => {
                    let message = message.unwrap();
                    let expected = &mut next[message.partition().get() as usize];
                    assert_eq!(message.offset(), *expected);
                    *expected += 1;
                }
                Some(None) => break,
                None => {
                    cancelled += 1;
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
        }
    })
    .await;
    assert!(next == [3000; 12] && cancelled > 0, "{next:?}, {cancelled}");
}

#[tokio::test]
async fn a_thousand_partitions_are_read_to_their_ends() {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("wide", 1000).unwrap();
    let writer = Writer::new(&broker.brokers(), &[]);
    (0..3000).for_each(|n| writer.send(BaseRecord::to("wide").partition(n % 1000).payload(&b"x"[..])));
    writer.flush();
    let mut reader = Reader::builder().brokers(broker.brokers()).kafka("fetch.wait.max.ms", 5).build().unwrap();
    for partition in reader.partitions("wide").await.unwrap() {
        reader.read(&partition, 0.into()..3.into());
    }
    assert_eq!(rest(&mut reader).await, (0..1000).map(|number| (number, vec![0, 1, 2])).collect());
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn removed_offsets_are_reported_and_reading_goes_on_after_them() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    fixture.kafka.delete_records(&fixture.topic, 0, 6).unwrap();
    let (mut reader, only) = (reader(&fixture), partition(&fixture, 0));
    for (until, removed, left) in
        [(10, "offsets 2 to 5", BTreeMap::from([(0, vec![6, 7, 8, 9])])), (4, "offsets 2 to 3", [].into())]
    {
        reader.read(&only, 2.into()..until.into());
        let error = in_time(reader.next()).await.unwrap().unwrap_err();
        assert!(matches!(error, ReadError::Removed { .. }));
        assert_says(error, &[removed, &fixture.topic]);
        assert_eq!(rest(&mut reader).await, left);
    }
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn what_does_not_exist_is_named() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 1);
    let (mut reader, missing) = (reader(&fixture), format!("{}.missing", fixture.topic));
    let error = reader.partitions(&missing).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_says(error, &[&missing, "check the topic's name"]);
    assert_says(reader.partitions("no good").await.unwrap_err(), &["use ASCII letters"]);

    for (wrong, from, words) in [
        (partition(&fixture, 0), 9, "offset 9 is beyond its end"),
        (partition(&fixture, 0), -1, "there is no offset -1"),
        (partition(&fixture, -1), 0, "there is no partition -1"),
        (partition(&fixture, 7), 0, "/7"),
        (TopicPartition::new(&missing, 0), 0, ".missing/0"),
    ] {
        reader.follow(&wrong, from.into());
        let error = in_time(reader.next()).await.unwrap().unwrap_err();
        assert!(matches!(error, ReadError::Partition { .. }), "{error}");
        assert_says(error, &[words]);
        assert!(reader.next().await.is_none());
    }

    let start = |number, start| iterator(&fixture).partition(&fixture.topic, number, start).start();
    assert_says(in_time(start(7, Start::Earliest)).await.unwrap_err(), &["/7"]);
    assert_says(start(0, Start::Offset(2.into())).await.unwrap_err(), &["offset 2", "from 0 to 1"]);
}

#[tokio::test]
async fn brokers_that_never_answer_are_an_error_and_not_a_hang() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap().to_string();
    let mut reader = Reader::builder().brokers(&address).timeout(Duration::from_millis(300)).build().unwrap();
    let error = in_time(reader.partitions("orders")).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::TIMED_OUT);
    assert_says(error, &["orders", &address]);
    reader.follow(&TopicPartition::new("orders", 0), 0.into());
    assert_says(in_time(reader.next()).await.unwrap().unwrap_err(), &["orders/0", &address]);
    assert_says(Reader::builder().kafka("nonsense", 1).build().unwrap_err(), &["brokers", "nonsense"]);
}

#[tokio::test]
async fn an_outage_is_reported_to_one_who_tails_and_reading_goes_on_after_it() {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("orders", 1).unwrap();
    let mut reader = Reader::builder().brokers(broker.brokers()).timeout(Duration::from_millis(500)).build().unwrap();
    reader.follow(&TopicPartition::new("orders", 0), 0.into());
    eventually("the end", async || reader.next().await.unwrap().ok()?.end()).await;
    broker.set_down().unwrap();
    assert!(matches!(in_time(reader.next()).await, Some(Err(ReadError::Kafka(_)))));
    broker.set_up().unwrap();
    let writer = Writer::new(&broker.brokers(), &[]);
    writer.send(BaseRecord::to("orders").payload(&b"late"[..]));
    writer.flush();
    let late = eventually("the message", async || reader.next().await.unwrap().ok()?.into_messages().pop()).await;
    assert_eq!(late.text().unwrap(), "late");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_reader_needs_the_right_to_its_topic_and_none_to_a_group() {
    let kafka = Kafka::builder().sasl_user("ann", "open-sesame");
    let kafka = kafka.acls();
    let fixture = Fixture::on(Arc::new(kafka.start().unwrap()), 1);
    fixture.fill(0, 2);
    let allow = ["--add", "--allow-principal", "User:ann", "--operation", "Read", "--topic", &fixture.topic];
    fixture.kafka.tool(KafkaTool::Acls, allow).unwrap();
    let ann = |password: &str| {
        let app = fixture.app().brokers(fixture.kafka.sasl_brokers().unwrap()).kafka("sasl.mechanism", "SCRAM-SHA-256");
        let app = app.kafka("security.protocol", "SASL_PLAINTEXT").kafka("sasl.username", "ann");
        reader_of(app.kafka("sasl.password", password)).build().unwrap()
    };

    let reader = ann("open-sesame");
    eventually("the right to read", async || reader.partitions(&fixture.topic).await.ok()).await;
    assert_says(reader.partitions(fixture.another_topic("private", 1)).await.unwrap_err(), &["authorization"]);
    let messages = TopicIterator::builder(reader).topic(&fixture.topic, Start::Earliest).start().await.unwrap();
    assert_eq!(collect(messages).await, "0:0 0:1");

    let error = ann("mistyped").partitions(&fixture.topic).await.unwrap_err();
    assert!(error.code() == ErrorCode::AUTHENTICATION && !error.to_string().contains("mistyped"), "{error}");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn an_iterator_starts_where_it_is_told() {
    let (fixture, at) = (Fixture::new(3), |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    for (partition, second) in [(0, 1), (0, 2), (0, 3), (0, 4), (1, 1), (1, 2)] {
        let value = second.to_string();
        writer.send(
            BaseRecord::to(&fixture.topic).partition(partition).timestamp(second * 1000).payload(value.as_bytes()),
        );
    }
    writer.flush();
    assert_eq!(iterate(&fixture, Start::Earliest).await, "0:1 0:2 0:3 0:4 1:1 1:2");
    assert_eq!(iterate(&fixture, Start::Time(at(3))).await, "0:3 0:4");
    assert_eq!(iterate(&fixture, Start::Last(3)).await, "0:2 0:3 0:4 1:1 1:2");
    assert_eq!(iterate(&fixture, Start::Latest).await, "");
    let mixed = iterator(&fixture).partition(&fixture.topic, 0, Start::Offset(Offset::new(2)));
    assert_eq!(collect(mixed.topic(&fixture.topic, Start::Last(1)).start().await.unwrap()).await, "0:3 0:4 1:2");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn an_iterator_ends_where_the_partitions_ended_when_it_began_unless_it_tails() {
    let fixture = Fixture::new(2);
    fixture.fill_all(1);
    let bounded = iterator(&fixture).topic(&fixture.topic, Start::Earliest).start().await.unwrap();
    let mut tailing = iterator(&fixture).topic(&fixture.topic, Start::Latest).tail().start().await.unwrap();
    fixture.fill_all(3);
    assert_eq!(collect(bounded).await, "0:0 1:0");

    let mut firsts = Vec::new();
    while let Some(message) = in_time(tailing.next()).await {
        let message = message.unwrap();
        firsts.push(message.offset());
        tailing.stop_partition(message.topic_partition());
    }
    assert_eq!(firsts, [1, 1]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn an_iterator_gets_past_markers_and_aborted_messages_and_stops_at_an_open_transaction() {
    let fixture = Fixture::new(2);
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", fixture.kafka.brokers()).set("transactional.id", &fixture.group);
    let producer: BaseProducer = config.create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    let begin = |messages: &[(i32, &str)]| {
        producer.begin_transaction().unwrap();
        for (partition, value) in messages {
            producer.send(BaseRecord::<(), _>::to(&fixture.topic).partition(*partition).payload(*value)).unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
    };
    for committed in [&[(0, "a"), (0, "b")][..], &[(0, "c")]] {
        begin(committed);
        producer.commit_transaction(TIMEOUT).unwrap();
        begin(&[(0, "aborted"), (0, "aborted"), (0, "aborted"), (1, "aborted")]);
        producer.abort_transaction(TIMEOUT).unwrap();
    }
    begin(&[(0, "open"), (1, "open")]);
    fixture.write(&fixture.topic, [(0, "", "behind the open one")]);

    assert_eq!(iterate(&fixture, Start::Earliest).await, "0:a 0:b 0:c");
    assert_eq!(iterate(&fixture, Start::Last(2)).await, "0:b 0:c");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn the_last_messages_of_a_compacted_partition_are_counted_and_not_its_offsets() {
    let mut fixture = Fixture::new(1);
    fixture.topic += ".compacted";
    let eagerly = [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    fixture.kafka.create_topic_with(&fixture.topic, 1, &eagerly).unwrap();
    fixture.write(&fixture.topic, [(0, "a", "a"), (0, "b", "b")]);
    fixture.write(&fixture.topic, (0..50).map(|n| (0, "c", format!("c{n}"))));
    // Only a later message closes a segment, and the open one is not cleaned.
    let (writer, later) = (Writer::new(&fixture.kafka.brokers(), &[]), SystemTime::now() + Duration::from_secs(1));
    let later = later.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis() as i64;
    writer.send(BaseRecord::to(&fixture.topic).timestamp(later).key(&b"d"[..]).payload(&b"d"[..]));
    writer.flush();
    let compacted = async || (iterate(&fixture, Start::Earliest).await == "0:a 0:b 0:c49 0:d").then_some(());
    eventually("compaction", compacted).await;
    assert_eq!(iterate(&fixture, Start::Last(3)).await, "0:b 0:c49 0:d");
}
