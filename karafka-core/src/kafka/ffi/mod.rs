//! Safe wrappers over librdkafka. All of the crate's `unsafe` is here.
//!
//! The `rdkafka` crate builds and links the library and supplies its bindings. Its own consumer is
//! not used, because it has no batch drain and no commit that reports without blocking, panics on
//! header names and commit metadata that aren't UTF-8, and has no deadline on drop.
#![allow(unsafe_code)]

#[cfg(feature = "admin")]
mod admin;
mod config;
mod configs;
mod consumer;
mod event;
mod fetch_waits;
mod groups;
mod handle;
mod headers;
mod hooks;
mod list;
mod lookups;
mod metadata;
mod metadata_refresh;
mod objects;
mod offsets;
mod pinger;
mod process;
mod producer;
mod queue;
mod requests;
mod spent;
#[cfg(feature = "tls")]
mod tls;
mod transactions;
mod truncation;

use std::ffi::{CStr, CString, c_char, c_int};
use std::time::Duration;

use rdkafka::bindings as sys;

#[cfg(feature = "admin")]
pub(crate) use admin::{NativeAdmin, Pending};
pub(crate) use config::{Config, Renewable};
pub(crate) use consumer::NativeConsumer;
pub(crate) use event::Event;
pub(crate) use handle::{EARLY_HANGUP, Handle};
pub(crate) use lookups::Lookups;
pub(crate) use pinger::{Pinger, probe_partition};
pub(crate) use producer::{NativeProducer, ProducerEvent};
pub(crate) use queue::{OnReady, PartitionQueue};
pub(crate) use spent::QUEUED_OVERHEAD;

use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{LeaderEpoch, Topic};

// The bindings return error codes as a Rust enum, and a broker may send a code that it lacks,
// which would be undefined behaviour. These declarations take and return plain integers.
unsafe extern "C" {
    fn rd_kafka_committed(
        client: *mut sys::rd_kafka_t,
        list: *mut sys::rd_kafka_topic_partition_list_t,
        timeout: c_int,
    ) -> c_int;
    fn rd_kafka_ConfigResource_error(resource: *const sys::rd_kafka_ConfigResource_t) -> c_int;
    fn rd_kafka_err2str(code: c_int) -> *const c_char;
    fn rd_kafka_error_code(error: *const sys::rd_kafka_error_t) -> c_int;
    fn rd_kafka_event_error(event: *mut sys::rd_kafka_event_t) -> c_int;
    fn rd_kafka_fatal_error(client: *mut sys::rd_kafka_t, text: *mut c_char, size: usize) -> c_int;
}

/// Reads an error code as an integer, since the bindings' enum may lack the value.
///
/// # Safety
/// `field` must be valid for reads.
unsafe fn code_at(field: *const sys::rd_kafka_resp_err_t) -> c_int {
    // SAFETY: the enum is `repr(i32)`.
    unsafe { field.cast::<c_int>().read() }
}

/// # Safety
/// `pointer` must be null or a live C string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// # Safety
/// `pointer` must be null, or valid for `length` bytes during `'a`.
#[inline]
unsafe fn bytes<'a>(pointer: *const u8, length: usize) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { std::slice::from_raw_parts(pointer, length) })
}

fn error_of(code: c_int) -> KafkaError {
    // SAFETY: any number is accepted, and the text is static or thread-local.
    KafkaError::new(ErrorCode::new(code), unsafe { text(rd_kafka_err2str(code)) })
}

fn check(code: c_int) -> Result<(), KafkaError> {
    if code == 0 { Ok(()) } else { Err(error_of(code)) }
}

/// Prefers the broker's error message, which says more than the code.
fn check_with_message(code: c_int, message: String) -> Result<(), KafkaError> {
    if code == 0 || message.is_empty() { check(code) } else { Err(KafkaError::new(ErrorCode::new(code), message)) }
}

/// # Safety
/// `error` must be null or a live error object.
unsafe fn read_error(error: *const sys::rd_kafka_error_t) -> Result<(), KafkaError> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe { Err(KafkaError::new(ErrorCode::new(rd_kafka_error_code(error)), text(sys::rd_kafka_error_string(error)))) }
}

/// # Safety
/// `error` must be null or an error object that the caller owns.
unsafe fn take_error(error: *mut sys::rd_kafka_error_t) -> Result<(), KafkaError> {
    // SAFETY: the caller's promise; the object isn't used after it is destroyed.
    unsafe {
        let result = read_error(error);
        if !error.is_null() {
            sys::rd_kafka_error_destroy(error);
        }
        result
    }
}

fn c_string(text: &str) -> Result<CString, KafkaError> {
    CString::new(text).map_err(|_| KafkaError::new(ErrorCode::INVALID_ARGUMENT, "it contains a NUL character"))
}

fn topic_name(topic: &Topic) -> Result<CString, KafkaError> {
    topic.flaw().map_or_else(|| c_string(topic), |flaw| Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, flaw)))
}

/// librdkafka gives -1 for an unknown epoch.
#[inline]
fn leader_epoch(number: i32) -> Option<LeaderEpoch> {
    (number >= 0).then_some(LeaderEpoch::new(number))
}

/// Starts a detached thread, for librdkafka's blocking calls.
pub(crate) fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), KafkaError> {
    let failed = |error| KafkaError::new(ErrorCode::FAILED, format!("cannot start the thread {name}: {error}"));
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(failed)
}

fn millis(duration: Duration) -> c_int {
    c_int::try_from(duration.as_millis()).unwrap_or(c_int::MAX)
}

/// Runs a call that takes an `errstr` buffer and its size. Returns its result, and the text that it wrote.
fn with_error_text<T>(call: impl FnOnce(*mut c_char, usize) -> T) -> (T, String) {
    let mut buffer = [0_u8; 512];
    let result = call(buffer.as_mut_ptr().cast(), buffer.len());
    let written = buffer.split(|byte| *byte == 0).next().unwrap_or_default();
    (result, String::from_utf8_lossy(written).trim_end().to_owned())
}

/// As [`with_error_text`], for a call that returns `None` if it rejects an argument.
fn with_error_buffer<T>(call: impl FnOnce(*mut c_char, usize) -> Option<T>) -> Result<T, KafkaError> {
    let (result, text) = with_error_text(call);
    result.ok_or_else(|| KafkaError::new(ErrorCode::INVALID_ARGUMENT, text))
}
