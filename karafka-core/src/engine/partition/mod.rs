//! One assignment of one partition: what is fetched, running and done, and what happens next.
//!
//! Inputs only record what they learn. [`Owned::advance`] then does all that has become possible.

mod admission;
mod blame;
mod commands;
mod commits;
mod crashes;
mod filtering;
mod gaps;
mod hooks;
mod jobs;
mod leaving;
mod letters;
mod marks;
mod position;
mod progress;
mod stalls;
mod status;
mod transactions;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

pub(super) use leaving::{Departure, Loss};

use super::ages::Ages;
use super::crashes::CrashWatch;
use super::env::{Env, Work};
use super::failure_policy::FailurePolicy;
use super::filters::Filters;
use super::intake::Room;
use super::lane::LaneState;
use super::ledger::Ledger;
use super::log_end::LogEnd;
use super::offset_set::OffsetSet;
use super::scheduler::Scheduler;
use super::slots::Waiting;
use super::troubles::{TROUBLE_WEIGHT, Troubles};
use crate::events::{ErrorEvent, ErrorKind};
use crate::extension::{Coordinate, Partitioner, SplitLanes};
use crate::failure::Failure;
use crate::handler::{AssignmentId, Scope, Services, Signal};
use crate::message::{LeaderEpoch, Offset, TopicPartition};
use crate::meters::{PartitionGauges, TopicMeters};
use crate::run_error::RunError;
use crate::time::earliest;

pub(super) struct Owned {
    scope: Arc<Scope>,
    /// Its index in [`Env::routes`].
    route: usize,
    scheduler: Scheduler,
    filters: Filters,
    ledger: Ledger,
    ages: Ages,
    troubles: Troubles,
    policy: FailurePolicy,
    lanes: Vec<LaneState>,
    running_hooks: usize,
    stale: usize,
    /// Its place in the line for the route's slots.
    waiting: Option<Waiting>,
    ripens: Option<Instant>,
    highest_handled: Option<Offset>,
    /// With manual offsets: what was dead-lettered or skipped, so that a rewind leaves it out.
    given_up: OffsetSet,
    progress: progress::Progress,
    crashes: CrashWatch,
    /// It has been reported that messages behind a failing one fill its part of the budget.
    reported_full: bool,
    letters_due: BTreeSet<Offset>,
    letters_in_flight: usize,
    /// The scheduler has asked for a rewind.
    rewind_requested: bool,
    /// The latest leader epoch under which anything was read that the ledger knows of.
    epoch: Option<LeaderEpoch>,
    /// The ledger's frontier means something.
    positioned: bool,
    moving: Option<position::Move>,
    /// The client must be told the frontier anew.
    moved: bool,
    /// It has given its memory back, and fetches nothing until its wait is over.
    dormant: bool,

    /// A handler has stopped the app. No hole is closed, which would run its message again.
    halted: bool,
    end: LogEnd,
    stalls: stalls::Stalls,
    /// Why the batch at the frontier can't be read.
    bad_batch: Option<String>,
    hooks: hooks::Hooks,
    commits: commits::Commits,
    transactions: transactions::Transactions,
    orders: Vec<commands::Order>,
    leaving: Option<leaving::Leaving>,
    gauges: Option<PartitionGauges>,
}

impl Owned {
    pub(super) fn new(partition: TopicPartition, route: usize, services: &Arc<Services>, env: &mut Env) -> Self {
        let spec = Arc::clone(&env.routes[route].spec);
        let transact = env.routes[route].transact.clone();
        let (mut filters, mut shared) = (Vec::new(), None);
        let scheduler = Scheduler::new(Failure::catch(|| {
            filters = env.routes[route].make_filters(&partition);
            let one_lane = || -> Box<dyn Coordinate> { Box::new(SplitLanes::new(Box::new(Partitioner))) };
            let coordinate = spec.strategy().map_or_else(one_lane, |strategy| strategy.coordinate(&partition));
            shared = coordinate.shared();
            coordinate
        }));
        env.routes[route].slots.add_partition();
        let first_move = position::Move::first(&spec, env.instant());
        Self {
            policy: FailurePolicy::new(&spec, env.instant()),
            scope: Arc::new(Scope::new(
                AssignmentId(env.ticket()),
                partition,
                spec,
                Arc::clone(services),
                shared,
                transact,
            )),
            route,
            scheduler,
            filters: Filters::new(filters),
            ledger: Ledger::default(),
            ages: Ages::default(),
            troubles: Troubles::default(),
            lanes: Vec::new(),
            running_hooks: 0,
            stale: 0,
            waiting: None,
            ripens: None,
            highest_handled: None,
            given_up: OffsetSet::default(),
            progress: progress::Progress::default(),
            crashes: CrashWatch::new(),
            reported_full: false,
            letters_due: BTreeSet::new(),
            letters_in_flight: 0,
            rewind_requested: false,
            epoch: None,
            positioned: false,
            moving: Some(first_move),
            moved: false,
            dormant: false,

            halted: false,
            end: LogEnd::new(env.instant()),
            stalls: stalls::Stalls::default(),
            bad_batch: None,
            hooks: hooks::Hooks::default(),
            commits: commits::Commits::default(),
            transactions: transactions::Transactions::default(),
            orders: Vec::new(),
            leaving: None,
            gauges: None,
        }
    }

    pub(super) fn id(&self) -> AssignmentId {
        self.scope.id
    }

    pub(super) fn partition(&self) -> &TopicPartition {
        self.scope.partition()
    }

    fn consuming(&self) -> usize {
        self.scope.coordinator.running_jobs()
    }

    fn running(&self) -> usize {
        self.consuming() + self.running_hooks
    }

    fn is_paused(&self, env: &Env) -> bool {
        self.scope.coordinator.pause_tracker().is_manual(env.instant())
    }

    fn is_backing_off(&self, env: &Env) -> bool {
        self.scope.coordinator.pause_tracker().is_backing_off(env.instant())
    }

    /// With manual offsets, reading goes back to the lowest unmarked offset as soon as no job runs.
    fn awaits_rewind(&self) -> bool {
        self.scope.route.manual_offsets && (self.scope.coordinator.has_failed() || self.rewind_requested)
    }

    pub(super) fn has_jobs(&self) -> bool {
        self.running() > 0
    }

    pub(super) fn held_bytes(&self) -> usize {
        // Only for messages in memory, so that a partition which has given those back can fetch again.
        self.ledger.bytes() + self.troubles.len().min(self.ledger.len()) * TROUBLE_WEIGHT
    }

    /// Does whatever can be done now.
    pub(super) fn advance(&mut self, room: Room, env: &mut Env) {
        let cramped = room != Room::Enough;
        self.expire_waits(env);
        self.carry_out_orders(env);
        if !self.crashes.is_calm() {
            self.settle_culprit(env);
            self.clear_suspects();
        }
        self.send_letters(env);
        self.rewind_if_due(env);
        self.advance_move(env);
        self.advance_transactions(env);
        self.start_hooks(env);
        self.review_holes(env);
        let earlier = env.work.len();
        self.start_filtered_jobs(cramped, env);
        if !self.crashes.is_calm() {
            self.record_jobs(earlier, env);
        }
        self.start_eofed(env);
        self.advance_leaving(env);
        if self.is_transactional() {
            // Filters may have dropped messages since, or a deadline cancelled the job.
            self.send_letters(env);
            self.advance_transactions(env);
        }
        self.expire_commit_waits(env);
        let held = self.ledger.bytes();
        if cramped {
            self.ledger.compact();
        }
        self.report_if_full(room == Room::Full && self.ledger.bytes() == held, env);
        if let Some(fault) = self.scheduler.take_fault() {
            let error = self
                .error(ErrorKind::EXTENSION, fault)
                .with_consequence("that was the route's strategy, partitioner or filter");
            env.source.report(error.clone());
            env.fail(RunError::Fatal(error));
        }
    }

    /// When [`advance`](Self::advance) next has something to do without an input.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        earliest([
            self.troubles.deadline(),
            self.scope.coordinator.pause_tracker().expiry(now),
            self.filters.deadline(),
            self.ripens,
            self.hooks.next_tick,
            self.moving.as_ref().and_then(position::Move::deadline),
            self.leaving.as_ref().and_then(leaving::Leaving::deadline),
            self.commits.deadline(),
            self.crashes.deadline(),
            self.transaction_deadline(),
            self.orders.first().map(commands::Order::deadline),
        ])
    }

    fn expire_waits(&mut self, env: &mut Env) {
        let now = env.instant();

        self.expire_filter_waits(env);
        self.release_holds(Some(now));
        if self.troubles.deadline().is_none() && !self.filters.is_blocking() {
            self.dormant = false;
        }
    }

    /// Ends the backoffs that are over by `now`, or else all.
    fn release_holds(&mut self, now: Option<Instant>) {
        while let Some(offset) = self.troubles.expire(now) {
            self.dormant = false;

            if self.troubles.get(offset).is_some_and(|trouble| trouble.letter.is_some()) {
                self.letters_due.insert(offset);
            } else {
                self.scheduler.call(|scheduler| scheduler.released(offset));
            }
        }
    }

    /// The first offset that no commit may pass.
    fn done_until(&self) -> Offset {
        let handled_until = self.ledger.done_until();
        if !self.scope.route.manual_offsets {
            return handled_until;
        }
        self.lanes.iter().filter_map(|lane| lane.unmarked.lowest()).fold(handled_until, Offset::min)
    }

    /// Asks per-message jobs to end after their current message, and queued ones not to begin.
    pub(super) fn recall_jobs(&self) {
        let jobs = self.lanes.iter().filter_map(|lane| lane.running.as_ref());
        jobs.filter(|running| running.hook.is_none()).for_each(|running| running.job.signal(Signal::Yield));
    }

    fn meters(&self) -> &TopicMeters {
        self.scope.services.meters.of_route(self.route)
    }

    fn error(&self, kind: ErrorKind, cause: impl Into<Failure>) -> ErrorEvent {
        ErrorEvent::new(kind, cause).with_partition(self.partition())
    }

    /// Ends the assignment. Whatever still runs is cancelled.
    pub(super) fn dismiss(mut self, env: &mut Env) {
        self.scope.coordinator.revoke();
        self.cancel_jobs(env);
        self.expire_filter_waits(env);
        self.refuse_all();
        // One by one, since a second panic in the same drop would abort the process.
        let filters = self.filters.take().into_iter().map(|filter| Failure::catch(|| drop(filter)));
        for panic in filters.chain([self.scheduler.retire()]).filter_map(Result::err) {
            let error = self.error(ErrorKind::EXTENSION, panic);
            env.source.report(error.with_consequence("that was the drop of a filter or a strategy; the app goes on"));
        }
        env.routes[self.route].slots.remove_partition(self.waiting);
        env.work.extend(
            self.lanes.drain(..).filter_map(|lane| lane.seat).filter(|seat| !seat.is_empty()).map(Work::DropConsumer),
        );
    }
}
