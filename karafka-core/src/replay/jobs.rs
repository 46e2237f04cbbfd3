//! Runs a route's jobs on dead letters, on the engine's [`Lanes`] and the app's workers. Marks become replay
//! progress, where the engine would enter them in its ledger.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::Receiver;
use tokio::sync::{Notify, watch};

use super::{Plan, Stop};
use crate::model::error::CommandError;
use crate::model::failure::Failure;
use crate::model::message::{LaneId, Offset, TopicPartition};
use crate::model::time::after;
use crate::processing::engine::{Lanes, RunningJob, Work};
use crate::processing::workers::Workers;
use crate::producer::dead_letter::DeadLetter;
use crate::producer::{Logs, Producer};
use crate::routing::RouteSpec;
use crate::routing::extension;
use crate::routing::handler::{
    AssignmentId, Command, Hook, Job, JobOutcome, Mailbox, Note, Scope, Services, Signal, Task, Threads,
};
use crate::telemetry::insights::InlineInsights;
use crate::telemetry::meters::Meters;

/// The percentages of the shutdown timeout after which a stop cancels a handler's call, and then a hook. The rest
/// is for the last commit.
const CALL_DEADLINE: u32 = 80;
const HOOK_DEADLINE: u32 = 90;
const LANE: LaneId = LaneId::FIRST;

/// One consumer's time with one source partition, like an assignment in the app.
struct Lane {
    scope: Arc<Scope>,
    runner: Lanes,
    /// The highest offset that the lane has been given.
    last: Offset,
    unmarked: VecDeque<DeadLetter>,
    /// Each job holds a receiver, so this closes once no `Context` is left to mark with.
    jobs: watch::Sender<()>,
}

pub(super) struct EndedJob {
    pub(super) outcome: JobOutcome,
    pub(super) pause: Option<Duration>,
    /// The handler paused, sought or saw a stop, so its success says nothing about its message.
    pub(super) own_marks_only: bool,
}

pub(super) struct Jobs<'a> {
    pub(super) plan: &'a mut Plan,
    services: Arc<Services>,
    workers: Workers,
    notes: Receiver<Note>,
    woken: Arc<Notify>,
    lanes: BTreeMap<TopicPartition, Lane>,
    assignments: u64,
    unmarked_bytes: usize,
    stop: &'a Stop,
}

impl<'a> Jobs<'a> {
    pub(super) fn new(plan: &'a mut Plan, producer: Producer, logs: Arc<dyn Logs>, stop: &'a Stop) -> Self {
        let (woken, threads, group) = (Arc::new(Notify::new()), Threads::detached(), Arc::clone(&plan.route.group));
        let wake = Arc::clone(&woken);
        let (mailbox, notes) = Mailbox::new(Arc::new(move || wake.notify_one()));
        let workers = Workers { runtime: tokio::runtime::Handle::current(), threads: threads.clone(), permits: None };
        let (insights, meters) = (Arc::new(InlineInsights::new()), Arc::new(Meters::new(&group)));
        let clock = Arc::new(SystemTime::now);
        let services =
            Arc::new(Services { group, mailbox, producer, logs, clock, insights, threads, meters, replays: true });
        Self { plan, services, workers, notes, woken, lanes: BTreeMap::new(), assignments: 0, unmarked_bytes: 0, stop }
    }

    pub(super) fn route(&self) -> &RouteSpec {
        &self.plan.route.spec
    }

    pub(super) fn partitions(&self) -> Vec<TopicPartition> {
        self.lanes.keys().cloned().collect()
    }

    pub(super) fn unmarked_bytes(&self) -> usize {
        self.unmarked_bytes
    }

    /// Whether the dead letter's lane has been given its source offset already, or a later one.
    pub(super) fn has_passed(&self, letter: &DeadLetter) -> bool {
        self.lanes.get(letter.original.topic_partition()).is_some_and(|lane| lane.last >= letter.original.offset())
    }

    pub(super) fn has_consumer(&self, partition: &TopicPartition) -> bool {
        self.lanes.get(partition).is_some_and(|lane| !lane.runner.with_consumers().is_empty())
    }

    pub(super) fn has_unmarked(&self, partition: &TopicPartition) -> bool {
        self.lanes.get(partition).is_some_and(|lane| !lane.unmarked.is_empty())
    }

    /// Keeps a dead letter until it is marked. Call it before running the job that consumes it.
    pub(super) fn admit(&mut self, letter: DeadLetter) {
        let (partition, last) = (letter.original.topic_partition(), letter.original.offset());
        let lane = self.lanes.entry(partition.clone()).or_insert_with(|| {
            self.assignments += 1;
            let (id, route) = (AssignmentId(self.assignments), Arc::clone(&self.plan.route.spec));
            let scope = Arc::new(Scope::new(
                id,
                partition.clone(),
                route,
                Arc::clone(&self.services),
                None,
                Default::default(),
            ));
            Lane { scope, runner: Lanes::default(), last, unmarked: VecDeque::new(), jobs: watch::Sender::new(()) }
        });
        lane.last = last;
        self.unmarked_bytes += letter.original.weight();
        lane.unmarked.push_back(letter);
    }

    /// Runs a job to its end, or until a stop's deadline.
    pub(super) async fn run(&mut self, partition: &TopicPartition, task: Task, attempt: u32) -> EndedJob {
        let Some(lane) = self.lanes.get_mut(partition) else {
            return EndedJob { outcome: Ok(()).into(), pause: None, own_marks_only: false };
        };
        let (stop, scope, consumes) = (self.stop, Arc::clone(&lane.scope), matches!(task, Task::Consume(_)));
        let mut is_stopping = matches!(task, Task::Hook(Hook::Shutdown));
        if is_stopping {
            scope.coordinator.request_stop();
        }
        let mut job = Job::new(&scope, LANE, Some(lane.last));
        job.attempt = attempt;
        (job.span, job.alive) = (consumes.then_some(lane.last..=lane.last), Some(lane.jobs.subscribe()));
        let (job, offsets) = (Arc::new(job), Vec::from_iter(consumes.then_some(lane.last)));
        self.workers.run(lane.runner.start(Arc::clone(&job), task, extension::Plan::on(LANE), offsets, Instant::now()));

        let mut pause = None;
        let outcome = loop {
            let note = tokio::select! {
                biased;
                _ = stop.requested(), if !is_stopping => {
                    scope.coordinator.request_stop();
                    is_stopping = true;
                    continue;
                }
                () = stop.deadline(if consumes { CALL_DEADLINE } else { HOOK_DEADLINE }) => {
                    job.abandon();
                    self.workers.run(Work::Cancel(Arc::clone(&job)));
                    break Err(Failure::interrupted()).into();
                }
                note = self.next_note() => note,
            };
            let is_ours = |other: &Arc<Job>| Arc::ptr_eq(other, &job);
            match note {
                Note::JobEnded { job, outcome } if is_ours(&job) => break outcome,
                Note::FromJob { job, command: Command::Pause(wait), .. } if is_ours(&job) => pause = Some(wait),
                Note::FromJob { command: Command::Resume, .. } => pause = pause.and(Some(Duration::ZERO)),
                note => {
                    // The note may ask for a commit, which must cover the marks made before it.
                    let marked = self.lanes.get(partition).and_then(|lane| highest_mark(lane.runner.job_on(LANE)?));
                    self.mark(&scope, marked);
                    self.handle(note).await;
                }
            }
        };
        if let Some((ended, cleanup)) = self.lanes.get_mut(partition).and_then(|lane| lane.runner.end(LANE)) {
            self.mark(&scope, highest_mark(&ended));
            cleanup.into_iter().for_each(|work| self.workers.run(work));
        }
        EndedJob { outcome, pause, own_marks_only: job.has(Signal::OwnMarksOnly) }
    }

    async fn next_note(&self) -> Note {
        loop {
            if let Ok(note) = self.notes.try_recv() {
                return note;
            }
            self.woken.notified().await;
        }
    }

    async fn handle(&mut self, note: Note) {
        match note {
            Note::LateMark { job, offset, .. } => self.mark(&job.scope, Some(offset)),
            Note::FromJob { command: Command::Commit, reply: Some(reply), .. } => {
                reply.send(self.plan.progress.store().await.map_err(Into::into));
            }
            Note::FromJob { reply: Some(reply), .. } => {
                reply.send(Err(CommandError::Refused("cannot seek during a replay of dead letters".into())));
            }
            _ => {}
        }
    }

    /// Finishes the dead letters up to `offset`. A mark from an earlier assignment of the partition is ignored.
    fn mark(&mut self, scope: &Scope, offset: Option<Offset>) {
        let lane = self.lanes.get_mut(scope.partition());
        let Some(lane) = lane.filter(|lane| lane.scope.id == scope.id && offset <= Some(lane.last)) else { return };
        let covered = lane.unmarked.partition_point(|letter| Some(letter.original.offset()) <= offset);
        for letter in lane.unmarked.drain(..covered) {
            self.plan.progress.finish(&letter.partition, letter.offset..letter.offset.next());
            self.plan.counts.replayed += 1;
            self.unmarked_bytes -= letter.original.weight();
        }
    }

    /// Tells the handler's own tasks to stop, and waits for their marks while any of them still holds a `Context`.
    pub(super) async fn await_marks(&mut self, partition: &TopicPartition) {
        let Some(lane) = self.lanes.get(partition) else { return };
        lane.scope.coordinator.request_stop();
        let (jobs, stop, deadline) = (lane.jobs.clone(), self.stop, after(Instant::now(), self.stop.timeout));
        while self.has_unmarked(partition) {
            tokio::select! {
                note = self.next_note() => self.handle(note).await,
                () = jobs.closed() => return,
                () = tokio::time::sleep_until(deadline.into()) => return,
                () = stop.deadline(HOOK_DEADLINE) => return,
            }
        }
    }

    /// Waits for the sends that the handler's own tasks made between jobs.
    pub(super) async fn await_sends(&mut self, partition: &TopicPartition) -> Result<(), Failure> {
        let Some(lane) = self.lanes.get(partition).filter(|_| self.route().manual_offsets) else { return Ok(()) };
        tokio::select! {
            biased;
            result = lane.scope.send_logs.settle(LANE) => result,
            () = self.stop.deadline(HOOK_DEADLINE) => Ok(()),
        }
    }

    /// Takes the partition's unmarked dead letters out of its lane. The consumer stays.
    pub(super) fn take_unmarked(&mut self, partition: &TopicPartition) -> Vec<DeadLetter> {
        let letters =
            Vec::from_iter(self.lanes.get_mut(partition).into_iter().flat_map(|lane| lane.unmarked.drain(..)));
        self.unmarked_bytes -= letters.iter().map(|letter| letter.original.weight()).sum::<usize>();
        letters
    }

    /// Drops the partition's lane and its consumer, without a hook. Returns its unmarked dead letters.
    pub(super) async fn remove(&mut self, partition: &TopicPartition) -> Vec<DeadLetter> {
        self.lanes.get(partition).into_iter().for_each(|lane| lane.scope.closed.store(true, SeqCst));
        while let Ok(note) = self.notes.try_recv() {
            self.handle(note).await;
        }
        let letters = self.take_unmarked(partition);
        if let Some(Lane { scope, runner, .. }) = self.lanes.remove(partition) {
            scope.coordinator.request_stop();
            runner.into_consumers().for_each(|slot| self.workers.run(Work::DropConsumer(slot)));
        }
        letters
    }
}

/// A replay's offsets rise within a lane, so the highest mark covers all the others.
fn highest_mark(job: &RunningJob) -> Option<Offset> {
    let (done, earlier, _) = job.read_marks();
    job.offsets().iter().take(done).copied().chain(earlier.into_iter().flatten()).max()
}
