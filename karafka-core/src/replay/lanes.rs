//! Runs a route's jobs on dead letters, with a lane for each source partition, and turns their marks into progress.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use tokio::sync::{Notify, watch};

use super::{Plan, Stop};
use crate::dead_letter::DeadLetter;
use crate::engine::Work;
use crate::error::CommandError;
use crate::failure::Failure;
use crate::handler::{
    AssignmentId, Command, ConsumerSlot, Hook, Job, JobOutcome, Mailbox, Note, Scope, Services, Signal, Task, Threads,
};
use crate::insights::InlineInsights;
use crate::message::{LaneId, Offset, TopicPartition};
use crate::meters::Meters;
use crate::producer::Producer;
use crate::routing::RouteSpec;
use crate::time::after;
use crate::workers::Workers;

/// The percentages of the shutdown timeout after which a stop cancels a handler's call, and then a hook. The rest
/// is for the last commit.
const CALL_DEADLINE: u32 = 80;
const HOOK_DEADLINE: u32 = 90;

/// One consumer's time with one source partition, like an assignment in the app.
struct Lane {
    scope: Arc<Scope>,
    slot: ConsumerSlot,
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

pub(super) struct Lanes<'a> {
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

impl<'a> Lanes<'a> {
    pub(super) fn new(plan: &'a mut Plan, producer: Producer, stop: &'a Stop) -> Self {
        let (woken, threads, group) = (Arc::new(Notify::new()), Threads::detached(), Arc::clone(&plan.route.group));
        let wake = Arc::clone(&woken);
        let (mailbox, notes) = Mailbox::new(Arc::new(move || wake.notify_one()));
        let workers = Workers { runtime: tokio::runtime::Handle::current(), threads: threads.clone(), permits: None };
        let (insights, meters) = (Arc::new(InlineInsights::new()), Arc::new(Meters::new(&group)));
        let services = Arc::new(Services { group, mailbox, producer, insights, threads, meters, replays: true });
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
        self.lanes.get(partition).is_some_and(|lane| lane.slot.has_usable_consumer())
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
            let scope = Arc::new(Scope::new(id, partition.clone(), route, Arc::clone(&self.services), None, None));
            Lane { scope, slot: ConsumerSlot::default(), last, unmarked: VecDeque::new(), jobs: watch::Sender::new(()) }
        });
        lane.last = last;
        self.unmarked_bytes += letter.original.weight();
        lane.unmarked.push_back(letter);
    }

    /// Runs a job to its end, or until a stop's deadline.
    pub(super) async fn run(&mut self, partition: &TopicPartition, task: Task) -> EndedJob {
        let Some(lane) = self.lanes.get(partition) else {
            return EndedJob { outcome: Ok(()).into(), pause: None, own_marks_only: false };
        };
        let (stop, consumes) = (self.stop, matches!(task, Task::Consume(_)));
        let mut job = Job::new(&lane.scope, LaneId::FIRST, Some(lane.last));
        (job.span, job.alive) = (consumes.then_some(lane.last..=lane.last), Some(lane.jobs.subscribe()));
        let (job, slot) = (Arc::new(job), self.route().handler.has_instances().then(|| lane.slot.clone()));
        let mut is_stopping = matches!(task, Task::Hook(Hook::Shutdown));
        if is_stopping {
            job.scope.coordinator.request_stop();
        }
        self.workers.run(Work::Start { job: Arc::clone(&job), task, slot, limit: self.route().timeout });

        let mut pause = None;
        let outcome = loop {
            let note = tokio::select! {
                biased;
                _ = stop.requested(), if !is_stopping => {
                    job.scope.coordinator.request_stop();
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
                    self.collect_marks(&job);
                    self.handle(note).await;
                }
            }
        };
        job.signal(Signal::Ended);
        self.collect_marks(&job);
        // An abandoned thread may yet put its consumer back.
        if let Some(lane) = self.lanes.get_mut(partition).filter(|_| job.has(Signal::Abandoned)) {
            self.workers.run(Work::DropConsumer(std::mem::take(&mut lane.slot)));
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
            Note::LateMark { job, offset, .. } => self.mark(&job, offset),
            Note::FromJob { command: Command::Commit, reply: Some(reply), .. } => {
                reply.send(self.plan.progress.store().await.map_err(Into::into));
            }
            Note::FromJob { reply: Some(reply), .. } => {
                reply.send(Err(CommandError::Refused("cannot seek during a replay of dead letters".into())));
            }
            _ => {}
        }
    }

    fn collect_marks(&mut self, job: &Job) {
        let (handled, marks, _) = job.progress();
        let succeeded = job.markable.filter(|_| !self.route().manual_offsets && handled > 0);
        marks.chain(succeeded).for_each(|offset| self.mark(job, offset));
    }

    fn mark(&mut self, job: &Job, offset: Offset) {
        let lane = self.lanes.get_mut(job.scope.partition());
        let Some(lane) = lane.filter(|lane| lane.scope.id == job.scope.id && offset <= lane.last) else { return };
        let covered = lane.unmarked.partition_point(|letter| letter.original.offset() <= offset);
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

    /// Waits for the sends that the handler's own tasks made between jobs, as the end of an empty job would.
    pub(super) async fn await_sends(&mut self, partition: &TopicPartition) -> Result<(), Failure> {
        let Some(lane) = self.lanes.get(partition).filter(|_| self.route().manual_offsets) else { return Ok(()) };
        let job = Arc::new(Job::new(&lane.scope, LaneId::FIRST, None));
        job.sends.open(&job);
        let result = tokio::select! {
            biased;
            outcome = job.sends.settle(&job, Ok(()).into()) => outcome.result,
            () = self.stop.deadline(HOOK_DEADLINE) => Ok(()),
        };
        job.sends.close(&job);
        result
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
        if let Some(Lane { scope, slot, .. }) = self.lanes.remove(partition) {
            scope.coordinator.request_stop();
            if !slot.is_empty() {
                self.workers.run(Work::DropConsumer(slot));
            }
        }
        letters
    }
}
