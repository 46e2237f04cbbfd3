//! Tracks the sends that belong to no job, such as those through the app's handle.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::Pending;
use super::tracking::{Outstanding, Resolution, SendId, Tracker, UnawaitedBudget, Update};
use crate::model::error::{ErrorCode, KafkaError};

/// The least time between two reports with the same error code. Without it, an observer that sends a record for each
/// error could loop for ever.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// These sends have no job to fail, so a failure that nobody awaits is only reported.
pub(crate) struct UnownedSends {
    pub(super) budget: Arc<UnawaitedBudget>,
    outstanding: Mutex<Outstanding<()>>,
    losses: Mutex<Losses>,
    /// These tell tasks and threads of each answer.
    answers: (watch::Sender<()>, Condvar),
    reported: Mutex<HashMap<ErrorCode, Instant>>,
    report: Box<dyn Fn(KafkaError) + Send + Sync>,
}

/// The sends that have failed unseen.
#[derive(Default)]
struct Losses {
    count: u64,
    /// How many of them some flush has told of.
    told: u64,
    last: Option<KafkaError>,
}

impl Losses {
    fn since(&self, earlier: u64) -> Result<(), KafkaError> {
        match (self.count.saturating_sub(earlier), self.last.clone()) {
            (0, _) | (_, None) => Ok(()),
            (1, Some(error)) => Err(error),
            (count, Some(error)) => Err(error.during(format_args!("{count} sends have failed; the last"))),
        }
    }
}

/// One clone's view of the unowned sends. Each clone hears of the failures in its lifetime, whoever flushes first.
pub(super) struct Flusher {
    pub(super) sends: Arc<UnownedSends>,
    heard: Arc<AtomicU64>,
}

impl Clone for Flusher {
    fn clone(&self) -> Self {
        Self::new(Arc::clone(&self.sends))
    }
}

impl Flusher {
    pub(super) fn new(sends: Arc<UnownedSends>) -> Self {
        let heard = Arc::new(sends.losses.lock().count.into());
        Self { sends, heard }
    }

    pub(super) fn flush(&self) -> Pending<Result<(), KafkaError>> {
        let (sends, heard, earlier) = (Arc::clone(&self.sends), Arc::clone(&self.heard), self.heard.load(SeqCst));
        let answered = Arc::clone(&sends).flush();
        Box::pin(async move {
            let (held, mut losses) = (answered.await, sends.losses.lock());
            let lost = losses.since(earlier.min(losses.told));
            losses.told = losses.count;
            heard.store(losses.count, SeqCst);
            lost.and(held)
        })
    }
}

impl UnownedSends {
    /// `limit` is the app's bound on unawaited bytes.
    pub(crate) fn new(limit: usize, report: impl Fn(KafkaError) + Send + Sync + 'static) -> Arc<Self> {
        let budget = UnawaitedBudget::new(limit);
        let outstanding = Mutex::new(Outstanding::new(Arc::clone(&budget)));
        let (losses, answers, reported) = Default::default();
        Arc::new(Self { budget, outstanding, losses, answers, reported, report: Box::new(report) })
    }

    pub(super) fn add(&self, bytes: usize) -> (SendId, Result<(), KafkaError>) {
        self.outstanding.lock().add(bytes, ())
    }

    pub(super) fn await_answers(&self, deadline: Instant) -> Result<(), KafkaError> {
        let mut outstanding = self.outstanding.lock();
        let (earlier, lost) = (SendId::default()..outstanding.next_id(), self.losses.lock().count);
        let is_waiting = |outstanding: &mut Outstanding<()>| outstanding.any_unacknowledged(earlier.clone());
        self.answers.1.wait_while_until(&mut outstanding, is_waiting, deadline);
        let why = "the shared producer still has records without an acknowledgement, and goes on trying";
        if is_waiting(&mut outstanding) {
            Err(KafkaError::new(ErrorCode::TIMED_OUT, why))
        } else {
            self.losses.lock().since(lost)
        }
    }

    fn may_report(&self, code: ErrorCode) -> bool {
        let (mut reported, now) = (self.reported.lock(), Instant::now());
        let is_due = reported.get(&code).is_none_or(|last| now - *last >= REPORT_INTERVAL);
        if is_due {
            reported.insert(code, now);
        }
        is_due
    }
}

impl Tracker for UnownedSends {
    fn register(&self, bytes: usize) -> Option<(SendId, Result<(), KafkaError>)> {
        Some(self.add(bytes))
    }

    fn update(&self, id: SendId, update: Update) {
        let mut outstanding = self.outstanding.lock();
        let unseen = match outstanding.update(id, update) {
            Some(Resolution::Seen) => return outstanding.remove(id),
            Some(Resolution::Unseen(error, ())) => Some(error),
            None => None,
        };
        if unseen.is_some() {
            let mut losses = self.losses.lock();
            (losses.count, losses.last) = (losses.count + 1, unseen.clone());
        }
        drop(outstanding);
        _ = (self.answers.0.send(()), self.answers.1.notify_all());
        unseen.filter(|error| self.may_report(error.code())).into_iter().for_each(&self.report);
    }

    fn flush(self: Arc<Self>) -> Pending<Result<(), KafkaError>> {
        let (mut answers, earlier) = (self.answers.0.subscribe(), SendId::default()..self.outstanding.lock().next_id());
        Box::pin(async move {
            while self.outstanding.lock().any_unacknowledged(earlier.clone()) && answers.changed().await.is_ok() {}
            self.outstanding.lock().unseen_failure(earlier).cloned().map_or(Ok(()), Err)
        })
    }
}
