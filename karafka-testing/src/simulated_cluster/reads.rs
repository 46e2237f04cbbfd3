//! What extensions read of the simulated logs, without a consumer.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use karafka_core::extension::{Logs, Pending, Scan, TopicLayout};
use karafka_core::{Failure, Message, Offset, Topic, TopicPartition};
use tokio::sync::oneshot;

use super::client::timed_out;
use super::{Due, Outbox, SimulatedCluster};

/// The most messages that one fetch brings.
const CHUNK: usize = 200;
/// How often to ask whether open transactions have ended.
const RECHECK: Duration = Duration::from_millis(25);

/// A question for the cluster, and the least time that the answer takes. It returns what delivers the answer.
pub(super) type Read = (Question, Duration);
type Question = Box<dyn FnOnce(Result<&SimulatedCluster, Failure>) -> Box<dyn FnOnce() + Send> + Send>;

/// Every simulated topic counts as compacted.
pub(super) struct SimulatedLogs(pub(super) Arc<Outbox>);

fn ask<T: Send + 'static>(
    outbox: &Outbox,
    wait: Duration,
    question: impl FnOnce(&SimulatedCluster) -> Result<T, Failure> + Send + 'static,
) -> Pending<Result<T, Failure>> {
    let (reply, answer) = oneshot::channel();
    let question: Question = Box::new(|cluster| {
        let found = cluster.and_then(question);
        Box::new(|| _ = reply.send(found))
    });
    outbox.read((question, wait));
    Box::pin(async { answer.await? })
}

fn missing(partition: &TopicPartition) -> Failure {
    format!("{partition} does not exist").into()
}

impl Logs for SimulatedLogs {
    fn describe(&self, topic: &Topic) -> Pending<Result<Option<TopicLayout>, Failure>> {
        let topic = topic.clone();
        ask(&self.0, Duration::ZERO, move |cluster| {
            let partitions = cluster.partitions_of(&topic).unsigned_abs() as usize;
            Ok((partitions > 0).then(|| TopicLayout::new(partitions, "compact")))
        })
    }

    fn end(&self, partition: &TopicPartition, limit: Offset) -> Pending<Result<Offset, Failure>> {
        let (outbox, partition) = (Arc::clone(&self.0), partition.clone());
        let ends = move |wait| {
            let partition = partition.clone();
            ask(&outbox, wait, move |cluster| {
                let log = cluster.logs.get(&partition).ok_or_else(|| missing(&partition))?;
                Ok((log.end, log.next_offset()))
            })
        };
        Box::pin(async move {
            let (mut stable, highest) = ends(Duration::ZERO).await?;
            while stable < highest.min(limit) {
                stable = ends(RECHECK).await?.0;
            }
            Ok(stable.min(limit))
        })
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
            ask(&self.outbox, Duration::ZERO, move |cluster| {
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
    pub(super) fn serve_read(&mut self, (read, least): Read) {
        let fails = self.conditions.outage || self.chance(self.conditions.failures);
        let (deliver, wait) = (read(if fails { Err(timed_out().into()) } else { Ok(self) }), self.latency());
        self.schedule(wait.max(least), Due::Read(deliver));
    }
}
