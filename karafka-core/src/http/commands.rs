//! An operator's commands, as requests.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use serde::{Deserialize, Serialize};

use super::order::Order;
use super::refusal::Refusal;
use super::routes::Site;
use crate::message::{Topic, TopicPartition};

/// Longer than a skip waits for a running handler, so that its own answer comes first.
const PATIENCE: Duration = Duration::from_secs(20);

/// Read by name, since a user's prefix may have parameters too.
#[derive(Deserialize)]
pub(super) struct Target {
    topic: String,
    partition: String,
    command: String,
}

impl Target {
    fn partition(&self) -> Result<TopicPartition, Refusal> {
        let topic = Topic::from(&self.topic);
        match (topic.flaw(), self.partition.parse::<i32>()) {
            (Some(flaw), _) => Err(Refusal::bad_request(flaw)),
            (None, Ok(number @ 0..)) => Ok(TopicPartition::new(topic, number)),
            (None, _) => Err(Refusal::bad_request(format!("a partition is a number from 0, not {:?}", self.partition))),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Done {
    #[serde(flatten)]
    partition: TopicPartition,
    done: String,
}

pub(super) async fn carry_out(
    State(site): State<Arc<Site>>,
    target: Result<Path<Target>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Json<Done>, Refusal> {
    site.guard.admit(&headers)?;
    let Path(target) = target.map_err(|rejection| Refusal::bad_request(rejection.body_text()))?;
    let Query(query) = Query::try_from_uri(&uri).map_err(|rejection| Refusal::bad_request(rejection.body_text()))?;
    let (partition, order) = (target.partition()?, Order::read(&target.command, query)?);

    // Logged first, because the command goes on if the caller hangs up and this future is dropped.
    tracing::info!(target: "karafka", %partition, "an operator's command: {order}");
    let reply = order.give(site.handle.partition(partition.topic(), partition.partition()));
    let outcome = tokio::time::timeout(PATIENCE, reply).await.map_or_else(|_| Err(late()), |answer| Ok(answer?));
    if let Err(Refusal { error, .. }) = &outcome {
        tracing::warn!(target: "karafka", %partition, ?error, "an operator's command failed: {order}");
    }
    outcome.map(|()| Json(Done { partition, done: order.to_string() }))
}

fn late() -> Refusal {
    let error = format!("no answer came in {PATIENCE:?}, and the command may still be carried out; watch /status");
    Refusal::new(StatusCode::GATEWAY_TIMEOUT, "timeout", error)
}

pub(super) async fn wrong_method() -> Refusal {
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", "send commands with POST")
}
