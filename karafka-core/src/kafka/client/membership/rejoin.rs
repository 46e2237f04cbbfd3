//! Rejoining a KIP-848 group after a heartbeat's response was lost.
//!
//! The coordinator sends an assignment once, in such a response. librdkafka gives up on one that
//! takes longer than the heartbeat interval and doesn't ask again, which can leave partitions
//! without an owner for good. Only a member that joins is sent its assignment again.

use std::time::Instant;

use crate::kafka::client::PROBE_INTERVAL;
use crate::kafka::client::backend::{Command, Request};
use crate::kafka::client::outputs::{Outputs, REJOIN_PING};
use crate::model::message::Topic;
use crate::model::protocol::Answer;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Rejoin {
    #[default]
    NotNeeded,
    /// The coordinator must answer again first, or the member's last commits would fail.
    PingAt(Instant),
    Pinged,
    Due,
}

impl Rejoin {
    pub(super) fn schedule(&mut self, now: Instant) {
        if *self != Self::Pinged {
            *self = Self::PingAt(now);
        }
    }

    pub(super) fn on_ping_answered(&mut self, answer: &Answer, now: Instant) {
        if *self == Self::Pinged {
            let reached = answer.as_ref().err().is_none_or(|error| error.code().is_about_topic());
            *self = if reached { Self::Due } else { Self::PingAt(now + PROBE_INTERVAL) };
        }
    }

    /// Takes the step that is due. `is_calm` says that no rebalance is under way. Returns whether it rejoined.
    pub(super) fn advance(&mut self, subscription: &[Topic], is_calm: bool, now: Instant, out: &mut Outputs) -> bool {
        match (*self, subscription.first()) {
            (Self::PingAt(at), Some(topic)) if at <= now => {
                *self = Self::Pinged;
                out.send(REJOIN_PING, Request::Ping(topic.clone()));
                false
            }
            (Self::Due, Some(_)) if is_calm => {
                *self = Self::NotNeeded;
                out.commands.extend([Command::Unsubscribe, Command::Subscribe(subscription.to_vec())]);
                true
            }
            _ => false,
        }
    }

    pub(super) fn deadline(self) -> Option<Instant> {
        if let Self::PingAt(at) = self { Some(at) } else { None }
    }
}
