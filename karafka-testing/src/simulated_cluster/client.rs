//! One simulated client: the production listener on the model of librdkafka, and the brokers'
//! answers to its requests.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use karafka_core::driver::{BackendEvent, Command, Listener, Next, Pong, Request, RequestId, SessionSettings};
use karafka_core::{Commit, ErrorCode, KafkaError, Now, PartitionStatistics, Statistics, TopicPartition};

use super::audit::Audit;
use super::librdkafka::{Instance, Joined, Librdkafka, Outgoing};
use super::{ClientId, Due, SimulatedCluster};
use crate::history::{Guarantee, Violation};

/// So many turns without the time moving on mean that a listener is spinning.
const MOST_TURNS_AT_ONCE: usize = 100_000;
/// As a share of the session timeout.
const HEARTBEATS_PER_SESSION: u32 = 6;

pub(super) struct Client {
    pub(super) listener: Listener<Librdkafka>,
    /// When it wants its next turn.
    pub(super) deadline: Option<Instant>,
    pub(super) audit: Audit,
    pub(super) link: Link,
    /// The consumer that the cluster last heard from.
    instance: Instance,
    ping_interval: Option<Duration>,
    /// Tells the current series of pings from earlier ones.
    ping_series: u64,
    /// One thread looks up commits and metadata, so their answers come in order.
    lookups: VecDeque<BackendEvent>,
}

/// A client's connection to its group's coordinator, in time since the run began.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    /// Its heartbeats are late until then.
    pub(super) silent_until: Duration,
    /// Its other requests are lost too until then.
    pub(super) cut_until: Duration,
}

impl Client {
    pub(super) fn new(mut listener: Listener<Librdkafka>) -> Self {
        let (instance, audit, link) = (listener.backend().instance, Audit::default(), Link::default());
        Self {
            listener,
            deadline: None,
            audit,
            link,
            instance,
            ping_interval: None,
            ping_series: 0,
            lookups: VecDeque::new(),
        }
    }

    pub(super) fn backend(&mut self) -> &mut Librdkafka {
        self.listener.backend()
    }
}

pub(super) fn timed_out() -> KafkaError {
    KafkaError::new(ErrorCode::TIMED_OUT, "timed out")
}

impl SimulatedCluster {
    /// The client, unless this consumer of its has been closed.
    pub(super) fn client_of(&mut self, instance: Instance) -> Option<&mut Client> {
        self.clients.get_mut(&instance.client).filter(|client| client.instance == instance)
    }

    /// Sends each client statistics, in which `change` has the last word.
    pub(crate) fn report_statistics(&mut self, mut change: impl FnMut(&mut PartitionStatistics)) {
        use karafka_core::driver::ConsumerBackend;
        for backend in self.clients.values_mut().map(Client::backend) {
            let figures = backend.ends().map(|(partition, end)| {
                let mut figures = PartitionStatistics::new(partition.clone());
                end.into_iter().for_each(|end| figures.set_end_offset(end));
                change(&mut figures);
                figures
            });
            backend.push(BackendEvent::Statistics(Statistics::new(backend.name(), figures.collect())));
        }
    }

    /// Gives a listener turns until it has nothing more to do.
    pub(super) fn serve(&mut self, id: ClientId, now: Now) {
        for _ in 0..MOST_TURNS_AT_ONCE {
            let Some(client) = self.clients.get_mut(&id) else { return };
            let (first_entry, next) = (self.writer.len(), client.listener.turn(|| now));
            self.most_held = self.most_held.max(client.listener.machine().held_bytes());
            let (instance, old) = (client.backend().instance, client.instance);
            if instance != old {
                (client.instance, client.ping_interval) = (instance, None);
                client.lookups.clear();
                client.audit.on_recreated();
                self.fall_silent(old);
            }
            self.send_requests(instance);
            self.audit_turn(id, first_entry);
            let Next::TurnAt(deadline) = next else { return self.finish(id) };
            let Some(client) = self.clients.get_mut(&id) else { return };
            client.deadline = deadline;
            if deadline.is_none_or(|at| at > now.instant()) && !client.backend().has_events() {
                return;
            }
        }
        let what = format!("at {:?}, the listener of member {} spins", self.writer.elapsed(), id.0);
        self.violation.get_or_insert(Violation::new(Guarantee::NoSilentStall, what));
        self.crash(id.0, Duration::ZERO);
    }

    fn finish(&mut self, id: ClientId) {
        let Some(Client { listener, instance, .. }) = self.clients.remove(&id) else { return };
        self.outcomes.push((id.0, self.writer.elapsed(), listener.finish()));
        self.fall_silent(instance);
        // One subscription group that stops takes the others with it.
        self.machines().filter(|((member, _), _)| *member == id.0).for_each(|(_, machine)| machine.stop());
    }

    fn send_requests(&mut self, instance: Instance) {
        let Some(backend) = self.client_of(instance).map(Client::backend) else { return };
        let (outgoing, has_news) = (std::mem::take(&mut backend.outgoing), backend.member.take_news());
        for outgoing in outgoing {
            match outgoing {
                Outgoing::Fetch(partition) => self.fetch(instance.client, &partition),
                Outgoing::Command(command, joined) => self.carry_out(instance, command, joined),
            }
        }
        if has_news {
            self.schedule(Duration::ZERO, Due::Heartbeat(instance));
        }
    }

    fn carry_out(&mut self, instance: Instance, command: Command, joined: Option<Joined>) {
        let session = self.settings.session_timeout;
        let Some(client) = self.client_of(instance) else { return };
        match command {
            Command::Send { id, request, timeout } => self.send(instance, id, request, joined, timeout),
            Command::RefreshMetadata { query, .. } => {
                client.audit.on_metadata_request();
                let result = if self.chance(self.conditions.failures) {
                    Err(timed_out())
                } else {
                    Ok(self.metadata(instance, query))
                };
                self.answer_lookup(instance, BackendEvent::Metadata(result));
            }
            Command::FindSessionSettings => {
                let settings =
                    SessionSettings { timeout: session, heartbeat_interval: session / HEARTBEATS_PER_SESSION };
                self.answer(instance, BackendEvent::SessionSettings(Ok(settings)));
            }
            Command::StartPinging { interval, .. } => {
                (client.ping_interval, client.ping_series) = (Some(interval), client.ping_series + 1);
                let series = client.ping_series;
                self.ping(instance, series);
            }
            Command::StopPinging => client.ping_interval = None,
            other => panic!("the simulated cluster can't carry out {other:?}"),
        }
    }

    pub(super) fn send(
        &mut self,
        instance: Instance,
        id: RequestId,
        request: Request,
        joined: Option<Joined>,
        timeout: Duration,
    ) {
        let now = self.writer.elapsed();
        let Some(client) = self.client_of(instance) else { return };
        let (cut_for, name) = (client.link.cut_until.saturating_sub(now), client.backend().member.group().to_owned());
        let absent = || KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "unknown topic or partition");
        let (found, is_lookup): (Vec<(_, Result<Option<Commit>, _>)>, _) = match request {
            Request::Commit(_) | Request::Committed(_) | Request::Ping(_) if !cut_for.is_zero() => {
                let failure = BackendEvent::Answer { id, result: Err(timed_out()) };
                return self.schedule(timeout.min(cut_for), Due::Event(instance, failure));
            }
            Request::Commit(commits) => return self.send_commit(instance, id, commits, joined),
            Request::Committed(partitions) if self.transactions.is_pending(&name, &partitions) => {
                return self.postpone_lookup(instance, id, partitions, timeout);
            }
            Request::Committed(partitions) => {
                let commit = |partition: &TopicPartition| self.groups.get(&name)?.commit(partition).cloned();
                (partitions.into_iter().map(|partition| (partition.clone(), Ok(commit(&partition)))).collect(), true)
            }
            Request::Ping(_) => (Vec::new(), true),
            Request::Offsets(targets) => {
                let find =
                    |partition: &_, target| self.logs.get(partition).map(|log| log.find(target)).ok_or_else(absent);
                (
                    targets
                        .into_iter()
                        .map(|(partition, target)| (partition.clone(), find(&partition, target)))
                        .collect(),
                    false,
                )
            }
            Request::Partitions(_) | Request::HighWatermark(_) => {
                panic!("only a reader asks that, and none is simulated")
            }
        };
        let result = if self.chance(self.conditions.failures) { Err(timed_out()) } else { Ok(found) };
        let event = BackendEvent::Answer { id, result };
        if is_lookup { self.answer_lookup(instance, event) } else { self.answer(instance, event) }
    }

    pub(super) fn answer(&mut self, instance: Instance, event: BackendEvent) {
        let wait = self.latency();
        self.schedule(wait, Due::Event(instance, event));
    }

    fn answer_lookup(&mut self, instance: Instance, event: BackendEvent) {
        let wait = self.latency();
        let Some(client) = self.client_of(instance) else { return };
        client.lookups.push_back(event);
        self.schedule(wait, Due::Lookup(instance));
    }

    pub(super) fn deliver_lookup(&mut self, instance: Instance) {
        let now = self.writer.elapsed();
        let Some(client) = self.client_of(instance) else { return };
        let Some(event) = client.lookups.pop_front() else { return };
        if let BackendEvent::Metadata(result) = &event {
            client.audit.on_metadata_answer(result.as_ref().ok(), now);
        }
        client.backend().push(event);
    }

    /// A KIP-848 member pings its coordinator. One that is cut off also gives up on a heartbeat.
    pub(super) fn ping(&mut self, instance: Instance, series: u64) {
        let (now, sent, is_outage) = (self.writer.elapsed(), self.now().instant(), self.conditions.outage);
        let Some(client) = self.client_of(instance).filter(|client| client.ping_series == series) else { return };
        let Some(interval) = client.ping_interval else { return };
        if is_outage || now < client.link.cut_until {
            client.audit.excuse_losses();
            client.backend().push(BackendEvent::HeartbeatTimedOut);
        } else {
            client.backend().push(BackendEvent::Pong(Pong { sent, answered: sent }));
        }
        self.schedule(interval, Due::Ping(instance, series));
    }

    /// Wakes the fetches that wait for a partition to change.
    pub(super) fn grown(&mut self, partition: &TopicPartition) {
        self.clients.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.fetch(id, partition));
    }

    fn fetch(&mut self, id: ClientId, partition: &TopicPartition) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        if client.backend().begin_fetch(partition) {
            let (instance, wait) =
                (client.instance, Duration::from_millis(self.random.u64(..=self.conditions.latency)));
            self.schedule(wait, Due::Fetched(instance, partition.clone()));
        }
    }

    pub(super) fn fetched(&mut self, instance: Instance, partition: &TopicPartition) {
        let repeats = if self.chance(self.conditions.repeats) { self.random.usize(1..10) } else { 0 };
        let Some(client) = self.clients.get_mut(&instance.client).filter(|client| client.instance == instance) else {
            return;
        };
        let log = self.logs.get(partition);
        if let (true, Some(log)) = (client.backend().end_fetch(partition, log, repeats), log) {
            // A seek may have gone back to messages that retention took just before.
            self.writer.write(0, partition, crate::history::Fact::Expired { below: log.start.get() });
        }
    }
}
