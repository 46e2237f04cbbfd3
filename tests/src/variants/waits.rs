//! Outages of what the handlers call, with and without deferral.

use std::time::Duration;

use karafka_pro::prelude::*;
use karafka_testing::{Simulation, Variant};

use super::keys;

/// Room for the fence.
const NOTES: usize = 128;

/// The scripted backoffs last from 20 to 500 ms.
fn defer(dice: u64) -> Defer {
    Defer::to("deferred").after(Duration::from_millis([0, 30, 400][(dice / 16 % 3) as usize]))
}

pub(super) fn simulation() -> Simulation {
    let variants = [
        Variant::new("outages on one lane", |route, _| route).in_partition_order(),
        Variant::new("outages with parallel keys", |route, dice| {
            route.parallel_keys(keys(ParallelKeys::by_key(), dice))
        }),
        Variant::new("deferral on one lane", |route, dice| route.defer(defer(dice))).needing_metadata(NOTES),
        Variant::new("deferral with parallel keys", |route, dice| {
            route.parallel_keys(keys(ParallelKeys::by_key(), dice)).defer(defer(dice))
        })
        .needing_metadata(NOTES),
    ];
    Simulation::scripted(variants.map(|variant| variant.with_outages(Duration::from_secs(5))))
}
