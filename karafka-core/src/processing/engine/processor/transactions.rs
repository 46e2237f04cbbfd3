//! Tells each transaction which offset to commit, and takes in how it ended.

use std::sync::Arc;
use std::time::Instant;

use super::PartitionProcessor;
use super::seeks::find_start;
use crate::model::commit_metadata::Draft;
use crate::model::error::KafkaError;
use crate::model::failure::Failure;
use crate::model::message::{Commit, Offset};
use crate::processing::engine::committer::ROUTINE_REFUSALS;
use crate::processing::engine::env::{Env, Work};
use crate::processing::engine::partition::commit_mode::{CommitMode, StandaloneTxn, Transactions, TxnOffset};
use crate::processing::engine::partition::{handover::Stage, lanes::RunningJob};
use crate::producer::{Record, Uncommitted};
use crate::routing::handler::{FailedStep, Job, JobOutcome, OffsetMetadata, Signal, TxnOwner};
use crate::telemetry::events::ErrorKind;

impl PartitionProcessor {
    pub(crate) fn is_transactional(&self) -> bool {
        self.mode.transactions().is_some()
    }

    /// Runs `change` if the partition is transactional.
    fn transactions<T>(&mut self, change: impl FnOnce(&mut Transactions) -> T) -> Option<T> {
        if let CommitMode::Transactional(transactions) = &mut self.mode { Some(change(transactions)) } else { None }
    }

    /// Whether the group's commit may differ from the partition's position. Nothing runs until the
    /// two agree, since the group's commit is what settles an unknown outcome.
    pub(super) fn is_out_of_step(&self) -> bool {
        self.is_transactional() && (self.mode.has_unknown_outcome() || !self.coordinator().is_marked())
    }

    fn is_between_transactions(&self) -> bool {
        self.is_transactional()
            && self.coordinator().running_jobs() == self.crashes.pending()
            && !self.mode.has_standalone_txn()
    }

    /// What planning jobs and advancing a handover can change, and a standalone transaction depends on.
    pub(super) fn transaction_triggers(&self) -> Option<(Offset, Option<Stage>, bool)> {
        self.is_transactional().then(|| (self.done_until(), self.stage(), self.crashes.awaits_commit()))
    }

    pub(super) fn transaction_deadline(&self) -> Option<Instant> {
        self.mode.transactions()?.retry_at().filter(|_| self.is_between_transactions())
    }

    /// A dead letter's transaction commits past its message, so it waits until all earlier ones are done.
    pub(super) fn may_send_dead_letter(&self, offset: Offset) -> bool {
        !self.is_transactional()
            || (self.is_between_transactions() && !self.is_out_of_step() && self.ledger.done_until() == offset)
    }

    pub(super) fn begin_standalone(&mut self, ticket: u64, dead_letter: Option<(Offset, Record)>, env: &mut Env) {
        let (dead_letter, record) = dead_letter.unzip();
        self.transactions(|transactions| transactions.set_standalone(Some(StandaloneTxn { ticket, dead_letter })));
        env.work.push(Work::StandaloneTxn { scope: Arc::clone(&self.scope), ticket, dead_letter: record });
    }

    /// Settles an unknown outcome, carries out a deferred seek, and commits what can't wait for a job.
    pub(super) fn advance_transactions(&mut self, env: &mut Env) {
        if !self.is_between_transactions() {
            return;
        }
        let (now, done_until, may_move) =
            (env.instant(), self.done_until(), !self.position.is_moving() && !self.has_left());
        if may_move && self.mode.has_unknown_outcome() {
            let wait = self.mode.transactions().map(Transactions::backoff).filter(|_| self.handover.is_none());
            wait.into_iter().for_each(|wait| self.position.begin(find_start(&self.scope.route, false, now + wait)));
        } else if may_move
            && let Some(Some(target)) = self.transactions(|transactions| transactions.take_due_seek(done_until))
        {
            self.seek_for_user(target, env);
        }
        if self.position.is_known() && !self.coordinator().is_marked() && self.uncommitted(env).is_none() {
            self.coordinator().mark(self.done_until());
        }
        let retries = self.transactions(|transactions| transactions.take_due_retry(now)) == Some(true);
        let is_awaited = self.commits.is_renewal_due() || self.crashes.awaits_commit() || self.handover.is_some();
        if retries || is_awaited || !self.coordinator().is_marked() {
            self.commit_standalone(env);
        }
    }

    /// Commits what no job carries: a start, a seek, skipped messages or a renewal.
    pub(super) fn commit_standalone(&mut self, env: &mut Env) {
        if self.is_between_transactions() && self.transaction_deadline().is_none() && self.due_commit(env).is_some() {
            self.begin_standalone(env.ticket(), None, env);
        }
    }

    /// The offset for a transaction that has sent its records. `None` aborts the transaction.
    pub(crate) fn txn_offset(&mut self, owner: &TxnOwner, env: &Env) -> Option<Commit> {
        let (offset, count, metadata) = match owner {
            TxnOwner::Job(job) => self.job_txn_offset(job, env)?,
            TxnOwner::Standalone(ticket) => match self.mode.transactions()?.standalone(*ticket)?.dead_letter {
                // A seek or an operator may have dealt with the message since.
                Some(offset) if !self.retries.awaits_dead_letter(offset, *ticket) => return None,
                Some(offset) => (self.ledger.done_until_after(offset), 0, None),
                None => (self.done_until(), 0, None),
            },
        };
        let text = metadata.as_ref().map_or_else(|| self.scope.text.lock().clone(), |metadata| metadata.text.clone());
        let (notes, room) = (self.metadata.notes(self.crashes.record()), env.routes[self.route].metadata_room);
        let commit =
            Draft::new(self.partition(), offset, &notes, &text, room).plain().with_leader_epoch(self.cursor.epoch());
        self.crashes.commit_sent();
        self.commits.sent_in_transaction();
        self.transactions(|transactions| transactions.offer(TxnOffset { commit: commit.clone(), count, metadata }));
        Some(commit)
    }

    fn job_txn_offset(&mut self, job: &Job, env: &Env) -> Option<(Offset, usize, Option<OffsetMetadata>)> {
        let (offsets, count, metadata) = self.progress_of(job)?;
        let (first, last) = (*offsets.first()?, *offsets[..count].last()?);
        // A call that broke off may have sent records for messages that it didn't mark. So abort,
        // and run the marked messages again on their own.
        let marked_its_message = self.scope.route.handler.is_per_message() && count > job.handled();
        if count < offsets.len() && job.has(Signal::OwnMarksOnly) && !marked_its_message {
            self.retries.narrow(first, job.lane, count, env.instant());
            return None;
        }
        Some((self.ledger.done_until_after(last), count, metadata))
    }

    /// A running job's offsets, how many of them it has handled or marked, and its offset metadata.
    fn progress_of(&self, job: &Job) -> Option<(&[Offset], usize, Option<OffsetMetadata>)> {
        let offsets = self.lanes.find(job).filter(|_| job.is_current())?.offsets();
        let (handled, marks, metadata) = job.progress();
        let count = marks.filter_map(|mark| Some(offsets.binary_search(&mark).ok()? + 1)).fold(handled, usize::max);
        Some((offsets, count, metadata))
    }

    /// The last message that a job has handled or marked, if an abort would undo that.
    pub(super) fn last_uncommitted(&self, job: &Job) -> Option<Offset> {
        let (offsets, count, _) = self.progress_of(job).filter(|_| self.is_transactional())?;
        offsets[..count].last().copied()
    }

    /// Where a transactional batch stood when it failed. The messages that it had marked run again
    /// on their own, or a batch that always times out would never make progress.
    pub(super) fn first_after_marks(&self, ended: &RunningJob) -> Option<Offset> {
        let last_mark = ended.job.progress().1.max().filter(|_| self.is_transactional())?;
        ended.offsets().iter().copied().find(|offset| *offset > last_mark)
    }

    /// Only a transaction that has committed makes its job's messages done.
    pub(super) fn job_transaction_ended(&mut self, ended: &mut RunningJob, outcome: &JobOutcome, env: &mut Env) {
        let Some(offered) = self.transactions(Transactions::take_offered) else { return };
        let (job, failed) = (Arc::clone(&ended.job), outcome.result.is_err());
        if let Some(TxnOffset { commit, count, metadata }) = offered {
            let cause =
                |failure: &Failure| failure.error().downcast_ref().cloned().unwrap_or_else(|| self.commits.failure());
            self.txn_commit_answered(commit, outcome.result.as_ref().copied().map_err(cause), env);
            if !failed {
                if job.is_current() {
                    self.metadata.adopt(metadata, &self.scope);
                    self.count_as_handled(job.lane, ended.finish(count), env);
                }
                return;
            }
            if outcome.failed_step != (FailedStep::Transaction { aborted: true }) {
                self.outcome_unknown(job.is_current());
            }
        }
        // A consumer that saw the aborted messages would count them twice when they come again.
        if job.producer.get().is_some() && (failed || job.handled() > 0 || job.has(Signal::OwnMarksOnly)) {
            self.lanes.invalidate_consumer(job.lane);
        }
        // A job that outlasts the transaction timeout would never get through, so the next is smaller.
        if outcome.overdue && failed && job.is_current() && ended.offsets().len() > 1 {
            let fewer = match self.scope.route.handler.is_per_message() {
                true if !outcome.transaction_failed() => return,
                true => job.handled().saturating_sub(1).max(1),
                false => ended.offsets().len() / 2,
            };
            self.retries.narrow(ended.offsets()[0], job.lane, fewer, env.instant());
        }
    }

    fn txn_commit_answered(&mut self, commit: Commit, result: Result<(), KafkaError>, env: &mut Env) {
        if result.is_ok() {
            self.transactions(Transactions::committed);
            if !self.commits.is_outdated() {
                self.coordinator().mark(commit.offset());
            }
        }
        self.commit_answered(commit, result, env);
    }

    pub(crate) fn standalone_txn_ended(&mut self, ticket: u64, result: Result<(), Uncommitted>, env: &mut Env) {
        let Some(Some(StandaloneTxn { dead_letter, .. })) =
            self.transactions(|transactions| transactions.standalone(ticket))
        else {
            return;
        };
        self.transactions(|transactions| transactions.set_standalone(None));
        let (is_unknown, result) = (matches!(result, Err(Uncommitted::Unknown(_))), result.map_err(KafkaError::from));
        match (self.transactions(Transactions::take_offered).flatten(), &result) {
            (Some(offered), _) => self.txn_commit_answered(offered.commit, result.clone(), env),
            (None, Err(error)) if dead_letter.is_none() => {
                self.commits.set_error(error.clone());
                self.crashes.commit_answered(false);
            }
            (None, _) => {}
        }
        if is_unknown {
            self.outcome_unknown(dead_letter.is_some_and(|offset| self.retries.awaits_dead_letter(offset, ticket)));
        }
        if let Some(offset) = dead_letter {
            self.dead_letter_answered(offset, ticket, result, env);
        } else if let Err(error) = result {
            let failures = self.transactions(|transactions| transactions.standalone_failed(env.instant()));
            if !error.code().means_ownership_in_doubt() || failures > Some(ROUTINE_REFUSALS) {
                env.report(self.error(ErrorKind::COMMIT, error), "it is tried again");
            }
        }
    }

    /// Committing an offset twice is harmless, so an unknown outcome needs settling only if records `would_repeat`.
    fn outcome_unknown(&mut self, would_repeat: bool) {
        self.commits.set_in_doubt();
        if would_repeat {
            self.transactions(Transactions::set_unknown_outcome);
        }
    }
}
