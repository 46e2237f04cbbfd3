//! The consumer. [`ClientCore`] never waits, and the public [`Client`] adds blocking calls to it.

pub(crate) mod backend;
mod blocking;
mod client_core;
mod commit_tracker;
mod diagnosis;
mod fetch_states;
mod librdkafka;
mod membership;
mod metadata_refresh;
mod outputs;
mod phase;
pub(crate) mod position_resolver;
mod probes;
pub(crate) mod queue_size;
mod requests;
mod settings;
mod shutdown;

use std::time::Duration;

pub(crate) use backend::{ConsumerBackend, Request};
pub use blocking::{Client, ClientBuilder, Rebalance};
pub(crate) use client_core::ClientCore;
pub(crate) use commit_tracker::{CommitTracker, NextCommit};
#[cfg(feature = "cli")]
pub(crate) use diagnosis::setting_for_strategy;
pub(crate) use diagnosis::{Diagnosis, advise};
pub(crate) use librdkafka::Librdkafka;
pub(crate) use membership::StaleRequests;
#[cfg(feature = "__driver")]
pub use settings::GroupProtocol;
pub(crate) use settings::{ClientSettings, ClientTraits};

/// How long a lookup may take before it fails.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to look for what librdkafka sends no event for, such as the end of an outage.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a client that is dropped, reset or recreated waits for its group to be told.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The most partitions for one lookup or seek. librdkafka searches the whole list for each of them.
pub(crate) const LONGEST_LIST: usize = 500;
