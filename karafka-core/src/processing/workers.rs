//! Runs the engine's work as tasks on the user's runtime. Each outcome goes back as a note.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::AbortHandle;

use crate::model::failure::Failure;
use crate::model::time::after;
use crate::processing::engine::Work;
use crate::processing::transactions::{TxnTask, call_in_transaction};
use crate::routing::handler::{
    Activity, ConsumerSlot, Context, FailedStep, Job, JobOutcome, Mailbox, Note, Scope, Signal, Task, Threads, spans,
};

pub(crate) struct Workers {
    pub(crate) runtime: Handle,
    pub(crate) threads: Threads,
    /// The app's concurrency limit. Jobs get permits in the order that they ask.
    pub(crate) permits: Option<Arc<Semaphore>>,
}

/// Tells the listener of a job's end, also if its task is dropped unfinished.
struct Ending {
    job: Arc<Job>,
    outcome: Option<JobOutcome>,
}

impl Drop for Ending {
    fn drop(&mut self) {
        let outcome = self.outcome.take().unwrap_or_else(|| {
            // A blocking call's thread outlives the task.
            self.job.abandon();
            Err(Failure::interrupted()).into()
        });
        self.job.sends.close(&self.job);
        self.job.scope.services.mailbox.post(Note::JobEnded { job: Arc::clone(&self.job), outcome });
    }
}

/// Sits in a task that never ends, so that it is dropped with the runtime.
struct Canary(Mailbox);

impl Drop for Canary {
    fn drop(&mut self) {
        self.0.post(Note::RuntimeGone);
    }
}

impl Workers {
    /// Tells the listener when the runtime shuts down, which would otherwise leave it holding its
    /// partitions with nobody to work on them.
    pub(crate) fn watch_runtime(&self, mailbox: Mailbox) -> AbortHandle {
        let canary = Canary(mailbox);
        let watch = async move {
            let _canary = canary;
            std::future::pending::<()>().await;
        };
        self.runtime.spawn(watch).abort_handle()
    }

    pub(crate) fn run(&self, work: Work) {
        match work {
            Work::Start { job, task, slot, limit } => {
                let permits = self.permits.clone().filter(|_| matches!(task, Task::Consume(_)));
                // A throttle must know whether a busy runtime has started the job yet.
                if job.span.is_some() && !job.scope.route.filters.is_empty() {
                    job.set_activity(Activity::Queued);
                }
                let ending = Ending { job: Arc::clone(&job), outcome: None };
                let spawned = self.runtime.spawn(async move {
                    let mut ending = ending;
                    ending.outcome = Some(run_job(&ending.job, task, slot, limit, permits).await);
                });
                job.abort.get_or_init(|| spawned.abort_handle());
            }
            Work::Cancel(job) => job.abort.get().into_iter().for_each(|task| task.abort()),
            Work::DropConsumer(slot) => {
                let threads = self.threads.clone();
                self.runtime.spawn(async move { threads.discard(slot) });
            }
            Work::SendDeadLetter { scope, offset, ticket, record } => {
                let delivery = scope.services.producer.send(record);
                self.runtime.spawn(async move {
                    let result = delivery.await.map(drop);
                    scope.services.mailbox.post(Note::DeadLetterSent { assignment: scope.id, offset, ticket, result });
                });
            }
            Work::Transact { task, cancelled } => drop(self.runtime.spawn(transact(task, cancelled))),
            Work::FindStart { scope, ticket, limit } => drop(self.runtime.spawn(find_start(scope, ticket, limit))),
        }
    }
}

async fn run_job(
    job: &Arc<Job>,
    task: Task,
    slot: Option<ConsumerSlot>,
    limit: Option<Duration>,
    permits: Option<Arc<Semaphore>>,
) -> JobOutcome {
    let mut _permit = None;
    if let Some(permits) = &permits {
        job.set_activity(Activity::Queued);
        _permit = tokio::select! {
            biased;
            permit = permits.acquire() => permit.ok(),
            () = job.scope.coordinator.stopping(), if !job.closes_hole => return Ok(()).into(),
        };
    }
    job.set_activity(Activity::Running);
    if job.has(Signal::Yield) {
        return Ok(()).into();
    }
    let span = spans::job_span(job, &task);
    let call = pin!(call_handler(job, task, slot, limit));
    match job.scope.transact.as_deref().filter(|_| job.span.is_some()) {
        // Boxed, so that other routes' tasks don't grow by its size.
        Some(transact) => {
            // The handler's own panics are caught further in.
            let call = async { Ok(call_in_transaction(job, transact.timeout(), spans::within(span, call)).await) };
            let fatal = |panic| Err(Failure::fatal(format!("the route's transactions {panic}"))).into();
            Box::pin(caught(call)).await.unwrap_or_else(fatal)
        }
        None => spans::within(span, call).await,
    }
}

/// Calls the handler, and waits for what it has sent. The route's timeout doesn't cover that wait.
async fn call_handler(job: &Arc<Job>, task: Task, slot: Option<ConsumerSlot>, limit: Option<Duration>) -> JobOutcome {
    job.sends.open(job);
    let mut outcome = match Threads::check_limit(job) {
        #[cfg(feature = "__schema-registry")]
        Ok(()) => {
            crate::routing::handler::dependency::watch(job, pin!(call_within(limit, job, task, slot))).await.into()
        }
        #[cfg(not(feature = "__schema-registry"))]
        Ok(()) => call_within(limit, job, task, slot).await.into(),
        Err(refusal) => JobOutcome::failed(FailedStep::StartThread, refusal),
    };
    if job.is(Activity::CreatingConsumer) {
        outcome.failed_step = FailedStep::CreateConsumer;
    }
    outcome.default_hook = job.is(Activity::DefaultHook);
    let mut outcome = job.sends.settle(job, outcome).await;
    let is_users = matches!(outcome.failed_step, FailedStep::Handler | FailedStep::CreateConsumer);
    outcome.streak =
        outcome.failure().filter(|failure| is_users && failure.is_error()).map(|_| job.scope.streaks.failed());
    outcome
}

async fn call_within(
    limit: Option<Duration>,
    job: &Arc<Job>,
    task: Task,
    slot: Option<ConsumerSlot>,
) -> Result<(), Failure> {
    let mut call = Arc::clone(&job.scope.route.handler).run(task, Context(Arc::clone(job)), slot);
    let Some(limit) = limit else { return caught(call).await };
    loop {
        let (index, began) = job.current_call();
        if let Ok(result) = tokio::time::timeout_at(after(began.into_std(), limit).into(), caught(&mut call)).await {
            return result;
        }
        // A per-message handler may have gone on to another message since.
        if job.current_call() == (index, began) {
            job.time_out(index);
            job.scope.discard(call);
            return Err(format!("timed out after {limit:?}").into());
        }
    }
}

async fn transact(task: TxnTask, cancelled: oneshot::Receiver<()>) {
    let (txn, mailbox) = (task.id, task.mailbox.clone());
    // A `Transaction` may also panic in its drop.
    let run = async {
        tokio::select! {
            biased;
            _ = cancelled => Ok(Ok(())),
            result = task.run() => Ok(result),
        }
    };
    mailbox.post(Note::TxnEnded { txn, result: caught(run).await });
}

async fn find_start(scope: Arc<Scope>, ticket: u64, limit: Duration) {
    let Some(find) = &scope.route.start_from else { return };
    let asking = caught(async {
        let found = tokio::time::timeout(limit, find(scope.partition().clone())).await;
        found.unwrap_or_else(|_| Err(format!("timed out after {limit:?}").into()))
    });
    let result = tokio::select! {
        biased;
        () = scope.coordinator.stopping() => return,
        found = asking => found,
    };
    scope.services.mailbox.post(Note::StartFound { assignment: scope.id, ticket, result });
}

/// Turns a panic into a failure.
async fn caught<T>(future: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let mut future = pin!(future);
    poll_fn(|cx| Failure::catch(|| future.as_mut().poll(cx)).unwrap_or_else(|panic| Poll::Ready(Err(panic)))).await
}
