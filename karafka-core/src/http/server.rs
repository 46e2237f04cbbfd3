//! Serving on a port of our own.

use std::net::SocketAddr;
use std::{fmt, io};

use tokio::net::TcpListener;
use tokio::sync::oneshot;

/// A server that is listening. Dropping it closes the port, and lets requests under way finish.
#[derive(Debug)]
#[must_use = "dropping it stops the server"]
pub struct Server {
    address: SocketAddr,
    _alive: oneshot::Sender<()>,
}

impl Server {
    pub(super) async fn start(wanted: SocketAddr, router: axum::Router) -> Result<Self, HttpError> {
        let failed = |error| HttpError::listening(wanted, &error);
        let listener = TcpListener::bind(wanted).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let (alive, dropped) = oneshot::channel();
        let serving = axum::serve(listener, router).with_graceful_shutdown(async { dropped.await.unwrap_or(()) });
        tokio::spawn(serving.into_future());
        Ok(Self { address, _alive: alive })
    }

    /// Where it listens, with the port that it was given if it asked for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// Why a server could not start.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct HttpError(String);

impl HttpError {
    pub(super) fn token(flaw: &str) -> Self {
        Self(format!("the HTTP token {flaw}; give another, or none to leave commands off"))
    }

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
