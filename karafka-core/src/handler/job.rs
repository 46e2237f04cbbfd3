//! What a job shares with the listener while it runs. Marks are atomics that the listener reads
//! when it commits, so a mark costs no lock and no message.

use std::any::Any;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::sends::{Effect, LaneLogs, SendLog, Suspects};
use super::{JobSends, Mailbox, Note, Threads};
use crate::commit_metadata::TEXT_OVERHEAD;
use crate::coordinator::Coordinator;
use crate::error::CommandError;
use crate::failure::Failure;
use crate::insights::InlineInsights;
use crate::message::{LaneId, Offset, TopicPartition};
use crate::meters::Meters;
use crate::producer::{Producer, Transact};
use crate::routing::RouteSpec;
use crate::statistics::PartitionStatistics;
use crate::subscription::SubscriptionGroup;

/// Names one assignment of one partition. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AssignmentId(pub(crate) u64);

/// Counts the seeks within an assignment. What a job of an older generation does changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

/// What all the jobs of a subscription group use.
pub(crate) struct Services {
    pub(crate) group: Arc<SubscriptionGroup>,
    pub(crate) mailbox: Mailbox,
    pub(crate) producer: Producer,
    pub(crate) insights: Arc<InlineInsights>,
    pub(crate) threads: Threads,
    pub(crate) meters: Arc<Meters>,
    /// The messages are dead letters that are being replayed.
    pub(crate) replays: bool,
}

/// What all the jobs of an assignment share.
pub(crate) struct Scope {
    pub(crate) id: AssignmentId,
    pub(crate) coordinator: Coordinator,
    pub(crate) route: Arc<RouteSpec>,
    pub(crate) services: Arc<Services>,
    pub(crate) extension: Option<Arc<dyn Any + Send + Sync>>,
    pub(crate) fingerprint: u64,
    generation: AtomicU64,
    /// Set when the last commit has been decided on, after which a mark would be ignored.
    pub(crate) closed: AtomicBool,
    /// Blocking calls that were abandoned, and haven't returned.
    pub(crate) strays: AtomicUsize,
    /// The consumer's own text in the partition's commits, and the most bytes that it may have.
    pub(crate) text: Mutex<Arc<str>>,
    pub(crate) longest_text: AtomicUsize,
    pub(crate) transact: Option<Arc<dyn Transact>>,
    pub(super) send_logs: LaneLogs,
    pub(super) suspects: Suspects,
}

impl Scope {
    pub(crate) fn new(
        id: AssignmentId,
        partition: TopicPartition,
        route: Arc<RouteSpec>,
        services: Arc<Services>,
        extension: Option<Arc<dyn Any + Send + Sync>>,
        transact: Option<Arc<dyn Transact>>,
    ) -> Self {
        let (fingerprint, generation, closed) = (partition.fingerprint(), AtomicU64::new(0), AtomicBool::new(false));
        Self {
            id,
            coordinator: Coordinator::new(partition),
            text: Mutex::default(),
            longest_text: AtomicUsize::new(route.offset_metadata_limit.saturating_sub(TEXT_OVERHEAD)),
            transact,
            route,
            services,
            extension,
            fingerprint,
            generation,
            closed,
            strays: AtomicUsize::new(0),
            send_logs: LaneLogs::default(),
            suspects: Suspects::default(),
        }
    }

    pub(crate) fn partition(&self) -> &TopicPartition {
        self.coordinator.partition()
    }

    #[inline]
    pub(crate) fn generation(&self) -> Generation {
        Generation(self.generation.load(Acquire))
    }

    pub(crate) fn next_generation(&self) {
        self.generation.fetch_add(1, Release);
    }

    /// Drops a value of the user's. A panic in that is reported, and fails no job.
    pub(crate) fn discard<T>(&self, value: T) {
        if let Err(panic) = Failure::catch(|| drop(value)) {
            self.services.mailbox.post(Note::DropPanicked { partition: self.partition().clone(), panic });
        }
    }

    pub(crate) fn insights(&self, now: Instant) -> Option<PartitionStatistics> {
        self.services.insights.find(self.services.group.consumer_group(), self.partition(), now)
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.partition().fmt(f)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// It paused, sought, or saw that it should stop. Its success marks nothing.
    OwnMarksOnly = 1,
    /// The listener wants the lane back after the current message.
    Yield = 2,
    /// The listener has read its marks for the last time.
    Ended = 4,
    /// Its consumer instance is being made, so a failure is no message's fault.
    Opening = 8,
    /// The hook that it ran is the trait's default, and needn't run again.
    UnusedHook = 16,
    /// It timed out or was cancelled. A blocking one may still be running.
    Abandoned = 32,
    /// It waits for the app's cap on concurrency, or for its transaction.
    Queued = 64,
    /// It got no thread, which is no message's fault either.
    Threadless = 128,
    /// Its handler did its part, and its transaction failed.
    Uncommitted = 256,
    /// That transaction is known not to be committed.
    Aborted = 512,
    /// It has used up half the time that its transaction may be open.
    Overdue = 1024,
}

const NONE: i64 = i64::MIN;

/// A consumer's own text, and the message that it was stored with.
#[derive(Clone)]
pub(crate) struct Remark {
    pub(crate) offset: Offset,
    pub(crate) text: Arc<str>,
}

pub(crate) struct Job {
    pub(crate) scope: Arc<Scope>,
    pub(crate) lane: LaneId,
    pub(crate) generation: Generation,
    pub(crate) attempt: u32,
    /// From its first message to its last; a hook has none.
    pub(crate) span: Option<RangeInclusive<Offset>>,
    /// The highest offset that its lane has been given.
    pub(crate) markable: Option<Offset>,
    /// It fills a hole during a stop, so it isn't told to stop.
    pub(crate) closes_hole: bool,
    /// It gives its later messages back when its handler has waited this long on one.
    pub(crate) sheds_after: Option<Duration>,
    /// How long it took, if its handler never waited.
    pub(crate) busy_for: OnceLock<Duration>,
    /// The highest marks inside and outside the span.
    marks: [AtomicI64; 2],
    /// Its lock is held around a mark with text, so that no commit has one without the other.
    remark: Mutex<Option<Remark>>,
    /// What sends into its transaction.
    pub(crate) producer: OnceLock<Producer>,
    pub(crate) sends: JobSends,
    /// How many messages its handler has succeeded with, and how many of those have nothing unacknowledged.
    returned: AtomicUsize,
    handled: AtomicUsize,
    flags: AtomicU16,
    /// If the route has a timeout: when the job began, and how long after that the current call did.
    watch: OnceLock<tokio::time::Instant>,
    call_began: AtomicU64,
    /// The index of the current call's message, and of the one that timed out.
    calling: AtomicUsize,
    timed_out_at: OnceLock<usize>,
    /// The index of the message whose unawaited send has failed.
    pub(super) send_failed_at: OnceLock<usize>,
    pub(crate) abort: OnceLock<AbortHandle>,
}

impl Job {
    pub(crate) fn new(scope: &Arc<Scope>, lane: LaneId, markable: Option<Offset>) -> Self {
        Self {
            scope: Arc::clone(scope),
            lane,
            generation: scope.generation(),
            attempt: 1,
            span: None,
            markable,
            closes_hole: false,
            sheds_after: None,
            busy_for: OnceLock::new(),
            marks: [AtomicI64::new(NONE), AtomicI64::new(NONE)],
            remark: Mutex::default(),
            producer: OnceLock::new(),
            sends: JobSends::default(),
            returned: AtomicUsize::new(0),
            handled: AtomicUsize::new(0),
            flags: AtomicU16::new(0),
            watch: OnceLock::new(),
            call_began: AtomicU64::new(0),
            calling: AtomicUsize::new(0),
            timed_out_at: OnceLock::new(),
            send_failed_at: OnceLock::new(),
            abort: OnceLock::new(),
        }
    }

    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        self.generation == self.scope.generation()
    }

    #[inline]
    pub(crate) fn has(&self, flag: Flag) -> bool {
        self.flags.load(SeqCst) & flag as u16 != 0
    }

    /// Whether it failed before or after its handler's call.
    pub(crate) fn is_blameless(&self) -> bool {
        self.has(Flag::Opening) || self.has(Flag::Threadless) || self.has(Flag::Uncommitted)
    }

    pub(crate) fn set(&self, flag: Flag) {
        self.flags.fetch_or(flag as u16, SeqCst);
    }

    pub(crate) fn unset(&self, flag: Flag) {
        self.flags.fetch_and(!(flag as u16), SeqCst);
    }

    /// Makes sure that a thread which is still in the handler neither goes on nor succeeds.
    pub(crate) fn abandon(&self) {
        self.flags.fetch_or(Flag::Abandoned as u16 | Flag::Yield as u16 | Flag::OwnMarksOnly as u16, SeqCst);
    }

    /// The marker stores and then looks for [`Flag::Ended`]; the listener sets that and then
    /// loads. So one of the two always sees the other.
    #[inline]
    pub(crate) fn mark(&self, offset: Offset, text: Option<&Arc<str>>) {
        let _together = text.map(|text| {
            let mut remark = self.remark.lock();
            remark.take_if(|earlier| earlier.offset <= offset);
            remark.get_or_insert_with(|| Remark { offset, text: Arc::clone(text) });
            remark
        });
        let outside = !self.span.as_ref().is_some_and(|span| span.contains(&offset));
        self.marks[usize::from(outside)].fetch_max(offset.get(), SeqCst);
    }

    /// Makes a handler's mark count, also if the job has ended.
    #[inline]
    pub(super) fn accept_mark(self: &Arc<Self>, offset: Offset, text: Option<Arc<str>>) -> Result<(), CommandError> {
        let given = Some(offset) <= self.markable;
        if given {
            self.mark(offset, text.as_ref());
        }
        if self.check_mark(offset)? {
            self.scope.services.mailbox.post(Note::LateMark { job: Arc::clone(self), offset, text });
        }
        Ok(())
    }

    /// Whether a mark comes after the job's end, or why it can't count.
    #[inline]
    pub(super) fn check_mark(&self, offset: Offset) -> Result<bool, CommandError> {
        if !self.has(Flag::Ended) {
            let foreign = || CommandError::ForeignMessage { partition: self.scope.partition().clone(), offset };
            return if Some(offset) <= self.markable { Ok(false) } else { Err(foreign()) };
        }
        if !self.scope.route.manual_offsets {
            return Err(CommandError::Refused(
                "cannot mark after the job has ended, unless the route has manual offsets".into(),
            ));
        }
        if self.scope.closed.load(SeqCst) { Err(CommandError::Stopped) } else { Ok(true) }
    }

    /// The log of its sends, if that may hold something back.
    #[inline]
    pub(super) fn busy_log(&self) -> Option<&SendLog> {
        self.sends.log().filter(|log| !log.is_clear())
    }

    /// Gives back its messages after the one at `index`.
    pub(super) fn shed_after(self: &Arc<Self>, index: usize) {
        match self.busy_log() {
            Some(log) => log.shed_after(self, index),
            None => Effect::Shed(index).apply(self),
        }
    }

    /// How many messages it has handled, its marks and its text, as of one moment.
    pub(crate) fn progress(&self) -> (usize, impl Iterator<Item = Offset> + use<>, Option<Remark>) {
        let remark = self.remark.lock();
        let (handled, marks) = (self.handled(), self.marks.each_ref().map(|mark| mark.load(SeqCst)));
        (handled, marks.into_iter().filter(|mark| *mark != NONE).map(Offset::new), remark.clone())
    }

    /// Counts the first `count` messages as handled once their sends are acknowledged, unless only
    /// the job's own marks count. Returns whether the job should go on to another message.
    #[inline]
    pub(crate) fn succeeded_through(self: &Arc<Self>, count: usize) -> bool {
        if self.has(Flag::OwnMarksOnly) {
            return false;
        }
        self.returned.store(count, Release);
        if let Some(log) = self.busy_log() {
            return log.call_succeeded(self, count);
        }
        self.set_handled(count);
        true
    }

    #[inline]
    pub(super) fn set_handled(&self, count: usize) {
        self.handled.store(count, Release);
    }

    pub(super) fn returned(&self) -> usize {
        self.returned.load(Acquire)
    }

    pub(crate) fn handled(&self) -> usize {
        self.handled.load(Acquire)
    }

    /// Restarts the timeout, and says whether the job should make another call.
    #[inline]
    pub(crate) fn begin_call(&self) -> bool {
        if let Some(began) = self.watch.get() {
            self.call_began.store(u64::try_from(began.elapsed().as_nanos()).unwrap_or(u64::MAX), Relaxed);
            self.calling.store(self.returned(), Release);
        }
        !self.has(Flag::Yield)
    }

    /// The index of the current call's message, and when the call began. The first use starts the watch.
    pub(crate) fn current_call(&self) -> (usize, tokio::time::Instant) {
        // In this order, a race can only pair an index with a later start.
        let index = self.calling.load(Acquire);
        (
            index,
            *self.watch.get_or_init(tokio::time::Instant::now) + Duration::from_nanos(self.call_began.load(Relaxed)),
        )
    }

    pub(crate) fn time_out(&self, index: usize) {
        self.timed_out_at.get_or_init(|| index);
        self.abandon();
    }

    /// The index of the message that a failure belongs to, for a handler that takes one at a time.
    /// A thread that has timed out may still have finished its message a moment later.
    pub(crate) fn failed_at(&self) -> usize {
        self.send_failed_at.get().or(self.timed_out_at.get()).copied().unwrap_or_else(|| self.returned())
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("partition", &self.scope)
            .field("lane", &self.lane)
            .field("span", &self.span)
            .finish_non_exhaustive()
    }
}
