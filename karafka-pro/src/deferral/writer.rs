//! Sends copies and tombstones, and again until they are acknowledged.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::pin::Pin;
use std::task::{Context, Poll};

use karafka_core::{Delivery, KafkaError, Offset};

use super::format::Id;

#[derive(Default)]
pub(super) struct Writer {
    in_flight: VecDeque<(Id, Delivery)>,
    /// How many records of each message are in flight. Only the last one's outcome counts.
    counts: HashMap<Id, u32, foldhash::fast::RandomState>,
    failed: BTreeSet<Id>,
}

impl Writer {
    pub(super) fn sent(&mut self, id: Id, delivery: Delivery) {
        *self.counts.entry(id).or_default() += 1;
        self.failed.remove(&id);
        self.in_flight.push_back((id, delivery));
    }

    pub(super) fn is_writing(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    /// The messages whose last record has failed, each key's in their order.
    pub(super) fn take_failed(&mut self) -> BTreeSet<Id> {
        std::mem::take(&mut self.failed)
    }

    /// The next outcome: where the record is stored, or why it may not be.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Option<(Id, Result<Offset, KafkaError>)> {
        loop {
            let Poll::Ready(result) = Pin::new(&mut self.in_flight.front_mut()?.1).poll(cx) else { return None };
            let (id, _) = self.in_flight.pop_front()?;
            let left = self.counts.remove(&id)? - 1;
            if left > 0 {
                self.counts.insert(id, left);
                continue;
            }
            self.failed.extend(result.is_err().then_some(id));
            return Some((id, result.map(|delivered| delivered.offset())));
        }
    }
}
