//! The errors that an app remembers for its operator.

use std::collections::{BTreeSet, VecDeque};
use std::time::SystemTime;

use litemap::LiteMap;
use parking_lot::Mutex;
use serde::Serialize;

#[cfg(feature = "fleet")]
use crate::fleet::report::DeadLetterReport;
use crate::model::message::{Offset, Partition, TopicPartition};
use crate::telemetry::events::{ErrorEvent, ErrorKind, Event, Observe, Source};
use crate::telemetry::status::unix_seconds;

/// The limit is per kind, so that a flood of one kind doesn't push out the error that explains it.
const KEPT_OF_EACH_KIND: usize = 25;
#[cfg(feature = "fleet")]
const DEAD_LETTERS_KEPT: usize = 10;
const LONGEST_TEXT: usize = 1000;

/// An error and its repeats: those of the same kind and text, in the same group and topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RecentError {
    /// The component that reported the error.
    pub kind: ErrorKind,
    /// The consumer group. The producer's errors have none.
    pub consumer_group: Option<String>,
    /// The topic and the partition of the latest repeat, if it concerns one.
    #[serde(flatten)]
    pub partition: Option<TopicPartition>,
    /// The offset of the latest repeat, if it concerns one.
    pub offset: Option<Offset>,
    /// The first 1,000 characters of the error.
    pub error: String,
    /// What followed the latest repeat, or what to do.
    pub consequence: Option<String>,
    /// How often it has happened.
    pub count: u64,
    /// In how many partitions.
    pub partitions: usize,
    /// When it first happened. It is serialised as seconds since 1970.
    #[serde(serialize_with = "unix_seconds")]
    pub first_seen: SystemTime,
    /// When it last happened, in the same format.
    #[serde(serialize_with = "unix_seconds")]
    pub last_seen: SystemTime,
}

impl RecentError {
    /// Keeps only text, since the event and its cause may hold messages.
    fn new(event: &ErrorEvent, consumer_group: Option<&str>, now: SystemTime) -> Self {
        let capped = |text: &str| text.chars().take(LONGEST_TEXT).collect();
        Self {
            kind: event.kind(),
            consumer_group: consumer_group.map(str::to_owned),
            partition: event.partition().cloned(),
            offset: event.offset(),
            error: capped(&event.cause().to_string()),
            consequence: event.consequence().map(capped),
            count: 1,
            partitions: 0,
            first_seen: now,
            last_seen: now,
        }
    }

    /// Ignores the partition's number, or one outage's error on every partition would fill the ring.
    fn repeats(&self, other: &Self) -> bool {
        let [topic, other_topic] = [self, other].map(|error| error.partition.as_ref().map(TopicPartition::topic));
        (topic, &self.consumer_group, &self.error) == (other_topic, &other.consumer_group, &other.error)
    }
}

/// Errors, newest first, each with the partitions that have had it.
type Ring = VecDeque<(RecentError, BTreeSet<Partition>)>;

#[derive(Default)]
pub(super) struct RecentErrors {
    errors: Mutex<LiteMap<ErrorKind, Ring>>,
    /// Newest first. They are kept apart, since retries would push them out within seconds.
    #[cfg(feature = "fleet")]
    dead_letters: Mutex<VecDeque<DeadLetterReport>>,
}

impl RecentErrors {
    fn add(&self, mut error: RecentError) {
        let (mut kinds, mut partitions) = (self.errors.lock(), BTreeSet::new());
        let ring = kinds.entry(error.kind).or_default();
        let place = ring.iter().position(|(earlier, _)| error.repeats(earlier));
        if let Some((earlier, earlier_partitions)) = place.and_then(|place| ring.remove(place)) {
            (error.count, error.first_seen, partitions) = (earlier.count + 1, earlier.first_seen, earlier_partitions);
        }
        partitions.extend(error.partition.as_ref().map(TopicPartition::partition));
        error.partitions = partitions.len();
        ring.truncate(KEPT_OF_EACH_KIND - 1);
        ring.push_front((error, partitions));
    }

    /// Rewrites what follows from the errors of a message that has been given up on. Returns the last of them.
    fn conclude(
        &self,
        group: Option<&str>,
        partition: &TopicPartition,
        offset: Offset,
        outcome: &str,
    ) -> Option<String> {
        let (mut kinds, mut last) = (self.errors.lock(), None);
        for (error, _) in kinds.iter_mut().flat_map(|(_, ring)| ring) {
            if (error.consumer_group.as_deref(), error.partition.as_ref(), error.offset)
                == (group, Some(partition), Some(offset))
            {
                error.consequence = Some(outcome.to_owned());
                last = last.max(Some((error.last_seen, error.error.clone())));
            }
        }
        last.map(|(_, error)| error)
    }

    #[cfg(feature = "fleet")]
    pub(super) fn dead_letters(&self) -> Vec<DeadLetterReport> {
        self.dead_letters.lock().iter().cloned().collect()
    }

    pub(super) fn list(&self) -> Vec<RecentError> {
        let mut errors: Vec<_> = self.errors.lock().values().flatten().map(|(error, _)| error.clone()).collect();
        errors.sort_by_key(|error| std::cmp::Reverse(error.last_seen));
        errors
    }
}

impl Observe for RecentErrors {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        let group = || source.subscription_group().map(|group| group.consumer_group());
        match *event {
            Event::Error(error) => self.add(RecentError::new(error, group(), SystemTime::now())),
            Event::Skipped { partition, offset, filtered: false } => {
                self.conclude(group(), partition, offset, "it was skipped");
            }
            Event::DeadLettered { partition, offset, topic } => {
                let _error = self.conclude(group(), partition, offset, &format!("it went to {topic}"));
                #[cfg(feature = "fleet")]
                {
                    let mut letters = self.dead_letters.lock();
                    letters.truncate(DEAD_LETTERS_KEPT - 1);
                    letters.push_front(DeadLetterReport {
                        time: SystemTime::now().into(),
                        consumer_group: group().unwrap_or_default().to_owned(),
                        partition: partition.clone(),
                        offset,
                        dead_letter_queue: topic.clone(),
                        error: _error,
                    });
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;

    fn second(number: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(number)
    }

    fn failed(partition: i32, offset: i64, text: &str) -> ErrorEvent {
        let event = ErrorEvent::new(ErrorKind::HANDLER, text.to_owned());
        event.with_partition(&TopicPartition::new("orders", partition)).with_offset(offset.into())
    }

    #[test]
    fn repeats_are_folded_and_move_to_the_front() {
        let recent = RecentErrors::default();
        let events = [
            failed(1, 9, "away"),
            failed(1, 5, "poison"),
            failed(0, 5, "away"),
            failed(0, 6, "away").with_consequence("attempt 2"),
        ];
        (1..).zip(events).for_each(|(at, event)| recent.add(RecentError::new(&event, Some("shop"), second(at))));
        let [folded, other] = &recent.list()[..] else { panic!("{:?}", recent.list()) };
        assert_eq!(
            (folded.count, folded.partitions, folded.first_seen, folded.last_seen),
            (3, 2, second(1), second(4))
        );
        assert_eq!((folded.offset, folded.consequence.as_deref()), (Some(6.into()), Some("attempt 2")));
        assert_eq!((other.count, other.partitions, other.last_seen), (1, 1, second(2)));
    }

    #[test]
    fn a_flood_is_bounded_and_leaves_other_kinds_alone() {
        let recent = RecentErrors::default();
        recent.add(RecentError::new(&ErrorEvent::new(ErrorKind::CLIENT, "é".repeat(5000)), None, second(0)));
        (1..=1000).for_each(|at| recent.add(RecentError::new(&failed(0, 0, &at.to_string()), None, second(at))));
        let errors = recent.list();
        assert_eq!((errors.len(), errors[0].error.as_str()), (KEPT_OF_EACH_KIND + 1, "1000"));
        assert_eq!(errors[KEPT_OF_EACH_KIND].error, "é".repeat(LONGEST_TEXT));
    }

    #[test]
    fn what_an_error_holds_is_let_go() {
        #[derive(Debug, thiserror::Error)]
        #[error("it holds {0:?}")]
        struct Holder(Arc<()>);

        let (recent, held) = (RecentErrors::default(), Arc::new(()));
        let event = ErrorEvent::new(ErrorKind::HANDLER, Holder(Arc::clone(&held)));
        recent.observe(&Event::Error(&event), &Source::detached(|_| {}));
        drop(event);
        assert_eq!((recent.list().len(), Arc::strong_count(&held)), (1, 1));
    }
}
