//! Joins spans to the traces in headers, if the subscriber has a `tracing-opentelemetry` layer.

use std::collections::HashSet;

use opentelemetry::Context;
use opentelemetry::trace::{Status, TraceContextExt};
use tracing::Span;
use tracing_opentelemetry::{OpenTelemetrySpanExt, get_otel_context};

use super::TARGET;
use crate::model::failure::{Failure, FailureKind};
use crate::model::message::Message;
use crate::routing::handler::{Job, Signal};
use crate::telemetry::events::one_line;
use crate::telemetry::traces::TraceContext;

/// As many as OpenTelemetry keeps by default.
const MOST_LINKS: usize = 128;

/// Must come before the span is entered, which is when a sampler looks at it.
pub(super) fn describe_job(span: &Span, job: &Job, batch: &[Message]) {
    // Of the ways to ask whether the layer is there, only this one doesn't start the span.
    if span.is_disabled() || span.set_parent(Context::new()).is_err() {
        return;
    }
    // A per-message handler's job is no messaging operation: each of its calls is.
    if !job.scope.route.handler.is_per_message() {
        span.record("otel.kind", "consumer").record("otel.name", name(job));
        span.set_attribute("messaging.batch.message_count", batch.len() as i64);
        describe(span, job);
        let mut seen = HashSet::new();
        let distinct = batch.iter().filter_map(TraceContext::of).filter(|at| seen.insert((at.trace, at.span)));
        distinct.take(MOST_LINKS).for_each(|context| span.add_link(context.remote()));
    }
}

/// To be called inside the job's span, which stays the parent if the message has no context.
pub(super) fn message_span(job: &Job, message: &Message) -> Span {
    let span = tracing::info_span!(target: TARGET, "message", offset = message.offset().get(), otel.kind = "consumer", otel.name = name(job));
    if let Some(context) = TraceContext::of(message)
        && span.set_parent(Context::new().with_remote_span_context(context.remote())).is_ok()
    {
        span.add_link(Span::current().context().span().span_context().clone());
    }
    span.set_attribute("messaging.kafka.offset", message.offset().get());
    if message.payload().is_none() {
        span.set_attribute("messaging.kafka.message.tombstone", true);
    }
    describe(&span, job);
    span
}

/// The route's name stands for the topics of a pattern, whose number has no bound.
fn name(job: &Job) -> String {
    format!("process {}", job.scope.route.topic)
}

fn describe(span: &Span, job: &Job) {
    let partition = job.scope.partition();
    span.set_attribute("messaging.system", "kafka");
    span.set_attribute("messaging.operation.name", "process");
    span.set_attribute("messaging.operation.type", "process");
    if *partition.topic() != job.scope.route.topic {
        span.set_attribute("messaging.destination.template", job.scope.route.topic.to_string());
    }
    span.set_attribute("messaging.consumer.group.name", job.scope.services.group.consumer_group().to_owned());
    span.set_attribute("messaging.destination.name", partition.topic().to_string());
    span.set_attribute("messaging.destination.partition.id", partition.partition().to_string());
}

pub(super) fn conclude(span: &Span, result: &Result<(), Failure>) {
    if let Err(failure) = result
        && !span.is_disabled()
        && failure.is_error()
    {
        let kind = match failure.kind() {
            FailureKind::Permanent => "permanent",
            FailureKind::Unavailable => "unavailable",
            FailureKind::Fatal => "fatal",
            _ => "retryable",
        };
        span.set_attribute("error.type", kind);
        span.set_status(Status::error(one_line(&failure.to_string())));
    }
}

/// Marks the span of a call that panics, or whose job is abandoned.
pub(super) struct Unreturned<'a>(pub(super) Span, pub(super) Option<&'a Job>);

impl Drop for Unreturned<'_> {
    fn drop(&mut self) {
        match self.1 {
            Some(_) if std::thread::panicking() => conclude(&self.0, &Err("the handler panicked".into())),
            Some(job) if job.has(Signal::Abandoned) => conclude(&self.0, &Err("timed out, or was cancelled".into())),
            _ => {}
        }
    }
}

pub(super) fn sees_current_span() -> bool {
    Span::current().with_subscriber(|(id, subscriber)| get_otel_context(id, subscriber)).flatten().is_some()
}
