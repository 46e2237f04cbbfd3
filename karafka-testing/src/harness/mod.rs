//! Runs a user's routes without a broker, on virtual time.

mod builder;
mod readings;
mod topics;
mod transactions;
mod which;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use karafka_core::{
    App, AppBuilder, BuildError, ErrorEvent, Message, Offset, PartitionHandle, PartitionStatistics, Producer, Record,
    Route, RunError, Topic, TopicPartition,
};
use parking_lot::Mutex;

pub use builder::HarnessBuilder;
pub use which::WhichPartition;

use crate::history::Guarantee;
use crate::simulated_cluster::{Recorder, Running, Witness};

/// The step of tokio's clock. It moves on only when every task is waiting.
const TICK: Duration = Duration::from_millis(1);
/// An idle app renews its commits and looks at its topics every few seconds. An advance of this length or more lets it
/// do that only so many times.
const LONG_ADVANCE: Duration = Duration::from_secs(600);
const UPKEEPS: u32 = 8;

/// Runs real routes on the production state machine, with no broker and on virtual time.
///
/// Each `async` method lets everything happen that can without time passing. That takes 2 ms on the virtual clock, and
/// ends with a commit unless the harness was built with [`commit_on_interval`](HarnessBuilder::commit_on_interval).
/// [`advance`](Self::advance) moves the clock further. Use the harness in a plain `#[tokio::test]`.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::prelude::*;
/// use karafka_testing::Harness;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let route = Route::each("orders", |_: Message, ctx: Context| async move {
///     if ctx.attempt() == 1 { Err("the database is away".into()) } else { Ok(()) }
/// });
/// let harness = Harness::new(route.backoff(Backoff::fixed(Duration::from_secs(600)))).await;
///
/// harness.send(Record::to("orders").payload("one book")).await;
/// harness.assert_committed(0, 0);
/// harness.advance(Duration::from_secs(600)).await;
/// harness.assert_committed(0, 1);
/// # }
/// ```
///
/// A failed assertion prints the value that it found, what each partition is doing and why, and the last 25 entries of
/// the [history](Self::history).
///
/// # Virtual time
/// `tokio::time` and `ctx.now()` in a handler are on the virtual clock. The clock jumps to the next timer whenever
/// every task waits, even if a task waits for a socket, so give handlers fakes in place of real I/O.
///
/// The clock stands still while a blocking handler runs. So a blocking handler never times out here, and one that
/// hangs also hangs the test.
///
/// # Topics
/// The topics that routes name or defer to exist from the start, and every topic reports `cleanup.policy=compact`.
/// An empty partition is at its end as soon as it is assigned, so a consumer's factory runs then, for the `eofed` hook.
///
/// # Panics
/// Each method that takes a partition panics if there is none such, and each `async` one if the
/// state machine has panicked.
pub struct Harness {
    cluster: Running,
    producer: Producer,
    settings: HarnessBuilder,
    topics: Mutex<Vec<Topic>>,
    errors: Arc<Mutex<Vec<ErrorEvent>>>,
}

impl Harness {
    /// Runs one route, on a topic with one partition.
    ///
    /// # Panics
    /// If the route is invalid, and as [`HarnessBuilder::start`].
    pub async fn new(route: Route) -> Self {
        Self::builder(App::builder("harness").route(route)).start().await.unwrap_or_else(|error| panic!("{error}"))
    }

    /// Runs a whole app, with several routes, its own settings or more partitions. The app needs no `brokers` setting.
    pub fn builder(app: AppBuilder) -> HarnessBuilder {
        Self::builder_with(move |_| app.clone())
    }

    /// Runs an app whose handlers or state need the harness's [producer](Self::producer). Each start calls `app`.
    pub fn builder_with(app: impl Fn(Producer) -> AppBuilder + Send + Sync + 'static) -> HarnessBuilder {
        HarnessBuilder { app: Arc::new(app), partitions: 1, commits_eagerly: true }
    }

    /// A producer to the simulated cluster, for code that sends outside handlers. It outlives stops and crashes. What it
    /// sends reaches the routes, and is among the [produced](Self::produced) records.
    pub fn producer(&self) -> &Producer {
        &self.producer
    }

    fn start_process(&self) -> Result<(), BuildError> {
        let app = (self.settings.app)(self.producer.clone());
        let (mut cluster, errors) = (self.cluster.lock(), Arc::clone(&self.errors));
        let recorder = Recorder::new(cluster.writer.clone(), cluster.next_member(), Witness::Events);
        cluster.start(app.observer(recorder).on_error(move |error| errors.lock().push(error.clone()))).map(drop)
    }

    #[track_caller]
    fn resolve(&self, which: impl Into<WhichPartition>) -> TopicPartition {
        let WhichPartition(topic, number) = which.into();
        let topics = self.topics.lock();
        let topic = topic.as_ref().or(topics.first()).expect("there is no topic yet; create_topic() makes one");
        let partition = TopicPartition::new(topic, number);
        let exists = topics.contains(topic) && (0..self.settings.partitions).contains(&number);
        assert!(
            exists,
            "there is no {partition}: the routes are for {}, with partitions up to {} (see HarnessBuilder::partitions and Harness::create_topic)",
            topics.iter().map(Topic::as_str).collect::<Vec<_>>().join(", "),
            self.settings.partitions - 1
        );
        partition
    }

    /// Lets everything happen that can without time passing.
    ///
    /// # Panics
    /// If the state machine has.
    pub async fn settle(&self) {
        tokio::time::sleep(TICK).await;
        if self.settings.commits_eagerly {
            self.cluster.lock().machines().for_each(|(_, machine)| {
                machine.commit_now();
                machine.pulse_now();
            });
        }
        tokio::time::sleep(TICK).await;
        assert!(!self.cluster.has_died(), "the state machine has panicked; see above");
        let stall =
            self.cluster.lock().violation.take_if(|violation| violation.guarantee() == Guarantee::NoSilentStall);
        assert!(stall.is_none(), "{stall:?}");
    }

    /// Moves the clock on. Backoffs, pauses, ticks and handlers' sleeps end in their order.
    ///
    /// During an advance of 10 minutes or more, the app renews its commits and refreshes its topics' metadata only
    /// about eight times, so that idle days are cheap to simulate. Backoffs, ticks and due times are not affected.
    pub async fn advance(&self, time: Duration) {
        let end = tokio::time::Instant::now() + time;
        if time >= LONG_ADVANCE {
            for step in (0..UPKEEPS).rev() {
                self.cluster.lock().postpone_upkeep(time / UPKEEPS);
                tokio::time::sleep_until(end - time / UPKEEPS * step).await;
            }
        }
        tokio::time::sleep_until(end).await;
        self.settle().await;
    }

    /// Makes the [wall clock](Self::now) jump, either way. Timers and sleeps are not on that clock.
    pub fn set_now(&self, time: SystemTime) {
        let cluster = self.cluster.lock();
        *cluster.epoch.lock() = time - cluster.writer.elapsed();
    }

    /// Writes a message, and returns it. Its key picks the partition as a real producer's would.
    /// A record without a payload is a tombstone.
    ///
    /// # Panics
    /// If the record's topic or partition doesn't exist in the harness.
    pub async fn send(&self, record: Record) -> Message {
        self.send_all([record]).await.swap_remove(0)
    }

    /// Writes messages that all arrive at once, so that they can share a batch.
    ///
    /// # Panics
    /// As [`send`](Self::send).
    pub async fn send_all(&self, records: impl IntoIterator<Item = Record>) -> Vec<Message> {
        let append = |record: Record| {
            self.resolve((record.topic().as_str(), 0));
            self.cluster.lock().append(&record).unwrap_or_else(|error| panic!("cannot send: {error}"))
        };
        let messages = records.into_iter().map(append).collect();
        self.settle().await;
        messages
    }

    /// Leaves a hole before a partition's next message, as compaction and transactions do.
    pub fn skip_offsets(&self, partition: impl Into<WhichPartition>, count: u32) {
        self.cluster.lock().leave_hole(&self.resolve(partition), count.into());
    }

    /// Removes the messages below an offset, as retention does.
    pub fn expire(&self, partition: impl Into<WhichPartition>, below: impl Into<Offset>) {
        self.cluster.lock().expire(&self.resolve(partition), below.into());
    }

    /// Asks for a partition back, as for another member. It stays away until [`reassign`](Self::reassign).
    pub async fn revoke(&self, partition: impl Into<WhichPartition>) {
        {
            let mut cluster = self.cluster.lock();
            cluster.withheld.insert(self.resolve(partition));
            cluster.rebalance_all();
        }
        self.settle().await;
    }

    /// Takes every partition without asking, as when a session has timed out. They stay away
    /// until [`reassign`](Self::reassign).
    pub async fn lose(&self) {
        self.lose_unnoticed(Duration::ZERO).await;
    }

    /// Gives back the partitions that were revoked or lost.
    pub async fn reassign(&self) {
        {
            let mut cluster = self.cluster.lock();
            cluster.withheld.clear();
            cluster.rebalance_all();
        }
        self.settle().await;
    }

    /// Ends the process at once: no hook runs, and nothing more is committed.
    pub async fn crash(&self) {
        {
            let mut cluster = self.cluster.lock();
            cluster.members().into_iter().for_each(|member| cluster.crash(member, Duration::ZERO));
        }
        self.settle().await;
    }

    /// Makes the app go quiet.
    pub async fn quiet(&self) {
        self.cluster.lock().machines().for_each(|(_, machine)| machine.quiet());
        self.settle().await;
    }

    /// Stops the app as SIGTERM would, moving the clock on for as long as that takes.
    ///
    /// # Errors
    /// What `App::run` would return, also if a fatal failure has stopped it already.
    pub async fn stop(&self) -> Result<(), RunError> {
        self.cluster.lock().machines().for_each(|(_, machine)| machine.stop());
        let mut step = TICK;
        while !self.cluster.lock().members().is_empty() {
            self.advance(step).await;
            step += step / 8 + TICK;
        }
        std::mem::take(&mut self.cluster.lock().outcomes).into_iter().try_for_each(|(.., outcome)| outcome)
    }

    /// Starts a new process, after a stop if the old one still runs. It goes on from the commits.
    ///
    /// # Panics
    /// If that stop fails.
    pub async fn restart(&self) {
        self.stop().await.unwrap_or_else(|error| panic!("the app did not stop cleanly: {error}"));
        self.start_process().unwrap_or_else(|error| panic!("{error}"));
        self.cluster.lock().announce_topics();
        self.settle().await;
    }

    /// Delivers statistics, in which `change` sets what handlers and filters see as a partition's
    /// insights. There are none until this is called, but for a route with a pattern. The committed
    /// offset is always the true one.
    pub async fn set_insights(
        &self,
        partition: impl Into<WhichPartition>,
        mut change: impl FnMut(&mut PartitionStatistics),
    ) {
        let partition = self.resolve(partition);
        self.cluster.lock().report_statistics(|figures| {
            if *figures.partition() == partition {
                change(figures);
            }
        });
        self.settle().await;
    }

    /// Makes every send fail, dead letters included, until [`heal_sends`](Self::heal_sends).
    pub fn fail_sends(&self) {
        self.cluster.lock().conditions.sends_fail = true;
    }

    /// Makes the sends to one topic fail.
    pub fn fail_sends_to(&self, topic: impl Into<Topic>) {
        self.cluster.lock().conditions.failing_topics.insert(topic.into());
    }

    /// Lets sends succeed again.
    pub fn heal_sends(&self) {
        let conditions = &mut self.cluster.lock().conditions;
        conditions.sends_fail = false;
        conditions.failing_topics.clear();
    }

    /// An operator's commands. [`settle`](Self::settle) lets their effects happen.
    ///
    /// # Panics
    /// If the app isn't running, or no route consumes the partition.
    pub fn partition(&self, partition: impl Into<WhichPartition>) -> PartitionHandle {
        let (partition, mut cluster) = (self.resolve(partition), self.cluster.lock());
        let found = cluster.machines().find(|(_, machine)| machine.subscription_group().route_of(&partition).is_some());
        found
            .expect("the app has stopped, and restart() starts it again; or no route consumes it")
            .1
            .partition(partition)
    }
}

impl fmt::Debug for Harness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Harness").field("topics", &*self.topics.lock()).finish_non_exhaustive()
    }
}
