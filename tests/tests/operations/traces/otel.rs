//! Spans and trace context with an OpenTelemetry layer.

use karafka_core::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry::{KeyValue, SpanId, TraceId};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::Instrument;
use tracing_subscriber::layer::SubscriberExt;

use super::{OUT, TOPIC, forward, forwarders, headers, run_with, traced, untraced};

#[derive(Clone, Debug, Default)]
struct Spans(Log<SpanData>);

impl SpanExporter for Spans {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        batch.into_iter().for_each(|span| self.0.push(span));
        Ok(())
    }
}

impl Spans {
    fn named(&self, name: &str) -> Vec<SpanData> {
        self.0.pick(|span| (span.name == name).then(|| span.clone()))
    }
}

fn exporting(test: impl AsyncFnOnce(Spans)) {
    let spans = Spans::default();
    // The SDK would otherwise hide a want of bounds.
    let provider =
        SdkTracerProvider::builder().with_max_links_per_span(10_000).with_simple_exporter(spans.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    run_with(tracing_subscriber::registry().with(layer), test(spans));
}

fn process() -> String {
    format!("process {TOPIC}")
}

fn header_of(span: &SpanData) -> String {
    format!("traceparent=00-{}-{}-01", span.span_context.trace_id(), span.span_context.span_id())
}

#[test]
fn a_calls_span_is_a_child_of_its_message_and_the_parent_of_what_it_sends() {
    for route in forwarders() {
        exporting(async |spans| {
            let harness = Harness::new(route).await;
            harness.send_all([traced(7).header("tracestate", "a=1"), untraced()]).await;
            let [job] = &spans.named("job")[..] else { panic!("{spans:?}") };
            let [first, second] = &spans.named(&process())[..] else { panic!("{spans:?}") };

            assert_eq!((first.span_context.trace_id(), first.parent_span_id), (TraceId::from(7), SpanId::from(7)));
            assert_eq!(first.links.links[0].span_context, job.span_context);
            assert_eq!(second.parent_span_id, job.span_context.span_id());
            assert_eq!((&first.span_kind, &first.events.events[0].name[..]), (&SpanKind::Consumer, "forwarding"));
            assert!(second.attributes.contains(&KeyValue::new("messaging.kafka.offset", 1)));
            assert!(second.attributes.contains(&KeyValue::new("messaging.destination.name", TOPIC)));

            let sent: Vec<_> = harness.produced(OUT).iter().map(headers).collect();
            assert_eq!(sent, [header_of(first) + " tracestate=a=1", header_of(second)]);
        });
    }
}

#[test]
fn a_record_carries_the_handlers_own_span() {
    exporting(async |spans| {
        let handler = |message: Message, ctx: Context| forward(message, ctx).instrument(tracing::info_span!("own"));
        let harness = Harness::new(Route::each(TOPIC, handler)).await;
        harness.send(traced(7)).await;
        let own = &spans.named("own")[0];
        assert_eq!(own.span_context.trace_id(), TraceId::from(7));
        assert_eq!(headers(&harness.produced(OUT)[0]), header_of(own));
    });
}

#[test]
fn a_trace_that_is_not_sampled_goes_on_unsampled() {
    exporting(async |spans| {
        let harness = Harness::new(Route::each(TOPIC, forward)).await;
        harness.send(untraced().header("traceparent", format!("00-{:032x}-{:016x}-00", 7, 7))).await;
        let sent = headers(&harness.produced(OUT)[0]);
        assert!(sent.starts_with(&format!("traceparent=00-{:032x}-", 7)) && sent.ends_with("-00"), "{sent}");
        assert_eq!(spans.named(&process()), []);
    });
}

#[test]
fn a_batchs_span_links_to_a_bounded_number_of_distinct_contexts() {
    exporting(async |spans| {
        let handler = |batch: Batch, ctx: Context| async move {
            ctx.producer().send_all([Record::to(OUT), Record::to(OUT).trace_of(&batch[1])]).await?;
            Ok(())
        };
        let harness = Harness::new(Route::batch(TOPIC, handler).min_messages(202)).await;
        harness.send_all([untraced(), traced(1)].into_iter().chain((1..=200).map(traced))).await;
        let [job] = &spans.named(&process())[..] else { panic!("{spans:?}") };
        assert!(job.attributes.contains(&KeyValue::new("messaging.batch.message_count", 202)));
        let linked: Vec<_> = job.links.iter().map(|link| link.span_context.trace_id()).collect();
        assert_eq!(linked, Vec::from_iter((1..=128).map(TraceId::from)));
        assert_eq!((job.parent_span_id, &job.span_kind), (SpanId::INVALID, &SpanKind::Consumer));
        assert!(job.attributes.contains(&KeyValue::new("last_offset", 201)));

        let sent: Vec<_> = harness.produced(OUT).iter().map(headers).collect();
        assert_eq!(sent, [header_of(job), format!("traceparent={}", super::parent(1))]);
    });
}

#[test]
fn a_failure_marks_its_spans_and_a_dead_letter_gains_no_context() {
    exporting(async |spans| {
        // Even on a thread that is inside a span, which would give any other record its context.
        let _outer = tracing::info_span!("outer").entered();
        let refuse = |_: Message, _: Context| async { Err(Failure::permanent("it makes\nno sense")) };
        let harness = Harness::new(Route::each(TOPIC, refuse).dead_letter_queue(DeadLetterQueue::new("dlq"))).await;
        let odd = untraced().header("tracestate", "a=1, b=2").header("traceparent", [0xff]);
        let originals = harness.send_all([traced(7).header("tracestate", "a=1, b=2"), untraced(), odd]).await;

        let failed = [spans.named("job"), spans.named(&process())].concat();
        assert_eq!(
            Vec::from_iter(failed.into_iter().map(|span| span.status)),
            vec![Status::error("it makes\\nno sense"); 6]
        );
        let expected = [("error.type", "permanent"), ("messaging.operation.name", "process")]
            .map(|(key, value)| KeyValue::new(key, value));
        assert!(spans.named(&process()).iter().all(|span| expected.iter().all(|it| span.attributes.contains(it))));
        let letters = harness.dead_letters();
        assert_eq!(letters.len(), 3);
        for (letter, original) in letters.iter().zip(&originals) {
            let kept = letter.headers().filter(|header| !header.name().starts_with(b"source_"));
            assert_eq!(Vec::from_iter(kept), Vec::from_iter(original.headers()));
        }
    });
}

#[test]
fn only_a_tombstones_span_says_that_it_is_one() {
    exporting(async |spans| {
        let harness = Harness::new(Route::each(TOPIC, forward)).await;
        harness.send_all([Record::to(TOPIC), Record::to(TOPIC).payload("")]).await;
        let flag = KeyValue::new("messaging.kafka.message.tombstone", true);
        assert_eq!(
            Vec::from_iter(spans.named(&process()).iter().map(|span| span.attributes.contains(&flag))),
            [true, false]
        );
    });
}

#[test]
fn a_call_that_times_out_or_panics_marks_its_span() {
    exporting(async |spans| {
        let route = Route::each(TOPIC, async |message: Message, _| match message.text()? {
            "hang" => std::future::pending().await,
            _ => panic!("on purpose"),
        });
        let route = route
            .timeout(std::time::Duration::from_secs(1))
            .dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(0));
        let harness = Harness::new(route).await;
        harness.send_all(["hang", "panic"].map(|text| Record::to(TOPIC).payload(text))).await;
        harness.advance(std::time::Duration::from_secs(5)).await;
        let statuses = Vec::from_iter(spans.named(&process()).into_iter().map(|span| span.status));
        assert_eq!(statuses, ["timed out, or was cancelled", "the handler panicked"].map(Status::error));
    });
}
