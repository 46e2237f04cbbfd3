//! An operator's commands for one partition.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::model::error::CommandError;
use crate::model::message::{Offset, SeekTarget, TopicPartition};
use crate::model::reply::Reply;
use crate::model::subscription::SubscriptionGroup;
use crate::routing::handler::{Command, Mailbox, Note};

/// An operator's commands for one partition. Each fails with [`CommandError::NotOwner`] in a
/// process that doesn't own it, and none outlasts the assignment.
///
/// ```
/// use karafka_core::{CommandError, Handle};
///
/// async fn unblock(app: &Handle) -> Result<(), CommandError> {
///     app.partition("orders", 3).dead_letter(41).await
/// }
/// ```
#[derive(Clone)]
pub struct PartitionHandle {
    partition: TopicPartition,
    /// The subscription groups that have a route for it.
    groups: Vec<(Arc<SubscriptionGroup>, Mailbox)>,
}

impl PartitionHandle {
    pub(crate) fn new(partition: TopicPartition, mut groups: Vec<(Arc<SubscriptionGroup>, Mailbox)>) -> Self {
        groups.retain(|(group, _)| group.route_of(&partition).is_some());
        Self { partition, groups }
    }

    /// Picks the consumer group. It is needed only if the app consumes the topic in several.
    #[must_use]
    pub fn in_group(mut self, consumer_group: &str) -> Self {
        self.groups.retain(|(group, _)| group.consumer_group() == consumer_group);
        self
    }

    /// Starts no more jobs, and stops fetching, until [`resume`](Self::resume).
    pub fn pause(&self) -> Reply {
        self.pause_for(Duration::MAX)
    }

    /// Pauses for a time.
    pub fn pause_for(&self, duration: Duration) -> Reply {
        self.ask(Command::Pause(duration))
    }

    /// Ends a pause, a handler's too. It does nothing to a partition that isn't paused.
    pub fn resume(&self) -> Reply {
        self.ask(Command::Resume)
    }

    /// Ends the backoffs that are in memory, and has an outage probed at once. It leaves alone the messages that are
    /// deferred, or that their handler has postponed.
    pub fn retry_now(&self) -> Reply {
        self.ask(Command::RetryNow)
    }

    /// Like [`retry_now`](Self::retry_now), and also runs the deferred and postponed messages before their time.
    pub fn retry_waiting_now(&self) -> Reply {
        self.ask(Command::RetryWaitingNow)
    }

    /// Seeks, and commits the new offset.
    pub fn seek(&self, target: impl Into<SeekTarget>) -> Reply {
        self.ask(Command::Seek(target.into()))
    }

    /// Discards one message that has been fetched and isn't done, or is deferred. If a handler is running it, the
    /// command waits up to 10 s for that to end.
    pub fn skip(&self, offset: impl Into<Offset>) -> Reply {
        self.ask(Command::Skip(offset.into()))
    }

    /// Like [`skip`](Self::skip), but sends the message to the route's dead letter queue. The
    /// reply comes with the broker's answer; after an error the dead letter is retried.
    pub fn dead_letter(&self, offset: impl Into<Offset>) -> Reply {
        self.ask(Command::DeadLetter(offset.into()))
    }

    fn ask(&self, command: Command) -> Reply {
        let partition = self.partition.clone();
        match &self.groups[..] {
            [] => Reply::ready(Err(CommandError::NotOwner(partition))),
            [(_, mailbox)] => {
                let (replier, reply) = Reply::channel();
                mailbox.post(Note::FromOperator { partition, command, reply: replier });
                reply
            }
            several => {
                let names: Vec<_> = several.iter().map(|(group, _)| group.consumer_group()).collect();
                Reply::ready(Err(CommandError::Refused(format!(
                    "{partition} is consumed in the groups {names:?}: name one"
                ))))
            }
        }
    }
}

impl fmt::Debug for PartitionHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PartitionHandle").field(&self.partition).finish()
    }
}
