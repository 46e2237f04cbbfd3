//! An operator's commands, as requests.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use serde::{Deserialize, Serialize};

use super::api_error::ApiError;
use super::query::Command;
use super::routes::RouterState;
use crate::model::message::{Topic, TopicPartition};

/// Longer than a skip waits for a running handler, so that the skip's own error is returned rather than this timeout.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Path parameters are read by name, since a user's prefix may have parameters too.
#[derive(Deserialize)]
pub(super) struct Target {
    topic: String,
    partition: String,
    command: String,
}

impl Target {
    fn partition(&self) -> Result<TopicPartition, ApiError> {
        let topic = Topic::from(&self.topic);
        let flaw = match (topic.flaw(), self.partition.parse::<i32>()) {
            (None, Ok(number @ 0..)) => return Ok(TopicPartition::new(topic, number)),
            (flaw, _) => flaw.unwrap_or_else(|| format!("partitions are numbered from 0, not {:?}", self.partition)),
        };
        Err(ApiError::bad_request(flaw))
    }
}

#[derive(Serialize)]
pub(super) struct Done {
    #[serde(flatten)]
    partition: TopicPartition,
    done: String,
}

pub(super) async fn execute(
    State(state): State<Arc<RouterState>>,
    target: Result<Path<Target>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Json<Done>, ApiError> {
    state.auth.authorize(&headers)?;
    let Path(target) = target.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    let Query(query) = Query::try_from_uri(&uri).map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    let (partition, Command { text, send_to }) = (target.partition()?, Command::read(&target.command, query)?);

    // Logged first, because the command goes on if the caller hangs up and this future is dropped.
    tracing::info!(target: "karafka", %partition, "an operator's command: {text}");
    let reply = send_to(state.handle.partition(partition.topic(), partition.partition()));
    let outcome = tokio::time::timeout(TIMEOUT, reply).await.map_or_else(|_| Err(timed_out()), |answer| Ok(answer?));
    if let Err(ApiError { error, .. }) = &outcome {
        tracing::warn!(target: "karafka", %partition, ?error, "an operator's command failed: {text}");
    }
    outcome.map(|()| Json(Done { partition, done: text }))
}

fn timed_out() -> ApiError {
    let error = format!("no answer came in {TIMEOUT:?}, and the command may still be carried out; watch /status");
    ApiError::new(StatusCode::GATEWAY_TIMEOUT, "timeout", error)
}

pub(super) async fn wrong_method() -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", "send commands with POST")
}
