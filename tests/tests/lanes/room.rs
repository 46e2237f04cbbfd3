//! What is not built in can be built on the public API as it stands: tower's layers around a handler,
//! and decoding through a schema registry.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_testing::Harness;
use parking_lot::Mutex;
use tower::{ServiceBuilder, ServiceExt};

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_handler_inside_towers_layers_keeps_the_kinds_of_its_failures() {
    async fn handle((message, ctx): (Message, Context)) -> Result<(), Failure> {
        match message.text()? {
            "bad" => Err(Failure::permanent("no such product")),
            "slow" if ctx.attempt() == 1 => std::future::pending().await,
            text => Ok(ctx.producer().send(Record::to("invoices").payload(text)).await.map(drop)?),
        }
    }
    let service =
        ServiceBuilder::new().concurrency_limit(2).timeout(MINUTE).map_err(Failure::into_boxed).service_fn(handle);
    let call = |service, message, ctx| async move { Ok(ServiceExt::oneshot(service, (message, ctx)).await?) };
    let route = Route::each_with("orders", service, call).dead_letter_queue(DeadLetterQueue::new("dlq"));

    let harness = Harness::new(route).await;
    harness.send_all(["bad", "slow", "book"].map(|text| Record::to("orders").payload(text))).await;
    harness.advance(2 * MINUTE).await;

    harness.assert_dead_lettered(0, [0]);
    harness.assert_produced("invoices", ["slow", "book"]);
    let timed_out = |error: &karafka_core::ErrorEvent| error.cause().find::<tower::timeout::error::Elapsed>().is_some();
    assert_eq!(harness.errors_of(ErrorKind::HANDLER).iter().map(timed_out).collect::<Vec<_>>(), [false, true]);
}

/// `None` while it is down.
#[derive(Clone, Default)]
struct Registry(Arc<Mutex<Option<HashMap<u32, &'static str>>>>);

impl Registry {
    /// The value is a zero, a schema's id in four bytes, and the body.
    async fn decode(&self, message: &Message) -> Result<String, Failure> {
        let Some(&[0, a, b, c, d, ref body @ ..]) = message.payload() else {
            return Err(Failure::permanent("the value names no schema").at(message));
        };
        tokio::time::sleep(Duration::from_millis(5)).await;
        let schema =
            self.0.lock().as_ref().ok_or("the registry is down")?.get(&u32::from_be_bytes([a, b, c, d])).copied();
        let schema = schema.ok_or("no such schema").permanent().at(message)?;
        Ok(format!("{schema}={}", str::from_utf8(body).permanent().at(message)?))
    }
}

#[tokio::test]
async fn a_registrys_outage_is_retried_and_a_value_that_it_cannot_decode_is_dead_lettered() {
    async fn handle(registry: Registry, batch: Batch, ctx: Context) -> Result<(), Failure> {
        for message in &batch {
            ctx.producer().send(Record::to("decoded").payload(registry.decode(message).await?)).await?;
            ctx.mark_as_consumed(message)?;
        }
        Ok(())
    }
    let registry = Registry::default();
    let route = Route::batch_with("orders", registry.clone(), handle).dead_letter_queue(DeadLetterQueue::new("dlq"));
    let harness = Harness::new(route).await;
    let values: [&[u8]; 4] = [b"\0\0\0\0\x07book", b"\0\0\0\0\x08pen", b"{}", b"\0\0\0\0\x07ink"];
    harness.send_all(values.map(|value| Record::to("orders").payload(value))).await;
    harness.advance(10 * MINUTE).await;
    harness.assert_state(0, PartitionState::Retrying);
    harness.assert_committed(0, 0);

    *registry.0.lock() = Some([(7, "product")].into());
    harness.advance(MINUTE).await;
    harness.assert_produced("decoded", ["product=book", "product=ink"]);
    harness.assert_dead_lettered(0, [1, 2]);
    harness.assert_committed(0, 4);
}
