//! What stops a partition other than its handler, remembered so that each cause is reported once.

use std::time::{Duration, Instant};

use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::Offset;
use crate::model::protocol::Drained;

/// How long a partition may have work and make no progress before it counts as stalled.
const STANDSTILL: Duration = Duration::from_secs(30);

/// The first unfinished offset, the next to fetch, and two counters. Progress changes at least one.
pub(crate) type Progress = (Offset, Offset, usize, u64);

#[derive(Default)]
pub(crate) struct Stalls {
    /// Why fetches fail, until one succeeds.
    fetch_error: Option<KafkaError>,
    /// Why the record batch at the fetch position can't be read.
    bad_batch: Option<String>,
    standstill: Option<(Progress, Instant)>,
    /// The cause that the last check found.
    cause: Option<String>,
    /// Messages behind a failing one fill the memory budget, and that has been reported.
    reported_full: bool,
}

impl Stalls {
    pub(crate) fn drained(&mut self, drained: &Drained) {
        if !drained.messages.is_empty() || drained.end.is_some() || drained.failure.is_some() {
            self.fetch_error = drained.failure.clone().filter(|error| error.code() != ErrorCode::CORRUPT_MESSAGE);
        }
    }

    pub(crate) fn fetch_error(&self) -> Option<String> {
        Some(format!("cannot fetch: {}", self.fetch_error.as_ref()?))
    }

    pub(crate) fn bad_batch(&self) -> Option<&str> {
        self.bad_batch.as_deref()
    }

    /// Returns whether there was none before.
    pub(crate) fn set_bad_batch(&mut self, error: Option<&KafkaError>) -> bool {
        std::mem::replace(&mut self.bad_batch, error.map(ToString::to_string)).is_none()
    }

    /// Describes the standstill, if the partition has been `awaiting` something without progress for too long.
    pub(crate) fn standstill(&mut self, progress: Progress, awaiting: Option<&str>, now: Instant) -> Option<String> {
        self.standstill.take_if(|(earlier, _)| *earlier != progress || awaiting.is_none());
        let (awaiting, age) = (awaiting?, now - self.standstill.get_or_insert((progress, now)).1);
        (age >= STANDSTILL).then(|| format!("it has had work and made no progress for {age:.0?}: {awaiting}"))
    }

    pub(crate) fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }

    pub(crate) fn set_cause(&mut self, cause: Option<String>) {
        self.cause = cause;
    }

    /// Returns whether that was reported before.
    pub(crate) fn set_reported_full(&mut self, reported: bool) -> bool {
        std::mem::replace(&mut self.reported_full, reported)
    }
}
