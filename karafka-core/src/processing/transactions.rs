//! The workers' side of transactions. Each has a task, which begins it and ends it as the engine says.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::producer::{GroupCommit, Record, Transact, Uncommitted};
use crate::routing::handler::{Activity, Job, JobOutcome, Mailbox, Note, Signal, TxnId};

/// Makes a handler's `call` with the producer of the transaction that the engine puts its job in.
pub(crate) async fn call_in_transaction(
    job: &Arc<Job>,
    timeout: Duration,
    call: impl Future<Output = JobOutcome>,
) -> JobOutcome {
    // Waiting for a producer or a broker must not look like a hung handler.
    job.set_activity(Activity::Queued);
    let (reply, answer) = oneshot::channel();
    job.scope.services.mailbox.post(Note::TxnWanted { job: Arc::clone(job), reply });
    let answer = tokio::select! {
        biased;
        () = job.scope.coordinator.stopping(), if !job.closes_hole => None,
        answer = answer => answer.ok(),
    };
    match answer {
        Some(Err(why)) => return JobOutcome::uncommitted(why),
        // A pause or a seek may have arrived during the wait.
        Some(Ok(producer)) if !job.has(Signal::Yield) => _ = job.producer.set(producer),
        _ => return Ok(()).into(),
    }
    job.set_activity(Activity::Running);
    let mut call = pin!(call);
    let outcome = tokio::select! {
        biased;
        outcome = &mut call => outcome,
        () = tokio::time::sleep(timeout / 2) => {
            job.signal(Signal::Yield);
            JobOutcome { overdue: true, ..call.await }
        }
    };
    job.set_activity(Activity::Queued);
    outcome
}

/// What a transaction is opened for.
pub(crate) enum Purpose {
    Jobs,
    /// It is sent before the transaction counts as begun.
    DeadLetter(Record),
    Offsets,
}

/// One transaction's task.
pub(crate) struct TxnTask {
    pub(crate) id: TxnId,
    pub(crate) transact: Arc<dyn Transact>,
    pub(crate) mailbox: Mailbox,
    pub(crate) purpose: Purpose,
    /// What to commit. If the sender is dropped, the transaction aborts.
    pub(crate) commit: oneshot::Receiver<GroupCommit>,
}

impl TxnTask {
    pub(crate) async fn run(mut self) -> Result<(), Uncommitted> {
        let begun = tokio::select! {
            biased;
            _ = &mut self.commit => return Ok(()),
            begun = self.transact.begin() => begun,
        };
        let transaction = begun.map_err(|error| Uncommitted::Aborted(error.during("cannot begin the transaction")))?;
        let producer = matches!(self.purpose, Purpose::Jobs).then(|| transaction.producer());
        if let Purpose::DeadLetter(record) = self.purpose
            && let Err(error) = transaction.producer().send(record).await
        {
            _ = transaction.abort().await;
            return Err(Uncommitted::Aborted(error));
        }
        self.mailbox.post(Note::TxnBegun { txn: self.id, producer });
        match self.commit.await {
            Ok(commit) => transaction.commit(commit).await,
            Err(_) => transaction.abort().await.map_err(Uncommitted::Aborted),
        }
    }
}
