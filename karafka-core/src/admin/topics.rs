//! Listing, creating, growing and deleting topics, and reading their watermarks.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::call::{Call, Resend};
use super::error::valid_topic;
use super::{Admin, AdminError, TopicInfo, TopicSpec};
use crate::model::error::ErrorCode;
use crate::model::message::{Offset, Topic, TopicPartition};

const TOPIC_ALREADY_EXISTS: ErrorCode = ErrorCode::new(36);
/// The timestamps that mean "earliest" and "latest" in a ListOffsets request.
const START: i64 = -2;
const END: i64 = -1;

/// A partition's start and end offsets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Watermarks {
    /// The partition.
    #[serde(flatten)]
    pub partition: TopicPartition,
    /// The oldest offset that the broker still has.
    pub start: Offset,
    /// The offset after the last that a consumer can read. Under `read_committed`, the default, an
    /// open transaction holds it back.
    pub end: Offset,
}

impl TopicInfo {
    pub(super) fn all_partitions(&self) -> impl Iterator<Item = TopicPartition> {
        self.partitions.iter().map(|info| TopicPartition::new(&self.name, info.partition))
    }
}

impl Admin {
    /// The names of the topics that this client may see, sorted, including Kafka's internal topics.
    ///
    /// # Errors
    /// If the cluster refuses or doesn't answer, as with every call.
    pub async fn topics(&self) -> Result<Vec<Topic>, AdminError> {
        let call = self.call("list the topics", "Describe");
        let mut names = call.send(Resend::IfUnanswered, |client| client.topic_names()).await?;
        names.sort();
        Ok(names)
    }

    /// A topic's partitions, with their leaders and replicas.
    ///
    /// # Errors
    /// [`UnknownTopic`](AdminError::UnknownTopic).
    pub async fn describe_topic(&self, topic: impl Into<Topic>) -> Result<TopicInfo, AdminError> {
        let topic = valid_topic(topic)?;
        let call = self.call(format!("describe topic {topic}"), "Describe");
        call.find(&topic).await?.ok_or(AdminError::UnknownTopic(topic))
    }

    /// Creates a topic, and waits a few seconds at most for its partitions to have leaders.
    ///
    /// # Errors
    /// [`TopicExists`](AdminError::TopicExists), or the broker's reason to refuse the settings.
    pub async fn create_topic(&self, spec: &TopicSpec) -> Result<(), AdminError> {
        if let Some(flaw) = TopicSpec::check(std::slice::from_ref(spec)).first() {
            return Err(AdminError::Invalid(flaw.to_string()));
        }
        let call = self.call(format!("create topic {}", spec.name), "Create");
        let created = call.send(Resend::Never, |client| client.create_topic(spec)).await;
        created.map_err(|error| error.map_code(TOPIC_ALREADY_EXISTS, || AdminError::TopicExists(spec.name.clone())))?;
        call.await_propagation(|| call.has_leaders(&spec.name, spec.partitions)).await;
        Ok(())
    }

    /// Deletes a topic with all its messages.
    ///
    /// # Errors
    /// [`UnknownTopic`](AdminError::UnknownTopic).
    pub async fn delete_topic(&self, topic: impl Into<Topic>) -> Result<(), AdminError> {
        let topic = valid_topic(topic)?;
        let call = self.call(format!("delete topic {topic}"), "Delete");
        let deleted = call.send(Resend::Never, |client| client.delete_topic(&topic)).await;
        deleted.map_err(|error| error.map_unknown_topic(&topic))?;
        call.await_propagation(|| async { Ok(call.find(&topic).await?.is_none()) }).await;
        Ok(())
    }

    /// Adds partitions until the topic has `total`. Most keys then go to another partition than
    /// before, so their new messages may be handled ahead of their old ones.
    ///
    /// # Errors
    /// [`UnknownTopic`](AdminError::UnknownTopic), or the broker's error if the topic has that many already.
    pub async fn grow_topic(&self, topic: impl Into<Topic>, total: u32) -> Result<(), AdminError> {
        let topic = valid_topic(topic)?;
        let call = self.call(format!("give topic {topic} {total} partitions"), "Alter");
        let grown = call.send(Resend::Never, |client| client.grow_topic(&topic, total)).await;
        grown.map_err(|error| error.map_unknown_topic(&topic))?;
        call.await_propagation(|| call.has_leaders(&topic, total)).await;
        Ok(())
    }

    /// The start and end offsets of each of a topic's partitions, in order.
    ///
    /// # Errors
    /// [`UnknownTopic`](AdminError::UnknownTopic).
    pub async fn watermarks(&self, topic: impl Into<Topic>) -> Result<Vec<Watermarks>, AdminError> {
        let topic = valid_topic(topic)?;
        let call = self.call(format!("read the watermarks of topic {topic}"), "Describe");
        call.watermarks(&call.partitions_of(BTreeSet::from([topic])).await?).await
    }
}

impl Call<'_> {
    /// Describes the topics, leaving out those that don't exist.
    pub(super) async fn describe(&self, topics: &BTreeSet<Topic>) -> Result<BTreeMap<Topic, TopicInfo>, AdminError> {
        let names = Vec::from_iter(topics.iter().cloned());
        let found = self.send(Resend::IfUnanswered, |client| client.describe_topics(&names)).await?;
        Ok(found.into_iter().map(|info| (info.name.clone(), info)).collect())
    }

    async fn find(&self, topic: &Topic) -> Result<Option<TopicInfo>, AdminError> {
        Ok(self.describe(&BTreeSet::from([topic.clone()])).await?.remove(topic))
    }

    async fn has_leaders(&self, topic: &Topic, partitions: u32) -> Result<bool, AdminError> {
        let led = |info: TopicInfo| info.partitions.iter().filter(|partition| partition.leader.is_some()).count();
        Ok(self.find(topic).await?.map_or(0, led) >= partitions as usize)
    }

    /// All partitions of these topics, sorted. Every topic must exist.
    pub(super) async fn partitions_of(&self, topics: BTreeSet<Topic>) -> Result<Vec<TopicPartition>, AdminError> {
        let found = self.describe(&topics).await?;
        match topics.into_iter().find(|topic| !found.contains_key(topic)) {
            Some(missing) => Err(AdminError::UnknownTopic(missing)),
            None => Ok(found.values().flat_map(TopicInfo::all_partitions).collect()),
        }
    }

    /// The first offset whose timestamp is at or after `timestamp`, for each partition that has one.
    pub(super) async fn offsets_at(
        &self,
        partitions: &[TopicPartition],
        timestamp: i64,
    ) -> Result<BTreeMap<TopicPartition, Offset>, AdminError> {
        let read_committed = self.admin.read_committed;
        self.send(Resend::IfUnansweredOrUnknown, |client| client.find_offsets(partitions, timestamp, read_committed))
            .await
    }

    pub(super) async fn watermarks(&self, partitions: &[TopicPartition]) -> Result<Vec<Watermarks>, AdminError> {
        let (starts, ends) = (self.offsets_at(partitions, START).await?, self.offsets_at(partitions, END).await?);
        let watermarks = |partition: &TopicPartition| match (starts.get(partition), ends.get(partition)) {
            (Some(&start), Some(&end)) => Ok(Watermarks { partition: partition.clone(), start, end: end.max(start) }),
            _ => Err(AdminError::UnknownPartition(partition.clone())),
        };
        partitions.iter().map(watermarks).collect()
    }
}
