//! One simulated partition's log.

use karafka_core::{Message, Offset, SeekTarget};

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// In offset order, with holes. Those below `start` are kept for the reader of a test alone.
    pub(crate) messages: Vec<Message>,
    pub(crate) start: Offset,
    pub(crate) end: Offset,
}

impl Log {
    pub(crate) fn index_of(&self, offset: Offset) -> usize {
        self.messages.partition_point(|message| message.offset() < offset)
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
