//! A partition's part in the [search](crate::engine::crashes) for a message that kills the process.

use std::sync::Arc;
use std::time::Duration;

use super::Owned;
use crate::engine::crashes::{RECORD_AFTER, STRIKES};
use crate::engine::env::{Env, Work};
use crate::events::ErrorKind;
use crate::failure::Failure;
use crate::message::{LaneId, Offset};
use crate::time::after;

/// A transactional partition can't commit while a job runs, so its suspect is taken to have run this long.
const SECONDS_IN_TRANSACTION: u32 = 8;

const NO_WAY_OUT: &str = "the partition is held there: skip this offset with an operator's command, or add a \
    dead_letter_queue(); or fix the handler, and then give the command to retry now";
const BUFFERED: &str = "the consumer held unmarked messages then, and any of them may be the cause, so the partition is \
    held there: fix the consumer and give the command to retry now, or move the group's offset";

const EVERY_MESSAGE: &str = "it died on the messages before this one too, so the handler is suspected and the partition \
    is held: fix it and give the command to retry now, or dead-letter this offset with an operator's command";

impl Owned {
    pub(super) fn report_crashes(&self, commit: Offset, env: &Env) {
        let record = self.crashes.record();
        let cause = format!("{} of its owners in a row ended without giving it up", record.crashes);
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

    /// Gives up on the culprit once it has been fetched, or else holds it.
    pub(super) fn settle_culprit(&mut self, env: &mut Env) {
        let Some(offset) = self.crashes.culprit().filter(|offset| self.troubles.get(*offset).is_none()) else { return };
        let Some(message) = self.ledger.get(offset).cloned() else { return };
        let cause = Failure::permanent(format!("the process died {STRIKES} times while this message ran alone"));
        let error = self.error(ErrorKind::CRASH, cause.clone()).with_offset(offset).with_messages(vec![message]);
        self.troubles.entry(offset, LaneId::FIRST, env.instant()).attempts.failures = STRIKES;
        self.troubles.set_error(offset, &cause);
        let is_buffered = self.scope.route.manual_offsets && self.done_until() < offset;
        let doubt = is_buffered.then_some(BUFFERED).or(self.crashes.spares_no_message().then_some(EVERY_MESSAGE));
        match self.scope.route.give_up().filter(|_| doubt.is_none()).map(|rule| rule.topic.clone()) {
            Some(Some(topic)) => {
                env.source.report(error.with_consequence(format!("it goes to {topic}")));
                self.queue_letter(offset, None, env);
            }
            Some(None) => {
                env.source.report(error.with_consequence("it is skipped"));
                self.skip(offset, env);
            }
            None => {
                let remedy = doubt.unwrap_or(NO_WAY_OUT);
                env.source.report(error.with_consequence("it is not run again"));
                self.troubles.hold(offset, Some(after(env.instant(), Duration::MAX)));
                self.declare_stuck(offset, cause, remedy.into(), env);
            }
        }
    }

    /// Ends the suspicion of messages that have been dealt with.
    pub(super) fn clear_suspects(&mut self) {
        // Messages that wait behind a failing one have no turn, so it is enough that later ones have had theirs.
        let beyond = self.highest_handled.map(Offset::next).filter(|_| !self.troubles.is_empty());
        let (ledger, handled_until) = (&self.ledger, self.ledger.done_until());
        let is_unfinished = |offset| offset >= ledger.frontier() || ledger.find(offset).is_some();
        self.crashes.clear_suspects(beyond.unwrap_or(handled_until).max(handled_until), is_unfinished);
    }

    /// Keeps back the jobs that were planned from `env.work[earlier]` on, and starts those that are recorded.
    pub(super) fn record_jobs(&mut self, earlier: usize, env: &mut Env) {
        let (now, before) = (env.instant(), self.crashes.record().clone());
        let jobs = || self.lanes.iter().filter_map(|lane| lane.running.as_ref()).filter(|job| job.hook.is_none());
        let (first, last) = (jobs().map(|job| job.offsets[0]).min(), jobs().filter_map(|job| job.offsets.last()).max());
        let oldest = jobs().map(|job| job.began).min();
        self.crashes.calm_down(self.done_until(), oldest, now);
        if self.crashes.records_jobs() {
            for work in env.work.split_off(earlier) {
                match &work {
                    Work::Start { job, .. } if job.span.is_some() => self.crashes.hold(Arc::clone(job), work, now),
                    _ => env.work.push(work),
                }
            }
        }
        let least_seconds = if self.is_transactional() { SECONDS_IN_TRANSACTION } else { 0 };
        self.crashes.advance_trial(&env.isolation, least_seconds, now);
        self.crashes.note_jobs(first.zip(last).map(|(first, last)| first..=*last), oldest);
        if !self.transactions.is_aside() {
            self.crashes.start_recorded(&mut env.work, now);
        }
        env.commit_wanted |= self.crashes.awaits_commit() || *self.crashes.record() != before;
    }
}
