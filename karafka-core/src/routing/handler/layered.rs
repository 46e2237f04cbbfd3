//! Runs a handler of any form inside its layers. Messages count as handled only once the outermost has succeeded.

use std::sync::Arc;

use super::layer::{Call, Next, Wrap};
use super::veto::{self, Passage, Veto};
use super::{ConsumerSlot, Context, Each, Handler, Task};
use crate::model::failure::Failure;
use crate::model::message::Batch;
use crate::producer::Pending;

pub(crate) struct Layered {
    inner: Arc<dyn Handler>,
    outermost: Next,
}

impl Layered {
    /// The first layer is the outermost. Without any, this is `inner` itself.
    pub(crate) fn around(inner: Arc<dyn Handler>, layers: &[Wrap]) -> Arc<dyn Handler> {
        if layers.is_empty() {
            return inner;
        }
        let handler = Arc::clone(&inner);
        let innermost = Next::new(move |call| veto::call(Arc::clone(&handler), call));
        Arc::new(Self { inner, outermost: layers.iter().rfold(innermost, |next, wrap| wrap(next)) })
    }

    async fn consume(&self, messages: Batch, ctx: Context, slot: Option<ConsumerSlot>) -> Result<(), Failure> {
        // No layer sees this, since none may turn a failure to create the consumer into a success.
        if let Some(slot) = slot.clone().filter(|slot| !slot.has_usable_consumer()) {
            Arc::clone(&self.inner).open(ctx.clone(), slot).await?;
            if !ctx.0.begin_call() {
                return Ok(());
            }
        }
        let (count, job) = (messages.len(), Arc::clone(&ctx.0));
        let layers = |veto| {
            let (result, job) = (self.pass(messages, ctx, slot, &veto), Arc::clone(&job));
            async move { result.await.map(|()| _ = job.succeeded_through(count)) }
        };
        Veto::over(&job, layers).await
    }

    async fn consume_each(self: Arc<Self>, task: Task, ctx: Context) -> Result<(), Failure> {
        let layers = |veto| {
            let each = move |message, ctx| self.pass(vec![message].into(), ctx, None, &veto);
            Arc::new(Each(each)).run(task, ctx.clone(), None)
        };
        Veto::over(&ctx.0, layers).await
    }

    fn pass(
        &self,
        messages: Batch,
        ctx: Context,
        slot: Option<ConsumerSlot>,
        veto: &Arc<Veto>,
    ) -> impl Future<Output = Result<(), Failure>> + Send + use<> {
        let passage = Passage::begin(veto);
        let result = self.outermost.run(Call { messages, ctx, slot, passage: Arc::clone(&passage) });
        async move { passage.conclude(result.await) }
    }
}

impl Handler for Layered {
    fn run(self: Arc<Self>, task: Task, ctx: Context, slot: Option<ConsumerSlot>) -> Pending<Result<(), Failure>> {
        match task {
            Task::Hook(_) => Arc::clone(&self.inner).run(task, ctx, slot),
            Task::Consume(_) if self.is_per_message() => Box::pin(self.consume_each(task, ctx)),
            Task::Consume(batch) => {
                let slot = self.has_instances().then(|| slot.unwrap_or_default());
                Box::pin(async move { self.consume(batch, ctx, slot).await })
            }
        }
    }

    fn call(self: Arc<Self>, call: Call) -> Pending<Result<(), Failure>> {
        Box::pin(self.outermost.run(call))
    }

    fn is_per_message(&self) -> bool {
        self.inner.is_per_message()
    }

    fn can_shed(&self) -> bool {
        self.inner.can_shed()
    }

    fn has_instances(&self) -> bool {
        self.inner.has_instances()
    }
}
