//! A partition whose commits all travel in transactions, one at a time: each job's, each dead
//! letter's, and those that go alone. A plain commit beside them could land late and undo one.

use std::sync::Arc;
use std::time::Instant;

use super::Owned;
use super::position::{LogPosition, Move};
use crate::engine::committer::ROUTINE_REFUSALS;
use crate::engine::env::{Env, Work};
use crate::engine::lane::Running;
use crate::error::KafkaError;
use crate::events::{ErrorKind, PositionCause};
use crate::failure::Failure;
use crate::handler::{FailedStep, Job, JobOutcome, OffsetMetadata, Signal, TxnOwner};
use crate::message::{Commit, Offset};
use crate::producer::{Record, Uncommitted};
use crate::time::broker_backoff;

pub(super) const UNSURE: &str = "the partition goes on from the group's commit, once that is decided";

/// A transaction without a handler.
struct Aside {
    ticket: u64,
    letter: Option<Offset>,
}

/// What the open transaction has been told to commit.
struct Sealed {
    commit: Commit,
    /// How many of its job's messages that makes done.
    count: usize,
    remark: Option<OffsetMetadata>,
}

/// A job's own seek, which waits until what the job had got through is committed. Otherwise the
/// abort would take those messages' records away, and the seek would pass them by.
#[derive(Clone, Copy)]
struct Detour {
    after: Offset,
    target: LogPosition,
}

#[derive(Default)]
pub(super) struct Transactions {
    aside: Option<Aside>,
    sealed: Option<Sealed>,
    /// Records may have been committed. Nothing happens until the group has said where it stands.
    unsure: bool,
    detour: Option<Detour>,
    /// When a commit that went alone and failed goes again, unless a job has carried it by then.
    retry_at: Option<Instant>,
    /// Transactions in a row that went alone and failed, or had an unknown outcome.
    failures: u32,
}

impl Transactions {
    pub(super) fn is_aside(&self) -> bool {
        self.aside.is_some()
    }

    pub(super) fn is_unsure(&self) -> bool {
        self.unsure
    }

    /// The highest offset that a job may have before a seek is carried out.
    pub(super) fn ceiling(&self) -> Option<Offset> {
        self.detour.map(|detour| detour.after)
    }
}

impl Owned {
    pub(in crate::engine) fn is_transactional(&self) -> bool {
        self.scope.transact.is_some()
    }

    /// Whether the group's commit may not be where the partition goes on from. Nothing runs until it is,
    /// since that commit is what settles an unknown outcome.
    pub(super) fn is_out_of_step(&self) -> bool {
        self.transactions.unsure || (self.is_transactional() && !self.scope.coordinator.is_marked())
    }

    fn is_between_transactions(&self) -> bool {
        self.is_transactional() && self.consuming() == self.crashes.pending() && self.transactions.aside.is_none()
    }

    pub(super) fn transaction_deadline(&self) -> Option<Instant> {
        self.transactions.retry_at.filter(|_| self.is_between_transactions())
    }

    /// A dead letter's transaction moves the commit past it, so it waits until all before it is done.
    pub(super) fn may_send_letter(&self, offset: Offset) -> bool {
        !self.is_transactional()
            || (self.is_between_transactions() && !self.is_out_of_step() && self.ledger.done_until() == offset)
    }

    pub(super) fn transact_aside(&mut self, ticket: u64, letter: Option<(Offset, Record)>, env: &mut Env) {
        let (offset, letter) = letter.unzip();
        self.transactions.aside = Some(Aside { ticket, letter: offset });
        env.work.push(Work::StandaloneTxn { scope: Arc::clone(&self.scope), ticket, letter });
    }

    /// The partition goes on from a known place, whatever was committed before.
    pub(super) fn transactions_moved(&mut self, cause: PositionCause) {
        self.transactions.unsure = false;
        self.transactions.detour.take_if(|_| cause != PositionCause::Commit);
    }

    /// The last message that a job has got through, if an abort would undo that.
    pub(super) fn at_stake(&self, job: &Job) -> Option<Offset> {
        let (offsets, count, _) = self.got_through(job).filter(|_| self.is_transactional())?;
        offsets[..count].last().copied()
    }

    pub(super) fn seek_after(&mut self, after: Offset, target: LogPosition) {
        self.transactions.detour = Some(Detour { after, target });
    }

    /// Resolves an unknown outcome, carries out a job's seek, and commits what can't wait.
    pub(super) fn advance_transactions(&mut self, env: &mut Env) {
        if !self.is_between_transactions() {
            return;
        }
        let now = env.instant();
        if self.moving.is_none() && !self.has_left() {
            let done_until = self.done_until();
            if self.transactions.unsure {
                let wait = broker_backoff(self.transactions.failures);
                self.moving = self.leaving.is_none().then(|| Move::start(now + wait));
            } else if let Some(detour) = self.transactions.detour.take_if(|detour| detour.after < done_until) {
                self.seek_for_user(detour.target, env);
            }
        }
        if self.positioned && !self.scope.coordinator.is_marked() && self.uncommitted(env).is_none() {
            self.scope.coordinator.mark(self.done_until());
        }
        let retries = self.transactions.retry_at.take_if(|at| *at <= now).is_some();
        let is_awaited = self.commits.is_renewal_due() || self.crashes.awaits_commit();
        if retries || is_awaited || !self.scope.coordinator.is_marked() || self.leaving.is_some() {
            self.commit_alone(env);
        }
    }

    /// Commits what no job carries: a start, a seek, skipped messages, a renewal.
    pub(super) fn commit_alone(&mut self, env: &mut Env) {
        if self.is_between_transactions() && self.transactions.retry_at.is_none() && self.due_commit(env).is_some() {
            self.transact_aside(env.ticket(), None, env);
        }
    }

    /// What a transaction that has sent its records should commit. `None` aborts it.
    pub(in crate::engine) fn seal(&mut self, what: &TxnOwner, env: &Env) -> Option<Commit> {
        let (done_until, count, remark) = match what {
            TxnOwner::Job(job) => {
                let (last, count, remark) = self.extent(job, env)?;
                (self.ledger.done_until_after(last), count, remark)
            }
            TxnOwner::Standalone(ticket) => {
                match self.transactions.aside.as_ref().filter(|at| at.ticket == *ticket)?.letter {
                    // A seek or an operator may have dealt with the message since.
                    Some(offset) if !self.awaits_letter(offset, *ticket) => return None,
                    Some(offset) => (self.ledger.done_until_after(offset), 0, None),
                    None => (self.done_until(), 0, None),
                }
            }
        };
        let commit = self.commit_at(done_until, remark.as_ref(), env);
        self.crashes.commit_sent();
        self.commits.outdated = false;
        self.transactions.sealed = Some(Sealed { commit: commit.clone(), count, remark });
        Some(commit)
    }

    /// A running job's messages, how many of them it has handled or marked, and its text.
    fn got_through(&self, job: &Job) -> Option<(&[Offset], usize, Option<OffsetMetadata>)> {
        let running = self.lanes.get(job.lane.index())?.running.as_ref();
        let offsets = &running.filter(|running| std::ptr::eq(&*running.job, job) && job.is_current())?.offsets;
        let (handled, marks, remark) = job.progress();
        let count = marks.filter_map(|mark| Some(offsets.binary_search(&mark).ok()? + 1)).fold(handled, usize::max);
        Some((offsets, count, remark))
    }

    /// Where a batch stood when it failed. What it had marked runs again alone, or one that always
    /// runs out of time would never get anywhere.
    pub(super) fn first_unmarked(&self, ended: &Running) -> Option<Offset> {
        let last_mark = ended.job.progress().1.max().filter(|_| self.is_transactional())?;
        ended.offsets.iter().copied().find(|offset| *offset > last_mark)
    }

    /// The last message that a job's success makes done, and how many that is.
    fn extent(&mut self, job: &Job, env: &Env) -> Option<(Offset, usize, Option<OffsetMetadata>)> {
        let (offsets, count, remark) = self.got_through(job)?;
        let (first, last) = (*offsets.first()?, *offsets[..count].last()?);
        // A call that broke off may have sent records for messages that it didn't mark.
        let marked_its_message = self.scope.route.handler.is_per_message() && count > job.handled();
        if count < offsets.len() && job.has(Signal::OwnMarksOnly) && !marked_its_message {
            self.troubles.entry(first, job.lane, env.instant()).narrowed_to = Some(count);
            return None;
        }
        Some((last, count, remark))
    }

    /// Takes in the end of a job's transaction. Only one that is committed makes messages done.
    pub(super) fn job_transacted(&mut self, ended: &mut Running, outcome: &JobOutcome, env: &mut Env) {
        let (job, result) = (Arc::clone(&ended.job), &outcome.result);
        // A job that was recalled before it began may end during a transaction that isn't its own.
        if let Some(Sealed { commit, count, remark }) =
            self.transactions.sealed.take_if(|_| self.transactions.aside.is_none())
        {
            let cause =
                |failure: &Failure| failure.error().downcast_ref().cloned().unwrap_or_else(|| self.commits.failure());
            let answer = result.as_ref().copied().map_err(cause);
            self.transaction_answered(commit, answer, env);
            if result.is_ok() {
                if job.is_current() {
                    self.adopt(remark);
                    self.count_as_handled(job.lane, &ended.offsets[..count], 0, env);
                    ended.done = count;
                }
                return;
            }
            if outcome.failed_step != (FailedStep::Transaction { aborted: true }) {
                self.doubt(job.is_current());
            }
        }
        // An instance would count the messages that come again twice. One that was only made has seen none.
        if job.producer.get().is_some() && (result.is_err() || job.handled() > 0 || job.has(Signal::OwnMarksOnly)) {
            self.lanes[job.lane.index()].seat.iter().for_each(|seat| seat.invalidate());
        }
        // A job that takes longer than a transaction may would never get through.
        if outcome.overdue && job.is_current() && result.is_err() && ended.offsets.len() > 1 {
            let fewer = match self.scope.route.handler.is_per_message() {
                true if !outcome.transaction_failed() => return,
                true => job.handled().saturating_sub(1).max(1),
                false => ended.offsets.len() / 2,
            };
            self.troubles.entry(ended.offsets[0], job.lane, env.instant()).narrowed_to = Some(fewer);
        }
    }

    fn transaction_answered(&mut self, commit: Commit, result: Result<(), KafkaError>, env: &mut Env) {
        if result.is_ok() {
            (self.transactions.failures, self.transactions.retry_at) = (0, None);
            if !self.commits.outdated {
                self.scope.coordinator.mark(commit.offset());
            }
        }
        self.commit_answered(commit, result, env);
    }

    pub(in crate::engine) fn transacted_aside(&mut self, ticket: u64, result: Result<(), Uncommitted>, env: &mut Env) {
        let Some(Aside { letter, .. }) = self.transactions.aside.take_if(|aside| aside.ticket == ticket) else {
            return;
        };
        let unknown = matches!(result, Err(Uncommitted::Unknown(_)));
        let (result, sealed) = (result.map_err(KafkaError::from), self.transactions.sealed.take());
        match (sealed, &result) {
            (Some(sealed), _) => self.transaction_answered(sealed.commit, result.clone(), env),
            (None, Err(error)) if letter.is_none() => {
                self.commits.error = Some(error.clone());
                self.crashes.commit_answered(false);
            }
            (None, _) => {}
        }
        if unknown {
            self.doubt(letter.is_some_and(|offset| self.awaits_letter(offset, ticket)));
        }
        match (letter, result) {
            (Some(offset), result) => self.letter_sent(offset, ticket, result, env),
            (None, Ok(())) => {}
            (None, Err(error)) => {
                self.transactions.retry_at = Some(env.instant() + broker_backoff(self.transactions.failures));
                self.transactions.failures = self.transactions.failures.saturating_add(1);
                if !error.code().questions_ownership() || self.transactions.failures > ROUTINE_REFUSALS {
                    env.source.report(self.error(ErrorKind::COMMIT, error).with_consequence("it is tried again"));
                }
            }
        }
    }

    fn awaits_letter(&self, offset: Offset, ticket: u64) -> bool {
        self.troubles.get(offset).and_then(|trouble| trouble.letter.as_ref()?.ticket) == Some(ticket)
    }

    /// A transaction's outcome is unknown. Committing an offset again does no harm, so that needs
    /// resolving only if its records `would_repeat`.
    fn doubt(&mut self, would_repeat: bool) {
        self.commits.in_doubt = true;
        if would_repeat {
            self.transactions.unsure = true;
            self.transactions.failures = self.transactions.failures.saturating_add(1);
        }
    }
}
