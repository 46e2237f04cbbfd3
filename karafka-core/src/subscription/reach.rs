//! Which topics and partitions a route takes.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use super::{FixedPartitions, MatchTopics};
use crate::error::InvalidSetting;
use crate::message::{Topic, TopicPartition};

/// How the names of Kafka's own topics begin.
const INTERNAL: &str = "__";

#[derive(Clone, Debug)]
pub(crate) enum Reach {
    /// What its group gives it of the topic that it names.
    Named,
    /// What its group gives it of the topics that match. Its name is no topic's.
    Matching(Pattern),
    /// These partitions of the topic that it names, without a say of the group's.
    Fixed(FixedPartitions),
}

impl Reach {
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

    /// Whether its client must ask the cluster what there is.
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

/// A user's matcher, less what belongs to others.
#[derive(Clone)]
pub(crate) struct Pattern {
    matcher: Arc<dyn MatchTopics>,
    ceded: BTreeSet<Topic>,
    stronger: Vec<Arc<dyn MatchTopics>>,
}

impl Pattern {
    pub(crate) fn new(matcher: impl MatchTopics) -> Self {
        Self { matcher: Arc::new(matcher), ceded: BTreeSet::new(), stronger: Vec::new() }
    }

    pub(crate) fn cede(&mut self, topic: &Topic) {
        self.ceded.insert(topic.clone());
    }

    pub(crate) fn cede_to(&mut self, stronger: &Self) {
        self.stronger.push(Arc::clone(&stronger.matcher));
    }

    fn takes(&self, topic: &Topic) -> bool {
        !topic.starts_with(INTERNAL)
            && !self.ceded.contains(topic)
            && self.matcher.matches(topic)
            && !self.stronger.iter().any(|stronger| stronger.matches(topic))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.matcher.fmt(f)
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pattern").field(&self.to_string()).finish()
    }
}
