//! Requests about a consumer group, for a client whose `group.id` is set.
//!
//! Each call copies its arguments. Each `read` function gets a live event of the type named beside
//! it, and copies all that it takes from it.

use std::collections::BTreeMap;
use std::ptr;

use rdkafka::bindings::rd_kafka_admin_op_t::*;

use super::{
    NativeAdmin, NativeBox, Pending, RawEvent, ReplyPath, Sent, offsets_of, only, unexpected_result, with_error_buffer,
};
use crate::kafka::cluster::Member;
use crate::kafka::ffi::list::{self, List};
use crate::kafka::ffi::{c_string, read_error, sys, text};
use crate::model::error::KafkaError;
use crate::model::message::{Offset, TopicPartition};

type Offsets = BTreeMap<TopicPartition, Offset>;

/// The group coordinator's broker id.
#[derive(Clone, Copy)]
pub(crate) struct Coordinator(i32);

impl NativeAdmin {
    /// A group that doesn't exist has no members.
    pub(crate) fn describe_group(&self, group: &str) -> Sent<(Coordinator, Vec<Member>)> {
        unsafe fn read(event: RawEvent) -> Result<(Coordinator, Vec<Member>), KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_DescribeConsumerGroups_result(event);
                let group = only(|count| sys::rd_kafka_DescribeConsumerGroups_result_groups(result, count))?;
                read_error(sys::rd_kafka_ConsumerGroupDescription_error(group))?;
                let node = sys::rd_kafka_ConsumerGroupDescription_coordinator(group);
                let id = (!node.is_null()).then(|| sys::rd_kafka_Node_id(node)).filter(|id| *id >= 0);
                let member = |index| {
                    let member = sys::rd_kafka_ConsumerGroupDescription_member(group, index);
                    Member {
                        client_id: text(sys::rd_kafka_MemberDescription_client_id(member)),
                        host: text(sys::rd_kafka_MemberDescription_host(member)).trim_start_matches('/').to_owned(),
                    }
                };
                let members = (0..sys::rd_kafka_ConsumerGroupDescription_member_count(group)).map(member);
                Ok((Coordinator(id.ok_or_else(unexpected_result)?), members.collect()))
            }
        }
        let (name, options) = (c_string(group)?, self.options(RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS)?);
        let (mut name, answers) = (name.as_ptr(), self.answers.as_ptr());
        // SAFETY: the client, the name and the options are live.
        unsafe { sys::rd_kafka_DescribeConsumerGroups(self.client(), &raw mut name, 1, options.0, answers) };
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_DESCRIBECONSUMERGROUPS_RESULT, read)))
    }

    /// The caller names the coordinator. If librdkafka looks it up itself, and that broker doesn't support
    /// DeleteGroups, librdkafka frees a queue twice.
    pub(crate) fn delete_group(&self, group: &str, coordinator: Coordinator) -> Sent<()> {
        unsafe fn read(event: RawEvent) -> Result<(), KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_DeleteGroups_result(event);
                let group = only(|count| sys::rd_kafka_DeleteGroups_result_groups(result, count))?;
                read_error(sys::rd_kafka_group_result_error(group))
            }
        }
        let (name, options) = (c_string(group)?, self.options(RD_KAFKA_ADMIN_OP_DELETEGROUPS)?);
        // SAFETY: the options are live, and the request is ours.
        unsafe {
            with_error_buffer(|errstr, size| {
                (sys::rd_kafka_AdminOptions_set_broker(options.0, coordinator.0, errstr, size) as i32 == 0)
                    .then_some(())
            })?;
            let group = sys::rd_kafka_DeleteGroup_new(name.as_ptr());
            let mut group = NativeBox::new(group, sys::rd_kafka_DeleteGroup_destroy)?;
            sys::rd_kafka_DeleteGroups(self.client(), &raw mut group.0, 1, options.0, self.answers.as_ptr());
        }
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_DELETEGROUPS_RESULT, read)))
    }

    /// The committed offsets of some partitions, or of all. Partitions without one are left out.
    pub(crate) fn committed(&self, group: &str, partitions: Option<&[TopicPartition]>) -> Sent<Offsets> {
        unsafe fn read(event: RawEvent) -> Result<Offsets, KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_ListConsumerGroupOffsets_result(event);
                offsets(only(|count| sys::rd_kafka_ListConsumerGroupOffsets_result_groups(result, count))?)
            }
        }
        let (name, list) = (c_string(group)?, partitions.map(List::of).transpose()?);
        let (options, answers) = (self.options(RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPOFFSETS)?, self.answers.as_ptr());
        let wanted = list.as_ref().map_or(ptr::null_mut(), List::as_ptr);
        // SAFETY: the request is ours, and copies the name and the list.
        unsafe {
            let request = sys::rd_kafka_ListConsumerGroupOffsets_new(name.as_ptr(), wanted);
            let mut request = NativeBox::new(request, sys::rd_kafka_ListConsumerGroupOffsets_destroy)?;
            sys::rd_kafka_ListConsumerGroupOffsets(self.client(), &raw mut request.0, 1, options.0, answers);
        }
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_LISTCONSUMERGROUPOFFSETS_RESULT, read)))
    }

    /// Commits without being a member of the group, and without metadata.
    pub(crate) fn commit(&self, group: &str, commits: &[(TopicPartition, Offset)]) -> Sent<()> {
        unsafe fn read(event: RawEvent) -> Result<(), KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_AlterConsumerGroupOffsets_result(event);
                offsets(only(|count| sys::rd_kafka_AlterConsumerGroupOffsets_result_groups(result, count))?).map(drop)
            }
        }
        let name = c_string(group)?;
        let list = List::at(commits.iter().map(|(partition, offset)| (partition, offset.get())))?;
        let (options, answers) = (self.options(RD_KAFKA_ADMIN_OP_ALTERCONSUMERGROUPOFFSETS)?, self.answers.as_ptr());
        // SAFETY: the request is ours, and copies the name and the list.
        unsafe {
            let request = sys::rd_kafka_AlterConsumerGroupOffsets_new(name.as_ptr(), list.as_ptr());
            let mut request = NativeBox::new(request, sys::rd_kafka_AlterConsumerGroupOffsets_destroy)?;
            sys::rd_kafka_AlterConsumerGroupOffsets(self.client(), &raw mut request.0, 1, options.0, answers);
        }
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_ALTERCONSUMERGROUPOFFSETS_RESULT, read)))
    }
}

/// # Safety
/// `group` must be part of a live event.
unsafe fn offsets(group: *const sys::rd_kafka_group_result_t) -> Result<Offsets, KafkaError> {
    // SAFETY: the caller's promise.
    let entries = unsafe {
        read_error(sys::rd_kafka_group_result_error(group))?;
        list::read(sys::rd_kafka_group_result_partitions(group))
    };
    offsets_of(entries)
}
