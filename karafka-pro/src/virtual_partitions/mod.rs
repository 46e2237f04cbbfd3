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
/// let by_tenant = VirtualPartitions::by(|message| Ok(message.header("tenant").and_then(|header| header.value()).into()));
/// let route = Route::each("events", |_: Message, _: Context| async { Ok(()) })
///     .virtual_partitions(by_tenant.max_partitions(16));
/// ```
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
    /// Keeps order by the message's own key. Messages without one are spread evenly.
    pub fn by_key() -> Self {
        Self::by(record_key)
    }

    /// Keeps order by what `key` returns. It runs on the listener's thread, maybe more than once
    /// for a message, so it must be quick and always give the same.
    ///
    /// If it fails or panics, that is reported, and the messages being split run on lane 0 alone.
    pub fn by(key: impl for<'a> Fn(&'a Message) -> Result<Key<'a>, Failure> + Send + Sync + 'static) -> Self {
        Self { key: Arc::new(key), reducer: None, max_partitions: 8, max_ahead: None, balanced: false, enabled: true }
    }

    /// The number of lanes, and so of consumer instances, in each partition. Default: 8.
    pub fn max_partitions(self, lanes: usize) -> Self {
        Self { max_partitions: lanes, ..self }
    }

    /// Replaces the hash that picks a key's lane. It gets the key and
    /// [`max_partitions`](Self::max_partitions), and must return a lower number.
    pub fn reducer(self, reduce: impl Fn(&[u8], usize) -> Result<usize, Failure> + Send + Sync + 'static) -> Self {
        Self { reducer: Some(Arc::new(reduce)), ..self }
    }

    /// Deals keys to the least loaded lane, which evens out a few keys or uneven ones. A key stays
    /// on its lane only while it has unfinished messages, so an instance can't keep state by key.
    pub fn balanced(self) -> Self {
        Self { balanced: true, ..self }
    }

    /// How many messages past the oldest unfinished one the lanes may be given. More evens out
    /// lanes of unequal speed; fewer leaves less for a stop to finish, and for a crash to repeat.
    /// Default: twice `max_partitions` times the route's `max_messages`, and at least 1,000.
    pub fn max_ahead(self, messages: usize) -> Self {
        Self { max_ahead: Some(messages), ..self }
    }

    /// With false, each partition has one lane, as if this were not set. For a switch in settings.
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
