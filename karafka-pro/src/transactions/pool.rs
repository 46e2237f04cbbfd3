//! Lends transactional producers to jobs, and sees each transaction to its end.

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

/// How often a step is asked for while it times out. Each try may take a transaction's timeout.
const TRIES: usize = 3;
const BETWEEN_TRIES: Duration = Duration::from_millis(100);
/// What an abort gets that reaches the broker before its transaction has begun there.
const INVALID_STATE: ErrorCode = ErrorCode::new(48);
/// A broker that is still finishing a producer's last transaction refuses its next, and librdkafka
/// then waits this long. So the pool grows before it lends one that has had less rest.
const REST: Duration = Duration::from_millis(20);

pub(super) struct Pool(Arc<Shared>);

struct Shared {
    settings: Transactions,
    maker: Producer,
    /// Keeps this pool's ids apart from all others'.
    name: u64,
    permits: Arc<Semaphore>,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    /// Each with the time that it came back, the earliest first.
    idle: VecDeque<(Seat, Instant)>,
    made: usize,
}

/// A transactional id, and its producer if it has a usable one.
#[derive(Default)]
struct Seat {
    id: String,
    producer: Option<TransactionalProducer>,
}

/// A seat that goes back to the pool when it is dropped.
struct Loan {
    pool: Arc<Shared>,
    seat: Seat,
    /// A transaction may be open, so the producer can't be lent again as it is.
    open: bool,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn new(settings: Transactions, maker: Producer) -> Self {
        let (name, permits) = (RandomState::new().hash_one(()), Arc::new(Semaphore::new(settings.producers)));
        Self(Arc::new(Shared { settings, maker, name, permits, stock: Mutex::default() }))
    }
}

impl Transact for Pool {
    fn begin(&self) -> Pending<Result<Box<dyn Transaction>, KafkaError>> {
        let pool = Arc::clone(&self.0);
        Box::pin(async move {
            let mut loan = pool.lend().await?;
            loan.open = true;
            let producer = loan.begin().await?;
            Ok(Box::new(Open { loan, producer }) as _)
        })
    }

    fn timeout(&self) -> Duration {
        self.0.settings.timeout
    }
}

impl Shared {
    async fn lend(self: Arc<Self>) -> Result<Loan, KafkaError> {
        let permit = Arc::clone(&self.permits).acquire_owned().await;
        let permit = permit.map_err(|error| KafkaError::new(ErrorCode::CLOSED, error.to_string()))?;
        let mut stock = self.stock.lock();
        let is_full = stock.made >= self.settings.producers;
        let fit = stock
            .idle
            .front()
            .is_some_and(|(seat, since)| is_full || seat.producer.is_none() || since.elapsed() >= REST);
        let seat = fit.then(|| stock.idle.pop_front()).flatten().map(|(seat, _)| seat).unwrap_or_else(|| {
            stock.made += 1;
            Seat { id: format!("{}-{:016x}-{}", self.settings.id_prefix, self.name, stock.made), producer: None }
        });
        drop(stock);
        Ok(Loan { pool: self, seat, open: false, _permit: permit })
    }
}

impl Loan {
    /// The seat's producer. A new one fences the last, and makes the broker settle its transaction.
    async fn ready(&mut self) -> Result<&mut TransactionalProducer, KafkaError> {
        let producer = match self.seat.producer.take() {
            Some(producer) => producer,
            None => {
                let mut producer = self.pool.maker.transactional(&self.seat.id, self.pool.settings.timeout)?;
                producer.init().await?;
                producer
            }
        };
        Ok(self.seat.producer.insert(producer))
    }

    /// A producer may have become useless while it was idle, which need not cost a job its turn.
    async fn begin(&mut self) -> Result<Producer, KafkaError> {
        if let Some(producer) = &mut self.seat.producer {
            match producer.begin().await {
                Err(StepError::Fatal(_)) => self.seat.producer = None,
                begun => return Ok(begun?),
            }
        }
        Ok(self.ready().await?.begin().await?)
    }

    async fn commit(mut self, commit: GroupCommit) -> Result<(), Uncommitted> {
        let producer = self.ready().await.map_err(Uncommitted::Aborted)?;
        let (error, verdict): (_, fn(_) -> _) = match producer.offer(commit).await {
            Err(error) => (error, Uncommitted::Aborted),
            Ok(()) => match commit_patiently(producer).await {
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
        let Some(producer) = &mut self.seat.producer else { return Ok(()) };
        let Err(error) = producer.abort().await else {
            self.open = false;
            return Ok(());
        };
        self.replace().await;
        match error {
            StepError::Fatal(cause) if cause.code() != INVALID_STATE => Err(cause),
            _ => Ok(()),
        }
    }

    async fn replace(mut self) {
        (self.seat.producer, self.open) = (None, false);
        // If this fails too, the broker settles the transaction at its timeout.
        let _ = self.ready().await;
    }
}

async fn commit_patiently(producer: &mut TransactionalProducer) -> Result<(), StepError> {
    for _ in 1..TRIES {
        match producer.commit().await {
            Err(StepError::Retriable(_)) => tokio::time::sleep(BETWEEN_TRIES).await,
            settled => return settled,
        }
    }
    producer.commit().await
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut seat = std::mem::take(&mut self.seat);
        // Dropping a producer aborts its transaction.
        seat.producer.take_if(|_| self.open);
        self.pool.stock.lock().idle.push_back((seat, Instant::now()));
    }
}

struct Open {
    loan: Loan,
    producer: Producer,
}

impl Transaction for Open {
    fn producer(&self) -> Producer {
        self.producer.clone()
    }

    fn commit(self: Box<Self>, commit: GroupCommit) -> Pending<Result<(), Uncommitted>> {
        Box::pin(self.loan.commit(commit))
    }

    fn abort(self: Box<Self>) -> Pending<Result<(), KafkaError>> {
        Box::pin(self.loan.abort())
    }
}
