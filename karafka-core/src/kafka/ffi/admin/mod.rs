//! librdkafka's admin API. No call here waits for a broker.
//!
//! When a request to a group coordinator times out and the coordinator comes back later, librdkafka 2.16.0 uses the
//! freed request and aborts the process. So librdkafka's timeout is set to its maximum, and the caller drops the
//! client at a much earlier deadline.

mod groups;
#[cfg(feature = "cli")]
mod permissions;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::event::NativeEvent;
use super::objects::Options;
use super::queue::{OnReady, Queue};
use super::{Config, Event, Handle, sys};
use crate::model::error::KafkaError;
use crate::model::message::{Commit, Offset, TopicPartition};
use crate::model::protocol::PartitionAnswer;

const LIBRDKAFKA_TIMEOUT: Duration = Duration::from_secs(3600);

type Sent<T> = Result<Pending<T>, KafkaError>;
type Commits = BTreeMap<TopicPartition, Commit>;
type Offsets = BTreeMap<TopicPartition, Offset>;
/// Copies the result out of its event.
type Read<T> = fn(&NativeEvent) -> Result<T, KafkaError>;

/// An admin client with at most one request in flight.
pub(crate) struct NativeAdmin {
    events: Queue,
    answers: Queue,
    on_ready: OnReady,
}

/// An in-flight request. If the caller stops waiting for it, the client must be dropped.
pub(crate) struct Pending<T>(ReplyPath<T>);

enum ReplyPath<T> {
    Event(Read<T>),
    Thread(Receiver<Result<T, KafkaError>>),
}

impl NativeAdmin {
    /// How long a request may stay unanswered before its client must be dropped.
    pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(LIBRDKAFKA_TIMEOUT.as_secs() / 2);

    /// `on_ready` is called for events and results, and may only signal. The client is a consumer that never
    /// subscribes. Group requests need `group.id` set, or librdkafka dereferences a null pointer on NOT_COORDINATOR.
    pub(crate) fn new(config: Config, on_ready: OnReady) -> Result<Self, KafkaError> {
        let handle = Handle::new(sys::rd_kafka_type_t::RD_KAFKA_CONSUMER, config, 0)?;
        // SAFETY: the client is live, and the queue references that it returns are ours.
        let (events, answers) = unsafe {
            (
                Queue::new(&handle, sys::rd_kafka_queue_get_main(handle.as_ptr()), Arc::clone(&on_ready))?,
                Queue::new(&handle, sys::rd_kafka_queue_new(handle.as_ptr()), Arc::clone(&on_ready))?,
            )
        };
        Ok(Self { events, answers, on_ready })
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.events.client
    }

    /// The next error, or request for a token.
    pub(crate) fn poll(&self) -> Option<Event> {
        NativeEvent::next(&self.events, 0).map(|event| event.copy(self.handle()))
    }

    /// The answer, if it has come.
    pub(crate) fn answer<T>(&self, pending: &Pending<T>) -> Option<Result<T, KafkaError>> {
        match &pending.0 {
            ReplyPath::Event(read) => NativeEvent::next(&self.answers, 0).as_ref().map(read),
            ReplyPath::Thread(answer) => answer.try_recv().ok(),
        }
    }

    fn options(&self, operation: sys::rd_kafka_admin_op_t) -> Result<Options, KafkaError> {
        self.answers.options(operation, LIBRDKAFKA_TIMEOUT, 0)
    }
}

fn pending<T>(read: Read<T>) -> Sent<T> {
    Ok(Pending(ReplyPath::Event(read)))
}

/// Fails if any partition has an error. Partitions without an offset are left out.
fn commits_of(entries: Vec<PartitionAnswer>) -> Result<Commits, KafkaError> {
    let mut commits = BTreeMap::new();
    for (partition, found) in entries {
        let found = found.map_err(|error| error.during(&partition))?;
        commits.extend(found.map(|found| (partition, found)));
    }
    Ok(commits)
}

fn offsets_of(entries: Vec<PartitionAnswer>) -> Result<Offsets, KafkaError> {
    Ok(commits_of(entries)?.into_iter().map(|(partition, found)| (partition, found.offset())).collect())
}
