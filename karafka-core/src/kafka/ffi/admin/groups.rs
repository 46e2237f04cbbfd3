//! Requests about a consumer group, for a client whose `group.id` is set.
//!
//! Each call copies its arguments, which are live and ours. Each result is read with its own request's accessors, and
//! all that is taken from it is copied.

use std::ptr;

use rdkafka::bindings::rd_kafka_admin_op_t::*;

use super::{Commits, NativeAdmin, Sent, commits_of, pending};
use crate::kafka::cluster::Member;
use crate::kafka::ffi::list::{self, List};
use crate::kafka::ffi::objects::{NativeBox, unexpected_result};
use crate::kafka::ffi::{c_string, read_error, sys, text, with_error_buffer};
use crate::model::error::KafkaError;
use crate::model::message::{Offset, TopicPartition};

/// The group coordinator's broker id.
#[derive(Clone, Copy)]
pub(crate) struct Coordinator(i32);

impl NativeAdmin {
    /// A group that doesn't exist has no members.
    pub(crate) fn describe_group(&self, group: &str) -> Sent<(Coordinator, Vec<Member>)> {
        let (name, options) = (c_string(group)?, self.options(RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS)?);
        let (client, mut name, answers) = (self.handle().as_ptr(), name.as_ptr(), self.answers.as_ptr());
        // SAFETY: see the module's documentation.
        unsafe {
            sys::rd_kafka_DescribeConsumerGroups(client, &raw mut name, 1, options.0, answers);
            pending(|event| {
                let groups = sys::rd_kafka_DescribeConsumerGroups_result_groups;
                let group = event.only(sys::rd_kafka_event_DescribeConsumerGroups_result, groups)?;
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
            })
        }
    }

    /// The caller names the coordinator. If librdkafka looks it up itself, and that broker doesn't support
    /// DeleteGroups, librdkafka frees a queue twice.
    pub(crate) fn delete_group(&self, group: &str, Coordinator(broker): Coordinator) -> Sent<()> {
        let (name, options) = (c_string(group)?, self.options(RD_KAFKA_ADMIN_OP_DELETEGROUPS)?);
        // SAFETY: see the module's documentation.
        unsafe {
            with_error_buffer(|errstr, size| {
                (sys::rd_kafka_AdminOptions_set_broker(options.0, broker, errstr, size) as i32 == 0).then_some(())
            })?;
            let group =
                NativeBox::new(sys::rd_kafka_DeleteGroup_new(name.as_ptr()), sys::rd_kafka_DeleteGroup_destroy)?;
            self.answers.send(sys::rd_kafka_DeleteGroups, group, &options);
            pending(|event| {
                let groups = sys::rd_kafka_DeleteGroups_result_groups;
                let group = event.only(sys::rd_kafka_event_DeleteGroups_result, groups)?;
                read_error(sys::rd_kafka_group_result_error(group))
            })
        }
    }

    /// The committed offsets of some partitions, or of all. Partitions without one are left out.
    pub(crate) fn committed(&self, group: &str, partitions: Option<&[TopicPartition]>) -> Sent<Commits> {
        let (name, list) = (c_string(group)?, partitions.map(List::of).transpose()?);
        let options = self.options(RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPOFFSETS)?;
        let wanted = list.as_ref().map_or(ptr::null_mut(), List::as_ptr);
        // SAFETY: see the module's documentation.
        unsafe {
            let request = sys::rd_kafka_ListConsumerGroupOffsets_new(name.as_ptr(), wanted);
            let request = NativeBox::new(request, sys::rd_kafka_ListConsumerGroupOffsets_destroy)?;
            self.answers.send(sys::rd_kafka_ListConsumerGroupOffsets, request, &options);
            pending(|event| {
                let groups = sys::rd_kafka_ListConsumerGroupOffsets_result_groups;
                stored(event.only(sys::rd_kafka_event_ListConsumerGroupOffsets_result, groups)?)
            })
        }
    }

    /// Commits without being a member of the group, and without metadata.
    pub(crate) fn commit(&self, group: &str, commits: &[(TopicPartition, Offset)]) -> Sent<()> {
        let (name, options) = (c_string(group)?, self.options(RD_KAFKA_ADMIN_OP_ALTERCONSUMERGROUPOFFSETS)?);
        let list = List::at(commits.iter().map(|(partition, offset)| (partition, offset.get())))?;
        // SAFETY: see the module's documentation.
        unsafe {
            let request = sys::rd_kafka_AlterConsumerGroupOffsets_new(name.as_ptr(), list.as_ptr());
            let request = NativeBox::new(request, sys::rd_kafka_AlterConsumerGroupOffsets_destroy)?;
            self.answers.send(sys::rd_kafka_AlterConsumerGroupOffsets, request, &options);
            pending(|event| {
                let groups = sys::rd_kafka_AlterConsumerGroupOffsets_result_groups;
                stored(event.only(sys::rd_kafka_event_AlterConsumerGroupOffsets_result, groups)?).map(drop)
            })
        }
    }
}

/// # Safety
/// `group` must be part of a live event.
unsafe fn stored(group: *const sys::rd_kafka_group_result_t) -> Result<Commits, KafkaError> {
    // SAFETY: the caller's promise.
    unsafe {
        read_error(sys::rd_kafka_group_result_error(group))?;
        commits_of(list::read(sys::rd_kafka_group_result_partitions(group)))
    }
}
