//! A service as it would be deployed: routes and topics in code, and a command line for the rest.
//!
//! ```sh
//! cargo run --release --all-features --example service -- server --http 127.0.0.1:8080
//! ```
//!
//! It runs until stopped. If no setting names the brokers, it starts one inside the process and
//! sends it [traffic](traffic): some payments are retried, some orders become dead letters, and
//! every minute one carrier's outage holds up a partition. On a cluster it only consumes, and
//! `topics migrate --yes` creates its topics. `--help` lists the other commands.

mod traffic;

use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use karafka_core::admin::TopicSpec;
use karafka_core::cli::Cli;
use karafka_core::prelude::*;
use karafka_testing::EmbeddedBroker;
use serde::{Deserialize, Serialize};

const ORDERS: &str = "service.orders";
const DEAD_ORDERS: &str = "service.orders.dlq";
const SHIPMENTS: &str = "service.shipments";
const CARRIERS: [&str; 3] = ["swift", "sure", "shaky"];

#[derive(Serialize, Deserialize)]
struct Order {
    id: u32,
    customer: String,
    cents: u32,
}

fn topics() -> [TopicSpec; 3] {
    let month = Duration::from_secs(30 * 24 * 3600).as_millis();
    [
        TopicSpec::new(ORDERS, 6),
        TopicSpec::new(DEAD_ORDERS, 1).config("retention.ms", month),
        TopicSpec::new(SHIPMENTS, CARRIERS.len() as u32),
    ]
}

async fn charge(message: Message, ctx: Context) -> Result<(), Failure> {
    let order: Order = message.json()?; // a decoding error is permanent
    tokio::time::sleep(Duration::from_millis(u64::from(order.cents % 20))).await; // the payment service
    if order.id % 100 == 7 && ctx.attempt() < 3 {
        return Err(format!("the payment service is too busy for order {}", order.id).into());
    }
    // Each carrier has a partition, so that one's outage holds up no other's parcels.
    let carrier = order.id as usize % CARRIERS.len();
    let parcel = Record::to(SHIPMENTS).partition(carrier as i32).key(CARRIERS[carrier]);
    ctx.producer().send(parcel.json(&order)?).await?;
    Ok(())
}

async fn ship(message: Message, _: Context) -> Result<(), Failure> {
    let order: Order = message.json()?;
    let second_of_the_minute = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() % 60;
    if message.key() == Some(b"shaky") && second_of_the_minute < 25 {
        return Err(format!("carrier shaky does not answer for order {}", order.id).into());
    }
    tokio::time::sleep(Duration::from_millis(30)).await; // the carrier's service
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    let backoff = Backoff::exponential(Duration::from_millis(200), Duration::from_secs(3));
    let dead_letters = DeadLetterQueue::new(DEAD_ORDERS).max_retries(5);
    let app = App::builder("service")
        .statistics_interval(Duration::from_secs(1))
        .route(Route::each(ORDERS, charge).backoff(backoff).dead_letter_queue(dead_letters))
        .route(Route::each(SHIPMENTS, ship).backoff(backoff).consumer_group("service-shipping"));
    let app = topics().into_iter().fold(app, |app, topic| app.declare_topic(topic));

    // A real service ends here, with `karafka_core::cli::run(app).await`.
    let embedded = OnceLock::new();
    let code = Cli::new(app)
        .fallback_brokers(|| {
            let broker = start_broker()?;
            Ok(embedded.get_or_init(|| broker).brokers())
        })
        .task("traffic", |app| {
            let is_embedded = embedded.get().is_some();
            async move { if is_embedded { traffic::place_orders(app).await } else { Ok(()) } }
        })
        .run()
        .await;
    // After some hours it forgets the oldest messages, which is an error for a test but not here.
    let _ = embedded.into_inner().map(EmbeddedBroker::stop);
    code
}

fn start_broker() -> Result<EmbeddedBroker, Failure> {
    tracing::info!("using the embedded broker; give --brokers or KARAFKA_BROKERS to use a cluster");
    let broker = EmbeddedBroker::start()?;
    for topic in topics() {
        broker.create_topic(topic.name(), topic.partitions().try_into()?)?;
    }
    Ok(broker)
}
