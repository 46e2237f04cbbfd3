//! Users' handlers, and the one trait through which workers run all their forms.

mod consumer;
mod context;
#[cfg(feature = "__schema-registry")]
pub(crate) mod dependency;
mod functions;
mod instances;
mod job;
mod layer;
mod layered;
mod mailbox;
mod outcome;
mod scope;
mod sends;
mod shedding;
pub(crate) mod spans;
mod streak;
mod threads;
mod veto;

use std::sync::Arc;

pub use consumer::{BlockingConsumer, Consumer, Lane, Revocation};
pub use context::Context;
pub use functions::HandlerFuture;
pub(crate) use functions::{Batches, Each, EachBlocking};
pub(crate) use instances::{BlockingInstances, ConsumerSlot, Instances};
pub(crate) use job::{Activity, Job, OffsetMetadata, Signal};
pub use layer::{Call, IntoLayer, Layer, Next};
pub(crate) use layer::{Wrap, wrap};
pub(crate) use layered::Layered;
pub(crate) use mailbox::{Command, Mailbox, Note, TxnId, TxnReply};
pub(crate) use outcome::{FailedStep, JobOutcome};
pub(crate) use scope::{AssignmentId, Clock, Generation, RouteShared, Scope, Services};
pub(crate) use sends::JobSends;
pub(crate) use streak::{StreakId, Streaks};
pub(crate) use threads::Threads;

use crate::model::failure::Failure;
use crate::model::message::Batch;
use crate::producer::Pending;

/// What a job does.
#[derive(Debug)]
pub(crate) enum Task {
    Consume(Batch),
    Hook(Hook),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    Tick,
    Eofed,
    Revoked(Revocation),
    Shutdown,
}

impl Hook {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tick => "tick",
            Self::Eofed => "eofed",
            Self::Revoked(_) => "revoked",
            Self::Shutdown => "shutdown",
        }
    }
}

pub(crate) trait Handler: Send + Sync + 'static {
    /// Runs a task, and records in the job how many of its messages were handled. Only a handler
    /// with instances gets a slot, or a hook.
    fn run(self: Arc<Self>, task: Task, ctx: Context, slot: Option<ConsumerSlot>) -> Pending<Result<(), Failure>>;

    /// Makes one call for a layer, and records nothing. A consumer must be in its slot.
    fn call(self: Arc<Self>, call: Call) -> Pending<Result<(), Failure>>;

    /// Creates the lane's consumer, and puts it in its slot.
    fn open(self: Arc<Self>, _: Context, _: ConsumerSlot) -> Pending<Result<(), Failure>> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Whether a failure always belongs to the message after the last one handled.
    fn is_per_message(&self) -> bool {
        false
    }

    /// Whether a job can give its later messages back while a call waits.
    fn can_shed(&self) -> bool {
        false
    }

    /// Whether dropping a call's future ends the call, and loses nothing from earlier calls.
    fn is_cancel_safe(&self) -> bool {
        false
    }

    fn has_instances(&self) -> bool {
        false
    }
}
