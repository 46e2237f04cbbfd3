//! How long a member may go on working without hearing from its coordinator.
//!
//! librdkafka times a session out only in a classic group, and there only between rebalances. A
//! member that is cut off at any other time would work beside its partitions' next owner.
//!
//! A KIP-848 member renews its lease by pinging the coordinator. A classic member can't: during a
//! rebalance the ping would time out behind the JoinGroup request, and break the connection. Its lease
//! runs only from a commit until the coordinator confirms one.

use std::time::{Duration, Instant};

use crate::kafka::client::backend::{Command, Pong, SessionSettings};
use crate::kafka::client::outputs::Outputs;
use crate::kafka::client::settings::{ClientTraits, GroupProtocol};
use crate::model::error::KafkaError;
use crate::model::message::{Topic, TopicPartition};
use crate::model::protocol::Notice;

/// A KIP-848 lease until the brokers have said what the session timeout is, or if they refuse to.
const SHORTEST: Duration = Duration::from_secs(5);
const PINGS_PER_LEASE: u32 = 4;

pub(super) struct Lease {
    length: Duration,
    uses_pings: bool,
    /// The topic that pings name, while they are being sent.
    pinging: Option<Topic>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The member has no partition, or no commit that the coordinator has failed to answer.
    Untimed,
    Running {
        since: Instant,
    },
    Expired,
}

impl Lease {
    pub(super) fn new(traits: ClientTraits) -> Self {
        let uses_pings = traits.protocol == GroupProtocol::Consumer;
        let length = if uses_pings { SHORTEST } else { traits.session_timeout };
        Self { length, uses_pings, pinging: None, state: State::Untimed }
    }

    pub(super) fn has_expired(&self) -> bool {
        self.state == State::Expired
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        if let State::Running { since } = self.state { Some(since + self.length) } else { None }
    }

    /// `is_first` says that the member has no other partition.
    pub(super) fn on_assign(&mut self, partitions: &[TopicPartition], is_first: bool, now: Instant, out: &mut Outputs) {
        if !self.uses_pings {
            self.end(out);
        } else if let Some(partition) = partitions.first().filter(|_| is_first) {
            self.end(out);
            (self.state, self.pinging) = (State::Running { since: now }, Some(partition.topic().clone()));
            self.pace_pings(out);
            out.command(Command::FindSessionSettings);
        }
    }

    fn pace_pings(&self, out: &mut Outputs) {
        let interval = self.length / PINGS_PER_LEASE;
        out.commands.extend(self.pinging.clone().map(|topic| Command::StartPinging { topic, interval }));
    }

    pub(super) fn on_session_settings(
        &mut self,
        settings: Result<SessionSettings, KafkaError>,
        group: &str,
        out: &mut Outputs,
    ) {
        match settings {
            // The last heartbeat that reached the coordinator may be an interval older than our last ping.
            Ok(SessionSettings { timeout, heartbeat_interval }) => {
                self.length = timeout.saturating_sub(heartbeat_interval).max(timeout / 2);
                self.pace_pings(out);
            }
            Err(error) if error.code().means_no_answer() && self.pinging.is_some() => {
                out.command(Command::FindSessionSettings);
            }
            Err(error) => {
                let lease = self.length;
                tracing::info!(target: "karafka", group, %error, ?lease, "cannot read the group's session timeout, so a short one is assumed");
            }
        }
    }

    /// The response may have been delayed anywhere, so the lease runs from when the ping was sent. One
    /// that was answered after the lease's end doesn't revive it.
    pub(super) fn on_pong(&mut self, Pong { sent, answered }: Pong) {
        if let State::Running { since } = &mut self.state
            && answered < *since + self.length
        {
            *since = sent.max(*since);
        }
    }

    pub(super) fn on_commit_sent(&mut self, now: Instant) {
        if !self.uses_pings && self.state == State::Untimed {
            self.state = State::Running { since: now };
        }
    }

    pub(super) fn on_commit_confirmed(&mut self, out: &mut Outputs) {
        if !self.uses_pings {
            self.end(out);
        }
    }

    /// Returns whether the lease has just expired.
    pub(super) fn check(&mut self, has_partitions: bool, now: Instant, out: &mut Outputs) -> bool {
        if !has_partitions {
            self.end(out);
        }
        let expires = self.deadline().is_some_and(|end| end <= now);
        if expires {
            self.state = State::Expired;
            out.notify(Notice::SessionInDoubt { silent_for: self.length });
        }
        expires
    }

    fn end(&mut self, out: &mut Outputs) {
        out.commands.extend(self.pinging.take().map(|_| Command::StopPinging));
        if std::mem::replace(&mut self.state, State::Untimed) == State::Expired {
            out.notify(Notice::SessionConfirmed);
        }
    }
}
