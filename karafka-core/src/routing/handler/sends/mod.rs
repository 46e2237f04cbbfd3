//! Keeps a message from counting as done before what its handler sent is acknowledged.
//!
//! A handler goes on at once after a send. Its successes, marks, commits and seeks queue up in a
//! [`SendLog`] behind the sends that came before them, and its job ends when those are settled.

mod attribution;
mod effect;
mod log;
mod state;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

pub(super) use self::attribution::Suspects;
pub(super) use self::effect::Effect;
pub(super) use self::log::SendLog;
use super::{Job, JobOutcome};
use crate::model::message::LaneId;
use crate::producer::Producer;

/// One log for each lane whose jobs share it. A log is never replaced, since a task may keep its producer.
#[derive(Default)]
pub(crate) struct LaneLogs(Mutex<HashMap<LaneId, Arc<SendLog>>>);

impl LaneLogs {
    fn of(&self, job: &Job) -> Arc<SendLog> {
        Arc::clone(self.0.lock().entry(job.lane).or_insert_with(|| SendLog::new(job)))
    }

    /// Waits for the sends that a lane's tasks have made since its last job, and fails if one did.
    #[cfg(feature = "http")]
    pub(crate) async fn settle(&self, lane: LaneId) -> Result<(), crate::model::failure::Failure> {
        let Some(log) = self.0.lock().get(&lane).cloned() else { return Ok(()) };
        log.settle_between_jobs().await
    }
}

/// A job's send log, and the producer that writes to it. Both are created only when the handler asks for the
/// producer.
#[derive(Default)]
pub(crate) struct JobSends {
    tracked: OnceLock<Option<(Arc<SendLog>, Producer)>>,
    /// The handler has returned or was abandoned, so later sends are not tracked for it.
    call_over: AtomicBool,
    has_failed: AtomicBool,
}

impl JobSends {
    /// To be called before the handler. An instance may keep an earlier job's producer, and with
    /// manual offsets a mark covers earlier jobs' messages, so such a lane's jobs share a log.
    pub(crate) fn open(&self, job: &Arc<Job>) {
        if job.scope.route.manual_offsets || job.scope.route.handler.has_instances() {
            self.tracked.get_or_init(|| Some(attach(job.scope.send_logs.of(job), job)));
        }
    }

    pub(super) fn producer<'a>(&'a self, job: &'a Arc<Job>) -> &'a Producer {
        let tracked = self.tracked.get_or_init(|| Some(attach(SendLog::new(job), job)));
        tracked.as_ref().map_or_else(|| untracked(job), |(_, producer)| producer)
    }

    #[inline]
    pub(super) fn log(&self) -> Option<&SendLog> {
        self.tracked.get()?.as_ref().map(|(log, _)| &**log)
    }

    /// It changes with each send. `None` before the first.
    pub(super) fn next_id(&self) -> Option<crate::producer::SendId> {
        self.log().map(SendLog::next_id).filter(|id| *id != Default::default())
    }

    #[inline]
    pub(super) fn is_call_over(&self) -> bool {
        self.call_over.load(SeqCst)
    }

    /// Whether a send has failed while the job ran, whether or not the handler saw that.
    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// Waits for the job's sends. If one failed, so does the job.
    pub(crate) async fn settle(&self, job: &Arc<Job>, outcome: JobOutcome) -> JobOutcome {
        self.call_over.store(true, SeqCst);
        match self.tracked.get_or_init(|| None) {
            // Boxed, so that the tasks of jobs that send nothing don't grow by its size.
            Some((log, _)) => Box::pin(log.settle(job, outcome)).await,
            None => outcome,
        }
    }

    /// To be called when the job ends, also if it is cancelled.
    pub(crate) fn close(&self, job: &Arc<Job>) {
        self.call_over.store(true, SeqCst);
        self.tracked.get_or_init(|| None).iter().for_each(|(log, _)| log.detach(job));
    }
}

fn attach(log: Arc<SendLog>, job: &Arc<Job>) -> (Arc<SendLog>, Producer) {
    log.attach(job);
    let producer = job.scope.services.producer.for_job(untracked(job), Arc::clone(&log) as _);
    (log, producer)
}

fn untracked(job: &Job) -> &Producer {
    job.producer.get().unwrap_or(&job.scope.services.producer)
}
