//! The routes, and those of them that only read.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde::Serialize;

use super::prometheus::{Render, without_retired_gauges};
use super::token::Guard;
use super::{commands, page};
use crate::app::unix_seconds;
use crate::app::{Handle, RecentError};
use crate::status::{Health, Status};

pub(super) struct Site {
    pub(super) handle: Handle,
    pub(super) guard: Guard,
    /// Or why there are none.
    pub(super) metrics: Result<Render, &'static str>,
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

async fn livez(State(site): State<Arc<Site>>) -> Response {
    let health = site.handle.health().await;
    probe(health.live, health)
}

async fn readyz(State(site): State<Arc<Site>>) -> Response {
    let health = site.handle.health().await;
    probe(health.ready, health)
}

fn probe(passes: bool, health: Health) -> Response {
    (if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health)).into_response()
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
    #[serde(flatten)]
    status: Status,
    recent_errors: Vec<RecentError>,
}

async fn status(State(site): State<Arc<Site>>) -> Json<Report> {
    let (status, health) = site.handle.examine().await;
    let recent_errors = site.handle.recent_errors();
    Json(Report { time: SystemTime::now(), health, commands: site.guard.is_on(), status, recent_errors })
}
