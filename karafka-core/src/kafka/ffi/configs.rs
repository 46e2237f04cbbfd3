//! DescribeConfigs requests for a topic or a group. Nothing here blocks.

use std::collections::BTreeMap;
use std::time::Duration;

pub(super) use rdkafka::bindings::rd_kafka_ResourceType_t::{
    RD_KAFKA_RESOURCE_GROUP as GROUP, RD_KAFKA_RESOURCE_TOPIC as TOPIC,
};

use super::event::NativeEvent;
use super::objects::{NativeBox, elements, unexpected_result};
use super::queue::Queue;
use super::{c_string, check_with_message, rd_kafka_ConfigResource_error, sys, text};
use crate::kafka::client::backend::SessionSettings;
use crate::model::error::KafkaError;

type Resource = NativeBox<sys::rd_kafka_ConfigResource_t>;

pub(super) fn resource(kind: sys::rd_kafka_ResourceType_t, name: &str) -> Result<Resource, KafkaError> {
    let name = c_string(name)?;
    // SAFETY: the resource is ours, and copies the name.
    unsafe {
        NativeBox::new(sys::rd_kafka_ConfigResource_new(kind, name.as_ptr()), sys::rd_kafka_ConfigResource_destroy)
    }
}

/// The principal needs the DescribeConfigs ACL on the resource. The result event has this `tag`.
pub(super) fn ask(answers: &Queue, resource: Resource, timeout: Duration, tag: usize) -> Result<(), KafkaError> {
    let options = answers.options(sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, timeout, tag)?;
    // SAFETY: it is an admin call.
    unsafe { answers.send(sys::rd_kafka_DescribeConfigs, resource, &options) };
    Ok(())
}

/// The configs in the result by name. They live as long as the event.
pub(super) fn entries(event: &NativeEvent) -> Result<BTreeMap<String, *const sys::rd_kafka_ConfigEntry_t>, KafkaError> {
    // SAFETY: the accessors are this request's, and all that is read is part of the event.
    unsafe {
        let resource =
            event.only(sys::rd_kafka_event_DescribeConfigs_result, sys::rd_kafka_DescribeConfigs_result_resources)?;
        outcome(resource)?;
        let entries = elements(resource, sys::rd_kafka_ConfigResource_configs).into_iter();
        Ok(entries.map(|entry| (text(sys::rd_kafka_ConfigEntry_name(entry)), entry)).collect())
    }
}

/// # Safety
/// `resource` must be part of a live event.
pub(super) unsafe fn outcome(resource: *const sys::rd_kafka_ConfigResource_t) -> Result<(), KafkaError> {
    // SAFETY: the caller's promise.
    unsafe {
        let message = text(sys::rd_kafka_ConfigResource_error_string(resource));
        check_with_message(rd_kafka_ConfigResource_error(resource), message)
    }
}

pub(super) fn session_settings(event: &NativeEvent) -> Result<SessionSettings, KafkaError> {
    let values = numbers(event, ["consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"])?;
    match values.map(|millis| millis.map(|millis| Duration::from_millis(millis.into()))) {
        [Some(timeout), Some(heartbeat_interval)] => Ok(SessionSettings { timeout, heartbeat_interval }),
        _ => Err(unexpected_result()),
    }
}

/// The largest batch that a topic accepts: `max.message.bytes`, unless `segment.bytes` is lower.
pub(super) fn size_limit(event: &NativeEvent) -> Result<usize, KafkaError> {
    let values = numbers(event, ["max.message.bytes", "segment.bytes"])?;
    values.into_iter().flatten().min().map(|bytes| bytes as usize).ok_or_else(unexpected_result)
}

fn numbers(event: &NativeEvent, names: [&str; 2]) -> Result<[Option<u32>; 2], KafkaError> {
    let entries = entries(event)?;
    // SAFETY: the entries are part of the event.
    Ok(names.map(|name| unsafe { text(sys::rd_kafka_ConfigEntry_value(*entries.get(name)?)) }.parse().ok()))
}
