//! Reading back what was written, for extensions that keep their state in a topic.

use std::ops::Range;
use std::task::{Context, Poll};

use super::Pending;
use crate::model::failure::Failure;
use crate::model::message::{Message, Offset, Topic, TopicPartition};

/// Reads topics of the producer's cluster, without a group. Under the harness, that is the simulated cluster.
///
/// Its futures and scans need no runtime to be polled on.
pub trait Logs: Send + Sync + 'static {
    /// A topic's layout, or `None` if there is no such topic. The answer may be a few seconds old.
    ///
    /// Against a real cluster, this fails unless karafka-core has the Cargo feature `admin`.
    fn describe(&self, topic: &Topic) -> Pending<Result<Option<TopicLayout>, Failure>>;

    /// The offset after a partition's last message, or `limit` if that is lower. It waits for the transactions that
    /// are open below that offset, since they would hide later messages.
    fn end(&self, partition: &TopicPartition, limit: Offset) -> Pending<Result<Offset, Failure>>;

    /// Reads the messages within `offsets`, which must not reach beyond the partition's [end](Self::end). Scans of
    /// one partition take turns, so drop a scan that you no longer poll.
    fn scan(&self, partition: &TopicPartition, offsets: Range<Offset>) -> Box<dyn Scan>;
}

/// A [read](Logs::scan) that is under way.
pub trait Scan: Send + 'static {
    /// The next messages, or `None` after the last. An error ends the scan.
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<Message>>, Failure>>;
}

/// How a topic is set up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicLayout {
    /// How many partitions it has.
    pub partitions: usize,
    /// Its `cleanup.policy`.
    pub cleanup_policy: String,
}

impl TopicLayout {
    /// The arguments are the fields, in their order.
    pub fn new(partitions: usize, cleanup_policy: impl Into<String>) -> Self {
        Self { partitions, cleanup_policy: cleanup_policy.into() }
    }
}
