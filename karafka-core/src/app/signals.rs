//! Turns the operating system's signals into a stop or a quiet.

use std::io;

use super::Handle;

#[cfg(unix)]
pub(crate) struct Signals([tokio::signal::unix::Signal; 3]);

#[cfg(unix)]
impl Signals {
    pub(super) fn listen() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        let quiet = SignalKind::from_raw(libc::SIGTSTP);
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(quiet)?]))
    }

    /// Never returns. A second signal to stop does nothing, since the first one's stop has a deadline.
    pub(super) async fn forward(mut self, app: &Handle) {
        let [terminate, interrupt, quiet] = &mut self.0;
        loop {
            tokio::select! {
                Some(()) = terminate.recv() => app.stop(),
                Some(()) = interrupt.recv() => app.stop(),
                Some(()) = quiet.recv() => app.quiet(),
                else => std::future::pending().await,
            }
        }
    }
}

#[cfg(not(unix))]
pub(crate) struct Signals;

#[cfg(not(unix))]
impl Signals {
    pub(super) fn listen() -> io::Result<Self> {
        Ok(Self)
    }

    /// Never returns.
    pub(super) async fn forward(self, app: &Handle) {
        while tokio::signal::ctrl_c().await.is_ok() {
            app.stop();
        }
        std::future::pending().await
    }
}
