//! Sends commits: one at a time, on the interval or when one is wanted, and again until they arrive.

use std::time::{Duration, Instant};

use super::Engine;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, TopicPartition};
use crate::model::protocol::{Action, Answers, RequestId};
use crate::model::time::{after, broker_backoff};
use crate::routing::handler::AssignmentId;
use crate::telemetry::events::{ErrorEvent, ErrorKind, Phase};

pub(super) const ROUTINE_REFUSALS: u32 = 5;

/// How often to look for commits that haven't been sent since the last look. Kafka deletes an idle
/// commit after `offsets.retention.minutes`, which can be as short as one.
const RENEWAL: Duration = Duration::from_secs(10);
/// Renewing a transactional partition's commit takes a transaction, so only about this many are renewed each time.
const TRANSACTIONS_PER_RENEWAL: usize = 32;

pub(super) struct Committer {
    in_flight: Option<(RequestId, Vec<(AssignmentId, Commit)>)>,
    due: Instant,
    renew_at: Instant,
    /// How often it has looked for commits to renew.
    renewals: usize,
    /// Consecutive failed requests. After a failure, even an urgent commit waits for `due`.
    failures: u32,
    /// There was nothing to commit, no job was running, and nothing has happened since.
    pub(super) idle: bool,
}

impl Committer {
    pub(super) fn new(now: Instant, interval: Duration) -> Self {
        Self {
            in_flight: None,
            due: after(now, interval),
            renew_at: now + RENEWAL,
            renewals: 0,
            failures: 0,
            idle: true,
        }
    }

    pub(super) fn next_renewal(&self) -> Instant {
        self.renew_at
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        (self.in_flight.is_none() && !self.idle).then_some(self.due)
    }

    pub(super) fn awaits(&self, request: RequestId) -> bool {
        self.in_flight.as_ref().is_some_and(|(in_flight, _)| *in_flight == request)
    }
}

impl Engine {
    #[cfg(feature = "__driver")]
    pub(crate) fn postpone_renewals(&mut self, until: Instant) {
        self.committer.renew_at = self.committer.renew_at.max(until);
    }

    pub(super) fn renew_commits_if_due(&mut self) {
        if self.env.instant() < self.committer.renew_at {
            return;
        }
        self.committer.renew_at = self.env.instant() + RENEWAL;
        self.committer.renewals += 1;
        let transactional = self.partitions.values().filter(|entry| entry.processor.is_transactional()).count();
        let stride = transactional.div_ceil(TRANSACTIONS_PER_RENEWAL);
        for (index, id) in self.partitions.keys().copied().enumerate().collect::<Vec<_>>() {
            let processor = &self.partitions[&id].processor;
            // No commit may follow a handover's final one. A quiet group member still owns its partitions, but a
            // quiet process with manually assigned ones would overwrite its successor's commits.
            let last_phase = if self.services.group.is_direct() { Phase::Running } else { Phase::Quiet };
            let stays = self.phase() <= last_phase && !self.is_being_revoked(processor.partition());
            let has_turn = !processor.is_transactional() || (index + self.committer.renewals).is_multiple_of(stride);
            if stays
                && has_turn
                && self.partitions.get_mut(&id).is_some_and(|entry| entry.processor.renew_commit_if_idle())
            {
                self.env.commit_wanted = true;
                self.dirty.push(id);
            }
        }
    }

    pub(super) fn commit_if_due(&mut self) {
        let (committer, env) = (&mut self.committer, &mut self.env);
        let due = (!committer.idle && committer.due <= env.instant()) || (env.commit_wanted && committer.failures == 0);
        if !due || committer.in_flight.is_some() {
            return;
        }
        (committer.due, env.commit_wanted) = (after(env.instant(), env.settings.commit_interval), false);
        let (mut sent, mut commits) = (Vec::new(), Vec::new());
        for (id, entry) in &mut self.partitions {
            let held = entry.processor.held_bytes();
            if let Some(commit) = entry.processor.prepare_commit(env) {
                sent.push((*id, commit.clone()));
                commits.push((entry.processor.partition().clone(), commit));
            }
            if entry.processor.held_bytes() != held {
                self.dirty.push(*id);
            }
        }
        committer.idle = commits.is_empty() && self.partitions.values().all(|entry| entry.processor.running() == 0);
        if commits.is_empty() {
            committer.failures = 0;
        } else {
            let request = env.request();
            committer.in_flight = Some((request, sent));
            env.actions.push_back(Action::Commit { request, commits });
        }
    }

    pub(super) fn commit_answered(&mut self, answers: &Answers) {
        let Some((_, sent)) = self.committer.in_flight.take() else { return };
        let mut failures: Vec<(KafkaError, Vec<TopicPartition>)> = Vec::new();
        let mut lost = Vec::new();
        for (id, commit) in sent {
            let Some(processor) = self.partitions.get_mut(&id).map(|entry| &mut entry.processor) else { continue };
            let result = answers.of(processor.partition()).map(drop);
            if let Err(error) = &result {
                lost.extend((error.code() == ErrorCode::ASSIGNMENT_LOST).then(|| processor.partition().clone()));
                match failures.iter_mut().find(|(known, _)| known == error) {
                    Some((_, partitions)) => partitions.push(processor.partition().clone()),
                    None => failures.push((error.clone(), vec![processor.partition().clone()])),
                }
            }
            let awaited = processor.waits_for_commit();
            processor.commit_answered(commit, result, &mut self.env);
            if awaited || processor.waits_for_commit() {
                self.dirty.push(id);
            }
        }
        let committer = &mut self.committer;
        committer.failures = if failures.is_empty() { 0 } else { committer.failures.saturating_add(1) };
        if !failures.is_empty() {
            committer.due =
                self.env.instant() + broker_backoff(committer.failures - 1).min(self.env.settings.commit_interval);
        }
        // Every rebalance rejects a commit or two, so that is reported only if it goes on.
        failures.retain(|(error, _)| !error.code().means_ownership_in_doubt() || committer.failures > ROUTINE_REFUSALS);
        for (error, partitions) in failures {
            let others = if partitions.len() > 1 {
                format!(" this and {} other partitions", partitions.len() - 1)
            } else {
                String::new()
            };
            let consequence = if error.code() == ErrorCode::METADATA_TOO_LARGE {
                "it is sent again with less metadata; lower the route's metadata limit to the broker's offset.metadata.max.bytes"
            } else {
                "it is tried again"
            };
            let error = ErrorEvent::new(ErrorKind::COMMIT, error.during(format_args!("cannot commit{others}")));
            self.env.source.report(error.with_partition(&partitions[0]).with_consequence(consequence));
        }
        self.reassign(lost);
    }
}
