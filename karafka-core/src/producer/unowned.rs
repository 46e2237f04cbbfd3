//! Tracks the sends that belong to no job, such as those through the app's handle.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::tracking::{Outstanding, Resolution, SendId, Tracker, UnawaitedBudget, Update};
use crate::model::error::{ErrorCode, KafkaError};

/// The least time between two reports with the same error code. Without it, an observer that sends a record for each
/// error could loop for ever.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// These sends have no job to fail, so a failure that nobody awaits is only reported.
pub(crate) struct UnownedSends {
    pub(super) budget: Arc<UnawaitedBudget>,
    outstanding: Mutex<Outstanding<()>>,
    reported: Mutex<HashMap<ErrorCode, Instant>>,
    report: Box<dyn Fn(KafkaError) + Send + Sync>,
}

impl UnownedSends {
    /// `limit` is the app's bound on unawaited bytes.
    pub(crate) fn new(limit: usize, report: impl Fn(KafkaError) + Send + Sync + 'static) -> Arc<Self> {
        let budget = UnawaitedBudget::new(limit);
        let outstanding = Mutex::new(Outstanding::new(Arc::clone(&budget)));
        Arc::new(Self { budget, outstanding, reported: Mutex::default(), report: Box::new(report) })
    }

    pub(super) fn add(&self, bytes: usize) -> (SendId, Result<(), KafkaError>) {
        self.outstanding.lock().add(bytes, ())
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
        match outstanding.update(id, update) {
            Some(Resolution::Seen) => outstanding.remove(id),
            Some(Resolution::Unseen(error, ())) if self.may_report(error.code()) => {
                drop(outstanding);
                (self.report)(error);
            }
            _ => {}
        }
    }
}
