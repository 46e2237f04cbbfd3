//! One assigned partition's running jobs, results, waits, seek offset and revocation.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};

use crate::model::failure::Failure;
use crate::model::message::{LaneId, Offset, TopicPartition};
use crate::model::time::earliest;

/// A job was said to end on a partition that had none running.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid state: a job of {0} ended, but none was running")]
pub struct InvalidState(TopicPartition);

/// The waits that stop a whole partition: the user's pause, a stored pause and a backoff. They run side by side,
/// so pausing and resuming doesn't cut a backoff short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PauseTracker {
    attempts: u32,
    manual: Option<Instant>,
    stored: Option<Instant>,
    backoff: Option<Instant>,
}

impl PauseTracker {
    /// How many attempts have failed since the partition last made progress.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// When the next wait ends, or `None` if the partition isn't waiting at `now`.
    pub fn expiry(&self, now: Instant) -> Option<Instant> {
        earliest([self.manual, self.stored, self.backoff].map(|until| until.filter(|until| *until > now)))
    }

    /// Whether a pause that a handler or an operator asked for is in force.
    pub fn is_manual(&self, now: Instant) -> bool {
        self.manual.max(self.stored) > Some(now)
    }

    /// Whether a backoff is in force.
    pub(crate) fn is_backing_off(&self, now: Instant) -> bool {
        self.backoff > Some(now)
    }
}

#[derive(Debug, Default)]
struct State {
    running: usize,
    /// Indexed by lane.
    results: Vec<Option<Result<(), Failure>>>,
    failed: bool,
    seek_offset: Option<Offset>,
    marked: bool,
    manual_seek: bool,
    pause: PauseTracker,
}

// The layout of `Coordinator::summary`: these bits, and above them the number of running jobs.
const FAILED: usize = 1;
const MARKED: usize = 2;
const MANUAL_SEEK: usize = 4;
const HAS_PAUSE: usize = 8;
const ONE_JOB: usize = 16;

impl State {
    fn summary(&self) -> usize {
        let has_pause = self.pause != PauseTracker::default();
        let bits =
            [(self.failed, FAILED), (self.marked, MARKED), (self.manual_seek, MANUAL_SEEK), (has_pause, HAS_PAUSE)];
        bits.into_iter().fold(self.running * ONE_JOB, |summary, (is_set, bit)| summary | (usize::from(is_set) * bit))
    }

    fn record(&mut self, lane: LaneId, result: Result<(), Failure>) {
        self.results.resize(self.results.len().max(lane.index() + 1), None);
        self.failed |= result.is_err();
        if result.is_err() || self.results[lane.index()].is_none() {
            self.results[lane.index()] = Some(result);
        }
    }

    fn clear_results(&mut self) {
        self.results.clear();
        self.failed = false;
    }

    fn end_job(&mut self, partition: &TopicPartition) -> Result<(), InvalidState> {
        self.running = self.running.checked_sub(1).ok_or_else(|| InvalidState(partition.clone()))?;
        Ok(())
    }
}

/// The state of one assigned partition that decides whether its jobs start, and where they resume.
/// It is safe to share between threads.
///
/// The listener keeps one for each assignment. Jobs reach it through their [`Context`](crate::Context),
/// and a strategy through [`Planner::coordinator`](crate::routing::extension::Planner::coordinator).
///
/// ```
/// use karafka_core::{Coordinator, Failure, LaneId, Offset, TopicPartition};
///
/// let coordinator = Coordinator::new(TopicPartition::new("orders", 0));
/// coordinator.job_started(Offset::new(5));
/// coordinator.job_finished(LaneId::FIRST, Err(Failure::from("refused")))?;
/// assert!(coordinator.has_failed());
/// assert_eq!(coordinator.seek_offset(), Some(Offset::new(5)));
/// # Ok::<(), karafka_core::InvalidState>(())
/// ```
#[derive(Debug)]
pub struct Coordinator {
    partition: TopicPartition,
    state: Mutex<State>,
    /// What the listener asks before every job, copied from `state` so that reading takes no lock.
    summary: AtomicUsize,
    stopping: AtomicBool,
    revoked: AtomicBool,
    signal: Notify,
    exclusion: Arc<tokio::sync::Mutex<()>>,
}

/// Keeps a partition's other lanes out of their own `synchronize` until it is dropped.
#[derive(Debug)]
#[must_use = "the exclusion ends when this is dropped"]
pub struct Synchronized(#[expect(dead_code, reason = "held for its drop")] OwnedMutexGuard<()>);

impl Coordinator {
    /// The state of a fresh assignment.
    pub fn new(partition: TopicPartition) -> Self {
        let (state, summary, stopping, revoked, signal, exclusion) = Default::default();
        Self { partition, state, summary, stopping, revoked, signal, exclusion }
    }

    /// Its topic and partition.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let changed = change(&mut state);
        self.summary.store(state.summary(), Release);
        changed
    }

    #[inline]
    fn has(&self, bit: usize) -> bool {
        self.summary.load(Acquire) & bit != 0
    }

    /// Counts a job whose first message is `first`. On an idle partition this clears the earlier
    /// results and the manual pause and seek; beside another lane's job it clears nothing.
    pub fn job_started(&self, first: Offset) {
        self.change(|state| {
            if state.running == 0 {
                state.clear_results();
                (state.manual_seek, state.pause.manual, state.pause.backoff) = (false, None, None);
            }
            state.running += 1;
            state.seek_offset.get_or_insert(first);
        });
    }

    /// Records how a lane's job ended. A lane's failure stands until the results are cleared.
    ///
    /// # Errors
    /// If no job was running.
    pub fn job_finished(&self, lane: LaneId, result: Result<(), Failure>) -> Result<(), InvalidState> {
        self.change(|state| state.end_job(&self.partition).map(|()| state.record(lane, result)))
    }

    /// Ends a job whose result doesn't count, such as one that a seek has superseded.
    ///
    /// # Errors
    /// If no job was running.
    pub(crate) fn job_discarded(&self) -> Result<(), InvalidState> {
        self.change(|state| state.end_job(&self.partition))
    }

    /// Records a failure of a lane's consumer outside a job: in a hook, or in a send that it didn't await.
    pub(crate) fn record_failure(&self, lane: LaneId, failure: Failure) {
        self.change(|state| state.record(lane, Err(failure)));
    }

    /// How many jobs are running.
    #[inline]
    pub fn running_jobs(&self) -> usize {
        self.summary.load(Acquire) / ONE_JOB
    }

    /// A lane's result since the partition was last idle.
    pub fn result(&self, lane: LaneId) -> Option<Result<(), Failure>> {
        self.state.lock().results.get(lane.index())?.clone()
    }

    /// Whether any job has failed, even if others still run.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has(FAILED)
    }

    /// Whether no job is running, and all succeeded.
    pub fn has_succeeded(&self) -> bool {
        let summary = self.summary.load(Acquire);
        summary < ONE_JOB && summary & FAILED == 0
    }

    /// Where a retry resumes: the first message ever seen, until marks or seeks move it.
    pub fn seek_offset(&self) -> Option<Offset> {
        self.state.lock().seek_offset
    }

    /// Whether a mark has confirmed the seek offset since the first message or a seek set it.
    #[inline]
    pub fn is_marked(&self) -> bool {
        self.has(MARKED)
    }

    /// Records that everything before `next` is done. Progress resets the attempts. The seek
    /// offset never moves back.
    pub fn mark(&self, next: Offset) {
        self.change(|state| {
            state.marked = true;
            if state.seek_offset < Some(next) {
                (state.seek_offset, state.pause.attempts) = (Some(next), 0);
            }
        });
    }

    /// Clears the results, because the work from the seek offset on will run again.
    pub(crate) fn retry(&self) {
        self.change(State::clear_results);
    }

    /// Moves the seek offset for the framework's own reasons, unless the user has sought since the last job
    /// started. The results, the attempts and the backoff belong to the old position, so they are cleared.
    pub fn seek(&self, offset: Offset) {
        if !self.is_manual_seek() {
            self.move_to(offset, false);
        }
    }

    /// Like [`seek`](Self::seek), when the old position no longer exists. That ends the user's seek too.
    pub(crate) fn restart_at(&self, offset: Offset) {
        self.move_to(offset, false);
    }

    /// Like [`seek`](Self::seek), because the user asked for it.
    pub fn seek_manually(&self, offset: Offset) {
        self.move_to(offset, true);
    }

    fn move_to(&self, offset: Offset, manual_seek: bool) {
        self.change(|state| {
            let pause = PauseTracker { attempts: 0, backoff: None, ..state.pause };
            *state =
                State { running: state.running, seek_offset: Some(offset), manual_seek, pause, ..State::default() };
        });
    }

    /// Whether the last seek was the user's, and no work has started since.
    pub fn is_manual_seek(&self) -> bool {
        self.has(MANUAL_SEEK)
    }

    /// Pauses because the user asked for it. It replaces an earlier pause, longer or shorter.
    pub fn pause_manually(&self, until: Instant) {
        self.change(|state| state.pause.manual = Some(until));
    }

    /// Ends the user's pause.
    pub fn resume(&self) {
        self.change(|state| state.pause.manual = None);
    }

    /// Sets the end of an operator's stored pause, which a handler can neither shorten nor end.
    pub(crate) fn set_stored_pause(&self, until: Option<Instant>) {
        self.change(|state| state.pause.stored = until);
    }

    /// Counts a failed attempt.
    pub fn count_attempt(&self) {
        self.change(|state| state.pause.attempts = state.pause.attempts.saturating_add(1));
    }

    /// Makes the partition wait until `until` at least.
    pub fn back_off(&self, until: Instant) {
        self.change(|state| state.pause.backoff = state.pause.backoff.max(Some(until)));
    }

    /// Ends a backoff.
    pub fn end_backoff(&self) {
        self.change(|state| state.pause.backoff = None);
    }

    /// The attempts and the waits.
    #[inline]
    pub fn pause_tracker(&self) -> PauseTracker {
        if self.has(HAS_PAUSE) { self.state.lock().pause } else { PauseTracker::default() }
    }

    /// Tells running jobs to wind down. Their marks still count.
    pub fn request_stop(&self) {
        self.stopping.store(true, SeqCst);
        self.signal.notify_waiters();
    }

    /// Whether jobs should wind down.
    pub fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    /// Completes when jobs should wind down.
    pub async fn stopping(&self) {
        let signalled = self.signal.notified();
        if !self.is_stopping() {
            signalled.await;
        }
    }

    /// The partition is no longer ours. Running jobs see it at once.
    pub fn revoke(&self) {
        self.revoked.store(true, SeqCst);
        self.request_stop();
    }

    /// Whether the partition is no longer ours.
    pub fn is_revoked(&self) -> bool {
        self.revoked.load(SeqCst)
    }

    /// Mutual exclusion among the partition's lanes. Its lock is the user's alone, so marking or
    /// awaiting while it is held can't deadlock the framework. It is not reentrant.
    pub async fn synchronize(&self) -> Synchronized {
        Synchronized(Arc::clone(&self.exclusion).lock_owned().await)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const A: LaneId = LaneId::new(0);
    const B: LaneId = LaneId::new(1);
    const SECOND: Duration = Duration::from_secs(1);

    fn coordinator() -> Coordinator {
        Coordinator::new(TopicPartition::new("orders", 2))
    }

    #[test]
    fn ending_more_jobs_than_started_is_a_typed_error() {
        let coordinator = coordinator();
        coordinator.job_started(0.into());
        assert_eq!(coordinator.running_jobs(), 1);
        assert_eq!(coordinator.job_finished(A, Ok(())), Ok(()));
        assert_eq!(coordinator.job_finished(A, Ok(())), Err(InvalidState(coordinator.partition().clone())));
        assert_eq!(coordinator.running_jobs(), 0);
    }

    #[test]
    fn it_fails_with_the_first_failure_and_succeeds_only_when_all_have() {
        let coordinator = coordinator();
        for outcome in [Ok(()), Err(Failure::from("down"))] {
            coordinator.job_started(0.into());
            coordinator.job_started(1.into());
            coordinator.job_finished(A, outcome.clone()).unwrap();
            assert_eq!((coordinator.has_failed(), coordinator.has_succeeded()), (outcome.is_err(), false));
            coordinator.job_finished(B, Ok(())).unwrap();
            assert_eq!(coordinator.has_succeeded(), outcome.is_ok());
        }
        assert_eq!(coordinator.result(A).unwrap().unwrap_err().to_string(), "down");
    }

    #[test]
    fn only_a_start_on_an_idle_partition_clears_results_and_flags() {
        let (coordinator, now) = (coordinator(), Instant::now());
        let flags =
            || (coordinator.has_failed(), coordinator.pause_tracker().is_manual(now), coordinator.is_manual_seek());
        coordinator.job_started(0.into());
        coordinator.job_started(1.into());
        coordinator.pause_manually(now + SECOND);
        coordinator.seek_manually(0.into());
        coordinator.job_finished(A, Err("down".into())).unwrap();
        coordinator.job_started(2.into());
        coordinator.job_finished(A, Ok(())).unwrap();
        coordinator.job_finished(B, Ok(())).unwrap();
        assert_eq!(flags(), (true, true, true));
        coordinator.job_started(3.into());
        assert_eq!(flags(), (false, false, false));
    }

    #[test]
    fn the_seek_offset_starts_at_the_first_message_and_moves_by_marks_and_seeks() {
        let coordinator = coordinator();
        let seen = || (coordinator.seek_offset().map(Offset::get), coordinator.is_marked());
        coordinator.job_started(10.into());
        coordinator.job_started(20.into());
        assert_eq!(seen(), (Some(10), false));
        coordinator.mark(15.into());
        coordinator.mark(12.into());
        assert_eq!(seen(), (Some(15), true));
        coordinator.seek_manually(3.into());
        coordinator.seek(15.into());
        assert_eq!((seen(), coordinator.is_manual_seek()), ((Some(3), false), true));
        coordinator.restart_at(15.into());
        assert_eq!((seen(), coordinator.is_manual_seek()), ((Some(15), false), false));
    }

    #[test]
    fn the_users_pause_is_told_from_a_backoff_while_it_lasts() {
        let (coordinator, now) = (coordinator(), Instant::now());
        coordinator.pause_manually(now + SECOND);
        coordinator.count_attempt();
        coordinator.back_off(now + 30 * SECOND);
        let (tracker, later) = (coordinator.pause_tracker(), now + SECOND);
        assert_eq!((tracker.expiry(now), tracker.is_manual(now), tracker.attempts()), (Some(later), true, 1));
        assert_eq!((tracker.expiry(later), tracker.is_manual(later)), (Some(now + 30 * SECOND), false));
    }

    #[tokio::test]
    async fn a_running_job_sees_a_revocation_at_once() {
        let coordinator = coordinator();
        tokio::join!(coordinator.stopping(), async { coordinator.revoke() });
        assert!(coordinator.is_revoked() && coordinator.is_stopping());
    }

    #[tokio::test(start_paused = true)]
    async fn synchronize_excludes_other_lanes_and_allows_marks_and_awaits() {
        let (coordinator, log) = (coordinator(), Mutex::new(Vec::new()));
        let lane = async |number: i64| {
            let _exclusive = coordinator.synchronize().await;
            log.lock().push(number);
            tokio::time::sleep(SECOND).await;
            coordinator.mark(number.into());
            log.lock().push(number);
        };
        tokio::join!(lane(1), lane(2));
        assert_eq!(*log.lock(), [1, 1, 2, 2]);
    }
}
