//! A partition whose commits all travel in transactions, one at a time: each job's, each dead
//! letter's, and those that go alone. A plain commit beside them could land late and undo one.

use std::sync::Arc;
use std::time::Instant;

use super::Owned;
use super::position::Move;
use crate::engine::env::{Env, Work, broker_backoff};
use crate::engine::lane::Running;
use crate::error::KafkaError;
use crate::events::ErrorKind;
use crate::extension::Uncommitted;
use crate::failure::Failure;
use crate::handler::{Flag, Job, Remark, Sealing};
use crate::message::{Commit, Offset};
use crate::producer::Record;
use crate::time::after;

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
    remark: Option<Remark>,
}

#[derive(Default)]
pub(super) struct Transactions {
    aside: Option<Aside>,
    sealed: Option<Sealed>,
    /// Records may have been committed. Nothing happens until the group has said where it stands.
    unsure: bool,
    /// When a commit goes alone, unless a job has carried it by then.
    alone_at: Option<Instant>,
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

    /// The partition goes on from a known place, whatever was committed before.
    pub(super) fn reassure(&mut self) {
        self.unsure = false;
    }
}

impl Owned {
    pub(super) fn is_transactional(&self) -> bool {
        self.scope.transact.is_some()
    }

    fn is_between_transactions(&self) -> bool {
        self.is_transactional() && self.consuming == 0 && self.transactions.aside.is_none()
    }

    pub(super) fn transaction_deadline(&self) -> Option<Instant> {
        self.transactions.alone_at.filter(|_| self.is_between_transactions())
    }

    /// A dead letter's transaction moves the commit past it, so it waits until all before it is done.
    pub(super) fn may_send_letter(&self, offset: Offset) -> bool {
        !self.is_transactional()
            || (self.is_between_transactions() && !self.transactions.unsure && self.ledger.done_until() == offset)
    }

    pub(super) fn transact_aside(&mut self, ticket: u64, letter: Option<(Offset, Record)>, env: &mut Env) {
        let (offset, letter) = letter.unzip();
        (self.transactions.aside, self.transactions.alone_at) = (Some(Aside { ticket, letter: offset }), None);
        env.work.push(Work::Transact { scope: Arc::clone(&self.scope), ticket, letter });
    }

    /// Resolves an unknown outcome, or commits what no job will: a start, a seek, skipped messages.
    pub(super) fn advance_transactions(&mut self, env: &mut Env) {
        if !self.is_between_transactions() {
            return;
        }
        let (now, failures) = (env.instant(), self.transactions.failures);
        if self.transactions.unsure && self.moving.is_none() && self.leaving.is_none() {
            self.moving = Some(Move::start(now + broker_backoff(failures)));
        }
        if self.has_left() || self.uncommitted(env).is_none() {
            return self.transactions.alone_at = None;
        }
        let urgent = failures == 0 && (self.is_anchoring() || self.leaving.is_some() || self.commits.outdated);
        if *self.transactions.alone_at.get_or_insert(after(now, env.settings.commit_interval)) <= now || urgent {
            self.transact_aside(env.ticket(), None, env);
        }
    }

    /// What a transaction that has sent its records should commit. `None` aborts it.
    pub(in crate::engine) fn seal(&mut self, what: &Sealing, env: &Env) -> Option<Commit> {
        let (done_until, count, remark) = match what {
            Sealing::Job(job) => {
                let (last, count, remark) = self.extent(job, env)?;
                (self.ledger.done_until_after(last), count, remark)
            }
            Sealing::Aside(ticket) => {
                match self.transactions.aside.as_ref().filter(|at| at.ticket == *ticket)?.letter {
                    // A seek or an operator may have dealt with the message since.
                    Some(offset) if !self.awaits_letter(offset, *ticket) => return None,
                    Some(offset) => (self.ledger.done_until_after(offset), 0, None),
                    None => (self.done_until(), 0, None),
                }
            }
        };
        let commit = self.commit_at(done_until, remark.as_ref());
        self.commits.outdated = false;
        self.transactions.sealed = Some(Sealed { commit: commit.clone(), count, remark });
        Some(commit)
    }

    /// The last message that a job's success makes done, and how many that is.
    fn extent(&mut self, job: &Arc<Job>, env: &Env) -> Option<(Offset, usize, Option<Remark>)> {
        let running = self.lanes.get(job.lane.index())?.running.as_ref();
        let offsets = &running.filter(|running| Arc::ptr_eq(&running.job, job) && job.is_current())?.offsets;
        let (handled, marks, remark) = job.progress();
        let count = marks.filter_map(|mark| Some(offsets.binary_search(&mark).ok()? + 1)).fold(handled, usize::max);
        let last = *offsets.get(count.checked_sub(1)?)?;
        // A call that broke off may have sent records for messages that it didn't mark.
        let marked_its_message = self.scope.route.handler.is_per_message() && count > handled;
        if count < offsets.len() && job.has(Flag::OwnMarksOnly) && !marked_its_message {
            self.troubles.entry(offsets[0], job.lane, env.instant()).narrowed_to = Some(count);
            return None;
        }
        Some((last, count, remark))
    }

    /// Takes in the end of a job's transaction. Only one that is committed makes messages done.
    pub(super) fn job_transacted(&mut self, ended: &mut Running, result: &Result<(), Failure>, env: &mut Env) {
        let job = Arc::clone(&ended.job);
        if let Some(Sealed { commit, count, remark }) = self.transactions.sealed.take() {
            let cause =
                |failure: &Failure| failure.error().downcast_ref().cloned().unwrap_or_else(|| self.commits.failure());
            let outcome = result.as_ref().copied().map_err(cause);
            self.commit_answered(commit, outcome, env);
            if result.is_ok() {
                self.transactions.failures = 0;
                if job.is_current() {
                    self.adopt(remark);
                    self.count_as_handled(job.lane, &ended.offsets[..count], 0, env);
                    ended.done = count;
                }
                return;
            }
            if !job.has(Flag::Aborted) {
                self.doubt(job.is_current());
            }
        }
        // An instance would count the messages that come again twice.
        if job.producer.get().is_some() {
            self.lanes[job.lane.index()].seat.iter().for_each(|seat| seat.spoil());
        }
        // A batch that takes longer than a transaction may would never get through.
        if job.has(Flag::Overdue) && job.is_current() && result.is_err() && ended.offsets.len() > 1 {
            self.troubles.entry(ended.offsets[0], job.lane, env.instant()).narrowed_to = Some(ended.offsets.len() / 2);
        }
    }

    pub(in crate::engine) fn transacted_aside(&mut self, ticket: u64, result: Result<(), Uncommitted>, env: &mut Env) {
        let Some(Aside { letter, .. }) = self.transactions.aside.take_if(|aside| aside.ticket == ticket) else {
            return;
        };
        let unknown = matches!(result, Err(Uncommitted::Unknown(_)));
        let (result, sealed) = (result.map_err(KafkaError::from), self.transactions.sealed.take());
        match (sealed, &result) {
            (Some(sealed), _) => self.commit_answered(sealed.commit, result.clone(), env),
            (None, Err(error)) if letter.is_none() => self.commits.error = Some(error.clone()),
            (None, _) => {}
        }
        if unknown {
            self.doubt(letter.is_some_and(|offset| self.awaits_letter(offset, ticket)));
        }
        match (letter, result) {
            (Some(offset), result) => self.letter_sent(offset, ticket, result, env),
            (None, Ok(())) => self.transactions.failures = 0,
            (None, Err(error)) => {
                self.transactions.alone_at = Some(env.instant() + broker_backoff(self.transactions.failures));
                self.transactions.failures = self.transactions.failures.saturating_add(1);
                env.source.report(self.error(ErrorKind::COMMIT, error).with_consequence("it is tried again"));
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
