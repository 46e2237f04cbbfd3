//! Deferral: long waits move to a compacted topic, with the later messages of their keys behind them.

mod format;
mod index;
mod store;
mod takeover;

use std::sync::Arc;
use std::time::Duration;

use karafka_core::extension::{Deferral, DeferredStore, Setting, StoreContext, StoredWait};
use karafka_core::{ErrorKind, Message, Topic};

use store::Store;

/// Moves a wait that is too long for memory to a compacted topic, where it survives restarts, rebalances and crashes
/// with its due time and its attempts. That goes for a backoff, `retry_after` and `retry_at`.
///
/// The later messages of the same key wait behind the deferred one. Other keys go on, and the commit passes each
/// deferred message once its copy is acknowledged. So even on one lane, messages keep their order only within a key,
/// and those without a key keep none. With [`ParallelKeys`](crate::ParallelKeys), the key is what the key function
/// returns.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// let (minute, hour) = (Duration::from_secs(60), Duration::from_secs(3600));
/// let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) })
///     .backoff(Backoff::exponential(minute / 60, 6 * hour))
///     .defer(Defer::to("orders.deferred").after(minute));
/// ```
///
/// When a message is due, and never earlier, the handler gets the original: its topic, partition, offset, timestamp,
/// key, payload and headers. A dead letter is made from the original too. The copy is erased when the message is done.
/// Filters treat a due message as a retry, so it counts towards a throttle and can expire.
///
/// # Batches
///
/// A failure that names a message with [`Failure::at`](karafka_core::Failure::at) defers that message. A failure that
/// names none defers all the batch's unmarked messages. Due messages may come back in other batches than they left in.
///
/// # What stays in memory
///
/// A wait of up to [`after`](Self::after) stays in memory, and so does a stuck message. But a message that has come
/// from the deferral topic and fails again goes back there in two more cases:
///
/// - The due messages have filled their room in memory. The message then goes back however short its wait is.
/// - The partition is handed over, and its commit can't list the done offsets. The key's later messages can then follow
///   the message, so that the next owner doesn't repeat the work done beyond them. The message keeps the rest of its
///   wait, or is due at once if it was stuck, since the next owner may have the fix. A message that is blamed for
///   crashing the process doesn't go back.
///
/// # Commands and seeks
///
/// These are the methods of [`PartitionHandle`](karafka_core::PartitionHandle), which operators' commands use too.
///
/// - `retry_now` leaves deferred messages alone.
/// - `retry_waiting_now` makes all the partition's deferred messages due. The topic keeps the old times, so a new owner
///   goes by those for any message that hasn't run.
/// - `skip` and `dead_letter` take the original offset. If an earlier message of the key is deferred, they are refused
///   with an error that names it.
/// - A `seek` forward discards no deferred message. Each still runs at its time.
/// - After a `seek` back, a deferred message that is fetched again goes on waiting, and runs once. No deferred message
///   runs until the partition has been read past it.
///
/// # A new owner
///
/// Before a partition's new owner starts any job, it reads the deferral topic's partition of the same number and
/// commits once. The partition's state is `Positioning` meanwhile, which includes waiting for any transaction that is
/// open on the deferral topic. The commit fences earlier owners, so a copy that is stored late by a member that has
/// lost the partition brings no message back.
///
/// # Limits
///
/// - Only the deferral topic knows what waits. If you remove `defer`, or change its topic or the route's consumer
///   group, the messages there never run. Wait until `deferred` is 0 in each partition's status.
/// - Stop the app while you restore or mirror records into a deferral topic. Copies that arrive under a running owner
///   look like a former owner's late writes, so the next owner reports and erases them.
/// - If a member that has lost the partition postpones a message late, the next owner goes by that time and those
///   attempts.
/// - Each deferred message has an index entry in memory, outside the memory budget. Due messages may take the
///   partition's share of the budget or twice the route's `max_bytes`, whichever is less, and one message more.
/// - `build()` refuses deferral together with manual offsets, transactions, `start_from`, virtual partitions, a
///   partitioner or a producer that isn't idempotent.
#[derive(Clone, Debug)]
#[must_use]
pub struct Defer {
    topic: Topic,
    after: Duration,
}

impl Defer {
    /// The kind of the error that is reported when the topic can't be used, or has a record that can't be read.
    ///
    /// - If the topic is missing, lacks the partition, can't be read or has another `cleanup.policy` than `compact`
    ///   (even `compact,delete`), the partition is `Stalled` and its status's `error` says why. The partition starts
    ///   once that is fixed.
    /// - If a later write or read fails, the partition is `Stuck` while the request is retried. No commit passes a
    ///   message that isn't stored.
    /// - A record that is foreign, damaged or of a later version is left where it is, and the other messages go on. The
    ///   message of a damaged copy doesn't run.
    pub const ERROR: ErrorKind = ErrorKind::new("deferral.error");

    /// Defers to this topic. It must exist on the producer's cluster with `cleanup.policy=compact`, and have at least
    /// as many partitions as the route's topic, so add partitions to it first. Routes and groups may share one.
    /// `build()` refuses the route's own topic and its dead letter queue.
    ///
    /// The command `topics migrate` creates the topic if it is missing. Declare the topic on the app to have it kept in
    /// step too, or if the route has a pattern or is on another cluster.
    pub fn to(topic: impl Into<Topic>) -> Self {
        Self { topic: topic.into(), after: Duration::from_secs(60) }
    }

    /// A wait of up to this long stays in memory, where it is cheaper, and starts again with a new owner. Default: 1
    /// minute.
    pub fn after(self, wait: Duration) -> Self {
        Self { after: wait, ..self }
    }
}

impl Deferral for Defer {
    fn settings(&self) -> Vec<Setting<'_, dyn Deferral>> {
        vec![Setting::duration("defer.after", self.after, |wait| Arc::new(self.clone().after(wait)) as _)]
    }

    fn topic(&self) -> Option<&Topic> {
        Some(&self.topic)
    }

    fn longest_in_memory(&self) -> Duration {
        self.after
    }

    fn read(&self, record: &Message, consumer_group: &str) -> Option<StoredWait> {
        format::read_wait(record, consumer_group)
    }

    fn open(&self, context: StoreContext) -> Box<dyn DeferredStore> {
        Box::new(Store::new(&self.topic, context))
    }
}
