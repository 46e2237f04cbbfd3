//! The routes, and those of them that only read.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde::Serialize;
use serde_json::Value;

use super::prometheus::{Render, without_retired_gauges};
use super::readers::{Exposure, Hidden, hidden_from};
use super::redaction::{public_health, redact_health, redact_report};
use super::token::Guard;
use super::{commands, page};
use crate::app::unix_seconds;
use crate::app::{Handle, RecentError};
use crate::status::{Health, Status};

pub(super) struct Site {
    pub(super) handle: Handle,
    pub(super) guard: Guard,
    pub(super) exposure: Exposure,
    /// Or why there are none.
    pub(super) metrics: Result<Render, &'static str>,
}

impl Site {
    /// The status and the health, and why this request may read only what is public, if so.
    async fn examine(&self, headers: &HeaderMap) -> (Status, Health, Option<Hidden>) {
        let (status, health) = self.handle.examine().await;
        let hidden = hidden_from(headers, &self.guard, self.exposure);
        let health = if hidden.is_some() { public_health(health, &status) } else { health };
        (status, health, hidden)
    }
}

/// It has no fallback, which would replace that of a router it is merged into.
pub(super) fn router(site: Site) -> Router {
    Router::new()
        .route("/", get(page::show))
        .route("/livez", get(livez))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .route("/status", get(status))
        .route("/partitions/{topic}/{partition}/{command}", post(commands::carry_out).fallback(commands::wrong_method))
        .route_layer(middleware::map_response(protect))
        .with_state(Arc::new(site))
}

/// Answers quote keys and errors, which a browser must neither run nor keep.
async fn protect(mut response: Response) -> Response {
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

async fn livez(State(site): State<Arc<Site>>, headers: HeaderMap) -> Response {
    probe(&site, &headers, |health| health.live).await
}

async fn readyz(State(site): State<Arc<Site>>, headers: HeaderMap) -> Response {
    probe(&site, &headers, |health| health.ready).await
}

async fn probe(site: &Site, headers: &HeaderMap, passes: fn(&Health) -> bool) -> Response {
    let (_, health, hidden) = site.examine(headers).await;
    let code = if passes(&health) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, json(health, hidden, redact_health)).into_response()
}

fn json(body: impl Serialize, hidden: Option<Hidden>, redact: fn(&mut Value)) -> Response {
    if hidden.is_none() {
        return Json(body).into_response();
    }
    let Ok(mut body) = serde_json::to_value(body) else { return StatusCode::INTERNAL_SERVER_ERROR.into_response() };
    redact(&mut body);
    Json(body).into_response()
}

async fn metrics(State(site): State<Arc<Site>>) -> Response {
    let render = match &site.metrics {
        Ok(render) => Arc::clone(render),
        Err(why) => return (StatusCode::SERVICE_UNAVAILABLE, format!("no metrics: {why}\n")).into_response(),
    };
    // Thousands of series take milliseconds, which the handlers' runtime shouldn't lose.
    match tokio::task::spawn_blocking(move || without_retired_gauges(&render())).await {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        Err(_) => (StatusCode::INTERNAL_SERVER_ERROR, "no metrics: rendering them panicked\n").into_response(),
    }
}

#[derive(Serialize)]
struct Report {
    /// The clock that the errors' times are on.
    #[serde(serialize_with = "unix_seconds")]
    time: SystemTime,
    health: Health,
    commands: bool,
    hidden: Option<Hidden>,
    #[serde(flatten)]
    status: Status,
    recent_errors: Vec<RecentError>,
}

async fn status(State(site): State<Arc<Site>>, headers: HeaderMap) -> Response {
    let (status, health, hidden) = site.examine(&headers).await;
    let (time, commands, recent_errors) = (SystemTime::now(), site.guard.is_on(), site.handle.recent_errors());
    json(Report { time, health, commands, hidden, status, recent_errors }, hidden, redact_report)
}
