//! librdkafka's queues: one of events for each client, and one of messages for each partition.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use super::fetch_waits::Outflow;
use super::list::List;
use super::spent::Fetched;
use super::{Handle, bytes, code_at, headers, leader_epoch, sys, text, truncation};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{ChunkBuilder, LeaderEpoch, Offset, TopicPartition};
use crate::model::protocol::Drained;

/// The most messages that one drain takes.
const DRAIN_LIMIT: usize = 2048;

/// Called when a queue stops being empty, on one of librdkafka's threads and under the queue's
/// lock. It may only signal, and a panic in it aborts the process.
pub(crate) type OnReady = Arc<dyn Fn() + Send + Sync>;

pub(super) struct Queue {
    pointer: *mut sys::rd_kafka_queue_t,
    /// Shared, so that librdkafka can hold a thin pointer to it while this moves.
    _on_ready: Arc<OnReady>,
    pub(super) client: Arc<Handle>,
}

// SAFETY: a queue has its own lock, and may be used from any thread.
unsafe impl Send for Queue {}
// SAFETY: and from several at once.
unsafe impl Sync for Queue {}

impl Queue {
    /// # Safety
    /// `pointer` must be null, or a reference to one of `client`'s queues that the caller owns.
    pub(super) unsafe fn new(
        client: &Arc<Handle>,
        pointer: *mut sys::rd_kafka_queue_t,
        on_ready: OnReady,
    ) -> Result<Self, KafkaError> {
        unsafe extern "C" fn ready(_: *mut sys::rd_kafka_t, opaque: *mut c_void) {
            // SAFETY: the callback is removed or replaced before the closure is dropped.
            unsafe { (*opaque.cast::<OnReady>())() }
        }

        if pointer.is_null() {
            return Err(KafkaError::new(ErrorCode::FAILED, "librdkafka has no such queue"));
        }
        let on_ready = Arc::new(on_ready);
        // SAFETY: the closure stays at this address until `drop`.
        unsafe { sys::rd_kafka_queue_cb_event_enable(pointer, Some(ready), Arc::as_ptr(&on_ready).cast_mut().cast()) };
        Ok(Self { pointer, _on_ready: on_ready, client: Arc::clone(client) })
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_queue_t {
        self.pointer
    }

    pub(super) fn len(&self) -> usize {
        // SAFETY: the queue is live.
        unsafe { sys::rd_kafka_queue_length(self.pointer) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: removing the callback takes the lock that it runs under, so it has finished.
        unsafe {
            sys::rd_kafka_queue_cb_event_enable(self.pointer, None, ptr::null_mut());
            sys::rd_kafka_queue_destroy(self.pointer);
        }
    }
}

/// One partition's prefetched messages. Draining takes `&mut`, because `rd_kafka_consume_batch_queue` must not overlap
/// another drain, a seek, a pause, a resume or a rebalance. One backend owns the queues and makes all those calls.
///
/// That batch call is used only on partition queues, because it mishandles the rebalance and commit events on the
/// consumer queue.
pub(crate) struct PartitionQueue {
    queue: Queue,
    partition: TopicPartition,
    /// The mean size in the last drain, to guess how many messages fit a number of bytes.
    mean_size: Option<usize>,
    outflow: Outflow,
}

impl PartitionQueue {
    pub(super) fn new(queue: Queue, partition: TopicPartition) -> Self {
        Self { queue, partition, mean_size: None, outflow: Outflow::none(Instant::now()) }
    }

    /// librdkafka also counts its own markers of pauses and seeks, so the length is only a hint that a drain is due.
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    /// Frees what a paused partition had prefetched. librdkafka's own purge stops at the barrier that the pause puts
    /// at the queue's front, so the messages would stay until the queue is read.
    ///
    /// Returns whether fetching has stopped at an offset out of range.
    pub(crate) fn discard(&mut self) -> bool {
        self.drain(Some(Offset::new(i64::MAX)), None, DRAIN_LIMIT, usize::MAX).0.out_of_range
    }

    /// Copies messages into one buffer until about `max_bytes`, and at least one if there is any.
    /// Offsets below `next` are dropped: a rebalance can make librdkafka deliver a batch again.
    ///
    /// `out_of_range` and `divergence` are librdkafka's verdicts, unconfirmed. Nothing behind a `failure` is taken.
    ///
    /// The messages are copied because a live librdkafka message pins its whole fetch buffer, and blocks the client's
    /// destruction.
    pub(crate) fn drain(
        &mut self,
        mut next: Option<Offset>,
        mut epoch: Option<LeaderEpoch>,
        max_messages: usize,
        max_bytes: usize,
    ) -> (Drained, Vec<KafkaError>) {
        let queued = self.len();
        let (fetched, size) = self.take(queued, max_messages.min(DRAIN_LIMIT), max_bytes);
        let left = self.len();
        let mut broker = None;
        let (mut taken, mut errors) = (Drained::default(), Vec::new());
        let mut chunk = ChunkBuilder::with_capacity(fetched.len(), size);
        for &Fetched(message) in &fetched {
            // SAFETY: each message is live and ours. The consumer that made this queue has checked librdkafka's version.
            unsafe {
                let offset = Offset::new((*message).offset);
                match ErrorCode::new(code_at(&raw const (*message).err)) {
                    ErrorCode::OFFSET_RESET => {
                        taken.out_of_range = true;
                        taken.divergence = truncation::divergence(&text(sys::rd_kafka_message_errstr(message)));
                    }
                    _ if taken.failure.is_some() => {}
                    code if code.get() == 0 => {
                        if next.is_none_or(|next| offset >= next) {
                            next = Some(offset.next());
                            taken.end = None;
                            broker.get_or_insert_with(|| sys::rd_kafka_message_broker_id(message));
                            let written_in = leader_epoch(sys::rd_kafka_message_leader_epoch(message));
                            if written_in > epoch {
                                epoch = written_in;
                                taken.epochs.extend(epoch.map(|epoch| (offset, epoch)));
                            }
                            if !copy(message, &mut chunk) {
                                let text = format!(
                                    "offset {offset} comes without its headers: librdkafka reads 100,000 at most"
                                );
                                errors.push(KafkaError::new(ErrorCode::FAILED, text));
                            }
                        }
                    }
                    ErrorCode::PARTITION_EOF if next.is_none_or(|next| offset >= next) => taken.end = Some(offset),
                    ErrorCode::PARTITION_EOF => {}
                    code => taken.failure = Some(KafkaError::new(code, text(sys::rd_kafka_message_errstr(message)))),
                }
            }
        }
        if let Some(broker) = broker {
            let (client, now) = (&self.queue.client, Instant::now());
            // Transaction markers fill the queue too, and leave it unseen.
            let count = fetched.len().max(queued.saturating_sub(left));
            client.fetch_waits().on_drain(&mut self.outflow, count, size, now);
            client.spent().add(broker, fetched, size.max(chunk.size()), now);
        }
        if left == 0 {
            self.outflow.on_empty();
        }
        // An end-of-partition event has no leader epoch, and a transaction marker may have a later epoch than the last
        // message. A position after the marker would fail validation with the earlier epoch, so the epoch is taken from
        // librdkafka's own position.
        if let Some(next) = next.filter(|next| Some(*next) < taken.end) {
            let later = self.last_epoch().filter(|last| Some(*last) > epoch);
            taken.epochs.extend(later.map(|epoch| (next, epoch)));
        }
        taken.messages = chunk.finish(&self.partition);
        errors.extend(taken.failure.clone());
        (taken, errors)
    }

    /// Takes up to `limit` messages off a queue of about `queued`, until about `max_bytes`. Also returns their size.
    fn take(&mut self, queued: usize, limit: usize, max_bytes: usize) -> (Vec<Fetched>, usize) {
        let (mut fetched, mut size) = (Vec::<Fetched>::with_capacity(limit.min(queued)), 0);
        while fetched.len() < limit && size < max_bytes {
            let (count, guess) = (fetched.len(), self.mean_size.map_or(1, |mean| (max_bytes - size) / mean.max(1)));
            // Small steps limit the overshoot when messages suddenly grow.
            let wanted = guess.clamp(1, 256).min(limit - count);
            fetched.reserve(wanted);
            // SAFETY: there is room for `wanted` more. librdkafka writes as many live messages as it returns.
            unsafe {
                let room = fetched.spare_capacity_mut().as_mut_ptr().cast();
                let got = sys::rd_kafka_consume_batch_queue(self.queue.pointer, 0, room, wanted);
                fetched.set_len(count + usize::try_from(got).unwrap_or(0));
                size += fetched[count..].iter().map(|message| size_of_message(message.0)).sum::<usize>();
            }
            self.mean_size = size.checked_div(fetched.len()).or(self.mean_size);
            if fetched.len() < count + wanted {
                break;
            }
        }
        (fetched, size)
    }

    /// The epoch of the last message or marker that was drained.
    fn last_epoch(&self) -> Option<LeaderEpoch> {
        let list = List::of([&self.partition]).ok()?;
        // SAFETY: the client and the list are live, and the call fills the list in.
        unsafe { sys::rd_kafka_position(self.queue.client.as_ptr(), list.as_ptr()) };
        let (_, position) = list.read().pop()?;
        position.ok()??.leader_epoch()
    }
}

/// # Safety
/// `message` must be live.
#[inline]
unsafe fn size_of_message(message: *const sys::rd_kafka_message_t) -> usize {
    // SAFETY: the caller's promise. Fields are read one by one, so `err` is never seen as an enum.
    unsafe { (*message).len + (*message).key_len }
}

/// Returns whether it could read the headers.
///
/// # Safety
/// As for [`headers::copy`].
#[inline]
unsafe fn copy(message: *const sys::rd_kafka_message_t, chunk: &mut ChunkBuilder) -> bool {
    // SAFETY: the caller's promise. The key, the value and the headers live as long as the message.
    unsafe {
        chunk.push(
            Offset::new((*message).offset),
            sys::rd_kafka_message_timestamp(message, ptr::null_mut()),
            bytes((*message).key.cast(), (*message).key_len),
            bytes((*message).payload.cast(), (*message).len),
        );
        headers::copy(message, chunk)
    }
}
