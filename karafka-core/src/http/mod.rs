//! Probes, Prometheus metrics, a status page and an operator's commands, over HTTP.
//!
//! ```no_run
//! use karafka_core::http::{Http, install_metrics};
//!
//! # async fn serve(app: karafka_core::App) -> Result<(), Box<dyn std::error::Error>> {
//! install_metrics(); // before the app starts
//! let running = app.start().await?;
//! let server = Http::new().serve(running.handle()).await?;
//! println!("see http://{}", server.address());
//! running.until_signal().await?;
//! # Ok(())
//! # }
//! ```
//!
//! | Route | Answers |
//! |---|---|
//! | `GET /` | A live page of the partitions, their lag and recent errors. |
//! | `GET /livez`, `GET /readyz` | 200 or 503, with the app's [`Health`](crate::Health) as JSON. |
//! | `GET /metrics` | Prometheus's text format. |
//! | `GET /status` | The [`Status`](crate::Status), the health and the [recent errors](Handle::recent_errors) as JSON. |
//! | `POST /partitions/{topic}/{partition}/{command}` | `pause`, `resume`, `retry`, `seek`, `skip` or `dead-letter`, if there is a [token](Http::token). |
//!
//! Anyone may read states and figures. The keys of failing messages and the texts of errors need the
//! [token](Http::token). Without one, only a server on loopback shows them, to direct requests.

mod api_error;
mod commands;
mod page;
mod prometheus;
mod query;
mod redaction;
mod routes;
mod server;
mod token;
mod visibility;

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

pub use prometheus::install_metrics;
pub use server::{HttpError, Server};

use crate::app::Handle;
use prometheus::Render;
use token::Auth;
use visibility::Exposure;

/// The settings of an app's HTTP interface, which [serves](Self::serve) on a port of its own or
/// goes into your [router](Self::router).
#[derive(Clone)]
#[must_use = "call serve() or router()"]
pub struct Http {
    address: SocketAddr,
    auth: Auth,
    render: Option<Render>,
}

impl Http {
    /// On `127.0.0.1:8080`, with commands off.
    pub fn new() -> Self {
        Self { address: (Ipv4Addr::LOCALHOST, 8080).into(), auth: Auth::Off, render: None }
    }

    /// Where [`serve`](Self::serve) listens. Kubernetes' probes need `0.0.0.0`; port 0 takes a free one.
    pub fn address(mut self, address: SocketAddr) -> Self {
        self.address = address;
        self
    }

    /// Turns commands on for requests with `Authorization: Bearer TOKEN`, and shows keys and errors' texts only to
    /// those. White space around the token is dropped, such as the line break that ends a file.
    ///
    /// A token that is blank, or isn't printable ASCII, makes [`serve`](Self::serve) fail. A
    /// [`router`](Self::router) logs that, refuses every command and hides those details.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.auth = Auth::new(&token.into());
        self
    }

    /// Takes `/metrics` from a recorder that you have installed, in place of [`install_metrics`].
    /// `render` gives Prometheus's text format, and may block. Gauges that are NaN are left out.
    pub fn render_metrics(mut self, render: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.render = Some(Arc::new(render));
        self
    }

    /// The routes, to merge into your own router or to nest under any prefix.
    ///
    /// A router can't know who can connect to it, so it shows keys and errors' texts only with the
    /// [token](Self::token).
    ///
    /// The result is an axum 0.8 router, and will stay so. It is the only axum type in this crate's API.
    ///
    /// ```
    /// # use karafka_core::{Handle, http::Http};
    /// fn routes(handle: Handle) -> axum::Router {
    ///     // Unlike `nest`, this answers at both `/kafka` and `/kafka/`.
    ///     axum::Router::new().nest_service("/kafka", Http::new().router(handle))
    /// }
    /// ```
    pub fn router(self, handle: Handle) -> axum::Router {
        self.routes(handle, Exposure::Network)
    }

    fn routes(self, handle: Handle, exposure: Exposure) -> axum::Router {
        if let Auth::Unusable(flaw) = self.auth {
            tracing::error!(target: "karafka", "commands over HTTP are off, because the token {flaw}");
        }
        let metrics = self.render.map_or_else(|| prometheus::installed_before(handle.started()), Ok);
        if let Err(why) = metrics {
            tracing::warn!(target: "karafka", "/metrics has nothing to show: {why}");
        }
        routes::router(routes::RouterState { handle, auth: self.auth, exposure, metrics })
    }

    /// Listens, and then serves in the background until the [`Server`] is dropped. It goes on
    /// answering while the app stops, and after.
    ///
    /// # Errors
    /// If the token can't be used, or the address can't be listened on.
    pub async fn serve(self, handle: Handle) -> Result<Server, HttpError> {
        if let Auth::Unusable(flaw) = self.auth {
            return Err(HttpError(format!("the HTTP token {flaw}; give another, or none to leave commands off")));
        }
        let address = self.address;
        Server::start(address, self.routes(handle, Exposure::of(address))).await
    }
}

impl Default for Http {
    fn default() -> Self {
        Self::new()
    }
}

/// Leaves out the token.
impl fmt::Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Http")
            .field("address", &self.address)
            .field("commands", &self.auth.is_on())
            .finish_non_exhaustive()
    }
}
