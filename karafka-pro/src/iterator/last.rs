//! Finds where a partition's last N messages begin.
//!
//! Compaction, transaction markers and aborted messages leave offsets without a message, and only
//! reading shows which. So ever wider windows are read, back from the end, until they hold enough.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use karafka_core::{Offset, ReadError, Reader, TopicPartition};

/// Each window is this many times as wide as the one before.
const GROWTH: u64 = 4;

#[derive(Debug, PartialEq, Eq)]
enum Step {
    Read(Range<Offset>),
    Found(Offset),
}

pub(super) struct Search {
    oldest: Offset,
    window: Range<Offset>,
    /// How many messages are wanted from before the window's end.
    missing: u64,
    /// The last of the window's messages, `missing` at most, as runs of offsets.
    seen: VecDeque<Range<Offset>>,
    count: u64,
}

impl Search {
    pub(super) fn new(count: u64, log: Range<Offset>) -> Self {
        Self { oldest: log.start, window: log.end..log.end, missing: count, seen: VecDeque::new(), count: 0 }
    }

    fn saw(&mut self, offset: Offset) {
        match self.seen.back_mut().filter(|run| run.end == offset) {
            Some(run) => run.end = offset.next(),
            None => self.seen.push_back(offset..offset.next()),
        }
        if self.count < self.missing {
            self.count += 1;
        } else if let Some(first) = self.seen.pop_front().filter(|run| run.start.next() < run.end) {
            self.seen.push_front(first.start.next()..first.end);
        }
    }

    /// Call this once to begin, and again whenever the window has been read.
    fn step(&mut self) -> Step {
        self.missing -= std::mem::take(&mut self.count);
        let (first, end) = (std::mem::take(&mut self.seen).front().map(|run| run.start), self.window.start);
        let earlier = end.since(self.oldest);
        if self.missing == 0 {
            return Step::Found(first.unwrap_or(end));
        } else if earlier <= self.missing {
            return Step::Found(self.oldest);
        }
        let width = self.window.end.since(end).saturating_mul(GROWTH).clamp(self.missing, earlier);
        self.window = Offset::new(end.get().saturating_sub_unsigned(width))..end;
        Step::Read(self.window.clone())
    }
}

/// Runs the searches side by side.
pub(super) async fn find(
    reader: &mut Reader,
    mut searches: BTreeMap<TopicPartition, Search>,
) -> Result<BTreeMap<TopicPartition, Offset>, ReadError> {
    let mut found = BTreeMap::new();
    let mut go_on = |reader: &mut Reader, partition: &TopicPartition, search: &mut Search| match search.step() {
        Step::Read(window) => reader.read(partition, window),
        Step::Found(first) => found.extend([(partition.clone(), first)]),
    };
    searches.iter_mut().for_each(|(partition, search)| go_on(reader, partition, search));
    while let Some(next) = reader.next().await {
        match next {
            Ok(fetched) => {
                let Some(search) = searches.get_mut(fetched.partition()) else { continue };
                fetched.messages().iter().for_each(|message| search.saw(message.offset()));
                if fetched.is_last() {
                    go_on(reader, fetched.partition(), search);
                }
            }
            // Retention has removed these offsets, so the search stops above them.
            Err(ReadError::Removed { partition, offsets, .. }) => {
                searches.entry(partition).and_modify(|search| search.oldest = offsets.end);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The messages from where the search ends, and how many windows it read.
    fn last(count: u64, log: Range<i64>, messages: &[i64]) -> (Vec<i64>, usize) {
        let (mut search, mut windows) = (Search::new(count, log.start.into()..log.end.into()), 0);
        loop {
            match search.step() {
                Step::Found(first) => {
                    assert!((log.start..=log.end).contains(&first.get()));
                    return (messages.iter().copied().filter(|at| *at >= first.get()).collect(), windows);
                }
                Step::Read(window) => {
                    assert!(log.start <= window.start.get() && !window.is_empty());
                    windows += 1;
                    let offsets = messages.iter().map(|at| Offset::new(*at));
                    offsets.filter(|at| window.contains(at)).for_each(|at| search.saw(at));
                }
            }
        }
    }

    #[test]
    fn it_finds_the_last_messages_of_every_short_log_with_holes() {
        for holes in 0..1_u32 << 12 {
            let messages: Vec<_> = (0..12).filter(|bit| holes >> bit & 1 == 0).map(|bit| 5 + i64::from(bit)).collect();
            for count in 0..14 {
                let expected = &messages[messages.len().saturating_sub(count)..];
                assert_eq!(last(count as u64, 5..17, &messages).0, expected, "{count} of {messages:?}");
            }
        }
    }

    #[test]
    fn it_reads_few_windows_however_wide_the_holes() {
        assert_eq!(last(2, 0..1000, &[997, 998, 999]), (vec![998, 999], 1));
        assert_eq!(last(u64::MAX, 0..1000, &[1, 2]), (vec![1, 2], 0));
        let (found, windows) = last(2, 0..i64::MAX, &[3, 4, 5]);
        assert!(found == [4, 5] && windows <= 32, "{found:?} in {windows} windows");
    }
}
