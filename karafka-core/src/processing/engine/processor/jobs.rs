//! Starts jobs and hooks, and takes in how they ended.

use std::sync::Arc;

use super::{PartitionProcessor, WorkKind};
use crate::model::failure::{Failure, FailureKind};
use crate::model::message::{LaneId, Message};
use crate::processing::engine::env::{Env, Work};
use crate::processing::engine::outage::Gate;
use crate::processing::engine::partition::deferrals::Deferrals;
use crate::processing::engine::partition::job_builder::{Draft, JobBuilder};
use crate::processing::engine::partition::lanes::RunningJob;
use crate::routing::extension::{FilterContext, JobEnd, Plan, Planner};
use crate::routing::handler::{Hook, Job, JobOutcome, Signal, Task};
use crate::telemetry::events::{ErrorKind, Event};
use crate::telemetry::run_error::RunError;

impl PartitionProcessor {
    /// Returns whether the scheduler has asked for a rewind, or a filter for a seek.
    pub(super) fn start_jobs(&mut self, no_room: bool, env: &mut Env) -> bool {
        if self.coordinator().is_manual_seek() {
            // After the user's seek, a filter that seeks back again isn't going round in circles.
            self.filters.waits().forget_seeks();
        }
        self.scheduler.set_batch_deadline(None);
        let (earlier, may_start) = (env.work.len(), self.may_start(WorkKind::Job, env));
        loop {
            let gate = if self.may_start(WorkKind::Job, env) { self.gate(env) } else { Gate::Shut };
            if gate == Gate::Shut {
                self.scheduler.leave_slot_queue(&mut env.routes[self.route].slots);
            }
            if gate == Gate::Shut || !self.ask_for_slot(env) || !(self.plan_job(gate, no_room, env) || self.filter(env))
            {
                break;
            }
        }
        self.deferrals.iter_mut().for_each(Deferrals::refresh_status);
        if !self.filters.is_empty() {
            self.filters.follow(env.work[earlier..].iter().filter_map(Work::job), env.instant());
        }
        self.record_jobs(earlier, env);
        may_start && (self.awaits_rewind() || self.seek_for_filter(env))
    }

    fn ask_for_slot(&mut self, env: &mut Env) -> bool {
        let running = self.coordinator().running_jobs();
        self.scheduler.ask_for_slot(&mut env.routes[self.route].slots, self.scope.id, running)
    }

    /// Asks the scheduler for one job. Returns whether asking again may bring another.
    fn plan_job(&mut self, gate: Gate, no_room: bool, env: &mut Env) -> bool {
        let is_probe = gate == Gate::Probe;
        // A deferred culprit comes back only after the earlier messages of its key, which may be in line behind later ones.
        let culprit = self.crashes.culprit().filter(|culprit| !self.is_with_store(*culprit));
        // A consumer that buffers would seldom flush if it got one message at a time.
        let is_serial = self.crashes.is_serial() || (is_probe && self.mode.manual().is_none());
        let mut builder = JobBuilder {
            draft: Draft::default(),
            ceiling: [self.handover_ceiling(), self.mode.ceiling(), culprit].into_iter().flatten().min(),
            no_room: no_room || is_probe || self.filters.wants_seek(),
            most: if is_serial { 1 } else { env.routes[self.route].slots.allowance() },
            paused_keys: &self.paused_keys,
            is_probe,
            deferrals: self.deferrals.as_mut(),
            ledger: &mut self.ledger,
            retries: &self.retries,
            lanes: &self.lanes,
            mode: &self.mode,
            filters: &mut self.filters,
            cx: FilterContext { scope: &self.scope, now: env.now },
        };
        let mut planner = Planner { job: &mut builder, scope: &self.scope, now: env.now, source: &env.source };
        let plan = self.scheduler.call(|scheduler| scheduler.next_job(&mut planner));
        let mut draft = builder.draft;
        self.scheduler.set_batch_deadline(draft.batch_deadline);
        self.mode.set_rewind_requested(draft.rewind);
        self.count_as_dropped(&draft.dropped, env);
        draft.diverted.iter().for_each(|offset| self.forget_retry(*offset));
        let mut has_made_way = !(draft.dropped.is_empty() && draft.diverted.is_empty());
        for (offset, until) in std::mem::take(&mut draft.paused) {
            has_made_way |= self.hold_paused(offset, until, env);
        }
        let Some(plan) = plan else { return false };
        let misuse = match (draft.misuse.take(), plan) {
            (Some(misuse), _) => misuse,
            (None, None) if draft.offsets.is_empty() => return has_made_way,
            (None, None) => "it added messages to a job, and named no lane".into(),
            (None, Some(_)) if draft.offsets.is_empty() => "it planned a job without messages".into(),
            (None, Some(Plan { lane, .. })) if !self.lanes.is_free(lane) => {
                format!("it planned a job on lane {lane}, which is not free")
            }
            (None, Some(plan)) => {
                self.start_job(plan, draft, env);
                return true;
            }
        };
        self.scheduler.fail(misuse.into());
        false
    }

    fn start_job(&mut self, plan: Plan, Draft { mut messages, mut offsets, failures, .. }: Draft, env: &mut Env) {
        if !offsets.is_sorted() {
            offsets.sort_unstable();
            messages.sort_unstable_by_key(Message::offset);
        }
        let (first, last, attempt) = (offsets[0], offsets[offsets.len() - 1], failures.saturating_add(1));
        let mut job = Job::new(&self.scope, plan.lane, self.lanes.give(plan.lane, Some(last)));
        (job.attempt, job.span, job.closes_hole) = (attempt, Some(first..=last), self.handover.is_some());
        job.sheds_after = plan.sheds_after.filter(|_| self.mode.manual().is_none());
        env.routes[self.route].slots.started(self.coordinator().running_jobs(), offsets.len());
        self.coordinator().job_started(first);
        env.source.emit(Event::JobStarted {
            partition: self.partition(),
            lane: plan.lane,
            messages: &messages,
            attempt,
        });
        env.work.push(self.lanes.start(job.into(), Task::Consume(messages.into()), plan, offsets, env.instant()));
        let admission = env.routes[self.route].outage.job_started(self.retries.has_failed(first), env.now.instant());
        self.lanes.set_admission(plan.lane, admission);
    }

    pub(super) fn start_hooks(&mut self, env: &mut Env) {
        let ticks = env.routes[self.route].has_tick && self.position.is_known() && self.handover.is_none();
        self.hooks.schedule_ticks(ticks.then_some(self.scope.route.tick_interval), &mut self.lanes, env.instant());
        if self.hooks.any_due() && self.may_start(WorkKind::Hook, env) {
            self.hooks.take_due(&self.lanes).into_iter().for_each(|(lane, hook)| self.start_hook(lane, hook, env));
        }
    }

    /// Returns whether `eofed` has become due.
    pub(super) fn schedule_eofed(&mut self, env: &Env) -> bool {
        let is_drained = self.ledger.len() == 0 && self.coordinator().running_jobs() == 0;
        is_drained && env.routes[self.route].has_eofed && self.hooks.schedule_eofed(&mut self.lanes)
    }

    pub(super) fn start_hook(&mut self, lane: LaneId, hook: Hook, env: &mut Env) {
        let job = Job::new(&self.scope, lane, self.lanes.give(lane, None));
        env.work.push(self.lanes.start(job.into(), Task::Hook(hook), Plan::on(lane), Vec::new(), env.instant()));
    }

    /// The job's task has ended.
    pub(crate) fn job_ended(&mut self, job: &Arc<Job>, outcome: JobOutcome, env: &mut Env) {
        if self.lanes.find(job).is_some()
            && let Some(outcome) = self.call_returned(job, outcome, env)
        {
            self.end_job(job, &outcome, env);
        }
    }

    pub(super) fn end_job(&mut self, job: &Job, outcome: &JobOutcome, env: &mut Env) {
        let Some(ended) = self.close_job(job.lane, outcome, env) else { return };
        if let Some(fatal) = outcome.failure().filter(|failure| failure.kind() == FailureKind::Fatal) {
            let offset = fatal.culprit().map(|culprit| culprit.offset()).or(ended.unfinished().first().copied());
            let kind = if ended.hook.is_some() { ErrorKind::HOOK } else { ErrorKind::HANDLER };
            let error = self.error_at(kind, fatal.clone(), offset);
            env.fail(RunError::Fatal(error.with_consequence("that was a handler's fatal failure")));
            self.lanes.halt();
        }
        match ended.hook {
            Some(hook) => self.hook_ended(hook, &ended, outcome, env),
            None if job.is_current() => self.reschedule(&ended, outcome, env),
            None => {}
        }
    }

    /// The job's handler is waiting on the message at `index`, so its later messages go back to the scheduler.
    pub(crate) fn shed(&mut self, job: &Job, index: usize, env: &Env) {
        let Some(mut running) = self.lanes.take(job.lane) else { return };
        self.collect_marks(&mut running, env);
        // If that message is done by now, the job's end is about to return the rest.
        if std::ptr::eq(&*running.job, job) && job.is_current() && running.done() == index {
            let (lane, current, unfinished) = (job.lane, running.offsets()[index], running.shed());
            self.ledger.take_back(&unfinished);
            let (partition, elapsed) = (self.scope.partition(), env.instant() - running.began);
            env.source.emit(Event::JobEnded { partition, lane, handled: index, elapsed, failure: None });
            let messages = self.ledger.get(current).map_or(&[][..], std::slice::from_ref);
            env.source.emit(Event::JobStarted {
                partition,
                lane,
                messages,
                attempt: if index == 0 { job.attempt } else { 1 },
            });
            let end = JobEnd { still_running: Some(current), ..JobEnd::new(lane, &unfinished, elapsed) };
            self.scheduler.call(|scheduler| scheduler.job_ended(&end));
        }
        self.lanes.put_back(running);
    }

    /// The job's failure, unless a handover merely interrupted it.
    pub(super) fn real_failure<'a>(&self, outcome: &'a JobOutcome) -> Option<&'a Failure> {
        outcome.failure().filter(|failure| failure.kind() != FailureKind::Interrupted || self.handover.is_none())
    }

    /// Reads a job's marks for the last time, and frees its lane.
    fn close_job(&mut self, lane: LaneId, outcome: &JobOutcome, env: &mut Env) -> Option<RunningJob> {
        let (mut ended, cleanup) = self.lanes.end(lane)?;
        self.collect_marks(&mut ended, env);
        env.work.extend(cleanup);
        if ended.hook.is_some() {
            return Some(ended);
        }
        self.record_result(&ended.job, outcome, env);
        let failure = outcome.failure();
        if ended.job.is_current() {
            self.settle_offsets(&mut ended, failure.is_some(), env);
        }
        if !self.crashes.is_calm() {
            let failed =
                failure.is_some_and(|failure| failure.kind() != FailureKind::Interrupted) && !outcome.is_blameless();
            let broke_off = failure.is_none() && ended.job.has(Signal::OwnMarksOnly);
            self.crashes.job_ended(&ended.job, ended.done() > 0 || broke_off || failed);
        }
        let outage = &mut env.routes[self.route].outage;
        outage.succeeded(ended.done(), env.now.instant());
        outage.job_ended(ended.admission, failure.is_some(), env.now.instant());
        let (partition, elapsed) = (self.partition(), env.instant() - ended.began);
        self.meters().job_ended(elapsed, failure);
        env.source.emit(Event::JobEnded { partition, lane, handled: ended.done_since_shed(), elapsed, failure });
        Some(ended)
    }

    fn record_result(&self, job: &Job, outcome: &JobOutcome, env: &mut Env) {
        let was_interrupted = outcome.failure().is_some() && self.real_failure(outcome).is_none();
        // With manual offsets a recorded failure rewinds the partition, which a consumer that never ran doesn't need.
        let recorded =
            if !job.is_current() || was_interrupted || (self.mode.manual().is_some() && outcome.is_blameless()) {
                self.coordinator().job_discarded()
            } else {
                self.coordinator().job_finished(job.lane, outcome.result.clone())
            };
        if let Err(invalid) = recorded {
            env.fail(RunError::Fatal(self.error(ErrorKind::FATAL, invalid)));
        }
        env.jobs_ended += 1;
        env.routes[self.route].slots.ended(self.coordinator().running_jobs());
    }

    /// Applies the failure policy, and returns the job's unfinished messages to the scheduler.
    fn reschedule(&mut self, ended: &RunningJob, outcome: &JobOutcome, env: &mut Env) {
        let (job, unfinished, failure) = (&ended.job, ended.unfinished(), self.real_failure(outcome));
        let held = failure.and_then(|failure| self.handle_failure(ended, outcome, failure, env));
        if let (Some(handover), Some(first)) = (&mut self.handover, unfinished.first()) {
            let backs_off = held.filter(|held| self.retries.get(*held).is_some_and(|retry| retry.is_backing_off()));
            let recalled = job.has(Signal::Yield) && !job.has(Signal::OwnMarksOnly);
            let in_vain = job.closes_hole && ended.done() == 0 && failure.is_none() && !recalled;
            backs_off.or(in_vain.then_some(*first)).into_iter().for_each(|offset| handover.stop_short_of(offset));
        }
        // An abort also undoes the messages before the culprit. They run again at once, so the lane doesn't wait.
        let held = held.filter(|held| !self.is_transactional() || unfinished.first() == Some(held));
        let end = JobEnd::new(job.lane, unfinished, env.instant() - ended.began);
        let end = JobEnd { held, failure, busy_for: job.busy_for.get().copied(), ..end };
        self.scheduler.call(|scheduler| scheduler.job_ended(&end));
    }

    /// Cancels all jobs and hooks, keeping the marks made so far. Returns a description of each.
    pub(super) fn cancel_jobs(&mut self, env: &mut Env) -> Vec<String> {
        let mut cancelled =
            Vec::from_iter(self.withdraw_jobs(env).map(|first| format!("the transaction from offset {first}")));
        for job in self.jobs().map(|running| Arc::clone(&running.job)).collect::<Vec<_>>() {
            job.abandon();
            let Some(ended) = self.close_job(job.lane, &Err(Failure::interrupted()).into(), env) else { continue };
            cancelled.push(match (ended.hook, ended.unfinished().first()) {
                (Some(hook), _) => format!("the {} hook of lane {}", hook.name(), job.lane),
                (None, Some(offset)) => format!("lane {} at offset {offset}", job.lane),
                (None, None) => format!("lane {} after its last message", job.lane),
            });
            env.work.push(Work::Cancel(job));
        }
        cancelled
    }
}
