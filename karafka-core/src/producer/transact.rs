//! Putting jobs' records and their commits in one transaction.

use std::pin::Pin;
use std::time::Duration;

use super::{GroupCommit, Producer};
use crate::model::error::KafkaError;

/// A future that a trait object returns.
pub type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Supplies the transactions of one route in one running app.
///
/// The framework decides which jobs, dead letters and offsets each one has. Any number may be open at once, also
/// for one partition. Unlike the other traits, this one is called on the app's runtime.
///
/// Exactly-once rests on [`Transaction::commit`] telling the truth. This implementation creates a producer for each
/// transaction, which is sound but slow:
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::extension::{GroupCommit, Pending, Transact, Transaction, TransactionalProducer, Uncommitted};
/// use karafka_core::prelude::*;
/// use karafka_core::{KafkaError, Producer};
///
/// struct OneEach(Producer);
/// struct Open(TransactionalProducer, Producer);
///
/// impl Transact for OneEach {
///     fn begin(&self) -> Pending<Result<Box<dyn Transaction>, KafkaError>> {
///         let made = self.0.transactional(&format!("shop-{:x}", fastrand::u64(..)), self.timeout());
///         Box::pin(async {
///             let mut producer = made?;
///             producer.init().await?;
///             let sender = producer.begin().await?;
///             Ok(Box::new(Open(producer, sender)) as _)
///         })
///     }
///
///     fn timeout(&self) -> Duration {
///         Duration::from_secs(30)
///     }
/// }
///
/// impl Transaction for Open {
///     fn producer(&self) -> Producer {
///         self.1.clone()
///     }
///
///     fn commit(mut self: Box<Self>, commit: GroupCommit) -> Pending<Result<(), Uncommitted>> {
///         Box::pin(async move {
///             self.0.offer(commit).await.map_err(|error| Uncommitted::Aborted(error.into()))?;
///             self.0.commit().await.map_err(|error| Uncommitted::Unknown(error.into()))
///         })
///     }
///
///     fn abort(self: Box<Self>) -> Pending<Result<(), KafkaError>> {
///         Box::pin(async { Ok(()) }) // dropping the producer aborts
///     }
/// }
///
/// let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) })
///     .transaction_source(|maker| OneEach(maker.clone()));
/// ```
///
/// A producer whose step got no answer must not be used again, since the request could land in its next transaction.
///
/// In karafka-testing, `Simulation::transactional` runs an implementation under every fault, and checks that each
/// message gets exactly one committed record.
///
/// # When an implementation panics
/// A panic in a job's transaction stops the app. In a transaction for a dead letter or for offsets alone, a panic
/// counts as an [unknown](Uncommitted::Unknown) outcome.
pub trait Transact: Send + Sync + 'static {
    /// A new transaction. The future may be dropped unfinished. Like those of a [`Transaction`], it
    /// must end by itself, if only with an error: no timeout of the route's covers it.
    fn begin(&self) -> Pending<Result<Box<dyn Transaction>, KafkaError>>;

    /// How long a transaction may be open. Jobs are kept to half of that.
    fn timeout(&self) -> Duration;

    /// For how long a transaction takes further jobs, of any of the route's partitions. They may run in it at the same
    /// time. It is asked once, as the app starts, and should be well below half the timeout. Default: zero, so that each job has its own.
    fn commit_interval(&self) -> Duration {
        Duration::ZERO
    }
}

/// An open transaction. Dropping it must abort it.
pub trait Transaction: Send + 'static {
    /// The producer that sends into this transaction.
    fn producer(&self) -> Producer;

    /// Commits its records together with a consumer's offsets. The future may be dropped unfinished.
    ///
    /// Fail with [`Uncommitted::Aborted`] only if the transaction can never commit, and otherwise with
    /// [`Uncommitted::Unknown`].
    fn commit(self: Box<Self>, commit: GroupCommit) -> Pending<Result<(), Uncommitted>>;

    /// Aborts the transaction, if the broker can be reached. An error means that it had already failed, as when its
    /// producer was fenced. The handler's failure then doesn't count as an attempt, if its job was alone in the
    /// transaction and had sent something.
    fn abort(self: Box<Self>) -> Pending<Result<(), KafkaError>>;
}

/// Why a [`Transaction`] isn't known to be committed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Uncommitted {
    /// It can never commit. Its messages are handled again.
    #[error("the transaction is aborted: {0}")]
    Aborted(KafkaError),
    /// It may have committed, or may yet. The partition goes on from the group's commit, which the
    /// broker gives only once that is decided.
    #[error("it is unknown whether the transaction is committed: {0}")]
    Unknown(KafkaError),
}

impl From<Uncommitted> for KafkaError {
    fn from(uncommitted: Uncommitted) -> Self {
        let (Uncommitted::Aborted(cause) | Uncommitted::Unknown(cause)) = &uncommitted;
        Self::new(cause.code(), uncommitted.to_string())
    }
}
