//! What can come between a process and its groups' coordinators.

use std::time::Duration;

use karafka_core::driver::{GroupProtocol, fatal};
use karafka_core::{ErrorCode, KafkaError};

use super::client::{Client, timed_out};
use super::librdkafka::Instance;
use super::{Due, SimulatedCluster};
use crate::history::Fact;

const ALL_BROKERS_DOWN: ErrorCode = ErrorCode::new(-187);
const FENCED_INSTANCE_ID: ErrorCode = ErrorCode::new(82);

impl SimulatedCluster {
    fn instances_of(&mut self, member: u32) -> Vec<Instance> {
        let clients = self.clients.iter_mut().filter(|((process, _), _)| *process == member);
        clients.map(|(_, client)| client.backend().instance).collect()
    }

    /// Ends a process without a word to its groups, which notice after `session`.
    pub(crate) fn crash(&mut self, member: u32, session: Duration) {
        self.transactions.crashed.insert(member);
        self.last_rebalance = self.writer.elapsed();
        for instance in self.instances_of(member) {
            let Some(client) = self.clients.remove(&instance.client) else { continue };
            client.audit.partitions().for_each(|partition| self.writer.write(member, partition, Fact::Lost));
            self.schedule(session, Due::Evict(instance));
        }
    }

    /// Throws a process out of its groups. Its heartbeats are late, so it goes on as an owner for a while.
    pub(crate) fn evict(&mut self, member: u32, unaware_for: Duration) {
        let until = self.writer.elapsed() + unaware_for;
        for instance in self.instances_of(member) {
            if self.drop_member(instance) {
                self.client_of(instance)
                    .into_iter()
                    .for_each(|client| client.link.silent_until = until.max(client.link.silent_until));
                self.schedule(unaware_for, Due::Heartbeat(instance));
            }
        }
    }

    /// Nothing that a process sends reaches its coordinators for a while, though it can still fetch.
    pub(crate) fn cut_off(&mut self, member: u32, time: Duration) {
        let until = self.writer.elapsed() + time;
        for instance in self.instances_of(member) {
            let Some(client) = self.client_of(instance) else { continue };
            (client.link.cut_until, client.link.silent_until) = (until, until.max(client.link.silent_until));
            client.backend().push_error(timed_out());
            if time >= self.settings.session_timeout {
                self.schedule(self.settings.session_timeout, Due::SessionEnds(instance));
            }
            self.schedule(time, Due::Reconnect(instance.client));
        }
    }

    /// librdkafka times a session out itself only in a classic group, and only between rebalances.
    pub(super) fn session_ends(&mut self, instance: Instance) {
        let name = self.client_of(instance).map(|client| client.backend().member.group().to_owned());
        let notices = self.settings.protocol != GroupProtocol::Consumer
            && name.is_some_and(|name| !self.is_group_unsettled(&name));
        if self.drop_member(instance)
            && notices
            && let Some(client) = self.client_of(instance)
        {
            client.backend().member.on_evicted(false);
        }
    }

    /// A static member's request from its old connection may arrive after those on its new one, and fence it.
    pub(super) fn reconnect(&mut self, id: super::ClientId) {
        let is_fenced = self.settings.is_static && self.random.usize(..3) == 0;
        let Some(client) = self.clients.get_mut(&id) else { return };
        let instance = client.backend().instance;
        if is_fenced && client.backend().member.joined().is_some() {
            self.writer.note(id.0, None, "is fenced by a request of its own");
            client.audit.on_dropped_out();
            client.backend().push_error(timed_out());
            client.backend().push_error(fatal(KafkaError::new(FENCED_INSTANCE_ID, "fenced instance id")));
        }
        self.schedule(Duration::ZERO, Due::Heartbeat(instance));
    }

    /// No request is answered until the conditions changes.
    pub(crate) fn begin_outage(&mut self) {
        self.conditions.outage = true;
        let error = KafkaError::new(ALL_BROKERS_DOWN, "all brokers are down");
        self.clients.values_mut().map(Client::backend).for_each(|backend| backend.push_error(error.clone()));
    }
}
