//! The handler's waits without Kafka, in the best possible order.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};

use crate::meter::{Meter, Outcome};
use crate::trial::{Handler, Setup};

/// One task runs the hottest key's chain and then helps the others, who ignore keys. So it takes
/// the longer of that chain and of all the work over the concurrency.
#[tokio::main]
pub(crate) async fn run(setup: &Setup, concurrency: usize) -> Result<Outcome> {
    let Handler::Wait(millis) = setup.handler else { bail!("only waiting has an ideal") };
    let mut chains = HashMap::new();
    setup.data.keys().flatten().for_each(|key| *chains.entry(key).or_insert(0) += 1);
    let hottest = chains.into_values().max().unwrap_or(0);
    let (meter, others) =
        (Meter::new(setup.wanted()), &*Box::leak(Box::new(AtomicI64::new(i64::try_from(setup.wanted())? - hottest))));
    meter.begin();
    for task in 0..concurrency {
        tokio::spawn(async move {
            let mut own = 0..if task == 0 { hottest } else { 0 };
            while own.next().is_some() || others.fetch_sub(1, Relaxed) > 0 {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                meter.count(1);
            }
        });
    }
    meter.done().await;
    meter.outcome()
}
