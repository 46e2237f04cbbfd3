//! One consumer's place in its group: what it subscribes to, which partitions it has, and whether
//! they are still its own.
//!
//! [`GroupMembership`] does no I/O and reads no clock. Events, a [`BackendState`] and the time go
//! in; commands for the backend and notices for the client's user come out. Most of its rules exist
//! because librdkafka doesn't report that partitions are lost, or reports it when they aren't.

mod fencing;
mod lease;
mod rejoin;
mod revocation;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PROBE_INTERVAL;
use super::backend::{BackendState, Command, Pong, SessionSettings};
use super::outputs::Outputs;
use super::settings::{ClientTraits, GroupProtocol};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{GroupMetadata, Topic, TopicPartition};
use crate::model::protocol::{Answer, Notice};
use crate::model::subscription::SubscriptionGroup;
use crate::model::time::earliest;
pub(crate) use fencing::StaleRequests;
use lease::Lease;
use rejoin::Rejoin;
use revocation::{Purpose, Revocation, Round};

/// librdkafka has left the group, because it wasn't polled for `max.poll.interval.ms`.
const POLL_INTERVAL_EXCEEDED: ErrorCode = ErrorCode::new(-147);
/// How often to read the member id and generation during a rebalance.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// The longest that a revocation waits for a metadata refresh before it is announced.
const METADATA_WAIT: Duration = Duration::from_secs(2);
/// The pause before a fenced client is recreated.
const FENCED_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    /// Nothing shows that the group has dropped the member.
    Member,
    /// The group has dropped the member, and not readmitted it. librdkafka doesn't call the
    /// assignment lost if that happens during a rebalance.
    Evicted,
    /// The backend takes no further part in the group, and is to be recreated.
    Abandoned,
}

/// How far the member is on its way to a new backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Recreation {
    /// The partitions must be given up first.
    Wanted,
    Due(Instant),
}

pub(super) struct GroupMembership {
    group: Arc<SubscriptionGroup>,
    traits: ClientTraits,
    subscription: Vec<Topic>,
    assigned: BTreeSet<TopicPartition>,
    /// The member id under which the `assigned` partitions were received.
    owner_id: String,
    standing: Standing,
    revocation: Option<Revocation>,
    round: Round,
    /// Set while librdkafka calls the assignment lost, though only whole topics are.
    lost_topics_only: bool,
    recreation: Option<Recreation>,
    lease: Lease,
    rejoin: Rejoin,
    stale_requests: StaleRequests,
    /// When to see whether a KIP-848 group has admitted the member. An empty assignment has no event.
    check_joined_at: Option<Instant>,
    /// When all events were last served.
    polled_at: Instant,
}

impl GroupMembership {
    pub(super) fn new(
        group: &Arc<SubscriptionGroup>,
        traits: ClientTraits,
        stale_requests: StaleRequests,
        now: Instant,
    ) -> Self {
        Self {
            group: Arc::clone(group),
            traits,
            subscription: Vec::new(),
            assigned: BTreeSet::new(),
            owner_id: String::new(),
            standing: Standing::Member,
            revocation: None,
            round: Round::default(),
            lost_topics_only: false,
            recreation: None,
            lease: Lease::new(traits),
            rejoin: Rejoin::default(),
            stale_requests,
            check_joined_at: None,
            polled_at: now,
        }
    }

    pub(super) fn subscription(&self) -> &[Topic] {
        &self.subscription
    }

    pub(super) fn assigned(&self) -> &BTreeSet<TopicPartition> {
        &self.assigned
    }

    /// The partitions that are being given up, if a revocation is unanswered.
    pub(super) fn revoking(&self) -> Option<&[TopicPartition]> {
        self.revocation.as_ref().map(Revocation::partitions)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.standing == Standing::Abandoned
    }

    /// Whether others may be committing for the member's partitions, so that a lookup of commits should wait.
    pub(super) fn is_evicted(&self) -> bool {
        self.standing == Standing::Evicted
    }

    /// Whether the session may have expired, so that nothing should be handled.
    pub(super) fn is_session_in_doubt(&self) -> bool {
        self.lease.has_expired()
    }

    fn is_kip848(&self) -> bool {
        self.traits.protocol == GroupProtocol::Consumer
    }

    /// Whether a [`BackendState`] for it must include the member. That for a rebalance's event always must.
    pub(super) fn needs_member(&self, now: Instant) -> bool {
        (self.is_rebalancing() && !self.is_kip848()) || self.check_joined_at.is_some_and(|at| at <= now)
    }

    /// Whether that for a commit must.
    pub(super) fn commit_needs_member(&self, now: Instant) -> bool {
        self.needs_member(now) || (self.traits.static_member && !self.is_kip848())
    }

    fn is_rebalancing(&self) -> bool {
        self.revocation.is_some() || self.round.is_open()
    }

    pub(super) fn is_assignment_lost(&self, state: &BackendState) -> bool {
        self.standing != Standing::Member
            || (state.assignment_lost && !self.lost_topics_only)
            || self.round.has_rejoined(state)
            || self.has_changed_id(state)
    }

    /// Whether the membership that received the partitions has ended. librdkafka reports no loss when that
    /// happens during a rebalance, and a static member then even keeps its partitions under a new id.
    fn has_changed_id(&self, state: &BackendState) -> bool {
        let is_other = state.member.as_ref().is_some_and(|member| member.member_id != self.owner_id);
        is_other && !self.owner_id.is_empty() && !self.assigned.is_empty()
    }

    /// The group metadata for a transaction, if it is that of the membership that received the partitions.
    pub(super) fn identity(&self, state: BackendState) -> Result<GroupMetadata, KafkaError> {
        let is_member = state.generation().is_some() && !self.is_assignment_lost(&state);
        // A group accepts a transaction's offsets from anybody who names no member.
        let is_owner = |member: &GroupMetadata| !member.member_id.is_empty() && member.member_id == self.owner_id;
        let lost = || KafkaError::new(ErrorCode::ASSIGNMENT_LOST, "the member has lost its place in the group");
        state.member.filter(|member| is_member && is_owner(member)).ok_or_else(lost)
    }

    /// Replaces the subscription. With no topics the member leaves the group.
    pub(super) fn subscribe(&mut self, topics: Vec<Topic>, state: &BackendState, now: Instant, out: &mut Outputs) {
        let was_subscribed = !self.subscription.is_empty();
        // librdkafka may abort the process when a cooperative member changes its topics while it has no id.
        if topics.is_empty() || (was_subscribed && !self.is_kip848() && state.has_no_member_id()) {
            out.command(Command::Unsubscribe);
            (self.check_joined_at, self.rejoin) = (None, Rejoin::default());
        }
        if !topics.is_empty() {
            out.command(Command::Subscribe(topics.clone()));
        }
        if self.is_kip848() && !was_subscribed {
            self.check_joined_at = Some(now + PROBE_INTERVAL);
        }
        self.subscription = topics;
    }

    /// Like [`subscribe`](Self::subscribe), but an eager member gives up its partitions first. If metadata
    /// arrived while it did so afterwards, librdkafka would rejoin without waiting, and they would be lost.
    pub(super) fn resubscribe(&mut self, topics: Vec<Topic>, state: &BackendState, now: Instant, out: &mut Outputs) {
        match &self.revocation {
            Some(revocation) if *revocation.purpose() != Purpose::Rebalance => {}
            None if self.traits.protocol == GroupProtocol::Eager && !self.assigned.is_empty() => {
                self.revoke_all(Purpose::Resubscription(topics), false, out);
            }
            _ => self.subscribe(topics, state, now, out),
        }
    }

    pub(super) fn note_assigned(&mut self, partitions: &[TopicPartition]) {
        self.assigned.extend(partitions.iter().cloned());
    }

    /// Takes on partitions: the group's, or without a subscription those that the routes have chosen.
    pub(super) fn assign(&mut self, partitions: Vec<TopicPartition>, out: &mut Outputs) {
        self.note_assigned(&partitions);
        out.command(Command::Assign(partitions.clone()));
        out.notify(Notice::Assigned(partitions));
    }

    pub(super) fn unassign(&mut self, partitions: Vec<TopicPartition>, out: &mut Outputs) {
        match self.traits.protocol {
            GroupProtocol::Eager => self.assigned.clear(),
            _ => partitions.iter().for_each(|partition| _ = self.assigned.remove(partition)),
        }
        out.command(Command::Unassign(partitions));
    }

    /// The group has assigned partitions. Returns whether they were accepted.
    pub(super) fn on_assign(
        &mut self,
        partitions: Vec<TopicPartition>,
        state: &BackendState,
        now: Instant,
        out: &mut Outputs,
    ) -> bool {
        // An assignment that comes before our answer to a revocation proves a premature rejoin, too.
        let group_waits = self.revocation.as_ref().is_some_and(|going| *going.purpose() == Purpose::Rebalance);
        if self.round.has_rejoined(state) || (self.round.is_open() && group_waits) {
            self.abandon_after_premature_rejoin(now, out);
        }
        if self.is_abandoned() {
            self.unassign_all(out);
            out.command(Command::Assign(Vec::new()));
            return false;
        }
        (self.round, self.check_joined_at) = (Round::default(), None);
        // The new partitions must be given up for a recreation too, so it begins again.
        self.revocation.take_if(|revocation| matches!(revocation.purpose(), Purpose::Recreation { .. }));
        self.recreation = self.recreation.map(|_| Recreation::Wanted);
        self.stale_requests.confirmed(now, self.traits.session_timeout);
        self.lease.on_assign(&partitions, self.assigned.is_empty(), now, out);
        // The rebalance that an eviction interrupted still ends with an assignment, which proves nothing.
        if !self.is_kip848() {
            self.standing = if state.has_no_member_id() { Standing::Evicted } else { Standing::Member };
        } else if self.assigned.is_empty() {
            self.standing = Standing::Member;
        }
        self.adopt_member_id(state, out);
        self.assign(partitions, out);
        true
    }

    /// Others may have had the partitions that were kept from an earlier membership, so they count as newly assigned.
    fn adopt_member_id(&mut self, state: &BackendState, out: &mut Outputs) {
        let id = state.member.as_ref().map_or("", |member| &member.member_id);
        if id == self.owner_id || (id.is_empty() && !self.assigned.is_empty()) {
            return;
        }
        self.owner_id = id.to_owned();
        if !self.assigned.is_empty() {
            out.commands.extend(self.assigned.iter().cloned().map(Command::ForgetPosition));
            out.notify(Notice::Assigned(self.assigned.iter().cloned().collect()));
        }
    }

    /// The group wants partitions back. Returns those of them whose topics are deleted or hidden. The
    /// caller must [`announce`](Self::announce_revocation) the revocation.
    pub(super) fn on_revoke(
        &mut self,
        mut partitions: Vec<TopicPartition>,
        state: &BackendState,
        now: Instant,
        out: &mut Outputs,
    ) -> Vec<TopicPartition> {
        if self.round.has_rejoined(state) {
            self.abandon_after_premature_rejoin(now, out);
        }
        if self.is_abandoned() {
            self.unassign_all(out);
            return Vec::new();
        }
        self.watch_member_id(state);
        self.round.open(self.traits.protocol, &partitions, &self.subscription, state);
        self.lost_topics_only = self.has_lost_topics_only(&partitions, state);
        let vanished = if self.lost_topics_only { partitions.clone() } else { Vec::new() };
        // librdkafka may ask again while it awaits an answer, and takes one answer for both.
        let earlier = self.revocation.take();
        if let Some(earlier) = earlier.filter(|it| self.lost_topics_only || *it.purpose() == Purpose::Rebalance) {
            partitions.extend_from_slice(earlier.partitions());
            partitions.sort();
            partitions.dedup();
        }
        let lost = self.is_revocation_a_loss(state);
        if lost && !state.has_fatal_error {
            self.stale_requests.disturbed(now);
        }
        // The wait comes out of the time that the group allows for the answer.
        let announce_by = now + METADATA_WAIT.min(self.traits.max_poll_interval / 20);
        self.revocation = Some(Revocation::unannounced(partitions, lost, announce_by));
        vanished
    }

    /// librdkafka calls a cooperative member's assignment lost when only a topic is deleted, or hidden
    /// from it. A member that has really lost its place is asked for all its partitions.
    fn has_lost_topics_only(&self, going: &[TopicPartition], state: &BackendState) -> bool {
        let follows_topics = self.group.topic_check_interval().is_some();
        if !follows_topics || self.is_evicted() || !state.assignment_lost || state.has_no_member_id() {
            return false;
        }
        let topics: BTreeSet<_> = going.iter().map(TopicPartition::topic).collect();
        let of_those = self.assigned.iter().filter(|partition| topics.contains(partition.topic())).count();
        of_those < self.assigned.len() && of_those <= going.len()
    }

    /// librdkafka reports a plain revocation when a KIP-848 member leaves a group that evicted it long ago.
    fn is_revocation_a_loss(&self, state: &BackendState) -> bool {
        self.is_assignment_lost(state) || (self.is_kip848() && self.lease.has_expired())
    }

    /// Whether a revocation is held back until the metadata is refreshed. If a topic turns out to be
    /// recreated, a last commit of its old offsets would make the next owner skip messages.
    pub(super) fn revocation_awaits_metadata(&self) -> bool {
        self.revocation.as_ref().is_some_and(Revocation::may_wait)
    }

    pub(super) fn announce_revocation(&mut self, out: &mut Outputs) {
        self.revocation.iter_mut().for_each(|revocation| revocation.announce(out));
    }

    /// The client's user has finished with the revoked partitions.
    pub(super) fn release(&mut self, state: &BackendState, now: Instant, out: &mut Outputs) {
        let Some(revocation) = self.revocation.take() else { return };
        let lost = revocation.is_loss();
        match revocation.into_parts() {
            (Purpose::Recreation { backoff }, _) => self.recreation = Some(Recreation::Due(now + backoff)),
            (Purpose::Resubscription(topics), _) => {
                self.round = Round::Released;
                self.subscribe(topics, state, now, out);
            }
            (Purpose::Rebalance, partitions) => {
                if lost && self.is_kip848() {
                    self.check_joined_at = Some(now + PROBE_INTERVAL);
                }
                self.round.answered();
                self.unassign(partitions, out);
            }
        }
    }

    /// For a client that is closing: answers a revocation of the group's, and drops one of our own.
    pub(super) fn release_for_close(&mut self, state: &BackendState, now: Instant, out: &mut Outputs) {
        self.revocation.take_if(|revocation| *revocation.purpose() != Purpose::Rebalance);
        self.release(state, now, out);
    }

    pub(super) fn unassign_all(&mut self, out: &mut Outputs) {
        self.unassign(self.assigned.iter().cloned().collect(), out);
    }

    fn revoke_all(&mut self, purpose: Purpose, lost: bool, out: &mut Outputs) {
        self.revocation = Some(Revocation::announced(self.assigned.iter().cloned().collect(), lost, purpose, out));
    }

    /// Has the backend recreated, once the partitions have been given up in good order.
    pub(super) fn request_recreation(&mut self) {
        self.recreation.get_or_insert(Recreation::Wanted);
    }

    pub(super) fn is_recreation_due(&self, now: Instant) -> bool {
        matches!(self.recreation, Some(Recreation::Due(at)) if at <= now)
    }

    /// What the next backend's membership starts from. The group may not have heard this one leave.
    pub(super) fn stale_requests(&self, now: Instant) -> StaleRequests {
        let mut stale = self.stale_requests;
        if self.recreation.is_some() {
            stale.disturbed(now);
        }
        stale
    }

    fn abandon_after_premature_rejoin(&mut self, now: Instant, out: &mut Outputs) {
        self.stale_requests.disturbed(now);
        if self.round.was_released() {
            // No work is cut short, so there is nothing to report. The backend is out of step all the same.
            (self.round, self.standing) = (Round::default(), Standing::Abandoned);
            let purpose = Purpose::Recreation { backoff: Duration::ZERO };
            self.revocation = Some(Revocation::announced(Vec::new(), true, purpose, out));
            return;
        }
        let cause = "a topic changed during a rebalance, and the group went on without waiting for this member";
        self.abandon(cause, Duration::ZERO, out);
    }

    /// Counts all partitions as lost, and has the backend recreated.
    fn abandon(&mut self, cause: &str, backoff: Duration, out: &mut Outputs) {
        self.round = Round::default();
        if std::mem::replace(&mut self.standing, Standing::Abandoned) != Standing::Abandoned {
            let error = KafkaError::new(ErrorCode::ASSIGNMENT_LOST, cause).advise("it joins again");
            out.notify(Notice::Error { error, partition: None });
            self.revoke_all(Purpose::Recreation { backoff }, true, out);
        }
    }

    fn watch_member_id(&mut self, state: &BackendState) {
        if self.has_changed_id(state) {
            self.note_eviction();
        }
    }

    fn note_eviction(&mut self) {
        if self.standing == Standing::Member {
            self.standing = Standing::Evicted;
        }
    }

    /// Takes in an error of the backend's. Returns false for a fatal one that the member recovers from.
    pub(super) fn on_error(
        &mut self,
        error: &KafkaError,
        state: &BackendState,
        now: Instant,
        out: &mut Outputs,
    ) -> bool {
        let code = error.code();
        if (code == ErrorCode::ALL_BROKERS_DOWN || code.means_no_answer()) && !state.has_fatal_error {
            self.stale_requests.disturbed(now);
        }
        if code == POLL_INTERVAL_EXCEEDED {
            self.note_eviction();
        }
        let is_fenced =
            error.is_fatal() && [ErrorCode::FENCED_INSTANCE, ErrorCode::UNRELEASED_INSTANCE].contains(&code);
        if !is_fenced || !self.stale_requests.explain_fencing(now, self.traits.session_timeout) {
            return true;
        }
        let cause = "after a lost connection or session, the group took this static member's earlier request for another process's";
        self.abandon(cause, FENCED_BACKOFF, out);
        false
    }

    /// Lets a commit be sent, unless the partitions are lost. librdkafka would send it anyway, with
    /// the generation of a later membership, and the broker would store it.
    pub(super) fn begin_commit(&mut self, state: &BackendState, now: Instant) -> Result<(), KafkaError> {
        self.watch_member_id(state);
        if !self.is_assignment_lost(state) {
            if !self.subscription.is_empty() {
                self.lease.on_commit_sent(now);
            }
            Ok(())
        } else if self.standing == Standing::Member && state.has_events && self.group.topic_check_interval().is_some() {
            Err(KafkaError::new(ErrorCode::REBALANCE_IN_PROGRESS, "it is not known yet which partitions are lost"))
        } else {
            Err(KafkaError::new(ErrorCode::ASSIGNMENT_LOST, "the assignment is lost"))
        }
    }

    /// Any answer of the coordinator's that doesn't question the membership confirms it, a refusal too.
    pub(super) fn on_commit_answered(&mut self, answer: &Answer, now: Instant, out: &mut Outputs) {
        let confirms = |error: &KafkaError| {
            error.code().get() > 0 && !error.code().means_no_answer() && !error.code().means_ownership_in_doubt()
        };
        let is_confirmed = match answer {
            Ok(entries) => entries.iter().any(|(_, stored)| stored.as_ref().err().is_none_or(confirms)),
            Err(error) => confirms(error),
        };
        if is_confirmed {
            self.stale_requests.confirmed(now, self.traits.session_timeout);
            self.lease.on_commit_confirmed(out);
        }
    }

    pub(super) fn on_pong(&mut self, pong: Pong) {
        self.lease.on_pong(pong);
    }

    pub(super) fn on_session_settings(&mut self, settings: Result<SessionSettings, KafkaError>, out: &mut Outputs) {
        self.lease.on_session_settings(settings, self.group.consumer_group(), out);
    }

    /// A KIP-848 member can't be sure of its assignment any more, and must rejoin to learn it.
    pub(super) fn on_heartbeat_lost(&mut self, state: &BackendState, now: Instant) {
        if !self.subscription.is_empty() {
            self.rejoin.schedule(now);
            if !state.has_fatal_error {
                self.stale_requests.disturbed(now);
            }
        }
    }

    pub(super) fn on_rejoin_ping_answered(&mut self, answer: &Answer, now: Instant) {
        self.rejoin.on_ping_answered(answer, now);
    }

    /// Looks for what the backend sends no event for. All its events must have been served.
    pub(super) fn on_idle(&mut self, state: &BackendState, now: Instant, out: &mut Outputs) {
        if self.round.has_rejoined(state) {
            self.abandon_after_premature_rejoin(now, out);
        }
        self.watch_revocation(state, now, out);
        self.polled_at = now;
        // A ping's answer doesn't say whether the group still counts this member. Rejoining does.
        if self.lease.check(!self.assigned.is_empty(), now, out) && self.is_kip848() {
            self.on_heartbeat_lost(state, now);
        }
        if self.check_joined_at.take_if(|at| *at <= now).is_some() {
            match state.generation() {
                Some(_) => out.notify(Notice::Assigned(Vec::new())),
                None => self.check_joined_at = (!self.subscription.is_empty()).then(|| now + PROBE_INTERVAL),
            }
        }
        let is_calm = self.revocation.is_none() && !state.has_events;
        if !self.is_abandoned() && self.rejoin.advance(&self.subscription, is_calm, now, out) {
            let group = self.group.consumer_group();
            tracing::warn!(target: "karafka", group, "joining again, as the coordinator did not answer in time");
        }
        if self.recreation == Some(Recreation::Wanted) && self.revocation.is_none() {
            self.revoke_all(Purpose::Recreation { backoff: Duration::ZERO }, false, out);
        }
    }

    /// librdkafka sends no second event when partitions that it has revoked are then lost.
    fn watch_revocation(&mut self, state: &BackendState, now: Instant, out: &mut Outputs) {
        if self.revocation.is_none() {
            return self.lost_topics_only &= state.assignment_lost;
        }
        self.watch_member_id(state);
        // The group waits only so long for an answer, and librdkafka learns later that it has moved on.
        let overslept = now.saturating_duration_since(self.polled_at) >= self.traits.max_poll_interval;
        let lost = overslept || self.is_revocation_a_loss(state);
        self.revocation.iter_mut().for_each(|revocation| revocation.update(lost, now, out));
    }

    /// When to call [`on_idle`](Self::on_idle) at the latest.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let recreation = match self.recreation {
            Some(Recreation::Due(at)) => Some(at),
            wanted => wanted.filter(|_| self.revocation.is_none()).map(|_| now),
        };
        earliest([
            self.is_rebalancing().then(|| now + WATCH_INTERVAL),
            self.revocation.as_ref().and_then(Revocation::deadline),
            self.lease.deadline(),
            self.rejoin.deadline().filter(|_| !self.is_abandoned()),
            self.check_joined_at,
            recreation,
        ])
    }
}
