//! The producer's calls. Only the count of a topic's partitions waits for a broker.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::queue::{OnReady, Queue};
use super::{Config, Event, Handle, c_string, metadata, survey, sys, take_error};
use crate::error::KafkaError;
use crate::message::{Partition, Topic, epoch_millis};
use crate::producer::{Receipt, Record};

/// The least time between two requests for metadata, however many sends fail.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct NativeProducer {
    events: Queue,
    handle: Arc<Handle>,
    refreshed: Mutex<Option<Instant>>,
}

impl NativeProducer {
    pub(crate) fn new(config: Config, on_event: OnReady) -> Result<Self, KafkaError> {
        let handle = Handle::new(sys::rd_kafka_type_t::RD_KAFKA_PRODUCER, config, sys::RD_KAFKA_EVENT_DR)?;
        // SAFETY: the client is live, and the queue reference that it returns is ours.
        let events = unsafe { Queue::new(&handle, sys::rd_kafka_queue_get_main(handle.as_ptr()), on_event) }?;
        Ok(Self { events, handle, refreshed: Mutex::default() })
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.handle
    }

    /// The next event. Delivery reports go to their receipts on the way.
    pub(crate) fn poll(&self) -> Option<Event> {
        self.events.poll()
    }

    /// Records and reports that are still to be dealt with.
    pub(crate) fn outstanding(&self) -> usize {
        // SAFETY: the client is live.
        usize::try_from(unsafe { sys::rd_kafka_outq_len(self.handle.as_ptr()) }).unwrap_or(0)
    }

    /// Fails every record that is not acknowledged yet.
    pub(crate) fn purge(&self) {
        // SAFETY: the client is live.
        unsafe {
            sys::rd_kafka_purge(self.handle.as_ptr(), sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_INFLIGHT)
        };
    }

    /// Makes librdkafka look at a topic again. By itself it takes minutes to notice new partitions.
    pub(crate) fn refresh_metadata(&self, topic: &Topic) {
        let (mut refreshed, now) = (self.refreshed.lock(), Instant::now());
        if refreshed.is_none_or(|last| now - last >= REFRESH_INTERVAL) {
            *refreshed = Some(now);
            // librdkafka learns from the answer on its way to the queue, where it is discarded. Only a
            // name that no send would take either is refused.
            // SAFETY: the queue is live, and the client's.
            let _ = unsafe {
                survey::ask_to_describe(&self.handle, std::slice::from_ref(topic), ptr::null(), self.events.as_ptr())
            };
        }
    }

    /// Blocks for up to `patience`, in milliseconds.
    pub(crate) fn count_partitions(&self, topic: &Topic, patience: i32) -> Result<usize, KafkaError> {
        metadata::partitions(&self.handle, topic, patience).map(|partitions| partitions.len())
    }

    /// Copies a record into the send queue, or gives the receipt back.
    pub(crate) fn produce(&self, record: &Record, receipt: Receipt) -> Result<(), (KafkaError, Receipt)> {
        use sys::rd_kafka_vtype_t::*;
        use sys::{rd_kafka_vu_s__bindgen_ty_1 as Value, rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 as Memory};

        let topic = match c_string(record.topic()) {
            Ok(topic) => topic,
            Err(error) => return Err((error, receipt)),
        };
        let memory = |bytes| {
            let (ptr, size) = raw(bytes);
            Value { mem: Memory { ptr, size } }
        };
        let receipt = hand_over(receipt);
        // SAFETY: the topic, key, value and headers are copied. On success librdkafka owns the
        // header list, and the receipt until its report; on failure both are still ours.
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
                (RD_KAFKA_VTYPE_PARTITION, Value { i32_: record.chosen_partition().map_or(-1, Partition::get) }),
                (RD_KAFKA_VTYPE_MSGFLAGS, Value { i: sys::RD_KAFKA_MSG_F_COPY }),
                (RD_KAFKA_VTYPE_KEY, memory(record.key_bytes())),
                (RD_KAFKA_VTYPE_VALUE, memory(record.payload_bytes())),
                (RD_KAFKA_VTYPE_TIMESTAMP, Value { i64_: record.chosen_timestamp().map_or(0, epoch_millis) }),
                (RD_KAFKA_VTYPE_OPAQUE, Value { ptr: receipt.cast() }),
                (RD_KAFKA_VTYPE_HEADERS, Value { headers }),
            ]
            .map(|(vtype, u)| sys::rd_kafka_vu_s { vtype, u });
            take_error(sys::rd_kafka_produceva(self.handle.as_ptr(), arguments.as_ptr(), arguments.len())).map_err(
                |error| {
                    if !headers.is_null() {
                        sys::rd_kafka_headers_destroy(headers);
                    }
                    (error, *Box::from_raw(receipt))
                },
            )
        }
    }
}

/// The bound is why this is a function: whichever thread serves the report takes the value back.
fn hand_over<T: Send>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Null for null, and for an empty slice a pointer that C may pass to `memcpy`.
fn raw(bytes: Option<&[u8]>) -> (*mut c_void, usize) {
    match bytes {
        None => (ptr::null_mut(), 0),
        Some([]) => (c"".as_ptr().cast_mut().cast(), 0),
        Some(bytes) => (bytes.as_ptr().cast_mut().cast(), bytes.len()),
    }
}
