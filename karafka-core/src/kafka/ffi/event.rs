//! librdkafka's events, copied into values of our own.

use super::{configs, list, offsets, rd_kafka_event_error, sys, text};
use crate::kafka::client::backend::{SessionSettings, TopicMetadata};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, TopicPartition};

/// A response in which each partition can fail separately.
pub(crate) type PerPartition<T> = Vec<(TopicPartition, Result<T, KafkaError>)>;

const ASSIGN_PARTITIONS: i32 = -175;

pub(crate) enum Event {
    Assign(Vec<TopicPartition>),
    Revoke(Vec<TopicPartition>),
    /// The answer to a commit, or to a query for committed offsets or for offsets in the log.
    Answer {
        request: u64,
        result: Result<PerPartition<Option<Commit>>, KafkaError>,
    },
    Error {
        error: KafkaError,
        partition: Option<TopicPartition>,
    },
    Statistics(String),
    Metadata(Result<TopicMetadata, KafkaError>),
    SessionSettings(Result<SessionSettings, KafkaError>),
    TokenWanted,
    /// A message arrived on the consumer queue instead of its partition's queue, and was dropped.
    Stray(TopicPartition),
    /// Of no interest.
    Other,
}

/// Copies an event and destroys it.
///
/// # Safety
/// The caller must own `event`, and not use it again.
pub(super) unsafe fn take(event: *mut sys::rd_kafka_event_t) -> Event {
    // SAFETY: each accessor is called only for the type of event that it is meant for, and
    // everything is copied before the event is destroyed.
    unsafe {
        let copy = match sys::rd_kafka_event_type(event) {
            sys::RD_KAFKA_EVENT_REBALANCE => {
                let entries = list::read(sys::rd_kafka_event_topic_partition_list(event));
                let partitions = entries.into_iter().map(|(partition, _)| partition).collect();
                if rd_kafka_event_error(event) == ASSIGN_PARTITIONS {
                    Event::Assign(partitions)
                } else {
                    Event::Revoke(partitions)
                }
            }
            sys::RD_KAFKA_EVENT_OFFSET_COMMIT => answer(event, commit_result(event)),
            sys::RD_KAFKA_EVENT_LISTOFFSETS_RESULT => answer(event, error(event).map(|()| offsets::read(event))),
            sys::RD_KAFKA_EVENT_DESCRIBECONFIGS_RESULT => Event::SessionSettings(configs::session_settings(event)),
            sys::RD_KAFKA_EVENT_ERROR => match error(event) {
                Err(error) => Event::Error { error, partition: partition_of(event) },
                Ok(()) => Event::Other,
            },
            sys::RD_KAFKA_EVENT_STATS => Event::Statistics(text(sys::rd_kafka_event_stats(event))),
            sys::RD_KAFKA_EVENT_OAUTHBEARER_TOKEN_REFRESH => Event::TokenWanted,
            sys::RD_KAFKA_EVENT_FETCH => partition_of(event).map_or(Event::Other, Event::Stray),
            _ => Event::Other,
        };
        sys::rd_kafka_event_destroy(event);
        copy
    }
}

// The functions below share one precondition: `event` is live, and of the type that they read.

pub(super) unsafe fn error(event: *mut sys::rd_kafka_event_t) -> Result<(), KafkaError> {
    // SAFETY: the shared precondition.
    unsafe {
        match rd_kafka_event_error(event) {
            0 => Ok(()),
            code => Err(KafkaError::new(ErrorCode::new(code), text(sys::rd_kafka_event_error_string(event)))),
        }
    }
}

unsafe fn answer(event: *mut sys::rd_kafka_event_t, result: Result<PerPartition<Option<Commit>>, KafkaError>) -> Event {
    // SAFETY: the shared precondition. The opaque pointer is only ever a number.
    Event::Answer { request: unsafe { sys::rd_kafka_event_opaque(event) }.addr() as u64, result }
}

unsafe fn commit_result(event: *mut sys::rd_kafka_event_t) -> Result<PerPartition<Option<Commit>>, KafkaError> {
    // SAFETY: the shared precondition.
    let (whole, entries) = unsafe { (error(event), list::read(sys::rd_kafka_event_topic_partition_list(event))) };
    // If every partition failed, the request has an error too, but the partitions' own errors are more precise.
    if entries.is_empty() || entries.iter().any(|(_, result)| result.is_ok()) {
        whole?;
    }
    Ok(entries)
}

unsafe fn partition_of(event: *mut sys::rd_kafka_event_t) -> Option<TopicPartition> {
    // SAFETY: the shared precondition. The element is a copy for us to destroy.
    unsafe {
        let element = sys::rd_kafka_event_topic_partition(event);
        if element.is_null() {
            return None;
        }
        let (partition, _) = list::read_element(element);
        sys::rd_kafka_topic_partition_destroy(element);
        (partition.partition().get() >= 0).then_some(partition)
    }
}
