//! Rolling a live group over from another client, and back, under traffic.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind};
use karafka_testing::KafkaTool;
use karafka_tests::{Fixture, Log, Peer, Writer, until};
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::producer::BaseRecord;
use rdkafka::{ClientConfig, Message as _};
use serde_json::Value;

use crate::support::*;

const PARTITIONS: i32 = 4;

type Place = (i64, i64);

/// Repeats a step until it is dropped.
struct Loop(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Loop {
    fn start(mut step: impl FnMut() + Send + 'static) -> Self {
        let stop = Arc::<AtomicBool>::default();
        let stopped = Arc::clone(&stop);
        Self(
            stop,
            Some(std::thread::spawn(move || {
                std::iter::repeat_n((), 20_000).take_while(|()| !stopped.load(SeqCst)).for_each(|()| step())
            })),
        )
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
        _ = self.1.take().map(JoinHandle::join);
    }
}

/// Another client's consumer, which leaves in good order when it is dropped, and what it has handled.
type Other = (Box<dyn Send>, Box<dyn Fn() -> Vec<Place> + Send>);

fn java(fixture: &Fixture, assignors: &[&str]) -> Other {
    let assignors =
        Vec::from_iter(assignors.iter().map(|name| format!("org.apache.kafka.clients.consumer.{name}Assignor")))
            .join(",");
    let mut command = fixture.kafka.tool_command(KafkaTool::VerifiableConsumer).unwrap();
    command.args([
        "--topic",
        &fixture.topic,
        "--group-id",
        &fixture.group,
        "--verbose",
        "--assignment-strategy",
        &assignors,
    ]);
    let peer = Peer::start(&command);
    let (output, place) = (peer.output.clone(), |line: &String| {
        let event = line.parse::<Value>().ok().filter(|event| event["name"] == "record_data")?;
        event["partition"].as_i64().zip(event["offset"].as_i64())
    });
    (Box::new(peer), Box::new(move || output.pick(place)))
}

fn librdkafka(fixture: &Fixture) -> Other {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", fixture.kafka.brokers())
        .set("group.id", &fixture.group)
        .set("auto.offset.reset", "earliest");
    let (consumer, handled) = (config.create::<BaseConsumer>().unwrap(), Log::default());
    consumer.subscribe(&[&fixture.topic]).unwrap();
    let log = handled.clone();
    let poll = move || {
        consumer
            .poll(Duration::from_millis(20))
            .into_iter()
            .flatten()
            .for_each(|it| log.push((it.partition().into(), it.offset())))
    };
    (Box::new(Loop::start(poll)), Box::new(move || handled.all()))
}

async fn rolls_over_and_back(fixture: &Fixture, app: AppBuilder, other: impl Fn() -> Other) {
    let (writer, topic, mut turns) =
        (Writer::new(&fixture.kafka.brokers(), &[("linger.ms", "20")]), fixture.topic.clone(), (0..PARTITIONS).cycle());
    let traffic = Loop::start(move || {
        writer.send(BaseRecord::to(&topic).partition(turns.next().unwrap()));
        writer.flush();
    });
    let (first, of_first) = other();
    until("the other client's first message", || !of_first().is_empty()).await;

    let ours = Log::default();
    let note = async |ours: Log<Place>, message: Message, _| {
        ours.push((message.partition().get().into(), message.offset().get()));
        Ok(())
    };
    let (running, journal) = start(app, Route::each_with(&fixture.topic, ours.clone(), note)).await;
    let partitions = |places: Vec<Place>| BTreeSet::from_iter(places.into_iter().map(|(partition, _)| partition)).len();
    until("our half", || partitions(ours.all()) == 2).await;
    drop(first);
    until("all partitions", || partitions(ours.all()) == 4).await;

    let (second, of_second) = other();
    until("the other client's half", || partitions(of_second()) == 2).await;
    running.stop().await.unwrap();
    until("all partitions to be back", || partitions(of_second()) == 4).await;
    drop(traffic);
    fixture.caught_up().await;
    drop(second);

    let mut handled = [of_first(), ours.all(), of_second()].concat();
    handled.sort();
    handled.dedup();
    let written = |partition| {
        (0..fixture.kafka.end_offset(&fixture.topic, partition).unwrap()).map(move |offset| (partition.into(), offset))
    };
    assert_eq!(handled, Vec::from_iter((0..PARTITIONS).flat_map(written)));
    let by_others = BTreeSet::from_iter([of_first(), of_second()].concat());
    assert!(
        ours.all().iter().filter(|place| by_others.contains(place)).count() < ours.len() / 2,
        "the commits are understood"
    );
    assert_eq!(complaints(&journal), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn from_javas_default_strategies_with_ours() {
    let fixture = Fixture::new(PARTITIONS);
    rolls_over_and_back(&fixture, fixture.app(), || java(&fixture, &["Range", "CooperativeSticky"])).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn from_javas_cooperative_strategy() {
    let fixture = Fixture::new(PARTITIONS);
    rolls_over_and_back(&fixture, fixture.app(), || java(&fixture, &["CooperativeSticky"])).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn from_javas_range() {
    let fixture = Fixture::new(PARTITIONS);
    rolls_over_and_back(&fixture, fixture.app().kafka("partition.assignment.strategy", "range"), || {
        java(&fixture, &["Range"])
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn from_librdkafkas_defaults_with_the_setting_that_the_error_names() {
    let fixture = Fixture::new(PARTITIONS);
    fixture.fill(0, 1);
    let (other, handled) = librdkafka(&fixture);
    until("the other client's message", || !handled().is_empty()).await;
    let (running, journal) = start(fixture.app(), accepting(&fixture.topic).0).await;
    let advice = ["use the strategy range", "set partition.assignment.strategy=range"];
    error_with(&journal, ErrorKind::CLIENT, &advice).await;
    assert_says(running.handle().health().await.problems.concat(), &advice);
    running.stop().await.unwrap();
    drop(other);

    let fixture = Fixture::new(PARTITIONS);
    rolls_over_and_back(&fixture, fixture.app().kafka("partition.assignment.strategy", "range"), || {
        librdkafka(&fixture)
    })
    .await;
}
