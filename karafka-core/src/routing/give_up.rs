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
