//! Threads for blocking handlers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use tokio::sync::oneshot;

use super::Job;
use crate::model::failure::Failure;

const IDLE_LIFETIME: Duration = Duration::from_secs(10);

/// With this many abandoned calls still running, a partition starts no more. Each keeps a thread
/// and its batch, outside the memory budget.
const MAX_ABANDONED_CALLS: usize = 16;

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone, Debug)]
pub(crate) enum Threads {
    /// One thread for each running job, never joined. A runtime waits for tokio's blocking pool at shutdown, so a
    /// hung handler there would hang the process.
    Detached { offer: Sender<Work>, idle: Receiver<Work> },
    /// tokio's pool, which a paused clock waits for.
    #[cfg(feature = "__driver")]
    OfRuntime,
}

/// One of a call's two ends: its thread, or the task that waits for it. If the task ends first, the call counts as
/// abandoned until the thread ends too.
struct End {
    job: Arc<Job>,
    one_has_gone: Arc<AtomicBool>,
    is_thread: bool,
}

impl Drop for End {
    fn drop(&mut self) {
        let abandoned_calls = &self.job.scope.abandoned_calls;
        if !self.is_thread {
            abandoned_calls.fetch_add(1, SeqCst);
        }
        if self.one_has_gone.swap(true, SeqCst) {
            abandoned_calls.fetch_sub(1, SeqCst);
        }
    }
}

impl Threads {
    pub(crate) fn detached() -> Self {
        let (offer, idle) = crossbeam_channel::bounded(0);
        Self::Detached { offer, idle }
    }

    /// Fails if the job's partition may not take another thread.
    pub(crate) fn check_limit(job: &Job) -> Result<(), Failure> {
        if job.scope.abandoned_calls.load(SeqCst) < MAX_ABANDONED_CALLS {
            return Ok(());
        }
        Err(format!("{MAX_ABANDONED_CALLS} calls that timed out have still not returned; fix the handler, and restart")
            .into())
    }

    /// Runs a job's blocking handler.
    pub(crate) async fn call(
        job: Arc<Job>,
        work: impl FnOnce() -> Result<(), Failure> + Send + 'static,
    ) -> Result<(), Failure> {
        #[cfg(feature = "__schema-registry")]
        let work = {
            let job = Arc::clone(&job);
            move || super::dependency::JOB.sync_scope(job, work)
        };
        let waiting = End { job: Arc::clone(&job), one_has_gone: Arc::default(), is_thread: false };
        let thread = End { job, one_has_gone: Arc::clone(&waiting.one_has_gone), is_thread: true };
        let work = move || {
            let _thread = thread;
            work()
        };
        waiting.job.scope.services.threads.run(work).await?
    }

    /// Runs `work` on a thread, inside the current runtime's context. A panic is a failure.
    pub(crate) async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Failure> {
        let (done, outcome) = oneshot::channel();
        let (runtime, span) = (tokio::runtime::Handle::current(), tracing::Span::current());
        self.start(Box::new(move || {
            let _context = (runtime.enter(), span.enter());
            // An abandoned job has nobody waiting.
            let _ = done.send(Failure::catch(work));
        }))?;
        outcome.await.unwrap_or_else(|_| Err(Failure::interrupted()))
    }

    /// Drops a value on a thread. No task waits for that, since its wakeup would come at a time that no seed decides.
    pub(crate) fn discard(&self, value: impl Send + 'static) {
        let runtime = tokio::runtime::Handle::current();
        let _ = self.start(Box::new(move || {
            let _context = runtime.enter();
            let _ = Failure::catch(|| drop(value));
        }));
    }

    fn start(&self, work: Work) -> Result<(), Failure> {
        let (offer, idle) = match self {
            Self::Detached { offer, idle } => (offer, idle),
            #[cfg(feature = "__driver")]
            Self::OfRuntime => {
                tokio::task::spawn_blocking(work);
                return Ok(());
            }
        };
        // The channel has no capacity, so this succeeds only if a thread is waiting for work.
        let Err(refused) = offer.try_send(work) else { return Ok(()) };
        let (first, idle) = (refused.into_inner(), idle.clone());
        let serve = move || {
            std::iter::once(first)
                .chain(std::iter::from_fn(|| idle.recv_timeout(IDLE_LIFETIME).ok()))
                .for_each(|work| work())
        };
        match std::thread::Builder::new().name("karafka-blocking".into()).spawn(serve) {
            Ok(_) => Ok(()),
            Err(error) => {
                tracing::warn!(target: "karafka", "cannot start a thread for a blocking handler: {error}; lower concurrency()");
                Err(Failure::interrupted())
            }
        }
    }
}
