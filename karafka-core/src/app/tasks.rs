//! The user's tasks that run beside an app, and that a stop waits for.

use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinError};

use crate::model::failure::Failure;
use crate::telemetry::run_error::RunError;

pub(super) struct Tasks {
    runtime: tokio::runtime::Handle,
    /// `None` once the stop has begun to wait.
    open: Mutex<Option<Open>>,
    /// Disconnects when all have ended.
    ended: Receiver<()>,
}

struct Open {
    /// Each task has a clone.
    alive: Sender<()>,
    started: Vec<(String, AbortHandle)>,
}

fn panic_of(error: JoinError) -> Result<(), Failure> {
    error.try_into_panic().map_or(Ok(()), |panic| Failure::catch(|| std::panic::resume_unwind(panic)))
}

impl Tasks {
    pub(super) fn new(runtime: tokio::runtime::Handle) -> Self {
        let (alive, ended) = crossbeam_channel::bounded(0);
        Self { runtime, open: Mutex::new(Some(Open { alive, started: Vec::new() })), ended }
    }

    /// The task doesn't run if the app is past waiting for tasks.
    pub(super) fn spawn(
        &self,
        name: String,
        task: impl Future<Output = Result<(), Failure>> + Send + 'static,
        on_failure: impl FnOnce(RunError) + Send + 'static,
    ) {
        let mut open = self.open.lock();
        let Some(Open { alive, started }) = open.as_mut() else { return };
        let (task, alive) = (self.runtime.spawn(task), alive.clone());
        started.retain(|(_, earlier)| !earlier.is_finished());
        started.push((name.clone(), task.abort_handle()));
        self.runtime.spawn(async move {
            if let Err(failure) = task.await.unwrap_or_else(panic_of) {
                on_failure(RunError::Task { name, failure });
            }
            drop(alive);
        });
    }

    /// Blocks until all have ended, and cancels those that haven't by `deadline`.
    pub(super) fn join(&self, deadline: Instant) -> Result<(), RunError> {
        let started = self.open.lock().take().map(|open| open.started).unwrap_or_default();
        _ = self.ended.recv_deadline(deadline);
        let late = Vec::from_iter(started.into_iter().filter(|(_, task)| !task.is_finished()));
        late.iter().for_each(|(_, task)| task.abort());
        let failure = Failure::from("it had not ended when the shutdown timeout ran out, and was cancelled");
        late.into_iter().next().map_or(Ok(()), |(name, _)| Err(RunError::Task { name, failure }))
    }
}
