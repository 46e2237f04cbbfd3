//! Trace context to and from OpenTelemetry's.

use opentelemetry::trace::{SpanContext, TraceContextExt};
use opentelemetry::{Context, SpanId, TraceFlags, TraceId};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::TraceContext;

/// The tracing layer normally activates a span's context. If that is turned off, the current span is asked.
pub(super) fn current() -> Option<TraceContext> {
    Context::map_current(outgoing).or_else(|| outgoing(&Span::current().context()))
}

fn outgoing(context: &Context) -> Option<TraceContext> {
    let span = context.span();
    let ids = Some(span.span_context()).filter(|ids| ids.is_valid())?;
    Some(TraceContext {
        trace: u128::from_be_bytes(ids.trace_id().to_bytes()),
        span: u64::from_be_bytes(ids.span_id().to_bytes()),
        flags: ids.trace_flags().to_u8(),
        state: ids.trace_state().header(),
    })
}

impl TraceContext {
    pub(crate) fn remote(&self) -> SpanContext {
        let (trace, span) = (TraceId::from(self.trace), SpanId::from(self.span));
        SpanContext::new(trace, span, TraceFlags::new(self.flags), true, self.state.parse().unwrap_or_default())
    }
}
