//! Tracks the sends of a job, or of all of a lane's jobs, until they are acknowledged.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::Effect;
use super::attribution::{attribute, failure};
use super::state::{Loss, State};
use crate::model::error::{CommandError, KafkaError};
use crate::model::message::{LaneId, Offset};
use crate::producer::{Pending, SendId, Tracker, Update};
use crate::routing::handler::scope::Generation;
use crate::routing::handler::{Job, JobOutcome, Note, Scope};

/// With this many bytes unacknowledged, a per-message job takes no further message.
const WINDOW: usize = 1 << 20;

pub(in crate::routing::handler) struct SendLog {
    inner: Mutex<Inner>,
    /// [`State::is_clear`], so that a mark takes no lock while nothing is outstanding.
    clear: AtomicBool,
    changed: Notify,
    /// Tells flushes of each answer.
    answers: watch::Sender<()>,
    scope: Weak<Scope>,
    lane: LaneId,
    manual_offsets: bool,
}

struct Inner {
    state: State,
    /// The latest job's generation.
    generation: Generation,
    running: Option<Running>,
    /// Somebody waits until the sends before this are answered.
    settling: Option<SendId>,
}

struct Running {
    job: Arc<Job>,
    first_send: SendId,
    /// The job takes no further message while a send is outstanding. A message that failed may well fail again, and
    /// everything sent after it would then be duplicated.
    is_wary: bool,
}

impl Inner {
    fn running(&self, job: &Arc<Job>) -> Option<&Running> {
        self.running.as_ref().filter(|running| Arc::ptr_eq(&running.job, job))
    }
}

impl SendLog {
    pub(super) fn new(job: &Job) -> Arc<Self> {
        let state = State::new(job.scope.services.producer.unawaited_budget());
        Arc::new(Self {
            inner: Mutex::new(Inner { state, generation: job.generation, running: None, settling: None }),
            clear: AtomicBool::new(true),
            changed: Notify::new(),
            answers: watch::Sender::default(),
            scope: Arc::downgrade(&job.scope),
            lane: job.lane,
            manual_offsets: job.scope.route.manual_offsets,
        })
    }

    #[inline]
    pub(in crate::routing::handler) fn is_clear(&self) -> bool {
        self.clear.load(Acquire)
    }

    pub(super) fn next_id(&self) -> SendId {
        self.inner.lock().state.next_id()
    }

    pub(super) fn attach(&self, job: &Arc<Job>) {
        let is_wary = job.attempt > 1 || job.scope.suspects.lead(job);
        self.change(|inner| {
            self.end_job(inner);
            // With manual offsets a failed send voids all later marks, until the partition has been rewound.
            if std::mem::replace(&mut inner.generation, job.generation) != job.generation {
                inner.state.reset();
            }
            inner.running = Some(Running { job: Arc::clone(job), first_send: inner.state.next_id(), is_wary });
        });
    }

    pub(super) fn detach(&self, job: &Arc<Job>) {
        self.change(|inner| {
            if inner.running(job).is_some() {
                self.end_job(inner);
            }
        });
    }

    fn end_job(&self, inner: &mut Inner) {
        (inner.running, inner.settling) = (None, None);
        if self.manual_offsets { inner.state.uphold_seen() } else { inner.state.reset() }
    }

    pub(in crate::routing::handler) fn after_sends(&self, job: &Arc<Job>, effect: Effect) {
        self.change(|inner| inner.state.hold(job, effect));
    }

    pub(in crate::routing::handler) fn mark_after_sends(
        &self,
        job: &Arc<Job>,
        offset: Offset,
        text: Option<Arc<str>>,
    ) -> Result<(), CommandError> {
        // Checked under the lock, or the job's end could forget a failed send in between.
        self.change(|inner| {
            job.check_call()?;
            job.check_mark(offset)?;
            inner.state.hold(job, Effect::Mark(offset, text));
            Ok(())
        })
    }

    pub(in crate::routing::handler) fn shed_after(&self, job: &Arc<Job>, index: usize) {
        self.change(|inner| inner.state.hold_behind_handled(job, Effect::Shed(index)));
    }

    /// The offset metadata of the highest mark that is waiting for a send.
    pub(in crate::routing::handler) fn held_text(&self) -> Option<Arc<str>> {
        self.inner.lock().state.held_text()
    }

    /// The handler has returned `Ok` for the job's first `count` messages. Returns whether the job
    /// should take another.
    pub(in crate::routing::handler) fn call_succeeded(&self, job: &Arc<Job>, count: usize) -> bool {
        self.change(|inner| {
            let Some(&Running { is_wary, .. }) = inner.running(job) else { return false };
            self.call_returned(job, &mut inner.state);
            inner.state.hold(job, Effect::Handled(count));
            !is_wary && inner.state.loss().is_none() && inner.state.unacknowledged_bytes() < WINDOW
        })
    }

    /// Once a message is done, its handler can no longer choose to ignore a failed send. With manual offsets only a
    /// mark makes a message done, so a later call may still await the unmarked messages' sends.
    fn call_returned(&self, job: &Arc<Job>, state: &mut State) {
        state.stop_awaiting(if self.manual_offsets { state.marked_before(job) } else { state.next_id() });
    }

    pub(super) async fn settle(&self, job: &Arc<Job>, outcome: JobOutcome) -> JobOutcome {
        let before = self.change(|inner| {
            let state = &mut inner.state;
            if outcome.result.is_ok() {
                state.excuse_seen()
            } else {
                state.uphold_seen()
            }
            self.call_returned(job, state);
            // After the handler's own failure, only the sends of the messages that it had finished are worth
            // waiting for.
            let all = outcome.result.is_ok() || state.loss().is_some();
            *inner.settling.insert(if all { state.next_id() } else { state.holding_before() })
        });
        self.answered(before).await;
        self.change(|inner| {
            let first = inner.running(job).map_or(before, |running| running.first_send);
            let outcome = match inner.state.loss() {
                Some(loss) => attribute(job, loss, loss.id >= first, outcome),
                None => {
                    // The messages are buffered in any case, even if a later call sees one of their sends fail.
                    inner.state.release_handled();
                    inner.state.excuse_seen();
                    outcome
                }
            };
            self.end_job(inner);
            outcome
        })
    }

    /// Waits for the sends made since the last job. No job is attached, since it would excuse a failure that a task sees.
    #[cfg(feature = "http")]
    pub(super) async fn settle_between_jobs(&self) -> Result<(), crate::model::failure::Failure> {
        self.answered(self.change(|inner| *inner.settling.insert(inner.state.next_id()))).await;
        self.inner.lock().state.loss().map(failure).map_or(Ok(()), Err)
    }

    async fn answered(&self, before: SendId) {
        loop {
            let changed = self.changed.notified();
            if !self.inner.lock().state.any_unacknowledged(before) {
                return;
            }
            changed.await;
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let inner = &mut *self.inner.lock();
        let changed = change(inner);
        inner.state.release();
        self.clear.store(inner.state.is_clear(), Release);
        changed
    }

    fn takes_late_marks(&self) -> bool {
        self.manual_offsets && self.scope.upgrade().is_some_and(|scope| !scope.closed.load(Acquire))
    }

    /// No job is running that could fail, so the engine is told to rewind.
    fn report(&self, loss: &Loss, generation: Generation) {
        let Some(scope) = self.scope.upgrade() else { return };
        let job = Job::new(&scope, self.lane, None);
        if job.generation == generation {
            scope.services.mailbox.post(Note::SendFailed { job: Arc::new(job), failure: failure(loss) });
        }
    }
}

impl Tracker for SendLog {
    fn register(&self, bytes: usize) -> Option<(SendId, Result<(), KafkaError>)> {
        self.change(|inner| {
            // Once a handler has returned, only marks can still make its messages done.
            let calling = inner.running.as_ref().filter(|_| inner.settling.is_none());
            let index = calling.map(|running| running.job.returned());
            (index.is_some() || self.takes_late_marks()).then(|| inner.state.add(bytes, index.unwrap_or(usize::MAX)))
        })
    }

    fn update(&self, id: SendId, update: Update) {
        let is_settled = self.change(|inner| {
            if let (Update::Failed(_), Some(running)) = (&update, &inner.running) {
                running.job.sends.has_failed.store(true, Release);
            }
            let had_loss = inner.state.loss().is_some();
            inner.state.update(id, update);
            if inner.running.is_none() {
                // Between jobs, only a later mark can show that a task has dealt with a failure.
                inner.state.uphold_seen();
                inner
                    .state
                    .loss()
                    .filter(|_| !had_loss)
                    .into_iter()
                    .for_each(|loss| self.report(loss, inner.generation));
            }
            inner.settling.is_some_and(|before| !inner.state.any_unacknowledged(before))
        });
        if is_settled {
            self.changed.notify_waiters();
        }
        _ = self.answers.send(());
    }

    fn is_tracking(&self) -> bool {
        let inner = self.inner.lock();
        (inner.running.is_some() && inner.settling.is_none()) || self.takes_late_marks()
    }

    fn flush(self: Arc<Self>) -> Pending<Result<(), KafkaError>> {
        let (mut answers, sends) = (self.answers.subscribe(), self.inner.lock().state.all());
        Box::pin(async move {
            while self.inner.lock().state.awaits(sends.clone()) && answers.changed().await.is_ok() {}
            self.inner.lock().state.failure_among(sends).cloned().map_or(Ok(()), Err)
        })
    }
}
