//! The tracker that lets a consumer read its own partition's statistics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use crate::model::message::TopicPartition;
use crate::model::statistics::{PartitionStatistics, Statistics};
use crate::telemetry::events::{Event, Observe, Source};

/// Long enough for a job that outlives its assignment to still have statistics.
const LIFETIME: Duration = Duration::from_secs(5 * 60);

type Entries = HashMap<TopicPartition, (Instant, PartitionStatistics)>;
type Groups = HashMap<String, Arc<Entries>>;

/// The latest statistics of each partition, by consumer group. Each app has its own, which
/// handlers read through [`Context::insights`](crate::Context::insights).
///
/// An entry lives for 5 minutes after its last update.
///
/// ```
/// use std::time::Instant;
///
/// use karafka_core::{InlineInsights, PartitionStatistics, Statistics, TopicPartition};
///
/// let (insights, partition, now) = (InlineInsights::new(), TopicPartition::new("orders", 0), Instant::now());
/// insights.add("shop", &Statistics::new("client", vec![PartitionStatistics::new(partition.clone())]), now);
/// assert!(insights.find("shop", &partition, now).is_some());
/// assert!(insights.find("audit", &partition, now).is_none());
/// ```
#[derive(Debug, Default)]
pub struct InlineInsights {
    /// Writers build a new map and hold this lock only to swap it in, so readers don't wait.
    current: RwLock<Arc<Groups>>,
    writing: Mutex<()>,
}

impl InlineInsights {
    /// An empty tracker.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether statistics at this interval come often enough to keep an entry alive. Zero turns them off.
    pub(crate) fn kept_alive_by(interval: Duration) -> bool {
        !interval.is_zero() && interval < LIFETIME
    }

    /// Records the partitions in `statistics`, and evicts entries that have expired.
    pub fn add(&self, consumer_group: &str, statistics: &Statistics, now: Instant) {
        self.update(|groups| {
            let entries = Arc::make_mut(groups.entry(consumer_group.to_owned()).or_default());
            entries.extend(
                statistics.partitions().iter().map(|figures| (figures.partition().clone(), (now, figures.clone()))),
            );
            for entries in groups.values_mut() {
                if entries.values().any(|(updated, _)| expired(*updated, now)) {
                    Arc::make_mut(entries).retain(|_, (updated, _)| !expired(*updated, now));
                }
            }
            groups.retain(|_, entries| !entries.is_empty());
        });
    }

    /// The latest statistics of a partition.
    pub fn find(&self, consumer_group: &str, partition: &TopicPartition, now: Instant) -> Option<PartitionStatistics> {
        let groups = self.snapshot();
        let (updated, figures) = groups.get(consumer_group)?.get(partition)?;
        (!expired(*updated, now)).then(|| figures.clone())
    }

    pub(crate) fn forget(&self, consumer_group: &str, partitions: &[TopicPartition]) {
        self.update(|groups| {
            if let Some(entries) = groups.get_mut(consumer_group).map(Arc::make_mut) {
                partitions.iter().for_each(|partition| _ = entries.remove(partition));
            }
        });
    }

    /// Forgets everything.
    pub fn clear(&self) {
        self.update(Groups::clear);
    }

    fn snapshot(&self) -> Arc<Groups> {
        Arc::clone(&self.current.read())
    }

    /// Changes a copy of the map and swaps it in. The old map is freed after the readers' lock is released.
    fn update(&self, change: impl FnOnce(&mut Groups)) {
        let (_writing, mut groups) = (self.writing.lock(), self.snapshot());
        change(Arc::make_mut(&mut groups));
        std::mem::swap(&mut *self.current.write(), &mut groups);
    }
}

fn expired(updated: Instant, now: Instant) -> bool {
    now.saturating_duration_since(updated) > LIFETIME
}

impl Observe for InlineInsights {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        if let (Event::Statistics { statistics, now }, Some(group)) = (event, source.subscription_group()) {
            self.add(group.consumer_group(), statistics, now.instant());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Offset;

    fn statistics(topic: &str, end: i64) -> Statistics {
        let mut figures = PartitionStatistics::new(TopicPartition::new(topic, 0));
        figures.set_end_offset(Offset::new(end));
        Statistics::new("client", vec![figures])
    }

    fn end(tracker: &InlineInsights, group: &str, topic: &str, now: Instant) -> Option<i64> {
        Some(tracker.find(group, &TopicPartition::new(topic, 0), now)?.end_offset()?.get())
    }

    #[test]
    fn groups_topics_and_trackers_do_not_mix() {
        let (tracker, other, now) = (InlineInsights::new(), InlineInsights::new(), Instant::now());
        tracker.add("a_b", &statistics("c", 1), now);
        tracker.add("a", &statistics("b_c", 2), now);
        assert_eq!((end(&tracker, "a_b", "c", now), end(&tracker, "a", "b_c", now)), (Some(1), Some(2)));
        assert_eq!((end(&tracker, "a", "c", now), end(&other, "a_b", "c", now)), (None, None));
        tracker.clear();
        assert_eq!(end(&tracker, "a_b", "c", now), None);
    }

    #[test]
    fn an_entry_outlives_its_last_update_by_five_minutes_and_is_then_evicted() {
        let (tracker, start) = (InlineInsights::new(), Instant::now());
        tracker.add("group", &statistics("revoked", 1), start);
        tracker.add("group", &statistics("kept", 2), start + LIFETIME);
        assert_eq!(end(&tracker, "group", "revoked", start + LIFETIME), Some(1));
        let later = start + LIFETIME + Duration::from_secs(1);
        assert_eq!(end(&tracker, "group", "revoked", later), None);
        tracker.add("other", &statistics("kept", 3), later);
        assert_eq!(tracker.snapshot()["group"].len(), 1);
        assert_eq!(end(&tracker, "group", "kept", later), Some(2));
    }

    #[test]
    fn readers_do_not_wait_for_a_writer() {
        let (tracker, now) = (InlineInsights::new(), Instant::now());
        tracker.add("group", &statistics("orders", 1), now);
        let _in_the_middle_of_a_write = tracker.writing.lock();
        assert_eq!(end(&tracker, "group", "orders", now), Some(1));
    }

    #[test]
    fn an_entry_is_small() {
        let longest_topic_name = 249;
        assert!(size_of::<(TopicPartition, Instant, PartitionStatistics)>() + longest_topic_name < 1024);
    }
}
