//! Keeps each assigned partition's fetching in the state that its reader wants.
//!
//! Requests only record a wish. [`Feeds::sync`] carries them out together and tries again where
//! librdkafka refuses, and a partition yields nothing until its wish has been met. So a failed seek
//! can delay messages, but not skip them.
//!
//! librdkafka numbers the operations on a partition, and silently drops one that is overtaken by a
//! later one from another thread. So a partition is resumed only once a seek has shown that it has
//! started, and is resumed again after each rebalance, which begins with a pause by librdkafka.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::doorbell::Doorbell;
use crate::error::{ErrorCode, KafkaError};
use crate::message::{Offset, TopicPartition};
use crate::native::{NativeConsumer, PartitionQueue};
use crate::protocol::Drained;

/// A seek is refused until librdkafka has started the partition, a moment after the assignment.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// A partition that refuses seeks for this long has halted, and a pause has purged the error.
const PRESUMED_HALTED: Duration = Duration::from_secs(3);
/// Where librdkafka puts a partition that has no position yet. It is paused, so this is never fetched.
const PLACEHOLDER: Offset = Offset::new(0);
/// How long a partition is left alone after a batch that can't be read.
const REST: Duration = Duration::from_secs(1);

struct Feed {
    queue: PartitionQueue,
    /// The offset after the last one delivered. It stays paused until it is given one.
    next: Option<Offset>,
    flowing: bool,
    /// librdkafka stopped fetching at an offset out of range. Only a new assignment restarts it.
    halted: bool,
    refused_since: Option<Instant>,
}

impl Feed {
    /// Where it goes on from, if it should be fetched.
    fn wanted(&self) -> Option<Offset> {
        self.next.filter(|_| self.flowing)
    }
}

pub(super) struct Feeds {
    feeds: BTreeMap<TopicPartition, Feed>,
    /// Partitions whose wish isn't met yet.
    stale: BTreeSet<TopicPartition>,
    /// What librdkafka has paused. A pause outlives the assignment, and so each begins with one.
    paused: BTreeSet<TopicPartition>,
    /// Partitions that have met a batch that can't be read, and when they try it again.
    resting: BTreeMap<TopicPartition, Instant>,
    readable: Arc<Mutex<Vec<TopicPartition>>>,
    doorbell: Arc<Doorbell>,
    incremental: bool,
}

impl Feeds {
    pub(super) fn new(doorbell: Arc<Doorbell>, incremental: bool) -> Self {
        Self {
            feeds: BTreeMap::new(),
            stale: BTreeSet::new(),
            paused: BTreeSet::new(),
            resting: BTreeMap::new(),
            readable: Arc::default(),
            doorbell,
            incremental,
        }
    }

    pub(super) fn partitions(&self) -> impl Iterator<Item = &TopicPartition> {
        self.feeds.keys()
    }

    pub(super) fn is_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// Takes partitions on, paused.
    pub(super) fn assign(&mut self, client: &NativeConsumer, partitions: &[TopicPartition]) -> Result<(), KafkaError> {
        for partition in partitions {
            // Two handles on one queue would remove each other's callback.
            self.feeds.remove(partition);
            let (readable, doorbell, name) =
                (Arc::clone(&self.readable), Arc::clone(&self.doorbell), partition.clone());
            let signal = move || {
                readable.lock().push(name.clone());
                doorbell.ring();
            };
            let queue = client.partition_queue(partition, Box::new(signal))?;
            self.feeds.insert(
                partition.clone(),
                Feed { queue, next: None, flowing: false, halted: false, refused_since: None },
            );
        }
        if let Some((partition, error)) = client.pause(partitions)?.pop() {
            return Err(error.during(format_args!("cannot pause {partition}")));
        }
        self.paused.extend(partitions.iter().cloned());
        client.assign(partitions.iter().map(|partition| (partition, PLACEHOLDER)), self.incremental)?;
        self.reposition_all();
        Ok(())
    }

    pub(super) fn unassign(
        &mut self,
        client: &NativeConsumer,
        partitions: &[TopicPartition],
    ) -> Result<(), KafkaError> {
        for partition in partitions {
            self.feeds.remove(partition);
            self.stale.remove(partition);
            self.paused.remove(partition);
        }
        if !self.incremental {
            self.feeds.clear();
            self.stale.clear();
            self.paused.clear();
        }
        client.unassign(partitions, self.incremental)?;
        self.reposition_all();
        Ok(())
    }

    /// A rebalance pauses every partition, discards what was prefetched, and goes on from
    /// librdkafka's own idea of our position, up to a second later. A seek makes that exact and prompt.
    fn reposition_all(&mut self) {
        self.stale.extend(self.feeds.iter().filter(|(_, feed)| feed.flowing).map(|(partition, _)| partition.clone()));
    }

    /// Changes whether a partition flows, or where it goes on from, or both.
    pub(super) fn steer(&mut self, partition: &TopicPartition, flowing: Option<bool>, from: Option<Offset>) {
        if let Some(feed) = self.feeds.get_mut(partition) {
            feed.flowing = flowing.unwrap_or(feed.flowing);
            feed.next = from.or(feed.next);
            self.stale.insert(partition.clone());
            self.resting.remove(partition);
        }
    }

    pub(super) fn end_rests(&mut self, now: Instant) {
        self.resting.retain(|partition, until| {
            if *until <= now && self.feeds.contains_key(partition) {
                self.stale.insert(partition.clone());
            }
            *until > now
        });
    }

    fn flows(&self, partition: &TopicPartition) -> bool {
        self.feeds.get(partition).and_then(Feed::wanted).is_some() && !self.resting.contains_key(partition)
    }

    pub(super) fn take_readable(&mut self) -> Vec<TopicPartition> {
        let mut readable = std::mem::take(&mut *self.readable.lock());
        // A fetch that was in flight may land after the pause.
        readable.retain(|partition| !self.discard_if_paused(partition));
        readable
    }

    fn discard_if_paused(&mut self, partition: &TopicPartition) -> bool {
        let paused = self.feeds.get_mut(partition).filter(|_| self.paused.contains(partition));
        paused.map(|feed| feed.queue.discard()).is_some()
    }

    pub(super) fn drain(
        &mut self,
        partition: &TopicPartition,
        max_messages: usize,
        max_bytes: usize,
    ) -> (Drained, Vec<KafkaError>) {
        let is_ready = self.flows(partition) && !self.stale.contains(partition);
        let Some(feed) = self.feeds.get_mut(partition).filter(|_| is_ready) else {
            return Default::default();
        };
        let mut taken = feed.queue.drain(feed.next, max_messages, max_bytes);
        feed.next = taken.end.or(taken.messages.last().map(|last| last.offset().next())).or(feed.next);
        let out_of_range = taken.errors.iter().any(|error| error.code() == ErrorCode::OFFSET_RESET);
        taken.errors.retain(|error| error.code() != ErrorCode::OFFSET_RESET);
        feed.halted |= out_of_range;
        // librdkafka either skips the batch or fetches it again without a break. A pause undoes both.
        if taken.bad_batch {
            self.resting.insert(partition.clone(), Instant::now() + REST);
            self.stale.insert(partition.clone());
        }
        (Drained { messages: taken.messages, end: taken.end, left: feed.queue.len(), out_of_range }, taken.errors)
    }

    /// Carries out the wishes. `undisturbed` says that no rebalance or commit is under way: an
    /// assignment made during a rebalance would be taken for the answer to it.
    pub(super) fn sync(&mut self, client: &NativeConsumer, undisturbed: bool, now: Instant) -> Result<(), KafkaError> {
        let (flowing, still): (Vec<_>, Vec<_>) =
            self.stale.iter().cloned().partition(|partition| self.flows(partition));
        self.pause(client, still)?;
        if undisturbed {
            self.revive(client, &flowing)?;
        }
        // Resuming first could fetch at the old position while the seek is being refused.
        let mut placed = self.seek(client, flowing, now)?;
        if !placed.is_empty() {
            // Not only those that we paused, as an earlier resume may have been dropped.
            let failed = client.resume(&placed)?;
            placed.retain(|partition| failed.iter().all(|(other, _)| other != partition));
            let woken = placed.iter().filter(|partition| self.paused.remove(partition)).cloned().collect();
            // A resume alone doesn't wake the thread that fetches; a seek does.
            self.seek(client, woken, now)?;
        }
        // Except a seek to offset 0, for which any request to the leader will do. Nobody awaits request 0.
        let at_zero: Vec<_> =
            placed.iter().filter(|partition| self.feeds[*partition].next.is_some_and(|next| next == 0)).collect();
        if !at_zero.is_empty() {
            client.find_offsets(
                0,
                at_zero.into_iter().map(|partition| (partition, -1)),
                false,
                Duration::from_secs(1),
            )?;
        }
        for partition in &placed {
            self.stale.remove(partition);
        }
        if !placed.is_empty() {
            // A queue that wasn't empty signals nothing when more arrives.
            self.readable.lock().extend(placed);
            self.doorbell.ring();
        }
        Ok(())
    }

    fn pause(&mut self, client: &NativeConsumer, partitions: Vec<TopicPartition>) -> Result<(), KafkaError> {
        let running: Vec<_> = partitions.iter().filter(|partition| !self.paused.contains(partition)).cloned().collect();
        let failed = if running.is_empty() { Vec::new() } else { client.pause(&running)? };
        for partition in partitions.into_iter().filter(|partition| failed.iter().all(|(other, _)| other != partition)) {
            self.stale.remove(&partition);
            self.paused.insert(partition.clone());
            self.discard_if_paused(&partition);
        }
        Ok(())
    }

    /// Returns the partitions that are now where they should be.
    fn seek(
        &mut self,
        client: &NativeConsumer,
        mut partitions: Vec<TopicPartition>,
        now: Instant,
    ) -> Result<Vec<TopicPartition>, KafkaError> {
        partitions.retain(|partition| !self.feeds[partition].halted);
        let targets: Vec<_> =
            partitions.iter().filter_map(|partition| Some((partition.clone(), self.feeds[partition].next?))).collect();
        let refused: BTreeMap<_, _> =
            if targets.is_empty() { BTreeMap::new() } else { client.seek(&targets)?.into_iter().collect() };
        partitions.retain(|partition| {
            let Some(feed) = self.feeds.get_mut(partition) else { return false };
            let was_refused = refused.contains_key(partition);
            feed.refused_since = was_refused.then(|| feed.refused_since.unwrap_or(now));
            feed.halted = feed.refused_since.is_some_and(|since| now - since > PRESUMED_HALTED);
            !was_refused
        });
        Ok(partitions)
    }

    /// Assigns halted partitions again, at the offsets wanted.
    fn revive(&mut self, client: &NativeConsumer, flowing: &[TopicPartition]) -> Result<(), KafkaError> {
        let halted: Vec<_> = flowing.iter().filter(|partition| self.feeds[*partition].halted).cloned().collect();
        if halted.is_empty() {
            return Ok(());
        }
        // An eager group can only replace its whole assignment.
        let again = if self.incremental { halted } else { self.feeds.keys().cloned().collect() };
        if self.incremental {
            client.unassign(&again, true)?;
        }
        let start = |partition| (partition, self.feeds[partition].next.unwrap_or(PLACEHOLDER));
        client.assign(again.iter().map(start), self.incremental)?;
        for partition in again {
            if let Some(feed) = self.feeds.get_mut(&partition) {
                (feed.halted, feed.refused_since) = (false, None);
                self.stale.insert(partition);
            }
        }
        Ok(())
    }
}
