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
    /// done, and isn't the last owner's own. `entries` are sorted.
    pub(crate) fn was_late(&self, entries: &[Entry], landed: Duration, handover: Duration) -> bool {
        let entries = Vec::from_iter(entries.iter().filter(|it| it.partition.as_ref() == Some(&self.partition)));
        let runs_it =
            |entry: &&Entry| matches!(&entry.fact, Fact::Started { offsets, .. } if offsets.contains(&self.offset));
        let has_read_it = |entry: &&Entry| entry.fact == Fact::Assigned && (landed..handover).contains(&entry.at);
        if entries.iter().any(|entry| has_read_it(entry) || (entry.at > handover && runs_it(entry))) {
            return false;
        }
        !self.is_postponement
            || (self.was_left_failed(&entries, handover) && !self.was_last_owners(&entries, landed, handover))
    }

    /// Whether some member saw the message fail, and left before the `handover` without finishing it.
    fn was_left_failed(&self, entries: &[&Entry], handover: Duration) -> bool {
        entries.iter().enumerate().filter(|(_, entry)| self.is_failed_in(entry)).any(|(index, failure)| {
            let has_left = |entry: &Entry| matches!(entry.fact, Fact::Released | Fact::Lost);
            let mut later = entries[index..].iter().filter(|entry| entry.member == failure.member);
            let end = later.find(|entry| self.is_done_in(entry) || has_left(entry));
            end.is_some_and(|end| has_left(end) && end.at < handover)
        })
    }

    /// Whether the last owner before the `handover` saw the message fail, and finished it after the record had `landed`.
    fn was_last_owners(&self, entries: &[&Entry], landed: Duration, handover: Duration) -> bool {
        let assigned = entries.iter().rposition(|entry| entry.fact == Fact::Assigned && entry.at < handover);
        let Some(assigned) = assigned else { return false };
        let mut own = entries[assigned..].iter().filter(|entry| entry.member == entries[assigned].member);
        own.any(|entry| self.is_failed_in(entry)) && own.any(|entry| entry.at > landed && self.is_done_in(entry))
    }

    fn is_failed_in(&self, entry: &Entry) -> bool {
        entry.fact == Fact::Failed { offset: self.offset }
    }

    fn is_done_in(&self, entry: &Entry) -> bool {
        matches!(&entry.fact, Fact::Done { offsets, .. } if offsets.contains(&self.offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the record landing after the first fact, and the handover after the third.
    fn was_late(writer: &str, facts: &[(u32, &Fact)]) -> bool {
        was_late_at(writer, facts, 0.5, 2.5)
    }

    /// There is one fact a second, from 0.
    fn was_late_at(writer: &str, facts: &[(u32, &Fact)], landed: f64, handover: f64) -> bool {
        let record = DeferralRecord::parse(&format!("karafka:deferred:1:orders:3:41:00:00:{writer}:shop")).unwrap();
        let entry = |(second, (member, fact)): (u64, &(u32, &Fact))| {
            Entry::new(Duration::from_secs(second), *member, Some(TopicPartition::new("orders", 3)), (*fact).clone())
        };
        record.was_late(
            &Vec::from_iter((0..).zip(facts).map(entry)),
            Duration::from_secs_f64(landed),
            Duration::from_secs_f64(handover),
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

    #[test]
    fn an_earlier_owners_failure_does_not_excuse_the_last_owners_postponement() {
        let (failed, done) = (&Fact::Failed { offset: 41 }, &Fact::Done { job: 1, offsets: vec![41] });
        let facts = [(1, failed), (1, &Fact::Released), (2, &Fact::Assigned), (2, failed), (2, done)];
        assert!(!was_late_at("wait", &facts, 3.5, 5.0));
        assert!(was_late_at("wait", &facts, 4.5, 5.0));
    }
}
