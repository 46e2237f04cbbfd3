//! When a route stops retrying a message, and where the message then goes.

use std::time::Duration;

use crate::model::error::InvalidSetting;
use crate::model::message::Topic;

#[derive(Clone, Debug)]
pub(crate) struct GiveUp {
    /// `None` discards the message.
    pub(crate) topic: Option<Topic>,
    pub(crate) max_retries: Option<u32>,
    pub(crate) guard: FloodGuard,
}

impl GiveUp {
    fn to(topic: Option<Topic>) -> Self {
        Self { topic, max_retries: None, guard: FloodGuard::new() }
    }

    pub(crate) fn check(&self, source: &Topic) -> Vec<InvalidSetting> {
        let mut invalid = Vec::new();
        if let Some(topic) = &self.topic {
            let looping = (topic == source)
                .then(|| "is the route's own topic, so a bad message would come back for ever".to_owned());
            invalid.extend(topic.flaw().or(looping).map(|reason| InvalidSetting::new("dead_letter_queue", reason)));
        }
        if self.guard.burst == 0 {
            invalid.push(InvalidSetting::new("flood_guard", "the burst must be at least 1"));
        }
        if self.guard.refill.is_zero() {
            invalid.push(InvalidSetting::new(
                "flood_guard",
                "refill_every must be more than zero; FloodGuard::off() removes the guard",
            ));
        }
        invalid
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

    /// Replaces the default guard against emptying a topic during an outage.
    pub fn flood_guard(mut self, guard: FloodGuard) -> Self {
        self.0.guard = guard;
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

    /// Replaces the default guard against emptying a topic during an outage.
    pub fn flood_guard(mut self, guard: FloodGuard) -> Self {
        self.0.guard = guard;
        self
    }
}

/// Keeps an outage, in which every message runs out of retries, from emptying a topic.
///
/// Each partition has a bucket of tokens. Giving up on a message takes one, and each success and
/// each `refill_every` puts one back. Without a token the message goes on being retried, and the
/// partition is reported as stuck.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct FloodGuard {
    pub(crate) burst: u64,
    pub(crate) refill: Duration,
    pub(crate) covers_permanent: bool,
}

impl Default for FloodGuard {
    fn default() -> Self {
        Self::new()
    }
}

impl FloodGuard {
    /// A bucket of 100 that gains a token every 2 minutes. Permanent failures take no token.
    pub fn new() -> Self {
        Self { burst: 100, refill: Duration::from_secs(120), covers_permanent: false }
    }

    /// No guard.
    pub fn off() -> Self {
        Self::new().burst(u64::MAX)
    }

    /// The bucket's size.
    pub fn burst(self, tokens: u64) -> Self {
        Self { burst: tokens, ..self }
    }

    /// How often the bucket gains a token without a success.
    pub fn refill_every(self, interval: Duration) -> Self {
        Self { refill: interval, ..self }
    }

    /// Makes permanent failures take tokens too, in case a bad release can't decode anything.
    pub fn including_permanent(self) -> Self {
        Self { covers_permanent: true, ..self }
    }
}
