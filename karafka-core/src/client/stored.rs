//! The offsets that a [`Client`](super::Client) on its own has stored, and what became of them.

use std::collections::BTreeMap;

use crate::error::KafkaError;
use crate::message::{Commit, Message, Offset, TopicPartition};

/// Orders assignments, stores and refusals, so that a waiting commit can tell its own result from
/// that of an earlier commit or another thread's.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stamp(u64);

impl Stamp {
    fn tick(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

struct Refusal {
    at: Stamp,
    of: Stamp,
    error: KafkaError,
}

#[derive(Default)]
struct Slot {
    assigned: Stamp,
    /// The lowest and the highest offset handed out in this assignment.
    handed: Option<(Offset, Offset)>,
    commit: Option<Commit>,
    stored: Stamp,
    acknowledged: Stamp,
    refusal: Option<Refusal>,
    /// Not sent yet, or sent and refused.
    unsent: bool,
    /// A seek allows the next offset stored to be lower.
    sought: bool,
}

/// What the broker had yet to acknowledge when a commit began to wait.
pub(super) struct Owed {
    since: Stamp,
    stores: Vec<(TopicPartition, Stamp)>,
}

/// A slot for each partition that is ours.
#[derive(Default)]
pub(super) struct StoredOffsets {
    slots: BTreeMap<TopicPartition, Slot>,
    clock: Stamp,
}

impl StoredOffsets {
    pub(super) fn assign(&mut self, partition: &TopicPartition) {
        self.slots.insert(partition.clone(), Slot { assigned: self.clock.tick(), ..Slot::default() });
    }

    pub(super) fn revoke(&mut self, partition: &TopicPartition) {
        self.slots.remove(partition);
    }

    pub(super) fn partitions(&self) -> impl Iterator<Item = &TopicPartition> {
        self.slots.keys()
    }

    pub(super) fn contains(&self, partition: &TopicPartition) -> bool {
        self.slots.contains_key(partition)
    }

    /// Notes messages of one partition, in offset order, that the caller is given.
    pub(super) fn hand_out(&mut self, messages: &[Message]) {
        if let (Some(first), Some(last)) = (messages.first(), messages.last())
            && let Some(slot) = self.slots.get_mut(first.topic_partition())
        {
            let (low, high) = slot.handed.unwrap_or((first.offset(), last.offset()));
            slot.handed = Some((low.min(first.offset()), high.max(last.offset())));
        }
    }

    /// False for a message that this assignment hasn't handed out. Other members may have committed
    /// far past one from an earlier assignment.
    pub(super) fn store(&mut self, message: &Message, metadata: &str) -> bool {
        let offset = message.offset();
        let has_handed = |slot: &&mut Slot| slot.handed.is_some_and(|(low, high)| (low..=high).contains(&offset));
        let Some(slot) = self.slots.get_mut(message.topic_partition()).filter(has_handed) else { return false };
        if slot.sought || slot.commit.as_ref().is_none_or(|old| old.offset() <= offset.next()) {
            slot.commit = Some(Commit::new(offset.next()).with_metadata(metadata));
            (slot.stored, slot.unsent, slot.sought) = (self.clock.tick(), true, false);
        }
        true
    }

    pub(super) fn note_seek(&mut self, partition: &TopicPartition) {
        self.slots.entry(partition.clone()).and_modify(|slot| slot.sought = true);
    }

    /// What the next commit carries, and the stamp to [`settle`](Self::settle) it with.
    pub(super) fn take_unsent(&mut self) -> (Vec<(TopicPartition, Commit)>, Stamp) {
        let unsent = self.slots.iter_mut().filter_map(|(partition, slot)| {
            std::mem::take(&mut slot.unsent).then(|| Some((partition.clone(), slot.commit.clone()?)))?
        });
        (unsent.collect(), self.clock)
    }

    /// Takes in the broker's answer for one partition of a commit.
    pub(super) fn settle(&mut self, partition: &TopicPartition, sent: Stamp, refusal: Option<&KafkaError>) {
        let Some(slot) = self.slots.get_mut(partition).filter(|slot| slot.assigned <= sent) else { return };
        match refusal {
            None => slot.acknowledged = sent,
            Some(error) => {
                slot.refusal = Some(Refusal { at: self.clock.tick(), of: sent, error: error.clone() });
                slot.unsent = true;
            }
        }
    }

    pub(super) fn owed(&self) -> Owed {
        let behind = self.slots.iter().filter(|(_, slot)| slot.acknowledged < slot.stored);
        Owed { since: self.clock, stores: behind.map(|(partition, slot)| (partition.clone(), slot.stored)).collect() }
    }

    /// Whether the broker has all that was owed, or a partition went first. `None` until that is known.
    pub(super) fn verdict(&self, owed: &Owed) -> Option<Result<bool, KafkaError>> {
        let mut verdict = Ok(true);
        for (partition, stored) in &owed.stores {
            match self.slots.get(partition).filter(|slot| slot.assigned < *stored) {
                None => verdict = verdict.and(Ok(false)),
                Some(slot) if slot.acknowledged >= *stored => {}
                Some(slot) => {
                    let refusal = slot.refusal.as_ref().filter(|it| it.at > owed.since && it.of >= *stored)?;
                    verdict = Err(refusal.error.clone());
                }
            }
        }
        Some(verdict)
    }
}
