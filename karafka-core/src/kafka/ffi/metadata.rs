//! Blocking Metadata requests.

use std::ffi::c_int;
use std::ptr;

use super::{Handle, c_string, check, code_at, sys, text};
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
    let mut metadata = ptr::null();
    // SAFETY: on success the metadata is ours, has `topic_cnt` topics, and is freed after the copy.
    // Fields are read one by one, so `err` is never seen as an enum.
    unsafe {
        check(rd_kafka_metadata(client.as_ptr(), 1, ptr::null_mut(), &raw mut metadata, timeout_ms))?;
        let described = (0..usize::try_from((*metadata).topic_cnt).unwrap_or(0)).map(|at| (*metadata).topics.add(at));
        let topics = described.map(|topic| (text((*topic).topic).into(), (*topic).partition_cnt)).collect();
        sys::rd_kafka_metadata_destroy(metadata);
        Ok(topics)
    }
}

/// The topic's partitions, in no particular order.
pub(super) fn partitions(client: &Handle, topic: &Topic, timeout_ms: c_int) -> Result<Vec<TopicPartition>, KafkaError> {
    let invalid = |flaw: String| KafkaError::new(ErrorCode::INVALID_ARGUMENT, flaw);
    topic.flaw().map_or(Ok(()), |flaw| Err(invalid(flaw)))?;
    let (name, mut metadata) = (c_string(topic)?, ptr::null());
    // SAFETY: the client is live. The topic's handle and the metadata are ours, and each is
    // destroyed once, after its last use.
    unsafe {
        let handle = sys::rd_kafka_topic_new(client.as_ptr(), name.as_ptr(), ptr::null_mut());
        if handle.is_null() {
            return Err(invalid("librdkafka rejects the topic's name".into()));
        }
        let code = rd_kafka_metadata(client.as_ptr(), 0, handle, &raw mut metadata, timeout_ms);
        sys::rd_kafka_topic_destroy(handle);
        check(code)?;
        let partitions = read(metadata, topic);
        sys::rd_kafka_metadata_destroy(metadata);
        partitions
    }
}

/// # Safety
/// `metadata` must be live.
unsafe fn read(metadata: *const sys::rd_kafka_metadata, topic: &Topic) -> Result<Vec<TopicPartition>, KafkaError> {
    // SAFETY: each array has as many elements as its count says. Fields are read one by one, so
    // `err` is never seen as an enum.
    unsafe {
        if (*metadata).topic_cnt < 1 {
            return Err(KafkaError::new(ErrorCode::FAILED, "the broker's metadata response omits the topic"));
        }
        let described = (*metadata).topics;
        check(code_at(&raw const (*described).err))?;
        let count = usize::try_from((*described).partition_cnt).unwrap_or(0);
        Ok((0..count).map(|index| TopicPartition::new(topic, (*(*described).partitions.add(index)).id)).collect())
    }
}
