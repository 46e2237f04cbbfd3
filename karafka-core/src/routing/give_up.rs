//! When a route stops retrying a message, and where the message then goes.

use super::FloodGuard;
use crate::model::error::InvalidSetting;
use crate::model::message::Topic;

#[derive(Clone, Debug)]
pub(crate) struct GiveUp {
    /// `None` discards the message.
    pub(crate) topic: Option<Topic>,
    pub(crate) max_retries: Option<u32>,
    /// Moves to the route.
    pub(crate) guard: Option<FloodGuard>,
}

impl GiveUp {
    fn to(topic: Option<Topic>) -> Self {
        Self { topic, max_retries: None, guard: None }
    }

    pub(crate) fn check(&self, source: &Topic) -> Option<InvalidSetting> {
        let topic = self.topic.as_ref()?;
        let looping = || "is the route's own topic, so a bad message would come back for ever".to_owned();
        topic.flaw().or((topic == source).then(looping)).map(|reason| InvalidSetting::new("dead_letter_queue", reason))
    }
}

/// Sends messages that can't be handled to another topic, so that the partition goes on.
///
/// Permanent failures go at once. Retryable ones go only if [`max_retries`](Self::max_retries) is
/// set. A message counts as done only when the topic has acknowledged it.
///
/// ```
/// use karafka_core::prelude::*;
///
/// let queue = DeadLetterQueue::new("orders.dlq").max_retries(10).flood_guard(FloodGuard::new().burst(20));
/// let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) }).dead_letter_queue(queue);
/// ```
///
/// # The topic
/// The topic must accept the message with its added headers. A compacted topic, for example, refuses a null key. A dead
/// letter that fits only when compressed is sent with gzip or zstd. Until the dead letter is acknowledged, the commit
/// waits, the dead letter is sent again after each backoff, and the partition is reported as stuck.
///
/// # Finding the culprit in a batch
/// Only a message that is known to be at fault is dead-lettered. That is known if:
/// - the handler takes one message at a time, or the batch has only one;
/// - the failure names the message with [`Failure::at`](crate::Failure::at), as `text()` and `json()` do themselves;
/// - the message fails alone, after narrowing.
///
/// Narrowing begins when a batch would be given up on and no culprit is known. The unmarked messages are halved, and
/// each half runs without a backoff, until one message fails alone. So good messages may run several times. [Manual
/// offsets](crate::Route::manual_offsets) have a stricter rule.
///
/// # Messages that kill the process
/// A stack overflow, an abort or the out-of-memory killer gives a handler no chance to fail. So each owner of a
/// partition records in its commits what it is running, and the next owner narrows the search. Every route does this,
/// and reports its findings as `process.crash`.
///
/// | Crashes in a row | What follows |
/// |---|---|
/// | 2 | A commit records each job's offsets before the job starts. |
/// | 3 | The messages that were running run one at a time. |
/// | 4 | The message that was running is the suspect. No other suspect in the app runs beside it. |
/// | 5 and 6 | The suspect is first withheld for at least twice as long as it had run, and at least 2 s. |
/// | 7 | The suspect is the culprit, and is dead-lettered or skipped as after a permanent failure. |
///
/// A crash while the suspect is withheld clears the suspect. So no message is blamed if the process is killed whether
/// or not the message runs. A lost assignment counts as a crash, since its owner couldn't record otherwise. The count
/// is forgotten once the partition has caught up, or has worked for a minute without a suspect.
///
/// The partition is instead held at the culprit and shown as stuck, through restarts too, if:
/// - the route has no dead letter queue and no skip rule;
/// - a consumer with manual offsets had unmarked messages, since any of them may be the cause;
/// - this is the third culprit with no success in between, which points to the handler.
///
/// The other partitions go on. An operator can `skip` the message, or `retry_now` once the handler is fixed.
///
/// A crash in a key function, a filter or a hook is reported with the offset to look from, and is blamed on no message.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeadLetterQueue(pub(crate) GiveUp);

impl DeadLetterQueue {
    /// Dead letters go to this topic, which must exist.
    pub fn new(topic: impl Into<Topic>) -> Self {
        Self(GiveUp::to(Some(topic.into())))
    }

    /// Also sends a message whose first attempt and this many retries have all failed.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.0.max_retries = Some(retries);
        self
    }

    /// The same as [`Route::flood_guard`](crate::Route::flood_guard).
    pub fn flood_guard(mut self, guard: FloodGuard) -> Self {
        self.0.guard = Some(guard);
        self
    }
}

/// Discards messages that can't be handled, under the same rules as a [`DeadLetterQueue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SkipRule(pub(crate) GiveUp);

impl SkipRule {
    /// Discards messages that fail permanently.
    pub fn permanent_failures() -> Self {
        Self(GiveUp::to(None))
    }

    /// Also discards a message whose first attempt and this many retries have all failed.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.0.max_retries = Some(retries);
        self
    }

    /// The same as [`Route::flood_guard`](crate::Route::flood_guard).
    pub fn flood_guard(mut self, guard: FloodGuard) -> Self {
        self.0.guard = Some(guard);
        self
    }
}
