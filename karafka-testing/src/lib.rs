//! Test support for Kafka consumers.
//!
//! | Broker | Needs | Good for |
//! |---|---|---|
//! | [`EmbeddedBroker`] | nothing | examples and quick tests: groups, outages, delays, rejected commits |
//! | [`Kafka`] | Java 17 or later, and Maven | everything, transactions, administration, TLS and SASL included |
//!
//! Both listen on loopback only and stop when dropped. Their methods block, take `&self`, and may
//! be called from any thread, a tokio runtime's included.

mod embedded;
mod error;
mod kafka;
mod probe;
mod wait;

pub use embedded::EmbeddedBroker;
pub use error::BrokerError;
pub use kafka::{GroupDescription, Kafka, KafkaBuilder, KafkaTool, PartitionLag};
pub use probe::Commit;
