//! Processes one assignment of one partition, by moving work between its [parts](super::partition).
//!
//! An input only records what it has learnt. [`PartitionProcessor::advance`] then does everything
//! that has become possible.

mod commands;
mod commits;
mod crashes;
mod deferrals;
mod failures;
mod fetching;
mod handover;
mod jobs;
mod marks;
mod outages;
mod pauses;
mod seeks;
mod status;
mod transactions;
mod txn_jobs;
mod waiting;

use std::sync::Arc;
use std::time::Instant;

pub(super) use handover::Loss;

use super::backpressure::{FetchStatus, Room};
use super::env::{Env, Work};
use super::failure_policy::FailurePolicy;
use super::partition::{
    ages::Ages, commit_mode::CommitMode, commits::Commits, crashes::CrashWatch, cursor::FetchCursor,
    deferrals::Deferrals, filters::Filters, handover::Handover, hooks::Hooks, lanes::Lanes, lanes::RunningJob,
    ledger::Ledger, log_end::LogEnd, metadata::CommitMetadata, paused_keys::PausedKeys, position::Position,
    retries::RETRY_WEIGHT, retries::Retries, scheduler::Scheduler, stalls::Stalls,
};
use crate::model::failure::Failure;
use crate::model::message::{Offset, TopicPartition};
use crate::model::time::earliest;
use crate::routing::coordinator::Coordinator;
use crate::routing::extension::{Coordinate, Partitioner, SplitLanes};
use crate::routing::handler::{AssignmentId, Scope, Services};
use crate::telemetry::events::{ErrorEvent, ErrorKind};
use crate::telemetry::meters::{PartitionGauges, TopicMeters};

pub(super) struct PartitionProcessor {
    /// Shared with jobs. It holds the [`Coordinator`].
    scope: Arc<Scope>,
    /// An index into [`Env::routes`].
    route: usize,
    position: Position,
    cursor: FetchCursor,
    ledger: Ledger,
    filters: Filters,
    scheduler: Scheduler,
    lanes: Lanes,
    hooks: Hooks,
    retries: Retries,
    paused_keys: PausedKeys,
    policy: FailurePolicy,
    /// Set once the position is known, on a route that defers.
    deferrals: Option<Deferrals>,
    discards: Vec<commands::Discard>,
    crashes: CrashWatch,
    mode: CommitMode,
    commits: Commits,
    metadata: CommitMetadata,
    handover: Option<Handover>,
    // The rest only serves status, metrics and reports.
    log_end: LogEnd,
    ages: Ages,
    stalls: Stalls,
    gauges: Option<PartitionGauges>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WorkKind {
    Job,
    /// `tick` or `eofed`. These also run while the partition is paused or backing off.
    Hook,
}

impl PartitionProcessor {
    pub(super) fn new(partition: TopicPartition, route: usize, services: &Arc<Services>, env: &mut Env) -> Self {
        let (id, now, state) = (AssignmentId(env.ticket()), env.instant(), &mut env.routes[route]);
        let (spec, mut filters, mut shared) = (Arc::clone(&state.spec), Vec::new(), None);
        let scheduler = Scheduler::new(Failure::catch(|| {
            filters = state.make_filters(&partition);
            let one_lane = || -> Box<dyn Coordinate> { Box::new(SplitLanes::new(Box::new(Partitioner))) };
            let coordinate = spec.strategy().map_or_else(one_lane, |strategy| strategy.coordinate(&partition));
            shared = coordinate.shared();
            coordinate
        }));
        state.slots.add_partition();
        let scope = Arc::new(Scope::new(id, partition, spec, Arc::clone(services), shared, state.shared.clone()));
        Self {
            route,
            // A topic that a pattern has just found is in no statistics yet, so its end is measured for the first insights.
            position: Position::Resolving(seeks::find_start(&scope.route, scope.route.kind.pattern().is_some(), now)),
            cursor: FetchCursor::default(),
            ledger: Ledger::default(),
            filters: Filters::new(filters),
            scheduler,
            lanes: Lanes::default(),
            hooks: Hooks::default(),
            retries: Retries::default(),
            paused_keys: PausedKeys::default(),
            policy: FailurePolicy::new(&scope.route, now),
            deferrals: None,
            discards: Vec::new(),
            crashes: CrashWatch::new(),
            mode: CommitMode::of(&scope),
            commits: Commits::default(),
            metadata: CommitMetadata::default(),
            handover: None,
            log_end: LogEnd::new(now),
            ages: Ages::default(),
            stalls: Stalls::default(),
            gauges: None,
            scope,
        }
    }

    /// Does whatever can be done now.
    pub(super) fn advance(&mut self, FetchStatus { room, share, .. }: FetchStatus, env: &mut Env) {
        self.expire_filter_waits(env);
        self.end_backoffs(env);
        self.prepare_work(share, env);
        while self.start_work(room != Room::Enough, env) {
            self.prepare_work(share, env);
        }
        env.commit_wanted |= self.commits.expire(self.scope.partition(), env.instant());
        let held = self.ledger.bytes();
        if room != Room::Enough {
            if self.running() == 0 {
                self.ledger.all_jobs_ended();
            }
            self.ledger.compact();
        }
        self.report_if_full(room == Room::Full && self.ledger.bytes() == held && self.ledger.len() > 0, env);
        if let Some(fault) = self.scheduler.take_fault() {
            let error = self.error(ErrorKind::EXTENSION, fault);
            env.report_and_fail(error.with_consequence("that was the route's strategy, partitioner or filter"));
        }
    }

    /// The steps that take precedence over a new job.
    fn prepare_work(&mut self, share: usize, env: &mut Env) {
        self.advance_txn_jobs(env);
        self.poll_store(share, env);
        self.carry_out_discards(env);
        self.review_suspects(env);
        self.send_dead_letters(env);
        self.rewind_if_due(env);
        self.advance_position(env);
        self.advance_transactions(env);
        self.start_hooks(env);
    }

    /// Starts jobs and advances a handover. Returns whether that has left something for [`prepare_work`](Self::prepare_work).
    fn start_work(&mut self, no_room: bool, env: &mut Env) -> bool {
        let before = self.transaction_triggers();
        self.review_holes(env);
        if self.start_jobs(no_room, env) || self.retry_as_probe(env) || self.schedule_eofed(env) {
            return true;
        }
        self.advance_handover(env);
        self.transaction_triggers() != before
    }

    /// The one place that decides whether work may start.
    fn may_start(&self, work: WorkKind, env: &Env) -> bool {
        if self.position.is_moving()
            || !self.lanes.accepts_work()
            || self.awaits_rewind()
            || env.session_in_doubt.is_some()
        {
            return false;
        }
        if work == WorkKind::Hook {
            return self.handover.is_none() && !self.mode.has_uncommitted_jobs();
        }
        !self.is_waiting(env)
            && (self.handover.is_none() || self.handover_ceiling().is_some())
            && !(self.mode.has_standalone_txn() || self.is_out_of_step() || self.awaits_transactions(env))
            && self.crashes.is_announced()
            && !self.awaits_store()
            && (self.coordinator().running_jobs() == 0 || !self.crashes.is_serial())
    }

    /// When [`advance`](Self::advance) next has something to do without an input.
    pub(super) fn deadline(&self, env: &Env) -> Option<Instant> {
        let now = env.now;
        earliest([
            self.coordinator().pause_tracker().expiry(now.instant()),
            // A backoff that is over waits for the outage to allow a probe.
            self.retries.deadline().filter(|at| !self.is_probing(env) || *at > now.instant()),
            self.store_deadline(now),
            self.filters.deadline(),
            self.cursor.deadline().filter(|_| !self.filters.is_blocking()),
            self.scheduler.batch_deadline(),
            self.hooks.deadline(),
            self.position.deadline(),
            self.handover.as_ref().and_then(Handover::deadline),
            self.commits.deadline(),
            self.crashes.deadline(),
            self.transaction_deadline(),
            self.discards.first().map(commands::Discard::deadline),
        ])
    }

    /// Ends the assignment, and cancels whatever still runs.
    pub(super) fn dismiss(mut self, env: &mut Env) {
        self.coordinator().revoke();
        self.cancel_jobs(env);
        self.abandon_transactions(env);
        self.expire_filter_waits(env);
        self.refuse_all();
        // One by one, since a second panic in the same drop would abort the process.
        let filters = self.filters.take().into_iter().map(|filter| Failure::catch(|| drop(filter)));
        for panic in filters
            .chain([self.scheduler.retire(), Failure::catch(|| drop(self.deferrals.take()))])
            .filter_map(Result::err)
        {
            env.report(
                self.error(ErrorKind::EXTENSION, panic),
                "that was the drop of a filter, a strategy or a store; the app goes on",
            );
        }
        self.scheduler.leave_slot_queue(&mut env.routes[self.route].slots);
        env.routes[self.route].slots.remove_partition();
        env.work.extend(self.lanes.into_consumers().map(Work::DropConsumer));
    }

    pub(super) fn id(&self) -> AssignmentId {
        self.scope.id
    }

    pub(super) fn route(&self) -> usize {
        self.route
    }

    pub(super) fn partition(&self) -> &TopicPartition {
        self.scope.partition()
    }

    /// How many jobs and hooks are running.
    pub(super) fn running(&self) -> usize {
        self.coordinator().running_jobs() + self.lanes.running_hooks()
    }

    pub(super) fn held_bytes(&self) -> usize {
        // Retries count only for messages in memory, or a partition that has freed its messages could never fetch again.
        self.ledger.bytes() + self.retries.len().min(self.ledger.len()) * RETRY_WEIGHT
    }

    pub(super) fn recall_jobs(&self) {
        self.lanes.recall_jobs();
    }

    fn coordinator(&self) -> &Coordinator {
        &self.scope.coordinator
    }

    /// Stops at the last running job, since with parallel keys an idle partition may have a thousand lanes.
    fn jobs(&self) -> impl Iterator<Item = &RunningJob> {
        self.lanes.jobs().take(self.running())
    }

    /// Whether the whole partition is paused or backing off.
    fn is_waiting(&self, env: &Env) -> bool {
        self.coordinator().pause_tracker().expiry(env.instant()).is_some()
    }

    /// The first offset that no commit may pass.
    fn done_until(&self) -> Offset {
        self.mode.lowest_unmarked().into_iter().fold(self.ledger.done_until(), Offset::min)
    }

    fn meters(&self) -> &TopicMeters {
        self.scope.services.meters.of_route(self.route)
    }

    fn error(&self, kind: ErrorKind, cause: impl Into<Failure>) -> ErrorEvent {
        ErrorEvent::new(kind, cause).with_partition(self.partition())
    }

    fn error_at(&self, kind: ErrorKind, cause: impl Into<Failure>, offset: impl Into<Option<Offset>>) -> ErrorEvent {
        offset.into().into_iter().fold(self.error(kind, cause), ErrorEvent::with_offset)
    }
}
