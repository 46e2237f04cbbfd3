//! Tracks a partition's end offset, and whether its leader answers.
//!
//! librdkafka learns the end offset only from fetches, so its value freezes while a partition is paused or backed
//! up, and an idle partition looks the same with or without a leader. So the leader is asked whenever the value
//! hasn't been confirmed for a while.

use std::time::{Duration, Instant};

use crate::model::error::KafkaError;
use crate::model::message::{BrokerId, Offset};
use crate::model::statistics::PartitionStatistics;

/// How old the end offset may get before the leader is asked.
const REFRESH: Duration = Duration::from_secs(5);
/// How long queries may fail or go unanswered before the partition counts as stalled. A leader election takes less.
const STALL_AFTER: Duration = Duration::from_secs(4);

pub(crate) struct LogEnd {
    offset: Option<Offset>,
    learnt_at: Instant,
    /// The leader has told the end during this assignment. Until then, `offset` may be only how far it was fetched.
    is_told: bool,
    /// The end offset in the last statistics, which is news only when it changes.
    in_statistics: Option<Offset>,
    leader: Option<BrokerId>,
    is_asked: bool,
    /// Since when the leader has been asked in vain, and its last error.
    silence: Option<(Instant, Option<KafkaError>)>,
}

impl LogEnd {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            offset: None,
            learnt_at: now,
            is_told: false,
            in_statistics: None,
            leader: None,
            is_asked: false,
            silence: None,
        }
    }

    pub(crate) fn get(&self) -> Option<Offset> {
        self.offset
    }

    pub(crate) fn told(&self) -> Option<Offset> {
        self.offset.filter(|_| self.is_told)
    }

    /// Records the leader's own answer, which may be lower than before.
    pub(crate) fn set(&mut self, end: Offset, now: Instant) {
        (self.offset, self.learnt_at, self.is_told, self.silence) = (Some(end), now, true, None);
    }

    /// Messages up to `frontier` have come.
    pub(crate) fn fetched_until(&mut self, frontier: Offset) {
        (self.offset, self.silence) = (self.offset.max(Some(frontier)), None);
    }

    pub(crate) fn read_statistics(&mut self, figures: &PartitionStatistics, now: Instant) {
        self.leader = figures.leader();
        let before = std::mem::replace(&mut self.in_statistics, figures.end_offset());
        let has_changed = before != figures.end_offset();
        if let Some(end) = figures.end_offset().filter(|end| has_changed && Some(*end) >= self.offset) {
            // The first figure may be left over from an earlier assignment.
            let is_told = self.is_told || before.is_some();
            self.set(end, now);
            self.is_told = is_told;
        }
    }

    /// If a query is due, counts it as sent. Partitions for which it returns the same can share a
    /// request, whose answer waits for the slowest of their leaders.
    pub(crate) fn ask_if_due(&mut self, now: Instant) -> Option<(Option<BrokerId>, bool)> {
        if self.is_asked || now - self.learnt_at < REFRESH {
            return None;
        }
        let has_failed = self.silence.is_some();
        self.is_asked = true;
        self.silence.get_or_insert((now, None));
        Some((self.leader, has_failed))
    }

    pub(crate) fn answered(&mut self, result: Result<Offset, KafkaError>, now: Instant) {
        self.is_asked = false;
        match result {
            Ok(end) => self.set(end, now),
            Err(error) => self.silence.get_or_insert((now, None)).1 = Some(error),
        }
    }

    /// Why the partition's leader can't be reached.
    pub(crate) fn stall(&self, now: Instant) -> Option<String> {
        let (since, error) = self.silence.as_ref().filter(|(since, _)| now - *since >= STALL_AFTER)?;
        let (leader, age) = (self.leader.map(|id| format!(", broker {id},")).unwrap_or_default(), now - *since);
        Some(match error.as_ref().filter(|error| !error.code().means_no_answer()) {
            Some(error) => format!("asking its leader{leader} has failed for {age:.0?}: {error}"),
            None => format!("its leader{leader} has not answered for {age:.0?}"),
        })
    }
}
