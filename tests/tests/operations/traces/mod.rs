//! Spans, log lines, and trace context on its way from consumed headers to produced ones.

mod context;
mod log;
mod otel;

use std::sync::LazyLock;

use karafka_core::prelude::*;
use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;

const TOPIC: &str = "orders";
const OUT: &str = "invoices";

/// Runs a test with a subscriber on its own thread and on its runtime's, since tests share a process.
fn run_with(subscriber: impl Into<Dispatch>, test: impl Future<Output = ()>) {
    // While there is only one, `tracing` lets any thread without it disable a call site for all.
    static SECOND: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));
    LazyLock::force(&SECOND);
    let subscriber = subscriber.into();
    let _installed = tracing::dispatcher::set_default(&subscriber);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().on_thread_start(move || std::mem::forget(tracing::dispatcher::set_default(&subscriber)));
    runtime.build().unwrap().block_on(test);
}

/// A sampled `traceparent` whose trace and span are both `number`.
fn parent(number: u64) -> String {
    format!("00-{number:032x}-{number:016x}-01")
}

fn traced(number: u64) -> Record {
    Record::to(TOPIC).payload(number.to_string()).header("traceparent", parent(number))
}

fn untraced() -> Record {
    Record::to(TOPIC).payload("untraced")
}

/// A message's headers, as `name=value` with spaces between.
fn headers(message: &Message) -> String {
    let text = |bytes: &[u8]| bytes.escape_ascii().to_string();
    let pairs = message.headers().map(|header| text(header.name()) + "=" + &text(header.value().unwrap_or(b"null")));
    pairs.collect::<Vec<_>>().join(" ")
}

async fn forward(message: Message, ctx: Context) -> Result<(), Failure> {
    tokio::task::yield_now().await;
    tracing::info!("forwarding");
    ctx.producer().send(Record::to(OUT).content_of(&message)).await?;
    Ok(())
}

fn forward_blocking(message: Message, ctx: Context) -> Result<(), Failure> {
    tracing::info!("forwarding");
    // Waiting here would hold the harness's clock, on which the acknowledgement comes.
    drop(ctx.producer().send(Record::to(OUT).content_of(&message)));
    Ok(())
}

fn forwarders() -> [Route; 2] {
    [Route::each(TOPIC, forward), Route::each_blocking(TOPIC, forward_blocking)]
}
