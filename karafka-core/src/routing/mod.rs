//! Routes: which handler gets which topic, and under which policies.

mod backoff;
mod give_up;
mod group;
mod reach;
mod route;
mod spec;

pub use backoff::Backoff;
pub(crate) use give_up::GiveUp;
pub use give_up::{DeadLetterQueue, FloodGuard, SkipRule};
pub use group::SubscriptionGroup;
pub(crate) use reach::Reach;
pub use route::Route;
pub(crate) use spec::RouteSpec;

use crate::error::InvalidSetting;

/// Where a partition starts when its group has no commit for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InitialOffset {
    /// At the oldest message.
    #[default]
    Earliest,
    /// At the next message to be written. A partition that an app gets later, such as one that is
    /// added to the topic, starts at the first message stamped since the app joined its group.
    Latest,
}

/// What to do when the offset to read is not in the log, because retention has removed it or the
/// topic was made anew. It is always reported, with both offsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
