//! Runs a route's handler on letters, with the workers that run it in the app, and records what it finishes.
//!
//! It stands in for the engine, which expects a partition's offsets to rise and to be in its log.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crossbeam_channel::Receiver;
use tokio::sync::Notify;

use super::Sender;
use super::progress::Progress;
use super::stop::Stop;
use crate::dead_letter::DeadLetter;
use crate::engine::Work;
use crate::error::CommandError;
use crate::failure::Failure;
use crate::handler::{
    AssignmentId, Command, ConsumerSlot, Hook, Job, Mailbox, Note, Scope, Services, Signal, Task, Threads,
};
use crate::insights::InlineInsights;
use crate::message::{LaneId, Offset, TopicPartition};
use crate::meters::Meters;
use crate::producer::Producer;
use crate::routing::RouteSpec;
use crate::workers::Workers;

/// How often a wait for marks looks whether any can still come.
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// What an assignment is to the app: one instance's time with one source partition. The offsets
/// that it is given rise, so a mark covers all before it.
struct Sitting {
    scope: Arc<Scope>,
    seat: ConsumerSlot,
    last: Offset,
    unmarked: VecDeque<DeadLetter>,
}

pub(super) struct Ended {
    pub(super) result: Result<(), Failure>,
    pub(super) pause: Option<Duration>,
    pub(super) never_ran: bool,
    /// It paused, sought or saw a stop, so its success says nothing of its letter.
    pub(super) broke_off: bool,
}

pub(super) struct Jobs<'a> {
    route: Arc<RouteSpec>,
    services: Arc<Services>,
    workers: Workers,
    notes: Receiver<Note>,
    woken: Arc<Notify>,
    sittings: BTreeMap<TopicPartition, Sitting>,
    assignments: u64,
    stop: &'a Stop,
    pub(super) progress: &'a mut Progress,
    /// How many letters are done.
    pub(super) replayed: u64,
    /// What the unmarked letters take.
    pub(super) held_bytes: usize,
}

impl<'a> Jobs<'a> {
    pub(super) fn new(sender: &Sender, producer: Producer, progress: &'a mut Progress, stop: &'a Stop) -> Self {
        let (woken, threads) = (Arc::new(Notify::new()), Threads::detached());
        let wake = Arc::clone(&woken);
        let (mailbox, notes) = Mailbox::new(Arc::new(move || wake.notify_one()));
        let services = Services {
            group: Arc::clone(&sender.group),
            mailbox,
            producer,
            insights: Arc::new(InlineInsights::new()),
            threads: threads.clone(),
            meters: Arc::new(Meters::new(&sender.group)),
            replays: true,
        };
        Self {
            route: Arc::clone(&sender.route),
            services: Arc::new(services),
            workers: Workers { runtime: tokio::runtime::Handle::current(), threads, permits: None },
            notes,
            woken,
            sittings: BTreeMap::new(),
            assignments: 0,
            stop,
            progress,
            replayed: 0,
            held_bytes: 0,
        }
    }

    pub(super) fn partitions(&self) -> Vec<TopicPartition> {
        self.sittings.keys().cloned().collect()
    }

    /// Whether the letter's partition has been given its offset, or a later one.
    pub(super) fn is_past(&self, letter: &DeadLetter) -> bool {
        self.sittings.get(letter.original.topic_partition()).is_some_and(|at| at.last >= letter.original.offset())
    }

    pub(super) fn has_instance(&self, partition: &TopicPartition) -> bool {
        self.sittings.get(partition).is_some_and(|sitting| sitting.seat.has_usable_consumer())
    }

    pub(super) fn has_unmarked(&self, partition: &TopicPartition) -> bool {
        self.sittings.get(partition).is_some_and(|sitting| !sitting.unmarked.is_empty())
    }

    /// Keeps a letter until it is marked. To call before it is consumed.
    pub(super) fn admit(&mut self, letter: DeadLetter) {
        let (partition, offset) = (letter.original.topic_partition(), letter.original.offset());
        let sitting = self.sittings.entry(partition.clone()).or_insert_with(|| {
            self.assignments += 1;
            let (id, route, services) =
                (AssignmentId(self.assignments), Arc::clone(&self.route), Arc::clone(&self.services));
            let scope = Arc::new(Scope::new(id, partition.clone(), route, services, None, None));
            Sitting { scope, seat: ConsumerSlot::default(), last: offset, unmarked: VecDeque::new() }
        });
        sitting.last = offset;
        self.held_bytes += letter.original.weight();
        sitting.unmarked.push_back(letter);
    }

    /// Runs a task to its end, or until a stop has no more time for it.
    pub(super) async fn call(&mut self, partition: &TopicPartition, task: Task) -> Ended {
        let Some(sitting) = self.sittings.get(partition) else {
            return Ended { result: Ok(()), pause: None, never_ran: false, broke_off: false };
        };
        let (stop, consumes) = (self.stop, matches!(task, Task::Consume(_)));
        let mut job = Job::new(&sitting.scope, LaneId::FIRST, Some(sitting.last));
        job.span = consumes.then_some(sitting.last..=sitting.last);
        let (job, seat) = (Arc::new(job), self.route.handler.has_instances().then(|| sitting.seat.clone()));
        let mut is_told = matches!(task, Task::Hook(Hook::Shutdown));
        if is_told {
            job.scope.coordinator.request_stop();
        }
        self.workers.run(Work::Start { job: Arc::clone(&job), task, slot: seat, limit: self.route.timeout });

        let mut pause = None;
        let outcome = loop {
            let note = tokio::select! {
                biased;
                _ = stop.asked(), if !is_told => {
                    job.scope.coordinator.request_stop();
                    is_told = true;
                    continue;
                }
                // The rest of the time is for the hooks, and then for the last commit.
                () = stop.spent(if consumes { 8 } else { 9 }) => {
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
                    self.harvest(&job);
                    self.obey(note).await;
                }
            }
        };
        job.signal(Signal::Ended);
        self.harvest(&job);
        // An abandoned thread may yet put its instance back.
        if let Some(sitting) = self.sittings.get_mut(partition).filter(|_| job.has(Signal::Abandoned)) {
            self.workers.run(Work::DropConsumer(std::mem::take(&mut sitting.seat)));
        }
        Ended {
            never_ran: outcome.is_blameless(),
            result: outcome.result,
            pause,
            broke_off: job.has(Signal::OwnMarksOnly),
        }
    }

    async fn next_note(&self) -> Note {
        loop {
            if let Ok(note) = self.notes.try_recv() {
                return note;
            }
            self.woken.notified().await;
        }
    }

    async fn obey(&mut self, note: Note) {
        match note {
            Note::LateMark { job, offset, .. } => self.mark(&job, offset),
            Note::FromJob { command: Command::Commit, reply: Some(reply), .. } => {
                reply.send(self.progress.store().await.map_err(Into::into));
            }
            Note::FromJob { reply: Some(reply), .. } => {
                reply.send(Err(CommandError::Refused("cannot seek during a replay of dead letters".into())));
            }
            _ => {}
        }
    }

    fn harvest(&mut self, job: &Job) {
        let (handled, marks, _) = job.progress();
        let succeeded = job.markable.filter(|_| !self.route.manual_offsets && handled > 0);
        marks.chain(succeeded).for_each(|offset| self.mark(job, offset));
    }

    fn mark(&mut self, job: &Job, offset: Offset) {
        let sitting = self.sittings.get_mut(job.scope.partition());
        let Some(sitting) = sitting.filter(|sitting| sitting.scope.id == job.scope.id && offset <= sitting.last) else {
            return;
        };
        let covered = sitting.unmarked.partition_point(|letter| letter.original.offset() <= offset);
        for letter in sitting.unmarked.drain(..covered) {
            self.progress.finish(&letter.partition, letter.offset..letter.offset.next());
            self.held_bytes -= letter.original.weight();
            self.replayed += 1;
        }
    }

    /// Waits while letters are unmarked, and some task of the handler's has a context to mark them with.
    pub(super) async fn await_marks(&mut self, partition: &TopicPartition, limit: Duration) {
        let (began, stop) = (tokio::time::Instant::now(), self.stop);
        self.sittings.get(partition).into_iter().for_each(|sitting| sitting.scope.coordinator.request_stop());
        let may_come = |sitting: &Sitting| !sitting.unmarked.is_empty() && Arc::strong_count(&sitting.scope) > 1;
        while self.sittings.get(partition).is_some_and(may_come) && began.elapsed() < limit {
            tokio::select! {
                note = self.next_note() => self.obey(note).await,
                () = tokio::time::sleep(LOOK_AGAIN) => {}
                () = stop.spent(9) => return,
            }
        }
    }

    /// Gives up on the partition's unmarked letters, and returns them. The instance stays.
    pub(super) fn take_unmarked(&mut self, partition: &TopicPartition) -> Vec<DeadLetter> {
        let sitting = self.sittings.get_mut(partition);
        let letters: Vec<_> = sitting.into_iter().flat_map(|sitting| sitting.unmarked.drain(..)).collect();
        self.held_bytes -= letters.iter().map(|letter| letter.original.weight()).sum::<usize>();
        letters
    }

    /// Drops the partition's instance without a hook, and keeps its unmarked letters. Returns their number.
    pub(super) async fn reseat(&mut self, partition: &TopicPartition) -> usize {
        let letters = self.retire(partition).await;
        let count = letters.len();
        letters.into_iter().for_each(|letter| self.admit(letter));
        count
    }

    /// Drops the partition's instance without a hook, and returns its unmarked letters.
    pub(super) async fn retire(&mut self, partition: &TopicPartition) -> Vec<DeadLetter> {
        self.sittings.get(partition).into_iter().for_each(|sitting| sitting.scope.closed.store(true, SeqCst));
        while let Ok(note) = self.notes.try_recv() {
            self.obey(note).await;
        }
        let letters = self.take_unmarked(partition);
        if let Some(Sitting { scope, seat, .. }) = self.sittings.remove(partition) {
            scope.coordinator.request_stop();
            if !seat.is_empty() {
                self.workers.run(Work::DropConsumer(seat));
            }
        }
        letters
    }
}
