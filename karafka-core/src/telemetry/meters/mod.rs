//! Metrics, through the `metrics` facade. Handles are looked up once, and nothing is done for each
//! message that succeeds.

mod catalogue;
mod errors;
mod gauges;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use litemap::LiteMap;
use metrics::{Counter, Histogram};
use parking_lot::RwLock;

pub(crate) use errors::ErrorMeters;
pub(crate) use gauges::{GroupGauges, PartitionGauges, Reading, Totals};

use crate::model::failure::Failure;
use crate::model::message::{Topic, TopicPartition};
use crate::model::subscription::SubscriptionGroup;
use crate::telemetry::events::{ErrorKind, Event, Observe, PauseReason, Source};
use catalogue::Labels;

const REASONS: [(PauseReason, &str); 4] = [
    (PauseReason::User, "user"),
    (PauseReason::Backoff, "backoff"),
    (PauseReason::Filter, "filter"),
    (PauseReason::Backpressure, "backpressure"),
];

/// One route's counters. All begin at zero, or Prometheus would miss their first increase. The engine increments the
/// counters that no event maps to exactly.
///
/// A pattern's topics are counted together, under the route's name: a counter can't be unregistered, so each deleted
/// topic would leave its series behind for ever.
pub(crate) struct TopicMeters {
    pub(crate) retries: Counter,
    pub(crate) failed_commits: Counter,
    filtered: Counter,
    fetched: Counter,
    fetched_bytes: Counter,
    handled: Counter,
    skipped: Counter,
    dead_letters: Counter,
    deferred: Counter,
    job_time: Histogram,
    failed_jobs: Counter,
    commits: Counter,
    pauses: [(PauseReason, Counter); REASONS.len()],
    /// The messages that were handled, dropped or given up on. A `Counter` can't be read.
    done: AtomicU64,
}

impl TopicMeters {
    fn new(labels: &Labels) -> Self {
        Self {
            filtered: catalogue::FILTERED.counter(labels),
            retries: catalogue::RETRIES.counter(labels),
            failed_commits: catalogue::FAILED_COMMITS.counter(labels),
            fetched: catalogue::FETCHED.counter(labels),
            fetched_bytes: catalogue::FETCHED_BYTES.counter(labels),
            handled: catalogue::HANDLED.counter(labels),
            skipped: catalogue::SKIPPED.counter(labels),
            dead_letters: catalogue::DEAD_LETTERS.counter(labels),
            deferred: catalogue::DEFERRED.counter(labels),
            job_time: catalogue::JOB_TIME.histogram(labels),
            failed_jobs: catalogue::FAILED_JOBS.counter(labels),
            commits: catalogue::COMMITS.counter(labels),
            pauses: REASONS.map(|(reason, name)| (reason, catalogue::PAUSES.counter(&labels.and("reason", name)))),
            done: AtomicU64::new(0),
        }
    }

    pub(crate) fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub(crate) fn filtered(&self, messages: usize) {
        self.finish(&self.filtered, messages);
    }

    fn finish(&self, counter: &Counter, messages: usize) {
        counter.increment(messages as u64);
        self.done.fetch_add(messages as u64, Relaxed);
    }

    pub(crate) fn fetched(&self, messages: usize, bytes: usize) {
        self.fetched.increment(messages as u64);
        self.fetched_bytes.increment(bytes as u64);
    }

    /// Called by the engine, because a job that sheds messages emits `JobEnded` twice and would be timed twice.
    pub(crate) fn job_ended(&self, elapsed: Duration, failure: Option<&Failure>) {
        self.job_time.record(elapsed);
        if failure.is_some_and(Failure::is_error) {
            self.failed_jobs.increment(1);
        }
    }

    fn paused(&self, reason: PauseReason) {
        self.pauses.iter().filter(|(counted, _)| *counted == reason).for_each(|(_, pauses)| pauses.increment(1));
    }
}

/// The counters of one subscription group.
pub(crate) struct Meters {
    /// In the order of the group's routes.
    routes: Vec<TopicMeters>,
    route_of: LiteMap<Topic, usize>,
    /// The assigned partitions of routes with a pattern.
    matched: RwLock<LiteMap<TopicPartition, usize>>,
    assigned: Counter,
    revoked: Counter,
    lost: Counter,
    errors: ErrorMeters,
}

impl Meters {
    pub(crate) fn new(group: &SubscriptionGroup) -> Self {
        let labels = Labels::of_group(group.consumer_group());
        let [assigned, revoked, lost] =
            ["assigned", "revoked", "lost"].map(|change| catalogue::REBALANCES.counter(&labels.and("change", change)));
        Self {
            routes: group.route_names().map(|topic| TopicMeters::new(&labels.and("topic", topic))).collect(),
            route_of: group.route_names().cloned().zip(0..).filter(|(name, _)| group.topics().contains(name)).collect(),
            matched: RwLock::default(),
            assigned,
            revoked,
            lost,
            errors: ErrorMeters::new(labels, ErrorKind::OF_CONSUMERS),
        }
    }

    pub(crate) fn of_route(&self, route: usize) -> &TopicMeters {
        &self.routes[route]
    }

    fn with(&self, partition: &TopicPartition, count: impl FnOnce(&TopicMeters)) {
        let named = self.route_of.get(partition.topic()).copied();
        if let Some(route) = named.or_else(|| self.matched.read().get(partition).copied()) {
            count(self.of_route(route));
        }
    }

    fn on_assigned(&self, partitions: &[TopicPartition], source: &Source) {
        self.assigned.increment(1);
        let unnamed = partitions.iter().filter(|partition| !self.route_of.contains_key(partition.topic()));
        let route_of = |partition| source.subscription_group()?.route_index(partition);
        self.matched.write().extend(unnamed.filter_map(|partition| Some((partition.clone(), route_of(partition)?))));
    }

    fn on_revoked(&self, partitions: &[TopicPartition], lost: bool) {
        let rebalances = if lost { &self.lost } else { &self.revoked };
        rebalances.increment(1);
        let mut matched = self.matched.write();
        partitions.iter().for_each(|partition| _ = matched.remove(partition));
    }
}

impl Observe for Meters {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        match *event {
            Event::Handled { partition, offsets, .. } => {
                self.with(partition, |meters| meters.finish(&meters.handled, offsets.len()));
            }
            Event::DeadLettered { partition, .. } => {
                self.with(partition, |meters| meters.finish(&meters.dead_letters, 1))
            }
            Event::Deferred { partition, .. } => self.with(partition, |meters| meters.deferred.increment(1)),
            Event::Skipped { partition, filtered: false, .. } => {
                self.with(partition, |meters| meters.finish(&meters.skipped, 1));
            }
            Event::Committed { partition, .. } => self.with(partition, |meters| meters.commits.increment(1)),
            Event::Paused { partition, reason, .. } => self.with(partition, |meters| meters.paused(reason)),
            Event::Assigned { partitions } => self.on_assigned(partitions, source),
            Event::Revoked { partitions, lost } => self.on_revoked(partitions, lost),
            Event::Error(_) => self.errors.observe(event, source),
            _ => {}
        }
    }
}
