//! The ways of working through a partition that a scripted simulation picks from.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use karafka_core::extension::{Groups, Split};
use karafka_core::{Context, LaneId, Message, Offset, Route, Source};

use super::order_of_key;
use super::plan::TOPIC;
use crate::history::{Entry, Fact, Guarantee, History, Violation};

type Meddle = Arc<dyn Fn(&Context, &Message, u64) + Send + Sync>;
type Promise = Arc<dyn Fn(&[&Entry], u64) -> Result<(), String> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Partition,
    Key,
    None,
}

/// An extension under [`Simulation::scripted`](super::Simulation::scripted). It must keep the
/// order of messages with one key, unless it is [`unordered`](Self::unordered).
#[derive(Clone)]
#[must_use]
pub struct Variant {
    pub(super) name: String,
    pub(super) apply: Arc<dyn Fn(Route, u64) -> Route + Send + Sync>,
    pub(super) meddle: Option<Meddle>,
    pub(super) order: Order,
    pub(super) may_drop: Arc<dyn Fn(Offset) -> bool + Send + Sync>,
    promises: Vec<Promise>,
    pub(super) transactional: bool,
    pub(super) least_metadata: usize,
    /// The longest that the handlers' dependency is down at a time.
    pub(super) longest_outage: Option<Duration>,
}

impl Variant {
    /// `apply` installs the extension on a route. It also gets a number, the same throughout a
    /// run, from which to pick settings. If the result can't have manual offsets, the run doesn't.
    pub fn new(name: impl Into<String>, apply: impl Fn(Route, u64) -> Route + Send + Sync + 'static) -> Self {
        let (name, apply) = (name.into(), Arc::new(apply));
        Self {
            name,
            apply,
            meddle: None,
            order: Order::Key,
            may_drop: Arc::new(|_| false),
            promises: Vec::new(),
            transactional: false,
            least_metadata: 0,
            longest_outage: None,
        }
    }

    /// It promises no order.
    pub fn unordered(self) -> Self {
        Self { order: Order::None, ..self }
    }

    /// It keeps the order of the whole partition, as one lane does.
    pub fn in_partition_order(self) -> Self {
        Self { order: Order::Partition, ..self }
    }

    /// Its filters may drop the messages at these offsets. Any other that they drop is lost.
    pub fn dropping(self, may_drop: impl Fn(Offset) -> bool + Send + Sync + 'static) -> Self {
        Self { may_drop: Arc::new(may_drop), ..self }
    }

    /// Adds a check of its own. `check` gets what happened to the route's partitions in a run, and
    /// the number that the settings were picked from. The entries end at a truncation, after which an offset
    /// no longer names one message.
    pub fn promising(mut self, check: impl Fn(&[&Entry], u64) -> Result<(), String> + Send + Sync + 'static) -> Self {
        self.promises.push(Arc::new(check));
        self
    }

    /// Handlers call `meddle` now and then, with a random number, to use what the extension adds
    /// to their context.
    pub fn meddling(self, meddle: impl Fn(&Context, &Message, u64) + Send + Sync + 'static) -> Self {
        Self { meddle: Some(Arc::new(meddle)), ..self }
    }

    /// Now and then every call fails, for up to this long. No message may be given up on for `Failure::unavailable`.
    pub fn with_outages(self, longest: Duration) -> Self {
        Self { longest_outage: Some(longest), ..self }
    }

    /// The simulated broker takes at least this many bytes of metadata with a commit. Some seeds otherwise allow only 22.
    pub fn needing_metadata(self, bytes: usize) -> Self {
        Self { least_metadata: bytes, ..self }
    }

    pub(super) fn check_promises(&self, history: &History, dice: u64) -> Result<(), Violation> {
        let is_ours = |entry: &&Entry| entry.partition.as_ref().is_some_and(|partition| partition.topic() == TOPIC);
        let entries = history.entries().iter().take_while(|entry| !matches!(entry.fact, Fact::Truncated { .. }));
        let check = |promise: &Promise| promise(&Vec::from_iter(entries.clone().filter(is_ours)), dice);
        let broken = |what| Violation::new(Guarantee::OwnPromise, format!("{}: {what}", self.name));
        self.promises.iter().try_for_each(check).map_err(broken)
    }

    pub(super) fn with_transactions(self) -> Self {
        Self { transactional: true, order: Order::Partition, ..self }
    }

    pub(super) fn built_in() -> [Self; 2] {
        [
            Self::new("one lane", |route, _| route).in_partition_order(),
            Self::new("a plain partitioner", |route, dice| route.partitioner(move |_| ByKey(2 + dice % 4))),
        ]
    }
}

impl fmt::Debug for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Variant").field(&self.name).finish()
    }
}

/// So many lanes.
struct ByKey(u64);

impl Split for ByKey {
    fn split(&mut self, messages: &[Message], _: &Source) -> Groups {
        let number = |message: &Message| order_of_key(message).unwrap_or(message.offset().get().unsigned_abs());
        messages.iter().map(|message| LaneId::new((number(message) % self.0) as u16)).collect()
    }
}
