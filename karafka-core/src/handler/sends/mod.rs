//! Keeps a message from counting as done before what its handler sent is acknowledged.
//!
//! A handler goes on at once after a send. Its successes, marks, commits and seeks queue up in a
//! [`SendLog`] behind the sends that came before them, and its job ends when those are settled.

mod blame;
mod effect;
mod log;
mod state;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

pub(super) use self::blame::Suspects;
pub(super) use self::effect::Effect;
pub(super) use self::log::SendLog;
use super::Job;
use crate::failure::Failure;
use crate::message::LaneId;
use crate::producer::Producer;

/// The logs of lanes whose jobs share one.
#[derive(Default)]
pub(super) struct LaneLogs(Mutex<HashMap<LaneId, Arc<SendLog>>>);

impl LaneLogs {
    fn of(&self, job: &Job) -> Arc<SendLog> {
        let mut logs = self.0.lock();
        let log = logs.entry(job.lane).or_insert_with(|| SendLog::new(job));
        if log.is_superseded_by(job) {
            *log = SendLog::new(job);
        }
        Arc::clone(log)
    }
}

/// A job's log, and the producer that writes to it. A function that never asks for the producer
/// has none, and pays only for looking.
#[derive(Default)]
pub(crate) struct JobSends(OnceLock<Option<(Arc<SendLog>, Producer)>>);

impl JobSends {
    /// To be called before the handler. An instance may keep an earlier job's producer, and with
    /// manual offsets a mark covers earlier jobs' messages, so such a lane's jobs share a log.
    pub(crate) fn open(&self, job: &Arc<Job>) {
        if job.scope.route.manual_offsets || job.scope.route.handler.has_instances() {
            self.0.get_or_init(|| Some(attach(job.scope.send_logs.of(job), job)));
        }
    }

    pub(super) fn producer<'a>(&'a self, job: &'a Arc<Job>) -> &'a Producer {
        let tracked = self.0.get_or_init(|| Some(attach(SendLog::new(job), job)));
        tracked.as_ref().map_or_else(|| untracked(job), |(_, producer)| producer)
    }

    #[inline]
    pub(super) fn log(&self) -> Option<&SendLog> {
        self.0.get()?.as_ref().map(|(log, _)| &**log)
    }

    /// Waits for the job's sends, and gives its result in the light of them.
    pub(crate) async fn settle(&self, job: &Arc<Job>, result: Result<(), Failure>) -> Result<(), Failure> {
        match self.0.get_or_init(|| None) {
            // Boxed, so that the tasks of jobs that send nothing don't grow by its size.
            Some((log, _)) => Box::pin(log.settle(job, result)).await,
            None => result,
        }
    }

    /// To be called when the job ends, also if it is cancelled.
    pub(crate) fn close(&self) {
        self.0.get_or_init(|| None).iter().for_each(|(log, _)| log.detach(self));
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
