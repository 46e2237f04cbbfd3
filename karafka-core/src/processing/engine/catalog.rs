//! What the cluster has said of the topics that the routes read.

use std::collections::BTreeMap;

use litemap::LiteMap;

use crate::model::commit_metadata::Origin;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Topic, TopicPartition};
use crate::model::protocol::TopicDescription;

#[derive(Default)]
struct Known {
    description: Option<TopicDescription>,
    /// Why the topic can't be read now: it doesn't exist, or the brokers refuse to describe it.
    problem: Option<KafkaError>,
    /// The topic's partition count when this process first asked. Any further partition is new.
    seen_at_start: i32,
    /// The partition count when the group first read the topic, once that has been looked up.
    first_partitions: Option<i32>,
}

#[derive(Default)]
pub(crate) struct Catalog {
    cluster: Option<String>,
    topics: LiteMap<Topic, Known>,
    /// The topics that patterns match have been listed, so one that isn't known yet is new.
    listed: bool,
}

/// What a description changes.
pub(crate) enum Change {
    /// The topic's id is known for the first time, though the topic was described before.
    Identified,
    Deleted,
    Refused(KafkaError),
}

impl Catalog {
    pub(super) fn set_cluster(&mut self, id: Option<String>) {
        self.cluster = id.or(self.cluster.take());
    }

    /// `is_named` says that a route names the topic, so that it is a problem if it doesn't exist.
    pub(super) fn describe(
        &mut self,
        topic: &Topic,
        answer: Result<Option<TopicDescription>, KafkaError>,
        is_named: bool,
    ) -> Option<Change> {
        let count = answer.clone().ok().flatten().map_or(0, |description| description.partitions);
        let seen_at_start = if self.listed && !is_named { 0 } else { count };
        let known = self.topics.entry(topic.clone()).or_insert_with(|| Known { seen_at_start, ..Known::default() });
        match answer {
            Ok(Some(description)) => {
                if known.description.is_some_and(|old| old.is_other_than(description)) {
                    *known = Known::default();
                } else if known.description.is_none() && known.problem.as_ref().is_some_and(is_refusal) {
                    // The topic was hidden by ACLs, so its partitions may not be new.
                    known.seen_at_start = known.seen_at_start.max(description.partitions);
                }
                known.problem = None;
                let lacked_id = known.description.replace(description).is_some_and(|old| old.id.is_none());
                (lacked_id && description.id.is_some()).then_some(Change::Identified)
            }
            Ok(None) => {
                let missing = KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "it does not exist");
                let old = std::mem::replace(known, Known { problem: is_named.then_some(missing), ..Known::default() });
                old.description.map(|_| Change::Deleted)
            }
            Err(error) => {
                let is_new = known.problem.replace(error.clone()).is_none_or(|old| old.code() != error.code());
                is_new.then_some(Change::Refused(error))
            }
        }
    }

    /// Takes in the topics that patterns match, and forgets the others unless `is_named`.
    pub(super) fn list(&mut self, found: &BTreeMap<Topic, i32>, is_named: impl Fn(&Topic) -> bool) {
        if !std::mem::replace(&mut self.listed, true) {
            for (topic, count) in found {
                self.topics.entry(topic.clone()).or_insert_with(|| Known { seen_at_start: *count, ..Known::default() });
            }
        }
        self.topics.retain(|topic, known| known.problem.is_some() || found.contains_key(topic) || is_named(topic));
    }

    /// The cluster and topic ids that go into the topic's commits.
    pub(super) fn origin(&self, topic: &Topic) -> Result<Origin, KafkaError> {
        let silence = || KafkaError::new(ErrorCode::TIMED_OUT, "no broker has answered yet");
        match self.topics.get(topic) {
            Some(Known { description: Some(description), problem: None, .. }) => {
                Ok(Origin::new(self.cluster.as_deref(), description.id))
            }
            known => Err(known.and_then(|known| known.problem.clone()).unwrap_or_else(silence)),
        }
        .map_err(|error| error.during(format_args!("cannot describe topic {topic}")))
    }

    pub(super) fn partitions(&self, topic: &Topic) -> impl Iterator<Item = TopicPartition> {
        let count = self.topics.get(topic).and_then(|known| known.description).map_or(0, |it| it.partitions);
        (0..count).map(move |number| TopicPartition::new(topic, number))
    }

    pub(super) fn partition_counts(&self) -> impl Iterator<Item = (&Topic, i32)> {
        self.topics.iter().filter_map(|(topic, known)| Some((topic, known.description?.partitions)))
    }

    /// How many partitions the topic had when the group first read it, if it is known whether this
    /// partition is among them. One that appeared while this process ran is not.
    pub(super) fn first_partitions(&self, partition: &TopicPartition) -> Option<i32> {
        let Some(known) = self.topics.get(partition.topic()) else { return Some(0) };
        let is_new = partition.partition().get() >= known.seen_at_start;
        known.first_partitions.map(|count| count.min(known.seen_at_start)).or(is_new.then_some(0))
    }

    /// `stored` is what the group's commits for the topic say, or `None` if it has none.
    pub(super) fn set_first_partitions(&mut self, topic: &Topic, stored: Option<i32>) {
        if let Some(known) = self.topics.get_mut(topic) {
            known.first_partitions.get_or_insert(stored.unwrap_or(known.seen_at_start));
        }
    }

    /// Why whole topics can't be read. Topics that don't exist are included only if `missing_too`.
    pub(super) fn problems(&self, missing_too: bool) -> impl Iterator<Item = String> {
        self.topics.iter().filter_map(move |(topic, known)| {
            let problem = known.problem.as_ref().filter(|problem| missing_too || is_refusal(problem))?;
            Some(format!("cannot read topic {topic}: {problem}"))
        })
    }
}

fn is_refusal(error: &KafkaError) -> bool {
    !error.code().means_no_such_topic()
}
