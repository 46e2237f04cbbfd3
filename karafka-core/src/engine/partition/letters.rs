//! Giving up on a message: dead letters and skips.

use std::sync::Arc;

use super::Owned;
use super::transactions::UNSURE;
use crate::dead_letter;
use crate::engine::env::{Env, Work};
use crate::engine::troubles::Letter;
use crate::error::KafkaError;
use crate::events::{ErrorKind, Event};
use crate::message::{LaneId, Offset};
use crate::reply::Replier;
use crate::time::{after, broker_backoff};

impl Owned {
    pub(super) fn skip(&mut self, offset: Offset, env: &Env) {
        self.give_up(offset);
        env.source.emit(Event::Skipped { partition: self.partition(), offset, filtered: false });
    }

    fn give_up(&mut self, offset: Offset) {
        self.finish(offset);
        self.highest_handled = self.highest_handled.max(Some(offset));
        if self.scope.route.manual_offsets {
            self.given_up.insert(offset..offset.next());
        }
    }

    pub(super) fn queue_letter(&mut self, offset: Offset, reply: Option<Replier>, env: &Env) {
        let lane = self.troubles.get(offset).map_or(LaneId::FIRST, |trouble| trouble.lane);
        let trouble = self.troubles.entry(offset, lane, env.instant());
        (trouble.attempts.waits, trouble.remedy) = (0, None);
        let letter = trouble.letter.get_or_insert(Letter { ticket: None, reply: None });
        letter.reply = reply;
        if letter.ticket.is_none() {
            self.troubles.hold(offset, None);
            self.letters_due.insert(offset);
            self.dormant = false;
        }
    }

    /// Sends the letters that are due. One whose message has left memory waits until it is fetched again.
    pub(super) fn send_letters(&mut self, env: &mut Env) {
        if self.letters_due.is_empty() || self.leaving.as_ref().is_some_and(|leaving| !leaving.is_finishing_jobs()) {
            return;
        }
        let Some(topic) = self.scope.route.give_up().and_then(|rule| rule.topic.clone()) else { return };
        let mut due = std::mem::take(&mut self.letters_due);
        due.retain(|&offset| {
            let Some(message) = self.ledger.get(offset).filter(|_| self.may_send_letter(offset)) else { return true };
            let Some(trouble) = self.troubles.get_mut(offset) else { return false };
            let Some(letter) = &mut trouble.letter else { return false };
            let ticket = *letter.ticket.insert(env.ticket());
            let error = trouble.error.as_ref().map_or_else(|| "an operator's command".into(), ToString::to_string);
            let group = self.scope.services.group.consumer_group();
            let record = dead_letter::record(message, &topic, group, trouble.attempts.failures, &error);
            if self.is_transactional() {
                self.transact_aside(ticket, Some((offset, record)), env);
            } else {
                env.work.push(Work::SendDeadLetter { scope: Arc::clone(&self.scope), offset, ticket, record });
            }
            self.letters_in_flight += 1;
            false
        });
        self.letters_due = due;
    }

    pub(in crate::engine) fn letter_sent(
        &mut self,
        offset: Offset,
        ticket: u64,
        result: Result<(), KafkaError>,
        env: &mut Env,
    ) {
        let Some(trouble) = self.troubles.get_mut(offset) else { return };
        let Some(letter) = trouble.letter.as_mut().filter(|letter| letter.ticket == Some(ticket)) else { return };
        letter.ticket = None;
        self.letters_in_flight -= 1;
        letter.reply.take().into_iter().for_each(|reply| reply.send(result.clone().map_err(Into::into)));
        let Err(error) = result else {
            self.give_up(offset);
            if let Some(topic) = self.scope.route.give_up().and_then(|rule| rule.topic.as_ref()) {
                env.source.emit(Event::DeadLettered { partition: self.partition(), offset, topic });
            }
            return;
        };
        if self.transactions.is_unsure() {
            return env
                .source
                .report(self.error(ErrorKind::DEAD_LETTER, error).with_offset(offset).with_consequence(UNSURE));
        }
        trouble.attempts.waits = trouble.attempts.waits.saturating_add(1);
        let cause = trouble.error.as_deref().unwrap_or_default().into();
        // A rebalance refuses a letter's transaction as it does a job's.
        let (waits, routine) = (trouble.attempts.waits, error.code().questions_ownership());
        let wait =
            if routine { broker_backoff(waits - 1) } else { self.scope.route.backoff.after(waits, &mut env.random) };
        self.troubles.hold(offset, Some(after(env.instant(), wait)));
        if !routine {
            self.declare_stuck(offset, cause, format!("its dead letter is not acknowledged: {error}").into(), env);
        }
        let consequence = format!("the commit waits for this dead letter, which is sent again in {wait:.1?}");
        env.source.report(self.error(ErrorKind::DEAD_LETTER, error).with_offset(offset).with_consequence(consequence));
    }
}
