//! Patterns on real Kafka, under each group protocol.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind};
use karafka_pro::prelude::*;
use karafka_tests::{Entry, Fixture, Gate, Journal, Log, until, until_eq};

use super::noting;
use crate::support::{HOUR, millis, ready, sorted, start};

const OFTEN: Duration = millis(200);

#[derive(Clone, Copy)]
enum Protocol {
    Cooperative,
    Eager,
    Kip848,
}

/// The pattern is for the topics that [`Fixture::another_topic`] makes.
fn app(fixture: &Fixture, protocol: Protocol, route: Route, journal: &Journal) -> AppBuilder {
    let app = match protocol {
        Protocol::Cooperative => fixture.app(),
        Protocol::Eager => fixture.app().consumer_kafka("partition.assignment.strategy", "range"),
        Protocol::Kip848 => fixture.app_of_kip_848(),
    };
    app.route(route.matching(format!(r"{}\..+", fixture.topic))).observer(journal.clone())
}

fn write(fixture: &Fixture, topic: &str, values: &str) {
    fixture.write(topic, values.split_whitespace().map(|value| (0, "key", value)));
}

fn values(seen: &Log<String>) -> Vec<String> {
    seen.pick(|line| line.rsplit(' ').next().map(str::to_owned))
}

fn errors(journal: &Journal) -> Vec<String> {
    journal.pick(|entry| if let Entry::Error(error) = entry { Some(error.to_string()) } else { None })
}

async fn committed(fixture: &Fixture, topic: &str, offset: i64) {
    until_eq("the commit", Some(offset), || fixture.kafka.committed(&fixture.group, topic, 0).unwrap()).await;
}

async fn a_topic_is_found_dropped_and_found_again(protocol: Protocol) {
    let (fixture, journal, seen) = (Fixture::new(1), Journal::default(), Log::default());
    let queue = fixture.another_topic("dlq", 1);
    let route = noting("events", &seen).discovery_interval(OFTEN).dead_letter_queue(DeadLetterQueue::new(&queue));
    let running = start(app(&fixture, protocol, route, &journal)).await;
    ready(&running.handle()).await;
    assert_eq!(errors(&journal), [""; 0]);

    let topic = fixture.another_topic("a", 2);
    write(&fixture, &topic, "1 bad");
    committed(&fixture, &topic, 2).await;
    running.handle().partition(&topic, 1).pause().await.unwrap();

    fixture.kafka.delete_topic(&topic).unwrap();
    until_eq("the assignment", Vec::new(), || journal.assignment()).await;
    ready(&running.handle()).await;
    assert_eq!(running.handle().status().await.partitions, []);

    fixture.another_topic("a", 2);
    fixture.write(&topic, [(0, "key", "2"), (0, "key", "3"), (0, "key", "4"), (1, "key", "5")]);
    committed(&fixture, &topic, 3).await;
    until_eq("the values", "1 2 3 4 5 bad".to_owned(), || sorted(values(&seen)).join(" ")).await;
    running.stop().await.unwrap();
    assert_eq!(fixture.kafka.end_offset(&queue, 0).unwrap(), 1);
    for kind in [ErrorKind::CLIENT, ErrorKind::COMMIT, ErrorKind::OUT_OF_RANGE] {
        assert!(journal.errors(kind).is_empty(), "{:?}", errors(&journal));
    }
}

/// The new topic is longer than the old, so that no offset is out of range.
async fn a_topic_that_is_replaced_unseen_is_read_from_its_start(protocol: Protocol) {
    let (fixture, journal, seen) = (Fixture::new(1), Journal::default(), Log::default());
    let (topic, gate, freeze) = (fixture.another_topic("a", 1), Gate::default(), Arc::new(AtomicBool::new(false)));
    let (held, frozen) = (gate.clone(), Arc::clone(&freeze));
    let app = app(&fixture, protocol, noting("events", &seen).discovery_interval(OFTEN), &journal);
    let running = start(app.on_event(move |_| _ = frozen.load(SeqCst).then(|| held.pass_blocking()))).await;
    write(&fixture, &topic, "a b");
    committed(&fixture, &topic, 2).await;

    freeze.store(true, SeqCst);
    until("the listener stands still", || gate.waiting() == 1).await;
    fixture.kafka.delete_topic(&topic).unwrap();
    fixture.another_topic("a", 1);
    write(&fixture, &topic, "c d e f g");
    gate.open();

    until("the new topic is read in full", || values(&seen).concat().ends_with("cdefg")).await;
    committed(&fixture, &topic, 5).await;
    running.stop().await.unwrap();
}

/// With a long `interval`, librdkafka or the group notices the deletion first.
async fn a_deletion_leaves_other_topics_alone(protocol: Protocol, interval: Duration) {
    let (fixture, journal, gate, calls) = (Fixture::new(1), Journal::default(), Gate::default(), Log::default());
    let [kept, gone] = ["kept", "gone"].map(|suffix| fixture.another_topic(suffix, 1));
    let state = (gate.clone(), calls.clone());
    let route = Route::each_with("events", state, |(gate, calls), message: Message, _: Context| async move {
        calls.push(message.topic().to_string());
        if message.text()? == "slow" {
            gate.pass().await;
        }
        Ok(())
    });
    let route = route.discovery_interval(interval).kafka("topic.metadata.refresh.interval.ms", 300);
    // Each has work that is done and not committed, which a revocation would wait to commit.
    let app = app(&fixture, protocol, route, &journal).commit_interval(HOUR).revoke_timeout(HOUR);
    let running = start(app.shutdown_timeout(HOUR)).await;
    [&kept, &gone].into_iter().for_each(|topic| write(&fixture, topic, "quick slow"));
    until_eq("the jobs that wait", 2, || gate.waiting()).await;

    fixture.kafka.delete_topic(&gone).unwrap();
    until_eq("the assignment", vec![TopicPartition::new(&kept, 0)], || journal.assignment()).await;
    until_eq("the jobs that wait", 1, || gate.waiting()).await;
    gate.open();
    // A second member gets its own topic only if the group has got through the rebalance.
    let (later, newcomer) = (fixture.another_topic("later", 1), Journal::default());
    let second = start(self::app(&fixture, protocol, noting("events", &Log::default()), &newcomer)).await;
    until("the new topic is assigned", || {
        [journal.assignment(), newcomer.assignment()].concat().contains(&TopicPartition::new(&later, 0))
    })
    .await;
    ready(&running.handle()).await;
    running.stop().await.unwrap();
    second.stop().await.unwrap();

    let lost = journal.pick(|entry| match entry {
        Entry::Revoked { partition, lost: true } => Some(partition.topic().to_string()),
        _ => None,
    });
    assert_eq!((lost, calls.pick(|topic| (*topic == kept).then_some(())).len()), (vec![gone], 2));
    assert!(journal.errors(ErrorKind::CLIENT).is_empty(), "{:?}", errors(&journal));
}

async fn members_that_disagree_leave_no_partition_unread(protocol: Protocol) {
    let (fixture, seen) = (Fixture::new(1), Log::default());
    let (old, journals) = (fixture.another_topic("old", 4), [Journal::default(), Journal::default()]);
    let member =
        |interval, journal| app(&fixture, protocol, noting("events", &seen).discovery_interval(interval), journal);
    // It leads a classic group, and never learns of the new topic.
    let unaware = start(member(HOUR, &journals[0])).await;
    until_eq("its partitions", 4, || journals[0].assignment().len()).await;
    let aware = start(member(OFTEN, &journals[1])).await;
    until_eq("their partitions", [2, 2], || journals.each_ref().map(|journal| journal.assignment().len())).await;

    let new = fixture.another_topic("new", 4);
    for topic in [&old, &new] {
        fixture.write(topic, (0..4).map(|partition| (partition, "key", "x")));
        let commits = || fixture.kafka.committed_offsets(&fixture.group, topic).unwrap().into_values().collect();
        until_eq("the commits", vec![1; 4], commits).await;
    }
    fixture.kafka.delete_topic(&old).unwrap();
    until_eq("their partitions", [0, 4], || journals.each_ref().map(|journal| journal.assignment().len())).await;
    for running in [unaware, aware] {
        ready(&running.handle()).await;
        running.stop().await.unwrap();
    }
}

macro_rules! under {
    ($module:ident, $protocol:expr) => {
        mod $module {
            use super::{HOUR, OFTEN, Protocol};

            #[tokio::test]
            #[ignore = "needs Java; run tests/run"]
            async fn a_topic_is_found_dropped_and_found_again() {
                super::a_topic_is_found_dropped_and_found_again($protocol).await;
            }

            #[tokio::test]
            #[ignore = "needs Java; run tests/run"]
            async fn a_topic_that_is_replaced_unseen_is_read_from_its_start() {
                super::a_topic_that_is_replaced_unseen_is_read_from_its_start($protocol).await;
            }

            #[tokio::test]
            #[ignore = "needs Java; run tests/run"]
            async fn a_deletion_leaves_other_topics_alone_whoever_notices_it() {
                super::a_deletion_leaves_other_topics_alone($protocol, OFTEN).await;
                super::a_deletion_leaves_other_topics_alone($protocol, HOUR).await;
            }

            #[tokio::test]
            #[ignore = "needs Java; run tests/run"]
            async fn members_that_disagree_leave_no_partition_unread() {
                super::members_that_disagree_leave_no_partition_unread($protocol).await;
            }
        }
    };
}

under!(cooperative, Protocol::Cooperative);
under!(eager, Protocol::Eager);
under!(kip_848, Protocol::Kip848);

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn the_first_call_for_a_new_topic_has_insights_and_a_named_topic_keeps_its_route() {
    let (fixture, journal, seen, insights) = (Fixture::new(1), Journal::default(), Log::default(), Log::default());
    let route = Route::each_with("events", insights.clone(), |insights, message: Message, ctx: Context| async move {
        insights.push((message.topic().to_string(), ctx.insights().and_then(|figures| figures.lag()).is_some()));
        Ok(())
    });
    let named = fixture.another_topic("named", 1);
    let own = Route::each_with(&named, seen.clone(), |seen, message: Message, _: Context| async move {
        seen.push(message.offset());
        Ok(())
    });
    let app = app(&fixture, Protocol::Cooperative, route.discovery_interval(OFTEN), &journal);
    let running = start(app.route(own).statistics_interval(HOUR)).await;
    write(&fixture, &named, "1");
    committed(&fixture, &named, 1).await;

    let topic = fixture.another_topic("new", 1);
    write(&fixture, &topic, "1");
    committed(&fixture, &topic, 1).await;
    running.stop().await.unwrap();
    assert_eq!((insights.all(), seen.len()), (vec![(topic, true)], 1));
}
