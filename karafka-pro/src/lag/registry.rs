//! One client's paused partitions, and the end offsets that were fetched for them.

use std::collections::BTreeMap;
use std::time::Instant;

use karafka_core::{Offset, Statistics, TopicPartition};

use super::LagCompensation;

/// Identifies one unbroken pause, so that a response that arrives after the pause has ended is discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PauseId(u64);

#[derive(Debug, Default)]
pub(super) struct Registry {
    paused: BTreeMap<TopicPartition, (PauseId, Instant)>,
    ends: BTreeMap<TopicPartition, Offset>,
    pauses: u64,
    last_query: Option<Instant>,
    /// A query is in flight. A slow broker isn't sent a second one.
    in_flight: bool,
    pub(super) winding_down: bool,
}

impl Registry {
    pub(super) fn pause(&mut self, partition: &TopicPartition, now: Instant) {
        self.pauses += 1;
        self.paused.entry(partition.clone()).or_insert((PauseId(self.pauses), now));
    }

    /// The partition's end offset is kept until librdkafka's overtakes it, so that lag doesn't snap back.
    pub(super) fn resume(&mut self, partition: &TopicPartition) {
        self.paused.remove(partition);
    }

    pub(super) fn revoke(&mut self, partitions: &[TopicPartition]) {
        for partition in partitions {
            self.paused.remove(partition);
        }
        self.ends.retain(|partition, _| self.paused.contains_key(partition));
    }

    /// The partitions to ask about now, if there are any. [`answered`](Self::answered) must follow.
    pub(super) fn begin_query(
        &mut self,
        settings: &LagCompensation,
        now: Instant,
    ) -> Option<BTreeMap<TopicPartition, PauseId>> {
        if self.winding_down || self.in_flight || self.last_query.is_some_and(|last| now - last < settings.interval) {
            return None;
        }
        let old_enough = self.paused.iter().filter(|(_, (_, since))| now - *since >= settings.pause_age);
        let due: BTreeMap<_, _> = old_enough.map(|(partition, (pause, _))| (partition.clone(), *pause)).collect();
        if !due.is_empty() {
            (self.in_flight, self.last_query) = (true, Some(now));
        }
        self.in_flight.then_some(due)
    }

    pub(super) fn answered(&mut self) {
        self.in_flight = false;
    }

    pub(super) fn is_current(&self, partition: &TopicPartition, pause: PauseId) -> bool {
        !self.winding_down && self.paused.get(partition).is_some_and(|(current, _)| *current == pause)
    }

    pub(super) fn record(&mut self, partition: TopicPartition, end: Offset) {
        self.ends.insert(partition, end);
    }

    /// Overrides the statistics' end offsets with ours where ours are greater, and forgets the others.
    pub(super) fn compensate(&mut self, statistics: &mut Statistics) {
        for figures in statistics.partitions_mut() {
            match self.ends.get(figures.partition()) {
                Some(end) if Some(*end) > figures.end_offset() => figures.set_end_offset(*end),
                Some(_) => _ = self.ends.remove(figures.partition()),
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use karafka_core::PartitionStatistics;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn orders(number: i32) -> TopicPartition {
        TopicPartition::new("orders", number)
    }

    fn due(registry: &mut Registry, now: Instant) -> Vec<i32> {
        let due = registry.begin_query(&LagCompensation::every(10 * SECOND), now);
        due.into_iter().flatten().map(|(partition, _)| partition.partition().get()).collect()
    }

    fn lag(registry: &mut Registry, number: i32, live_end: i64) -> Option<u64> {
        let mut figures = PartitionStatistics::new(orders(number));
        figures.set_end_offset(live_end.into());
        figures.set_committed_offset(0.into());
        let mut statistics = Statistics::new("client", vec![figures]);
        registry.compensate(&mut statistics);
        statistics.partitions()[0].lag()
    }

    #[test]
    fn it_asks_once_an_interval_about_pauses_that_are_old_and_unbroken() {
        let (mut registry, start) = (Registry::default(), Instant::now());
        (0..3).for_each(|number| registry.pause(&orders(number), start));
        registry.resume(&orders(1));
        // A new reason for the same pause is no break.
        (1..3).for_each(|number| registry.pause(&orders(number), start + 5 * SECOND));
        assert_eq!(due(&mut registry, start + 29 * SECOND), [0; 0]);
        assert_eq!(due(&mut registry, start + 30 * SECOND), [0, 2]);
        registry.answered();
        assert_eq!(due(&mut registry, start + 39 * SECOND), [0; 0]);
        assert_eq!(due(&mut registry, start + 40 * SECOND), [0, 1, 2]);
        assert_eq!(due(&mut registry, start + 60 * SECOND), [0; 0], "the last query is unanswered");
        registry.answered();
        registry.winding_down = true;
        assert_eq!(due(&mut registry, start + 90 * SECOND), [0; 0]);
    }

    #[test]
    fn a_value_outlasts_the_resume_until_the_live_one_overtakes_it() {
        let mut registry = Registry::default();
        registry.pause(&orders(0), Instant::now());
        registry.record(orders(0), 1010.into());
        assert_eq!(lag(&mut registry, 0, 10), Some(1010));
        registry.resume(&orders(0));
        assert_eq!([10, 1200].map(|live| lag(&mut registry, 0, live)), [Some(1010), Some(1200)]);
        assert!(registry.ends.is_empty() && registry.paused.is_empty());
    }

    #[test]
    fn a_revocation_keeps_only_partitions_that_stay_and_are_paused() {
        let (mut registry, start) = (Registry::default(), Instant::now());
        for number in 0..3 {
            registry.pause(&orders(number), start);
            registry.record(orders(number), 50.into());
        }
        let asked = registry.begin_query(&LagCompensation::every(SECOND), start + 30 * SECOND).unwrap();
        registry.resume(&orders(1));
        registry.revoke(&[orders(0)]);
        assert_eq!([0, 1, 2].map(|number| lag(&mut registry, number, 10)), [Some(10), Some(10), Some(50)]);

        registry.pause(&orders(0), start + 31 * SECOND);
        let current: Vec<_> = asked.iter().map(|(partition, pause)| registry.is_current(partition, *pause)).collect();
        assert_eq!(current, [false, false, true]);
        registry.answered();
        assert_eq!(due(&mut registry, start + 45 * SECOND), [2]);
    }
}
