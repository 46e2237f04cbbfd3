//! What the engine's parts share: the time, the settings, and the queues for their actions and work.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::catalog::Catalog;
use super::outage::OutageWatch;
use super::partition::crashes::Isolation;
use super::queries::Queries;
use super::slots::Slots;
use super::transactions::{OpenTransactions, SharingPolicy};
use crate::kafka::client::ClientTraits;
use crate::model::message::{Offset, TopicPartition};
use crate::model::protocol::{Action, RequestId};
use crate::model::statistics::PartitionStatistics;
use crate::model::time::Now;
use crate::processing::transactions::TxnTask;
use crate::producer::{Producer, Record};
use crate::routing::RouteSpec;
use crate::routing::extension::{Filter, MakeFilter};
use crate::routing::handler::{ConsumerSlot, Job, RouteShared, Scope, Task};
use crate::routing::steering::Steering;
use crate::telemetry::events::{ErrorEvent, ErrorKind, Source};
use crate::telemetry::run_error::RunError;

#[derive(Clone, Copy, Debug)]
pub(crate) struct EngineSettings {
    pub(crate) commit_interval: Duration,
    pub(crate) revoke_timeout: Duration,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) hung_after: Duration,
    /// The budget for messages in ledgers.
    pub(crate) held_bytes: usize,
    /// The budget for librdkafka's queues.
    pub(crate) prefetch_bytes: usize,
    pub(crate) traits: ClientTraits,
}

/// Something for the workers to do. Its outcome comes back as a note.
pub(crate) enum Work {
    Start {
        job: Arc<Job>,
        task: Task,
        slot: Option<ConsumerSlot>,
        limit: Option<Duration>,
    },
    Cancel(Arc<Job>),
    /// Drop a consumer instance, which is the user's code and may block.
    DropConsumer(ConsumerSlot),
    SendDeadLetter {
        scope: Arc<Scope>,
        offset: Offset,
        ticket: u64,
        record: Record,
    },
    Transact {
        task: TxnTask,
        /// When its sender is dropped, so is the transaction, wherever it is.
        cancelled: oneshot::Receiver<()>,
    },
    FindStart {
        scope: Arc<Scope>,
        ticket: u64,
        limit: Duration,
    },
}

impl Work {
    /// The job that it starts, if any.
    pub(super) fn job(&self) -> Option<&Arc<Job>> {
        if let Self::Start { job, .. } = self { Some(job) } else { None }
    }
}

/// What a route's partitions share.
pub(crate) struct RouteState {
    pub(super) spec: Arc<RouteSpec>,
    /// Its strategy's, which an operator may override.
    pub(super) own_concurrency: Option<usize>,
    pub(super) slots: Slots,
    pub(super) outage: OutageWatch,
    pub(super) shared: RouteShared,
    pub(super) sharing: SharingPolicy,
    /// The size limit of a commit's metadata, and the limit if it lists done offsets. Both shrink when the broker
    /// rejects a commit as too large.
    pub(super) metadata_room: usize,
    pub(super) metadata_limit: usize,
    /// False once the hook is known to be the trait's default.
    pub(super) has_tick: bool,
    pub(super) has_eofed: bool,
    /// Created at the first assignment, where a panic in a filter policy is caught.
    filters: Option<Vec<MakeFilter>>,
}

impl RouteState {
    fn new(spec: Arc<RouteSpec>, producer: &Producer) -> Self {
        let shared =
            RouteShared { transact: spec.transactions.as_ref().map(|make| make(producer)), ..Default::default() };
        let (cap, hooks) = (spec.strategy().and_then(|strategy| strategy.concurrency()), spec.handler.has_instances());
        // With deferral, even one lane finishes messages out of order.
        let on_one_lane = if spec.deferral.is_some() { spec.offset_metadata_limit } else { 0 };
        let strategy = spec.strategy().filter(|_| !spec.manual_offsets);
        let metadata_limit = strategy.map_or(on_one_lane, |strategy| strategy.done_offsets_limit());
        Self {
            own_concurrency: cap,
            slots: Slots::new(cap),
            outage: OutageWatch::new(spec.flood_guard, Arc::clone(&shared.streaks)),
            sharing: SharingPolicy::new(shared.transact.as_ref().map(|it| it.commit_interval()).unwrap_or_default()),
            shared,
            metadata_room: spec.offset_metadata_limit.max(metadata_limit),
            metadata_limit,
            has_tick: hooks,
            has_eofed: hooks,
            filters: None,
            spec,
        }
    }

    pub(super) fn make_filters(&mut self, partition: &TopicPartition) -> Vec<Box<dyn Filter>> {
        let start = || self.spec.filters.iter().map(|policy| policy.start()).collect();
        self.filters.get_or_insert_with(start).iter_mut().map(|make| make(partition)).collect()
    }
}

pub(crate) struct Env {
    pub(super) now: Now,
    pub(super) settings: EngineSettings,
    pub(super) source: Source,
    pub(super) random: fastrand::Rng,
    pub(super) routes: Vec<RouteState>,
    pub(super) actions: VecDeque<Action>,
    pub(super) work: Vec<Work>,
    pub(super) queries: Queries,
    pub(super) transactions: OpenTransactions,
    /// Insights for partitions that can't wait for the client's next statistics.
    pub(super) first_insights: Vec<PartitionStatistics>,
    pub(super) catalog: Catalog,
    pub(super) steering: Option<Arc<Steering>>,
    pub(super) jobs_ended: u64,
    pub(super) isolation: Isolation,
    /// Holds the reason while the group may have given the partitions to other members.
    pub(super) session_in_doubt: Option<String>,
    /// Commit now, without waiting for the interval.
    pub(super) commit_wanted: bool,
    /// The first error that stops the app.
    pub(super) fatal: Option<RunError>,
    tickets: u64,
}

impl Env {
    pub(super) fn new(
        settings: EngineSettings,
        routes: &[Arc<RouteSpec>],
        producer: &Producer,
        source: Source,
        isolation: Isolation,
        seed: u64,
        now: Now,
    ) -> Self {
        Self {
            now,
            settings,
            source,
            random: fastrand::Rng::with_seed(seed),
            routes: routes.iter().map(|spec| RouteState::new(Arc::clone(spec), producer)).collect(),
            actions: VecDeque::new(),
            work: Vec::new(),
            queries: Queries::default(),
            transactions: OpenTransactions::default(),
            first_insights: Vec::new(),
            catalog: Catalog::default(),
            steering: None,
            jobs_ended: 0,
            isolation,
            session_in_doubt: None,
            commit_wanted: false,
            fatal: None,
            tickets: 0,
        }
    }

    #[inline]
    pub(super) fn instant(&self) -> Instant {
        self.now.instant()
    }

    /// A unique number, which tells a late answer from a current one.
    pub(super) fn ticket(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    pub(super) fn request(&mut self) -> RequestId {
        RequestId(self.ticket())
    }

    pub(super) fn report(&self, error: ErrorEvent, consequence: impl Into<String>) {
        self.source.report(error.with_consequence(consequence));
    }

    /// Reports an error under its own kind, and stops the app.
    pub(super) fn report_and_fail(&mut self, error: ErrorEvent) {
        self.source.report(error.clone());
        self.fail(RunError::Fatal(error));
    }

    /// Stops the app.
    pub(super) fn fail(&mut self, error: RunError) {
        self.source.report(ErrorEvent::new(ErrorKind::FATAL, error.clone()).with_consequence("the app is stopping"));
        self.fatal.get_or_insert(error);
    }
}
