//! Runs librdkafka's blocking lookups of committed offsets and topic metadata on a background thread.
//!
//! The asynchronous call for commits, `rd_kafka_ListConsumerGroupOffsets`, is not used here: when
//! a request times out and the coordinator comes back later, librdkafka 2.16.0 uses the freed
//! request and aborts the process.

use std::ffi::c_int;
use std::sync::{Arc, Weak};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::list::{self, List};
use super::{
    Event, Handle, PerPartition, check, error_of, metadata, metadata_refresh, millis, rd_kafka_committed, spawn_thread,
};
use crate::kafka::client::backend::MetadataQuery;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Topic, TopicPartition};
use crate::model::subscription::SubscriptionGroup;

pub(super) enum Query {
    Commits { request: u64, group: String, partitions: Vec<TopicPartition> },
    Partitions { request: u64, topic: Topic },
    Metadata(MetadataQuery, Arc<SubscriptionGroup>),
}

pub(super) struct Lookup {
    pub(super) query: Query,
    pub(super) deadline: Instant,
}

impl Lookup {
    fn run(self, client: &Handle) -> Event {
        let left = millis(self.deadline.saturating_duration_since(Instant::now()));
        let timeout_ms = if left == 0 { Err(error_of(ErrorCode::TIMED_OUT.get())) } else { Ok(left) };
        match self.query {
            Query::Commits { request, group, partitions } => {
                let result = timeout_ms
                    .and_then(|timeout_ms| committed(client, &partitions, timeout_ms))
                    .map_err(|error| error.during(format_args!("cannot read the commits of group {group}")));
                Event::Answer { request, result }
            }
            Query::Partitions { request, topic } => {
                let found = timeout_ms.and_then(|timeout_ms| metadata::partitions(client, &topic, timeout_ms));
                let result = found.map(|found| found.into_iter().map(|partition| (partition, Ok(None))).collect());
                Event::Answer { request, result }
            }
            Query::Metadata(query, group) => {
                Event::Metadata(timeout_ms.and_then(|_| metadata_refresh::run(&query, &group, client, self.deadline)))
            }
        }
    }
}

pub(super) struct Lookups {
    /// The thread starts with the first lookup, and ends when this is dropped.
    thread: Mutex<Option<Sender<Lookup>>>,
    answers: (Sender<Event>, Receiver<Event>),
    on_answer: Arc<dyn Fn() + Send + Sync>,
}

impl Lookups {
    pub(super) fn new(on_answer: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self { thread: Mutex::default(), answers: crossbeam_channel::unbounded(), on_answer }
    }

    pub(super) fn ask(&self, client: &Arc<Handle>, lookup: Lookup) -> Result<(), KafkaError> {
        let mut thread = self.thread.lock();
        let queue = match &mut *thread {
            Some(queue) => queue,
            vacant => vacant.insert(self.spawn(Arc::downgrade(client))?),
        };
        queue.send(lookup).map_err(|_| error_of(ErrorCode::CLOSED.get()))
    }

    /// The next answer, without waiting.
    pub(super) fn poll(&self) -> Option<Event> {
        self.answers.1.try_recv().ok()
    }

    fn spawn(&self, client: Weak<Handle>) -> Result<Sender<Lookup>, KafkaError> {
        let (queue, lookups) = crossbeam_channel::unbounded::<Lookup>();
        let (answers, on_answer) = (self.answers.0.clone(), Arc::clone(&self.on_answer));
        let work = move || {
            for lookup in lookups {
                let Some(client) = client.upgrade() else { return };
                if answers.send(lookup.run(&client)).is_err() {
                    return;
                }
                on_answer();
            }
        };
        spawn_thread("karafka-lookup", work).map(|()| queue)
    }
}

pub(super) fn committed(
    client: &Handle,
    partitions: &[TopicPartition],
    timeout_ms: c_int,
) -> Result<PerPartition<Option<Commit>>, KafkaError> {
    if let Some(negative) = partitions.iter().find(|partition| partition.partition().get() < 0) {
        return Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, format!("there is no partition {negative}")));
    }
    let list = List::of(partitions)?;
    // SAFETY: the client and the list are live, and the call fills the list in.
    unsafe {
        check(rd_kafka_committed(client.as_ptr(), list.as_ptr(), timeout_ms))?;
        Ok(list::read(list.as_ptr()))
    }
}
