//! Owning librdkafka's objects, sending an admin request, and reading the arrays in its result.

use std::time::Duration;

use super::queue::Queue;
use super::{millis, sys, with_error_buffer};
use crate::model::error::{ErrorCode, KafkaError};

pub(super) type Options = NativeBox<sys::rd_kafka_AdminOptions_t>;
/// Returns an array that is part of a `P`, or null, and writes its length.
pub(super) type Accessor<P, T> = unsafe extern "C" fn(*const P, *mut usize) -> *mut *const T;
/// Copies an array of `R`s and the options into a request, whose result comes to the queue.
type AdminCall<R> = unsafe extern "C" fn(
    *mut sys::rd_kafka_t,
    *mut *mut R,
    usize,
    *const sys::rd_kafka_AdminOptions_t,
    *mut sys::rd_kafka_queue_t,
);

/// Owns a librdkafka object, and destroys it on drop.
pub(super) struct NativeBox<T>(pub(super) *mut T, unsafe extern "C" fn(*mut T));

impl<T> NativeBox<T> {
    /// # Safety
    /// `pointer` must be an object that the caller owns and that `destroy` is for.
    pub(super) unsafe fn non_null(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Self {
        Self(pointer, destroy)
    }

    /// # Safety
    /// `pointer` must be null, or fit for [`non_null`](Self::non_null).
    pub(super) unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Result<Self, KafkaError> {
        if pointer.is_null() { Err(unexpected_result()) } else { Ok(Self(pointer, destroy)) }
    }
}

impl<T> Drop for NativeBox<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to the constructor.
        unsafe { (self.1)(self.0) }
    }
}

impl Queue {
    /// Options for one admin request, whose result will have this `tag`. librdkafka rejects a timeout of over an hour.
    pub(super) fn options(
        &self,
        operation: sys::rd_kafka_admin_op_t,
        timeout: Duration,
        tag: usize,
    ) -> Result<Options, KafkaError> {
        // SAFETY: the options are ours, the buffer has the size given, and the opaque pointer is only a number.
        unsafe {
            let options = sys::rd_kafka_AdminOptions_new(self.client.as_ptr(), operation);
            let options = NativeBox::new(options, sys::rd_kafka_AdminOptions_destroy)?;
            with_error_buffer(|errstr, size| {
                (sys::rd_kafka_AdminOptions_set_request_timeout(options.0, millis(timeout), errstr, size) as i32 == 0)
                    .then_some(())
            })?;
            sys::rd_kafka_AdminOptions_set_opaque(options.0, std::ptr::without_provenance_mut(tag));
            Ok(options)
        }
    }

    /// Sends an admin request about one topic, group or resource. Its result comes to this queue.
    ///
    /// # Safety
    /// `call` must be one of librdkafka's admin calls.
    pub(super) unsafe fn send<R>(&self, call: AdminCall<R>, mut subject: NativeBox<R>, options: &Options) {
        // SAFETY: the caller's promise. Every argument is live, and the subject and the options are copied.
        unsafe { call(self.client.as_ptr(), &raw mut subject.0, 1, options.0, self.as_ptr()) }
    }
}

/// The elements of one of `parent`'s arrays, which live as long as it does.
///
/// # Safety
/// `parent` must be live, and `accessor` one of librdkafka's for it.
pub(super) unsafe fn elements<P, T>(parent: *const P, accessor: Accessor<P, T>) -> Vec<*const T> {
    let mut count = 0;
    // SAFETY: the caller's promise. The array is null, or has the length that was written.
    unsafe {
        let array = accessor(parent, &raw mut count);
        let all = (0..if array.is_null() { 0 } else { count }).map(|index| *array.add(index));
        all.filter(|element| !element.is_null()).collect()
    }
}

pub(super) fn unexpected_result() -> KafkaError {
    KafkaError::new(ErrorCode::FAILED, "librdkafka returned a null or unexpected result")
}
