//! The refresher in an app whose broker is the test, which decides when and how queries are answered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use karafka_core::driver::{
    Action, Answer, Drained, Driver, Machine, Notice, ProducerBackend, Receipt, RequestId, TopicDescription,
};
use karafka_core::extension::Observe;
use karafka_core::prelude::*;
use karafka_core::{Commit, ErrorCode, Event, KafkaError, Now, PartitionStatistics, Phase, Source, Statistics};
use karafka_pro::Refresher;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Journal, Log};

use crate::support::*;

/// The end that librdkafka last saw. Nothing is committed, so it is the frozen lag too.
const FROZEN: u64 = 10;

fn partition(number: i32) -> TopicPartition {
    TopicPartition::new(TOPIC, number)
}

struct NoProducer;

impl ProducerBackend for NoProducer {
    fn send(&self, record: Record, _: Receipt) {
        panic!("nothing is produced here, and {record:?} was");
    }
}

/// How often a client's events are served.
const PULSE: Duration = Duration::from_millis(100);

/// A refresher that misses the pulses while it is told to wait.
struct Pulsed(Refresher, Arc<AtomicBool>);

impl Observe for Pulsed {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        if !(matches!(event, Event::EventsPolled { .. }) && self.1.load(SeqCst)) {
            self.0.observe(event, source);
        }
    }
}

/// Three partitions, refreshed every 10 s once they have been paused for the default 30 s.
struct Rig {
    machine: Machine,
    woken: Arc<AtomicBool>,
    refresher_waits: Arc<AtomicBool>,
    now: Instant,
    /// The unanswered queries for end offsets.
    queries: VecDeque<(RequestId, Vec<i32>)>,
    /// How many core has made itself.
    own_queries: usize,
    /// What the next drain brings.
    arrivals: Vec<Message>,
    calls: Calls,
    journal: Journal,
    reports: Log<Statistics>,
}

impl Rig {
    fn new() -> Self {
        let (calls, journal, reports, now) = (Calls::default(), Journal::default(), Log::default(), Instant::now());
        let log = reports.clone();
        let app = app(calls.taking(|_| 0)).observer(journal.clone()).on_event(move |event| {
            if let Event::Statistics { statistics, .. } = event {
                log.push((*statistics).clone());
            }
        });
        let refresher = Refresher::new(LagCompensation::every(10 * SECOND));
        let (observer, refresher_waits) = (refresher.clone(), Arc::new(AtomicBool::new(false)));
        let app = app.observer(Pulsed(observer, Arc::clone(&refresher_waits))).statistics_decorator(refresher);
        let woken = Arc::new(AtomicBool::new(false));
        let bell = Arc::clone(&woken);
        let driver = Driver::new(Arc::new(NoProducer), move || bell.store(true, SeqCst));
        let machine = driver.machines(app, Now::new(now, SystemTime::UNIX_EPOCH)).unwrap().remove(0);
        let mut rig = Self {
            machine,
            woken,
            refresher_waits,
            now,
            queries: VecDeque::new(),
            own_queries: 0,
            arrivals: Vec::new(),
            calls,
            journal,
            reports,
        };
        let topics = [(TOPIC.into(), Ok(Some(TopicDescription::new(None, 3))))].into();
        rig.notify(Notice::Described { cluster: None, topics });
        rig.notify(Notice::Assigned((0..3).map(partition).collect()));
        rig
    }

    fn notify(&mut self, notice: Notice) {
        self.machine.notify(notice, Now::new(self.now, SystemTime::UNIX_EPOCH));
        self.wait(0);
    }

    /// Lets so many seconds pass, and serves all but the refresher's queries for ends. Core's own
    /// come a pulse earlier, and are answered with the frozen figure.
    fn wait(&mut self, seconds: u32) {
        if seconds > 0 {
            self.now += SECOND * seconds - PULSE;
            self.refresher_waits.store(true, SeqCst);
            self.wait(0);
            self.refresher_waits.store(false, SeqCst);
            self.now += PULSE;
        }
        let at = |offset: u64| {
            move |partition| {
                (partition, Ok(Some(Commit::new(offset.cast_signed().into()).with_leader_epoch(Some(0.into())))))
            }
        };
        while let Some(action) = self.machine.poll(Now::new(self.now, SystemTime::UNIX_EPOCH)) {
            match action {
                Action::FindOffsets { request, targets, .. } if self.refresher_waits.load(SeqCst) => {
                    self.own_queries += 1;
                    let ends = targets.into_iter().map(|(partition, _)| partition).map(at(FROZEN));
                    self.notify(Notice::Answer { request, result: Ok(ends.collect()) });
                }
                Action::FindOffsets { request, targets, .. } => {
                    self.queries.push_back((request, targets.iter().map(|(at, _)| at.partition().get()).collect()));
                }
                Action::FindCommitted { request, partitions, .. } => {
                    self.notify(Notice::Answer { request, result: Ok(partitions.into_iter().map(at(0)).collect()) });
                }
                Action::Commit { request, commits, .. } => {
                    let stored = commits.into_iter().map(|(partition, _)| (partition, Ok(None))).collect();
                    self.notify(Notice::Answer { request, result: Ok(stored) });
                }
                Action::Drain { .. } => {
                    let mut drained = Drained::default();
                    drained.messages = std::mem::take(&mut self.arrivals);
                    self.machine.notify(Notice::Drained(drained), Now::new(self.now, SystemTime::UNIX_EPOCH));
                }
                _ => {}
            }
        }
        if self.woken.swap(false, SeqCst) {
            self.wait(0);
        }
    }

    fn pause(&mut self, numbers: &[i32]) {
        numbers.iter().for_each(|number| drop(self.machine.partition(partition(*number)).pause()));
        self.wait(0);
    }

    fn resume(&mut self, number: i32) {
        drop(self.machine.partition(partition(number)).resume());
        self.wait(0);
    }

    /// The partitions of each unanswered query.
    fn asked(&self) -> Vec<Vec<i32>> {
        self.queries.iter().map(|(_, partitions)| partitions.clone()).collect()
    }

    fn answer_with(&mut self, answer: impl FnOnce(Vec<i32>) -> Answer) {
        let (request, partitions) = self.queries.pop_front().expect("a query is waiting");
        self.notify(Notice::Answer { request, result: answer(partitions) });
    }

    fn answer(&mut self, end: i64) {
        let found = |number| (partition(number), Ok(Some(Commit::new(end.into()))));
        self.answer_with(|numbers| Ok(numbers.into_iter().map(found).collect()));
    }

    /// The lags that observers see, when librdkafka reports this end for every partition.
    fn lags_at(&mut self, live_end: u64) -> Vec<u64> {
        let figures = |number| {
            let mut figures = PartitionStatistics::new(partition(number));
            figures.set_end_offset(live_end.cast_signed().into());
            figures
        };
        self.notify(Notice::Statistics(Statistics::new("client", (0..3).map(figures).collect())));
        self.reports.all().pop().unwrap().partitions().iter().filter_map(PartitionStatistics::lag).collect()
    }

    fn lags(&mut self) -> Vec<u64> {
        self.lags_at(FROZEN)
    }
}

#[tokio::test]
async fn the_refreshers_answer_serves_the_status_too_and_puts_cores_own_query_off() {
    let mut rig = Rig::new();
    rig.pause(&[0, 1, 2]);
    rig.wait(30);
    rig.wait(4);
    rig.answer(100);
    let own_queries = rig.own_queries;
    rig.wait(4);
    assert_eq!(rig.own_queries, own_queries);
    assert_eq!(rig.machine.partitions().iter().map(|status| status.lag).collect::<Vec<_>>(), [Some(100); 3]);
}

#[tokio::test]
async fn old_unbroken_pauses_share_one_query_in_each_interval() {
    let mut rig = Rig::new();
    rig.pause(&[0, 1, 2]);
    rig.wait(20);
    rig.resume(1);
    rig.pause(&[1]);
    rig.wait(9);
    assert!(rig.asked().is_empty());
    rig.wait(1);
    assert_eq!(rig.asked(), [[0, 2]]);
    rig.answer(500);
    assert_eq!(rig.lags(), [500, FROZEN, 500]);
    assert_eq!(rig.machine.partitions()[0].lag, Some(500));

    rig.wait(9);
    assert!(rig.asked().is_empty());
    rig.wait(11);
    assert_eq!(rig.asked(), [[0, 1, 2]]);
}

#[tokio::test]
async fn an_unanswered_query_is_not_repeated_and_holds_up_no_running_partition() {
    let mut rig = Rig::new();
    rig.pause(&[0]);
    (0..10).for_each(|_| rig.wait(30));
    rig.arrivals = vec![Message::builder(partition(1), 0.into()).build()];
    rig.notify(Notice::Readable(partition(1)));
    karafka_tests::until("the running partition's message", || rig.calls.done() == [0]).await;
    assert_eq!(rig.asked(), [[0]]);
}

#[tokio::test]
async fn a_resume_ends_the_queries_and_keeps_the_value_until_the_live_one_overtakes_it() {
    let mut rig = Rig::new();
    rig.pause(&[0]);
    rig.wait(30);
    rig.answer(500);
    rig.resume(0);
    rig.wait(60);
    assert!(rig.asked().is_empty());
    assert_eq!([FROZEN, 499, 600].map(|live| rig.lags_at(live)[0]), [500, 500, 600]);
}

#[tokio::test]
async fn an_error_is_reported_keeps_the_last_value_and_is_tried_again_in_the_next_interval() {
    let (mut rig, timeout) = (Rig::new(), || KafkaError::new(ErrorCode::TIMED_OUT, "timed out"));
    rig.pause(&[0, 1]);
    rig.wait(30);
    rig.answer_with(|_| Ok(vec![(partition(0), Ok(Some(Commit::new(500.into())))), (partition(1), Err(timeout()))]));
    rig.wait(10);
    rig.answer_with(|_| Err(timeout()));
    assert_eq!(rig.lags(), [500, FROZEN, FROZEN]);
    let errors = rig.journal.errors(Refresher::ERROR);
    assert_eq!(Vec::from_iter(errors.iter().map(|error| error.partition().unwrap().partition())), [1, 0, 1]);
    assert_eq!(errors[0].kind().as_str(), "lag_compensation.refresher.error");

    assert!(rig.asked().is_empty());
    rig.wait(10);
    rig.answer(700);
    assert_eq!((rig.lags(), rig.machine.phase()), (vec![700, 700, FROZEN], Phase::Running));
}

#[tokio::test]
async fn a_revocation_drops_what_went_and_what_was_resumed_and_a_late_reply_is_discarded() {
    let mut rig = Rig::new();
    rig.pause(&[0, 1, 2]);
    rig.wait(30);
    rig.answer(500);
    rig.wait(10);
    rig.resume(1);
    rig.notify(Notice::Revoked { partitions: vec![partition(0)], lost: false });
    // It comes back and is paused again, all before the reply.
    rig.notify(Notice::Assigned(vec![partition(0)]));
    rig.pause(&[0]);
    rig.answer(700);
    assert_eq!(rig.lags(), [FROZEN, FROZEN, 700]);
    rig.wait(10);
    assert_eq!(rig.asked(), [[2]]);
}

#[tokio::test]
async fn a_late_error_for_a_lost_assignment_is_not_reported_and_nothing_more_is_asked() {
    let mut rig = Rig::new();
    rig.pause(&[0]);
    rig.wait(30);
    rig.notify(Notice::Revoked { partitions: (0..3).map(partition).collect(), lost: true });
    rig.answer_with(|_| Err(KafkaError::new(ErrorCode::TIMED_OUT, "timed out")));
    rig.wait(60);
    assert!(rig.asked().is_empty() && rig.journal.errors(Refresher::ERROR).is_empty());
}

#[tokio::test]
async fn it_does_nothing_once_the_app_is_quiet_or_stopping() {
    for wind_down in [Machine::quiet, Machine::stop] {
        let mut rig = Rig::new();
        rig.pause(&[0]);
        rig.wait(30);
        wind_down(&rig.machine);
        rig.wait(0);
        rig.answer_with(|_| Err(KafkaError::new(ErrorCode::TIMED_OUT, "timed out")));
        rig.wait(20);
        assert!(rig.asked().is_empty() && rig.journal.errors(Refresher::ERROR).is_empty());
    }
}

#[tokio::test]
async fn a_handlers_insights_have_the_true_lag() {
    let lags = Log::default();
    let handler = |lags: Log<Option<u64>>, _: Batch, ctx: Context| async move {
        lags.push(ctx.insights().and_then(|figures| figures.lag()));
        Ok(())
    };
    let compensation = LagCompensation::every(SECOND).pause_age(5 * SECOND);
    let app = app(Route::batch_with(TOPIC, lags.clone(), handler)).lag_compensation(compensation);
    let harness = Harness::builder(app).start().await.unwrap();
    harness.partition(0).pause().await.unwrap();
    harness.send_all(distinct(100)).await;
    harness.advance(5 * SECOND).await;
    harness.set_insights(0, |_| {}).await;
    harness.partition(0).resume().await.unwrap();
    harness.settle().await;
    assert_eq!(lags.all(), [Some(100)]);
}

#[tokio::test]
async fn subscription_groups_on_one_partition_do_not_mix() {
    let ends = Log::default();
    let (log, route) = (ends.clone(), |group| Calls::default().taking(|_| 0).consumer_group(group));
    let app = app(route("paused")).route(route("running")).on_event(move |event| {
        if let Event::Statistics { statistics, .. } = event {
            log.push(statistics.partitions()[0].end_offset().unwrap().get());
        }
    });
    let harness = Harness::builder(app.lag_compensation(LagCompensation::every(SECOND))).start().await.unwrap();
    harness.partition(0).pause().await.unwrap();
    harness.send_all(distinct(100)).await;
    harness.advance(30 * SECOND).await;
    harness.set_insights(0, |figures| figures.set_end_offset(10.into())).await;
    assert_eq!(ends.all(), [100, 10]);
}
