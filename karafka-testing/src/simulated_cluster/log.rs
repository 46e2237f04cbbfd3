//! One simulated partition's log.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use karafka_core::driver::Divergence;
use karafka_core::{Commit, LeaderEpoch, Message, Offset, SeekTarget};
use parking_lot::Mutex;

/// What has been written, and can't be read yet.
#[derive(Debug)]
pub(super) enum Slot {
    Message(Message),
    /// Its transaction is open, so readers stop here.
    Undecided(Message),
    /// So many offsets without a message.
    Hole(i64),
}

/// A log's messages and leader epochs. A consumer's copy sees later appends, but no truncation.
#[derive(Clone, Debug)]
pub(super) struct Records {
    /// In offset order, with holes.
    messages: Arc<Mutex<Vec<Message>>>,
    /// Each epoch with its first offset, in order. There is at least one.
    epochs: Vec<(LeaderEpoch, Offset)>,
}

fn index_of(messages: &[Message], offset: Offset) -> usize {
    messages.partition_point(|message| message.offset() < offset)
}

impl Records {
    /// The first messages within `offsets`, and how many more there are.
    pub(super) fn read(&self, offsets: Range<Offset>, max_messages: usize, max_bytes: usize) -> (Vec<Message>, usize) {
        let (messages, mut bytes) = (self.messages.lock(), 0);
        let within = &messages[index_of(&messages, offsets.start)..index_of(&messages, offsets.end)];
        let fits = |message: &&Message| {
            bytes += message.size();
            bytes - message.size() < max_bytes
        };
        let taken: Vec<_> = within.iter().take(max_messages).take_while(fits).cloned().collect();
        let left = within.len() - taken.len();
        (taken, left)
    }

    /// The last `count` messages below an offset.
    pub(super) fn before(&self, offset: Offset, count: usize) -> Vec<Message> {
        let messages = self.messages.lock();
        let end = index_of(&messages, offset);
        messages[end.saturating_sub(count)..end].to_vec()
    }

    /// The epoch in which the offset before `end` was written.
    pub(super) fn epoch_below(&self, end: Offset) -> Option<LeaderEpoch> {
        self.epochs.iter().rev().find(|(_, first)| *first < end).map(|(epoch, _)| *epoch)
    }
}

#[derive(Debug)]
pub(crate) struct Log {
    records: Records,
    pub(crate) start: Offset,
    /// The end for readers of what is committed.
    pub(crate) end: Offset,
    /// What lies from there on, each with the offset after it.
    unstable: VecDeque<(Slot, Offset)>,
}

impl Default for Log {
    fn default() -> Self {
        let records = Records { messages: Arc::default(), epochs: vec![(LeaderEpoch::new(0), Offset::default())] };
        Self { records, start: Offset::default(), end: Offset::default(), unstable: VecDeque::new() }
    }
}

impl Log {
    pub(super) fn records(&self) -> Records {
        self.records.clone()
    }

    pub(super) fn leader_epoch(&self) -> LeaderEpoch {
        self.records.epochs.last().map_or(LeaderEpoch::new(0), |(epoch, _)| *epoch)
    }

    /// Elects a leader whose log ends at `end`. No transaction may be open.
    pub(super) fn elect(&mut self, end: Offset) {
        let epoch = LeaderEpoch::new(self.leader_epoch().get() + 1);
        let (kept, _) = self.records.read(Offset::default()..end, usize::MAX, usize::MAX);
        (self.records.messages, self.end) = (Arc::new(Mutex::new(kept)), end);
        self.records.epochs.retain(|(_, first)| *first < end);
        self.records.epochs.push((epoch, end));
    }

    /// Where this log parts from one that reached `position` in `epoch`, if it does so below that.
    pub(super) fn divergence(&self, position: Offset, epoch: LeaderEpoch) -> Option<Divergence> {
        if epoch > self.leader_epoch() {
            return Some(Divergence::Everywhere);
        }
        let later = self.records.epochs.iter().find(|(other, _)| *other > epoch);
        let offset = later.map_or(self.end, |(_, first)| *first);
        let known = self.records.epochs.iter().map(|(known, _)| *known).rfind(|known| *known <= epoch);
        (offset < position).then(|| Divergence::At { offset, epoch: known.unwrap_or(epoch) })
    }

    pub(super) fn next_offset(&self) -> Offset {
        self.unstable.back().map_or(self.end, |(_, next)| *next)
    }

    pub(super) fn push(&mut self, slot: Slot) {
        let offsets = if let Slot::Hole(offsets) = slot { offsets } else { 1 };
        self.unstable.push_back((slot, Offset::new(self.next_offset().get() + offsets)));
    }

    pub(super) fn decide(&mut self, offset: Offset, committed: bool) {
        let index = self.unstable.partition_point(|(_, next)| *next <= offset);
        if let Some((slot, _)) = self.unstable.get_mut(index)
            && let Slot::Undecided(message) = slot
        {
            *slot = if committed { Slot::Message(message.clone()) } else { Slot::Hole(1) };
        }
    }

    /// Moves the end up to the first open transaction, and shows each message that it passes.
    pub(super) fn stabilise(&mut self, mut show: impl FnMut(&Message)) {
        let stable = self.unstable.iter().take_while(|(slot, _)| !matches!(slot, Slot::Undecided(_))).count();
        for (slot, next) in self.unstable.drain(..stable) {
            self.end = next;
            if let Slot::Message(message) = slot {
                show(&message);
                self.records.messages.lock().push(message);
            }
        }
    }

    /// The end comes with the leader's epoch, and any other offset with the epoch that it was written in.
    pub(super) fn find(&self, target: SeekTarget) -> Option<Commit> {
        let offset = match target {
            SeekTarget::Start => self.start,
            SeekTarget::Time(time) => {
                let messages = self.records.messages.lock();
                let kept = &messages[index_of(&messages, self.start)..];
                kept.iter().find(|message| message.timestamp() >= Some(time))?.offset()
            }
            _ => self.end,
        };
        Some(Commit::new(offset).with_leader_epoch(self.records.epoch_below(offset.next())))
    }
}
