//! How the fate of a record gets back to its sender.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicI64};
use std::sync::{Arc, OnceLock};

use tokio::sync::oneshot;

use super::{Delivered, closed};
use crate::error::KafkaError;
use crate::message::{Offset, Partition};

/// What became of several records: where each stands, or the index of one that failed, and why.
pub(super) type Outcomes = Result<Vec<Delivered>, (usize, KafkaError)>;

/// An [`Outlet`](super::Outlet)'s duty to say what became of a record. Dropping it fails the send.
#[derive(Debug)]
#[must_use = "dropping it fails the send"]
pub struct Receipt(Addressee, Option<Witness>);

#[derive(Debug)]
enum Addressee {
    Own(oneshot::Sender<Result<Delivered, KafkaError>>),
    /// A channel and a wake-up for each record of a batch would cost as much as sending it.
    Shared(Arc<Tally>, usize),
}

impl Receipt {
    pub(super) fn one() -> (Self, oneshot::Receiver<Result<Delivered, KafkaError>>) {
        let (sender, outcome) = oneshot::channel();
        (Self(Addressee::Own(sender), None), outcome)
    }

    /// Receipts for `count` records. The outcomes come when all are settled.
    pub(super) fn many(count: usize) -> (impl Iterator<Item = Self>, oneshot::Receiver<Outcomes>) {
        let (sender, outcomes) = oneshot::channel();
        let places = (0..count).map(|_| (AtomicI32::new(UNSETTLED), AtomicI64::new(0))).collect();
        let tally = Arc::new(Tally { places, failure: OnceLock::new(), sender: Some(sender) });
        (
            std::iter::repeat_n(tally, count)
                .zip(0..)
                .map(|(tally, index)| Self(Addressee::Shared(tally, index), None)),
            outcomes,
        )
    }

    /// Tells `audit` of the record's fate too.
    pub(super) fn audited(self, audit: &Arc<Audit>) -> Self {
        Self(self.0, Some(Witness(Some(Arc::clone(audit)))))
    }

    /// The record is in the log.
    pub fn acknowledge(self, partition: Partition, offset: Offset) {
        self.1.into_iter().for_each(|mut witness| witness.0 = None);
        match self.0 {
            // The sender may have stopped waiting.
            Addressee::Own(sender) => _ = sender.send(Ok(Delivered { partition, offset })),
            Addressee::Shared(tally, index) => {
                tally.places[index].0.store(partition.get(), Relaxed);
                tally.places[index].1.store(offset.get(), Relaxed);
            }
        }
    }

    /// The record may not be in the log.
    pub fn fail(self, error: KafkaError) {
        self.1.into_iter().for_each(|mut witness| witness.tell(|| error.clone()));
        match self.0 {
            Addressee::Own(sender) => _ = sender.send(Err(error)),
            Addressee::Shared(tally, index) => _ = tally.failure.set((index, error)),
        }
    }
}

/// Reports the first of any number of records to fail, once all are settled and its maker lets it go.
#[derive(Debug)]
pub(super) struct Audit {
    failure: OnceLock<KafkaError>,
    sender: Option<oneshot::Sender<KafkaError>>,
}

impl Audit {
    /// If no record failed, the channel just closes.
    pub(super) fn new() -> (Arc<Self>, oneshot::Receiver<KafkaError>) {
        let (sender, failure) = oneshot::channel();
        (Arc::new(Self { failure: OnceLock::new(), sender: Some(sender) }), failure)
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        if let Some((sender, failure)) = self.sender.take().zip(self.failure.take()) {
            let _ = sender.send(failure);
        }
    }
}

/// Holds an audit until its record is settled.
#[derive(Debug)]
struct Witness(Option<Arc<Audit>>);

impl Witness {
    fn tell(&mut self, error: impl FnOnce() -> KafkaError) {
        if let Some(audit) = self.0.take() {
            audit.failure.get_or_init(error);
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.tell(closed);
    }
}

const UNSETTLED: i32 = i32::MIN;

/// Reports when its last receipt goes.
#[derive(Debug)]
struct Tally {
    places: Vec<(AtomicI32, AtomicI64)>,
    failure: OnceLock<(usize, KafkaError)>,
    sender: Option<oneshot::Sender<Outcomes>>,
}

impl Drop for Tally {
    fn drop(&mut self) {
        let place = |(index, (partition, offset)): (usize, &mut (AtomicI32, AtomicI64))| match *partition.get_mut() {
            UNSETTLED => Err((index, closed())),
            partition => Ok(Delivered { partition: Partition::new(partition), offset: Offset::new(*offset.get_mut()) }),
        };
        let outcomes = self.failure.take().map_or_else(|| self.places.iter_mut().enumerate().map(place).collect(), Err);
        if let Some(sender) = self.sender.take() {
            let _ = sender.send(outcomes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorCode;

    #[test]
    fn shared_receipts_report_in_the_order_sent_once_all_are_settled() {
        let (receipts, mut outcomes) = Receipt::many(2);
        let [first, second] = <[_; 2]>::try_from(receipts.collect::<Vec<_>>()).unwrap();
        second.acknowledge(Partition::new(1), Offset::new(7));
        assert!(outcomes.try_recv().is_err());
        first.acknowledge(Partition::new(0), Offset::new(3));
        let places: Vec<_> = outcomes.try_recv().unwrap().unwrap().iter().map(|at| at.offset().get()).collect();
        assert_eq!(places, [3, 7]);
    }

    #[test]
    fn a_receipt_that_fails_or_is_dropped_fails_them_all() {
        for dropped in [false, true] {
            let (mut receipts, mut outcomes) = Receipt::many(2);
            receipts.next().unwrap().acknowledge(Partition::new(0), Offset::new(0));
            let error = KafkaError::new(ErrorCode::MESSAGE_TOO_LARGE, "too large");
            receipts.filter(|_| !dropped).for_each(|receipt| receipt.fail(error.clone()));
            assert_eq!(outcomes.try_recv().unwrap(), Err((1, if dropped { closed() } else { error })));
        }
    }

    #[test]
    fn no_records_are_settled_at_once() {
        assert_eq!(Receipt::many(0).1.try_recv().unwrap(), Ok(Vec::new()));
    }
}
