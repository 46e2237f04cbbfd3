//! One librdkafka client, consumer or producer.

use std::ffi::c_char;
use std::sync::Arc;

use parking_lot::Mutex;

use super::fetch_waits::FetchWaits;
use super::hooks::{Hooks, Notes};
use super::spent::Spent;
use super::{Config, c_string, rd_kafka_fatal_error, sys, text, with_error_buffer, with_error_text};
use crate::model::error::{ErrorCode, KafkaError};

/// How the error begins when all brokers are down for that reason.
pub(crate) const EARLY_HANGUP: &str = "the TLS connection ended before the first answer";

/// Each queue holds a reference, because librdkafka needs queues destroyed before their client. Dropping the handle
/// joins librdkafka's threads with no timeout, so drop it on a thread that can be abandoned.
pub(crate) struct Handle(*mut sys::rd_kafka_t, Arc<Hooks>);

// SAFETY: librdkafka's client may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: and from several at once.
unsafe impl Sync for Handle {}

impl Handle {
    pub(super) fn new(kind: sys::rd_kafka_type_t, mut config: Config, events: i32) -> Result<Arc<Self>, KafkaError> {
        const ALWAYS: i32 =
            sys::RD_KAFKA_EVENT_ERROR | sys::RD_KAFKA_EVENT_STATS | sys::RD_KAFKA_EVENT_OAUTHBEARER_TOKEN_REFRESH;

        let hooks = Hooks::install(&mut config);
        let create = || {
            // SAFETY: the configuration is ours, and passes to the client only if one is returned.
            with_error_buffer(|errstr, size| unsafe {
                sys::rd_kafka_conf_set_events(config.as_ptr(), events | ALWAYS);
                Some(sys::rd_kafka_new(kind, config.as_ptr(), errstr, size)).filter(|client| !client.is_null())
            })
        };
        #[cfg(feature = "tls")]
        // SAFETY: the handle keeps the hooks, and so the files, until the client is destroyed.
        let create = || hooks.tls.as_ref().map_or_else(create, |files| unsafe { super::tls::renewing(files, create) });
        let client = create().map_err(KafkaError::into_fatal)?;
        std::mem::forget(config);
        Ok(Arc::new(Self(client, hooks)))
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rd_kafka_t {
        self.0
    }

    pub(crate) fn name(&self) -> String {
        // SAFETY: the name lives as long as the client.
        unsafe { text(sys::rd_kafka_name(self.0)) }
    }

    pub(crate) fn notes(&self) -> &Arc<Mutex<Notes>> {
        &self.1.notes
    }

    pub(super) fn spent(&self) -> &Spent {
        &self.1.spent
    }

    pub(crate) fn fetch_waits(&self) -> &FetchWaits {
        &self.1.fetch_waits
    }

    /// Adds the cause to an error that librdkafka gives for many, or that only follows from another.
    pub(crate) fn with_cause(&self, error: KafkaError) -> KafkaError {
        let text = error.to_string();
        let cause = match error.code() {
            // Under TLS 1.3 a broker refuses the client's certificate after the handshake, so it counts as a lost connection.
            code if code.means_no_answer()
                && text.contains("SSL routines")
                && text.contains("in state APIVERSION_QUERY") =>
            {
                return KafkaError::new(ErrorCode::TLS_FAILED, text);
            }
            ErrorCode::ALL_BROKERS_DOWN => {
                self.notes().lock().early_hangup.clone().map(|why| format!("{EARLY_HANGUP}: {why}"))
            }
            // A failed transaction's records say only that they were purged. The cause is in librdkafka's log.
            ErrorCode::PURGED_IN_QUEUE
            | ErrorCode::PURGED_IN_FLIGHT
            | ErrorCode::WRONG_STATE
            | ErrorCode::INVALID_TRANSACTION_STATE => {
                let fatal =
                    self.fatal_error().filter(|fatal| fatal.code() != error.code()).map(|fatal| fatal.to_string());
                self.notes().lock().transaction_error.clone().or(fatal).map(|why| format!("{error}, because of: {why}"))
            }
            _ => None,
        };
        cause.map_or(error.clone(), |text| error.reworded(text))
    }

    /// The error that has made this client useless, if any.
    pub(crate) fn fatal_error(&self) -> Option<KafkaError> {
        // SAFETY: the buffer has the size given.
        let (code, text) = with_error_text(|errstr, size| unsafe { rd_kafka_fatal_error(self.0, errstr, size) });
        (code != 0).then(|| KafkaError::new(ErrorCode::new(code), text).into_fatal())
    }

    pub(crate) fn set_token(
        &self,
        token: &str,
        expires_millis: i64,
        principal: &str,
        extensions: &[(String, String)],
    ) -> Result<(), KafkaError> {
        let (token, principal) = (c_string(token)?, c_string(principal)?);
        let texts = extensions.iter().flat_map(|(name, value)| [name, value]).map(|text| c_string(text));
        let texts = texts.collect::<Result<Vec<_>, _>>()?;
        let mut pointers: Vec<*const c_char> = texts.iter().map(|text| text.as_ptr()).collect();
        let (token, principal, list, count) = (token.as_ptr(), principal.as_ptr(), pointers.as_mut_ptr(), texts.len());
        // SAFETY: every string outlives the call, which copies them.
        let (code, text) = with_error_text(|errstr, size| unsafe {
            sys::rd_kafka_oauthbearer_set_token(self.0, token, expires_millis, principal, list, count, errstr, size)
        });
        if code as i32 == 0 { Ok(()) } else { Err(KafkaError::new(ErrorCode::new(code as i32), text)) }
    }

    /// Makes librdkafka report `reason` as an error event, and ask for a token again later.
    pub(crate) fn set_token_failure(&self, reason: &str) {
        if let Ok(reason) = c_string(&format!("the token provider failed: {}", reason.replace('\0', " "))) {
            // SAFETY: the string is copied.
            unsafe { sys::rd_kafka_oauthbearer_set_token_failure(self.0, reason.as_ptr()) };
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.spent().free_all();
        // SAFETY: every queue holds this handle, so none is left. A consumer has been closed
        // already, or has run out of time for it.
        unsafe { sys::rd_kafka_destroy_flags(self.0, sys::RD_KAFKA_DESTROY_F_NO_CONSUMER_CLOSE) };
    }
}
