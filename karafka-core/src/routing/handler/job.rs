//! What a job shares with the listener while it runs. Marks are atomics that the listener reads
//! when it commits, so a mark costs no lock and no message.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::scope::Generation;
use super::sends::{Effect, SendLog};
use super::{JobSends, Note, Scope};
use crate::model::error::CommandError;
use crate::model::message::{LaneId, Offset};
use crate::producer::Producer;

/// An instruction to a running job. A signal is never withdrawn.
#[derive(Clone, Copy)]
pub(crate) enum Signal {
    /// Take no further message.
    Yield = 1,
    /// Returning `Ok` marks nothing, because the handler paused, sought or saw a stop.
    OwnMarksOnly = 2,
    /// The job timed out or was cancelled. A blocking handler's thread may still be running.
    Abandoned = 4,
    /// The listener has read the job's marks for the last time.
    Ended = 8,
    /// Like `Yield`, once the job has handled a message.
    WrapUp = 16,
    /// The job's transaction has aborted without waiting for it, so its sends fail.
    LeftBehind = 32,
}

/// What a job is doing right now.
#[derive(Clone, Copy)]
pub(crate) enum Activity {
    Running,
    /// Waiting for the runtime, for the app's concurrency limit, or for a step of its transaction.
    Queued,
    CreatingConsumer,
    /// Running a hook that the consumer doesn't implement.
    DefaultHook,
}

const NONE: i64 = i64::MIN;

/// The user's offset metadata, and the message that it was stored with.
#[derive(Clone)]
pub(crate) struct OffsetMetadata {
    pub(crate) offset: Offset,
    pub(crate) text: Arc<str>,
}

pub(crate) struct Job {
    pub(crate) scope: Arc<Scope>,
    pub(crate) lane: LaneId,
    pub(crate) generation: Generation,
    pub(crate) attempt: u32,
    /// The offsets of the first and last message. `None` for a hook.
    pub(crate) span: Option<RangeInclusive<Offset>>,
    /// The highest offset given to the lane so far.
    pub(crate) markable: Option<Offset>,
    /// The job runs during a stop, to finish messages below ones that are done. It isn't told to stop.
    pub(crate) closes_hole: bool,
    /// After the handler has waited this long on one message, the job returns its later messages.
    pub(crate) sheds_after: Option<Duration>,
    /// The job's duration, if the handler never waited.
    pub(crate) busy_for: OnceLock<Duration>,
    /// The highest marks inside and outside the span.
    marks: [AtomicI64; 2],
    /// Locked around a mark with metadata, so that no commit has one without the other.
    metadata: Mutex<Option<OffsetMetadata>>,
    /// The producer of the job's transaction.
    pub(crate) producer: OnceLock<Producer>,
    /// The offset metadata that an earlier job has left to a transaction which has yet to commit.
    pub(crate) uncommitted_text: OnceLock<Arc<str>>,
    pub(crate) sends: JobSends,
    /// How many messages the handler returned `Ok` for, and how many of those have all sends acknowledged.
    returned: AtomicUsize,
    handled: AtomicUsize,
    signals: AtomicU8,
    activity: AtomicU8,
    /// If the route has a timeout: when the job began, and how long after that the current call did.
    watch: OnceLock<tokio::time::Instant>,
    call_began: AtomicU64,
    /// The index of the current call's message, and of the one that timed out.
    calling: AtomicUsize,
    timed_out_at: OnceLock<usize>,
    /// The index of the message whose unawaited send has failed.
    pub(super) send_failed_at: OnceLock<usize>,
    pub(crate) abort: OnceLock<AbortHandle>,
    #[cfg(feature = "__schema-registry")]
    pub(super) registry_waits: AtomicUsize,
    /// Dropped with the job's last `Context`, which tells a replay that no more marks can come.
    #[cfg(feature = "http")]
    pub(crate) alive: Option<tokio::sync::watch::Receiver<()>>,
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
            metadata: Mutex::default(),
            producer: OnceLock::new(),
            uncommitted_text: OnceLock::new(),
            sends: JobSends::default(),
            returned: AtomicUsize::new(0),
            handled: AtomicUsize::new(0),
            signals: AtomicU8::new(0),
            activity: AtomicU8::new(Activity::Running as u8),
            watch: OnceLock::new(),
            call_began: AtomicU64::new(0),
            calling: AtomicUsize::new(0),
            timed_out_at: OnceLock::new(),
            send_failed_at: OnceLock::new(),
            abort: OnceLock::new(),
            #[cfg(feature = "__schema-registry")]
            registry_waits: AtomicUsize::new(0),
            #[cfg(feature = "http")]
            alive: None,
        }
    }

    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        self.generation == self.scope.generation()
    }

    #[inline]
    pub(crate) fn has(&self, signal: Signal) -> bool {
        self.signals.load(SeqCst) & signal as u8 != 0
    }

    pub(crate) fn signal(&self, signal: Signal) {
        self.signals.fetch_or(signal as u8, SeqCst);
    }

    /// Ensures that a thread which is still in the handler neither continues nor succeeds.
    pub(crate) fn abandon(&self) {
        self.signals.fetch_or(Signal::Abandoned as u8 | Signal::Yield as u8 | Signal::OwnMarksOnly as u8, SeqCst);
    }

    pub(crate) fn is(&self, activity: Activity) -> bool {
        self.activity.load(SeqCst) == activity as u8
    }

    pub(crate) fn set_activity(&self, activity: Activity) {
        self.activity.store(activity as u8, SeqCst);
    }

    /// A handler stores its mark and then checks [`Signal::Ended`]. The listener sets that signal
    /// and then loads the marks. So at least one of them sees the other.
    #[inline]
    pub(crate) fn mark(&self, offset: Offset, text: Option<&Arc<str>>) {
        let _together = text.map(|text| {
            let mut metadata = self.metadata.lock();
            metadata.take_if(|earlier| earlier.offset <= offset);
            metadata.get_or_insert_with(|| OffsetMetadata { offset, text: Arc::clone(text) });
            metadata
        });
        self.scope.streaks.succeeded();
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

    /// Rejects a mark from a task or thread that has outlived the handler's call, since that mark would no longer
    /// wait for earlier sends.
    #[inline]
    pub(super) fn check_call(&self) -> Result<(), CommandError> {
        if self.sends.is_call_over() && !self.scope.route.manual_offsets { Err(too_late_to_mark()) } else { Ok(()) }
    }

    /// Returns whether the mark comes after the job's end, or an error if it can't count.
    #[inline]
    pub(super) fn check_mark(&self, offset: Offset) -> Result<bool, CommandError> {
        if !self.has(Signal::Ended) {
            let foreign = || CommandError::ForeignMessage { partition: self.scope.partition().clone(), offset };
            return if Some(offset) <= self.markable { Ok(false) } else { Err(foreign()) };
        }
        if !self.scope.route.manual_offsets {
            return Err(too_late_to_mark());
        }
        if self.scope.closed.load(SeqCst) { Err(CommandError::Stopped) } else { Ok(true) }
    }

    /// The job's send log, if any send is outstanding or has failed.
    #[inline]
    pub(super) fn busy_log(&self) -> Option<&SendLog> {
        self.sends.log().filter(|log| !log.is_clear())
    }

    /// Returns the messages after the one at `index` to the scheduler.
    pub(super) fn shed_after(self: &Arc<Self>, index: usize) {
        match self.busy_log() {
            Some(log) => log.shed_after(self, index),
            None => Effect::Shed(index).apply(self),
        }
    }

    /// A consistent snapshot of the handled count, the marks and the offset metadata.
    pub(crate) fn progress(&self) -> (usize, impl Iterator<Item = Offset> + use<>, Option<OffsetMetadata>) {
        let metadata = self.metadata.lock();
        let (handled, marks) = (self.handled(), self.marks.each_ref().map(|mark| mark.load(SeqCst)));
        (handled, marks.into_iter().filter(|mark| *mark != NONE).map(Offset::new), metadata.clone())
    }

    /// Counts the first `count` messages as handled once their sends are acknowledged, unless only
    /// the job's own marks count. Returns whether the job should go on to another message.
    #[inline]
    pub(crate) fn succeeded_through(self: &Arc<Self>, count: usize) -> bool {
        if self.has(Signal::OwnMarksOnly) {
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
        if !self.scope.route.manual_offsets {
            self.scope.streaks.succeeded();
        }
        self.handled.store(count, Release);
    }

    pub(crate) fn returned(&self) -> usize {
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
        !(self.has(Signal::Yield) || (self.has(Signal::WrapUp) && self.returned() > 0))
    }

    /// The index of the current call's message, and when the call began. The first use starts the watch.
    pub(crate) fn current_call(&self) -> (usize, tokio::time::Instant) {
        // Loading the index first means that a race can only pair it with a later start, never time a call out
        // early.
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

fn too_late_to_mark() -> CommandError {
    CommandError::Refused("cannot mark after the job has ended, unless the route has manual offsets".into())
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
