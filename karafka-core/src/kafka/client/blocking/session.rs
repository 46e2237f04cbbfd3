//! What a [`Client`](super::Client) on its own remembers between calls, until it is reset.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::positions::Positions;
use super::stored::{Stamp, StoredOffsets};
use crate::kafka::client::{ClientCore, Librdkafka, Request};
use crate::model::error::{CommandError, KafkaError};
use crate::model::message::{Commit, Message, SeekTarget, TopicPartition};
use crate::model::protocol::{Action, Answers, Notice, RequestId};
use crate::model::subscription::InitialOffset;
use crate::model::time::{Now, earliest};
use crate::model::wakeup::Wakeup;
use crate::telemetry::events::{ErrorEvent, ErrorKind, Event, OffsetQuery, Source};

/// How long a revocation waits for its last commit.
const LAST_COMMIT: Duration = Duration::from_secs(5);
/// A drain's cap in bytes. `max_messages` is the limit that callers choose.
const DRAIN_BYTES: usize = 4 << 20;

/// What the last rebalance did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rebalance {
    assigned: Vec<TopicPartition>,
    revoked: Vec<TopicPartition>,
}

impl Rebalance {
    /// The partitions that it added.
    pub fn assigned(&self) -> &[TopicPartition] {
        &self.assigned
    }

    /// The partitions that it took. An eager rebalance takes all, and may give some back.
    pub fn revoked(&self) -> &[TopicPartition] {
        &self.revoked
    }
}

struct CommitInFlight {
    request: RequestId,
    commits: Vec<(TopicPartition, Commit)>,
    sent: Stamp,
}

pub(super) struct Session {
    pub(super) client: ClientCore<Librdkafka>,
    /// Tells this session from the client's earlier ones, so that a waiting call notices a reset.
    pub(super) serial: u64,
    pub(super) offsets: StoredOffsets,
    positions: Positions,
    /// The caller's pauses, which outlive a revocation.
    pub(super) paused: BTreeSet<TopicPartition>,
    pub(super) last_rebalance: Rebalance,
    pub(super) rebalances: u64,
    pub(super) lost: bool,
    pub(super) fatal: Option<KafkaError>,
    /// When to answer the revocation even if its commit hasn't been.
    releasing: Option<(Vec<TopicPartition>, Instant)>,
    readable: VecDeque<TopicPartition>,
    requests: u64,
    /// The answers that callers wait for.
    awaited: BTreeMap<RequestId, Option<Answers>>,
    observers_waiting: BTreeMap<RequestId, OffsetQuery>,
    commit_in_flight: Option<CommitInFlight>,
    commit_wanted: bool,
}

impl Session {
    pub(super) fn new(client: ClientCore<Librdkafka>, serial: u64, initial: InitialOffset) -> Self {
        Self {
            client,
            serial,
            offsets: StoredOffsets::default(),
            positions: Positions::new(initial),
            paused: BTreeSet::new(),
            last_rebalance: Rebalance::default(),
            rebalances: 0,
            lost: false,
            fatal: None,
            releasing: None,
            readable: VecDeque::new(),
            requests: 0,
            awaited: BTreeMap::new(),
            observers_waiting: BTreeMap::new(),
            commit_in_flight: None,
            commit_wanted: false,
        }
    }

    pub(super) fn assignment(&self) -> Vec<TopicPartition> {
        if self.is_lost() { Vec::new() } else { self.offsets.partitions().cloned().collect() }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.lost || self.client.is_assignment_lost(Instant::now())
    }

    pub(super) fn owns(&self, partition: &TopicPartition) -> bool {
        let leaving = self.releasing.as_ref().is_some_and(|(partitions, _)| partitions.contains(partition));
        self.offsets.contains(partition) && !leaving && !self.client.is_assignment_lost(Instant::now())
    }

    pub(super) fn is_releasing(&self) -> bool {
        self.releasing.is_some()
    }

    /// Serves every event.
    pub(super) fn serve(&mut self, source: &Source) {
        let now = Now::system();
        while let Some(notice) = self.client.poll(now.instant()) {
            match notice {
                Notice::Assigned(partitions) => self.assigned(partitions, source, now.instant()),
                Notice::Revoked { partitions, lost } => {
                    self.lost = lost;
                    self.commit_wanted = !lost;
                    self.releasing = Some((partitions, now.instant() + LAST_COMMIT));
                }
                Notice::Readable(partition) if !self.readable.contains(&partition) => {
                    self.readable.push_back(partition)
                }
                Notice::ClientReplaced { name } => {
                    // Under the old name, so that observers can drop what they keep by it.
                    source.emit(Event::Reset);
                    source.set_client_name(&name);
                }
                // What was stored means nothing to a later topic of the same name.
                Notice::Deleted(partitions) => partitions.iter().for_each(|partition| self.offsets.assign(partition)),
                Notice::Recreated(partitions) => {
                    partitions.iter().for_each(|partition| self.start_over(partition, source))
                }
                Notice::SessionInDoubt { silent_for } => source.report(ErrorEvent::session_in_doubt(silent_for)),
                Notice::Answer { request, result } => self.answered(request, Answers::new(result), source),
                Notice::Statistics(statistics) => drop(source.publish(statistics, now)),
                Notice::Error { error, partition } => {
                    self.fatal = self.fatal.take().or_else(|| error.is_fatal().then(|| error.clone()));
                    report(error, partition, source);
                }
                _ => {}
            }
            if self.is_releasing() {
                self.send_commit();
                self.release_if_ready(now.instant(), source);
            }
        }
        self.release_if_ready(now.instant(), source);
        self.look_up_positions(now.instant());
        self.client.sync(now.instant());
        // The commit follows the sync, which can restart a halted partition only while none is in flight. Only a
        // commit's answer confirms a classic member's session, and a caller that gets no messages asks for none.
        self.commit_wanted |= self.offsets.expire(now.instant()) | self.client.is_session_in_doubt();
        self.send_commit();
    }

    /// When to [`serve`](Self::serve) again at the latest.
    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest([self.positions.deadline(), self.client.deadline(Instant::now()), self.offsets.deadline()])
    }

    /// Returns whether the group was told.
    pub(super) fn close(self, wakeup: &Wakeup, deadline: Instant, source: &Source) -> bool {
        self.client.close(wakeup, deadline, |notice| {
            if let Notice::Error { error, partition } = notice {
                report(error, partition, source);
            }
        })
    }

    fn look_up_positions(&mut self, now: Instant) {
        while let Some(request) = self.positions.take_due(RequestId(self.requests + 1), now) {
            self.send(request);
        }
    }

    fn send(&mut self, request: Request) -> RequestId {
        self.requests += 1;
        self.client.send(RequestId(self.requests), request, Instant::now());
        RequestId(self.requests)
    }

    /// Moves a partition, and leaves it flowing or paused.
    pub(super) fn seek(&mut self, partition: &TopicPartition, to: &Commit) {
        self.positions.cancel(partition);
        self.offsets.note_seek(partition);
        self.client.set_fetch(partition.clone(), None, Some(to.clone()));
    }

    fn assigned(&mut self, partitions: Vec<TopicPartition>, source: &Source, now: Instant) {
        for partition in &partitions {
            self.offsets.assign(partition);
            self.positions.search(partition, None, now);
            if !self.paused.contains(partition) {
                self.client.set_fetch(partition.clone(), Some(true), None);
            }
        }
        source.emit(Event::Assigned { partitions: &partitions });
        // A revocation and the assignment after it are one rebalance.
        if self.rebalances.is_multiple_of(2) {
            self.last_rebalance.revoked.clear();
        }
        self.rebalances = (self.rebalances | 1) + 1;
        self.last_rebalance.assigned = partitions;
        self.lost = false;
    }

    /// For a topic that was recreated. The backend is recreated next, and goes on from this commit.
    fn start_over(&mut self, partition: &TopicPartition, source: &Source) {
        self.positions.cancel(partition);
        self.client.set_fetch(partition.clone(), Some(false), None);
        self.offsets.store_start(partition);
        self.commit_wanted = true;
        let error = ErrorEvent::new(ErrorKind::OUT_OF_RANGE, "its topic was deleted and recreated");
        source.report(error.with_partition(partition).with_consequence("reading goes on from 0"));
    }

    fn release_if_ready(&mut self, now: Instant, source: &Source) {
        let settled = self.lost || self.commit_in_flight.is_none();
        let Some((partitions, _)) = self.releasing.take_if(|(_, deadline)| settled || now >= *deadline) else { return };
        self.client.execute(Action::Release, now);
        for partition in &partitions {
            self.offsets.revoke(partition);
            self.positions.cancel(partition);
        }
        source.emit(Event::Revoked { partitions: &partitions, lost: self.lost });
        self.rebalances = (self.rebalances + 1) | 1;
        self.last_rebalance = Rebalance { assigned: Vec::new(), revoked: partitions };
    }

    /// Takes up to `limit` messages, in equal shares from the partitions that have any.
    pub(super) fn gather(&mut self, limit: usize) -> Vec<Message> {
        let mut messages = Vec::new();
        while messages.len() < limit && !self.readable.is_empty() && !self.client.is_session_in_doubt() {
            let share = ((limit - messages.len()) / self.readable.len()).max(1);
            for _ in 0..self.readable.len().min(limit - messages.len()) {
                let Some(partition) = self.readable.pop_front() else { break };
                let mut drain = self.client.drain(&partition, share, DRAIN_BYTES, Instant::now());
                self.offsets.hand_out(&drain.messages, drain.last_epoch);
                messages.append(&mut drain.messages);
                if drain.out_of_range {
                    let now = Instant::now();
                    self.positions.search(&partition, Some(drain), now);
                    self.look_up_positions(now);
                } else if drain.left > 0 {
                    self.readable.push_back(partition);
                }
            }
        }
        messages
    }

    pub(super) fn store(&mut self, message: &Message, metadata: &str) -> Result<(), CommandError> {
        let (partition, offset) = (message.topic_partition(), message.offset());
        if !self.owns(partition) {
            return Err(CommandError::NotOwner(partition.clone()));
        }
        self.offsets.store(message, metadata).then_some(()).ok_or_else(|| {
            CommandError::Refused(format!("offset {offset} of {partition} was not delivered in this assignment"))
        })
    }

    /// Commits what is stored, now or when the commit in flight has been answered.
    pub(super) fn commit(&mut self) {
        self.commit_wanted = true;
        self.send_commit();
    }

    fn send_commit(&mut self) {
        if self.commit_in_flight.is_some() || !std::mem::take(&mut self.commit_wanted) {
            return;
        }
        let (commits, sent) = self.offsets.take_unsent(self.releasing.is_some());
        if !commits.is_empty() {
            let request = self.send(Request::Commit(commits.clone()));
            self.commit_in_flight = Some(CommitInFlight { request, commits, sent });
        }
    }

    fn answered(&mut self, request: RequestId, result: Answers, source: &Source) {
        if let Some(in_flight) = self.commit_in_flight.take_if(|in_flight| in_flight.request == request) {
            for (partition, commit) in in_flight.commits {
                let refusal = result.of(&partition).err();
                self.offsets.settle(&partition, &commit, in_flight.sent, refusal.as_ref(), Instant::now());
                match refusal {
                    None => source.emit(Event::Committed { partition: &partition, commit: &commit }),
                    Some(error) => source.report(ErrorEvent::new(ErrorKind::COMMIT, error).with_partition(&partition)),
                }
            }
        } else if let Some(query) = self.observers_waiting.remove(&request) {
            query.answer(|partition| result.offset_of(partition), source);
        } else if let Some(slot) = self.awaited.get_mut(&request) {
            *slot = Some(result);
        } else {
            for (partition, position) in self.positions.answered(request, &result, source, Instant::now()) {
                self.offsets.forget_from(&partition, position.offset());
                self.seek(&partition, &position);
            }
        }
    }

    /// Sends a request whose answer the caller will [`take`](Self::take_answer).
    pub(super) fn ask(&mut self, request: Request) -> RequestId {
        let id = self.send(request);
        self.awaited.insert(id, None);
        id
    }

    pub(super) fn take_answer(&mut self, request: RequestId) -> Option<Answers> {
        self.awaited.get(&request)?.as_ref()?;
        self.awaited.remove(&request).flatten()
    }

    pub(super) fn ask_for_observer(&mut self, query: OffsetQuery) {
        let targets: Vec<_> = query.partitions.iter().map(|partition| (partition.clone(), SeekTarget::End)).collect();
        let id = self.send(Request::Offsets(targets));
        self.observers_waiting.insert(id, query);
    }
}

fn report(error: KafkaError, partition: Option<TopicPartition>, source: &Source) {
    source.report(partition.iter().fold(ErrorEvent::new(ErrorKind::CLIENT, error), ErrorEvent::with_partition));
}
