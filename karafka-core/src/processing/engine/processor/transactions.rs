//! Tells each transaction which offset to commit, takes in how it ended, and commits what no job carries.

use std::time::Instant;

use super::PartitionProcessor;
use super::seeks::find_start;
use crate::model::commit_metadata::Draft;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Offset};
use crate::processing::engine::committer::ROUTINE_REFUSALS;
use crate::processing::engine::env::Env;
use crate::processing::engine::partition::commit_mode::Transactions;
use crate::processing::engine::partition::handover::Stage;
use crate::processing::engine::partition::txn_parts::{Content, JobsPart, Part, TxnParts};
use crate::processing::engine::transactions::{Company, TxnEnd};
use crate::processing::transactions::Purpose;
use crate::producer::{Record, Uncommitted};
use crate::routing::handler::TxnId;
use crate::telemetry::events::ErrorKind;

impl PartitionProcessor {
    pub(crate) fn is_transactional(&self) -> bool {
        self.mode.transactions().is_some()
    }

    /// Runs `change` if the partition is transactional.
    pub(super) fn transactions<T>(&mut self, change: impl FnOnce(&mut Transactions) -> T) -> Option<T> {
        self.mode.transactions_mut().map(change)
    }

    pub(super) fn txn_parts(&self) -> Option<&TxnParts> {
        self.mode.transactions().map(|transactions| &transactions.parts)
    }

    /// The transaction that must end before any other of the partition's commits.
    pub(crate) fn first_txn(&self) -> Option<TxnId> {
        self.txn_parts()?.txns().next()
    }

    /// Whether the group's commit may differ from the partition's position. Nothing runs until the
    /// two agree, since the group's commit is what settles an unknown outcome.
    pub(super) fn is_out_of_step(&self) -> bool {
        self.is_transactional() && (self.mode.has_unknown_outcome() || !self.coordinator().is_marked())
    }

    fn is_between_transactions(&self) -> bool {
        self.txn_parts().is_some_and(TxnParts::is_empty) && self.coordinator().running_jobs() == self.crashes.pending()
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

    pub(super) fn send_dead_letter_in_txn(&mut self, offset: Offset, ticket: u64, record: Record, env: &mut Env) {
        if let Some(txn) = env.join_transaction(&self.scope, self.route, Purpose::DeadLetter(record), false) {
            self.transactions(|transactions| transactions.parts.add(txn, Content::DeadLetter { offset, ticket }));
        }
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
            let shares = env.routes[self.route].sharing.allows(env.instant())
                && !self.mode.transactions().is_some_and(Transactions::has_failed);
            if let Some(txn) = env.join_transaction(&self.scope, self.route, Purpose::Offsets, shares) {
                self.transactions(|transactions| transactions.parts.add(txn, Content::Offset));
            }
        }
    }

    /// The offset for a transaction that has all its records. `None` aborts the transaction.
    pub(crate) fn txn_offset(&self, txn: TxnId) -> Option<Offset> {
        match self.txn_parts()?.get(txn)?.content {
            Content::Offset => Some(self.done_until()),
            // A seek or an operator may have dealt with the message since.
            Content::DeadLetter { offset, ticket } => {
                self.retries.awaits_dead_letter(offset, ticket).then(|| self.ledger.done_until_after(offset))
            }
            Content::Jobs(ref jobs) if jobs.all_handled().any(|it| it.generation != self.scope.generation()) => None,
            Content::Jobs(ref jobs) => {
                Some(self.ledger.done_until_after(*jobs.all_handled().next_back()?.offsets.last()?))
            }
        }
    }

    /// The commit of the [offset](Self::txn_offset), which the transaction is now sent.
    pub(crate) fn offer(&mut self, txn: TxnId, offset: Offset, env: &Env) -> Commit {
        let jobs = self.txn_parts().and_then(|parts| parts.get(txn)?.jobs());
        let metadata =
            jobs.into_iter().flat_map(JobsPart::all_handled).filter_map(|it| it.metadata.as_ref()).next_back();
        let text = metadata.map_or_else(|| self.scope.text.lock().clone(), |metadata| metadata.text.clone());
        let (notes, room) = (self.metadata.notes(self.crashes.record()), env.routes[self.route].metadata_room);
        let commit =
            Draft::new(self.partition(), offset, &notes, &text, room).plain().with_leader_epoch(self.cursor.epoch());
        self.crashes.commit_sent();
        self.commits.sent_in_transaction();
        self.transactions(|transactions| transactions.parts.set_offered(txn, &commit));
        commit
    }

    pub(crate) fn txn_ended(&mut self, txn: TxnId, end: &TxnEnd, company: Company, env: &mut Env) {
        let Some(Some(Part { content, offered, .. })) = self.transactions(|transactions| transactions.parts.take(txn))
        else {
            return;
        };
        let (failure, was_offered) = (end.failure(), offered.is_some());
        let result = match (end, &failure) {
            (TxnEnd::Committed, _) => Ok(()),
            (_, Some(why)) => Err(KafkaError::from(why.clone())),
            (_, None) => Err(KafkaError::new(ErrorCode::FAILED, "the transaction is aborted")),
        };
        match (offered, result.clone()) {
            // Only the longest metadata is sure to have been too large.
            (Some(commit), Err(error))
                if error.code() == ErrorCode::METADATA_TOO_LARGE
                    && commit.metadata().len() < company.longest_metadata =>
            {
                self.commits.reject(&commit, error, env.instant());
            }
            (Some(commit), result) => self.txn_commit_answered(commit, result, env),
            (None, _) => {}
        }
        let is_unknown = matches!(failure, Some(Uncommitted::Unknown(_)));
        match content {
            Content::Jobs(jobs) => {
                if is_unknown && was_offered {
                    self.outcome_unknown(self.has_current(&jobs));
                }
                self.txn_jobs_ended(txn, jobs, end, company, env);
            }
            Content::DeadLetter { offset, ticket } => {
                if is_unknown {
                    self.outcome_unknown(self.retries.awaits_dead_letter(offset, ticket));
                }
                self.dead_letter_answered(offset, ticket, result, env);
            }
            Content::Offset => {
                if is_unknown {
                    self.outcome_unknown(false);
                }
                result.err().into_iter().for_each(|error| self.standalone_failed(error, was_offered, env));
            }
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

    fn standalone_failed(&mut self, error: KafkaError, was_offered: bool, env: &Env) {
        if !was_offered {
            self.commits.set_error(error.clone());
            self.crashes.commit_answered(false);
        }
        let failures = self.transactions(|transactions| transactions.standalone_failed(env.instant()));
        if !error.code().means_ownership_in_doubt() || failures > Some(ROUTINE_REFUSALS) {
            env.report(self.error(ErrorKind::COMMIT, error), "it is tried again");
        }
    }

    /// Takes the partition's jobs out of their transactions, before they are cancelled. Returns the first offset that
    /// jobs had handled which have ended already.
    pub(super) fn withdraw_jobs(&mut self, env: &mut Env) -> Option<Offset> {
        let (txns, mut first) = (Vec::from_iter(self.txn_parts().filter(|parts| parts.has_jobs())?.txns()), None);
        for txn in txns {
            let Some(Some(Part { content: Content::Jobs(jobs), offered, .. })) =
                self.transactions(|transactions| transactions.parts.take(txn))
            else {
                continue;
            };
            let call = jobs.calling.as_ref().map(|job| env.transactions.end_call(txn, job, env.now.instant()));
            if call.is_some_and(|call| call.has_sent) || jobs.returned.is_some() || !jobs.handled.is_empty() {
                env.doom_transaction(txn);
            }
            env.transactions.abandon(txn, self.id());
            if let Some(commit) = offered {
                self.txn_commit_answered(commit, Err(self.commits.failure()), env);
                self.outcome_unknown(self.has_current(&jobs));
            }
            first = first.or(jobs.handled.first().map(|handled| handled.offsets[0]));
            let running = jobs.calling.iter().chain(jobs.returned.iter().map(|returned| &returned.job));
            running.filter(|job| job.producer.get().is_some()).for_each(|job| self.lanes.invalidate_consumer(job.lane));
            self.undo(jobs.handled);
        }
        first
    }

    /// The assignment is over.
    pub(super) fn abandon_transactions(&self, env: &mut Env) {
        self.txn_parts().into_iter().flat_map(TxnParts::txns).for_each(|txn| env.transactions.abandon(txn, self.id()));
    }

    fn has_current(&self, jobs: &JobsPart) -> bool {
        jobs.all_handled().any(|handled| handled.generation == self.scope.generation())
    }

    /// Committing an offset twice is harmless, so an unknown outcome needs settling only if records `would_repeat`.
    fn outcome_unknown(&mut self, would_repeat: bool) {
        self.commits.set_in_doubt();
        if would_repeat {
            self.transactions(Transactions::set_unknown_outcome);
        }
    }
}
