//! One simulated partition's log.

use std::collections::VecDeque;

use karafka_core::{Message, Offset, SeekTarget};

/// What has been written, and can't be read yet.
#[derive(Debug)]
pub(super) enum Slot {
    Message(Message),
    /// Its transaction is open, so readers stop here.
    Undecided(Message),
    /// So many offsets without a message.
    Hole(i64),
}

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// In offset order, with holes. Those below `start` are kept for the reader of a test alone.
    pub(crate) messages: Vec<Message>,
    pub(crate) start: Offset,
    /// The end for readers of what is committed.
    pub(crate) end: Offset,
    /// What lies from there on, each with the offset after it.
    unstable: VecDeque<(Slot, Offset)>,
}

impl Log {
    pub(crate) fn index_of(&self, offset: Offset) -> usize {
        self.messages.partition_point(|message| message.offset() < offset)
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

    /// Moves the end up to the first open transaction, and returns the messages that it passes.
    pub(super) fn stabilise(&mut self) -> &[Message] {
        let before = self.messages.len();
        let stable = self.unstable.iter().take_while(|(slot, _)| !matches!(slot, Slot::Undecided(_))).count();
        for (slot, next) in self.unstable.drain(..stable) {
            self.end = next;
            if let Slot::Message(message) = slot {
                self.messages.push(message);
            }
        }
        &self.messages[before..]
    }

    pub(super) fn find(&self, target: SeekTarget) -> Option<Offset> {
        match target {
            SeekTarget::Start => Some(self.start),
            SeekTarget::Time(time) => {
                let kept = &self.messages[self.index_of(self.start)..];
                kept.iter().find(|message| message.timestamp() >= Some(time)).map(Message::offset)
            }
            _ => Some(self.end),
        }
    }
}
