//! Explains and classifies send errors.

use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::Topic;

/// The broker refused the record's batch because of another record in it.
const INVALID_DIFFERENT_RECORD: ErrorCode = ErrorCode::new(-138);

pub(crate) const IDEMPOTENT_WRITE: &str =
    "give this principal an ACL that allows Write on a topic, or before Kafka 2.8 IdempotentWrite on the cluster";

pub(crate) fn closed() -> KafkaError {
    KafkaError::new(ErrorCode::CLOSED, "the producer has stopped")
}

pub(super) fn explain(error: KafkaError, topic: &Topic) -> KafkaError {
    let error = error.during(format_args!("cannot send to topic {topic:.249}"));
    match error.code() {
        ErrorCode::UNKNOWN_TOPIC | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => {
            error.advise("create the topic, or check its name")
        }
        ErrorCode::MESSAGE_TOO_LARGE => error.advise("raise the topic's max.message.bytes"),
        ErrorCode::INVALID_RECORD => error.advise("if the topic is compacted, it takes no record without a key"),
        ErrorCode::TOPIC_AUTHORIZATION => error.advise("give this principal an ACL that allows Write on the topic"),
        ErrorCode::CLUSTER_AUTHORIZATION => error.advise(IDEMPOTENT_WRITE),
        ErrorCode::UNKNOWN_PARTITION => error.advise("the topic has no such partition"),
        // librdkafka has a second code for this, and users are given one to match on.
        ErrorCode::TIMED_OUT | ErrorCode::MESSAGE_TIMED_OUT => KafkaError::new(ErrorCode::TIMED_OUT, error.to_string())
            .advise("no broker acknowledged it within message.timeout.ms, though one may have stored it"),
        _ => error,
    }
}

/// Whether the error is about the record or its topic, rather than about the cluster or the transaction.
pub(crate) fn is_refusal(error: &KafkaError) -> bool {
    let bad_record = [ErrorCode::INVALID_ARGUMENT, ErrorCode::MESSAGE_TOO_LARGE, ErrorCode::QUEUE_FULL];
    let is_bad_topic = error.code().means_no_such_topic() || error.code() == ErrorCode::TOPIC_AUTHORIZATION;
    bad_record.contains(&error.code()) || is_bad_topic || is_invalid(error)
}

fn is_invalid(error: &KafkaError) -> bool {
    const INVALID_TIMESTAMP: ErrorCode = ErrorCode::new(32);
    matches!(error.code(), ErrorCode::INVALID_RECORD | INVALID_TIMESTAMP | ErrorCode::CORRUPT_MESSAGE)
}

/// Whether another record may be the cause. A broker refuses a whole batch for one invalid record,
/// and librdkafka then gives every record in it the same error.
pub(crate) fn may_be_collateral(error: &KafkaError) -> bool {
    is_invalid(error) || is_collateral(error)
}

/// Whether the record failed only because another did: in its batch, or in its transaction.
pub(crate) fn is_collateral(error: &KafkaError) -> bool {
    [INVALID_DIFFERENT_RECORD, ErrorCode::PURGED_IN_QUEUE, ErrorCode::PURGED_IN_FLIGHT, ErrorCode::WRONG_STATE]
        .contains(&error.code())
}
