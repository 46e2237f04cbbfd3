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
//! | `admin` | off | `admin`: topics and consumer groups |
//! | `http` | off | `http`: probes, Prometheus metrics, the status page and commands |
//! | `settings` | off | `settings`: TOML, the environment and `.properties` files |
//! | `cli` | off | `cli`: a command line for your own binary, with the three above |
//! | `opentelemetry` | off | Joins the spans of jobs to the traces in messages' headers |

// What is public must be able to grow, and say how it fails.
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, clippy::return_self_not_must_use)]
#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]
// The engine's protocol is `pub` so that `driver` can export it.
#![cfg_attr(not(feature = "driver"), allow(unreachable_pub))]

mod access;
#[cfg(feature = "admin")]
pub mod admin;
mod app;
#[cfg(feature = "cli")]
pub mod cli;
mod client;
#[cfg(feature = "admin")]
mod cluster;
mod commit_metadata;
mod coordinator;
mod dead_letter;
mod doorbell;
#[cfg(feature = "driver")]
#[doc(hidden)]
pub mod driver;
mod engine;
mod error;
mod events;
pub mod extension;
mod failure;
mod handler;
#[cfg(feature = "http")]
pub mod http;
mod ids;
mod insights;
mod machine;
mod message;
mod meters;
mod native;
mod oauth;
mod operator;
mod outlet;
mod producer;
mod properties;
mod protocol;
mod reader;
#[cfg(feature = "cli")]
mod replay;
mod reply;
mod routing;
mod run_error;
#[cfg(feature = "settings")]
pub mod settings;
mod statistics;
mod status;
mod subscription;
mod suggest;
mod time;
mod traces;
mod transactions;
mod workers;

pub use app::{App, AppBuilder, Handle, RecentError, Running};
pub use client::{Client, ClientBuilder, Rebalance};
pub use coordinator::{Coordinator, InvalidState, PauseTracker, Synchronized};
pub use error::{BuildError, CommandError, ErrorCode, InvalidSetting, KafkaError};
pub use events::{ErrorEvent, ErrorKind, Event, PauseReason, Phase, PositionCause, Source};
pub use extension::Partitioner;
pub use failure::{BoxError, Failure, FailureKind, ResultExt};
pub use handler::{BlockingConsumer, Consumer, Context, HandlerFuture, Lane, Revocation};
pub use insights::InlineInsights;
pub use message::{
    Batch, BrokerId, Commit, GroupMetadata, Header, Headers, LaneId, LeaderEpoch, Message, MessageBuilder, Offset,
    Partition, Position, SeekTarget, Topic, TopicPartition,
};
pub use oauth::OAuthToken;
pub use operator::PartitionHandle;
pub use producer::{Delivered, Delivery, Producer, Record};
pub use reader::{Fetched, ReadError, Reader, ReaderBuilder};
pub use reply::Reply;
pub use routing::{Backoff, DeadLetterQueue, FloodGuard, OutOfRange, Route, SkipRule};
pub use run_error::RunError;
pub use statistics::{PartitionStatistics, Statistics};
pub use status::{Blocker, Health, PartitionState, PartitionStatus, Status};
pub use subscription::{InitialOffset, SubscriptionGroup};
pub use time::Now;

/// What most applications need, in one import.
pub mod prelude {
    pub use crate::{
        App, Backoff, Batch, BlockingConsumer, Consumer, Context, DeadLetterQueue, Failure, FloodGuard, InitialOffset,
        Lane, Message, Offset, OutOfRange, Partition, Position, Record, ResultExt, Revocation, Route, SeekTarget,
        SkipRule, TopicPartition,
    };
}
