//! What a partition has in transactions that have not ended.
//!
//! A message that a job has handled stays lent in the ledger until its transaction commits. So all that asks the ledger what
//! is done gets the truth, and only a transaction's own offset looks further.

use std::sync::Arc;

use crate::model::message::{Commit, LaneId, Offset};
use crate::routing::handler::{Generation, Job, JobOutcome, OffsetMetadata, TxnId};

/// The messages that one job has handled.
pub(crate) struct Handled {
    pub(crate) lane: LaneId,
    pub(crate) generation: Generation,
    /// Never empty.
    pub(crate) offsets: Vec<Offset>,
    pub(crate) metadata: Option<OffsetMetadata>,
}

/// A job whose handler has returned. It keeps its lane until its transaction ends, or another job needs the lane.
pub(crate) struct Returned {
    pub(crate) job: Arc<Job>,
    pub(crate) outcome: JobOutcome,
    /// `None` if it has sent records and has nothing to commit them with, so that the transaction must abort.
    pub(crate) handled: Option<Handled>,
}

#[derive(Default)]
pub(crate) struct JobsPart {
    /// Of the jobs that have left their lanes, in order.
    pub(crate) handled: Vec<Handled>,
    pub(crate) calling: Option<Arc<Job>>,
    pub(crate) returned: Option<Returned>,
}

impl JobsPart {
    pub(crate) fn all_handled(&self) -> impl DoubleEndedIterator<Item = &Handled> {
        self.handled.iter().chain(self.returned.as_ref().and_then(|returned| returned.handled.as_ref()))
    }
}

pub(crate) enum Content {
    Jobs(JobsPart),
    /// A dead letter, with the ticket of its send, and the offset after it.
    DeadLetter {
        offset: Offset,
        ticket: u64,
    },
    /// What no job carries: a start, a seek, skipped messages or a renewal.
    Offset,
}

pub(crate) struct Part {
    pub(crate) txn: TxnId,
    pub(crate) content: Content,
    /// What the transaction was told to commit.
    pub(crate) offered: Option<Commit>,
}

impl Part {
    pub(crate) fn jobs(&self) -> Option<&JobsPart> {
        if let Content::Jobs(jobs) = &self.content { Some(jobs) } else { None }
    }
}

#[derive(Default)]
pub(crate) struct TxnParts {
    /// In the order in which they must commit.
    parts: Vec<Part>,
    /// What was handled in transactions that didn't commit. It goes back to the scheduler once no job runs.
    undone: Vec<Handled>,
}

impl TxnParts {
    pub(crate) fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.undone.is_empty()
    }

    pub(crate) fn has_standalone(&self) -> bool {
        self.parts.iter().any(|part| part.jobs().is_none())
    }

    pub(crate) fn has_jobs(&self) -> bool {
        !self.is_empty() && !self.has_standalone()
    }

    pub(crate) fn has_undone(&self) -> bool {
        !self.undone.is_empty()
    }

    pub(crate) fn txns(&self) -> impl Iterator<Item = TxnId> {
        self.parts.iter().map(|part| part.txn)
    }

    pub(crate) fn get(&self, txn: TxnId) -> Option<&Part> {
        self.parts.iter().find(|part| part.txn == txn)
    }

    pub(crate) fn add(&mut self, txn: TxnId, content: Content) {
        if self.get(txn).is_none() {
            self.parts.push(Part { txn, content, offered: None });
        }
    }

    pub(crate) fn set_offered(&mut self, txn: TxnId, commit: &Commit) {
        self.parts.iter_mut().filter(|part| part.txn == txn).for_each(|part| part.offered = Some(commit.clone()));
    }

    pub(crate) fn take(&mut self, txn: TxnId) -> Option<Part> {
        self.parts.extract_if(.., |part| part.txn == txn).next()
    }

    /// The part that the latest job is in.
    pub(crate) fn latest(&self) -> Option<(TxnId, &JobsPart)> {
        self.parts.last().and_then(|part| Some((part.txn, part.jobs()?)))
    }

    pub(crate) fn latest_mut(&mut self) -> Option<&mut JobsPart> {
        if let Content::Jobs(jobs) = &mut self.parts.last_mut()?.content { Some(jobs) } else { None }
    }

    /// What jobs have handled and no transaction has committed.
    pub(crate) fn uncommitted(&self) -> impl Iterator<Item = &Handled> {
        self.parts.iter().filter_map(Part::jobs).flat_map(JobsPart::all_handled).chain(&self.undone)
    }

    pub(crate) fn undo(&mut self, handled: Vec<Handled>) {
        self.undone.extend(handled);
    }

    pub(crate) fn take_undone(&mut self) -> Vec<Handled> {
        std::mem::take(&mut self.undone)
    }
}
