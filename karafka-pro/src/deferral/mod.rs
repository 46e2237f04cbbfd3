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
/// The later messages of the same key wait behind it. Other keys go on, and so does the commit. So even on one lane,
/// messages keep their order only within a key, and those without a key keep none.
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
#[derive(Clone, Debug)]
#[must_use]
pub struct Defer {
    topic: Topic,
    after: Duration,
}

impl Defer {
    /// The kind of the error that is reported when the topic can't be used, or has a record that can't be read.
    pub const ERROR: ErrorKind = ErrorKind::new("deferral.error");

    /// Defers to this topic. It must exist with `cleanup.policy=compact`, and have as many partitions as the route's
    /// topic at least. Routes and groups may share one.
    pub fn to(topic: impl Into<Topic>) -> Self {
        Self { topic: topic.into(), after: Duration::from_secs(60) }
    }

    /// A wait of up to this long stays in memory, where it is cheaper, and starts again with a new owner. Default: 1 minute.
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
