//! The request for offsets in the log by timestamp, where -2 is the log's start and -1 its end.

use super::list::{self, List};
use super::owned::elements;
use super::{Handle, PerPartition, sys, take_error};
use crate::error::{ErrorCode, KafkaError};
use crate::message::Commit;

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

/// Copies the answer. A partition that has no message as late as its time reads as `None`.
///
/// # Safety
/// `event` must be live, and the result of that request.
pub(super) unsafe fn read(event: *mut sys::rd_kafka_event_t) -> PerPartition<Option<Commit>> {
    // SAFETY: the caller's promise. Each result has its element, which lives as long as the event.
    unsafe {
        let read = |info| {
            let element = sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info);
            let (partition, found) = list::read_element(element);
            // A failed request to a leader leaves its partitions as they were preset, without an
            // error. That must not pass for -1, which says that no message is as late as a time.
            let unanswered = found.is_ok() && (*element).offset == i64::from(sys::RD_KAFKA_OFFSET_INVALID);
            let silence = || KafkaError::new(ErrorCode::TIMED_OUT, "its leader gave no answer");
            (partition, if unanswered { Err(silence()) } else { found })
        };
        let result = sys::rd_kafka_event_ListOffsets_result(event);
        elements(|count| sys::rd_kafka_ListOffsets_result_infos(result, count)).into_iter().map(read).collect()
    }
}
