//! Calls a route's [`Coordinate`], which may be a user's code and may panic, and remembers what its next job waits for.

use std::time::Instant;

use crate::model::failure::Failure;
use crate::model::message::Message;
use crate::processing::engine::slots::{Slots, Waiting};
use crate::routing::extension::Coordinate;
use crate::routing::handler::AssignmentId;

pub(crate) struct Scheduler {
    /// `None` after a fault.
    inner: Option<Box<dyn Coordinate>>,
    fault: Option<Failure>,
    /// The partition's place in the queue for the route's job slots.
    place: Option<Waiting>,
    /// When a batch that is below `min_messages` has waited long enough.
    batch_deadline: Option<Instant>,
}

impl Scheduler {
    pub(crate) fn new(made: Result<Box<dyn Coordinate>, Failure>) -> Self {
        Self { fault: made.as_ref().err().cloned(), inner: made.ok(), place: None, batch_deadline: None }
    }

    #[inline]
    pub(crate) fn call<T>(&mut self, call: impl FnOnce(&mut dyn Coordinate) -> T) -> Option<T> {
        let inner = self.inner.as_deref_mut()?;
        Failure::catch(|| call(inner)).map_err(|panic| self.fail(panic)).ok()
    }

    /// The message's ordering key, or `None` after a fault.
    pub(crate) fn key_of(&mut self, message: &Message) -> Option<Option<Vec<u8>>> {
        self.call(|scheduler| scheduler.key_of(message))
    }

    pub(crate) fn has_ready_keys(&self) -> bool {
        Failure::catch(|| self.inner.as_ref().is_some_and(|scheduler| scheduler.has_ready_keys())).unwrap_or(false)
    }

    /// Whether nothing could start, however many more messages came.
    pub(crate) fn is_blocked(&self) -> bool {
        let is_blocked = || self.inner.as_ref().is_some_and(|it| !it.wants_more() && !it.has_ready_keys());
        !self.waits_for_slot() && Failure::catch(is_blocked).unwrap_or(false)
    }

    pub(crate) fn wants_more(&mut self) -> bool {
        self.call(|scheduler| scheduler.wants_more()).unwrap_or(false)
    }

    #[inline]
    pub(crate) fn ask_for_slot(&mut self, slots: &mut Slots, id: AssignmentId, running: usize) -> bool {
        slots.ask(id, running, &mut self.place)
    }

    pub(crate) fn leave_slot_queue(&mut self, slots: &mut Slots) {
        slots.leave_line(self.place.take());
    }

    pub(crate) fn waits_for_slot(&self) -> bool {
        self.place.is_some()
    }

    pub(crate) fn batch_deadline(&self) -> Option<Instant> {
        self.batch_deadline
    }

    pub(crate) fn set_batch_deadline(&mut self, deadline: Option<Instant>) {
        self.batch_deadline = deadline;
    }

    /// Nothing more is scheduled, and the app stops.
    pub(crate) fn fail(&mut self, fault: Failure) {
        let _ = self.retire();
        self.fault = Some(fault);
    }

    pub(crate) fn retire(&mut self) -> Result<(), Failure> {
        let inner = self.inner.take();
        Failure::catch(|| drop(inner))
    }

    pub(crate) fn take_fault(&mut self) -> Option<Failure> {
        self.fault.take()
    }
}
