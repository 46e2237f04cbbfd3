//! Runs handlers that have an instance for each lane.
//!
//! A job takes the consumer out of its lane's slot and puts it back at the end. A panic, a timeout or a
//! cancellation drops it on the way, so the next job finds the slot empty and creates a new one.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Activity, BlockingConsumer, Call, Consumer, Context, Handler, Hook, Lane, Scope, Signal, Task, Threads};
use crate::model::failure::Failure;
use crate::producer::Pending;

/// Wraps a user's consumer, whose `Drop` may panic. That panic must not fail an unrelated message, or abort the
/// process while another panic unwinds.
struct Instance<C> {
    consumer: Option<C>,
    scope: Arc<Scope>,
}

impl<C> Instance<C> {
    fn consumer(&mut self) -> &mut C {
        self.consumer.as_mut().expect("only its drop takes it")
    }
}

impl<C> Drop for Instance<C> {
    fn drop(&mut self) {
        self.scope.discard(self.consumer.take());
    }
}

/// Where a lane's instance waits between jobs.
#[derive(Clone, Debug, Default)]
pub(crate) struct ConsumerSlot(Arc<Mutex<Occupant>>);

#[derive(Debug, Default)]
struct Occupant {
    instance: Option<Box<dyn Any + Send>>,
    invalid: bool,
}

impl ConsumerSlot {
    pub(crate) fn has_usable_consumer(&self) -> bool {
        let occupant = self.0.lock();
        occupant.instance.is_some() && !occupant.invalid
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().instance.is_none()
    }

    /// Makes the next job drop the instance, before it makes a new one.
    pub(crate) fn invalidate(&self) {
        self.0.lock().invalid = true;
    }

    fn put<C: Any + Send>(&self, instance: Box<C>) {
        self.0.lock().instance = Some(instance);
    }
}

pub(crate) struct Instances<C, F>(F, PhantomData<fn() -> C>);

impl<C, F> Instances<C, F> {
    pub(crate) fn new(open: F) -> Self {
        Self(open, PhantomData)
    }
}

impl<C, F, Fut> Handler for Instances<C, F>
where
    C: Consumer,
    F: Fn(Lane) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<C, Failure>> + Send + 'static,
{
    fn run(self: Arc<Self>, task: Task, ctx: Context, slot: Option<ConsumerSlot>) -> Pending<Result<(), Failure>> {
        Box::pin(async move {
            let slot = slot.unwrap_or_default();
            let instance = match existing(&slot, &ctx) {
                None => created(self.0(ctx.lane()).await?, &ctx, &slot),
                existing => existing,
            };
            let Some(mut instance) = instance else { return Ok(()) };
            let consumer = instance.consumer();
            let result = match &task {
                Task::Consume(batch) => consumer.consume(batch, &ctx).await,
                Task::Hook(Hook::Tick) => consumer.tick(&ctx).await,
                Task::Hook(Hook::Eofed) => consumer.eofed(&ctx).await,
                Task::Hook(Hook::Revoked(revocation)) => consumer.revoked(*revocation, &ctx).await,
                Task::Hook(Hook::Shutdown) => consumer.shutdown(&ctx).await,
            };
            finish(instance, &task, &ctx, &slot, result)
        })
    }

    fn call(self: Arc<Self>, call: Call) -> Pending<Result<(), Failure>> {
        Box::pin(async move {
            let (mut instance, slot) = borrow::<C>(&call)?;
            let result = instance.consumer().consume(&call.messages, &call.ctx).await;
            slot.put(instance);
            result
        })
    }

    fn open(self: Arc<Self>, ctx: Context, slot: ConsumerSlot) -> Pending<Result<(), Failure>> {
        Box::pin(async move {
            drop(existing::<C>(&slot, &ctx));
            created(self.0(ctx.lane()).await?, &ctx, &slot).into_iter().for_each(|instance| slot.put(instance));
            Ok(())
        })
    }

    fn has_instances(&self) -> bool {
        true
    }
}

pub(crate) struct BlockingInstances<C, F>(F, PhantomData<fn() -> C>);

impl<C, F> BlockingInstances<C, F> {
    pub(crate) fn new(open: F) -> Self {
        Self(open, PhantomData)
    }
}

impl<C, F> Handler for BlockingInstances<C, F>
where
    C: BlockingConsumer,
    F: Fn(Lane) -> Result<C, Failure> + Send + Sync + 'static,
{
    fn run(self: Arc<Self>, task: Task, ctx: Context, slot: Option<ConsumerSlot>) -> Pending<Result<(), Failure>> {
        let job = Arc::clone(&ctx.0);
        let work = move || {
            let slot = slot.unwrap_or_default();
            let instance = match existing(&slot, &ctx) {
                None => created(self.0(ctx.lane())?, &ctx, &slot),
                existing => existing,
            };
            let Some(mut instance) = instance else { return Ok(()) };
            let consumer = instance.consumer();
            let result = match &task {
                Task::Consume(batch) => consumer.consume(batch, &ctx),
                Task::Hook(Hook::Tick) => consumer.tick(&ctx),
                Task::Hook(Hook::Eofed) => consumer.eofed(&ctx),
                Task::Hook(Hook::Revoked(revocation)) => consumer.revoked(*revocation, &ctx),
                Task::Hook(Hook::Shutdown) => consumer.shutdown(&ctx),
            };
            finish(instance, &task, &ctx, &slot, result)
        };
        Box::pin(Threads::call(job, work))
    }

    fn call(self: Arc<Self>, call: Call) -> Pending<Result<(), Failure>> {
        Box::pin(async move {
            let (mut instance, slot) = borrow::<C>(&call)?;
            let job = Arc::clone(&call.ctx.0);
            let work = move || {
                let result = instance.consumer().consume(&call.messages, &call.ctx);
                slot.put(instance);
                result
            };
            Threads::call(job, work).await
        })
    }

    fn open(self: Arc<Self>, ctx: Context, slot: ConsumerSlot) -> Pending<Result<(), Failure>> {
        Box::pin(Threads::call(Arc::clone(&ctx.0), move || {
            drop(existing::<C>(&slot, &ctx));
            created(self.0(ctx.lane())?, &ctx, &slot).into_iter().for_each(|instance| slot.put(instance));
            Ok(())
        }))
    }

    fn has_instances(&self) -> bool {
        true
    }
}

/// Takes the lane's consumer, or else records that the job is about to create one.
fn existing<C: Any>(slot: &ConsumerSlot, ctx: &Context) -> Option<Box<Instance<C>>> {
    let Occupant { instance, invalid } = std::mem::take(&mut *slot.0.lock());
    let instance = instance.filter(|_| !invalid).and_then(|instance| instance.downcast().ok());
    if instance.is_none() {
        ctx.0.set_activity(Activity::CreatingConsumer);
    }
    instance
}

/// Takes the lane's consumer for a call that a layer makes.
fn borrow<C: Any>(call: &Call) -> Result<(Box<Instance<C>>, ConsumerSlot), Failure> {
    let slot = call.slot.clone().unwrap_or_default();
    let instance = slot.0.lock().instance.take().and_then(|instance| instance.downcast().ok());
    Ok((instance.ok_or("a layer called the consumer again, and its earlier call has not returned")?, slot))
}

/// Creating the consumer may have taken so long that the job was recalled or abandoned. Returns `None` then.
fn created<C: Any + Send>(consumer: C, ctx: &Context, slot: &ConsumerSlot) -> Option<Box<Instance<C>>> {
    let instance = Box::new(Instance { consumer: Some(consumer), scope: Arc::clone(&ctx.0.scope) });
    if !ctx.0.has(Signal::Abandoned) {
        ctx.0.set_activity(Activity::Running);
    }
    if ctx.0.begin_call() {
        return Some(instance);
    }
    slot.put(instance);
    None
}

fn finish<C: Any + Send>(
    instance: Box<Instance<C>>,
    task: &Task,
    ctx: &Context,
    slot: &ConsumerSlot,
    result: Result<(), Failure>,
) -> Result<(), Failure> {
    match task {
        // Dropping the consumer here ensures that its `Drop` has run before the partition is given up.
        Task::Hook(Hook::Revoked(_) | Hook::Shutdown) => drop(instance),
        Task::Hook(_) => slot.put(instance),
        Task::Consume(batch) => {
            slot.put(instance);
            if result.is_ok() {
                ctx.0.succeeded_through(batch.len());
            }
        }
    }
    result
}
