//! Tells a static member that has fenced itself from one whose instance id another process has taken.
//!
//! After a stall, a classic member's JoinGroup from an old connection can reach the coordinator after
//! its new one, and fence it. A KIP-848 member that rejoins finds its instance id still held by itself.
//! librdkafka makes both fatal. Soon after such a stall the backend is recreated instead. A process
//! that really shares the id has had no stall, so one of the two still stops.

use std::time::{Duration, Instant};

/// The least time for which a member keeps trying. A KIP-848 group frees an id when its session
/// ends, which takes a minute at most unless the brokers are set otherwise.
const KEEPS_TRYING: Duration = Duration::from_secs(90);

/// Whether old requests of this process may still reach the coordinator. It outlives the backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum StaleRequests {
    #[default]
    None,
    /// The membership was disturbed, and the coordinator hasn't confirmed it since.
    Likely,
    Until(Instant),
}

impl StaleRequests {
    pub(super) fn disturbed(&mut self, now: Instant) {
        // Otherwise the losses that one fencing causes would excuse the next.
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

    pub(super) fn explain_fencing(&mut self, now: Instant, session: Duration) -> bool {
        if *self == Self::Likely {
            *self = Self::Until(now + KEEPS_TRYING.max(session));
        }
        matches!(*self, Self::Until(until) if now < until)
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
