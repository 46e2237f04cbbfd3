//! Follows the cluster's topics: those that any route reads, which may be deleted or made anew, and
//! those that a route with a pattern or with fixed partitions may want.
//!
//! Patterns are matched here and subscribed to by name. librdkafka's own can leave nothing out,
//! and mean different things to a classic and to a KIP-848 group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::renewal::Renewal;
use super::{Connection, PROBE_INTERVAL, QUERY_TIMEOUT};
use crate::client::diagnosis::advise;
use crate::error::{ErrorCode, KafkaError};
use crate::message::{SeekTarget, Topic, TopicPartition};
use crate::native::{Findings, Survey, Wanted};
use crate::protocol::{Answer, Notice, TopicDescription};
use crate::subscription::SubscriptionGroup;
use crate::time::after;

/// The least time between two surveys that errors bring about.
const BREATHER: Duration = Duration::from_millis(250);
/// How long a survey of named topics may take. Lookups of commits wait behind it.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(2);

type OffsetQuery = (u64, Vec<(TopicPartition, SeekTarget)>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// It is being read from this topic.
    Reading(TopicDescription),
    /// It was called deleted, and the group has not asked for it yet.
    Deleted,
}

pub(super) struct Discovery {
    /// When to look for new topics and partitions, if any route wants them.
    search_at: Option<Instant>,
    /// When to ask what has become of the assigned topics.
    review_at: Instant,
    /// Something suggests that a topic is no longer what it was.
    in_doubt: bool,
    answered_at: Instant,
    in_flight: usize,
    /// Each with its number of partitions.
    found: BTreeMap<Topic, i32>,
    /// For assigned partitions, once a survey has covered them.
    fates: BTreeMap<TopicPartition, Fate>,
    /// The last description of each topic that this client has been assigned.
    ids: BTreeMap<Topic, TopicDescription>,
    /// Assigned topics that went or could not be described. They are followed until that is settled.
    unclear: BTreeSet<Topic>,
    /// Set while queries for offsets wait for a survey.
    kept_back: Option<Vec<OffsetQuery>>,
}

impl Discovery {
    pub(super) fn of(group: &SubscriptionGroup) -> Option<Self> {
        let now = Instant::now();
        Some(Self {
            search_at: group.discovery_interval().map(|_| now),
            review_at: group.review_interval().map(|_| now)?,
            in_doubt: false,
            answered_at: now,
            in_flight: 0,
            found: BTreeMap::new(),
            fates: BTreeMap::new(),
            ids: BTreeMap::new(),
            unclear: BTreeSet::new(),
            kept_back: None,
        })
    }

    /// Whether a query must wait for a survey, after which it is sent.
    pub(super) fn keeps_back(&mut self, request: u64, targets: &[(TopicPartition, SeekTarget)]) -> bool {
        self.kept_back.as_mut().map(|queries| queries.push((request, targets.to_vec()))).is_some()
    }

    pub(super) fn forget(&mut self, partitions: &[TopicPartition]) {
        partitions.iter().for_each(|partition| _ = self.fates.remove(partition));
    }
}

impl Connection {
    pub(super) fn survey_if_due(&mut self, now: Instant) {
        // A list of topics makes librdkafka review the subscription, which disturbs a rebalance.
        let calm = self.revocation.is_none();
        let Some(discovery) = self.discovery.as_mut().filter(|discovery| discovery.in_flight == 0) else { return };
        let group = &self.settings.group;
        let doubts = discovery.in_doubt && discovery.answered_at + BREATHER <= now;
        if calm && discovery.search_at.is_some_and(|at| at <= now) {
            discovery.search_at = group.discovery_interval().map(|interval| after(now, interval));
            self.survey(true);
        } else if doubts || (discovery.review_at <= now && self.outage.is_none()) {
            self.survey(false);
        }
    }

    /// Asks what has become of the assigned topics. Returns whether an answer will come.
    pub(super) fn survey_now(&mut self) -> bool {
        self.discovery.is_some() && self.survey(false)
    }

    pub(super) fn is_surveying(&self) -> bool {
        self.discovery.as_ref().is_some_and(|discovery| discovery.in_flight > 0)
    }

    /// An offset is out of range. If that is because its topic is new, it is better known before the
    /// partition moves, or what is read in between would come twice.
    pub(super) fn survey_before_offsets(&mut self) {
        if self.survey_now() {
            self.discovery.iter_mut().for_each(|discovery| _ = discovery.kept_back.get_or_insert_default());
        }
    }

    fn survey(&mut self, for_new: bool) -> bool {
        let group = Arc::clone(&self.settings.group);
        let unclear = self.discovery.iter().flat_map(|discovery| &discovery.unclear);
        let topics: BTreeSet<_> =
            self.feeds.partitions().map(TopicPartition::topic).chain(group.topics()).chain(unclear).collect();
        let describe: Vec<_> = topics.into_iter().cloned().collect();
        let timeout = if group.discovery_interval().is_some() { QUERY_TIMEOUT } else { REVIEW_TIMEOUT };
        let review_at = after(Instant::now(), group.review_interval().unwrap_or_default());
        let list =
            (for_new && !group.is_direct()).then(|| Box::new(move |topic: &Topic| group.matches(topic)) as Wanted);
        let Some(discovery) = &mut self.discovery else { return false };
        (discovery.in_doubt, discovery.review_at) = (false, review_at);
        if list.is_none() && describe.is_empty() {
            return false;
        }
        discovery.in_flight += 1;
        let sent = self.client.survey(Survey { list, describe }, timeout);
        sent.map_err(|error| self.surveyed(Err(error))).is_ok()
    }

    /// Makes a survey follow soon.
    fn doubt_topics(&mut self) {
        self.discovery.iter_mut().for_each(|discovery| discovery.in_doubt = true);
    }

    /// Whether an error only says that a topic which is being followed is gone. A survey deals with that.
    pub(super) fn foretells_deletion(&mut self, error: &KafkaError, partition: Option<&TopicPartition>) -> bool {
        if self.discovery.is_none() || !error.code().means_no_such_topic() || error.is_fatal() {
            return false;
        }
        self.doubt_topics();
        // An error that is about no partition names its topic only in its text.
        let is_about = |topic: &Topic| match partition {
            Some(partition) => partition.topic() == topic,
            None => error.to_string().contains(&format!(": {topic}: ")),
        };
        self.settings.group.is_direct() || !self.settings.group.topics().iter().any(is_about)
    }

    pub(super) fn surveyed(&mut self, result: Result<Findings, KafkaError>) {
        let Some(discovery) = &mut self.discovery else { return };
        discovery.in_flight -= 1;
        discovery.answered_at = Instant::now();
        let is_last = discovery.in_flight == 0;
        let kept_back = discovery.kept_back.take_if(|_| is_last);
        match result {
            Ok(findings) => self.take_in(findings),
            Err(error) => {
                let soon = discovery.answered_at + PROBE_INTERVAL;
                discovery.search_at = discovery.search_at.map(|at| at.min(soon));
                discovery.review_at = discovery.review_at.min(soon);
                // An outage has been reported already, and named topics are read all the same.
                if (self.outage.is_none() && discovery.search_at.is_some()) || error.is_fatal() {
                    self.report(error.during("cannot look for topics"), None);
                }
            }
        }
        // The topics that routes name don't wait for a survey that succeeds.
        if let Err(error) = self.follow() {
            self.report(error.during("cannot subscribe").into_fatal(), None);
        }
        if is_last {
            self.tell_revocation();
        }
        kept_back.into_iter().flatten().for_each(|(request, targets)| self.find_offsets(request, &targets));
        self.doorbell.ring();
    }

    fn take_in(&mut self, Findings { listed, mut described, cluster }: Findings) {
        let Some(discovery) = &mut self.discovery else { return };
        if let Some(listed) = listed {
            discovery.found = listed;
        }
        let (mut known, group) = (BTreeMap::new(), &self.settings.group);
        for (topic, result) in &mut described {
            let description = match result {
                Ok(description) => *description,
                Err(error) => {
                    *error = advise(error.clone(), &self.settings.properties);
                    discovery.unclear.insert(topic.clone());
                    continue;
                }
            };
            match description {
                _ if !group.is_direct() && !group.matches(topic) => {}
                Some(description) => _ = discovery.found.insert(topic.clone(), description.partitions),
                None => _ = discovery.found.remove(topic),
            }
            discovery.unclear.remove(topic);
            known.insert(topic.clone(), description);
        }
        let found = discovery.search_at.map(|_| discovery.found.clone());
        self.notices.push_back(Notice::Described { cluster, topics: described });
        self.review(&known);
        if self.settings.group.is_direct() {
            self.take_fixed(&known);
        }
        if let Some(found) = found {
            self.outage = None;
            self.notices.push_back(Notice::Topics(found));
        }
    }

    /// Says which of the assigned partitions are gone, back, or parts of a new topic.
    fn review(&mut self, known: &BTreeMap<Topic, Option<TopicDescription>>) {
        let Some(discovery) = &mut self.discovery else { return };
        let is_going = |partition| self.revocation.as_ref().is_some_and(|going| going.partitions.contains(partition));
        let (mut deleted, mut back, mut remade) = (Vec::new(), Vec::new(), Vec::new());
        for partition in self.feeds.partitions() {
            let Some(description) = known.get(partition.topic()) else { continue };
            let id = description.filter(|topic| partition.partition().get() < topic.partitions);
            match (discovery.fates.get(partition), id) {
                (Some(Fate::Deleted), None) => {}
                (_, None) => deleted.push(partition.clone()),
                (Some(Fate::Deleted), Some(_)) if is_going(partition) => continue,
                // The group may never have noticed, and then doesn't assign it again.
                (Some(Fate::Deleted), Some(_)) => back.push(partition.clone()),
                (Some(Fate::Reading(old)), Some(id)) if id.is_other_than(*old) => remade.push(partition.clone()),
                (_, Some(_)) => {}
            }
            discovery.fates.extend(id.map(|id| (partition.clone(), Fate::Reading(id))));
        }
        let assigned: BTreeSet<_> = self.feeds.partitions().map(TopicPartition::topic).collect();
        for (topic, description) in known.iter().filter(|(topic, _)| assigned.contains(topic)) {
            let Some(id) = *description else { continue };
            if discovery.ids.insert(topic.clone(), id).is_some_and(|old| id.is_other_than(old)) {
                self.renewal.get_or_insert(Renewal::Wanted);
            }
        }
        // The word of a deletion may have come from a broker that is behind.
        if !deleted.is_empty()
            || !discovery.unclear.is_empty()
            || discovery.fates.values().any(|fate| *fate == Fate::Deleted)
        {
            discovery.review_at = discovery.review_at.min(discovery.answered_at + PROBE_INTERVAL);
        }
        self.note_deleted(deleted);
        self.notices.extend((!back.is_empty()).then_some(Notice::Assigned(back)));
        self.notices.extend((!remade.is_empty()).then_some(Notice::Remade(remade)));
    }

    pub(super) fn note_deleted(&mut self, partitions: Vec<TopicPartition>) {
        let Some(discovery) = self.discovery.as_mut().filter(|_| !partitions.is_empty()) else { return };
        if self.settings.group.is_direct() {
            self.unassign(&partitions);
        } else {
            for partition in &partitions {
                discovery.fates.insert(partition.clone(), Fate::Deleted);
                discovery.unclear.insert(partition.topic().clone());
                self.feeds.steer(partition, Some(false), None);
            }
            // librdkafka drops a topic that the client may no longer see as it does a deleted one.
            discovery.in_doubt = true;
        }
        self.notices.push_back(Notice::Deleted(partitions));
    }

    /// Takes on the routes' fixed partitions that exist, and that it doesn't have yet.
    fn take_fixed(&mut self, known: &BTreeMap<Topic, Option<TopicDescription>>) {
        let Some(discovery) = &mut self.discovery else { return };
        let mut new = Vec::new();
        for (topic, fixed) in self.settings.group.fixed() {
            let Some(Some(description)) = known.get(topic) else { continue };
            for partition in (0..description.partitions).map(|number| TopicPartition::new(topic, number)) {
                if fixed.contains(partition.partition()) && !discovery.fates.contains_key(&partition) {
                    discovery.fates.insert(partition.clone(), Fate::Reading(*description));
                    new.push(partition);
                }
            }
        }
        if !new.is_empty() {
            self.take_assignment(new);
        }
    }

    /// Subscribes to the topics that routes name, and to those that were found.
    fn follow(&mut self) -> Result<(), KafkaError> {
        let group = &self.settings.group;
        let has_patterns = group.discovery_interval().is_some() && !group.is_direct();
        let Some(discovery) = self.discovery.as_ref().filter(|_| has_patterns) else { return Ok(()) };
        let topics: Vec<_> = group.topics().iter().chain(discovery.found.keys()).cloned().collect();
        if topics == self.subscription {
            return Ok(());
        }
        let (group, matching) = (group.consumer_group(), discovery.found.len());
        tracing::info!(target: "karafka", group, matching, "subscribing, as the matching topics have changed");
        self.change_subscription(topics)
    }

    /// Looks for signs of a deleted topic in an answer, and explains the refusal of an outsider's commit.
    pub(super) fn examine(&mut self, answer: &mut Answer, of_commit: bool) {
        let (group, Some(discovery)) = (&self.settings.group, &mut self.discovery) else { return };
        let errors: Vec<_> = match answer {
            Ok(entries) => entries.iter_mut().filter_map(|(_, result)| result.as_mut().err()).collect(),
            Err(error) => vec![error],
        };
        for error in errors {
            discovery.in_doubt |= error.code().means_no_such_topic();
            if error.code() == ErrorCode::TOPIC_AUTHORIZATION {
                *error = advise(error.clone(), &self.settings.properties);
            }
            if of_commit && group.is_direct() && error.code().questions_ownership() {
                *error = error.clone().advise(format_args!(
                    "group {:?} has members, and meanwhile takes no commit from a route with assigned partitions: \
                     stop them, or give the route a consumer_group() of its own",
                    group.consumer_group()
                ));
            }
        }
    }
}
