//! Assigns and revokes partitions, and takes the engine from running to stopped.

use std::time::{Duration, Instant};

use super::partition::handover::Departure;
use super::processor::{Loss, PartitionProcessor};
use super::{Engine, Entry, reserve};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::TopicPartition;
use crate::model::protocol::Action;
use crate::model::time::after;
use crate::telemetry::events::{ErrorEvent, ErrorKind, Event, Phase};
use crate::telemetry::run_error::RunError;

/// The partitions that the current rebalance is waiting for.
struct Revoking {
    partitions: Vec<TopicPartition>,
    deadline: Instant,
}

pub(super) struct Membership {
    pub(super) phase: Phase,
    revoking: Option<Revoking>,
    stop_deadline: Option<Instant>,
    closing: bool,
    pub(super) joined: bool,
    /// The manually assigned topics and partitions that the cluster doesn't have.
    pub(super) lacking: Vec<String>,
    /// The error that has cut the client off, until a broker is heard from again.
    pub(super) disconnection: Option<String>,
    /// The last error while out of the group, which may explain why the member hasn't joined.
    join_error: Option<String>,
    failed_commits: Vec<ErrorEvent>,
}

impl Membership {
    pub(super) fn new() -> Self {
        let (revoking, stop_deadline, closing, joined, lacking, disconnection, join_error, failed_commits) =
            Default::default();
        let phase = Phase::Running;
        Self { phase, revoking, stop_deadline, closing, joined, lacking, disconnection, join_error, failed_commits }
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closing
    }

    /// Why the client isn't ready for work.
    pub(super) fn problem(&self, direct: bool) -> Option<String> {
        let waiting = if direct { "it has not found its partitions yet" } else { "it has not joined its group yet" };
        let known = self.disconnection.as_ref().or(self.lacking.first());
        let why = self.join_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        known.cloned().or_else(|| (!self.joined).then(|| format!("{waiting}{why}")))
    }
}

impl Engine {
    pub(super) fn assigned(&mut self, partitions: Vec<TopicPartition>) {
        (self.membership.joined, self.membership.disconnection, self.membership.join_error) = (true, None, None);
        self.lose(partitions.iter().filter(|partition| self.names.contains_key(partition)).cloned().collect());
        self.env.source.emit(Event::Assigned { partitions: &partitions });
        for partition in partitions {
            let Some(route) = self.services.group.route_index(&partition) else {
                let error =
                    ErrorEvent::new(ErrorKind::CLIENT, "the group assigned it, but this member has no route for it");
                self.env.source.report(error.with_partition(&partition).with_consequence("nobody consumes it"));
                continue;
            };
            let mut processor = PartitionProcessor::new(partition.clone(), route, &self.services, &mut self.env);
            processor.steer(&mut self.env);
            if self.membership.phase > Phase::Running {
                let left = self.membership.stop_deadline.map(|at| at.saturating_duration_since(self.env.instant()));
                let for_leaving = reserve(self.env.settings.shutdown_timeout);
                processor.leave(Departure::Shutdown, left.map(|left| left.saturating_sub(for_leaving)), &self.env);
            }
            let id = processor.id();
            self.backpressure.add(id, partition.clone(), processor.demand(&self.env));
            self.names.insert(partition, id);
            self.partitions.insert(id, Entry { processor, timer: None });
            self.dirty.push(id);
        }
        self.backpressure.reshare();
    }

    pub(super) fn revoked(&mut self, partitions: Vec<TopicPartition>, lost: bool) {
        if lost {
            self.lose(partitions);
            (self.membership.revoking, self.membership.joined) = (None, false);
            self.env.actions.push_back(Action::Release);
            return self.reassign(self.names.keys().cloned().collect());
        }
        let within = self.revoke_limit();
        for id in partitions.iter().filter_map(|partition| self.names.get(partition)) {
            if let Some(entry) = self.partitions.get_mut(id) {
                entry.processor.leave(Departure::Revoked, Some(within), &self.env);
                self.dirty.push(*id);
            }
        }
        let deadline = after(self.env.instant(), within);
        self.membership
            .revoking
            .get_or_insert(Revoking { partitions: Vec::new(), deadline })
            .partitions
            .extend(partitions);
    }

    /// The group evicts a member that takes longer than `max.poll.interval.ms`. That clock may have run for a
    /// heartbeat interval before the member hears of the rebalance.
    pub(super) fn revoke_limit(&self) -> Duration {
        let settings = &self.env.settings;
        let poll_interval = settings.traits.max_poll_interval;
        let left = poll_interval.saturating_sub(settings.traits.rebalance_notice).max(poll_interval / 4);
        settings.revoke_timeout.min(settings.shutdown_timeout).min(left - reserve(poll_interval))
    }

    fn take(&mut self, partition: &TopicPartition) -> Option<PartitionProcessor> {
        let id = self.names.remove(partition)?;
        let Entry { processor, timer } = self.partitions.remove(&id)?;
        if let Some(at) = timer {
            self.timers.remove(&(at, id));
        }
        self.backpressure.remove(id);
        if self.membership.phase == Phase::Stopping {
            self.membership.failed_commits.extend(processor.last_commit_failure().cloned());
        }
        Some(processor)
    }

    fn lose(&mut self, partitions: Vec<TopicPartition>) {
        self.take_away(partitions, Loss::Assignment);
    }

    pub(super) fn take_away(&mut self, partitions: Vec<TopicPartition>, loss: Loss) {
        if partitions.is_empty() {
            return;
        }
        let within = self.revoke_limit();
        for partition in &partitions {
            let Some(mut processor) = self.take(partition) else { continue };
            let owes_a_commit = self.membership.phase == Phase::Stopping && loss == Loss::Assignment;
            if owes_a_commit && !processor.has_left() && processor.uncommitted(&self.env).is_some() {
                let error = ErrorEvent::new(ErrorKind::COMMIT, "the last commit failed: the assignment is lost");
                self.membership.failed_commits.push(error.with_partition(partition));
            }
            processor.lose(loss, within, &mut self.env);
        }
        self.backpressure.reshare();
        self.env.source.emit(Event::Revoked { partitions: &partitions, lost: true });
    }

    /// Restarts partitions that were lost with the membership, but that the client hasn't revoked. The client may
    /// keep them when it rejoins, and another member may have committed meanwhile.
    pub(super) fn reassign(&mut self, mut partitions: Vec<TopicPartition>) {
        self.lose(partitions.clone());

        if !partitions.is_empty() {
            partitions.retain(|partition| !self.is_being_revoked(partition));
            self.pause_and_assign(partitions);
        }
    }

    pub(super) fn pause_and_assign(&mut self, partitions: Vec<TopicPartition>) {
        self.env.actions.extend(partitions.iter().map(|partition| Action::Pause { partition: partition.clone() }));
        self.assigned(partitions);
    }

    pub(super) fn is_being_revoked(&self, partition: &TopicPartition) -> bool {
        self.time_to_release(partition).is_some()
    }

    /// How much longer the rebalance may be kept waiting, if it waits for this partition.
    pub(super) fn time_to_release(&self, partition: &TopicPartition) -> Option<Duration> {
        let revoking = self.membership.revoking.as_ref().filter(|it| it.partitions.contains(partition))?;
        Some(revoking.deadline.saturating_duration_since(self.env.instant()))
    }

    pub(super) fn client_error(&mut self, error: KafkaError, partition: Option<&TopicPartition>) {
        let cut_off = [ErrorCode::ALL_BROKERS_DOWN, ErrorCode::AUTHENTICATION].contains(&error.code());
        if cut_off || (self.membership.disconnection.is_some() && error.code() == ErrorCode::TLS_FAILED) {
            self.membership.disconnection = Some(error.to_string());
        }
        if error.is_fatal() {
            self.lose(self.names.keys().cloned().collect());
            return self.env.fail(error.into());
        }
        if let Some(id) = partition.and_then(|partition| self.names.get(partition))
            && error.code() == ErrorCode::CORRUPT_MESSAGE
        {
            self.with(*id, |processor, env| processor.met_bad_batch(&error, env));
        }
        if !self.membership.joined && !cut_off {
            self.membership.join_error = Some(error.to_string());
        }
        let kind =
            if error.code() == ErrorCode::OFFSET_OUT_OF_RANGE { ErrorKind::OUT_OF_RANGE } else { ErrorKind::CLIENT };
        self.env.source.report(partition.into_iter().fold(ErrorEvent::new(kind, error), ErrorEvent::with_partition));
    }

    /// Stops all handler calls for the reason given, or lets them go on.
    pub(super) fn doubt_session(&mut self, reason: Option<ErrorEvent>) {
        self.env.session_in_doubt = reason.as_ref().map(ToString::to_string);
        for (id, entry) in &self.partitions {
            reason.iter().for_each(|_| entry.processor.recall_jobs());
            self.dirty.push(*id);
        }
        reason.into_iter().for_each(|reason| self.env.source.report(reason));
    }

    pub(super) fn quiet(&mut self) {
        self.wind_down(Phase::Quieting, None);
    }

    pub(super) fn stop(&mut self) {
        let total = self.env.settings.shutdown_timeout;
        self.membership.stop_deadline.get_or_insert(after(self.env.instant(), total));
        self.wind_down(Phase::Stopping, Some(total - reserve(total)));
    }

    fn wind_down(&mut self, phase: Phase, within: Option<Duration>) {
        if self.membership.phase >= phase {
            return;
        }
        self.enter(phase);
        for (id, entry) in &mut self.partitions {
            entry.processor.leave(Departure::Shutdown, within, &self.env);
            self.dirty.push(*id);
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.membership.phase = phase;
        self.env.source.emit(Event::PhaseChanged { phase });
    }

    /// Releases revoked partitions, goes quiet or closes the client, once the handovers are done.
    pub(super) fn advance_membership(&mut self) {
        let (names, partitions) = (&self.names, &self.partitions);
        let has_left = |partition| names.get(partition).is_none_or(|id| partitions[id].processor.has_left());
        if self.membership.revoking.as_ref().is_some_and(|revoking| revoking.partitions.iter().all(has_left)) {
            let going = self.membership.revoking.take().map(|revoking| revoking.partitions).unwrap_or_default();
            self.dismiss(going);
            self.env.actions.push_back(Action::Release);
        }
        let winding_down =
            matches!(self.membership.phase, Phase::Quieting | Phase::Stopping) && !self.membership.closing;
        if !winding_down || !self.partitions.values().all(|entry| entry.processor.has_left()) {
            return;
        }
        let Some(deadline) = self.membership.stop_deadline else { return self.enter(Phase::Quiet) };
        self.dismiss(self.names.keys().cloned().collect());
        self.membership.closing = true;
        self.env.actions.push_back(Action::Close { deadline });
    }

    fn dismiss(&mut self, mut partitions: Vec<TopicPartition>) {
        partitions.retain(|partition| self.take(partition).map(|processor| processor.dismiss(&mut self.env)).is_some());
        self.backpressure.reshare();
        if !partitions.is_empty() {
            self.env.source.emit(Event::Revoked { partitions: &partitions, lost: false });
        }
    }

    /// Cancels whatever still runs, without a hook, a commit or an event.
    pub(crate) fn abort(&mut self) {
        self.names.clear();
        for (_, entry) in std::mem::take(&mut self.partitions) {
            entry.processor.dismiss(&mut self.env);
        }
    }

    /// The client has left the group. Says how the run went.
    pub(crate) fn closed(&mut self) -> Result<(), RunError> {
        self.enter(Phase::Stopped);
        match (self.env.fatal.clone(), &self.membership.failed_commits[..]) {
            (Some(fatal), _) => Err(fatal),
            (None, []) => Ok(()),
            (None, failed) => Err(RunError::LastCommitFailed(failed.to_vec())),
        }
    }
}
