//! Judges the records that had no tombstone when the group had caught up.
//!
//! A member that has lost a partition may still have writes under way. If they land after its successor has read the
//! deferral topic, only the next owner sees and erases them. Any other such record is a leak.

use std::time::Duration;

use anyhow::{Context, Result};
use karafka_core::TopicPartition;
use karafka_testing::{Entry, Fact};

/// A record of the deferral topic.
#[derive(Debug)]
pub(crate) struct DeferralRecord {
    /// That of its message, as is the offset.
    pub(crate) partition: TopicPartition,
    pub(crate) offset: i64,
    pub(crate) is_postponement: bool,
}

impl DeferralRecord {
    pub(crate) fn parse(key: &str) -> Result<Self> {
        let part = |index| key.split(':').nth(index).with_context(|| format!("{key} is no deferred message's key"));
        let partition = TopicPartition::new(part(3)?, part(4)?.parse::<i32>()?);
        Ok(Self { partition, offset: part(5)?.parse()?, is_postponement: part(8)? == "wait" })
    }

    /// A late record has `landed` since its partition was last assigned before the `handover`, and the owner after that
    /// doesn't run its message. A late postponement comes from an assignment that ended with its message failed and not
    /// done. `entries` are sorted.
    pub(crate) fn was_late(&self, entries: &[Entry], landed: Duration, handover: Duration) -> bool {
        let entries = Vec::from_iter(entries.iter().filter(|it| it.partition.as_ref() == Some(&self.partition)));
        let runs_it =
            |entry: &&Entry| matches!(&entry.fact, Fact::Started { offsets, .. } if offsets.contains(&self.offset));
        let was_left_failed = |(index, failure): (usize, &&Entry)| {
            let mut later = entries[index..].iter().filter(|entry| entry.member == failure.member);
            let has_left = |entry: &&Entry| match &entry.fact {
                Fact::Done { offsets, .. } if offsets.contains(&self.offset) => Some(false),
                Fact::Released | Fact::Lost => Some(entry.at < handover),
                _ => None,
            };
            failure.fact == Fact::Failed { offset: self.offset } && later.find_map(has_left) == Some(true)
        };
        let has_read_it = |entry: &&Entry| entry.fact == Fact::Assigned && (landed..handover).contains(&entry.at);
        !entries.iter().any(|entry| has_read_it(entry) || (entry.at > handover && runs_it(entry)))
            && (!self.is_postponement || entries.iter().enumerate().any(was_left_failed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One fact a second, with the record landing after the first and the handover after the third.
    fn was_late(writer: &str, facts: &[(u32, &Fact)]) -> bool {
        let record = DeferralRecord::parse(&format!("karafka:deferred:1:orders:3:41:00:00:{writer}:shop")).unwrap();
        let entry = |(second, (member, fact)): (u64, &(u32, &Fact))| {
            Entry::new(Duration::from_secs(second), *member, Some(TopicPartition::new("orders", 3)), (*fact).clone())
        };
        record.was_late(
            &Vec::from_iter((0..).zip(facts).map(entry)),
            Duration::from_millis(500),
            Duration::from_millis(2500),
        )
    }

    #[test]
    fn a_record_that_its_owner_wrote_or_could_read_is_a_leak() {
        let (failed, done) = (&Fact::Failed { offset: 41 }, &Fact::Done { job: 1, offsets: vec![41] });
        let started = &Fact::Started { job: 2, offsets: vec![41] };
        assert!(was_late("wait", &[(1, failed), (2, done), (1, &Fact::Lost)]));
        assert!(!was_late("wait", &[(1, failed), (1, done), (1, &Fact::Lost)]));
        assert!(!was_late("wait", &[(1, failed), (1, &Fact::Released), (2, &Fact::Assigned)]));
        assert!(was_late("00c0ffee", &[(1, &Fact::Lost), (2, started), (2, done)]));
        assert!(!was_late("00c0ffee", &[(1, failed), (1, started), (1, done), (2, started)]));
    }
}
