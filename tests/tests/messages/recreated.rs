//! Topics that are deleted and recreated, whose offsets then mean something else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use karafka_core::extension::Observe;
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind, Event, RunError, Running, Source};
use karafka_pro::prelude::*;
use karafka_testing::Kafka;
use karafka_tests::{Entry, Fixture, Gate, Journal, Log, until, until_eq};

use crate::support::*;

const OLD: usize = 1000;
const OFTEN: Duration = Duration::from_millis(200);
const NEVER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
enum Way {
    Cooperative,
    Eager,
    Kip848,
    Direct,
}

/// An app that has committed the old topic's end.
struct Reader {
    running: Running,
    journal: Journal,
    /// The offsets handled of the new topic.
    new: Log<i64>,
    freeze: Arc<AtomicBool>,
    thaw: Gate,
}

impl Reader {
    async fn start(fixture: &Fixture, way: Way, adjust: impl FnOnce(Route) -> Route) -> Self {
        Self::beside(fixture, way, adjust, |app| app).await
    }

    async fn beside(
        fixture: &Fixture,
        way: Way,
        adjust: impl FnOnce(Route) -> Route,
        others: impl FnOnce(AppBuilder) -> AppBuilder,
    ) -> Self {
        let (new, freeze, thaw) = (Log::default(), Arc::new(AtomicBool::new(false)), Gate::default());
        let route = Route::each_with(&fixture.topic, new.clone(), |new, message: Message, _| async move {
            if message.text()? == "new" {
                new.push(message.offset().get());
            }
            Ok(())
        });
        let (app, route) = match way {
            Way::Cooperative => (fixture.app(), route),
            Way::Eager => (fixture.app().consumer_kafka("partition.assignment.strategy", "range"), route),
            Way::Kip848 => (fixture.app_of_kip_848(), route),
            Way::Direct => (fixture.app(), route.assign_all()),
        };
        let (frozen, gate) = (Arc::clone(&freeze), thaw.clone());
        let app = others(app).on_event(move |_| _ = frozen.load(SeqCst).then(|| gate.pass_blocking()));
        let (running, journal) = start(app, adjust(route.discovery_interval(OFTEN))).await;
        fixture.caught_up().await;
        Self { running, journal, new, freeze, thaw }
    }

    /// Replaces the topic while the listener stands still, so that it never sees it missing.
    async fn misses_the_change(&self, fixture: &Fixture, count: usize) {
        self.freeze.store(true, SeqCst);
        until("the listener to stand still", || self.thaw.waiting() == 1).await;
        fixture.kafka.delete_topic(&fixture.topic).unwrap();
        recreate(fixture, count);
        self.thaw.open();
    }

    /// What it read of the new topic before it knew may come twice.
    async fn reads_all(self, fixture: &Fixture, count: usize) -> Journal {
        until("the new topic from its start", || self.new.all().ends_with(&all(0..count as i64))).await;
        fixture.caught_up().await;
        self.running.stop().await.unwrap();
        self.journal
    }
}

fn with_old_messages(fixture: Fixture) -> Fixture {
    fixture.fill(0, OLD);
    fixture
}

fn recreate(fixture: &Fixture, count: usize) {
    fixture.kafka.create_topic(&fixture.topic, 1).unwrap();
    fixture.write(&fixture.topic, std::iter::repeat_n((0, "key", "new"), count));
}

async fn is_read_from_its_start_and_reported(way: Way, count: usize) {
    let fixture = with_old_messages(Fixture::new(1));
    let reader = Reader::start(&fixture, way, |route| route).await;
    reader.misses_the_change(&fixture, count).await;
    let journal = reader.reads_all(&fixture, count).await;
    // The group may notice first, and take the partition away.
    let says_so = |text: &String| {
        ["recreated", "recreated", "is deleted", "not available"].iter().any(|words| text.contains(words))
    };
    assert!(complaints(&journal).iter().any(says_so), "{:?}", complaints(&journal));
}

macro_rules! under {
    ($module:ident, $way:expr) => {
        mod $module {
            use super::*;

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs Java; run tests/run"]
            async fn a_longer_or_a_shorter_topic_is_read_from_its_start_and_reported() {
                tokio::join!(
                    is_read_from_its_start_and_reported($way, 2 * OLD),
                    is_read_from_its_start_and_reported($way, 10)
                );
            }
        }
    };
}

under!(cooperative, Way::Cooperative);
under!(eager, Way::Eager);
under!(kip_848, Way::Kip848);
under!(direct, Way::Direct);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_topic_that_stays_deleted_for_a_while_is_named_and_the_others_repeat_nothing() {
    for way in [Way::Cooperative, Way::Eager, Way::Kip848] {
        let fixture = with_old_messages(Fixture::new(1));
        let other = fixture.another_topic("other", 1);
        let (route, handled) = accepting(&other);
        let reader = Reader::beside(&fixture, way, |route| route, |app| app.route(route)).await;
        let more = async |total| {
            fixture.write(&other, std::iter::repeat_n((0, "key", "value"), 10));
            until_eq("the other topic's messages", total, || handled.len()).await;
        };
        more(10).await;
        fixture.kafka.delete_topic(&fixture.topic).unwrap();
        error_with(&reader.journal, ErrorKind::CLIENT, &[&fixture.topic]).await;
        more(20).await;
        recreate(&fixture, 2 * OLD);
        until("a message of the new topic", || !reader.new.is_empty()).await;
        more(30).await;
        reader.reads_all(&fixture, 2 * OLD).await;
        assert_eq!(handled.all(), all(0..30));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_group_that_was_stopped_meanwhile_has_lost_its_commit_and_reads_all() {
    for count in [2 * OLD, 10] {
        let fixture = with_old_messages(Fixture::new(1));
        consume_all(&fixture, accepting(&fixture.topic).0).await;
        fixture.kafka.delete_topic(&fixture.topic).unwrap();
        recreate(&fixture, count);
        assert_eq!(fixture.committed(0), None);
        let (route, handled) = accepting(&fixture.topic);
        consume_all(&fixture, route).await;
        assert_eq!(handled.all(), all(0..count as i64));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stop_before_the_next_look_takes_back_the_commit_that_would_skip() {
    let fixture = with_old_messages(Fixture::new(1));
    let reader = Reader::start(&fixture, Way::Direct, |route| route.discovery_interval(NEVER)).await;
    // A paused partition can't find its offset out of range while the new topic fills.
    let partition = reader.running.handle().partition(&fixture.topic, 0);
    partition.pause().await.unwrap();
    until("the pause", || !reader.journal.pick(|entry| matches!(entry, Entry::Paused(..)).then_some(())).is_empty())
        .await;
    reader.misses_the_change(&fixture, 2 * OLD).await;
    partition.resume().await.unwrap();
    fixture.caught_up().await;
    assert_eq!(reader.new.all(), all(OLD as i64..2 * OLD as i64));

    reader.running.stop().await.unwrap();
    assert_eq!(fixture.committed(0), Some(0));
    assert_says(&reader.journal.errors(ErrorKind::OUT_OF_RANGE)[0], &[&fixture.topic, "recreated", "from 0"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_stop_policy_stops_for_a_longer_topic_too() {
    // A refresh that is under way as the listener stops may find the topic missing, which is another case.
    for _ in 0..3 {
        let fixture = with_old_messages(Fixture::new(1));
        let reader = Reader::start(&fixture, Way::Direct, |route| route.out_of_range(OutOfRange::Stop)).await;
        reader.misses_the_change(&fixture, 2 * OLD).await;
        let saw_it_missing = || complaints(&reader.journal).iter().any(|text| text.contains("it was not found"));
        let ended = tokio::select! {
            ended = outcome(&reader.running) => ended,
            () = until("the topic to be missed", saw_it_missing) => continue,
        };
        let Err(RunError::Fatal(why)) = ended else { panic!("expected a fatal error") };
        assert_says(why, &[&fixture.topic, "recreated"]);
        return assert_eq!(fixture.committed(0), Some(0));
    }
    panic!("it saw the topic missing each time");
}

/// A broker's restart raises its partitions' leader epochs, and a new topic's begin again at 0.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_topic_whose_leader_had_changed_does_not_stall() {
    let fixture = with_old_messages(Fixture::on(Arc::new(Kafka::start().unwrap()), 1));
    fixture.kafka.restart_broker(0).unwrap();
    let reader = Reader::start(&fixture, Way::Cooperative, |route| route).await;
    reader.misses_the_change(&fixture, 2 * OLD).await;
    reader.reads_all(&fixture, 2 * OLD).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_new_topic_that_a_rebalance_brings_to_light_costs_no_other_partition() {
    let fixture = with_old_messages(Fixture::new(1));
    let other = fixture.another_topic("other", 4);
    let (route, handled) = accepting(&other);
    let route = route.discovery_interval(NEVER);
    let never = |route: Route| route.discovery_interval(NEVER);
    let reader = Reader::beside(&fixture, Way::Cooperative, never, |app| app.route(route.clone())).await;
    reader.running.handle().partition(&fixture.topic, 0).pause().await.unwrap();
    until("the pause", || reader.journal.all().iter().any(|entry| matches!(entry, Entry::Paused(..)))).await;
    reader.misses_the_change(&fixture, 2 * OLD).await;

    let (guest, _) = start(fixture.app(), route).await;
    until("the client to be replaced", || {
        // Work that isn't committed keeps the partitions from going at once.
        fixture.write(&other, (0..4).map(|partition| (partition, "key", "value")));
        let errors = complaints(&reader.journal);
        assert!(!errors.iter().any(|text| text.contains("during a rebalance")), "{errors:?}");
        !reader.new.is_empty() && !handled.is_empty()
    })
    .await;
    guest.stop().await.unwrap();
    let journal = reader.reads_all(&fixture, 2 * OLD).await;
    let is_lost =
        |entry: &Entry| matches!(entry, Entry::Revoked { partition, lost: true } if *partition.topic() == *other);
    assert!(!handled.is_empty() && !journal.all().iter().any(is_lost), "{:?}", journal.all());
}

/// As after a process that was killed before it noticed.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_next_owner_knows_a_commit_of_the_old_topic_and_reads_the_new_one_from_its_start() {
    let fixture = with_old_messages(Fixture::new(1));
    consume_all(&fixture, accepting(&fixture.topic).0).await;
    let old = fixture.kafka.committed_with_metadata(&fixture.group, &fixture.topic, 0).unwrap().unwrap();
    fixture.kafka.delete_topic(&fixture.topic).unwrap();
    recreate(&fixture, 2 * OLD);
    let ways: [fn(Route) -> Route; 4] = [
        |route| route,
        |route| route.initial_offset(InitialOffset::Latest).assign_all(),
        |route| route.start_from(async |_| Ok(None)),
        |route| route.transactional("recreated"),
    ];
    for way in ways {
        fixture.kafka.commit(&fixture.group, &fixture.topic, 0, old.offset, &old.metadata).unwrap();
        let (route, handled) = accepting(&fixture.topic);
        let journal = consume_all(&fixture, way(route)).await;
        assert_eq!(handled.all(), all(0..2 * OLD as i64));
        assert_says(&journal.errors(ErrorKind::OUT_OF_RANGE)[0], &["recreated"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn observers_hear_of_the_new_client_and_its_name() {
    /// At each reset the source's name, and at each report that and the one in the statistics.
    #[derive(Clone, Default)]
    struct Names(Log<(String, Option<String>)>);

    impl Observe for Names {
        fn observe(&self, event: &Event<'_>, source: &Source) {
            let reported = match event {
                Event::Reset => None,
                Event::Statistics { statistics, .. } => Some(statistics.client_name().to_owned()),
                _ => return,
            };
            self.0.push((source.client_name().to_string(), reported));
        }
    }

    let (fixture, names) = (with_old_messages(Fixture::new(1)), Names::default());
    let watched = |app: AppBuilder| app.observer(names.clone()).statistics_interval(OFTEN);
    let reader = Reader::beside(&fixture, Way::Cooperative, |route| route, watched).await;
    until("the first client's report", || !names.0.is_empty()).await;
    reader.misses_the_change(&fixture, 10).await;
    let first = names.0.all().remove(0).0;
    until("another client's report", || names.0.all().pop().unwrap().1.is_some_and(|name| name != first)).await;
    reader.reads_all(&fixture, 10).await;
    let mut seen = names.0.all();
    seen.dedup();
    let second = seen.last().unwrap().1.clone().unwrap();
    assert_eq!(seen, [(first.clone(), Some(first.clone())), (first, None), (second.clone(), Some(second))]);
}
