//! Leader elections, after which the log may no longer be the one that was read.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use karafka_core::admin::{Admin, TopicSpec};
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Client, ErrorKind};
use karafka_pro::prelude::*;
use karafka_testing::{Kafka, Proxy};
use karafka_tests::{Fixture, Journal, Log, TIMEOUT, until, until_eq};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _};

use crate::support::*;

/// One consumer group, and the values that it has handled.
#[derive(Clone)]
struct Group {
    name: &'static str,
    handled: Log<String>,
}

impl Group {
    fn new(name: &'static str) -> Self {
        Self { name, handled: Log::default() }
    }

    /// It makes the message with the value `waits` wait for ever.
    async fn start(&self, app: AppBuilder, waits: &'static str, adjust: impl FnOnce(Route) -> Route) -> Member {
        let route =
            Route::each_with("log", self.handled.clone(), move |handled: Log<_>, message: Message, _| async move {
                if message.text()? == waits {
                    return Err(Failure::retry_after(HOUR));
                }
                handled.push(message.text()?.to_owned());
                Ok(())
            });
        Member::start(app, adjust(route.consumer_group(self.name))).await
    }

    fn count(&self, prefix: &str) -> usize {
        BTreeSet::from_iter(self.handled.all()).iter().filter(|value| value.starts_with(prefix)).count()
    }
}

fn write(fixture: &Fixture, name: &str, numbers: Range<i32>) {
    fixture.write("log", numbers.map(|n| (0, format!("{name}-{n}"), format!("{name}-{n}"))));
}

fn truncations(journal: &Journal) -> Vec<String> {
    journal.errors(ErrorKind::OUT_OF_RANGE).iter().map(ToString::to_string).collect()
}

/// The log is cut from 100 back to 50, and has grown to 150 before any consumer looks again.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn after_an_unclean_election_every_kind_of_consumer_goes_on_from_the_divergence_and_says_so() {
    let kafka = Kafka::builder().brokers(3).config("unclean.leader.election.interval.ms", "1000").start().unwrap();
    let (fixture, admin) = (Fixture::on(Arc::new(kafka), 1), Admin::builder());
    let (kafka, brokers) = (&fixture.kafka, fixture.kafka.brokers());
    let (admin, proxy) = (admin.brokers(&brokers).build().unwrap(), Proxy::start(&brokers).unwrap());
    let topic = TopicSpec::new("log", 1).replication(2).config("min.insync.replicas", 1);
    admin.create_topic(&topic.config("unclean.leader.election.enable", true)).await.unwrap();
    write(&fixture, "old", 0..50);
    let leader = kafka.leader("log", 0).unwrap();
    let replicas = admin.describe_topic("log").await.unwrap().partitions.remove(0).replicas;
    let follower = replicas.iter().map(|broker| broker.get() as usize).find(|broker| *broker != leader).unwrap();
    // Under ZooKeeper, the transactions' own topic can be created only while all brokers are up.
    let producer = karafka_core::Producer::builder().brokers(&brokers).build().unwrap();
    producer.transactional("first", karafka_tests::TIMEOUT).unwrap().init().await.unwrap();
    kafka.stop_broker(follower).unwrap();
    write(&fixture, "old", 50..100);

    let names = ["restarted", "running", "paused", "sought", "keys", "transactional", "stops"];
    let groups = names.map(Group::new);
    let [restarted, running, paused, sought, keys, transactional, stops] = &groups;
    let app = || fixture.app().consumer_kafka("session.timeout.ms", 200_000);
    let start_those_that_stop = async |waits| {
        [
            restarted.start(app(), "", |route| route).await,
            keys.start(app(), waits, |route| route.parallel_keys(ParallelKeys::by_key())).await,
            transactional.start(app(), "", |route| route.transactional("truncation")).await,
            stops.start(app(), "", |route| route.out_of_range(OutOfRange::Stop)).await,
        ]
    };
    let stopping = start_those_that_stop("old-40").await;
    let staying = [
        running.start(app().brokers(proxy.brokers()), "", Route::assign_all).await,
        paused.start(app(), "", |route| route).await,
        sought.start(app(), "", |route| route).await,
    ];
    until_eq("the old messages", [100, 100, 100, 100, 99, 100, 100], || groups.each_ref().map(|it| it.count("old")))
        .await;
    for member in stopping {
        member.stop().await;
    }
    for member in &staying[1..] {
        member.handle.partition("log", 0).pause().await.unwrap();
    }
    staying[2].handle.partition("log", 0).seek(90).await.unwrap();
    let read_alone = |last: &str| {
        let (client, handled) =
            (Client::builder("alone").brokers(&brokers).topic("log").build().unwrap(), Group::new("alone"));
        let deadline = std::time::Instant::now() + TIMEOUT;
        while handled.count(last) == 0 {
            assert!(std::time::Instant::now() < deadline, "the client never read {last}");
            for message in client.batch_poll(|| false).unwrap() {
                handled.handled.push(message.text().unwrap().to_owned());
                client.mark_as_consumed(&message);
            }
        }
        assert!(client.stop(TIMEOUT));
        handled
    };
    read_alone("old-99");

    proxy.black_hole();
    kafka.kill_broker(leader).unwrap();
    kafka.start_broker(follower).unwrap();
    write(&fixture, "new", 0..100);
    assert_eq!(kafka.end_offset("log", 0).unwrap(), 150);
    proxy.heal();
    for member in &staying[1..] {
        member.handle.partition("log", 0).resume().await.unwrap();
    }
    let [restart, with_keys, with_transactions, stopped] = start_those_that_stop("").await;

    until("the last new message", || groups[..6].iter().all(|group| group.count("new-99") == 1)).await;
    until_eq("the new messages", [100, 100, 100, 100, 100, 100, 0], || groups.each_ref().map(|it| it.count("new")))
        .await;
    for (group, member) in [running, paused, sought, restarted, keys, transactional]
        .into_iter()
        .zip(staying.into_iter().chain([restart, with_keys, with_transactions]))
    {
        let reports = truncations(&member.stop().await);
        assert!(reports.len() == 1 && reports[0].contains("from offset 50 on"), "{}: {reports:?}", group.name);
        assert_eq!(group.handled.len(), 200, "{} repeated nothing", group.name);
    }
    assert!(stopped.handle.stopped().await.unwrap_err().to_string().contains("truncated"));
    let alone = read_alone("new-99");
    assert_eq!((alone.count("new"), alone.count("old")), (100, 0));
}

/// The commit then stands behind a marker of a later epoch than the last message's.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_election_within_a_transaction_is_not_taken_for_a_truncation() {
    let (fixture, seen) = (Fixture::on(Arc::new(Kafka::start().unwrap()), 1), Seen::default());
    let mut config = rdkafka::ClientConfig::new();
    config.set("bootstrap.servers", fixture.kafka.brokers()).set("transactional.id", "writer");
    let writer: BaseProducer = config.set("transaction.timeout.ms", "300000").create().unwrap();
    writer.init_transactions(TIMEOUT).unwrap();
    writer.begin_transaction().unwrap();
    writer.send(BaseRecord::<(), _>::to(&fixture.topic).payload("x")).unwrap();
    writer.flush(TIMEOUT).unwrap();
    fixture.kafka.restart_broker(0).unwrap();
    writer.commit_transaction(TIMEOUT).unwrap();

    for more in [0, 1] {
        let member = Member::start(fixture.app(), seen.route(&fixture.topic)).await;
        fixture.fill(0, more);
        fixture.caught_up().await;
        assert_eq!(truncations(&member.stop().await), [""; 0]);
    }
    assert_eq!(seen.of(0), [0, 2]);
}
