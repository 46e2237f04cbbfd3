//! Subscribing to topics, and learning what a KIP-848 group doesn't say of a subscription.

use std::time::{Duration, Instant};

use super::{Connection, PROBE_INTERVAL, TOPIC_CHECK};
use crate::error::KafkaError;
use crate::message::{Commit, Topic, TopicPartition};
use crate::native::PerPartition;
use crate::protocol::Notice;

/// When to ask whether the topics of an empty assignment exist. A KIP-848 group doesn't say.
pub(super) const TOPIC_CHECK_AFTER: Duration = Duration::from_secs(2);

impl Connection {
    /// Whether it takes its partitions from its group, and not from [`assign`](Self::assign).
    pub(super) fn is_subscribed(&self) -> bool {
        !self.subscription.is_empty()
    }

    /// Replaces the subscription. With no topics it leaves the group.
    pub(super) fn subscribe(&mut self, topics: Vec<Topic>) -> Result<(), KafkaError> {
        let (was_subscribed, broker_assigns) = (self.is_subscribed(), self.settings.traits.broker_assigns);
        // librdkafka may abort the process when a cooperative member that is joining anew changes its topics.
        if topics.is_empty() || (was_subscribed && !broker_assigns && self.has_no_id()) {
            self.client.unsubscribe()?;
            (self.check_joined_at, self.rejoin) = (None, None);
        }
        if !topics.is_empty() {
            self.client.subscribe(&topics)?;
        }
        if broker_assigns && !was_subscribed {
            self.check_topics_at = Some(Instant::now() + TOPIC_CHECK_AFTER);
            self.check_joined_at = Some(Instant::now() + PROBE_INTERVAL);
        }
        self.subscription = topics;
        Ok(())
    }

    pub(super) fn check_topics(&mut self) {
        for topic in self.settings.group.topics() {
            if self.feeds.partitions().all(|partition| partition.topic() != topic) {
                // Only a reminder hangs on this query, so its own failure is of no interest.
                let _ = self.client.find_offsets(
                    TOPIC_CHECK,
                    [(&TopicPartition::new(topic, 0), -1)],
                    false,
                    TOPIC_CHECK_AFTER,
                );
            }
        }
    }

    pub(super) fn report_missing_topics(&mut self, answers: PerPartition<Option<Commit>>) {
        for (partition, result) in answers {
            if let Some(error) = result.err().filter(|error| !error.code().means_no_answer()) {
                let error = error.during(format_args!("subscribed topic not available: {}", partition.topic()));
                self.report(error, None);
            }
        }
    }

    pub(super) fn check_joined(&mut self, now: Instant) {
        if self.client.standing().is_some_and(|(generation, _)| generation > 0) {
            self.notices.push_back(Notice::Assigned(Vec::new()));
            self.doorbell.ring();
        } else if self.is_subscribed() {
            self.check_joined_at = Some(now + PROBE_INTERVAL);
        }
    }
}
