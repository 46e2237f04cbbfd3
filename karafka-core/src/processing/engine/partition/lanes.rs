//! A partition's lanes: the job that each is running, and its consumer instance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::message::{LaneId, Offset};
use crate::processing::engine::env::{Env, Work};
use crate::processing::engine::outage::Admission;
use crate::routing::extension::Plan;
use crate::routing::handler::{Activity, ConsumerSlot, Hook, Job, OffsetMetadata, Signal, Task};

/// The listener's record of a job.
pub(crate) struct RunningJob {
    pub(crate) job: Arc<Job>,
    pub(crate) hook: Option<Hook>,
    pub(crate) plan: Plan,
    pub(crate) began: Instant,
    pub(crate) admission: Admission,
    /// Empty for a hook.
    offsets: Vec<Offset>,
    /// How many of the offsets the ledger knows to be done.
    done: usize,
    /// How many were done when the job shed the rest. Observers saw a new job begin there.
    shed_at: usize,
    /// How many messages it had handled at the last check, and when that number last changed.
    progress: (usize, Instant),
    reported_hung: bool,
}

impl RunningJob {
    /// Reads the job's marks: how many of its offsets are done, the marks of messages that earlier jobs were
    /// given, and the offset metadata. Without manual offsets, a handled message is done too.
    pub(crate) fn read_marks(&self) -> (usize, [Option<Offset>; 2], Option<OffsetMetadata>) {
        let ((handled, marks, metadata), mut earlier) = (self.job.progress(), [None; 2]);
        let mut done = if self.job.scope.route.manual_offsets { 0 } else { handled };
        for (mark, earlier) in marks.zip(&mut earlier) {
            match self.offsets.binary_search(&mark) {
                Ok(index) => done = done.max(index + 1),
                Err(_) => *earlier = Some(mark),
            }
        }
        (done, earlier, metadata)
    }

    /// Its offsets, how many of them it has handled or marked, and its offset metadata.
    pub(crate) fn progress(&self) -> (&[Offset], usize, Option<OffsetMetadata>) {
        let (count, _, metadata) = self.read_marks();
        (&self.offsets, count, metadata)
    }

    pub(crate) fn offsets(&self) -> &[Offset] {
        &self.offsets
    }

    pub(crate) fn done(&self) -> usize {
        self.done
    }

    pub(crate) fn done_since_shed(&self) -> usize {
        self.done - self.shed_at
    }

    pub(crate) fn unfinished(&self) -> &[Offset] {
        &self.offsets[self.done..]
    }

    /// Counts the first `count` offsets as done, and returns those that weren't before.
    pub(crate) fn finish(&mut self, count: usize) -> &[Offset] {
        &self.offsets[std::mem::replace(&mut self.done, count)..count]
    }

    /// Removes and returns the offsets after the first unfinished one.
    pub(crate) fn shed(&mut self) -> Vec<Offset> {
        self.shed_at = self.done;
        self.offsets.split_off(self.done + 1)
    }

    /// The message that the handler was on at the last check, and for how long.
    pub(crate) fn current_call(&self, env: &Env) -> (Option<Offset>, Duration) {
        (self.offsets.get(self.progress.0).copied(), env.instant() - self.progress.1)
    }

    pub(crate) fn is_hung(&self, env: &Env) -> bool {
        self.current_call(env).1 > env.settings.hung_after
    }

    /// Checks the job's progress. Returns true once for each call that hangs.
    pub(crate) fn newly_hung(&mut self, env: &Env) -> bool {
        let progress = self.job.handled().max(self.done);
        if progress > self.progress.0 || self.job.is(Activity::Queued) {
            (self.progress, self.reported_hung) = ((progress, env.instant()), false);
        }
        self.is_hung(env) && !std::mem::replace(&mut self.reported_hung, true)
    }
}

#[derive(Default)]
struct LaneState {
    running: Option<RunningJob>,
    slot: Option<ConsumerSlot>,
    /// The highest offset given to the lane so far.
    markable: Option<Offset>,
    /// What the last job left unfinished. A hook may still mark these.
    returned: Vec<Offset>,
    /// With manual offsets, the consumer broke off for a stop. It may have buffered some of
    /// `returned`, so the lane gets no more work.
    closed: bool,
}

#[derive(Default)]
pub(crate) struct Lanes {
    lanes: Vec<LaneState>,
    /// The [`Coordinator`](crate::Coordinator) counts the other jobs.
    running_hooks: usize,
    /// Jobs and hooks of an older generation that are still running.
    stale: usize,
    highest_handled: Option<Offset>,
    /// How many of the route's jobs had failed when the latest job started that has had a success.
    succeeded_after: u64,
    /// A handler failed fatally. Nothing more may start, since closing a hole would run its message again.
    halted: bool,
}

impl Lanes {
    fn lane(&mut self, lane: LaneId) -> &mut LaneState {
        if self.lanes.len() <= lane.index() {
            self.lanes.resize_with(lane.index() + 1, LaneState::default);
        }
        &mut self.lanes[lane.index()]
    }

    fn ids(&self, keep: impl Fn(&LaneState) -> bool) -> Vec<LaneId> {
        (0..=u16::MAX).zip(&self.lanes).filter(|(_, lane)| keep(lane)).map(|(id, _)| id.into()).collect()
    }

    #[inline]
    pub(crate) fn is_free(&self, lane: LaneId) -> bool {
        self.lanes.get(lane.index()).is_none_or(|lane| lane.running.is_none() && !lane.closed)
    }

    pub(crate) fn accepts_work(&self) -> bool {
        self.stale == 0 && !self.halted
    }

    pub(crate) fn halt(&mut self) {
        self.halted = true;
    }

    pub(crate) fn running_hooks(&self) -> usize {
        self.running_hooks
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = &RunningJob> {
        self.lanes.iter().filter_map(|lane| lane.running.as_ref())
    }

    pub(crate) fn job_on(&self, lane: LaneId) -> Option<&RunningJob> {
        self.lanes.get(lane.index())?.running.as_ref()
    }

    /// The record of `job`, unless it has ended.
    pub(crate) fn find(&self, job: &Job) -> Option<&RunningJob> {
        self.job_on(job.lane).filter(|running| std::ptr::eq(&*running.job, job))
    }

    /// Returns the highest offset that the lane may mark, once it is given offsets up to `last`.
    pub(crate) fn give(&mut self, lane: LaneId, last: Option<Offset>) -> Option<Offset> {
        let lane = self.lane(lane);
        lane.markable = lane.markable.max(last);
        if last.is_some() {
            lane.returned = Vec::new();
        }
        lane.markable
    }

    /// Occupies the job's lane, and returns the work that runs the job.
    pub(crate) fn start(&mut self, job: Arc<Job>, task: Task, plan: Plan, offsets: Vec<Offset>, now: Instant) -> Work {
        let hook = if let Task::Hook(hook) = task { Some(hook) } else { None };
        let slot = job.scope.route.handler.has_instances().then(|| self.slot(job.lane).clone());
        let work = Work::Start { job: Arc::clone(&job), task, slot, limit: job.scope.route.timeout };
        self.running_hooks += usize::from(hook.is_some());
        let (began, progress, (admission, done, shed_at, reported_hung)) = (now, (0, now), Default::default());
        self.put_back(RunningJob {
            job,
            hook,
            plan,
            began,
            admission,
            offsets,
            done,
            shed_at,
            progress,
            reported_hung,
        });
        work
    }

    pub(crate) fn set_admission(&mut self, lane: LaneId, admission: Admission) {
        self.lane(lane).running.iter_mut().for_each(|running| running.admission = admission);
    }

    pub(crate) fn succeeded(&mut self, job: &RunningJob) {
        self.succeeded_after = self.succeeded_after.max(job.admission.failures);
    }

    /// Whether a job has had a success that started after so many of the route's jobs had failed.
    pub(crate) fn has_succeeded_after(&self, failures: u64) -> bool {
        self.succeeded_after >= failures
    }

    /// Takes a lane's job out, until it is [put back](Self::put_back).
    pub(crate) fn take(&mut self, lane: LaneId) -> Option<RunningJob> {
        self.lanes.get_mut(lane.index())?.running.take()
    }

    pub(crate) fn put_back(&mut self, running: RunningJob) {
        let lane = self.lane(running.job.lane);
        lane.running = Some(running);
    }

    /// Frees a lane, and returns its job with any work that cleans up after it. The caller must then read the
    /// job's marks for the last time.
    pub(crate) fn end(&mut self, lane: LaneId) -> Option<(RunningJob, Option<Work>)> {
        let ended = self.take(lane)?;
        ended.job.signal(Signal::Ended);
        self.running_hooks -= usize::from(ended.hook.is_some());
        self.stale -= usize::from(!ended.job.is_current());
        // An abandoned thread may still put its consumer back into the slot.
        let slot = if ended.job.has(Signal::Abandoned) { self.take_slot(lane) } else { None };
        Some((ended, slot.map(Work::DropConsumer)))
    }

    /// Asks per-message jobs to end after their current message, and queued jobs not to begin.
    pub(crate) fn recall_jobs(&self) {
        self.jobs().filter(|running| running.hook.is_none()).for_each(|running| running.job.signal(Signal::Yield));
    }

    pub(crate) fn set_returned(&mut self, lane: LaneId, offsets: &[Offset], closed: bool) {
        let lane = self.lane(lane);
        (lane.returned, lane.closed) = (offsets.to_vec(), closed);
    }

    /// If the lane's last job returned `mark` unfinished, removes the returned offsets up to it.
    pub(crate) fn take_returned(&mut self, lane: LaneId, mark: Offset) -> Option<Vec<Offset>> {
        let returned = &mut self.lane(lane).returned;
        let index = returned.binary_search(&mark).ok()?;
        Some(returned.drain(..=index).collect())
    }

    /// The highest offset that was handled or given up on in this generation.
    pub(crate) fn highest_handled(&self) -> Option<Offset> {
        self.highest_handled
    }

    pub(crate) fn handled(&mut self, offsets: &[Offset]) {
        self.highest_handled = self.highest_handled.max(offsets.last().copied());
    }

    fn slot(&mut self, lane: LaneId) -> &ConsumerSlot {
        self.lane(lane).slot.get_or_insert_default()
    }

    pub(crate) fn take_slot(&mut self, lane: LaneId) -> Option<ConsumerSlot> {
        self.lane(lane).slot.take()
    }

    /// Makes the lane's next job recreate its consumer.
    pub(crate) fn invalidate_consumer(&mut self, lane: LaneId) {
        self.lane(lane).slot.iter().for_each(ConsumerSlot::invalidate);
    }

    /// The lanes that get `tick` and `eofed`: those that have had a job, or else the first.
    pub(crate) fn in_use(&mut self) -> Vec<LaneId> {
        if self.lanes.iter().all(|lane| lane.slot.is_none()) {
            self.slot(LaneId::FIRST);
        }
        self.ids(|lane| lane.slot.is_some())
    }

    pub(crate) fn with_consumers(&self) -> Vec<LaneId> {
        self.ids(|lane| lane.slot.as_ref().is_some_and(ConsumerSlot::has_usable_consumer))
    }

    pub(crate) fn into_consumers(self) -> impl Iterator<Item = ConsumerSlot> {
        self.lanes.into_iter().filter_map(|lane| lane.slot).filter(|slot| !slot.is_empty())
    }

    /// Begins a new generation, in which no lane has been given anything.
    pub(crate) fn restart(&mut self, recreate_consumers: bool) {
        (self.stale, self.highest_handled) = (self.jobs().count(), None);
        for lane in &mut self.lanes {
            (lane.markable, lane.returned, lane.closed) = (None, Vec::new(), false);
            lane.slot.iter().filter(|_| recreate_consumers).for_each(ConsumerSlot::invalidate);
        }
    }
}
