//! More ways to consume with [`karafka_core`]. The [`prelude`] adds them as methods of core's types.
//!
//! ```
//! use std::time::Duration;
//!
//! use karafka_core::prelude::*;
//! use karafka_pro::prelude::*;
//!
//! let events = Route::each("events", |_: Message, _: Context| async { Ok(()) })
//!     .virtual_partitions(VirtualPartitions::by_key().max_partitions(8));
//! let app = App::builder("shop").route(events).lag_compensation(LagCompensation::every(Duration::from_secs(10)));
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Handle many keys of one partition at once | [`ParallelKeys`], [`VirtualPartitions`] |
//! | Limit a handler's rate | [`RouteExt::throttle`], [`RouteExt::throttle_route`] |
//! | Hold young messages, or drop old ones | [`RouteExt::delay`], [`RouteExt::expire_after`] |
//! | Retry after hours or days, in each key's order | [`Defer`] |
//! | Send a record later, or by a cron expression | [`Schedule`], [`Cron`] |
//! | Process exactly once, from Kafka to Kafka | [`Transactions`] |
//! | Forward messages to another topic, in order | [`ContextExt::pipe`] |
//! | Consume the topics that match a regular expression | [`RouteExt::matching`], [`TopicPattern`] |
//! | Consume fixed partitions without joining the group | [`RouteExt::assign`] |
//! | Keep the lag in statistics true, and wait for it | [`LagCompensation`], [`RouteExt::require_insights`] |
//! | Read a topic without a group or commits | [`TopicIterator`] |
//!
//! In these pages, a *job* is one run of a handler over some messages of a partition, and *lanes* are the parts of a
//! partition that run at once.
//!
//! The crate uses only core's public API, chiefly [`karafka_core::extension`], so a crate of your own can do the same.

// What is public must be able to grow, and say how it fails.
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, clippy::return_self_not_must_use)]
#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod compacted;
mod deferral;
mod filters;
mod iterator;
mod key;
mod lag;
mod methods;
mod parallel_keys;
mod pattern;
mod schedule;
mod transactions;
mod virtual_partitions;

pub use deferral::Defer;
pub use iterator::{Start, TopicIterator, TopicIteratorBuilder};
pub use key::Key;
pub use lag::{LagCompensation, Refresher};
pub use methods::{AppBuilderExt, ContextExt, RouteExt};
pub use parallel_keys::ParallelKeys;
pub use pattern::TopicPattern;
pub use schedule::{Cron, Missed, Schedule};
pub use transactions::Transactions;
pub use virtual_partitions::{Coordinator, Partitioner, VirtualPartitions};

/// What most applications need, in one import.
pub mod prelude {
    pub use crate::{
        AppBuilderExt as _, ContextExt as _, Cron, Defer, Key, LagCompensation, ParallelKeys, RouteExt as _, Schedule,
        TopicPattern, Transactions, VirtualPartitions,
    };
}
