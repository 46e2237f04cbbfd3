//! Follows the cluster's topics, for routes with a pattern or with fixed partitions.
//!
//! Patterns are matched here and subscribed to by name. librdkafka's own can leave nothing out,
//! and mean different things to a classic and to a KIP-848 group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Connection, PROBE_INTERVAL, QUERY_TIMEOUT};
use crate::error::KafkaError;
use crate::message::{Topic, TopicPartition};
use crate::native::{Description, Findings, Survey, TopicId, Wanted};
use crate::protocol::{Answer, Notice};
use crate::time::after;

/// The least time between two surveys that errors bring about.
const BREATHER: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// It is being read from the topic with this id.
    Reading(TopicId),
    /// It was called deleted, and the group has not asked for it yet.
    Deleted,
}

pub(super) struct Discovery {
    interval: Duration,
    /// When to look for new topics and partitions.
    due: Instant,
    /// Something suggests that a topic is no longer what it was.
    in_doubt: bool,
    answered_at: Instant,
    in_flight: usize,
    /// Each with its number of partitions.
    found: BTreeMap<Topic, i32>,
    /// For assigned partitions, once a survey has covered them.
    fates: BTreeMap<TopicPartition, Fate>,
}

impl Discovery {
    pub(super) fn new(interval: Duration) -> Self {
        let (now, found, fates) = (Instant::now(), BTreeMap::new(), BTreeMap::new());
        Self { interval, due: now, in_doubt: false, answered_at: now, in_flight: 0, found, fates }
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
        if discovery.due <= now && calm {
            discovery.due = after(now, discovery.interval);
            self.survey(true);
        } else if discovery.in_doubt && discovery.answered_at + BREATHER <= now {
            self.survey(false);
        }
    }

    /// Asks what has become of the assigned topics. Returns whether an answer will come.
    pub(super) fn survey_now(&mut self) -> bool {
        self.discovery.is_some() && self.survey(false)
    }

    fn survey(&mut self, for_new: bool) -> bool {
        let group = Arc::clone(&self.settings.group);
        let describe = if group.is_direct() {
            group.topics().to_vec()
        } else {
            let assigned: BTreeSet<_> = self.feeds.partitions().map(TopicPartition::topic).collect();
            assigned.into_iter().filter(|topic| group.matches(topic)).cloned().collect()
        };
        let list =
            (for_new && !group.is_direct()).then(|| Box::new(move |topic: &Topic| group.matches(topic)) as Wanted);
        let Some(discovery) = &mut self.discovery else { return false };
        discovery.in_doubt = false;
        if list.is_none() && describe.is_empty() {
            return false;
        }
        discovery.in_flight += 1;
        let sent = self.client.survey(Survey { list, describe }, QUERY_TIMEOUT);
        sent.map_err(|error| self.surveyed(Err(error))).is_ok()
    }

    /// Makes a survey follow soon.
    pub(super) fn doubt_topics(&mut self) {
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
        match result {
            Ok(findings) => self.take_in(findings),
            Err(error) => {
                discovery.due = discovery.due.min(discovery.answered_at + PROBE_INTERVAL);
                // An outage has been reported already.
                if self.outage.is_none() || error.is_fatal() {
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
        self.doorbell.ring();
    }

    fn take_in(&mut self, Findings { listed, described }: Findings) {
        let Some(discovery) = &mut self.discovery else { return };
        if let Some(listed) = listed {
            discovery.found = listed;
        }
        let (mut known, mut errors) = (BTreeMap::new(), Vec::new());
        for (topic, result) in described {
            match result {
                Ok(Some(description)) => _ = discovery.found.insert(topic.clone(), description.partitions),
                Ok(None) => _ = discovery.found.remove(&topic),
                Err(ref error) => errors.push(error.clone().during(format_args!("cannot describe topic {topic}"))),
            }
            known.extend(result.map(|description| (topic, description)));
        }
        let found = discovery.found.clone();
        self.outage = None;
        errors.into_iter().for_each(|error| self.report(error, None));
        self.review(&known);
        if self.settings.group.is_direct() {
            self.take_fixed(&known);
        }
        self.notices.push_back(Notice::Topics(found));
    }

    /// Says which of the assigned partitions are gone, back, or parts of a new topic.
    fn review(&mut self, known: &BTreeMap<Topic, Option<Description>>) {
        let Some(discovery) = &mut self.discovery else { return };
        let is_going = |partition| self.revocation.as_ref().is_some_and(|going| going.partitions.contains(partition));
        let (mut deleted, mut back, mut remade) = (Vec::new(), Vec::new(), Vec::new());
        for partition in self.feeds.partitions() {
            let Some(description) = known.get(partition.topic()) else { continue };
            let id = description.filter(|topic| partition.partition().get() < topic.partitions).map(|topic| topic.id);
            match (discovery.fates.get(partition), id) {
                (Some(Fate::Deleted), None) => {}
                (_, None) => deleted.push(partition.clone()),
                (Some(Fate::Deleted), Some(_)) if is_going(partition) => continue,
                // The group may never have noticed, and then doesn't assign it again.
                (Some(Fate::Deleted), Some(_)) => back.push(partition.clone()),
                (Some(Fate::Reading(old)), Some(id)) if *old != id => remade.push(partition.clone()),
                (_, Some(_)) => {}
            }
            discovery.fates.extend(id.map(|id| (partition.clone(), Fate::Reading(id))));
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
                self.feeds.steer(partition, Some(false), None);
            }
        }
        self.notices.push_back(Notice::Deleted(partitions));
    }

    /// Takes on the routes' fixed partitions that exist, and that it doesn't have yet.
    fn take_fixed(&mut self, known: &BTreeMap<Topic, Option<Description>>) {
        let Some(discovery) = &mut self.discovery else { return };
        let mut new = Vec::new();
        for (topic, fixed) in self.settings.group.fixed() {
            let Some(Some(description)) = known.get(topic) else { continue };
            for partition in (0..description.partitions).map(|number| TopicPartition::new(topic, number)) {
                if fixed.contains(partition.partition()) && !discovery.fates.contains_key(&partition) {
                    discovery.fates.insert(partition.clone(), Fate::Reading(description.id));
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
        let Some(discovery) = self.discovery.as_ref().filter(|_| !group.is_direct()) else { return Ok(()) };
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
