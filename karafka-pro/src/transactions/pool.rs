//! A pool of transactional producers, one for each open transaction. It commits or aborts each.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use karafka_core::extension::{
    GroupCommit, Pending, StepError, Transact, Transaction, TransactionalProducer, Uncommitted,
};
use karafka_core::{ErrorCode, KafkaError, Producer};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::Transactions;

/// How many times a commit is tried while it times out. Each try may take a transaction's timeout.
const COMMIT_ATTEMPTS: usize = 3;
const RETRY_BACKOFF: Duration = Duration::from_millis(100);
/// The broker's error for an abort that arrives before the transaction has begun there.
const INVALID_TXN_STATE: ErrorCode = ErrorCode::new(48);
/// While a broker completes a producer's last transaction it rejects the next, and librdkafka backs off for this long.
/// So the pool grows rather than lease a producer that has been idle for less.
const COOLDOWN: Duration = Duration::from_millis(20);

pub(super) struct Pool(Arc<Shared>);

struct Shared {
    settings: Transactions,
    factory: Producer,
    /// A random part of the transactional ids, which keeps them apart from other pools'.
    name: u64,
    permits: Arc<Semaphore>,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    /// The idle slots with the time of their return, oldest first.
    idle: VecDeque<(ProducerSlot, Instant)>,
    created: usize,
}

/// A transactional id, and its producer if it has a usable one.
#[derive(Default)]
struct ProducerSlot {
    id: String,
    producer: Option<TransactionalProducer>,
}

/// A slot that goes back to the pool when it is dropped.
struct Lease {
    pool: Arc<Shared>,
    slot: ProducerSlot,
    /// A transaction may be open, so the producer must not be reused.
    open: bool,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn new(settings: Transactions, factory: Producer) -> Self {
        let (name, permits) = (RandomState::new().hash_one(()), Arc::new(Semaphore::new(settings.producers)));
        Self(Arc::new(Shared { settings, factory, name, permits, slots: Mutex::default() }))
    }
}

impl Transact for Pool {
    fn begin(&self) -> Pending<Result<Box<dyn Transaction>, KafkaError>> {
        let pool = Arc::clone(&self.0);
        Box::pin(async move {
            let mut lease = pool.lease().await?;
            lease.open = true;
            let producer = lease.begin().await?;
            Ok(Box::new(Open { lease, producer }) as _)
        })
    }

    fn timeout(&self) -> Duration {
        self.0.settings.timeout
    }

    fn commit_interval(&self) -> Duration {
        self.0.settings.commit_interval
    }
}

impl Shared {
    async fn lease(self: Arc<Self>) -> Result<Lease, KafkaError> {
        let permit = Arc::clone(&self.permits).acquire_owned().await;
        let permit = permit.map_err(|error| KafkaError::new(ErrorCode::CLOSED, error.to_string()))?;
        let mut slots = self.slots.lock();
        let is_full = slots.created >= self.settings.producers;
        let is_ready = |slot: &ProducerSlot, since: &Instant| slot.producer.is_none() || since.elapsed() >= COOLDOWN;
        let reusable = slots.idle.front().is_some_and(|(slot, since)| is_full || is_ready(slot, since));
        let slot = reusable.then(|| slots.idle.pop_front()).flatten().map(|(slot, _)| slot).unwrap_or_else(|| {
            slots.created += 1;
            let id = format!("{}-{:016x}-{}", self.settings.id_prefix, self.name, slots.created);
            ProducerSlot { id, producer: None }
        });
        drop(slots);
        Ok(Lease { pool: self, slot, open: false, _permit: permit })
    }
}

impl Lease {
    /// The slot's producer, created if need be. A new one fences the old, and makes the broker complete its
    /// transaction.
    async fn ready(&mut self) -> Result<&mut TransactionalProducer, KafkaError> {
        let producer = match self.slot.producer.take() {
            Some(producer) => producer,
            None => {
                let mut producer = self.pool.factory.transactional(&self.slot.id, self.pool.settings.timeout)?;
                producer.init().await?;
                producer
            }
        };
        Ok(self.slot.producer.insert(producer))
    }

    /// A producer may have met a fatal error while idle. It is then replaced, without failing the job.
    async fn begin(&mut self) -> Result<Producer, KafkaError> {
        if let Some(producer) = &mut self.slot.producer {
            match producer.begin().await {
                Err(StepError::Fatal(_)) => self.slot.producer = None,
                begun => return Ok(begun?),
            }
        }
        Ok(self.ready().await?.begin().await?)
    }

    async fn commit(mut self, commit: GroupCommit) -> Result<(), Uncommitted> {
        let producer = self.ready().await.map_err(Uncommitted::Aborted)?;
        let (error, verdict): (_, fn(_) -> _) = match producer.offer(commit).await {
            Err(error) => (error, Uncommitted::Aborted),
            Ok(()) => match commit_with_retries(producer).await {
                Err(error) => (error, Uncommitted::Unknown),
                Ok(()) => {
                    self.open = false;
                    return Ok(());
                }
            },
        };
        match error {
            StepError::Abortable(_) => _ = self.abort().await,
            // A request without an answer could land in the producer's next transaction.
            _ => self.replace().await,
        }
        Err(verdict(error.into()))
    }

    async fn abort(mut self) -> Result<(), KafkaError> {
        let Some(producer) = &mut self.slot.producer else { return Ok(()) };
        let Err(error) = producer.abort().await else {
            self.open = false;
            return Ok(());
        };
        self.replace().await;
        match error {
            StepError::Fatal(cause) if cause.code() != INVALID_TXN_STATE => Err(cause),
            _ => Ok(()),
        }
    }

    async fn replace(mut self) {
        (self.slot.producer, self.open) = (None, false);
        // If this fails too, the broker aborts the transaction at its timeout.
        let _ = self.ready().await;
    }
}

async fn commit_with_retries(producer: &mut TransactionalProducer) -> Result<(), StepError> {
    for _ in 1..COMMIT_ATTEMPTS {
        match producer.commit().await {
            Err(StepError::Retriable(_)) => tokio::time::sleep(RETRY_BACKOFF).await,
            settled => return settled,
        }
    }
    producer.commit().await
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut slot = std::mem::take(&mut self.slot);
        // Dropping a producer aborts its transaction.
        slot.producer.take_if(|_| self.open);
        self.pool.slots.lock().idle.push_back((slot, Instant::now()));
    }
}

struct Open {
    lease: Lease,
    producer: Producer,
}

impl Transaction for Open {
    fn producer(&self) -> Producer {
        self.producer.clone()
    }

    fn commit(self: Box<Self>, commit: GroupCommit) -> Pending<Result<(), Uncommitted>> {
        Box::pin(self.lease.commit(commit))
    }

    fn abort(self: Box<Self>) -> Pending<Result<(), KafkaError>> {
        Box::pin(self.lease.abort())
    }
}
