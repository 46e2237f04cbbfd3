//! The offsets of groups and partitions.

use std::collections::BTreeMap;

use super::Kafka;
use crate::error::Result;
use crate::probe::StoredCommit;

impl Kafka {
    /// The offset that `group` has committed for a partition, if any.
    ///
    /// It is one request on a connection that is kept, so it is cheap enough to poll.
    ///
    /// # Errors
    /// If a name is invalid, or the cluster doesn't answer.
    pub fn committed(&self, group: &str, topic: &str, partition: i32) -> Result<Option<i64>> {
        let commit = self.committed_with_metadata(group, topic, partition)?;
        Ok(commit.map(|commit| commit.offset))
    }

    /// Like [`committed`](Self::committed), with the commit's metadata.
    ///
    /// # Errors
    /// As [`committed`](Self::committed).
    pub fn committed_with_metadata(&self, group: &str, topic: &str, partition: i32) -> Result<Option<StoredCommit>> {
        self.probe.committed(group, topic, partition)
    }

    /// The offsets that `group` has committed for `topic`, by partition. Partitions without a
    /// commit are left out.
    ///
    /// # Errors
    /// If there is no such topic, and as [`committed`](Self::committed).
    pub fn committed_offsets(&self, group: &str, topic: &str) -> Result<BTreeMap<i32, i64>> {
        let commits = self.probe.committed_all(group, topic)?.into_iter();
        Ok(commits.map(|(partition, commit)| (partition, commit.offset)).collect())
    }

    /// Commits `offset`, the next to be read, for a group that has no members.
    ///
    /// `metadata` is sent as it is, but Kafka keeps it as text: bytes that are not UTF-8 come back
    /// as U+FFFD.
    ///
    /// # Errors
    /// If the group has members, there is no such partition, or the cluster refuses or doesn't answer.
    pub fn commit(&self, group: &str, topic: &str, partition: i32, offset: i64, metadata: &[u8]) -> Result<()> {
        self.probe.commit(group, topic, partition, offset, metadata)
    }

    /// A partition's high watermark, which counts transaction markers, and messages of
    /// transactions that are aborted or still open.
    ///
    /// # Errors
    /// If there is no such partition, or the cluster doesn't answer.
    pub fn end_offset(&self, topic: &str, partition: i32) -> Result<i64> {
        self.probe.end_offset(topic, partition)
    }
}
