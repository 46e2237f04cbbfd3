//! DescribeConfigs requests for a topic or a group. Nothing here blocks.

use std::ptr;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_ResourceType_t::{RD_KAFKA_RESOURCE_GROUP, RD_KAFKA_RESOURCE_TOPIC};

use super::objects::{NativeBox, elements, options, unexpected_result};
use super::{Handle, c_string, check, event, rd_kafka_ConfigResource_error, sys, text};
use crate::kafka::client::backend::SessionSettings;
use crate::model::error::KafkaError;
use crate::model::message::Topic;

/// The resource to describe. The principal needs the DescribeConfigs ACL on it.
pub(super) enum Resource<'a> {
    Group(&'a str),
    /// The result event carries `tag` as its opaque pointer.
    Topic {
        topic: &'a Topic,
        tag: usize,
    },
}

pub(super) fn new_resource(
    kind: sys::rd_kafka_ResourceType_t,
    name: &str,
) -> Result<NativeBox<sys::rd_kafka_ConfigResource_t>, KafkaError> {
    let name = c_string(name)?;
    // SAFETY: the resource is ours, and copies the name.
    unsafe {
        NativeBox::new(sys::rd_kafka_ConfigResource_new(kind, name.as_ptr()), sys::rd_kafka_ConfigResource_destroy)
    }
}

/// # Safety
/// The queue must be live, and the client's.
pub(super) unsafe fn ask(
    client: &Handle,
    resource: Resource<'_>,
    timeout: Duration,
    answers: *mut sys::rd_kafka_queue_t,
) -> Result<(), KafkaError> {
    let (mut resource, tag) = match resource {
        Resource::Group(group) => (new_resource(RD_KAFKA_RESOURCE_GROUP, group)?, 0),
        Resource::Topic { topic, tag } => (new_resource(RD_KAFKA_RESOURCE_TOPIC, topic)?, tag),
    };
    let options = options(client, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, timeout)?;
    // SAFETY: the caller's promise. The resource and the options are ours, and are copied.
    unsafe {
        sys::rd_kafka_AdminOptions_set_opaque(options.0, ptr::without_provenance_mut(tag));
        sys::rd_kafka_DescribeConfigs(client.as_ptr(), &raw mut resource.0, 1, options.0, answers);
    }
    Ok(())
}

/// # Safety
/// `event` must be live, and the result of describing a group's configs.
pub(super) unsafe fn session_settings(event: *mut sys::rd_kafka_event_t) -> Result<SessionSettings, KafkaError> {
    // SAFETY: the caller's promise.
    let values = unsafe { numbers(event, ["consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"]) }?;
    match values.map(|millis| millis.map(|millis| Duration::from_millis(millis.into()))) {
        [Some(timeout), Some(heartbeat_interval)] => Ok(SessionSettings { timeout, heartbeat_interval }),
        _ => Err(unexpected_result()),
    }
}

/// The largest batch that a topic accepts: `max.message.bytes`, unless `segment.bytes` is lower.
///
/// # Safety
/// `event` must be live, and the result of describing a topic's configs.
pub(super) unsafe fn size_limit(event: *mut sys::rd_kafka_event_t) -> Result<usize, KafkaError> {
    // SAFETY: the caller's promise.
    let values = unsafe { numbers(event, ["max.message.bytes", "segment.bytes"]) }?;
    values.into_iter().flatten().min().map(|bytes| bytes as usize).ok_or_else(unexpected_result)
}

/// # Safety
/// `event` must be live, and the result of describing configs.
unsafe fn numbers<const N: usize>(
    event: *mut sys::rd_kafka_event_t,
    names: [&str; N],
) -> Result<[Option<u32>; N], KafkaError> {
    // SAFETY: the caller's promise. All that is read lives as long as the event.
    unsafe {
        event::error(event)?;
        let result = sys::rd_kafka_event_DescribeConfigs_result(event);
        let resources = elements(|count| sys::rd_kafka_DescribeConfigs_result_resources(result, count));
        let resource = *resources.first().ok_or_else(unexpected_result)?;
        check(rd_kafka_ConfigResource_error(resource))?;
        let entries = elements(|count| sys::rd_kafka_ConfigResource_configs(resource, count));
        Ok(names.map(|name| {
            let entry = entries.iter().find(|entry| text(sys::rd_kafka_ConfigEntry_name(**entry)) == name)?;
            text(sys::rd_kafka_ConfigEntry_value(*entry)).parse().ok()
        }))
    }
}
