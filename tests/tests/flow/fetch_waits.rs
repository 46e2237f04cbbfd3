//! A partition with a backlog doesn't wait while its broker holds a fetch of idle partitions.
//!
//! The tests read the wait in each Fetch request. The benchmark `hot-partition` shows the speed that follows.

use std::time::Duration;

use karafka_core::{Client, Offset, Reader, ReaderBuilder, TopicPartition};
use karafka_testing::{ApiKey, Proxy};
use karafka_tests::{Fixture, TIMEOUT, Writer, eventually, until, until_eq};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::support::{Member, Seen, millis};

const TRICKLE: usize = 20;
const BACKLOG: usize = 2000;
const DEFAULT_WAIT: Duration = Duration::from_millis(100);

/// Adds 40 MB to partition 0. They compress to a tenth, so they take many fetches, and each overfills the queue.
fn add_backlog(fixture: &Fixture) {
    let writer = Writer::new(&fixture.kafka.brokers(), &[("compression.type", "lz4"), ("linger.ms", "1000")]);
    for _ in 0..BACKLOG {
        let value = Vec::from_iter((0..2000).map(|_| fastrand::u8(..))).repeat(10);
        writer.send(BaseRecord::to(&fixture.topic).partition(0).payload(&value[..]));
    }
    writer.flush();
}

/// Waits until the fetches have been short, and are back at `longest`.
async fn shortened_and_restored(proxy: &Proxy, longest: Duration) {
    let mut shortest = longest;
    eventually("the wait to be shortened, and then restored", async || {
        let waits = proxy.take_fetch_waits();
        shortest = waits.iter().copied().fold(shortest, Duration::min);
        assert!(waits.iter().all(|wait| *wait <= longest), "{waits:?}");
        (shortest < longest && waits == [longest]).then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_app_shortens_its_fetches_for_a_backlog_and_not_for_a_trickle() {
    for longest in [DEFAULT_WAIT, millis(500)] {
        let (fixture, seen) = (Fixture::new(2), Seen::default());
        let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
        let mut app = fixture.app().brokers(proxy.brokers());
        if longest != DEFAULT_WAIT {
            app = app.consumer_kafka("fetch.wait.max.ms", longest.as_millis());
        }
        let member = Member::start(app, seen.route(&fixture.topic)).await;
        let writer = Writer::new(&fixture.kafka.brokers(), &[]);
        // It would fill the queue twice, if it came at once.
        for count in 1..=TRICKLE {
            writer.send(BaseRecord::to(&fixture.topic).partition(0).payload(&vec![b'x'; 100_000][..]));
            until_eq("the trickle", count, || seen.len()).await;
        }
        assert_eq!(proxy.take_fetch_waits(), [longest]);

        // Or the app might keep up with the writer.
        proxy.hold_responses_to(ApiKey::Fetch);
        add_backlog(&fixture);
        proxy.heal();
        shortened_and_restored(&proxy, longest).await;
        until_eq("the backlog", TRICKLE + BACKLOG, || seen.len()).await;
        member.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_reader_shortens_its_fetches_for_a_backlog() {
    let fixture = Fixture::new(2);
    add_backlog(&fixture);
    follow_until_shortened_and_restored(&fixture, Reader::builder(), DEFAULT_WAIT).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_reader_shortens_its_fetches_while_partitions_wait_for_a_turn() {
    let fixture = Fixture::new(100);
    fixture.fill_all(1);
    follow_until_shortened_and_restored(&fixture, Reader::builder(), DEFAULT_WAIT).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_reader_with_a_turn_for_each_partition_and_no_backlog_leaves_its_fetches_alone() {
    let fixture = Fixture::new(10);
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    let mut reader = following(&fixture, &proxy, Reader::builder());
    for _ in 0..3 {
        fixture.fill(0, 1);
        while reader.next().await.unwrap().unwrap().messages().is_empty() {}
    }
    assert_eq!(proxy.take_fetch_waits(), [DEFAULT_WAIT]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_queue_that_is_full_only_with_its_transaction_markers_shortens_the_fetches() {
    let (fixture, mut config) = (Fixture::new(2), ClientConfig::new());
    config.set("bootstrap.servers", fixture.kafka.brokers()).set("transactional.id", &fixture.group);
    let producer: BaseProducer = config.set("retry.backoff.ms", "5").create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    for _ in 0..15 {
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord::<(), _>::to(&fixture.topic).partition(0).payload("one")).unwrap();
        producer.commit_transaction(TIMEOUT).unwrap();
    }
    let reader = Reader::builder().kafka("queued.min.messages", 20).kafka("fetch.wait.max.ms", 1000);
    follow_until_shortened_and_restored(&fixture, reader, millis(1000)).await;
}

fn following(fixture: &Fixture, proxy: &Proxy, reader: ReaderBuilder) -> Reader {
    let mut reader = reader.brokers(proxy.brokers()).timeout(TIMEOUT).build().unwrap();
    for number in 0..fixture.partitions {
        reader.follow(&TopicPartition::new(&fixture.topic, number), Offset::new(0));
    }
    reader
}

async fn follow_until_shortened_and_restored(fixture: &Fixture, reader: ReaderBuilder, longest: Duration) {
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    let mut reader = following(fixture, &proxy, reader);
    let reading = async {
        while let Some(fetched) = reader.next().await {
            fetched.unwrap();
        }
    };
    tokio::select! {
        () = reading => panic!("the reader has stopped following"),
        () = shortened_and_restored(&proxy, longest) => {}
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_client_that_is_no_longer_polled_goes_back_to_long_fetches() {
    let fixture = Fixture::new(2);
    add_backlog(&fixture);
    let proxy = Proxy::start(fixture.kafka.brokers()).unwrap();
    let client = Client::builder(&fixture.group).brokers(proxy.brokers()).topic(&fixture.topic).build().unwrap();
    let mut count = 0;
    until("the backlog", || {
        count += client.batch_poll(|| false).unwrap().len();
        count == BACKLOG
    })
    .await;
    shortened_and_restored(&proxy, DEFAULT_WAIT).await;
}
