//! A request to stop a replay, and the deadlines that follow from it.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::model::time::after;

#[derive(Clone)]
pub(crate) struct Stop {
    requested_at: watch::Sender<Option<Instant>>,
    /// The app's `shutdown_timeout`.
    pub(super) timeout: Duration,
}

impl Stop {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { requested_at: watch::Sender::new(None), timeout }
    }

    pub(crate) fn request(&self) {
        self.requested_at.send_modify(|at| _ = at.get_or_insert_with(Instant::now));
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.requested_at.borrow().is_some()
    }

    pub(crate) async fn requested(&self) -> Instant {
        // The wait can't fail, since `self` holds the sender.
        let at = self.requested_at.subscribe().wait_for(Option::is_some).await.ok().and_then(|at| *at);
        at.unwrap_or_else(Instant::now)
    }

    /// Completes once `percent` of the timeout has passed since the request.
    pub(super) async fn deadline(&self, percent: u32) {
        tokio::time::sleep_until(after(self.requested().await, self.timeout / 100 * percent).into()).await;
    }
}
