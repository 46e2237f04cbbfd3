//! Turns librdkafka's errors into something that a user can act on.

use std::time::{Duration, Instant};

use crate::kafka::properties::Properties;
use crate::model::error::{ErrorCode, KafkaError};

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
    match error.code() {
        ErrorCode::ALL_BROKERS_DOWN => error.advise(format_args!(
            "no broker answers at {}; check the address and the security settings",
            properties.brokers()
        )),
        ErrorCode::AUTHENTICATION => error.advise("check the credentials and sasl.mechanism"),
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => error.advise("check the topic's name, or create it"),
        ErrorCode::FENCED_INSTANCE | ErrorCode::UNRELEASED_INSTANCE => {
            let id = properties.get("group.instance.id").unwrap_or_default();
            error.advise(format_args!("another process uses group.instance.id {id:?}; give each process its own"))
        }
        ErrorCode::TRANSACTION_AUTHORIZATION => {
            error.advise("allow writes to transactional ids with the route's prefix")
        }
        ErrorCode::TRANSACTION_TIMEOUT_INVALID => {
            error.advise("lower the transactions' timeout(), or raise the broker's transaction.max.timeout.ms")
        }
        ErrorCode::TOPIC_AUTHORIZATION => error.advise("give this principal an ACL that allows Read on the topic"),
        ErrorCode::GROUP_AUTHORIZATION => {
            let group = properties.get("group.id").map_or("the group".into(), |id| format!("the group {id:?}"));
            error.advise(format_args!("give this principal an ACL that allows Read on {group}"))
        }
        ErrorCode::BAD_MESSAGE => error
            .advise("the answer is not Kafka's protocol: check the port, and whether it wants TLS (security.protocol)"),
        _ if hung_up_on_tls(&error) => error.advise("check that this port speaks TLS, as security.protocol says"),
        _ => error,
    }
}
