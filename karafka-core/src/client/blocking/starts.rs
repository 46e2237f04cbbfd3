//! Finds where the partitions of a [`Client`](super::Client) on its own begin.
//!
//! librdkafka could look that up, but it then starts a partition on its own thread, and drops the
//! start for good if a pause or a resume of ours overtakes it.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::client::{ClientCore, Librdkafka, Request};
use crate::error::{ErrorCode, KafkaError};
use crate::events::{ErrorEvent, ErrorKind, Event, PositionCause, Source};
use crate::message::{Commit, LeaderEpoch, SeekTarget, TopicPartition};
use crate::protocol::{Answers, Divergence, RequestId};
use crate::subscription::InitialOffset;
use crate::time::broker_backoff;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Due(Instant),
    Asked(u64),
}

struct Search {
    /// For [`PositionCause::Commit`] the group is asked, and otherwise the partition's leader.
    cause: PositionCause,
    /// Set while it is asked whether an election explains a log that has diverged.
    truncation: Option<Truncation>,
    step: Step,
    failures: u32,
}

impl Search {
    fn new(cause: PositionCause, now: Instant) -> Self {
        Self { cause, truncation: None, step: Step::Due(now), failures: 0 }
    }
}

struct Truncation {
    /// Where the log diverges.
    at: Commit,
    /// The epoch under which it was read.
    read_in: Option<LeaderEpoch>,
}

pub(super) struct Starts {
    initial: SeekTarget,
    searches: BTreeMap<TopicPartition, Search>,
}

impl Starts {
    pub(super) fn new(initial: InitialOffset) -> Self {
        let initial = if initial == InitialOffset::Latest { SeekTarget::End } else { SeekTarget::Start };
        Self { initial, searches: BTreeMap::new() }
    }

    pub(super) fn begin(&mut self, partition: &TopicPartition, now: Instant) {
        self.searches.insert(partition.clone(), Search::new(PositionCause::Commit, now));
    }

    /// For a partition whose position the log doesn't have.
    pub(super) fn recover(
        &mut self,
        partition: &TopicPartition,
        divergence: Option<Divergence>,
        read_in: Option<LeaderEpoch>,
        now: Instant,
    ) {
        let truncation = match divergence {
            Some(Divergence::At { offset, epoch }) => {
                Some(Truncation { at: Commit::new(offset).with_leader_epoch(Some(epoch)), read_in })
            }
            _ => None,
        };
        self.searches.insert(partition.clone(), Search { truncation, ..Search::new(PositionCause::OutOfRange, now) });
    }

    pub(super) fn cancel(&mut self, partition: &TopicPartition) {
        self.searches.remove(partition);
    }

    /// Sends the questions that are due, numbered on from `requests`. Returns when the next one is.
    pub(super) fn ask(&mut self, client: &mut ClientCore<Librdkafka>, requests: &mut u64, now: Instant) {
        let mut take_due = |of_group: bool| {
            let is_due = |search: &Search| {
                matches!(search.step, Step::Due(at) if at <= now) && (search.cause == PositionCause::Commit) == of_group
            };
            let mut due = Vec::new();
            for (partition, search) in self.searches.iter_mut().filter(|(_, search)| is_due(search)) {
                *requests += u64::from(due.is_empty());
                search.step = Step::Asked(*requests);
                due.push(partition.clone());
            }
            (!due.is_empty()).then_some((*requests, due))
        };
        if let Some((request, partitions)) = take_due(true) {
            client.send(RequestId(request), Request::Committed(partitions), now);
        }
        if let Some((request, partitions)) = take_due(false) {
            let target = |search: &Search| if search.truncation.is_some() { SeekTarget::End } else { self.initial };
            let targets: Vec<_> = partitions
                .into_iter()
                .map(|partition| (partition.clone(), target(&self.searches[&partition])))
                .collect();
            client.send(RequestId(request), Request::Offsets(targets), now);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.searches.values().filter_map(|search| if let Step::Due(at) = search.step { Some(at) } else { None }).min()
    }

    /// Returns the starts that an answer gives, if it is to one of these questions.
    pub(super) fn answered(
        &mut self,
        request: u64,
        answers: &Answers,
        source: &Source,
        now: Instant,
    ) -> Vec<(TopicPartition, Commit)> {
        let mut found = Vec::new();
        for (partition, search) in self.searches.iter_mut().filter(|(_, search)| search.step == Step::Asked(request)) {
            let report =
                |event: ErrorEvent, next: &str| source.report(event.with_partition(partition).with_consequence(next));
            match answers.of(partition) {
                Ok(Some(answer)) => {
                    let (position, cause) = match search.truncation.take() {
                        None => (answer, "the offset to read is not in the log"),
                        Some(Truncation { at, read_in }) if answer.leader_epoch() > read_in => {
                            (at, "the log was truncated after a leader election")
                        }
                        // Without an election, it is another topic of the same name.
                        Some(_) => {
                            *search = Search::new(PositionCause::OutOfRange, now);
                            continue;
                        }
                    };
                    let offset = position.offset();
                    if search.cause == PositionCause::OutOfRange {
                        report(
                            ErrorEvent::new(ErrorKind::OUT_OF_RANGE, cause),
                            &format!("reading goes on from {offset}"),
                        );
                    }
                    source.emit(Event::Positioned { partition, offset, cause: search.cause });
                    found.push((partition.clone(), position));
                }
                Ok(None) if search.cause == PositionCause::Commit => {
                    *search = Search::new(PositionCause::InitialOffset, now);
                }
                miss => {
                    let error =
                        miss.err().unwrap_or_else(|| KafkaError::new(ErrorCode::FAILED, "the broker gave no offset"));
                    report(ErrorEvent::new(ErrorKind::POSITION, error), "its position is asked for again");
                    search.step = Step::Due(now + broker_backoff(search.failures));
                    search.failures = search.failures.saturating_add(1);
                }
            }
        }
        found.iter().for_each(|(partition, _)| self.cancel(partition));
        found
    }
}
