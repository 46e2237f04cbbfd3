//! The routes of one client.

use std::time::Duration;

use super::{FixedPartitions, SubscriptionKind};
use crate::model::message::{Topic, TopicPartition};

/// What one route subscribes to.
pub(crate) struct RouteSubscription<'a> {
    pub(crate) topic: &'a Topic,
    pub(crate) kind: &'a SubscriptionKind,
    pub(crate) discovery_interval: Duration,
}

/// Routes that share a consumer group and client settings, and so one client and one thread.
#[derive(Clone, Debug)]
pub struct SubscriptionGroup {
    name: String,
    consumer_group: String,
    topics: Vec<Topic>,
    /// Each route's name and subscription. No two routes consume the same topic.
    routes: Vec<(Topic, SubscriptionKind)>,
    discovery_interval: Option<Duration>,
    topic_check_interval: Option<Duration>,
}

impl SubscriptionGroup {
    pub(crate) fn new(name: String, consumer_group: String, topics: Vec<Topic>) -> Self {
        let routes = topics.iter().map(|topic| (topic.clone(), SubscriptionKind::Named)).collect();
        Self { name, consumer_group, topics, routes, discovery_interval: None, topic_check_interval: None }
    }

    /// Sets how often the client checks for deleted or recreated topics.
    pub(crate) fn with_topic_check_interval(self, interval: Duration) -> Self {
        Self { topic_check_interval: Some(interval), ..self }
    }

    pub(crate) fn of_routes(name: String, consumer_group: String, routes: &[RouteSubscription<'_>]) -> Self {
        let named = routes.iter().filter(|route| route.kind.pattern().is_none());
        let discovering = routes.iter().filter(|route| route.kind.needs_discovery());
        Self {
            name,
            consumer_group,
            topics: named.map(|route| route.topic.clone()).collect(),
            routes: routes.iter().map(|route| (route.topic.clone(), route.kind.clone())).collect(),
            discovery_interval: discovering.map(|route| route.discovery_interval).min(),
            topic_check_interval: routes.iter().map(|route| route.discovery_interval).min(),
        }
    }

    /// Its name, which is unique within its consumer group.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Kafka's `group.id`.
    pub fn consumer_group(&self) -> &str {
        &self.consumer_group
    }

    /// The topics that its routes name. Those that a [pattern](crate::Route::topic_matcher) finds are not among them.
    pub fn topics(&self) -> &[Topic] {
        &self.topics
    }

    /// The name of the route that would consume a partition, if one would. Only with a
    /// [pattern](crate::Route::topic_matcher) does it differ from the topic's.
    pub fn route_of(&self, partition: &TopicPartition) -> Option<&Topic> {
        self.route_index(partition).map(|index| &self.routes[index].0)
    }

    pub(crate) fn route_index(&self, partition: &TopicPartition) -> Option<usize> {
        self.routes.iter().position(|(name, kind)| kind.takes(name, partition))
    }

    pub(crate) fn route_names(&self) -> impl Iterator<Item = &Topic> {
        self.routes.iter().map(|(name, _)| name)
    }

    /// Whether one of its patterns takes the topic.
    pub(crate) fn matches(&self, topic: &Topic) -> bool {
        self.routes.iter().any(|(name, kind)| kind.pattern().is_some() && kind.takes_topic(name, topic))
    }

    /// Either all of its routes have fixed partitions, or none.
    pub(crate) fn fixed(&self) -> impl Iterator<Item = (&Topic, &FixedPartitions)> {
        self.routes.iter().filter_map(|(topic, kind)| Some((topic, kind.fixed()?)))
    }

    /// Whether the partitions are manually assigned, so that the client doesn't join the consumer group.
    pub(crate) fn is_direct(&self) -> bool {
        self.fixed().next().is_some()
    }

    /// How often to look for new topics and partitions. `None` if the routes only name topics, and leave the rest to
    /// the consumer group.
    pub(crate) fn discovery_interval(&self) -> Option<Duration> {
        self.discovery_interval
    }

    /// How often to check for deleted or recreated topics. `None` for a reader.
    pub(crate) fn topic_check_interval(&self) -> Option<Duration> {
        self.topic_check_interval
    }
}

/// Patterns can't be compared, so routes are compared by name.
impl PartialEq for SubscriptionGroup {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.consumer_group) == (&other.name, &other.consumer_group)
            && self.route_names().eq(other.route_names())
    }
}

impl Eq for SubscriptionGroup {}
