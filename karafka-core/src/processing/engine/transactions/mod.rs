//! Takes each transaction to its commit or its abort.
//!
//! A route's jobs share one transaction until its interval is over, or until none has more to do. While that one commits,
//! the jobs go on in the next. A partition is thus in two at most, and the later commits only after the earlier has. If a
//! job fails after it has sent something, its transaction aborts, and the other jobs in it run again and spend no attempt.
//!
//! A transaction knows its partitions only by their [parts](super::partition::txn_parts), which list jobs by lane and offsets.

mod sharing;
mod table;

use std::time::Duration;

pub(super) use sharing::SharingPolicy;
pub(super) use table::{CallRecord, OpenTransactions};
use table::{Stage, Takes, Txn};

use super::Engine;
use super::processor::PartitionProcessor;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::failure::Failure;
use crate::model::message::GroupMetadata;
use crate::model::protocol::{Action, RequestId};
use crate::model::time::after;
use crate::producer::{GroupCommit, Producer, Uncommitted};
use crate::routing::handler::{AssignmentId, Signal, TxnId};
use crate::telemetry::events::{ErrorEvent, ErrorKind};
use crate::telemetry::run_error::RunError;

/// How long a slow call may keep other partitions' work from being committed. After that, theirs runs again without it.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

/// How a transaction has ended.
#[derive(Clone)]
pub(super) enum TxnEnd {
    Committed,
    /// The engine has given it up.
    Aborted,
    Failed(Uncommitted),
}

/// What a partition must know of the others in a transaction, to tell whether a failure is its own.
#[derive(Clone, Copy, Default)]
pub(super) struct Company {
    /// It has had more than one partition at a time.
    pub(super) is_mixed: bool,
    /// The size of the longest metadata among its offsets, once those are chosen.
    pub(super) longest_metadata: usize,
}

impl TxnEnd {
    /// `None` unless it has failed by itself.
    pub(super) fn failure(&self) -> Option<Uncommitted> {
        match self {
            Self::Committed | Self::Aborted => None,
            Self::Failed(why) => Some(why.clone()),
        }
    }
}

impl Engine {
    pub(super) fn txn_begun(&mut self, id: TxnId, producer: Option<Producer>) {
        let now = self.env.instant();
        if let Some(txn) = self.env.transactions.change(id).filter(|txn| matches!(txn.stage, Stage::Beginning)) {
            let interval = self.env.routes[txn.route].sharing.interval();
            txn.stage =
                Stage::Open { producer, due: if txn.takes == Takes::Jobs { after(now, interval) } else { now } };
            txn.admit(now);
        }
    }

    /// Takes the steps that are due. It may leave partitions to be advanced, and must then be called again.
    pub(super) fn advance_transactions(&mut self) {
        loop {
            for id in self.env.transactions.take_active() {
                self.close_if_due(id);
                self.end_if_due(id);
            }
            if !self.env.transactions.has_changes() {
                return;
            }
        }
    }

    fn processors<'a>(
        &'a self,
        members: impl IntoIterator<Item = &'a AssignmentId>,
    ) -> impl Iterator<Item = &'a PartitionProcessor> {
        members.into_iter().filter_map(|id| self.partitions.get(id)).map(|entry| &entry.processor)
    }

    fn close_if_due(&mut self, id: TxnId) {
        let transactions = &self.env.transactions;
        let Some(txn) = transactions.all.get(&id) else { return };
        let Stage::Open { due, .. } = txn.stage else { return };
        // Waiting for the commit under way lets a trickle of jobs share the next.
        let is_idle = || {
            txn.calling().len() == 0
                && !transactions.is_committing_jobs(txn.route)
                && !self.processors(&txn.members).any(PartitionProcessor::has_call_to_make)
        };
        let is_next = || self.processors(&txn.members).all(|processor| processor.first_txn() == Some(id));
        if !((due <= self.env.instant() || is_idle()) && is_next()) {
            return;
        }
        // A long job of single messages goes on in the next transaction.
        let long = txn.calling().filter(|job| txn.members.len() > 1 && job.scope.route.handler.is_per_message());
        long.for_each(|job| job.signal(Signal::WrapUp));
        self.env.transactions.all.entry(id).and_modify(|txn| txn.stage = Stage::Closed { held_since: None });
    }

    fn end_if_due(&mut self, id: TxnId) {
        let now = self.env.instant();
        let Some(txn) = self.env.transactions.all.get_mut(&id) else { return };
        let (calls, members) = (txn.calling().len(), txn.members.len());
        match &mut txn.stage {
            Stage::Closed { .. } if calls == 0 => {
                // Both come from one counter, so no other request has this number.
                let request = RequestId(id.0);
                txn.stage = Stage::Identifying;
                self.env.actions.push_back(Action::Identify { request });
            }
            Stage::Closed { held_since } if calls < members => {
                let until = after(*held_since.get_or_insert(now), PATIENCE);
                if until <= now {
                    self.env.doom_transaction(id);
                    self.env.transactions.all.entry(id).and_modify(Txn::leave_calls_behind);
                }
            }
            Stage::Doomed { abort_by } => {
                if abort_by.is_some_and(|at| at <= now) {
                    txn.leave_calls_behind();
                }
                if txn.calling().len() == 0 {
                    (txn.stage, txn.commit) = (Stage::Aborting(None), None);
                }
                // A lone partition's job waits for the abort, which tells whether its failure counts.
                let (company, members) = (txn.company, txn.members.clone());
                let free = self.processors(&members).filter(|processor| processor.may_leave_txn(id, company));
                for member in free.map(PartitionProcessor::id).collect::<Vec<_>>() {
                    self.env.transactions.leave(id, member);
                    self.with(member, |processor, env| processor.txn_ended(id, &TxnEnd::Aborted, company, env));
                }
            }
            _ => {}
        }
    }

    /// The broker checks only that the member is of the current generation, not that it owns the partitions. So the
    /// offsets are chosen here, where both are known at the same moment.
    pub(super) fn identified(&mut self, request: RequestId, member: Result<GroupMetadata, KafkaError>) {
        let id = TxnId(request.0);
        let Some(txn) = self.env.transactions.all.get(&id).filter(|txn| matches!(txn.stage, Stage::Identifying)) else {
            return;
        };
        let offsets: Option<Vec<_>> =
            self.processors(&txn.members).map(|processor| Some((processor.id(), processor.txn_offset(id)?))).collect();
        let Some(offsets) = offsets else { return self.env.doom_transaction(id) };
        let mut commits = Vec::new();
        for (member, offset) in offsets {
            self.with(member, |processor, env| {
                commits.push((processor.partition().clone(), processor.offer(id, offset, env)))
            });
        }
        let Some(txn) = self.env.transactions.all.get_mut(&id) else { return };
        txn.company.longest_metadata = commits.iter().map(|(_, commit)| commit.metadata().len()).max().unwrap_or(0);
        let task = txn.commit.take();
        txn.stage = match member {
            Ok(member) => {
                if let Some(task) = task {
                    let _ = task.send(GroupCommit { member, commits });
                }
                Stage::Committing
            }
            Err(error) => Stage::Aborting(Some(error)),
        };
    }

    pub(super) fn txn_ended(&mut self, id: TxnId, result: Result<Result<(), Uncommitted>, Failure>) {
        let Some(mut txn) = self.env.transactions.remove(id) else { return };
        let end = match (result, &txn.stage) {
            (Err(panic), _) => {
                if txn.is_for_jobs {
                    let error = ErrorEvent::new(ErrorKind::EXTENSION, format!("the route's transactions {panic}"));
                    self.env.fail(RunError::Fatal(error));
                }
                TxnEnd::Failed(Uncommitted::Unknown(KafkaError::new(ErrorCode::FAILED, panic.to_string())))
            }
            (Ok(_), Stage::Aborting(Some(cause))) => TxnEnd::Failed(Uncommitted::Aborted(cause.clone())),
            (Ok(Err(why)), _) => TxnEnd::Failed(why),
            (Ok(Ok(())), Stage::Committing) => TxnEnd::Committed,
            (Ok(Ok(())), _) => TxnEnd::Aborted,
        };
        if let Some(why) = end.failure() {
            if txn.takes == Takes::Jobs && txn.company.is_mixed && matches!(txn.stage, Stage::Committing) {
                self.env.routes[txn.route].sharing.lost(txn.opened, self.env.now.instant());
            }
            txn.take_waiting().for_each(|reply| _ = reply.send(Err(why.clone())));
        }
        for member in txn.members {
            self.with(member, |processor, env| processor.txn_ended(id, &end, txn.company, env));
        }
    }
}
