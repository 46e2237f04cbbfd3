//! How scripted handlers misbehave, and their own account of what they did.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use karafka_core::extension::Observe;
use karafka_core::{Context, ErrorKind, Event, Failure, Message, Offset, Source, TopicPartition};
use parking_lot::Mutex;

use super::Variant;
use super::plan::pick;
use crate::history::{Fact, Guarantee, HistoryWriter, Violation};
use crate::simulated_cluster::Outbox;

/// A value that begins with one of these always fails: permanently, or retryably.
pub(super) const PERMANENT: u8 = b'P';
pub(super) const STUBBORN: u8 = b'S';
/// A value that begins with this kills the process, until it has been given up on.
pub(super) const KILLER: u8 = b'K';
/// A pause that outlasts the run, unless it is ended or its assignment is.
pub(super) const FOR_EVER: Duration = Duration::from_secs(24 * 3600);

/// What all the handlers of a run share.
pub(super) struct Script {
    pub(super) random: Rng,
    /// The chance of mischief at each turn.
    pub(super) mischief: f64,
    /// The most that a message takes, in milliseconds.
    slowness: u64,
    seeks_left: u32,
    /// Until when the handlers' dependency is down, and whether they can tell.
    outage: (Duration, bool),
    calls: u64,
    /// The messages that have themselves failed, or that the operator has named.
    pub(super) guilty: BTreeSet<(TopicPartition, i64)>,
    /// The pauses without end that are in force, by member.
    pub(super) paused: BTreeSet<(u32, TopicPartition)>,
    /// The message that kills the process, until it has been given up on.
    pub(super) killer: Option<Message>,
    pub(super) last_canary: Option<Offset>,
    pub(super) violation: Option<Violation>,
}

impl Script {
    pub(super) fn new(mut random: Rng) -> Self {
        let (mischief, slowness) = (pick(&mut random, [0.0, 0.01, 0.05]), pick(&mut random, [0, 3, 40]));
        let (guilty, paused) = Default::default();
        Self {
            random,
            mischief,
            slowness,
            seeks_left: 4,
            outage: (Duration::ZERO, false),
            calls: 0,
            guilty,
            paused,
            killer: None,
            last_canary: None,
            violation: None,
        }
    }
}

/// One member's handlers.
#[derive(Clone)]
pub(super) struct Actor {
    pub(super) script: Arc<Mutex<Script>>,
    pub(super) writer: HistoryWriter,
    pub(super) member: u32,
    pub(super) variant: Variant,
    pub(super) outbox: Arc<Outbox>,
}

impl Actor {
    pub(super) fn roll(&self, sides: u64) -> u64 {
        self.script.lock().random.u64(..sides)
    }

    pub(super) fn feels_mischievous(&self) -> bool {
        let mut script = self.script.lock();
        script.random.f64() < script.mischief
    }

    pub(super) fn complain(&self, guarantee: Guarantee, what: String) {
        self.writer.note(self.member, None, &what);
        self.script.lock().violation.get_or_insert(Violation::new(guarantee, what));
    }

    /// Notes the start of a handler call, or with no messages of a hook.
    pub(super) fn call(&self, messages: &[Message], ctx: &Context) -> Call {
        let (offsets, mut script) =
            (messages.iter().map(|message| message.offset().get()).collect::<Vec<_>>(), self.script.lock());
        script.calls += 1;
        let partition = ctx.lane().topic_partition().clone();
        self.writer.write(self.member, &partition, Fact::Started { job: script.calls, offsets });
        Call {
            actor: self.clone(),
            partition,
            job: script.calls,
            unfinished: messages.to_vec(),
            current: None,
            orderly: false,
            buffers: false,
        }
    }
}

impl Observe for Actor {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        if let Event::Skipped { partition, offset, .. } | Event::DeadLettered { partition, offset, .. } = *event {
            self.script
                .lock()
                .killer
                .take_if(|killer| (killer.topic_partition(), killer.offset()) == (partition, offset));
        }
        match *event {
            Event::Error(error) if error.kind() == ErrorKind::CRASH => {
                for innocent in error.messages().iter().filter(|message| !is_killer(message)) {
                    let (partition, offset) = (innocent.topic_partition(), innocent.offset());
                    self.complain(
                        Guarantee::NothingLost,
                        format!("{partition}: offset {offset} was blamed for crashes"),
                    );
                }
            }
            Event::Skipped { offset, filtered: true, .. } if (self.variant.may_drop)(offset) => {}
            Event::Skipped { partition, offset, filtered: true, .. } => {
                self.complain(Guarantee::NothingLost, format!("{partition}: a filter dropped offset {offset}"));
            }
            Event::Skipped { partition, offset, .. } | Event::DeadLettered { partition, offset, .. }
                if !self.script.lock().guilty.contains(&(partition.clone(), offset.get())) =>
            {
                self.complain(
                    Guarantee::NothingLost,
                    format!("{partition}: offset {offset} was given up on, though it never failed"),
                );
            }
            Event::Revoked { partitions, .. } => {
                self.script
                    .lock()
                    .paused
                    .retain(|(member, partition)| *member != self.member || !partitions.contains(partition));
            }
            _ => {}
        }
    }
}

pub(super) fn is_killer(message: &Message) -> bool {
    message.payload().and_then(<[u8]>::first) == Some(&KILLER)
}

/// What a handler does after a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Then {
    GoOn,
    /// It has paused or sought, so it returns `Ok` and the message comes again.
    Return,
}

/// One handler call. Dropping it notes its end, also after a panic or a cancellation.
pub(super) struct Call {
    actor: Actor,
    partition: TopicPartition,
    job: u64,
    unfinished: Vec<Message>,
    current: Option<i64>,
    /// Nothing that it leaves unfinished should keep a stop from getting past it.
    pub(super) orderly: bool,
    /// Under manual offsets, after whose failure no holes are closed until the rewind.
    pub(super) buffers: bool,
}

impl Call {
    fn write(&self, fact: Fact) {
        self.actor.writer.write(self.actor.member, &self.partition, fact);
    }

    /// A message that a truncation has removed must not pass for the one that now has its offset.
    fn offsets(&self, messages: &[Message]) -> Vec<i64> {
        messages
            .iter()
            .filter(|message| self.actor.writer.is_in_log(message))
            .map(|message| message.offset().get())
            .collect()
    }

    /// Its messages up to `offset` are done, or only buffered.
    pub(super) fn passed(&mut self, offset: Offset, done: bool) {
        let count = self.unfinished.partition_point(|message| message.offset() <= offset);
        let (job, offsets) = (self.job, self.offsets(&self.unfinished[..count]));
        self.unfinished.drain(..count);
        self.write(if done { Fact::Done { job, offsets } } else { Fact::Buffered { job, offsets } });
    }

    /// It has marked messages that earlier calls were given.
    pub(super) fn marked(&mut self, messages: &[Message]) {
        self.unfinished.retain(|ours| messages.iter().all(|marked| marked.offset() != ours.offset()));
        self.write(Fact::Done { job: self.job, offsets: self.offsets(messages) });
    }

    pub(super) fn accuse(&self, offset: i64) {
        self.actor.script.lock().guilty.insert((self.partition.clone(), offset));
    }

    /// Spends time on a message, and now and then does something unwelcome.
    pub(super) async fn work(&mut self, message: &Message, ctx: &Context) -> Result<Then, Failure> {
        self.current = Some(message.offset().get());
        if is_killer(message) && self.actor.script.lock().killer.is_some() {
            self.actor.outbox.crash(self.actor.member);
            return std::future::pending().await;
        }
        if self.actor.variant.transactional {
            super::outputs::send(&self.actor, message, ctx).await?;
        }
        let slowness = self.actor.script.lock().slowness;
        if slowness > 0 && self.actor.roll(2) == 0 {
            tokio::time::sleep(Duration::from_millis(self.actor.roll(slowness))).await;
        }
        let (down_until, is_evident) = self.actor.script.lock().outage;
        if self.actor.writer.elapsed() < down_until {
            self.current.take_if(|_| is_evident);
            return Err(if is_evident {
                Failure::unavailable("the service is down")
            } else {
                "it answered 500".into()
            });
        }
        let then = if self.actor.feels_mischievous() { self.misbehave(message, ctx).await } else { Ok(Then::GoOn) };
        if then.is_ok() {
            self.current = None;
        }
        then.map_err(|failure| if self.actor.roll(2) == 0 { failure.at(message) } else { failure })
    }

    async fn misbehave(&mut self, message: &Message, ctx: &Context) -> Result<Then, Failure> {
        let millis = |most| Duration::from_millis(self.actor.roll(most));
        match self.actor.roll(16) {
            0..4 => return Err("the database is away".into()),
            4 => return Err(Failure::retry_after(millis(1500))),
            5 => return Err(Failure::interrupted()),
            // Unlike `panic!`, this prints nothing.
            6 => std::panic::resume_unwind(Box::new("a scripted panic")),
            7 => tokio::time::sleep(millis(40_000)).await,
            8 | 9 => _ = ctx.commit().await,
            10 | 11 => {
                let duration = if self.actor.roll(4) == 0 { FOR_EVER } else { millis(1500) };
                if ctx.pause(duration).is_ok() && duration == FOR_EVER {
                    self.actor.script.lock().paused.insert((self.actor.member, self.partition.clone()));
                }
                self.write(Fact::Hindered);
                return Ok(Then::Return);
            }
            12 if self.take_seek() => {
                _ = ctx.seek(Offset::new(message.offset().get() + 10 - self.actor.roll(40).cast_signed())).await;
                return Ok(Then::Return);
            }
            13 if self.actor.variant.longest_outage.is_some() => {
                let lasts = self.actor.variant.longest_outage.unwrap_or_default() / 100 * self.actor.roll(100) as u32;
                let is_evident = self.actor.roll(2) == 0;
                self.actor.script.lock().outage = (self.actor.writer.elapsed() + lasts, is_evident);
            }
            _ => self.actor.variant.meddle.iter().for_each(|meddle| meddle(ctx, message, self.actor.roll(u64::MAX))),
        }
        Ok(Then::GoOn)
    }

    /// Seeks back are rationed, or a run might never end.
    fn take_seek(&self) -> bool {
        let seeks_left = &mut self.actor.script.lock().seeks_left;
        seeks_left.checked_sub(1).map(|left| *seeks_left = left).is_some()
    }

    /// Fails if the message is poison.
    pub(super) fn digest(&self, message: &Message) -> Result<(), Failure> {
        let failure = match message.payload().and_then(<[u8]>::first) {
            Some(&PERMANENT) => Failure::permanent("poison"),
            Some(&STUBBORN) => Failure::retryable("it fails every time"),
            _ => return Ok(()),
        };
        self.accuse(message.offset().get());
        Err(failure)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.current.into_iter().for_each(|offset| self.accuse(offset));
        if !self.orderly {
            self.offsets(&self.unfinished).into_iter().for_each(|offset| self.write(Fact::Failed { offset }));
            if self.unfinished.is_empty() || self.buffers {
                self.write(Fact::Hindered);
            }
        }
        self.write(Fact::Ended { job: self.job });
    }
}
