//! A revocation that the client's user has not answered yet, and the rebalance that it is part of.

use std::time::{Duration, Instant};

use crate::kafka::client::backend::BackendState;
use crate::kafka::client::outputs::Outputs;
use crate::kafka::client::settings::GroupProtocol;
use crate::model::message::{Topic, TopicPartition};
use crate::model::protocol::Notice;

/// Why partitions are given up.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The group has asked for them, and waits.
    Rebalance,
    /// An eager member is about to subscribe to these topics.
    Resubscription(Vec<Topic>),
    /// The backend is to be recreated, this long after they are released.
    Recreation { backoff: Duration },
}

pub(super) struct Revocation {
    partitions: Vec<TopicPartition>,
    lost: bool,
    purpose: Purpose,
    /// Set until the user has been told.
    announce_by: Option<Instant>,
}

impl Revocation {
    pub(super) fn unannounced(partitions: Vec<TopicPartition>, lost: bool, announce_by: Instant) -> Self {
        Self { partitions, lost, purpose: Purpose::Rebalance, announce_by: Some(announce_by) }
    }

    pub(super) fn announced(partitions: Vec<TopicPartition>, lost: bool, purpose: Purpose, out: &mut Outputs) -> Self {
        out.notify(Notice::Revoked { partitions: partitions.clone(), lost });
        Self { partitions, lost, purpose, announce_by: None }
    }

    pub(super) fn partitions(&self) -> &[TopicPartition] {
        &self.partitions
    }

    pub(super) fn purpose(&self) -> &Purpose {
        &self.purpose
    }

    pub(super) fn is_loss(&self) -> bool {
        self.lost
    }

    /// A loss is announced at once, since handlers must stop.
    pub(super) fn may_wait(&self) -> bool {
        self.announce_by.is_some() && !self.lost
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.announce_by
    }

    pub(super) fn announce(&mut self, out: &mut Outputs) {
        if self.announce_by.take().is_some() {
            out.notify(Notice::Revoked { partitions: self.partitions.clone(), lost: self.lost });
        }
    }

    /// Announces the revocation if its wait is over, and again if it has turned into a loss.
    pub(super) fn update(&mut self, lost: bool, now: Instant, out: &mut Outputs) {
        if lost && !self.lost {
            (self.lost, self.announce_by) = (true, Some(now));
        }
        if self.announce_by.is_some_and(|at| at <= now) {
            self.announce(out);
        }
    }

    pub(super) fn into_parts(self) -> (Purpose, Vec<TopicPartition>) {
        (self.purpose, self.partitions)
    }
}

/// Detects a premature rejoin: a classic member that rejoins while its revocation is unanswered.
///
/// librdkafka does that whenever a subscribed topic changes, as by gaining partitions. Other members
/// then get partitions whose handlers still run here, and the group would accept our commits for them.
/// A cooperative member also ignores every later rebalance, so only a new backend helps.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Round {
    #[default]
    Closed,
    /// An eager member has finished with its partitions, and librdkafka is about to ask for them.
    Released,
    /// The group revoked partitions in this generation. If `ends_with_assignment`, the round is over
    /// only with the assignment that follows our answer.
    Open { generation: i32, ends_with_assignment: bool, was_released: bool },
}

impl Round {
    pub(super) fn open(
        &mut self,
        protocol: GroupProtocol,
        going: &[TopicPartition],
        subscription: &[Topic],
        state: &BackendState,
    ) {
        let is_classic_member = protocol != GroupProtocol::Consumer && !state.has_no_member_id();
        let Some(generation) = state.generation().filter(|_| is_classic_member && !self.is_open()) else { return };
        // Otherwise the cause is our own subscription or a deleted topic, and a new generation follows.
        let is_rebalance = !going.is_empty()
            && !state.assignment_lost
            && going.iter().all(|partition| subscription.contains(partition.topic()));
        let ends_with_assignment = protocol == GroupProtocol::Cooperative && is_rebalance;
        *self = Self::Open { generation, ends_with_assignment, was_released: *self == Self::Released };
    }

    pub(super) fn is_open(self) -> bool {
        matches!(self, Self::Open { .. })
    }

    /// Whether the client's user had finished with the partitions before the round began.
    pub(super) fn was_released(self) -> bool {
        matches!(self, Self::Open { was_released: true, .. })
    }

    pub(super) fn answered(&mut self) {
        if matches!(self, Self::Open { ends_with_assignment: false, .. }) {
            *self = Self::Closed;
        }
    }

    pub(super) fn has_rejoined(self, state: &BackendState) -> bool {
        matches!(self, Self::Open { generation, .. } if state.generation() > Some(generation))
    }
}
