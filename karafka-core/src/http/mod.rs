//! Probes, Prometheus metrics, the console and an operator's commands, over HTTP.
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
//! | `GET /` | The console: a live page of the [fleet](crate::fleet), or of this process if it has none. |
//! | `GET /livez`, `GET /readyz` | 200 or 503, with the app's [`Health`](crate::Health) as JSON. |
//! | `GET /metrics` | Prometheus's text format. |
//! | `GET /status` | This process's [`Status`](crate::Status), health and [recent errors](Handle::recent_errors) as JSON. |
//! | `GET /fleet` | What the console shows, as JSON. |
//! | `GET /fleet/topics/{topic}/messages`, `…/dead-letters` | A search, and a route's dead letters. |
//! | `POST /partitions/{topic}/{partition}/{command}` | `pause`, `resume`, `retry`, `seek`, `skip` or `dead-letter`. |
//! | `POST /fleet/topics/{topic}/{command}` | `pause`, `resume`, `limit` or `replay`. |
//! | `POST /fleet/replays/{id}/stop` | Stops a replay. |
//!
//! Anyone may read states and figures. Commands need the [token](Http::token), and messages need that or the
//! [read-only one](Http::read_token). So do the keys of failing messages and the texts of errors, though a server on
//! loopback that has no token shows those to direct requests.
//!
//! # The console
//! The page has these parts:
//!
//! - **Trouble** lists the partitions that need an operator, the longest failure first, each with its error and what to
//!   do.
//! - **Routes** gives each route's rate, its remaining, waiting and deferred messages, any outage, and the time to
//!   catch up. That time is the slowest process's, going by how fast its backlog shrank in the last 30 s. A route is
//!   `held up` if it has a backlog on a partition that is paused, stuck or without an owner.
//! - **The chart** shows the last hour in steps of 15 s. A time at which some partitions had no owner is left out.
//! - **Processes** gives each one's version, phase, health and partitions. A process that has missed three reports and
//!   5 s more is `silent`, and stays listed for 10 minutes.
//! - **Partitions** gives their [states](crate::PartitionState), or `no_owner` or `two_owners`. The app filters and
//!   sorts them, and sends 100 at a time.
//! - **Commands** lists the pauses in force, and the latest commands with who gave them and what came of them.
//!
//! # Dead letters in the console
//! The page lists a route's dead letters, newest first, and groups them by error. Errors that differ only in words with
//! digits are one group, except that an HTTP status from 400 to 599 tells them apart. You can filter dead letters by
//! key, error or time, and inspect one. You can replay one, those that you tick, or all that match.
//!
//! The replay runs in the process that serves the page, with the same lock and the same progress as the command `dlq
//! replay`. Every process shows how far the replay is, and can stop it. A stop of its own process stops the replay too,
//! and the next replay goes on from there.
//!
//! A replay leaves out what is paused, and stops at a dead letter that has been paused since the replay began. To
//! replay dead letters before the later messages of their keys, pause the topic and replay *despite pauses*. A route's
//! limits don't apply to a replay, so give the replay a rate.

mod api_error;
mod commands;
mod fleet;
mod messages;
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

use tokio::sync::Semaphore;

pub use prometheus::install_metrics;
pub use server::{HttpError, Server};

use crate::app::Handle;
use crate::console::FleetConsole;
use prometheus::Render;
use token::{Auth, Token};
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
        Self { address: (Ipv4Addr::LOCALHOST, 8080).into(), auth: Auth::default(), render: None }
    }

    /// Where [`serve`](Self::serve) listens. Kubernetes' probes need `0.0.0.0`; port 0 takes a free one.
    pub fn address(mut self, address: SocketAddr) -> Self {
        self.address = address;
        self
    }

    /// Turns commands on for requests with `Authorization: Bearer TOKEN`, and shows messages, keys and errors'
    /// texts only to those. White space around the token is dropped, such as the line break that ends a file.
    ///
    /// A token that is blank, or isn't printable ASCII, makes [`serve`](Self::serve) fail. A
    /// [`router`](Self::router) logs that, refuses every command and hides those details.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.auth.command = Token::new(&token.into());
        self
    }

    /// A second token, which shows all that the [first](Self::token) does and gives no commands. The same rules hold for
    /// it, and it must differ from the first.
    pub fn read_token(mut self, token: impl Into<String>) -> Self {
        self.auth.read = Token::new(&token.into());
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
        if let Some(flaw) = self.auth.flaw() {
            tracing::error!(target: "karafka", "the HTTP {flaw}, so it has no effect");
        }
        let metrics = self.render.map_or_else(|| prometheus::installed_before(handle.started()), Ok);
        if let Err(why) = metrics {
            tracing::warn!(target: "karafka", "/metrics has nothing to show: {why}");
        }
        let (console, scans) =
            (Arc::new(FleetConsole::of(handle.clone())), Arc::new(Semaphore::new(messages::MOST_SCANS)));
        routes::router(routes::RouterState { handle, console, scans, auth: self.auth, exposure, metrics })
    }

    /// Listens, and then serves in the background until the [`Server`] is dropped. It goes on
    /// answering while the app stops, and after.
    ///
    /// The server shares your tokio runtime, so handlers that block all its threads silence the probes too. Give such
    /// work a [blocking handler](crate::Route::each_blocking).
    ///
    /// # Errors
    /// If the token can't be used, or the address can't be listened on.
    pub async fn serve(self, handle: Handle) -> Result<Server, HttpError> {
        if let Some(flaw) = self.auth.flaw() {
            return Err(HttpError(format!("the HTTP {flaw}; give another, or none")));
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
            .field("commands", &self.auth.command.is_on())
            .finish_non_exhaustive()
    }
}
