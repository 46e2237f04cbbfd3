//! A partition's unfinished messages, each linked to the next of its key. A key costs nothing
//! beyond its messages, and is forgotten with the last of them.

use std::cmp::{Ordering, Reverse};
use std::collections::{BinaryHeap, HashMap, VecDeque};

use karafka_core::Offset;

/// Below this many slots, unused room isn't worth giving back.
const SMALL: usize = 4096;

/// An unfinished message. They sort by offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Link {
    pub(super) offset: Offset,
    slot: u32,
}

impl Ord for Link {
    /// As one number, which takes no branch. A heap's comparisons can't be predicted.
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let number = |link: &Self| i128::from(link.offset.get()) << 64 | i128::from(link.slot);
        number(self).cmp(&number(other))
    }
}

impl PartialOrd for Link {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone, Copy, Debug)]
struct Node {
    offset: Offset,
    /// The key's hash. Keys that share one share their order, which is safe.
    key: Option<u64>,
    next: Option<u32>,
    /// An earlier message of its key is unfinished.
    blocked: bool,
    in_job: bool,
}

#[derive(Debug, Default)]
pub(super) struct Chains {
    nodes: Vec<Node>,
    free: Vec<u32>,
    /// Each key's last message.
    tails: HashMap<u64, u32, foldhash::fast::RandomState>,
    /// The messages that can start: those that could on arrival, which come in order, and the others.
    arrived: VecDeque<Link>,
    unblocked: BinaryHeap<Reverse<Link>>,
}

impl Chains {
    pub(super) fn len(&self) -> usize {
        self.nodes.len() - self.free.len()
    }

    /// How many keys have a message that can start.
    pub(super) fn ready(&self) -> usize {
        self.arrived.len() + self.unblocked.len()
    }

    /// Adds a message that comes after all the others of its key.
    pub(super) fn push(&mut self, offset: Offset, key: Option<u64>) {
        // The budget keeps a partition far below four billion messages.
        let slot = self.free.pop().unwrap_or(self.nodes.len() as u32);
        let previous = key.and_then(|key| self.tails.insert(key, slot));
        let node = Node { offset, key, next: None, blocked: previous.is_some(), in_job: false };
        match self.nodes.get_mut(slot as usize) {
            Some(vacant) => *vacant = node,
            None => self.nodes.push(node),
        }
        match previous {
            Some(previous) => self.nodes[previous as usize].next = Some(slot),
            None if self.arrived.back().is_none_or(|last| last.offset < offset) => {
                self.arrived.push_back(Link { offset, slot })
            }
            // It was deferred, and is due.
            None => self.unblocked.push(Reverse(Link { offset, slot })),
        }
    }

    /// The oldest message that can start.
    pub(super) fn oldest(&self) -> Option<Link> {
        self.arrived.front().copied().into_iter().chain(self.unblocked.peek().map(|link| link.0)).min()
    }

    /// Takes it out of those that can start.
    pub(super) fn pop(&mut self) -> Option<Link> {
        let oldest = self.oldest()?;
        if self.arrived.front() == Some(&oldest) {
            self.arrived.pop_front()
        } else {
            self.unblocked.pop().map(|link| link.0)
        }
    }

    /// Takes out a message from anywhere among those that can start: the newest for `turn` 0, and then others that are
    /// spread evenly. So a run of bad messages, wherever it lies, doesn't get all of an outage's probes.
    pub(super) fn pop_anywhere(&mut self, turn: u32) -> Option<Link> {
        const GOLDEN_RATIO: u32 = 0x9e37_79b9;
        let from_back = (u64::from(turn.wrapping_mul(GOLDEN_RATIO)) * self.ready() as u64) >> u32::BITS;
        let index = self.ready().checked_sub(1 + from_back as usize)?;
        if let Some(index) = index.checked_sub(self.unblocked.len()) {
            return self.arrived.remove(index);
        }
        let mut unblocked = std::mem::take(&mut self.unblocked).into_vec();
        let Reverse(link) = unblocked.swap_remove(index);
        self.unblocked = unblocked.into();
        Some(link)
    }

    /// A job has the message. Returns the next of its key.
    pub(super) fn lend(&mut self, link: Link) -> Option<Link> {
        let node = &mut self.nodes[link.slot as usize];
        node.in_job = true;
        node.next.map(|slot| Link { offset: self.nodes[slot as usize].offset, slot })
    }

    /// Whether the message is the first of its key.
    pub(super) fn is_first(&self, link: Link) -> bool {
        !self.nodes[link.slot as usize].blocked
    }

    /// The message is in no job, but can't start until it is [put back](Self::put_back).
    pub(super) fn set_aside(&mut self, link: Link) {
        self.nodes[link.slot as usize].in_job = false;
    }

    /// The message is in no job, and can start as soon as it is the first of its key.
    pub(super) fn put_back(&mut self, link: Link) {
        self.set_aside(link);
        if self.is_first(link) {
            self.unblocked.push(Reverse(link));
        }
    }

    /// Forgets the first message of a key.
    pub(super) fn finish(&mut self, link: Link) {
        let Node { key, next, .. } = self.nodes[link.slot as usize];
        self.free.push(link.slot);
        if let Some(slot) = next {
            let next = &mut self.nodes[slot as usize];
            next.blocked = false;
            if !next.in_job {
                self.unblocked.push(Reverse(Link { offset: next.offset, slot }));
            }
        } else if let Some(key) = key {
            self.tails.remove(&key);
        }
        if self.nodes.len() > SMALL && self.len() == 0 {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_follows_the_keys_in_flight() {
        let mut chains = Chains::default();
        chains.push(0.into(), Some(0));
        let stuck = chains.pop();
        for number in 1..100_000 {
            chains.push(number.into(), Some(number.unsigned_abs()));
            let link = chains.pop().unwrap();
            chains.finish(link);
        }
        assert_eq!((stuck.map(|link| link.offset), chains.nodes.len(), chains.tails.len()), (Some(0.into()), 2, 1));
    }
}
