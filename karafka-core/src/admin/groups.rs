//! A consumer group's members and lag, and its deletion.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::call::{Call, Resend};
use super::error::valid_topic;
use super::{Admin, AdminError, Member, TopicInfo, Watermarks};
use crate::model::commit_metadata::{self, Metadata};
use crate::model::error::ErrorCode;
use crate::model::message::{Commit, Offset, Topic, TopicPartition};

const NON_EMPTY_GROUP: ErrorCode = ErrorCode::new(68);
const GROUP_ID_NOT_FOUND: ErrorCode = ErrorCode::new(69);

/// How far a group is behind in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PartitionLag {
    /// The partition.
    #[serde(flatten)]
    pub partition: TopicPartition,
    /// The next offset that the group reads; `None` if it has no commit.
    pub committed: Option<Offset>,
    /// The oldest offset in the log.
    pub start: Offset,
    /// The [end](Watermarks::end) at the isolation level.
    pub end: Offset,
    /// The offsets from the commit to the end that are still in the log; `None` without a commit.
    pub lag: Option<u64>,
    /// The lag, less what the commit's metadata says is done beyond it, as with parallel keys; `None` without a commit.
    pub remaining: Option<u64>,
    #[serde(skip)]
    pub(crate) progress: Metadata,
}

impl PartitionLag {
    fn new(Watermarks { partition, start, end }: Watermarks, commit: Option<&Commit>) -> Self {
        let progress = commit.and_then(|commit| commit_metadata::decode(&partition, commit).ok()).unwrap_or_default();
        let committed = commit.map(Commit::offset);
        let first = committed.map(|next| next.max(start));
        let (lag, remaining) = (first.map(|first| end.since(first)), first.map(|first| progress.remaining(first..end)));
        Self { partition, committed, start, end, lag, remaining, progress }
    }
}

impl Admin {
    /// A group's lag in every partition of these topics, in order.
    ///
    /// # Errors
    /// [`UnknownTopic`](AdminError::UnknownTopic). A group that doesn't exist just has no commits.
    pub async fn lag(
        &self,
        group: &str,
        topics: impl IntoIterator<Item = impl Into<Topic>>,
    ) -> Result<Vec<PartitionLag>, AdminError> {
        let topics = topics.into_iter().map(valid_topic).collect::<Result<BTreeSet<_>, _>>()?;
        let call = self.call(format!("read the lag of group {group:?}"), "Describe");
        let partitions = call.partitions_of(topics).await?;
        call.lag(group, &partitions).await
    }

    /// A group's lag in every partition of the topics where it has a commit, in order.
    ///
    /// # Errors
    /// If the cluster refuses or doesn't answer. A group that doesn't exist has no rows.
    pub async fn group_lag(&self, group: &str) -> Result<Vec<PartitionLag>, AdminError> {
        let call = self.call(format!("read the lag of group {group:?}"), "Describe");
        let commits = call.send_group(group, Resend::IfUnanswered, |client| client.committed(group, None)).await?;
        // Commits outlive a deleted topic for a moment.
        let topics = call.describe(&commits.keys().map(|partition| partition.topic().clone()).collect()).await?;
        let partitions: Vec<_> = topics.values().flat_map(TopicInfo::all_partitions).collect();
        call.lag_behind(&commits, &partitions).await
    }

    /// A group's members. A group that doesn't exist has none.
    ///
    /// # Errors
    /// If the cluster refuses or doesn't answer.
    pub async fn members(&self, group: &str) -> Result<Vec<Member>, AdminError> {
        let call = self.call(format!("describe group {group:?}"), "Describe");
        Ok(call.send_group(group, Resend::IfUnanswered, |client| client.describe_group(group)).await?.1)
    }

    /// Deletes a group with its commits.
    ///
    /// # Errors
    /// [`GroupInUse`](AdminError::GroupInUse) and [`UnknownGroup`](AdminError::UnknownGroup).
    pub async fn delete_group(&self, group: &str) -> Result<(), AdminError> {
        let call = self.call(format!("delete group {group:?}"), "Delete");
        let attempt = || async {
            let (coordinator, _) =
                call.send_group(group, Resend::IfUnanswered, |client| client.describe_group(group)).await?;
            call.send_group(group, Resend::NeverAndPinned, |client| client.delete_group(group, coordinator)).await
        };
        call.follow_coordinator(attempt).await.map_err(|error| {
            error
                .map_code(NON_EMPTY_GROUP, || AdminError::GroupInUse(group.into()))
                .map_code(GROUP_ID_NOT_FOUND, || AdminError::UnknownGroup(group.into()))
        })
    }
}

impl Call<'_> {
    pub(super) async fn lag(
        &self,
        group: &str,
        partitions: &[TopicPartition],
    ) -> Result<Vec<PartitionLag>, AdminError> {
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let commits = self.send_group(group, Resend::IfUnanswered, |client| client.committed(group, Some(partitions)));
        self.lag_behind(&commits.await?, partitions).await
    }

    /// Reads the end offsets after the commits. In the other order, a busy group's commit could be past the end.
    async fn lag_behind(
        &self,
        commits: &BTreeMap<TopicPartition, Commit>,
        partitions: &[TopicPartition],
    ) -> Result<Vec<PartitionLag>, AdminError> {
        let row = |log: Watermarks| {
            let commit = commits.get(&log.partition);
            PartitionLag::new(log, commit)
        };
        Ok(self.watermarks(partitions).await?.into_iter().map(row).collect())
    }
}
