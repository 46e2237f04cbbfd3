//! librdkafka's topic partition lists. A list that was passed to a call holds references to partitions, which would
//! block the client's destruction. So no list outlives the function that made it.

use super::{PerPartition, bytes, c_string, check, code_at, leader_epoch, sys, text};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Offset, TopicPartition};

pub(super) struct List(*mut sys::rd_kafka_topic_partition_list_t);

impl List {
    /// Each entry is a partition, an absolute or logical offset, and commit metadata.
    pub(super) fn new<'a>(
        entries: impl IntoIterator<Item = (&'a TopicPartition, i64, &'a [u8])>,
    ) -> Result<Self, KafkaError> {
        // SAFETY: no preconditions.
        let list = Self(unsafe { sys::rd_kafka_topic_partition_list_new(0) });
        for (partition, offset, metadata) in entries {
            if let Some(flaw) = partition.topic().flaw() {
                return Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, flaw));
            }
            let topic = c_string(partition.topic())?;
            // SAFETY: the element is valid until the next one is added. The list frees the
            // metadata with librdkafka's allocator, which is where it comes from.
            unsafe {
                let element =
                    sys::rd_kafka_topic_partition_list_add(list.0, topic.as_ptr(), partition.partition().get());
                (*element).offset = offset;
                if !metadata.is_empty() {
                    let copy = sys::rd_kafka_mem_malloc(std::ptr::null_mut(), metadata.len());
                    copy.cast::<u8>().copy_from_nonoverlapping(metadata.as_ptr(), metadata.len());
                    (*element).metadata = copy;
                    (*element).metadata_size = metadata.len();
                }
            }
        }
        Ok(list)
    }

    /// With each commit's leader epoch and metadata.
    pub(super) fn of_commits<'a>(
        commits: impl IntoIterator<Item = (&'a TopicPartition, &'a Commit)> + Clone,
    ) -> Result<Self, KafkaError> {
        let entries = commits.clone().into_iter();
        let list = Self::new(entries.map(|(partition, commit)| (partition, commit.offset().get(), commit.metadata())))?;
        for (index, (_, commit)) in commits.into_iter().enumerate() {
            if let Some(epoch) = commit.leader_epoch() {
                // SAFETY: the list has an element for each commit.
                unsafe { sys::rd_kafka_topic_partition_set_leader_epoch((*list.0).elems.add(index), epoch.get()) };
            }
        }
        Ok(list)
    }

    pub(super) fn at<'a>(entries: impl IntoIterator<Item = (&'a TopicPartition, i64)>) -> Result<Self, KafkaError> {
        Self::new(entries.into_iter().map(|(partition, offset)| (partition, offset, &[][..])))
    }

    pub(super) fn of<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Result<Self, KafkaError> {
        Self::at(partitions.into_iter().map(|partition| (partition, sys::RD_KAFKA_OFFSET_INVALID.into())))
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_topic_partition_list_t {
        self.0
    }

    /// The partitions that failed. A call that takes a list returns success even if some did.
    pub(super) fn failures(&self) -> Vec<(TopicPartition, KafkaError)> {
        // SAFETY: the list is ours.
        let entries = unsafe { read(self.0) };
        entries.into_iter().filter_map(|(partition, result)| Some((partition, result.err()?))).collect()
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list is ours.
        unsafe { sys::rd_kafka_topic_partition_list_destroy(self.0) }
    }
}

/// Copies a list. An element without an offset reads as `None`.
///
/// # Safety
/// `list` must be null or live.
pub(super) unsafe fn read(list: *const sys::rd_kafka_topic_partition_list_t) -> PerPartition<Option<Commit>> {
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: a live list has `cnt` elements.
    unsafe {
        (0..usize::try_from((*list).cnt).unwrap_or(0)).map(|index| read_element((*list).elems.add(index))).collect()
    }
}

/// # Safety
/// `element` must be live.
pub(super) unsafe fn read_element(
    element: *const sys::rd_kafka_topic_partition_t,
) -> (TopicPartition, Result<Option<Commit>, KafkaError>) {
    // SAFETY: the caller's promise. Fields are read one by one, so `err` is never seen as an enum.
    unsafe {
        let partition = TopicPartition::new(text((*element).topic), (*element).partition);
        let metadata = bytes((*element).metadata.cast(), (*element).metadata_size).unwrap_or_default();
        let offset = (*element).offset;
        let epoch = leader_epoch(sys::rd_kafka_topic_partition_get_leader_epoch(element));
        let commit =
            (offset >= 0).then(|| Commit::new(Offset::new(offset)).with_leader_epoch(epoch).with_metadata(metadata));
        (partition, check(code_at(&raw const (*element).err)).map(|()| commit))
    }
}
