//! Sending messages.

mod receipt;
mod record;
mod transact;
mod transactional;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::oneshot;

pub use receipt::Receipt;
pub use record::Record;
pub use transact::{Pending, Transact, Transaction, Uncommitted};
pub use transactional::{GroupCommit, Step, StepError, TransactionalOutlet, TransactionalProducer};

use crate::error::{ErrorCode, KafkaError};
use crate::message::{Offset, Partition, Topic};
use crate::reply::block_on;
use crate::traces;

/// The app's producer, which also sends its dead letters. Cheap to clone.
///
/// It is idempotent, and connects when it is first used.
///
/// ```
/// use karafka_core::prelude::*;
///
/// async fn invoice(order: Message, ctx: Context) -> Result<(), Failure> {
///     let record = Record::to("invoices").key("ann").payload(order.text()?).header("kind", "invoice");
///     let delivered = ctx.producer().send(record).await?;
///     println!("it is at offset {} of partition {}", delivered.offset(), delivered.partition());
///     Ok(())
/// }
/// ```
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
    ///
    /// A record without a `traceparent` header gets the trace context of the current OpenTelemetry
    /// span, or else of the message that a per-message handler is being called with. See
    /// [`Record::trace_of`] for other handlers.
    ///
    /// # Errors
    /// The future's, if the topic or the partition doesn't exist, the record is too large, no broker
    /// acknowledges it within `message.timeout.ms`, or the app has stopped.
    pub fn send(&self, record: Record) -> Delivery {
        let (topic, (receipt, outcome)) = (record.topic().clone(), Receipt::one());
        if let Some((record, receipt)) = self.admit(record, receipt, topic.flaw()) {
            self.0.send(record.sent_from(traces::current().as_ref()), receipt);
        }
        Delivery { topic, outcome }
    }

    /// For extensions: another producer with the same settings, and this transactional id. The broker
    /// aborts a transaction that is open for longer than `timeout`. It closes when the app stops.
    ///
    /// # Errors
    /// If the app has stopped, the settings don't allow transactions, or this producer is a transaction's.
    pub fn transactional(&self, id: &str, timeout: Duration) -> Result<TransactionalProducer, KafkaError> {
        self.0.transactional(id, timeout).map(TransactionalProducer::new)
    }

    /// Queues records now, in order, and returns a future for all their acknowledgements. If one
    /// fails, so does the future, though others may have been stored. It costs less than sending each.
    ///
    /// # Errors
    /// As [`send`](Self::send).
    pub fn send_all<I: IntoIterator<Item = Record>>(
        &self,
        records: I,
    ) -> impl Future<Output = Result<Vec<Delivered>, KafkaError>> + Send + use<I> {
        let records: Vec<_> = records.into_iter().collect();
        let (receipts, outcomes) = Receipt::many(records.len());
        // Each run of one topic: the index that it begins at, the topic, and what is wrong with its name.
        let mut runs: Vec<(usize, Topic, Option<String>)> = Vec::new();
        let (mut sends, trace) = (Vec::with_capacity(records.len()), traces::current());
        for (index, (record, receipt)) in records.into_iter().zip(receipts).enumerate() {
            if runs.last().is_none_or(|(_, topic, _)| topic != record.topic()) {
                runs.push((index, record.topic().clone(), record.topic().flaw()));
            }
            sends.extend(self.admit(
                record.sent_from(trace.as_ref()),
                receipt,
                runs.last().and_then(|(.., flaw)| flaw.clone()),
            ));
        }
        self.0.send_all(sends);
        async move {
            outcomes.await.map_err(|_| closed())?.map_err(|(index, error)| {
                let (_, topic, _) = &runs[runs.partition_point(|(first, ..)| *first <= index) - 1];
                explain(error, topic)
            })
        }
    }

    /// Fails a record that can't be sent anywhere. `flaw` is what is wrong with its topic's name.
    fn admit(&self, record: Record, receipt: Receipt, flaw: Option<String>) -> Option<(Record, Receipt)> {
        let negative = record.chosen_partition().filter(|partition| partition.get() < 0);
        let Some(flaw) = flaw.or_else(|| Some(format!("there is no partition {}", negative?))) else {
            return Some((record, receipt));
        };
        self.0.refuse(receipt, KafkaError::new(ErrorCode::INVALID_ARGUMENT, flaw));
        None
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

    /// Takes several records, in order.
    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        sends.into_iter().for_each(|(record, receipt)| self.send(record, receipt));
    }

    /// Fails a record that is unfit to be sent.
    fn refuse(&self, receipt: Receipt, error: KafkaError) {
        receipt.fail(error);
    }

    /// An outlet to the same place, for [`Producer::transactional`].
    ///
    /// # Errors
    /// By default, that it has none.
    fn transactional(&self, id: &str, timeout: Duration) -> Result<Arc<dyn TransactionalOutlet>, KafkaError> {
        let _ = (id, timeout);
        Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, "this producer cannot make transactional ones"))
    }
}

/// A record on its way. Await it, or [`wait`](Self::wait) for it in a blocking handler.
#[derive(Debug)]
#[must_use = "await it: until then the record may be lost"]
pub struct Delivery {
    topic: Topic,
    outcome: oneshot::Receiver<Result<Delivered, KafkaError>>,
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
        let outcome = Pin::new(&mut self.outcome).poll(cx);
        outcome.map(|outcome| outcome.unwrap_or_else(|_| Err(closed())).map_err(|error| explain(error, &self.topic)))
    }
}

pub(crate) fn closed() -> KafkaError {
    KafkaError::new(ErrorCode::CLOSED, "the producer has stopped")
}

fn explain(error: KafkaError, topic: &Topic) -> KafkaError {
    let error = error.during(format_args!("cannot send to topic {topic:.249}"));
    match error.code() {
        ErrorCode::UNKNOWN_TOPIC | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => {
            error.advise("create the topic, or check its name")
        }
        ErrorCode::MESSAGE_TOO_LARGE => error.advise("raise the topic's max.message.bytes"),
        ErrorCode::INVALID_RECORD => error.advise("if the topic is compacted, it takes no record without a key"),
        ErrorCode::TOPIC_AUTHORIZATION => error.advise("give this principal an ACL that allows Write on the topic"),
        ErrorCode::UNKNOWN_PARTITION => error.advise("the topic has no such partition"),
        // librdkafka has a second code for this, and users are given one to match on.
        ErrorCode::TIMED_OUT | ErrorCode::MESSAGE_TIMED_OUT => KafkaError::new(ErrorCode::TIMED_OUT, error.to_string())
            .advise("no broker acknowledged it within message.timeout.ms, though one may have stored it"),
        _ => error,
    }
}

/// Where an acknowledged record stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
