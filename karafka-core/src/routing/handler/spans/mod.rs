//! Spans for jobs and their calls.

#[cfg(feature = "opentelemetry")]
mod otel;

use std::pin::{Pin, pin};

use tracing::{Instrument, Span};

use crate::model::failure::Failure;
use crate::model::message::Message;
use crate::routing::handler::{Job, JobOutcome, Task};
use crate::telemetry::traces::CURRENT_MESSAGE;

/// Spans have their own target, so that a filter can turn them off and keep the log lines.
const TARGET: &str = "karafka::job";

/// The span of a job. It has no parent, whatever the runtime's threads are inside of.
pub(crate) fn job_span(job: &Job, task: &Task) -> Span {
    let (group, partition) = (&job.scope.services.group, job.scope.partition());
    let batch = match task {
        Task::Consume(batch) => batch,
        Task::Hook(hook) => {
            return tracing::info_span!(
                target: TARGET,
                parent: None,
                "hook",
                group = group.consumer_group(),
                topic = partition.topic().as_str(),
                partition = partition.partition().get(),
                lane = i64::from(job.lane.get()),
                hook = hook.name(),
            );
        }
    };
    // Numbers are signed because OpenTelemetry would turn unsigned ones into text.
    let span = tracing::info_span!(
        target: TARGET,
        parent: None,
        "job",
        group = group.consumer_group(),
        topic = partition.topic().as_str(),
        partition = partition.partition().get(),
        lane = i64::from(job.lane.get()),
        first_offset = batch.first().map(|message| message.offset().get()),
        last_offset = batch.last().map(|message| message.offset().get()),
        messages = batch.len() as i64,
        attempt = i64::from(job.attempt),
        otel.kind = tracing::field::Empty,
        otel.name = tracing::field::Empty,
    );
    #[cfg(feature = "opentelemetry")]
    otel::describe_job(&span, job, batch);
    span
}

/// Runs a job, or one of its calls, inside its span. Taken by value, `work` would be stored twice.
pub(crate) async fn within(span: Span, work: Pin<&mut impl Future<Output: Into<JobOutcome>>>) -> JobOutcome {
    let outcome: JobOutcome = work.instrument(span.clone()).await.into();
    #[cfg(feature = "opentelemetry")]
    otel::conclude(&span, &outcome.result);
    outcome
}

/// Traces the calls of one job of a per-message handler.
pub(crate) struct Calls<'a> {
    /// The job, if OpenTelemetry sees its span. Each call then has one too.
    exported: Option<&'a Job>,
}

impl<'a> Calls<'a> {
    /// To be made inside the job's span.
    pub(crate) fn of(job: &'a Job) -> Self {
        #[cfg(feature = "opentelemetry")]
        let is_exported = otel::sees_current_span();
        #[cfg(not(feature = "opentelemetry"))]
        let is_exported = false;
        Self { exported: is_exported.then_some(job) }
    }

    /// Whether the call for a message must go through [`run`](Self::run) or [`run_blocking`](Self::run_blocking).
    #[inline]
    pub(crate) fn traces(&self, message: &Message) -> bool {
        self.exported.is_some() || message.has_headers()
    }

    pub(crate) async fn run<Fut: Future<Output = Result<(), Failure>>>(
        &self,
        message: Message,
        call: impl FnOnce(Message) -> Fut,
    ) -> Result<(), Failure> {
        // A handler may send before it returns its future, so the call itself is made in the scope.
        let (span, call) =
            (self.span(&message), CURRENT_MESSAGE.scope(message.clone(), async move { call(message).await }));
        #[cfg(feature = "opentelemetry")]
        let _unreturned = otel::Unreturned(span.clone(), self.exported);
        within(span, pin!(call)).await.result
    }

    pub(crate) fn run_blocking(
        &self,
        message: Message,
        call: impl FnOnce(Message) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let span = self.span(&message);
        #[cfg(feature = "opentelemetry")]
        let _unreturned = otel::Unreturned(span.clone(), self.exported);
        let result = span.in_scope(|| CURRENT_MESSAGE.sync_scope(message.clone(), || call(message)));
        #[cfg(feature = "opentelemetry")]
        otel::conclude(&span, &result);
        result
    }

    #[cfg(feature = "opentelemetry")]
    fn span(&self, message: &Message) -> Span {
        self.exported.map_or_else(Span::none, |job| otel::message_span(job, message))
    }

    #[cfg(not(feature = "opentelemetry"))]
    fn span(&self, _: &Message) -> Span {
        Span::none()
    }
}
