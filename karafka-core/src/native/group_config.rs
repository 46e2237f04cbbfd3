//! Asks for the timers of a KIP-848 group, which the brokers set. Nothing here waits for a broker.

use std::time::Duration;

use super::owned::{Owned, elements, garbled, options};
use super::{Handle, c_string, check, event, rd_kafka_ConfigResource_error, sys, text};
use crate::error::KafkaError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SessionSettings {
    pub(crate) timeout: Duration,
    pub(crate) heartbeat_interval: Duration,
}

/// It needs the permission DescribeConfigs on the group.
///
/// # Safety
/// The queue must be live, and the client's.
pub(super) unsafe fn ask(
    client: &Handle,
    group: &str,
    timeout: Duration,
    answers: *mut sys::rd_kafka_queue_t,
) -> Result<(), KafkaError> {
    let name = c_string(group)?;
    let options = options(client, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, timeout)?;
    // SAFETY: the caller's promise. The resource and the options are ours, and are copied.
    unsafe {
        let resource =
            sys::rd_kafka_ConfigResource_new(sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_GROUP, name.as_ptr());
        let mut resource = Owned::new(resource, sys::rd_kafka_ConfigResource_destroy).ok_or_else(garbled)?;
        sys::rd_kafka_DescribeConfigs(client.as_ptr(), &raw mut resource.0, 1, options.0, answers);
    }
    Ok(())
}

/// # Safety
/// `event` must be live, and the result of describing configs.
pub(super) unsafe fn read(event: *mut sys::rd_kafka_event_t) -> Result<SessionSettings, KafkaError> {
    // SAFETY: the caller's promise. All that is read lives as long as the event.
    unsafe {
        event::error(event)?;
        let result = sys::rd_kafka_event_DescribeConfigs_result(event);
        let resources = elements(|count| sys::rd_kafka_DescribeConfigs_result_resources(result, count));
        let resource = *resources.first().ok_or_else(garbled)?;
        check(rd_kafka_ConfigResource_error(resource))?;
        let entries = elements(|count| sys::rd_kafka_ConfigResource_configs(resource, count));
        let millis = |name: &str| {
            let entry = entries.iter().find(|entry| text(sys::rd_kafka_ConfigEntry_name(**entry)) == name);
            let value = entry.and_then(|entry| text(sys::rd_kafka_ConfigEntry_value(*entry)).parse::<u32>().ok());
            value.map(|value| Duration::from_millis(value.into())).ok_or_else(garbled)
        };
        Ok(SessionSettings {
            timeout: millis("consumer.session.timeout.ms")?,
            heartbeat_interval: millis("consumer.heartbeat.interval.ms")?,
        })
    }
}
