//! The consumer's in-flight requests.

use litemap::LiteMap;

use super::Event;
use crate::kafka::client::backend::BackendEvent;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::TopicPartition;
use crate::model::protocol::RequestId;

/// Callers may reuse their request ids, so librdkafka is given unique tags as opaque pointers.
#[derive(Default)]
pub(super) struct Requests {
    last: usize,
    open: LiteMap<u64, (RequestId, Vec<TopicPartition>)>,
}

impl Requests {
    /// `send` is given the tag. `leaders_of` are the partitions whose leaders are asked.
    pub(super) fn send(
        &mut self,
        id: RequestId,
        leaders_of: Vec<TopicPartition>,
        send: impl FnOnce(usize) -> Result<(), KafkaError>,
    ) -> Result<(), KafkaError> {
        self.last = self.last.wrapping_add(1).max(1);
        send(self.last).map(|()| _ = self.open.insert(self.last as u64, (id, leaders_of)))
    }

    /// Translates a response's tag back to the caller's id. The response to a request with tag 0 is dropped.
    pub(super) fn close(&mut self, event: Event) -> Event {
        let Event::Consumer(BackendEvent::Answer { id: RequestId(tag), result }) = event else { return event };
        let Some((id, leaders_of)) = self.open.remove(&tag) else { return Event::Other };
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
        Event::Consumer(BackendEvent::Answer { id, result })
    }
}
