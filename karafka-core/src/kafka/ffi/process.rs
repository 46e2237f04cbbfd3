//! Process-wide concerns of librdkafka: its log callback, and OpenSSL's exit handler.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};

use parking_lot::Mutex;

use super::{sys, text};
use crate::model::failure::Failure;

/// The level at which librdkafka logs a request that has timed out.
pub(super) const TIMEOUTS_LEVEL: c_int = 5;

/// What the log callback keeps for each client.
pub(super) struct LogState {
    /// The user's `log_level`. librdkafka itself runs at [`TIMEOUTS_LEVEL`] or more.
    pub(super) level: c_int,
    /// A KIP-848 heartbeat timed out. librdkafka reports that only in its log.
    pub(super) lost_heartbeat: bool,
}

/// By the client's address.
pub(super) static CLIENTS: Mutex<BTreeMap<usize, LogState>> = Mutex::new(BTreeMap::new());

/// Passes a log line to `tracing`, on the thread that wrote it. Log events would be served ahead of all others, and
/// with `debug` on each poll logs a line, so they would starve the event queue.
pub(super) unsafe extern "C" fn log(
    client: *const sys::rd_kafka_t,
    level: c_int,
    facility: *const c_char,
    line: *const c_char,
) {
    // SAFETY: both strings live until this returns.
    let (facility, line) = unsafe { (text(facility), text(line)) };
    if let Some(state) = CLIENTS.lock().get_mut(&client.addr()) {
        // Match the facility and the request's protocol name, which are more stable than the line's wording.
        state.lost_heartbeat |= facility == "REQTMOUT" && line.contains("ConsumerGroupHeartbeat");
        if level > state.level && level <= TIMEOUTS_LEVEL {
            return;
        }
    }
    // A subscriber's panic must not unwind into C.
    let _ = Failure::catch(|| match (level, facility.as_str()) {
        // FAIL lines repeat error events. CONFWARN is about consumer properties on a producer or the reverse, which
        // `kafka()` causes on purpose.
        (_, "FAIL" | "CONFWARN") | (7.., _) => tracing::debug!(target: "librdkafka", facility, "{line}"),
        (..=4, _) => tracing::warn!(target: "librdkafka", facility, "{line}"),
        _ => tracing::info!(target: "librdkafka", facility, "{line}"),
    });
}

/// Keeps OpenSSL from freeing its state when the process exits. A client that was abandoned at a
/// deadline, or is still closing, would go on using it.
pub(super) fn prepare() {
    #[cfg(feature = "tls")]
    {
        const NO_ATEXIT: u64 = 0x0008_0000;
        unsafe extern "C" {
            fn OPENSSL_init_crypto(options: u64, settings: *const std::ffi::c_void) -> c_int;
        }
        // SAFETY: it may be called any number of times, from any thread, and without settings.
        unsafe { OPENSSL_init_crypto(NO_ATEXIT, std::ptr::null()) };
    }
}
