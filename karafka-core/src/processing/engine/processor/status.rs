//! What a partition reports about itself: its status, its gauges, its lag, and why it is stalled.

use std::time::{Duration, Instant};

use super::PartitionProcessor;
use crate::model::error::KafkaError;
use crate::model::message::{BrokerId, Offset};
use crate::model::statistics::PartitionStatistics;
use crate::processing::engine::backpressure::{FetchStatus, Room};
use crate::processing::engine::env::Env;
use crate::processing::engine::partition::{lanes::RunningJob, retries::Retry};
use crate::routing::handler::Activity;
use crate::telemetry::events::ErrorKind;
use crate::telemetry::meters::{PartitionGauges, Reading};
use crate::telemetry::status::{Blocker, PartitionState, PartitionStatus};

const LONGEST_KEY: usize = 100;
const FREE_PAUSED_KEY: &str = "resume the key that is paused, give the route defer(), or raise memory_budget()";

impl PartitionProcessor {
    pub(crate) fn status(&mut self, fetch: FetchStatus, env: &Env) -> PartitionStatus {
        self.collect_all_marks(env);
        let failing = self.failing().find(|(_, retry)| retry.is_stuck()).or_else(|| self.failing().next());
        let failing = failing.or_else(|| self.postponed().next());
        let mut failing = failing.map(|(offset, retry)| retry.blocker(offset, env.instant()));
        if let Some(blocker) = failing.as_mut().filter(|_| self.paused_key_in_the_way(fetch.room).is_some()) {
            blocker.remedy.get_or_insert_with(|| FREE_PAUSED_KEY.into());
        }
        let blocker =
            self.hung_job(env).or(failing).or_else(|| self.overtaken_job(env)).map(|blocker| self.with_key(blocker));
        let error = self.position.error().or_else(|| self.stalls.bad_batch().or(self.stall()).map(str::to_owned));
        let (error, (waiting, lag_time)) = (error.or_else(|| self.store_error()), self.waiting_and_lag(env));
        let error = error.or_else(|| Some(format!("cannot commit: {}", self.commits.error()?)));
        let is_known = self.position.is_known();
        PartitionStatus {
            consumer_group: self.scope.services.group.consumer_group().to_owned(),
            partition: self.partition().clone(),
            state: self.state(fetch, env),
            paused: fetch.paused,
            committed: self.commits.committed(),
            done_until: is_known.then(|| self.done_until()),
            fetched_until: is_known.then(|| self.ledger.frontier()),
            end: self.log_end.get(),
            lag: self.lag(),
            lag_time,
            waiting,
            deferred: self.store().map_or(0, |store| store.messages),
            remaining: self.remaining(),
            next_due: self.next_due(env.now),
            unfinished: self.ledger.len(),
            memory_full: fetch.room == Room::Full,
            held_bytes: self.held_bytes(),
            running_jobs: self.running(),
            blocker,
            dead_letter_queue: self.dead_letter_topic().cloned(),
            error: error.or_else(|| self.crashes.suspect_waits()).or_else(|| self.metadata.omission()),
        }
    }

    /// The values for the gauges. It is called every second, so unlike a status it builds no texts.
    pub(crate) fn reading(&mut self, fetch: FetchStatus, env: &Env) -> Reading {
        self.collect_all_marks(env);
        let (state, failing) = (self.state(fetch, env), self.failing().next());
        let (waiting, lag_time) = self.waiting_and_lag(env);
        Reading {
            route: self.route,
            state,
            paused: fetch.paused,
            stuck: matches!(state, PartitionState::Stuck | PartitionState::Stalled | PartitionState::Hung)
                || (fetch.room == Room::Full && failing.is_some()),
            lag: self.lag(),
            lag_time,
            remaining: self.remaining(),
            waiting,
            deferred: self.store().map_or(0, |store| store.messages),
            committed: self.commits.committed(),
            failing_for: failing.map_or(Duration::ZERO, |(_, retry)| env.instant() - retry.since()),
            held_bytes: self.held_bytes(),
            running_jobs: self.running(),
        }
    }

    /// The partition's gauges, which end with the assignment.
    pub(crate) fn gauges(&mut self, register_again: bool) -> &PartitionGauges {
        self.gauges.take_if(|_| register_again);
        self.gauges.get_or_insert_with(|| PartitionGauges::new(&self.scope.services.group, self.scope.partition()))
    }

    /// The first of these states that applies.
    fn state(&self, fetch: FetchStatus, env: &Env) -> PartitionState {
        let is_idle = self.coordinator().running_jobs() == 0;
        let cannot_store = self.store().is_some_and(|store| store.is_loaded && store.error.is_some());
        let is_probing = self.is_probing(env) && self.has_work();
        let states = [
            (self.has_left(), PartitionState::Quiet),
            (self.jobs().any(|running| running.is_hung(env)), PartitionState::Hung),
            (self.handover.is_some(), PartitionState::Leaving),
            (self.position.is_moving() || self.is_out_of_step(), PartitionState::Positioning),
            (self.coordinator().pause_tracker().is_manual(env.instant()), PartitionState::Paused),
            (
                self.failing().any(|(_, retry)| retry.is_stuck()) || self.stalls.bad_batch().is_some() || cannot_store,
                PartitionState::Stuck,
            ),
            (is_idle && self.paused_key_in_the_way(fetch.room).is_some(), PartitionState::Stuck),
            (self.stall().is_some(), PartitionState::Stalled),
            (
                self.metadata.scan_position().is_some() || !self.crashes.is_announced() || self.awaits_store(),
                PartitionState::Positioning,
            ),
            (
                self.failing().next().is_some() || is_probing || self.awaits_rewind() || self.is_waiting(env),
                PartitionState::Retrying,
            ),
            (is_idle && self.is_behind_paused_key(), PartitionState::Paused),
            (is_idle && self.filters.is_blocking(), PartitionState::Held),
            (is_idle && self.postponed().next().is_some(), PartitionState::Waiting),
            (!is_idle || self.ledger.len() > 0 || self.ledger.recalled_bytes() > 0, PartitionState::Working),
            (fetch.starved, PartitionState::WaitingForMemory),
        ];
        states.into_iter().find(|(applies, _)| *applies).map_or(PartitionState::Idle, |(_, state)| state)
    }

    /// With manual offsets, a message that is back in a buffer keeps its attempts, but isn't failing.
    fn failing(&self) -> impl Iterator<Item = (Offset, &Retry)> {
        let has_failed = |offset, retry: &Retry| retry.error().is_some() && !self.ledger.is_done(offset);
        self.retries
            .iter()
            .filter(move |(offset, retry)| !retry.is_postponed() && (retry.is_held() || has_failed(*offset, retry)))
    }

    /// The messages that wait for a time that their handler has chosen.
    pub(super) fn postponed(&self) -> impl Iterator<Item = (Offset, &Retry)> {
        self.retries.iter().filter(|(_, retry)| retry.is_postponed() && retry.is_backing_off())
    }

    fn store_error(&self) -> Option<String> {
        Some(self.store()?.error.as_ref()?.to_string())
    }

    fn hung_job(&self, env: &Env) -> Option<Blocker> {
        let hung = self.jobs().filter(|running| running.is_hung(env));
        let running = hung.min_by_key(|running| std::cmp::Reverse(running.current_call(env).1))?;
        let callee = running.hook.map_or("handler".into(), |hook| format!("{} hook", hook.name()));
        Some(Blocker {
            attempts: running.job.attempt - 1,
            error: Some(format!("the {callee} has not returned")),
            remedy: Some("restart the process, and give the route a timeout()".into()),
            ..job_blocker(running, running.current_call(env).0.unwrap_or_else(|| self.done_until()), env)
        })
    }

    /// A job that is merely slow holds the commit back too, once later messages are done.
    fn overtaken_job(&self, env: &Env) -> Option<Blocker> {
        let offset = Some(self.ledger.done_until()).filter(|first| Some(*first) < self.lanes.highest_handled())?;
        Some(job_blocker(self.jobs().find(|job| job.unfinished().first() == Some(&offset))?, offset, env))
    }

    fn with_key(&mut self, blocker: Blocker) -> Blocker {
        let key = self.ledger.get(blocker.offset).and_then(|message| self.scheduler.key_of(message)?);
        Blocker {
            key: key.map(|key| String::from_utf8_lossy(&key[..key.len().min(LONGEST_KEY)]).into_owned()),
            ..blocker
        }
    }

    /// Reports, once, that the messages behind a failing one or a paused key have filled the partition's memory.
    pub(super) fn report_if_full(&mut self, is_full: bool, env: &Env) {
        if self.retries.is_empty() {
            self.stalls.set_reported_full(false);
        }
        if !is_full {
            return;
        }
        let (offset, others, remedy) = match (self.failing().next(), self.paused_key_in_the_way(Room::Full)) {
            (Some((offset, _)), _) => {
                (offset, "failing ones", "fix, dead-letter or skip this one, or raise memory_budget()")
            }
            (None, Some(offset)) => (offset, "a paused key", FREE_PAUSED_KEY),
            (None, None) => return,
        };
        if !self.stalls.set_reported_full(true) {
            let count = self.ledger.len();
            let cause =
                format!("{count} messages that wait behind {others} fill the memory budget, so no more are read");
            env.report(self.error_at(ErrorKind::STUCK, cause, offset), remedy);
        }
    }

    /// Why the partition is stalled, as of the last [check](Self::check_for_stall).
    pub(crate) fn stall(&self) -> Option<&str> {
        self.stalls.cause()
    }

    /// Checks whether the partition is stalled, and reports when it has become so.
    pub(crate) fn check_for_stall(&mut self, fetch: FetchStatus, env: &Env) {
        // Transactions queue for producers, and a queue that moves is no standstill.
        let (now, queue) =
            (env.instant(), if self.is_transactional() && self.running() > 0 { env.jobs_ended } else { 0 });
        let progress = (self.ledger.done_until(), self.fetch_position(), self.ledger.len(), queue);
        let standstill = self.stalls.standstill(progress, self.awaited(fetch, env), now);
        if self.handover.is_some() {
            return self.stalls.set_cause(None);
        }
        // These causes are reported where they happen.
        let reported = env.session_in_doubt.clone().or_else(|| self.position.stall(now, || self.commits.failure()));
        let reported = reported.or_else(|| self.stalls.fetch_error());
        let reported = reported.or_else(|| self.store_error().filter(|_| self.awaits_store()));
        let unreported = self.log_end.stall(now).or(standstill).filter(|_| reported.is_none());
        if let (Some(cause), None) = (&unreported, self.stall()) {
            env.report(self.error(ErrorKind::CLIENT, cause.clone()), "it is stalled");
        }
        self.stalls.set_cause(reported.or(unreported));
    }

    /// What the partition's work waits for. `None` if it has no work, a handler is running, or the wait is intended.
    fn awaited(&self, fetch: FetchStatus, env: &Env) -> Option<&'static str> {
        let is_intended = self.is_waiting(env)
            || self.retries.deadline().is_some()
            || self.filters.is_blocking()
            || self.scheduler.batch_deadline().is_some()
            || self.scheduler.waits_for_slot()
            || (self.awaits_store() && !self.awaits_fence())
            || env.routes[self.route].outage.paces_jobs()
            || (self.crashes.deadline().is_some() && !self.crashes.is_in_line());
        if is_intended || self.position.is_moving() || self.jobs().any(|running| !running.job.is(Activity::Queued)) {
            None
        } else if self.awaits_fence() {
            Some("a commit is not acknowledged, and its deferred messages need one before any job starts")
        } else if self.ledger.len() == 0 {
            let has_lag = self.log_end.get() > Some(self.fetch_position());
            (has_lag && fetch.paused.is_none() && !fetch.starved)
                .then_some("its leader has messages, and no fetch brings them")
        } else if self.crashes.is_in_line() {
            Some("a message suspected of a crash waits for another partition's suspect to run")
        } else if self.first_txn().is_some() && !self.has_call_to_make() {
            Some("a transaction has not ended")
        } else if self.crashes.awaits_commit() || !self.crashes.is_announced() {
            Some("a commit is not acknowledged")
        } else if self.retries.has_dead_letters_in_flight() {
            Some("a dead letter is not acknowledged")
        } else if self.deferrals.as_ref().is_some_and(|it| it.first_unstored().is_some()) && self.running() == 0 {
            Some("the deferral topic has not acknowledged a message")
        } else if self.running() > 0 {
            self.is_transactional().then_some("a job is waiting for its transaction to begin")
        } else {
            Some("its strategy starts no job")
        }
    }

    fn remaining(&self) -> Option<u64> {
        self.log_end.get().filter(|_| self.position.is_known()).map(|end| self.ledger.remaining(end))
    }

    fn lag(&self) -> Option<u64> {
        Some(self.log_end.get()?.since(self.commits.committed()?))
    }

    /// Keeps the timestamp of a message that is about to leave the ledger without being done.
    pub(super) fn remember_age(&mut self, offset: Offset) {
        self.ledger.get(offset).into_iter().for_each(|message| self.ages.remember(message));
        self.thin_ages();
    }

    pub(super) fn thin_ages(&mut self) {
        if self.ages.is_crowded() {
            self.ages.thin(self.done_until());
        }
    }

    pub(crate) fn ask_for_end_if_due(&mut self, now: Instant) -> Option<(Option<BrokerId>, bool)> {
        self.position.is_known().then(|| self.log_end.ask_if_due(now))?
    }

    pub(crate) fn end_found(&mut self, end: Result<Offset, KafkaError>, env: &Env) {
        let frontier = self.ledger.frontier();
        end.iter().for_each(|end| self.ages.saw_end(*end, frontier, env.now.wall()));
        self.log_end.answered(end.map(|end| end.max(frontier)), env.instant());
    }

    /// Adds the committed offset, since librdkafka knows only the commits that it made or looked up itself.
    pub(crate) fn complete_statistics(&self, figures: &mut PartitionStatistics) {
        self.commits.committed().into_iter().for_each(|committed| figures.set_committed_offset(committed));
        // A report from before the first fetch must not erase the end offset of the first insights.
        if self.scope.route.kind.pattern().is_some() && figures.end_offset().is_none() {
            self.log_end.get().into_iter().for_each(|end| figures.set_end_offset(end));
        }
    }

    /// Insights for a topic that a pattern has just found, which is in no statistics yet.
    pub(super) fn first_insights(&self, start: Offset) -> Option<PartitionStatistics> {
        self.scope.route.kind.pattern()?;
        let mut figures = PartitionStatistics::new(self.partition().clone());
        figures.set_committed_offset(start);
        self.complete_statistics(&mut figures);
        Some(figures)
    }

    pub(crate) fn read_statistics(&mut self, figures: &PartitionStatistics, env: &Env) {
        self.log_end.read_statistics(figures, env.instant());
        if let Some(end) = figures.end_offset().and(self.log_end.get()) {
            self.ages.saw_end(end, self.ledger.frontier(), env.now.wall());
        }
    }
}

fn job_blocker(running: &RunningJob, offset: Offset, env: &Env) -> Blocker {
    let (lane, age) = (running.job.lane, running.current_call(env).1);
    Blocker { offset, lane, key: None, attempts: 0, error: None, remedy: None, age, next_retry: None }
}
