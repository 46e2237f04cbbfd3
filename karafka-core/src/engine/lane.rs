//! What the machine remembers of one lane.

use std::sync::Arc;
use std::time::Instant;

use super::unmarked::Unmarked;
use crate::extension::Plan;
use crate::handler::{ConsumerSlot, Hook, Job};
use crate::message::Offset;

pub(super) struct Running {
    pub(super) job: Arc<Job>,
    pub(super) hook: Option<Hook>,
    pub(super) plan: Plan,
    /// A hook has none.
    pub(super) offsets: Vec<Offset>,
    /// How many of them the ledger knows to be done.
    pub(super) done: usize,
    /// How many were done when it shed the rest. To observers, a new job began there.
    pub(super) shed_at: usize,
    pub(super) began: Instant,
    /// How many messages it had handled, and since when that has been so.
    pub(super) progress: (usize, Instant),
    pub(super) reported_hung: bool,
}

#[derive(Default)]
pub(super) struct LaneState {
    pub(super) running: Option<Running>,
    pub(super) seat: Option<ConsumerSlot>,
    /// The highest offset that it has been given.
    pub(super) markable: Option<Offset>,
    pub(super) unmarked: Unmarked,
    /// What its last job left unfinished. A hook may still mark these.
    pub(super) returned: Vec<Offset>,
    /// With manual offsets, its instance broke off for a stop. It may have buffered part of what it
    /// returned, so it gets nothing more.
    pub(super) closed: bool,
    pub(super) tick_due: bool,
    pub(super) eofed_due: bool,
}

impl LaneState {
    pub(super) fn is_free(&self) -> bool {
        self.running.is_none() && !self.closed
    }

    pub(super) fn has_instance(&self) -> bool {
        self.seat.as_ref().is_some_and(ConsumerSlot::has_usable_consumer)
    }

    /// For a new generation, in which it has been given nothing.
    pub(super) fn forget_offsets(&mut self) {
        (self.markable, self.unmarked, self.returned, self.closed) = (None, Unmarked::default(), Vec::new(), false);
    }
}
