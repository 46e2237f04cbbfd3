//! The ListOffsets request. Timestamp -2 means the log's start, and -1 its end.

use std::time::Duration;

use super::event::NativeEvent;
use super::list::{self, List};
use super::queue::Queue;
use super::{sys, take_error};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::protocol::Answer;

/// Sends one request to each leader. The result event has this `tag`.
pub(super) fn ask(
    answers: &Queue,
    timestamps: &List,
    read_committed: bool,
    timeout: Duration,
    tag: usize,
) -> Result<(), KafkaError> {
    use sys::rd_kafka_IsolationLevel_t::{
        RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED as COMMITTED, RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED as UNCOMMITTED,
    };
    let level = if read_committed { COMMITTED } else { UNCOMMITTED };
    let options = answers.options(sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_LISTOFFSETS, timeout, tag)?;
    // SAFETY: a returned error is ours, and the list and the options are copied.
    unsafe {
        take_error(sys::rd_kafka_AdminOptions_set_isolation_level(options.0, level))?;
        sys::rd_kafka_ListOffsets(answers.client.as_ptr(), timestamps.as_ptr(), options.0, answers.as_ptr());
    }
    Ok(())
}

/// Copies the response. A partition with no message at or after the timestamp reads as `None`.
pub(super) fn read(event: &NativeEvent) -> Answer {
    // SAFETY: the accessors are this request's. Each result has its element, which lives as long as the event.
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
        let infos = event.results(sys::rd_kafka_event_ListOffsets_result, sys::rd_kafka_ListOffsets_result_infos)?;
        Ok(infos.into_iter().map(read).collect())
    }
}
