//! Sending messages.

mod kafka;
mod record;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

pub(crate) use kafka::KafkaOutlet;
pub use record::Record;

use crate::error::{ErrorCode, KafkaError};
use crate::message::{Offset, Partition, Topic};
use crate::reply::block_on;

type Outcome = Result<(Partition, Offset), KafkaError>;

/// The app's producer, which also sends its dead letters. Cheap to clone.
///
/// It is idempotent, and connects when it is first used.
#[derive(Clone)]
pub struct Producer(Arc<dyn Outlet>);

impl Producer {
    pub(crate) fn new(outlet: Arc<dyn Outlet>) -> Self {
        Self(outlet)
    }

    /// Queues a record now, and returns a future for the broker's acknowledgement.
    ///
    /// Records keep the order of the calls, so to pipeline, send several and then await them all.
    /// A handler must await its sends before it returns: its message is committed after that.
    pub fn send(&self, record: Record) -> Delivery {
        let (sender, outcome) = oneshot::channel();
        let (topic, receipt) = (record.topic().clone(), Receipt(sender));
        let negative = record.chosen_partition().filter(|partition| partition.get() < 0);
        match topic.flaw().or_else(|| Some(format!("there is no partition {}", negative?))) {
            Some(flaw) => receipt.fail(KafkaError::new(ErrorCode::INVALID_ARGUMENT, flaw)),
            None => self.0.send(record, receipt),
        }
        Delivery { topic, outcome }
    }

    /// Queues records now, in order, and returns a future for all their acknowledgements. If one
    /// fails, so does the future, though others may have been stored.
    pub fn send_all<I: IntoIterator<Item = Record>>(
        &self,
        records: I,
    ) -> impl Future<Output = Result<Vec<Delivered>, KafkaError>> + Send + use<I> {
        let deliveries: Vec<_> = records.into_iter().map(|record| self.send(record)).collect();
        async move {
            // The last is acknowledged last, as a rule, so waiting for it first spares many wake-ups.
            let mut delivered = Vec::with_capacity(deliveries.len());
            for delivery in deliveries.into_iter().rev() {
                delivered.push(delivery.await?);
            }
            delivered.reverse();
            Ok(delivered)
        }
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").finish_non_exhaustive()
    }
}

/// Where a [`Producer`]'s records go: to Kafka, or to a simulated cluster.
pub trait Outlet: Send + Sync + 'static {
    /// Takes a record without waiting, and settles the receipt sooner or later.
    fn send(&self, record: Record, receipt: Receipt);
}

/// An [`Outlet`]'s duty to say what became of a record. Dropping it fails the send.
#[derive(Debug)]
pub struct Receipt(oneshot::Sender<Outcome>);

impl Receipt {
    /// The record is in the log.
    pub fn acknowledge(self, partition: Partition, offset: Offset) {
        // The sender may have stopped waiting.
        let _ = self.0.send(Ok((partition, offset)));
    }

    /// The record may not be in the log.
    pub fn fail(self, error: KafkaError) {
        let _ = self.0.send(Err(error));
    }
}

/// A record on its way. Await it, or [`wait`](Self::wait) for it in a blocking handler.
#[derive(Debug)]
#[must_use = "await it: until then the record may be lost"]
pub struct Delivery {
    topic: Topic,
    outcome: oneshot::Receiver<Outcome>,
}

impl Delivery {
    /// Blocks the thread until the broker has answered.
    ///
    /// # Errors
    /// Why the record was not acknowledged.
    pub fn wait(self) -> Result<Delivered, KafkaError> {
        block_on(self)
    }
}

impl Future for Delivery {
    type Output = Result<Delivered, KafkaError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.outcome).poll(cx).map(|outcome| match outcome.unwrap_or_else(|_| Err(closed())) {
            Ok((partition, offset)) => Ok(Delivered { partition, offset }),
            Err(error) => Err(explain(error.during(format_args!("cannot send to topic {:.249}", self.topic)))),
        })
    }
}

fn closed() -> KafkaError {
    KafkaError::new(ErrorCode::CLOSED, "the producer has stopped")
}

fn explain(error: KafkaError) -> KafkaError {
    match error.code() {
        ErrorCode::UNKNOWN_TOPIC | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => {
            error.advise("create the topic, or check its name")
        }
        ErrorCode::MESSAGE_TOO_LARGE => error.advise("raise the topic's max.message.bytes"),
        ErrorCode::UNKNOWN_PARTITION => error.advise("the topic has no such partition"),
        // librdkafka has a second code for this, and users are given one to match on.
        ErrorCode::TIMED_OUT | ErrorCode::MESSAGE_TIMED_OUT => KafkaError::new(ErrorCode::TIMED_OUT, error.to_string())
            .advise("no broker acknowledged it within message.timeout.ms, though one may have stored it"),
        _ => error,
    }
}

/// Where an acknowledged record stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivered {
    partition: Partition,
    offset: Offset,
}

impl Delivered {
    /// The partition that it went to.
    pub fn partition(self) -> Partition {
        self.partition
    }

    /// Its offset there.
    pub fn offset(self) -> Offset {
        self.offset
    }
}
