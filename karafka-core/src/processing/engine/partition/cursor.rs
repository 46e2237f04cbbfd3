//! What the client must be told about a partition's fetching, besides the next offset.

use std::time::Instant;

use crate::model::message::LeaderEpoch;

/// The partition has freed its messages, and fetches nothing until its wait is over.
struct Eviction {
    /// When it ends at the latest.
    until: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct FetchCursor {
    /// The latest leader epoch of anything that the ledger knows of.
    epoch: Option<LeaderEpoch>,
    /// The next offset to fetch isn't where the last drain ended, so the client must seek.
    moved: bool,
    eviction: Option<Eviction>,
}

impl FetchCursor {
    pub(crate) fn moved_to(epoch: Option<LeaderEpoch>) -> Self {
        Self { epoch, moved: true, eviction: None }
    }

    pub(crate) fn epoch(&self) -> Option<LeaderEpoch> {
        self.epoch
    }

    /// Returns whether `epoch` replaces an earlier one, which means that there was a leader election.
    pub(crate) fn enter_epoch(&mut self, epoch: Option<LeaderEpoch>) -> bool {
        epoch > self.epoch && std::mem::replace(&mut self.epoch, epoch).is_some()
    }

    pub(crate) fn set_moved(&mut self) {
        self.moved = true;
    }

    pub(crate) fn take_moved(&mut self) -> bool {
        std::mem::take(&mut self.moved)
    }

    pub(crate) fn is_evicted(&self) -> bool {
        self.eviction.is_some()
    }

    pub(crate) fn evict(&mut self, until: Option<Instant>) {
        self.eviction = Some(Eviction { until });
    }

    pub(crate) fn end_eviction(&mut self) {
        self.eviction = None;
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.eviction.as_ref()?.until
    }
}
