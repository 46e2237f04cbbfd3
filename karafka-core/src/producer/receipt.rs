//! Carries a record's delivery report back to its sender.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicI64};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::explain::{closed, explain, is_collateral};
use super::tracking::{Ticket, Update};
use super::{Delivered, Record};
use crate::model::error::KafkaError;
use crate::model::message::{Offset, Partition, Topic};

/// The future of one `send` or `send_all`. It tells the tracker whether the sender saw a failure.
#[derive(Debug)]
pub(super) struct Outcome<T> {
    receiver: oneshot::Receiver<Result<T, KafkaError>>,
    ticket: Option<Ticket>,
}

impl<T> Future for Outcome<T> {
    type Output = Result<T, KafkaError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.receiver).poll(cx)).unwrap_or_else(|_| Err(closed()));
        if let Some(ticket) = self.ticket.take().filter(|_| result.is_err()) {
            ticket.update(Update::Seen);
        }
        Poll::Ready(result)
    }
}

impl<T> Drop for Outcome<T> {
    fn drop(&mut self) {
        self.ticket.take().into_iter().for_each(|ticket| ticket.update(Update::Dropped));
    }
}

/// Completes an [`Outcome`].
#[derive(Debug)]
struct OutcomeSender<T>(Option<(oneshot::Sender<Result<T, KafkaError>>, Ticket)>);

impl<T> OutcomeSender<T> {
    fn new(ticket: Ticket) -> (Self, Outcome<T>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Some((sender, ticket.clone()))), Outcome { receiver, ticket: Some(ticket) })
    }

    /// Updates the tracker before the sender, so that a mark which follows an awaited send finds it acknowledged.
    fn complete(&mut self, result: impl FnOnce() -> Result<T, KafkaError>) {
        let Some((sender, ticket)) = self.0.take() else { return };
        let result = result();
        ticket.update(result.as_ref().map_or_else(|error| Update::Failed(error.clone()), |_| Update::Acknowledged));
        // The sender may have stopped waiting.
        let _ = sender.send(result);
    }
}

/// The reply channel of a record from `send`.
#[derive(Debug)]
struct SingleSend {
    topic: Topic,
    answer: OutcomeSender<Delivered>,
}

impl Drop for SingleSend {
    fn drop(&mut self) {
        self.answer.complete(|| Err(explain(closed(), &self.topic)));
    }
}

/// An [`ProducerBackend`](super::ProducerBackend)'s handle for reporting a record's delivery. Dropping it fails the send.
#[derive(Debug)]
#[must_use = "dropping it fails the send"]
pub struct Receipt(ReplyTo, TxnLink);

#[derive(Debug)]
enum ReplyTo {
    Own(SingleSend),
    /// The records of a `send_all` share one channel. One for each record would cost as much as sending it.
    Shared(Arc<SendBatch>, usize),
}

impl Receipt {
    pub(super) fn one(topic: Topic, ticket: Ticket) -> (Self, Outcome<Delivered>) {
        let (answer, outcome) = OutcomeSender::new(ticket);
        (Self(ReplyTo::Own(SingleSend { topic, answer }), TxnLink(None)), outcome)
    }

    /// A receipt for each record. The outcome comes when all are settled.
    pub(super) fn many(
        records: &[Record],
        ticket: Ticket,
    ) -> (impl Iterator<Item = Self> + use<>, Outcome<Vec<Delivered>>) {
        let ((answer, outcomes), count) = (OutcomeSender::new(ticket), records.len());
        let mut topics: Vec<(usize, Topic)> = Vec::new();
        for (index, record) in records.iter().enumerate() {
            if topics.last().is_none_or(|(_, topic)| topic != record.topic()) {
                topics.push((index, record.topic().clone()));
            }
        }
        let positions = (0..count).map(|_| (AtomicI32::new(UNSETTLED), AtomicI64::new(0))).collect();
        let batch = Arc::new(SendBatch { positions, topics, failure: Mutex::default(), answer });
        let receipt = |(batch, index)| Self(ReplyTo::Shared(batch, index), TxnLink(None));
        (std::iter::repeat_n(batch, count).zip(0..).map(receipt), outcomes)
    }

    /// Makes the record's failure fail a transaction too.
    pub(super) fn in_transaction(self, first_failure: &FirstFailure) -> Self {
        Self(self.0, TxnLink(Some(first_failure.clone())))
    }

    /// The record is in the log.
    pub fn acknowledge(mut self, partition: Partition, offset: Offset) {
        self.1.0 = None;
        match self.0 {
            ReplyTo::Own(mut single) => single.answer.complete(|| Ok(Delivered { partition, offset })),
            ReplyTo::Shared(batch, index) => {
                batch.positions[index].0.store(partition.get(), Relaxed);
                batch.positions[index].1.store(offset.get(), Relaxed);
            }
        }
    }

    /// The record may not be in the log.
    pub fn fail(mut self, error: KafkaError) {
        self.1.fail(|| error.clone());
        match self.0 {
            ReplyTo::Own(mut single) => {
                let error = explain(error, &single.topic);
                single.answer.complete(|| Err(error));
            }
            ReplyTo::Shared(batch, index) => {
                let mut failure = batch.failure.lock();
                failure.take_if(|(_, first)| is_collateral(first) && !is_collateral(&error));
                failure.get_or_insert((index, error));
            }
        }
    }
}

/// The first failure among a transaction's records. Each unsettled receipt holds a clone, so the channel
/// closes once all are settled.
pub(super) type FirstFailure = watch::Sender<Option<KafkaError>>;

/// Ties an unsettled record to its transaction, if it has one. Dropping it fails the transaction.
#[derive(Debug)]
struct TxnLink(Option<FirstFailure>);

impl TxnLink {
    fn fail(&mut self, error: impl FnOnce() -> KafkaError) {
        if let Some(first_failure) = self.0.take() {
            first_failure.send_modify(|first| _ = first.get_or_insert_with(error));
        }
    }
}

impl Drop for TxnLink {
    fn drop(&mut self) {
        self.fail(closed);
    }
}

const UNSETTLED: i32 = i32::MIN;

/// Collects the delivery reports of one `send_all`, and completes its future when the last receipt is dropped.
#[derive(Debug)]
struct SendBatch {
    positions: Vec<(AtomicI32, AtomicI64)>,
    /// Each run of records to one topic, with the index that it begins at.
    topics: Vec<(usize, Topic)>,
    failure: Mutex<Option<(usize, KafkaError)>>,
    answer: OutcomeSender<Vec<Delivered>>,
}

impl Drop for SendBatch {
    fn drop(&mut self) {
        let position = |(index, (partition, offset)): (usize, &mut (AtomicI32, AtomicI64))| match *partition.get_mut() {
            UNSETTLED => Err((index, closed())),
            partition => Ok(Delivered { partition: Partition::new(partition), offset: Offset::new(*offset.get_mut()) }),
        };
        let failure = self.failure.get_mut().take();
        let outcomes = failure.map_or_else(|| self.positions.iter_mut().enumerate().map(position).collect(), Err);
        let topic_at = |index| &self.topics[self.topics.partition_point(|(first, _)| *first <= index) - 1].1;
        self.answer.complete(|| outcomes.map_err(|(index, error)| explain(error, topic_at(index))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::error::ErrorCode;
    use crate::producer::UnownedSends;

    /// Receipts for a record to each topic.
    fn many(topics: &[&str]) -> (impl Iterator<Item = Receipt> + use<>, Outcome<Vec<Delivered>>) {
        let tracker = UnownedSends::new(usize::MAX, drop);
        let ticket = Ticket { id: tracker.add(0).0, tracker };
        Receipt::many(&Vec::from_iter(topics.iter().map(|topic| Record::to(*topic))), ticket)
    }

    #[test]
    fn shared_receipts_report_in_the_order_sent_once_all_are_settled() {
        let (receipts, mut outcomes) = many(&["a", "b"]);
        let [first, second] = <[_; 2]>::try_from(receipts.collect::<Vec<_>>()).unwrap();
        second.acknowledge(Partition::new(1), Offset::new(7));
        assert!(outcomes.receiver.try_recv().is_err());
        first.acknowledge(Partition::new(0), Offset::new(3));
        let positions: Vec<_> =
            outcomes.receiver.try_recv().unwrap().unwrap().iter().map(|at| at.offset().get()).collect();
        assert_eq!(positions, [3, 7]);
    }

    #[test]
    fn a_receipt_that_fails_or_is_dropped_fails_them_all() {
        for dropped in [false, true] {
            let (mut receipts, mut outcomes) = many(&["a", "b"]);
            receipts.next().unwrap().acknowledge(Partition::new(0), Offset::new(0));
            let error = KafkaError::new(ErrorCode::MESSAGE_TOO_LARGE, "too large");
            receipts.filter(|_| !dropped).for_each(|receipt| receipt.fail(error.clone()));
            let expected = explain(if dropped { closed() } else { error }, &"b".into());
            assert_eq!(outcomes.receiver.try_recv().unwrap(), Err(expected));
        }
    }

    #[test]
    fn no_records_are_settled_at_once() {
        assert_eq!(many(&[]).1.receiver.try_recv().unwrap(), Ok(Vec::new()));
    }
}
