//! Runs a handler of any form inside its layers. Messages count as handled only once the outermost has succeeded.

use std::sync::Arc;

use super::layer::{Call, Next, Wrap};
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
        let innermost = Next::new(move |call| Arc::clone(&handler).call(call));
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
        let count = messages.len();
        let result = self.outermost.run(Call { messages, ctx: ctx.clone(), slot: slot.clone() }).await;
        // What a dropped consumer had buffered is gone, and a blocking one may still be running.
        if slot.is_some_and(|slot| slot.is_empty()) {
            ctx.0.abandon();
            return result.and(Err("a layer cancelled the consumer's call, or caught its panic".into()));
        }
        result.map(|()| _ = ctx.0.succeeded_through(count))
    }
}

impl Handler for Layered {
    fn run(self: Arc<Self>, task: Task, ctx: Context, slot: Option<ConsumerSlot>) -> Pending<Result<(), Failure>> {
        match task {
            Task::Hook(_) => Arc::clone(&self.inner).run(task, ctx, slot),
            Task::Consume(_) if self.is_per_message() => {
                let each =
                    move |message, ctx| self.outermost.run(Call { messages: vec![message].into(), ctx, slot: None });
                Arc::new(Each(each)).run(task, ctx, None)
            }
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
