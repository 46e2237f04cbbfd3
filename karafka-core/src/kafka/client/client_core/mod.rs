//! The one consumer under the listener, the public [`Client`](super::Client) and the reader.

mod closing;

use std::sync::Arc;
use std::time::Instant;

use super::backend::{BackendEvent, BackendState, Command, ConsumerBackend, Request, TopicMetadata};
use super::diagnosis::{Diagnosis, advise, advise_on_batch, advise_on_outsiders_commit};
use super::librdkafka::Librdkafka;
use super::membership::{GroupMembership, StaleRequests};
use super::metadata_refresh::MetadataRefresh;
use super::outputs::{OUTAGE_PROBE, Outputs, REJOIN_PING, TOPIC_CHECK};
use super::phase::Phase;
use super::probes::{Outage, TopicCheck};
use super::requests::Requests;
use super::settings::{ClientSettings, GroupProtocol};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, GroupMetadata, TopicPartition};
use crate::model::protocol::{Action, Answer, Drained, Notice, RequestId};
use crate::model::time::earliest;
use crate::model::wakeup::Wakeup;

/// What follows when the backend refuses a command.
enum OnFailure {
    Answer(RequestId),
    AnswerRefresh,
    Fatal(&'static str),
    Ignore,
}

/// A consumer that never waits for a broker: [`poll`](Self::poll) gives notices, and
/// [`execute`](Self::execute) takes actions. It replaces a backend that can't go on.
///
/// It only connects its parts, which decide: [`GroupMembership`], [`MetadataRefresh`] and
/// [`Shutdown`](super::shutdown::Shutdown).
#[derive(derive_more::Debug)]
#[debug("ClientCore {{ group: {:?}, .. }}", settings.group)]
pub(crate) struct ClientCore<B> {
    backend: B,
    settings: Arc<ClientSettings>,
    phase: Phase,
    membership: GroupMembership,
    metadata: Option<MetadataRefresh>,
    outage: Outage,
    topic_check: TopicCheck,
    requests: Requests,
    diagnosis: Diagnosis,
    out: Outputs,
}

impl ClientCore<Librdkafka> {
    /// A client of real Kafka. `wakeup` is woken whenever there is something to poll.
    pub(crate) fn connect(
        settings: &Arc<ClientSettings>,
        wakeup: &Arc<Wakeup>,
        stale_requests: StaleRequests,
    ) -> Result<Self, KafkaError> {
        Ok(Self::new(Librdkafka::new(settings, wakeup)?, settings, stale_requests, Instant::now()))
    }

    /// A partition's turn at fetching has begun, and others wait for it to end. That shortens the next fetches.
    pub(crate) fn on_turn(&self, now: Instant) {
        self.backend.on_turn(now);
    }

    /// Leaves the group and frees the client, blocking until `deadline` at most. Returns whether the group was told.
    pub(crate) fn close(mut self, wakeup: &Wakeup, deadline: Instant, mut on_notice: impl FnMut(Notice)) -> bool {
        self.execute(Action::Close { deadline }, Instant::now());
        loop {
            let (seen, now) = (wakeup.count(), Instant::now());
            match self.poll(now) {
                Some(Notice::Closed { left }) => {
                    self.destroy(deadline);
                    return left;
                }
                Some(notice) => on_notice(notice),
                None => wakeup.wait(seen, self.deadline(now).unwrap_or(deadline)),
            }
        }
    }
}

impl<B: ConsumerBackend> ClientCore<B> {
    /// It subscribes to the topics of its subscription group, if that has any.
    pub(crate) fn new(backend: B, settings: &Arc<ClientSettings>, stale_requests: StaleRequests, now: Instant) -> Self {
        let mut client = Self {
            backend,
            settings: Arc::clone(settings),
            phase: Phase::Open,
            membership: GroupMembership::new(&settings.group, settings.traits, stale_requests, now),
            metadata: MetadataRefresh::of(&settings.group, now),
            outage: Outage::None,
            topic_check: TopicCheck::default(),
            requests: Requests::default(),
            diagnosis: Diagnosis::default(),
            out: Outputs::default(),
        };
        client.start(now);
        client
    }

    fn start(&mut self, now: Instant) {
        let (group, traits) = (&self.settings.group, self.settings.traits);
        // With patterns the first search says what to subscribe to, which saves the group a rebalance.
        if group.discovery_interval().is_none() && !group.topics().is_empty() {
            self.membership.subscribe(group.topics().to_vec(), &BackendState::default(), now, &mut self.out);
        }
        if traits.protocol == GroupProtocol::Consumer && !group.is_direct() {
            self.topic_check.schedule(now);
        }
        self.flush(now);
    }

    pub(crate) fn name(&self) -> String {
        self.backend.name()
    }

    #[cfg(feature = "__driver")]
    pub(crate) fn backend_mut(&mut self) -> &mut B {
        &mut self.backend
    }

    /// Whether every broker is down, or refuses the credentials.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.outage.is_on()
    }

    pub(crate) fn is_session_in_doubt(&self) -> bool {
        self.membership.is_session_in_doubt()
    }

    pub(crate) fn is_assignment_lost(&self, now: Instant) -> bool {
        self.membership.is_assignment_lost(&self.state(now))
    }

    pub(crate) fn group_metadata(&self) -> Result<GroupMetadata, KafkaError> {
        self.backend.state(true).member.ok_or_else(|| KafkaError::new(ErrorCode::CLOSED, "the client is closing"))
    }

    pub(crate) fn stale_requests(&self, now: Instant) -> StaleRequests {
        self.membership.stale_requests(now)
    }

    fn state(&self, now: Instant) -> BackendState {
        self.backend.state(self.membership.needs_member(now))
    }

    /// Makes the next poll look at the cluster's topics, without waiting for the interval.
    #[cfg(feature = "__driver")]
    pub(crate) fn expire_metadata(&mut self, now: Instant) {
        self.metadata.iter_mut().for_each(|metadata| metadata.expire(now));
    }

    #[cfg(feature = "__driver")]
    pub(crate) fn postpone_metadata(&mut self, until: Instant) {
        self.metadata.iter_mut().for_each(|metadata| metadata.postpone(until));
    }

    /// The next notice. Polling keeps the membership alive.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Notice> {
        loop {
            while self.out.notices.is_empty() && self.serve_event(now) {}
            let (Phase::Recreating(shutdown) | Phase::Closing(shutdown)) = &mut self.phase else {
                if self.out.notices.is_empty() {
                    self.on_idle(now);
                }
                return self.out.notices.pop_front();
            };
            if let Some(notice) = self.out.notices.pop_front() {
                match shutdown.filter(notice) {
                    None => continue,
                    needed => return needed,
                }
            }
            match shutdown.take_report() {
                None if self.advance_shutdown(now) => {}
                report => return report,
            }
        }
    }

    /// Returns whether there was an event.
    fn serve_event(&mut self, now: Instant) -> bool {
        let Some(event) = self.backend.poll() else { return false };
        let is_revocation = matches!(event, BackendEvent::Revoke(_));
        self.on_event(event, now);
        // The events behind a revocation may show that the group has moved on already.
        while is_revocation && let Some(event) = self.backend.poll() {
            self.on_event(event, now);
        }
        true
    }

    fn on_event(&mut self, event: BackendEvent, now: Instant) {
        let (membership, out) = (&mut self.membership, &mut self.out);
        match event {
            BackendEvent::Assign(partitions) => {
                if membership.on_assign(partitions.clone(), &self.backend.state(true), now, out) {
                    self.metadata.iter_mut().for_each(|metadata| metadata.on_assign(&partitions, membership, now, out));
                }
            }
            BackendEvent::Revoke(partitions) => {
                let vanished = membership.on_revoke(partitions, &self.backend.state(true), now, out);
                let waits = self.metadata.as_mut().is_some_and(|metadata| {
                    metadata.on_deleted(vanished, membership, out);
                    membership.revocation_awaits_metadata() && metadata.start(membership, now, out)
                });
                if !waits {
                    membership.announce_revocation(out);
                }
            }
            BackendEvent::Metadata(result) => self.on_metadata(result, now),
            BackendEvent::Answer { id, result } => self.on_answer(id, result, now),
            BackendEvent::SessionSettings(settings) => membership.on_session_settings(settings, out),
            BackendEvent::Pong(pong) => membership.on_pong(pong),
            BackendEvent::HeartbeatTimedOut => membership.on_heartbeat_lost(&self.backend.state(false), now),
            BackendEvent::Statistics(mut statistics) => {
                // librdkafka also lists each partition whose commit was looked up, such as the one that pings name.
                statistics.retain(|figures| membership.assigned().contains(figures.partition()));
                out.notify(Notice::Statistics(statistics));
            }
            BackendEvent::Error { error, partition } => {
                self.outage.on_error(&error, now);
                if membership.on_error(&error, &self.backend.state(false), now, out) {
                    self.report(error, partition);
                }
            }
        }
        self.flush(now);
    }

    fn on_metadata(&mut self, mut result: Result<TopicMetadata, KafkaError>, now: Instant) {
        let searches = self.settings.group.discovery_interval().is_some();
        match &mut result {
            Ok(metadata) => {
                let refusals = metadata.described.values_mut().filter_map(|result| result.as_mut().err());
                refusals.for_each(|error| *error = advise(error.clone(), &self.settings.properties));
                if searches {
                    self.outage = Outage::None;
                }
            }
            // An outage has been reported already, and named topics are read all the same.
            Err(error) if (searches && !self.outage.is_on()) || error.is_fatal() => {
                self.report(error.clone().during("cannot look for topics"), None);
            }
            Err(_) => {}
        }
        let (Some(metadata), membership, out) = (&mut self.metadata, &mut self.membership, &mut self.out) else {
            return;
        };
        metadata.on_answer(result.ok(), membership, now, out);
        if self.phase.is_open()
            && let Some(topics) = metadata.new_subscription(membership.subscription())
        {
            membership.resubscribe(topics, &self.backend.state(true), now, out);
        }
        if !metadata.is_in_flight() {
            membership.announce_revocation(out);
        }
    }

    fn on_answer(&mut self, id: RequestId, mut result: Answer, now: Instant) {
        if result.iter().flatten().any(|(_, found)| found.is_ok()) {
            self.diagnosis.forget();
        }
        match id {
            TOPIC_CHECK => {
                return self.topic_check.on_answer(result, now).into_iter().for_each(|error| self.report(error, None));
            }
            REJOIN_PING => return self.membership.on_rejoin_ping_answered(&result, now),
            // The user hears of this answer too, which tells it that the outage is over.
            OUTAGE_PROBE => self.outage.on_probe_answered(&result, now),
            _ => {}
        }
        let is_commit = self.requests.on_answer(id);
        if is_commit {
            self.membership.on_commit_answered(&result, now, &mut self.out);
        }
        let errors: Vec<_> = match &mut result {
            Ok(entries) => entries.iter_mut().filter_map(|(_, result)| result.as_mut().err()).collect(),
            Err(error) => vec![error],
        };
        for error in errors {
            let Some(metadata) = &mut self.metadata else { break };
            metadata.on_error(error, None);
            if error.code() == ErrorCode::TOPIC_AUTHORIZATION {
                *error = advise(error.clone(), &self.settings.properties);
            } else if is_commit && self.settings.group.is_direct() && error.code().means_ownership_in_doubt() {
                *error = advise_on_outsiders_commit(error.clone(), self.settings.group.consumer_group());
            }
        }
        self.out.notify(Notice::Answer { request: id, result });
    }

    /// Runs the timers. All of the backend's events have been served.
    fn on_idle(&mut self, now: Instant) {
        if !self.phase.is_open() {
            return;
        }
        let state = self.state(now);
        let (membership, out) = (&mut self.membership, &mut self.out);
        membership.on_idle(&state, now, out);
        self.outage.probe_if_due(membership, now, out);
        self.topic_check.send_if_due(self.settings.group.topics(), membership, now, out);
        std::mem::take(&mut self.requests.held).into_iter().for_each(|(id, request)| self.send(id, request, now));
        self.out.notices.extend(self.backend.take_readable().into_iter().map(Notice::Readable));
        self.recreate_if_due(now);
    }

    /// Carries out an action. A notice that it returns must be taken in before any other.
    pub(crate) fn execute(&mut self, action: Action, now: Instant) -> Option<Notice> {
        match action {
            Action::Fetch { partition, from, epoch } => {
                self.set_fetch(partition, Some(true), Some(Commit::new(from).with_leader_epoch(epoch)));
            }
            Action::Pause { partition } => self.set_fetch(partition, Some(false), None),
            Action::Drain { partition, max_messages, max_bytes } => {
                return Some(Notice::Drained(self.drain(&partition, max_messages, max_bytes, now)));
            }
            Action::FindCommitted { request, partitions } => self.send(request, Request::Committed(partitions), now),
            Action::FindOffsets { request, targets } => self.send(request, Request::Offsets(targets), now),
            Action::Commit { request, commits } => self.send(request, Request::Commit(commits), now),
            Action::Identify { request } => {
                let result = self.membership.identity(self.backend.state(true));
                return Some(Notice::Identified { request, result });
            }
            Action::Release => {
                self.membership.release(&self.state(now), now, &mut self.out);
                self.flush(now);
            }
            Action::Close { deadline } => {
                let mut shutdown = match std::mem::replace(&mut self.phase, Phase::Closed) {
                    Phase::Recreating(shutdown) | Phase::Closing(shutdown) => shutdown,
                    Phase::Open => self.begin_shutdown(now, deadline),
                    Phase::Closed => {
                        self.out.notify(Notice::Closed { left: false });
                        return None;
                    }
                };
                shutdown.set_deadline(now, deadline);
                self.phase = Phase::Closing(shutdown);
            }
        }
        None
    }

    /// For a client without a subscription: takes on partitions, paused.
    pub(crate) fn assign(&mut self, partitions: &[TopicPartition]) -> Result<(), KafkaError> {
        self.backend.execute(Command::Assign(partitions.to_vec())).map(|()| self.membership.note_assigned(partitions))
    }

    /// See [`Command::Fetch`]. It takes effect with the next [`sync`](Self::sync).
    pub(crate) fn set_fetch(&mut self, partition: TopicPartition, enabled: Option<bool>, from: Option<Commit>) {
        if let Err(error) = self.backend.execute(Command::Fetch { partition, enabled, from }) {
            self.report(error, None);
        }
    }

    pub(crate) fn drain(
        &mut self,
        partition: &TopicPartition,
        max_messages: usize,
        max_bytes: usize,
        now: Instant,
    ) -> Drained {
        let (mut drained, errors) = self.backend.drain(partition, max_messages, max_bytes);
        drained.failure = drained.failure.map(|error| advise(advise_on_batch(error), &self.settings.properties));
        errors.into_iter().for_each(|error| self.report(advise_on_batch(error), Some(partition.clone())));
        if drained.out_of_range
            && let Some(metadata) = &mut self.metadata
        {
            metadata.on_out_of_range(&self.membership, now, &mut self.out);
            self.flush(now);
        }
        drained
    }

    /// Sends a request, now or once it may be. The answer comes as a notice. The caller keeps at most one
    /// commit in flight, since two can land in the wrong order, and commits only for its own partitions.
    ///
    /// Nothing below the caller checks that a partition is ours: librdkafka sends a commit for any partition, and the
    /// broker stores it.
    pub(crate) fn send(&mut self, id: RequestId, request: Request, now: Instant) {
        let is_open = self.phase.is_open();
        let must_wait = match request {
            Request::Commit(_) => {
                let lost = || KafkaError::new(ErrorCode::ASSIGNMENT_LOST, "the client has given up its partitions");
                let state = self.backend.state(self.membership.commit_needs_member(now));
                let allowed = if is_open { self.membership.begin_commit(&state, now) } else { Err(lost()) };
                if let Err(error) = allowed {
                    return self.out.notify(Notice::Answer { request: id, result: Err(error) });
                }
                false
            }
            Request::Committed(_) => self.membership.is_evicted(),
            Request::Offsets(_) | Request::HighWatermark(_) => {
                self.metadata.as_ref().is_some_and(MetadataRefresh::holds_lookups)
            }
            Request::Partitions(_) | Request::Ping(_) => false,
        };
        if matches!(self.phase, Phase::Closed) {
            let result = Err(KafkaError::new(ErrorCode::CLOSED, "the client is closed"));
            return self.out.notify(Notice::Answer { request: id, result });
        } else if must_wait || !is_open {
            return self.requests.held.push((id, request));
        }
        self.requests.on_sent(id, &request);
        self.out.send(id, request);
        self.flush(now);
    }

    /// Ends a round of polls and actions: applies the fetches, pauses and seeks that were asked for,
    /// and refreshes the metadata if that is due.
    pub(crate) fn sync(&mut self, now: Instant) {
        if !self.phase.is_open() {
            return;
        }
        if let Some(metadata) = &mut self.metadata {
            metadata.start_if_due(&self.membership, self.outage.is_on(), now, &mut self.out);
            self.flush(now);
        }
        let may_reassign = self.membership.revoking().is_none() && !self.requests.is_committing();
        if let Err(error) = self.backend.sync(may_reassign, now) {
            self.report(error.during("cannot pause, resume or seek"), None);
        }
    }

    /// When to poll and sync at the latest, if the backend has nothing to say before.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        match &self.phase {
            _ if !self.out.notices.is_empty() => Some(now),
            Phase::Recreating(shutdown) | Phase::Closing(shutdown) => Some(shutdown.next_poll(now)),
            Phase::Closed => None,
            Phase::Open => earliest([
                self.backend.deadline(now),
                self.membership.deadline(now),
                self.metadata.as_ref().and_then(|metadata| metadata.deadline(&self.membership, self.outage.is_on())),
                self.outage.deadline(),
                self.topic_check.deadline(),
            ]),
        }
    }

    /// Passes the commands on to the backend.
    fn flush(&mut self, now: Instant) {
        while let Some(command) = self.out.commands.pop_front() {
            let on_failure = match command {
                Command::Send { id, .. } => OnFailure::Answer(id),
                Command::RefreshMetadata { .. } => OnFailure::AnswerRefresh,
                // The lease then stays short.
                Command::FindSessionSettings => OnFailure::Ignore,
                Command::Assign(_) | Command::Unassign(_) if self.membership.is_abandoned() => OnFailure::Ignore,
                Command::Assign(_) | Command::Unassign(_) => OnFailure::Fatal("cannot change the assignment"),
                Command::Subscribe(_) | Command::Unsubscribe => OnFailure::Fatal("cannot change the subscription"),
                _ => OnFailure::Fatal("the consumer has failed"),
            };
            match (self.backend.execute(command), on_failure) {
                (Ok(()), _) | (_, OnFailure::Ignore) => {}
                (Err(error), OnFailure::Answer(id)) => self.on_answer(id, Err(error), now),
                (Err(error), OnFailure::AnswerRefresh) => self.on_metadata(Err(error), now),
                (Err(error), OnFailure::Fatal(context)) => self.report(error.during(context).into_fatal(), None),
            }
        }
    }

    fn report(&mut self, error: KafkaError, partition: Option<TopicPartition>) {
        if !self.metadata.as_mut().is_some_and(|metadata| metadata.on_error(&error, partition.as_ref())) {
            let error = self.diagnosis.explain(error, &self.settings.properties);
            self.out.notify(Notice::Error { error, partition });
        }
    }

    /// Frees the client after [`Notice::Closed`], blocking until `deadline` at most.
    pub(crate) fn destroy(self, deadline: Instant) {
        self.backend.destroy(deadline);
    }
}
