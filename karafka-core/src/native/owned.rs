//! Holding and reading the objects of librdkafka's admin calls.

use std::ffi::c_char;
use std::time::Duration;

use super::{Explanation, Handle, millis, sys};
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
