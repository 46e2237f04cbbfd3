//! The framework, with its defaults unless the workload names a budget.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use karafka_core::fleet::Fleet;
use karafka_core::prelude::*;
use karafka_core::schema::SchemaRegistry;
use karafka_core::{Call, Event, Next, Topic};
use karafka_pro::prelude::*;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::sync::watch;

use crate::avro::Registry;
use crate::data::{Order, Values};
use crate::meter::{IDLE_TIME, Meter, Outcome, burn, monotonic, peak_resident_bytes};
use crate::trial::{Contender, Handler, Trial, Trouble};

pub(crate) fn run(trial: &Trial) -> Result<Outcome> {
    let meter = Meter::new(trial.setup.wanted());
    let Handler::Avro(resolves) = trial.setup.handler else { return consume(trial, route(trial, meter), meter) };
    let registry = Registry::start()?;
    let decode = move |reader: SchemaRegistry, message: Message, _| async move {
        meter.begin();
        black_box(reader.decode::<Order>(&message).await?);
        meter.count(1);
        Ok(())
    };
    consume(trial, Route::each_with(&trial.topic, registry.reader(resolves)?, decode), meter)
}

#[tokio::main]
async fn consume(trial: &Trial, route: Route, meter: &Meter) -> Result<Outcome> {
    let setup = &trial.setup;
    let route = setup.deferred.iter().fold(route, |route, _| route.defer(Defer::to(trial.deferral_topic())));
    let (mut app, started) = (App::builder(&trial.group).brokers(&trial.brokers).route(route), monotonic());
    app = setup.budget.into_iter().fold(app, |app, budget| app.memory_budget(budget));
    app = trial.fleet_topic().into_iter().fold(app, |app, topic| app.fleet(Fleet::on(topic)));
    if setup.trouble != Trouble::None {
        // The failures are expected, and so is a stop that has to cancel a handler.
        tracing::subscriber::set_global_default(tracing::subscriber::NoSubscriber::new())?;
        app = app.shutdown_timeout(Duration::from_secs(2));
    }
    if setup.records_metrics {
        record_metrics()?;
    }
    let (fetched, mut reports) = watch::channel(0);
    if setup.watches_memory {
        let fetched = Arc::new(fetched);
        app = app.on_event(move |event| {
            if let Event::Statistics { statistics, .. } = event {
                fetched
                    .send_replace(statistics.partitions().iter().map(|figures| figures.fetched_bytes()).sum::<u64>());
            }
        });
    }
    let running = app.build()?.start().await?;
    let (handle, mut halfway) = (running.handle(), 0);
    let finished = async {
        if setup.handler == Handler::Idle {
            tokio::time::sleep(IDLE_TIME).await;
            meter.begin();
            tokio::time::sleep(IDLE_TIME).await;
            meter.count(0);
        }
        while setup.watches_memory && meter.progress() < 0.5 {
            tokio::time::sleep(Duration::from_millis(50)).await;
            halfway = peak_resident_bytes()?;
        }
        meter.done().await;
        let mut outcome = meter.outcome()?;
        if setup.reports {
            let problems = handle.health().await.problems;
            ensure!(problems.is_empty(), "it has not been reporting: {problems:?}");
        }
        if setup.watches_start || setup.deferred.is_some() {
            outcome.others.insert("start-up s".into(), meter.wait_since(started).as_secs_f64());
        }
        if setup.watches_start {
            outcome.others.insert("all read s".into(), meter.wait_since(started).as_secs_f64() + outcome.seconds);
        }
        if let Some(count) = setup.deferred {
            let found: u64 = handle.status().await.partitions.iter().map(|status| status.deferred).sum();
            ensure!(found == count, "it found {found} of {count} deferred messages");
        }
        if let (true, Values::Noise(bytes) | Values::Blank(bytes)) = (setup.watches_memory, setup.data.values) {
            reports.mark_unchanged();
            reports.changed().await?;
            outcome
                .others
                .insert("fetched ÷ handled".into(), *reports.borrow() as f64 / (outcome.handled as f64 * bytes as f64));
            outcome.others.insert("peak ÷ peak at half".into(), outcome.peak_resident_bytes as f64 / halfway as f64);
        }
        Ok(outcome)
    };
    tokio::select! {
        outcome = finished => running.stop().await.map_err(Into::into).and(outcome),
        result = handle.stopped() => result.map_err(Into::into).and_then(|()| meter.outcome()),
    }
}

fn record_metrics() -> Result<()> {
    let recorder = PrometheusBuilder::new().set_buckets(&[0.001, 0.01, 0.1, 1.0, 10.0])?.install_recorder()?;
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            black_box(recorder.render());
        }
    });
    Ok(())
}

fn route(trial: &Trial, meter: &'static Meter) -> Route {
    let (topic, handler, trouble) = (&trial.topic, trial.setup.handler, trial.setup.trouble);
    let each = || Route::each(topic, move |message, _| each(message, handler, trouble, meter));
    let batches = || {
        Route::batch_with(topic, Topic::from(trial.output()), move |output, batch, ctx| {
            all(batch, handler, trouble, output, ctx, meter)
        })
    };
    match trial.setup.contender {
        Contender::Lanes(lanes) => each().virtual_partitions(VirtualPartitions::by_key().max_partitions(lanes)),
        Contender::Keys(concurrency) => each().parallel_keys(ParallelKeys::by_key().concurrency(concurrency)),
        Contender::Each => each(),
        Contender::Layered => each().layer(|call: Call, next: Next| next.run(call)),
        Contender::Transactions => batches().transactional(trial.group.as_str()),
        _ => batches(),
    }
}

async fn each(message: Message, handler: Handler, trouble: Trouble, meter: &Meter) -> Result<(), Failure> {
    meter.begin();
    let value = black_box(message.payload().unwrap_or_default());
    match handler {
        Handler::Json => _ = black_box(message.json::<Order>()?),
        Handler::Wait(millis) => tokio::time::sleep(Duration::from_millis(millis)).await,
        Handler::Burn(micros) => burn(micros),
        Handler::Latency => meter.note_latency(value),
        Handler::Nothing | Handler::Avro(_) | Handler::Forward | Handler::Produce | Handler::Idle => {}
    }
    if trouble == Trouble::FailingKeys && message.offset().get() % 100 == 0 {
        return Err("this key's endpoint is down".into());
    }
    meter.count(1);
    Ok(())
}

async fn all(
    batch: Batch,
    handler: Handler,
    trouble: Trouble,
    output: Topic,
    ctx: Context,
    meter: &Meter,
) -> Result<(), Failure> {
    meter.begin();
    if trouble == Trouble::StuckPartition && batch[0].partition() == 0 {
        std::future::pending::<()>().await;
    }
    match handler {
        Handler::Wait(millis) => tokio::time::sleep(Duration::from_millis(millis)).await,
        Handler::Forward => {
            _ = ctx.producer().send_all(batch.iter().map(|message| Record::to(&output).content_of(message))).await?
        }
        _ => batch.iter().for_each(|message| _ = black_box(message.payload())),
    }
    meter.count(batch.len());
    Ok(())
}
