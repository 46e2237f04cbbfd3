//! Decides which of a handler's effects its sends still hold back.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::Effect;
use crate::model::error::KafkaError;
use crate::producer::{Outstanding, Resolution, SendId, UnawaitedBudget, Update, is_collateral};
use crate::routing::handler::Job;

/// An effect that waits for the sends before `before`.
struct Held {
    before: SendId,
    job: Arc<Job>,
    effect: Effect,
}

/// A send that has failed without its handler's knowledge.
pub(super) struct Loss {
    pub(super) id: SendId,
    pub(super) error: KafkaError,
    /// The index of the message that was being handled.
    pub(super) index: usize,
}

pub(super) struct State {
    outstanding: Outstanding<usize>,
    held: VecDeque<Held>,
    /// Failed sends that the handler saw only after an effect that waits for them. They are excused if the handler
    /// goes on, and void that effect if it fails.
    seen: Vec<SendId>,
    /// The failed send that fails the job. Once there is one, no later effect counts.
    lost: Option<Loss>,
    /// The latest send that failed unseen. It outlasts its job, as a flush may.
    last_unseen: Option<(SendId, KafkaError)>,
    /// Earlier sends belong to jobs that have ended, whose messages come again if need be.
    first: SendId,
    /// The handler can no longer excuse the failure of an earlier send.
    unawaited_before: SendId,
}

impl State {
    pub(super) fn new(budget: Arc<UnawaitedBudget>) -> Self {
        Self {
            outstanding: Outstanding::new(budget),
            held: VecDeque::new(),
            seen: Vec::new(),
            lost: None,
            last_unseen: None,
            first: SendId::default(),
            unawaited_before: SendId::default(),
        }
    }

    /// Whether an effect can be applied at once.
    pub(super) fn is_clear(&self) -> bool {
        self.lost.is_none() && self.outstanding.ids(self.all()).next().is_none()
    }

    pub(super) fn next_id(&self) -> SendId {
        self.outstanding.next_id()
    }

    pub(super) fn loss(&self) -> Option<&Loss> {
        self.lost.as_ref()
    }

    /// The failure of a send that the handler hasn't awaited, even if its job has ended since.
    pub(super) fn failure_among(&self, sends: Range<SendId>) -> Option<&KafkaError> {
        let last = self.last_unseen.as_ref().filter(|(id, _)| *id >= sends.start).map(|(_, error)| error);
        self.loss().map(|loss| &loss.error).or(last).or_else(|| self.outstanding.unseen_failure(sends))
    }

    pub(super) fn awaits(&self, sends: Range<SendId>) -> bool {
        self.outstanding.any_unacknowledged(sends)
    }

    pub(super) fn unacknowledged_bytes(&self) -> usize {
        self.outstanding.unacknowledged_bytes()
    }

    pub(super) fn any_unacknowledged(&self, before: SendId) -> bool {
        self.outstanding.any_unacknowledged(self.first..before)
    }

    /// The sends before this hold something back.
    pub(super) fn holding_before(&self) -> SendId {
        self.held.back().map_or(self.first, |held| held.before)
    }

    /// The sends before this hold back a mark of the job's.
    pub(super) fn marked_before(&self, job: &Arc<Job>) -> SendId {
        let is_mark = |held: &&Held| matches!(held.effect, Effect::Mark(..)) && Arc::ptr_eq(&held.job, job);
        self.held.iter().rfind(is_mark).map_or(self.first, |held| held.before)
    }

    pub(super) fn held_text(&self) -> Option<Arc<str>> {
        let texts = self.held.iter().filter_map(|held| match &held.effect {
            Effect::Mark(offset, Some(text)) => Some((offset, text)),
            _ => None,
        });
        texts.max_by_key(|(offset, _)| **offset).map(|(_, text)| Arc::clone(text))
    }

    pub(super) fn add(&mut self, bytes: usize, index: usize) -> (SendId, Result<(), KafkaError>) {
        self.outstanding.add(bytes, index)
    }

    pub(super) fn update(&mut self, id: SendId, update: Update) {
        let counts = id >= self.first;
        // The handler may await a reply before it looks at the failure, so the reply can't wait for that.
        if let (Update::Failed(error), true) = (&update, counts) {
            self.refuse_held(error, |held| held.before > id && matches!(held.effect, Effect::Command(..)));
        }
        match self.outstanding.update(id, update) {
            Some(Resolution::Seen) if counts && self.holding_before() > id => self.seen.push(id),
            Some(Resolution::Seen) => self.outstanding.remove(id),
            Some(Resolution::Unseen(error, index)) => {
                self.last_unseen.take_if(|(earlier, _)| *earlier < id);
                self.last_unseen.get_or_insert_with(|| (id, error.clone()));
                if counts {
                    self.lose(Loss { id, error, index });
                }
            }
            None => {}
        }
    }

    fn lose(&mut self, loss: Loss) {
        self.discard_behind(loss.id);
        let rank = |loss: &Loss| (is_collateral(&loss.error), loss.id);
        if self.lost.as_ref().is_none_or(|earlier| rank(&loss) < rank(earlier)) {
            self.lost = Some(loss);
        }
    }

    /// Queues an effect behind all sends so far.
    pub(super) fn hold(&mut self, job: &Arc<Job>, effect: Effect) {
        self.excuse_seen();
        let waits_for_reply = matches!(effect, Effect::Command(..));
        let unseen = || waits_for_reply.then(|| self.outstanding.unseen_failure(self.all())).flatten();
        match self.loss().map(|loss| &loss.error).or_else(unseen) {
            Some(cause) => effect.refuse(cause),
            None => self.held.push_back(Held { before: self.next_id(), job: Arc::clone(job), effect }),
        }
    }

    /// Queues an effect behind the job's earlier messages, and not behind the current one's sends.
    pub(super) fn hold_behind_handled(&mut self, job: &Arc<Job>, effect: Effect) {
        match self.held.iter().rposition(|held| matches!(held.effect, Effect::Handled(_))) {
            Some(at) => self.held.insert(at + 1, Held { before: self.held[at].before, job: Arc::clone(job), effect }),
            None => effect.apply(job),
        }
    }

    /// The handler has gone on after the failures that it saw.
    pub(super) fn excuse_seen(&mut self) {
        self.seen.drain(..).for_each(|id| self.outstanding.remove(id));
    }

    /// The handler has failed, so whatever it did between a send and seeing that send fail is void.
    pub(super) fn uphold_seen(&mut self) {
        self.seen.iter().copied().min().into_iter().for_each(|id| self.discard_behind(id));
        self.excuse_seen();
    }

    /// Counts the sends before `before` as unawaited, even if the handler has kept their futures.
    pub(super) fn stop_awaiting(&mut self, before: SendId) {
        let ids: Vec<_> = self.outstanding.ids(self.unawaited_before..before).collect();
        self.unawaited_before = self.unawaited_before.max(before);
        ids.into_iter().for_each(|id| self.update(id, Update::Dropped));
    }

    /// Applies the effects that no send holds back any more.
    pub(super) fn release(&mut self) {
        let oldest = self.outstanding.ids(self.all()).next();
        let ready = self.held.partition_point(|held| oldest.is_none_or(|oldest| held.before <= oldest));
        self.held.drain(..ready).for_each(|held| held.effect.apply(&held.job));
    }

    /// Applies a job's successes, whatever holds them back.
    pub(super) fn release_handled(&mut self) {
        self.take_held(|held| matches!(held.effect, Effect::Handled(_))).for_each(|held| held.effect.apply(&held.job));
    }

    /// Starts again for another job.
    pub(super) fn reset(&mut self) {
        self.uphold_seen();
        self.held.clear();
        (self.first, self.lost) = (self.next_id(), None);
    }

    fn discard_behind(&mut self, id: SendId) {
        self.held.truncate(self.held.partition_point(|held| held.before <= id));
    }

    fn refuse_held(&mut self, cause: &KafkaError, picks: impl Fn(&Held) -> bool) {
        if self.held.iter().any(&picks) {
            self.take_held(picks).for_each(|held| held.effect.refuse(cause));
        }
    }

    fn take_held(&mut self, picks: impl Fn(&Held) -> bool) -> impl Iterator<Item = Held> {
        let taken: VecDeque<_>;
        (taken, self.held) = std::mem::take(&mut self.held).into_iter().partition(picks);
        taken.into_iter()
    }

    pub(super) fn all(&self) -> Range<SendId> {
        self.first..self.next_id()
    }
}
