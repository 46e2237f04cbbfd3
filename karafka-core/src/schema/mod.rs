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
//!
//! Whether a new version of a schema is compatible is for the registry to judge, when the version is registered.
//!
//! # Avro
//!
//! | Avro | Rust |
//! |---|---|
//! | A record | A struct |
//! | A union with `null` | `Option` |
//! | Another union | An enum whose variants are named after the branches, such as `Card(..)` or `Long(i64)` |
//! | An enum | An enum, or `String` |
//! | `uuid` | `String` |
//! | `bytes`, `fixed` | `Vec<u8>` or an array. `#[serde(with = "serde_bytes")]` is faster. |
//! | `decimal`, `big-decimal` | `String`, such as `"-12.50"`, or a number |
//! | `date` | `i32` |
//! | A timestamp | `i64`, in the schema's unit |
//! | `duration` | `(u32, u32, u32)`: months, days and milliseconds |
//!
//! When a value is written, a field that the value lacks gets the schema's default. A field that the schema lacks is a
//! failure, and so is a decimal that would have to be rounded.
//!
//! A type without a schema of its own reads any version by the names of its fields, and ignores the fields that it
//! lacks. For a field that the writer may lack, use an `Option` or `#[serde(default)]`. For a renamed field, use
//! `#[serde(alias)]`.
//!
//! A type with a [schema of its own](SchemaRegistryBuilder::schema) reads older and newer versions by Avro's rules of
//! resolution. That schema's defaults, aliases and enum defaults apply, and numbers are promoted. A time in another
//! unit, or a decimal with another scale, is then a failure. A type without a schema of its own gets such a number as
//! it was written.
//!
//! # Protobuf
//! Generate types with prost 0.14, which this module re-exports, and call `prost_build::Config::enable_type_names`. A
//! type's name picks the message among those of the schema's file.
//!
//! [`decode`](SchemaRegistry::decode) needs no generated type. It goes through
//! Protobuf's JSON form, with the field names of the `.proto` file, 64-bit integers as numbers, and defaults filled in.
//! Google's well-known imports are built in. So are `confluent/meta.proto`, Confluent's decimal, and the common files
//! in `google/type`, such as money and date.
//!
//! Java's client and the other clients number a nested message differently if a map is declared before it. Both
//! numberings are read. Where one number fits two messages, the generated type decides. Without one, the numbering of
//! the client that registered the schema is used.
//!
//! # JSON Schema
//! A value is validated against the schema that it names, both when it is written and when it is read. serde then reads
//! the value by the names of its fields. A schema without `$schema` is draft 7, and `format` is not checked. A `$ref`
//! to another document must be among the schema's [references](Schema::reference), and is fetched from nowhere else.
//!
//! # Limits
//! - AWS Glue's framing, Apicurio's own framing, Avro's container files and Avro's single-object encoding are not read.
//! - A schema's rules, such as field encryption and migrations, are not applied.
//! - Avro data may nest 128 deep. Protobuf that is decoded without a generated type may nest 32 deep.
//! - Data that declares far more values than its size allows is refused.
//! - A decimal may have 1,000 digits.
//! - A schema may refer to 1,000 others, and may take 8 MiB together with them.
//! - The client is tested against Python's `confluent-kafka` in all three formats and both framings, and against
//!   Apicurio Registry with prefixes. Confluent's own server and hosted registries are not tested.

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
#[cfg(feature = "__driver")]
#[doc(hidden)]
pub use client::{RegistryRequest, RegistryResponse, RegistryTransport};
pub use definition::Schema;
pub use framing::Framing;
/// The version that [`SchemaRegistry::decode_protobuf`] takes messages of.
#[cfg(feature = "protobuf")]
pub use prost;
pub use registry::SchemaRegistry;
pub use subjects::SubjectNaming;
