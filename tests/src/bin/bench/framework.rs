//! The framework, with its defaults.

use std::hint::black_box;
use std::time::Duration;

use anyhow::Result;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;

use crate::meter::{Meter, Outcome};
use crate::trial::{Contender, Handler, Trial};

#[tokio::main]
pub(crate) async fn run(trial: &Trial) -> Result<Outcome> {
    let (meter, handler) = (Meter::new(trial.data.messages), trial.handler);
    let route = match trial.contender {
        Contender::Batches => Route::batch(&trial.topic, move |batch: Batch, _| async move {
            meter.begin();
            batch.iter().for_each(|message| _ = black_box(message.payload()));
            meter.count(batch.len());
            Ok(())
        }),
        _ => Route::each(&trial.topic, move |message: Message, _| async move {
            meter.begin();
            black_box(message.payload());
            if let Handler::Wait(millis) = handler {
                tokio::time::sleep(Duration::from_millis(millis)).await;
            }
            meter.count(1);
            Ok(())
        }),
    };
    let route = if let Contender::Lanes(lanes) = trial.contender {
        route.virtual_partitions(VirtualPartitions::by_key().max_partitions(lanes))
    } else {
        route
    };
    let running = App::builder(&trial.group).brokers(&trial.brokers).route(route).build()?.start().await?;
    let handle = running.handle();
    tokio::select! {
        () = meter.done() => running.stop().await?,
        result = handle.stopped() => result?,
    }
    meter.outcome()
}
