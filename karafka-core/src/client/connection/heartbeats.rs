//! Joining a KIP-848 group again after a heartbeat's answer was lost.
//!
//! The coordinator states an assignment once, in such an answer. librdkafka gives up on one that
//! takes longer than the heartbeat interval and doesn't ask again, which can leave partitions
//! without an owner for good. Only a member that joins is told its assignment anew.

use std::time::Instant;

use super::{Connection, PROBE_INTERVAL, QUERY_TIMEOUT, REJOIN};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rejoin {
    /// It waits for the coordinator to answer again, or its last commits would fail.
    AskAt(Instant),
    Asked,
    Due,
}

impl Connection {
    pub(super) fn rejoin_soon(&mut self, now: Instant) {
        self.membership_disturbed();
        if self.rejoin != Some(Rejoin::Asked) {
            self.rejoin = Some(Rejoin::AskAt(now));
        }
    }

    pub(super) fn rejoin_if_due(&mut self, now: Instant) {
        if !self.is_subscribed() || !self.settings.traits.broker_assigns || self.is_abandoned() {
            return;
        }
        if self.client.handle().take_lost_heartbeat() {
            self.rejoin_soon(now);
        }
        match self.rejoin {
            Some(Rejoin::AskAt(at)) if at <= now => {
                self.rejoin = Some(Rejoin::Asked);
                // Not as a query for commits, which an evicted member postpones until its next assignment.
                if self.client.ping_coordinator(REJOIN, &self.subscription[0], QUERY_TIMEOUT).is_err() {
                    self.coordinator_answered(false);
                }
            }
            Some(Rejoin::Due) if self.revocation.is_none() && !self.client.has_events() => {
                self.rejoin = None;
                let group = &self.settings.group;
                tracing::warn!(target: "karafka", group = group.consumer_group(), "joining again, as the coordinator did not answer in time");
                if let Err(error) = self.client.unsubscribe().and_then(|()| self.client.subscribe(&self.subscription)) {
                    self.report(error.during("cannot join the group again").into_fatal(), None);
                }
            }
            _ => {}
        }
    }

    pub(super) fn coordinator_answered(&mut self, reached: bool) {
        self.rejoin = Some(if reached { Rejoin::Due } else { Rejoin::AskAt(Instant::now() + PROBE_INTERVAL) });
    }
}
