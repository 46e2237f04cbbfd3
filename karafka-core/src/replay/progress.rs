//! The offsets of a dead letter topic that one route is done with.
//!
//! They are stored as the commits of a consumer group of the route's own. The committed offset is the first pending
//! dead letter, and the metadata lists what is done beyond it. So a replay can leave dead letters out: the next one
//! takes those, and repeats no others.

use std::collections::BTreeMap;
use std::ops::Range;

use super::scan::Ranges;
use super::{DlqRoute, Observer, ReplayError};
use crate::kafka::reader::{GroupClient, Reader};
use crate::model::commit_metadata;
use crate::model::commit_metadata::v1::{self, Encoded};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Offset, TopicPartition};
use crate::processing::engine::OffsetSet;

/// The brokers' default `offset.metadata.max.bytes`.
const METADATA_BYTES: usize = 4096;

pub(crate) struct Progress {
    client: GroupClient,
    group: String,
    done: BTreeMap<TopicPartition, OffsetSet>,
    /// What this process has committed.
    stored: BTreeMap<TopicPartition, Commit>,
    metadata_bytes: usize,
}

impl Progress {
    /// Waits until `client`, which subscribes to the dead letter topic, is the progress group's only member.
    ///
    /// The cooperative assignor never moves all of a member's partitions to a newcomer, so a member that is assigned
    /// them all is alone. The group rejects other clients' commits and evicts a dead member, so no lock goes stale.
    pub(crate) async fn lock(client: &GroupClient, route: &DlqRoute, reader: &Reader) -> Result<(), ReplayError> {
        let (group, partitions) = (route.progress_group(), reader.partitions(&route.queue).await?);
        let joining = async {
            // Without an ACL for the group, this fails at once, whereas librdkafka would keep trying to join.
            client.committed(&partitions).await?;
            client.first_assignment().await
        };
        let assigned = joining.await.map_err(|error| error.during(format_args!("cannot join group {group}")))?;
        let is_alone = partitions.iter().all(|partition| assigned.contains(partition));
        if is_alone { Ok(()) } else { Err(ReplayError::AlreadyRunning { topic: route.spec.topic.clone(), group }) }
    }

    pub(crate) async fn load(
        client: GroupClient,
        route: &DlqRoute,
        logs: &Ranges,
        observer: &mut dyn Observer,
    ) -> Result<Self, KafkaError> {
        let (group, mut done) = (route.progress_group(), BTreeMap::new());
        let commits = client.committed(&logs.keys().cloned().collect::<Vec<_>>()).await;
        let mut commits =
            commits.map_err(|error| error.during(format_args!("cannot read the progress in group {group}")))?;
        for (partition, log) in logs {
            let (set, warning) = restore(partition, log, commits.remove(partition).flatten());
            warning.into_iter().for_each(|warning| observer.warn(format!("{partition}, group {group}: {warning}")));
            done.insert(partition.clone(), set);
        }
        Ok(Self { client, group, done, stored: BTreeMap::new(), metadata_bytes: METADATA_BYTES })
    }

    pub(crate) fn is_done(&self, partition: &TopicPartition, offset: Offset) -> bool {
        self.done.get(partition).is_some_and(|done| done.contains(offset))
    }

    pub(super) fn first_pending(&self, partition: &TopicPartition) -> Offset {
        self.done.get(partition).map_or(Offset::new(0), first_pending)
    }

    pub(super) fn finish(&mut self, partition: &TopicPartition, offsets: Range<Offset>) {
        self.done.entry(partition.clone()).or_default().insert(offsets);
    }

    pub(super) fn forget(&mut self, partition: &TopicPartition, offset: Offset) {
        self.done.entry(partition.clone()).or_default().remove(offset..offset.next());
    }

    /// Whether a commit can describe all that is done, together with `more`.
    pub(super) fn has_room_for(&self, partition: &TopicPartition, more: &OffsetSet) -> bool {
        let mut done = self.done.get(partition).cloned().unwrap_or_default();
        done.extend(more.ranges());
        encode(partition, &done, self.metadata_bytes).complete
    }

    /// Fails once the group has evicted this replay, since another may then begin.
    pub(super) fn check_lock(&self) -> Result<(), KafkaError> {
        if !self.client.has_lost_its_place() {
            return Ok(());
        }
        let text =
            format!("the replay was out of touch with group {} and lost its place there; run it again", self.group);
        Err(KafkaError::new(ErrorCode::ASSIGNMENT_LOST, text))
    }

    /// Commits the partitions that have changed. The first call commits all, which restarts `offsets.retention`.
    pub(super) async fn store(&mut self) -> Result<(), KafkaError> {
        loop {
            let commits = self.done.iter().map(|(at, done)| (at.clone(), encode(at, done, self.metadata_bytes).commit));
            let commits: Vec<_> = commits.filter(|(at, commit)| self.stored.get(at) != Some(commit)).collect();
            let stored = if commits.is_empty() { Ok(()) } else { self.client.commit(commits.clone()).await };
            match stored {
                Ok(()) => break self.stored.extend(commits),
                Err(error) if error.code() == ErrorCode::METADATA_TOO_LARGE && self.metadata_bytes > 0 => {
                    self.metadata_bytes /= 2;
                }
                Err(error) => {
                    self.check_lock()?;
                    return Err(error.during(format_args!("cannot store the progress in group {}", self.group)));
                }
            }
        }
        Ok(())
    }
}

fn first_pending(done: &OffsetSet) -> Offset {
    done.first_outside(Offset::new(0))
}

fn encode(partition: &TopicPartition, done: &OffsetSet, limit: usize) -> Encoded {
    let first = first_pending(done);
    v1::encode(partition, first, done.ranges().filter(|range| range.start > first), limit)
}

/// The offsets that a commit says are done, and a warning if it is suspect. In doubt, dead letters count as pending.
fn restore(partition: &TopicPartition, log: &Range<Offset>, commit: Option<Commit>) -> (OffsetSet, Option<String>) {
    let mut done = OffsetSet::default();
    done.insert(Offset::new(0)..log.start);
    let Some(commit) = commit else { return (done, None) };
    let (beyond, offset) = (commit_metadata::decode(partition, &commit).map(|said| said.done), commit.offset());
    if beyond.iter().flatten().map(|range| range.end).chain([offset]).any(|end| end > log.end) {
        let warning = "the stored progress is beyond the end, as if the topic was recreated; it is ignored";
        return (done, Some(warning.into()));
    }
    let warning = match &beyond {
        Err(unreadable) => Some(format!("{unreadable}; all letters from offset {offset} on count as not replayed")),
        Ok(_) => (offset < log.start)
            .then(|| format!("offsets from {offset} to before {} were removed since the last replay", log.start)),
    };
    done.extend(beyond.into_iter().flatten().chain([Offset::new(0)..offset]));
    (done, warning)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(log: Range<i64>, commit: Commit) -> (Vec<i64>, bool) {
        let (done, warning) =
            restore(&TopicPartition::new("dlq", 0), &(log.start.into()..log.end.into()), Some(commit));
        (log.filter(|offset| !done.contains((*offset).into())).collect(), warning.is_some())
    }

    #[test]
    fn the_manuals_example_is_written_and_read_byte_for_byte() {
        let (partition, mut done) = (TopicPartition::new("orders.dlq", 0), OffsetSet::default());
        done.extend([0.into()..1.into(), 3.into()..5.into()]);
        let stored = Commit::new(1.into()).with_metadata("karafka:1:7f3b035b:S");
        assert_eq!(encode(&partition, &done, METADATA_BYTES).commit, stored);
        let (read, warning) = restore(&partition, &(0.into()..6.into()), Some(stored));
        assert_eq!((Vec::from_iter(read.ranges()), warning), (Vec::from_iter(done.ranges()), None));
    }

    #[test]
    fn a_commit_that_is_cut_short_or_in_doubt_skips_no_letter() {
        let mut done = OffsetSet::default();
        done.extend([0.into()..2.into(), 3.into()..5.into()]);
        let commit = |limit| encode(&TopicPartition::new("dlq", 0), &done, limit).commit;
        assert_eq!(left(0..6, commit(4096)), (vec![2, 5], false));
        assert_eq!(left(0..6, commit(0)), (vec![2, 3, 4, 5], false));
        assert_eq!(left(4..6, commit(4096)), (vec![5], true));
        assert_eq!(left(0..4, commit(4096)), (vec![0, 1, 2, 3], true));
        assert_eq!(left(0..4, commit(4096).with_metadata("karafka:1:damaged")), (vec![2, 3], true));
    }
}
