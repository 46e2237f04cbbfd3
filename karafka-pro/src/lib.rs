//! Parallel work inside one Kafka partition, true lag and an [iterator](TopicIterator), for [`karafka_core`].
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
//! It uses only core's public API, chiefly [`karafka_core::extension`], so a crate of your own can do the same.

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
