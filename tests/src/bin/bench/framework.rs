//! The framework, with its defaults.

use std::hint::black_box;

use anyhow::Result;
use karafka_core::prelude::*;

use crate::meter::{Meter, Outcome};
use crate::trial::{Contender, Trial};

#[tokio::main]
pub(crate) async fn run(trial: &Trial) -> Result<Outcome> {
    let meter = Meter::new(trial.data.messages);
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
            meter.count(1);
            Ok(())
        }),
    };
    let running = App::builder(&trial.group).brokers(&trial.brokers).route(route).build()?.start().await?;
    let handle = running.handle();
    tokio::select! {
        () = meter.done() => running.stop().await?,
        result = handle.stopped() => result?,
    }
    meter.outcome()
}
