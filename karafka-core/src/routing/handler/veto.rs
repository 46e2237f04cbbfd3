//! What no layer may do: pass over a failure whose effects can't be undone, or start a handler after a recall.

use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::{Call, Handler, Job, Signal};
use crate::model::failure::Failure;
use crate::producer::SendId;

/// Lets the inside of a job's layers overrule them.
#[derive(Debug, Default)]
pub(super) struct Veto {
    /// The job fails, whatever the layers return.
    failure: OnceLock<Failure>,
    ended: Notify,
}

impl Veto {
    pub(super) fn check(&self) -> Result<(), Failure> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends the job where it is. The current call's messages are not handled.
    pub(super) async fn end<T>(&self) -> T {
        self.ended.notify_one();
        std::future::pending().await
    }

    pub(super) async fn over(&self, job: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
        tokio::select! {
            biased;
            result = job => result,
            () = self.ended.notified() => self.check(),
        }
    }
}

/// A call that has not returned. A layer's timeout may drop it.
struct Running {
    job: Arc<Job>,
    veto: Arc<Veto>,
    first_send: Option<SendId>,
    is_cancel_safe: bool,
    has_returned: bool,
}

impl Running {
    /// After a failure, a buffer may have lost messages that a later mark would cover. A transaction can't take back
    /// one call's records.
    fn cannot_be_undone(&self) -> bool {
        let route = &self.job.scope.route;
        route.manual_offsets || (route.transactions.is_some() && self.job.sends.next_id() != self.first_send)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.has_returned && (!self.is_cancel_safe || self.cannot_be_undone()) {
            self.job.abandon();
            self.veto.failure.get_or_init(|| "a layer cancelled the handler's call, or caught its panic".into());
        }
    }
}

/// Calls the handler for the innermost layer.
pub(super) async fn call(handler: Arc<dyn Handler>, call: Call) -> Result<(), Failure> {
    let (job, veto) = (Arc::clone(&call.ctx.0), Arc::clone(&call.veto));
    if veto.failure.get().is_some() || job.has(Signal::Yield) {
        return veto.end().await;
    }
    let first_send = job.scope.route.transactions.as_ref().and_then(|_| job.sends.next_id());
    let mut running = Running { job, veto, first_send, is_cancel_safe: handler.is_cancel_safe(), has_returned: false };
    let result = handler.call(call).await;
    running.has_returned = true;
    if let Err(failure) = &result
        && running.cannot_be_undone()
    {
        running.veto.failure.get_or_init(|| failure.clone());
    }
    result
}
