//! The transactions that have not ended, and who is in each.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use litemap::LiteMap;
use tokio::sync::oneshot;

use super::{Company, PATIENCE};
use crate::model::error::KafkaError;
use crate::model::time::{after, earliest};
use crate::processing::engine::env::{Env, Work};
use crate::processing::transactions::{Purpose, TxnTask};
use crate::producer::{GroupCommit, Inlet, Producer};
use crate::routing::handler::{AssignmentId, Job, Scope, Signal, TxnId, TxnReply};

/// What else a transaction takes from its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Takes {
    Nothing,
    /// Further jobs, until its interval is over.
    Jobs,
    /// Other partitions' offsets, until it has begun. It has no jobs, so no handler can hold it up or abort it.
    Offsets,
}

pub(super) enum Stage {
    Beginning,
    Open {
        producer: Option<Producer>,
        due: Instant,
    },
    /// It takes no more, and waits for its calls. Since `held_since`, a partition without a call has waited too.
    Closed {
        held_since: Option<Instant>,
    },
    Identifying,
    Committing,
    /// It aborts once its calls have returned, since that fails their sends. If other partitions' records keep readers
    /// waiting meanwhile, it aborts by this time anyway.
    Doomed {
        abort_by: Option<Instant>,
    },
    /// With the error that its partitions are to get, if any.
    Aborting(Option<KafkaError>),
}

enum Call {
    Waiting(TxnReply),
    Running { inlet: Arc<Inlet>, since: Instant },
}

/// What a job's call did in its transaction.
#[derive(Clone, Copy, Default)]
pub(crate) struct CallRecord {
    pub(crate) has_sent: bool,
    pub(crate) took: Duration,
    /// For how long other partitions have been waiting for the transaction's calls.
    pub(crate) held_others: Duration,
    pub(in crate::processing::engine) company: Company,
}

pub(super) struct Txn {
    pub(super) route: usize,
    pub(super) takes: Takes,
    pub(super) is_for_jobs: bool,
    pub(super) stage: Stage,
    pub(super) opened: Instant,
    pub(super) members: BTreeSet<AssignmentId>,
    pub(super) company: Company,
    calls: Vec<(Arc<Job>, Call)>,
    pub(super) commit: Option<oneshot::Sender<GroupCommit>>,
    /// Dropping it cancels the task.
    _task: oneshot::Sender<()>,
}

impl Txn {
    /// The jobs whose handlers have not returned.
    pub(super) fn calling(&self) -> impl ExactSizeIterator<Item = &Arc<Job>> {
        self.calls.iter().map(|(job, _)| job)
    }

    /// Gives the producer to the jobs that wait for it.
    pub(super) fn admit(&mut self, now: Instant) {
        let Stage::Open { producer: Some(producer), .. } = &self.stage else { return };
        for (_, call) in self.calls.iter_mut().filter(|(_, call)| matches!(call, Call::Waiting(_))) {
            let (inlet, producer) = Inlet::to(producer);
            if let Call::Waiting(reply) = std::mem::replace(call, Call::Running { inlet, since: now }) {
                let _ = reply.send(Ok(producer));
            }
        }
    }

    /// Ends the calls' part in the transaction, though they go on.
    pub(super) fn leave_calls_behind(&mut self) {
        for (job, call) in self.calls.drain(..) {
            job.signal(Signal::LeftBehind);
            if let Call::Running { inlet, .. } = call {
                inlet.close();
            }
        }
    }

    pub(super) fn take_waiting(&mut self) -> impl Iterator<Item = TxnReply> {
        let waiting = self.calls.extract_if(.., |(_, call)| matches!(call, Call::Waiting(_)));
        waiting.filter_map(|(_, call)| if let Call::Waiting(reply) = call { Some(reply) } else { None })
    }
}

#[derive(Default)]
pub(crate) struct OpenTransactions {
    pub(super) all: LiteMap<TxnId, Txn>,
    /// Those that take jobs, or did. Anything that their partitions do may let them go on.
    of_jobs: BTreeSet<TxnId>,
    /// By route, the latest of each kind that takes others.
    latest: LiteMap<(usize, Takes), TxnId>,
    changed: BTreeSet<TxnId>,
}

impl OpenTransactions {
    pub(super) fn change(&mut self, id: TxnId) -> Option<&mut Txn> {
        self.changed.insert(id);
        self.all.get_mut(&id)
    }

    pub(super) fn remove(&mut self, id: TxnId) -> Option<Txn> {
        self.of_jobs.remove(&id);
        self.all.remove(&id)
    }

    /// Those that may have a step to take.
    pub(super) fn take_active(&mut self) -> impl Iterator<Item = TxnId> + use<> {
        let mut active = std::mem::take(&mut self.changed);
        active.extend(&self.of_jobs);
        active.into_iter()
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    pub(super) fn is_committing_jobs(&self, route: usize) -> bool {
        let mut all = self.of_jobs.iter().map(|id| &self.all[id]);
        all.any(|txn| txn.route == route && matches!(txn.stage, Stage::Identifying | Stage::Committing))
    }

    /// A transaction whose interval is over may still wait for an earlier one.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        earliest(self.of_jobs.iter().map(|id| match self.all[id].stage {
            Stage::Open { due, .. } => Some(due).filter(|due| *due > now),
            Stage::Closed { held_since } => held_since.map(|since| after(since, PATIENCE)),
            Stage::Doomed { abort_by } => abort_by,
            _ => None,
        }))
    }

    /// Whether its partitions may go on to further jobs before it has ended.
    pub(crate) fn allows_more_jobs(&self, id: TxnId) -> bool {
        let is_sound = |txn: &Txn| !matches!(txn.stage, Stage::Doomed { .. } | Stage::Aborting(_));
        self.all.get(&id).is_some_and(|txn| txn.takes == Takes::Jobs && is_sound(txn))
    }

    /// Ends its interval now.
    pub(crate) fn hurry(&mut self, id: TxnId, now: Instant) {
        if let Some(Txn { stage: Stage::Open { due, .. }, .. }) = self.all.get_mut(&id) {
            *due = now.min(*due);
        }
    }

    /// Answers the job once the transaction has begun.
    pub(crate) fn begin_call(&mut self, id: TxnId, job: Arc<Job>, reply: TxnReply, now: Instant) {
        if let Some(txn) = self.change(id) {
            txn.calls.push((job, Call::Waiting(reply)));
            txn.admit(now);
        }
    }

    /// Nothing more that the job sends gets into the transaction.
    pub(crate) fn end_call(&mut self, id: TxnId, job: &Job, now: Instant) -> CallRecord {
        let call = self.change(id).and_then(|txn| {
            let index = txn.calls.iter().position(|(other, _)| std::ptr::eq(&**other, job))?;
            let held_since = if let Stage::Closed { held_since } = txn.stage { held_since } else { None };
            Some((txn.calls.remove(index).1, txn.company, now - held_since.unwrap_or(now)))
        });
        match call {
            Some((Call::Running { inlet, since }, company, held_others)) => {
                CallRecord { has_sent: inlet.close(), took: now - since, held_others, company }
            }
            Some((Call::Waiting(_), ..)) | None => CallRecord::default(),
        }
    }

    /// Takes out a partition that has nothing in the transaction, or has [doomed](Env::doom_transaction) it.
    pub(crate) fn leave(&mut self, id: TxnId, member: AssignmentId) {
        let Some(txn) = self.change(id) else { return };
        txn.members.remove(&member);
        if txn.members.is_empty() && !matches!(txn.stage, Stage::Committing | Stage::Aborting(_)) {
            txn.stage = Stage::Doomed { abort_by: None };
        }
    }

    /// Like [`leave`](Self::leave), at a deadline: if no partition is left, its end is not waited for.
    pub(crate) fn abandon(&mut self, id: TxnId, member: AssignmentId) {
        self.leave(id, member);
        if self.all.get(&id).is_some_and(|txn| txn.members.is_empty()) {
            self.remove(id);
        }
    }
}

impl Env {
    /// Puts a partition in a transaction. If it `shares`, that is its route's open one for the purpose, if there is any.
    pub(in crate::processing::engine) fn join_transaction(
        &mut self,
        scope: &Scope,
        route: usize,
        purpose: Purpose,
        shares: bool,
    ) -> Option<TxnId> {
        let takes = match purpose {
            Purpose::Jobs if shares => Takes::Jobs,
            Purpose::Offsets if shares => Takes::Offsets,
            _ => Takes::Nothing,
        };
        let is_open = |txn: &Txn| matches!(txn.stage, Stage::Beginning | Stage::Open { .. });
        let latest = self.transactions.latest.get(&(route, takes)).copied();
        let id = match latest.filter(|id| takes != Takes::Nothing && self.transactions.all.get(id).is_some_and(is_open))
        {
            Some(open) => open,
            None => self.open_transaction(scope, route, takes, purpose)?,
        };
        let txn = self.transactions.change(id)?;
        txn.members.insert(scope.id);
        txn.company.is_mixed |= txn.members.len() > 1;
        Some(id)
    }

    fn open_transaction(&mut self, scope: &Scope, route: usize, takes: Takes, purpose: Purpose) -> Option<TxnId> {
        let (id, transact) = (TxnId(self.ticket()), scope.transact.clone()?);
        let ((commit, to_commit), (_task, cancelled)) = (oneshot::channel(), oneshot::channel());
        let is_for_jobs = matches!(purpose, Purpose::Jobs);
        let task = TxnTask { id, transact, mailbox: scope.services.mailbox.clone(), purpose, commit: to_commit };
        self.work.push(Work::Transact { task, cancelled });
        let (stage, opened, (members, company, calls)) = (Stage::Beginning, self.instant(), Default::default());
        let txn =
            Txn { route, takes, is_for_jobs, stage, opened, members, company, calls, commit: Some(commit), _task };
        self.transactions.all.insert(id, txn);
        self.transactions.latest.insert((route, takes), id);
        self.transactions.of_jobs.extend((takes == Takes::Jobs).then_some(id));
        Some(id)
    }

    /// The transaction has records that must not be committed. It does nothing to one that is committing already.
    pub(in crate::processing::engine) fn doom_transaction(&mut self, id: TxnId) {
        let Some(txn) = self.transactions.change(id) else { return };
        if matches!(txn.stage, Stage::Committing | Stage::Doomed { .. } | Stage::Aborting(_)) {
            return;
        }
        txn.stage = Stage::Doomed { abort_by: txn.company.is_mixed.then(|| after(self.now.instant(), PATIENCE)) };
        txn.take_waiting().for_each(drop);
        txn.calling().for_each(|job| job.signal(Signal::Yield));
        if txn.company.is_mixed {
            self.routes[txn.route].sharing.lost(txn.opened, self.now.instant());
        }
    }
}
