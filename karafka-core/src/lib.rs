//! A Kafka processing framework. You write a handler; it does the polling, the offsets, the
//! retries, the dead letters and the rebalances.
//!
//! ```no_run
//! use karafka_core::prelude::*;
//!
//! async fn charge(message: Message, ctx: Context) -> Result<(), Failure> {
//!     let order = message.text()?; // a decoding error is permanent
//!     ctx.producer().send(Record::to("invoices").payload(order)).await?; // any other is retried
//!     Ok(())
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let orders = Route::each("orders", charge).dead_letter_queue(DeadLetterQueue::new("orders.dlq"));
//!     let app = App::builder("shop").brokers("localhost:9092").route(orders).build()?;
//!     Ok(app.run().await?)
//! }
//! ```
//!
//! | To | See |
//! |---|---|
//! | set up and run | [`App`], [`AppBuilder`] |
//! | handle a topic | [`Route`], [`Consumer`], [`Context`], [`Failure`] |
//! | run code around handlers | [`Layer`] |
//! | send, also without an app | [`Producer`] |
//! | watch and steer | [`Handle`], [`Event`] |
//! | write the loop yourself | [`Client`] |
//! | read without a group | [`Reader`] |
//! | change how messages are scheduled | [`extension`] |
//!
//! # Cargo features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `anyhow` | on | `?` on a [`Failure`] in a function that returns `anyhow::Result` |
//! | `json` | on | `Message::json` and `Record::json` |
//! | `tls` | on | TLS, SCRAM and OAUTHBEARER, through OpenSSL |
//! | `zstd` | on | zstd batches |
//! | `oidc`, `aws-msk-iam`, `azure`, `google` | off | That login, for `sasl.oauthbearer.method` |
//! | `kerberos` | off | The GSSAPI mechanism, through Cyrus SASL |
//! | `admin` | off | `admin`: topics and consumer groups |
//! | `fleet` | off | `fleet`: status and commands across an app's processes, with `admin` |
//! | `http` | off | `http`: probes, Prometheus metrics and the console, with `fleet` |
//! | `settings` | off | `settings`: TOML, the environment and `.properties` files |
//! | `cli` | off | `cli`: a command line for your own binary, with the four above |
//! | `avro`, `protobuf`, `json-schema` | off | `schema`: a schema registry's client, with that format |
//! | `opentelemetry` | off | Joins the spans of jobs to the traces in messages' headers |

// What is public must be able to grow, and say how it fails.
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, clippy::return_self_not_must_use)]
#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]
// The engine's protocol is `pub` so that `driver` can export it.
#![cfg_attr(not(feature = "__driver"), allow(unreachable_pub))]

#[cfg(feature = "admin")]
pub mod admin;
mod app;
#[cfg(feature = "cli")]
pub mod cli;
#[cfg(feature = "http")]
mod console;
#[cfg(feature = "fleet")]
pub mod fleet;
#[cfg(feature = "http")]
pub mod http;
mod kafka;
mod model;
mod processing;
mod producer;
#[cfg(feature = "http")]
mod replay;
mod routing;
// Each format implies the last. They are named because the compiler shows this to a user who has turned none on.
#[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema", feature = "__schema-registry"))]
pub mod schema;
#[cfg(feature = "settings")]
pub mod settings;
mod telemetry;

#[cfg(feature = "__driver")]
#[doc(hidden)]
pub use app::driver;
pub use app::{App, AppBuilder, Handle, ProducerBuilder, RecentError, Running};
pub use kafka::client::{Client, ClientBuilder, Rebalance};
pub use kafka::oauth::OAuthToken;
pub use kafka::reader::{Fetched, ReadError, Reader, ReaderBuilder};
pub use model::error::{BuildError, CommandError, ErrorCode, InvalidSetting, KafkaError};
pub use model::failure::{BoxError, Failure, FailureKind, ResultExt};
pub use model::message::{
    Batch, BrokerId, Commit, GroupMetadata, Header, Headers, LaneId, LeaderEpoch, Message, MessageBuilder, Offset,
    Partition, Position, SeekTarget, Topic, TopicPartition,
};
pub use model::reply::Reply;
pub use model::statistics::{PartitionStatistics, Statistics};
pub use model::subscription::{InitialOffset, SubscriptionGroup};
pub use model::time::Now;
pub use processing::operator::PartitionHandle;
pub use producer::{Delivered, Delivery, Producer, Record};
pub use routing::coordinator::{Coordinator, InvalidState, PauseTracker, Synchronized};
pub use routing::extension;
pub use routing::extension::Partitioner;
pub use routing::handler::{
    BlockingConsumer, Call, Consumer, Context, HandlerFuture, IntoLayer, Lane, Layer, Next, Revocation,
};
pub use routing::{Backoff, DeadLetterQueue, FloodGuard, OutOfRange, Route, SkipRule};
pub use telemetry::events::{ErrorEvent, ErrorKind, Event, PauseReason, Phase, PositionCause, Source};
pub use telemetry::insights::InlineInsights;
pub use telemetry::run_error::RunError;
pub use telemetry::status::{Blocker, Health, OutageStatus, PartitionState, PartitionStatus, Status};

/// What most applications need, in one import.
pub mod prelude {
    pub use crate::{
        App, Backoff, Batch, BlockingConsumer, Consumer, Context, DeadLetterQueue, Failure, FloodGuard, InitialOffset,
        Lane, Message, Offset, OutOfRange, Partition, Position, Record, ResultExt, Revocation, Route, SeekTarget,
        SkipRule, TopicPartition,
    };
}
