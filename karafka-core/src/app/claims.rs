//! Keeps the routes of a consumer group from taking the same topic.

use super::AppBuilder;
use crate::error::InvalidSetting;
use crate::routing::RouteSpec;
use crate::subscription::Reach;

impl AppBuilder {
    /// Takes from each pattern the app's dead letter topics, and within its consumer group the
    /// topics that routes name or earlier patterns match. That holds if those routes are then
    /// left to another process.
    pub(crate) fn settle_claims(&mut self) {
        for index in 0..self.routes.len() {
            let Some(mut pattern) = self.routes[index].reach.pattern().cloned() else { continue };
            for (place, other) in self.routes.iter().enumerate() {
                other.give_up().and_then(|rule| rule.topic.as_ref()).into_iter().for_each(|queue| pattern.cede(queue));
                match other.reach.pattern() {
                    _ if self.group_of(other) != self.group_of(&self.routes[index]) => {}
                    None => pattern.cede(&other.topic),
                    Some(earlier) if place < index => pattern.cede_to(earlier),
                    Some(_) => {}
                }
            }
            self.routes[index].reach = Reach::Matching(pattern);
        }
    }

    /// How a route clashes with those before it.
    pub(super) fn check_claims(&self, route: &RouteSpec, earlier: &[RouteSpec]) -> Option<InvalidSetting> {
        let (topic, group) = (&route.topic, self.group_of(route));
        let neighbours = || earlier.iter().filter(|other| self.group_of(other) == group);
        let is_fixed = |route: &RouteSpec| route.reach.fixed().is_some();
        let reason = match neighbours().find(|other| other.topic == *topic) {
            Some(other) if route.reach.pattern().or(other.reach.pattern()).is_some() => {
                format!("two routes in group {group:?} are named {topic:?}; give the one with a pattern another name")
            }
            Some(_) => {
                format!("topic {topic:?} has two routes in group {group:?}; give one a consumer_group() of its own")
            }
            None => {
                let other = neighbours().next().filter(|first| is_fixed(first) != is_fixed(route))?;
                let (direct, member) = if is_fixed(route) { (topic, &other.topic) } else { (&other.topic, topic) };
                format!(
                    "route {direct:?} is assigned its partitions, and route {member:?} joins their group {group:?}. A \
                     broker refuses the commits of outsiders while a group has members, so give one a \
                     consumer_group() of its own"
                )
            }
        };
        Some(InvalidSetting::new("route", reason))
    }
}
