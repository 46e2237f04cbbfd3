//! The traits through which another crate changes how messages are handled.
//!
//! | To | Implement | Install with |
//! |---|---|---|
//! | split a partition into lanes | [`Split`] | [`Route::partitioner`](crate::Route::partitioner) |
//! | choose which jobs start, and what follows a failure | [`Strategy`] and [`Coordinate`] | [`Route::strategy`](crate::Route::strategy) |
//! | drop, hold back or seek before the lanes | [`Filter`] | [`Route::filter`](crate::Route::filter) |
//! | the same, with checked settings or shared state | [`FilterPolicy`] | [`Route::filter_policy`](crate::Route::filter_policy) |
//! | keep long waits outside memory | [`Deferral`] and [`DeferredStore`] | [`Route::deferral`](crate::Route::deferral) |
//! | put jobs in transactions | [`Transact`] | [`Route::transaction_source`](crate::Route::transaction_source) |
//! | choose topics by their names | [`MatchTopics`] | [`Route::topic_matcher`](crate::Route::topic_matcher) |
//! | let operators change one of those | [`Setting`] | the trait's `settings` |
//! | watch events | [`Observe`] | [`AppBuilder::observer`](crate::AppBuilder::observer) |
//! | change statistics | [`DecorateStatistics`] | [`AppBuilder::statistics_decorator`](crate::AppBuilder::statistics_decorator) |
//!
//! All but [`Transact`] run on the listener's thread, so they must be quick and must not block. None but a
//! store can make the framework commit a message that isn't done. A panic in an observer or a decorator is
//! reported, and so is one in an extension's `Drop`. Any other panic stops the app, except as [`Transact`] describes.

mod coordinate;
mod deferral;
mod filter;
mod lanes;
mod offset_queue;
mod planner;
mod setting;
mod split;

pub use coordinate::{Cleared, Coordinate, JobEnd, Plan, RouteOutline, Strategy};
pub use deferral::{Deferral, Deferred, DeferredStore, StoreContext, StoreEvent, StoreLimits, StoreStatus, StoredWait};
pub(crate) use filter::Plain;
pub use filter::{Allowance, Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter, Verdict};
pub use lanes::LaneQueues;
pub(crate) use lanes::SplitLanes;
pub(crate) use planner::BuildJob;
pub use planner::{CoordinatorView, Offered, Planner};
pub use setting::Setting;
#[cfg(feature = "settings")]
pub(crate) use setting::SettingValue;
pub use split::{Groups, Partitioner, Split};

pub use crate::model::commit_metadata::Fence;
pub use crate::model::subscription::{FixedPartitions, MatchTopics};
pub use crate::producer::{
    GroupCommit, Logs, Pending, Scan, StepError, TopicLayout, Transact, Transaction, TransactionalProducer, Uncommitted,
};
pub use crate::telemetry::events::{DecorateStatistics, Observe};
