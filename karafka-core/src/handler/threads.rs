//! Threads for blocking handlers.

use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use tokio::sync::oneshot;

use crate::failure::Failure;

const IDLE_LIFETIME: Duration = Duration::from_secs(10);

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone, Debug)]
pub(crate) enum Threads {
    /// As many as there are jobs, and nobody joins them. tokio's pool won't do, because a runtime
    /// waits for that at shutdown, so a hung handler would hang the process.
    Detached { offer: Sender<Work>, idle: Receiver<Work> },
    /// tokio's pool, which a paused clock waits for.
    OfRuntime,
}

impl Threads {
    pub(crate) fn detached() -> Self {
        let (offer, idle) = crossbeam_channel::bounded(0);
        Self::Detached { offer, idle }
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

    fn start(&self, work: Work) -> Result<(), Failure> {
        let Self::Detached { offer, idle } = self else {
            tokio::task::spawn_blocking(work);
            return Ok(());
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
