//! Reads parts of topics for an operator, within limits, and says how far it has come.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use super::{Result, kafka};
use crate::kafka::reader::{ReadError, Reader};
use crate::model::message::{Message, Offset, SeekTarget, Topic, TopicPartition};
use crate::replay::Ranges;

/// How many offsets of each topic are read unless the operator says otherwise, and the most that they may ask for.
pub(crate) const DEFAULT_DEPTH: u64 = 1_000_000;
pub(crate) const GREATEST_DEPTH: u64 = 1_000_000_000;
/// A scan gets this long for each [`DEFAULT_DEPTH`] offsets that it may read.
const TIME_LIMIT: Duration = Duration::from_secs(120);
const UPDATE_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Progress {
    /// The topic that is being read, with how many of its offsets have been and will be.
    pub(crate) reading: Option<Topic>,
    pub(crate) read: u64,
    pub(crate) total: u64,
    /// The messages that have been looked at, in all topics.
    pub(crate) scanned: u64,
    pub(crate) is_done: bool,
    /// What was left out, or couldn't be read.
    pub(crate) notes: Vec<String>,
}

pub(super) async fn logs_of(reader: &Reader, partitions: &[TopicPartition]) -> Result<Ranges> {
    let starts = reader.offsets(partitions, SeekTarget::Start).await.map_err(kafka)?;
    let ends = reader.offsets(partitions, SeekTarget::End).await.map_err(kafka)?;
    Ok(starts.into_iter().zip(ends.into_values()).map(|((partition, start), end)| (partition, start..end)).collect())
}

/// Where a time lies in each log. `None` if the broker can't say.
///
/// Such a broker answers that no message is so late, whatever the time. So it is told by asking for the earliest time too.
pub(super) async fn offsets_at(
    reader: &Reader,
    logs: &Ranges,
    time: SystemTime,
) -> Result<Option<BTreeMap<TopicPartition, Offset>>> {
    let partitions = Vec::from_iter(logs.keys().cloned());
    let finds_any = |found: &BTreeMap<_, Offset>| logs.iter().any(|(partition, log)| found[partition] < log.end);
    let found = reader.offsets(&partitions, time).await.map_err(kafka)?;
    let can_say = finds_any(&found)
        || logs.values().all(|log| log.is_empty())
        || finds_any(&reader.offsets(&partitions, SystemTime::UNIX_EPOCH).await.map_err(kafka)?);
    Ok(can_say.then_some(found))
}

pub(super) fn size_of(ranges: &Ranges) -> u64 {
    ranges.values().map(|range| range.end.since(range.start)).fold(0, u64::saturating_add)
}

/// The last `depth` offsets, shared evenly among the partitions. What a short one leaves goes to the others.
fn newest(mut ranges: Ranges, mut depth: u64) -> Ranges {
    let mut shortest_first = Vec::from_iter(ranges.values_mut());
    shortest_first.sort_by_key(|range| range.end.since(range.start));
    for (left, range) in (1..=shortest_first.len() as u64).rev().zip(shortest_first) {
        let share = range.end.since(range.start).min(depth / left);
        (range.start, depth) = (Offset::new(range.end.get().saturating_sub_unsigned(share)), depth - share);
    }
    ranges
}

/// One request's reads, one topic after the other.
pub(super) struct Scan {
    pub(super) progress: Progress,
    depth: u64,
    deadline: Instant,
    updated: Instant,
    unread: Ranges,
    is_whole: bool,
}

impl Scan {
    pub(super) fn new(depth: u64) -> Self {
        let time = TIME_LIMIT * u32::try_from(depth.clamp(1, GREATEST_DEPTH).div_ceil(DEFAULT_DEPTH)).unwrap_or(1);
        let (progress, now) = (Progress::default(), Instant::now());
        Self { progress, depth, deadline: now + time, updated: now, unread: Ranges::new(), is_whole: true }
    }

    pub(super) fn depth(&self) -> u64 {
        self.depth
    }

    /// Begins to read the newest of these offsets.
    pub(super) fn begin(&mut self, reader: &mut Reader, name: &Topic, ranges: Ranges) {
        let (size, depth) = (size_of(&ranges), self.depth);
        (self.unread, self.is_whole) = (newest(ranges, depth), true);
        if size > depth {
            self.cut(format!("only the newest {depth} of {size} offsets of {name} were read"));
        }
        (self.progress.reading, self.progress.read, self.progress.total) =
            (Some(name.clone()), 0, size_of(&self.unread));
        self.unread.iter().for_each(|(partition, range)| reader.read(partition, range.clone()));
    }

    /// Whether all that was asked for at the last `begin` has been read, or is going to be.
    pub(super) fn is_whole(&self) -> bool {
        self.is_whole
    }

    pub(super) fn cut(&mut self, why: String) {
        self.is_whole = false;
        self.note(why);
    }

    pub(super) fn note(&mut self, note: String) {
        const MOST_NOTES: usize = 10;
        let notes = &mut self.progress.notes;
        notes.extend((notes.len() < MOST_NOTES && !notes.contains(&note)).then_some(note));
    }

    /// The next messages of some partition, in order.
    pub(super) async fn next(&mut self, reader: &mut Reader) -> Option<Vec<Message>> {
        // The runtime is the handlers' too.
        tokio::task::yield_now().await;
        let why = match tokio::time::timeout_at(self.deadline.into(), reader.next()).await {
            Ok(_) | Err(_) if Instant::now() >= self.deadline => "the time ran out".to_owned(),
            Ok(None) | Err(_) => return None,
            Ok(Some(Ok(fetched))) => {
                if let Some(range) = self.unread.get_mut(fetched.partition()) {
                    let last = fetched.messages().last().map_or(range.start, |last| last.offset().next());
                    let next = if fetched.is_last() { range.end } else { last };
                    self.progress.read += next.since(std::mem::replace(&mut range.start, next));
                }
                self.progress.scanned += fetched.messages().len() as u64;
                return Some(fetched.into_messages());
            }
            Ok(Some(Err(ReadError::Removed { .. }))) => return Some(Vec::new()),
            Ok(Some(Err(error @ ReadError::Partition { .. }))) => {
                self.cut(error.to_string());
                return Some(Vec::new());
            }
            Ok(Some(Err(error))) => error.to_string(),
        };
        reader.stop_all();
        let name = self.progress.reading.as_deref().unwrap_or_default();
        self.cut(format!("{name} was not read to its end: {why}"));
        None
    }

    /// Whether it is time to tell the operator how it is going.
    pub(super) fn is_update_due(&mut self) -> bool {
        let is_due = self.updated.elapsed() >= UPDATE_INTERVAL;
        self.updated = if is_due { Instant::now() } else { self.updated };
        is_due
    }

    pub(super) fn finish(&mut self) {
        (self.progress.reading, self.progress.is_done) = (None, true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_depth_is_shared_evenly_and_a_short_partition_leaves_its_rest_to_the_others() {
        let logs = [0..1000, 5..10, 7..7, 100..400].map(|log| Offset::new(log.start)..Offset::new(log.end));
        let logs = Ranges::from_iter((0..).map(|number| TopicPartition::new("orders", number)).zip(logs));
        let starts = |depth| Vec::from_iter(newest(logs.clone(), depth).into_values().map(|range| range.start.get()));
        assert_eq!(starts(105), [950, 5, 7, 350]);
        assert_eq!(starts(805), [500, 5, 7, 100]);
        assert_eq!(starts(u64::MAX), [0, 5, 7, 100]);
    }
}
