//! Runs handlers that are plain functions.

use std::sync::Arc;

use super::{BoxFuture, Context, Handler, Seat, Task, Threads};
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
            for (index, message) in batch.into_iter().enumerate() {
                if !ctx.0.begin_call() {
                    break;
                }
                self.0(message, ctx.clone()).await?;
                if !ctx.0.succeeded_through(index + 1) {
                    break;
                }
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
