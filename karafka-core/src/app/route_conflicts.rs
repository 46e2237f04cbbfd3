//! Keeps the routes of a consumer group from taking the same topic.

use super::AppBuilder;
use crate::model::error::InvalidSetting;
use crate::model::subscription::SubscriptionKind;
use crate::routing::RouteSpec;

impl AppBuilder {
    /// Excludes from each pattern the app's dead letter, deferral and fleet topics and, within its consumer group, the topics that other
    /// routes name or earlier patterns match. The exclusions stay even if those routes then run in another process.
    pub(crate) fn exclude_routed_topics(&mut self) {
        for index in 0..self.routes.len() {
            let Some(mut pattern) = self.routes[index].kind.pattern().cloned() else { continue };
            self.fleet_topic().into_iter().for_each(|topic| pattern.exclude(topic));
            for (other_index, other) in self.routes.iter().enumerate() {
                other.side_topics().for_each(|topic| pattern.exclude(topic));
                match other.kind.pattern() {
                    _ if self.group_of(other) != self.group_of(&self.routes[index]) => {}
                    None => pattern.exclude(&other.topic),
                    Some(earlier) if other_index < index => pattern.exclude_matches_of(earlier),
                    Some(_) => {}
                }
            }
            self.routes[index].kind = SubscriptionKind::Matching(pattern);
        }
    }

    /// Reports a route's conflict with an earlier route of its consumer group.
    pub(super) fn check_route_conflict(&self, route: &RouteSpec, earlier: &[RouteSpec]) -> Option<InvalidSetting> {
        let (topic, group) = (&route.topic, self.group_of(route));
        let same_group = || earlier.iter().filter(|other| self.group_of(other) == group);
        let is_fixed = |route: &RouteSpec| route.kind.fixed().is_some();
        let reason = match same_group().find(|other| other.topic == *topic) {
            Some(other) if route.kind.pattern().or(other.kind.pattern()).is_some() => {
                format!("two routes in group {group:?} are named {topic:?}; give the one with a pattern another name")
            }
            Some(_) => {
                format!("topic {topic:?} has two routes in group {group:?}; give one a consumer_group() of its own")
            }
            None => {
                let other = same_group().next().filter(|first| is_fixed(first) != is_fixed(route))?;
                let (direct, member) = if is_fixed(route) { (topic, &other.topic) } else { (&other.topic, topic) };
                format!(
                    "route {direct:?} is assigned its partitions, and route {member:?} joins their group {group:?}. \
                     Brokers reject a manually assigned consumer's commits while the group has members, so give one \
                     route a consumer_group() of its own"
                )
            }
        };
        Some(InvalidSetting::new("route", reason))
    }
}
