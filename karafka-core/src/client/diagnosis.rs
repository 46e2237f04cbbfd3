//! Turns librdkafka's errors into something that a user can act on.

use crate::error::{ErrorCode, KafkaError};
use crate::properties::Properties;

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
        ErrorCode::NOT_IMPLEMENTED if !cfg!(feature = "zstd") => {
            error.advise("if the topic is compressed with zstd, enable the Cargo feature `zstd` of karafka-core")
        }
        _ => error,
    }
}
