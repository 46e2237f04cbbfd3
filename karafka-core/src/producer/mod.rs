//! Sending messages.

pub(crate) mod dead_letter;
mod explain;
mod inlet;
mod logs;
mod receipt;
mod record;
mod tracking;
mod transact;
mod transactional;
mod unowned;

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub(crate) use explain::{IDEMPOTENT_WRITE, closed, is_collateral, is_refusal, may_be_collateral};
pub(crate) use inlet::Inlet;
pub use logs::{Logs, Scan, TopicLayout};
use receipt::Outcome;
pub use receipt::Receipt;
pub use record::Record;
use tracking::Ticket;
pub(crate) use tracking::{Outstanding, Resolution, SendId, Tracker, UnawaitedBudget, Update};
pub use transact::{Pending, Transact, Transaction, Uncommitted};
pub use transactional::{GroupCommit, Step, StepError, TransactionalBackend, TransactionalProducer};
use unowned::Flusher;
pub(crate) use unowned::UnownedSends;

use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Offset, Partition, Topic};
use crate::model::reply::block_on;
use crate::telemetry::traces;

/// Sends records. An app has one, which also sends its dead letters, and [`builder`](Self::builder) makes one that
/// needs no app. Cheap to clone.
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
///
/// An app's producer closes with the app, unless it is a standalone producer that the app was given.
///
/// # Size limits
/// The producer reads each topic's `max.message.bytes` before its first record to that topic, and keeps its batches
/// under the limit. A record that fits only when compressed is sent with gzip, or with zstd if gzip isn't enough, and
/// keeps its place in the order.
///
/// Reading the limit needs the `DescribeConfigs` ACL on the topic. Without the ACL, batches have at most 64 KiB, or
/// `batch.size` if you set that, which costs throughput. If the broker refuses a batch all the same, its sends fail,
/// and later batches are made smaller.
#[derive(Clone, derive_more::Debug)]
#[debug("Producer {{ .. }}")]
pub struct Producer {
    backend: Arc<dyn ProducerBackend>,
    /// The tracker of the job that this producer was made for. Sends that it declines go to `unowned`.
    owner: Option<Arc<dyn Tracker>>,
    unowned: Flusher,
    /// What keeps a producer from [`builder`](Self::builder) open.
    standalone: Option<Arc<dyn Any + Send + Sync>>,
}

impl Producer {
    /// A producer that neither limits nor reports the sends that belong to no job.
    pub(crate) fn new(backend: Arc<dyn ProducerBackend>) -> Self {
        Self::with_unowned(backend, UnownedSends::new(usize::MAX, drop))
    }

    pub(crate) fn with_unowned(backend: Arc<dyn ProducerBackend>, unowned: Arc<UnownedSends>) -> Self {
        Self { backend, owner: None, unowned: Flusher::new(unowned), standalone: None }
    }

    pub(crate) fn standing_alone(self, keeper: Arc<dyn Any + Send + Sync>) -> Self {
        Self { standalone: Some(keeper), ..self }
    }

    /// A copy that sends through another backend to the same producer.
    pub(crate) fn through(&self, backend: Arc<dyn ProducerBackend>) -> Self {
        Self { backend, ..self.clone() }
    }

    pub(crate) fn standalone<T: Any>(&self) -> Option<&T> {
        self.standalone.as_ref()?.downcast_ref()
    }

    /// A copy of the app's producer whose sends `owner` tracks. It sends where `destination` does, which may be into
    /// a transaction.
    pub(crate) fn for_job(&self, destination: &Self, owner: Arc<dyn Tracker>) -> Self {
        Self {
            owner: Some(owner),
            ..Self::with_unowned(Arc::clone(&destination.backend), Arc::clone(&self.unowned.sends))
        }
    }

    pub(crate) fn unawaited_budget(&self) -> Arc<UnawaitedBudget> {
        Arc::clone(&self.unowned.sends.budget)
    }

    /// Queues a record now, and returns a future for the broker's acknowledgement.
    ///
    /// Records keep the order of the calls, so to pipeline, send several and then await them all.
    ///
    /// A handler needn't await what it sends through [`Context::producer`](crate::Context::producer).
    /// Its message is done only once the record is acknowledged, and a failure that the handler
    /// hasn't seen by the time that it returns fails the job. Outside a job, a failure that nobody
    /// awaits is reported as a `producer.error`.
    ///
    /// A record without a `traceparent` header gets the trace context of the current OpenTelemetry
    /// span, or else of the message that a per-message handler is being called with. See
    /// [`Record::trace_of`] for other handlers.
    ///
    /// # Errors
    /// The future's, if the topic or the partition doesn't exist, the record is too large, no broker
    /// acknowledges it within `message.timeout.ms`, or the app has stopped. Also if unacknowledged
    /// records that nobody awaits have filled the app's memory budget.
    ///
    /// # Limits
    /// By default a send fails after 60 s without an acknowledgement, and after about 3 s if its topic doesn't exist.
    /// Sending creates no topic.
    ///
    /// `send` never waits for room. Once unawaited records fill the memory budget, a sender that has 2 MiB of them is
    /// refused more, so that one sender's flood can't fail the others. A stop that has to drop unacknowledged records
    /// returns an error.
    pub fn send(&self, record: Record) -> Delivery {
        let (ticket, room) = self.register(record.weight());
        let (receipt, outcome) = Receipt::one(record.topic().clone(), ticket);
        match room.and_then(|()| check(&record, record.topic().flaw())) {
            Ok(()) => self.backend.send(record.sent_from(traces::current().as_ref()), receipt),
            Err(error) => self.backend.refuse(receipt, error),
        }
        Delivery(outcome)
    }

    /// For extensions: another producer with the same settings, and this transactional id. The broker
    /// aborts a transaction that is open for longer than `timeout`. It closes when the app stops.
    ///
    /// # Errors
    /// If the app has stopped, the settings don't allow transactions, or this producer is a transaction's.
    pub fn transactional(&self, id: &str, timeout: Duration) -> Result<TransactionalProducer, KafkaError> {
        self.backend.transactional(id, timeout).map(TransactionalProducer::new)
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
        let (ticket, room) = self.register(records.iter().map(Record::weight).sum());
        let (receipts, outcomes) = Receipt::many(&records, ticket);
        let (mut sends, trace) = (Vec::with_capacity(records.len()), traces::current());
        // A topic's name is checked once for each run of records to it.
        let mut checked: Option<(Topic, Option<String>)> = None;
        for (record, receipt) in records.into_iter().zip(receipts) {
            checked.take_if(|(topic, _)| topic != record.topic());
            let (_, flaw) = checked.get_or_insert_with(|| (record.topic().clone(), record.topic().flaw()));
            match room.clone().and_then(|()| check(&record, flaw.clone())) {
                Ok(()) => sends.push((record.sent_from(trace.as_ref()), receipt)),
                Err(error) => self.backend.refuse(receipt, error),
            }
        }
        self.backend.send_all(sends);
        outcomes
    }

    /// Waits until the broker has answered all that was sent before this call, by any clone. A job's producer waits only
    /// for that job's records.
    ///
    /// # Errors
    /// If a record has failed and its sender hasn't seen that. Each clone is told once of the failures in its lifetime.
    pub fn flush(&self) -> impl Future<Output = Result<(), KafkaError>> + Send + use<> {
        let unowned = self.owner.as_ref().is_none_or(|owner| !owner.is_tracking()).then(|| self.unowned.flush());
        let flushes = [self.owner.clone().map(Tracker::flush), unowned];
        async move {
            for flush in flushes.into_iter().flatten() {
                flush.await?;
            }
            Ok(())
        }
    }

    /// Blocks until what was sent outside jobs is answered.
    pub(crate) fn await_answers(&self, deadline: Instant) -> Result<(), KafkaError> {
        self.unowned.sends.await_answers(deadline)
    }

    /// Registers a send of `bytes` with its tracker. The result is an error if the unawaited budget is full.
    fn register(&self, bytes: usize) -> (Ticket, Result<(), KafkaError>) {
        let owned = self.owner.as_ref().and_then(|owner| Some((owner.register(bytes)?, Arc::clone(owner))));
        let ((id, room), tracker) =
            owned.unwrap_or_else(|| (self.unowned.sends.add(bytes), Arc::clone(&self.unowned.sends) as _));
        (Ticket { tracker, id }, room)
    }
}

/// Rejects a record with a negative partition or an invalid topic name. `flaw` describes the latter.
fn check(record: &Record, flaw: Option<String>) -> Result<(), KafkaError> {
    let negative = record.chosen_partition().filter(|partition| partition.get() < 0);
    let flaw = flaw.or_else(|| Some(format!("there is no partition {}", negative?)));
    flaw.map_or(Ok(()), |flaw| Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, flaw)))
}

/// Where a [`Producer`]'s records go: to Kafka, or to a simulated cluster.
pub trait ProducerBackend: Send + Sync + 'static {
    /// Takes a record without waiting, and settles the receipt sooner or later.
    fn send(&self, record: Record, receipt: Receipt);

    /// Takes several records, in order.
    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        sends.into_iter().for_each(|(record, receipt)| self.send(record, receipt));
    }

    /// Fails a record that was rejected before it could be sent.
    fn refuse(&self, receipt: Receipt, error: KafkaError) {
        receipt.fail(error);
    }

    /// A transactional backend to the same cluster, for [`Producer::transactional`].
    ///
    /// # Errors
    /// By default, always: transactions are not supported.
    fn transactional(&self, id: &str, timeout: Duration) -> Result<Arc<dyn TransactionalBackend>, KafkaError> {
        let _ = (id, timeout);
        Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, "this producer cannot create a transactional producer"))
    }
}

/// A pending send. Await it, or [`wait`](Self::wait) for it in a blocking handler.
#[derive(Debug)]
#[must_use = "await it to learn whether the record was stored, or drop it"]
pub struct Delivery(Outcome<Delivered>);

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
        Pin::new(&mut self.0).poll(cx)
    }
}

/// The partition and offset of an acknowledged record.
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
