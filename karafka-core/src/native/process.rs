//! What librdkafka does to the process as a whole: its log, and its exit.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};

use parking_lot::Mutex;

use super::{sys, text};
use crate::failure::Failure;

/// The level at which librdkafka logs a request that has timed out.
pub(super) const TIMEOUTS_LEVEL: c_int = 5;

/// What the log's callback knows of a client.
pub(super) struct Logged {
    /// The user's `log_level`. librdkafka itself runs at [`TIMEOUTS_LEVEL`] or more.
    pub(super) level: c_int,
    /// It has given up on a KIP-848 heartbeat, for which librdkafka has no event.
    pub(super) lost_heartbeat: bool,
}

/// By the client's address.
pub(super) static CLIENTS: Mutex<BTreeMap<usize, Logged>> = Mutex::new(BTreeMap::new());

/// Passes a line to `tracing`, on whichever thread wrote it. As events, lines would jump the queue,
/// and with debugging on each poll writes one, so no other event would ever be served.
pub(super) unsafe extern "C" fn log(
    client: *const sys::rd_kafka_t,
    level: c_int,
    facility: *const c_char,
    line: *const c_char,
) {
    // SAFETY: both strings live until this returns.
    let (facility, line) = unsafe { (text(facility), text(line)) };
    if let Some(logged) = CLIENTS.lock().get_mut(&client.addr()) {
        // The facility and the request's name in the protocol, so that the line's wording doesn't matter.
        logged.lost_heartbeat |= facility == "REQTMOUT" && line.contains("ConsumerGroupHeartbeat");
        if level > logged.level && level <= TIMEOUTS_LEVEL {
            return;
        }
    }
    // A subscriber's panic must not unwind into C.
    let _ = Failure::catch(|| match (level, facility.as_str()) {
        // Failures come as error events too, and the other is about consumer properties that were
        // given to the producer or the reverse, which `kafka()` does on purpose.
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
