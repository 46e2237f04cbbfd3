//! Which membership a connection's partitions belong to.
//!
//! A static member that learns in mid-rebalance that it was dropped joins again under a new id, and
//! librdkafka lets it keep its partitions, though others may have had them in between.

use super::Connection;
use crate::error::{ErrorCode, KafkaError};
use crate::message::{GroupMetadata, TopicPartition};

impl Connection {
    /// The group metadata, if it is that of the membership that owns our partitions.
    pub(crate) fn identity(&self) -> Result<GroupMetadata, KafkaError> {
        // A group takes a transaction's commit from anybody who names no member. And a loss is looked
        // for last, since librdkafka doesn't join again until one has been answered.
        let is_owner = |member: &GroupMetadata| !member.member_id.is_empty() && member.member_id == self.owner_id;
        let member = Some(self.group_metadata()?)
            .filter(|member| member.generation > 0 && is_owner(member) && !self.assignment_lost());
        member.ok_or_else(|| KafkaError::new(ErrorCode::ASSIGNMENT_LOST, "the member has lost its place in the group"))
    }

    /// Takes note of an assignment that is about to be accepted. Returns the partitions that were
    /// kept from another membership, paused and without a position, which count as assigned anew.
    pub(super) fn renew_ownership(&mut self) -> Vec<TopicPartition> {
        let id = self.group_metadata().map(|member| member.member_id).unwrap_or_default();
        let kept: Vec<_> = self.feeds.partitions().cloned().collect();
        if id == self.owner_id || (id.is_empty() && !kept.is_empty()) {
            return Vec::new();
        }
        self.owner_id = id;
        kept.iter().for_each(|partition| self.feeds.forget_position(partition));
        kept
    }
}
