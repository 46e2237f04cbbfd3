//! librdkafka's consumer API. No call here waits for a broker.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::NativeEvent;
use super::list::List;
use super::objects::NativeBox;
use super::queue::{OnReady, Queue};
use super::requests::Requests;
use super::{
    Config, Event, Handle, PartitionQueue, bytes, c_string, check, configs, millis, offsets, sys, take_error, text,
};
use crate::model::error::KafkaError;
use crate::model::message::{Commit, GroupMetadata, Offset, SeekTarget, Topic, TopicPartition, epoch_millis};
use crate::model::protocol::RequestId;

/// How long a seek waits for librdkafka's main thread, which normally answers in microseconds.
const SEEK_TIMEOUT: Duration = Duration::from_secs(5);

/// The partitions for which a call failed.
type Failures = Vec<(TopicPartition, KafkaError)>;

pub(crate) struct NativeConsumer {
    events: Queue,
    requests: Requests,
    is_closing: bool,
}

impl NativeConsumer {
    pub(crate) fn new(config: Config, on_event: OnReady) -> Result<Self, KafkaError> {
        super::headers::check_version()?;
        let events = sys::RD_KAFKA_EVENT_REBALANCE | sys::RD_KAFKA_EVENT_OFFSET_COMMIT;
        let handle = Handle::new(sys::rd_kafka_type_t::RD_KAFKA_CONSUMER, config, events)?;
        // SAFETY: the client is live, and the queue reference that it returns is ours.
        let events = unsafe {
            check(sys::rd_kafka_poll_set_consumer(handle.as_ptr()) as i32)?;
            Queue::new(&handle, sys::rd_kafka_queue_get_consumer(handle.as_ptr()), on_event)?
        };
        Ok(Self { events, requests: Requests::default(), is_closing: false })
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.events.client
    }

    fn client(&self) -> *mut sys::rd_kafka_t {
        self.handle().as_ptr()
    }

    /// The next event, without blocking. Each call also resets the `max.poll.interval.ms` timer.
    pub(crate) fn poll(&mut self) -> Option<Event> {
        self.handle().spent().free_overdue(Instant::now());
        NativeEvent::next(&self.events, 0).map(|event| self.requests.close(event.copy(&self.events.client)))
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
            Queue::new(self.handle(), pointer, on_ready)?
        };
        Ok(PartitionQueue::new(queue, partition.clone()))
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
        let list = List::of_commits(targets)?;
        // SAFETY: the client and the list are live, and a returned error is ours.
        unsafe { take_error(sys::rd_kafka_seek_partitions(self.client(), list.as_ptr(), millis(SEEK_TIMEOUT))) }?;
        Ok(list.failures())
    }

    /// The result comes as an answer with this `id`. The commit is asynchronous, because librdkafka's synchronous
    /// commit blocks for 45 s when the broker is down.
    pub(crate) fn commit(&mut self, id: RequestId, commits: &[(TopicPartition, Commit)]) -> Result<(), KafkaError> {
        let (client, list, queue) = (self.client(), List::of_commits(commits)?, self.events.as_ptr());
        // SAFETY: the list is copied, and the opaque pointer is only a number. With a queue, the call doesn't wait.
        self.requests.send(id, Vec::new(), |tag| unsafe {
            let opaque = ptr::without_provenance_mut(tag);
            check(sys::rd_kafka_commit_queue(client, list.as_ptr(), queue, None, opaque) as i32)
        })
    }

    /// Asks for the timers of a KIP-848 group. The result comes as an event.
    pub(crate) fn find_session_settings(&self, group: &str, timeout: Duration) -> Result<(), KafkaError> {
        configs::ask(&self.events, configs::resource(configs::GROUP, group)?, timeout, 0)
    }

    /// Asks for the offsets of starts, ends and times. The result comes as an answer with this `id`.
    pub(crate) fn find_offsets(
        &mut self,
        id: RequestId,
        targets: Vec<(TopicPartition, SeekTarget)>,
        read_committed: bool,
        timeout: Duration,
    ) -> Result<(), KafkaError> {
        let list = List::at(targets.iter().map(|(partition, target)| match *target {
            SeekTarget::Start => (partition, -2),
            SeekTarget::Time(time) => (partition, epoch_millis(time)),
            SeekTarget::End | SeekTarget::Offset(_) => (partition, -1),
        }))?;
        let partitions = targets.into_iter().map(|(partition, _)| partition).collect();
        self.requests.send(id, partitions, |tag| offsets::ask(&self.events, &list, read_committed, timeout, tag))
    }

    /// Wakes the threads that fetch these partitions, with a request to each leader whose answer is dropped.
    pub(crate) fn wake_fetchers(&self, partitions: &[&TopicPartition]) -> Result<(), KafkaError> {
        let ends = List::at(partitions.iter().map(|partition| (*partition, -1)))?;
        offsets::ask(&self.events, &ends, false, Duration::from_secs(1), 0)
    }

    /// `None` once the consumer is closing.
    pub(crate) fn group_metadata(&self) -> Option<GroupMetadata> {
        // librdkafka never answers a request that is still queued when the consumer closes, so this would hang.
        if self.is_closing {
            return None;
        }
        let (mut buffer, mut size) = (ptr::null_mut(), 0);
        // SAFETY: the metadata and the buffer are ours, and are freed after the copies.
        unsafe {
            let metadata = sys::rd_kafka_consumer_group_metadata(self.client());
            let metadata = NativeBox::new(metadata, sys::rd_kafka_consumer_group_metadata_destroy).ok()?;
            let written =
                take_error(sys::rd_kafka_consumer_group_metadata_write(metadata.0, &raw mut buffer, &raw mut size));
            let instance_id = sys::rd_kafka_consumer_group_metadata_group_instance_id(metadata.0);
            let copy = GroupMetadata {
                group: text(sys::rd_kafka_consumer_group_metadata_group_id(metadata.0)),
                member_id: text(sys::rd_kafka_consumer_group_metadata_member_id(metadata.0)),
                generation: sys::rd_kafka_consumer_group_metadata_generation_id(metadata.0),
                instance_id: (!instance_id.is_null()).then(|| text(instance_id)),
                serialised: bytes(buffer.cast(), size).unwrap_or_default().to_vec(),
            };
            sys::rd_kafka_mem_free(ptr::null_mut(), buffer);
            written.ok().map(|()| copy)
        }
    }

    /// Begins to leave the group. Events must be served until [`is_closed`](Self::is_closed).
    pub(crate) fn begin_close(&mut self) -> Result<(), KafkaError> {
        self.is_closing = true;
        // SAFETY: the client and the queue are live, and a returned error is ours. The call forwards
        // the consumer's queue to the one given, which for that queue itself does nothing.
        unsafe { take_error(sys::rd_kafka_consumer_close_queue(self.client(), self.events.as_ptr())) }
    }

    pub(crate) fn is_closed(&self) -> bool {
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_consumer_closed(self.client()) != 0 }
    }
}
