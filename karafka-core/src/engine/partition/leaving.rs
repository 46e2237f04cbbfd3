//! Giving a partition up in good order: jobs, then hooks, then the last commit, each by its deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Owned;
use crate::engine::env::{Env, Work};
use crate::engine::reserve;
use crate::error::CommandError;
use crate::events::{ErrorEvent, ErrorKind};
use crate::handler::{Command, Hook, Job, Revocation, Task};
use crate::message::{LaneId, Offset};
use crate::time::{after, earliest};

/// How long a revocation's last commit is tried while the group refuses it. The group may be
/// waiting for this very member, and then refuses for as long as the partition is held.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(1);

/// How long a last commit is waited for if it carries no work, and only renews the one before.
const RENEWAL_PATIENCE: Duration = Duration::from_secs(1);
/// The same if each takes a transaction, and so waits for a producer.
const TRANSACTIONAL_RENEWAL_PATIENCE: Duration = Duration::from_secs(5);

const TOO_LATE: &str = "the deadline for giving the partition up has passed";
const DELETED: &str = "its topic is deleted, or may no longer be read";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Departure {
    Revoked,
    /// The app stops, or goes quiet.
    Shutdown,
}

/// What is gone, when a partition goes without a last commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Loss {
    Assignment,
    Topic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Jobs,
    Hooks,
    Commit,
    Done,
}

pub(super) struct Leaving {
    why: Departure,
    stage: Stage,
    /// By stage. Going quiet has none.
    deadlines: [Option<Instant>; 3],
    /// The lowest message that has failed since. No stop waits for a retry, so the commit ends there.
    obstacle: Option<Offset>,
    /// The last commit's metadata will describe the holes, so none need be closed.
    described: bool,
    group_waits: bool,
    commit_failure: Option<ErrorEvent>,
}

impl Leaving {
    pub(super) fn deadline(&self) -> Option<Instant> {
        *self.deadlines.get(self.stage as usize)?
    }

    /// Whether its stage has run out of time. If the listener has overslept that, the later stages
    /// still get theirs, or the last commit would not even be sent.
    fn expire(&mut self, now: Instant) -> bool {
        let Some(overdue) = self.deadline().and_then(|deadline| now.checked_duration_since(deadline)) else {
            return false;
        };
        self.deadlines[self.stage as usize..].iter_mut().flatten().for_each(|at| *at = after(*at, overdue));
        true
    }

    pub(super) fn is_finishing_jobs(&self) -> bool {
        self.stage == Stage::Jobs
    }

    pub(super) fn stop_short_of(&mut self, offset: Offset) {
        self.obstacle = Some(self.obstacle.map_or(offset, |known| known.min(offset)));
    }

    /// A message that had failed is out of the way.
    pub(super) fn cleared(&mut self, offset: Offset) {
        self.obstacle.take_if(|obstacle| *obstacle == offset);
    }

    pub(super) fn takes(&self, command: Command) -> bool {
        match command {
            Command::Commit => self.stage < Stage::Done,
            Command::Seek(_) => self.stage < Stage::Commit,
            _ => self.stage == Stage::Jobs,
        }
    }
}

impl Owned {
    /// Begins to leave, or brings the deadlines forward if it has begun.
    pub(in crate::engine) fn leave(&mut self, why: Departure, within: Option<Duration>, env: &Env) {
        if self.leaving.is_none() {
            self.scope.coordinator.request_stop();
            self.recall_jobs();
            self.moving.take_if(|moving| !moving.is_users());
            // It would keep the holes below finished work open.
            self.rewind_requested = false;
        }
        let leaving = self.leaving.get_or_insert(Leaving {
            why,
            stage: Stage::Jobs,
            deadlines: [None; 3],
            obstacle: None,
            described: env.routes[self.route].metadata_limit > 0,
            group_waits: false,
            commit_failure: None,
        });
        leaving.group_waits |= why == Departure::Revoked;
        if let Some(total) = within {
            let for_commit = reserve(total);
            let for_hooks = if self.scope.route.handler.has_instances() { reserve(total) } else { Duration::ZERO };
            for (deadline, kept) in
                leaving.deadlines.iter_mut().zip([for_commit + for_hooks, for_commit, Duration::ZERO])
            {
                *deadline = earliest([*deadline, Some(after(env.instant(), total - kept))]);
            }
        }
    }

    /// While it is leaving, jobs only close holes: this is the highest offset that one may have.
    pub(super) fn ceiling(&self) -> Option<Offset> {
        let (leaving, highest) = self
            .leaving
            .as_ref()
            .filter(|leaving| leaving.is_finishing_jobs() && !leaving.described)
            .zip(self.highest_handled)?;
        Some(leaving.obstacle.map_or(highest, |obstacle| highest.min(Offset::new(obstacle.get() - 1))))
    }

    /// Decides, whenever no job runs, whether holes are still worth closing.
    pub(super) fn review_holes(&mut self, env: &Env) {
        let limit = env.routes[self.route].metadata_limit;
        if self.consuming() == 0 && self.leaving.as_ref().is_some_and(Leaving::is_finishing_jobs) {
            let described = limit > 0 && self.describe(limit, env).1.is_none();
            self.leaving.iter_mut().for_each(|leaving| leaving.described = described);
        }
    }

    pub(in crate::engine) fn has_left(&self) -> bool {
        self.leaving.as_ref().is_some_and(|leaving| leaving.stage == Stage::Done)
    }

    /// Why its last commit isn't known to have arrived.
    pub(in crate::engine) fn last_commit_failure(&self) -> Option<&ErrorEvent> {
        self.leaving.as_ref()?.commit_failure.as_ref()
    }

    pub(super) fn advance_leaving(&mut self, env: &mut Env) {
        while let Some(leaving) = &mut self.leaving {
            let (stage, late) = (leaving.stage, leaving.expire(env.instant()));
            let busy = self.running() > 0 || self.moving.is_some() || self.transactions.is_aside();
            // It may be waiting for a slot in which to close a hole.
            let has_holes = self.ledger.len() > 0 && Some(self.ledger.done_until()) <= self.ceiling();
            let in_line = self.waiting.is_some() && has_holes;
            let next = match stage {
                Stage::Jobs if late || !(busy || in_line || self.letters_in_flight > 0) => {
                    self.report_open_holes(late && has_holes && self.running() == 0, env);
                    self.abandon_jobs(TOO_LATE, env);
                    self.start_last_hooks(env);
                    Stage::Hooks
                }
                Stage::Hooks if late || !busy => {
                    self.abandon_jobs(TOO_LATE, env);
                    let too_late = CommandError::NotOwner(self.partition().clone());
                    self.moving.take().into_iter().for_each(|moving| moving.abandon(too_late.clone()));
                    self.scope.closed.store(true, SeqCst);
                    self.commits.refused_since = None;
                    self.crashes.release();
                    self.commits.renew();
                    env.commit_wanted = true;
                    Stage::Commit
                }
                Stage::Commit if self.last_commit_is_over(late, env) => Stage::Done,
                _ => return,
            };
            env.routes[self.route].slots.leave_line(self.waiting.take());
            self.leaving.iter_mut().for_each(|leaving| leaving.stage = next);
        }
    }

    fn report_open_holes(&mut self, too_late: bool, env: &Env) {
        let cause = match () {
            () if too_late => TOO_LATE,
            () if Some(self.ledger.frontier()) <= self.ceiling() => {
                "it had given its unfinished messages back to the memory budget"
            }
            () if Some(self.ledger.done_until()) <= self.ceiling() && self.filters.is_blocking() => {
                "a filter holds its unfinished messages"
            }
            () => return self.report_undescribed(env),
        };
        let error = self.error(ErrorKind::ABANDONED, cause).with_offset(self.ledger.done_until());
        env.source.report(error.with_consequence("what was done beyond this offset comes again"));
    }

    /// No stop waits for a retry, so finished messages may lie behind one that the commit can't pass.
    fn report_undescribed(&mut self, env: &Env) {
        let cut_at = self.positioned.then(|| self.describe(env.routes[self.route].metadata_limit, env).1).flatten();
        // Under manual offsets the last hooks may yet mark them.
        if let Some(from) = cut_at.filter(|from| self.highest_handled > Some(*from) && !self.scope.route.manual_offsets)
        {
            let cause = "it is given up with finished messages behind unfinished ones, and the commit can't say which";
            let error = self.error(ErrorKind::METADATA, cause).with_offset(from);
            env.source.report(error.with_consequence("what was done beyond this offset comes again"));
        }
    }

    fn last_commit_is_over(&mut self, late: bool, env: &mut Env) -> bool {
        let refused = self.commits.refused_since.is_some_and(|since| env.instant() - since >= REFUSAL_PATIENCE);
        // An outsider is refused for as long as the group has members.
        let outsider = self.scope.route.reach.fixed().is_some();
        let hopeless =
            late || (refused && (outsider || self.leaving.as_ref().is_some_and(|leaving| leaving.group_waits)));
        match self.uncommitted(env) {
            None if !late && self.commits.refused_since.is_none() && self.due_commit(env).is_some() => {
                let patience = if self.is_transactional() { TRANSACTIONAL_RENEWAL_PATIENCE } else { RENEWAL_PATIENCE };
                let deadline = self.leaving.as_mut().map(|leaving| &mut leaving.deadlines[Stage::Commit as usize]);
                deadline.into_iter().for_each(|at| *at = earliest([*at, Some(env.instant() + patience)]));
                env.commit_wanted = true;
                return false;
            }
            None => self.commits.answer_all(&Ok(())),
            Some(_) if !hopeless => {
                env.commit_wanted = true;
                return false;
            }
            Some(commit) => {
                let cause = self.commits.failure().during("the last commit failed");
                let error = self.error(ErrorKind::COMMIT, cause).with_offset(commit.offset());
                let error = error.with_consequence("the next owner repeats what was done since the commit before");
                self.leaving.iter_mut().for_each(|leaving| leaving.commit_failure = Some(error.clone()));
                env.source.report(error);
            }
        }
        self.commits.forgo_renewal();
        self.refuse_all();
        true
    }

    fn abandon_jobs(&mut self, why: &str, env: &mut Env) {
        let mut jobs = self.cancel_jobs(env);
        if jobs.len() > 5 {
            let more = jobs.drain(5..).count();
            jobs.push(format!("{more} more"));
        }
        if !jobs.is_empty() {
            let then = if why == DELETED { "" } else { "; what is not committed comes again" };
            let consequence = format!("cancelled {}{then}", jobs.join(", "));
            env.source.report(self.error(ErrorKind::ABANDONED, why).with_consequence(consequence));
        }
    }

    fn lanes_with_instances(&self) -> Vec<LaneId> {
        let lanes = (0..=u16::MAX).map(LaneId::new).zip(&self.lanes);
        lanes.filter(|(_, lane)| lane.has_instance()).map(|(id, _)| id).collect()
    }

    fn start_last_hooks(&mut self, env: &mut Env) {
        let Some(leaving) = &self.leaving else { return };
        let hook = match (leaving.why, leaving.deadlines[Stage::Hooks as usize]) {
            (Departure::Revoked, Some(deadline)) => Hook::Revoked(Revocation { lost: false, deadline }),
            _ => Hook::Shutdown,
        };
        self.lanes_with_instances().into_iter().for_each(|lane| self.start_hook(lane, hook, env));
    }

    /// The partition may have another owner already. Jobs are cancelled at once, and nobody waits
    /// for the hooks of the instances that were idle.
    pub(in crate::engine) fn lose(mut self, loss: Loss, within: Duration, env: &mut Env) {
        self.scope.coordinator.revoke();
        self.abandon_jobs(if loss == Loss::Topic { DELETED } else { "the assignment is lost" }, env);
        let hook = Hook::Revoked(Revocation { lost: true, deadline: after(env.instant(), within) });
        for lane in self.lanes_with_instances() {
            let (job, seat) = (Arc::new(Job::new(&self.scope, lane, None)), self.lanes[lane.index()].seat.take());
            env.work.push(Work::Start { job, task: Task::Hook(hook), slot: seat, limit: Some(within) });
        }
        self.dismiss(env);
    }
}
