//! What keeps a partition from its messages, when that is not its handler.

use std::time::{Duration, Instant};

use super::Owned;
use crate::engine::env::Env;
use crate::error::KafkaError;
use crate::events::ErrorKind;
use crate::handler::Activity;
use crate::message::{BrokerId, Offset};

/// How long it may have work that nothing is being done about.
const STANDSTILL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Stalls {
    /// Why its fetches fail, until one succeeds.
    pub(super) fetch_error: Option<KafkaError>,
    /// Where it stood when it was first seen with work and nothing to wait for, and when that was.
    standstill: Option<((Offset, Offset, usize, u64), Instant)>,
    /// As of the last look.
    cause: Option<String>,
}

impl Stalls {
    pub(super) fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }
}

impl Owned {
    /// Looks whether it is stalled, and reports when it has become so. `is_fetched` says that
    /// nothing of ours keeps messages from coming.
    pub(in crate::engine) fn watch(&mut self, is_fetched: bool, env: &Env) {
        let now = env.instant();
        let standstill = self.standstill(is_fetched, env);
        // These are reported where they happen.
        let reported = env.session_in_doubt.clone().or_else(|| self.position_obstacle(now));
        let reported = reported.or_else(|| Some(format!("cannot fetch: {}", self.stalls.fetch_error.as_ref()?)));
        let unreported = reported.is_none().then(|| self.end.obstacle(now).or(standstill)).flatten();
        if self.leaving.is_some() {
            return self.stalls.cause = None;
        }
        if let (Some(cause), None) = (&unreported, &self.stalls.cause) {
            env.source.report(self.error(ErrorKind::CLIENT, cause.clone()).with_consequence("it is stalled"));
        }
        self.stalls.cause = reported.or(unreported);
    }

    fn standstill(&mut self, is_fetched: bool, env: &Env) -> Option<String> {
        // Transactions wait in line for producers, and a line that moves is no standstill.
        let (now, line) =
            (env.instant(), if self.is_transactional() && self.running() > 0 { env.jobs_ended } else { 0 });
        let place = (self.ledger.done_until(), self.fetch_position(), self.ledger.len(), line);
        let Some(awaited) = self.awaited(is_fetched, env) else { return self.stalls.standstill.take().and(None) };
        self.stalls.standstill.take_if(|(earlier, _)| *earlier != place);
        let age = now - self.stalls.standstill.get_or_insert((place, now)).1;
        (age >= STANDSTILL).then(|| format!("it has had work and made no progress for {age:.0?}: {awaited}"))
    }

    /// What its work waits for, unless it has none, or a handler or the route's own rules have the say.
    fn awaited(&self, is_fetched: bool, env: &Env) -> Option<&'static str> {
        let mut jobs = self.lanes.iter().filter_map(|lane| lane.running.as_ref()).take(self.running());
        let is_due_to_wait = self.is_paused(env)
            || self.troubles.deadline().is_some()
            || self.is_backing_off(env)
            || self.filters.is_blocking()
            || self.ripens.is_some()
            || self.waiting.is_some()
            || (self.crashes.deadline().is_some() && !self.crashes.is_in_line());
        if is_due_to_wait || self.moving.is_some() || jobs.any(|running| !running.job.is(Activity::Queued)) {
            return None;
        }
        match () {
            () if self.ledger.len() == 0 => (is_fetched && self.end.get() > Some(self.fetch_position()))
                .then_some("its leader has messages, and no fetch brings them"),
            () if self.crashes.is_in_line() => Some("its suspect for a crash waits until another has run"),
            () if self.transactions.is_aside() => Some("a transaction has not ended"),
            () if self.crashes.awaits_commit() || !self.crashes.is_announced() => Some("a commit is not acknowledged"),
            () if self.letters_in_flight > 0 => Some("a dead letter is not acknowledged"),
            () if self.running() > 0 => {
                self.is_transactional().then_some("a job is waiting for its transaction to begin")
            }
            () => Some("its strategy starts no job"),
        }
    }

    pub(in crate::engine) fn ask_for_end_if_due(&mut self, now: Instant) -> Option<(Option<BrokerId>, bool)> {
        self.positioned.then(|| self.end.ask_if_due(now))?
    }

    pub(in crate::engine) fn end_found(&mut self, end: Result<Offset, KafkaError>, env: &Env) {
        let frontier = self.ledger.frontier();
        end.iter().for_each(|end| self.ages.saw_end(*end, frontier, env.now.wall()));
        self.end.answered(end.map(|end| end.max(frontier)), env.instant());
    }
}
