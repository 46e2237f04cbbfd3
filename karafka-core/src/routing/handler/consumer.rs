//! Handlers that keep state for each lane.

use std::time::Instant;

use super::Context;
use crate::model::failure::Failure;
use crate::model::message::{Batch, LaneId, Partition, Topic, TopicPartition};

/// A handler with state. Each lane has its own instance, and no two of its methods run at once.
///
/// What follows a failure of `consume` depends on its [kind](crate::FailureKind). A hook's failure is
/// reported, and the hook is not retried; a fatal one stops the app.
///
/// ```
/// use karafka_core::prelude::*;
///
/// struct Totals { bytes: usize }
///
/// impl Consumer for Totals {
///     async fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
///         self.bytes += batch.iter().map(Message::size).sum::<usize>();
///         Ok(())
///     }
/// }
///
/// let route = Route::consumer("events", |_: Lane| async { Ok(Totals { bytes: 0 }) });
/// ```
///
/// # Hooks
/// An instance gets either [`revoked`](Self::revoked) or [`shutdown`](Self::shutdown), and gets neither if its job had
/// to be cancelled. Any hook may mark, unless the partition is lost or the route is transactional. The route's
/// [`timeout`](crate::Route::timeout) applies to hooks too, and their failures are reported as `hook.error`.
#[diagnostic::on_unimplemented(
    note = "implement `Consumer` with `async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure>`",
    note = "a `BlockingConsumer` goes in `Route::blocking_consumer`"
)]
pub trait Consumer: Send + 'static {
    /// Handles a batch. Success marks all of it, unless the route has manual offsets, or the job
    /// paused, sought, or saw that it is stopping or revoked: then only its own marks count.
    fn consume(&mut self, batch: &Batch, ctx: &Context) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Runs when everything up to the partition's end has been handled.
    fn eofed(&mut self, ctx: &Context) -> impl Future<Output = Result<(), Failure>> + Send {
        std::future::ready(ctx.default_hook())
    }

    /// Runs every [`tick_interval`](crate::Route::tick_interval), busy or idle. It may mark.
    fn tick(&mut self, ctx: &Context) -> impl Future<Output = Result<(), Failure>> + Send {
        std::future::ready(ctx.default_hook())
    }

    /// Runs last when the partition goes to another member. Marks still count, unless it was lost.
    fn revoked(&mut self, revocation: Revocation, ctx: &Context) -> impl Future<Output = Result<(), Failure>> + Send {
        let _ = (revocation, ctx);
        std::future::ready(Ok(()))
    }

    /// Runs last when the app stops or goes quiet. Marks still count.
    fn shutdown(&mut self, ctx: &Context) -> impl Future<Output = Result<(), Failure>> + Send {
        let _ = ctx;
        std::future::ready(Ok(()))
    }
}

/// A [`Consumer`] that may block or burn CPU. Its methods mean the same.
#[diagnostic::on_unimplemented(
    note = "implement `BlockingConsumer` with `fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure>`",
    note = "an async `Consumer` goes in `Route::consumer`"
)]
#[expect(clippy::missing_errors_doc, reason = "`Consumer` says what follows a failure")]
pub trait BlockingConsumer: Send + 'static {
    /// See [`Consumer::consume`].
    fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure>;

    /// See [`Consumer::eofed`].
    fn eofed(&mut self, ctx: &Context) -> Result<(), Failure> {
        ctx.default_hook()
    }

    /// See [`Consumer::tick`].
    fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        ctx.default_hook()
    }

    /// See [`Consumer::revoked`].
    fn revoked(&mut self, revocation: Revocation, ctx: &Context) -> Result<(), Failure> {
        let _ = (revocation, ctx);
        Ok(())
    }

    /// See [`Consumer::shutdown`].
    fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        let _ = ctx;
        Ok(())
    }
}

/// The lane that a consumer instance serves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub(super) partition: TopicPartition,
    pub(super) id: LaneId,
}

impl Lane {
    /// The topic.
    pub fn topic(&self) -> &Topic {
        self.partition.topic()
    }

    /// The partition's number.
    pub fn partition(&self) -> Partition {
        self.partition.partition()
    }

    /// The topic and the partition together.
    pub fn topic_partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// The lane's number within the partition; 0 unless the route splits it.
    pub fn id(&self) -> LaneId {
        self.id
    }
}

/// How a partition is leaving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revocation {
    pub(crate) lost: bool,
    pub(crate) deadline: Instant,
}

impl Revocation {
    /// Whether another member may own the partition already. Marks then fail, and nothing is committed.
    pub fn is_lost(&self) -> bool {
        self.lost
    }

    /// When the hook is cancelled if it hasn't returned.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }
}
