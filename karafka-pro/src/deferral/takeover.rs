//! How a new owner learns what is deferred, and shuts earlier owners out.
//!
//! An owner that hasn't noticed its loss may store a copy late, of a message that its successor has handled. The
//! group's commit has the last owner's [`Fence`], which shows such copies. No commit has passed a message on the
//! strength of one, so they can be erased. That happens before this owner's fence replaces the one that shows them.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;

use karafka_core::extension::{Fence, StoreContext, StoreLimits};
use karafka_core::{ErrorEvent, Failure, Offset};

use super::Defer;
use super::format::{Format, Id, KeyHash, Name, Part, Wait};
use super::index::{Entry, Index};
use crate::compacted::{Millis, Trouble, Writer};

/// How many messages go into the index in one poll.
const SLICE: usize = 20_000;
/// No record lies beyond this.
const NO_FENCE: Offset = Offset::new(1 << 60);

/// A record that no tombstone has followed.
pub(super) struct Found {
    pub(super) at: Offset,
    pub(super) wait: Wait,
    /// Under the route's present key function, if the record is a copy.
    pub(super) key: KeyHash,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Reading,
    Indexing,
    /// The last owner's fence is committed again. If the group accepts that, all that was read is from earlier
    /// owners. Otherwise a successor's copies would look late.
    Proving,
    Erasing,
    /// This owner's fence is committed. Until then, the next owner would take its copies for late ones.
    Claiming,
    Done,
}

pub(super) struct Takeover {
    step: Step,
    last: Option<Fence>,
    own: Fence,
    found: BTreeMap<Name, Found>,
    /// Late copies, and postponements without a copy.
    litter: BTreeSet<Name>,
    eraser: Writer<Name>,
}

impl Takeover {
    pub(super) fn new(context: &StoreContext) -> Self {
        let (own, (found, litter, eraser)) = (Fence::new(context.writer(), Offset::new(0)), Default::default());
        Self { step: Step::Reading, last: context.last_fence(), own, found, litter, eraser }
    }

    pub(super) fn is_done(&self) -> bool {
        self.step == Step::Done
    }

    pub(super) fn fence(&self) -> Option<Fence> {
        match self.step {
            Step::Reading | Step::Indexing => None,
            Step::Proving | Step::Erasing => self.last,
            Step::Claiming | Step::Done => Some(self.own),
        }
    }

    pub(super) fn trouble(&self) -> &Trouble {
        self.eraser.trouble()
    }

    /// Takes in the topic's next record. `None` is a tombstone.
    pub(super) fn read(&mut self, name: Name, record: Option<Found>) {
        let Some(record) = record else {
            self.litter.remove(&name);
            self.found.remove(&name);
            return;
        };
        let is_late =
            |fence: Fence| matches!(name.part, Part::Copy(by) if by != fence.writer) && record.at >= fence.from;
        if !self.last.is_some_and(is_late) {
            self.found.insert(name, record);
        } else if !self.found.contains_key(&name) {
            self.litter.insert(name);
        }
    }

    pub(super) fn reached_end(&mut self, end: Offset) {
        // A topic that has become shorter may be in the middle of a restore, whose records would all look late.
        let has_shrunk = self.last.is_some_and(|last| (end.next()..NO_FENCE).contains(&last.from));
        (self.step, self.own.from) = (Step::Indexing, if has_shrunk { NO_FENCE } else { end });
    }

    /// Returns a failed write's cause, once.
    pub(super) fn advance(
        &mut self,
        (index, format, context): (&mut Index, &Format, &StoreContext),
        limits: &StoreLimits<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Failure> {
        let now = Millis::reached(limits.now().wall());
        let erase = |eraser: &mut Writer<Name>, name| {
            eraser.sent(name, vec![context.producer().send(format.tombstone(name))]);
        };
        loop {
            let is_committed = limits.committed_fence() == self.fence();
            self.step = match self.step {
                Step::Indexing => {
                    if (0..SLICE).all(|_| self.index_next(index)) {
                        cx.waker().wake_by_ref();
                        return Ok(());
                    }
                    if self.litter.is_empty() { Step::Claiming } else { Step::Proving }
                }
                Step::Proving if is_committed => {
                    self.report_late(format, context);
                    self.litter.iter().for_each(|name| erase(&mut self.eraser, *name));
                    Step::Erasing
                }
                Step::Erasing if self.litter.is_empty() => Step::Claiming,
                Step::Erasing => {
                    self.eraser.take_due(now).into_iter().for_each(|name| erase(&mut self.eraser, name));
                    let Some((name, result)) = self.eraser.poll(now, cx) else { return Ok(()) };
                    result?;
                    self.litter.remove(&name);
                    Step::Erasing
                }
                Step::Claiming if is_committed => {
                    self.eraser = Writer::default();
                    Step::Done
                }
                _ => return Ok(()),
            };
        }
    }

    fn report_late(&self, format: &Format, context: &StoreContext) {
        let mut late = self.litter.iter().filter(|name| name.part != Part::Postponement);
        let Some(first) = late.next() else { return };
        let cause =
            format!("{} has {} late copies from a member that had lost the partition", format.store, 1 + late.count());
        let error = ErrorEvent::new(Defer::ERROR, cause).with_partition(&format.source).with_offset(first.offset);
        context
            .source()
            .report(error.with_consequence("they are erased, since a later owner has dealt with their messages"));
    }

    /// Moves one message's records into the index. Returns false if none is left.
    fn index_next(&mut self, index: &mut Index) -> bool {
        let Some(message) = self.found.first_key_value().map(|(name, _)| name.message()) else { return false };
        let next = || self.found.first_entry().filter(|it| it.key().message() == message).map(|it| it.remove_entry());
        let mut records = Vec::from_iter(std::iter::from_fn(next));
        records.sort_by_key(|(_, record)| std::cmp::Reverse(record.at));
        let copy = records.iter().find_map(|(name, record)| match name.part {
            Part::Copy(writer) => Some((writer, record.at, record.key)),
            Part::Postponement => None,
        });
        let names = records.iter().map(|(name, _)| *name);
        match copy.zip(records.first()) {
            Some(((writer, at, key), (_, latest))) => {
                let id = Id { key, offset: message.0, check: message.1 };
                index.load(id, Entry::stored(latest.wait, at, writer), names);
            }
            None => self.litter.extend(names),
        }
        true
    }
}
