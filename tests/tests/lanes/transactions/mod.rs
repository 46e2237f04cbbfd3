//! Transactional routes on the harness. Those on real Kafka are in the `flow` tests.

mod bystanders;
mod jobs;
mod leaving;
mod letters;
mod outcomes;
mod seeks;
mod sharing;
mod simulation;

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;

use crate::support::{BACKOFF, Calls, TOPIC, offsets, work};

const OUTPUTS: &str = "invoices";
const LETTERS: &str = "orders.dlq";

/// A transaction for each job.
fn unshared() -> Transactions {
    Transactions::new("shop").commit_interval(std::time::Duration::ZERO)
}

fn output_of(message: &Message) -> Record {
    Record::to(OUTPUTS).payload(message.offset().to_string())
}

/// A transactional route that sends each message's offset, and then does `then`.
fn each<F, Fut>(calls: &Calls, then: F) -> Route
where
    F: Fn(Message, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let handler = move |message: Message, ctx: Context| {
        let (sent, then) = (ctx.producer().send(output_of(&message)), then(message, ctx));
        async move {
            sent.await?;
            then.await
        }
    };
    calls.route_for(TOPIC, handler).transactional("shop")
}

fn copying(calls: &Calls) -> Route {
    each(calls, async |_, _| Ok(()))
}

type Batches = Log<Vec<i64>>;

/// Like [`each`], for a handler that sends for its whole batch first.
fn batch<F, Fut>(batches: &Batches, then: F) -> Route
where
    F: Fn(Batch, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let handler = move |batches: Batches, batch: Batch, ctx: Context| {
        batches.push(offsets(&batch));
        let records = Vec::from_iter(batch.iter().map(output_of));
        let (sent, then) = (ctx.producer().send_all(records), then(batch, ctx));
        async move {
            sent.await?;
            then.await
        }
    };
    Route::batch_with(TOPIC, batches.clone(), handler).backoff(Backoff::fixed(BACKOFF)).transactional("shop")
}

async fn succeed_after(seconds: u32) -> Result<(), Failure> {
    work(seconds).await;
    Ok(())
}

/// Dead-letters a message at its first failure, so that a spent attempt shows.
fn unforgiving(route: Route) -> Route {
    route.dead_letter_queue(DeadLetterQueue::new(LETTERS).max_retries(0))
}

/// Asserts the offsets that have a committed output, in order, and the commit of partition 0.
#[track_caller]
fn assert_done(harness: &Harness, outputs: impl IntoIterator<Item = i64>, committed: i64) {
    let outputs: Vec<_> = outputs.into_iter().map(|offset| offset.to_string()).collect();
    harness.assert_produced(OUTPUTS, outputs.iter().map(String::as_str));
    harness.assert_committed(0, committed);
    harness.history().check().unwrap();
}
