//! Asks what the client's principal may do with a topic or a group.
//!
//! Each call copies its arguments, which are live and ours. All that is taken from a result is copied.

use std::ffi::c_int;

use rdkafka::bindings::rd_kafka_admin_op_t::*;

use super::{NativeAdmin, Sent, pending};
use crate::kafka::cluster::{GroupAccess, Operation, TopicAccess};
use crate::kafka::ffi::objects::{Options, elements, unexpected_result};
use crate::kafka::ffi::{c_string, metadata_refresh, read_error, sys, take_error, text};
use crate::model::error::KafkaError;
use crate::model::message::Topic;

type Operations<T> = unsafe extern "C" fn(*const T, *mut usize) -> *const sys::rd_kafka_AclOperation_t;

/// `None` if the broker is too old to say.
///
/// # Safety
/// `of` must be part of a live event, and `accessor` librdkafka's for it.
unsafe fn allowed<T>(of: *const T, accessor: Operations<T>) -> Option<Vec<Operation>> {
    let mut count = 0;
    // SAFETY: the caller's promise. The array is null, or has the length that was written.
    unsafe {
        let codes = accessor(of, &raw mut count).cast::<c_int>();
        (!codes.is_null()).then(|| (0..count).filter_map(|index| Operation::from_code(*codes.add(index))).collect())
    }
}

impl NativeAdmin {
    fn with_operations(&self, operation: sys::rd_kafka_admin_op_t) -> Result<Options, KafkaError> {
        let options = self.options(operation)?;
        // SAFETY: the options are ours, and so is a returned error.
        unsafe { take_error(sys::rd_kafka_AdminOptions_set_include_authorized_operations(options.0, 1)) }
            .map(|()| options)
    }

    /// `None` if the topic doesn't exist.
    pub(crate) fn topic_access(&self, topic: &Topic) -> Sent<Option<TopicAccess>> {
        let options = self.with_operations(RD_KAFKA_ADMIN_OP_DESCRIBETOPICS)?;
        metadata_refresh::describe_topics(&self.answers, std::slice::from_ref(topic), Some(&options))?;
        pending(|event| {
            // SAFETY: each description is part of the event.
            let read = |topic| unsafe {
                TopicAccess {
                    partitions: elements(topic, sys::rd_kafka_TopicDescription_partitions).len(),
                    allowed: allowed(topic, sys::rd_kafka_TopicDescription_authorized_operations),
                }
            };
            metadata_refresh::read_topics(event, read)?.pop().ok_or_else(unexpected_result)?.1
        })
    }

    pub(crate) fn group_access(&self, group: &str) -> Sent<GroupAccess> {
        let (name, options) = (c_string(group)?, self.with_operations(RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS)?);
        let (client, mut name, answers) = (self.handle().as_ptr(), name.as_ptr(), self.answers.as_ptr());
        // SAFETY: see the module's documentation.
        unsafe {
            sys::rd_kafka_DescribeConsumerGroups(client, &raw mut name, 1, options.0, answers);
            pending(|event| {
                let groups = sys::rd_kafka_DescribeConsumerGroups_result_groups;
                let group = event.only(sys::rd_kafka_event_DescribeConsumerGroups_result, groups)?;
                read_error(sys::rd_kafka_ConsumerGroupDescription_error(group))?;
                let strategy = text(sys::rd_kafka_ConsumerGroupDescription_partition_assignor(group));
                let has_members = sys::rd_kafka_ConsumerGroupDescription_member_count(group) > 0;
                Ok(GroupAccess {
                    strategy: Some(strategy).filter(|strategy| has_members && !strategy.is_empty()),
                    allowed: allowed(group, sys::rd_kafka_ConsumerGroupDescription_authorized_operations),
                })
            })
        }
    }
}
