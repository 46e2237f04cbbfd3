//! The service without a broker, a registry or a port.

use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode};
use karafka_testing::{Harness, TestRegistry};
use tower::ServiceExt;

use super::*;

async fn start() -> (TestRegistry, SchemaRegistry, Harness) {
    let server = TestRegistry::new();
    let client = registry(server.client()).unwrap();
    register(&client).await.unwrap();
    let harness = Harness::builder(app(&client, 19)).start().await.unwrap();
    (server, client, harness)
}

fn order() -> Order {
    Order { id: "4711".into(), customer: "ada".into(), cents: 1000, coupon: None }
}

#[tokio::test]
async fn an_order_that_is_posted_becomes_an_invoice() {
    let (_, client, harness) = start().await;
    let request = Request::post("/orders").header("tenant", "north").header("content-type", "application/json");
    let request = request.body(Body::from(serde_json::to_vec(&order()).unwrap())).unwrap();
    let response = api::router(client.clone(), harness.producer().clone()).oneshot(request).await.unwrap();
    assert_eq!(response.status(), StatusCode::ACCEPTED);
    harness.settle().await;
    let invoice: Invoice = client.decode(&harness.produced(INVOICES)[0]).await.unwrap();
    assert_eq!(invoice, Invoice { order: "4711".into(), tenant: "north".into(), net_cents: 1000, tax_cents: 190 });
}

#[tokio::test]
async fn an_order_without_a_tenant_or_in_plain_json_is_a_dead_letter() {
    let (_, client, harness) = start().await;
    harness.send(client.encode(Record::to(ORDERS), &order()).await.unwrap()).await;
    harness.send(Record::to(ORDERS).header("tenant", "north").json(&order()).unwrap()).await;
    harness.assert_dead_lettered(0, [0, 1]);
}

#[tokio::test]
async fn orders_wait_for_a_registry_that_is_down() {
    let (server, client, harness) = start().await;
    let record = client.encode(Record::to(ORDERS).header("tenant", "north"), &order()).await.unwrap();
    server.fail_with(503);
    harness.send(record).await;
    harness.advance(Duration::from_secs(300)).await;
    harness.assert_committed(0, 0);
    server.heal();
    harness.advance(Duration::from_secs(60)).await;
    assert_eq!((harness.produced(INVOICES).len(), harness.dead_letters().len()), (1, 0));
}
