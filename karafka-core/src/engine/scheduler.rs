//! Calls a route's [`Coordinate`], which may be a user's code and may panic.

use crate::extension::Coordinate;
use crate::failure::Failure;

pub(super) struct Scheduler {
    /// `None` after a fault.
    inner: Option<Box<dyn Coordinate>>,
    fault: Option<Failure>,
}

impl Scheduler {
    pub(super) fn new(made: Result<Box<dyn Coordinate>, Failure>) -> Self {
        Self { fault: made.as_ref().err().cloned(), inner: made.ok() }
    }

    #[inline]
    pub(super) fn call<T>(&mut self, call: impl FnOnce(&mut dyn Coordinate) -> T) -> Option<T> {
        let inner = self.inner.as_deref_mut()?;
        Failure::catch(|| call(inner)).map_err(|panic| self.fail(panic)).ok()
    }

    /// Nothing more is scheduled, and the app stops.
    pub(super) fn fail(&mut self, fault: Failure) {
        let _ = self.retire();
        self.fault = Some(fault);
    }

    pub(super) fn retire(&mut self) -> Result<(), Failure> {
        let inner = self.inner.take();
        Failure::catch(|| drop(inner))
    }

    pub(super) fn take_fault(&mut self) -> Option<Failure> {
        self.fault.take()
    }
}
