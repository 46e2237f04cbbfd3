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
use crate::error::KafkaError;
use crate::message::{Commit, LeaderEpoch, Offset, TopicPartition};
use crate::native::{NativeConsumer, PartitionQueue, Taken};
use crate::protocol::{Divergence, Drained};

/// A seek is refused until librdkafka has started the partition, a moment after the assignment.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// A partition that refuses seeks for this long has halted, and a pause has purged the error.
const PRESUMED_HALTED: Duration = Duration::from_secs(3);
/// Where librdkafka puts a partition that has no position yet. It is paused, so this is never fetched.
const PLACEHOLDER: Offset = Offset::new(0);
/// How long a partition is left alone after a fetch that failed.
const REST: Duration = Duration::from_secs(1);
/// For how long a leader must deny the epoch that was read. One that has been deposed and doesn't
/// know it yet does so too, and believing it would repeat the whole log.
const DEPOSED_LEADER: Duration = Duration::from_secs(15);

struct Feed {
    queue: PartitionQueue,
    /// The offset after the last one delivered. It stays paused until it is given one.
    next: Option<Offset>,
    /// The latest leader epoch under which the log below `next` was read.
    epoch: Option<LeaderEpoch>,
    /// Since when the leader has been saying that its log diverges below `next`.
    diverges_since: Option<Instant>,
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

    fn position(&self) -> Option<Commit> {
        Some(Commit::new(self.next?).with_leader_epoch(self.epoch))
    }

    fn move_to(&mut self, offset: Offset, epoch: Option<LeaderEpoch>) {
        // What vouches for an offset vouches for those below it.
        let epoch = epoch.or(self.epoch.filter(|_| Some(offset) <= self.next));
        self.diverges_since.take_if(|_| (self.next, self.epoch) != (Some(offset), epoch));
        (self.next, self.epoch) = (Some(offset), epoch);
    }

    /// librdkafka's verdict may be about a position from before a seek, or about its own, which is
    /// ahead of ours. So ours is validated once more before anybody is told.
    fn confirms(&mut self, divergence: Divergence, now: Instant) -> bool {
        let patience = if divergence == Divergence::Everywhere { DEPOSED_LEADER } else { Duration::ZERO };
        let confirmed = self.epoch.is_none() || self.diverges_since.is_some_and(|since| now - since >= patience);
        self.diverges_since.get_or_insert(now);
        confirmed
    }
}

pub(super) struct Feeds {
    feeds: BTreeMap<TopicPartition, Feed>,
    /// Partitions whose wish isn't met yet.
    stale: BTreeSet<TopicPartition>,
    /// What librdkafka has paused. A pause outlives the assignment, and so each begins with one.
    paused: BTreeSet<TopicPartition>,
    /// Partitions whose fetch has failed, and when they try again.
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
                Feed {
                    queue,
                    next: None,
                    epoch: None,
                    diverges_since: None,
                    flowing: false,
                    halted: false,
                    refused_since: None,
                },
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
    pub(super) fn steer(&mut self, partition: &TopicPartition, flowing: Option<bool>, from: Option<&Commit>) {
        if let Some(feed) = self.feeds.get_mut(partition) {
            feed.flowing = flowing.unwrap_or(feed.flowing);
            from.into_iter().for_each(|from| feed.move_to(from.offset(), from.leader_epoch()));
            self.stale.insert(partition.clone());
            self.resting.remove(partition);
        }
    }

    /// Pauses a partition until it is given a new position.
    pub(super) fn forget_position(&mut self, partition: &TopicPartition) {
        self.steer(partition, Some(false), None);
        self.feeds.entry(partition.clone()).and_modify(|feed| (feed.next, feed.epoch) = (None, None));
    }

    /// The latest leader epoch under which a partition was read.
    pub(super) fn epoch(&self, partition: &TopicPartition) -> Option<LeaderEpoch> {
        self.feeds.get(partition)?.epoch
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
        paused.map(|feed| feed.halted |= feed.queue.discard()).is_some()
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
        let Taken { messages, end, epochs, errors, failed, halted, divergence } =
            feed.queue.drain(feed.next, feed.epoch, max_messages, max_bytes);
        if let Some(next) = end.or(messages.last().map(|last| last.offset().next())) {
            (feed.next, feed.diverges_since) = (Some(next), None);
        }
        feed.epoch = epochs.last().map(|(_, epoch)| *epoch).or(feed.epoch);
        feed.halted |= halted;
        let out_of_range = halted && divergence.is_none_or(|divergence| feed.confirms(divergence, Instant::now()));
        if out_of_range {
            (feed.epoch, feed.diverges_since) = (None, None);
        } else if halted || failed {
            self.stale.insert(partition.clone());
            // librdkafka skips a bad batch or fetches it again without a break, and says only once that
            // it may not read the topic. A pause undoes all three.
            if failed || divergence == Some(Divergence::Everywhere) {
                self.resting.insert(partition.clone(), Instant::now() + REST);
            }
        }
        let (left, divergence) = (feed.queue.len(), divergence.filter(|_| out_of_range));
        let failure = errors.last().filter(|_| failed).cloned();
        (Drained { messages, end, left, out_of_range, divergence, failure, epochs }, errors)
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
        let targets: Vec<_> = partitions
            .iter()
            .filter_map(|partition| Some((partition.clone(), self.feeds[partition].position()?)))
            .collect();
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
        // An assignment's position is not validated, so nothing may be fetched before the seek.
        client.pause(&again)?;
        self.paused.extend(again.iter().cloned());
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
