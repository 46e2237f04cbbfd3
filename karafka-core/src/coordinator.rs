//! What the listener and a partition's running jobs know of each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};

use crate::failure::Failure;
use crate::message::{LaneId, Offset, TopicPartition};

/// A job was said to end on a partition that had none running.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid state: a job of {0} ended, but none was running")]
pub struct InvalidState(TopicPartition);

/// Whether a whole partition is waiting, why, and until when.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PauseTracker {
    attempts: u32,
    manual: Option<Instant>,
    backoff: Option<Instant>,
}

impl PauseTracker {
    /// How many backoffs there have been since the partition last made progress.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// When the wait ends, if there is one at `now`.
    pub fn expiry(&self, now: Instant) -> Option<Instant> {
        self.manual.or(self.backoff).filter(|until| *until > now)
    }

    /// Whether a pause that the user asked for is in force.
    pub fn is_manual(&self, now: Instant) -> bool {
        self.manual.is_some_and(|until| until > now)
    }
}

#[derive(Debug, Default)]
struct State {
    running: usize,
    /// By lane.
    results: Vec<Option<Result<(), Failure>>>,
    seek_offset: Option<Offset>,
    marked: bool,
    manual_seek: bool,
    pause: PauseTracker,
}

/// The part of one assigned partition's state that is shared between threads.
///
/// The listener keeps one for each assignment and moves it along; jobs read it through their
/// [`Context`](crate::Context).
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
        Self {
            partition,
            state: Mutex::default(),
            stopping: AtomicBool::new(false),
            revoked: AtomicBool::new(false),
            signal: Notify::new(),
            exclusion: Arc::default(),
        }
    }

    /// Its topic and partition.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// Counts a job whose first message is `first`. On an idle partition this clears the earlier
    /// results and the manual pause and seek; beside another lane's job it clears nothing.
    pub fn job_started(&self, first: Offset) {
        let mut state = self.state.lock();
        if state.running == 0 {
            state.results.clear();
            (state.manual_seek, state.pause.manual, state.pause.backoff) = (false, None, None);
        }
        state.running += 1;
        state.seek_offset.get_or_insert(first);
    }

    /// Records how a lane's job ended. A lane's failure stands until the results are cleared.
    ///
    /// # Errors
    /// If no job was running.
    pub fn job_finished(&self, lane: LaneId, result: Result<(), Failure>) -> Result<(), InvalidState> {
        let mut state = self.state.lock();
        state.running = state.running.checked_sub(1).ok_or_else(|| InvalidState(self.partition.clone()))?;
        if state.results.len() <= lane.index() {
            state.results.resize(lane.index() + 1, None);
        }
        let slot = &mut state.results[lane.index()];
        if result.is_err() || slot.is_none() {
            *slot = Some(result);
        }
        Ok(())
    }

    /// How many jobs are running.
    pub fn running_jobs(&self) -> usize {
        self.state.lock().running
    }

    /// How a lane has fared since the partition was last idle.
    pub fn result(&self, lane: LaneId) -> Option<Result<(), Failure>> {
        self.state.lock().results.get(lane.index())?.clone()
    }

    /// Whether any job has failed, even if others still run.
    pub fn has_failed(&self) -> bool {
        self.state.lock().results.iter().flatten().any(Result::is_err)
    }

    /// Whether no job is running, and all succeeded.
    pub fn has_succeeded(&self) -> bool {
        let state = self.state.lock();
        state.running == 0 && state.results.iter().flatten().all(Result::is_ok)
    }

    /// Where a retry resumes: the first message ever seen, until marks or seeks move it.
    pub fn seek_offset(&self) -> Option<Offset> {
        self.state.lock().seek_offset
    }

    /// Whether a mark has moved the seek offset, which tells it from the first message seen.
    pub fn is_marked(&self) -> bool {
        self.state.lock().marked
    }

    /// Everything before `next` is done. It never moves the seek offset back.
    pub fn mark(&self, next: Offset) {
        let mut state = self.state.lock();
        if state.seek_offset < Some(next) {
            (state.seek_offset, state.marked, state.pause.attempts) = (Some(next), true, 0);
        }
    }

    /// Moves the seek offset because the user asked for it.
    pub fn seek_manually(&self, offset: Offset) {
        let mut state = self.state.lock();
        (state.seek_offset, state.manual_seek, state.pause.backoff) = (Some(offset), true, None);
    }

    /// Moves the seek offset for the framework's own reasons, unless the user's seek stands.
    pub fn seek(&self, offset: Offset) {
        let mut state = self.state.lock();
        if !state.manual_seek {
            state.seek_offset = Some(offset);
        }
    }

    /// Whether the user has sought since work last started on the idle partition.
    pub fn is_manual_seek(&self) -> bool {
        self.state.lock().manual_seek
    }

    /// Pauses because the user asked for it. It replaces a backoff, longer or shorter.
    pub fn pause_manually(&self, until: Instant) {
        let pause = &mut self.state.lock().pause;
        (pause.manual, pause.backoff) = (Some(until), None);
    }

    /// Counts an attempt and waits, unless the user's pause is in force at `now`.
    pub fn back_off(&self, now: Instant, until: Instant) {
        let pause = &mut self.state.lock().pause;
        pause.attempts = pause.attempts.saturating_add(1);
        if !pause.is_manual(now) {
            (pause.manual, pause.backoff) = (None, pause.backoff.max(Some(until)));
        }
    }

    /// Ends the user's pause.
    pub fn resume(&self) {
        self.state.lock().pause.manual = None;
    }

    /// Ends a backoff.
    pub fn end_backoff(&self) {
        self.state.lock().pause.backoff = None;
    }

    /// The attempts and the wait.
    pub fn pause_tracker(&self) -> PauseTracker {
        self.state.lock().pause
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

    /// Completes when the partition is no longer ours.
    pub(crate) async fn revoked(&self) {
        loop {
            let signalled = self.signal.notified();
            if self.is_revoked() {
                return;
            }
            signalled.await;
        }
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
        coordinator.mark(10.into());
        assert_eq!(seen(), (Some(10), false));
        coordinator.mark(15.into());
        coordinator.mark(12.into());
        assert_eq!(seen(), (Some(15), true));
        coordinator.seek_manually(3.into());
        coordinator.seek(15.into());
        assert_eq!(seen(), (Some(3), true));
    }

    #[test]
    fn the_users_pause_wins_over_a_backoff_while_it_lasts() {
        let (coordinator, now) = (coordinator(), Instant::now());
        coordinator.pause_manually(now + SECOND);
        coordinator.back_off(now, now + 30 * SECOND);
        let tracker = coordinator.pause_tracker();
        assert_eq!((tracker.expiry(now), tracker.is_manual(now), tracker.attempts()), (Some(now + SECOND), true, 1));
        let later = now + SECOND;
        assert_eq!((tracker.expiry(later), tracker.is_manual(later)), (None, false));
        coordinator.back_off(later, later + SECOND);
        let tracker = coordinator.pause_tracker();
        assert_eq!(
            (tracker.expiry(later), tracker.is_manual(later), tracker.attempts()),
            (Some(later + SECOND), false, 2)
        );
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
