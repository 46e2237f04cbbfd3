//! librdkafka's topic partition lists. A list that was passed to a call holds references to partitions, which would
//! block the client's destruction. So no list outlives the function that made it.

use super::objects::NativeBox;
use super::{bytes, check, code_at, leader_epoch, sys, text, topic_name};
use crate::model::error::KafkaError;
use crate::model::message::{Commit, Offset, TopicPartition};
use crate::model::protocol::PartitionAnswer;

pub(super) struct List(NativeBox<sys::rd_kafka_topic_partition_list_t>);

impl List {
    /// Each entry is a partition, and an absolute or logical offset or a timestamp.
    pub(super) fn at<'a>(entries: impl IntoIterator<Item = (&'a TopicPartition, i64)>) -> Result<Self, KafkaError> {
        // SAFETY: the list is ours. The call aborts rather than return null.
        let list = Self(unsafe {
            NativeBox::non_null(sys::rd_kafka_topic_partition_list_new(0), sys::rd_kafka_topic_partition_list_destroy)
        });
        for (partition, offset) in entries {
            let (topic, number) = (topic_name(partition.topic())?, partition.partition().get());
            // SAFETY: the name is copied, and the element is valid until the next one is added.
            unsafe { (*sys::rd_kafka_topic_partition_list_add(list.as_ptr(), topic.as_ptr(), number)).offset = offset };
        }
        Ok(list)
    }

    /// With each commit's leader epoch and metadata.
    pub(super) fn of_commits(commits: &[(TopicPartition, Commit)]) -> Result<Self, KafkaError> {
        let list = Self::at(commits.iter().map(|(partition, commit)| (partition, commit.offset().get())))?;
        for (index, (_, commit)) in commits.iter().enumerate() {
            // SAFETY: the list has an element for each commit. It frees the metadata with librdkafka's allocator,
            // which is where that comes from.
            unsafe {
                let (element, metadata) = ((*list.as_ptr()).elems.add(index), commit.metadata());
                if let Some(epoch) = commit.leader_epoch() {
                    sys::rd_kafka_topic_partition_set_leader_epoch(element, epoch.get());
                }
                if !metadata.is_empty() {
                    let copy = sys::rd_kafka_mem_malloc(std::ptr::null_mut(), metadata.len());
                    copy.cast::<u8>().copy_from_nonoverlapping(metadata.as_ptr(), metadata.len());
                    ((*element).metadata, (*element).metadata_size) = (copy, metadata.len());
                }
            }
        }
        Ok(list)
    }

    pub(super) fn of<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Result<Self, KafkaError> {
        Self::at(partitions.into_iter().map(|partition| (partition, sys::RD_KAFKA_OFFSET_INVALID.into())))
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_topic_partition_list_t {
        self.0.0
    }

    pub(super) fn read(&self) -> Vec<PartitionAnswer> {
        // SAFETY: the list is ours.
        unsafe { read(self.as_ptr()) }
    }

    /// The partitions that failed. A call that takes a list returns success even if some did.
    pub(super) fn failures(&self) -> Vec<(TopicPartition, KafkaError)> {
        self.read().into_iter().filter_map(|(partition, result)| Some((partition, result.err()?))).collect()
    }
}

/// Copies a list. An element without an offset reads as `None`.
///
/// # Safety
/// `list` must be null or live.
pub(super) unsafe fn read(list: *const sys::rd_kafka_topic_partition_list_t) -> Vec<PartitionAnswer> {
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
pub(super) unsafe fn read_element(element: *const sys::rd_kafka_topic_partition_t) -> PartitionAnswer {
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
