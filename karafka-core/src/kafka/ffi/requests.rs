//! The consumer's in-flight requests.

use std::collections::BTreeMap;
use std::ffi::c_void;

use super::Event;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::TopicPartition;

/// Callers may reuse their request ids, so librdkafka is given unique ones as opaque pointers.
#[derive(Default)]
pub(super) struct Requests {
    last: usize,
    open: BTreeMap<u64, (u64, Vec<TopicPartition>)>,
}

impl Requests {
    /// Returns the opaque pointer to send. `leaders_of` are the partitions whose leaders are asked.
    pub(super) fn open(&mut self, request: u64, leaders_of: Vec<TopicPartition>) -> *mut c_void {
        self.last = self.last.wrapping_add(1);
        self.open.insert(self.last as u64, (request, leaders_of));
        std::ptr::without_provenance_mut(self.last)
    }

    /// For a request that could not be sent.
    pub(super) fn cancel(&mut self, opaque: *mut c_void) {
        self.open.remove(&(opaque.addr() as u64));
    }

    /// Translates a response's id back to the caller's.
    pub(super) fn close(&mut self, event: Event) -> Event {
        let Event::Answer { request, result } = event else { return event };
        let Some((request, leaders_of)) = self.open.remove(&request) else { return Event::Other };
        let result = match result {
            // When no partition has a leader, librdkafka fails the whole request and names none.
            Err(error) if error.code() == ErrorCode::NO_LEADER && !leaders_of.is_empty() => {
                let error = KafkaError::new(
                    ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                    "no broker leads it: it does not exist, or is offline",
                );
                Ok(leaders_of.into_iter().map(|partition| (partition, Err(error.clone()))).collect())
            }
            result => result,
        };
        Event::Answer { request, result }
    }
}
