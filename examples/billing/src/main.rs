//! The service of the tutorial, `docs/tutorial.md`.

use std::process::ExitCode;

use karafka_core::admin::TopicSpec;
use karafka_core::fleet::Fleet;
use karafka_core::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct Order {
    id: u64,
    cents: u64,
}

#[derive(Serialize)]
struct Invoice {
    order: u64,
    cents: u64,
}

async fn invoice(message: Message, ctx: Context) -> Result<(), Failure> {
    let order: Order = message.json()?;
    let invoice = Invoice { order: order.id, cents: order.cents + order.cents / 5 };
    ctx.producer().send(Record::to("invoices").key(order.id.to_string()).json(&invoice)?).await?;
    Ok(())
}

fn orders() -> Route {
    Route::each("orders", invoice).dead_letter_queue(DeadLetterQueue::new("orders.dlq"))
}

#[tokio::main]
async fn main() -> ExitCode {
    let app = App::builder("billing")
        .route(orders())
        .declare_topic(TopicSpec::new("orders", 6))
        .declare_topic(TopicSpec::new("invoices", 6))
        .declare_topic(TopicSpec::new("orders.dlq", 1))
        .fleet(Fleet::on("billing.fleet"));
    karafka_core::cli::run(app).await
}

#[tokio::test]
async fn orders_are_invoiced_retried_or_dead_lettered() {
    let harness = karafka_testing::Harness::new(orders()).await;

    harness.send(Record::to("orders").payload("not JSON")).await;
    harness.assert_dead_lettered(0, [0]); // partition 0, offset 0

    harness.fail_sends();
    harness.send(Record::to("orders").payload(r#"{"id": 7, "cents": 1000}"#)).await;
    harness.assert_committed(0, 1); // the order at offset 1 is not committed

    harness.heal_sends();
    harness.advance(std::time::Duration::from_secs(60)).await;
    harness.assert_produced("invoices", [r#"{"order":7,"cents":1200}"#]);
    harness.assert_committed(0, 2);
}
