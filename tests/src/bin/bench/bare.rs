//! The loop that somebody would write by hand on the `rdkafka` crate, tuned.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use karafka_tests::Writer;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::BaseRecord;
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{ClientConfig, Message};
use schema_registry_converter::async_impl::{avro::AvroDecoder, schema_registry::SrSettings};

use crate::avro::Registry;
use crate::data::Order;
use crate::meter::{IDLE_TIME, Meter, Outcome, burn};
use crate::trial::{Handler, Trial};

const POLL: Duration = Duration::from_millis(100);

pub(crate) fn run(trial: &Trial) -> Result<Outcome> {
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", &trial.brokers)
        .set("group.id", &trial.group)
        .set("auto.offset.reset", "earliest")
        .set("auto.commit.interval.ms", "1000")
        // The default of 1000 leaves the loop idle most of the time.
        .set("fetch.queue.backoff.ms", "10")
        .set("socket.nagle.disable", "true")
        .create()?;
    consumer.subscribe(&[&trial.topic])?;
    let meter = Meter::new(trial.setup.wanted());
    if trial.setup.handler == Handler::Idle {
        idle(&consumer, meter);
        return meter.outcome();
    }
    consume(&consumer, meter, trial)?;
    match consumer.commit_consumer_state(CommitMode::Sync) {
        Err(error) if error.rdkafka_error_code() != Some(RDKafkaErrorCode::NoOffset) => Err(error.into()),
        _ => meter.outcome(),
    }
}

fn consume(consumer: &BaseConsumer, meter: &Meter, trial: &Trial) -> Result<()> {
    let (handler, output, mut left) = (trial.setup.handler, trial.output(), trial.setup.wanted());
    // It never waits for an acknowledgement until the end, which is faster than a loop that is safe.
    let writer = (handler == Handler::Forward).then(|| Writer::new(&trial.brokers, &[]));
    let registry = matches!(handler, Handler::Avro(_)).then(Registry::start).transpose()?;
    let connect = |registry: &Registry| SrSettings::new_builder(registry.server.url().into()).no_proxy().build();
    let decoder = registry.as_ref().map(connect).transpose()?.map(AvroDecoder::new);
    while left > 0 {
        let Some(message) = consumer.poll(POLL).transpose()? else { continue };
        meter.begin();
        let value = black_box(message.payload().unwrap_or_default());
        match (handler, &writer) {
            (_, Some(writer)) => {
                writer.send(BaseRecord::to(&output).payload(value));
                if left.is_multiple_of(1024) {
                    writer.poll();
                }
            }
            (Handler::Nothing, _) => {}
            (Handler::Json, _) => _ = black_box(serde_json::from_str::<Order>(str::from_utf8(value)?)?),
            (Handler::Avro(_), _) => {
                let (registry, decoder) = registry.as_ref().zip(decoder.as_ref()).context("there is no registry")?;
                black_box(apache_avro::from_value::<Order>(&registry.block_on(decoder.decode(Some(value)))?.value)?);
            }
            (Handler::Burn(micros), _) => burn(micros),
            (Handler::Latency, _) => meter.note_latency(value),
            (other, _) => bail!("the bare loop has no handler {other:?}"),
        }
        left -= 1;
    }
    writer.iter().for_each(Writer::flush);
    meter.count(usize::try_from(trial.setup.wanted())?);
    Ok(())
}

fn idle(consumer: &BaseConsumer, meter: &Meter) {
    let poll_for_a_while = || {
        let until = Instant::now() + IDLE_TIME;
        while Instant::now() < until {
            black_box(consumer.poll(POLL));
        }
    };
    poll_for_a_while();
    meter.begin();
    poll_for_a_while();
    meter.count(0);
}
