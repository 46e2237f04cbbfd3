//! Refreshes the gauges, about once a second. It sets no deadline, and so never wakes a listener.

use std::time::{Duration, Instant};

use super::Engine;
use crate::telemetry::meters::{GroupGauges, Totals};

const INTERVAL: Duration = Duration::from_secs(1);
/// After a gap this long an exporter may have dropped the gauges as idle, so they are registered again.
const LONGEST_GAP: Duration = Duration::from_secs(5);

pub(super) struct Gauges {
    group: Option<GroupGauges>,
    due: Instant,
}

impl Gauges {
    /// `None` if there is no recorder.
    pub(super) fn new(now: Instant) -> Option<Self> {
        GroupGauges::has_recorder().then_some(Self { group: None, due: now })
    }
}

impl Engine {
    pub(super) fn refresh_gauges(&mut self) {
        let now = self.env.instant();
        let Some(gauges) = self.gauges.as_mut().filter(|gauges| gauges.due <= now) else { return };
        let stalled = now - std::mem::replace(&mut gauges.due, now + INTERVAL) > LONGEST_GAP;
        let mut totals = Vec::from_iter((0..self.env.routes.len()).map(|route| Totals::new(self.outage_status(route))));
        for (id, entry) in &mut self.partitions {
            let processor = &mut entry.processor;
            let held = processor.held_bytes();
            let reading = processor.reading(self.backpressure.status(*id), &self.env);
            // Taking a reading collects the jobs' marks, which may have freed memory.
            if processor.held_bytes() != held {
                self.dirty.push(*id);
            }
            processor.gauges(stalled).show(&reading);
            totals[reading.route].add(&reading);
        }
        let Some(gauges) = &mut self.gauges else { return };
        gauges.group.take_if(|_| stalled);
        let group = gauges.group.get_or_insert_with(|| GroupGauges::new(&self.services.group));
        group.show(&totals, self.backpressure.held(), self.env.settings.held_bytes);
    }
}
