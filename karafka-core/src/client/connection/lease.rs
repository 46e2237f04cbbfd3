//! How long a member may go on working without a word from its coordinator.
//!
//! librdkafka times a session out only in a classic group, and there only between rebalances. A
//! member that is cut off at any other time would work beside its partitions' next owner.

use std::time::{Duration, Instant};

use super::{Connection, PING, QUERY_TIMEOUT};
use crate::client::settings::ClientTraits;
use crate::error::{ErrorCode, KafkaError};
use crate::native::SessionSettings;
use crate::protocol::{Answer, Notice};

/// A KIP-848 lease until the brokers have said what the session is, or if they refuse to.
const SHORTEST: Duration = Duration::from_secs(5);
const PINGS_PER_LEASE: u32 = 4;
const PING_BACKOFF: Duration = Duration::from_millis(250);
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Lease {
    length: Duration,
    state: State,
    /// When the request was sent that would renew it, if one is unanswered.
    asked_at: Option<Instant>,
    /// When the last one was sent.
    last_asked: Option<Instant>,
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
        let length = if traits.broker_assigns { SHORTEST } else { traits.session_timeout };
        Self { length, state: State::Untimed, asked_at: None, last_asked: None }
    }

    pub(super) fn is_expired(&self) -> bool {
        self.state == State::Expired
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

    /// Returns whether it has expired just now.
    fn expire(&mut self, now: Instant) -> bool {
        let is_over = matches!(self.state, State::Running(since) if now.duration_since(since) >= self.length);
        self.state = if is_over { State::Expired } else { self.state };
        is_over
    }

    /// Returns whether a ping is due, and counts it as sent.
    fn ping(&mut self, now: Instant) -> bool {
        let State::Running(since) = self.state else { return false };
        let is_due = self.asked_at.is_none()
            && now.duration_since(since) >= self.length / PINGS_PER_LEASE
            && self.last_asked.is_none_or(|last| now.duration_since(last) >= PING_BACKOFF);
        if is_due {
            (self.asked_at, self.last_asked) = (Some(now), Some(now));
        }
        is_due
    }

    /// The answer may have waited anywhere, so the lease runs from when the ping was sent.
    fn pinged(&mut self, reached: bool) {
        if let (Some(sent), true, State::Running(since)) = (self.asked_at.take(), reached, self.state) {
            self.state = State::Running(sent.max(since));
        }
    }
}

impl Connection {
    /// Whether the group may have given its partitions to others, so that nothing should be handled.
    pub(crate) fn session_in_doubt(&self) -> bool {
        self.lease.is_expired()
    }

    /// An assignment is about to be accepted.
    pub(super) fn renew_lease(&mut self) {
        if !self.settings.traits.broker_assigns {
            self.end_lease();
        } else if self.feeds.partitions().next().is_none() {
            self.end_lease();
            // The event may have waited since the queue was last seen empty.
            self.lease.start(self.served_at);
            // Without an answer the lease stays as short as it is.
            let _ = self.client.find_session_settings(self.settings.group.consumer_group(), SETTINGS_TIMEOUT);
        }
    }

    pub(super) fn session_settings_found(&mut self, settings: Result<SessionSettings, KafkaError>) {
        match settings {
            Ok(settings) => self.lease.fit(settings),
            Err(error) => {
                let group = self.settings.group.consumer_group();
                tracing::info!(target: "karafka", group, %error, "cannot read the group's session timeout, so work stops whenever the coordinator is silent for {:?}", self.lease.length);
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

    pub(super) fn commit_stored(&mut self) {
        if !self.settings.traits.broker_assigns {
            self.end_lease();
        }
    }

    pub(super) fn ping_answered(&mut self, answer: &Answer) {
        self.lease.pinged(reached_coordinator(answer));
    }

    pub(super) fn watch_lease(&mut self, now: Instant) {
        let Some(any) = self.feeds.partitions().next() else { return self.end_lease() };
        if self.lease.expire(now) {
            self.notices.push_back(Notice::SessionInDoubt { silent_for: self.lease.length });
            self.doorbell.ring();
            // A ping's answer doesn't say whether the group still counts this member. Joining does.
            if self.settings.traits.broker_assigns {
                self.rejoin_soon(now);
            }
        } else if self.settings.traits.broker_assigns
            && self.lease.ping(now)
            && self.client.ping_coordinator(PING, any.topic(), QUERY_TIMEOUT).is_err()
        {
            self.lease.pinged(false);
        }
    }

    fn end_lease(&mut self) {
        if std::mem::replace(&mut self.lease.state, State::Untimed) == State::Expired {
            self.notices.push_back(Notice::SessionConfirmed);
            self.doorbell.ring();
        }
    }
}

/// A refusal that is about the topic comes from the coordinator too.
pub(super) fn reached_coordinator(answer: &Answer) -> bool {
    let about_topic = |code: ErrorCode| code == ErrorCode::TOPIC_AUTHORIZATION || code.means_no_such_topic();
    answer.as_ref().err().is_none_or(|error| about_topic(error.code()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn running(start: Instant) -> Lease {
        let mut lease = Lease { length: SHORTEST, state: State::Untimed, asked_at: None, last_asked: None };
        lease.fit(SessionSettings { timeout: 45 * SECOND, heartbeat_interval: 5 * SECOND });
        lease.start(start);
        lease
    }

    #[test]
    fn it_ends_a_heartbeat_before_the_session_counted_from_the_last_ping_that_was_answered() {
        let start = Instant::now();
        let mut lease = running(start);
        assert!(!lease.ping(start + 9 * SECOND));
        assert!(lease.ping(start + 10 * SECOND) && !lease.ping(start + 30 * SECOND));
        lease.pinged(true);
        assert!(lease.ping(start + 31 * SECOND));
        lease.pinged(false);
        assert!(!lease.expire(start + 49 * SECOND) && lease.expire(start + 50 * SECOND));
    }

    #[test]
    fn a_late_answer_does_not_revive_it() {
        let start = Instant::now();
        let mut lease = running(start);
        assert!(lease.ping(start + 39 * SECOND) && lease.expire(start + 40 * SECOND));
        lease.pinged(true);
        assert!(lease.is_expired());
    }
}
