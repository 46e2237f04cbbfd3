//! Reads a store's partition, one chunk at a time: to its end, or the records at some offsets.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use karafka_core::extension::{Logs, Pending, Scan};
use karafka_core::{Failure, Message, Offset, TopicPartition};

/// Each poll reads at most this many chunks, so that a long load doesn't hold up the listener's other work.
pub(crate) const CHUNKS_PER_POLL: usize = 4;
/// If the next record that is wanted lies further ahead than this many chunks, a seek is quicker than reading on.
const CHUNKS_PER_SEEK: u64 = 8;
const NO_END: Offset = Offset::new(i64::MAX);

/// A scan, and the offset that it ends at.
type Opened = (Box<dyn Scan>, Offset);

/// A read that is under way.
pub(crate) enum Reading {
    Opening(Pending<Result<Opened, Failure>>),
    Scanning(Opened),
}

async fn open(logs: Arc<dyn Logs>, partition: TopicPartition, offsets: Range<Offset>) -> Result<Opened, Failure> {
    // A scan would wait for offsets that the partition doesn't have.
    let end = logs.end(&partition, offsets.end).await?;
    Ok((logs.scan(&partition, offsets.start.min(end)..end), end))
}

impl Reading {
    /// Reads from `start` to the partition's end.
    pub(crate) fn from(logs: &Arc<dyn Logs>, partition: &TopicPartition, start: Offset) -> Self {
        Self::Opening(Box::pin(open(Arc::clone(logs), partition.clone(), start..NO_END)))
    }

    /// The same, after a check of the topic.
    pub(crate) fn checked(logs: &Arc<dyn Logs>, partition: &TopicPartition, start: Offset) -> Self {
        let (logs, partition) = (Arc::clone(logs), partition.clone());
        Self::Opening(Box::pin(async move {
            super::check(&*logs, &partition).await?;
            open(logs, partition, start..NO_END).await
        }))
    }

    /// Reads from the first of the `wanted` offsets to the last.
    pub(crate) fn of<T>(
        wanted: &BTreeMap<Offset, T>,
        logs: &Arc<dyn Logs>,
        partition: &TopicPartition,
    ) -> Option<Self> {
        let (first, last) = (*wanted.first_key_value()?.0, *wanted.last_key_value()?.0);
        Some(Self::Opening(Box::pin(open(Arc::clone(logs), partition.clone(), first..last.next()))))
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<Message>>, Failure>> {
        loop {
            match self {
                Self::Opening(opening) => *self = Self::Scanning(ready!(opening.as_mut().poll(cx))?),
                Self::Scanning((scan, _)) => return scan.poll_next(cx),
            }
        }
    }

    /// Where it has ended.
    pub(crate) fn end(&self) -> Offset {
        if let Self::Scanning((_, end)) = self { *end } else { Offset::new(0) }
    }
}

/// Whether to seek to `next`, and not read on after `chunk`.
pub(crate) fn is_far(chunk: &[Message], next: Offset) -> bool {
    let ends = chunk.first().zip(chunk.last()).map(|(first, last)| (first.offset(), last.offset().next()));
    ends.is_some_and(|(start, end)| next.since(end) > CHUNKS_PER_SEEK.saturating_mul(end.since(start)))
}

/// The records that could not be read: how many, and the first with its cause.
#[derive(Default)]
pub(crate) struct Unreadable(Option<(u64, Offset, &'static str)>);

impl Unreadable {
    pub(crate) fn add(&mut self, at: Offset, cause: &'static str) {
        self.0.get_or_insert((0, at, cause)).0 += 1;
    }

    pub(crate) fn take(&mut self, partition: &TopicPartition) -> Option<Failure> {
        let (count, first, cause) = self.0.take()?;
        Some(
            format!("cannot read {count} of the records of {partition}; the first is at offset {first}, and {cause}")
                .into(),
        )
    }
}
