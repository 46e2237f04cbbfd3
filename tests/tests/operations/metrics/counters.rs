//! Counters and the histogram.

use std::collections::BTreeSet;

use karafka_core::Event;
use karafka_core::extension::{Filter, FilterContext, Verdict};
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::{EmbeddedBroker, Harness};
use karafka_tests::{Log, until, until_eq};

use super::{HOUR, Prometheus, SECOND, TOPIC, app, orders, scripted, start};

const ROUTE: &str = "group=shop topic=orders";

#[tokio::test]
async fn throughput_and_handler_time_are_counted() {
    let prometheus = Prometheus::install();
    let harness = start(scripted()).await;
    prometheus.assert("messages_handled_total", ROUTE, 0);
    harness.send_all(orders("a bb").chain([Record::to(TOPIC).key("key").payload("ccc")])).await;
    harness.send_all(orders("slow")).await;
    harness.advance(3 * SECOND).await;

    prometheus.assert("messages_fetched_total", ROUTE, 4);
    prometheus.assert("fetched_bytes_total", ROUTE, 13);
    prometheus.assert("messages_handled_total", ROUTE, 4);
    prometheus.assert("job_duration_seconds_count", ROUTE, 2);
    prometheus.assert("job_duration_seconds_bucket", "le=1", 1);
    assert_eq!(prometheus.values("job_duration_seconds_sum", ROUTE)[0].round(), 2.0);
    // The first is that of the starting position.
    prometheus.assert("commits_total", ROUTE, 3);
}

#[tokio::test]
async fn a_job_that_gives_messages_back_is_timed_once() {
    let prometheus = Prometheus::install();
    let ends = Log::default();
    let seen = ends.clone();
    let app = app(scripted().parallel_keys(ParallelKeys::unordered())).on_event(move |event| {
        if matches!(event, Event::JobEnded { .. }) {
            seen.push(());
        }
    });
    let harness = Harness::builder(app).start().await.unwrap();
    // Calls that never wait are what makes messages share a job.
    harness.send_all(orders(&"ok ".repeat(100))).await;
    let (jobs, time) = ("job_duration_seconds_count", "job_duration_seconds_sum");
    let (before, ends_before) = (prometheus.values(jobs, ROUTE)[0], ends.len());
    harness.send_all(orders("slow slow")).await;
    harness.advance(3 * SECOND).await;
    assert_eq!(ends.len() - ends_before, 3, "observers see the job that sheds end twice");
    assert_eq!((prometheus.values(jobs, ROUTE)[0] - before, prometheus.values(time, ROUTE)[0].round()), (2.0, 4.0));
}

#[tokio::test]
async fn retries_dead_letters_and_errors_are_counted() {
    let prometheus = Prometheus::install();
    let harness = start(scripted().dead_letter_queue(DeadLetterQueue::new("orders.dlq"))).await;
    prometheus.assert("errors_total", "group=shop kind=handler.error", 0);
    prometheus.assert("errors_total", "group=shop kind=transaction.error", 0);
    harness.send_all(orders("ok bad flaky bad")).await;
    harness.advance(HOUR).await;
    harness.assert_committed(0, 4);

    prometheus.assert("messages_handled_total", ROUTE, 2);
    prometheus.assert("retries_total", ROUTE, 1);
    prometheus.assert("dead_letters_total", ROUTE, 2);
    prometheus.assert("jobs_failed_total", ROUTE, 3);
    prometheus.assert("errors_total", "group=shop kind=handler.error", 3);
    prometheus.assert("messages_skipped_total", ROUTE, 0);
}

#[tokio::test]
async fn what_a_filter_drops_is_not_counted_as_skipped() {
    struct NoSpam;
    impl Filter for NoSpam {
        fn check(&mut self, message: &Message, _: &FilterContext<'_>) -> Verdict {
            if message.payload() == Some(b"spam") { Verdict::Drop } else { Verdict::Pass }
        }
    }
    let prometheus = Prometheus::install();
    let harness = start(scripted().skip(SkipRule::permanent_failures()).filter(|_| NoSpam)).await;
    harness.send_all(orders("spam bad ok spam")).await;
    prometheus.assert("messages_filtered_total", ROUTE, 2);
    prometheus.assert("messages_skipped_total", ROUTE, 1);
}

#[tokio::test]
async fn rebalances_and_pauses_are_counted() {
    let prometheus = Prometheus::install();
    let harness = start(scripted()).await;
    harness.partition(0).pause().await.unwrap();
    harness.settle().await;
    prometheus.assert("pauses_total", "topic=orders reason=user", 1);
    prometheus.assert("pauses_total", "topic=orders reason=backpressure", 0);

    let assigned = prometheus.values("rebalances_total", "change=assigned")[0];
    harness.revoke(0).await;
    harness.reassign().await;
    harness.lose().await;
    prometheus.assert("rebalances_total", "group=shop change=revoked", 1);
    prometheus.assert("rebalances_total", "group=shop change=lost", 1);
    assert!(assigned >= 1.0 && prometheus.values("rebalances_total", "change=assigned")[0] > assigned);
}

#[tokio::test]
async fn collapses_are_counted() {
    let prometheus = Prometheus::install();
    let harness = start(scripted().virtual_partitions(VirtualPartitions::by_key().max_partitions(4))).await;
    harness.send_all(orders("ok")).await;
    prometheus.assert("collapses_total", ROUTE, 0);
    for collapses in 1..=2 {
        harness.send_all(orders("ok flaky ok")).await;
        harness.advance(HOUR).await;
        prometheus.assert("collapses_total", ROUTE, collapses);
    }
}

#[tokio::test]
async fn failed_commits_and_the_producers_errors_are_counted() {
    let (prometheus, broker) = (Prometheus::install(), EmbeddedBroker::start().unwrap());
    broker.create_topic(TOPIC, 1).unwrap();
    broker.reject_next_commits(2).unwrap();
    let app = app(scripted()).brokers(broker.brokers()).shutdown_timeout(SECOND);
    let running = app.build().unwrap().start().await.unwrap();
    running.handle().producer().send_all(orders("ok")).await.unwrap();
    until_eq("the commit", Some(1), || broker.committed("shop", TOPIC, 0).unwrap()).await;
    prometheus.assert("commits_failed_total", ROUTE, 2);

    prometheus.assert("errors_total", "kind=producer.error", 0);
    broker.set_down().unwrap();
    let _unsent = running.handle().producer().send(Record::to(TOPIC));
    until("a producer's error", || prometheus.values("errors_total", "kind=producer.error")[0] > 0.0).await;
    // With the broker down, the last commit may fail.
    let _ = running.stop().await;
}

#[tokio::test]
async fn every_metric_has_help_and_is_in_the_reference() {
    let prometheus = Prometheus::install();
    let harness = Harness::new(scripted().virtual_partitions(VirtualPartitions::by_key())).await;
    harness.send_all(orders("ok")).await;
    harness.advance(2 * SECOND).await;

    let names = |text: &str, start: &str| -> BTreeSet<String> {
        let name = |line: &str| Some(line.strip_prefix(start)?.split([' ', '`']).next()?.to_owned());
        text.lines().filter_map(name).collect()
    };
    let exported = names(&prometheus.text(), "# TYPE karafka_");
    assert!(exported.contains("partition_lag_seconds"));
    assert_eq!(exported, names(&prometheus.text(), "# HELP karafka_"));
    assert_eq!(exported, names(include_str!("../../../../docs/reference/metrics.md"), "| `karafka_"));
}
