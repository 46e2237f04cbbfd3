//! Helpers for librdkafka's admin API: owning its objects, sending a request, and reading arrays in a result.

use std::ffi::c_char;
use std::time::Duration;

use super::{ErrorBuffer, Handle, error_of, event, millis, sys};
use crate::model::error::{ErrorCode, KafkaError};

/// Owns a librdkafka object, and destroys it on drop.
pub(super) struct NativeBox<T>(pub(super) *mut T, unsafe extern "C" fn(*mut T));

impl<T> NativeBox<T> {
    /// # Safety
    /// `pointer` must be null, or an object that the caller owns and that `destroy` is for.
    pub(super) unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Result<Self, KafkaError> {
        if pointer.is_null() { Err(unexpected_result()) } else { Ok(Self(pointer, destroy)) }
    }
}

impl<T> Drop for NativeBox<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { (self.1)(self.0) }
    }
}

/// Options for one admin request. librdkafka rejects a timeout of more than an hour.
pub(super) fn options(
    client: &Handle,
    operation: sys::rd_kafka_admin_op_t,
    timeout: Duration,
) -> Result<NativeBox<sys::rd_kafka_AdminOptions_t>, KafkaError> {
    // SAFETY: the options are ours, and the buffer has the size given.
    unsafe {
        let options = sys::rd_kafka_AdminOptions_new(client.as_ptr(), operation);
        let options = NativeBox::new(options, sys::rd_kafka_AdminOptions_destroy)?;
        with_error_buffer(|errstr, size| {
            (sys::rd_kafka_AdminOptions_set_request_timeout(options.0, millis(timeout), errstr, size) as i32 == 0)
                .then_some(())
        })?;
        Ok(options)
    }
}

/// Sends an admin request, and blocks until its result arrives on a private queue.
///
/// # Safety
/// `send` must only pass the options and the queue to one of `client`'s admin calls.
pub(super) unsafe fn call(
    client: &Handle,
    operation: sys::rd_kafka_admin_op_t,
    timeout: Duration,
    send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t, *mut sys::rd_kafka_queue_t) -> Result<(), KafkaError>,
) -> Result<NativeBox<sys::rd_kafka_event_t>, KafkaError> {
    /// How long to wait beyond the request's own timeout, so that librdkafka's error arrives first.
    const GRACE: Duration = Duration::from_secs(1);

    let options = options(client, operation, timeout)?;
    // SAFETY: the queue and the event are ours, and a request keeps its queue alive by itself.
    unsafe {
        let answers = sys::rd_kafka_queue_new(client.as_ptr());
        let answers = NativeBox::new(answers, sys::rd_kafka_queue_destroy)?;
        send(options.0, answers.0)?;
        let answer = sys::rd_kafka_queue_poll(answers.0, millis(timeout + GRACE));
        let answer =
            NativeBox::new(answer, sys::rd_kafka_event_destroy).map_err(|_| error_of(ErrorCode::TIMED_OUT.get()))?;
        event::error(answer.0)?;
        Ok(answer)
    }
}

/// Runs a call that takes an `errstr` buffer, and turns `None` into an error with that text.
pub(super) fn with_error_buffer<T>(call: impl FnOnce(*mut c_char, usize) -> Option<T>) -> Result<T, KafkaError> {
    let mut errstr = ErrorBuffer::new();
    call(errstr.as_mut_ptr(), ErrorBuffer::SIZE).ok_or_else(|| errstr.into_error(ErrorCode::INVALID_ARGUMENT))
}

/// The elements of an array that an accessor returns along with its length.
///
/// # Safety
/// `accessor` must return null, or an array of the length that it writes.
pub(super) unsafe fn elements<T>(accessor: impl FnOnce(*mut usize) -> *mut *const T) -> Vec<*const T> {
    let mut count = 0;
    let array = accessor(&raw mut count);
    // SAFETY: the caller's promise.
    let all = (0..if array.is_null() { 0 } else { count }).map(|index| unsafe { *array.add(index) });
    all.filter(|element| !element.is_null()).collect()
}

pub(super) fn unexpected_result() -> KafkaError {
    KafkaError::new(ErrorCode::FAILED, "librdkafka returned a null or unexpected result")
}
