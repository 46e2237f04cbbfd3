//! A whole service. Its HTTP API takes orders and produces them in Avro, and its route, behind a layer, makes an
//! invoice of each. A deploy fails no request: the API finishes those that it has, on a producer that outlives the app.
//!
//! ```sh
//! checkout() { cargo run -p checkout -- "$@" --config examples/checkout/checkout.toml; }
//! checkout topics migrate --yes
//! checkout register
//! checkout server
//! curl localhost:3000/orders -H 'tenant: north' --json '{"id": "4711", "customer": "ada", "cents": 1000}'
//! ```
//!
//! The service expects Kafka at `localhost:9092` and a schema registry at `http://localhost:8081`, unless `BROKERS` and
//! `REGISTRY_URL` name others. `register` is a command of its own, which registers the schemas. The service's own
//! settings are the table `[checkout]`, which the framework's commands, such as `topics`, need too.
//!
//! - `POST /orders` answers once Kafka has the order. The API runs as a task, and shares its producer with the app.
//! - The layer requires a `tenant` header. An order without one, or an order that can't be decoded, is dead-lettered.
//! - While the schema registry is down, orders wait for it.
//! - After a crash, the invoices since the last commit are produced again.
//!
//! The unit tests in `tests.rs` need no broker, registry or port. To copy the program, turn on the features `cli` and
//! `avro` of `karafka-core`.

mod api;
mod invoicing;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::Parser;
use karafka_core::admin::TopicSpec;
use karafka_core::cli::{self, Cli};
use karafka_core::prelude::*;
use karafka_core::schema::{Schema, SchemaRegistry, SchemaRegistryBuilder};
use karafka_core::settings::Settings;
use karafka_core::{AppBuilder, BuildError, Producer};
use karafka_pro::prelude::*;
use serde::{Deserialize, Serialize};

const ORDERS: &str = "checkout.orders";
const DEAD_ORDERS: &str = "checkout.orders.dlq";
const INVOICES: &str = "checkout.invoices";

#[derive(Debug, Deserialize, Serialize)]
struct Order {
    id: String,
    customer: String,
    cents: i64,
    coupon: Option<String>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct Invoice {
    order: String,
    tenant: String,
    net_cents: i64,
    tax_cents: i64,
}

/// The table `[checkout]` of the settings.
#[derive(Deserialize)]
struct Options {
    listen: SocketAddr,
    tax_percent: u8,
}

/// Takes orders, and makes invoices of them.
#[derive(Parser)]
enum Command {
    /// Register this release's schemas
    Register(cli::Options),
    #[command(flatten)]
    Kafka(cli::Command),
}

fn schemas() -> [Schema; 2] {
    [include_str!("order.avsc"), include_str!("invoice.avsc")].map(Schema::avro)
}

fn registry(builder: SchemaRegistryBuilder) -> Result<SchemaRegistry, BuildError> {
    let [order, invoice] = schemas();
    builder.schema::<Order>(order).schema::<Invoice>(invoice).build()
}

async fn register(registry: &SchemaRegistry) -> Result<(), Failure> {
    for (topic, schema) in [ORDERS, INVOICES].into_iter().zip(schemas()) {
        println!("{topic} has schema {}", registry.register(&format!("{topic}-value"), &schema).await?);
    }
    Ok(())
}

fn app(registry: &SchemaRegistry, tax_percent: u8) -> AppBuilder {
    let orders = Route::each_with(ORDERS, (registry.clone(), tax_percent), invoicing::invoice)
        .layer(invoicing::RequireTenant)
        .parallel_keys(ParallelKeys::by_key())
        .dead_letter_queue(DeadLetterQueue::new(DEAD_ORDERS).max_retries(5));
    let topics = [TopicSpec::new(ORDERS, 6), TopicSpec::new(DEAD_ORDERS, 1), TopicSpec::new(INVOICES, 6)];
    topics.into_iter().fold(App::builder("checkout").route(orders), AppBuilder::declare_topic)
}

fn serve(settings: Settings) -> Result<Cli<'static>, BuildError> {
    let Options { listen, tax_percent } = settings.section("checkout")?;
    let registry = registry(SchemaRegistry::from_settings(settings.clone()))?;
    let producer = Producer::builder().settings(settings).build()?;
    let (app, api) = (app(&registry, tax_percent).producer(producer.clone()), api::router(registry, producer));
    Ok(Cli::new(app).task("api", async move |app| {
        let listener = tokio::net::TcpListener::bind(listen).await?;
        tracing::info!("taking orders at {}", listener.local_addr()?);
        Ok(axum::serve(listener, api).with_graceful_shutdown(app.stopping()).await?)
    }))
}

#[tokio::main]
async fn main() -> ExitCode {
    match Command::parse() {
        Command::Kafka(command) => match serve(command.settings()) {
            Ok(cli) => cli.command(command).run().await,
            Err(error) => cli::invalid_settings(error),
        },
        Command::Register(options) => match SchemaRegistry::from_settings(options.settings()).build() {
            Ok(registry) => register(&registry).await.map_or_else(fail, |()| ExitCode::SUCCESS),
            Err(error) => cli::invalid_settings(error),
        },
    }
}

fn fail(error: Failure) -> ExitCode {
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
