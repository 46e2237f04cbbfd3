//! Seeded runs of several group members against a simulated cluster that misbehaves.

mod director;
mod faults;
mod handlers;
mod outputs;
mod plan;
mod script;
mod variant;

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Range;
use std::sync::Arc;

use karafka_core::{AppBuilder, Message, Record, Topic};

pub use variant::Variant;

use crate::history::{History, Violation};
use director::Director;

type OrderOf = Arc<dyn Fn(&Message) -> Option<u64> + Send + Sync>;
type Traffic = Arc<dyn Fn(&Topic, u64) -> Record + Send + Sync>;

#[derive(Clone)]
enum Subject {
    Scripted(Vec<Variant>),
    App { make: Arc<dyn Fn() -> AppBuilder + Send + Sync>, traffic: Traffic, order_of: OrderOf },
}

/// Runs the production state machine, as several members of a group, against a simulated cluster.
///
/// The seed picks the group protocol (eager, cooperative or KIP-848), static or dynamic membership, the traffic and the
/// faults, for up to four members. Then the faults stop, everything must catch up, and the [`History`] is checked. A
/// seed gives the same run every time, on virtual time, in milliseconds.
///
/// ```
/// use karafka_core::prelude::*;
/// use karafka_testing::Simulation;
///
/// let app = || App::builder("shop").route(Route::each("orders", |_: Message, _: Context| async { Ok(()) }));
/// let traffic = |topic: &_, number: u64| Record::to(topic).key(format!("customer-{}", number % 7)).payload("{}");
/// Simulation::of(app, traffic).assert_seeds(0..20);
/// ```
///
/// # Faults
/// - The group has rebalances, evictions, lost and late heartbeats, and rejoins in the middle of a revocation.
/// - Members crash, stop and go quiet.
/// - Commits fail or arrive late, batches arrive twice, and sends fail.
/// - The brokers have outages, retention deletes messages, and topics gain partitions.
/// - Transactions time out, are left open by crashes, and have requests that reach the broker late.
#[derive(Clone)]
#[must_use]
pub struct Simulation(Subject);

impl Simulation {
    /// Simulates your own app, which `make` returns for each process, and checks guarantees 1 to 5.
    /// `traffic` makes the message with a given number, for a topic of one of its routes.
    ///
    /// # Limits
    /// - A seed repeats exactly only if your handlers do. They must not be blocking handlers, or use real I/O, the
    ///   system clock or unseeded randomness.
    /// - The simulation learns what your handlers did from the framework's events, and doesn't check their own effects.
    ///   Assert on your fakes after [`run`](Self::run).
    /// - A partition that is stuck, retrying or paused at the end, or has deferred messages, passes the check, because
    ///   its status says why it is behind.
    /// - Each topic may have only one route.
    pub fn of(
        make: impl Fn() -> AppBuilder + Send + Sync + 'static,
        traffic: impl Fn(&Topic, u64) -> Record + Send + Sync + 'static,
    ) -> Self {
        Self(Subject::App { make: Arc::new(make), traffic: Arc::new(traffic), order_of: Arc::new(order_of_key) })
    }

    /// For [`of`](Self::of): which messages must keep their order, if not those with one key.
    /// `None` keeps order with no other.
    pub fn ordered_by<K: Hash>(mut self, key: impl Fn(&Message) -> Option<K> + Send + Sync + 'static) -> Self {
        if let Subject::App { order_of, .. } = &mut self.0 {
            *order_of = Arc::new(move |message| key(message).map(hash));
        }
        self
    }

    /// Simulates the framework itself, and checks all eight guarantees. The seed also picks the
    /// settings, and handlers that fail, panic, hang, pause, seek and mark. Each run uses one lane,
    /// a plain partitioner, or one of `variants`, which is how to test an extension of your own.
    ///
    /// These handlers record what they did themselves, so the check doesn't rely on the framework's events. The
    /// settings include tight memory budgets.
    ///
    /// # Further faults
    /// Scripted runs also subscribe by pattern, and have messages that kill the process. Runs without transactions add
    /// manually assigned partitions, truncated logs, recreated topics and expired commits. After a truncation or a
    /// recreation, the partition is checked only for a second owner, and for messages that are not done in the end.
    pub fn scripted(variants: impl IntoIterator<Item = Variant>) -> Self {
        Self(Subject::Scripted(Variant::built_in().into_iter().chain(variants).collect()))
    }

    /// Like [`scripted`](Self::scripted), for `variants` that make the route transactional. Handlers
    /// send a record for each message, and transactions fail in every way too. Each message must
    /// get exactly one committed record or dead letter, in order.
    ///
    /// # Panics
    /// If there is no variant.
    pub fn transactional(variants: impl IntoIterator<Item = Variant>) -> Self {
        let variants: Vec<_> = variants.into_iter().map(Variant::with_transactions).collect();
        assert!(!variants.is_empty(), "a transactional simulation needs a variant that installs the transactions");
        Self(Subject::Scripted(variants))
    }

    /// Runs one seed, on a runtime of its own.
    ///
    /// # Panics
    /// Inside an async test; if the app is invalid, or consumes one topic in two groups; or if
    /// the state machine panics.
    pub fn run(&self, seed: u64) -> Report {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let (history, watched) = runtime
            .expect("a runtime without I/O can be made")
            .block_on(async { Director::new(&self.0, seed).run().await });
        Report { seed, violation: history.check().and(watched).err(), history }
    }

    /// Runs a range of seeds.
    ///
    /// # Panics
    /// At the first seed that breaks a guarantee, with the few events that show the violation, and as
    /// [`run`](Self::run). For that seed's whole trace, print the [history](Report::history) of `run(seed)`.
    #[track_caller]
    pub fn assert_seeds(&self, seeds: Range<u64>) {
        for report in seeds.map(|seed| self.run(seed)) {
            assert!(report.violation.is_none(), "{report}");
        }
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").finish_non_exhaustive()
    }
}

fn hash(key: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(key)
}

fn order_of_key(message: &Message) -> Option<u64> {
    message.key().map(hash)
}

/// How one seed went. It prints the verdict.
#[derive(Clone, Debug)]
#[must_use = "a broken guarantee shows only in violation()"]
pub struct Report {
    seed: u64,
    history: History,
    violation: Option<Violation>,
}

impl Report {
    /// The seed, with which [`Simulation::run`] repeats the run.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The guarantee that was broken, if one was.
    pub fn violation(&self) -> Option<&Violation> {
        self.violation.as_ref()
    }

    /// All that happened. Printed, it is the run's trace.
    pub fn history(&self) -> &History {
        &self.history
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.violation {
            Some(violation) => write!(f, "seed {}: {violation}", self.seed),
            None => write!(f, "seed {}: clean", self.seed),
        }
    }
}
