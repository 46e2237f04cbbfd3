//! Transactional routes, with few producers or many, jobs that share transactions or don't, and timeouts that jobs reach or don't.

use std::time::Duration;

use karafka_core::Route;
use karafka_pro::prelude::*;
use karafka_testing::{Simulation, Variant};

use super::filters::{expire, fickle, throttle};

pub(super) fn simulation() -> Simulation {
    let filtered = |route, dice| transactional(fickle(expire(throttle(route, dice), dice), dice), dice);
    let plain = Variant::new("transactions", transactional);
    Simulation::transactional([plain.clone(), plain, Variant::new("with filters", filtered).dropping(|_| true)])
}

fn transactional(route: Route, dice: u64) -> Route {
    let (producers, seconds) = ([1, 2, 32][(dice % 3) as usize], [2, 8, 30][(dice / 3 % 3) as usize]);
    let interval = Duration::from_millis([0, 10, 100, 100, 500][(dice / 9 % 5) as usize]);
    let settings = Transactions::new("simulation").producers(producers).commit_interval(interval);
    route.transactional(settings.timeout(Duration::from_secs(seconds)))
}
