//! Holding and reading the objects of librdkafka's admin calls.

use std::ffi::c_char;
use std::time::Duration;

use super::{Explanation, Handle, error_of, event, millis, sys};
use crate::error::{ErrorCode, KafkaError};

/// One of librdkafka's objects, and the function that destroys it.
pub(super) struct Owned<T>(pub(super) *mut T, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` must be null, or an object that the caller owns and that `destroy` is for.
    pub(super) unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        (!pointer.is_null()).then(|| Self(pointer, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { (self.1)(self.0) }
    }
}

/// librdkafka refuses a timeout of more than an hour.
pub(super) fn options(
    client: &Handle,
    operation: sys::rd_kafka_admin_op_t,
    timeout: Duration,
) -> Result<Owned<sys::rd_kafka_AdminOptions_t>, KafkaError> {
    // SAFETY: the options are ours, and the buffer has the size given.
    unsafe {
        let options = sys::rd_kafka_AdminOptions_new(client.as_ptr(), operation);
        let options = Owned::new(options, sys::rd_kafka_AdminOptions_destroy).ok_or_else(garbled)?;
        explained(|why, size| {
            (sys::rd_kafka_AdminOptions_set_request_timeout(options.0, millis(timeout), why, size) as i32 == 0)
                .then_some(())
        })?;
        Ok(options)
    }
}

/// Sends an admin request to a queue of its own, and waits for the answer.
///
/// # Safety
/// `send` must only pass the options and the queue to one of `client`'s admin calls.
pub(super) unsafe fn call(
    client: &Handle,
    operation: sys::rd_kafka_admin_op_t,
    timeout: Duration,
    send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t, *mut sys::rd_kafka_queue_t) -> Result<(), KafkaError>,
) -> Result<Owned<sys::rd_kafka_event_t>, KafkaError> {
    /// How much longer than a request's own timeout its answer is waited for.
    const GRACE: Duration = Duration::from_secs(1);

    let options = options(client, operation, timeout)?;
    // SAFETY: the queue and the event are ours, and a request keeps its queue alive by itself.
    unsafe {
        let answers = sys::rd_kafka_queue_new(client.as_ptr());
        let answers = Owned::new(answers, sys::rd_kafka_queue_destroy).ok_or_else(garbled)?;
        send(options.0, answers.0)?;
        let answer = sys::rd_kafka_queue_poll(answers.0, millis(timeout + GRACE));
        let answer =
            Owned::new(answer, sys::rd_kafka_event_destroy).ok_or_else(|| error_of(ErrorCode::TIMED_OUT.get()))?;
        event::error(answer.0)?;
        Ok(answer)
    }
}

/// Makes a call that writes why it refused into a buffer.
pub(super) fn explained<T>(call: impl FnOnce(*mut c_char, usize) -> Option<T>) -> Result<T, KafkaError> {
    let mut why = Explanation::new();
    call(why.as_mut_ptr(), Explanation::SIZE).ok_or_else(|| why.into_error(ErrorCode::INVALID_ARGUMENT))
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

pub(super) fn garbled() -> KafkaError {
    KafkaError::new(ErrorCode::FAILED, "the answer does not fit the request")
}
