//! Commit metadata as bytes. The rdkafka crate only takes UTF-8, and panics on anything else.
#![allow(unsafe_code)]

use rdkafka::TopicPartitionList;
use rdkafka::bindings::rd_kafka_topic_partition_t;

/// The metadata of each element of `list`, in order.
pub(super) fn read_all(list: &TopicPartitionList) -> Vec<Vec<u8>> {
    (0..list.count())
        .map(|index| {
            // SAFETY: `index` is below the list's count, and `list` is borrowed meanwhile.
            unsafe { copy_of((*list.ptr()).elems.add(index)) }
        })
        .collect()
}

/// Adds an element that commits `offset` with `metadata`.
pub(super) fn add_commit(list: &mut TopicPartitionList, topic: &str, partition: i32, offset: i64, metadata: &[u8]) {
    let index = list.count();
    // The list frees its metadata with C's allocator, so let the crate make the buffer.
    list.add_partition(topic, partition).set_metadata(" ".repeat(metadata.len()));
    // SAFETY: the element at `index` was just added, `list` is borrowed exclusively, and its
    // metadata buffer has room for exactly `metadata.len()` bytes.
    unsafe {
        let element = &mut *(*list.ptr()).elems.add(index);
        element.offset = offset;
        if !metadata.is_empty() {
            std::ptr::copy_nonoverlapping(metadata.as_ptr(), element.metadata.cast(), metadata.len());
        }
    }
}

/// # Safety
/// `element` must belong to a live list.
unsafe fn copy_of(element: *const rd_kafka_topic_partition_t) -> Vec<u8> {
    // SAFETY: promised by the caller. No reference to the element is made, since its `err` may be a
    // broker's code that the bindings' enum lacks.
    unsafe {
        let (metadata, size) = ((*element).metadata.cast::<u8>(), (*element).metadata_size);
        if metadata.is_null() { Vec::new() } else { std::slice::from_raw_parts(metadata, size).to_vec() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_the_list() {
        let mut list = TopicPartitionList::new();
        add_commit(&mut list, "t", 0, 1, b"\xff\0\xfe");
        add_commit(&mut list, "t", 1, 1, b"");
        list.add_partition("t", 2);
        assert_eq!(read_all(&list), [b"\xff\0\xfe".to_vec(), vec![], vec![]]);
    }
}
