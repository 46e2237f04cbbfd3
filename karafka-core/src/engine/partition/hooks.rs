//! When consumers' `tick` and `eofed` run, and what follows a hook's failure.

use std::time::Instant;

use super::Owned;
use crate::engine::env::Env;
use crate::engine::lane::{LaneState, Running};
use crate::events::ErrorKind;
use crate::failure::FailureKind;
use crate::handler::{FailedStep, Hook, JobOutcome};
use crate::message::LaneId;
use crate::time::after;

#[derive(Default)]
pub(super) struct Hooks {
    pub(super) next_tick: Option<Instant>,
    /// The last drain reached the partition's end, and `eofed` hasn't been called for it.
    pub(super) at_end: bool,
    /// The lanes that have a hook due.
    due: Vec<LaneId>,
}

impl Owned {
    pub(super) fn start_hooks(&mut self, env: &mut Env) {
        let now = env.instant();
        if !env.routes[self.route].has_tick || !self.positioned || self.leaving.is_some() {
            self.hooks.next_tick = None;
        } else if self.hooks.next_tick.is_none_or(|at| at <= now) {
            let (due, interval) = (self.hooks.next_tick, self.scope.route.tick_interval);
            let on_the_beat = due.map(|at| after(at, interval)).filter(|next| *next > now);
            self.hooks.next_tick = on_the_beat.or(Some(after(now, interval)));
            if due.is_some() {
                // A tick that takes longer than its interval would otherwise leave no time to consume.
                let ticking = |lane: &LaneState| lane.running.as_ref().is_some_and(|job| job.hook == Some(Hook::Tick));
                self.make_due(|lane| lane.tick_due = !ticking(lane));
            }
        }
        self.start_due_hooks(env);
    }

    pub(super) fn start_eofed(&mut self, env: &mut Env) {
        if self.hooks.at_end && self.ledger.len() == 0 && self.consuming() == 0 && env.routes[self.route].has_eofed {
            self.hooks.at_end = false;
            self.make_due(|lane| lane.eofed_due = true);
            self.start_due_hooks(env);
        }
    }

    /// Applies to the lanes that have had a job, or else to the first.
    fn make_due(&mut self, mut set: impl FnMut(&mut LaneState)) {
        if self.lanes.iter().all(|lane| lane.seat.is_none()) {
            self.lane(LaneId::FIRST).seat = Some(Default::default());
        }
        self.hooks.due.clear();
        for (id, lane) in (0..=u16::MAX).map(LaneId::new).zip(&mut self.lanes).filter(|(_, lane)| lane.seat.is_some()) {
            set(lane);
            self.hooks.due.push(id);
        }
    }

    fn start_due_hooks(&mut self, env: &mut Env) {
        let unsettled = self.moving.is_some() || self.stale > 0 || self.awaits_rewind() || self.halted;
        if self.hooks.due.is_empty() || unsettled || self.leaving.is_some() || env.session_in_doubt.is_some() {
            return;
        }
        let mut due = std::mem::take(&mut self.hooks.due);
        due.retain(|&id| {
            let lane = &mut self.lanes[id.index()];
            if lane.is_free() && std::mem::take(&mut lane.eofed_due) {
                self.start_hook(id, Hook::Eofed, env);
            } else if lane.is_free() && std::mem::take(&mut lane.tick_due) {
                self.start_hook(id, Hook::Tick, env);
            }
            self.lanes[id.index()].tick_due || self.lanes[id.index()].eofed_due
        });
        self.hooks.due = due;
    }

    pub(super) fn hook_ended(&mut self, hook: Hook, ended: &Running, outcome: &JobOutcome, env: &mut Env) {
        let (job, route) = (&ended.job, &mut env.routes[self.route]);
        route.has_tick &= !(hook == Hook::Tick && outcome.default_hook);
        route.has_eofed &= !(hook == Hook::Eofed && outcome.default_hook);
        let Err(failure) = outcome.result.clone() else { return };
        let mut consequence = format!("that was the {} hook", hook.name());
        if outcome.failed_step == FailedStep::CreateConsumer {
            consequence = format!("the consumer could not be made for its {} hook", hook.name());
        } else if failure.kind() == FailureKind::Interrupted && self.leaving.is_some() {
            return;
        } else if self.scope.route.manual_offsets && job.is_current() {
            if self.culprit(ended, &failure).is_some() {
                self.blame(ended, outcome, &failure, env);
                return;
            }
            self.begin_recovery(job, &failure);
            self.recover_after_backoff(env);
            consequence += "; what is not marked comes again";
        }
        if failure.kind() != FailureKind::Fatal {
            env.source.report(self.error(ErrorKind::HOOK, failure).with_consequence(consequence));
        }
    }
}
