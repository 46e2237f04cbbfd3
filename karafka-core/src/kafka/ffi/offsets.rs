//! The ListOffsets request. Timestamp -2 means the log's start, and -1 its end.

use super::list::{self, List};
use super::objects::elements;
use super::{Handle, PerPartition, sys, take_error};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::Commit;

/// Sends one request to each leader.
///
/// # Safety
/// The options and the queue must be live, and the client's.
pub(super) unsafe fn ask(
    client: &Handle,
    timestamps: &List,
    read_committed: bool,
    options: *mut sys::rd_kafka_AdminOptions_t,
    answers: *mut sys::rd_kafka_queue_t,
) -> Result<(), KafkaError> {
    use sys::rd_kafka_IsolationLevel_t::{
        RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED as COMMITTED, RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED as UNCOMMITTED,
    };
    let level = if read_committed { COMMITTED } else { UNCOMMITTED };
    // SAFETY: the caller's promise. A returned error is ours, and the list and the options are copied.
    unsafe {
        take_error(sys::rd_kafka_AdminOptions_set_isolation_level(options, level))?;
        sys::rd_kafka_ListOffsets(client.as_ptr(), timestamps.as_ptr(), options, answers);
    }
    Ok(())
}

/// Copies the response. A partition with no message at or after the timestamp reads as `None`.
///
/// # Safety
/// `event` must be live, and the result of that request.
pub(super) unsafe fn read(event: *mut sys::rd_kafka_event_t) -> PerPartition<Option<Commit>> {
    // SAFETY: the caller's promise. Each result has its element, which lives as long as the event.
    unsafe {
        let read = |info| {
            let element = sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info);
            let (partition, found) = list::read_element(element);
            // If the request to a leader fails, librdkafka leaves its partitions at OFFSET_INVALID with no error.
            // That must not be read as -1, which means "no message at or after the timestamp".
            let unanswered = found.is_ok() && (*element).offset == i64::from(sys::RD_KAFKA_OFFSET_INVALID);
            let timed_out = || KafkaError::new(ErrorCode::TIMED_OUT, "no answer came from the partition's leader");
            (partition, if unanswered { Err(timed_out()) } else { found })
        };
        let result = sys::rd_kafka_event_ListOffsets_result(event);
        elements(|count| sys::rd_kafka_ListOffsets_result_infos(result, count)).into_iter().map(read).collect()
    }
}
