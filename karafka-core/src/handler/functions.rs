//! Runs handlers that are plain functions.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;

use tokio::time::{Instant, Sleep};

use super::{BoxFuture, Context, Handler, Note, Seat, Task, Threads};
use crate::failure::Failure;
use crate::message::{Batch, Message};
use crate::time::after;

pub(crate) struct Each<F>(pub(crate) F);

impl<F, Fut> Handler for Each<F>
where
    F: Fn(Message, Context) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send + 'static,
{
    fn run(self: Arc<Self>, task: Task, ctx: Context, _: Option<Seat>) -> BoxFuture<Result<(), Failure>> {
        Box::pin(async move {
            let Task::Consume(batch) = task else { return Ok(()) };
            let (job, count, began) = (&ctx.0, batch.len(), Instant::now());
            let (mut waited, mut shed, mut alarm) = (false, false, None::<Pin<Box<Sleep>>>);
            for (index, message) in batch.into_iter().enumerate() {
                if !job.begin_call() {
                    break;
                }
                let (mut call, mut alarm_is_set) = (pin!(self.0(message, ctx.clone())), false);
                poll_fn(|cx| {
                    let poll = call.as_mut().poll(cx);
                    waited |= poll.is_pending();
                    if let Some(patience) = job.sheds_after.filter(|_| poll.is_pending() && !shed && index + 1 < count)
                    {
                        shed = patience.is_zero() || {
                            let alarm = alarm.get_or_insert_with(|| Box::pin(tokio::time::sleep(patience)));
                            if !std::mem::replace(&mut alarm_is_set, true) {
                                alarm.as_mut().reset(after(Instant::now().into_std(), patience).into());
                            }
                            alarm.as_mut().poll(cx).is_ready()
                        };
                        if shed {
                            job.scope.services.mailbox.post(Note::Shed { job: Arc::clone(job), index });
                        }
                    }
                    poll
                })
                .await?;
                if !job.succeeded_through(index + 1) || shed {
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

    fn can_shed(&self) -> bool {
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
