//! Whether a partition knows where to read, and the lookups that are under way if it doesn't.

use std::time::{Duration, Instant};

use crate::kafka::client::position_resolver::{Lookup, PositionResolver};
use crate::model::error::{CommandError, KafkaError};
use crate::model::message::Offset;
use crate::model::protocol::Divergence;
use crate::model::reply::Replier;
use crate::model::time::after;

/// A partition that has been finding its position for this long counts as stalled.
const STALL_AFTER: Duration = Duration::from_secs(5);

pub(crate) enum Position {
    /// The assignment has no position yet.
    Resolving(Search),
    /// The first position is being committed, so that the next owner can't pick a later one if this one dies.
    Anchoring {
        since: Instant,
    },
    Ready,
    /// The old position holds until the search ends, and no work starts.
    Seeking(Search),
    /// No position and no search: the partition was given up before it had one.
    Unresolved,
}

pub(crate) enum SeekReason {
    /// A new assignment, or a transaction with an unknown outcome: both start from the group's commit.
    Start,
    /// `after` is the message that must be committed before the partition moves.
    User {
        reply: Option<Replier>,
        after: Option<Offset>,
    },
    Filter,
    OutOfRange(Option<Divergence>),
}

/// A resolver, and the state of its current lookup.
pub(crate) struct Search {
    pub(crate) reason: SeekReason,
    pub(crate) resolver: PositionResolver,
    began: Instant,
    /// When to send the lookup. `None` once it is sent, with `ticket`.
    due: Option<Instant>,
    ticket: u64,
    failures: u32,
    error: Option<String>,
}

impl Search {
    pub(crate) fn new(reason: SeekReason, resolver: PositionResolver, due: Instant) -> Self {
        Self { reason, resolver, began: due, due: Some(due), ticket: 0, failures: 0, error: None }
    }

    /// How often the current lookup has failed.
    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    pub(crate) fn next_lookup(self, now: Instant) -> Self {
        Self { due: Some(now), failures: 0, error: None, ..self }
    }

    pub(crate) fn retry(self, error: String, wait: Duration, now: Instant) -> Self {
        Self { due: Some(after(now, wait)), failures: self.failures.saturating_add(1), error: Some(error), ..self }
    }

    /// Ends the search, and answers the user who asked for it.
    pub(crate) fn finish(self, result: Result<(), CommandError>) {
        if let SeekReason::User { reply: Some(reply), .. } = self.reason {
            reply.send(result);
        }
    }
}

impl Position {
    /// Whether the ledger's offsets mean anything yet.
    pub(crate) fn is_known(&self) -> bool {
        !matches!(self, Self::Resolving(_) | Self::Unresolved)
    }

    /// Whether it waits for a lookup, or for its first commit.
    #[inline]
    pub(crate) fn is_moving(&self) -> bool {
        !matches!(self, Self::Ready | Self::Unresolved)
    }

    pub(crate) fn is_anchoring(&self) -> bool {
        matches!(self, Self::Anchoring { .. })
    }

    fn search(&self) -> Option<&Search> {
        if let Self::Resolving(search) | Self::Seeking(search) = self { Some(search) } else { None }
    }

    pub(crate) fn reason(&self) -> Option<&SeekReason> {
        self.search().map(|search| &search.reason)
    }

    pub(crate) fn error(&self) -> Option<String> {
        self.search()?.error.clone()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.search()?.due
    }

    pub(crate) fn begin(&mut self, search: Search) {
        *self = if self.is_known() { Self::Seeking(search) } else { Self::Resolving(search) };
    }

    /// Stops searching or anchoring, and returns the search.
    pub(crate) fn stop(&mut self) -> Option<Search> {
        let at_rest = if self.is_known() { Self::Ready } else { Self::Unresolved };
        if let Self::Resolving(search) | Self::Seeking(search) = std::mem::replace(self, at_rest) {
            Some(search)
        } else {
            None
        }
    }

    /// Takes out the search that an answer belongs to. [`begin`](Self::begin) puts it back.
    pub(crate) fn take_answered(&mut self, ticket: u64) -> Option<Search> {
        if self.search()?.ticket == ticket { self.stop() } else { None }
    }

    /// If a lookup is due, counts it as sent and returns it, with its ticket and whether it has failed before.
    pub(crate) fn send_due(&mut self, now: Instant, ticket: impl FnOnce() -> u64) -> Option<(Lookup, u64, bool)> {
        let (Self::Resolving(search) | Self::Seeking(search)) = self else { return None };
        search.due.take_if(|due| *due <= now)?;
        search.ticket = ticket();
        Some((search.resolver.lookup(), search.ticket, search.failures > 0))
    }

    /// Why the partition is still moving, if that has taken too long.
    pub(crate) fn stall(&self, now: Instant, commit_failure: impl FnOnce() -> KafkaError) -> Option<String> {
        let since = if let Self::Anchoring { since } = self { *since } else { self.search()?.began };
        let age = Some(now - since).filter(|age| *age >= STALL_AFTER)?;
        let cause = self.error().unwrap_or_else(|| match self.search().map(|search| search.resolver.lookup()) {
            None => format!("cannot commit it: {}", commit_failure()),
            Some(Lookup::StartFrom) => "start_from has not returned".into(),
            Some(Lookup::Committed | Lookup::FirstPartitions) => "the group's coordinator has not answered".into(),
            Some(Lookup::InLog(_)) => "its leader has not answered".into(),
        });
        Some(format!("it has been finding its position for {age:.0?}: {cause}"))
    }
}
