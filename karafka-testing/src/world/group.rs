//! The simulated group coordinator.

use std::collections::BTreeMap;

use karafka_core::driver::RequestId;
use karafka_core::{Commit, ErrorCode, GroupMetadata, KafkaError, SubscriptionGroup, Topic, TopicPartition};

use super::{ClientId, Due, World};
use crate::history::Fact;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// Everybody gives everything back, and then gets a new assignment.
    Eager,
    /// Only what moves is given back, and nobody gets anything until all of that has been.
    Cooperative,
    /// Each partition moves as soon as it is free.
    Kip848,
}

#[derive(Debug, Default)]
pub(super) struct Group {
    members: BTreeMap<ClientId, SubscriptionGroup>,
    owners: BTreeMap<TopicPartition, ClientId>,
    target: BTreeMap<TopicPartition, ClientId>,
    pub(super) commits: BTreeMap<TopicPartition, Commit>,
    /// Rises with each round of assignments, and each arrival. A commit from an older one is refused.
    pub(super) generation: u64,
    unsettled: bool,
}

impl Group {
    pub(super) fn forget(&mut self, topic: &Topic) {
        self.owners.retain(|partition, _| partition.topic() != topic);
        self.target.retain(|partition, _| partition.topic() != topic);
        self.commits.retain(|partition, _| partition.topic() != topic);
    }

    pub(super) fn identify(&self, name: &str, (process, index): ClientId) -> GroupMetadata {
        GroupMetadata::new(name, format!("{process}-{index}"), self.generation as i32)
    }

    /// Whether it takes this member's offsets into a transaction.
    pub(super) fn admit(&self, member: &GroupMetadata) -> Result<(), KafkaError> {
        let mut members = self.members.keys().map(|id| self.identify(member.consumer_group(), *id));
        match members.find(|known| known.member_id() == member.member_id()) {
            None => Err(KafkaError::new(ErrorCode::UNKNOWN_MEMBER, "unknown member")),
            Some(known) if known != *member => {
                Err(KafkaError::new(ErrorCode::ILLEGAL_GENERATION, "illegal generation"))
            }
            Some(_) => Ok(()),
        }
    }
}

impl World {
    pub(super) fn join(&mut self, id: ClientId) {
        let Some(subscription) = self.clients.get(&id).map(|client| client.machine.subscription_group().clone()) else {
            return;
        };
        let group = self.groups.entry(subscription.consumer_group().to_owned()).or_default();
        group.members.insert(id, subscription.clone());
        // A client that joins again is another member, to a commit of its own that is still on its way.
        group.generation += 1;
        self.unsettle(subscription.consumer_group());
    }

    /// Says whether the client was a member.
    pub(super) fn leave(&mut self, id: ClientId) -> bool {
        let Some((name, group)) = self.groups.iter_mut().find(|(_, group)| group.members.contains_key(&id)) else {
            return false;
        };
        group.members.remove(&id);
        group.owners.retain(|_, owner| *owner != id);
        group.target.retain(|_, owner| *owner != id);
        let name = name.clone();
        self.unsettle(&name);
        true
    }

    pub(super) fn is_member(&self, id: ClientId) -> bool {
        self.groups.values().any(|group| group.members.contains_key(&id))
    }

    pub(crate) fn rebalance_all(&mut self) {
        self.groups.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.unsettle(name));
    }

    /// Gives up the stickiness of some partitions, so that they may move.
    pub(crate) fn shuffle(&mut self) {
        self.groups.values_mut().for_each(|group| group.target.retain(|_, _| self.random.bool()));
        self.rebalance_all();
    }

    pub(crate) fn is_rebalancing(&self) -> bool {
        self.clients.keys().any(|id| !self.is_member(*id))
            || self
                .groups
                .values()
                .any(|group| group.unsettled || group.members.keys().any(|id| !self.clients.contains_key(id)))
    }

    pub(crate) fn committed(&self, partition: &TopicPartition) -> Option<&Commit> {
        self.groups.values().filter_map(|group| group.commits.get(partition)).min_by_key(|commit| commit.offset())
    }

    fn unsettle(&mut self, name: &str) {
        self.last_rebalance = self.pen.elapsed();
        self.groups.entry(name.to_owned()).or_default().unsettled = true;
        let wait = self.latency();
        self.schedule(wait, Due::Rebalance(name.to_owned()));
    }

    pub(super) fn released(&mut self, id: ClientId, name: &str, partitions: &[TopicPartition]) {
        if let Some(group) = self.groups.get_mut(name) {
            group.owners.retain(|partition, owner| *owner != id || !partitions.contains(partition));
        }
        self.unsettle(name);
    }

    /// Takes the next step towards the target.
    pub(super) fn rebalance(&mut self, name: &str) {
        let Some(mut group) = self.groups.remove(name) else { return };
        if group.unsettled {
            self.last_rebalance = self.pen.elapsed();
            self.aim(&mut group);
            let mut waiting = false;
            for &id in group.members.keys() {
                let moves = |partition| self.protocol == Protocol::Eager || group.target.get(partition) != Some(&id);
                let going = group.owners.iter().filter(|(partition, owner)| **owner == id && moves(partition));
                waiting |= self.revoke(id, going.map(|(partition, _)| partition.clone()).collect());
            }
            if !waiting || self.protocol == Protocol::Kip848 {
                self.hand_out(&mut group);
            }
            group.unsettled = waiting;
        }
        self.groups.insert(name.to_owned(), group);
    }

    fn aim(&mut self, group: &mut Group) {
        group.target.retain(|partition, _| !self.withheld.contains(partition));
        for partition in self.logs.keys().filter(|partition| !self.withheld.contains(partition)) {
            let subscribers = group.members.iter().filter(|(_, routes)| routes.route_of(partition).is_some());
            if !group.target.contains_key(partition)
                && let Some((id, _)) = self.random.choice(subscribers.collect::<Vec<_>>())
            {
                group.target.insert(partition.clone(), *id);
            }
        }
    }

    fn hand_out(&mut self, group: &mut Group) {
        group.generation += 1;
        for &id in group.members.keys() {
            let free =
                group.target.iter().filter(|(partition, owner)| **owner == id && !group.owners.contains_key(partition));
            let new: Vec<_> = free.map(|(partition, _)| partition.clone()).collect();
            if self.assign(id, new.clone()) {
                group.owners.extend(new.into_iter().map(|partition| (partition, id)));
            }
        }
    }

    /// Like a real broker, it doesn't ask whether a member in good standing owns the partitions.
    pub(super) fn commit_arrives(
        &mut self,
        id: ClientId,
        generation: u64,
        request: RequestId,
        commits: Vec<(TopicPartition, Commit)>,
    ) {
        let (fails, lands_anyway) = (self.chance(self.weather.failures), self.random.bool());
        let too_large = |(_, commit): &(_, Commit)| {
            self.weather.metadata_limit.is_some_and(|limit| commit.metadata().len() > limit)
        };
        let too_large = commits.iter().any(too_large);
        if too_large {
            // The limit that follows is the route's, so its other partitions describe less too.
            self.logs.keys().for_each(|partition| self.pen.write(id.0, partition, Fact::Hindered));
        }
        let refusal = match self.groups.values_mut().find(|group| group.members.contains_key(&id)) {
            None => Some((ErrorCode::UNKNOWN_MEMBER, "unknown member")),
            Some(group) if group.generation != generation => {
                Some((ErrorCode::ILLEGAL_GENERATION, "illegal generation"))
            }
            Some(group) if fails && group.unsettled => {
                Some((ErrorCode::REBALANCE_IN_PROGRESS, "rebalance in progress"))
            }
            Some(_) if too_large => Some((ErrorCode::METADATA_TOO_LARGE, "metadata too large")),
            Some(group) => {
                for (partition, commit) in commits.iter().filter(|_| !fails || lands_anyway) {
                    self.pen.write(id.0, partition, Fact::CommitStored { offset: commit.offset().get() });
                    group.commits.insert(partition.clone(), commit.clone());
                }
                fails.then_some((ErrorCode::TIMED_OUT, "timed out"))
            }
        };
        let stored = commits.into_iter().map(|(partition, commit)| (partition, Ok(Some(commit))));
        let (answer, wait) = (
            refusal.map_or_else(|| Ok(stored.collect()), |(code, text)| Err(KafkaError::new(code, text))),
            self.latency(),
        );
        self.schedule(wait, Due::Answer(id, request, answer));
    }
}
