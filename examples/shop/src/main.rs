//! A shop that turns orders into invoices. One payment fails twice and then passes, and one order
//! is not JSON, so it goes to a dead letter topic.
//!
//! `cargo run -p shop` needs no set-up: it starts a broker inside the process.
//! With `KARAFKA_BROKERS` set it uses that cluster, and leaves its topics and groups there.

#[path = "../../support.rs"]
mod support;

use std::error::Error;
use std::time::Duration;

use karafka_core::Producer;
use karafka_core::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use support::{Broker, TIMEOUT, new_group};

const ORDERS: u32 = 9;
const CUSTOMERS: [&str; 3] = ["ada", "bob", "eve"];
const PARTITIONS: i32 = 3;
/// The payment service is busy for the first two attempts at this order.
const UNLUCKY_ORDER: u32 = 4;
const POISON: &str = "<order id='0'/>";

#[derive(Serialize, Deserialize)]
struct Order {
    id: u32,
    customer: String,
    cents: u32,
}

#[derive(Serialize, Deserialize)]
struct Invoice {
    order: u32,
    customer: String,
    attempts: u32,
}

/// The handler. It says what to do with one order; retries, dead letters and commits are not its job.
async fn charge(invoices: String, message: Message, ctx: Context) -> Result<(), Failure> {
    let order: Order = message.json()?; // a decoding error is permanent
    take_payment(&order, ctx.attempt()).await?; // any other error is retried
    println!("charged {} {} cents for order {}, on attempt {}", order.customer, order.cents, order.id, ctx.attempt());

    let invoice = Invoice { order: order.id, customer: order.customer, attempts: ctx.attempt() };
    ctx.producer().send(Record::to(invoices).key(invoice.customer.as_str()).json(&invoice)?).await?;
    Ok(())
}

async fn take_payment(order: &Order, attempt: u32) -> std::io::Result<()> {
    if order.id == UNLUCKY_ORDER && attempt < 3 {
        return Err(std::io::Error::other(format!("the payment service is too busy for order {}", order.id)));
    }
    Ok(())
}

/// Passes what the shop wrote to `main`, which checks it.
async fn collect(results: UnboundedSender<Message>, message: Message, _: Context) -> Result<(), Failure> {
    Ok(results.send(message)?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let broker = Broker::start()?;
    Ok(bill(&broker, &new_group("shop")).await?)
}

async fn bill(broker: &Broker, group: &str) -> Result<(), Failure> {
    let [orders, invoices, dead_letters] = ["orders", "invoices", "dlq"].map(|name| format!("{group}.{name}"));
    for topic in [&orders, &invoices, &dead_letters] {
        broker.create_topic(topic, PARTITIONS)?;
    }

    let (results, mut collected) = unbounded_channel();
    let running = App::builder(group)
        .brokers(broker.address())
        .route(
            Route::each_with(&orders, invoices.clone(), charge)
                .backoff(Backoff::exponential(Duration::from_millis(100), Duration::from_secs(1)))
                .dead_letter_queue(DeadLetterQueue::new(&dead_letters).max_retries(5)),
        )
        .route(Route::each_with(&invoices, results.clone(), collect))
        .route(Route::each_with(&dead_letters, results, collect))
        .build()?
        .start() // a service would call run(), which goes on until SIGTERM or SIGINT
        .await?;

    place_orders(running.handle().producer(), &orders).await?;
    let outcome = tokio::time::timeout(TIMEOUT, check_results(&mut collected, &dead_letters)).await;
    running.stop().await?;
    outcome.map_err(|_| format!("the orders were not all handled within {TIMEOUT:?}"))??;

    for topic in [&orders, &invoices, &dead_letters] {
        let lag = broker.lag(group, topic, PARTITIONS)?;
        println!("lag of {topic}: {lag}");
        assert_eq!(lag, 0, "a graceful stop commits all that is done");
    }
    Ok(())
}

/// The key keeps each customer's orders in one partition, and so in order.
async fn place_orders(producer: &Producer, topic: &str) -> Result<(), Failure> {
    // The poison goes first, so that it would hold up a customer if nothing removed it.
    let mut records = vec![Record::to(topic).key(CUSTOMERS[1]).payload(POISON)];
    for (id, customer) in (1..=ORDERS).zip(CUSTOMERS.into_iter().cycle()) {
        let order = Order { id, customer: customer.into(), cents: 250 * id };
        records.push(Record::to(topic).key(customer).json(&order)?);
    }
    producer.send_all(records).await?;
    Ok(())
}

async fn check_results(collected: &mut UnboundedReceiver<Message>, dead_letters: &str) -> Result<(), Failure> {
    let (mut invoices, mut letters) = (Vec::<Invoice>::new(), Vec::new());
    while invoices.len() < ORDERS as usize || letters.is_empty() {
        let message = collected.recv().await.ok_or("the app stopped early")?;
        if message.topic() == dead_letters { letters.push(message) } else { invoices.push(message.json()?) }
    }

    println!("\ninvoices:");
    for (first, customer) in (1..).zip(CUSTOMERS) {
        let billed = invoices.iter().filter(|invoice| invoice.customer == customer).map(|invoice| invoice.order);
        let billed: Vec<_> = billed.collect();
        println!("  {customer}: orders {billed:?}");
        assert_eq!(billed, Vec::from_iter((first..=ORDERS).step_by(CUSTOMERS.len())), "each once, and in order");
    }
    let retried = invoices.iter().filter(|invoice| invoice.attempts > 1);
    assert_eq!(Vec::from_iter(retried.map(|invoice| (invoice.order, invoice.attempts))), [(UNLUCKY_ORDER, 3)]);

    let [letter] = &letters[..] else { panic!("one dead letter was expected, and these came: {letters:?}") };
    println!("\ndead letter: {}", letter.text()?);
    for header in letter.headers() {
        println!("  {}: {}", header.name().escape_ascii(), header.text().unwrap_or_default());
    }
    println!();
    assert_eq!(letter.text()?, POISON);
    Ok(())
}
