//! Moving a group's offsets.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::call::{Call, Resend};
use super::error::valid_topic;
use super::{Admin, AdminError, PartitionLag};
use crate::model::error::ErrorCode;
use crate::model::message::{Offset, Partition, SeekTarget, Topic, TopicPartition, epoch_millis};

/// Where a group should go on reading a topic.
///
/// ```no_run
/// use karafka_core::SeekTarget;
/// use karafka_core::admin::{Admin, AdminError, OffsetReset, ResetPlan};
///
/// async fn read_again(admin: &Admin) -> Result<ResetPlan, AdminError> {
///     let refunds = OffsetReset::to("refunds", SeekTarget::Start).partitions([0, 3]);
///     admin.reset_offsets("shop", &[refunds, OffsetReset::shift("orders", -100)]).await
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct OffsetReset {
    topic: Topic,
    /// `None` is all of them.
    partitions: Option<BTreeSet<Partition>>,
    target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    To(SeekTarget),
    By(i64),
}

impl OffsetReset {
    /// To the start, the end, an offset in the log, or a time.
    ///
    /// A time leads to the first message that is stamped then or later, or to the end if there is none. An offset must
    /// be in the log of every chosen partition, or else nothing is moved.
    pub fn to(topic: impl Into<Topic>, target: impl Into<SeekTarget>) -> Self {
        Self { topic: topic.into(), partitions: None, target: Target::To(target.into()) }
    }

    /// Forward from the commit by this many offsets, or back if it is negative, and no further than
    /// the log goes. A partition without a commit is left alone.
    pub fn shift(topic: impl Into<Topic>, by: i64) -> Self {
        Self { topic: topic.into(), partitions: None, target: Target::By(by) }
    }

    /// Moves only these partitions. Default: all.
    pub fn partitions(mut self, partitions: impl IntoIterator<Item = impl Into<Partition>>) -> Self {
        self.partitions = Some(partitions.into_iter().map(Into::into).collect());
        self
    }
}

/// What a reset does to one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OffsetMove {
    /// The partition.
    #[serde(flatten)]
    pub partition: TopicPartition,
    /// The group's commit when the plan was made.
    pub from: Option<Offset>,
    /// The next offset that the group will read.
    pub to: Offset,
    /// The lag that this leaves, as of the plan.
    pub lag: u64,
}

/// The offsets that a reset commits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ResetPlan {
    group: String,
    moves: Vec<OffsetMove>,
}

impl ResetPlan {
    /// The consumer group.
    pub fn group(&self) -> &str {
        &self.group
    }

    /// One move for each partition, in order.
    pub fn moves(&self) -> &[OffsetMove] {
        &self.moves
    }
}

impl Admin {
    /// Moves a group's offsets, and says where to: [`plan_reset`](Self::plan_reset), and then
    /// [`apply_reset`](Self::apply_reset).
    ///
    /// # Errors
    /// The errors of those two methods.
    pub async fn reset_offsets(&self, group: &str, resets: &[OffsetReset]) -> Result<ResetPlan, AdminError> {
        let call = self.call(format!("move the offsets of group {group:?}"), "Read");
        let plan = call.plan_reset(group, resets).await?;
        call.apply_reset(&plan).await?;
        Ok(plan)
    }

    /// Finds the offsets that these resets mean, and changes nothing. Where two name one
    /// partition, the later wins.
    ///
    /// # Errors
    /// [`UnknownTopic`](AdminError::UnknownTopic), [`UnknownPartition`](AdminError::UnknownPartition)
    /// and [`OutOfRange`](AdminError::OutOfRange).
    pub async fn plan_reset(&self, group: &str, resets: &[OffsetReset]) -> Result<ResetPlan, AdminError> {
        self.call(format!("plan the offsets of group {group:?}"), "Describe").plan_reset(group, resets).await
    }

    /// Commits a plan's offsets, which creates the group if need be. The commits have no metadata, so offsets that an
    /// app's commit metadata listed as done are handled again.
    ///
    /// A consumer's own offset metadata is dropped too.
    ///
    /// The group must have no members. To move a partition of a running app, [seek](crate::PartitionHandle::seek) it.
    ///
    /// # Errors
    /// [`GroupInUse`](AdminError::GroupInUse).
    pub async fn apply_reset(&self, plan: &ResetPlan) -> Result<(), AdminError> {
        self.call(format!("move the offsets of group {:?}", plan.group), "Read").apply_reset(plan).await
    }
}

impl Call<'_> {
    async fn plan_reset(&self, group: &str, resets: &[OffsetReset]) -> Result<ResetPlan, AdminError> {
        let mut moves = BTreeMap::new();
        for reset in resets {
            let partitions = self.partitions_to_move(reset).await?;
            // Read the end offsets before the offsets for times, or a message that is written in between could be
            // skipped.
            let rows = self.lag(group, &partitions).await?;
            let at_time = match reset.target {
                Target::To(SeekTarget::Time(time)) => self.offsets_at(&partitions, epoch_millis(time)).await?,
                _ => BTreeMap::new(),
            };
            for row in rows {
                if let Some(to) = destination(reset.target, &row, at_time.get(&row.partition).copied())? {
                    let PartitionLag { partition, committed, end, .. } = row;
                    moves.insert(partition.clone(), OffsetMove { partition, from: committed, to, lag: end.since(to) });
                }
            }
        }
        Ok(ResetPlan { group: group.to_owned(), moves: moves.into_values().collect() })
    }

    async fn partitions_to_move(&self, reset: &OffsetReset) -> Result<Vec<TopicPartition>, AdminError> {
        let all = self.partitions_of(BTreeSet::from([valid_topic(&reset.topic)?])).await?;
        let Some(chosen) = &reset.partitions else { return Ok(all) };
        let chosen: Vec<_> = chosen.iter().map(|number| TopicPartition::new(&reset.topic, *number)).collect();
        let unknown = chosen.iter().find(|partition| all.binary_search(partition).is_err()).cloned();
        unknown.map_or(Ok(chosen), |partition| Err(AdminError::UnknownPartition(partition)))
    }

    async fn apply_reset(&self, ResetPlan { group, moves }: &ResetPlan) -> Result<(), AdminError> {
        if moves.is_empty() {
            return Ok(());
        }
        let commits: Vec<_> = moves.iter().map(|step| (step.partition.clone(), step.to)).collect();
        let in_use = || AdminError::GroupInUse(group.clone());
        // A group with members rejects a non-member's commit with one of these two codes.
        let committed = self.send_group(group, Resend::IfUnanswered, |client| client.commit(group, &commits)).await;
        committed.map_err(|error| {
            error.map_code(ErrorCode::UNKNOWN_MEMBER, in_use).map_code(ErrorCode::REBALANCE_IN_PROGRESS, in_use)
        })
    }
}

/// `at_time` is the first offset at or after the target, if that is a time.
fn destination(target: Target, row: &PartitionLag, at_time: Option<Offset>) -> Result<Option<Offset>, AdminError> {
    let PartitionLag { start, end, .. } = *row;
    Ok(match target {
        Target::To(SeekTarget::Start) => Some(start),
        Target::To(SeekTarget::End) => Some(end),
        Target::To(SeekTarget::Time(_)) => at_time.or(Some(end)),
        Target::To(SeekTarget::Offset(wanted)) if (start..=end).contains(&wanted) => Some(wanted),
        Target::To(SeekTarget::Offset(wanted)) => {
            return Err(AdminError::OutOfRange { partition: row.partition.clone(), wanted, start, end });
        }
        Target::By(by) => row.committed.map(|from| Offset::new(from.get().saturating_add(by)).clamp(start, end)),
    })
}
