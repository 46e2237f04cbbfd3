//! How long a member may go on working without a word from its coordinator.
//!
//! librdkafka times a session out only in a classic group, and there only between rebalances. A
//! member that is cut off at any other time would work beside its partitions' next owner.

use std::time::{Duration, Instant};

use super::{Connection, QUERY_TIMEOUT};
use crate::client::settings::ClientTraits;
use crate::error::KafkaError;
use crate::message::TopicPartition;
use crate::native::{Pinger, Pong, SessionSettings};
use crate::protocol::{Answer, Notice};

/// A KIP-848 lease until the brokers have said what the session is, or if they refuse to.
const SHORTEST: Duration = Duration::from_secs(5);
const PINGS_PER_LEASE: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lease {
    length: Duration,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The member has no partition, or nothing that the coordinator has failed to answer.
    Untimed,
    /// It runs from this moment.
    Running(Instant),
    Expired,
}

impl Lease {
    pub(super) fn new(traits: ClientTraits) -> Self {
        Self { length: if traits.broker_assigns { SHORTEST } else { traits.session_timeout }, state: State::Untimed }
    }

    /// The last heartbeat that arrived may be an interval older than the last answer of ours.
    fn fit(&mut self, SessionSettings { timeout, heartbeat_interval }: SessionSettings) {
        self.length = timeout.saturating_sub(heartbeat_interval).max(timeout / 2);
    }

    fn start(&mut self, at: Instant) {
        if self.state == State::Untimed {
            self.state = State::Running(at);
        }
    }

    fn expire(&mut self, now: Instant) {
        if matches!(self.state, State::Running(since) if now.duration_since(since) >= self.length) {
            self.state = State::Expired;
        }
    }

    /// The answer may have waited anywhere, so the lease runs from when the ping was sent.
    fn extend(&mut self, Pong { sent, answered }: Pong) {
        self.expire(answered);
        if let State::Running(since) = self.state {
            self.state = State::Running(sent.max(since));
        }
    }
}

impl Connection {
    /// Whether the group may have given its partitions to others, so that nothing should be handled.
    pub(crate) fn session_in_doubt(&self) -> bool {
        self.lease.state == State::Expired
    }

    /// An assignment is about to be accepted.
    pub(super) fn renew_lease(&mut self, assigned: &[TopicPartition]) {
        if !self.settings.traits.broker_assigns {
            return self.end_lease();
        }
        let Some(first) = assigned.first().filter(|_| self.feeds.partitions().next().is_none()) else { return };
        self.end_lease();
        self.lease.start(Instant::now());
        match Pinger::start(self.client.handle(), first.topic(), self.lease.length / PINGS_PER_LEASE) {
            Ok(pinger) => self.pinger = Some(pinger),
            Err(error) => self.report(error.into_fatal(), None),
        }
        self.ask_for_session_settings();
    }

    fn ask_for_session_settings(&self) {
        // Without an answer the lease stays as short as it is.
        let _ = self.client.find_session_settings(self.settings.group.consumer_group(), QUERY_TIMEOUT);
    }

    pub(super) fn session_settings_found(&mut self, settings: Result<SessionSettings, KafkaError>) {
        match settings {
            Ok(settings) => {
                self.lease.fit(settings);
                self.pinger.iter().for_each(|pinger| pinger.set_interval(self.lease.length / PINGS_PER_LEASE));
            }
            Err(error) if error.code().means_no_answer() && self.pinger.is_some() => self.ask_for_session_settings(),
            Err(error) => {
                let (group, lease) = (self.settings.group.consumer_group(), self.lease.length);
                tracing::info!(target: "karafka", group, %error, ?lease, "cannot read the group's session timeout, so a short one is assumed");
            }
        }
    }

    /// A classic member can't ping: during a rebalance the ping would time out behind the join, and
    /// break the connection. Its commits serve instead.
    pub(super) fn commit_sent(&mut self, now: Instant) {
        if self.is_subscribed() && !self.settings.traits.broker_assigns {
            self.lease.start(now);
        }
    }

    /// A refusal that doesn't question the membership shows that the coordinator is there, too.
    pub(super) fn commit_answered(&mut self, answer: &Answer) {
        let is_heard = |error: &KafkaError| {
            error.code().get() > 0 && !error.code().means_no_answer() && !error.code().questions_ownership()
        };
        let heard = match answer {
            Ok(entries) => entries.iter().any(|(_, stored)| stored.as_ref().err().is_none_or(is_heard)),
            Err(error) => is_heard(error),
        };
        if heard {
            self.membership_confirmed();
            if !self.settings.traits.broker_assigns {
                self.end_lease();
            }
        }
    }

    /// All events must have been served.
    pub(super) fn watch_lease(&mut self, now: Instant) {
        if self.feeds.partitions().next().is_none() {
            return self.end_lease();
        }
        let was_in_doubt = self.session_in_doubt();
        self.pinger.iter().flat_map(Pinger::pongs).for_each(|pong| self.lease.extend(pong));
        self.lease.expire(now);
        if self.session_in_doubt() && !was_in_doubt {
            self.notices.push_back(Notice::SessionInDoubt { silent_for: self.lease.length });
            // A ping's answer doesn't say whether the group still counts this member. Joining does.
            if self.settings.traits.broker_assigns {
                self.rejoin_soon(now);
            }
        }
    }

    fn end_lease(&mut self) {
        self.pinger = None;
        if std::mem::replace(&mut self.lease.state, State::Untimed) == State::Expired {
            self.notices.push_back(Notice::SessionConfirmed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Whether it has expired at a second, after pings that were sent and answered at these.
    fn has_expired(pongs: &[(u32, u32)], at: u32) -> bool {
        let (start, mut lease) = (Instant::now(), Lease { length: SHORTEST, state: State::Untimed });
        lease.fit(SessionSettings { timeout: 45 * SECOND, heartbeat_interval: 5 * SECOND });
        lease.start(start);
        for (sent, answered) in pongs {
            lease.extend(Pong { sent: start + *sent * SECOND, answered: start + *answered * SECOND });
        }
        lease.expire(start + at * SECOND);
        lease.state == State::Expired
    }

    #[test]
    fn it_ends_a_heartbeat_before_the_session_counted_from_when_the_last_answered_ping_was_sent() {
        assert!(!has_expired(&[(10, 30)], 49) && has_expired(&[(10, 30)], 50));
    }

    #[test]
    fn pings_count_however_late_they_are_read_but_none_revives_it() {
        assert!(!has_expired(&[(30, 31), (60, 61), (90, 91)], 100));
        assert!(has_expired(&[(39, 40), (41, 42)], 43));
    }
}
