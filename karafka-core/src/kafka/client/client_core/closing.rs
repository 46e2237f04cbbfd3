//! Takes a [`ClientCore`]'s backend through its [`Shutdown`], for good or to make a new one.

use std::time::Instant;

use super::ClientCore;
use crate::kafka::client::membership::GroupMembership;
use crate::kafka::client::metadata_refresh::MetadataRefresh;
use crate::kafka::client::phase::Phase;
use crate::kafka::client::probes::Outage;
use crate::kafka::client::shutdown::{Conditions, Progress, Shutdown};
use crate::kafka::client::{CLOSE_TIMEOUT, ConsumerBackend};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::protocol::Notice;

impl<B: ConsumerBackend> ClientCore<B> {
    pub(super) fn recreate_if_due(&mut self, now: Instant) {
        // A closing client passes on only answers, so the user must have heard of every loss by now.
        if self.membership.is_recreation_due(now) && self.out.notices.is_empty() {
            let (group, why) = (self.settings.group.consumer_group(), self.recreation_cause());
            tracing::info!(target: "karafka", group, "connecting again, as {why}");
            self.phase = Phase::Recreating(self.begin_shutdown(now, now + CLOSE_TIMEOUT));
        }
        self.flush(now);
    }

    fn recreation_cause(&self) -> &'static str {
        if self.membership.is_abandoned() { "it lost its place in the group" } else { "a topic was recreated" }
    }

    pub(super) fn begin_shutdown(&mut self, now: Instant, deadline: Instant) -> Shutdown {
        match &mut self.metadata {
            Some(metadata) if !self.outage.is_on() && !self.membership.is_abandoned() => {
                metadata.start(&self.membership, now, &mut self.out);
            }
            metadata => *metadata = None,
        }
        self.flush(now);
        Shutdown::new(self.settings.traits, now, deadline)
    }

    /// Returns whether anything changed.
    pub(super) fn advance_shutdown(&mut self, now: Instant) -> bool {
        let shutdown = match &mut self.phase {
            Phase::Recreating(shutdown) => shutdown.skip_unpolled_time(now),
            Phase::Closing(shutdown) => shutdown,
            Phase::Open | Phase::Closed => return false,
        };
        let conditions = Conditions {
            backend: self.backend.state(true),
            is_cut_off: self.outage.is_on(),
            is_committing: self.requests.is_committing(),
            is_refreshing_metadata: self.metadata.as_ref().is_some_and(MetadataRefresh::is_in_flight),
        };
        // The last look at the topics covers only partitions that are still assigned.
        let progress = if self.membership.revoking().is_some() && !shutdown.follows_topics() {
            self.membership.release_for_close(&conditions.backend, now, &mut self.out);
            Progress::Advanced
        } else {
            shutdown.advance(conditions, &mut self.membership, now, &mut self.out)
        };
        self.metadata.take_if(|_| !shutdown.follows_topics());
        self.flush(now);
        let Progress::Done { left } = progress else { return matches!(progress, Progress::Advanced) };
        match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Recreating(_) => self.recreate(now),
            _ => self.out.notify(Notice::Closed { left }),
        }
        true
    }

    fn recreate(&mut self, now: Instant) {
        let error =
            KafkaError::new(ErrorCode::CLOSED, format!("the client was replaced, as {}", self.recreation_cause()));
        let failure = |request| Notice::Answer { request, result: Err(error.clone()) };
        self.out.notices.extend(self.requests.take_sent().into_iter().map(failure));
        if let Err(error) = self.backend.recreate() {
            return self.report(error.during("cannot make a consumer").into_fatal(), None);
        }
        let (group, stale_requests) = (&self.settings.group, self.membership.stale_requests(now));
        self.membership = GroupMembership::new(group, self.settings.traits, stale_requests, now);
        (self.phase, self.metadata, self.outage) = (Phase::Open, MetadataRefresh::of(group, now), Outage::None);
        self.out.notices.extend([Notice::ClientReplaced { name: self.name() }, Notice::SessionConfirmed]);
        self.start(now);
    }
}
