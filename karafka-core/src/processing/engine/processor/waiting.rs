//! Tells the messages that wait on purpose from those that are late.

use std::collections::HashSet;
use std::time::Duration;

use super::PartitionProcessor;
use crate::model::failure::Failure;
use crate::model::message::{Message, Offset};
use crate::processing::engine::env::Env;

impl PartitionProcessor {
    /// How many of the partition's messages wait on purpose, and how late the first of the others is.
    pub(super) fn waiting_and_lag(&self, env: &Env) -> (u64, Option<Duration>) {
        if !self.position.is_known() {
            return (0, None);
        }
        let (mut waiting, first) = Failure::catch(|| self.count_postponed()).unwrap_or((0, self.done_until()));
        let delay = self.scope.route.delay();
        if !delay.is_zero() && self.filters.is_holding() {
            waiting += self.log_end.get().map_or(0, |end| end.since(self.filters.cursor()));
        }
        let due = self.store().and_then(|store| store.next_due);
        let overdue = due.and_then(|due| env.now.wall().duration_since(due).ok());
        (waiting, self.age_of(first, env).map(|age| age.saturating_sub(delay)).max(overdue))
    }

    /// Counts the postponed messages with the later ones of their keys, and finds the first other one that isn't done.
    fn count_postponed(&self) -> (u64, Offset) {
        let mut postponed = self.postponed().map(|(offset, _)| offset).peekable();
        if postponed.peek().is_none() {
            return (0, self.done_until());
        }
        let (mut keys, mut count, mut first) = (HashSet::new(), 0, self.mode.lowest_unmarked());
        for message in self.ledger.unfinished_from(Offset::new(0)) {
            while postponed.next_if(|offset| *offset < message.offset()).is_some() {}
            let key = self.scope.route.ordering_key(message);
            if postponed.next_if_eq(&message.offset()).is_some() || key.as_ref().is_some_and(|key| keys.contains(key)) {
                keys.extend(key);
                count += 1;
            } else {
                first.get_or_insert(message.offset());
            }
        }
        (count, first.unwrap_or(self.ledger.frontier()))
    }

    fn age_of(&self, offset: Offset, env: &Env) -> Option<Duration> {
        let written = match self.ledger.get(offset).map(Message::timestamp) {
            Some(timestamp) => timestamp?,
            None if self.log_end.get()? <= offset => return Some(Duration::ZERO),
            None => self.ages.written(offset)?,
        };
        // The producer's clock may be ahead of ours.
        Some(env.now.wall().duration_since(written).unwrap_or_default())
    }
}
