//! The collapse state that a partition's handlers share with its coordinator.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use karafka_core::Offset;

const NONE: i64 = -1;

/// Whether a partition is collapsed, and how far handlers have asked for it to be. They reach it
/// through [`ContextExt`](crate::ContextExt).
#[derive(Debug)]
pub(crate) struct Collapse {
    collapsed: AtomicBool,
    requested: AtomicI64,
}

impl Collapse {
    pub(super) fn new() -> Self {
        Self { collapsed: AtomicBool::new(false), requested: AtomicI64::new(NONE) }
    }

    /// Whether the partition runs on one lane, in offset order.
    pub(crate) fn is_collapsed(&self) -> bool {
        self.collapsed.load(SeqCst)
    }

    /// Asks for a collapse up to and including `offset`. The highest request wins.
    pub(crate) fn request(&self, offset: Offset) {
        self.requested.fetch_max(offset.get(), SeqCst);
    }

    pub(super) fn set_collapsed(&self, collapsed: bool) {
        self.collapsed.store(collapsed, SeqCst);
    }

    /// The highest request since the last call.
    pub(super) fn take_request(&self) -> Option<Offset> {
        (self.requested.load(SeqCst) != NONE).then(|| self.requested.swap(NONE, SeqCst).into())
    }
}
