//! Blocking Metadata requests.

use std::ffi::c_int;
use std::ptr;

use super::objects::NativeBox;
use super::{Handle, check, code_at, sys, text, topic_name};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Topic, TopicPartition};

// Declared with a plain integer as its result, like those in the parent module.
unsafe extern "C" {
    fn rd_kafka_metadata(
        client: *mut sys::rd_kafka_t,
        all_topics: c_int,
        only_topic: *mut sys::rd_kafka_topic_t,
        metadata: *mut *const sys::rd_kafka_metadata,
        timeout: c_int,
    ) -> c_int;
}

/// Every topic that the client may describe, with its number of partitions.
pub(super) fn topics(client: &Handle, timeout_ms: c_int) -> Result<Vec<(Topic, i32)>, KafkaError> {
    // SAFETY: each description is live while it is read.
    unsafe { describe(client, ptr::null_mut(), timeout_ms, |it| (text((*it).topic).into(), (*it).partition_cnt)) }
}

/// The topic's partitions, in no particular order.
pub(super) fn partitions(client: &Handle, topic: &Topic, timeout_ms: c_int) -> Result<Vec<TopicPartition>, KafkaError> {
    let name = topic_name(topic)?;
    // SAFETY: the topic's handle is ours. A description is live while it is read, and has `partition_cnt` partitions.
    let described = unsafe {
        let handle = sys::rd_kafka_topic_new(client.as_ptr(), name.as_ptr(), ptr::null_mut());
        let handle = NativeBox::new(handle, sys::rd_kafka_topic_destroy)
            .map_err(|_| KafkaError::new(ErrorCode::INVALID_ARGUMENT, "librdkafka rejects the topic's name"))?;
        describe(client, handle.0, timeout_ms, |it| {
            check(code_at(&raw const (*it).err))?;
            let count = usize::try_from((*it).partition_cnt).unwrap_or(0);
            Ok((0..count).map(|index| TopicPartition::new(topic, (*(*it).partitions.add(index)).id)).collect())
        })?
    };
    let omitted = || Err(KafkaError::new(ErrorCode::FAILED, "the broker's metadata response omits the topic"));
    described.into_iter().next().unwrap_or_else(omitted)
}

/// Copies each topic's description with `read`, which must read its fields one by one, so that `err` is never seen as
/// an enum.
///
/// # Safety
/// `only` must be one of the client's topics, or null for all.
unsafe fn describe<T>(
    client: &Handle,
    only: *mut sys::rd_kafka_topic_t,
    timeout_ms: c_int,
    read: impl Fn(*const sys::rd_kafka_metadata_topic) -> T,
) -> Result<Vec<T>, KafkaError> {
    let mut metadata = ptr::null();
    // SAFETY: on success the metadata is ours, has `topic_cnt` topics, and is freed after the copy.
    unsafe {
        check(rd_kafka_metadata(client.as_ptr(), only.is_null().into(), only, &raw mut metadata, timeout_ms))?;
        let count = usize::try_from((*metadata).topic_cnt).unwrap_or(0);
        let copies = (0..count).map(|index| read((*metadata).topics.add(index))).collect();
        sys::rd_kafka_metadata_destroy(metadata);
        Ok(copies)
    }
}
