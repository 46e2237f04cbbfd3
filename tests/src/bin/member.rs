//! One member of a consumer group, for the tests that need a process to signal.
//!
//! `member BROKERS GROUP TOPIC [NAME=VALUE]...` prints a line for each thing that it does. A name
//! with a dot is a consumer property; `main` lists the others.

use std::time::Duration;

use anyhow::{Context as _, bail};
use karafka_core::Event;
use karafka_core::fleet::Fleet;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [brokers, group, topic, settings @ ..] = &arguments[..] else {
        bail!("usage: member BROKERS GROUP TOPIC [NAME=VALUE]...");
    };
    let mut app = App::builder(group).brokers(brokers).on_event(print);
    let (mut delay, mut hang_at, mut initial) = (Duration::ZERO, None, InitialOffset::Earliest);
    let (mut keys, mut copy_to, mut transactions) = (None, None, Transactions::new("member"));
    let (mut fail_at, mut batch_delay, mut hung) = (None, None, 0);
    let (mut abort_on, mut letters) = (None, None);
    for setting in settings {
        let (name, value) = setting.split_once('=').with_context(|| format!("{setting} is not NAME=VALUE"))?;
        let millis = || value.parse().map(Duration::from_millis);
        match name {
            "commit-ms" => app = app.commit_interval(millis()?),
            "shutdown-ms" => app = app.shutdown_timeout(millis()?),
            "delay-ms" => delay = millis()?,
            "hang-at" => hang_at = Some(Offset::new(value.parse()?)),
            "fail-at" => fail_at = Some(Offset::new(value.parse()?)),
            "abort-on" => abort_on = Some(value.to_owned()),
            "dead-letters" => letters = Some(DeadLetterQueue::new(value)),
            "batch-ms" => batch_delay = Some(millis()?),
            "hung-partitions" => hung = value.parse()?,
            "budget" => app = app.memory_budget(value.parse()?),
            "parallel-keys" => keys = Some(ParallelKeys::by_key().concurrency(value.parse()?)),
            "copy-to" => copy_to = Some(value.to_owned()),
            "transaction-ms" => transactions = transactions.timeout(millis()?),
            "fleet" => {
                app = app.fleet(Fleet::on(value).process_name("member").report_interval(Duration::from_millis(200)))
            }
            "initial" if value == "latest" => initial = InitialOffset::Latest,
            property if property.contains('.') => app = app.consumer_kafka(property, value),
            _ => bail!("unknown setting {setting}"),
        }
    }
    let handler = move |message: Message, _: Context| {
        println!("began {} {}", message.partition(), message.offset());
        if abort_on.as_deref().is_some_and(|payload| message.payload() == Some(payload.as_bytes())) {
            std::process::abort();
        }
        if fail_at == Some(message.offset()) {
            return Err("it fails for ever".into());
        }
        std::thread::sleep(if hang_at == Some(message.offset()) { Duration::MAX } else { delay });
        println!("handled {} {}", message.partition(), message.offset());
        Ok(())
    };
    // A test that is killed closes the pipe, and so leaves no process behind.
    std::thread::spawn(|| {
        std::io::stdin().lines().map_while(Result::ok).for_each(drop);
        std::process::exit(2);
    });
    let route = match (copy_to, batch_delay) {
        (Some(to), _) => Route::batch_with(topic, (to, delay), copy).transactional(transactions),
        (None, Some(delay)) => Route::batch_with(topic, (delay, hung), tally),
        (None, None) => keys.into_iter().fold(Route::each_blocking(topic, handler), Route::parallel_keys),
    };
    let route = if fail_at.is_some() { route.backoff(Backoff::fixed(Duration::from_millis(10))) } else { route };
    let route = letters.into_iter().fold(route, Route::dead_letter_queue);
    Ok(app.route(route.initial_offset(initial)).build()?.run().await?)
}

/// It never returns for the first `hung` partitions.
async fn tally((delay, hung): (Duration, i32), batch: Batch, _: Context) -> Result<(), Failure> {
    let partition = batch[0].partition();
    println!("batch {partition} {}", batch.len());
    tokio::time::sleep(if partition.get() < hung { Duration::MAX } else { delay }).await;
    Ok(())
}

/// Sends each message's place to a topic with two partitions. From "holding" to "sealing", the
/// broker has the records in a transaction that is sure to be open.
async fn copy((to, delay): (String, Duration), batch: Batch, ctx: Context) -> Result<(), Failure> {
    let (partition, first) = (batch[0].partition(), batch[0].offset());
    let record = |message: &Message| {
        Record::to(&to).partition(partition.get() % 2).payload(format!("{partition} {}", message.offset()))
    };
    ctx.producer().send_all(batch.iter().map(record)).await?;
    println!("holding {partition} {first}");
    tokio::time::sleep(delay).await;
    println!("sealing {partition} {first}");
    Ok(())
}

fn print(event: &Event<'_>) {
    static STARTED: std::sync::Once = std::sync::Once::new();
    // Signals are being listened for by the time of the first event.
    STARTED.call_once(|| println!("started"));
    match *event {
        Event::Assigned { partitions, .. } => println!("assigned {}", partitions.len()),
        Event::PhaseChanged { phase, .. } => println!("{phase:?}"),
        _ => {}
    }
}
