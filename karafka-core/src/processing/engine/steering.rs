//! Takes in operators' stored pauses and limits, and says what each route is doing as a whole.

use std::sync::Arc;

use super::Engine;
use crate::routing::steering::Steering;
use crate::telemetry::status::RouteStatus;

impl Engine {
    pub(super) fn steer(&mut self, steering: Arc<Steering>) {
        let now = self.env.instant();
        for route in &mut self.env.routes {
            let limits = steering.limits.get(&route.spec.topic).copied().unwrap_or_default();
            route.shared.limits.set(limits);
            route.slots.limit(route.shared.limits.concurrency().or(route.own_concurrency), limits.throttle, now);
        }
        self.env.steering = Some(steering);
        for (id, entry) in &mut self.partitions {
            entry.processor.steer(&mut self.env);
            self.dirty.push(*id);
        }
    }

    /// Whether it has been told of the stored pauses, if only that there are none.
    pub(crate) fn is_steered(&self) -> bool {
        self.env.steering.is_some()
    }

    pub(super) fn route_status(&self, index: usize) -> RouteStatus {
        let (route, group) = (&self.env.routes[index], &self.services.group);
        let topics = self.env.catalog.partition_counts().filter(|(topic, _)| route.spec.takes_topic(topic));
        RouteStatus {
            consumer_group: group.consumer_group().to_owned(),
            name: route.spec.topic.clone(),
            partition_counts: topics.map(|(topic, count)| (topic.clone(), count)).collect(),
            is_manually_assigned: route.spec.kind.fixed().is_some(),
            dead_letter_queue: route.spec.give_up().and_then(|rule| rule.topic.clone()),
            concurrency: route.own_concurrency,
            done: self.services.meters.of_route(index).done(),
        }
    }
}
