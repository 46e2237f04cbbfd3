//! Schedules consumers' `tick` and `eofed` hooks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::lanes::Lanes;
use crate::model::message::LaneId;
use crate::model::time::after;
use crate::routing::handler::Hook;

#[derive(Default)]
struct Due {
    tick: bool,
    eofed: bool,
}

#[derive(Default)]
pub(crate) struct Hooks {
    next_tick: Option<Instant>,
    /// The last drain reached the partition's end, and `eofed` hasn't been scheduled for that.
    at_end: bool,
    due: BTreeMap<LaneId, Due>,
}

impl Hooks {
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.next_tick
    }

    pub(crate) fn set_at_end(&mut self, at_end: bool) {
        self.at_end = at_end;
    }

    /// Schedules a tick every `interval`. `None` stops ticking.
    pub(crate) fn schedule_ticks(&mut self, interval: Option<Duration>, lanes: &mut Lanes, now: Instant) {
        let Some(interval) = interval else { return self.next_tick = None };
        let due = self.next_tick;
        if due > Some(now) {
            return;
        }
        self.next_tick = due.map(|at| after(at, interval)).filter(|next| *next > now).or(Some(after(now, interval)));
        for lane in due.map(|_| self.lanes_in_use(lanes)).unwrap_or_default() {
            // A tick that takes longer than the interval would otherwise leave no time to consume.
            self.due.entry(lane).or_default().tick = lanes.job_on(lane).is_none_or(|job| job.hook != Some(Hook::Tick));
        }
    }

    /// To be called when every fetched message is done. Returns whether `eofed` became due.
    pub(crate) fn schedule_eofed(&mut self, lanes: &mut Lanes) -> bool {
        if self.at_end {
            for lane in self.lanes_in_use(lanes) {
                self.due.entry(lane).or_default().eofed = true;
            }
        }
        std::mem::take(&mut self.at_end)
    }

    /// Also drops the due hooks of lanes whose consumer was abandoned.
    fn lanes_in_use(&mut self, lanes: &mut Lanes) -> Vec<LaneId> {
        let in_use = lanes.in_use();
        self.due.retain(|lane, _| in_use.binary_search(lane).is_ok());
        in_use
    }

    #[inline]
    pub(crate) fn any_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Takes one due hook for each lane that is free.
    pub(crate) fn take_due(&mut self, lanes: &Lanes) -> Vec<(LaneId, Hook)> {
        let mut hooks = Vec::new();
        self.due.retain(|&lane, due| {
            if lanes.is_free(lane) && std::mem::take(&mut due.eofed) {
                hooks.push((lane, Hook::Eofed));
            } else if lanes.is_free(lane) && std::mem::take(&mut due.tick) {
                hooks.push((lane, Hook::Tick));
            }
            due.tick || due.eofed
        });
        hooks
    }
}
