//! Runs handlers that are plain functions.

use std::pin::pin;
use std::sync::Arc;

use tokio::time::Instant;

use super::shedding::Shedder;
use super::spans::Calls;
use super::{Call, ConsumerSlot, Context, Handler, Task, Threads};
use crate::model::failure::Failure;
use crate::model::message::{Batch, Message};
use crate::producer::Pending;
use crate::telemetry::traces::CURRENT_MESSAGE;

/// What an async handler returns: any future of `Result<T, Failure>`. There is nothing to implement;
/// it is here so that the compiler can say what is wrong with a handler.
#[diagnostic::on_unimplemented(
    message = "this function must be async and return `Result<{T}, Failure>`",
    label = "it returns `{Self}`",
    note = "write `async fn name(…) -> Result<{T}, Failure>`, or a closure `async |…| {{ …; Ok(…) }}`",
    note = "in it, `?` makes a `Failure` of any other error, `anyhow::Error` included",
    note = "code that blocks goes in `Route::each_blocking` or `Route::blocking_consumer`"
)]
pub trait HandlerFuture<T = ()>: Future<Output = Result<T, Failure>> {}

// `Send` is asked for apart from this, or the hint would replace rustc's own account of what isn't.
#[diagnostic::do_not_recommend]
impl<T, F: Future<Output = Result<T, Failure>>> HandlerFuture<T> for F {}

pub(crate) struct Each<F>(pub(crate) F);

impl<F, Fut> Handler for Each<F>
where
    F: Fn(Message, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    fn run(self: Arc<Self>, task: Task, ctx: Context, _: Option<ConsumerSlot>) -> Pending<Result<(), Failure>> {
        Box::pin(async move {
            let Task::Consume(batch) = task else { return Ok(()) };
            let (job, began) = (&ctx.0, Instant::now());
            let (mut shedder, calls) = (Shedder::new(job, batch.len()), Calls::of(job));
            for (index, message) in batch.into_iter().enumerate() {
                if !job.begin_call() {
                    break;
                }
                if calls.traces(&message) {
                    shedder.watch(index, pin!(calls.run(message, |message| self.0(message, ctx.clone())))).await?;
                } else {
                    shedder.watch(index, pin!(self.0(message, ctx.clone()))).await?;
                }
                if !job.succeeded_through(index + 1) || shedder.has_shed() {
                    break;
                }
            }
            if !shedder.has_waited() {
                job.busy_for.get_or_init(|| began.elapsed());
            }
            Ok(())
        })
    }

    fn call(self: Arc<Self>, Call { messages, ctx, .. }: Call) -> Pending<Result<(), Failure>> {
        Box::pin(async move {
            for message in messages {
                self.0(message, ctx.clone()).await?;
            }
            Ok(())
        })
    }

    fn is_per_message(&self) -> bool {
        true
    }

    fn can_shed(&self) -> bool {
        true
    }

    fn is_cancel_safe(&self) -> bool {
        true
    }
}

pub(crate) struct EachBlocking<F>(pub(crate) F);

impl<F> Handler for EachBlocking<F>
where
    F: Fn(Message, Context) -> Result<(), Failure> + Send + Sync + 'static,
{
    fn run(self: Arc<Self>, task: Task, ctx: Context, _: Option<ConsumerSlot>) -> Pending<Result<(), Failure>> {
        let job = Arc::clone(&ctx.0);
        let work = move || {
            let Task::Consume(batch) = task else { return Ok(()) };
            let (calls, call) = (Calls::of(&ctx.0), |message| self.0(message, ctx.clone()));
            for (index, message) in batch.into_iter().enumerate() {
                if !ctx.0.begin_call() {
                    break;
                }
                if calls.traces(&message) { calls.run_blocking(message, call) } else { call(message) }?;
                if !ctx.0.succeeded_through(index + 1) {
                    break;
                }
            }
            Ok(())
        };
        Box::pin(Threads::call(job, work))
    }

    fn call(self: Arc<Self>, Call { messages, ctx, .. }: Call) -> Pending<Result<(), Failure>> {
        let job = Arc::clone(&ctx.0);
        let call = move |message: Message| CURRENT_MESSAGE.sync_scope(message.clone(), || self.0(message, ctx.clone()));
        Box::pin(Threads::call(job, move || messages.into_iter().try_for_each(call)))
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
    fn run(self: Arc<Self>, task: Task, ctx: Context, _: Option<ConsumerSlot>) -> Pending<Result<(), Failure>> {
        Box::pin(async move {
            let Task::Consume(batch) = task else { return Ok(()) };
            let count = batch.len();
            self.0(batch, ctx.clone()).await?;
            ctx.0.succeeded_through(count);
            Ok(())
        })
    }

    fn call(self: Arc<Self>, Call { messages, ctx, .. }: Call) -> Pending<Result<(), Failure>> {
        Box::pin(async move { self.0(messages, ctx).await })
    }

    fn is_cancel_safe(&self) -> bool {
        true
    }
}
