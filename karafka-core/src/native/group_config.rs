//! Asks for the timers of a KIP-848 group, which the brokers set. The call blocks.

use std::time::Duration;

use super::owned::{Owned, call, elements, garbled};
use super::{Handle, c_string, check, rd_kafka_ConfigResource_error, sys, text};
use crate::error::KafkaError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SessionSettings {
    pub(crate) timeout: Duration,
    pub(crate) heartbeat_interval: Duration,
}

/// It needs the permission DescribeConfigs on the group.
pub(super) fn session_settings(client: &Handle, group: &str, timeout: Duration) -> Result<SessionSettings, KafkaError> {
    let (name, operation) = (c_string(group)?, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS);
    // SAFETY: the resource is ours, and the request copies it. The event is read only as the type
    // that it is, and copied before it is destroyed.
    unsafe {
        let asked =
            sys::rd_kafka_ConfigResource_new(sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_GROUP, name.as_ptr());
        let mut asked = Owned::new(asked, sys::rd_kafka_ConfigResource_destroy).ok_or_else(garbled)?;
        let answer = call(client, operation, timeout, |options, queue| {
            sys::rd_kafka_DescribeConfigs(client.as_ptr(), &raw mut asked.0, 1, options, queue);
            Ok(())
        })?;
        let result = sys::rd_kafka_event_DescribeConfigs_result(answer.0);
        if result.is_null() {
            return Err(garbled());
        }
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
