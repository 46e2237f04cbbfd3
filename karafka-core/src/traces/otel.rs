//! Joins spans to the traces in headers, if the subscriber has a `tracing-opentelemetry` layer.

use std::collections::HashSet;

use opentelemetry::trace::{SpanContext, Status, TraceContextExt};
use opentelemetry::{Context, SpanId, TraceFlags, TraceId};
use tracing::Span;
use tracing_opentelemetry::{OpenTelemetrySpanExt, get_otel_context};

use super::{TARGET, TraceContext};
use crate::events::one_line;
use crate::failure::Failure;
use crate::handler::Job;
use crate::message::Message;

/// As many as OpenTelemetry keeps by default.
const MOST_LINKS: usize = 128;

/// Must come before the span is entered, which is when a sampler looks at it.
pub(super) fn describe_job(span: &Span, job: &Job, batch: &[Message]) {
    // Of the ways to ask whether the layer is there, only this one doesn't start the span.
    if span.is_disabled() || span.set_parent(Context::new()).is_err() {
        return;
    }
    span.set_attribute("messaging.batch.message_count", batch.len() as i64);
    describe(span, job);
    if !job.scope.route.handler.is_per_message() {
        span.record("otel.kind", "consumer");
        let mut seen = HashSet::new();
        let distinct = batch.iter().filter_map(TraceContext::of).filter(|at| seen.insert((at.trace, at.span)));
        distinct.take(MOST_LINKS).for_each(|context| span.add_link(remote(&context)));
    }
}

/// To be called inside the job's span, which stays the parent if the message has no context.
pub(super) fn message_span(job: &Job, message: &Message) -> Span {
    let span = tracing::info_span!(target: TARGET, "message", offset = message.offset().get(), otel.kind = "consumer");
    if let Some(context) = TraceContext::of(message)
        && span.set_parent(Context::new().with_remote_span_context(remote(&context))).is_ok()
    {
        span.add_link(Span::current().context().span().span_context().clone());
    }
    span.set_attribute("messaging.kafka.offset", message.offset().get());
    describe(&span, job);
    span
}

fn describe(span: &Span, job: &Job) {
    let partition = job.scope.partition();
    span.set_attribute("messaging.system", "kafka");
    span.set_attribute("messaging.operation.type", "process");
    span.set_attribute("messaging.consumer.group.name", job.scope.services.group.consumer_group().to_owned());
    span.set_attribute("messaging.destination.name", partition.topic().to_string());
    span.set_attribute("messaging.destination.partition.id", partition.partition().to_string());
}

pub(super) fn conclude(span: &Span, result: &Result<(), Failure>) {
    if let Err(failure) = result
        && !span.is_disabled()
        && failure.is_error()
    {
        span.set_status(Status::error(one_line(&failure.to_string())));
    }
}

pub(super) fn sees_current_span() -> bool {
    Span::current().with_subscriber(|(id, subscriber)| get_otel_context(id, subscriber)).flatten().is_some()
}

/// The layer makes a span's context the active one, unless it is told not to.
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

fn remote(context: &TraceContext) -> SpanContext {
    let (trace, span) = (TraceId::from(context.trace), SpanId::from(context.span));
    SpanContext::new(trace, span, TraceFlags::new(context.flags), true, context.state.parse().unwrap_or_default())
}
