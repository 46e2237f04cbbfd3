//! Keeps each assigned partition's fetching in librdkafka in the state that the client wants.
//!
//! [`FetchStates::update`] only records the wanted state. [`FetchStates::sync`] applies all changes
//! together and retries those that librdkafka refuses, and a partition yields nothing until then. So a
//! failed seek can delay messages, but not skip them.
//!
//! librdkafka numbers the operations on a partition, and silently drops one that is overtaken by a
//! later one from another thread. So a partition is resumed only once a seek has shown that it has
//! started, and is resumed again after each rebalance, which begins with a pause by librdkafka.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use litemap::LiteMap;
use parking_lot::Mutex;

use super::LONGEST_LIST;
use crate::kafka::ffi::{NativeConsumer, PartitionQueue};
use crate::model::error::KafkaError;
use crate::model::message::{Commit, LeaderEpoch, Offset, TopicPartition};
use crate::model::protocol::{Divergence, Drained};
use crate::model::wakeup::Wakeup;

/// A seek is refused until librdkafka has started the partition, a moment after the assignment.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// A partition that refuses seeks for this long has halted, and a pause has purged the error.
const PRESUMED_HALTED: Duration = Duration::from_secs(3);
/// Where librdkafka puts a partition that has no position yet. It is paused, so this is never fetched.
const PLACEHOLDER: Offset = Offset::new(0);
/// How long a partition is left alone after a fetch that failed.
const FAILURE_BACKOFF: Duration = Duration::from_secs(1);
/// For how long a leader must deny the epoch that was read. A deposed leader that doesn't
/// know it yet denies it too, and believing it would repeat the whole log.
const DEPOSED_LEADER: Duration = Duration::from_secs(15);

struct FetchState {
    queue: PartitionQueue,
    /// The offset after the last one delivered. The partition stays paused until it has one.
    next: Option<Offset>,
    /// The latest leader epoch under which the log below `next` was read.
    epoch: Option<LeaderEpoch>,
    /// Since when the leader has been saying that its log diverges below `next`.
    diverges_since: Option<Instant>,
    enabled: bool,
    /// librdkafka stopped fetching at an offset out of range, as `auto.offset.reset=error` tells it to. It refuses to
    /// seek a halted partition, so only a new assignment restarts the fetching.
    halted: bool,
    refused_since: Option<Instant>,
}

impl FetchState {
    fn paused(queue: PartitionQueue) -> Self {
        Self {
            queue,
            next: None,
            epoch: None,
            diverges_since: None,
            enabled: false,
            halted: false,
            refused_since: None,
        }
    }

    /// The offset to fetch from, if the partition should be fetched.
    fn wanted(&self) -> Option<Offset> {
        self.next.filter(|_| self.enabled)
    }

    fn position(&self) -> Option<Commit> {
        Some(Commit::new(self.next?).with_leader_epoch(self.epoch))
    }

    fn move_to(&mut self, offset: Offset, epoch: Option<LeaderEpoch>) {
        // An epoch that is valid for an offset is valid for the offsets below it too.
        let epoch = epoch.or(self.epoch.filter(|_| Some(offset) <= self.next));
        self.diverges_since.take_if(|_| (self.next, self.epoch) != (Some(offset), epoch));
        (self.next, self.epoch) = (Some(offset), epoch);
    }

    /// librdkafka's verdict may be about a position from before a seek, or about its own, which is
    /// ahead of ours. So ours is validated once more before anybody is told.
    fn confirms(&mut self, divergence: Divergence, now: Instant) -> bool {
        let wait = if divergence == Divergence::Everywhere { DEPOSED_LEADER } else { Duration::ZERO };
        let confirmed = self.epoch.is_none() || self.diverges_since.is_some_and(|since| now - since >= wait);
        self.diverges_since.get_or_insert(now);
        confirmed
    }
}

#[derive(Default)]
pub(super) struct FetchStates {
    states: BTreeMap<TopicPartition, FetchState>,
    /// Partitions that are not in their wanted state yet.
    pending: BTreeSet<TopicPartition>,
    /// What librdkafka has paused. A pause outlives the assignment, and so each begins with one.
    paused: BTreeSet<TopicPartition>,
    /// Partitions whose fetch has failed, and when they try again.
    backing_off: LiteMap<TopicPartition, Instant>,
    readable: Arc<Mutex<Vec<TopicPartition>>>,
    wakeup: Arc<Wakeup>,
    incremental: bool,
}

impl FetchStates {
    pub(super) fn new(wakeup: Arc<Wakeup>, incremental: bool) -> Self {
        Self { wakeup, incremental, ..Self::default() }
    }

    /// When to [`sync`](Self::sync) again.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let retry = (!self.pending.is_empty()).then(|| now + RETRY_INTERVAL);
        retry.or_else(|| self.backing_off.values().min().copied())
    }

    /// Takes partitions on, paused.
    pub(super) fn assign(&mut self, client: &NativeConsumer, partitions: &[TopicPartition]) -> Result<(), KafkaError> {
        for partition in partitions {
            // Two handles on one queue would remove each other's callback.
            self.states.remove(partition);
            let (readable, wakeup, name) = (Arc::clone(&self.readable), Arc::clone(&self.wakeup), partition.clone());
            let signal = move || {
                readable.lock().push(name.clone());
                wakeup.wake();
            };
            let queue = client.partition_queue(partition, Arc::new(signal))?;
            self.states.insert(partition.clone(), FetchState::paused(queue));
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
            self.states.remove(partition);
            self.pending.remove(partition);
            self.paused.remove(partition);
        }
        if !self.incremental {
            self.states.clear();
            self.pending.clear();
            self.paused.clear();
        }
        client.unassign(partitions, self.incremental)?;
        self.reposition_all();
        Ok(())
    }

    /// A rebalance pauses every partition, discards what was prefetched, and goes on from
    /// librdkafka's own idea of our position, up to a second later. A seek makes that exact and prompt.
    fn reposition_all(&mut self) {
        self.pending
            .extend(self.states.iter().filter(|(_, state)| state.enabled).map(|(partition, _)| partition.clone()));
    }

    /// Pauses or resumes a partition, or seeks it, or both.
    pub(super) fn update(&mut self, partition: &TopicPartition, enabled: Option<bool>, from: Option<&Commit>) {
        if let Some(state) = self.states.get_mut(partition) {
            state.enabled = enabled.unwrap_or(state.enabled);
            from.into_iter().for_each(|from| state.move_to(from.offset(), from.leader_epoch()));
            self.pending.insert(partition.clone());
            self.backing_off.remove(partition);
        }
    }

    /// Pauses a partition until it is given a new position.
    pub(super) fn forget_position(&mut self, partition: &TopicPartition) {
        self.update(partition, Some(false), None);
        self.states.entry(partition.clone()).and_modify(|state| (state.next, state.epoch) = (None, None));
    }

    fn end_backoffs(&mut self, now: Instant) {
        self.backing_off.retain(|partition, until| {
            if *until <= now && self.states.contains_key(partition) {
                self.pending.insert(partition.clone());
            }
            *until > now
        });
    }

    fn is_fetching(&self, partition: &TopicPartition) -> bool {
        self.states.get(partition).and_then(FetchState::wanted).is_some() && !self.backing_off.contains_key(partition)
    }

    pub(super) fn take_readable(&mut self) -> Vec<TopicPartition> {
        let mut readable = std::mem::take(&mut *self.readable.lock());
        // A fetch that was in flight may land after the pause.
        readable.retain(|partition| !self.discard_if_paused(partition));
        readable
    }

    fn discard_if_paused(&mut self, partition: &TopicPartition) -> bool {
        let paused = self.states.get_mut(partition).filter(|_| self.paused.contains(partition));
        paused.map(|state| state.halted |= state.queue.discard()).is_some()
    }

    pub(super) fn drain(
        &mut self,
        partition: &TopicPartition,
        max_messages: usize,
        max_bytes: usize,
    ) -> (Drained, Vec<KafkaError>) {
        let is_ready = self.is_fetching(partition) && !self.pending.contains(partition);
        let Some(state) = self.states.get_mut(partition).filter(|_| is_ready) else {
            return Default::default();
        };
        let (drained, errors) = state.queue.drain(state.next, state.epoch, max_messages, max_bytes);
        let (halted, failed, divergence) = (drained.out_of_range, drained.failure.is_some(), drained.divergence);
        if let Some(next) = drained.end.or(drained.messages.last().map(|last| last.offset().next())) {
            (state.next, state.diverges_since) = (Some(next), None);
        }
        state.epoch = drained.epochs.last().map(|(_, epoch)| *epoch).or(state.epoch);
        state.halted |= halted;
        let last_epoch = state.epoch;
        let out_of_range = halted && divergence.is_none_or(|divergence| state.confirms(divergence, Instant::now()));
        if out_of_range {
            (state.epoch, state.diverges_since) = (None, None);
        } else if halted || failed {
            self.pending.insert(partition.clone());
            // librdkafka skips an unreadable batch or fetches it again without a break, and reports a refused fetch
            // only once. So the partition is paused and sought again after a backoff, which retries the same offset and
            // makes librdkafka repeat an error that persists.
            if failed || divergence == Some(Divergence::Everywhere) {
                self.backing_off.insert(partition.clone(), Instant::now() + FAILURE_BACKOFF);
            }
        }
        let (left, divergence) = (state.queue.len(), divergence.filter(|_| out_of_range));
        (Drained { left, out_of_range, divergence, last_epoch, ..drained }, errors)
    }

    /// Applies the pending changes. An assignment made during a rebalance would be taken for the
    /// answer to it, so halted partitions wait for `may_reassign`.
    pub(super) fn sync(&mut self, client: &NativeConsumer, may_reassign: bool, now: Instant) -> Result<(), KafkaError> {
        self.end_backoffs(now);
        if self.pending.is_empty() {
            return Ok(());
        }
        let (enabled, disabled): (Vec<_>, Vec<_>) =
            self.pending.iter().cloned().partition(|partition| self.is_fetching(partition));
        self.pause(client, disabled)?;
        if may_reassign && !client.has_events() {
            self.reassign_halted(client, &enabled)?;
        }
        // Resuming first could fetch at the old position while the seek is being refused.
        let mut sought = self.seek(client, enabled, now)?;
        if !sought.is_empty() {
            // Not only those that we paused, as an earlier resume may have been dropped.
            let failed = client.resume(&sought)?;
            sought.retain(|partition| failed.iter().all(|(other, _)| other != partition));
            let woken = sought.iter().filter(|partition| self.paused.remove(partition)).cloned().collect();
            // A resume alone doesn't wake the thread that fetches; a seek does.
            self.seek(client, woken, now)?;
        }
        // Except a seek to offset 0, for which any request to the leader will do.
        let at_zero: Vec<_> =
            sought.iter().filter(|partition| self.states[*partition].next.is_some_and(|next| next == 0)).collect();
        at_zero.chunks(LONGEST_LIST).try_for_each(|list| client.wake_fetchers(list))?;
        for partition in &sought {
            self.pending.remove(partition);
        }
        if !sought.is_empty() {
            // A queue that wasn't empty signals nothing when more arrives.
            self.readable.lock().extend(sought);
            self.wakeup.wake();
        }
        Ok(())
    }

    fn pause(&mut self, client: &NativeConsumer, partitions: Vec<TopicPartition>) -> Result<(), KafkaError> {
        let running: Vec<_> = partitions.iter().filter(|partition| !self.paused.contains(partition)).cloned().collect();
        let failed = if running.is_empty() { Vec::new() } else { client.pause(&running)? };
        for partition in partitions.into_iter().filter(|partition| failed.iter().all(|(other, _)| other != partition)) {
            self.pending.remove(&partition);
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
        partitions.retain(|partition| !self.states[partition].halted);
        let targets: Vec<_> = partitions
            .iter()
            .filter_map(|partition| Some((partition.clone(), self.states[partition].position()?)))
            .collect();
        let mut refused = BTreeSet::new();
        for list in targets.chunks(LONGEST_LIST) {
            refused.extend(client.seek(list)?.into_iter().map(|(partition, _)| partition));
        }
        partitions.retain(|partition| {
            let Some(state) = self.states.get_mut(partition) else { return false };
            let was_refused = refused.contains(partition);
            state.refused_since = was_refused.then(|| state.refused_since.unwrap_or(now));
            state.halted = state.refused_since.is_some_and(|since| now - since > PRESUMED_HALTED);
            !was_refused
        });
        Ok(partitions)
    }

    /// Assigns halted partitions again, at the offsets wanted.
    fn reassign_halted(&mut self, client: &NativeConsumer, enabled: &[TopicPartition]) -> Result<(), KafkaError> {
        let halted: Vec<_> = enabled.iter().filter(|partition| self.states[*partition].halted).cloned().collect();
        if halted.is_empty() {
            return Ok(());
        }
        // An eager group can only replace its whole assignment.
        let again = if self.incremental { halted } else { self.states.keys().cloned().collect() };
        // An assignment's position is not validated, so nothing may be fetched before the seek.
        client.pause(&again)?;
        self.paused.extend(again.iter().cloned());
        if self.incremental {
            client.unassign(&again, true)?;
        }
        let start = |partition| (partition, self.states[partition].next.unwrap_or(PLACEHOLDER));
        client.assign(again.iter().map(start), self.incremental)?;
        for partition in again {
            if let Some(state) = self.states.get_mut(&partition) {
                (state.halted, state.refused_since) = (false, None);
                self.pending.insert(partition);
            }
        }
        Ok(())
    }
}
