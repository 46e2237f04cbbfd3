//! The simulated group coordinator: members, assignments and commits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use karafka_core::driver::{BackendEvent, GroupProtocol, RequestId};
use karafka_core::{Commit, ErrorCode, GroupMetadata, KafkaError, Topic, TopicPartition};

use super::audit::Tenure;
use super::client::timed_out;
use super::librdkafka::{Instance, Joined};
use super::{ClientId, Due, SimulatedCluster};
use crate::history::{Fact, Guarantee};

#[derive(Debug)]
struct Member {
    instance: Instance,
    member_id: String,
    /// A commit from any other generation is refused.
    generation: i32,
    subscription: Vec<Topic>,
}

/// Members go by the number of their join.
#[derive(Debug, Default)]
pub(super) struct Group {
    members: BTreeMap<u64, Member>,
    owners: BTreeMap<TopicPartition, u64>,
    target: BTreeMap<TopicPartition, u64>,
    /// Each with the time at which it was stored.
    commits: BTreeMap<TopicPartition, (Commit, Duration)>,
    generation: i32,
    unsettled: bool,
}

/// A commit on its way to the coordinator.
pub(super) struct CommitRequest {
    instance: Instance,
    id: RequestId,
    group: String,
    joined: Option<Joined>,
    commits: Vec<(TopicPartition, Commit)>,
    /// One of its partitions that another member has had since the sender got it.
    superseded: Option<TopicPartition>,
}

impl Group {
    pub(super) fn commit(&self, partition: &TopicPartition) -> Option<&Commit> {
        self.commits.get(partition).map(|(commit, _)| commit)
    }

    pub(super) fn store(&mut self, partition: TopicPartition, commit: Commit, now: Duration) {
        self.commits.insert(partition, (commit, now));
    }

    /// Deletes the commits that `expires` picks, given when they were stored.
    pub(super) fn expire(&mut self, mut expires: impl FnMut(&TopicPartition, Duration) -> bool) {
        self.commits.retain(|partition, (_, at)| !expires(partition, *at));
    }

    /// Whether it takes this member's offsets into a transaction.
    pub(super) fn admit(&self, member: &GroupMetadata) -> Result<(), KafkaError> {
        let known = self.members.values().find(|known| known.member_id == member.member_id());
        check_generation(known, member.generation())
    }

    /// Whether it has members, and means none of them to have the topic.
    pub(super) fn leaves_out(&self, topic: &Topic) -> bool {
        !self.members.is_empty() && self.target.keys().all(|partition| partition.topic() != topic)
    }

    fn next_generation(&mut self, number: u64) -> i32 {
        self.generation += 1;
        self.members.entry(number).and_modify(|member| member.generation = self.generation);
        self.generation
    }
}

fn check_generation(member: Option<&Member>, generation: i32) -> Result<(), KafkaError> {
    match member {
        None => Err(KafkaError::new(ErrorCode::UNKNOWN_MEMBER, "unknown member")),
        Some(member) if member.generation != generation => {
            Err(KafkaError::new(ErrorCode::ILLEGAL_GENERATION, "illegal generation"))
        }
        Some(_) => Ok(()),
    }
}

impl SimulatedCluster {
    /// A consumer and its coordinator tell each other what has changed.
    pub(super) fn heartbeat(&mut self, instance: Instance) {
        let (now, settings) = (self.writer.elapsed(), self.settings);
        let Some(client) = self.client_of(instance) else { return };
        if let Some(wait) = client.link.silent_until.checked_sub(now).filter(|wait| !wait.is_zero()) {
            return self.schedule(wait, Due::Heartbeat(instance));
        }
        let Some(client) = self.clients.get_mut(&instance.client) else { return };
        let consumer = &mut client.listener.backend().member;
        let name = consumer.group().to_owned();
        let group = self.groups.entry(name.clone()).or_default();
        let released = consumer.take_released();
        if let Some(Joined { number, .. }) = consumer.take_leave() {
            self.remove_member(&name, number);
            return self.heartbeat(instance);
        }
        match consumer.joined().map(|joined| (joined.number, group.members.get_mut(&joined.number))) {
            Some((_, None)) => {
                consumer.on_evicted(group.unsettled);
                self.last_rebalance = now;
            }
            Some((number, Some(member))) => {
                let has_changed = !released.is_empty() || member.subscription != consumer.subscription();
                member.subscription = consumer.subscription().to_vec();
                group.owners.retain(|partition, owner| *owner != number || !released.contains(partition));
                if !released.is_empty() && settings.protocol == GroupProtocol::Consumer {
                    consumer.on_generation(group.next_generation(number));
                }
                if has_changed || group.unsettled {
                    self.unsettle(&name);
                }
            }
            None if consumer.wants_to_join() => {
                self.joins += 1;
                let joined = Joined { number: self.joins, generation: group.next_generation(self.joins) };
                let (member_id, subscription) =
                    (joined.member_id(settings.protocol, instance), consumer.subscription().to_vec());
                consumer.on_joined(joined);
                client.audit.on_joined();
                // A static member takes over from the one that had its instance id. A consumer that has
                // timed its own session out may still be listed too.
                let is_former = |member: &Member| {
                    member.instance == instance || (settings.is_static && member.instance.client == instance.client)
                };
                let former = group.members.iter().find(|(_, member)| is_former(member)).map(|(number, _)| *number);
                group
                    .members
                    .insert(joined.number, Member { instance, member_id, generation: joined.generation, subscription });
                former.into_iter().for_each(|number| self.remove_member(&name, number));
                self.unsettle(&name);
            }
            None => {}
        }
    }

    fn remove_member(&mut self, name: &str, number: u64) {
        let Some(group) = self.groups.get_mut(name) else { return };
        let Some(Member { instance, .. }) = group.members.remove(&number) else { return };
        group.owners.retain(|_, owner| *owner != number);
        group.target.retain(|_, owner| *owner != number);
        let held = self.client_of(instance).map(|client| Vec::from_iter(client.audit.partitions().cloned()));
        held.iter().flatten().for_each(|partition| self.doubt(instance.client, partition, Tenure::Ended));
        self.unsettle(name);
    }

    /// The coordinator drops a consumer. Returns whether it was a member.
    pub(super) fn drop_member(&mut self, instance: Instance) -> bool {
        let found = self.groups.iter().find_map(|(name, group)| {
            group
                .members
                .iter()
                .find(|(_, member)| member.instance == instance)
                .map(|(number, _)| (name.clone(), *number))
        });
        found.map(|(name, number)| self.remove_member(&name, number)).is_some()
    }

    /// A consumer is gone. If it hasn't left its group, it is dropped when its session ends.
    pub(super) fn fall_silent(&mut self, instance: Instance) {
        if self.groups.values().flat_map(|group| group.members.values()).any(|member| member.instance == instance) {
            self.schedule(self.settings.session_timeout, Due::Evict(instance));
        }
    }

    /// How the coordinator sees a client's claim to a partition.
    pub(super) fn standing_of(&mut self, id: ClientId, partition: &TopicPartition) -> Tenure {
        let Some(consumer) = self.clients.get_mut(&id).map(|client| &client.backend().member) else {
            return Tenure::Ended;
        };
        let (group, ours) = (self.groups.get(consumer.group()), consumer.joined().map(|joined| joined.number));
        match group.and_then(|group| group.owners.get(partition)) {
            _ if !self.logs.contains_key(partition) => Tenure::Deleted,
            // Its partitions are assigned directly.
            _ if group.is_none_or(|group| group.generation == 0) => Tenure::Valid,
            Some(owner) if Some(*owner) == ours => Tenure::Valid,
            Some(_) => Tenure::Superseded,
            None => Tenure::Ended,
        }
    }

    pub(crate) fn rebalance_all(&mut self) {
        self.groups.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.unsettle(name));
    }

    /// Gives up the stickiness of some partitions, so that they may move.
    pub(crate) fn shuffle(&mut self) {
        self.groups.values_mut().for_each(|group| group.target.retain(|_, _| self.random.bool()));
        self.rebalance_all();
    }

    /// A topic has changed, so classic members that are giving up partitions rejoin without waiting for that.
    pub(crate) fn rejoin_early(&mut self) {
        let now = self.writer.elapsed();
        for id in self.clients.keys().copied().collect::<Vec<_>>() {
            let Some(client) = self.clients.get_mut(&id).filter(|client| client.link.silent_until <= now) else {
                continue;
            };
            let consumer = &mut client.listener.backend().member;
            let Some((joined, group)) = consumer.joined().zip(self.groups.get_mut(consumer.group())) else { continue };
            let Some(going) = group.members.contains_key(&joined.number).then(|| consumer.rejoin_early()).flatten()
            else {
                continue;
            };
            group.owners.retain(|partition, owner| *owner != joined.number || !going.contains(partition));
            client.audit.on_dropped_out();
            self.writer.note(id.0, None, "rejoins before its revocation is answered");
            going.iter().for_each(|partition| self.doubt(id, partition, Tenure::Ended));
        }
        self.rebalance_all();
    }

    pub(crate) fn is_rebalancing(&mut self) -> bool {
        let listed: BTreeSet<_> = self.groups.values().flat_map(|group| group.members.keys().copied()).collect();
        let consumers = self.clients.values_mut().map(|client| &client.backend().member);
        let subscribed =
            consumers.filter(|consumer| consumer.joined().is_some() || !consumer.subscription().is_empty());
        let ready: Option<BTreeSet<_>> =
            subscribed.map(|consumer| Some(consumer.joined().filter(|_| consumer.is_ready())?.number)).collect();
        ready != Some(listed) || self.groups.values().any(|group| group.unsettled)
    }

    pub(super) fn is_group_unsettled(&self, name: &str) -> bool {
        self.groups.get(name).is_some_and(|group| group.unsettled)
    }

    pub(crate) fn committed(&self, partition: &TopicPartition) -> Option<&Commit> {
        self.groups.values().filter_map(|group| group.commit(partition)).min_by_key(|commit| commit.offset())
    }

    fn unsettle(&mut self, name: &str) {
        self.last_rebalance = self.writer.elapsed();
        self.groups.entry(name.to_owned()).or_default().unsettled = true;
        let wait = self.latency();
        self.schedule(wait, Due::Rebalance(name.to_owned()));
    }

    /// Takes the next step towards the target.
    pub(super) fn rebalance(&mut self, name: &str) {
        let Some(mut group) = self.groups.remove(name) else { return };
        if group.unsettled {
            self.last_rebalance = self.writer.elapsed();
            self.aim(&mut group);
            let numbers: Vec<_> = group.members.keys().copied().collect();
            let ready: Vec<_> = numbers.iter().copied().filter(|number| self.prepare(&mut group, *number)).collect();
            group.unsettled = ready.len() < numbers.len();
            if !group.unsettled || self.settings.protocol == GroupProtocol::Consumer {
                ready.into_iter().for_each(|number| self.hand_out(&mut group, number));
            }
        }
        self.groups.insert(name.to_owned(), group);
    }

    fn aim(&mut self, group: &mut Group) {
        let is_subscribed =
            |member: &Member, partition: &TopicPartition| member.subscription.contains(partition.topic());
        group.target.retain(|partition, number| {
            self.logs.contains_key(partition)
                && !self.withheld.contains(partition)
                && is_subscribed(&group.members[number], partition)
        });
        for partition in self.logs.keys().filter(|partition| !self.withheld.contains(partition)) {
            let subscribers = group.members.iter().filter(|(_, member)| is_subscribed(member, partition));
            if !group.target.contains_key(partition)
                && let Some((number, _)) = self.random.choice(subscribers.collect::<Vec<_>>())
            {
                group.target.insert(partition.clone(), *number);
            }
        }
    }

    /// Revokes what a member must give up. Returns whether it is ready for its assignment.
    fn prepare(&mut self, group: &mut Group, number: u64) -> bool {
        let (now, instance, protocol) =
            (self.writer.elapsed(), group.members[&number].instance, self.settings.protocol);
        let client = self.clients.get_mut(&instance.client).filter(|client| client.link.silent_until <= now);
        let Some(client) = client else { return false };
        let consumer = &mut client.listener.backend().member;
        if consumer.joined().is_none_or(|joined| joined.number != number) || !consumer.is_ready() {
            return consumer.joined().is_some_and(|joined| joined.number == number) && consumer.has_rejoined_early();
        }
        let is_target = |partition: &TopicPartition| group.target.get(partition) == Some(&number);
        // An assignment whose heartbeat was lost needn't be given up.
        group.owners.retain(|partition, owner| {
            *owner != number || is_target(partition) || consumer.partitions().contains(partition)
        });
        // A readmitted member claims the partitions that it has kept, and gets those that are free.
        consumer.partitions().iter().for_each(|partition| _ = group.owners.entry(partition.clone()).or_insert(number));
        let stays = |partition: &&_| {
            protocol != GroupProtocol::Eager && is_target(partition) && group.owners[*partition] == number
        };
        let going: Vec<_> = consumer.partitions().iter().filter(|partition| !stays(partition)).cloned().collect();
        let deleted: Vec<_> = going.iter().filter(|partition| !self.logs.contains_key(partition)).cloned().collect();
        if going.is_empty() {
            return true;
        }
        let are_deleted = protocol == GroupProtocol::Cooperative && !deleted.is_empty();
        consumer.on_revoke(if are_deleted { deleted } else { going }, are_deleted);
        client.audit.on_revoke(now);
        self.writer.note(instance.client.0, None, "is asked for partitions");
        false
    }

    fn hand_out(&mut self, group: &mut Group, number: u64) {
        let is_free =
            |(partition, owner): &(&TopicPartition, &u64)| **owner == number && !group.owners.contains_key(partition);
        let new: Vec<_> = group.target.iter().filter(is_free).map(|(partition, _)| partition.clone()).collect();
        let (instance, is_kip848) =
            (group.members[&number].instance, self.settings.protocol == GroupProtocol::Consumer);
        if is_kip848 && new.is_empty() {
            return;
        }
        group.owners.extend(new.iter().map(|partition| (partition.clone(), number)));
        let name = self.client_of(instance).map(|client| client.backend().member.group().to_owned());
        let rivals = self.clients.iter_mut().filter_map(|(id, client)| {
            (*id != instance.client && Some(client.backend().member.group()) == name.as_deref()).then_some(*id)
        });
        for rival in rivals.collect::<Vec<_>>() {
            new.iter().for_each(|partition| self.doubt(rival, partition, Tenure::Superseded));
        }
        let is_lost = is_kip848 && self.chance(self.conditions.failures);
        if is_lost {
            self.writer.note(instance.client.0, None, "the heartbeat with its assignment times out");
        }
        let Some(backend) = self.client_of(instance).map(|client| client.backend()) else { return };
        if is_lost {
            backend.push(BackendEvent::HeartbeatTimedOut);
        } else {
            backend.member.on_assign(new, group.next_generation(number));
        }
    }

    pub(super) fn send_commit(
        &mut self,
        instance: Instance,
        id: RequestId,
        commits: Vec<(TopicPartition, Commit)>,
        joined: Option<Joined>,
    ) {
        let wait = self.latency();
        let Some(client) = self.client_of(instance) else { return };
        let superseded = commits
            .iter()
            .map(|(partition, _)| partition)
            .find(|partition| client.audit.is_superseded(partition))
            .cloned();
        let group = client.backend().member.group().to_owned();
        self.schedule(wait, Due::Commit(CommitRequest { instance, id, group, joined, commits, superseded }));
    }

    /// Like a real broker, it doesn't ask whether a member in good standing owns the partitions.
    pub(super) fn commit_arrives(
        &mut self,
        CommitRequest { instance, id, group, joined, commits, superseded }: CommitRequest,
    ) {
        // Nothing would fence the late commit of a consumer with assigned partitions. Its connection is closed.
        if joined.is_none() && self.client_of(instance).is_none() {
            return;
        }
        let (process, now) = (instance.client.0, self.writer.elapsed());
        let (fails, lands_anyway) = (self.chance(self.conditions.failures), self.random.bool());
        let limit = self.conditions.metadata_limit.unwrap_or(usize::MAX);
        let too_large = commits.iter().any(|(_, commit)| commit.metadata().len() > limit);
        if too_large {
            // The limit that follows is the route's, so its other partitions describe less too.
            self.logs.keys().for_each(|partition| self.writer.write(process, partition, Fact::Hindered));
        }
        let group = self.groups.entry(group).or_default();
        let admitted = match joined {
            None if group.generation == 0 => Ok(()),
            None => check_generation(None, 0),
            Some(joined) => check_generation(group.members.get(&joined.number), joined.generation),
        };
        let verdict = admitted.and_then(|()| match () {
            () if fails && group.unsettled => {
                Err(KafkaError::new(ErrorCode::REBALANCE_IN_PROGRESS, "rebalance in progress"))
            }
            () if too_large => Err(KafkaError::new(ErrorCode::METADATA_TOO_LARGE, "metadata too large")),
            () => Ok(()),
        });
        let is_stored = verdict.is_ok() && (!fails || lands_anyway);
        let store = |(partition, commit): (TopicPartition, Commit)| {
            if !self.logs.contains_key(&partition) {
                return (partition, Err(KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "unknown topic")));
            }
            if is_stored {
                self.writer.write(process, &partition, Fact::CommitStored { offset: commit.offset().get() });
                group.store(partition.clone(), commit.clone(), now);
            }
            (partition, Ok(Some(commit)))
        };
        let stored = commits.into_iter().map(store).collect();
        if let Some(partition) = superseded.filter(|_| is_stored) {
            let what = "committed from an assignment that another member's has followed";
            self.complain(process, &partition, Guarantee::CommitsGoForward, what);
        }
        let result = verdict.and_then(|()| if fails { Err(timed_out()) } else { Ok(stored) });
        self.answer(instance, BackendEvent::Answer { id, result });
    }
}
