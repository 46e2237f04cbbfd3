//! Commands from jobs and from operators.

use std::time::{Duration, Instant};

use super::PartitionProcessor;
use crate::model::error::CommandError;
use crate::model::message::Offset;
use crate::model::reply::Replier;
use crate::model::time::after;
use crate::processing::engine::env::Env;
use crate::processing::engine::partition::retries::Retry;
use crate::routing::handler::{Command, Job, Signal};

/// How long a discard waits for the job that is running its message.
const TIMEOUT: Duration = Duration::from_secs(10);

/// An operator's request to skip or dead-letter one message.
pub(super) struct Discard {
    offset: Offset,
    dead_letter: bool,
    reply: Option<Replier>,
    deadline: Instant,
    /// The message is deferred, and has been made due.
    is_called_back: bool,
}

impl Discard {
    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }
}

fn answer(reply: Option<Replier>, result: Result<(), CommandError>) {
    if let Some(reply) = reply {
        reply.send(result);
    }
}

impl PartitionProcessor {
    /// `from` is the job that gave the command, or `None` for an operator.
    pub(crate) fn command(&mut self, command: Command, from: Option<&Job>, reply: Option<Replier>, env: &mut Env) {
        if from.is_some_and(|job| !job.is_current()) && !matches!(command, Command::Commit) {
            return answer(reply, Err(CommandError::Superseded(self.partition().clone())));
        }
        if self.handover.as_ref().is_some_and(|handover| !handover.accepts(command)) {
            return self.refuse(reply, "it is being given up, for a stop or a rebalance");
        }
        match command {
            Command::Commit => {
                env.commit_wanted = true;
                return self.commits.add_waiter(reply, env.instant());
            }
            Command::Seek(target) => return self.begin_user_seek(target, from, reply, env),
            Command::Skip(offset) | Command::DeadLetter(offset) => {
                let dead_letter = matches!(command, Command::DeadLetter(_));
                let is_here = self.ledger.find(offset).is_some();
                let store = self.deferrals.as_mut().filter(|it| !is_here || it.is_unstored(offset));
                let store =
                    store.filter(|_| !dead_letter || self.scope.route.give_up().is_some_and(|it| it.topic.is_some()));
                return match store.map_or(Ok(false), |store| store.make_due(Some(offset), env.now)) {
                    Ok(is_called_back) => {
                        let deadline = env.instant() + TIMEOUT;
                        self.discards.push(Discard { offset, dead_letter, reply, deadline, is_called_back });
                    }
                    Err(first) => {
                        self.refuse(reply, &format!("offset {offset} is deferred behind offset {first} of its key"))
                    }
                };
            }
            Command::Pause(duration) => {
                self.coordinator().pause_manually(after(env.instant(), duration));
                self.recall_jobs();
                env.commit_wanted = true;
            }
            Command::Resume => self.coordinator().resume(),
            Command::RetryNow | Command::RetryWaitingNow => {
                let all = matches!(command, Command::RetryWaitingNow);
                self.coordinator().end_backoff();
                self.crashes.retry_culprit();
                self.retries.hurry(all, env.instant());
                self.deferrals.iter_mut().filter(|_| all).for_each(|store| _ = store.make_due(None, env.now));
                env.routes[self.route].outage.probe_now(env.now.instant());
            }
        }
        answer(reply, Ok(()));
    }

    pub(super) fn refuse(&self, reply: Option<Replier>, why: &str) {
        answer(reply, Err(CommandError::Refused(format!("cannot do that to {}: {why}", self.partition()))));
    }

    pub(super) fn carry_out_discards(&mut self, env: &Env) {
        for discard in std::mem::take(&mut self.discards) {
            let offset = discard.offset;
            let is_running = self.ledger.find(offset).is_some_and(|place| self.ledger.is_running(place));
            let is_away =
                self.ledger.find(offset).is_none() || self.deferrals.as_ref().is_some_and(|it| it.is_unstored(offset));
            if discard.is_called_back && is_away {
                if env.instant() < discard.deadline {
                    self.discards.push(discard);
                } else {
                    self.refuse(
                        discard.reply,
                        &format!("offset {offset} is deferred, and has not been read back in {TIMEOUT:?}"),
                    );
                }
            } else if let Some(why) = self.objection(&discard, is_running, env) {
                self.refuse(discard.reply, &why);
            } else if is_running {
                self.jobs()
                    .filter(|job| job.offsets().contains(&offset))
                    .for_each(|running| running.job.signal(Signal::Yield));
                self.discards.push(discard);
            } else {
                let is_out_of_order = self.retries.get(offset).is_none() && offset > self.ledger.done_until();
                self.metadata.finished_out_of_order(is_out_of_order.then_some(offset));
                if discard.dead_letter {
                    self.queue_dead_letter(offset, discard.reply, env);
                } else {
                    self.skip(offset, env);
                    answer(discard.reply, Ok(()));
                }
            }
        }
    }

    fn objection(&self, discard: &Discard, is_running: bool, env: &Env) -> Option<String> {
        let (offset, retry) = (discard.offset, self.retries.get(discard.offset));
        Some(if discard.dead_letter && self.dead_letter_topic().is_none() {
            "its route has no dead letter queue".to_owned()
        } else if retry.is_none() && self.ledger.is_done(offset) {
            format!("offset {offset} is done already, or is no message")
        } else if retry.is_none() && offset >= self.ledger.frontier() && !self.ledger.is_recalled(offset) {
            format!("offset {offset} has not been fetched")
        } else if discard.dead_letter && retry.is_some_and(Retry::has_waiting_operator) {
            format!("offset {offset} is on its way to the dead letter topic already")
        } else if is_running && discard.deadline <= env.instant() {
            format!("a handler is still running offset {offset}; give the route a timeout(), or restart the process")
        } else {
            return None;
        })
    }

    /// Tells everyone who waits for an answer that the partition is gone.
    pub(super) fn refuse_all(&mut self) {
        let gone = CommandError::NotOwner(self.partition().clone());
        self.commits.answer_waiters(&Err(gone.clone()));
        self.discards.drain(..).for_each(|discard| answer(discard.reply, Err(gone.clone())));
        self.retries.within(..).into_iter().for_each(|offset| _ = self.retries.remove(offset, || gone.clone()));
        self.abandon_search();
    }
}
