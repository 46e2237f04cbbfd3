//! How a route gets its partitions: by subscribing to a topic or a pattern, or by manual assignment.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{FixedPartitions, MatchTopics};
use crate::model::error::InvalidSetting;
use crate::model::message::{Topic, TopicPartition};

/// The prefix of Kafka's internal topics.
const INTERNAL: &str = "__";

#[derive(Clone, Debug)]
pub(crate) enum SubscriptionKind {
    /// Subscribes to the topic that the route names.
    Named,
    /// Subscribes to the topics that match. The route's name is not a topic.
    Matching(Pattern),
    /// Manually assigns these partitions of the route's topic, without joining the group.
    Fixed(FixedPartitions),
}

impl SubscriptionKind {
    /// `name` is the route's.
    pub(crate) fn takes_topic(&self, name: &Topic, topic: &Topic) -> bool {
        match self {
            Self::Matching(pattern) => pattern.takes(topic),
            Self::Named | Self::Fixed(_) => name == topic,
        }
    }

    pub(crate) fn takes(&self, name: &Topic, partition: &TopicPartition) -> bool {
        self.takes_topic(name, partition.topic())
            && self.fixed().is_none_or(|fixed| fixed.contains(partition.partition()))
    }

    pub(crate) fn pattern(&self) -> Option<&Pattern> {
        if let Self::Matching(pattern) = self { Some(pattern) } else { None }
    }

    pub(crate) fn fixed(&self) -> Option<&FixedPartitions> {
        if let Self::Fixed(fixed) = self { Some(fixed) } else { None }
    }

    /// Whether the client must find the topics or partitions in the cluster's metadata.
    pub(crate) fn needs_discovery(&self) -> bool {
        !matches!(self, Self::Named)
    }

    pub(crate) fn check(&self) -> Option<InvalidSetting> {
        let reason = match self.fixed()?.0.as_ref()?.first() {
            None => "names no partition".to_owned(),
            Some(lowest) if lowest.get() < 0 => format!("there is no partition {lowest}: they are numbered from 0"),
            Some(_) => return None,
        };
        Some(InvalidSetting::new("assign", reason))
    }
}

/// A user's matcher, minus the dead letter topics and the topics of other routes.
#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[debug("Pattern({:?})", matcher.to_string())]
#[display("{matcher}")]
pub(crate) struct Pattern {
    matcher: Arc<dyn MatchTopics>,
    excluded: BTreeSet<Topic>,
    earlier: Vec<Arc<dyn MatchTopics>>,
}

impl Pattern {
    pub(crate) fn new(matcher: impl MatchTopics) -> Self {
        Self { matcher: Arc::new(matcher), excluded: BTreeSet::new(), earlier: Vec::new() }
    }

    pub(crate) fn exclude(&mut self, topic: &Topic) {
        self.excluded.insert(topic.clone());
    }

    pub(crate) fn exclude_matches_of(&mut self, earlier: &Self) {
        self.earlier.push(Arc::clone(&earlier.matcher));
    }

    fn takes(&self, topic: &Topic) -> bool {
        !topic.starts_with(INTERNAL)
            && !self.excluded.contains(topic)
            && self.matcher.matches(topic)
            && !self.earlier.iter().any(|earlier| earlier.matches(topic))
    }
}
