//! Topics that come, go and lose records while clients run.

use std::time::Duration;

use karafka_core::driver::{MetadataQuery, TopicDescription, TopicId, TopicMetadata};
use karafka_core::{Offset, Topic, TopicPartition};

use super::audit::Tenure;
use super::librdkafka::Instance;
use super::{Due, SimulatedCluster};
use crate::history::Fact;

impl SimulatedCluster {
    fn id_of(&self, topic: &Topic) -> TopicId {
        TopicId::new(self.deletions.get(topic).copied().unwrap_or(0) + 1)
    }

    pub(super) fn metadata(&mut self, instance: Instance, query: MetadataQuery) -> TopicMetadata {
        let describe = |topic: Topic| {
            let description = TopicDescription::new(Some(self.id_of(&topic)), self.partitions_of(&topic));
            (topic, Ok(Some(description).filter(|description| description.partitions > 0)))
        };
        let described = query.describe.into_iter().map(describe).collect();
        let client = self.clients.get_mut(&instance.client).filter(|_| query.list);
        let listed = client.map(|client| {
            let group = client.listener.machine().subscription_group();
            let matches = |at: &&TopicPartition| !group.topics().contains(at.topic()) && group.route_of(at).is_some();
            // The last of a topic's partitions is the one that counts.
            self.logs.keys().filter(matches).map(|at| (at.topic().clone(), at.partition().get() + 1)).collect()
        });
        TopicMetadata { listed, described, cluster: Some("simulated".into()) }
    }

    /// Makes each client look at the topics now, and not at its next interval.
    pub(crate) fn announce_topics(&mut self) {
        let now = self.now().instant();
        self.clients.values_mut().for_each(|client| client.listener.expire_metadata(now));
    }

    /// Has the clients do no routine upkeep for a time.
    pub(crate) fn postpone_upkeep(&mut self, time: Duration) {
        let until = self.now().instant() + time;
        self.clients.values_mut().for_each(|client| client.listener.postpone_upkeep(until));
    }

    /// Deletes a topic, and as on a real broker its commits. The groups notice after `unnoticed_for`.
    pub(crate) fn delete(&mut self, topic: &Topic, unnoticed_for: Duration) {
        for partition in (0..self.partitions_of(topic)).map(|number| TopicPartition::new(topic, number)) {
            self.logs.remove(&partition);
            self.withheld.remove(&partition);
            self.writer.truncate(&partition, Offset::new(0), self.now().wall());
            self.clients
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.doubt(id, &partition, Tenure::Deleted));
        }
        self.groups.values_mut().for_each(|group| group.expire(|partition, _| partition.topic() == topic));
        *self.deletions.entry(topic.clone()).or_default() += 1;
        self.schedule(unnoticed_for, Due::NoticeDeletion(topic.clone()));
    }

    /// A topic that is back by now causes no rebalance, unless another rebalance has missed it meanwhile.
    pub(super) fn notice_deletion(&mut self, topic: &Topic) {
        if self.partitions_of(topic) == 0 || self.groups.values().any(|group| group.leaves_out(topic)) {
            self.rebalance_all();
        }
    }

    /// Makes a deleted topic again, without a rebalance.
    pub(crate) fn create_unnoticed(&mut self, topic: &Topic, partitions: i32) {
        let id = self.id_of(topic);
        let is_unnoticed =
            self.deletions.contains_key(topic) && !self.clients.values().all(|it| it.audit.knows(topic, id));
        for partition in (0..partitions).map(|number| TopicPartition::new(topic, number)) {
            // A member that still has the old topic's id takes the new partition for part of that, and reads it twice.
            if is_unnoticed && !self.logs.contains_key(&partition) {
                self.writer.write(0, &partition, Fact::Truncated { from: 0 });
            }
            self.logs.entry(partition.clone()).or_default();
            self.grown(&partition);
        }
    }

    /// Elects a new leader, which lacks the records from `end` on. No transaction may be open.
    pub(crate) fn elect_leader(&mut self, partition: &TopicPartition, end: Offset) {
        let Some(log) = self.logs.get_mut(partition) else { return };
        let is_unclean = end < log.end;
        log.elect(end);
        if is_unclean {
            self.writer.truncate(partition, end, self.now().wall());
        }
        self.grown(partition);
    }

    /// Deletes the commits that were last stored longer ago than `retention`, as a broker does.
    /// `is_expected` says that no running member could have renewed them.
    pub(crate) fn expire_commits(&mut self, retention: Duration, is_expected: bool) {
        let now = self.writer.elapsed();
        for group in self.groups.values_mut() {
            group.expire(|partition, stored_at| {
                let expires = stored_at + retention <= now;
                match (expires, is_expected) {
                    (true, true) => self.writer.write(0, partition, Fact::CommitExpired),
                    (true, false) => self.writer.note(0, Some(partition), "its commit expires"),
                    (false, _) => {}
                }
                expires
            });
        }
    }
}
