//! SIGTERM and SIGINT, during a replay.

use std::io;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::time::after;

pub(super) struct Stop {
    asked_at: watch::Receiver<Option<Instant>>,
    timeout: Duration,
    _listener: JoinSet<()>,
}

impl Stop {
    pub(super) fn listen(timeout: Duration) -> io::Result<Self> {
        let (signal, (tell, asked_at), mut listener) = (signal()?, watch::channel(None), JoinSet::new());
        listener.spawn(async move {
            signal.await;
            tell.send_replace(Some(Instant::now()));
        });
        Ok(Self { asked_at, timeout, _listener: listener })
    }

    pub(super) fn is_asked(&self) -> bool {
        self.asked_at.borrow().is_some()
    }

    pub(super) async fn asked(&self) -> Instant {
        let asked_at = self.asked_at.clone().wait_for(Option::is_some).await.ok().and_then(|at| *at);
        match asked_at {
            Some(at) => at,
            None => std::future::pending().await,
        }
    }

    /// Completes when so many tenths of the app's shutdown timeout have passed since the signal.
    pub(super) async fn spent(&self, tenths: u32) {
        tokio::time::sleep_until(after(self.asked().await.into_std(), self.timeout / 10 * tenths).into()).await;
    }
}

#[cfg(unix)]
fn signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async {
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    })
}
