//! Runs handlers that are plain functions.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use tokio::time::Instant;

use super::{BoxFuture, Context, Handler, Note, Seat, Task, Threads};
use crate::failure::Failure;
use crate::message::{Batch, Message};

pub(crate) struct Each<F>(pub(crate) F);

impl<F, Fut> Handler for Each<F>
where
    F: Fn(Message, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    fn run(self: Arc<Self>, task: Task, ctx: Context, _: Option<Seat>) -> BoxFuture<Result<(), Failure>> {
        Box::pin(async move {
            let Task::Consume(batch) = task else { return Ok(()) };
            let (job, count, began, mut waited) = (&ctx.0, batch.len(), Instant::now(), false);
            for (index, message) in batch.into_iter().enumerate() {
                if !job.begin_call() {
                    break;
                }
                let mut call = pin!(self.0(message, ctx.clone()));
                poll_fn(|cx| {
                    let poll = call.as_mut().poll(cx);
                    if poll.is_pending() && !std::mem::replace(&mut waited, true) && job.sheds && index + 1 < count {
                        job.scope.services.mailbox.post(Note::Shed { job: Arc::clone(job), index });
                    }
                    poll
                })
                .await?;
                if !job.succeeded_through(index + 1) || (waited && job.sheds) {
                    break;
                }
            }
            if !waited {
                job.busy_for.get_or_init(|| began.elapsed());
            }
            Ok(())
        })
    }

    fn is_per_message(&self) -> bool {
        true
    }
}

pub(crate) struct EachBlocking<F>(pub(crate) F);

impl<F> Handler for EachBlocking<F>
where
    F: Fn(Message, Context) -> Result<(), Failure> + Send + Sync + 'static,
{
    fn run(self: Arc<Self>, task: Task, ctx: Context, _: Option<Seat>) -> BoxFuture<Result<(), Failure>> {
        let job = Arc::clone(&ctx.0);
        let work = move || {
            let Task::Consume(batch) = task else { return Ok(()) };
            for (index, message) in batch.into_iter().enumerate() {
                if !ctx.0.begin_call() {
                    break;
                }
                self.0(message, ctx.clone())?;
                if !ctx.0.succeeded_through(index + 1) {
                    break;
                }
            }
            Ok(())
        };
        Box::pin(Threads::call(job, work))
    }

    fn is_per_message(&self) -> bool {
        true
    }
}

pub(crate) struct Batches<F>(pub(crate) F);

impl<F, Fut> Handler for Batches<F>
where
    F: Fn(Batch, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    fn run(self: Arc<Self>, task: Task, ctx: Context, _: Option<Seat>) -> BoxFuture<Result<(), Failure>> {
        Box::pin(async move {
            let Task::Consume(batch) = task else { return Ok(()) };
            let count = batch.len();
            self.0(batch, ctx.clone()).await?;
            ctx.0.succeeded_through(count);
            Ok(())
        })
    }
}
