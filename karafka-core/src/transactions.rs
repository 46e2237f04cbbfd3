//! The workers' part in a transactional route. The engine says what a transaction commits, once
//! its records are sent.

use std::future::pending;
use std::sync::Arc;

use crate::error::{CommandError, ErrorCode, KafkaError};
use crate::failure::{Failure, FailureKind};
use crate::handler::{Flag, Job, Note, Scope, Sealing};
use crate::producer::{Record, Transact, Transaction, Uncommitted};
use crate::reply::Reply;

/// Makes a handler's `call` inside a transaction, and commits that if the call succeeds.
pub(crate) async fn enclose(
    job: &Arc<Job>,
    transact: &dyn Transact,
    call: impl Future<Output = Result<(), Failure>>,
) -> Result<(), Failure> {
    // Waiting for a producer or a broker is no sign of a hung handler.
    job.set(Flag::Queued);
    let begun = tokio::select! {
        biased;
        () = job.scope.coordinator.stopping(), if !job.closes_hole => return Ok(()),
        begun = transact.begin() => begun,
    };
    let transaction = begun.map_err(|error| blameless(job, Uncommitted::Aborted(error.during("cannot begin it"))))?;
    // A pause or a seek may have come while it waited.
    if job.has(Flag::Yield) {
        _ = transaction.abort().await;
        return Ok(());
    }
    job.unset(Flag::Queued);
    job.producer.get_or_init(|| transaction.producer());
    let hurry = async {
        tokio::time::sleep(transact.timeout() / 2).await;
        job.set(Flag::Yield);
        job.set(Flag::Overdue);
        pending().await
    };
    let called = tokio::select! {
        biased;
        result = call => result,
        never = hurry => never,
    };
    job.set(Flag::Queued);
    if let Err(failure) = called {
        // Sends into a void transaction fail, which is no message's fault unless it took the time itself.
        let one_by_one = job.scope.route.handler.is_per_message();
        let alone = one_by_one || job.span.as_ref().is_some_and(|span| span.start() == span.end());
        let excusable = failure.kind() == FailureKind::Retryable && !(alone && job.has(Flag::Overdue));
        let void = transaction.abort().await.err().filter(|_| excusable);
        return Err(void.map_or(failure, |cause| blameless(job, Uncommitted::Aborted(cause))));
    }
    conclude(&job.scope, Sealing::Job(Arc::clone(job)), transaction).await.map_err(|why| blameless(job, why))
}

fn blameless(job: &Job, why: Uncommitted) -> Failure {
    job.set(Flag::Uncommitted);
    if matches!(why, Uncommitted::Aborted(_)) {
        job.set(Flag::Aborted);
    }
    KafkaError::from(why).into()
}

/// A transaction without a handler: a dead letter, or a commit alone.
pub(crate) async fn transact_aside(
    scope: &Scope,
    transact: &dyn Transact,
    ticket: u64,
    letter: Option<Record>,
) -> Result<(), Uncommitted> {
    let transaction = transact.begin().await.map_err(|error| Uncommitted::Aborted(error.during("cannot begin it")))?;
    if let Some(letter) = letter
        && let Err(error) = transaction.producer().send(letter).await
    {
        _ = transaction.abort().await;
        return Err(Uncommitted::Aborted(error));
    }
    conclude(scope, Sealing::Aside(ticket), transaction).await
}

/// It is no error if the engine finds nothing to commit. It knows that, and counts nothing as done.
async fn conclude(scope: &Scope, what: Sealing, transaction: Box<dyn Transaction>) -> Result<(), Uncommitted> {
    let (reply, sealed) = Reply::channel();
    scope.services.mailbox.post(Note::Seal { assignment: scope.id, what, reply });
    let refusal = match sealed.await {
        Ok(Some(commit)) => return transaction.commit(commit).await,
        Ok(None) => Ok(()),
        Err(CommandError::Kafka(error)) => Err(error),
        Err(other) => Err(KafkaError::new(ErrorCode::CLOSED, other.to_string())),
    };
    _ = transaction.abort().await;
    refusal.map_err(Uncommitted::Aborted)
}
