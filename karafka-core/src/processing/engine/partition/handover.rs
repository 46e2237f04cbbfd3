//! The stages of giving a partition up gracefully, and their deadlines.
//!
//! librdkafka fetches none of the consumer's partitions until a revocation is answered, so a handover without a
//! deadline would also stall the partitions that stay.

use std::time::{Duration, Instant};

use crate::model::message::Offset;
use crate::model::time::{after, earliest};
use crate::processing::engine::reserve;
use crate::routing::handler::{Command, Hook, Revocation};
use crate::telemetry::events::ErrorEvent;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    Revoked,
    /// The app stops, or goes quiet.
    Shutdown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// Running jobs end. New ones only close holes: unfinished messages below ones that are done.
    Jobs,
    Hooks,
    Commit,
    Done,
}

pub(crate) struct Handover {
    why: Departure,
    stage: Stage,
    /// Indexed by stage. Going quiet has none.
    deadlines: [Option<Instant>; 3],
    /// The lowest message that has failed since. A handover waits for no retry, so the commit ends there.
    failed_at: Option<Offset>,
    /// The final commit's metadata will describe the holes, so they needn't be closed.
    holes_described: bool,
    blocks_rebalance: bool,
    commit_failure: Option<ErrorEvent>,
}

impl Handover {
    pub(crate) fn new(why: Departure, holes_described: bool) -> Self {
        let (deadlines, failed_at, blocks_rebalance, commit_failure) = Default::default();
        Self { why, stage: Stage::Jobs, deadlines, failed_at, holes_described, blocks_rebalance, commit_failure }
    }

    /// Makes the handover end `within` this time at the latest, of which the hooks and the commit each keep a part.
    pub(crate) fn require(&mut self, why: Departure, within: Option<Duration>, has_hooks: bool, now: Instant) {
        self.blocks_rebalance |= why == Departure::Revoked;
        let Some(total) = within else { return };
        let kept = [reserve(total) * (1 + u32::from(has_hooks)), reserve(total), Duration::ZERO];
        for (deadline, kept) in self.deadlines.iter_mut().zip(kept) {
            *deadline = earliest([*deadline, Some(after(now, total - kept))]);
        }
    }

    pub(crate) fn stage(&self) -> Stage {
        self.stage
    }

    pub(crate) fn enter(&mut self, stage: Stage) {
        self.stage = stage;
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        *self.deadlines.get(self.stage as usize)?
    }

    pub(crate) fn commit_by(&mut self, at: Instant) {
        self.deadlines[Stage::Commit as usize] = earliest([self.deadlines[Stage::Commit as usize], Some(at)]);
    }

    /// Whether the stage is out of time. If the listener woke late, the later deadlines move back
    /// by as much, or the final commit would never be sent.
    pub(crate) fn expire(&mut self, now: Instant) -> bool {
        let Some(overdue) = self.deadline().and_then(|deadline| now.checked_duration_since(deadline)) else {
            return false;
        };
        self.deadlines[self.stage as usize..].iter_mut().flatten().for_each(|at| *at = after(*at, overdue));
        true
    }

    pub(crate) fn blocks_rebalance(&self) -> bool {
        self.blocks_rebalance
    }

    pub(crate) fn set_holes_described(&mut self, described: bool) {
        self.holes_described = described;
    }

    /// The highest offset that a job may have, or `None` if no job may start.
    pub(crate) fn ceiling(&self, highest_handled: Option<Offset>) -> Option<Offset> {
        let highest = highest_handled.filter(|_| self.stage == Stage::Jobs && !self.holes_described)?;
        Some(self.failed_at.map_or(highest, |failed| highest.min(Offset::new(failed.get() - 1))))
    }

    pub(crate) fn stop_short_of(&mut self, offset: Offset) {
        self.failed_at = Some(self.failed_at.map_or(offset, |known| known.min(offset)));
    }

    /// A message that had failed is done after all.
    pub(crate) fn failure_resolved(&mut self, offset: Offset) {
        self.failed_at.take_if(|failed| *failed == offset);
    }

    pub(crate) fn accepts(&self, command: Command) -> bool {
        match command {
            Command::Commit => self.stage < Stage::Done,
            Command::Seek(_) => self.stage < Stage::Commit,
            _ => self.stage == Stage::Jobs,
        }
    }

    pub(crate) fn last_hook(&self) -> Hook {
        match (self.why, self.deadlines[Stage::Hooks as usize]) {
            (Departure::Revoked, Some(deadline)) => Hook::Revoked(Revocation { lost: false, deadline }),
            _ => Hook::Shutdown,
        }
    }

    pub(crate) fn commit_failure(&self) -> Option<&ErrorEvent> {
        self.commit_failure.as_ref()
    }

    pub(crate) fn set_commit_failure(&mut self, error: ErrorEvent) {
        self.commit_failure = Some(error);
    }
}
