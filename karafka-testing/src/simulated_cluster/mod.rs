//! A simulated cluster with the production listener as its clients, on tokio's paused clock.
//!
//! One task drives it, and everything in it happens in an order that only the seed decides.

mod audit;
mod client;
mod group;
mod librdkafka;
mod log;
mod network;
mod produce;
mod reads;
mod recorder;
mod topics;
mod transactions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use karafka_core::driver::{BackendEvent, Driver, Machine, MemberSettings, Receipt};
use karafka_core::{AppBuilder, BuildError, Message, Now, Offset, Partition, RunError, Topic, TopicPartition};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

pub(crate) use log::Log;
pub(crate) use produce::source_of;
pub(crate) use recorder::{Recorder, Witness};
pub use transactions::TransactionFault;

use crate::history::{HistoryWriter, Violation};
use client::Client;
use group::{CommitRequest, Group};
use librdkafka::{Instance, Librdkafka};
pub(crate) use produce::Outbox;
use transactions::{Happening, Transactions};

/// The wall clock at the start of every run: 2030-01-01, so that no run depends on the real date.
const EPOCH: Duration = Duration::from_secs(1_893_456_000);

/// How often a client tries again during an outage.
const RECONNECT: Duration = Duration::from_millis(250);

/// A member's number, and the index of one of its subscription groups.
pub(crate) type ClientId = (u32, usize);

/// How the network and the brokers behave. The default is instant and faultless.
#[derive(Clone, Debug, Default)]
pub(crate) struct Conditions {
    /// The most that a request or an answer takes, in milliseconds.
    pub(crate) latency: u64,
    /// The chances that a request fails, that it takes seconds, and that a drain repeats messages.
    pub(crate) failures: f64,
    pub(crate) delays: f64,
    pub(crate) repeats: f64,
    /// A commit with more bytes of metadata than this is refused.
    pub(crate) metadata_limit: Option<usize>,
    /// No request is answered until this is false again.
    pub(crate) outage: bool,
    /// Sends fail: all, or those to these topics.
    pub(crate) sends_fail: bool,
    pub(crate) failing_topics: BTreeSet<Topic>,
}

enum Due {
    Rebalance(String),
    Heartbeat(Instance),
    /// The coordinator gives up on a consumer that is gone.
    Evict(Instance),
    /// The same, for one that is cut off.
    SessionEnds(Instance),
    Reconnect(ClientId),
    Ping(Instance, u64),
    NoticeDeletion(Topic),
    Fetched(Instance, TopicPartition),
    Commit(CommitRequest),
    Event(Instance, BackendEvent),
    /// The oldest unanswered lookup of a consumer is answered.
    Lookup(Instance),
    Acknowledge(Receipt, Partition, Offset),
    Transactional(Box<Happening>),
    Read(Box<dyn FnOnce() + Send>),
}

type OrderOf = Box<dyn Fn(&Message) -> Option<u64> + Send>;

pub(crate) struct SimulatedCluster {
    pub(crate) writer: HistoryWriter,
    pub(crate) conditions: Conditions,
    pub(crate) random: fastrand::Rng,
    pub(crate) logs: BTreeMap<TopicPartition, Log>,
    /// What the apps have produced, in the order that it was stored.
    pub(crate) produced: Vec<Message>,
    /// Each client that has stopped: its member, when, and how it fared.
    pub(crate) outcomes: Vec<(u32, Duration, Result<(), RunError>)>,
    /// The most that one machine has held, and the longest that one has kept a rebalance waiting.
    pub(crate) most_held: usize,
    pub(crate) slowest_release: Duration,
    /// When a group last changed.
    pub(crate) last_rebalance: Duration,
    /// Partitions that go to no client, as if a member elsewhere had them.
    pub(crate) withheld: BTreeSet<TopicPartition>,
    pub(crate) order_of: OrderOf,
    /// What the wall clock said at the start, or would have if it has been set since.
    pub(crate) epoch: Arc<Mutex<SystemTime>>,
    pub(crate) transactions: Transactions,
    /// How often each topic has been deleted, from which its id follows.
    deletions: BTreeMap<Topic, u128>,
    /// The first thing that a member did against the coordinator's decisions.
    pub(crate) violation: Option<Violation>,
    pub(crate) settings: MemberSettings,
    /// How often a consumer has joined a group.
    joins: u64,
    clients: BTreeMap<ClientId, Client>,
    groups: BTreeMap<String, Group>,
    agenda: BTreeMap<(Instant, u64), Due>,
    scheduled: u64,
    last_refusal: Option<Duration>,
    members: u32,
    pub(crate) outbox: Arc<Outbox>,
    bell: Arc<Notify>,
}

impl SimulatedCluster {
    pub(crate) fn new(settings: MemberSettings, seed: u64) -> Self {
        let bell = Arc::new(Notify::new());
        Self {
            writer: HistoryWriter::new(),
            conditions: Conditions::default(),
            random: fastrand::Rng::with_seed(seed),
            logs: BTreeMap::new(),
            produced: Vec::new(),
            outcomes: Vec::new(),
            most_held: 0,
            slowest_release: Duration::ZERO,
            last_rebalance: Duration::ZERO,
            withheld: BTreeSet::new(),
            order_of: Box::new(|_| None),
            epoch: Arc::new(Mutex::new(SystemTime::UNIX_EPOCH + EPOCH)),
            transactions: Transactions::default(),
            deletions: BTreeMap::new(),
            violation: None,
            settings,
            joins: 0,
            clients: BTreeMap::new(),
            groups: BTreeMap::new(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            last_refusal: None,
            members: 0,
            outbox: Arc::new(Outbox::new(Arc::clone(&bell))),
            bell,
        }
    }

    pub(crate) fn now(&self) -> Now {
        Now::new(tokio::time::Instant::now().into_std(), *self.epoch.lock() + self.writer.elapsed())
    }

    fn schedule(&mut self, wait: Duration, due: Due) {
        self.scheduled += 1;
        self.agenda.insert((self.now().instant() + wait, self.scheduled), due);
    }

    fn latency(&mut self) -> Duration {
        let millis = if self.chance(self.conditions.delays) {
            self.random.u64(..3000)
        } else {
            self.random.u64(..=self.conditions.latency)
        };
        Duration::from_millis(millis)
    }

    fn chance(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.random.f64() < chance
    }

    /// Gives a topic at least this many partitions.
    pub(crate) fn grow(&mut self, topic: &Topic, partitions: i32) {
        self.create_unnoticed(topic, partitions);
        self.rebalance_all();
    }

    pub(crate) fn partitions_of(&self, topic: &Topic) -> i32 {
        let last = self
            .logs
            .range(..=TopicPartition::new(topic, i32::MAX))
            .next_back()
            .filter(|(last, _)| last.topic() == topic);
        last.map_or(0, |(last, _)| last.partition().get() + 1)
    }

    /// The number that the next process will get.
    pub(crate) fn next_member(&self) -> u32 {
        self.members + 1
    }

    /// Starts a process, and returns its number.
    pub(crate) fn start(&mut self, app: AppBuilder) -> Result<u32, BuildError> {
        let bell = Arc::clone(&self.bell);
        let backend = self.outbox.backend(self.next_member());
        let (epoch, writer) = (Arc::clone(&self.epoch), self.writer.clone());
        let driver = Driver::new(backend, move || bell.notify_one())
            .seed(self.random.u64(..))
            .logs(Arc::new(reads::SimulatedLogs(Arc::clone(&self.outbox))))
            .clock(move || *epoch.lock() + writer.elapsed());
        let (member, mut indexes) = (self.next_member(), 0..);
        let listeners = driver.listeners(app, self.settings, self.now(), |group, settings| {
            let instance = Instance { client: (member, indexes.next().unwrap_or_default()), number: 0 };
            Librdkafka::new(instance, group.consumer_group(), settings, self.writer.clone())
        })?;
        self.members += 1;
        self.clients.extend(listeners.into_iter().enumerate().map(|(index, it)| ((member, index), Client::new(it))));
        Ok(self.members)
    }

    pub(crate) fn machines(&mut self) -> impl Iterator<Item = (ClientId, &mut Machine)> {
        self.clients.iter_mut().map(|(id, client)| (*id, client.listener.machine()))
    }

    /// What the running clients subscribe to, with a repeat for each further client.
    pub(crate) fn topics(&mut self) -> Vec<Topic> {
        self.machines().flat_map(|(_, machine)| machine.subscription_group().topics().to_vec()).collect()
    }

    /// The topics that the running clients' routes defer messages to.
    pub(crate) fn deferral_topics(&mut self) -> Vec<Topic> {
        self.machines().flat_map(|(_, machine)| machine.deferral_topics()).collect()
    }

    /// The processes that are running.
    pub(crate) fn members(&self) -> Vec<u32> {
        self.clients.keys().map(|(member, _)| *member).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Whether some request may still be waiting out an outage that has ended.
    pub(crate) fn is_recovering(&self) -> bool {
        self.last_refusal.is_some_and(|at| self.writer.elapsed() <= at + RECONNECT)
    }

    fn happen(&mut self, due: Due) {
        let needs_a_broker = matches!(
            due,
            Due::Rebalance(_) | Due::Heartbeat(_) | Due::Fetched(..) | Due::Commit(_) | Due::Event(..) | Due::Lookup(_)
        );
        if self.conditions.outage && needs_a_broker {
            self.last_refusal = Some(self.writer.elapsed());
            return self.schedule(RECONNECT, due);
        }
        match due {
            Due::Rebalance(group) => self.rebalance(&group),
            Due::Heartbeat(instance) => self.heartbeat(instance),
            Due::Evict(instance) => _ = self.drop_member(instance),
            Due::SessionEnds(instance) => self.session_ends(instance),
            Due::Reconnect(id) => self.reconnect(id),
            Due::Ping(instance, series) => self.ping(instance, series),
            Due::NoticeDeletion(topic) => self.notice_deletion(&topic),
            Due::Fetched(instance, partition) => self.fetched(instance, &partition),
            Due::Commit(request) => self.commit_arrives(request),
            Due::Event(instance, event) => _ = self.client_of(instance).map(|client| client.backend().push(event)),
            Due::Lookup(instance) => self.deliver_lookup(instance),
            Due::Acknowledge(receipt, partition, offset) => receipt.acknowledge(partition, offset),
            Due::Read(deliver) => deliver(),
            Due::Transactional(happening) => self.transact(*happening),
        }
    }

    /// Does all that is due, and says when there is more.
    fn pump(&mut self) -> Option<Instant> {
        let now = self.now();
        loop {
            for member in self.outbox.take_crashes() {
                self.writer.note(member, None, "is killed by a message");
                self.crash(member, self.settings.session_timeout);
            }
            while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= now.instant()) {
                let due = entry.remove();
                let is_rebalance = matches!(due, Due::Rebalance(_));
                self.happen(due);
                // librdkafka takes no further step until an assignment has been accepted.
                if is_rebalance {
                    break;
                }
            }
            for id in self.clients.keys().copied().collect::<Vec<_>>() {
                self.serve(id, now);
            }
            self.store_sends();
            let next = self.agenda.first_key_value().map(|((at, _), _)| *at);
            if next.is_none_or(|at| at > now.instant()) {
                return self.clients.values().filter_map(|client| client.deadline).chain(next).min();
            }
        }
    }

    /// Sets it going, on the current runtime.
    pub(crate) fn spawn(self) -> Running {
        let (bell, cluster) = (Arc::clone(&self.bell), Arc::new(Mutex::new(self)));
        let driven = Arc::clone(&cluster);
        let task = tokio::spawn(async move {
            let mut alarm = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
            loop {
                let next = driven.lock().pump().map(tokio::time::Instant::from_std);
                if let Some(next) = next.filter(|next| *next != alarm.deadline()) {
                    alarm.as_mut().reset(next);
                }
                tokio::select! {
                    biased;
                    () = bell.notified() => {}
                    () = &mut alarm, if next.is_some() => {}
                }
            }
        });
        Running { cluster, task }
    }
}

pub(crate) struct Running {
    cluster: Arc<Mutex<SimulatedCluster>>,
    task: JoinHandle<()>,
}

impl Running {
    /// The cluster. It goes on from any change once the caller awaits something.
    pub(crate) fn lock(&self) -> MutexGuard<'_, SimulatedCluster> {
        let cluster = self.cluster.lock();
        cluster.bell.notify_one();
        cluster
    }

    /// Whether the state machine has panicked.
    pub(crate) fn has_died(&self) -> bool {
        self.task.is_finished()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}
