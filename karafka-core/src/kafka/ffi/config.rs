//! A set of librdkafka properties.

use std::ptr;
use std::str::FromStr;

use super::objects::NativeBox;
use super::{c_string, sys, with_error_buffer};
use crate::kafka::properties::Properties;
use crate::model::error::KafkaError;

pub(super) const OK: sys::rd_kafka_conf_res_t = sys::rd_kafka_conf_res_t::RD_KAFKA_CONF_OK;

pub(crate) struct Config {
    native: NativeBox<sys::rd_kafka_conf_t>,
    pub(crate) renewable: Renewable,
}

/// The credentials that a client reads again whenever it connects.
#[derive(Default)]
pub(crate) struct Renewable {
    /// The properties that name a file with the user's name or password.
    pub(crate) sasl: Option<Properties>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<std::sync::Arc<crate::kafka::tls::TlsFiles>>,
}

impl Config {
    pub(crate) fn new() -> Self {
        super::process::prepare();
        // SAFETY: it aborts rather than return null. A client that takes the object over forgets this wrapper.
        let native = unsafe { NativeBox::non_null(sys::rd_kafka_conf_new(), sys::rd_kafka_conf_destroy) };
        Self { native, renewable: Renewable::default() }
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<(), KafkaError> {
        let (name, value) = (c_string(name)?, c_string(value)?);
        // SAFETY: the object is ours, and both strings are copied.
        with_error_buffer(|errstr, size| unsafe {
            (sys::rd_kafka_conf_set(self.as_ptr(), name.as_ptr(), value.as_ptr(), errstr, size) == OK).then_some(())
        })
    }

    /// The value in effect, as librdkafka spells it. That is the default if none was set.
    pub(crate) fn get(&self, name: &str) -> Option<String> {
        let (config, name, mut size) = (self.as_ptr(), c_string(name).ok()?, 0);
        // SAFETY: a null destination asks for the size alone, and the next one has that size.
        let value = unsafe {
            (sys::rd_kafka_conf_get(config, name.as_ptr(), ptr::null_mut(), &raw mut size) == OK).then_some(())?;
            let mut value = vec![0_u8; size];
            let outcome = sys::rd_kafka_conf_get(config, name.as_ptr(), value.as_mut_ptr().cast(), &raw mut size);
            (outcome == OK).then_some(value)?
        };
        Some(String::from_utf8_lossy(value.split(|byte| *byte == 0).next()?).into_owned())
    }

    /// The value in effect of a property that is a number, and can't be negative.
    pub(crate) fn number<N: FromStr + Default>(&self, name: &str) -> N {
        self.get(name).and_then(|value| value.parse().ok()).unwrap_or_default()
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_conf_t {
        self.native.0
    }
}
