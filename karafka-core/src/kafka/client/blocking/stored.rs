//! The offsets that a [`Client`](super::Client) on its own has stored, and what became of them.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::kafka::client::{CommitTracker, NextCommit};
use crate::model::error::KafkaError;
use crate::model::message::{Commit, LeaderEpoch, Message, Offset, TopicPartition};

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
    /// The lowest and the highest offset delivered in this assignment.
    handed: Option<(Offset, Offset)>,
    /// The latest leader epoch under which those were read.
    epoch: Option<LeaderEpoch>,
    commit: Option<Commit>,
    tracker: CommitTracker,
    stored: Stamp,
    /// The store that the last commit sent carries.
    carried: Stamp,
    acknowledged: Stamp,
    refusal: Option<Refusal>,
    /// A seek allows the next offset stored to be lower.
    sought: bool,
}

/// The stores that the broker had yet to acknowledge when a caller began to wait for a commit.
pub(super) struct Owed {
    since: Stamp,
    stores: Vec<(TopicPartition, Stamp)>,
}

/// A slot for each assigned partition.
#[derive(Default)]
pub(super) struct StoredOffsets {
    slots: BTreeMap<TopicPartition, Slot>,
    clock: Stamp,
}

impl StoredOffsets {
    pub(super) fn assign(&mut self, partition: &TopicPartition) {
        self.slots.insert(partition.clone(), Slot { assigned: self.clock.tick(), ..Slot::default() });
    }

    /// Forgets all of a partition, and stores offset 0 for it.
    pub(super) fn store_start(&mut self, partition: &TopicPartition) {
        let (assigned, commit) = (self.clock.tick(), Some(Commit::new(Offset::new(0))));
        let slot = Slot { assigned, commit, stored: self.clock.tick(), ..Slot::default() };
        self.slots.insert(partition.clone(), slot);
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
    pub(super) fn hand_out(&mut self, messages: &[Message], epoch: Option<LeaderEpoch>) {
        if let (Some(first), Some(last)) = (messages.first(), messages.last())
            && let Some(slot) = self.slots.get_mut(first.topic_partition())
        {
            let (low, high) = slot.handed.unwrap_or((first.offset(), last.offset()));
            slot.handed = Some((low.min(first.offset()), high.max(last.offset())));
            slot.epoch = epoch;
        }
    }

    /// The log no longer has what was handed out from `offset` on, so no commit may pass that.
    pub(super) fn forget_from(&mut self, partition: &TopicPartition, offset: Offset) {
        let Some(slot) = self.slots.get_mut(partition) else { return };
        slot.handed = slot
            .handed
            .filter(|(low, _)| *low < offset)
            .map(|(low, high)| (low, high.min(Offset::new(offset.get() - 1))));
    }

    /// False for a message that this assignment hasn't handed out. Other members may have committed
    /// far past one from an earlier assignment.
    pub(super) fn store(&mut self, message: &Message, metadata: &str) -> bool {
        let offset = message.offset();
        let has_handed = |slot: &&mut Slot| slot.handed.is_some_and(|(low, high)| (low..=high).contains(&offset));
        let Some(slot) = self.slots.get_mut(message.topic_partition()).filter(has_handed) else { return false };
        if slot.sought || slot.commit.as_ref().is_none_or(|old| old.offset() <= offset.next()) {
            slot.commit = Some(Commit::new(offset.next()).with_leader_epoch(slot.epoch).with_metadata(metadata));
            (slot.stored, slot.sought) = (self.clock.tick(), false);
        }
        true
    }

    pub(super) fn note_seek(&mut self, partition: &TopicPartition) {
        self.slots.entry(partition.clone()).and_modify(|slot| {
            slot.sought = true;
            slot.tracker.partition_moved();
        });
    }

    /// What the next commit carries, and the stamp to [`settle`](Self::settle) it with. No other
    /// commit may be in flight. A `last` one doesn't wait for the copies of one that timed out.
    pub(super) fn take_unsent(&mut self, last: bool) -> (Vec<(TopicPartition, Commit)>, Stamp) {
        let unsent = self.slots.iter_mut().filter_map(|(partition, slot)| {
            let commit = match slot.tracker.next() {
                NextCommit::Repeat(commit) if !last => Some(commit.clone()),
                NextCommit::After(_) if !last => None,
                _ if slot.acknowledged < slot.stored => {
                    slot.carried = slot.stored;
                    // After a seek, the stored offset is that of the old position until the next store.
                    if !slot.sought {
                        slot.tracker.sent(true);
                    }
                    slot.commit.clone()
                }
                _ => None,
            };
            Some((partition.clone(), commit?))
        });
        (unsent.collect(), self.clock)
    }

    /// Takes in the broker's answer for one partition of a commit.
    pub(super) fn settle(
        &mut self,
        partition: &TopicPartition,
        commit: &Commit,
        sent: Stamp,
        refusal: Option<&KafkaError>,
        now: Instant,
    ) {
        let Some(slot) = self.slots.get_mut(partition).filter(|slot| slot.assigned <= sent) else { return };
        match refusal {
            None => {
                slot.tracker.acknowledge(commit.clone(), now);
                slot.acknowledged = slot.carried;
            }
            Some(error) => {
                slot.tracker.reject(commit, error);
                slot.refusal = Some(Refusal { at: self.clock.tick(), of: sent, error: error.clone() });
            }
        }
    }

    /// Returns whether a stored offset has just stopped being held back by a commit that timed out.
    pub(super) fn expire(&mut self, now: Instant) -> bool {
        let is_freed = |slot: &mut Slot| slot.tracker.expire(now) && slot.acknowledged < slot.stored;
        self.slots.values_mut().map(is_freed).fold(false, |any, is_freed| any | is_freed)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.slots.values().filter_map(|slot| slot.tracker.deadline()).min()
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
