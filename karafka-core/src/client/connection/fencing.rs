//! Tells a static member that has fenced itself from one whose id another process has taken.
//!
//! After a stall, a classic member's join from an old connection can reach the coordinator behind
//! its new one, and fence it. A KIP-848 member that joins again finds its id still taken by itself.
//! librdkafka makes both fatal. Soon after such a stall the client is replaced instead; a process
//! that really shares the id has had none, so one of the two still stops.

use std::time::{Duration, Instant};

use super::Connection;
use crate::error::{ErrorCode, KafkaError};

/// The least time for which a member keeps trying. A KIP-848 group frees an id when its session
/// ends, which takes a minute at most unless the brokers are set otherwise.
const KEEPS_TRYING: Duration = Duration::from_secs(90);
/// The pause before each new client.
const BACKOFF: Duration = Duration::from_secs(1);

/// Whether requests of this process's own may still be on their way. It outlives the connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum StaleRequests {
    #[default]
    None,
    /// Its place in the group was disturbed, and the coordinator hasn't confirmed it since.
    Likely,
    Until(Instant),
}

impl StaleRequests {
    pub(super) fn disturbed(&mut self, now: Instant) {
        // Or the losses that a fencing causes would excuse the next.
        if !matches!(*self, Self::Until(until) if now < until) {
            *self = Self::Likely;
        }
    }

    pub(super) fn confirmed(&mut self, now: Instant, session: Duration) {
        *self = match *self {
            Self::None => Self::None,
            Self::Likely => Self::Until(now + session),
            Self::Until(until) => Self::Until(until.min(now + session)),
        };
    }

    fn explain_fencing(&mut self, now: Instant, session: Duration) -> bool {
        if *self == Self::Likely {
            *self = Self::Until(now + KEEPS_TRYING.max(session));
        }
        matches!(*self, Self::Until(until) if now < until)
    }
}

impl Connection {
    pub(super) fn membership_disturbed(&mut self) {
        if self.client.handle().fatal_error().is_none() {
            self.stale_requests.disturbed(Instant::now());
        }
    }

    pub(super) fn membership_confirmed(&mut self) {
        self.stale_requests.confirmed(Instant::now(), self.settings.traits.session_timeout);
    }

    /// Gives the client up if a fatal error may be this process's own doing. Says whether it has.
    pub(super) fn recover_from_fencing(&mut self, fatal: &KafkaError) -> bool {
        let now = Instant::now();
        let is_fenced = [ErrorCode::FENCED_INSTANCE, ErrorCode::UNRELEASED_INSTANCE].contains(&fatal.code());
        if !is_fenced || !self.stale_requests.explain_fencing(now, self.settings.traits.session_timeout) {
            return false;
        }
        let cause = "after a lost connection or session, the group took this static member's earlier request for another process's";
        self.abandon_membership(cause);
        self.replace_at = now + BACKOFF;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION: Duration = Duration::from_secs(45);

    #[test]
    fn only_a_recent_stall_explains_a_fencing() {
        let (start, mut stale) = (Instant::now(), StaleRequests::default());
        stale.confirmed(start, SESSION);
        assert!(!stale.explain_fencing(start, SESSION));
        stale.disturbed(start);
        stale.confirmed(start + 10 * SESSION, SESSION);
        assert!(stale.explain_fencing(start + 10 * SESSION, SESSION));
        assert!(!stale.explain_fencing(start + 11 * SESSION, SESSION));
    }

    #[test]
    fn two_processes_do_not_fence_each_other_for_ever() {
        let (start, mut stale) = (Instant::now(), StaleRequests::Likely);
        let excused = (0..1000).map(|second| start + Duration::from_secs(second)).take_while(|now| {
            let explained = stale.explain_fencing(*now, SESSION);
            stale.disturbed(*now);
            stale.confirmed(*now, SESSION);
            explained
        });
        assert_eq!(excused.count(), 45);
    }
}
