//! A partition's part in its route's [outages](crate::processing::engine::outage).

use std::time::Instant;

use super::{PartitionProcessor, WorkKind};
use crate::model::failure::Failure;
use crate::model::message::{Offset, Position};
use crate::model::time::earliest;
use crate::processing::engine::env::Env;
use crate::processing::engine::failure_policy::Blame;
use crate::processing::engine::outage::{Gate, Suspect};
use crate::routing::handler::JobOutcome;
use crate::telemetry::events::{ErrorEvent, ErrorKind};

impl PartitionProcessor {
    /// A handover waits for no probe. Its first failure ends its work anyway.
    #[inline]
    pub(super) fn gate(&self, env: &mut Env) -> Gate {
        if self.handover.is_some() { Gate::Open } else { env.routes[self.route].outage.gate(env.now.instant()) }
    }

    /// Whether its backoffs end one at a time, for probes.
    #[inline]
    pub(super) fn is_probing(&self, env: &Env) -> bool {
        env.routes[self.route].outage.is_probing() && self.handover.is_none()
    }

    /// Ends one backoff that is over, if the route may probe and no untried message has taken the chance. Returns whether it did.
    pub(super) fn retry_as_probe(&mut self, env: &mut Env) -> bool {
        let now = env.instant();
        self.is_probing(env)
            && self.retries.deadline().is_some_and(|at| at <= now)
            && self.may_start(WorkKind::Job, env)
            && !(self.scheduler.waits_for_slot() || self.filters.stops_jobs())
            && env.routes[self.route].outage.may_retry(now)
            && self.end_backoff(now)
    }

    /// Tells the route of a message's failure, and reports an outage that begins with it.
    pub(super) fn blame(&mut self, offset: Offset, outcome: &JobOutcome, failure: &Failure, env: &mut Env) -> Blame {
        let (route, first_failure) = (&mut env.routes[self.route], self.retries.first_failure(offset));
        let is_passed = self.lanes.highest_handled() > Some(offset);
        let suspect = Suspect {
            message: Position::new(self.scope.fingerprint, offset),
            has_failed_before: self.retries.has_failed(offset),
            is_overtaken: is_passed && first_failure.is_some_and(|failures| self.lanes.has_succeeded_after(failures)),
        };
        let was_calm = route.outage.outage().is_none();
        let blame = route.outage.failed(outcome, suspect, env.now);
        if was_calm && blame != Blame::Message {
            let consequence = format!(
                "route {} has an outage: until a message succeeds, only probes run, and failures spend no attempts",
                route.spec.topic
            );
            env.report(ErrorEvent::new(ErrorKind::OUTAGE, failure.clone()), consequence);
        }
        blame
    }

    /// Whether it has messages in memory that are yet to succeed.
    pub(crate) fn has_work(&self) -> bool {
        self.ledger.len() > 0 || self.ledger.recalled_bytes() > 0 || !self.retries.is_empty()
    }

    /// When it could run a probe, given the route's times for an untried message and for a retry.
    pub(crate) fn next_probe(&self, [untried, retry]: [Instant; 2]) -> Option<Instant> {
        let backoff = self.retries.deadline();
        let has_untried = self.has_work() && (backoff.is_none() || self.scheduler.has_ready_keys());
        earliest([has_untried.then_some(untried), backoff.map(|at| at.max(retry))])
    }
}
