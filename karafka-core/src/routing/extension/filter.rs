//! Dropping, holding back, seeking and pacing before messages reach a handler.

use std::any::Any;
use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Setting;
use crate::model::error::InvalidSetting;
use crate::model::message::{Message, SeekTarget, TopicPartition};
use crate::model::statistics::PartitionStatistics;
use crate::model::time::Now;
use crate::routing::handler::Scope;

/// Decides on one partition's messages: in offset order when a lane is ready for more, and again
/// whenever one is put into a job. Each method's default lets everything through.
///
/// A route's filters are asked in the order that they were added, until one drops the message.
/// Otherwise the lowest seek wins, then the shortest hold. Filters decide nothing while a handler's
/// or an operator's pause or seek is in force.
///
/// ```
/// use karafka_core::extension::{Filter, FilterContext, Verdict};
/// use karafka_core::prelude::*;
///
/// struct NoTombstones;
///
/// impl Filter for NoTombstones {
///     fn check(&mut self, message: &Message, _: &FilterContext<'_>) -> Verdict {
///         if message.payload().is_some() { Verdict::Pass } else { Verdict::Drop }
///     }
/// }
///
/// let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) }).filter(|_| NoTombstones);
/// ```
///
/// If one filter seeks to an offset and another to a time, the first of the two seeks wins. A message that is fetched
/// again, as after a seek or a shortage of memory, is checked again.
///
/// # Limits
/// A filter can't make a partition spin:
/// - If a filter holds one message again and again, each hold lasts at least an eighth of the earlier holds together.
///   That minimum grows from 1 ms to 100 ms.
/// - If the partition has meanwhile given its memory back, asking again takes a fetch. Each hold then lasts as long as
///   all the earlier holds, up to 30 s. [`allowance`](Self::allowance) needs no message, and has no such limit.
/// - If a filter seeks back, or to its own message, and the partition has got no further than the last time, a
///   `position.error` is reported. The partition is held for 100 ms, doubling up to 30 s.
/// - If a filter seeks out of range, that is reported, and the filter is asked again after a second.
#[allow(unused_variables, reason = "the defaults name their arguments for the reader")]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a filter",
    note = "`Route::filter` takes no predicate: its closure gets a partition, and returns a value that implements `Filter`"
)]
pub trait Filter: Send + 'static {
    /// The verdict on a message. Until it has [`passed`](Self::passed), it may be asked about again.
    fn check(&mut self, message: &Message, cx: &FilterContext<'_>) -> Verdict {
        Verdict::Pass
    }

    /// Every filter has passed the message. One that is fetched again passes again.
    fn passed(&mut self, message: &Message, cx: &FilterContext<'_>) {}

    /// Asked each time a message that has passed is about to be handed out, retries included.
    /// False drops it.
    fn keep(&mut self, message: &Message, cx: &FilterContext<'_>) -> bool {
        true
    }

    /// For how long the answer of [`keep`](Self::keep) holds, if not for ever. After that the job
    /// begins no more handler calls, and what it has left is asked about again.
    fn keep_for(&mut self, message: &Message, cx: &FilterContext<'_>) -> Option<Duration> {
        None
    }

    /// How many messages may be handed out now, retries included. It is asked only when one is
    /// waiting. The lowest number wins, and over that the shortest wait.
    fn allowance(&mut self, cx: &FilterContext<'_>) -> Allowance {
        Allowance::Unlimited
    }

    /// A message was put into a job, while some filter's allowance was a number.
    fn handed_out(&mut self, message: &Message, cx: &FilterContext<'_>) {}

    /// So many of the messages that were [handed out](Self::handed_out) have reached their handler
    /// by now, or never will. Each is told of once, before the assignment ends.
    fn begun(&mut self, count: usize, cx: &FilterContext<'_>) {}
}

/// What a [`Filter`] wants done with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Hand it out.
    Pass,
    /// Don't hand it out. It counts as done, also under manual offsets, and [`Event::Skipped`](crate::Event::Skipped)
    /// says so.
    Drop,
    /// Let neither it nor a later one through for this long. Earlier messages go on. Then it is asked about again.
    Hold(Duration),
    /// The same, until the wall clock says so. A jump of that clock is noticed within a second.
    HoldUntil(SystemTime),
    /// Move the partition, once the messages before this one are done. Under manual offsets, that means marked.
    Seek(SeekTarget),
}

/// How many messages a [`Filter`] lets its partition hand out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allowance {
    /// Any number.
    Unlimited,
    /// At most so many. A per-message handler then gets one in a job.
    Messages(NonZeroUsize),
    /// None for this long. Then it is asked again, without anything being fetched for that.
    Wait(Duration),
}

/// What a [`Filter`] can know.
#[derive(Debug)]
pub struct FilterContext<'a> {
    pub(crate) scope: &'a Scope,
    pub(crate) now: Now,
}

impl FilterContext<'_> {
    /// The partition.
    pub fn partition(&self) -> &TopicPartition {
        self.scope.partition()
    }

    /// The time. Use it in place of the system's clocks, and the filter works on virtual time too.
    pub fn now(&self) -> Now {
        self.now
    }

    /// Whether an operator has set a throttle for the running route. The framework enforces it, and a filter that is
    /// a throttle should then allow any number.
    pub fn has_operator_throttle(&self) -> bool {
        self.scope.limits.has_throttle()
    }

    /// The partition's latest statistics.
    pub fn insights(&self) -> Option<PartitionStatistics> {
        self.scope.insights(self.now.instant())
    }
}

/// Makes the filter of each assignment, in one running app.
pub type MakeFilter = Box<dyn FnMut(&TopicPartition) -> Box<dyn Filter> + Send>;

/// The settings of a kind of [`Filter`], for one that has settings to check, or state that a
/// route's partitions share.
pub trait FilterPolicy: Any + Send + Sync {
    /// Called once in each running app. Make shared state here, and apps that were built from
    /// clones of one route each have their own.
    fn start(&self) -> MakeFilter;

    /// What `build()` should refuse.
    fn check(&self, route: &FilterOutline<'_>) -> Vec<InvalidSetting> {
        let _ = route;
        Vec::new()
    }

    /// What an operator may change. Default: nothing.
    fn settings(&self) -> Vec<Setting<'_, dyn FilterPolicy>> {
        Vec::new()
    }

    /// The age up to which it holds every message on purpose. That time doesn't count as lag. Default: none.
    fn delay(&self) -> Duration {
        Duration::ZERO
    }
}

/// What a [`FilterPolicy`] may need to know about its route.
pub struct FilterOutline<'a> {
    pub(crate) policies: &'a [Arc<dyn FilterPolicy>],
    pub(crate) insights: bool,
}

impl FilterOutline<'_> {
    /// The route's policies of one type.
    pub fn policies<P: FilterPolicy>(&self) -> impl Iterator<Item = &P> {
        self.policies.iter().filter_map(|policy| (&**policy as &dyn Any).downcast_ref())
    }

    /// Whether statistics are on, and come often enough that a partition's insights never run out.
    pub fn has_insights(&self) -> bool {
        self.insights
    }
}

impl fmt::Debug for FilterOutline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FilterOutline").field("insights", &self.insights).finish_non_exhaustive()
    }
}

/// The policy of filters that a function makes.
pub(crate) struct Plain<M>(pub(crate) Arc<M>);

impl<F: Filter, M: Fn(&TopicPartition) -> F + Send + Sync + 'static> FilterPolicy for Plain<M> {
    fn start(&self) -> MakeFilter {
        let make = Arc::clone(&self.0);
        Box::new(move |partition| Box::new(make(partition)))
    }
}
