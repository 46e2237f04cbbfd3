//! Gives a partition up: gracefully, [stage by stage](Stage), or at once if it is lost.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::PartitionProcessor;
use crate::model::message::Offset;
use crate::model::time::after;
use crate::processing::engine::env::{Env, Work};
use crate::processing::engine::partition::commit_mode::CommitMode;
use crate::processing::engine::partition::deferrals::Deferrals;
use crate::processing::engine::partition::handover::{Departure, Handover, Stage};
use crate::processing::engine::partition::position::SeekReason;
use crate::routing::handler::{Hook, Job, Revocation, Task};
use crate::telemetry::events::{ErrorEvent, ErrorKind};

/// How long a revocation's final commit is retried while the group rejects it. The rebalance may
/// be waiting for this very member, and the group then rejects it for as long as it holds the partition.
const REJECTION_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a final commit is waited for if it carries no work, and only renews the one before.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(1);
/// The same on a transactional route, where the commit first waits for a producer.
const TRANSACTIONAL_RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);

const TOO_LATE: &str = "the deadline for giving the partition up has passed";
const DELETED: &str = "its topic is deleted, or may no longer be read";
const REPEATS: &str = "what was done beyond this offset comes again";

/// Why a partition goes without a final commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    Assignment,
    Topic,
}

impl PartitionProcessor {
    /// Begins a handover, or brings the deadlines forward if one has begun.
    pub(crate) fn leave(&mut self, why: Departure, within: Option<Duration>, env: &Env) {
        if self.handover.is_none() {
            self.coordinator().request_stop();
            self.recall_jobs();
            if !matches!(self.position.reason(), Some(SeekReason::User { .. })) {
                self.position.stop();
            }
            self.deferrals.iter_mut().for_each(Deferrals::leave);
            // A pending rewind would keep jobs from closing holes.
            self.mode.set_rewind_requested(false);
        }
        let handover = self.handover.get_or_insert(Handover::new(why, env.routes[self.route].metadata_limit > 0));
        handover.require(why, within, self.scope.route.handler.has_instances(), env.instant());
    }

    /// During a handover, the highest offset that a job may have.
    pub(super) fn handover_ceiling(&self) -> Option<Offset> {
        self.handover.as_ref()?.ceiling(self.lanes.highest_handled())
    }

    pub(super) fn stage(&self) -> Option<Stage> {
        self.handover.as_ref().map(Handover::stage)
    }

    pub(super) fn is_past_jobs(&self) -> bool {
        self.stage() > Some(Stage::Jobs)
    }

    pub(crate) fn has_left(&self) -> bool {
        self.stage() == Some(Stage::Done)
    }

    /// Why the final commit isn't known to have arrived.
    pub(crate) fn last_commit_failure(&self) -> Option<&ErrorEvent> {
        self.handover.as_ref()?.commit_failure()
    }

    /// Whenever no job runs, checks whether the final commit could describe the holes instead.
    pub(super) fn review_holes(&mut self, env: &Env) {
        if self.stage() == Some(Stage::Jobs) && self.coordinator().running_jobs() == 0 {
            let limit = env.routes[self.route].metadata_limit;
            let described = limit > 0 && self.describe(limit, env).1.is_none();
            self.handover.iter_mut().for_each(|handover| handover.set_holes_described(described));
            if !described {
                self.return_retries_to_store(env);
            }
        }
    }

    pub(super) fn advance_handover(&mut self, env: &mut Env) {
        while let Some(handover) = &mut self.handover {
            let (stage, late, last_hook) = (handover.stage(), handover.expire(env.instant()), handover.last_hook());
            let busy = self.running() > 0 || self.position.is_moving() || self.first_txn().is_some();
            let has_holes = self.ledger.len() > 0 && Some(self.ledger.done_until()) <= self.handover_ceiling();
            let is_sending = self.retries.has_dead_letters_in_flight() || self.store().is_some_and(|it| it.is_writing);
            let has_work = (has_holes && self.scheduler.waits_for_slot() && !self.is_throttled(env)) || is_sending;
            let next = match stage {
                Stage::Jobs if late || !(busy || has_work) => {
                    self.report_open_holes(late && has_holes && self.running() == 0, env);
                    self.report_unstored(env);
                    self.abandon_jobs(TOO_LATE, env);
                    self.lanes.with_consumers().into_iter().for_each(|lane| self.start_hook(lane, last_hook, env));
                    Stage::Hooks
                }
                Stage::Hooks if late || !busy => {
                    self.abandon_jobs(TOO_LATE, env);
                    self.abandon_search();
                    self.scope.closed.store(true, SeqCst);
                    self.crashes.release();
                    self.commits.begin_final();
                    env.commit_wanted = true;
                    Stage::Commit
                }
                Stage::Commit if self.final_commit_is_over(late, env) => Stage::Done,
                _ => return,
            };
            self.scheduler.leave_slot_queue(&mut env.routes[self.route].slots);
            self.handover.iter_mut().for_each(|handover| handover.enter(next));
        }
    }

    /// An operator's throttle could take any time to allow the next job.
    fn is_throttled(&self, env: &Env) -> bool {
        self.scheduler.waits_for_slot() && env.routes[self.route].slots.allowance() == 0
    }

    fn report_open_holes(&mut self, too_late: bool, env: &Env) {
        let (ceiling, first) = (self.handover_ceiling(), self.ledger.done_until());
        let cause = if too_late {
            TOO_LATE
        } else if Some(self.ledger.frontier()) <= ceiling {
            "its unfinished messages had been evicted to free memory"
        } else if Some(first) <= ceiling && self.filters.is_blocking() {
            "a filter holds its unfinished messages"
        } else if Some(first) <= ceiling && self.is_throttled(env) {
            "an operator's throttle holds its unfinished messages"
        } else if Some(first) <= ceiling && env.session_in_doubt.is_some() {
            "the member's session may have expired, so its unfinished messages may not run"
        } else {
            return self.report_undescribed(env);
        };
        env.report(self.error_at(ErrorKind::ABANDONED, cause, first), REPEATS);
    }

    /// A handover waits for no retry, so finished messages may lie behind one that the commit can't pass.
    fn report_undescribed(&mut self, env: &Env) {
        let cut_at =
            self.position.is_known().then(|| self.describe(env.routes[self.route].metadata_limit, env).1).flatten();
        // With manual offsets the last hooks may still mark the unfinished ones. In a transaction, none is finished.
        if cut_at.is_some() && self.lanes.highest_handled() > cut_at && matches!(self.mode, CommitMode::Auto) {
            let cause = "finished messages follow unfinished ones, and the final commit's metadata can't list them";
            env.report(self.error_at(ErrorKind::METADATA, cause, cut_at), REPEATS);
        }
    }

    fn final_commit_is_over(&mut self, late: bool, env: &mut Env) -> bool {
        let rejected_since = self.commits.rejected_since();
        // Brokers reject a manually assigned consumer's commits while the group has members.
        let stays_rejected =
            self.scope.route.kind.fixed().is_some() || self.handover.as_ref().is_some_and(Handover::blocks_rebalance);
        let hopeless =
            late || (stays_rejected && rejected_since.is_some_and(|since| env.instant() - since >= REJECTION_TIMEOUT));
        match self.uncommitted(env) {
            None if !late && rejected_since.is_none() && self.due_commit(env).is_some() => {
                let timeout = if self.is_transactional() { TRANSACTIONAL_RENEWAL_TIMEOUT } else { RENEWAL_TIMEOUT };
                self.handover.iter_mut().for_each(|handover| handover.commit_by(env.instant() + timeout));
                env.commit_wanted = true;
                return false;
            }
            None => self.commits.answer_waiters(&Ok(())),
            Some(_) if !hopeless => {
                env.commit_wanted = true;
                return false;
            }
            Some(commit) => {
                let error = self.error_at(
                    ErrorKind::COMMIT,
                    self.commits.failure().during("the last commit failed"),
                    commit.offset(),
                );
                let error = error.with_consequence("the next owner repeats what was done since the commit before");
                self.handover.iter_mut().for_each(|handover| handover.set_commit_failure(error.clone()));
                env.source.report(error);
            }
        }
        self.commits.set_renewal_due(false);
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
            env.report(self.error(ErrorKind::ABANDONED, why), format!("cancelled {}{then}", jobs.join(", ")));
        }
    }

    /// The partition may have another owner already. Jobs are cancelled at once. Idle consumers
    /// get their `revoked` hook, and nobody waits for it.
    pub(crate) fn lose(mut self, loss: Loss, within: Duration, env: &mut Env) {
        self.coordinator().revoke();
        self.abandon_jobs(if loss == Loss::Topic { DELETED } else { "the assignment is lost" }, env);
        let hook = Hook::Revoked(Revocation { lost: true, deadline: after(env.instant(), within) });
        for lane in self.lanes.with_consumers() {
            let (job, slot) = (Arc::new(Job::new(&self.scope, lane, None)), self.lanes.take_slot(lane));
            env.work.push(Work::Start { job, task: Task::Hook(hook), slot, limit: Some(within) });
        }
        self.dismiss(env);
    }
}
