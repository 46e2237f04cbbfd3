//! librdkafka's producer API. Only `count_partitions` waits for a broker.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::num::NonZeroU32;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::event::NativeEvent;
use super::objects::NativeBox;
use super::queue::{OnReady, Queue};
use super::{
    Config, Event, Handle, c_string, check, code_at, config, configs, metadata, metadata_refresh, millis, sys,
    take_error, with_error_buffer,
};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Offset, Partition, Topic, epoch_millis};
use crate::producer::Record;

/// The least time between two requests for metadata, however many sends fail.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);

/// A delivery report: the record's tag, and its partition and offset.
type Report = (usize, Result<(Partition, Offset), KafkaError>);

/// A tag is a number that the caller chose. librdkafka holds no pointer of ours, so the caller can fail a record
/// whose delivery report never comes.
pub(crate) enum ProducerEvent {
    Reports(Vec<Report>),
    SizeLimit { tag: usize, result: Result<usize, KafkaError> },
    Other(Event),
}

/// A topic's own configuration applies only while its handle lives.
struct TopicHandle(#[expect(dead_code, reason = "held for its drop")] NativeBox<sys::rd_kafka_topic_t>);

// SAFETY: librdkafka's topics may be used from any thread.
unsafe impl Send for TopicHandle {}

pub(crate) struct NativeProducer {
    /// librdkafka wants these destroyed before the client.
    topics: Mutex<Vec<TopicHandle>>,
    events: Queue,
    refreshed: Mutex<Option<Instant>>,
}

impl NativeProducer {
    pub(crate) fn new(config: Config, on_event: OnReady) -> Result<Self, KafkaError> {
        let handle = Handle::new(sys::rd_kafka_type_t::RD_KAFKA_PRODUCER, config, sys::RD_KAFKA_EVENT_DR)?;
        // SAFETY: the client is live, and the queue reference that it returns is ours.
        let events = unsafe { Queue::new(&handle, sys::rd_kafka_queue_get_main(handle.as_ptr()), on_event) }?;
        Ok(Self { topics: Mutex::default(), events, refreshed: Mutex::default() })
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.events.client
    }

    /// The next event, without waiting.
    pub(crate) fn poll(&self) -> Option<ProducerEvent> {
        let event = NativeEvent::next(&self.events, 0)?;
        // SAFETY: the event is live, and is read only as the type that it is.
        Some(unsafe {
            match sys::rd_kafka_event_type(event.as_ptr()) {
                sys::RD_KAFKA_EVENT_DR => reports(event.as_ptr()),
                sys::RD_KAFKA_EVENT_DESCRIBECONFIGS_RESULT => ProducerEvent::SizeLimit {
                    tag: sys::rd_kafka_event_opaque(event.as_ptr()).addr(),
                    result: configs::size_limit(&event),
                },
                _ => ProducerEvent::Other(event.copy(self.handle())),
            }
        })
    }

    /// Drops the queued and in-flight records, without waiting for librdkafka's threads.
    pub(crate) fn purge(&self) {
        let all = sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_INFLIGHT;
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_purge(self.handle().as_ptr(), all | sys::RD_KAFKA_PURGE_F_NON_BLOCKING) };
    }

    /// Requests the largest batch that a topic accepts. The result is a `SizeLimit` event with this tag.
    pub(crate) fn ask_size_limit(&self, topic: &Topic, tag: usize, timeout: Duration) -> Result<(), KafkaError> {
        configs::ask(&self.events, configs::resource(configs::TOPIC, topic)?, timeout, tag)
    }

    /// Gives one topic settings of its own. It has no effect once the client has used the topic.
    pub(crate) fn configure_topic(&self, topic: &Topic, settings: &[(&str, &str)]) -> Result<(), KafkaError> {
        let name = c_string(topic)?;
        // SAFETY: the client is live. The configuration is ours until the topic takes it over,
        // which it does whether or not it is made. All strings are copied.
        unsafe {
            let config = sys::rd_kafka_default_topic_conf_dup(self.handle().as_ptr());
            let config = NativeBox::new(config, sys::rd_kafka_topic_conf_destroy)?;
            for (name, value) in settings {
                let (name, value) = (c_string(name)?, c_string(value)?);
                with_error_buffer(|errstr, size| {
                    let outcome = sys::rd_kafka_topic_conf_set(config.0, name.as_ptr(), value.as_ptr(), errstr, size);
                    (outcome == config::OK).then_some(())
                })?;
            }
            let topic = sys::rd_kafka_topic_new(self.handle().as_ptr(), name.as_ptr(), ManuallyDrop::new(config).0);
            self.topics.lock().push(TopicHandle(NativeBox::new(topic, sys::rd_kafka_topic_destroy)?));
        }
        Ok(())
    }

    /// Refreshes a topic's metadata. Left alone, librdkafka takes minutes to notice new partitions.
    pub(crate) fn refresh_metadata(&self, topic: &Topic) {
        let (mut refreshed, now) = (self.refreshed.lock(), Instant::now());
        if refreshed.is_none_or(|last| now - last >= REFRESH_INTERVAL) {
            *refreshed = Some(now);
            // librdkafka updates its metadata cache from the response, so the result event is ignored. The call fails
            // only for a topic name that no send would accept either.
            let _ = metadata_refresh::describe_topics(&self.events, std::slice::from_ref(topic), None);
        }
    }

    /// Blocks for up to `timeout`.
    pub(crate) fn count_partitions(&self, topic: &Topic, timeout: Duration) -> Result<NonZeroU32, KafkaError> {
        let count = metadata::partitions(self.handle(), topic, millis(timeout))?.len();
        let none = || KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "it has no partitions");
        u32::try_from(count).ok().and_then(NonZeroU32::new).ok_or_else(none)
    }

    /// Copies a record into the send queue. Its report has this tag.
    pub(crate) fn produce(&self, record: &Record, partition: Option<Partition>, tag: usize) -> Result<(), KafkaError> {
        use sys::rd_kafka_vtype_t::*;
        use sys::{rd_kafka_vu_s__bindgen_ty_1 as Value, rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 as Memory};

        let topic = c_string(record.topic())?;
        let memory = |bytes| {
            let (ptr, size) = raw(bytes);
            Value { mem: Memory { ptr, size } }
        };
        // SAFETY: the topic, key, value and headers are copied. On success librdkafka owns the
        // header list; on failure it is still ours.
        unsafe {
            let mut headers: *mut sys::rd_kafka_headers_t = ptr::null_mut();
            for header in record.headers() {
                if headers.is_null() {
                    headers = sys::rd_kafka_headers_new(8);
                }
                let ((name, name_size), (value, value_size)) = (raw(Some(header.name())), raw(header.value()));
                sys::rd_kafka_header_add(
                    headers,
                    name.cast(),
                    name_size.cast_signed(),
                    value,
                    value_size.cast_signed(),
                );
            }
            let arguments = [
                (RD_KAFKA_VTYPE_TOPIC, Value { cstr: topic.as_ptr() }),
                (RD_KAFKA_VTYPE_PARTITION, Value { i32_: partition.map_or(-1, Partition::get) }),
                (RD_KAFKA_VTYPE_MSGFLAGS, Value { i: sys::RD_KAFKA_MSG_F_COPY }),
                (RD_KAFKA_VTYPE_KEY, memory(record.key_bytes())),
                (RD_KAFKA_VTYPE_VALUE, memory(record.payload_bytes())),
                (RD_KAFKA_VTYPE_TIMESTAMP, Value { i64_: record.chosen_timestamp().map_or(0, epoch_millis) }),
                (RD_KAFKA_VTYPE_OPAQUE, Value { ptr: ptr::without_provenance_mut(tag) }),
                (RD_KAFKA_VTYPE_HEADERS, Value { headers }),
            ]
            .map(|(vtype, u)| sys::rd_kafka_vu_s { vtype, u });
            let result =
                take_error(sys::rd_kafka_produceva(self.handle().as_ptr(), arguments.as_ptr(), arguments.len()));
            if result.is_err() && !headers.is_null() {
                sys::rd_kafka_headers_destroy(headers);
            }
            result
        }
    }
}

/// # Safety
/// `event` must be live, and a delivery report.
unsafe fn reports(event: *mut sys::rd_kafka_event_t) -> ProducerEvent {
    // SAFETY: the caller's promise. Fields are read one by one, so `err` is never seen as an enum.
    unsafe {
        let mut reports = Vec::with_capacity(sys::rd_kafka_event_message_count(event));
        loop {
            let message = sys::rd_kafka_event_message_next(event);
            if message.is_null() {
                return ProducerEvent::Reports(reports);
            }
            let place = (Partition::new((*message).partition), Offset::new((*message).offset));
            reports.push(((*message)._private.addr(), check(code_at(&raw const (*message).err)).map(|()| place)));
        }
    }
}

/// A null pointer for `None`. An empty slice gets a pointer that C may pass to `memcpy`.
fn raw(bytes: Option<&[u8]>) -> (*mut c_void, usize) {
    match bytes {
        None => (ptr::null_mut(), 0),
        Some([]) => (c"".as_ptr().cast_mut().cast(), 0),
        Some(bytes) => (bytes.as_ptr().cast_mut().cast(), bytes.len()),
    }
}
