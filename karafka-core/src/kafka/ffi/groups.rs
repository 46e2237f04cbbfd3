//! Asks the brokers what a group's members have agreed on. The call blocks.

use std::ffi::{c_char, c_int};
use std::ptr;

use super::{Handle, c_string, check, sys, text};
use crate::model::error::KafkaError;

// Declared with a plain integer as its result, like those in the parent module.
unsafe extern "C" {
    fn rd_kafka_list_groups(
        client: *mut sys::rd_kafka_t,
        group: *const c_char,
        list: *mut *const sys::rd_kafka_group_list,
        timeout: c_int,
    ) -> c_int;
}

/// The group's kind, such as `consumer`, and its assignment strategy. Both are empty if no broker knows them.
pub(super) fn protocol_of(client: &Handle, group: &str, timeout_ms: c_int) -> Result<[String; 2], KafkaError> {
    let (name, mut list) = (c_string(group)?, ptr::null());
    // SAFETY: a list that is returned is ours, also beside an error. Its fields are read one by one, so that `err` is
    // never seen as an enum.
    unsafe {
        let outcome = check(rd_kafka_list_groups(client.as_ptr(), name.as_ptr(), &raw mut list, timeout_ms));
        if list.is_null() {
            return outcome.map(|()| Default::default());
        }
        let first = ((*list).group_cnt > 0).then_some((*list).groups);
        let found = first.map(|group| [text((*group).protocol_type), text((*group).protocol)]);
        sys::rd_kafka_group_list_destroy(list);
        Ok(found.unwrap_or_default())
    }
}
