//! What no layer may do: pass over a failure whose effects can't be undone, or start a handler after a recall.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{Call, Handler, Job, Signal};
use crate::model::failure::Failure;
use crate::producer::SendId;

/// Lets the inside of a job's layers overrule them.
#[derive(Debug)]
pub(super) struct Veto {
    job: Arc<Job>,
    /// The job fails, whatever the layers return.
    failure: OnceLock<Failure>,
    ended: Notify,
    /// Closes when the job's layers have returned, or are dropped.
    open: watch::Receiver<()>,
}

impl Veto {
    /// Runs a job's layers.
    pub(super) async fn over<F>(job: &Arc<Job>, layers: impl FnOnce(Arc<Self>) -> F) -> Result<(), Failure>
    where
        F: Future<Output = Result<(), Failure>>,
    {
        let (_open, open) = watch::channel(());
        let veto = Arc::new(Self { job: Arc::clone(job), failure: OnceLock::new(), ended: Notify::new(), open });
        tokio::select! {
            biased;
            result = layers(Arc::clone(&veto)) => result,
            () = veto.ended.notified() => veto.check(),
        }
    }

    fn check(&self) -> Result<(), Failure> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn cast(&self, failure: impl Into<Failure>) {
        self.failure.get_or_init(|| failure.into());
    }

    fn abandon(&self) {
        self.job.abandon();
        self.cast("a layer cancelled the handler's call, left it running, or caught its panic");
    }

    /// It changes with each send into a transaction.
    fn next_send(&self) -> Option<SendId> {
        self.job.scope.route.transactions.as_ref().and_then(|_| self.job.sends.next_id())
    }
}

/// The way of one message or batch through the layers, which may call the handler any number of times.
#[derive(Debug)]
pub(super) struct Passage {
    veto: Arc<Veto>,
    first_send: Option<SendId>,
    calls: Mutex<Calls>,
}

#[derive(Debug, Default)]
struct Calls {
    begun: usize,
    running: usize,
    /// The outermost layer has returned.
    are_over: bool,
}

impl Passage {
    pub(super) fn begin(veto: &Arc<Veto>) -> Arc<Self> {
        Arc::new(Self { first_send: veto.next_send(), veto: Arc::clone(veto), calls: Mutex::default() })
    }

    /// The result that counts, given the outermost layer's.
    pub(super) fn conclude(&self, result: Result<(), Failure>) -> Result<(), Failure> {
        let mut calls = self.calls.lock();
        calls.are_over = true;
        if calls.running > 0 {
            self.veto.abandon();
        }
        result.and_then(|()| self.veto.check())
    }

    /// A transaction can't take back one call's records.
    fn has_sent(&self) -> bool {
        self.veto.next_send() != self.first_send
    }

    /// After a failure, a buffer may have lost messages that a later mark would cover.
    fn cannot_be_undone(&self) -> bool {
        self.veto.job.scope.route.manual_offsets || self.has_sent()
    }

    /// Ends the job where it is, with these messages not handled. Only a task that a layer has spawned sees it return.
    pub(super) async fn end(&self) -> Result<(), Failure> {
        if self.has_sent() {
            self.veto.cast(Failure::interrupted());
        }
        self.veto.ended.notify_one();
        _ = self.veto.open.clone().changed().await;
        Err(Failure::interrupted())
    }
}

/// A call that has not returned. A layer's timeout may drop it.
struct Running {
    passage: Arc<Passage>,
    is_cancel_safe: bool,
    has_returned: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.has_returned && (!self.is_cancel_safe || self.passage.cannot_be_undone()) {
            self.passage.veto.abandon();
        }
        self.passage.calls.lock().running -= 1;
    }
}

/// Calls the handler for the innermost layer.
pub(super) async fn call(handler: Arc<dyn Handler>, call: Call) -> Result<(), Failure> {
    let passage = Arc::clone(&call.passage);
    let is_repeated = {
        let mut calls = passage.calls.lock();
        if calls.are_over {
            return Err("a layer called the handler after it had returned".into());
        }
        (calls.begun, calls.running) = (calls.begun + 1, calls.running + 1);
        calls.begun > 1
    };
    let mut running =
        Running { passage: Arc::clone(&passage), is_cancel_safe: handler.is_cancel_safe(), has_returned: true };
    if is_repeated && passage.has_sent() {
        passage.veto.cast("a layer called the handler again, after a send into the transaction");
    }
    if passage.veto.failure.get().is_some() || passage.veto.job.has(Signal::Yield) {
        return passage.end().await;
    }
    running.has_returned = false;
    let result = handler.call(call).await;
    running.has_returned = true;
    result.inspect_err(|failure| {
        if passage.cannot_be_undone() {
            passage.veto.cast(failure.clone());
        }
    })
}
