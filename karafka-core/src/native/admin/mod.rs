//! The calls that administer a cluster. None of them waits for a broker.
//!
//! When a request to a group's coordinator times out and the coordinator comes back later,
//! librdkafka 2.16.0 uses the freed request and aborts the process. So its own timeout is set to
//! the most that it takes, and the caller drops the client at a deadline well before that.

mod groups;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::owned::{Owned, elements, explained, garbled, options};
use super::queue::Queue;
use super::{Config, Event, Handle, PerPartition, event, sys};
use crate::error::KafkaError;
use crate::message::{Commit, Offset, TopicPartition};

const LIBRDKAFKA_TIMEOUT: Duration = Duration::from_secs(3600);

type Sent<T> = Result<Pending<T>, KafkaError>;
type RawEvent = *mut sys::rd_kafka_event_t;

/// A client that has one request under way at most.
pub(crate) struct NativeAdmin {
    events: Queue,
    answers: Queue,
    handle: Arc<Handle>,
    on_ready: Arc<dyn Fn() + Send + Sync>,
}

/// A request that was sent. A client that is left with one unanswered must be dropped.
pub(crate) struct Pending<T>(Route<T>);

enum Route<T> {
    /// The type of the event that answers, and how to copy a live one.
    Event(sys::rd_kafka_event_type_t, unsafe fn(RawEvent) -> Result<T, KafkaError>),
    Thread(Receiver<Result<T, KafkaError>>),
}

impl NativeAdmin {
    /// How long a request may stay unanswered before its client must be dropped.
    pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(LIBRDKAFKA_TIMEOUT.as_secs() / 2);

    /// `on_ready` hears of events and answers, and may only signal. The client is a consumer that
    /// never subscribes. Calls about a group need `group.id` set, or librdkafka follows a null
    /// pointer when a broker says that it is not the coordinator.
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
            Route::Event(kind, read) => (*kind, *read),
            Route::Thread(answer) => return answer.try_recv().ok(),
        };
        // SAFETY: the queue is live, and an event that it returns is ours. It is read only as the
        // type that it is, and copied before it is destroyed.
        unsafe {
            let event = Owned::new(sys::rd_kafka_queue_poll(self.answers.as_ptr(), 0), sys::rd_kafka_event_destroy)?;
            let expected = sys::rd_kafka_event_type(event.0) == kind;
            Some(event::error(event.0).and_then(|()| if expected { read(event.0) } else { Err(garbled()) }))
        }
    }

    fn client(&self) -> *mut sys::rd_kafka_t {
        self.handle.as_ptr()
    }

    fn options(&self, operation: sys::rd_kafka_admin_op_t) -> Result<Owned<sys::rd_kafka_AdminOptions_t>, KafkaError> {
        options(&self.handle, operation, LIBRDKAFKA_TIMEOUT)
    }
}

/// Fails if any partition has. Those without an offset are left out.
fn offsets_of(entries: PerPartition<Option<Commit>>) -> Result<BTreeMap<TopicPartition, Offset>, KafkaError> {
    let mut offsets = BTreeMap::new();
    for (partition, found) in entries {
        let found = found.map_err(|error| error.during(&partition))?;
        offsets.extend(found.map(|found| (partition, found.offset())));
    }
    Ok(offsets)
}

/// The element of the answer to a request about one thing.
///
/// # Safety
/// As for [`elements`].
unsafe fn only<T>(accessor: impl FnOnce(*mut usize) -> *mut *const T) -> Result<*const T, KafkaError> {
    // SAFETY: the caller's promise.
    unsafe { elements(accessor) }.first().copied().ok_or_else(garbled)
}
