//! Follows the cluster's topics, without I/O: those that routes read, which may be deleted or
//! recreated, and those that a route with a pattern or with fixed partitions may want.
//!
//! Patterns are matched here and subscribed to by name. librdkafka's own patterns can exclude nothing,
//! and mean different things to a classic and to a KIP-848 group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use litemap::LiteMap;

use super::backend::{Command, MetadataQuery, TopicMetadata};
use super::membership::GroupMembership;
use super::outputs::Outputs;
use super::{PROBE_INTERVAL, REQUEST_TIMEOUT};
use crate::model::error::KafkaError;
use crate::model::message::{Topic, TopicPartition};
use crate::model::protocol::{Notice, TopicDescription};
use crate::model::subscription::SubscriptionGroup;
use crate::model::time::{after, earliest};

/// The least time between two refreshes that errors cause.
const ERROR_BACKOFF: Duration = Duration::from_millis(250);
/// The timeout when routes only name topics. Lookups of commits wait behind a refresh.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);

type Described = LiteMap<Topic, Option<TopicDescription>>;

/// What the last refresh showed of an assigned partition.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seen {
    /// Nothing yet. This many refreshes were sent before it was assigned, and may not know of it.
    Assigned {
        after: u64,
    },
    In(TopicDescription),
    /// Reported as deleted, though the group has not revoked it.
    Deleted,
}

pub(super) struct MetadataRefresh {
    group: Arc<SubscriptionGroup>,
    /// When to look for new topics and partitions, if any route wants them.
    search_at: Option<Instant>,
    /// When to describe the assigned topics again.
    describe_at: Instant,
    /// An error suggests that a topic has changed.
    is_suspicious: bool,
    answered_at: Instant,
    /// How many refreshes have been sent, and answered. Answers come in order.
    sent: u64,
    answered: u64,
    /// Set while lookups of offsets wait for the refreshes in flight.
    holds_lookups: bool,
    /// The topics that patterns and fixed partitions have found, each with its number of partitions.
    found: BTreeMap<Topic, i32>,
    /// Whether `found` is complete, which with patterns takes a list of all topics.
    has_searched: bool,
    partitions: BTreeMap<TopicPartition, Seen>,
    /// The last description of each topic that this backend has ever been assigned.
    topics: LiteMap<Topic, TopicDescription>,
    /// The description that the client's user was last given of each topic, assigned or not.
    latest: LiteMap<Topic, TopicDescription>,
    /// Assigned topics that vanished or could not be described. They are asked about until that is settled.
    unclear: BTreeSet<Topic>,
}

impl MetadataRefresh {
    /// `None` for a reader's client, which follows no topics.
    pub(super) fn of(group: &Arc<SubscriptionGroup>, now: Instant) -> Option<Self> {
        Some(Self {
            group: Arc::clone(group),
            search_at: group.discovery_interval().map(|_| now),
            describe_at: group.topic_check_interval().map(|_| now)?,
            is_suspicious: false,
            answered_at: now,
            sent: 0,
            answered: 0,
            holds_lookups: false,
            found: BTreeMap::new(),
            has_searched: group.is_direct(),
            partitions: BTreeMap::new(),
            topics: LiteMap::new(),
            latest: LiteMap::new(),
            unclear: BTreeSet::new(),
        })
    }

    pub(super) fn is_in_flight(&self) -> bool {
        self.answered < self.sent
    }

    pub(super) fn holds_lookups(&self) -> bool {
        self.holds_lookups
    }

    /// Makes the next search and description due.
    pub(super) fn expire(&mut self, now: Instant) {
        (self.search_at, self.describe_at) = (self.search_at.map(|at| at.min(now)), self.describe_at.min(now));
    }

    #[cfg(feature = "__driver")]
    pub(super) fn postpone(&mut self, until: Instant) {
        (self.search_at, self.describe_at) = (self.search_at.map(|at| at.max(until)), self.describe_at.max(until));
    }

    /// When the next search and the next description are due. `is_cut_off` says that no broker answers.
    fn due(&self, membership: &GroupMembership, is_cut_off: bool) -> [Option<Instant>; 2] {
        // A list of topics makes librdkafka review the subscription, which disturbs a rebalance.
        let search = self.search_at.filter(|_| membership.revoking().is_none());
        let after_error = self.is_suspicious.then(|| self.answered_at + ERROR_BACKOFF);
        let describe = earliest([after_error, (!is_cut_off).then_some(self.describe_at)]);
        [search, describe].map(|at| at.filter(|_| !self.is_in_flight()))
    }

    pub(super) fn deadline(&self, membership: &GroupMembership, is_cut_off: bool) -> Option<Instant> {
        earliest(self.due(membership, is_cut_off))
    }

    pub(super) fn start_if_due(
        &mut self,
        membership: &GroupMembership,
        is_cut_off: bool,
        now: Instant,
        out: &mut Outputs,
    ) {
        let [search, describe] = self.due(membership, is_cut_off).map(|at| at.is_some_and(|at| at <= now));
        if search {
            self.search_at = self.group.discovery_interval().map(|interval| after(now, interval));
        }
        if search || describe {
            self.send(search && !self.group.is_direct(), membership, now, out);
        }
    }

    /// Describes the assigned topics. Returns whether an answer will come.
    pub(super) fn start(&mut self, membership: &GroupMembership, now: Instant, out: &mut Outputs) -> bool {
        self.send(false, membership, now, out)
    }

    /// An offset is out of range. If that is because its topic was recreated, that must be known before
    /// the partition moves, or what is read in between would come twice.
    pub(super) fn on_out_of_range(&mut self, membership: &GroupMembership, now: Instant, out: &mut Outputs) {
        self.holds_lookups |= self.start(membership, now, out);
    }

    /// Learns which topics these partitions belong to, so that a later topic of the same name is noticed.
    pub(super) fn on_assign(
        &mut self,
        new: &[TopicPartition],
        membership: &GroupMembership,
        now: Instant,
        out: &mut Outputs,
    ) {
        self.partitions.extend(new.iter().map(|partition| (partition.clone(), Seen::Assigned { after: self.sent })));
        self.start(membership, now, out);
    }

    fn send(&mut self, list: bool, membership: &GroupMembership, now: Instant, out: &mut Outputs) -> bool {
        (self.is_suspicious, self.describe_at) =
            (false, after(now, self.group.topic_check_interval().unwrap_or_default()));
        let assigned: BTreeSet<_> = membership.assigned().iter().map(TopicPartition::topic).collect();
        let all: BTreeSet<_> = assigned.iter().copied().chain(self.group.topics()).chain(&self.unclear).collect();
        if !list && all.is_empty() {
            return false;
        }
        // An assigned topic is not read until it has been described.
        let unseen = assigned.into_iter().filter(|topic| !self.topics.contains_key(*topic)).cloned().collect();
        let query = MetadataQuery { list, describe: all.into_iter().cloned().collect(), unseen };
        let timeout = if self.search_at.is_some() { REQUEST_TIMEOUT } else { DESCRIBE_TIMEOUT };
        out.command(Command::RefreshMetadata { query, timeout });
        self.sent += 1;
        true
    }

    /// Has a refresh follow an error that says that a topic doesn't exist. Returns whether the error
    /// needn't be reported, because no route names that topic in a subscription.
    pub(super) fn on_error(&mut self, error: &KafkaError, partition: Option<&TopicPartition>) -> bool {
        if !error.code().means_no_such_topic() || error.is_fatal() {
            return false;
        }
        self.is_suspicious = true;
        // An error that is about no partition names its topic only in its text.
        let is_about = |topic: &Topic| match partition {
            Some(partition) => partition.topic() == topic,
            None => error.to_string().contains(&format!(": {topic}: ")),
        };
        self.group.is_direct() || !self.group.topics().iter().any(is_about)
    }

    /// Takes in the answer to a refresh, or `None` if it failed.
    pub(super) fn on_answer(
        &mut self,
        metadata: Option<TopicMetadata>,
        membership: &mut GroupMembership,
        now: Instant,
        out: &mut Outputs,
    ) {
        (self.answered, self.answered_at) = (self.answered + 1, now);
        self.holds_lookups &= self.is_in_flight();
        let Some(TopicMetadata { listed, described, cluster }) = metadata else {
            self.assume_unchanged();
            return self.expire(now + PROBE_INTERVAL);
        };
        if let Some(listed) = listed {
            (self.found, self.has_searched) = (listed, true);
        }
        let mut known = Described::new();
        for (topic, result) in &described {
            let Ok(description) = *result else {
                self.unclear.insert(topic.clone());
                continue;
            };
            match description {
                _ if !self.group.is_direct() && !self.group.matches(topic) => {}
                Some(description) => _ = self.found.insert(topic.clone(), description.partitions),
                None => _ = self.found.remove(topic),
            }
            match description {
                Some(description) => _ = self.latest.insert(topic.clone(), description),
                None => _ = self.latest.remove(topic),
            }
            self.unclear.remove(topic);
            known.insert(topic.clone(), description);
        }
        out.notify(Notice::Described { cluster, topics: described });
        self.compare(&known, membership, out);
        self.assign_fixed(&known, membership, out);
        self.compare_ids(&known, membership);
        // The news of a deletion may have come from a broker that is behind.
        if !self.unclear.is_empty() || self.partitions.values().any(|seen| *seen == Seen::Deleted) {
            self.describe_at = self.describe_at.min(now + PROBE_INTERVAL);
        }
        if self.search_at.is_some() && self.has_searched {
            out.notify(Notice::Topics(self.found.clone()));
        }
    }

    /// The refresh after an assignment has failed, so the new partitions start from their topics' last
    /// descriptions. A later refresh must be compared with those, or it would miss a recreation.
    fn assume_unchanged(&mut self) {
        for (partition, seen) in &mut self.partitions {
            if matches!(*seen, Seen::Assigned { after } if after < self.answered)
                && let Some(&description) = self.latest.get(partition.topic())
            {
                *seen = Seen::In(description);
                self.topics.entry(partition.topic().clone()).or_insert(description);
            }
        }
    }

    /// Reports the assigned partitions that are deleted, back again, or part of a recreated topic.
    fn compare(&mut self, known: &Described, membership: &mut GroupMembership, out: &mut Outputs) {
        self.partitions.retain(|partition, _| membership.assigned().contains(partition));
        let (mut deleted, mut back, mut recreated) = (Vec::new(), Vec::new(), Vec::new());
        for partition in membership.assigned() {
            let is_newer =
                matches!(self.partitions.get(partition), Some(Seen::Assigned { after }) if self.answered <= *after);
            let Some(&description) = known.get(partition.topic()).filter(|_| !is_newer) else { continue };
            let topic = description.filter(|topic| partition.partition().get() < topic.partitions);
            match (self.partitions.get(partition), topic) {
                (Some(Seen::Deleted), None) => {}
                (_, None) => deleted.push(partition.clone()),
                (Some(Seen::Deleted), Some(_)) if membership.revoking().is_some_and(|all| all.contains(partition)) => {
                    continue;
                }
                // The group may never have noticed the deletion, and then doesn't assign it again.
                (Some(Seen::Deleted), Some(_)) => back.push(partition.clone()),
                (Some(Seen::In(old)), Some(new)) if new.is_other_than(*old) => recreated.push(partition.clone()),
                (_, Some(_)) => {}
            }
            self.partitions.extend(topic.map(|topic| (partition.clone(), Seen::In(topic))));
        }
        self.on_deleted(deleted, membership, out);
        out.notices.extend((!back.is_empty()).then_some(Notice::Assigned(back)));
        out.notices.extend((!recreated.is_empty()).then_some(Notice::Recreated(recreated)));
    }

    /// Has the backend recreated if an assigned topic has a new id. librdkafka would read a recreated topic on from the
    /// old offset, or never: it remembers each partition's leader epoch for as long as it lives, and a recreated
    /// topic's epochs begin at 0 again, which it takes for stale metadata.
    fn compare_ids(&mut self, known: &Described, membership: &mut GroupMembership) {
        let assigned: BTreeSet<_> = membership.assigned().iter().map(|partition| partition.topic().clone()).collect();
        for topic in assigned {
            let Some(&Some(new)) = known.get(&topic) else { continue };
            if self.topics.insert(topic, new).is_some_and(|old| new.is_other_than(old)) {
                membership.request_recreation();
            }
        }
    }

    pub(super) fn on_deleted(
        &mut self,
        partitions: Vec<TopicPartition>,
        membership: &mut GroupMembership,
        out: &mut Outputs,
    ) {
        if partitions.is_empty() {
            return;
        }
        if self.group.is_direct() {
            membership.unassign(partitions.clone(), out);
        } else {
            for partition in &partitions {
                self.partitions.insert(partition.clone(), Seen::Deleted);
                self.unclear.insert(partition.topic().clone());
                out.command(Command::Fetch { partition: partition.clone(), enabled: Some(false), from: None });
            }
            // librdkafka drops a topic that the client may no longer see as it does a deleted one.
            self.is_suspicious = true;
        }
        self.describe_at = self.describe_at.min(self.answered_at + PROBE_INTERVAL);
        out.notify(Notice::Deleted(partitions));
    }

    /// Assigns those of the routes' fixed partitions that exist, and are not assigned yet.
    fn assign_fixed(&mut self, known: &Described, membership: &mut GroupMembership, out: &mut Outputs) {
        let mut new = Vec::new();
        for (topic, fixed) in self.group.fixed() {
            let Some(&Some(description)) = known.get(topic) else { continue };
            for partition in (0..description.partitions).map(|number| TopicPartition::new(topic, number)) {
                if fixed.contains(partition.partition()) && !membership.assigned().contains(&partition) {
                    self.partitions.insert(partition.clone(), Seen::In(description));
                    new.push(partition);
                }
            }
        }
        if !new.is_empty() {
            membership.assign(new, out);
        }
    }

    /// If routes have patterns: the topics that routes name and those that were found, unless they
    /// are the subscription already. The named ones don't wait for a search that succeeds.
    pub(super) fn new_subscription(&self, current: &[Topic]) -> Option<Vec<Topic>> {
        self.search_at.filter(|_| !self.group.is_direct())?;
        let topics: Vec<_> = self.group.topics().iter().chain(self.found.keys()).cloned().collect();
        let (group, matching) = (self.group.consumer_group(), self.found.len());
        (topics != current).then_some(topics).inspect(|_| {
            tracing::info!(target: "karafka", group, matching, "subscribing, as the matching topics have changed");
        })
    }
}
