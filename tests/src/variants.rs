//! The simulations of the whole workspace. Changing one's variants changes what each of its seeds does.

mod filters;
mod transactions;
mod waits;

use karafka_core::{Failure, Message};
use karafka_pro::prelude::*;
use karafka_testing::{Simulation, Variant};

/// A simulation's name, and what makes it.
pub type Suite = (&'static str, fn() -> Simulation);

/// What `tests/run simulate` can run. The first is its default.
pub const SUITES: &[Suite] = &[
    ("lanes", simulation),
    ("filters", filters::simulation),
    ("transactions", transactions::simulation),
    ("waits", waits::simulation),
];

fn lanes(settings: VirtualPartitions, dice: u64) -> VirtualPartitions {
    let settings = settings.max_partitions([1, 2, 3, 8][(dice % 4) as usize]);
    if (dice / 4).is_multiple_of(3) { settings.max_ahead(1 + (dice / 12 % 20) as usize) } else { settings }
}

fn keys(settings: ParallelKeys, dice: u64) -> ParallelKeys {
    settings
        .concurrency([1, 3, 16, 64][(dice % 4) as usize])
        .metadata_limit([0, 24, 4096, 4096][(dice / 4 % 4) as usize])
}

/// Core's own ways of scheduling, and pro's.
pub fn simulation() -> Simulation {
    let collapsing = |variant: Variant| {
        variant
            .meddling(|ctx, message, number| ctx.collapse_until(message.offset().get() + (number % 40).cast_signed()))
    };
    let variants = [
        Variant::new("virtual partitions", move |route, dice| {
            route.virtual_partitions(lanes(VirtualPartitions::by_key(), dice))
        }),
        Variant::new("balanced", move |route, dice| {
            route.virtual_partitions(lanes(VirtualPartitions::by_key().balanced(), dice))
        }),
        Variant::new("a key function that fails", move |route, dice| {
            route.virtual_partitions(lanes(VirtualPartitions::by(flawed_key), dice))
        }),
    ];
    let parallel = [
        Variant::new("parallel keys", move |route, dice| route.parallel_keys(keys(ParallelKeys::by_key(), dice))),
        Variant::new("unordered", move |route, dice| route.parallel_keys(keys(ParallelKeys::unordered(), dice)))
            .unordered(),
    ];
    Simulation::scripted(variants.map(collapsing).into_iter().chain(parallel))
}

fn flawed_key(message: &Message) -> Result<Key<'_>, Failure> {
    if message.offset().get() % 37 == 36 { Err("it has no tenant".into()) } else { Ok(message.key().into()) }
}
