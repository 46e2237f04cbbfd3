//! librdkafka's events, and their copies in values of our own.

use std::ffi::c_int;

use super::objects::{Accessor, NativeBox, elements, unexpected_result};
use super::queue::Queue;
use super::{Handle, configs, list, offsets, rd_kafka_event_error, sys, text};
use crate::kafka::client::backend::BackendEvent;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::TopicPartition;
use crate::model::protocol::{Answer, RequestId};

const ASSIGN_PARTITIONS: i32 = -175;

/// Returns an event as one kind of admin request's result, or null if it is of another kind.
type AsResult = unsafe extern "C" fn(*mut sys::rd_kafka_event_t) -> *const sys::rd_kafka_event_t;
type Entries<T> = Accessor<sys::rd_kafka_event_t, T>;

pub(crate) enum Event {
    /// A rebalance, or the answer to a consumer's request.
    Consumer(BackendEvent),
    Error {
        error: KafkaError,
        partition: Option<TopicPartition>,
    },
    Statistics(String),
    TokenWanted,
    /// A message arrived on the consumer queue instead of its partition's queue, and was dropped.
    Stray(TopicPartition),
    /// Of no interest.
    Other,
}

/// A live event. It must not outlive its client.
pub(super) struct NativeEvent(NativeBox<sys::rd_kafka_event_t>);

impl NativeEvent {
    /// Takes the queue's next event, and waits this long for one.
    pub(super) fn next(queue: &Queue, timeout_ms: c_int) -> Option<Self> {
        // SAFETY: the queue is live, and an event that it returns is ours.
        unsafe {
            let event = sys::rd_kafka_queue_poll(queue.as_ptr(), timeout_ms);
            (!event.is_null()).then(|| Self(NativeBox::non_null(event, sys::rd_kafka_event_destroy)))
        }
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_event_t {
        self.0.0
    }

    pub(super) fn copy(&self, client: &Handle) -> Event {
        let event = self.as_ptr();
        // SAFETY: each accessor is called only for the type of event that it is meant for. The opaque pointer is only
        // ever a number.
        unsafe {
            let entries = || list::read(sys::rd_kafka_event_topic_partition_list(event));
            let answer = |result: Answer| {
                let id = RequestId(sys::rd_kafka_event_opaque(event).addr() as u64);
                Event::Consumer(BackendEvent::Answer { id, result })
            };
            match sys::rd_kafka_event_type(event) {
                sys::RD_KAFKA_EVENT_REBALANCE => {
                    let assigns = rd_kafka_event_error(event) == ASSIGN_PARTITIONS;
                    let change = if assigns { BackendEvent::Assign } else { BackendEvent::Revoke };
                    Event::Consumer(change(entries().into_iter().map(|(partition, _)| partition).collect()))
                }
                sys::RD_KAFKA_EVENT_OFFSET_COMMIT => {
                    let entries = entries();
                    // If every partition failed, the request has an error too, but their own are more precise.
                    let all_failed = !entries.is_empty() && entries.iter().all(|(_, result)| result.is_err());
                    answer(if all_failed { Ok(entries) } else { self.error().map(|()| entries) })
                }
                sys::RD_KAFKA_EVENT_LISTOFFSETS_RESULT => answer(offsets::read(self)),
                sys::RD_KAFKA_EVENT_DESCRIBECONFIGS_RESULT => {
                    Event::Consumer(BackendEvent::SessionSettings(configs::session_settings(self)))
                }
                sys::RD_KAFKA_EVENT_ERROR => match self.error() {
                    Err(error) => Event::Error { error: client.with_cause(error), partition: self.partition() },
                    Ok(()) => Event::Other,
                },
                sys::RD_KAFKA_EVENT_STATS => Event::Statistics(text(sys::rd_kafka_event_stats(event))),
                sys::RD_KAFKA_EVENT_OAUTHBEARER_TOKEN_REFRESH => Event::TokenWanted,
                sys::RD_KAFKA_EVENT_FETCH => self.partition().map_or(Event::Other, Event::Stray),
                _ => Event::Other,
            }
        }
    }

    /// The entries of an admin request's result, which live as long as the event.
    ///
    /// # Safety
    /// Both functions must be librdkafka's, for one kind of request.
    pub(super) unsafe fn results<T>(
        &self,
        as_result: AsResult,
        entries: Entries<T>,
    ) -> Result<Vec<*const T>, KafkaError> {
        self.error()?;
        // SAFETY: the caller's promise. A result that isn't null is of that kind.
        unsafe {
            let result = as_result(self.as_ptr());
            if result.is_null() { Err(unexpected_result()) } else { Ok(elements(result, entries)) }
        }
    }

    /// The single entry in the result of a request about one topic, group or resource.
    ///
    /// # Safety
    /// As for [`results`](Self::results).
    pub(super) unsafe fn only<T>(&self, as_result: AsResult, entries: Entries<T>) -> Result<*const T, KafkaError> {
        // SAFETY: the caller's promise.
        unsafe { self.results(as_result, entries) }?.first().copied().ok_or_else(unexpected_result)
    }

    fn error(&self) -> Result<(), KafkaError> {
        // SAFETY: the event is live, and every type has an error code.
        unsafe {
            match rd_kafka_event_error(self.as_ptr()) {
                0 => Ok(()),
                code => {
                    Err(KafkaError::new(ErrorCode::new(code), text(sys::rd_kafka_event_error_string(self.as_ptr()))))
                }
            }
        }
    }

    fn partition(&self) -> Option<TopicPartition> {
        // SAFETY: the event is live. The element is null, or a copy for us to destroy.
        let (partition, _) = unsafe {
            let element = sys::rd_kafka_event_topic_partition(self.as_ptr());
            let element = NativeBox::new(element, sys::rd_kafka_topic_partition_destroy).ok()?;
            list::read_element(element.0)
        };
        (partition.partition().get() >= 0).then_some(partition)
    }
}
