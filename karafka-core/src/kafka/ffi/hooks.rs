//! librdkafka's callbacks for one client. It tells of some things only in its log, or by the requests that it sends.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::time::Instant;

use litemap::LiteMap;
use parking_lot::Mutex;

use super::fetch_waits::FetchWaits;
use super::spent::Spent;
use super::{Config, c_string, sys, take_error, text};
use crate::kafka::api::{ApiKey, ApiVersions};
use crate::kafka::properties::Properties;
use crate::model::failure::Failure;

/// Only librdkafka's log tells of a KIP-848 heartbeat that timed out, and of why a connection was lost. This level
/// includes both, so librdkafka never runs at a lower one, and the log callback applies a lower `log_level` itself.
const LEAST_LOG_LEVEL: c_int = 6;
const DEBUG_LOG_LEVEL: c_int = 7;
const NO_ERROR: sys::rd_kafka_resp_err_t = sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;

/// What the callbacks have seen.
#[derive(Default)]
pub(crate) struct Notes {
    /// A KIP-848 heartbeat has timed out.
    pub(crate) lost_heartbeat: bool,
    /// Why the last connection failed, if it ended over TLS before the broker's first answer.
    pub(crate) early_hangup: Option<String>,
    /// Why a transaction last failed, for which librdkafka purges its records.
    pub(crate) transaction_error: Option<String>,
    /// The request versions that all brokers so far support. librdkafka gives them only in its debug log, so this needs
    /// `debug=feature`.
    pub(crate) supported: ApiVersions,
    /// `supported` has all of some broker's requests.
    pub(crate) has_met_a_broker: bool,
    /// The version of each transactional request that was last sent.
    pub(crate) sent: LiteMap<ApiKey, i16>,
}

/// It must outlive its client.
pub(super) struct Hooks {
    pub(super) notes: Arc<Mutex<Notes>>,
    pub(super) spent: Spent,
    pub(super) fetch_waits: FetchWaits,
    /// The user's `log_level`. librdkafka itself runs at [`LEAST_LOG_LEVEL`] or more.
    log_level: c_int,
    uses_tls: bool,
    /// Set if the user's name or password is in a file.
    sasl: Option<Properties>,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<Arc<crate::kafka::tls::TlsFiles>>,
}

impl Hooks {
    pub(super) fn install(config: &mut Config) -> Arc<Self> {
        let mut log_level = config.get("log_level").and_then(|level| level.parse().ok()).unwrap_or(LEAST_LOG_LEVEL);
        let debug = config.get("debug").unwrap_or_default();
        if !debug.is_empty() {
            log_level = DEBUG_LOG_LEVEL;
        }
        // With a broker that lacks KIP-848, librdkafka looks for a coordinator for ever, and says nothing. The
        // `feature` log lists the broker's request versions, from which the backend makes a fatal error.
        if config.get("group.protocol").is_some_and(|protocol| protocol == "consumer") {
            let _ = config.set("debug", format!("{debug},feature").trim_start_matches(','));
        }
        // Any level up to 7 is valid.
        let _ = config.set("log_level", &log_level.max(LEAST_LOG_LEVEL).to_string());
        let hooks = Arc::new(Self {
            notes: Arc::default(),
            spent: Spent::new(config.number("fetch.max.bytes")),
            fetch_waits: FetchWaits::new(config, Instant::now()),
            log_level,
            uses_tls: config.get("security.protocol").is_some_and(|protocol| protocol.ends_with("ssl")),
            sasl: config.renewable.sasl.take(),
            #[cfg(feature = "tls")]
            tls: config.renewable.tls.take(),
        });
        let opaque = Arc::as_ptr(&hooks).cast_mut().cast();
        // SAFETY: the configuration is ours, and the caller keeps the hooks for as long as the client lives.
        unsafe {
            sys::rd_kafka_conf_set_opaque(config.as_ptr(), opaque);
            sys::rd_kafka_conf_set_log_cb(config.as_ptr(), Some(log));
            // librdkafka leaks the interceptor, about 200 bytes, if the client's creation fails. So only clients that
            // need the interceptor get it. `tests/valgrind.supp` names the leak.
            if hooks.sasl.is_some() || ["transactional.id", "group.id"].iter().any(|name| config.get(name).is_some()) {
                sys::rd_kafka_conf_interceptor_add_on_new(config.as_ptr(), c"karafka".as_ptr(), Some(on_new), opaque);
            }
        }
        hooks
    }

    /// It goes by the facility and by the protocol's names, which are more stable than the wording.
    fn note(&self, facility: &str, line: &str) {
        match facility {
            "REQTMOUT" if line.contains("ConsumerGroupHeartbeat") => self.notes.lock().lost_heartbeat = true,
            "FAIL" if line.contains(" in state ") => {
                let is_early =
                    self.uses_tls && line.contains("in state APIVERSION_QUERY") && !line.contains("imed out");
                self.notes.lock().early_hangup = is_early.then(|| without_thread(line));
            }
            "TXNERR" if line.contains("Current transaction failed") => {
                let lacks_write = line.contains("add partition") && line.contains("TOPIC_AUTHORIZATION_FAILED");
                let advice =
                    if lacks_write { "; give this principal an ACL that allows Write on the topic" } else { "" };
                self.notes.lock().transaction_error = Some(without_thread(line) + advice);
            }
            // The features that follow from a broker's versions come after those.
            "APIVERSION" if line.contains(" Feature ") => self.notes.lock().has_met_a_broker = true,
            "APIVERSION" => self.notes.lock().supported.extend(api_version(line)),
            _ => {}
        }
    }

    /// # Safety
    /// The client must be live.
    unsafe fn renew_password(&self, client: *mut sys::rd_kafka_t) -> Result<(), Failure> {
        let Some(properties) = &self.sasl else { return Ok(()) };
        let read = |name| Ok::<_, Failure>(c_string(&properties.secret(name)?.unwrap_or_default())?);
        let (username, password) = (read("sasl.username")?, read("sasl.password")?);
        // SAFETY: the caller's promise. Both strings are copied, and a returned error is ours.
        Ok(unsafe { take_error(sys::rd_kafka_sasl_set_credentials(client, username.as_ptr(), password.as_ptr())) }?)
    }
}

fn without_thread(line: &str) -> String {
    line.split_once("]: ").map_or(line, |(_, rest)| rest).to_owned()
}

/// From a line such as `ApiKey Fetch (1) Versions 4..17`.
fn api_version(line: &str) -> Option<(ApiKey, i16)> {
    let (key, versions) = line.rsplit_once('(')?.1.split_once(") Versions ")?;
    Some((ApiKey(key.parse().ok()?), versions.split_once("..")?.1.parse().ok()?))
}

/// Passes a log line to `tracing`, on the thread that wrote it. Log events would be served ahead of all others, and
/// with `debug` on each poll logs a line, so they would starve the event queue.
unsafe extern "C" fn log(client: *const sys::rd_kafka_t, level: c_int, facility: *const c_char, line: *const c_char) {
    // SAFETY: both strings live until this returns. A client's opaque pointer is its hooks, or null.
    let (facility, line, hooks) = unsafe {
        let hooks = (!client.is_null()).then(|| sys::rd_kafka_opaque(client).cast::<Hooks>().as_ref());
        (text(facility), text(line), hooks.flatten())
    };
    hooks.into_iter().for_each(|hooks| hooks.note(&facility, &line));
    if hooks.is_some_and(|hooks| level > hooks.log_level) {
        return;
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

unsafe extern "C" fn on_new(
    client: *mut sys::rd_kafka_t,
    _: *const sys::rd_kafka_conf_t,
    hooks: *mut c_void,
    _: *mut c_char,
    _: usize,
) -> sys::rd_kafka_resp_err_t {
    // SAFETY: this is the one place where librdkafka takes interceptors.
    unsafe { sys::rd_kafka_interceptor_add_on_request_sent(client, c"karafka".as_ptr(), Some(on_request_sent), hooks) }
}

/// A broker's thread calls it, without a lock.
unsafe extern "C" fn on_request_sent(
    client: *mut sys::rd_kafka_t,
    _socket: c_int,
    _name: *const c_char,
    broker: i32,
    key: i16,
    version: i16,
    _correlation: i32,
    _size: usize,
    hooks: *mut c_void,
) -> sys::rd_kafka_resp_err_t {
    // SAFETY: the hooks outlive the client.
    let hooks = unsafe { &*hooks.cast::<Hooks>() };
    match ApiKey(key) {
        ApiKey::FETCH => hooks.spent.free_from(broker),
        // librdkafka lets the password be replaced, but has no callback for the start of a login. It reads the password
        // once this request is answered, for a new connection or a re-authentication.
        ApiKey::SASL_HANDSHAKE => {
            let _ = Failure::catch(|| {
                // SAFETY: the client is live during its callback.
                if let Err(error) = unsafe { hooks.renew_password(client) } {
                    tracing::warn!(target: "karafka", "{error}; the earlier password stays in use");
                }
            });
        }
        key @ (ApiKey::INIT_PRODUCER_ID | ApiKey::TXN_OFFSET_COMMIT) => {
            _ = hooks.notes.lock().sent.insert(key, version)
        }
        _ => {}
    }
    // SAFETY: the client is live during its callback, and these are its hooks.
    unsafe { hooks.fetch_waits.apply(client, Instant::now()) };
    NO_ERROR
}
