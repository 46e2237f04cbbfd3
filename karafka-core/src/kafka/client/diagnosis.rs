//! Turns librdkafka's errors into something that a user can act on.

use std::time::{Duration, Instant};

use crate::kafka::ffi::EARLY_HANGUP;
use crate::kafka::properties::Properties;
use crate::model::error::{ErrorCode, KafkaError};
use crate::producer::IDEMPOTENT_WRITE;

/// How long a refusal explains an outage. librdkafka repeats one that lasts every 30 s.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(45);

/// Explains one client's errors. librdkafka counts a broker that refuses the credentials, or that
/// speaks another protocol, as down, and says so right after the error that names the cause.
#[derive(Default)]
pub(crate) struct Diagnosis {
    refusal: Option<(KafkaError, Instant)>,
}

impl Diagnosis {
    pub(crate) fn explain(&mut self, error: KafkaError, properties: &Properties) -> KafkaError {
        if let Some((refusal, at)) = &self.refusal
            && error.code() == ErrorCode::ALL_BROKERS_DOWN
            && at.elapsed() < REFUSAL_LIFETIME
        {
            return KafkaError::new(error.code(), format!("no connection could be set up: {refusal}"));
        }
        let error = advise(error, properties);
        if [ErrorCode::AUTHENTICATION, ErrorCode::TLS_FAILED, ErrorCode::BAD_MESSAGE].contains(&error.code())
            || hung_up_on_tls(&error)
        {
            self.refusal = Some((error.clone(), Instant::now()));
        }
        error
    }

    /// A broker has answered.
    pub(crate) fn forget(&mut self) {
        self.refusal = None;
    }
}

/// A broker that hangs up during the TLS handshake gives the code of any other lost connection.
fn hung_up_on_tls(error: &KafkaError) -> bool {
    let text = error.to_string();
    text.contains("Disconnected") && text.contains("in state SSL_HANDSHAKE")
}

/// Java's brokers send `handshake failure` for a certificate that is missing. Older ones garble their alert.
fn has_certificate_alert(error: &KafkaError) -> bool {
    let text = error.to_string();
    let names = ["certificate", "bad certificate", "unknown ca", "handshake failure", "access denied"];
    let is_garbled = text.contains("bad record mac") && text.contains("in state APIVERSION_QUERY");
    is_garbled || names.iter().any(|name| text.contains(&format!(" alert {name}")))
}

/// What lets a consumer join a group whose members have this strategy.
pub(crate) fn setting_for_strategy(strategy: &str) -> String {
    match strategy {
        "range" | "roundrobin" | "cooperative-sticky" => format!("set partition.assignment.strategy={strategy}"),
        _ => {
            "first give them range, roundrobin or cooperative-sticky too, and set partition.assignment.strategy to that"
                .into()
        }
    }
}

/// For a join that the group has refused. Its kind and its strategy are empty if they are unknown.
pub(super) fn advise_on_strategy(
    error: KafkaError,
    [kind, strategy]: [String; 2],
    properties: &Properties,
) -> KafkaError {
    let group = properties.get("group.id").unwrap_or_default();
    let ours = properties.get("partition.assignment.strategy").unwrap_or_default();
    error.advise(match (&*kind, &*strategy) {
        ("consumer" | "", "") => format!("the members of group {group:?} lack this app's strategy, {ours}; set partition.assignment.strategy to theirs"),
        ("consumer", _) => format!("the members of group {group:?} use the strategy {strategy:.100}, and this app {ours}; {}", setting_for_strategy(&strategy)),
        _ => format!("group {group:?} is one of {kind:.100}, and not of consumers; choose another name"),
    })
}

/// For a commit that a consumer with manually assigned partitions was refused.
pub(super) fn advise_on_outsiders_commit(error: KafkaError, group: &str) -> KafkaError {
    error.advise(format_args!(
        "group {group:?} has members, and meanwhile takes no commit from a route with assigned partitions: \
         stop them, or give the route a consumer_group() of its own"
    ))
}

/// If an error among a partition's messages stands for a batch that can't be read, says what follows.
pub(super) fn advise_on_batch(error: KafkaError) -> KafkaError {
    if !error.code().means_bad_batch() {
        return error;
    }
    let remedy = if error.code() == ErrorCode::NOT_IMPLEMENTED && !cfg!(feature = "zstd") {
        "if the topic is compressed with zstd, enable the Cargo feature `zstd` of karafka-core"
    } else if error.code() == ErrorCode::BAD_COMPRESSION {
        "if it is a zstd batch that unpacks to over 116 MB, set receive.message.max.bytes to three times that size; \
         if the log is damaged, move the partition to a sound replica, or seek past the batch"
    } else {
        "if the log is damaged, move the partition to a sound replica, or seek past the batch"
    };
    let text = format!("cannot read a batch, nor anything behind it: {error}; {remedy}");
    KafkaError::new(ErrorCode::CORRUPT_MESSAGE, text)
}

/// Adds the remedy to an error that has a usual one.
pub(crate) fn advise(error: KafkaError, properties: &Properties) -> KafkaError {
    let is_producer = properties.get("group.id").is_none();
    match error.code() {
        _ if has_certificate_alert(&error) => error.advise(
            "the broker has refused this client's certificate, or wants one: check that there is one, that it has not expired, and that the broker trusts its issuer",
        ),
        _ if error.to_string().starts_with(EARLY_HANGUP) => {
            error.advise("the broker may have refused this client's certificate, or may be down behind a proxy")
        }
        ErrorCode::INVALID_SESSION_TIMEOUT => error.advise(format_args!(
            "the broker's group.min.session.timeout.ms or group.max.session.timeout.ms refuses a session of {} ms, which is session.timeout.ms, or by default at most max.poll.interval.ms",
            properties.get("session.timeout.ms").unwrap_or_default()
        )),
        ErrorCode::ALL_BROKERS_DOWN => error.advise(format_args!(
            "no broker answers at {}; check the address and the security settings",
            properties.brokers()
        )),
        ErrorCode::AUTHENTICATION if properties.uses_kerberos() => error.advise(
            "check the keytab and the principal, or the ticket cache, and sasl.kerberos.service.name; kinit's own errors are on standard error",
        ),
        ErrorCode::AUTHENTICATION => error.advise("check the credentials and sasl.mechanism"),
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => error.advise("check the topic's name, or create it"),
        ErrorCode::FENCED_INSTANCE | ErrorCode::UNRELEASED_INSTANCE => {
            let id = properties.get("group.instance.id").unwrap_or_default();
            error.advise(format_args!("another process uses group.instance.id {id:?}; give each process its own"))
        }
        ErrorCode::TRANSACTION_AUTHORIZATION => {
            error.advise("give this principal an ACL that allows Write on the transactional ids with the route's prefix")
        }
        ErrorCode::CLUSTER_AUTHORIZATION if is_producer => error.advise(IDEMPOTENT_WRITE),
        ErrorCode::UNSUPPORTED_FEATURE | ErrorCode::UNSUPPORTED_VERSION if !is_producer && properties.follows_kip_848() => {
            error.advise("group.protocol=consumer needs Kafka 4.0 or later; leave it out")
        }
        ErrorCode::TRANSACTION_TIMEOUT_INVALID => {
            error.advise("lower the transactions' timeout(), or raise the broker's transaction.max.timeout.ms")
        }
        // A transaction's offsets are those of the topic that was read.
        ErrorCode::TOPIC_AUTHORIZATION if is_producer && !error.to_string().contains("commit offsets") => {
            error.advise("give this principal an ACL that allows Write on the topic")
        }
        ErrorCode::TOPIC_AUTHORIZATION => error.advise("give this principal an ACL that allows Read on the topic"),
        ErrorCode::GROUP_AUTHORIZATION => {
            let group = properties.get("group.id").map_or("the group".into(), |id| format!("the group {id:?}"));
            error.advise(format_args!("give this principal an ACL that allows Read on {group}"))
        }
        ErrorCode::BAD_MESSAGE => error
            .advise("the answer is not Kafka's protocol: check the port, and whether it wants TLS (security.protocol)"),
        _ if hung_up_on_tls(&error) && properties.has_tls_by_prefix() => {
            error.advise("check that this port speaks TLS, as the prefix of its address says")
        }
        _ if hung_up_on_tls(&error) => error.advise("check that this port speaks TLS, as security.protocol says"),
        _ => error,
    }
}
