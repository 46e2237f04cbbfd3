//! Decides where a partition starts, or where a seek lands. It does no I/O: the caller performs
//! each [`Lookup`], retries it if it fails, and passes the answer in.
//!
//! A start is the first of these that exists: the user's `start_from`, the group's commit, the
//! initial offset.
//!
//! librdkafka is never left to look a start up, because it leaves the partition unstarted if its lookup of the commit
//! fails.

use crate::model::commit_metadata::{Metadata, Origin};
use crate::model::error::CommandError;
use crate::model::message::{Commit, LeaderEpoch, Offset, Partition, SeekTarget, TopicPartition};
use crate::model::protocol::Divergence;
use crate::model::subscription::InitialOffset;

/// An offset, and a leader epoch in which the log reached it. The epoch lets the broker detect a later truncation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LogPosition {
    pub(crate) offset: Offset,
    pub(crate) epoch: Option<LeaderEpoch>,
}

impl LogPosition {
    pub(crate) const ZERO: Self = Self { offset: Offset::new(0), epoch: None };
}

impl From<&Commit> for LogPosition {
    fn from(commit: &Commit) -> Self {
        Self { offset: commit.offset(), epoch: commit.leader_epoch() }
    }
}

impl From<LogPosition> for Commit {
    fn from(position: LogPosition) -> Self {
        Self::new(position.offset).with_leader_epoch(position.epoch)
    }
}

/// The position of a seek to an offset, if the log has that or ends there.
pub(crate) fn within(
    partition: &TopicPartition,
    wanted: Offset,
    start: LogPosition,
    end: LogPosition,
) -> Result<LogPosition, CommandError> {
    if (start.offset..=end.offset).contains(&wanted) {
        return Ok(LogPosition { offset: wanted, ..end });
    }
    Err(CommandError::OutOfRange { partition: partition.clone(), wanted, start: start.offset, end: end.offset })
}

/// Where to go on in a log that diverges from the one that was `read_in` an epoch, and now ends at `end`.
/// A log that diverges without a leader election since belongs to another topic, and has no such point.
pub(crate) fn truncation_point(
    divergence: Option<Divergence>,
    read_in: Option<LeaderEpoch>,
    end: LogPosition,
) -> Option<LogPosition> {
    let Divergence::At { offset, epoch } = divergence.filter(|_| end.epoch > read_in)? else { return None };
    Some(LogPosition { offset, epoch: Some(epoch) })
}

/// Returns the part of a commit that holds for the topic as it is now, or `None` if the commit
/// was made for an earlier topic of the same name.
pub(crate) fn validate_commit(commit: &Commit, metadata: Metadata, topic: Origin) -> Option<(LogPosition, Metadata)> {
    if metadata.notes.origin.is_other_cluster(topic) {
        // A mirroring tool translates only the offset, not the epoch or the done offsets.
        let position = LogPosition { offset: commit.offset(), epoch: None };
        return Some((position, Metadata { text: metadata.text, ..Metadata::default() }));
    }
    (!metadata.notes.origin.is_other_topic(topic)).then(|| (commit.into(), metadata))
}

/// What the resolver needs to know next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lookup {
    Committed,
    StartFrom,
    /// How many partitions the topic had when the group first read it.
    FirstPartitions,
    InLog(SeekTarget),
}

/// Where a position came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Basis {
    Commit,
    RecreatedTopic,
    StartFrom,
    InitialOffset,
    Seek,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resolution {
    /// Perform the next [lookup](PositionResolver::lookup).
    Pending,
    At(LogPosition, Basis),
    /// The log's bounds, for a target that is an offset. The caller decides what follows if it is outside them.
    Bounds {
        wanted: Offset,
        start: LogPosition,
        end: LogPosition,
    },
    /// The broker's answer had no offset. Repeat the lookup.
    Unanswered,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Learn the log's end before anything else.
    Measure,
    Committed,
    /// Holds the start to use if `start_from` names none.
    StartFrom(Option<(LogPosition, Basis)>),
    FirstPartitions,
    /// Learn the leader's epoch, for a start that has none. librdkafka checks a seek for log truncation only if the
    /// seek has an epoch.
    Epoch(Offset, Basis),
    LogStart(SeekTarget, Basis),
    /// Holds the log's start, if the target is an offset.
    LogEnd(SeekTarget, Basis, Option<LogPosition>),
    /// Holds the log's end, to use if no message is that late.
    Time(SeekTarget, Basis, LogPosition),
}

#[derive(Debug)]
pub(crate) struct PositionResolver {
    step: Step,
    initial_offset: InitialOffset,
    has_start_from: bool,
}

impl PositionResolver {
    /// Finds a partition's start. With `measure`, the first lookup is the log's end, which only the caller needs.
    pub(crate) fn start(initial_offset: InitialOffset, has_start_from: bool, measure: bool) -> Self {
        Self { step: if measure { Step::Measure } else { Step::Committed }, initial_offset, has_start_from }
    }

    pub(crate) fn seek(target: SeekTarget) -> Self {
        let mut resolver = Self::start(InitialOffset::Earliest, false, false);
        resolver.find(target, Basis::Seek);
        resolver
    }

    pub(crate) fn lookup(&self) -> Lookup {
        match self.step {
            Step::Committed => Lookup::Committed,
            Step::StartFrom(_) => Lookup::StartFrom,
            Step::FirstPartitions => Lookup::FirstPartitions,
            Step::LogStart(..) => Lookup::InLog(SeekTarget::Start),
            Step::Measure | Step::Epoch(..) | Step::LogEnd(..) => Lookup::InLog(SeekTarget::End),
            Step::Time(time, ..) => Lookup::InLog(time),
        }
    }

    /// Answers [`Lookup::Committed`], with a [validated](validate_commit) commit or the start of a recreated topic.
    pub(crate) fn commit_found(&mut self, stored: Option<(LogPosition, Basis)>) -> Resolution {
        if self.has_start_from { self.then(Step::StartFrom(stored)) } else { self.start_at_stored(stored) }
    }

    /// Answers [`Lookup::StartFrom`].
    pub(crate) fn start_from_returned(&mut self, target: Option<SeekTarget>) -> Resolution {
        let Step::StartFrom(stored) = self.step else { return Resolution::Pending };
        match target {
            Some(SeekTarget::Offset(offset)) => {
                // The commit's epoch says nothing about offsets beyond the commit.
                let epoch = stored.filter(|(commit, _)| offset <= commit.offset).and_then(|(commit, _)| commit.epoch);
                self.start_at(LogPosition { offset, epoch }, Basis::StartFrom)
            }
            Some(target) => self.find(target, Basis::StartFrom),
            None => self.start_at_stored(stored),
        }
    }

    /// Answers [`Lookup::FirstPartitions`]. `Latest` skips only what existed when the group first
    /// read the topic, so a partition that was added since is read from its start.
    pub(crate) fn first_partitions_found(&mut self, partition: Partition, count: i32) -> Resolution {
        self.find(if partition.get() < count { SeekTarget::End } else { SeekTarget::Start }, Basis::InitialOffset)
    }

    /// Answers [`Lookup::InLog`].
    pub(crate) fn offset_found(&mut self, found: Option<LogPosition>) -> Resolution {
        match (self.step, found) {
            (Step::Time(_, basis, end), found) => Resolution::At(found.unwrap_or(end), basis),
            (_, None) | (Step::Committed | Step::StartFrom(_) | Step::FirstPartitions, _) => Resolution::Unanswered,
            (Step::Measure, _) => self.then(Step::Committed),
            (Step::Epoch(offset, basis), Some(end)) => Resolution::At(LogPosition { offset, ..end }, basis),
            (Step::LogStart(SeekTarget::Start, basis) | Step::LogEnd(SeekTarget::End, basis, _), Some(edge)) => {
                Resolution::At(edge, basis)
            }
            (Step::LogStart(target, basis), start) => self.then(Step::LogEnd(target, basis, start)),
            (Step::LogEnd(SeekTarget::Offset(wanted), _, Some(start)), Some(end)) => {
                Resolution::Bounds { wanted, start, end }
            }
            (Step::LogEnd(time, basis, _), Some(end)) => self.then(Step::Time(time, basis, end)),
        }
    }

    fn start_at_stored(&mut self, stored: Option<(LogPosition, Basis)>) -> Resolution {
        match stored {
            Some((position, basis)) => self.start_at(position, basis),
            None if self.initial_offset == InitialOffset::Latest => self.then(Step::FirstPartitions),
            None => self.find(SeekTarget::Start, Basis::InitialOffset),
        }
    }

    fn start_at(&mut self, position: LogPosition, basis: Basis) -> Resolution {
        if position.epoch.is_some() {
            Resolution::At(position, basis)
        } else {
            self.then(Step::Epoch(position.offset, basis))
        }
    }

    /// A time is looked up after the end, so that messages written between the two lookups aren't skipped.
    fn find(&mut self, target: SeekTarget, basis: Basis) -> Resolution {
        self.then(match target {
            SeekTarget::Start | SeekTarget::Offset(_) => Step::LogStart(target, basis),
            _ => Step::LogEnd(target, basis, None),
        })
    }

    fn then(&mut self, step: Step) -> Resolution {
        self.step = step;
        Resolution::Pending
    }
}
