//! Test support for Kafka consumers.
//!
//! | Without a broker, on virtual time | Good for |
//! |---|---|
//! | [`Harness`] | a route's behaviour, step by step: retries, dead letters, rebalances, crashes |
//! | [`Simulation`] | a whole group under seeded faults, with its [`History`] checked against the guarantees |
//!
//! | Broker | Needs | Good for |
//! |---|---|---|
//! | [`EmbeddedBroker`] | nothing | examples and quick tests: groups, outages, delays, rejected commits |
//! | [`Kafka`] | Java 17 or later, and Maven | everything, transactions, administration, TLS and SASL included |
//!
//! Both listen on loopback only and stop when dropped. Their methods block, take `&self`, and may
//! be called from any thread, a tokio runtime's included. A [`Proxy`] in front of either breaks the
//! network for some clients and spares the others.
//!
//! The harness and the simulation need the default feature `simulation`. With the feature `schema-registry`,
//! `TestRegistry` is a schema registry for any of these tools.
//!
//! Take this crate from the same source as `karafka-core`. Otherwise Cargo builds two copies of `karafka-core`, whose
//! types don't match.

// What is public must be able to grow, and say how it fails.
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, clippy::return_self_not_must_use)]
#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod embedded;
mod error;
#[cfg(feature = "simulation")]
mod harness;
#[cfg(feature = "simulation")]
mod history;
mod kafka;
mod probe;
mod proxy;
#[cfg(feature = "schema-registry")]
mod registry;
#[cfg(feature = "simulation")]
mod simulated_cluster;
#[cfg(feature = "simulation")]
mod simulation;
mod wait;

pub use embedded::EmbeddedBroker;
pub use error::BrokerError;
#[cfg(feature = "simulation")]
pub use harness::{Harness, HarnessBuilder, WhichPartition};
#[cfg(feature = "simulation")]
pub use history::{Entry, Fact, Guarantee, History, Violation};
pub use kafka::{GroupDescription, Kafka, KafkaBuilder, KafkaTool, PartitionLag};
pub use probe::StoredCommit;
pub use proxy::{ApiKey, Proxy};
#[cfg(feature = "schema-registry")]
pub use registry::{RegistryServer, TestRegistry};
#[cfg(feature = "simulation")]
pub use simulated_cluster::TransactionFault;
#[cfg(feature = "simulation")]
pub use simulation::{Report, Simulation, Variant};
