//! Parallel keys: any free slot takes any key that has a message ready.

mod chains;
mod scheduler;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use karafka_core::extension::{Coordinate, RouteOutline, Setting, Strategy};
use karafka_core::{ErrorKind, Failure, InvalidSetting, Message, TopicPartition};

use crate::key::{Key, KeyFunction, record_key};
use scheduler::Scheduler;

/// Handles many keys of a partition at once, each in order. For handlers that wait on I/O.
///
/// A slow or failing key holds up only itself. Commits carry the offsets that are done beyond
/// them, so finished work isn't repeated after a restart, even behind a stuck key.
///
/// ```
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) })
///     .parallel_keys(ParallelKeys::by_key().concurrency(1000));
/// ```
///
/// The route has [`concurrency`](Self::concurrency) slots, and any free slot takes any key that has a message ready,
/// oldest first.
///
/// # What a handler gets
///
/// - An async per-message handler gets one message in each call. Calls that don't wait share a job, and when one does
///   wait, the job's other keys go to other slots. With 64 slots or more and four ready keys for each, a slot takes
///   four keys at once. It gives them back if a call takes twice as long as the last, or 250 ms.
/// - A batch has many keys, each in order. No key is in two running batches.
/// - A consumer gets batches in the same way, with an instance for each slot in use. A key may go to any instance.
/// - A blocking handler takes a thread for each running call.
///
/// # Failures
///
/// The partition never collapses. A failure or a `retry_after` parks that key, with its later messages, and frees the
/// slot. Attempts, dead letters and outages work as on one lane.
///
/// A batch that fails without naming a message is narrowed down at once, so that its other keys wait for no backoff.
/// Naming the message with [`Failure::at`] saves those extra runs. A `retry_after` that names no message parks all the
/// batch's keys.
///
/// # Restarts
///
/// The next owner of a partition leaves out the offsets that the commit's metadata lists as done, whether it follows a
/// crash, a stop or a rebalance. A seek, or a reset with Kafka's tools, discards the list.
/// [`metadata_limit`](Self::metadata_limit) says what happens when the list doesn't fit.
///
/// # A stuck key
///
/// A stuck key holds the commit back, so the lag that Kafka reports grows while other keys flow. An alert or an
/// autoscaler that reads the group's lag then sees finished work as backlog, and should read `remaining` instead. These
/// fields of [`PartitionStatus`](karafka_core::PartitionStatus) tell the two apart:
///
/// | Field | Meaning |
/// |---|---|
/// | `lag` | The offsets from the commit to the end, done or not. |
/// | `remaining` | The work that is left: the lag, less what is done. |
/// | `blocker` | The message that holds the commit back: its key, offset, age, attempts and last error. |
/// | `memory_full` | Whether waiting messages take all the memory that the partition can get. |
///
/// A [`PartitionHandle`](karafka_core::PartitionHandle) can skip or dead-letter the blocking message.
///
/// # Limits
///
/// - Finished messages leave memory, but a stuck key's later messages stay. When they fill the memory budget, the
///   partition reads no further. If the key is failing, that is reported once, as `partition.stuck`.
///   [`Defer`](crate::Defer) moves a key with a long wait out of memory.
/// - Retention doesn't wait for a stuck key. If it removes the committed offset, the next owner starts out of range and
///   forgets what was done.
/// - Keys are told apart by a 64-bit hash. Two keys with the same hash are ordered as one.
/// - `build()` refuses parallel keys together with virtual partitions, manual offsets, transactions or `start_from`.
#[derive(Clone)]
#[must_use]
pub struct ParallelKeys {
    key: KeyFunction,
    concurrency: usize,
    metadata_limit: usize,
}

impl ParallelKeys {
    /// The kind of the error that is reported when a key function fails or panics.
    pub const ERROR: ErrorKind = ErrorKind::new("parallel_keys.key.error");

    /// Keeps order by the message's own key. Messages without one are unordered.
    pub fn by_key() -> Self {
        Self::by(record_key)
    }

    /// Keeps order by what `key` returns. The function runs on the listener's thread, maybe more than once for a
    /// message, so it must be quick and always give a message the same key.
    ///
    /// If the function fails or panics, that is reported as [`ERROR`](Self::ERROR), and the message keeps order only
    /// with the other messages for which the function failed.
    pub fn by(key: impl for<'a> Fn(&'a Message) -> Result<Key<'a>, Failure> + Send + Sync + 'static) -> Self {
        Self { key: Arc::new(key), concurrency: 100, metadata_limit: 4096 }
    }

    /// Keeps no order.
    pub fn unordered() -> Self {
        Self::by(|_| Ok(Key::NONE))
    }

    /// The most handler calls at once, for the route in this process. A consumer gets up to this many instances in each
    /// partition. From 1 to 65,535. Default: 100.
    ///
    /// A freed slot goes to the waiting partition with the fewest jobs. Up to a sixteenth of the slots are kept for
    /// idle partitions, one for each, so that a partition whose handlers hang can't take them all.
    /// [`AppBuilder::concurrency`](karafka_core::AppBuilder::concurrency) caps the route's jobs too.
    pub fn concurrency(self, calls: usize) -> Self {
        Self { concurrency: calls, ..self }
    }

    /// The most bytes of metadata in a commit, up to 32,767. Match the broker's `offset.metadata.max.bytes`. With zero,
    /// commits list no done offsets. Default: 4,096.
    ///
    /// # When the done offsets don't fit
    ///
    /// The commit names the waiting keys instead, of which about 650 fit by default. The next owner reads that range of
    /// the log once to find their messages. If its key function or the log has changed, it reports that and handles the
    /// whole range again. Keys can't be named while the range has a message that a filter dropped, or that an operator
    /// skipped before its turn.
    ///
    /// If the keys don't fit either, the commit describes the lowest offsets, and the next owner would repeat the rest.
    /// That shows in the `error` of the partition's status, and is reported as `commit.metadata`.
    ///
    /// If the broker rejects a commit for its size, that is reported as `commit.error`. The commit is sent again
    /// without the list, and later commits have at most half as much metadata.
    pub fn metadata_limit(self, bytes: usize) -> Self {
        Self { metadata_limit: bytes, ..self }
    }
}

impl Strategy for ParallelKeys {
    fn settings(&self) -> Vec<Setting<'_, dyn Strategy>> {
        vec![
            Setting::count("parallel_keys.concurrency", self.concurrency, |calls| {
                Arc::new(self.clone().concurrency(calls)) as _
            }),
            Setting::size("parallel_keys.metadata_limit", self.metadata_limit, |bytes| {
                Arc::new(self.clone().metadata_limit(bytes)) as _
            }),
        ]
    }

    fn coordinate(&self, _: &TopicPartition) -> Box<dyn Coordinate> {
        Box::new(Scheduler::new(Arc::clone(&self.key), self.concurrency))
    }

    fn check(&self, route: &RouteOutline) -> Vec<InvalidSetting> {
        let checks = [
            (
                !(1..=usize::from(u16::MAX)).contains(&self.concurrency),
                "parallel_keys.concurrency",
                "must be from 1 to 65535",
            ),
            (
                self.metadata_limit > i16::MAX as usize,
                "parallel_keys.metadata_limit",
                "must be at most 32767, the longest string in Kafka's protocol",
            ),
            (
                route.has_manual_offsets(),
                "parallel_keys",
                "cannot be used with manual offsets: a key could change slots while its earlier messages wait in a buffer",
            ),
        ];
        checks
            .into_iter()
            .filter(|(wrong, ..)| *wrong)
            .map(|(_, setting, reason)| InvalidSetting::new(setting, reason))
            .collect()
    }

    fn concurrency(&self) -> Option<usize> {
        Some(self.concurrency)
    }

    fn done_offsets_limit(&self) -> usize {
        self.metadata_limit
    }

    fn orders_by_key(&self) -> bool {
        true
    }

    fn ordering_key<'a>(&self, message: &'a Message) -> Option<Cow<'a, [u8]>> {
        let key = Failure::catch(|| (self.key)(message)).and_then(|key| key);
        // The messages whose key is unknown keep their order among themselves.
        key.map_or(Some(Cow::Borrowed(&[])), Key::into_bytes)
    }
}

impl fmt::Debug for ParallelKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParallelKeys").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}
