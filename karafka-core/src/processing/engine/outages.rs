//! Shows the routes' [outages](super::outage), and wakes the partitions that one has kept waiting.

use super::Engine;
use super::outage::Outage;
use crate::model::time::earliest;
use crate::telemetry::events::Event;
use crate::telemetry::status::OutageStatus;

impl Engine {
    pub(super) fn advance_outages(&mut self) {
        let now = self.env.instant();
        for route in 0..self.env.routes.len() {
            if self.env.routes[route].outage.is_probing() {
                self.env.routes[route].outage.notice_success(now);
            }
            let ended = self.env.routes[route].outage.take_ended(now);
            self.report_end(route, ended);
            if self.env.routes[route].outage.take_wakeup(now) {
                let first = self.dirty.len();
                self.dirty
                    .extend(self.partitions.iter().filter(|(_, it)| it.processor.route() == route).map(|it| it.0));
                // The first to ask gets the probe, and its message may be the only bad one.
                self.env.random.shuffle(&mut self.dirty[first..]);
            }
        }
    }

    /// Ends the outages whose failing messages are all gone: given up on, deferred, or taken by another member.
    pub(super) fn end_idle_outages(&mut self) {
        for route in 0..self.env.routes.len() {
            let (watch, now) = (&self.env.routes[route].outage, self.env.now);
            let mut processors =
                self.partitions.values().map(|entry| &entry.processor).filter(|it| it.route() == route);
            if watch.is_probing() && !processors.any(|it| it.has_work() || it.awaits_guarded(now)) {
                let ended = self.env.routes[route].outage.abandon(self.env.now.instant());
                self.report_end(route, ended);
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

    fn report_end(&self, route: usize, ended: Option<Outage>) {
        if let Some(Outage { since, .. }) = ended {
            let (route, lasted) = (&self.env.routes[route].spec.topic, self.env.instant() - since.instant());
            self.env.source.emit(Event::OutageEnded { route, lasted });
        }
    }

    pub(super) fn outage_status(&self, route: usize) -> Option<OutageStatus> {
        let (state, now) = (&self.env.routes[route], self.env.instant());
        let Outage { since, error, .. } = state.outage.outage()?;
        let processors = self.partitions.values().map(|entry| &entry.processor).filter(|it| it.route() == route);
        let next_probe =
            state.outage.next_probes().and_then(|paces| earliest(processors.map(|it| it.next_probe(paces))));
        Some(OutageStatus {
            consumer_group: self.services.group.consumer_group().to_owned(),
            route: state.spec.topic.clone(),
            since: since.wall(),
            age: now - since.instant(),
            error: error.clone(),
            recovering: !state.outage.is_probing(),
            next_probe: next_probe.map(|at| at.saturating_duration_since(now)),
        })
    }
}
