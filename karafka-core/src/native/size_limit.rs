//! Asks for the largest batch that a topic takes. Nothing here waits for a broker.

use std::ffi::c_int;
use std::ptr;
use std::time::Duration;

use super::owned::{Owned, elements, garbled, options};
use super::{Handle, c_string, check, event, sys, text};
use crate::error::KafkaError;
use crate::message::Topic;

// It returns a number from a broker, which the bindings' enum may lack.
unsafe extern "C" {
    fn rd_kafka_ConfigResource_error(resource: *const sys::rd_kafka_ConfigResource_t) -> c_int;
}

/// The answer is an event whose opaque pointer is `tag`.
///
/// # Safety
/// The queue must be live, and the client's.
pub(super) unsafe fn ask(
    client: &Handle,
    topic: &Topic,
    tag: usize,
    timeout: Duration,
    answers: *mut sys::rd_kafka_queue_t,
) -> Result<(), KafkaError> {
    let name = c_string(topic)?;
    let options = options(client, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, timeout)?;
    // SAFETY: the caller's promise. The resource and the options are ours, and are copied.
    unsafe {
        let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
        let resource = sys::rd_kafka_ConfigResource_new(kind, name.as_ptr());
        let mut resource = Owned::new(resource, sys::rd_kafka_ConfigResource_destroy).ok_or_else(garbled)?;
        sys::rd_kafka_AdminOptions_set_opaque(options.0, ptr::without_provenance_mut(tag));
        sys::rd_kafka_DescribeConfigs(client.as_ptr(), &raw mut resource.0, 1, options.0, answers);
    }
    Ok(())
}

/// # Safety
/// `event` must be live, and the result of describing configs.
pub(super) unsafe fn read(event: *mut sys::rd_kafka_event_t) -> Result<usize, KafkaError> {
    // SAFETY: the caller's promise. All that is read lives as long as the event.
    unsafe {
        event::error(event)?;
        let result = sys::rd_kafka_event_DescribeConfigs_result(event);
        let resources = elements(|count| sys::rd_kafka_DescribeConfigs_result_resources(result, count));
        let resource = resources.first().copied().ok_or_else(garbled)?;
        check(rd_kafka_ConfigResource_error(resource))?;
        // A batch must also fit one segment of the log.
        let limits =
            |entry: &_| matches!(&*text(sys::rd_kafka_ConfigEntry_name(*entry)), "max.message.bytes" | "segment.bytes");
        let entries = elements(|count| sys::rd_kafka_ConfigResource_configs(resource, count));
        let values = entries.into_iter().filter(limits).map(|entry| text(sys::rd_kafka_ConfigEntry_value(entry)));
        values.filter_map(|value| value.parse().ok()).min().ok_or_else(garbled)
    }
}
