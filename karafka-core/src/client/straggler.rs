//! A commit that got no answer. Copies of it may wait on a broken connection, and the broker would
//! store them over any later one. So the same commit is sent until it is acknowledged, and nothing
//! newer until the copies have had their time.

use std::time::{Duration, Instant};

use crate::error::KafkaError;
use crate::message::Commit;

/// How long the copies have to land, once the broker answers again.
const LANDING: Duration = Duration::from_millis(500);

pub(crate) struct Straggler {
    commit: Commit,
    /// Set once the same commit has been acknowledged.
    until: Option<Instant>,
}

impl Straggler {
    /// `None` if the error shows that the commit can't land any more.
    pub(crate) fn after(commit: &Commit, error: &KafkaError) -> Option<Self> {
        error.code().means_no_answer().then(|| Self { commit: commit.clone(), until: None })
    }

    /// The only commit that may be sent now, if any.
    pub(crate) fn to_resend(&self) -> Option<Commit> {
        self.until.is_none().then(|| self.commit.clone())
    }

    pub(crate) fn acknowledged(&mut self, now: Instant) {
        self.until = Some(now + LANDING);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.until
    }

    pub(crate) fn has_landed(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| until <= now)
    }
}
