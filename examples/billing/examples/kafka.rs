//! Starts Kafka for the tutorial, and sends it orders.

use std::time::Duration;

use karafka_core::{Failure, Producer, Record};
use karafka_testing::Kafka;

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let kafka = Kafka::start()?;
    kafka.create_topic("orders", 6)?;
    println!("export KARAFKA_BROKERS={}", kafka.brokers());

    let producer = Producer::builder().brokers(kafka.brokers()).build()?;
    for id in 1.. {
        let order = if id % 50 == 0 { "oops".into() } else { format!(r#"{{"id": {id}, "cents": 1000}}"#) };
        producer.send(Record::to("orders").key(format!("customer-{}", id % 20)).payload(order)).await?;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
