//! Pattern subscriptions and manual assignment.

use std::collections::BTreeSet;
use std::fmt;

use crate::model::message::{Partition, Topic};

/// Says which topics a route consumes. What it displays is shown to operators.
///
/// A matcher is never asked about Kafka's internal topics, the app's dead letter topics, or the topics that other
/// routes of the consumer group name.
///
/// ```
/// use std::fmt;
///
/// use karafka_core::Topic;
/// use karafka_core::extension::MatchTopics;
/// use karafka_core::prelude::*;
///
/// struct Prefix(&'static str);
///
/// impl MatchTopics for Prefix {
///     fn matches(&self, topic: &Topic) -> bool {
///         topic.starts_with(self.0)
///     }
/// }
///
/// impl fmt::Display for Prefix {
///     fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
///         write!(f, "{}*", self.0)
///     }
/// }
///
/// let events = Route::each("events", |_: Message, _: Context| async { Ok(()) }).topic_matcher(Prefix("events."));
/// ```
#[diagnostic::on_unimplemented(
    note = "for a regular expression, see `matching` in karafka-pro; for a few topics, add a route for each"
)]
pub trait MatchTopics: fmt::Display + Send + Sync + 'static {
    /// The answer for a name must never change. It is called on several threads.
    fn matches(&self, topic: &Topic) -> bool;
}

/// The partitions that a route consumes without joining its group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FixedPartitions(pub(crate) Option<BTreeSet<Partition>>);

impl FixedPartitions {
    /// Every partition of the topic, and those that are added later.
    pub fn all() -> Self {
        Self(None)
    }

    /// Only these partitions.
    pub fn only(partitions: impl IntoIterator<Item = impl Into<Partition>>) -> Self {
        Self(Some(partitions.into_iter().map(Into::into).collect()))
    }

    pub(crate) fn contains(&self, partition: Partition) -> bool {
        self.0.as_ref().is_none_or(|chosen| chosen.contains(&partition))
    }
}

/// `all`, or such as `0, 2`.
impl fmt::Display for FixedPartitions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            None => f.write_str("all"),
            Some(chosen) => f.write_str(&chosen.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")),
        }
    }
}
