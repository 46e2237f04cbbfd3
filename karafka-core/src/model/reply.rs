//! The result of a command that another thread runs.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

use crate::model::error::CommandError;

/// The outcome of a command. The command is under way whether or not this is awaited.
///
/// Await it in async code, or [`wait`](Self::wait) for it in a blocking handler.
#[derive(Debug)]
#[must_use = "the command may fail: await this, or call wait() in blocking code"]
pub struct Reply<T = ()>(oneshot::Receiver<Result<T, CommandError>>);

#[derive(Debug)]
pub(crate) struct Replier<T = ()>(oneshot::Sender<Result<T, CommandError>>);

impl<T> Reply<T> {
    pub(crate) fn channel() -> (Replier<T>, Self) {
        let (sender, receiver) = oneshot::channel();
        (Replier(sender), Self(receiver))
    }

    pub(crate) fn ready(result: Result<T, CommandError>) -> Self {
        let (replier, reply) = Self::channel();
        replier.send(result);
        reply
    }

    /// Blocks the thread until the outcome is known.
    ///
    /// # Errors
    /// Why the command was not carried out.
    pub fn wait(self) -> Result<T, CommandError> {
        block_on(self)
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T, CommandError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|sent| sent.unwrap_or(Err(CommandError::Stopped)))
    }
}

impl<T> Replier<T> {
    pub(crate) fn send(self, result: Result<T, CommandError>) {
        // The caller may have dropped the reply.
        let _ = self.0.send(result);
    }
}

/// Blocks on a future that needs no runtime. Unlike tokio's `block_on`, it doesn't panic inside a runtime.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    // Inside a task whose cooperative budget is spent, tokio's channels would otherwise stay pending for ever.
    pollster::block_on(tokio::task::unconstrained(future))
}
