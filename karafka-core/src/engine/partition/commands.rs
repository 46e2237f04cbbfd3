//! Commands from jobs and from operators.

use std::time::{Duration, Instant};

use super::Owned;
use crate::engine::env::Env;
use crate::error::CommandError;
use crate::handler::{Command, Job, Signal};
use crate::message::Offset;
use crate::reply::Replier;
use crate::time::after;

/// How long an order waits for the job that has its message.
const PATIENCE: Duration = Duration::from_secs(10);

/// An operator's wish to give up on one message.
pub(super) struct Order {
    offset: Offset,
    dead_letter: bool,
    reply: Option<Replier>,
    deadline: Instant,
}

impl Order {
    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }
}

fn answer(reply: Option<Replier>, result: Result<(), CommandError>) {
    reply.into_iter().for_each(|reply| reply.send(result.clone()));
}

impl Owned {
    /// `from` is the job that gave the command, unless an operator did.
    pub(in crate::engine) fn command(
        &mut self,
        command: Command,
        from: Option<&Job>,
        reply: Option<Replier>,
        env: &mut Env,
    ) {
        if from.is_some_and(|job| !job.is_current()) && !matches!(command, Command::Commit) {
            return answer(reply, Err(CommandError::Superseded(self.partition().clone())));
        }
        if self.leaving.as_ref().is_some_and(|leaving| !leaving.takes(command)) {
            return answer(reply, Err(self.refusal("it is being given up, for a stop or a rebalance")));
        }
        let (now, coordinator) = (env.instant(), &self.scope.coordinator);
        match command {
            Command::Commit => return self.await_commit(reply, env),
            Command::Seek(target) => {
                if let Err((why, reply)) = self.begin_seek(target, from, reply, env) {
                    answer(reply, Err(self.refusal(&why)));
                }
                return;
            }
            Command::Skip(offset) | Command::DeadLetter(offset) => {
                let dead_letter = matches!(command, Command::DeadLetter(_));
                return self.orders.push(Order { offset, dead_letter, reply, deadline: now + PATIENCE });
            }
            Command::Pause(duration) => {
                coordinator.pause_manually(after(now, duration));
                self.recall_jobs();
                env.commit_wanted = true;
            }
            Command::Resume => {
                coordinator.resume();
            }
            Command::RetryNow => {
                coordinator.end_backoff();
                self.crashes.retry_culprit();
                self.release_holds(None);
            }
        }
        answer(reply, Ok(()));
    }

    fn refusal(&self, why: &str) -> CommandError {
        CommandError::Refused(format!("cannot do that to {}: {why}", self.partition()))
    }

    pub(super) fn carry_out_orders(&mut self, env: &mut Env) {
        for order in std::mem::take(&mut self.orders) {
            let (offset, place) = (order.offset, self.ledger.find(order.offset));
            let trouble = self.troubles.get(offset);
            let running = place.is_some_and(|place| self.ledger.is_running(place));
            let why_not = if order.dead_letter && self.scope.route.give_up().is_none_or(|rule| rule.topic.is_none()) {
                "its route has no dead letter queue".to_owned()
            } else if place.is_none() && trouble.is_none() {
                let state = if offset < self.ledger.frontier() {
                    "is done already, or is no message"
                } else {
                    "has not been fetched"
                };
                format!("offset {offset} {state}")
            } else if order.dead_letter && trouble.and_then(|at| at.letter.as_ref()?.reply.as_ref()).is_some() {
                format!("offset {offset} is on its way to the dead letter topic already")
            } else if running && order.deadline <= env.instant() {
                format!(
                    "a handler is still running offset {offset}; give the route a timeout(), or restart the process"
                )
            } else {
                if running {
                    let jobs = self.lanes.iter().filter_map(|lane| lane.running.as_ref());
                    jobs.filter(|job| job.offsets.contains(&offset))
                        .for_each(|running| running.job.signal(Signal::Yield));
                    self.orders.push(order);
                    continue;
                }
                if trouble.is_none() && offset > self.ledger.done_until() {
                    self.progress.out_of_turn = self.progress.out_of_turn.max(Some(offset));
                }
                if order.dead_letter {
                    self.queue_letter(offset, order.reply, env);
                } else {
                    self.skip(offset, env);
                    answer(order.reply, Ok(()));
                }
                continue;
            };
            answer(order.reply, Err(self.refusal(&why_not)));
        }
    }

    /// Tells all who wait for an answer that the partition is gone.
    pub(super) fn refuse_all(&mut self) {
        let gone = CommandError::NotOwner(self.partition().clone());
        self.commits.answer_all(&Err(gone.clone()));
        self.orders.drain(..).for_each(|order| answer(order.reply, Err(gone.clone())));
        for offset in self.troubles.within(Offset::new(0)..Offset::new(i64::MAX)) {
            answer(self.troubles.remove(offset).and_then(|trouble| trouble.letter?.reply), Err(gone.clone()));
        }
        (self.letters_in_flight, self.letters_due) = Default::default();
        self.moving.take().into_iter().for_each(|moving| moving.abandon(gone.clone()));
    }
}
