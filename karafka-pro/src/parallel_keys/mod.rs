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

    /// Keeps order by what `key` returns. It runs on the listener's thread, so it must be quick,
    /// and it must always give the same for a message.
    ///
    /// If it fails or panics, that is reported, and the message keeps order only with the others
    /// for which it did.
    pub fn by(key: impl for<'a> Fn(&'a Message) -> Result<Key<'a>, Failure> + Send + Sync + 'static) -> Self {
        Self { key: Arc::new(key), concurrency: 100, metadata_limit: 4096 }
    }

    /// Keeps no order.
    pub fn unordered() -> Self {
        Self::by(|_| Ok(Key::NONE))
    }

    /// The most handler calls at once, for the route in this process. Its partitions share them
    /// fairly. A consumer gets up to this many instances in each partition. Default: 100.
    pub fn concurrency(self, calls: usize) -> Self {
        Self { concurrency: calls, ..self }
    }

    /// The most bytes of metadata in a commit: the broker's `offset.metadata.max.bytes`. What
    /// doesn't fit is repeated after a crash. Zero stores none. Default: 4,096.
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
