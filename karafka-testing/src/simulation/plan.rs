//! What the seed picks for a scripted run: the app's settings, and the traffic.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use karafka_core::extension::{FixedPartitions, MatchTopics};
use karafka_core::{App, AppBuilder, Backoff, DeadLetterQueue, FloodGuard, Record, Route, SkipRule, Topic};

use super::Variant;
use super::handlers::{self, Form};
use super::script::{Actor, KILLER, PERMANENT, STUBBORN};

pub(super) const TOPIC: &str = "work";
/// A topic whose handler does nothing, to see whether the other delays it.
pub(super) const CANARY: &str = "canary";
pub(super) const LETTERS: &str = "letters";
pub(super) const LARGEST_MESSAGE: usize = 20_000;
const ROOMY: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WayOut {
    None,
    DeadLetters,
    Skip,
}

/// How the routes get their partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subscription {
    Named,
    Pattern,
    /// Without a group, so only one process may run at a time.
    Assigned,
}

/// The pattern that matches [`TOPIC`] alone.
struct OnlyWork;

impl MatchTopics for OnlyWork {
    fn matches(&self, topic: &Topic) -> bool {
        topic == TOPIC
    }
}

impl fmt::Display for OnlyWork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(TOPIC)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) subscription: Subscription,
    discovery_interval: Duration,
    /// The number of the message that kills the process.
    killer: Option<u64>,
    pub(super) variant: Variant,
    pub(super) dice: u64,
    pub(super) form: Form,
    way_out: WayOut,
    max_retries: Option<u32>,
    guard_burst: u64,
    max_messages: usize,
    min_messages: usize,
    max_bytes: usize,
    timeout: Option<Duration>,
    pub(super) budget: usize,
    concurrency: Option<usize>,
    commit_interval: Duration,
    pub(super) revoke_timeout: Duration,
    pub(super) shutdown_timeout: Duration,
    keys: u32,
    /// The chances that a message has the hot key, no key, a large value, or poison in it.
    chances: [f64; 4],
}

pub(super) fn pick<T: Copy, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    choices[random.usize(..N)]
}

impl Plan {
    pub(super) fn new(variants: &[Variant], has_metadata: bool, random: &mut Rng) -> Self {
        use Subscription::*;
        let (millis, max_messages) = (Duration::from_millis, pick(random, [1, 3, 10, 50, 500]));
        let mut plan = Self {
            subscription: pick(random, [Named, Named, Named, Named, Pattern, Pattern, Assigned]),
            discovery_interval: millis(pick(random, [1000, 10_000])),
            killer: (random.usize(..12) == 0).then(|| random.u64(1..60)),
            variant: variants[random.usize(..variants.len())].clone(),
            dice: random.u64(..),
            form: pick(random, [Form::Each, Form::Batch, Form::Consumer, Form::Manual]),
            way_out: pick(random, [WayOut::None, WayOut::DeadLetters, WayOut::DeadLetters, WayOut::Skip]),
            max_retries: pick(random, [None, Some(0), Some(1), Some(3)]),
            guard_burst: pick(random, [2, 100]),
            max_messages,
            min_messages: pick(random, [1, 1, 1, 8]).min(max_messages),
            max_bytes: pick(random, [500, 2 << 20, 2 << 20]),
            timeout: pick(random, [None, Some(millis(3000))]),
            budget: pick(random, [2 << 10, 16 << 10, 256 << 10, ROOMY, ROOMY]),
            concurrency: pick(random, [None, None, None, Some(1), Some(3)]),
            commit_interval: millis(pick(random, [20, 200, 1000])),
            revoke_timeout: millis(pick(random, [100, 2000, 20_000])),
            shutdown_timeout: millis(pick(random, [500, 5000, 25_000])),
            keys: pick(random, [1, 4, 30, 1000]),
            chances: [
                pick(random, [0.0, 0.6]),
                pick(random, [0.0, 0.2]),
                pick(random, [0.0, 0.03]),
                pick(random, [0.0, 0.01, 0.08]),
            ],
        };
        // In these the culprit would be held for an operator, or could not be found.
        plan.killer.take_if(|_| plan.way_out == WayOut::None || plan.form == Form::Manual || !has_metadata);
        if plan.variant.transactional && plan.subscription == Assigned {
            plan.subscription = Named;
        }
        plan
    }

    /// Whether partitions compete for nothing that the user has capped.
    pub(super) fn is_roomy(&self) -> bool {
        self.budget == ROOMY && self.concurrency.is_none()
    }

    pub(super) fn app(&self, actor: &Actor) -> AppBuilder {
        let mut route = handlers::route(self.form, actor)
            .max_messages(self.max_messages)
            .min_messages(self.min_messages)
            .max_wait_time(Duration::from_millis(100))
            .max_bytes(self.max_bytes)
            .tick_interval(Duration::from_millis(700))
            .backoff(Backoff::exponential(Duration::from_millis(20), Duration::from_millis(500)));
        route = self.timeout.into_iter().fold(route, |route, limit| route.timeout(limit));
        let (retries, guard) = (
            self.max_retries.into_iter(),
            FloodGuard::new().burst(self.guard_burst).refill_every(Duration::from_secs(1)),
        );
        route = match self.way_out {
            WayOut::None => route,
            WayOut::DeadLetters => route.dead_letter_queue(
                retries.fold(DeadLetterQueue::new(LETTERS), DeadLetterQueue::max_retries).flood_guard(guard),
            ),
            WayOut::Skip => {
                route.skip(retries.fold(SkipRule::permanent_failures(), SkipRule::max_retries).flood_guard(guard))
            }
        };
        let (route, canary) = ((self.variant.apply)(route, self.dice), handlers::canary(actor));
        let assign = |route: Route| route.fixed_partitions(FixedPartitions::all());
        let (route, canary) = match self.subscription {
            Subscription::Named => (route, canary),
            Subscription::Pattern => (route.topic_matcher(OnlyWork), canary),
            Subscription::Assigned => (assign(route), assign(canary)),
        };
        let app = App::builder("simulation")
            .route(route.discovery_interval(self.discovery_interval))
            .route(canary)
            .observer(actor.clone())
            .memory_budget(self.budget)
            .commit_interval(self.commit_interval)
            .revoke_timeout(self.revoke_timeout)
            .shutdown_timeout(self.shutdown_timeout);
        self.concurrency.into_iter().fold(app, AppBuilder::concurrency)
    }

    pub(super) fn record(&self, number: u64, random: &mut Rng) -> Record {
        let [hot, keyless, large, poisoned] = self.chances.map(|chance| random.f64() < chance);
        let mut payload = vec![b'.'; if large { random.usize(1..LARGEST_MESSAGE) } else { random.usize(1..100) }];
        if poisoned && self.way_out != WayOut::None {
            payload[0] = if self.max_retries.is_some() && random.bool() { STUBBORN } else { PERMANENT };
        }
        if self.killer == Some(number) {
            payload[0] = KILLER;
        }
        let record = Record::to(TOPIC).payload(payload);
        if keyless { record } else { record.key(if hot { 0 } else { random.u32(..self.keys) }.to_string()) }
    }
}
