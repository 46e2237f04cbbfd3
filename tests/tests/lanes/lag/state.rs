//! What the refresher learns from a running app, what it keeps, and that the app never waits for it.

use std::sync::Arc;

use karafka_core::extension::{DecorateStatistics, Observe};
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Event, PauseReason, Source, Statistics};
use karafka_pro::Refresher;
use karafka_pro::prelude::*;
use karafka_testing::{ApiKey, EmbeddedBroker, Harness, Kafka, Proxy};
use karafka_tests::{Fixture, Log, Writer, until};
use rdkafka::producer::BaseRecord;

use crate::support::*;

/// What an observer sees of the first partition.
#[derive(Clone, Default)]
struct Seen {
    reasons: Log<PauseReason>,
    ends: Log<i64>,
    /// The client's name at each reset.
    resets: Log<Arc<str>>,
}

impl Observe for Seen {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        match event {
            Event::Paused { reason, .. } => self.reasons.push(*reason),
            Event::Statistics { statistics, .. } => {
                let end = statistics.partitions().first().and_then(|figures| figures.end_offset());
                end.into_iter().for_each(|end| self.ends.push(end.get()));
            }
            Event::Reset => self.resets.push(source.client_name()),
            _ => {}
        }
    }
}

const BACKLOG: i64 = 3000;

/// Runs a route that gets nowhere, with more messages waiting than its share of memory.
async fn backed_up(route: Route, seen: &Seen) -> Harness {
    let app = app(route.max_bytes(4096)).memory_budget(1 << 20).observer(seen.clone());
    let harness = Harness::builder(app.lag_compensation(LagCompensation::every(SECOND))).start().await.unwrap();
    harness.send_all((0..BACKLOG).map(|_| Record::to(TOPIC).payload(vec![0; 1000]))).await;
    harness
}

/// The end that observers see if librdkafka's is frozen at 10.
async fn shown_end(harness: &Harness, seen: &Seen) -> i64 {
    harness.set_insights(0, |figures| figures.set_end_offset(10.into())).await;
    seen.ends.all().pop().unwrap()
}

fn failing() -> Route {
    Route::each(TOPIC, |_: Message, _: Context| async { fail_if(true) }).backoff(Backoff::fixed(HOUR))
}

#[tokio::test]
async fn backoff_backpressure_and_a_filters_hold_are_pauses_that_it_refreshes() {
    let routes = [
        (failing(), PauseReason::Backoff),
        (Calls::default().taking(|_| 200), PauseReason::Backpressure),
        (Calls::default().taking(|_| 0).delay(HOUR), PauseReason::Filter),
    ];
    for (route, reason) in routes {
        let seen = Seen::default();
        let harness = backed_up(route, &seen).await;
        harness.advance(20 * SECOND).await;
        assert_eq!((seen.reasons.all().pop(), shown_end(&harness, &seen).await), (Some(reason), 10));
        harness.advance(15 * SECOND).await;
        assert_eq!(shown_end(&harness, &seen).await, BACKLOG, "{reason:?}");
    }
}

#[tokio::test]
async fn a_change_of_reason_does_not_restart_the_pauses_age() {
    let seen = Seen::default();
    let harness = backed_up(failing(), &seen).await;
    harness.advance(20 * SECOND).await;
    harness.partition(0).pause().await.unwrap();
    harness.advance(15 * SECOND).await;
    assert!(seen.reasons.all().ends_with(&[PauseReason::Backoff, PauseReason::User]), "{:?}", seen.reasons.all());
    assert_eq!(shown_end(&harness, &seen).await, BACKLOG);
}

#[tokio::test]
async fn it_asks_nothing_while_a_stop_waits_for_a_job() {
    let seen = Seen::default();
    let app = app(Calls::default().taking(|_| 15)).observer(seen.clone());
    let app = app.lag_compensation(LagCompensation::every(SECOND).pause_age(SECOND));
    let harness = Harness::builder(app).partitions(2).start().await.unwrap();
    let fill = || harness.send_all((0..50).map(|_| Record::to(TOPIC).partition(0)));
    harness.partition(0).pause().await.unwrap();
    harness.send(Record::to(TOPIC).partition(1)).await;
    fill().await;
    harness.advance(3 * SECOND).await;
    let meanwhile = async {
        harness.settle().await;
        fill().await;
        harness.advance(3 * SECOND).await;
        shown_end(&harness, &seen).await
    };
    let (stopped, end) = tokio::join!(harness.stop(), meanwhile);
    assert_eq!((stopped.is_ok(), end), (true, 50));
}

struct EndsAt500;

impl DecorateStatistics for EndsAt500 {
    fn decorate(&self, statistics: &mut Statistics, _: &Source) {
        statistics.partitions_mut().iter_mut().for_each(|figures| figures.set_end_offset(500.into()));
    }
}

/// The refresher's own answers reach the status directly too, so it takes another decorator to show this.
#[tokio::test]
async fn the_lag_behind_status_and_metrics_comes_from_decorated_statistics() {
    let harness = Harness::builder(app(failing()).statistics_decorator(EndsAt500)).start().await.unwrap();
    harness.send(Record::to(TOPIC)).await;
    harness.set_insights(0, |_| {}).await;
    assert_eq!(harness.status(0).unwrap().lag, Some(500));
}

/// A refresher that misses every pause.
struct Uninformed(Refresher);

impl Observe for Uninformed {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        if matches!(event, Event::Resumed { .. } | Event::EventsPolled { .. }) {
            self.0.observe(event, source);
        }
    }
}

#[tokio::test]
async fn the_resume_of_an_untracked_partition_leaves_no_state() {
    let refresher = Refresher::new(LagCompensation::every(SECOND));
    let (app, new) = (app(failing()).observer(Uninformed(refresher.clone())), format!("{refresher:?}"));
    let harness = Harness::builder(app).start().await.unwrap();
    harness.partition(0).pause().await.unwrap();
    harness.settle().await;
    harness.partition(0).resume().await.unwrap();
    harness.advance(SECOND).await;
    assert_eq!(format!("{refresher:?}"), new);
}

/// An app that pauses each partition at its first message, and the refresher that it runs.
fn pausing(app: AppBuilder, topic: &str, seen: &Seen) -> (AppBuilder, Refresher) {
    let route = Route::each(topic, |_, ctx: Context| async move { Ok(ctx.pause(HOUR)?) });
    let refresher = Refresher::new(LagCompensation::every(millis(50)).pause_age(millis(50)));
    let app = app.route(route.discovery_interval(millis(100))).statistics_interval(millis(50));
    (app.observer(refresher.clone()).statistics_decorator(refresher.clone()).observer(seen.clone()), refresher)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_listener_goes_on_while_a_query_is_unanswered() {
    let (broker, seen, polls) = (EmbeddedBroker::start().unwrap(), Seen::default(), Log::default());
    broker.create_topic(TOPIC, 1).unwrap();
    let writer = Writer::new(&broker.brokers(), &[]);
    writer.send(BaseRecord::to(TOPIC).payload(&b"1"[..]));
    writer.flush();
    let (proxy, log) = (Proxy::start(broker.brokers()).unwrap(), polls.clone());
    // An error ends a query, so polls in a row without one all came while the same query waited.
    let app = App::builder("lanes").brokers(proxy.brokers()).on_event(move |event| match event {
        Event::EventsPolled { .. } => log.push(true),
        Event::Error(error) if error.kind() == Refresher::ERROR => log.push(false),
        _ => {}
    });
    let running = start(pausing(app, TOPIC, &seen).0).await;
    until("the pause", || !seen.reasons.is_empty()).await;
    proxy.hold_responses_to(ApiKey::ListOffsets);
    until("a held query", || proxy.held_responses() > 0).await;
    let before = polls.len();
    until("five polls in a row", || polls.all()[before..].windows(5).any(|five| five == [true; 5])).await;
    proxy.heal();
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn nothing_is_kept_of_a_client_that_the_app_has_replaced() {
    let (fixture, seen) = (Fixture::new(1), Seen::default());
    fixture.fill(0, 1);
    let (app, refresher) = pausing(fixture.app(), &fixture.topic, &seen);
    let running = start(app).await;
    until("the pause", || !seen.reasons.is_empty()).await;
    let tracked = format!("{refresher:?}");

    fixture.kafka.delete_topic(&fixture.topic).unwrap();
    fixture.kafka.create_topic(&fixture.topic, 1).unwrap();
    until("the client to be replaced", || !seen.resets.is_empty()).await;
    let name = format!("{:?}", seen.resets.all()[0]);
    assert!(tracked.contains(&name), "{name} is not in {tracked}");
    assert!(!format!("{refresher:?}").contains(&name), "{refresher:?}");
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn its_queries_have_the_clients_credentials() {
    let kafka = Kafka::builder().sasl_user("ann", "only-for-this-test").start().unwrap();
    let (fixture, seen) = (Fixture::on(Arc::new(kafka), 1), Seen::default());
    fixture.fill(0, 1);
    let app = fixture.app().brokers(fixture.kafka.sasl_brokers().unwrap()).kafka("security.protocol", "SASL_PLAINTEXT");
    let app = app.kafka("sasl.mechanism", "SCRAM-SHA-256").kafka("sasl.username", "ann");
    let running = start(pausing(app.kafka("sasl.password", "only-for-this-test"), &fixture.topic, &seen).0).await;
    until("the pause", || !seen.reasons.is_empty()).await;
    // A fetch that was in flight at the pause can bring the first of these ends, but not the second.
    for end in [11, 21] {
        fixture.fill(0, 10);
        until("the new end", || seen.ends.all().contains(&end)).await;
    }
    running.stop().await.unwrap();
}
