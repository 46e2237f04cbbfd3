//! `POST /orders`. An order is accepted once Kafka has it.

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router, routing};
use karafka_core::schema::SchemaRegistry;
use karafka_core::{Failure, Producer, Record};

use crate::{ORDERS, Order};

pub(crate) fn router(registry: SchemaRegistry, producer: Producer) -> Router {
    Router::new().route("/orders", routing::post(place)).with_state((registry, producer))
}

async fn place(
    State((registry, producer)): State<(SchemaRegistry, Producer)>,
    headers: HeaderMap,
    Json(order): Json<Order>,
) -> StatusCode {
    let Some(tenant) = headers.get("tenant") else { return StatusCode::BAD_REQUEST };
    let record = Record::to(ORDERS).key(order.customer.as_str()).header("tenant", tenant.as_bytes());
    let sent = async { Ok::<_, Failure>(producer.send(registry.encode(record, &order).await?).await?) };
    match sent.await {
        Ok(_) => StatusCode::ACCEPTED,
        Err(error) => {
            tracing::warn!("order {:?} was not placed: {error}", order.id);
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}
