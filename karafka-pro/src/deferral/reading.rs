//! Reads the deferral topic, one chunk at a time: all of it, or the records at some offsets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use karafka_core::extension::{Logs, Pending, Scan};
use karafka_core::{Failure, Message, Offset, TopicPartition};

use super::format::Id;
use crate::compacted;

/// If the next record that is wanted lies further ahead than this many chunks, a seek is quicker than reading on.
const CHUNKS_PER_SEEK: u64 = 8;

/// A read that is under way.
pub(super) enum Reading {
    Opening(Pending<Result<Box<dyn Scan>, Failure>>),
    Scanning(Box<dyn Scan>),
}

impl Reading {
    /// Checks the topic, and reads the whole partition.
    pub(super) fn all(logs: &Arc<dyn Logs>, partition: &TopicPartition) -> Self {
        let (logs, partition) = (Arc::clone(logs), partition.clone());
        Self::Opening(Box::pin(async move {
            compacted::check(&*logs, &partition).await?;
            Ok(logs.scan(&partition, Offset::new(0)..logs.end(&partition).await?))
        }))
    }

    /// Reads from the first of the `wanted` offsets to the last.
    pub(super) fn of(wanted: &BTreeMap<Offset, Id>, logs: &Arc<dyn Logs>, partition: &TopicPartition) -> Option<Self> {
        let (first, last) = (*wanted.first_key_value()?.0, *wanted.last_key_value()?.0);
        let (logs, partition) = (Arc::clone(logs), partition.clone());
        Some(Self::Opening(Box::pin(async move {
            // The topic may have been recreated, and a scan would wait for offsets that it doesn't have.
            let end = logs.end(&partition).await?.min(last.next());
            Ok(logs.scan(&partition, first.min(end)..end))
        })))
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<Message>>, Failure>> {
        loop {
            match self {
                Self::Opening(opening) => *self = Self::Scanning(ready!(opening.as_mut().poll(cx))?),
                Self::Scanning(scan) => return scan.poll_next(cx),
            }
        }
    }
}

/// Whether to seek to `next`, and not read on after `chunk`.
pub(super) fn is_far(chunk: &[Message], next: Offset) -> bool {
    let ends = chunk.first().zip(chunk.last()).map(|(first, last)| (first.offset(), last.offset().next()));
    ends.is_some_and(|(start, end)| next.since(end) > CHUNKS_PER_SEEK.saturating_mul(end.since(start)))
}
