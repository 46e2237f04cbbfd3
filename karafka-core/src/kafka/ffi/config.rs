//! A set of librdkafka properties.

use std::ptr;

use super::{ErrorBuffer, c_string, sys};
use crate::model::error::{ErrorCode, KafkaError};

pub(crate) struct Config(*mut sys::rd_kafka_conf_t);

impl Config {
    pub(crate) fn new() -> Self {
        super::process::prepare();
        // SAFETY: no preconditions. It aborts rather than return null.
        Self(unsafe { sys::rd_kafka_conf_new() })
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<(), KafkaError> {
        let (name, value) = (c_string(name)?, c_string(value)?);
        let mut errstr = ErrorBuffer::new();
        // SAFETY: the object is ours, and both strings are copied.
        match unsafe {
            sys::rd_kafka_conf_set(self.0, name.as_ptr(), value.as_ptr(), errstr.as_mut_ptr(), ErrorBuffer::SIZE)
        } {
            sys::rd_kafka_conf_res_t::RD_KAFKA_CONF_OK => Ok(()),
            _ => Err(errstr.into_error(ErrorCode::INVALID_ARGUMENT)),
        }
    }

    /// The value in effect, as librdkafka spells it. That is the default if none was set.
    pub(crate) fn get(&self, name: &str) -> Option<String> {
        const OK: sys::rd_kafka_conf_res_t = sys::rd_kafka_conf_res_t::RD_KAFKA_CONF_OK;
        let name = c_string(name).ok()?;
        let mut size = 0;
        // SAFETY: a null destination asks for the size alone.
        (unsafe { sys::rd_kafka_conf_get(self.0, name.as_ptr(), ptr::null_mut(), &raw mut size) } == OK)
            .then_some(())?;
        let mut value = vec![0_u8; size];
        // SAFETY: the destination has the size given.
        (unsafe { sys::rd_kafka_conf_get(self.0, name.as_ptr(), value.as_mut_ptr().cast(), &raw mut size) } == OK)
            .then_some(())?;
        Some(String::from_utf8_lossy(value.split(|byte| *byte == 0).next()?).into_owned())
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_conf_t {
        self.0
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: the object is ours; a client that takes it over forgets this wrapper.
        unsafe { sys::rd_kafka_conf_destroy(self.0) }
    }
}
