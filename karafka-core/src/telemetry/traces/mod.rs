//! Propagates trace context from consumed headers to produced ones.

mod context;
#[cfg(feature = "opentelemetry")]
mod otel;

pub(crate) use context::{PARENT, STATE, TraceContext};

use crate::model::message::Message;

tokio::task_local! {
    /// The message that a per-message handler is being called with, if it has headers. It is task-local rather than in
    /// the handler's `Context`, since a clone of that may outlive the call and serve other messages.
    pub(crate) static CURRENT_MESSAGE: Message;
}

/// The context for a record that is sent from here, and has none of its own.
pub(crate) fn current() -> Option<TraceContext> {
    #[cfg(feature = "opentelemetry")]
    if let Some(context) = otel::current() {
        return Some(context);
    }
    CURRENT_MESSAGE.try_with(TraceContext::of).ok().flatten()
}
