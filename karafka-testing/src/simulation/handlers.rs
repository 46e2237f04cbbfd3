//! A scripted handler of each form. Each keeps to the rules for marks, and notes what they make done.

use karafka_core::prelude::*;

use super::plan::{CANARY, TOPIC};
use super::script::{Actor, Call, Then};
use super::variant::Order;
use crate::history::{Fact, Guarantee};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Each,
    Batch,
    /// A consumer that leaves marking a batch that it broke off to its last hook.
    Consumer,
    /// A consumer that buffers, under manual offsets.
    Manual,
}

pub(super) fn route(form: Form, actor: &Actor) -> Route {
    let actor = actor.clone();
    match form {
        Form::Each => Route::each_with(TOPIC, actor, each),
        Form::Batch => Route::batch_with(TOPIC, actor, async |actor: Actor, batch: Batch, ctx: Context| {
            consume(&actor, &batch, &ctx, &mut Vec::new()).await
        }),
        Form::Consumer => Route::consumer(TOPIC, move |lane| open(actor.clone(), lane, false)),
        Form::Manual => Route::consumer(TOPIC, move |lane| open(actor.clone(), lane, true)).manual_offsets(),
    }
}

pub(super) fn canary(actor: &Actor) -> Route {
    Route::each_with(CANARY, actor.clone(), async |actor: Actor, message: Message, ctx: Context| {
        let mut call = actor.call(std::slice::from_ref(&message), &ctx);
        actor.script.lock().last_canary = Some(message.offset());
        call.passed(message.offset(), true);
        call.orderly = true;
        Ok(())
    })
}

async fn each(actor: Actor, message: Message, ctx: Context) -> Result<(), Failure> {
    let mut call = actor.call(std::slice::from_ref(&message), &ctx);
    if call.work(&message, &ctx).await? == Then::GoOn {
        call.digest(&message)?;
        // Having seen that it should stop, it must mark for itself.
        if actor.roll(4) > 0 || !ctx.is_stopping() || (actor.roll(2) == 0 && ctx.mark_as_consumed(&message).is_ok()) {
            call.passed(message.offset(), true);
        }
        call.orderly = true;
    }
    Ok(())
}

/// If it breaks off for a stop, `handled` gets what it had got through without marking.
async fn consume(actor: &Actor, batch: &Batch, ctx: &Context, handled: &mut Vec<Message>) -> Result<(), Failure> {
    let (mut call, heeds_stop, marks) = (actor.call(batch, ctx), actor.roll(2) == 0, actor.roll(3) == 0);
    let mut unmarked = Vec::new();
    handled.clear();
    for message in batch {
        if heeds_stop && ctx.is_stopping() {
            (*handled, call.orderly) = (unmarked, true);
            return if actor.roll(2) == 0 { Ok(()) } else { Err(Failure::interrupted()) };
        }
        if call.work(message, ctx).await? == Then::Return {
            return Ok(());
        }
        call.digest(message).map_err(|failure| if actor.roll(2) == 0 { failure.at(message) } else { failure })?;
        unmarked.push(message.clone());
        if marks && actor.roll(2) == 0 {
            ctx.mark_as_consumed(message)?;
            call.passed(message.offset(), true);
            unmarked.clear();
        }
    }
    call.passed(Offset::new(i64::MAX), true);
    call.orderly = true;
    Ok(())
}

struct Instance {
    actor: Actor,
    manual: bool,
    /// What it has got through and not marked, in the order given.
    buffer: Vec<Message>,
    flush_at: usize,
}

async fn open(actor: Actor, lane: Lane, manual: bool) -> Result<Instance, Failure> {
    if actor.feels_mischievous() {
        actor.writer.write(actor.member, lane.topic_partition(), Fact::Hindered);
        return Err("the file can't be opened".into());
    }
    Ok(Instance { flush_at: [1, 7, 60][actor.roll(3) as usize], actor, manual, buffer: Vec::new() })
}

impl Instance {
    async fn fill(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        let (mut call, heeds_stop) = (self.actor.call(batch, ctx), self.actor.roll(2) == 0);
        call.buffers = true;
        for message in batch {
            if heeds_stop && ctx.is_stopping() {
                call.buffers = false;
                return Ok(());
            }
            if call.work(message, ctx).await? == Then::Return {
                self.buffer.retain(|kept| batch.iter().all(|again| again.offset() != kept.offset()));
                return Ok(());
            }
            if self.buffer.iter().any(|kept| kept.offset() == message.offset()) {
                self.actor.complain(
                    Guarantee::NoRepeats,
                    format!("{}: a buffer got offset {} twice", message.topic_partition(), message.offset()),
                );
            }
            self.buffer.push(message.clone());
            if self.buffer.len() >= self.flush_at {
                call.accuse(message.offset().get());
                self.flush(&mut call, ctx)?;
            }
        }
        call.passed(Offset::new(i64::MAX), false);
        call.orderly = true;
        Ok(())
    }

    fn flush(&mut self, call: &mut Call, ctx: &Context) -> Result<(), Failure> {
        if self.actor.feels_mischievous() {
            return Err("the flush has failed".into());
        }
        self.buffer.iter().try_for_each(|message| call.digest(message).at(message))?;
        if let Some(last) = self.buffer.last() {
            ctx.mark_as_consumed(last)?;
            call.marked(&std::mem::take(&mut self.buffer));
        }
        Ok(())
    }

    async fn hook(&mut self, flushes: bool, ctx: &Context) -> Result<(), Failure> {
        let mut call = self.actor.call(&[], ctx);
        if self.actor.feels_mischievous() {
            tokio::time::sleep(std::time::Duration::from_millis(self.actor.roll(4000))).await;
        }
        // Holes are closed before the last hooks, so what one of those marks first may lie above another lane's.
        let marks_late = !self.manual && !self.buffer.is_empty() && self.actor.variant.order != Order::Partition;
        if flushes {
            self.flush(&mut call, ctx)?;
        }
        call.orderly = !marks_late;
        Ok(())
    }
}

impl Consumer for Instance {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        if self.manual { self.fill(batch, ctx).await } else { consume(&self.actor, batch, ctx, &mut self.buffer).await }
    }

    async fn eofed(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.hook(self.manual && self.flush_at < 10, ctx).await
    }

    async fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.hook(self.manual, ctx).await
    }

    async fn revoked(&mut self, _: Revocation, ctx: &Context) -> Result<(), Failure> {
        self.hook(true, ctx).await
    }

    async fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.hook(true, ctx).await
    }
}
