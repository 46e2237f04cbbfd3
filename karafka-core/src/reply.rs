//! The answer to a request that another thread carries out.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use tokio::sync::oneshot;

use crate::error::CommandError;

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
        // Nobody has to listen.
        let _ = self.0.send(result);
    }
}

/// Waits for a future that needs no runtime. Unlike tokio's ways, it doesn't panic inside one.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // A task whose cooperative budget is spent would otherwise never be told "ready".
    let mut future = pin!(tokio::task::unconstrained(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park();
    }
}
