//! The benchmark's driver for `ruststream-rdkafka`. `tests/peers/build` describes its arguments.

use std::error::Error;
use std::hint::black_box;
use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::time::Duration;

use peers::{Meter, Order};
use ruststream_rdkafka::prelude::*;
use tokio::sync::Semaphore;

const USAGE: &str = "usage: ruststream BROKERS TOPIC GROUP MESSAGES nothing|json|wait:MS CONCURRENCY";

const BATCH: NonZeroUsize = nonzero!(1000);

/// Keys are hashed to lanes that queue one message each, and a full lane stops the subscription. With
/// only CONCURRENCY lanes most would stand idle, so there are many more, and a semaphore sets the limit.
const LANES_PER_SLOT: NonZeroUsize = nonzero!(30);

// Static, because a subscription is described in an attribute, where no local is in reach.
static RUN: LazyLock<Run> = LazyLock::new(|| {
    Run::from_arguments().unwrap_or_else(|| {
        eprintln!("{USAGE}");
        std::process::exit(2)
    })
});

struct Run {
    brokers: String,
    topic: String,
    group: String,
    work: Work,
    concurrency: NonZeroUsize,
    slots: Semaphore,
    meter: Meter,
}

enum Work {
    Nothing,
    Json,
    Wait(Duration),
}

impl Run {
    fn from_arguments() -> Option<Self> {
        let [_, brokers, topic, group, messages, work, concurrency] =
            Vec::from_iter(std::env::args()).try_into().ok()?;
        let work = match work.as_str() {
            "nothing" => Work::Nothing,
            "json" => Work::Json,
            other => Work::Wait(Duration::from_millis(other.strip_prefix("wait:")?.parse().ok()?)),
        };
        let meter = Meter::new(messages.parse::<NonZeroUsize>().ok()?.get());
        let concurrency: NonZeroUsize = concurrency.parse().ok()?;
        Some(Self { brokers, topic, group, work, concurrency, slots: Semaphore::new(concurrency.get()), meter })
    }
}

#[derive(Deserialized)]
struct Value<'a>(&'a [u8]);

#[subscriber(KafkaTopic::new(&RUN.topic).start(StartOffset::Earliest).commit(Commit::Tracked))]
async fn touch(values: &[Value<'_>]) -> HandlerOutcome {
    RUN.meter.begin();
    for value in values {
        black_box(value.0);
    }
    RUN.meter.count(values.len());
    HandlerOutcome::ack()
}

#[subscriber(KafkaTopic::new(&RUN.topic).start(StartOffset::Earliest).commit(Commit::Tracked))]
async fn decode(orders: &[Order]) -> HandlerOutcome {
    RUN.meter.begin();
    black_box(orders);
    RUN.meter.count(orders.len());
    HandlerOutcome::ack()
}

#[subscriber(
    KafkaTopic::new(&RUN.topic).start(StartOffset::Earliest).commit(Commit::Tracked).lane_key(LaneKey::RecordKey)
)]
async fn wait(value: &Value<'_>) -> HandlerOutcome {
    let _slot = RUN.slots.acquire().await.expect("nothing closes the semaphore");
    RUN.meter.begin();
    black_box(value.0);
    if let Work::Wait(time) = RUN.work {
        tokio::time::sleep(time).await;
    }
    RUN.meter.count(1);
    HandlerOutcome::ack()
}

fn main() -> Result<(), Box<dyn Error>> {
    let broker = KafkaBroker::new([&RUN.brokers])
        .default_group(&RUN.group)
        // The default of 1000 leaves the consumer idle most of the time.
        .config("fetch.queue.backoff.ms", "10")
        .config("socket.nagle.disable", "true");
    let app = RustStream::new(AppInfo::new("peer", "0")).with_broker(broker, |scope| match RUN.work {
        Work::Nothing => _ = scope.include(touch.batch(BATCH)),
        Work::Json => _ = scope.include(decode.batch(BATCH)),
        Work::Wait(_) => _ = scope.include(wait.workers_by_key(RUN.concurrency.saturating_mul(LANES_PER_SLOT))),
    });
    // One thread is enough for these handlers, and spares them the hand-offs between threads.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(app.run_until(RUN.meter.done()))?;
    RUN.meter.report()
}
