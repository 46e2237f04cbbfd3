//! The group's side of the model of librdkafka: which events it sends in a rebalance, and which it doesn't.

use std::collections::{BTreeSet, VecDeque};

use karafka_core::driver::{BackendEvent, GroupProtocol, MemberSettings};
use karafka_core::{GroupMetadata, Topic, TopicPartition};

use super::Instance;

/// One membership, as the consumer knows it. Each join gives a new `number`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::simulated_cluster) struct Joined {
    pub(in crate::simulated_cluster) number: u64,
    pub(in crate::simulated_cluster) generation: i32,
}

impl Joined {
    /// A KIP-848 consumer makes its own member id, and keeps it when it rejoins.
    pub(in crate::simulated_cluster) fn member_id(
        self,
        protocol: GroupProtocol,
        Instance { client, number }: Instance,
    ) -> String {
        let suffix = if protocol == GroupProtocol::Consumer { number.into() } else { self.number };
        format!("{}-{}-{suffix}", client.0, client.1)
    }
}

/// A revocation that the application has not answered.
#[derive(Debug)]
struct Revocation {
    partitions: Vec<TopicPartition>,
    /// A cooperative rebalance goes on with an assignment, if only an empty one.
    then_assigns: bool,
    /// The member has been evicted meanwhile, so its other partitions are revoked next.
    then_loses_all: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Normal,
    /// It has sent a JoinGroup request while its revocation is unanswered.
    RejoinedEarly,
    /// That rebalance is over, and it takes no notice of any other.
    Deaf,
    /// It gives up its partitions, and then leaves.
    Leaving,
    /// A fatal error has ended it.
    Failed,
}

#[derive(Debug)]
pub(in crate::simulated_cluster) struct GroupMember {
    group: String,
    settings: MemberSettings,
    subscription: Vec<Topic>,
    partitions: BTreeSet<TopicPartition>,
    joined: Option<Joined>,
    revocation: Option<Revocation>,
    is_assignment_lost: bool,
    mode: Mode,
    is_closing: bool,
    events: VecDeque<BackendEvent>,
    /// The partitions that it has given up, until the coordinator has been told.
    released: Vec<TopicPartition>,
    /// It has something to tell the coordinator.
    has_news: bool,
}

impl GroupMember {
    pub(super) fn new(group: &str, settings: MemberSettings) -> Self {
        Self {
            group: group.to_owned(),
            settings,
            subscription: Vec::new(),
            partitions: BTreeSet::new(),
            joined: None,
            revocation: None,
            is_assignment_lost: false,
            mode: Mode::Normal,
            is_closing: false,
            events: VecDeque::new(),
            released: Vec::new(),
            has_news: false,
        }
    }

    pub(in crate::simulated_cluster) fn group(&self) -> &str {
        &self.group
    }

    pub(super) fn settings(&self) -> MemberSettings {
        self.settings
    }

    pub(in crate::simulated_cluster) fn subscription(&self) -> &[Topic] {
        &self.subscription
    }

    pub(in crate::simulated_cluster) fn partitions(&self) -> &BTreeSet<TopicPartition> {
        &self.partitions
    }

    pub(in crate::simulated_cluster) fn joined(&self) -> Option<Joined> {
        self.joined
    }

    pub(in crate::simulated_cluster) fn is_revoking(&self) -> bool {
        self.revocation.is_some()
    }

    pub(super) fn is_assignment_lost(&self) -> bool {
        self.is_assignment_lost
    }

    pub(super) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub(super) fn poll(&mut self) -> Option<BackendEvent> {
        self.events.pop_front()
    }

    fn is_classic(&self) -> bool {
        self.settings.protocol != GroupProtocol::Consumer
    }

    pub(super) fn metadata(&self, instance: Instance) -> Option<GroupMetadata> {
        let (id, generation) = match self.joined {
            Some(joined) => (joined.member_id(self.settings.protocol, instance), joined.generation),
            None if self.is_classic() => (String::new(), -1),
            None => (Joined { number: 0, generation: 0 }.member_id(GroupProtocol::Consumer, instance), 0),
        };
        (!self.is_closing).then(|| GroupMetadata::new(&self.group, id, generation))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closing && self.revocation.is_none() && (self.joined.is_none() || self.settings.is_static)
    }

    pub(super) fn subscribe(&mut self, topics: Vec<Topic>) {
        (self.subscription, self.has_news) = (topics, true);
    }

    pub(super) fn unsubscribe(&mut self) {
        self.subscription.clear();
        if self.mode == Mode::Normal {
            self.leave();
        }
    }

    pub(super) fn close(&mut self) {
        self.is_closing = true;
        self.subscription.clear();
        // A consumer with assigned partitions has no group to give them to.
        if self.joined.is_some() || self.revocation.is_some() {
            self.leave();
        }
    }

    fn leave(&mut self) {
        (self.mode, self.has_news) = (Mode::Leaving, true);
        self.revoke_all();
    }

    pub(super) fn fail(&mut self) {
        (self.mode, self.joined) = (Mode::Failed, None);
        self.lose_all();
    }

    pub(super) fn assign(&mut self, partitions: &[TopicPartition]) {
        self.partitions.extend(partitions.iter().cloned());
    }

    pub(super) fn unassign(&mut self, partitions: &[TopicPartition]) {
        let is_eager = self.settings.protocol == GroupProtocol::Eager;
        self.released.extend(self.partitions.iter().filter(|ours| is_eager || partitions.contains(ours)).cloned());
        self.partitions.retain(|ours| !is_eager && !partitions.contains(ours));
        let Some(Revocation { then_assigns, then_loses_all, .. }) = self.revocation.take() else { return };
        (self.is_assignment_lost, self.has_news) = (false, true);
        match self.mode {
            Mode::RejoinedEarly => self.mode = Mode::Normal,
            Mode::Leaving => return self.revoke_all(),
            _ => {}
        }
        if then_assigns && self.mode == Mode::Normal {
            self.events.push_back(BackendEvent::Assign(Vec::new()));
        }
        if then_loses_all {
            self.lose_all();
        }
    }

    fn begin_revocation(&mut self, partitions: Vec<TopicPartition>, then_assigns: bool) {
        self.events.push_back(BackendEvent::Revoke(partitions.clone()));
        self.revocation = Some(Revocation { partitions, then_assigns, then_loses_all: false });
    }

    fn revoke_all(&mut self) {
        if self.revocation.is_none() && !self.partitions.is_empty() {
            self.begin_revocation(self.partitions.iter().cloned().collect(), false);
        }
    }

    fn lose_all(&mut self) {
        self.revoke_all();
        self.is_assignment_lost = self.revocation.is_some();
    }

    /// The coordinator wants partitions back. A cooperative member calls its whole assignment lost
    /// when they are those of a deleted topic.
    pub(in crate::simulated_cluster) fn on_revoke(&mut self, partitions: Vec<TopicPartition>, are_deleted: bool) {
        let is_cooperative = self.settings.protocol == GroupProtocol::Cooperative;
        self.is_assignment_lost = is_cooperative && are_deleted;
        self.begin_revocation(partitions, is_cooperative && !are_deleted);
    }

    /// A new generation begins. A KIP-848 member has no event for an empty assignment.
    pub(in crate::simulated_cluster) fn on_assign(&mut self, partitions: Vec<TopicPartition>, generation: i32) {
        self.on_generation(generation);
        let is_ignored = self.mode == Mode::RejoinedEarly && self.settings.protocol == GroupProtocol::Cooperative;
        if self.mode == Mode::RejoinedEarly {
            self.mode = Mode::Deaf;
        }
        if !is_ignored && (self.is_classic() || !partitions.is_empty()) {
            self.events.push_back(BackendEvent::Assign(partitions));
        }
    }

    pub(in crate::simulated_cluster) fn on_generation(&mut self, generation: i32) {
        self.joined.iter_mut().for_each(|joined| joined.generation = generation);
    }

    /// It learns that the coordinator has dropped it. `in_rebalance` says that it was rejoining.
    pub(in crate::simulated_cluster) fn on_evicted(&mut self, in_rebalance: bool) {
        (self.joined, self.has_news) = (None, true);
        // A static member then rejoins under a new id, and keeps its partitions.
        let keeps_partitions = self.settings.protocol == GroupProtocol::Cooperative && self.settings.is_static;
        match &mut self.revocation {
            // No second event follows, and a classic member doesn't even call its assignment lost.
            Some(revocation) => {
                revocation.then_loses_all = !keeps_partitions;
                self.is_assignment_lost |= !self.is_classic();
            }
            None if keeps_partitions && in_rebalance => {}
            None => self.lose_all(),
        }
    }

    /// A subscribed topic has changed. Returns the partitions that a classic member then gives up
    /// to the coordinator without waiting for the application's answer.
    pub(in crate::simulated_cluster) fn rejoin_early(&mut self) -> Option<Vec<TopicPartition>> {
        let may = self.is_classic() && self.mode == Mode::Normal && self.joined.is_some() && !self.is_assignment_lost;
        let partitions = self.revocation.as_ref().filter(|_| may)?.partitions.clone();
        self.mode = Mode::RejoinedEarly;
        Some(partitions)
    }

    pub(in crate::simulated_cluster) fn has_rejoined_early(&self) -> bool {
        self.mode == Mode::RejoinedEarly
    }

    /// Whether it can take the next step of a rebalance.
    pub(in crate::simulated_cluster) fn is_ready(&self) -> bool {
        self.mode == Mode::Normal && self.revocation.is_none() && self.events.is_empty() && self.released.is_empty()
    }

    pub(in crate::simulated_cluster) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub(in crate::simulated_cluster) fn take_released(&mut self) -> Vec<TopicPartition> {
        std::mem::take(&mut self.released)
    }

    /// Returns the membership that it leaves now, if any. A static member that closes keeps its place.
    pub(in crate::simulated_cluster) fn take_leave(&mut self) -> Option<Joined> {
        if self.mode != Mode::Leaving || self.revocation.is_some() || (self.is_closing && self.settings.is_static) {
            return None;
        }
        self.mode = Mode::Normal;
        self.joined.take()
    }

    pub(in crate::simulated_cluster) fn wants_to_join(&self) -> bool {
        self.joined.is_none() && self.is_ready() && !self.subscription.is_empty()
    }

    pub(in crate::simulated_cluster) fn on_joined(&mut self, joined: Joined) {
        self.joined = Some(joined);
    }
}
