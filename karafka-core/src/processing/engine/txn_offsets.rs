//! Gives a transaction its offset, together with the group metadata that `sendOffsetsToTransaction` needs.
//!
//! The broker checks only that the member is of the current generation, not that it owns the partition. So offset
//! and metadata are paired here, where both are known at the same moment.

use super::Engine;
use crate::model::error::{CommandError, KafkaError};
use crate::model::message::{Commit, GroupMetadata};
use crate::model::protocol::{Action, RequestId};
use crate::model::reply::Replier;
use crate::producer::GroupCommit;
use crate::routing::handler::{AssignmentId, TxnOwner};

/// An offset that waits for the client's group metadata.
pub(super) struct PendingOffset {
    assignment: AssignmentId,
    commit: Commit,
    reply: Replier<Option<GroupCommit>>,
}

impl Engine {
    pub(super) fn txn_offset_wanted(
        &mut self,
        assignment: AssignmentId,
        owner: &TxnOwner,
        reply: Replier<Option<GroupCommit>>,
    ) {
        let processor = self.partitions.get_mut(&assignment).map(|entry| &mut entry.processor);
        let Some(commit) = processor.and_then(|processor| processor.txn_offset(owner, &self.env)) else {
            return reply.send(Ok(None));
        };
        let request = self.env.request();
        self.txn_offsets.insert(request, PendingOffset { assignment, commit, reply });
        self.env.actions.push_back(Action::Identify { request });
    }

    pub(super) fn identified(&mut self, request: RequestId, member: Result<GroupMetadata, KafkaError>) {
        let Some(PendingOffset { assignment, commit, reply }) = self.txn_offsets.remove(&request) else { return };
        let partition = self.partitions.get(&assignment).map(|entry| entry.processor.partition().clone());
        let commit = |member| partition.map(|partition| GroupCommit { member, partition, commit });
        reply.send(member.map(commit).map_err(CommandError::Kafka));
    }
}
