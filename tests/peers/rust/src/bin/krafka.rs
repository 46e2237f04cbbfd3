//! The benchmark's driver for `krafka`. `tests/peers/build` describes its arguments.

use std::error::Error;
use std::hint::black_box;
use std::time::Duration;

use krafka::Kafka;
use krafka::consumer::AutoOffsetReset;
use peers::{Meter, Order};

const USAGE: &str = "usage: krafka BROKERS TOPIC GROUP MESSAGES nothing|json CONCURRENCY";

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, brokers, topic, group, messages, work, _] = Vec::from_iter(std::env::args()).try_into().or(Err(USAGE))?;
    let decodes = match work.as_str() {
        "nothing" => false,
        "json" => true,
        _ => return Err(USAGE.into()),
    };
    let kafka = Kafka::builder(brokers).connect().await?;
    let consumer = kafka.consumer(group).auto_offset_reset(AutoOffsetReset::Earliest);
    // With any limit it takes only so many from each fetch, and fetches the rest again.
    let consumer = consumer.max_poll_records(-1).max_buffered_records(0).build().await?;
    consumer.subscribe([topic]).await?;
    let mut left: usize = messages.parse()?;
    let meter = Meter::new(left);
    while left > 0 {
        let records = consumer.poll(Duration::from_millis(100)).await?;
        for record in &records {
            meter.begin();
            let value = black_box(record.value.as_deref().unwrap_or_default());
            if decodes {
                black_box(serde_json::from_str::<Order>(str::from_utf8(value)?)?);
            }
        }
        meter.count(records.len());
        left = left.saturating_sub(records.len());
    }
    consumer.commit().await?;
    consumer.close().await?;
    meter.report()
}
