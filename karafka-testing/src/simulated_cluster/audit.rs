//! Compares what each client believes about its partitions with what the coordinator has decided.
//! The history's own check can't, since it takes a member's word for when it owns a partition.

use std::collections::BTreeMap;
use std::time::Duration;

use karafka_core::driver::{TopicId, TopicMetadata};
use karafka_core::{Phase, Topic, TopicPartition};

use super::{ClientId, SimulatedCluster};
use crate::history::{Fact, Guarantee, Violation};

/// The longest that the client may hold a revocation back for a metadata refresh.
const METADATA_WAIT: Duration = Duration::from_secs(2);

/// How the coordinator sees an assignment that the engine still works on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tenure {
    Valid,
    /// Its topic was deleted.
    Deleted,
    /// The coordinator has taken the partition away.
    Ended,
    /// And has given it to another member.
    Superseded,
}

#[derive(Default)]
pub(super) struct Audit {
    tenures: BTreeMap<TopicPartition, Tenure>,
    /// Since it last joined, it has had a reason to count all its partitions as lost.
    has_excuse: bool,
    metadata_requests: usize,
    /// The id that it was last given for each topic.
    topic_ids: BTreeMap<Topic, TopicId>,
    /// Since when the engine should have known of the unanswered revocation, and the latest that this may be.
    revoked_at: Option<(Option<Duration>, Duration)>,
}

impl Audit {
    pub(super) fn partitions(&self) -> impl Iterator<Item = &TopicPartition> {
        self.tenures.keys()
    }

    pub(super) fn is_superseded(&self, partition: &TopicPartition) -> bool {
        self.tenures.get(partition) == Some(&Tenure::Superseded)
    }

    pub(super) fn excuse_losses(&mut self) {
        self.has_excuse = true;
    }

    /// The group waits no longer for its answer to the revocation.
    pub(super) fn on_dropped_out(&mut self) {
        (self.has_excuse, self.revoked_at) = (true, None);
    }

    pub(super) fn on_joined(&mut self) {
        self.has_excuse = false;
    }

    pub(super) fn on_recreated(&mut self) {
        self.metadata_requests = 0;
    }

    pub(super) fn on_metadata_request(&mut self) {
        self.metadata_requests += 1;
    }

    pub(super) fn knows(&self, topic: &Topic, id: TopicId) -> bool {
        self.topic_ids.get(topic) == Some(&id)
    }

    pub(super) fn on_metadata_answer(&mut self, metadata: Option<&TopicMetadata>, now: Duration) {
        let described = metadata.into_iter().flat_map(|metadata| &metadata.described);
        self.topic_ids.extend(described.filter_map(|(topic, it)| Some((topic.clone(), (*it.as_ref().ok()?)?.id?))));
        self.metadata_requests = self.metadata_requests.saturating_sub(1);
        if let Some((told_at, _)) = self.revoked_at.as_mut().filter(|_| self.metadata_requests == 0) {
            told_at.get_or_insert(now);
        }
    }

    pub(super) fn on_revoke(&mut self, now: Duration) {
        self.revoked_at = Some((None, now + METADATA_WAIT));
    }
}

impl SimulatedCluster {
    pub(super) fn complain(&mut self, member: u32, partition: &TopicPartition, guarantee: Guarantee, what: &str) {
        self.writer.note(member, Some(partition), what);
        let at = self.writer.elapsed();
        self.violation
            .get_or_insert(Violation::new(guarantee, format!("{partition}: at {at:?}, member {member} {what}")));
    }

    /// Notes that a client's assignment of a partition is no longer valid, whether or not it knows.
    pub(super) fn doubt(&mut self, id: ClientId, partition: &TopicPartition, state: Tenure) {
        let Some(tenure) = self.clients.get_mut(&id).and_then(|client| client.audit.tenures.get_mut(partition)) else {
            return;
        };
        if *tenure == Tenure::Valid {
            self.writer.write(id.0, partition, Fact::Doubted);
        }
        *tenure = state.max(*tenure);
    }

    /// Reads what a listener's turn has added to the history.
    pub(super) fn audit_turn(&mut self, id: ClientId, first_entry: usize) {
        let mut void = BTreeMap::new();
        for (index, partition, fact) in self.writer.ownership_changes(first_entry) {
            // With assigned partitions, a recreated client is all that there is of a rebalance.
            self.last_rebalance = self.writer.elapsed();
            let state = self.standing_of(id, &partition);
            // Metadata from before a topic's recreation may reach a member after its assignment.
            let was_deleted = self.deletions.contains_key(partition.topic());
            let Some(audit) = self.clients.get_mut(&id).map(|client| &mut client.audit) else { return };
            match (&fact, audit.tenures.remove(&partition)) {
                (Fact::Assigned, _) => {
                    audit.tenures.insert(partition.clone(), Tenure::Valid);
                    if state != Tenure::Valid {
                        self.doubt(id, &partition, state);
                        void.insert(partition, index);
                    }
                }
                // It ended before it could be marked as doubted, and before any job could start.
                _ if void.contains_key(&partition) => {
                    let note = Fact::Note("is assigned, and gives that up at once".into());
                    void.remove(&partition).into_iter().for_each(|index| self.writer.amend(index, note.clone()));
                }
                // Losing a partition before it has a position repeats no work.
                (Fact::Lost, Some(Tenure::Valid))
                    if !audit.has_excuse && !was_deleted && self.writer.has_begun(id.0, &partition, index) =>
                {
                    self.complain(
                        id.0,
                        &partition,
                        Guarantee::NoRepeats,
                        "counted the partition as lost for no reason",
                    );
                }
                // A member that was evicted may leave in good order before it notices.
                (Fact::Released, Some(tenure)) if tenure != Tenure::Valid => self.writer.amend(index, Fact::Lost),
                _ => {}
            }
        }
        let Some(client) = self.clients.get_mut(&id) else { return };
        // A closing client takes a last look at its topics first, which the limit on a stop covers.
        let is_closing = client.audit.tenures.is_empty() && client.listener.machine().phase() == Phase::Stopping;
        let is_answered = is_closing || !client.backend().member.is_revoking();
        if let Some((told_at, latest)) = client.audit.revoked_at.take_if(|_| is_answered) {
            let waited = self.writer.elapsed().saturating_sub(told_at.unwrap_or(latest).min(latest));
            self.writer.note(
                id.0,
                None,
                format!("answers the revocation, {waited:?} after the engine could know of it"),
            );
            self.slowest_release = self.slowest_release.max(waited);
        }
    }
}
