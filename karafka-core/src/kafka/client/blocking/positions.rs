//! Runs the [`PositionResolver`]s of a [`Client`](super::Client)'s partitions: after an assignment, and
//! when an offset is out of range.
//!
//! librdkafka could look a start up, but it then starts the partition on its own thread, and drops the
//! start for good if a pause or a resume of ours overtakes it.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::kafka::client::Request;
use crate::kafka::client::position_resolver::{
    Basis, LogPosition, Lookup, PositionResolver, Resolution, truncation_point,
};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Offset, TopicPartition};
use crate::model::protocol::{Answers, Drained, RequestId};
use crate::model::subscription::InitialOffset;
use crate::model::time::broker_backoff;
use crate::telemetry::events::{ErrorEvent, ErrorKind, Event, PositionCause, Source};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Due(Instant),
    Sent(RequestId),
}

struct Search {
    resolver: PositionResolver,
    /// The drain that found the offset out of range, unless this is the partition's start.
    out_of_range: Option<Drained>,
    step: Step,
    failures: u32,
}

pub(super) struct Positions {
    initial_offset: InitialOffset,
    searches: BTreeMap<TopicPartition, Search>,
}

impl Positions {
    pub(super) fn new(initial_offset: InitialOffset) -> Self {
        Self { initial_offset, searches: BTreeMap::new() }
    }

    /// Looks for a partition's start, or after a drain that was `out_of_range` for where to go on.
    pub(super) fn search(&mut self, partition: &TopicPartition, out_of_range: Option<Drained>, now: Instant) {
        let resolver = match out_of_range {
            None => PositionResolver::start(self.initial_offset, false, false),
            // Only the log's bounds are needed.
            Some(_) => PositionResolver::seek(Offset::new(0).into()),
        };
        self.searches.insert(partition.clone(), Search { resolver, out_of_range, step: Step::Due(now), failures: 0 });
    }

    pub(super) fn cancel(&mut self, partition: &TopicPartition) {
        self.searches.remove(partition);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.searches.values().filter_map(|search| if let Step::Due(at) = search.step { Some(at) } else { None }).min()
    }

    /// A request, to be sent as `id`, for all partitions whose same lookup is due.
    pub(super) fn take_due(&mut self, id: RequestId, now: Instant) -> Option<Request> {
        let is_due = |search: &Search| matches!(search.step, Step::Due(at) if at <= now);
        let lookup = self.searches.values().find(|search| is_due(search))?.resolver.lookup();
        let due = self.searches.iter_mut().filter(|(_, search)| is_due(search) && search.resolver.lookup() == lookup);
        let partitions = due.map(|(partition, search)| {
            search.step = Step::Sent(id);
            partition.clone()
        });
        Some(match lookup {
            Lookup::InLog(target) => Request::Offsets(partitions.map(|partition| (partition, target)).collect()),
            _ => Request::Committed(partitions.collect()),
        })
    }

    /// Returns the positions that an answer settles. The caller must [`cancel`](Self::cancel) their searches.
    pub(super) fn answered(
        &mut self,
        id: RequestId,
        answers: &Answers,
        source: &Source,
        now: Instant,
    ) -> Vec<(TopicPartition, Commit)> {
        let mut found = Vec::new();
        for (partition, search) in self.searches.iter_mut().filter(|(_, search)| search.step == Step::Sent(id)) {
            let report =
                |event: ErrorEvent, next: &str| source.report(event.with_partition(partition).with_consequence(next));
            let (position, cause) = match answers.of(partition).map(|answer| search.resolve(partition, answer)) {
                Ok(Resolution::Pending) => {
                    (search.step, search.failures) = (Step::Due(now), 0);
                    continue;
                }
                Ok(Resolution::At(position, Basis::Commit)) => (position, PositionCause::Commit),
                Ok(Resolution::At(position, _)) => (position, PositionCause::InitialOffset),
                Ok(Resolution::Bounds { start, end, .. }) => {
                    let drained = search.out_of_range.take().unwrap_or_default();
                    let (position, cause) = match truncation_point(drained.divergence, drained.last_epoch, end) {
                        Some(position) => (position, "the log was truncated after a leader election"),
                        None if self.initial_offset == InitialOffset::Latest => {
                            (end, "the offset to read is not in the log")
                        }
                        None => (start, "the offset to read is not in the log"),
                    };
                    report(
                        ErrorEvent::new(ErrorKind::OUT_OF_RANGE, cause),
                        &format!("reading goes on from {}", position.offset),
                    );
                    (position, PositionCause::OutOfRange)
                }
                failure => {
                    let error = failure.err().unwrap_or_else(no_offset);
                    report(ErrorEvent::new(ErrorKind::POSITION, error), "its position is asked for again");
                    search.step = Step::Due(now + broker_backoff(search.failures));
                    search.failures = search.failures.saturating_add(1);
                    continue;
                }
            };
            source.emit(Event::Positioned { partition, offset: position.offset, cause });
            found.push((partition.clone(), position.into()));
        }
        found
    }
}

impl Search {
    fn resolve(&mut self, partition: &TopicPartition, answer: Option<Commit>) -> Resolution {
        let (resolver, position) = (&mut self.resolver, answer.as_ref().map(LogPosition::from));
        let resolution = match resolver.lookup() {
            Lookup::Committed => resolver.commit_found(position.map(|position| (position, Basis::Commit))),
            _ => resolver.offset_found(position),
        };
        // A client's commit metadata is its user's, and so doesn't say which partitions are new to the group.
        match resolver.lookup() {
            Lookup::FirstPartitions => resolver.first_partitions_found(partition.partition(), i32::MAX),
            _ => resolution,
        }
    }
}

pub(super) fn no_offset() -> KafkaError {
    KafkaError::new(ErrorCode::FAILED, "the broker gave no offset")
}
