//! A producer with a transactional id, and the steps of Kafka's transactions.

use std::sync::Arc;

use tokio::sync::watch;

use super::receipt::FirstFailure;
use super::{Inlet, Pending, Producer, ProducerBackend, Receipt, Record};
use crate::model::error::KafkaError;
use crate::model::message::{Commit, GroupMetadata, TopicPartition};

/// The offsets to commit in a transaction, with the group metadata by which the broker fences a zombie.
#[derive(Clone, Debug)]
pub struct GroupCommit {
    pub(crate) member: GroupMetadata,
    pub(crate) commits: Vec<(TopicPartition, Commit)>,
}

impl GroupCommit {
    /// The member's id and generation, as they were while it owned the partitions.
    pub fn member(&self) -> &GroupMetadata {
        &self.member
    }

    /// Each partition that was consumed, with its offset and metadata.
    pub fn commits(&self) -> &[(TopicPartition, Commit)] {
        &self.commits
    }
}

/// Why a step of a transaction failed, and what may follow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StepError {
    /// The step may have been taken, and can be asked for again.
    #[error(transparent)]
    Retriable(KafkaError),
    /// The transaction must be aborted. The producer can then begin another.
    #[error(transparent)]
    Abortable(KafkaError),
    /// The producer is of no more use, as when a newer one has its id.
    #[error(transparent)]
    Fatal(KafkaError),
}

impl From<StepError> for KafkaError {
    fn from(error: StepError) -> Self {
        let (StepError::Retriable(error) | StepError::Abortable(error) | StepError::Fatal(error)) = error;
        error
    }
}

/// What a [`TransactionalBackend`] is asked to do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Step {
    /// [`TransactionalProducer::init`]
    Init,
    /// [`TransactionalProducer::begin`]
    Begin,
    /// [`TransactionalProducer::offer`]
    Offer(GroupCommit),
    /// [`TransactionalProducer::commit`]
    Commit,
    /// [`TransactionalProducer::abort`]
    Abort,
}

/// Where a [`TransactionalProducer`]'s records and steps go.
pub trait TransactionalBackend: ProducerBackend {
    /// Runs a step, after all the records and steps that came before it.
    fn take(&self, step: Step) -> Pending<Result<(), StepError>>;
}

/// A producer with a transactional id, from [`Producer::transactional`]. It has one transaction at
/// a time. Dropping it aborts the one that is open, if the broker can be reached.
#[derive(derive_more::Debug)]
#[debug("TransactionalProducer {{ open: {}, .. }}", open.is_some())]
pub struct TransactionalProducer {
    backend: Arc<dyn TransactionalBackend>,
    open: Option<Arc<Inlet>>,
    /// librdkafka would commit a transaction without a record that was rejected before it was queued, so the
    /// records' outcomes are checked here first.
    first_failure: watch::Receiver<Option<KafkaError>>,
}

impl TransactionalProducer {
    pub(super) fn new(backend: Arc<dyn TransactionalBackend>) -> Self {
        Self { backend, open: None, first_failure: watch::channel(None).1 }
    }

    /// The first step. It fences older producers with this id, and settles what they left open.
    ///
    /// # Errors
    /// If the coordinator doesn't answer, or refuses the id or the timeout.
    pub async fn init(&mut self) -> Result<(), StepError> {
        self.backend.take(Step::Init).await
    }

    /// Begins a transaction, and returns a producer that sends into it. That producer's sends fail after the next
    /// step, so a handler that outlives its job can't write into the next transaction.
    ///
    /// # Errors
    /// If it has not been initialised, has a transaction open, or has been fenced.
    pub async fn begin(&mut self) -> Result<Producer, StepError> {
        self.take(Step::Begin).await?;
        let first_failure = FirstFailure::new(None);
        self.first_failure = first_failure.subscribe();
        let open = Inlet::new(Arc::new(OpenTransaction { backend: Arc::clone(&self.backend), first_failure }));
        Ok(Producer::new(Arc::clone(self.open.insert(open)) as _))
    }

    /// Sends a consumer's offsets to the transaction. The coordinator rejects them if the member has been fenced.
    ///
    /// # Errors
    /// That rejection. After [`StepError::Retriable`] the request may still be in flight, and could land in this
    /// producer's next transaction. Replace the producer with a new one that has the same id.
    pub async fn offer(&mut self, commit: GroupCommit) -> Result<(), StepError> {
        self.take(Step::Offer(commit)).await
    }

    /// Commits.
    ///
    /// # Errors
    /// After any, it is unknown whether the transaction is committed.
    pub async fn commit(&mut self) -> Result<(), StepError> {
        self.take(Step::Commit).await
    }

    /// Aborts.
    ///
    /// # Errors
    /// If the coordinator doesn't answer, or the producer has been fenced.
    pub async fn abort(&mut self) -> Result<(), StepError> {
        self.take(Step::Abort).await
    }

    async fn take(&mut self, step: Step) -> Result<(), StepError> {
        self.end_sends();
        if matches!(step, Step::Offer(_) | Step::Commit) {
            while self.first_failure.changed().await.is_ok() {}
            if let Some(error) = self.first_failure.borrow().clone() {
                return Err(StepError::Abortable(error.during("one of its records failed")));
            }
        }
        self.backend.take(step).await
    }

    fn end_sends(&mut self) {
        if let Some(open) = self.open.take() {
            open.close();
        }
    }
}

impl Drop for TransactionalProducer {
    fn drop(&mut self) {
        self.end_sends();
    }
}

/// Makes each record's failure the transaction's too. Only the transaction's [`Inlet`] holds it, so once that is closed,
/// `first_failure` ends with the last record's outcome.
struct OpenTransaction {
    backend: Arc<dyn TransactionalBackend>,
    first_failure: FirstFailure,
}

impl ProducerBackend for OpenTransaction {
    fn send(&self, record: Record, receipt: Receipt) {
        self.backend.send(record, receipt.in_transaction(&self.first_failure));
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        let join = |(record, receipt): (Record, Receipt)| (record, receipt.in_transaction(&self.first_failure));
        self.backend.send_all(sends.into_iter().map(join).collect());
    }

    fn refuse(&self, receipt: Receipt, error: KafkaError) {
        receipt.in_transaction(&self.first_failure).fail(error);
    }
}
