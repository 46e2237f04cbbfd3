//! Dropping, holding back and seeking before messages reach the lanes.

use std::time::Duration;

use crate::handler::Scope;
use crate::insights::PartitionStatistics;
use crate::message::{Message, SeekTarget, TopicPartition};
use crate::time::Now;

/// Decides on one partition's messages, in offset order, when a lane is ready for more.
///
/// A route's filters are asked in the order that they were added, until one drops the message.
/// Otherwise the lowest seek wins, then the shortest hold. Filters don't run while a handler's or
/// an operator's pause or seek is in force.
pub trait Filter: Send + 'static {
    /// The verdict on a message. After a hold, it is asked about the same message again.
    fn check(&mut self, message: &Message, cx: &FilterContext<'_>) -> Verdict;

    /// Every filter has passed the message. This is the place to count it.
    fn passed(&mut self, message: &Message, cx: &FilterContext<'_>) {
        let _ = (message, cx);
    }

    /// Asked each time a message that has passed is about to be handed out, retries included.
    /// False drops it.
    fn keep(&mut self, message: &Message, cx: &FilterContext<'_>) -> bool {
        let _ = (message, cx);
        true
    }
}

/// What a [`Filter`] wants done with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Hand it out.
    Pass,
    /// Don't hand it out. It counts as done.
    Drop,
    /// Let neither it nor a later one through for this long.
    Hold(Duration),
    /// Move the partition, once the messages before this one are done.
    Seek(SeekTarget),
}

/// What a [`Filter`] can know.
#[derive(Debug)]
pub struct FilterContext<'a> {
    pub(crate) scope: &'a Scope,
    pub(crate) now: Now,
}

impl FilterContext<'_> {
    /// The partition.
    pub fn partition(&self) -> &TopicPartition {
        self.scope.partition()
    }

    /// The time. Use it in place of the system's clocks, and the filter works on virtual time too.
    pub fn now(&self) -> Now {
        self.now
    }

    /// The partition's latest statistics.
    pub fn insights(&self) -> Option<PartitionStatistics> {
        self.scope.insights(self.now.instant())
    }
}
