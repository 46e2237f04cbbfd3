//! The router, and the handlers of its read-only routes.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde::Serialize;
use tokio::sync::Semaphore;

use super::prometheus::{Render, without_retired_gauges};
use super::redaction::{HEALTH, Public, REPORT, public_health};
use super::token::Auth;
use super::visibility::{Exposure, Hidden, hidden_from};
use super::{commands, fleet, messages, page};
use crate::app::{Handle, RecentError};
use crate::console::FleetConsole;
use crate::telemetry::status::unix_seconds;
use crate::telemetry::status::{Health, Snapshot, Status};

pub(super) struct RouterState {
    pub(super) handle: Handle,
    pub(super) console: Arc<FleetConsole>,
    /// A permit for each search that may run.
    pub(super) scans: Arc<Semaphore>,
    pub(super) auth: Auth,
    pub(super) exposure: Exposure,
    /// Renders the metrics, or says why there are none.
    pub(super) metrics: Result<Render, &'static str>,
}

impl RouterState {
    /// The status and the health, and why this request may read only what is public, if so.
    async fn status_and_health(&self, headers: &HeaderMap) -> (Status, Health, Option<Hidden>) {
        let Snapshot { status, health, .. } = self.handle.snapshot().await;
        let hidden = hidden_from(headers, &self.auth, self.exposure);
        let health = if hidden.is_some() { public_health(health, &status) } else { health };
        (status, health, hidden)
    }
}

/// The router has no fallback, which would replace that of a router it is merged into.
pub(super) fn router(state: RouterState) -> Router {
    Router::new()
        .route("/", get(page::show))
        .route("/livez", get(|state, headers| probe(state, headers, |health| health.live)))
        .route("/readyz", get(|state, headers| probe(state, headers, |health| health.ready)))
        .route("/metrics", get(metrics))
        .route("/status", get(status))
        .route("/partitions/{topic}/{partition}/{command}", post(commands::execute).fallback(commands::wrong_method))
        .route("/fleet", get(fleet::show))
        .route("/fleet/topics/{topic}/messages", get(messages::find))
        .route("/fleet/topics/{topic}/dead-letters", get(messages::dead_letters))
        .route("/fleet/topics/{topic}/replay", post(messages::replay).fallback(commands::wrong_method))
        .route("/fleet/topics/{topic}/{command}", post(commands::execute).fallback(commands::wrong_method))
        .route("/fleet/replays/{replay}/stop", post(commands::stop_replay).fallback(commands::wrong_method))
        .route_layer(middleware::map_response(add_security_headers))
        .with_state(Arc::new(state))
}

/// Responses quote keys and errors, which a browser must neither execute nor cache.
async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "no-referrer"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

async fn probe(State(state): State<Arc<RouterState>>, headers: HeaderMap, passes: fn(&Health) -> bool) -> Response {
    let (_, health, hidden) = state.status_and_health(&headers).await;
    let code = if passes(&health) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, json(health, hidden, &HEALTH)).into_response()
}

pub(super) fn json(body: impl Serialize, hidden: Option<Hidden>, public: &Public) -> Response {
    if hidden.is_none() {
        return Json(body).into_response();
    }
    let Ok(mut body) = serde_json::to_value(body) else { return StatusCode::INTERNAL_SERVER_ERROR.into_response() };
    public.redact(&mut body);
    Json(body).into_response()
}

async fn metrics(State(state): State<Arc<RouterState>>) -> Response {
    let render = match &state.metrics {
        Ok(render) => Arc::clone(render),
        Err(why) => return (StatusCode::SERVICE_UNAVAILABLE, format!("no metrics: {why}\n")).into_response(),
    };
    // Rendering thousands of series takes milliseconds, which would block the handlers' runtime.
    match tokio::task::spawn_blocking(move || without_retired_gauges(&render())).await {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        Err(_) => (StatusCode::INTERNAL_SERVER_ERROR, "no metrics: rendering them panicked\n").into_response(),
    }
}

#[derive(Serialize)]
struct Report {
    /// The server's time, against which the page works out the errors' ages.
    #[serde(serialize_with = "unix_seconds")]
    time: SystemTime,
    health: Health,
    commands: bool,
    hidden: Option<Hidden>,
    #[serde(flatten)]
    status: Status,
    recent_errors: Vec<RecentError>,
}

async fn status(State(state): State<Arc<RouterState>>, headers: HeaderMap) -> Response {
    let (status, health, hidden) = state.status_and_health(&headers).await;
    let (time, commands, recent_errors) = (SystemTime::now(), state.auth.command.is_on(), state.handle.recent_errors());
    json(Report { time, health, commands, hidden, status, recent_errors }, hidden, &REPORT)
}
