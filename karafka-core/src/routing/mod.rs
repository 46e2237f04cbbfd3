//! Routes: which handler gets which topic, and under which policies.

mod backoff;
mod give_up;
mod route;
mod spec;

pub use backoff::Backoff;
pub(crate) use give_up::GiveUp;
pub use give_up::{DeadLetterQueue, FloodGuard, SkipRule};
pub use route::Route;
pub(crate) use spec::RouteSpec;

use crate::error::InvalidSetting;
use crate::message::Topic;

/// Where a partition starts when its group has no commit for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum InitialOffset {
    /// At the oldest message.
    #[default]
    Earliest,
    /// At the next message to be written.
    Latest,
}

/// What to do when the offset to read is not in the log, because retention has removed it or the
/// topic was made anew. It is always reported, with both offsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutOfRange {
    /// Go on from the oldest message.
    #[default]
    Earliest,
    /// Go on from the next message to be written.
    Latest,
    /// Stop the app.
    Stop,
}

/// Routes that share a consumer group and client settings, and so one client and one thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubscriptionGroup {
    name: String,
    consumer_group: String,
    topics: Vec<Topic>,
}

impl SubscriptionGroup {
    pub(crate) fn new(name: String, consumer_group: String, topics: Vec<Topic>) -> Self {
        Self { name, consumer_group, topics }
    }

    /// Its name, which is unique within its consumer group.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Kafka's `group.id`.
    pub fn consumer_group(&self) -> &str {
        &self.consumer_group
    }

    /// The topics that it subscribes to.
    pub fn topics(&self) -> &[Topic] {
        &self.topics
    }
}

pub(crate) fn check_group_name(setting: &str, name: &str) -> Option<InvalidSetting> {
    let reason = if name.trim().is_empty() {
        "must not be empty"
    } else if name.len() > 255 {
        "must be at most 255 bytes long"
    } else if name.contains(char::is_control) {
        "must have no control characters"
    } else {
        return None;
    };
    Some(InvalidSetting::new(setting, reason))
}
