//! Runs work inside a transaction, on a worker. Once its records are sent, the worker asks the
//! engine which offset the transaction commits.

use std::pin::pin;
use std::sync::Arc;

use crate::model::error::{CommandError, ErrorCode, KafkaError};
use crate::model::failure::FailureKind;
use crate::model::reply::Reply;
use crate::producer::{Record, Transact, Transaction, Uncommitted};
use crate::routing::handler::{Activity, Job, JobOutcome, Note, Scope, Signal, TxnOwner};

/// Makes a handler's `call` inside a transaction, which commits if the call succeeds.
pub(crate) async fn run_in_transaction(
    job: &Arc<Job>,
    transact: &dyn Transact,
    call: impl Future<Output = JobOutcome>,
) -> JobOutcome {
    // Waiting for a producer or a broker must not look like a hung handler.
    job.set_activity(Activity::Queued);
    let begun = tokio::select! {
        biased;
        () = job.scope.coordinator.stopping(), if !job.closes_hole => return Ok(()).into(),
        begun = begin(transact) => begun,
    };
    let transaction = match begun {
        Ok(transaction) => transaction,
        Err(why) => return JobOutcome::uncommitted(why),
    };
    // A pause or a seek may have arrived during the wait.
    if job.has(Signal::Yield) {
        _ = transaction.abort().await;
        return Ok(()).into();
    }
    job.set_activity(Activity::Running);
    job.producer.get_or_init(|| transaction.producer());
    let mut call = pin!(call);
    let (mut outcome, overdue) = tokio::select! {
        biased;
        outcome = &mut call => (outcome, false),
        () = tokio::time::sleep(transact.timeout() / 2) => {
            job.signal(Signal::Yield);
            (call.await, true)
        }
    };
    job.set_activity(Activity::Queued);
    let uncommitted = if let Some(failure) = outcome.failure() {
        // Sends fail once the broker has aborted the transaction. That is not the message's fault,
        // unless the message used up the timeout on its own.
        let one_by_one = job.scope.route.handler.is_per_message();
        let alone = one_by_one || job.span.as_ref().is_some_and(|span| span.start() == span.end());
        let excusable = failure.kind() == FailureKind::Retryable && !(alone && overdue);
        transaction.abort().await.err().filter(|_| excusable).map(Uncommitted::Aborted)
    } else {
        commit(&job.scope, TxnOwner::Job(Arc::clone(job)), transaction).await.err()
    };
    outcome = uncommitted.map_or(outcome, JobOutcome::uncommitted);
    JobOutcome { overdue, ..outcome }
}

/// Runs a transaction without a handler: a dead letter with its offset, or an offset alone.
pub(crate) async fn run_standalone(
    scope: &Scope,
    transact: &dyn Transact,
    ticket: u64,
    dead_letter: Option<Record>,
) -> Result<(), Uncommitted> {
    let transaction = begin(transact).await?;
    if let Some(record) = dead_letter
        && let Err(error) = transaction.producer().send(record).await
    {
        _ = transaction.abort().await;
        return Err(Uncommitted::Aborted(error));
    }
    commit(scope, TxnOwner::Standalone(ticket), transaction).await
}

async fn begin(transact: &dyn Transact) -> Result<Box<dyn Transaction>, Uncommitted> {
    transact.begin().await.map_err(|error| Uncommitted::Aborted(error.during("cannot begin the transaction")))
}

/// If the engine has no offset to commit, this aborts and returns `Ok`. The engine then counts nothing as done.
async fn commit(scope: &Scope, owner: TxnOwner, transaction: Box<dyn Transaction>) -> Result<(), Uncommitted> {
    let (reply, offset) = Reply::channel();
    scope.services.mailbox.post(Note::TxnOffsetWanted { assignment: scope.id, owner, reply });
    let refusal = match offset.await {
        Ok(Some(commit)) => return transaction.commit(commit).await,
        Ok(None) => Ok(()),
        Err(CommandError::Kafka(error)) => Err(error),
        Err(other) => Err(KafkaError::new(ErrorCode::CLOSED, other.to_string())),
    };
    _ = transaction.abort().await;
    refusal.map_err(Uncommitted::Aborted)
}
