//! Keys and values in Avro, Protobuf and JSON Schema, through a registry with Confluent's REST API.
//!
//! ```no_run
//! use karafka_core::prelude::*;
//! use karafka_core::schema::SchemaRegistry;
//!
//! #[derive(serde::Deserialize, serde::Serialize)]
//! struct Order { id: i64, cents: i64 }
//!
//! async fn charge(registry: SchemaRegistry, message: Message, ctx: Context) -> Result<(), Failure> {
//!     let order: Order = registry.decode(&message).await?;
//!     ctx.producer().send(registry.encode(Record::to("invoices"), &order).await?).await?;
//!     Ok(())
//! }
//!
//! let registry = SchemaRegistry::builder("http://localhost:8081").build()?;
//! let route = Route::each_with("orders", registry, charge);
//! # Ok::<(), karafka_core::BuildError>(())
//! ```

// Without a format, nothing can be decoded.
#![cfg_attr(not(all(feature = "avro", feature = "protobuf")), allow(dead_code, unused_variables, unreachable_code))]

#[cfg(feature = "avro")]
mod avro;
mod builder;
mod cache;
mod client;
mod codec;
mod definition;
mod framing;
mod http;
#[cfg(feature = "json-schema")]
mod json;
#[cfg(feature = "protobuf")]
mod prost_messages;
#[cfg(feature = "protobuf")]
mod protobuf;
#[cfg(feature = "protobuf")]
mod protobuf_imports;
mod registry;
#[cfg(feature = "settings")]
mod settings;
mod subjects;

pub use builder::SchemaRegistryBuilder;
#[cfg(feature = "driver")]
#[doc(hidden)]
pub use client::{RegistryRequest, RegistryResponse, RegistryTransport};
pub use definition::Schema;
pub use framing::Framing;
/// The version that [`SchemaRegistry::decode_protobuf`] takes messages of.
#[cfg(feature = "protobuf")]
pub use prost;
pub use registry::SchemaRegistry;
pub use subjects::SubjectNaming;
