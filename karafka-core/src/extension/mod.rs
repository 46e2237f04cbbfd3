//! The traits through which another crate changes how messages are handled.
//!
//! | To | Implement | Install with |
//! |---|---|---|
//! | split a partition into lanes | [`Split`] | [`Route::partitioner`](crate::Route::partitioner) |
//! | choose which jobs start, and what follows a failure | [`Strategy`] and [`Coordinate`] | [`Route::strategy`](crate::Route::strategy) |
//! | drop, hold back or seek before the lanes | [`Filter`] | [`Route::filter`](crate::Route::filter) |
//! | the same, with checked settings or shared state | [`FilterPolicy`] | [`Route::filter_policy`](crate::Route::filter_policy) |
//! | put each job in a transaction | [`Transact`] | [`Route::transactions`](crate::Route::transactions) |
//! | choose topics by their names | [`MatchTopics`] | [`Route::topics`](crate::Route::topics) |
//! | watch events | [`Observe`] | [`AppBuilder::observer`](crate::AppBuilder::observer) |
//! | change statistics | [`DecorateStatistics`] | [`AppBuilder::statistics_decorator`](crate::AppBuilder::statistics_decorator) |
//!
//! All but [`Transact`] run on the listener's thread, so they must be quick and must not block. None can
//! make the framework commit a message that isn't done. A panic in an observer or a decorator is
//! reported; a panic in one of the others stops the app.

mod coordinate;
mod filter;
mod lanes;
mod split;
mod topics;
mod transact;

use std::sync::Arc;

pub use coordinate::{Cleared, Coordinate, JobEnd, Plan, RouteOutline, Strategy};
pub(crate) use filter::Plain;
pub use filter::{Allowance, Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter, Verdict};
pub use lanes::LaneQueues;
pub(crate) use lanes::SplitLanes;
pub use split::{Groups, Partitioner, Split};
pub use topics::{FixedPartitions, MatchTopics};
pub use transact::{Pending, Transact, Transaction, Uncommitted};

pub use crate::engine::{Offered, Planner};
use crate::events::{Event, Source};
use crate::insights::Statistics;
pub use crate::producer::{GroupCommit, StepError, TransactionalProducer};

/// Watches events.
#[diagnostic::on_unimplemented(note = "for a closure, use `AppBuilder::on_event` or `AppBuilder::on_error`")]
pub trait Observe: Send + Sync + 'static {
    /// Called for each event of each of the app's clients, on that client's thread.
    fn observe(&self, event: &Event<'_>, source: &Source);
}

impl<T: Observe + ?Sized> Observe for Arc<T> {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        T::observe(self, event, source);
    }
}

/// Changes statistics before insights, metrics and observers see them.
pub trait DecorateStatistics: Send + Sync + 'static {
    /// Called for each report, in the order that the decorators were added.
    fn decorate(&self, statistics: &mut Statistics, source: &Source);
}

impl<T: DecorateStatistics + ?Sized> DecorateStatistics for Arc<T> {
    fn decorate(&self, statistics: &mut Statistics, source: &Source) {
        T::decorate(self, statistics, source);
    }
}

/// Makes an observer of a closure.
pub(crate) struct OnEvent<F>(pub(crate) F);

impl<F: Fn(&Event<'_>) + Send + Sync + 'static> Observe for OnEvent<F> {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        self.0(event);
    }
}
