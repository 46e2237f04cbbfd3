//! A classic member that joins again while its revocation is unanswered.
//!
//! librdkafka does so whenever a subscribed topic changes, as by gaining partitions. Others then get
//! the partitions that are still being finished with here, and the group would take our commits for
//! them. A cooperative member also ignores every later rebalance. Only a new client helps.

use super::Connection;
use crate::error::{ErrorCode, KafkaError};
use crate::message::TopicPartition;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Round {
    /// The group is waiting for nothing.
    Settled,
    /// The group asked for partitions in this generation. If `then_assigns`, the round is over only
    /// with the assignment that follows the answer.
    Asked { generation: i32, then_assigns: bool },
    /// This client takes no further part in the group.
    Abandoned,
}

impl Connection {
    pub(super) fn begin_round(&mut self, going: &[TopicPartition]) {
        let traits = &self.settings.traits;
        let standing = self.client.standing().filter(|(generation, has_id)| *generation > 0 && *has_id);
        if let (Round::Settled, false, Some((generation, _))) = (self.round, traits.broker_assigns, standing) {
            // Otherwise the cause is our own subscription or a deleted topic, and a new generation follows.
            let is_rebalance = !going.is_empty()
                && !self.client.assignment_lost()
                && going.iter().all(|partition| self.subscription.contains(partition.topic()));
            self.round = Round::Asked { generation, then_assigns: traits.incremental && is_rebalance };
        }
    }

    pub(super) fn round_answered(&mut self) {
        if matches!(self.round, Round::Asked { then_assigns: false, .. }) {
            self.round = Round::Settled;
        }
    }

    pub(super) fn is_overtaken(&self) -> bool {
        match self.round {
            Round::Settled => false,
            Round::Asked { generation, .. } => self.client.standing().is_some_and(|(now, _)| now > generation),
            Round::Abandoned => true,
        }
    }

    /// Gives up all partitions if it has been overtaken, which an assignment before the answer proves
    /// too. Says whether it has.
    pub(super) fn notice_overtaking(&mut self, is_assigned: bool) -> bool {
        let Round::Asked { .. } = self.round else { return self.is_abandoned() };
        if !(self.is_overtaken() || (is_assigned && self.group_waits())) {
            return false;
        }
        self.abandon_membership(
            "a topic changed during a rebalance, and the group went on without waiting for this member",
        );
        true
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.round == Round::Abandoned
    }

    /// Counts all partitions as lost, and has the client replaced.
    pub(super) fn abandon_membership(&mut self, cause: &str) {
        if std::mem::replace(&mut self.round, Round::Abandoned) != Round::Abandoned {
            self.report(KafkaError::new(ErrorCode::ASSIGNMENT_LOST, cause).advise("it joins again"), None);
            self.lose_all_for_renewal();
        }
    }

    /// Answers a rebalance's event for a client that is about to be closed, and takes nothing on.
    pub(super) fn decline(&mut self, is_assigned: bool) {
        let held: Vec<_> = self.feeds.partitions().cloned().collect();
        // A failure only makes the close wait for its deadline.
        let _ = self.feeds.unassign(&self.client, &held);
        if is_assigned {
            let _ = self.assign(&[]);
        }
    }
}
