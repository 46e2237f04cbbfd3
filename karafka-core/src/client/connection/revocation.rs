//! The group's demand for partitions, and whether they are lost already.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::renewal::Renewal;
use super::{Connection, PROBE_INTERVAL};
use crate::error::KafkaError;
use crate::message::{Topic, TopicPartition};
use crate::protocol::Notice;

/// The longest that a revocation is kept back for a survey.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);

/// A demand that isn't answered yet.
pub(super) struct Revocation {
    pub(super) partitions: Vec<TopicPartition>,
    lost: bool,
    /// It is kept back until it is known what has become of its topics, or until then. The last
    /// commit for a topic that was made anew would make the next owner skip messages.
    untold_until: Option<Instant>,
    /// Set if the group has not asked for anything yet.
    makes_way_for: Option<Change>,
}

/// What the partitions must be finished with for.
pub(super) enum Change {
    Subscription(Vec<Topic>),
    Renewal,
}

impl Connection {
    pub(crate) fn assignment_lost(&self) -> bool {
        self.evicted || (!self.shedding && self.client.assignment_lost()) || self.is_overtaken()
    }

    /// librdkafka calls it a plain revocation when a KIP-848 member leaves a group that dropped it long ago.
    fn revocation_is_loss(&self) -> bool {
        self.assignment_lost() || (self.settings.traits.broker_assigns && self.session_in_doubt())
    }

    /// Whether a demand of the group's is unanswered, and not just one of our own.
    pub(super) fn group_waits(&self) -> bool {
        self.revocation.as_ref().is_some_and(|revocation| revocation.makes_way_for.is_none())
    }

    pub(super) fn revoked(&mut self, mut partitions: Vec<TopicPartition>) {
        self.begin_round(&partitions);
        self.shedding = self.sheds_whole_topics(&partitions);
        if self.shedding {
            self.note_deleted(partitions.clone());
        }
        // librdkafka may ask again while it awaits an answer, and takes one for both.
        if let Some(earlier) = self.revocation.take().filter(|earlier| self.shedding || earlier.makes_way_for.is_none())
        {
            partitions.extend(earlier.partitions);
            partitions.sort();
            partitions.dedup();
        }
        let (lost, now) = (self.revocation_is_loss(), Instant::now());
        if lost {
            self.membership_disturbed();
        }
        // It comes out of the time that the group allows for the answer.
        let untold_until = Some(now + SURVEY_PATIENCE.min(self.settings.traits.max_poll_interval / 20));
        self.revocation = Some(Revocation { partitions, lost, untold_until, makes_way_for: None });
        if lost || !self.survey_now() {
            self.tell_revocation();
        }
    }

    /// An eager member finishes with its partitions before it subscribes. If metadata came while it
    /// did so afterwards, librdkafka would join again without waiting, and they would be lost.
    pub(super) fn change_subscription(&mut self, topics: Vec<Topic>) -> Result<(), KafkaError> {
        let must_make_way = !self.settings.traits.incremental && self.feeds.partitions().next().is_some();
        match &self.revocation {
            Some(Revocation { makes_way_for: Some(_), .. }) => {}
            None if must_make_way => self.finish_with_all(Change::Subscription(topics)),
            _ => return self.subscribe(topics),
        }
        Ok(())
    }

    pub(super) fn finish_with_all(&mut self, change: Change) {
        self.ask_for_all(change, false);
    }

    pub(super) fn lose_all_for_renewal(&mut self) {
        self.ask_for_all(Change::Renewal, true);
    }

    fn ask_for_all(&mut self, change: Change, lost: bool) {
        let partitions: Vec<_> = self.feeds.partitions().cloned().collect();
        self.notices.push_back(Notice::Revoked { partitions: partitions.clone(), lost });
        self.revocation = Some(Revocation { partitions, lost, untold_until: None, makes_way_for: Some(change) });
        self.doorbell.ring();
    }

    /// Partitions that arrive while the others make way for a new client must be finished with too.
    pub(super) fn restart_renewal(&mut self) {
        self.revocation.take_if(|revocation| matches!(revocation.makes_way_for, Some(Change::Renewal)));
    }

    /// librdkafka calls a cooperative member's assignment lost when it has only lost a topic that is
    /// deleted or hidden from it. A member that has lost its place is asked for all its partitions.
    fn sheds_whole_topics(&self, going: &[TopicPartition]) -> bool {
        if self.discovery.is_none() || self.evicted || !self.client.assignment_lost() || self.has_no_id() {
            return false;
        }
        let topics: BTreeSet<_> = going.iter().map(TopicPartition::topic).collect();
        let (of_those, others): (Vec<_>, Vec<_>) =
            self.feeds.partitions().partition(|partition| topics.contains(partition.topic()));
        !others.is_empty() && of_those.len() <= going.len()
    }

    /// Passes on a revocation that was kept back.
    pub(super) fn tell_revocation(&mut self) {
        if let Some(Revocation { partitions, lost, untold_until, .. }) = &mut self.revocation
            && untold_until.take().is_some()
        {
            self.notices.push_back(Notice::Revoked { partitions: partitions.clone(), lost: *lost });
            self.doorbell.ring();
        }
    }

    pub(super) fn watch_revocation(&mut self, now: Instant) {
        match &self.revocation {
            Some(revocation) if revocation.untold_until.is_some_and(|until| until <= now) => self.tell_revocation(),
            Some(_) => {}
            None => self.shedding = self.shedding && self.client.assignment_lost(),
        }
    }

    /// librdkafka sends no second event when partitions that it has asked back are lost.
    pub(super) fn notice_loss(&mut self) {
        if self.revocation.as_ref().is_none_or(|revocation| revocation.lost) {
            return;
        }
        self.evicted |= self.has_no_id();
        // The group waits only so long for an answer, and librdkafka learns later that it has moved on.
        let lost = self.revocation_is_loss() || self.served_at.elapsed() >= self.settings.traits.max_poll_interval;
        if let Some(revocation) = self.revocation.as_mut().filter(|_| lost) {
            (revocation.lost, revocation.untold_until) = (true, None);
            self.notices.push_back(Notice::Revoked { partitions: revocation.partitions.clone(), lost: true });
        }
    }

    /// Answers the revocation.
    pub(crate) fn release(&mut self) {
        let Some(Revocation { partitions, lost, makes_way_for, .. }) = self.revocation.take() else { return };
        match makes_way_for {
            Some(Change::Renewal) => self.renewal = Some(Renewal::Due),
            // A connection that is closing has no discovery.
            Some(Change::Subscription(_)) if self.discovery.is_none() => {}
            Some(Change::Subscription(topics)) => {
                if let Err(error) = self.subscribe(topics) {
                    self.report(error.during("cannot subscribe").into_fatal(), None);
                }
            }
            None => {
                if lost && self.settings.traits.broker_assigns {
                    self.check_joined_at = Some(Instant::now() + PROBE_INTERVAL);
                }
                self.round_answered();
                self.unassign(&partitions);
            }
        }
    }

    pub(super) fn unassign(&mut self, partitions: &[TopicPartition]) {
        self.discovery.iter_mut().for_each(|discovery| discovery.forget(partitions));
        if let Err(error) = self.feeds.unassign(&self.client, partitions) {
            self.report(error.during("cannot give partitions back").into_fatal(), None);
        }
    }
}
