//! librdkafka's admin API. No call here waits for a broker.
//!
//! When a request to a group coordinator times out and the coordinator comes back later, librdkafka 2.16.0 uses the
//! freed request and aborts the process. So librdkafka's timeout is set to its maximum, and the caller drops the
//! client at a much earlier deadline.

mod groups;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::objects::{NativeBox, elements, options, unexpected_result, with_error_buffer};
use super::queue::Queue;
use super::{Config, Event, Handle, PerPartition, event, sys};
use crate::model::error::KafkaError;
use crate::model::message::{Commit, Offset, TopicPartition};

const LIBRDKAFKA_TIMEOUT: Duration = Duration::from_secs(3600);

type Sent<T> = Result<Pending<T>, KafkaError>;
type RawEvent = *mut sys::rd_kafka_event_t;

/// An admin client with at most one request in flight.
pub(crate) struct NativeAdmin {
    events: Queue,
    answers: Queue,
    handle: Arc<Handle>,
    on_ready: Arc<dyn Fn() + Send + Sync>,
}

/// An in-flight request. If the caller stops waiting for it, the client must be dropped.
pub(crate) struct Pending<T>(ReplyPath<T>);

enum ReplyPath<T> {
    /// The type of the result event, and the function that copies a live one.
    Event(sys::rd_kafka_event_type_t, unsafe fn(RawEvent) -> Result<T, KafkaError>),
    Thread(Receiver<Result<T, KafkaError>>),
}

impl NativeAdmin {
    /// How long a request may stay unanswered before its client must be dropped.
    pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(LIBRDKAFKA_TIMEOUT.as_secs() / 2);

    /// `on_ready` is called for events and results, and may only signal. The client is a consumer that never
    /// subscribes. Group requests need `group.id` set, or librdkafka dereferences a null pointer on NOT_COORDINATOR.
    pub(crate) fn new(config: Config, on_ready: Arc<dyn Fn() + Send + Sync>) -> Result<Self, KafkaError> {
        let handle = Handle::new(sys::rd_kafka_type_t::RD_KAFKA_CONSUMER, config, 0)?;
        let signal = || {
            let on_ready = Arc::clone(&on_ready);
            Box::new(move || on_ready())
        };
        // SAFETY: the client is live, and the queue references that it returns are ours.
        let (events, answers) = unsafe {
            (
                Queue::new(&handle, sys::rd_kafka_queue_get_main(handle.as_ptr()), signal())?,
                Queue::new(&handle, sys::rd_kafka_queue_new(handle.as_ptr()), signal())?,
            )
        };
        Ok(Self { events, answers, handle, on_ready })
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.handle
    }

    /// The next error, or request for a token.
    pub(crate) fn poll(&self) -> Option<Event> {
        self.events.poll()
    }

    /// The answer, if it has come.
    pub(crate) fn answer<T>(&self, pending: &Pending<T>) -> Option<Result<T, KafkaError>> {
        let (kind, read) = match &pending.0 {
            ReplyPath::Event(kind, read) => (*kind, *read),
            ReplyPath::Thread(answer) => return answer.try_recv().ok(),
        };
        // SAFETY: the queue is live, and an event that it returns is ours. It is read only as the
        // type that it is, and copied before it is destroyed.
        unsafe {
            let event =
                NativeBox::new(sys::rd_kafka_queue_poll(self.answers.as_ptr(), 0), sys::rd_kafka_event_destroy).ok()?;
            let expected = sys::rd_kafka_event_type(event.0) == kind;
            Some(event::error(event.0).and_then(|()| if expected { read(event.0) } else { Err(unexpected_result()) }))
        }
    }

    fn client(&self) -> *mut sys::rd_kafka_t {
        self.handle.as_ptr()
    }

    fn options(
        &self,
        operation: sys::rd_kafka_admin_op_t,
    ) -> Result<NativeBox<sys::rd_kafka_AdminOptions_t>, KafkaError> {
        options(&self.handle, operation, LIBRDKAFKA_TIMEOUT)
    }
}

/// Fails if any partition has an error. Partitions without an offset are left out.
fn offsets_of(entries: PerPartition<Option<Commit>>) -> Result<BTreeMap<TopicPartition, Offset>, KafkaError> {
    let mut offsets = BTreeMap::new();
    for (partition, found) in entries {
        let found = found.map_err(|error| error.during(&partition))?;
        offsets.extend(found.map(|found| (partition, found.offset())));
    }
    Ok(offsets)
}

/// The single result of a request about one topic, group or resource.
///
/// # Safety
/// As for [`elements`].
unsafe fn only<T>(accessor: impl FnOnce(*mut usize) -> *mut *const T) -> Result<*const T, KafkaError> {
    // SAFETY: the caller's promise.
    unsafe { elements(accessor) }.first().copied().ok_or_else(unexpected_result)
}
