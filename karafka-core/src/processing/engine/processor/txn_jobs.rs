//! Puts jobs in transactions, lets the next job follow before the commit, and takes back what an abort has undone.

use std::sync::Arc;
use std::time::Duration;

use super::PartitionProcessor;
use super::failures::UNKNOWN_OUTCOME;
use crate::model::error::KafkaError;
use crate::model::failure::{Failure, FailureKind};
use crate::model::message::{Message, Offset};
use crate::model::time::after;
use crate::processing::engine::env::Env;
use crate::processing::engine::partition::lanes::RunningJob;
use crate::processing::engine::partition::txn_parts::{Content, Handled, JobsPart, Returned};
use crate::processing::engine::transactions::{CallRecord, Company, PATIENCE, TxnEnd};
use crate::processing::transactions::Purpose;
use crate::routing::extension::Cleared;
use crate::routing::handler::{Job, JobOutcome, Signal, TxnId, TxnReply};
use crate::telemetry::events::ErrorKind;

/// For how long a partition keeps out of shared transactions, after a call that was slow or made one abort.
const TIME_ALONE: Duration = Duration::from_secs(5);

impl PartitionProcessor {
    /// A partition in any trouble has a transaction for each job, so that what fails there is its own doing.
    fn may_share(&self, env: &Env) -> bool {
        env.routes[self.route].sharing.allows(env.instant())
            && self.mode.transactions().is_some_and(|transactions| transactions.may_share())
            && (self.retries.is_empty() && self.discards.is_empty() && self.crashes.is_calm())
            && (self.handover.is_none() && !self.position.is_moving() && !self.is_out_of_step())
    }

    /// Whether what earlier jobs have handled may still be committed, so that a job can build on it.
    fn is_sound(&self, env: &Env) -> bool {
        self.txn_parts()
            .is_some_and(|parts| !parts.has_undone() && parts.txns().all(|txn| env.transactions.allows_more_jobs(txn)))
            && !self.mode.has_unknown_outcome()
    }

    /// Whether the next job must wait until the partition's transactions have ended. A hook always does.
    pub(super) fn awaits_transactions(&self, env: &Env) -> bool {
        self.mode.has_uncommitted_jobs() && !(self.may_share(env) && self.is_sound(env) && !self.hooks.any_due())
    }

    /// Whether a job has started whose handler has not returned.
    pub(crate) fn has_call_to_make(&self) -> bool {
        let returned = self.txn_parts().and_then(|parts| parts.latest()?.1.returned.as_ref());
        self.coordinator().running_jobs() > usize::from(returned.is_some())
    }

    /// Whether the partition needn't wait for the abort of a doomed transaction.
    pub(crate) fn may_leave_txn(&self, txn: TxnId, company: Company) -> bool {
        let jobs = self.txn_parts().and_then(|parts| parts.get(txn)?.jobs());
        jobs.is_some_and(|jobs| {
            jobs.calling.as_ref().is_none_or(|job| job.has(Signal::LeftBehind))
                && (company.is_mixed || jobs.returned.is_none())
        })
    }

    /// The job is about to call its handler. Dropping `reply` sends it back.
    pub(crate) fn join_txn(&mut self, job: Arc<Job>, reply: TxnReply, env: &mut Env) {
        if self.lanes.find(&job).is_none() || job.has(Signal::Yield) || !self.is_sound(env) {
            return;
        }
        let earlier =
            self.txn_parts().and_then(|parts| parts.uncommitted().filter_map(|it| it.metadata.as_ref()).last());
        earlier.into_iter().for_each(|metadata| _ = job.uncommitted_text.set(Arc::clone(&metadata.text)));
        let shares = self.first_txn().is_some() || self.may_share(env);
        let Some(txn) = env.join_transaction(&self.scope, self.route, Purpose::Jobs, shares) else { return };
        self.transactions(|transactions| {
            transactions.parts.add(txn, Content::Jobs(JobsPart::default()));
            transactions.parts.latest_mut().into_iter().for_each(|jobs| jobs.calling = Some(Arc::clone(&job)));
        });
        env.transactions.begin_call(txn, job, reply, env.now.instant());
    }

    /// Keeps a job that is in a transaction from ending yet. Returns the outcome of any other.
    pub(super) fn call_returned(&mut self, job: &Arc<Job>, outcome: JobOutcome, env: &mut Env) -> Option<JobOutcome> {
        let is_calling = |jobs: &JobsPart| jobs.calling.as_ref().is_some_and(|calling| Arc::ptr_eq(calling, job));
        let Some((txn, jobs)) = self.txn_parts().and_then(|parts| parts.latest()).filter(|(_, jobs)| is_calling(jobs))
        else {
            return Some(if job.has(Signal::LeftBehind) { self.left_behind(job, outcome, env) } else { outcome });
        };
        let (is_first, call) = (jobs.handled.is_empty(), env.transactions.end_call(txn, job, env.now.instant()));
        let handled = outcome.result.is_ok().then(|| self.handled_by(job, env)).flatten();
        // A transaction with a failed send can't commit. Only if the job is alone in it is that left for the commit to report.
        let is_spoilt = job.sends.has_failed() && (call.company.is_mixed || !is_first);
        let must_abort = (handled.is_none() || is_spoilt) && call.has_sent;
        if let Some(time) = self.time_alone(job, &outcome, &call, must_abort) {
            self.keep_job_alone(job, time, env);
        }
        if must_abort {
            env.doom_transaction(txn);
        }
        let jobs = self.latest_jobs()?;
        jobs.calling = None;
        if handled.is_some() || must_abort {
            jobs.returned = Some(Returned { job: Arc::clone(job), outcome, handled });
            return None;
        }
        if is_first {
            self.transactions(|transactions| transactions.parts.take(txn));
            env.transactions.leave(txn, self.id());
        }
        self.job_undone(job, &outcome, env);
        Some(outcome)
    }

    /// For how long the partition shares no transaction after this call, if the call was slow or has spoilt one.
    fn time_alone(&self, job: &Job, outcome: &JobOutcome, call: &CallRecord, must_abort: bool) -> Option<Duration> {
        let calls = if self.scope.route.handler.is_per_message() { job.handled().max(1) } else { 1 };
        // When a broker stalls, all calls are slow, and more transactions would only make that worse.
        let stands_out = call.held_others > PATIENCE / 4 || self.mode.transactions().is_some_and(|it| it.is_alone());
        // An overdue job must stay until its transaction ends, to be made smaller if that has timed out.
        let is_slow = outcome.overdue || (stands_out && call.took.div_f64(calls as f64) > PATIENCE / 2);
        if is_slow || (must_abort && !job.sends.has_failed()) {
            return Some(TIME_ALONE);
        }
        // It may have failed for another job's record. Running alone shows whose it was.
        job.sends.has_failed().then_some(Duration::ZERO)
    }

    /// The job has returned after its transaction aborted. Only a failure that doesn't follow from that stands.
    fn left_behind(&mut self, job: &Job, outcome: JobOutcome, env: &Env) -> JobOutcome {
        let outcome = if job.sends.has_failed() { Ok(()).into() } else { outcome };
        self.keep_job_alone(job, TIME_ALONE, env);
        self.job_undone(job, &outcome, env);
        outcome
    }

    /// The partition shares no transaction for at least this time, and until the job's messages are committed.
    fn keep_job_alone(&mut self, job: &Job, time: Duration, env: &Env) {
        let through = job.span.as_ref().filter(|_| job.is_current()).map(|span| *span.end());
        self.transactions(|transactions| transactions.keep_alone(after(env.instant(), time), through));
    }

    fn latest_jobs(&mut self) -> Option<&mut JobsPart> {
        self.mode.transactions_mut()?.parts.latest_mut()
    }

    /// What a job that has succeeded has to commit.
    fn handled_by(&mut self, job: &Job, env: &Env) -> Option<Handled> {
        let (offsets, count, metadata) = self.lanes.find(job).filter(|_| job.is_current())?.progress();
        // A call that broke off may have sent records for messages that it didn't mark. So abort,
        // and run the marked messages again on their own.
        let marked_its_message = self.scope.route.handler.is_per_message() && count > job.handled();
        if (1..offsets.len()).contains(&count) && job.has(Signal::OwnMarksOnly) && !marked_its_message {
            self.retries.narrow(offsets[0], job.lane, count, env.instant());
            return None;
        }
        (count > 0).then(|| Handled {
            lane: job.lane,
            generation: job.generation,
            offsets: offsets[..count].to_vec(),
            metadata,
        })
    }

    /// The last message that a job or those before it have handled or marked, if an abort would undo that.
    pub(super) fn last_uncommitted(&self, job: &Job) -> Option<Offset> {
        let earlier = self.txn_parts()?.uncommitted().filter(|handled| handled.generation == job.generation);
        let own =
            self.lanes.find(job).map(RunningJob::progress).and_then(|(offsets, count, _)| offsets[..count].last());
        earlier.filter_map(|handled| handled.offsets.last()).chain(own).copied().max()
    }

    /// Where a transactional batch stood when it failed. The messages that it had marked run again
    /// on their own, or a batch that always times out would never make progress.
    pub(super) fn first_after_marks(&self, ended: &RunningJob) -> Option<Offset> {
        let last_mark = ended.job.progress().1.max().filter(|_| self.is_transactional())?;
        ended.offsets().iter().copied().find(|offset| *offset > last_mark)
    }

    pub(super) fn advance_txn_jobs(&mut self, env: &mut Env) {
        if !self.mode.has_uncommitted_jobs() {
            return;
        }
        if self.coordinator().running_jobs() == 0 {
            self.take_back_undone(env);
        }
        if self.awaits_transactions(env) {
            let txns = self.txn_parts().into_iter().flat_map(|parts| parts.txns());
            return txns.for_each(|txn| env.transactions.hurry(txn, env.now.instant()));
        }
        let returned = self.txn_parts().and_then(|parts| parts.latest()?.1.returned.as_ref());
        let last = returned.filter(|it| it.job.is_current()).and_then(|it| it.handled.as_ref()?.offsets.last());
        let has_more = last.is_some_and(|last| self.ledger.unfinished_from(last.next()).next().is_some());
        if (has_more || (last.is_some() && env.routes[self.route].slots.is_contended()))
            && let Some(jobs) = self.latest_jobs()
            && let Some(Returned { job, outcome, handled: Some(handled) }) = jobs.returned.take()
        {
            let count = handled.offsets.len();
            jobs.handled.push(handled);
            self.end_handled_job(&job, count, &outcome, env);
        }
    }

    /// Ends a job whose first `count` messages don't go back to the scheduler.
    fn end_handled_job(&mut self, job: &Job, count: usize, outcome: &JobOutcome, env: &mut Env) {
        if let Some(mut running) = self.lanes.take(job.lane) {
            // An operator's throttle has counted the messages that the job didn't get to, and the flood guard can't wait
            // for the commit.
            env.routes[self.route].slots.refund(running.offsets().len() - count);
            self.policy.succeeded(count as u64);
            running.finish(count);
            self.lanes.put_back(running);
        }
        self.end_job(job, outcome, env);
    }

    /// Only a transaction that has committed makes its jobs' messages done.
    pub(super) fn txn_jobs_ended(&mut self, txn: TxnId, jobs: JobsPart, end: &TxnEnd, company: Company, env: &mut Env) {
        if let TxnEnd::Committed = end {
            let generation = self.scope.generation();
            for handled in jobs.all_handled().filter(|handled| handled.generation == generation) {
                self.metadata.adopt(handled.metadata.clone(), &self.scope);
                self.count_as_handled(handled.lane, &handled.offsets, env);
            }
            let (now, done_until) = (env.instant(), self.done_until());
            self.transactions(|transactions| transactions.job_committed(now, done_until));
            if let Some(Returned { job, outcome, handled }) = jobs.returned {
                let count = handled.filter(|_| job.is_current()).map_or(0, |handled| handled.offsets.len());
                self.end_handled_job(&job, count, &outcome, env);
            }
            return;
        }
        // The partition's next transaction has what follows these messages.
        let later = self.txn_parts().into_iter().flat_map(|parts| parts.txns()).filter(|later| *later > txn);
        later.for_each(|later| env.doom_transaction(later));
        let generation = self.scope.generation();
        let last_of = |handled: &Handled| handled.offsets.last().copied().filter(|_| handled.generation == generation);
        let (had_earlier_jobs, last) = (!jobs.handled.is_empty(), jobs.all_handled().next_back().and_then(last_of));
        match end {
            // What was handled before a handover began runs again, as a hole would.
            TxnEnd::Aborted if self.handover.is_some() => self.lanes.handled(last.as_slice()),
            TxnEnd::Failed(_) if had_earlier_jobs => _ = self.transactions(|it| it.keep_alone(env.now.instant(), last)),
            _ => {}
        }
        self.undo(jobs.handled);
        match (jobs.returned, end.failure()) {
            (Some(returned), _) => {
                let (job, outcome) = (Arc::clone(&returned.job), self.judge(returned, end, company));
                self.job_undone(&job, &outcome, env);
                self.end_job(&job, &outcome, env);
            }
            (None, Some(why)) if had_earlier_jobs => {
                let then = if self.mode.has_unknown_outcome() { UNKNOWN_OUTCOME } else { "its jobs run again" };
                env.report(self.error(ErrorKind::TRANSACTION, KafkaError::from(why)), then);
            }
            (None, _) => {}
        }
    }

    /// The outcome of a job whose transaction has not committed.
    fn judge(&self, Returned { job, outcome, handled }: Returned, end: &TxnEnd, company: Company) -> JobOutcome {
        let kind = outcome.failure().map(Failure::kind);
        if company.is_mixed && job.sends.has_failed() && kind.is_some_and(|kind| kind != FailureKind::Fatal) {
            // One refused record fails all of a transaction's sends.
            return Ok(()).into();
        }
        // Sends fail once the broker has aborted the transaction. That is not the message's fault,
        // unless the message used up the timeout on its own.
        let is_single = self.scope.route.handler.is_per_message()
            || job.span.as_ref().is_some_and(|span| span.start() == span.end());
        let is_excused = kind == Some(FailureKind::Retryable) && !(is_single && outcome.overdue);
        match end.failure().filter(|_| handled.is_some() || is_excused) {
            Some(why) => JobOutcome { overdue: outcome.overdue, ..JobOutcome::uncommitted(why) },
            None => outcome,
        }
    }

    /// The job is about to end with none of its messages done.
    fn job_undone(&mut self, job: &Job, outcome: &JobOutcome, env: &Env) {
        let failed = outcome.result.is_err();
        // A consumer that saw the aborted messages would count them twice when they come again.
        if job.producer.get().is_some()
            && (failed || job.returned() > 0 || job.has(Signal::OwnMarksOnly) || job.sends.has_failed())
        {
            self.lanes.invalidate_consumer(job.lane);
        }
        // A job that outlasts the transaction timeout would never get through, so the next is smaller.
        let offsets = self.lanes.find(job).map(RunningJob::offsets).unwrap_or_default();
        if outcome.overdue && failed && job.is_current() && offsets.len() > 1 {
            let fewer = match self.scope.route.handler.is_per_message() {
                true if !outcome.transaction_failed() => return,
                true => job.handled().saturating_sub(1).max(1),
                false => offsets.len() / 2,
            };
            self.retries.narrow(offsets[0], job.lane, fewer, env.instant());
        }
    }

    /// These jobs have ended, and their work is void.
    pub(super) fn undo(&mut self, handled: Vec<Handled>) {
        if !handled.is_empty() {
            handled.iter().for_each(|handled| self.lanes.invalidate_consumer(handled.lane));
            self.recall_jobs();
            self.transactions(|transactions| transactions.parts.undo(handled));
        }
    }

    /// No job may be running. Any scheduler can take this, since it starts afresh.
    fn take_back_undone(&mut self, env: &Env) {
        let mut undone = self.transactions(|transactions| transactions.parts.take_undone()).unwrap_or_default();
        undone.retain(|handled| handled.generation == self.scope.generation());
        if undone.is_empty() {
            return;
        }
        undone.iter().for_each(|handled| self.ledger.take_back(&handled.offsets));
        let has_passed = |message: &&Message| self.filters.is_empty() || message.offset() < self.filters.cursor();
        let is_lent =
            |message: &&Message| self.ledger.find(message.offset()).is_some_and(|at| self.ledger.is_running(at));
        let unfinished = self.ledger.unfinished_from(self.ledger.done_until()).take_while(has_passed);
        let waiting: Vec<_> = unfinished.filter(|message| !is_lent(message)).cloned().collect();
        self.scheduler.call(|scheduler| {
            scheduler.clear(Cleared::Refetch);
            scheduler.admit(&waiting, &env.source);
        });
    }
}
