//! The loop that somebody would write by hand on the `rdkafka` crate, tuned.

use std::hint::black_box;
use std::time::Duration;

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{ClientConfig, Message};

use crate::meter::{Meter, Outcome};
use crate::trial::Trial;

pub(crate) fn run(trial: &Trial) -> Result<Outcome> {
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", &trial.brokers)
        .set("group.id", &trial.group)
        .set("auto.offset.reset", "earliest")
        .set("auto.commit.interval.ms", "1000")
        // The default of 1000 leaves the loop idle most of the time.
        .set("fetch.queue.backoff.ms", "10")
        .set("fetch.wait.max.ms", "100")
        .create()?;
    consumer.subscribe(&[&trial.topic])?;
    let meter = Meter::new(trial.data.messages);
    loop {
        let Some(message) = consumer.poll(Duration::from_millis(100)).transpose()? else { continue };
        meter.begin();
        black_box(message.payload());
        if meter.count(1) {
            break;
        }
    }
    consumer.commit_consumer_state(CommitMode::Sync).or_else(already_committed)?;
    meter.outcome()
}

fn already_committed(error: rdkafka::error::KafkaError) -> Result<(), rdkafka::error::KafkaError> {
    if error.rdkafka_error_code() == Some(rdkafka::types::RDKafkaErrorCode::NoOffset) { Ok(()) } else { Err(error) }
}
