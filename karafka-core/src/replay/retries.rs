//! A route's retries and flood guard, for a replay: one dead letter at a time, with a person waiting.

use std::time::{Duration, Instant};

use crate::model::failure::FailureKind;
use crate::model::time::after;
use crate::routing::flood_guard::next_probe_wait;
use crate::routing::{Backoff, FloodGuard, RouteSpec};

/// For a route that retries for ever.
const DEFAULT_RETRIES: u32 = 5;
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Retry(Duration),
    /// The same, and the dead letter is not to blame.
    Outage(Duration),
    GiveUp,
}

pub(super) struct Retries {
    backoff: Backoff,
    max_retries: u32,
    guard: FloodGuard,
    /// The current dead letter's failures that count, and those that don't.
    failures: u32,
    waits: u32,
    /// However short the route's backoff is, probes are this far apart.
    probe_wait: Duration,
    /// How many dead letters have been given up on since the last success, and when the last was.
    given_up: Option<(usize, Instant)>,
    replayed: u64,
    random: fastrand::Rng,
}

impl Retries {
    pub(super) fn new(route: &RouteSpec) -> Self {
        let max_retries = route.give_up().and_then(|rule| rule.max_retries).unwrap_or(DEFAULT_RETRIES);
        let (failures, waits, probe_wait, given_up, replayed, random) = Default::default();
        Self {
            backoff: route.backoff,
            max_retries,
            guard: route.flood_guard,
            failures,
            waits,
            probe_wait,
            given_up,
            replayed,
            random,
        }
    }

    pub(super) fn attempt(&self) -> u32 {
        self.failures.saturating_add(1)
    }

    pub(super) fn next_letter(&mut self) {
        (self.failures, self.waits, self.probe_wait) = Default::default();
    }

    /// `replayed` is how many dead letters are done so far.
    pub(super) fn failed(&mut self, kind: FailureKind, replayed: u64, now: Instant) -> Verdict {
        if std::mem::replace(&mut self.replayed, replayed) != replayed {
            self.given_up = None;
        }
        let is_guarded = kind != FailureKind::Permanent || self.guard.covers_permanent;
        let (count, last) = self.given_up.unwrap_or((0, now));
        let is_flood =
            self.guard.most_in_a_row().is_some_and(|most| count >= most) && now < after(last, self.guard.refill);
        let wait = self.backoff.after(self.attempt().saturating_add(self.waits), &mut self.random).min(LONGEST_WAIT);
        if kind == FailureKind::Unavailable || (is_guarded && is_flood) {
            (self.waits, self.probe_wait) = (self.waits.saturating_add(1), next_probe_wait(self.probe_wait));
            Verdict::Outage(wait.max(self.probe_wait))
        } else if kind != FailureKind::Permanent && self.failures < self.max_retries {
            self.failures += 1;
            Verdict::Retry(wait)
        } else {
            self.given_up = if is_guarded { Some((count + 1, now)) } else { self.given_up };
            Verdict::GiveUp
        }
    }
}
