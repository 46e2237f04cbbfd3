//! Runs librdkafka's blocking lookups of committed offsets and topic metadata on a background thread.
//!
//! The asynchronous call for commits, `rd_kafka_ListConsumerGroupOffsets`, is not used here: when
//! a request times out and the coordinator comes back later, librdkafka 2.16.0 uses the freed
//! request and aborts the process.

use std::ffi::c_int;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::list::List;
use super::{
    Handle, OnReady, check, error_of, groups, metadata, metadata_refresh, millis, rd_kafka_committed, spawn_thread,
};
use crate::kafka::client::backend::{BackendEvent, MetadataQuery};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Topic, TopicPartition};
use crate::model::protocol::{Answer, RequestId};
use crate::model::subscription::SubscriptionGroup;

const GROUP_ID_NOT_FOUND: c_int = 69;

type Lookup = Box<dyn FnOnce(&Arc<Handle>) -> BackendEvent + Send>;

/// Answers in the order of asking. A lookup's timeout includes its wait for earlier ones.
pub(crate) struct Lookups {
    client: Weak<Handle>,
    group: Arc<SubscriptionGroup>,
    /// The thread starts with the first lookup, and ends when this is dropped.
    thread: Option<Sender<Lookup>>,
    answers: (Sender<BackendEvent>, Receiver<BackendEvent>),
    on_answer: OnReady,
}

impl Lookups {
    pub(crate) fn new(client: &Arc<Handle>, group: Arc<SubscriptionGroup>, on_answer: OnReady) -> Self {
        Self { client: Arc::downgrade(client), group, thread: None, answers: crossbeam_channel::unbounded(), on_answer }
    }

    /// The next answer, without waiting.
    pub(crate) fn poll(&self) -> Option<BackendEvent> {
        self.answers.1.try_recv().ok()
    }

    /// Under `read_committed`, the broker first waits for transactions that hold offsets.
    pub(crate) fn commits(
        &mut self,
        id: RequestId,
        of: Vec<TopicPartition>,
        timeout: Duration,
    ) -> Result<(), KafkaError> {
        let what = format!("cannot read the commits of group {}", self.group.consumer_group());
        self.ask(timeout, move |client, deadline| {
            let result = millis_until(deadline).and_then(|timeout_ms| committed(client, &of, timeout_ms));
            BackendEvent::Answer { id, result: result.map_err(|error| error.during(what)) }
        })
    }

    pub(crate) fn partitions(&mut self, id: RequestId, topic: Topic, timeout: Duration) -> Result<(), KafkaError> {
        self.ask(timeout, move |client, deadline| {
            let found = millis_until(deadline).and_then(|timeout_ms| metadata::partitions(client, &topic, timeout_ms));
            let result = found.map(|found| found.into_iter().map(|partition| (partition, Ok(None))).collect());
            BackendEvent::Answer { id, result }
        })
    }

    pub(crate) fn metadata(&mut self, query: MetadataQuery, timeout: Duration) -> Result<(), KafkaError> {
        let group = Arc::clone(&self.group);
        self.ask(timeout, move |client, deadline| {
            let run = |_| metadata_refresh::run(&query, &group, client, deadline);
            BackendEvent::Metadata(millis_until(deadline).and_then(run))
        })
    }

    /// The answer is the error that `explain` makes of the group's kind and strategy.
    pub(crate) fn group_protocol(
        &mut self,
        explain: impl FnOnce([String; 2]) -> KafkaError + Send + 'static,
        timeout: Duration,
    ) -> Result<(), KafkaError> {
        let group = Arc::clone(&self.group);
        self.ask(timeout, move |client, deadline| {
            let found = millis_until(deadline)
                .and_then(|timeout_ms| groups::protocol_of(client, group.consumer_group(), timeout_ms));
            BackendEvent::Error { error: explain(found.unwrap_or_default()), partition: None }
        })
    }

    fn ask(
        &mut self,
        timeout: Duration,
        lookup: impl FnOnce(&Arc<Handle>, Instant) -> BackendEvent + Send + 'static,
    ) -> Result<(), KafkaError> {
        let deadline = Instant::now() + timeout;
        let queue = self.thread.take().map_or_else(|| self.spawn(), Ok)?;
        let sent = self.thread.insert(queue).send(Box::new(move |client| lookup(client, deadline)));
        sent.map_err(|_| error_of(ErrorCode::CLOSED.get()))
    }

    fn spawn(&self) -> Result<Sender<Lookup>, KafkaError> {
        let (queue, lookups) = crossbeam_channel::unbounded::<Lookup>();
        let (client, answers, on_answer) = (self.client.clone(), self.answers.0.clone(), Arc::clone(&self.on_answer));
        let work = move || {
            for lookup in lookups {
                let Some(client) = client.upgrade() else { return };
                if answers.send(lookup(&client)).is_err() {
                    return;
                }
                on_answer();
            }
        };
        spawn_thread("karafka-lookup", work).map(|()| queue)
    }
}

fn millis_until(deadline: Instant) -> Result<c_int, KafkaError> {
    let left = millis(deadline.saturating_duration_since(Instant::now()));
    if left == 0 { Err(error_of(ErrorCode::TIMED_OUT.get())) } else { Ok(left) }
}

pub(super) fn committed(client: &Handle, partitions: &[TopicPartition], timeout_ms: c_int) -> Answer {
    if let Some(negative) = partitions.iter().find(|partition| partition.partition().get() < 0) {
        return Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, format!("there is no partition {negative}")));
    }
    let list = List::of(partitions)?;
    // SAFETY: the client and the list are live, and the call fills the list in.
    match unsafe { rd_kafka_committed(client.as_ptr(), list.as_ptr(), timeout_ms) } {
        // Some brokers say so of a group that has never had a member or a commit.
        GROUP_ID_NOT_FOUND => Ok(partitions.iter().map(|partition| (partition.clone(), Ok(None))).collect()),
        code => check(code).map(|()| list.read()),
    }
}
