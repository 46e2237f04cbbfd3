//! What the broker may have stored for one partition, and which commit may follow. It does no I/O.
//!
//! Copies of a commit that timed out may wait on a broken connection, and the broker would store them
//! over any later one. So the same commit is sent until it is acknowledged, and nothing newer until
//! the copies have had time to arrive.

use std::time::{Duration, Instant};

use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::Commit;

/// How long the copies have to arrive, once the broker answers again.
const LANDING_TIME: Duration = Duration::from_millis(500);

/// Which commit may be sent now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum NextCommit {
    #[default]
    Any,
    /// Only this one, which timed out.
    Repeat(Commit),
    /// None before this time.
    After(Instant),
}

#[derive(Default)]
pub(crate) struct CommitTracker {
    acknowledged: Option<Commit>,
    /// A commit of new work was sent and not acknowledged, so the broker may have it or the one before.
    in_doubt: bool,
    next: NextCommit,
    /// The partition has moved since the last commit was sent, so that commit must not be repeated.
    has_moved: bool,
}

impl CommitTracker {
    /// The commit that the broker has, unless [another is in doubt](Self::is_in_doubt).
    pub(crate) fn acknowledged(&self) -> Option<&Commit> {
        self.acknowledged.as_ref()
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.in_doubt
    }

    pub(crate) fn has_moved(&self) -> bool {
        self.has_moved
    }

    /// A partition's final commit has no time to wait, and ignores this.
    pub(crate) fn next(&self) -> &NextCommit {
        &self.next
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        if let NextCommit::After(at) = self.next { Some(at) } else { None }
    }

    /// Records the commit that a lookup found.
    pub(crate) fn found(&mut self, commit: Commit) {
        (self.acknowledged, self.in_doubt) = (Some(commit), false);
    }

    pub(crate) fn set_in_doubt(&mut self) {
        self.in_doubt = true;
    }

    pub(crate) fn partition_moved(&mut self) {
        (self.next, self.has_moved) = (NextCommit::Any, true);
    }

    pub(crate) fn sent(&mut self, is_new_work: bool) {
        (self.has_moved, self.in_doubt) = (false, self.in_doubt || is_new_work);
    }

    pub(crate) fn acknowledge(&mut self, commit: Commit, now: Instant) {
        if self.next != NextCommit::Any {
            self.next = NextCommit::After(now + LANDING_TIME);
        }
        self.found(commit);
    }

    pub(crate) fn reject(&mut self, commit: &Commit, error: &KafkaError) {
        if error.code() == ErrorCode::METADATA_TOO_LARGE {
            // The broker would reject its copies too.
            self.next = NextCommit::Any;
        } else if error.code().means_no_answer() && !self.has_moved {
            self.next = NextCommit::Repeat(commit.clone());
        }
    }

    /// Returns whether newer commits have just stopped being held back.
    pub(crate) fn expire(&mut self, now: Instant) -> bool {
        let has_ended = self.deadline().is_some_and(|at| at <= now);
        if has_ended {
            self.next = NextCommit::Any;
        }
        has_ended
    }
}
