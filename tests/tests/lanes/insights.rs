//! What a running app's handlers read through `Context::insights`, and for how long.

use std::time::Duration;

use karafka_core::extension::{DecorateStatistics, Observe};
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Client, Event, Source, Statistics};
use karafka_pro::prelude::*;
use karafka_testing::{EmbeddedBroker, Harness};
use karafka_tests::{Gate, Log, TIMEOUT, Writer, until};
use rdkafka::producer::BaseRecord;

use crate::support::*;

const LIFETIME: Duration = Duration::from_secs(5 * 60);

/// A route that keeps the context of each call, as a job that never ends would.
fn keeping(topic: &str, contexts: &Log<Context>) -> Route {
    Route::each_with(topic, contexts.clone(), |contexts, _: Message, ctx: Context| async move {
        contexts.push(ctx);
        Ok(())
    })
}

/// The end offset that each context's insights have now.
fn ends(contexts: &Log<Context>) -> Vec<Option<i64>> {
    contexts.pick(|ctx| Some(ctx.insights().map(|figures| figures.end_offset().unwrap().get())))
}

/// Has handled one message of each partition, in their order.
async fn started(app: AppBuilder, partitions: u16) -> Harness {
    let harness = Harness::builder(app).partitions(partitions).start().await.unwrap();
    for partition in 0..partitions {
        harness.send(Record::to(TOPIC).partition(i32::from(partition))).await;
    }
    harness
}

async fn report_end(harness: &Harness, end: i64) {
    harness.set_insights(0, |figures| figures.set_end_offset(end.into())).await;
}

#[tokio::test]
async fn each_partition_reads_its_own_and_none_before_the_first_report() {
    let contexts = Log::default();
    let harness = started(app(keeping(TOPIC, &contexts)), 2).await;
    assert_eq!(ends(&contexts), [None, None]);
    report_end(&harness, 70).await;
    assert_eq!(ends(&contexts), [Some(70), Some(1)]);
}

#[tokio::test]
async fn two_apps_with_the_same_group_and_topic_do_not_mix() {
    let (one, other) = (Log::default(), Log::default());
    let first = started(app(keeping(TOPIC, &one)), 1).await;
    let second = started(app(keeping(TOPIC, &other)), 1).await;
    report_end(&first, 70).await;
    assert_eq!((ends(&one), ends(&other)), (vec![Some(70)], vec![None]));
    report_end(&second, 80).await;
    assert_eq!((ends(&one), ends(&other)), (vec![Some(70)], vec![Some(80)]));
}

#[tokio::test]
async fn groups_do_not_mix_on_one_topic_or_where_their_joined_names_are_equal() {
    let routes = [("a_b", "c"), ("a", "b_c"), ("a", "c")].map(|(group, topic)| (group, topic, Log::default()));
    let app = routes.iter().fold(App::builder("shop"), |app, (group, topic, contexts)| {
        app.route(keeping(topic, contexts).consumer_group(*group))
    });
    let harness = Harness::builder(app).start().await.unwrap();
    harness.send_all([Record::to("c"), Record::to("b_c"), Record::to("b_c")]).await;
    let mut ends_of_c = [70, 80].into_iter();
    harness.set_insights(("c", 0), |figures| figures.set_end_offset(ends_of_c.next().unwrap().into())).await;
    let seen = routes.map(|(.., contexts)| ends(&contexts)[0]);
    assert_eq!(seen, [Some(70), Some(2), Some(80)]);
}

#[tokio::test]
async fn a_paused_partition_is_kept_up_to_date() {
    let contexts = Log::default();
    let harness = started(app(keeping(TOPIC, &contexts)), 1).await;
    harness.partition(0).pause().await.unwrap();
    for end in [70, 80] {
        harness.advance(LIFETIME - SECOND).await;
        report_end(&harness, end).await;
        assert_eq!(ends(&contexts), [Some(end)]);
    }
}

#[tokio::test]
async fn a_topic_that_a_pattern_finds_later_is_kept_up_to_date() {
    let contexts = Log::default();
    let harness = Harness::new(keeping("events", &contexts).matching(TOPIC)).await;
    harness.create_topic(TOPIC).await;
    harness.send(Record::to(TOPIC)).await;
    report_end(&harness, 70).await;
    assert_eq!(ends(&contexts), [Some(70)]);
}

#[tokio::test]
async fn an_entry_outlives_a_revocation_until_five_minutes_after_its_last_update() {
    let contexts = Log::default();
    let harness = started(app(keeping(TOPIC, &contexts)), 2).await;
    report_end(&harness, 60).await;
    harness.advance(LIFETIME / 2).await;
    report_end(&harness, 70).await;
    harness.revoke(0).await;
    harness.advance(LIFETIME - SECOND).await;
    report_end(&harness, 80).await;
    assert_eq!(ends(&contexts), [Some(70), Some(1)]);
    harness.advance(2 * SECOND).await;
    assert_eq!(ends(&contexts), [None, Some(1)]);
}

/// A topic with a message in each of its two partitions.
fn broker() -> EmbeddedBroker {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic(TOPIC, 2).unwrap();
    let writer = Writer::new(&broker.brokers(), &[]);
    (0..2).for_each(|partition| writer.send(BaseRecord::to(TOPIC).partition(partition).payload(&b"1"[..])));
    writer.flush();
    broker
}

/// Records the partitions of each report that lists any.
struct Listing(Log<Vec<i32>>);

impl Observe for Listing {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        if let Event::Statistics { statistics, .. } = event
            && !statistics.partitions().is_empty()
        {
            self.0.push(statistics.partitions().iter().map(|it| it.partition().partition().get()).collect());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_tracker_is_given_neither_librdkafkas_placeholder_nor_an_unassigned_partition() {
    let (broker, contexts, reports) = (broker(), Log::default(), Log::default());
    let app = app(keeping(TOPIC, &contexts).assign([1])).brokers(broker.brokers());
    let running = start(app.statistics_interval(millis(20)).observer(Listing(reports.clone()))).await;
    let has_the_end = |ctx: &Context| ctx.insights()?.end_offset();
    until("insights", || !contexts.pick(has_the_end).is_empty() && !reports.is_empty()).await;
    running.stop().await.unwrap();
    assert!(reports.all().iter().all(|partitions| *partitions == [1]), "{:?}", reports.all());
}

#[test]
fn a_clients_statistics_leave_out_the_placeholder_and_another_members_partition() {
    let (broker, reports) = (broker(), [Log::default(), Log::default()]);
    let members = reports.clone().map(|reports| {
        let client = Client::builder("audit").brokers(broker.brokers()).topic(TOPIC).max_wait_time(millis(20));
        let client = client.kafka("group.protocol", "consumer").kafka("statistics.interval.ms", 20);
        client.observer(Listing(reports)).build().unwrap()
    });
    let poll_until = |what: &str, holds: &dyn Fn() -> bool| {
        let deadline = std::time::Instant::now() + TIMEOUT;
        while !holds() {
            assert!(std::time::Instant::now() < deadline, "waited in vain for {what}");
            members.iter().for_each(|member| _ = member.batch_poll(|| false).unwrap());
        }
    };
    poll_until("a partition each", &|| members.iter().all(|member| member.assignment().len() == 1));
    // librdkafka marks every partition whose commit is looked up as desired, just as it does an assigned one.
    let both = [0, 1].map(|number| TopicPartition::new(TOPIC, number));
    members.iter().for_each(|member| _ = member.committed(Some(&both)).unwrap());
    let before = reports.each_ref().map(Log::len);
    poll_until("later reports", &|| reports.iter().zip(before).all(|(reports, before)| reports.len() > before + 10));
    assert_eq!(sorted(reports.iter().filter_map(|reports| reports.all().pop()).collect()), [[0], [1]]);
}

/// Once `armed` is open, it holds the listener in the middle of a report until `release` is.
#[derive(Clone, Default)]
struct Blocking {
    armed: Gate,
    release: Gate,
}

impl DecorateStatistics for Blocking {
    fn decorate(&self, _: &mut Statistics, _: &Source) {
        if self.armed.is_open() {
            self.release.pass_blocking();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_does_not_wait_for_a_report_that_is_being_processed() {
    let (broker, contexts, blocking) = (broker(), Log::default(), Blocking::default());
    let app = app(keeping(TOPIC, &contexts).assign([0])).brokers(broker.brokers());
    let running = start(app.statistics_interval(millis(20)).statistics_decorator(blocking.clone())).await;
    until("insights", || !contexts.pick(Context::insights).is_empty()).await;
    blocking.armed.open();
    until("the listener to block", || blocking.release.waiting() == 1).await;
    let read = tokio::task::spawn_blocking(move || contexts.pick(Context::insights).len());
    let found = tokio::time::timeout(TIMEOUT, read).await;
    blocking.release.open();
    assert_eq!(found.expect("the reader waits for the listener").unwrap(), 1);
    running.stop().await.unwrap();
}
