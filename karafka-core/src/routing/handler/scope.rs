//! State that jobs share: within a subscription group, and within one assignment of a partition.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

use super::sends::{LaneLogs, Suspects};
use super::{Mailbox, Note, Streaks, Threads};
use crate::model::commit_metadata::{ROOM_FOR_NOTES, TEXT_OVERHEAD};
use crate::model::failure::Failure;
use crate::model::message::TopicPartition;
use crate::model::statistics::PartitionStatistics;
use crate::model::subscription::SubscriptionGroup;
use crate::producer::{Logs, Producer, Transact};
use crate::routing::RouteSpec;
use crate::routing::coordinator::Coordinator;
use crate::routing::steering::SharedLimits;
use crate::telemetry::insights::InlineInsights;
use crate::telemetry::meters::Meters;

/// Identifies one assignment of one partition. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AssignmentId(pub(crate) u64);

/// Counts the seeks within an assignment. Marks and outcomes from an older generation are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

/// Reads the wall clock, which is virtual under the simulator.
pub(crate) type Clock = Arc<dyn Fn() -> SystemTime + Send + Sync>;

/// What all the jobs of a subscription group use.
pub(crate) struct Services {
    pub(crate) group: Arc<SubscriptionGroup>,
    pub(crate) mailbox: Mailbox,
    pub(crate) producer: Producer,
    pub(crate) logs: Arc<dyn Logs>,
    pub(crate) clock: Clock,
    pub(crate) insights: Arc<InlineInsights>,
    pub(crate) threads: Threads,
    pub(crate) meters: Arc<Meters>,
    /// The messages are dead letters that are being replayed.
    pub(crate) replays: bool,
}

/// What all the jobs of a route share.
#[derive(Clone, Default)]
pub(crate) struct RouteShared {
    pub(crate) transact: Option<Arc<dyn Transact>>,
    pub(crate) streaks: Arc<Streaks>,
    pub(crate) limits: Arc<SharedLimits>,
}

/// What all the jobs of an assignment share.
pub(crate) struct Scope {
    pub(crate) id: AssignmentId,
    pub(crate) coordinator: Coordinator,
    pub(crate) route: Arc<RouteSpec>,
    pub(crate) services: Arc<Services>,
    pub(crate) extension: Option<Arc<dyn Any + Send + Sync>>,
    pub(crate) fingerprint: u64,
    generation: AtomicU64,
    /// Set once the final commit is chosen, which a later mark could no longer change.
    pub(crate) closed: AtomicBool,
    /// Blocking calls that timed out or were cancelled, and whose threads are still running.
    pub(crate) abandoned_calls: AtomicUsize,
    /// The user's offset metadata, which every commit carries, and its size limit in bytes.
    pub(crate) text: Mutex<Arc<str>>,
    pub(crate) metadata_capacity: AtomicUsize,
    pub(crate) transact: Option<Arc<dyn Transact>>,
    pub(crate) streaks: Arc<Streaks>,
    pub(crate) limits: Arc<SharedLimits>,
    pub(crate) send_logs: LaneLogs,
    pub(super) suspects: Suspects,
}

impl Scope {
    pub(crate) fn new(
        id: AssignmentId,
        partition: TopicPartition,
        route: Arc<RouteSpec>,
        services: Arc<Services>,
        extension: Option<Arc<dyn Any + Send + Sync>>,
        RouteShared { transact, streaks, limits }: RouteShared,
    ) -> Self {
        // A fence must never be crowded out.
        let reserved = TEXT_OVERHEAD + if route.deferral.is_some() { ROOM_FOR_NOTES } else { 0 };
        Self {
            id,
            fingerprint: partition.fingerprint(),
            coordinator: Coordinator::new(partition),
            text: Mutex::default(),
            metadata_capacity: AtomicUsize::new(route.offset_metadata_limit.saturating_sub(reserved)),
            transact,
            streaks,
            limits,
            route,
            services,
            extension,
            generation: AtomicU64::new(0),
            closed: AtomicBool::new(false),
            abandoned_calls: AtomicUsize::new(0),
            send_logs: LaneLogs::default(),
            suspects: Suspects::default(),
        }
    }

    pub(crate) fn partition(&self) -> &TopicPartition {
        self.coordinator.partition()
    }

    #[inline]
    pub(crate) fn generation(&self) -> Generation {
        Generation(self.generation.load(Acquire))
    }

    pub(crate) fn next_generation(&self) {
        self.generation.fetch_add(1, Release);
    }

    /// Drops a user's value. If its `Drop` panics, the panic is reported and no job fails.
    pub(crate) fn discard<T>(&self, value: T) {
        if let Err(panic) = Failure::catch(|| drop(value)) {
            self.services.mailbox.post(Note::DropPanicked { partition: self.partition().clone(), panic });
        }
    }

    pub(crate) fn insights(&self, now: Instant) -> Option<PartitionStatistics> {
        self.services.insights.find(self.services.group.consumer_group(), self.partition(), now)
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.partition().fmt(f)
    }
}
