//! Where a [`ClientCore`](super::ClientCore) is in the life of its backend.

use super::shutdown::Shutdown;

pub(super) enum Phase {
    Open,
    /// The backend is closing, and a new one follows.
    Recreating(Shutdown),
    Closing(Shutdown),
    Closed,
}

impl Phase {
    pub(super) fn is_open(&self) -> bool {
        matches!(self, Self::Open)
    }
}
