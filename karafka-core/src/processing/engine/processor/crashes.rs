//! The processor's part in the [search](crate::processing::engine::partition::crashes) for a message that kills the process.

use std::sync::Arc;
use std::time::Duration;

use super::PartitionProcessor;
use crate::model::failure::Failure;
use crate::model::message::{LaneId, Offset};
use crate::model::time::after;
use crate::processing::engine::env::Env;
use crate::processing::engine::partition::crashes::{RECORD_AFTER, STRIKES};
use crate::telemetry::events::ErrorKind;

/// A transactional partition can't commit while a job runs, so its suspect is taken to have run this long.
const SECONDS_IN_TRANSACTION: u32 = 8;

const NO_WAY_OUT: &str = "the partition is held there: skip this offset with an operator's command, or add a \
    dead_letter_queue(); or fix the handler, and then give the command to retry now";
const BUFFERED: &str = "the consumer held unmarked messages then, and any of them may be the cause, so the partition is \
    held there: fix the consumer and give the command to retry now, or move the group's offset";

const EVERY_MESSAGE: &str = "the process died on the previous messages too, so the handler is suspected and the partition \
    is held: fix it and give the command to retry now, or dead-letter this offset with an operator's command";

impl PartitionProcessor {
    pub(super) fn report_crashes(&self, commit: Offset, env: &Env) {
        let record = self.crashes.record();
        let cause = format!("its last {} owners ended without a graceful handover", record.crashes);
        let error = self.error(ErrorKind::CRASH, cause);
        env.source.report(match (record.suspect, record.suspects_until) {
            _ if self.crashes.culprit().is_some() => return,
            (Some(suspect), _) => error
                .with_offset(suspect.offset)
                .with_consequence("this message was running, so it runs alone to see whether it kills the process"),
            (None, Some(until)) => error
                .with_consequence(format!("the messages below offset {until} were running, and now run one at a time")),
            (None, None) if record.crashes > RECORD_AFTER => error.with_offset(commit).with_consequence(
                "none of its handler calls was running; if the cause is here, it is a key function, a filter or a hook, on a message from this offset on",
            ),
            (None, None) => return,
        });
    }

    /// Deals with the culprit if there is one, and clears the suspects that are done.
    pub(super) fn review_suspects(&mut self, env: &Env) {
        if self.crashes.is_calm() {
            return;
        }
        self.settle_culprit(env);
        // Messages that wait behind a failing one can't run. Lanes overtake each other too, so that takes time to tell.
        let has_outlasted = self.crashes.has_outlasted(env.instant());
        let beyond =
            self.lanes.highest_handled().map(Offset::next).filter(|_| has_outlasted && !self.retries.is_empty());
        // A deferred suspect lies below the commit.
        let may_be_deferred = !has_outlasted && self.has_due_deferrals(env.now);
        let tried_until = beyond.into_iter().fold(self.ledger.done_until(), Offset::max);
        let tried_until = if may_be_deferred { Offset::new(0) } else { tried_until };
        self.crashes.clear_suspects(tried_until, |offset| may_be_deferred || !self.ledger.is_done(offset));
    }

    /// Gives up on the culprit once it has been fetched. If that isn't safe or allowed, holds it.
    fn settle_culprit(&mut self, env: &Env) {
        // A deferred message comes back with its attempts, and without an error.
        let is_unsettled =
            |offset: &Offset| self.retries.get(*offset).is_none_or(|it| it.error().is_none() && !it.is_held());
        let Some(offset) = self.crashes.culprit().filter(is_unsettled) else { return };
        let Some(message) = self.ledger.get(offset).filter(|_| !self.is_with_store(offset)).cloned() else { return };
        let cause = Failure::permanent(format!("the process died {STRIKES} times while this message ran alone"));
        let error = self.error_at(ErrorKind::CRASH, cause.clone(), offset).with_messages(vec![message]);
        self.retries.failed(offset, LaneId::FIRST, &cause, u64::MAX, env.instant()).failures = STRIKES;
        let is_buffered = self.mode.manual().is_some() && self.done_until() < offset;
        let doubt = is_buffered.then_some(BUFFERED).or(self.crashes.spares_no_message().then_some(EVERY_MESSAGE));
        if doubt.is_none() && self.scope.route.give_up().is_some() {
            return self.give_up(offset, error, env);
        }
        env.report(error, "it is not run again");
        self.retries.hold(offset, Some(after(env.instant(), Duration::MAX)));
        self.declare_stuck(offset, cause, doubt.unwrap_or(NO_WAY_OUT).into(), env);
    }

    /// After crashes, holds back the jobs from `env.work[earlier]` on until a commit has recorded them.
    pub(super) fn record_jobs(&mut self, earlier: usize, env: &mut Env) {
        if self.crashes.is_calm() {
            return;
        }
        let (now, before) = (env.instant(), self.crashes.record().clone());
        let jobs = || self.jobs().filter(|job| job.hook.is_none());
        let (first, last) =
            (jobs().map(|job| job.offsets()[0]).min(), jobs().filter_map(|job| job.offsets().last().copied()).max());
        let oldest = jobs().map(|job| job.began).min();
        self.crashes.calm_down(Some(self.done_until()).filter(|_| !self.has_due_deferrals(env.now)), oldest, now);
        if self.crashes.records_jobs() {
            for work in env.work.split_off(earlier) {
                match work.job().filter(|job| job.span.is_some()) {
                    Some(job) => self.crashes.hold(Arc::clone(job), work, now),
                    None => env.work.push(work),
                }
            }
        }
        let least_seconds = if self.is_transactional() { SECONDS_IN_TRANSACTION } else { 0 };
        self.crashes.advance_trial(&env.isolation, least_seconds, now);
        self.crashes.note_jobs(first.zip(last).map(|(first, last)| first..=last), oldest);
        if !self.mode.has_standalone_txn() {
            self.crashes.start_recorded(&mut env.work, now);
        }
        env.commit_wanted |= self.crashes.awaits_commit() || *self.crashes.record() != before;
    }
}
