//! A service as it would be deployed: routes and topics in code, and a command line for the rest.
//!
//! ```sh
//! cargo run -p service -- demo
//! ```
//!
//! The [demo] runs three members, sends them [traffic] and serves the console. Some payments are
//! retried, some orders become dead letters that a replay gets through, and every minute one carrier's outage holds up
//! a partition.
//!
//! `server` is one member. If no setting names the brokers, it starts one inside the process and makes traffic too. On a
//! cluster it only consumes, and `topics migrate --yes` creates its topics. `--help` lists the other commands.

mod demo;
mod traffic;

use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use clap::Parser;
use karafka_core::AppBuilder;
use karafka_core::admin::TopicSpec;
use karafka_core::cli::{self, Cli};
use karafka_core::fleet::Fleet;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::EmbeddedBroker;
use serde::{Deserialize, Serialize};

const ORDERS: &str = "service.orders";
const DEAD_ORDERS: &str = "service.orders.dlq";
const SHIPMENTS: &str = "service.shipments";
const DEAD_SHIPMENTS: &str = "service.shipments.dlq";
const FLEET: &str = "service.fleet";
const CARRIERS: [&str; 3] = ["swift", "sure", "shaky"];

#[derive(Serialize, Deserialize)]
struct Order {
    id: u32,
    customer: String,
    cents: u32,
}

fn topics() -> [TopicSpec; 4] {
    let month = Duration::from_secs(30 * 24 * 3600).as_millis();
    [
        TopicSpec::new(ORDERS, 6),
        TopicSpec::new(DEAD_ORDERS, 1).config("retention.ms", month),
        TopicSpec::new(SHIPMENTS, CARRIERS.len() as u32),
        TopicSpec::new(DEAD_SHIPMENTS, 1).config("retention.ms", month),
    ]
}

async fn charge(message: Message, ctx: Context) -> Result<(), Failure> {
    let order: Order = message.json()?; // a decoding error is permanent
    tokio::time::sleep(Duration::from_millis(u64::from(order.cents % 20))).await; // the payment service
    if order.id % 100 == 7 && ctx.attempt() < 3 {
        return Err(format!("the payment service is too busy for order {}", order.id).into());
    }
    // A new customer's address comes a little after the order, and too late for its retries.
    let age = message.timestamp().and_then(|time| time.elapsed().ok());
    if order.id % 200 == 20 && age < Some(Duration::from_secs(3)) {
        return Err(format!("{} has no address for order {}", order.customer, order.id).into());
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

fn app() -> AppBuilder {
    let backoff = Backoff::exponential(Duration::from_millis(200), Duration::from_secs(3));
    let orders = Route::each(ORDERS, charge).parallel_keys(ParallelKeys::by_key().concurrency(20));
    let shipments = Route::each(SHIPMENTS, ship).consumer_group("service-shipping");
    let app = App::builder("service")
        .fleet(Fleet::on(FLEET).version(env!("CARGO_PKG_VERSION")))
        .statistics_interval(Duration::from_secs(1))
        .route(orders.backoff(backoff).dead_letter_queue(DeadLetterQueue::new(DEAD_ORDERS).max_retries(3)))
        .route(shipments.backoff(backoff).dead_letter_queue(DeadLetterQueue::new(DEAD_SHIPMENTS).max_retries(30)));
    topics().into_iter().fold(app, |app, topic| app.declare_topic(topic))
}

/// Takes orders and ships them.
#[derive(Parser)]
enum Command {
    /// Run three members, some traffic and the console, on a broker inside this process
    Demo(demo::Arguments),
    /// One of the demo's members
    #[command(hide = true)]
    DemoMember,
    #[command(flatten)]
    Kafka(cli::Command),
}

#[tokio::main]
async fn main() -> ExitCode {
    match Command::parse() {
        Command::Demo(arguments) => demo::run(arguments).await.unwrap_or_else(|error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }),
        Command::DemoMember => demo::run_member().await,
        Command::Kafka(command) if command.is_server() => serve(command).await,
        // A real service has only this. A new, empty broker would have nothing to tell these commands.
        Command::Kafka(command) => command.run(app()).await,
    }
}

async fn serve(command: cli::Command) -> ExitCode {
    let embedded = OnceLock::new();
    let code = Cli::new(app())
        .command(command)
        .fallback_brokers(|| {
            tracing::info!("using the embedded broker; give --brokers or KARAFKA_BROKERS to use a cluster");
            let broker = start_broker()?;
            Ok(embedded.get_or_init(|| broker).brokers())
        })
        .task("traffic", |app| {
            let is_embedded = embedded.get().is_some();
            async move {
                if is_embedded {
                    tokio::select! {
                        failure = traffic::place_orders(app.producer()) => return failure,
                        () = app.stopping() => {}
                    }
                }
                Ok(())
            }
        })
        .run()
        .await;
    // After some hours it forgets the oldest messages, which is an error for a test but not here.
    let _ = embedded.into_inner().map(EmbeddedBroker::stop);
    code
}

fn start_broker() -> Result<EmbeddedBroker, Failure> {
    let broker = EmbeddedBroker::start()?;
    broker.create_topic(FLEET, 2)?;
    for topic in topics() {
        broker.create_topic(topic.name(), topic.partitions().try_into()?)?;
    }
    Ok(broker)
}
