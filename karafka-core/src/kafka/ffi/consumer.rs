//! librdkafka's consumer API. No call here waits for a broker.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::configs::{self, Resource};
use super::list::List;
use super::lookups::{Lookup, Lookups, Query};
use super::objects::options;
use super::queue::{OnReady, Queue};
use super::requests::Requests;
use super::{Config, Event, Handle, PartitionQueue, bytes, c_string, check, millis, offsets, sys, take_error};
use crate::kafka::client::backend::MetadataQuery;
use crate::model::error::KafkaError;
use crate::model::message::{Commit, GroupMetadata, Offset, Topic, TopicPartition};
use crate::model::subscription::SubscriptionGroup;

/// How long a seek waits for librdkafka's main thread, which normally answers in microseconds.
const SEEK_TIMEOUT: Duration = Duration::from_secs(5);

/// The partitions for which a call failed.
type Failures = Vec<(TopicPartition, KafkaError)>;

pub(crate) struct NativeConsumer {
    events: Queue,
    handle: Arc<Handle>,
    requests: Mutex<Requests>,
    lookups: Lookups,
    closing: AtomicBool,
}

impl NativeConsumer {
    pub(crate) fn new(config: Config, on_event: OnReady) -> Result<Self, KafkaError> {
        super::headers::check_version()?;
        let events = sys::RD_KAFKA_EVENT_REBALANCE | sys::RD_KAFKA_EVENT_OFFSET_COMMIT;
        let handle = Handle::new(sys::rd_kafka_type_t::RD_KAFKA_CONSUMER, config, events)?;
        let on_answer: Arc<dyn Fn() + Send + Sync> = on_event.into();
        let lookups = Lookups::new(Arc::clone(&on_answer));
        // SAFETY: the client is live, and the queue reference that it returns is ours.
        let events = unsafe {
            check(sys::rd_kafka_poll_set_consumer(handle.as_ptr()) as i32)?;
            Queue::new(&handle, sys::rd_kafka_queue_get_consumer(handle.as_ptr()), Box::new(move || on_answer()))?
        };
        Ok(Self { events, handle, requests: Mutex::default(), lookups, closing: AtomicBool::new(false) })
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.handle
    }

    fn client(&self) -> *mut sys::rd_kafka_t {
        self.handle.as_ptr()
    }

    /// The next event, without blocking. Each call also resets the `max.poll.interval.ms` timer.
    pub(crate) fn poll(&self) -> Option<Event> {
        self.events.poll().map(|event| self.requests.lock().close(event)).or_else(|| self.lookups.poll())
    }

    pub(crate) fn has_events(&self) -> bool {
        self.events.len() > 0
    }

    pub(crate) fn subscribe(&self, topics: &[Topic]) -> Result<(), KafkaError> {
        let any_partition: Vec<_> = topics.iter().map(|topic| TopicPartition::new(topic, -1)).collect();
        let list = List::of(&any_partition)?;
        // SAFETY: the client and the list are live.
        check(unsafe { sys::rd_kafka_subscribe(self.client(), list.as_ptr()) } as i32)
    }

    pub(crate) fn unsubscribe(&self) -> Result<(), KafkaError> {
        // SAFETY: the client is live.
        check(unsafe { sys::rd_kafka_unsubscribe(self.client()) } as i32)
    }

    /// Splits a partition's fetch queue from the consumer queue. Call it before assigning the partition, or its first
    /// messages land in the consumer queue. Keep at most one for each partition.
    pub(crate) fn partition_queue(
        &self,
        partition: &TopicPartition,
        on_ready: OnReady,
    ) -> Result<PartitionQueue, KafkaError> {
        let topic = c_string(partition.topic())?;
        // SAFETY: the queue reference is ours. Forwarding to null ends all forwarding, for good.
        let queue = unsafe {
            let pointer = sys::rd_kafka_queue_get_partition(self.client(), topic.as_ptr(), partition.partition().get());
            if !pointer.is_null() {
                sys::rd_kafka_queue_forward(pointer, ptr::null_mut());
            }
            Queue::new(&self.handle, pointer, on_ready)?
        };
        Ok(PartitionQueue { queue, partition: partition.clone(), mean_size: None })
    }

    /// Adds partitions, or with `incremental` false replaces them all.
    pub(crate) fn assign<'a>(
        &self,
        partitions: impl IntoIterator<Item = (&'a TopicPartition, Offset)>,
        incremental: bool,
    ) -> Result<(), KafkaError> {
        let list = List::at(partitions.into_iter().map(|(partition, offset)| (partition, offset.get())))?;
        // SAFETY: the client and the list are live, and a returned error is ours.
        unsafe {
            if incremental {
                take_error(sys::rd_kafka_incremental_assign(self.client(), list.as_ptr()))
            } else {
                check(sys::rd_kafka_assign(self.client(), list.as_ptr()) as i32)
            }
        }
    }

    /// Removes partitions, or with `incremental` false all of them.
    pub(crate) fn unassign(&self, partitions: &[TopicPartition], incremental: bool) -> Result<(), KafkaError> {
        let list = List::of(partitions)?;
        // SAFETY: the client and the list are live, and a returned error is ours.
        unsafe {
            if incremental {
                take_error(sys::rd_kafka_incremental_unassign(self.client(), list.as_ptr()))
            } else {
                check(sys::rd_kafka_assign(self.client(), ptr::null()) as i32)
            }
        }
    }

    pub(crate) fn assignment_lost(&self) -> bool {
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_assignment_lost(self.client()) != 0 }
    }

    pub(crate) fn pause(&self, partitions: &[TopicPartition]) -> Result<Failures, KafkaError> {
        let list = List::of(partitions)?;
        // SAFETY: the client and the list are live.
        check(unsafe { sys::rd_kafka_pause_partitions(self.client(), list.as_ptr()) } as i32)?;
        Ok(list.failures())
    }

    pub(crate) fn resume(&self, partitions: &[TopicPartition]) -> Result<Failures, KafkaError> {
        let list = List::of(partitions)?;
        // SAFETY: the client and the list are live.
        check(unsafe { sys::rd_kafka_resume_partitions(self.client(), list.as_ptr()) } as i32)?;
        Ok(list.failures())
    }

    /// librdkafka validates a target that has a leader epoch before it fetches. If the log was truncated below the
    /// target, fetching stops, and the partition's queue gets an error.
    pub(crate) fn seek(&self, targets: &[(TopicPartition, Commit)]) -> Result<Failures, KafkaError> {
        let list = List::of_commits(targets.iter().map(|(partition, target)| (partition, target)))?;
        // SAFETY: the client and the list are live, and a returned error is ours.
        unsafe { take_error(sys::rd_kafka_seek_partitions(self.client(), list.as_ptr(), millis(SEEK_TIMEOUT))) }?;
        Ok(list.failures())
    }

    /// The result comes as [`Event::Answer`].
    pub(crate) fn commit(&self, request: u64, commits: &[(TopicPartition, Commit)]) -> Result<(), KafkaError> {
        let list = List::of_commits(commits.iter().map(|(partition, commit)| (partition, commit)))?;
        let opaque = self.requests.lock().open(request, Vec::new());
        // SAFETY: the list is copied. With a queue, the call doesn't wait.
        let code =
            unsafe { sys::rd_kafka_commit_queue(self.client(), list.as_ptr(), self.events.as_ptr(), None, opaque) };
        check(code as i32).inspect_err(|_| self.requests.lock().cancel(opaque))
    }

    /// Fetches the committed offsets of the client's own `group`. Under `read_committed`, the broker first waits for
    /// transactions that hold offsets. The result comes as [`Event::Answer`].
    pub(crate) fn find_committed(
        &self,
        request: u64,
        group: &str,
        partitions: &[TopicPartition],
        timeout: Duration,
    ) -> Result<(), KafkaError> {
        self.look_up(Query::Commits { request, group: group.to_owned(), partitions: partitions.to_vec() }, timeout)
    }

    /// Checks that the group coordinator is reachable, with an OffsetFetch. The result comes as [`Event::Answer`].
    pub(crate) fn ping_coordinator(
        &self,
        request: u64,
        group: &str,
        topic: &Topic,
        timeout: Duration,
    ) -> Result<(), KafkaError> {
        self.find_committed(request, group, &[super::pinger::probe_partition(topic)], timeout)
    }

    /// Asks for the timers of a KIP-848 group. The result comes as [`Event::SessionSettings`].
    pub(crate) fn find_session_settings(&self, group: &str, timeout: Duration) -> Result<(), KafkaError> {
        // SAFETY: the queue is live, and the client's.
        unsafe { configs::ask(&self.handle, Resource::Group(group), timeout, self.events.as_ptr()) }
    }

    /// Asks a broker which partitions a topic has. The result comes as [`Event::Answer`].
    pub(crate) fn find_partitions(&self, request: u64, topic: &Topic, timeout: Duration) -> Result<(), KafkaError> {
        self.look_up(Query::Partitions { request, topic: topic.clone() }, timeout)
    }

    /// Refreshes topic metadata. The result comes as [`Event::Metadata`].
    pub(crate) fn refresh_metadata(
        &self,
        query: MetadataQuery,
        group: Arc<SubscriptionGroup>,
        timeout: Duration,
    ) -> Result<(), KafkaError> {
        self.look_up(Query::Metadata(query, group), timeout)
    }

    fn look_up(&self, query: Query, timeout: Duration) -> Result<(), KafkaError> {
        self.lookups.ask(&self.handle, Lookup { query, deadline: Instant::now() + timeout })
    }

    /// Asks for offsets by timestamp, where -2 is the log's start and -1 its end, in one request
    /// to each leader. The result comes as [`Event::Answer`].
    pub(crate) fn find_offsets<'a>(
        &self,
        request: u64,
        timestamps: impl IntoIterator<Item = (&'a TopicPartition, i64)>,
        read_committed: bool,
        timeout: Duration,
    ) -> Result<(), KafkaError> {
        let timestamps: Vec<_> = timestamps.into_iter().collect();
        let partitions = timestamps.iter().map(|(partition, _)| TopicPartition::clone(partition)).collect();
        let list = List::at(timestamps)?;
        let options = options(&self.handle, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_LISTOFFSETS, timeout)?;
        let opaque = self.requests.lock().open(request, partitions);
        // SAFETY: the options and the queue are live, and the client's. The opaque pointer is only a number.
        let sent = unsafe {
            sys::rd_kafka_AdminOptions_set_opaque(options.0, opaque);
            offsets::ask(&self.handle, &list, read_committed, options.0, self.events.as_ptr())
        };
        sent.inspect_err(|_| self.requests.lock().cancel(opaque))
    }

    pub(crate) fn group_metadata(&self) -> Result<GroupMetadata, KafkaError> {
        let closed = || super::error_of(crate::model::error::ErrorCode::CLOSED.get());
        // librdkafka never answers a request that is still queued when the consumer closes, so this would hang.
        if self.closing.load(SeqCst) {
            return Err(closed());
        }
        let (mut buffer, mut size) = (ptr::null_mut(), 0);
        // SAFETY: the metadata and the buffer are ours, and are freed after the copies.
        unsafe {
            let metadata = sys::rd_kafka_consumer_group_metadata(self.client());
            if metadata.is_null() {
                return Err(closed());
            }
            let written =
                take_error(sys::rd_kafka_consumer_group_metadata_write(metadata, &raw mut buffer, &raw mut size));
            let instance_id = sys::rd_kafka_consumer_group_metadata_group_instance_id(metadata);
            let copy = GroupMetadata {
                group: super::text(sys::rd_kafka_consumer_group_metadata_group_id(metadata)),
                member_id: super::text(sys::rd_kafka_consumer_group_metadata_member_id(metadata)),
                generation: sys::rd_kafka_consumer_group_metadata_generation_id(metadata),
                instance_id: (!instance_id.is_null()).then(|| super::text(instance_id)),
                serialised: bytes(buffer.cast(), size).unwrap_or_default().to_vec(),
            };
            sys::rd_kafka_consumer_group_metadata_destroy(metadata);
            sys::rd_kafka_mem_free(ptr::null_mut(), buffer);
            written.map(|()| copy)
        }
    }

    /// Begins to leave the group. Events must be served until [`is_closed`](Self::is_closed).
    pub(crate) fn begin_close(&self) -> Result<(), KafkaError> {
        self.closing.store(true, SeqCst);
        // SAFETY: the client and the queue are live, and a returned error is ours. The call forwards
        // the consumer's queue to the one given, which for that queue itself does nothing.
        unsafe { take_error(sys::rd_kafka_consumer_close_queue(self.client(), self.events.as_ptr())) }
    }

    pub(crate) fn is_closed(&self) -> bool {
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_consumer_closed(self.client()) != 0 }
    }
}
