//! The decisions of one subscription group, as a state machine without I/O.
//!
//! Notices from the client, notes from jobs and the time go in. Actions for the client and work
//! for the workers come out. Given the same inputs and seed, it decides the same.

mod backpressure;
mod catalog;
mod committer;
mod env;
mod failure_policy;
mod gauges;
mod membership;
mod offset_set;
mod outage;
mod outages;
mod partition;
mod processor;
mod queries;
mod slots;
mod steering;
mod throttle;
mod topics;
mod transactions;
mod watchdog;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use env::{EngineSettings, Work};
#[cfg(feature = "http")]
pub(crate) use offset_set::OffsetSet;
pub(crate) use partition::crashes::Isolation;
#[cfg(feature = "http")]
pub(crate) use partition::lanes::{Lanes, RunningJob};

use crate::model::error::CommandError;
use crate::model::message::TopicPartition;
use crate::model::protocol::{Action, Answers, Drained, Notice, RequestId};
use crate::model::statistics::Statistics;
use crate::model::time::{Now, earliest};
use crate::routing::RouteSpec;
use crate::routing::handler::{AssignmentId, Note, Services, Signal};
use crate::telemetry::events::{ErrorEvent, ErrorKind, Event, Phase, Source};
use crate::telemetry::run_error::RunError;
use crate::telemetry::status::GroupStatus;
use backpressure::Backpressure;
use committer::Committer;
use env::Env;
use gauges::Gauges;
use membership::Membership;
use processor::PartitionProcessor;
use queries::Asker;

/// How often observers get [`Event::EventsPolled`], if the engine is polled that often.
const PULSE: Duration = Duration::from_millis(100);

/// The part of a shutdown or revocation timeout that is reserved for each step after the handlers.
fn reserve(limit: Duration) -> Duration {
    (limit / 10).min(Duration::from_secs(2))
}

struct Entry {
    processor: PartitionProcessor,
    /// Its key in [`Engine::timers`].
    timer: Option<Instant>,
}

pub(crate) struct Engine {
    env: Env,
    services: Arc<Services>,
    partitions: BTreeMap<AssignmentId, Entry>,
    names: BTreeMap<TopicPartition, AssignmentId>,
    /// The partitions that have had an input since they last advanced.
    dirty: Vec<AssignmentId>,
    timers: BTreeSet<(Instant, AssignmentId)>,
    backpressure: Backpressure,
    committer: Committer,
    membership: Membership,
    next_pulse: Instant,
    next_watch: Instant,
    gauges: Option<Gauges>,
}

impl Engine {
    pub(crate) fn new(
        settings: EngineSettings,
        routes: &[Arc<RouteSpec>],
        services: Arc<Services>,
        source: Source,
        isolation: Isolation,
        seed: u64,
        now: Now,
    ) -> Self {
        let env = Env::new(settings, routes, &services.producer, source, isolation, seed, now);
        Self {
            services,
            partitions: BTreeMap::new(),
            names: BTreeMap::new(),
            dirty: Vec::new(),
            timers: BTreeSet::new(),
            backpressure: Backpressure::new(&env),
            committer: Committer::new(now.instant(), settings.commit_interval),
            membership: Membership::new(),
            next_pulse: now.instant(),
            next_watch: now.instant(),
            gauges: Gauges::new(now.instant()),
            env,
        }
    }

    pub(crate) fn phase(&self) -> Phase {
        self.membership.phase
    }

    #[cfg(feature = "__driver")]
    pub(crate) fn held_bytes(&self) -> usize {
        self.backpressure.held()
    }

    /// Sets the time for the calls that follow. It never goes back.
    pub(crate) fn set_time(&mut self, now: Now) {
        if now.instant() >= self.env.instant() {
            self.env.now = now;
        }
    }

    #[cfg(feature = "__driver")]
    pub(crate) fn commit_now(&mut self) {
        self.env.commit_wanted = true;
    }

    #[cfg(feature = "__driver")]
    pub(crate) fn pulse_now(&mut self) {
        self.next_pulse = self.env.instant();
    }

    #[cfg(feature = "__driver")]
    pub(crate) fn deferral_topics(&self) -> Vec<crate::model::message::Topic> {
        self.env.routes.iter().filter_map(|route| Some(route.spec.deferral.as_ref()?.topic()?.clone())).collect()
    }

    pub(crate) fn take_work(&mut self) -> impl Iterator<Item = Work> {
        self.env.work.drain(..)
    }

    /// When [`poll`](Self::poll) next has something to do without an input.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let timer = self.timers.first().map(|(at, _)| *at);
        let renewal = (!self.partitions.is_empty()).then(|| self.committer.next_renewal());
        let routes = self.env.routes.iter();
        let routes = routes.flat_map(|route| [route.outage.deadline(self.env.instant()), route.slots.deadline()]);
        let transactions = self.env.transactions.deadline(self.env.instant());
        let own = [timer, self.committer.deadline(), renewal, self.backpressure.deadline(), transactions];
        earliest(own.into_iter().chain(routes)).filter(|_| !self.membership.is_closing())
    }

    /// Runs `change` on a partition, if the assignment still stands.
    fn with(&mut self, id: AssignmentId, change: impl FnOnce(&mut PartitionProcessor, &mut Env)) {
        let Some(entry) = self.partitions.get_mut(&id) else { return };
        if self.dirty.last() != Some(&id) {
            self.dirty.push(id);
        }
        change(&mut entry.processor, &mut self.env);
    }

    pub(crate) fn notify(&mut self, notice: Notice) {
        match notice {
            Notice::Assigned(partitions) => self.assigned(partitions),
            Notice::Revoked { partitions, lost } => self.revoked(partitions, lost),
            Notice::Topics(found) => self.topics_found(&found),
            Notice::Described { cluster, topics } => self.described(cluster, topics),
            Notice::SessionInDoubt { silent_for } => self.doubt_session(Some(ErrorEvent::session_in_doubt(silent_for))),
            Notice::SessionConfirmed => self.doubt_session(None),
            Notice::Deleted(partitions) => self.deleted(partitions),
            Notice::Recreated(partitions) => self.recreated(partitions),
            Notice::Readable(partition) => {
                self.names.get(&partition).into_iter().for_each(|id| self.backpressure.readable(*id))
            }
            Notice::Answer { request, result } => {
                if result.iter().flatten().any(|(_, found)| found.is_ok()) {
                    self.membership.disconnection = None;
                }
                self.answered(request, &Answers::new(result));
            }
            Notice::Identified { request, result } => self.identified(request, result),
            Notice::Drained(drained) => self.drained(drained),
            Notice::ClientReplaced { .. } | Notice::Closed { .. } => {}
            Notice::Statistics(statistics) => self.publish(statistics),
            Notice::Error { error, partition } => self.client_error(error, partition.as_ref()),
        }
    }

    pub(crate) fn drained(&mut self, drained: Drained) {
        if let Some(id) = self.backpressure.drained(&drained, &mut self.dirty, &mut self.env) {
            self.with(id, |processor, env| processor.drained(drained, env));
        }
    }

    fn answered(&mut self, request: RequestId, answers: &Answers) {
        if self.committer.awaits(request) {
            return self.commit_answered(answers);
        }
        let (queries, for_all) = match self.env.queries.answered(request) {
            Some(Asker::Ends(partitions, observer)) => return self.ends_found(&partitions, observer, answers),
            Some(Asker::Topic(topic, queries)) => {
                (queries, Some(self.first_partitions_found(&topic, answers).map(|()| None)))
            }
            Some(Asker::Partitions(queries)) => (queries, None),
            None => return,
        };
        for query in queries {
            let result = for_all.clone().unwrap_or_else(|| answers.of(&query.partition));
            self.with(query.assignment, |processor, env| processor.lookup_answered(query.ticket, result, env));
        }
    }

    fn publish(&mut self, mut statistics: Statistics) {
        if statistics.brokers_up() > 0 {
            self.membership.disconnection = None;
        }
        statistics.retain(|figures| {
            let processor = self.names.get(figures.partition()).map(|id| &self.partitions[id].processor);
            processor.map(|processor| processor.complete_statistics(figures)).is_some()
        });
        for figures in self.env.source.publish(statistics, self.env.now).partitions() {
            if let Some(entry) = self.names.get(figures.partition()).and_then(|id| self.partitions.get_mut(id)) {
                entry.processor.read_statistics(figures, &self.env);
            }
        }
    }

    pub(crate) fn note(&mut self, note: Note) {
        match note {
            Note::JobEnded { job, outcome } => {
                if self.partitions.contains_key(&job.scope.id) {
                    self.with(job.scope.id, |processor, env| processor.job_ended(&job, outcome, env));
                } else if let (Err(failure), false) = (outcome.result, job.has(Signal::Ended)) {
                    let error = ErrorEvent::new(ErrorKind::HOOK, failure).with_partition(job.scope.partition());
                    self.env.report(error, "that was the revoked hook, after a lost assignment");
                }
            }
            Note::Shed { job, index } => self.with(job.scope.id, |processor, env| processor.shed(&job, index, env)),
            Note::LateMark { job, offset, text } => {
                self.with(job.scope.id, |processor, env| processor.late_mark(&job, offset, text, env))
            }
            Note::SendFailed { job, failure } => {
                self.with(job.scope.id, |processor, env| processor.send_failed(&job, failure, env))
            }
            Note::FromJob { job, command, reply } if self.partitions.contains_key(&job.scope.id) => {
                self.with(job.scope.id, |processor, env| processor.command(command, Some(&job), reply, env));
            }
            Note::FromJob { job, reply: Some(reply), .. } => {
                reply.send(Err(CommandError::NotOwner(job.scope.partition().clone())))
            }
            Note::FromOperator { partition, command, reply } => match self.names.get(&partition) {
                Some(id) => self.with(*id, |processor, env| processor.command(command, None, Some(reply), env)),
                None => reply.send(Err(CommandError::NotOwner(partition))),
            },
            Note::DeadLetterSent { assignment, offset, ticket, result } => {
                self.with(assignment, |processor, env| processor.dead_letter_answered(offset, ticket, result, env));
            }
            Note::StartFound { assignment, ticket, result } => {
                self.with(assignment, |processor, env| processor.start_from_returned(ticket, result, env));
            }
            Note::TxnWanted { job, reply } => {
                self.with(job.scope.id, |processor, env| processor.join_txn(job, reply, env))
            }
            Note::TxnBegun { txn, producer } => self.txn_begun(txn, producer),
            Note::TxnEnded { txn, result } => self.txn_ended(txn, result),
            Note::DropPanicked { partition, panic } => {
                let error = ErrorEvent::new(ErrorKind::HOOK, panic).with_partition(&partition);
                self.env
                    .source
                    .report(error.with_consequence("that was a Drop implementation, so no message is retried"));
            }
            Note::RuntimeGone if self.phase() < Phase::Stopping => self.env.fail(RunError::System(
                "the tokio runtime that the app was started in has shut down; stop the app before its runtime".into(),
            )),
            Note::RuntimeGone | Note::FromJob { .. } => {}
            Note::Wake(assignment) => self.with(assignment, |_, _| {}),
            Note::Query(query) => self.env.ask_for_ends(query.partitions.clone(), Some(query)),
            Note::Status(reply) => reply.send(Ok(self.status())),
            Note::Steer(steering) => self.steer(steering),
            Note::Quiet => self.quiet(),
            Note::Stop => self.stop(),
        }
    }

    pub(crate) fn status(&mut self) -> GroupStatus {
        // Earlier notes may have changed a partition without updating its fetch state yet.
        self.end_idle_outages();
        self.settle();
        let outages = (0..self.env.routes.len()).filter_map(|route| self.outage_status(route)).collect();
        let (mut partitions, mut stalled) = (Vec::new(), Vec::new());
        for id in self.names.values().copied().collect::<Vec<_>>() {
            let fetch = self.backpressure.status(id);
            self.with(id, |processor, env| {
                processor.check_for_stall(fetch, env);
                stalled.extend(processor.stall().map(|cause| format!("{} is stalled: {cause}", processor.partition())));
                partitions.push(processor.status(fetch, env));
            });
        }
        let is_direct = self.services.group.is_direct();
        // A route with fixed partitions reports its missing topics itself.
        let problems = self.membership.problem(is_direct).into_iter().chain(self.env.catalog.problems(!is_direct));
        let routes = (0..self.env.routes.len()).map(|route| self.route_status(route)).collect();
        GroupStatus { routes, partitions, outages, problems: problems.collect(), stalled }
    }

    /// The next action, or `None` until an input comes or the [deadline](Self::deadline) passes.
    pub(crate) fn poll(&mut self) -> Option<Action> {
        while self.env.actions.is_empty() && !self.membership.is_closing() {
            self.fire_timers();
            self.renew_commits_if_due();
            self.publish_first_insights();
            self.settle();
            self.advance_membership();
            self.commit_if_due();
            self.env.send_queries();
            self.backpressure.rotate(&mut self.dirty, &mut self.env);
            if self.dirty.is_empty()
                && let Some(id) = self.backpressure.next_to_evict()
            {
                self.with(id, |processor, env| processor.evict(env));
            }
            if self.dirty.is_empty() && self.env.actions.is_empty() && self.slot_winner().is_none() {
                let drain = self.backpressure.next_drain(&mut self.dirty, &mut self.env);
                if drain.is_some() || (self.dirty.is_empty() && self.env.actions.is_empty()) {
                    return drain;
                }
            }
        }
        self.env.actions.pop_front()
    }

    fn fire_timers(&mut self) {
        let now = self.env.instant();
        self.dirty.extend(self.timers.iter().take_while(|(at, _)| *at <= now).map(|(_, id)| *id));
        self.env.routes.iter_mut().for_each(|route| route.slots.refill(now));
        if self.next_pulse <= now {
            self.next_pulse = now + PULSE;
            self.env.source.emit(Event::EventsPolled { now: self.env.now });
            self.watch_partitions();
            self.refresh_gauges();
        }
    }

    fn slot_winner(&self) -> Option<AssignmentId> {
        self.env.routes.iter().find_map(|route| route.slots.next())
    }

    /// Advances each partition that has had an input, or that can now get a job slot.
    fn settle(&mut self) {
        let mut next = 0;
        loop {
            if self.env.fatal.is_some() {
                self.stop();
            }
            if next == self.dirty.len() {
                self.dirty.clear();
                next = 0;
                self.advance_outages();
            }
            if self.dirty.is_empty() {
                self.advance_transactions();
            }
            let Some(id) = self.dirty.get(next).copied().or_else(|| self.slot_winner()) else { break };
            next = (next + 1).min(self.dirty.len());
            let Some(Entry { processor, timer }) = self.partitions.get_mut(&id) else { continue };
            processor.advance(self.backpressure.status(id), &mut self.env);
            self.committer.idle = false;
            self.backpressure.update(id, processor.demand(&self.env), &mut self.env);
            let deadline = processor.deadline(&self.env);
            if *timer != deadline {
                if let Some(old) = std::mem::replace(timer, deadline) {
                    self.timers.remove(&(old, id));
                }
                self.timers.extend(deadline.map(|at| (at, id)));
            }
        }
    }
}
