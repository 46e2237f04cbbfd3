//! Reacts to topics that are created, deleted or recreated.

use std::collections::BTreeMap;

use super::catalog::Change;
use super::partition::handover::Departure;
use super::processor::Loss;
use super::{Engine, reserve};
use crate::model::commit_metadata;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Topic, TopicPartition};
use crate::model::protocol::{Answers, Descriptions};
use crate::model::statistics::Statistics;
use crate::model::subscription::FixedPartitions;
use crate::telemetry::events::{ErrorEvent, ErrorKind};

impl Engine {
    pub(super) fn topics_found(&mut self, found: &BTreeMap<Topic, i32>) {
        let (group, membership) = (&self.services.group, &mut self.membership);
        if group.discovery_interval().is_none() {
            return;
        }
        self.env.catalog.list(found, |topic| group.topics().contains(topic));
        membership.disconnection = None;
        // With nothing to subscribe to, there is no group to wait for.
        membership.joined |= group.is_direct() || (group.topics().is_empty() && found.is_empty());
        let lacking: Vec<_> = group.fixed().filter_map(|(topic, fixed)| lack(topic, fixed, found.get(topic))).collect();
        for problem in lacking.iter().filter(|problem| !membership.lacking.contains(problem)) {
            let cause = KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, problem);
            let error = ErrorEvent::new(ErrorKind::CLIENT, cause);
            self.env.source.report(error.with_consequence("the app is not ready until it is there"));
        }
        membership.lacking = lacking;
    }

    pub(super) fn described(&mut self, cluster: Option<String>, topics: Descriptions) {
        self.env.catalog.set_cluster(cluster);
        for (topic, answer) in topics {
            let group = &self.services.group;
            let is_named = group.topics().contains(&topic);
            let error = match self.env.catalog.describe(&topic, answer, is_named) {
                Some(Change::Deleted) if is_named && !group.is_direct() => {
                    KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, format!("topic {topic} is deleted"))
                        .advise("it is read again once it is recreated")
                }
                Some(Change::Refused(error)) => error.during(format_args!("cannot describe topic {topic}")),
                Some(Change::Identified) => {
                    self.check_origins(&topic);
                    continue;
                }
                _ => continue,
            };
            self.env.source.report(ErrorEvent::new(ErrorKind::CLIENT, error));
        }
    }

    /// Checks the commits of partitions that started before their topic's id was known.
    fn check_origins(&mut self, topic: &Topic) {
        let Ok(origin) = self.env.catalog.origin(topic) else { return };
        let of_topic = self.partitions.values_mut().map(|entry| &mut entry.processor);
        let of_topic = of_topic.filter(|processor| processor.partition().topic() == topic);
        let outdated =
            of_topic.filter_map(|processor| (!processor.confirm_origin(origin)).then(|| processor.partition().clone()));
        let outdated = outdated.collect();
        self.recreated(outdated);
    }

    /// Reads from the group's commits how many partitions the topic had at first. A commit that doesn't say counts
    /// as zero, so that a partition without a commit starts at its beginning and loses nothing.
    pub(super) fn first_partitions_found(&mut self, topic: &Topic, answers: &Answers) -> Result<(), KafkaError> {
        let (mut stored, origin) = (None, self.env.catalog.origin(topic)?);
        for (partition, commit) in answers.all()? {
            let noted = |commit| {
                let notes = commit_metadata::decode(partition, commit).ok()?.notes;
                notes.first_partitions.filter(|_| !notes.origin.is_other_topic(origin))
            };
            let commit = commit.as_ref().map_err(Clone::clone)?;
            stored = stored.max(commit.as_ref().map(|commit| noted(commit).unwrap_or(0)));
        }
        self.env.catalog.set_first_partitions(topic, stored);
        Ok(())
    }

    /// A deleted partition can't be committed, so it is dropped like a lost one.
    pub(super) fn deleted(&mut self, mut partitions: Vec<TopicPartition>) {
        self.services.insights.forget(self.services.group.consumer_group(), &partitions);
        partitions.retain(|partition| self.names.contains_key(partition));
        self.take_away(partitions, Loss::Topic);
    }

    pub(super) fn recreated(&mut self, mut partitions: Vec<TopicPartition>) {
        partitions.retain(|partition| self.names.contains_key(partition));
        if partitions.is_empty() {
            return;
        }
        self.deleted(partitions.clone());
        // A partition that is being revoked restarts too, so that its final commit replaces the old topic's offset.
        self.pause_and_assign(partitions.clone());
        let for_commit = reserve(self.revoke_limit());
        for partition in &partitions {
            let within = self.time_to_release(partition).map(|left| left.min(for_commit));
            if let Some(id) = self.names.get(partition) {
                self.with(*id, |processor, env| {
                    processor.start_at_zero(env);
                    if within.is_some() {
                        processor.leave(Departure::Revoked, within, env);
                    }
                });
            }
        }
    }

    /// Publishes in one batch, since each change copies the tracker's entries.
    pub(super) fn publish_first_insights(&mut self) {
        if !self.env.first_insights.is_empty() {
            let statistics = Statistics::new("", std::mem::take(&mut self.env.first_insights));
            self.services.insights.add(self.services.group.consumer_group(), &statistics, self.env.instant());
        }
    }
}

/// Describes what is missing of a manually assigned topic. `count` is its number of partitions, if it exists.
fn lack(topic: &Topic, fixed: &FixedPartitions, count: Option<&i32>) -> Option<String> {
    let Some(&count) = count else { return Some(format!("cannot assign topic {topic}: it was not found")) };
    let absent = fixed.0.iter().flatten().copied().find(|partition| partition.get() >= count)?;
    Some(format!("cannot assign partition {absent} of {topic}: the topic's partitions are 0 to {}", count - 1))
}
