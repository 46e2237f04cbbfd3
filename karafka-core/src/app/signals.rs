//! Turns the operating system's signals into a stop or a quiet.

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::telemetry::run_error::RunError;

/// Once these are listened for, they no longer kill or suspend the process.
#[cfg(unix)]
pub(crate) struct Signals {
    terminate: Signal,
    interrupt: Signal,
    quiet: Option<Signal>,
}

#[cfg(unix)]
impl Signals {
    /// Listens for SIGTERM and SIGINT, and with `quiets` for SIGTSTP too.
    pub(crate) fn listen(quiets: bool) -> Result<Self, RunError> {
        let of = |kind| signal(kind).map_err(|error| RunError::System(format!("cannot listen for signals: {error}")));
        let quiet = quiets.then(|| of(SignalKind::from_raw(libc::SIGTSTP))).transpose()?;
        Ok(Self { terminate: of(SignalKind::terminate())?, interrupt: of(SignalKind::interrupt())?, quiet })
    }

    /// Never returns. A second signal to stop hastens nothing, since the first one's stop has a deadline.
    pub(crate) async fn forward(mut self, stop: impl Fn(), quiet: impl Fn()) {
        loop {
            tokio::select! {
                Some(()) = self.terminate.recv() => stop(),
                Some(()) = self.interrupt.recv() => stop(),
                Some(()) = async { self.quiet.as_mut()?.recv().await } => quiet(),
                else => std::future::pending().await,
            }
        }
    }
}

#[cfg(not(unix))]
pub(crate) struct Signals;

#[cfg(not(unix))]
impl Signals {
    pub(crate) fn listen(_quiets: bool) -> Result<Self, RunError> {
        Ok(Self)
    }

    /// Never returns.
    pub(crate) async fn forward(self, stop: impl Fn(), _quiet: impl Fn()) {
        while tokio::signal::ctrl_c().await.is_ok() {
            stop();
        }
        std::future::pending().await
    }
}
