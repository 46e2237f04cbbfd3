//! Virtual partitions: a fixed number of lanes in each partition, which collapse into one to get
//! past a failure.

mod balance;
mod collapse;
mod coordinator;
mod partitioner;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use karafka_core::extension::{Coordinate, RouteOutline, Setting, Strategy};
use karafka_core::{Failure, InvalidSetting, Message, TopicPartition};

pub(crate) use collapse::Collapse;
pub use coordinator::Coordinator;
pub use partitioner::Partitioner;

use crate::key::{Key, KeyFunction, record_key};

type Reducer = Arc<dyn Fn(&[u8], usize) -> Result<usize, Failure> + Send + Sync>;

/// Spreads each partition over lanes that run side by side. Messages with one key keep their order.
///
/// ```
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// let by_tenant =
///     VirtualPartitions::by(|message| Ok(message.header("tenant").and_then(|header| header.value()).into()));
/// let route = Route::each("events", |_: Message, _: Context| async { Ok(()) })
///     .virtual_partitions(by_tenant.max_partitions(16));
/// ```
///
/// Each lane runs one job at a time, and doesn't wait for the other lanes between batches. The commit is the first
/// unfinished offset of any lane. [`AppBuilder::concurrency`](karafka_core::AppBuilder::concurrency) caps the lanes'
/// jobs too.
///
/// A lane's consumer instance is created when it is first needed, and gets its own hooks. A mark covers only its own
/// lane's messages, but a pause or a seek applies to the whole partition.
/// [`Context::synchronize`](karafka_core::Context::synchronize) is a lock that a partition's lanes share.
///
/// # Collapse
///
/// When a job fails, even with `retry_after`, its partition collapses into one lane:
///
/// 1. No new job starts, and the running jobs end.
/// 2. After the backoff, the unfinished messages run on lane 0 in offset order. Finished messages are left out.
/// 3. Past the highest offset that had been given to a job, the lanes spread again.
///
/// Only a collapsed run dead-letters or skips a message, so a poison message is tried at least twice and costs one
/// backoff. Other partitions are unaffected, and a seek ends a collapse. A handler can ask for a collapse with
/// [`collapse_until`](crate::ContextExt::collapse_until).
///
/// # With manual offsets
///
/// Each lane's consumer may hold unmarked messages in a buffer, and the flushes must keep each key's order. So:
///
/// - A collapse begins and ends with empty buffers. If any message is unmarked at either point, the instances are
///   recreated and the unmarked messages are delivered again.
/// - A collapse lasts until its messages are marked.
/// - During a stop or a revocation, buffers can't be emptied that way. If a handler asks for a collapse then and any
///   message is unmarked, the keys stay on their lanes and one job runs at a time.
/// - A failure recreates every lane's instance, and the partition goes back to the lowest unmarked offset of any lane.
///   Marked messages above that offset are delivered again only if a lane has more than 1,024 separate runs of unmarked
///   offsets.
///
/// # Limits
///
/// - During a collapse, lane 0's instance gets every lane's keys. A consumer that keeps state by key must check
///   [`is_collapsed`](crate::ContextExt::is_collapsed).
/// - A stop or a revocation finishes the messages below the highest finished one, within its deadline. It waits for no
///   retry, so the next owner repeats what was done beyond a failing message.
/// - `build()` refuses virtual partitions together with parallel keys, deferral, transactions or `start_from`.
#[derive(Clone)]
#[must_use]
pub struct VirtualPartitions {
    key: KeyFunction,
    reducer: Option<Reducer>,
    max_partitions: usize,
    max_ahead: Option<usize>,
    balanced: bool,
    enabled: bool,
}

impl VirtualPartitions {
    /// Keeps order by the message's own key. Messages without a key are dealt to the lanes in turn.
    pub fn by_key() -> Self {
        Self::by(record_key)
    }

    /// Keeps order by what `key` returns. The function runs on the listener's thread, maybe more than once for a
    /// message, so it must be quick and always give a message the same key.
    ///
    /// If the function fails or panics, that is reported as [`Partitioner::ERROR`]. The messages that were being split,
    /// up to the route's `max_messages`, then run on lane 0, after all earlier work and before any later work. With
    /// manual offsets they cause a collapse instead.
    pub fn by(key: impl for<'a> Fn(&'a Message) -> Result<Key<'a>, Failure> + Send + Sync + 'static) -> Self {
        Self { key: Arc::new(key), reducer: None, max_partitions: 8, max_ahead: None, balanced: false, enabled: true }
    }

    /// The number of lanes, and so of consumer instances, in each partition. From 1 to 65,535. Default: 8.
    ///
    /// A key's lane is its XXH3 hash modulo this number, which is the same in every process and release. So changing
    /// the number moves keys to other lanes. With one lane, the route runs like a plain one and never collapses.
    pub fn max_partitions(self, lanes: usize) -> Self {
        Self { max_partitions: lanes, ..self }
    }

    /// Replaces the hash that picks a key's lane. It gets the key and
    /// [`max_partitions`](Self::max_partitions), and must return a lower number.
    ///
    /// A failure, a panic or a number out of range is treated like a failure of the [key function](Self::by).
    pub fn reducer(self, reduce: impl Fn(&[u8], usize) -> Result<usize, Failure> + Send + Sync + 'static) -> Self {
        Self { reducer: Some(Arc::new(reduce)), ..self }
    }

    /// Deals keys to the least loaded lane, which evens out a few keys or uneven ones. A key stays
    /// on its lane only while it has unfinished messages, so an instance can't keep state by key.
    ///
    /// `build()` refuses this setting together with a [`reducer`](Self::reducer) or manual offsets.
    pub fn balanced(self) -> Self {
        Self { balanced: true, ..self }
    }

    /// How many messages the lanes may be given, counted from the oldest unfinished one. A slow key holds up the other
    /// lanes once they are this far ahead.
    ///
    /// A larger number evens out lanes of unequal speed. A smaller one leaves less for a stop to finish, for a crash to
    /// repeat and for a collapse to get through. Default: twice `max_partitions` times the route's `max_messages`, and
    /// at least 1,000.
    pub fn max_ahead(self, messages: usize) -> Self {
        Self { max_ahead: Some(messages), ..self }
    }

    /// With false, each partition has one lane and never collapses, as on a plain route. This is meant for a switch in
    /// your settings, so `build()` still refuses what can't be used with virtual partitions. Default: true.
    pub fn enabled(self, enabled: bool) -> Self {
        Self { enabled, ..self }
    }

    /// The number of lanes in use.
    fn lanes(&self) -> u16 {
        if self.enabled { u16::try_from(self.max_partitions).unwrap_or(u16::MAX).max(1) } else { 1 }
    }
}

impl Strategy for VirtualPartitions {
    fn settings(&self) -> Vec<Setting<'_, dyn Strategy>> {
        let change = |lanes| Arc::new(self.clone().max_partitions(lanes)) as _;
        vec![Setting::count("virtual_partitions.max_partitions", self.max_partitions, change)]
    }

    fn coordinate(&self, _: &TopicPartition) -> Box<dyn Coordinate> {
        Box::new(Coordinator::new(self))
    }

    fn ordering_key<'a>(&self, message: &'a Message) -> Option<Cow<'a, [u8]>> {
        Failure::catch(|| (self.key)(message)).ok()?.ok()?.into_bytes()
    }

    fn check(&self, route: &RouteOutline) -> Vec<InvalidSetting> {
        let checks = [
            (!(1..=usize::from(u16::MAX)).contains(&self.max_partitions), "max_partitions", "must be from 1 to 65535"),
            (self.max_ahead == Some(0), "max_ahead", "must be at least 1"),
            (
                self.balanced && self.reducer.is_some(),
                "balanced",
                "picks lanes by load, so it can't have a reducer too",
            ),
            (
                self.balanced && route.has_manual_offsets(),
                "balanced",
                "cannot be used with manual offsets: a key could change lanes while its earlier messages wait in a buffer",
            ),
        ];
        let wrong = checks.into_iter().filter(|(wrong, ..)| *wrong);
        wrong.map(|(_, setting, reason)| InvalidSetting::new(format!("virtual_partitions.{setting}"), reason)).collect()
    }
}

impl fmt::Debug for VirtualPartitions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VirtualPartitions")
            .field("lanes", &self.lanes())
            .field("balanced", &self.balanced)
            .finish_non_exhaustive()
    }
}
