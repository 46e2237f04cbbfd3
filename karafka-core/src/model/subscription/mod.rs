//! What a client consumes: its group, its topics and their partitions.

mod group;
mod kind;
mod topics;

pub(crate) use group::RouteSubscription;
pub use group::SubscriptionGroup;
pub(crate) use kind::{Pattern, SubscriptionKind};
pub use topics::{FixedPartitions, MatchTopics};

use crate::model::error::InvalidSetting;

/// Where a partition starts when its group has no commit for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InitialOffset {
    /// At the oldest message.
    #[default]
    Earliest,
    /// At the next message to be written.
    ///
    /// A route passes over only what the topic held when the group first read it, and no timestamp decides this. So a
    /// partition without a commit is read from its start if:
    /// - the partition was added since, whether or not a process was running;
    /// - its topic was created while this process ran;
    /// - the commits of the topic's other partitions don't say how many partitions there were, as another program's
    ///   commits don't.
    Latest,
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
