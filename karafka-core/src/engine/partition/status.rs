//! What a partition says of itself.

use std::time::Duration;

use super::Owned;
use crate::engine::env::Env;
use crate::engine::intake::Room;
use crate::engine::lane::Running;
use crate::engine::troubles::Trouble;
use crate::events::{ErrorKind, PauseReason};
use crate::message::{Commit, Offset};
use crate::meters::{PartitionGauges, Reading};
use crate::statistics::PartitionStatistics;
use crate::status::{Blocker, PartitionState, PartitionStatus};

const LONGEST_KEY: usize = 100;
const LONGEST_ERROR: usize = 1000;
/// A message that is held for this long has no next attempt.
const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

impl Owned {
    pub(in crate::engine) fn status(
        &mut self,
        paused: Option<PauseReason>,
        starved: bool,
        room: Room,
        env: &Env,
    ) -> PartitionStatus {
        self.harvest(env);
        let (hung, failing, state) =
            (self.hung_job(env), self.stuck().or_else(|| self.first_failing()), self.state(starved, env));
        let failing = failing.map(|failing| blocker_of(failing, env));
        let blocker = hung.or(failing).or_else(|| self.overtaken_job(env)).map(|blocker| self.name_key(blocker));
        let committed = self.committed();
        let reading_error = self.moving.as_ref().and_then(|moving| moving.error.clone()).or(self.bad_batch.clone());
        let reading_error = reading_error.or_else(|| self.stall().map(str::to_owned));
        let commit_error = self.commits.error.as_ref().map(|error| format!("cannot commit: {error}"));
        PartitionStatus {
            consumer_group: self.scope.services.group.consumer_group().to_owned(),
            partition: self.partition().clone(),
            state,
            paused,
            committed,
            done_until: self.positioned.then(|| self.done_until()),
            fetched_until: self.positioned.then(|| self.ledger.frontier()),
            end: self.end.get(),
            lag: self.lag(),
            lag_time: self.lag_time(env),
            remaining: self.end.get().filter(|_| self.positioned).map(|end| self.ledger.remaining(end)),
            unfinished: self.ledger.len(),
            memory_full: room == Room::Full,
            held_bytes: self.held_bytes(),
            running_jobs: self.running(),
            blocker,
            dead_letter_queue: self.scope.route.give_up().and_then(|rule| rule.topic.clone()),
            error: reading_error
                .or(commit_error)
                .or_else(|| self.crashes.suspect_waits())
                .or_else(|| self.progress.complaint()),
        }
    }

    /// What gauges show. Unlike a status it allocates nothing, since it is taken every second.
    pub(in crate::engine) fn reading(
        &mut self,
        paused: Option<PauseReason>,
        starved: bool,
        room: Room,
        env: &Env,
    ) -> Reading {
        self.harvest(env);
        let (state, failing) = (self.state(starved, env), self.first_failing());
        Reading {
            route: self.route,
            state,
            paused,
            stuck: matches!(state, PartitionState::Stuck | PartitionState::Stalled | PartitionState::Hung)
                || (room == Room::Full && failing.is_some()),
            lag: self.lag(),
            lag_time: self.lag_time(env),
            committed: self.committed(),
            failing_for: failing.map_or(Duration::ZERO, |(_, trouble)| env.instant() - trouble.since),
            held_bytes: self.held_bytes(),
            running_jobs: self.running(),
        }
    }

    /// Its gauges, which end with the assignment. If `anew`, they are registered again.
    pub(in crate::engine) fn gauges(&mut self, anew: bool) -> &PartitionGauges {
        self.gauges.take_if(|_| anew);
        self.gauges.get_or_insert_with(|| PartitionGauges::new(&self.scope.services.group, self.scope.partition()))
    }

    fn state(&self, starved: bool, env: &Env) -> PartitionState {
        match () {
            () if self.has_left() => PartitionState::Quiet,
            () if self.hung_jobs(env).next().is_some() => PartitionState::Hung,
            () if self.leaving.is_some() => PartitionState::Leaving,
            () if self.moving.is_some() || self.is_out_of_step() => PartitionState::Positioning,
            () if self.is_paused(env) => PartitionState::Paused,
            () if self.stuck().is_some() || self.bad_batch.is_some() => PartitionState::Stuck,
            () if self.stall().is_some() => PartitionState::Stalled,
            () if self.progress.is_scanning() || !self.crashes.is_announced() => PartitionState::Positioning,
            () if self.first_failing().is_some() || self.awaits_rewind() || self.is_backing_off(env) => {
                PartitionState::Retrying
            }
            () if self.consuming() == 0 && self.filters.is_blocking() => PartitionState::Held,
            () if self.consuming() > 0 || self.ledger.len() > 0 => PartitionState::Working,
            () if starved => PartitionState::WaitingForMemory,
            () => PartitionState::Idle,
        }
    }

    /// What keeps it from its messages, as of the last [look](Self::watch).
    pub(in crate::engine) fn stall(&self) -> Option<&str> {
        self.stalls.cause()
    }

    pub(super) fn committed(&self) -> Option<Offset> {
        self.commits.acknowledged.as_ref().map(Commit::offset)
    }

    fn lag(&self) -> Option<u64> {
        Some(self.end.get()?.since(self.committed()?))
    }

    fn lag_time(&self, env: &Env) -> Option<Duration> {
        let first = self.positioned.then(|| self.done_until())?;
        let written = match self.ledger.get(first) {
            Some(message) => message.timestamp()?,
            None if self.end.get()? <= first => return Some(Duration::ZERO),
            None => self.ages.written(first)?,
        };
        // The writer's clock may be ahead of ours.
        Some(env.now.wall().duration_since(written).unwrap_or_default())
    }

    /// For a message that is about to leave the ledger without being done.
    pub(super) fn remember_age(&mut self, offset: Offset) {
        if let Some(message) = self.ledger.get(offset) {
            self.ages.remember(message);
            self.thin_ages();
        }
    }

    pub(super) fn thin_ages(&mut self) {
        if self.ages.is_crowded() {
            self.ages.thin(self.done_until());
        }
    }

    fn name_key(&mut self, blocker: Blocker) -> Blocker {
        let key = self
            .ledger
            .get(blocker.offset)
            .and_then(|message| self.scheduler.call(|scheduler| scheduler.key_of(message))?);
        Blocker {
            key: key.map(|key| String::from_utf8_lossy(&key[..key.len().min(LONGEST_KEY)]).into_owned()),
            ..blocker
        }
    }

    /// A job that is only slow holds the commit back too, once later messages are done.
    fn overtaken_job(&self, env: &Env) -> Option<Blocker> {
        let offset = Some(self.ledger.done_until()).filter(|first| Some(*first) < self.highest_handled)?;
        let running = self
            .lanes
            .iter()
            .filter_map(|lane| lane.running.as_ref())
            .find(|job| job.offsets.get(job.done) == Some(&offset))?;
        let age = env.instant() - running.progress.1;
        Some(Blocker {
            offset,
            lane: running.job.lane,
            key: None,
            attempts: 0,
            error: None,
            remedy: None,
            age,
            next_retry: None,
        })
    }

    /// Says so, once, when the messages behind a failing one have filled the partition's memory.
    pub(super) fn report_if_full(&mut self, full: bool, env: &Env) {
        self.reported_full &= !self.troubles.is_empty();
        if full
            && !self.reported_full
            && let Some((offset, _)) = self.first_failing()
        {
            self.reported_full = true;
            let cause = format!(
                "{} messages that wait behind failing ones fill the memory budget, so no more are read",
                self.ledger.len()
            );
            let error = self.error(ErrorKind::STUCK, cause).with_offset(offset);
            env.source.report(error.with_consequence("mend, dead-letter or skip this one, or raise memory_budget()"));
        }
    }

    fn hung_jobs(&self, env: &Env) -> impl Iterator<Item = &Running> {
        // With parallel keys, an idle partition may have a thousand lanes.
        let running = self.lanes.iter().filter_map(|lane| lane.running.as_ref()).take(self.running());
        running.filter(move |running| running.is_hung(env))
    }

    fn hung_job(&self, env: &Env) -> Option<Blocker> {
        let running = self.hung_jobs(env).min_by_key(|running| running.progress.1)?;
        let offset = running.offsets.get(running.progress.0).copied().unwrap_or_else(|| self.done_until());
        Some(Blocker {
            offset,
            lane: running.job.lane,
            key: None,
            attempts: running.job.attempt - 1,
            error: Some(running.hook.map_or("the handler has not returned".into(), |hook| {
                format!("the {} hook has not returned", hook.name())
            })),
            remedy: Some("restart the process, and give the route a timeout()".into()),
            age: env.instant() - running.progress.1,
            next_retry: None,
        })
    }

    /// With manual offsets, a message that is in a buffer again keeps its attempts, but isn't failing.
    fn failing(&self) -> impl Iterator<Item = (Offset, &Trouble)> {
        self.troubles.iter().filter(|(offset, trouble)| {
            let unfinished = *offset >= self.ledger.frontier() || self.ledger.find(*offset).is_some();
            trouble.is_held() || (trouble.error.is_some() && unfinished)
        })
    }

    fn first_failing(&self) -> Option<(Offset, &Trouble)> {
        self.failing().next()
    }

    fn stuck(&self) -> Option<(Offset, &Trouble)> {
        self.failing().find(|(_, trouble)| trouble.remedy.is_some())
    }

    /// librdkafka knows only the commits that it made or looked up itself.
    pub(in crate::engine) fn complete(&self, figures: &mut PartitionStatistics) {
        self.committed().into_iter().for_each(|committed| figures.set_committed_offset(committed));
        // A report from before the first fetch must not take away what the first insights said.
        if self.scope.route.reach.pattern().is_some() && figures.end_offset().is_none() {
            self.end.get().into_iter().for_each(|end| figures.set_end_offset(end));
        }
    }

    /// What is known as it starts at `start`. A topic that was just found is in no statistics yet.
    pub(super) fn first_insights(&self, start: Offset) -> Option<PartitionStatistics> {
        self.scope.route.reach.pattern()?;
        let mut figures = PartitionStatistics::new(self.partition().clone());
        figures.set_committed_offset(start);
        self.complete(&mut figures);
        Some(figures)
    }

    pub(in crate::engine) fn learn(&mut self, figures: &PartitionStatistics, env: &Env) {
        self.end.read_statistics(figures, env.instant());
        if let Some(end) = figures.end_offset().and(self.end.get()) {
            self.ages.saw_end(end, self.ledger.frontier(), env.now.wall());
        }
    }
}

fn blocker_of((offset, trouble): (Offset, &Trouble), env: &Env) -> Blocker {
    Blocker {
        offset,
        lane: trouble.lane,
        key: None,
        attempts: trouble.attempts.failures,
        error: trouble.error.as_ref().map(|error| error.chars().take(LONGEST_ERROR).collect()),
        remedy: trouble.remedy.as_deref().map(str::to_owned),
        age: env.instant() - trouble.since,
        next_retry: trouble.held_until().map(|at| at - env.instant()).filter(|wait| *wait < NEVER),
    }
}
