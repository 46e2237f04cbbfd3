//! Sending alone: the standalone producer, and a loop on the `rdkafka` crate.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use karafka_core::{Producer, Record, Topic};
use karafka_tests::Writer;
use rdkafka::producer::BaseRecord;

use crate::meter::{Meter, Outcome};
use crate::trial::{Contender, Trial};

const VALUE: &[u8] = &[b'x'; 100];
/// How many records may be unacknowledged. It is half of what librdkafka's queue takes.
const WINDOW: usize = 50_000;
/// The clock starts when so many are acknowledged, so that connecting doesn't count.
const BATCH: usize = 500;

pub(crate) fn run(trial: &Trial) -> Result<Outcome> {
    let (meter, count) = (Meter::new(trial.setup.wanted()), usize::try_from(trial.setup.wanted())?);
    if trial.setup.contender == Contender::Bare {
        bare(trial, count, meter)
    } else {
        standalone(trial, count, meter)?
    }
    meter.outcome()
}

fn bare(trial: &Trial, count: usize, meter: &Meter) {
    let (writer, topic) = (Writer::new(&trial.brokers, &[("socket.nagle.disable", "true")]), trial.output());
    for number in 0..count {
        if number == BATCH {
            writer.flush();
            meter.begin();
        }
        writer.send(BaseRecord::to(&topic).payload(VALUE));
        if number.is_multiple_of(1024) {
            writer.poll();
        }
    }
    writer.flush();
    meter.count(count);
}

#[tokio::main]
async fn standalone(trial: &Trial, count: usize, meter: &Meter) -> Result<()> {
    let (producer, topic) = (Producer::builder().brokers(&trial.brokers).build()?, Topic::from(trial.output()));
    let record = || Record::to(&topic).payload(VALUE);
    producer.send_all(std::iter::repeat_with(record).take(BATCH)).await?;
    meter.begin();
    if trial.setup.contender == Contender::Batches {
        pipeline(count / BATCH - 1, WINDOW / BATCH, || producer.send_all(std::iter::repeat_with(record).take(BATCH)))
            .await?;
    } else {
        pipeline(count - BATCH, WINDOW, || producer.send(record())).await?;
    }
    meter.count(count);
    Ok(producer.close(Duration::from_secs(10)).await?)
}

/// Makes `count` sends, and awaits each once `window` later ones are under way.
async fn pipeline<T, E, F: Future<Output = Result<T, E>>>(
    count: usize,
    window: usize,
    send: impl Fn() -> F,
) -> Result<(), E> {
    let mut pending = VecDeque::with_capacity(window + 1);
    for _ in 0..count {
        pending.push_back(send());
        if pending.len() > window
            && let Some(oldest) = pending.pop_front()
        {
            oldest.await?;
        }
    }
    for send in pending {
        send.await?;
    }
    Ok(())
}
