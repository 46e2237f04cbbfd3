//! Follows the records that a store has sent, and has those that fail sent again. `K` names what a record is about.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::{Context, Poll};

use karafka_core::extension::Pending;
use karafka_core::{Delivery, Failure, KafkaError, Offset};

use super::{Millis, Trouble};

pub(crate) struct Writer<K> {
    in_flight: VecDeque<(K, Pending<Result<Offset, KafkaError>>)>,
    /// How many writes of each name are in flight. Only the last one's outcome counts.
    counts: BTreeMap<K, u32>,
    failed: BTreeSet<K>,
    trouble: Trouble,
}

impl<K> Default for Writer<K> {
    fn default() -> Self {
        let (in_flight, counts, failed, trouble) = Default::default();
        Self { in_flight, counts, failed, trouble }
    }
}

impl<K: Ord + Clone> Writer<K> {
    /// A write of several records succeeds if all of them do.
    pub(crate) fn sent(&mut self, name: K, deliveries: Vec<Delivery>) {
        let outcome = async {
            let mut last = Offset::new(0);
            for delivery in deliveries {
                last = delivery.await?.offset();
            }
            Ok(last)
        };
        *self.counts.entry(name.clone()).or_default() += 1;
        self.failed.remove(&name);
        self.in_flight.push_back((name, Box::pin(outcome)));
    }

    pub(crate) fn is_writing(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(crate) fn trouble(&self) -> &Trouble {
        &self.trouble
    }

    /// The names whose last record has failed.
    pub(crate) fn take_failed(&mut self) -> BTreeSet<K> {
        std::mem::take(&mut self.failed)
    }

    /// The same, if it is time to try them again.
    pub(crate) fn take_due(&mut self, now: Millis) -> BTreeSet<K> {
        if self.trouble.take_retry(now) { self.take_failed() } else { BTreeSet::new() }
    }

    /// The next outcome: where the record is stored, or why it may not be. Of the failures before a retry, only the
    /// first is told.
    pub(crate) fn poll(&mut self, now: Millis, cx: &mut Context<'_>) -> Option<(K, Result<Offset, Failure>)> {
        while let Some(Poll::Ready(result)) = self.in_flight.front_mut().map(|(_, sent)| sent.as_mut().poll(cx)) {
            let (name, _) = self.in_flight.pop_front()?;
            let left = self.counts.remove(&name)? - 1;
            match result {
                _ if left > 0 => _ = self.counts.insert(name, left),
                Ok(at) => return Some((name, Ok(at))),
                Err(error) => {
                    let cause = Failure::from(format!("cannot store a record: {error}"));
                    self.failed.insert(name.clone());
                    if self.trouble.failed(cause.clone(), now) {
                        return Some((name, Err(cause)));
                    }
                }
            }
        }
        if self.failed.is_empty() && (self.trouble.retry_at().is_some() || !self.is_writing()) {
            self.trouble = Trouble::default();
        }
        None
    }
}
