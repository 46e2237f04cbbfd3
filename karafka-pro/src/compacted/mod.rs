//! What deferral and schedules share: a compacted topic that keeps their records until they are done.

pub(crate) mod envelope;
mod reading;
mod sweep;
mod trouble;
mod writer;

use std::time::{Duration, SystemTime};

use karafka_core::extension::Logs;
use karafka_core::{Failure, TopicPartition};

pub(crate) use reading::{CHUNKS_PER_POLL, Reading, Unreadable, is_far};
pub(crate) use sweep::Sweep;
pub(crate) use trouble::Trouble;
pub(crate) use writer::Writer;

/// How soon to look again at a message that is due, and that the framework can't take yet.
pub(crate) const RECHECK_MILLIS: u64 = 250;
/// What a message takes in the memory budget besides its bytes, roughly.
pub(crate) const OVERHEAD: usize = 350;

/// Fails unless the partition exists, and keeps each key's last record for ever.
async fn check(logs: &dyn Logs, partition: &TopicPartition) -> Result<(), Failure> {
    let (topic, number) = (partition.topic(), partition.partition().get().unsigned_abs() as usize);
    let Some(layout) = logs.describe(topic).await? else {
        return Err(format!("topic {topic} does not exist; create it with cleanup.policy=compact").into());
    };
    if layout.cleanup_policy.trim() != "compact" {
        let policy = layout.cleanup_policy;
        Err(format!(
            "topic {topic} has cleanup.policy={policy}, so retention would delete messages that wait; set it to compact"
        )
        .into())
    } else if layout.partitions <= number {
        let count = layout.partitions;
        Err(format!(
            "topic {topic} has no partition {number}, only {count}; it needs as many as the topic that it serves"
        )
        .into())
    } else {
        Ok(())
    }
}

/// A time as the topic has it: in milliseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Millis(pub(crate) u64);

impl Millis {
    /// The last millisecond that has begun.
    pub(crate) fn reached(time: SystemTime) -> Self {
        Self::of(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis())
    }

    /// Rounds up, so that nothing is early.
    pub(crate) fn not_before(time: SystemTime) -> Self {
        Self::of(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos().div_ceil(1_000_000))
    }

    /// Later times are cut to the end of the year 9999, which every platform's clock can hold.
    pub(crate) fn of(millis: u128) -> Self {
        Self(millis.min(253_402_300_799_999) as u64)
    }

    pub(crate) fn time(self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.0)
    }
}
