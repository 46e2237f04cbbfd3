//! Shows the routes' [outages](super::outage), and wakes the partitions that one has kept waiting.

use super::Engine;
use super::outage::Outage;
use super::processor::PartitionProcessor;
use crate::model::time::earliest;
use crate::telemetry::events::Event;
use crate::telemetry::status::OutageStatus;

impl Engine {
    pub(super) fn advance_outages(&mut self) {
        let now = self.env.instant();
        for route in 0..self.env.routes.len() {
            if self.env.routes[route].outage.awaits_success() {
                self.env.routes[route].outage.notice_success(now);
            }
            let ended = self.env.routes[route].outage.take_ended(now);
            self.close_outage(route, ended);
            if self.env.routes[route].outage.take_wakeup(now) {
                let first = self.dirty.len();
                self.dirty
                    .extend(self.partitions.iter().filter(|(_, it)| it.processor.route() == route).map(|it| it.0));
                // The first to ask gets the probe, and its message may be the only bad one.
                self.env.random.shuffle(&mut self.dirty[first..]);
            }
        }
    }

    fn processors_of(&self, route: usize) -> impl Iterator<Item = &PartitionProcessor> {
        self.partitions.values().map(|entry| &entry.processor).filter(move |it| it.route() == route)
    }

    /// Ends the outages whose failing messages are all gone: given up on, or taken by another member. One whose
    /// messages are deferred goes dormant.
    pub(super) fn end_idle_outages(&mut self) {
        for route in 0..self.env.routes.len() {
            let (watch, now) = (&self.env.routes[route].outage, self.env.now);
            let can_probe = || self.processors_of(route).any(|it| it.has_work() || it.awaits_guarded(now));
            if !watch.awaits_success() || (watch.is_probing() && can_probe()) {
                continue;
            }
            if self.processors_of(route).any(PartitionProcessor::has_deferred_for_outage) {
                self.env.routes[route].outage.go_dormant(now.instant());
            } else {
                let ended = self.env.routes[route].outage.abandon(now.instant());
                self.close_outage(route, ended);
            }
        }
    }

    pub(super) fn remind_of_outages(&mut self) {
        for route in 0..self.env.routes.len() {
            if self.env.routes[route].outage.take_reminder(self.env.now.instant())
                && let Some(outage) = &self.outage_status(route)
            {
                self.env.source.emit(Event::OutageContinues { outage });
            }
        }
    }

    fn close_outage(&mut self, route: usize, ended: Option<Outage>) {
        if let Some(Outage { since, .. }) = ended {
            let processors = self.partitions.values_mut().map(|entry| &mut entry.processor);
            processors.filter(|it| it.route() == route).for_each(PartitionProcessor::outage_ended);
            let (route, lasted) = (&self.env.routes[route].spec.topic, self.env.instant() - since.instant());
            self.env.source.emit(Event::OutageEnded { route, lasted });
        }
    }

    pub(super) fn outage_status(&self, route: usize) -> Option<OutageStatus> {
        let (state, now) = (&self.env.routes[route], self.env.instant());
        let Outage { since, error, .. } = state.outage.outage()?;
        let processors = self.processors_of(route);
        let next_probe = if state.outage.is_dormant() {
            processors.filter_map(|it| it.next_due(self.env.now)).min()
        } else {
            let at = state.outage.next_probes().and_then(|paces| earliest(processors.map(|it| it.next_probe(paces))));
            at.map(|at| at.saturating_duration_since(now))
        };
        Some(OutageStatus {
            consumer_group: self.services.group.consumer_group().to_owned(),
            route: state.spec.topic.clone(),
            since: since.wall(),
            age: now - since.instant(),
            error: error.clone(),
            recovering: !state.outage.awaits_success(),
            next_probe,
        })
    }
}
