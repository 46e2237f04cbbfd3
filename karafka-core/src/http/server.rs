//! Serving on a port of our own.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;
use std::{fmt, io};

use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// How long a connection may go without a request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);

/// A server that is listening. Dropping it closes the port, and lets requests under way finish.
#[derive(Debug)]
#[must_use = "dropping it stops the server"]
pub struct Server {
    address: SocketAddr,
    _alive: watch::Sender<()>,
}

impl Server {
    pub(super) async fn start(wanted: SocketAddr, router: axum::Router) -> Result<Self, HttpError> {
        let failed = |error| HttpError::listening(wanted, &error);
        let listener = TcpListener::bind(wanted).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let (alive, dropped) = watch::channel(());
        tokio::spawn(accept(listener, router, dropped, IDLE_TIMEOUT));
        Ok(Self { address, _alive: alive })
    }

    /// Where it listens, with the port that it was given if it asked for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// `axum::serve` never closes an idle connection, which could use up the file descriptors that librdkafka needs.
async fn accept(mut listener: TcpListener, router: axum::Router, mut dropped: watch::Receiver<()>, timeout: Duration) {
    loop {
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            _ = dropped.changed() => return,
        };
        let (service, mut dropped) = (TowerToHyperService::new(router.clone()), dropped.clone());
        let mut http = http1::Builder::new();
        let connection =
            http.timer(TokioTimer::new()).header_read_timeout(timeout).serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let mut connection = pin!(connection);
            tokio::select! {
                _ = &mut connection => return,
                _ = dropped.changed() => connection.as_mut().graceful_shutdown(),
            }
            // An error here only affects this HTTP client.
            let _ = connection.await;
        });
    }
}

/// Why a server could not start.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct HttpError(pub(super) String);

impl HttpError {
    fn listening(address: SocketAddr, error: &io::Error) -> Self {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => "; choose another port, or stop what has this one",
            io::ErrorKind::AddrNotAvailable => "; use an address of this machine, or 0.0.0.0 for all of them",
            io::ErrorKind::PermissionDenied => "; a port below 1024 needs privileges",
            _ => "",
        };
        Self(format!("cannot listen for HTTP on {address}: {error}{remedy}"))
    }
}

/// Prints the message, because `main` returning an error shows this.
impl fmt::Debug for HttpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn a_connection_that_sends_nothing_is_closed() {
        let (listener, (_alive, dropped)) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::channel(()));
        let mut silent = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tokio::spawn(accept(listener, axum::Router::new(), dropped, Duration::from_millis(50)));
        let closed = tokio::time::timeout(Duration::from_secs(60), silent.read_to_end(&mut Vec::new())).await;
        assert_eq!(closed.unwrap().unwrap(), 0);
    }
}
