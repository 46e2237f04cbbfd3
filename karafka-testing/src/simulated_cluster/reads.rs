//! What extensions read of the simulated logs, without a consumer.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use karafka_core::extension::{Logs, Pending, Scan, TopicLayout};
use karafka_core::{Failure, Message, Offset, Topic, TopicPartition};
use tokio::sync::oneshot;

use super::client::timed_out;
use super::{Due, Outbox, SimulatedCluster};

/// The most messages that one fetch brings.
const CHUNK: usize = 200;

/// A question for the cluster. It returns what delivers the answer.
pub(super) type Read = Box<dyn FnOnce(Result<&SimulatedCluster, Failure>) -> Box<dyn FnOnce() + Send> + Send>;

/// Every simulated topic counts as compacted.
pub(super) struct SimulatedLogs(pub(super) Arc<Outbox>);

fn ask<T: Send + 'static>(
    outbox: &Outbox,
    question: impl FnOnce(&SimulatedCluster) -> Result<T, Failure> + Send + 'static,
) -> Pending<Result<T, Failure>> {
    let (reply, answer) = oneshot::channel();
    outbox.read(Box::new(|cluster| {
        let found = cluster.and_then(question);
        Box::new(|| _ = reply.send(found))
    }));
    Box::pin(async { answer.await? })
}

fn missing(partition: &TopicPartition) -> Failure {
    format!("{partition} does not exist").into()
}

impl Logs for SimulatedLogs {
    fn describe(&self, topic: &Topic) -> Pending<Result<Option<TopicLayout>, Failure>> {
        let topic = topic.clone();
        ask(&self.0, move |cluster| {
            let partitions = cluster.partitions_of(&topic).unsigned_abs() as usize;
            Ok((partitions > 0).then(|| TopicLayout::new(partitions, "compact")))
        })
    }

    fn end(&self, partition: &TopicPartition) -> Pending<Result<Offset, Failure>> {
        let partition = partition.clone();
        ask(&self.0, move |cluster| Ok(cluster.logs.get(&partition).ok_or_else(|| missing(&partition))?.end))
    }

    fn scan(&self, partition: &TopicPartition, offsets: Range<Offset>) -> Box<dyn Scan> {
        Box::new(SimulatedScan { outbox: Arc::clone(&self.0), partition: partition.clone(), offsets, fetch: None })
    }
}

struct SimulatedScan {
    outbox: Arc<Outbox>,
    partition: TopicPartition,
    /// What is left to read.
    offsets: Range<Offset>,
    fetch: Option<Pending<Result<Vec<Message>, Failure>>>,
}

impl Scan for SimulatedScan {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<Message>>, Failure>> {
        if self.offsets.is_empty() {
            return Poll::Ready(Ok(None));
        }
        let fetch = self.fetch.get_or_insert_with(|| {
            let (partition, offsets) = (self.partition.clone(), self.offsets.clone());
            ask(&self.outbox, move |cluster| {
                let log = cluster.logs.get(&partition).ok_or_else(|| missing(&partition))?;
                Ok(log.records().read(offsets.start.max(log.start).min(offsets.end)..offsets.end, CHUNK, usize::MAX).0)
            })
        });
        let fetched = ready!(fetch.as_mut().poll(cx));
        self.fetch = None;
        Poll::Ready(fetched.map(|messages| {
            self.offsets.start = messages.last().map_or(self.offsets.end, |last| last.offset().next());
            Some(messages)
        }))
    }
}

impl SimulatedCluster {
    pub(super) fn serve_read(&mut self, read: Read) {
        let fails = self.conditions.outage || self.chance(self.conditions.failures);
        let (deliver, wait) = (read(if fails { Err(timed_out().into()) } else { Ok(self) }), self.latency());
        self.schedule(wait, Due::Read(deliver));
    }
}
