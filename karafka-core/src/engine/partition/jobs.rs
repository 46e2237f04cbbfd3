//! Starting jobs, and taking in how they ended.

use std::sync::Arc;

use super::Owned;
use crate::engine::env::{Env, Work};
use crate::engine::job_builder::{Draft, JobBuilder};
use crate::engine::lane::{LaneState, Running};
use crate::events::{ErrorKind, Event};
use crate::extension::{BuildJob, FilterContext, JobEnd, Plan, Planner};
use crate::failure::{Failure, FailureKind};
use crate::handler::{ConsumerSlot, Hook, Job, JobOutcome, Signal, Task};
use crate::message::{LaneId, Message, Offset};
use crate::run_error::RunError;

impl Owned {
    pub(super) fn may_start_jobs(&self, env: &Env) -> bool {
        let waits = self.is_paused(env) || self.awaits_rewind() || self.is_backing_off(env);
        let allowed = self.leaving.is_none() || self.ceiling().is_some();
        let settled = !self.transactions.is_aside() && !self.is_out_of_step();
        let is_owner = env.session_in_doubt.is_none() && self.crashes.is_announced();
        self.moving.is_none()
            && self.stale == 0
            && settled
            && !waits
            && !self.halted
            && allowed
            && is_owner
            && self.has_room_for_job()
    }

    fn has_room_for_job(&self) -> bool {
        self.consuming() == 0 || !self.crashes.is_serial()
    }

    pub(super) fn start_jobs(&mut self, cramped: bool, env: &mut Env) {
        self.ripens = None;
        if !self.may_start_jobs(env) {
            return env.routes[self.route].slots.leave_line(self.waiting.take());
        }
        while !self.awaits_rewind()
            && self.has_room_for_job()
            && env.routes[self.route].slots.ask(self.scope.id, self.consuming(), &mut self.waiting)
        {
            if !self.plan_job(cramped, env) && !self.filter(env) {
                break;
            }
        }
        self.rewind_if_due(env);
        self.seek_for_filter(env);
    }

    /// Returns whether asking again may bring more.
    fn plan_job(&mut self, cramped: bool, env: &mut Env) -> bool {
        let ceiling = self.ceiling().into_iter().chain(self.transactions.ceiling()).chain(self.crashes.culprit()).min();
        let mut builder = JobBuilder {
            draft: Draft::default(),
            ledger: &mut self.ledger,
            troubles: &self.troubles,
            lanes: &self.lanes,
            cramped: cramped || self.filters.seek.is_some(),
            filters: &mut self.filters,
            cx: FilterContext { scope: &self.scope, now: env.now },

            ceiling,
            serial: self.crashes.is_serial(),
        };
        let mut planner = Planner { job: &mut builder, scope: &self.scope, now: env.now, source: &env.source };
        let plan = self.scheduler.call(|scheduler| scheduler.next_job(&mut planner));
        let busy = plan.flatten().is_some_and(|plan| !builder.is_free(plan.lane));
        let mut draft = builder.draft;
        self.ripens = draft.ripens;
        self.rewind_requested |= draft.rewind;
        self.count_as_dropped(&draft.dropped, env);
        let misuse = match plan {
            None => return false,
            Some(_) if draft.misuse.is_some() => draft.misuse.take(),
            Some(None) if draft.offsets.is_empty() => return !draft.dropped.is_empty(),
            Some(None) => Some("it added messages to a job, and named no lane".into()),
            Some(Some(_)) if draft.offsets.is_empty() => Some("it planned a job without messages".into()),
            Some(Some(plan)) if busy => Some(format!("it planned a job on lane {}, which is not free", plan.lane)),
            Some(Some(plan)) => {
                self.start_consuming(plan, draft, env);
                return true;
            }
        };
        misuse.into_iter().for_each(|misuse| self.scheduler.fail(misuse.into()));
        false
    }

    fn start_consuming(&mut self, plan: Plan, Draft { mut messages, mut offsets, failures, .. }: Draft, env: &mut Env) {
        if !offsets.is_sorted() {
            offsets.sort_unstable();
            messages.sort_unstable_by_key(Message::offset);
        }
        let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
        let lane = self.lane(plan.lane);
        lane.markable = lane.markable.max(Some(last));
        lane.returned = Vec::new();
        let markable = lane.markable;
        let mut job = Job::new(&self.scope, plan.lane, markable);
        (job.attempt, job.span, job.closes_hole) =
            (failures.saturating_add(1), Some(first..=last), self.leaving.is_some());
        job.sheds_after = plan.sheds_after.filter(|_| !self.scope.route.manual_offsets);
        env.routes[self.route].slots.started(self.consuming());
        self.scope.coordinator.job_started(first);
        let (partition, attempt) = (self.partition(), job.attempt);
        env.source.emit(Event::JobStarted { partition, lane: plan.lane, messages: &messages, attempt });
        self.launch(job, Task::Consume(messages.into()), plan, offsets, env);
    }

    pub(super) fn start_hook(&mut self, lane: LaneId, hook: Hook, env: &mut Env) {
        let markable = self.lane(lane).markable;
        self.launch(Job::new(&self.scope, lane, markable), Task::Hook(hook), Plan::on(lane), Vec::new(), env);
    }

    fn launch(&mut self, job: Job, task: Task, plan: Plan, offsets: Vec<Offset>, env: &mut Env) {
        let (job, began) = (Arc::new(job), env.instant());
        let (has_instances, limit) = (self.scope.route.handler.has_instances(), self.scope.route.timeout);
        let hook = if let Task::Hook(hook) = task { Some(hook) } else { None };
        self.running_hooks += usize::from(hook.is_some());
        let lane = self.lane(plan.lane);
        let seat = has_instances.then(|| lane.seat.get_or_insert_with(ConsumerSlot::default).clone());
        let progress = (0, began);
        lane.running = Some(Running {
            job: Arc::clone(&job),
            hook,
            plan,
            offsets,
            done: 0,
            shed_at: 0,
            began,
            progress,
            reported_hung: false,
        });
        env.work.push(Work::Start { job, task, slot: seat, limit });
    }

    pub(super) fn lane(&mut self, lane: LaneId) -> &mut LaneState {
        if self.lanes.len() <= lane.index() {
            self.lanes.resize_with(lane.index() + 1, LaneState::default);
        }
        &mut self.lanes[lane.index()]
    }

    pub(in crate::engine) fn job_ended(&mut self, job: &Arc<Job>, outcome: JobOutcome, env: &mut Env) {
        let result = &outcome.result;
        let running = self.lanes.get(job.lane.index()).and_then(|lane| lane.running.as_ref());
        if !running.is_some_and(|running| Arc::ptr_eq(&running.job, job)) {
            return;
        }
        let Some(ended) = self.close_job(job.lane, &outcome, env) else { return };
        if let Some(fatal) = result.as_ref().err().filter(|failure| failure.kind() == FailureKind::Fatal) {
            let offset = fatal.culprit().map(|culprit| culprit.offset()).or(ended.offsets.get(ended.done).copied());
            let kind = if ended.hook.is_some() { ErrorKind::HOOK } else { ErrorKind::HANDLER };
            let error = offset.into_iter().fold(self.error(kind, fatal.clone()), |error, at| error.with_offset(at));
            env.fail(RunError::Fatal(error.with_consequence("that was a handler's fatal failure")));
            self.halted = true;
        }
        match ended.hook {
            Some(hook) => self.hook_ended(hook, &ended, &outcome, env),
            None if job.is_current() => self.consuming_ended(&ended, &outcome, env),
            None => {}
        }
    }

    /// The job's handler waits on the message at `index`, and the later ones are free again.
    pub(in crate::engine) fn shed(&mut self, job: &Arc<Job>, index: usize, env: &Env) {
        let lane = job.lane;
        self.harvest_lane(lane, env);
        // If that message is done by now, the job's end is about to say the rest.
        let wanted =
            |running: &&mut Running| Arc::ptr_eq(&running.job, job) && job.is_current() && running.done == index;
        let Some(running) = self.lanes[lane.index()].running.as_mut().filter(wanted) else { return };
        let (current, unfinished) = (running.offsets[index], running.offsets.split_off(index + 1));
        running.shed_at = index;
        unfinished.iter().for_each(|offset| self.ledger.take_back(*offset));
        let (partition, elapsed) = (self.scope.partition(), env.instant() - running.began);
        env.source.emit(Event::JobEnded { partition, lane, handled: index, elapsed, failure: None });
        let (messages, attempt) =
            (self.ledger.get(current).map_or(&[][..], std::slice::from_ref), if index == 0 { job.attempt } else { 1 });
        env.source.emit(Event::JobStarted { partition, lane, messages, attempt });
        let end = JobEnd {
            lane,
            unfinished: &unfinished,
            held: None,
            failure: None,
            still_running: Some(current),
            elapsed,
            busy_for: None,
        };
        self.scheduler.call(|scheduler| scheduler.job_ended(&end));
    }

    /// Reads a job's marks for the last time, and frees its lane.
    fn close_job(&mut self, lane: LaneId, outcome: &JobOutcome, env: &mut Env) -> Option<Running> {
        let result = &outcome.result;
        self.lanes[lane.index()].running.as_ref()?.job.signal(Signal::Ended);
        self.harvest_lane(lane, env);
        let mut ended = self.lanes[lane.index()].running.take()?;
        self.running_hooks -= usize::from(ended.hook.is_some());
        self.stale -= usize::from(!ended.job.is_current());
        // An abandoned thread may yet put its instance back.
        if ended.job.has(Signal::Abandoned) {
            env.work.extend(self.lanes[lane.index()].seat.take().map(Work::DropConsumer));
        }
        if ended.hook.is_some() {
            return Some(ended);
        }
        env.jobs_ended += 1;
        let cut_short = outcome.failure().is_some_and(|failure| failure.kind() == FailureKind::Interrupted)
            && self.leaving.is_some();
        // With manual offsets a failure rewinds the partition, which a consumer that never ran doesn't need.
        let counts =
            ended.job.is_current() && !cut_short && !(self.scope.route.manual_offsets && outcome.is_blameless());
        let coordinator = &self.scope.coordinator;
        if let Err(invalid) =
            if counts { coordinator.job_finished(lane, result.clone()) } else { coordinator.job_discarded() }
        {
            env.fail(RunError::Fatal(self.error(ErrorKind::FATAL, invalid)));
        }
        env.routes[self.route].slots.ended(self.consuming());
        if self.is_transactional() {
            self.job_transacted(&mut ended, outcome, env);
        }
        if ended.job.is_current() {
            self.settle_offsets(&mut ended, result.is_err(), env);
        }
        if !self.crashes.is_calm() {
            let failed = result.as_ref().is_err_and(|failure| failure.kind() != FailureKind::Interrupted);
            let broke_off = result.is_ok() && ended.job.has(Signal::OwnMarksOnly);
            let returned = ended.done > 0 || broke_off || (failed && !outcome.is_blameless());
            self.crashes.job_ended(&ended.job, returned);
        }
        let (partition, elapsed) = (self.partition(), env.instant() - ended.began);
        self.meters().job_ended(elapsed, result.as_ref().err());
        env.source.emit(Event::JobEnded {
            partition,
            lane,
            handled: ended.done - ended.shed_at,
            elapsed,
            failure: result.as_ref().err(),
        });
        Some(ended)
    }

    fn consuming_ended(&mut self, ended: &Running, outcome: &JobOutcome, env: &mut Env) {
        let unfinished = &ended.offsets[ended.done..];
        let cut_short = |failure: &&Failure| failure.kind() == FailureKind::Interrupted && self.leaving.is_some();
        let failure = outcome.failure().filter(|failure| !cut_short(failure));
        let held = failure.and_then(|failure| self.blame(ended, outcome, failure, env));
        // What an abort undid before the culprit runs again at once, and its dead letter waits for that.
        let waits_for = held.filter(|held| !self.is_transactional() || unfinished.first() == Some(held));
        if let (Some(leaving), Some(first)) = (&mut self.leaving, unfinished.first()) {
            let backs_off = held.filter(|held| self.troubles.get(*held).is_some_and(|at| at.held_until().is_some()));
            let recalled = ended.job.has(Signal::Yield) && !ended.job.has(Signal::OwnMarksOnly);
            let in_vain = ended.job.closes_hole && ended.done == 0 && failure.is_none() && !recalled;
            backs_off.or(in_vain.then_some(*first)).into_iter().for_each(|offset| leaving.stop_short_of(offset));
        }
        let (lane, busy_for) = (ended.job.lane, ended.job.busy_for.get().copied());
        let end = JobEnd {
            lane,
            unfinished,
            held: waits_for,
            failure,
            still_running: None,
            elapsed: env.instant() - ended.began,
            busy_for,
        };
        self.scheduler.call(|scheduler| scheduler.job_ended(&end));
    }

    /// Cancels what runs, keeping the marks made so far. Returns a description of each job.
    pub(super) fn cancel_jobs(&mut self, env: &mut Env) -> Vec<String> {
        let jobs: Vec<_> = self.lanes.iter().filter_map(|lane| Some(Arc::clone(&lane.running.as_ref()?.job))).collect();
        let mut cancelled = Vec::new();
        for job in jobs {
            job.abandon();
            let Some(ended) = self.close_job(job.lane, &Err(Failure::interrupted()).into(), env) else { continue };
            cancelled.push(match (ended.hook, ended.offsets.get(ended.done)) {
                (Some(hook), _) => format!("the {} hook of lane {}", hook.name(), job.lane),
                (None, Some(offset)) => format!("lane {} at offset {offset}", job.lane),
                (None, None) => format!("lane {} after its last message", job.lane),
            });
            env.work.push(Work::Cancel(job));
        }
        cancelled
    }
}
