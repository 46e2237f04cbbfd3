//! Moving long waits out of memory, so that they outlast the assignment and hold no commit back.

use std::borrow::Cow;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, SystemTime};

use super::Setting;
use crate::model::commit_metadata::Fence;
use crate::model::error::InvalidSetting;
use crate::model::failure::Failure;
use crate::model::message::{Message, Offset, Topic, TopicPartition};
use crate::model::time::Now;
use crate::producer::{Logs, Producer};
use crate::routing::handler::Scope;
use crate::telemetry::events::Source;

/// Where a route keeps the messages that wait for long.
pub trait Deferral: Send + Sync + 'static {
    /// The topic that they are kept in. Patterns leave it out. `None` if they are read back from the route's own.
    fn topic(&self) -> Option<&Topic>;

    /// A wait of up to this long stays in memory, unless its message came from the store and others need the room.
    fn longest_in_memory(&self) -> Duration;

    /// The settings that `build()` should refuse, an operator's changes included. Default: none.
    fn check(&self) -> Vec<InvalidSetting> {
        Vec::new()
    }

    /// What an operator may change. Default: nothing.
    fn settings(&self) -> Vec<Setting<'_, dyn Deferral>> {
        Vec::new()
    }

    /// Reads a record of its topic for an operator's search. `None` for one that is damaged, or not this group's. A
    /// tombstone is not passed: it erases the record with its key. Default: `None`.
    fn read(&self, record: &Message, consumer_group: &str) -> Option<StoredWait> {
        let _ = (record, consumer_group);
        None
    }

    /// Called for each assignment, once the group's commit has been read. So the topic has every message that the
    /// commit counts as deferred.
    fn open(&self, context: StoreContext) -> Box<dyn DeferredStore>;
}

/// One partition's deferred messages, each with the later messages of its key behind it.
///
/// The framework hands a message over with [`defer`](Self::defer) or [`intercept`](Self::intercept). If it came from
/// the partition, the commit stays behind it until the store says that it is [stored](StoreEvent::Stored). The store
/// gives it back when it is [due](StoreEvent::Due), and the framework then [finishes](Self::finish) it or hands it
/// over again.
///
/// Give a key's messages back in offset order. Give a stored message back only if [`StoreLimits::allows`] its offset and
/// [`StoreLimits::available_bytes`] isn't zero. Giving back a message that isn't allowed stops the app.
pub trait DeferredStore: Send + 'static {
    /// Does what can be done without waiting, and returns the next event. It is called until it returns `None`, and
    /// again after each [wake](StoreContext::waker) and at [`StoreStatus::poll_at`].
    fn poll(&mut self, limits: &StoreLimits<'_>) -> Option<StoreEvent>;

    /// Asked before a message goes into a job. Returns true, and takes the message, if it is deferred already or must
    /// wait behind an earlier one of its key.
    fn intercept(&mut self, message: &Message, now: Now) -> bool;

    /// Takes a message that must wait until `due`.
    fn defer(&mut self, deferred: Deferred, due: SystemTime);

    /// A message that was due is done.
    fn finish(&mut self, offset: Offset);

    /// The partition has moved, and the framework has forgotten the messages that were due and those that weren't
    /// stored yet.
    fn reset(&mut self);

    /// For an operator: makes one message due now, or all of them. Returns whether there is any such message.
    ///
    /// # Errors
    /// The earlier message of its key, behind which the message must go on waiting.
    fn make_due(&mut self, offset: Option<Offset>, now: Now) -> Result<bool, Offset>;

    /// The partition is being given up. From now on the store writes whatever it takes, and gives nothing back.
    fn leave(&mut self);

    /// It is asked often, so it must be cheap.
    fn status(&self) -> StoreStatus;
}

/// A message that waits, with its history.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Deferred {
    /// The message, with its own topic and offset.
    pub message: Message,
    /// Its failures that count towards `max_retries`.
    pub attempts: u32,
    /// Its failures that don't, and that make its backoff grow too.
    pub uncounted: u32,
}

impl Deferred {
    /// The arguments are the fields, in their order.
    pub fn new(message: Message, attempts: u32, uncounted: u32) -> Self {
        Self { message, attempts, uncounted }
    }
}

/// What one record of a deferral topic says: that a message waits, or that it now waits for longer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredWait {
    /// The message's own partition.
    pub partition: TopicPartition,
    /// The message's own offset.
    pub offset: Offset,
    /// The message, if this record has it.
    pub message: Option<Message>,
    /// When it may run, unless an earlier message of its key still waits.
    pub due: SystemTime,
    /// Its failures that count towards `max_retries`.
    pub attempts: u32,
}

impl StoredWait {
    /// A record without the message.
    pub fn new(partition: TopicPartition, offset: Offset, due: SystemTime, attempts: u32) -> Self {
        Self { partition, offset, message: None, due, attempts }
    }
}

/// Something that a [`DeferredStore`] tells the framework.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum StoreEvent {
    /// A message from the partition is safe in the store, so the commit may pass it.
    Stored(Offset),
    /// A message should run. Those of one key must come in offset order.
    Due(Deferred),
}

/// How a [`DeferredStore`] is doing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StoreStatus {
    /// It knows all that earlier owners have deferred. No job starts before.
    pub is_loaded: bool,
    /// It waits for a broker to acknowledge a write. So does a handover.
    pub is_writing: bool,
    /// How many messages it has.
    pub messages: u64,
    /// When the first of those that haven't been given back is due, or was.
    pub next_due: Option<SystemTime>,
    /// How soon to poll it without a wake.
    pub poll_at: Option<SystemTime>,
    /// Why it can't read or write, for as long as that lasts.
    pub error: Option<Failure>,
    /// What the group's commits are to carry. A new one is [committed](StoreLimits::committed_fence) at once. While this is
    /// `None`, they carry the [last owner's](StoreContext::last_fence).
    pub fence: Option<Fence>,
}

/// Which messages a [`DeferredStore`] may give back.
#[derive(derive_more::Debug)]
pub struct StoreLimits<'a> {
    pub(crate) now: Now,
    pub(crate) room: usize,
    pub(crate) committed_fence: Option<Fence>,
    #[debug(skip)]
    pub(crate) allows: &'a dyn Fn(Offset) -> bool,
}

impl StoreLimits<'_> {
    /// The time. Use it in place of the system's clocks.
    pub fn now(&self) -> Now {
        self.now
    }

    /// The bytes that the memory budget has left for messages from the store. One more fits while this isn't zero.
    pub fn available_bytes(&self) -> usize {
        self.room
    }

    /// The store's last [fence](StoreStatus::fence) that the group has accepted. So the partition had no later owner
    /// yet when the store named it.
    pub fn committed_fence(&self) -> Option<Fence> {
        self.committed_fence
    }

    /// Whether a stored message may be given back. It may not until the partition has been read past it, since an
    /// earlier message of its key may come again.
    pub fn allows(&self, offset: Offset) -> bool {
        (self.allows)(offset)
    }
}

/// What a [`DeferredStore`] works with.
#[derive(Clone, Debug)]
pub struct StoreContext {
    pub(crate) scope: Arc<Scope>,
    pub(crate) source: Source,
    pub(crate) waker: Waker,
    pub(crate) writer: NonZeroU32,
    pub(crate) last_fence: Option<Fence>,
}

impl StoreContext {
    /// The partition whose messages it keeps.
    pub fn partition(&self) -> &TopicPartition {
        self.scope.partition()
    }

    /// The group that the partition is consumed in.
    pub fn consumer_group(&self) -> &str {
        self.scope.services.group.consumer_group()
    }

    /// A random number that names this assignment.
    pub fn writer(&self) -> NonZeroU32 {
        self.writer
    }

    /// The fence that the group's commit has for the store's topic.
    pub fn last_fence(&self) -> Option<Fence> {
        self.last_fence
    }

    /// The app's producer.
    pub fn producer(&self) -> &Producer {
        &self.scope.services.producer
    }

    /// Reads what the producer has written.
    pub fn logs(&self) -> &Arc<dyn Logs> {
        &self.scope.services.logs
    }

    /// For reporting errors.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Has the store polled.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// The key by which a message keeps its order on this route, if it has one.
    pub fn ordering_key<'a>(&self, message: &'a Message) -> Option<Cow<'a, [u8]>> {
        self.scope.route.ordering_key(message)
    }
}
