//! What a plain subscriber writes.

use std::io;
use std::sync::Once;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Running};
use karafka_testing::Harness;
use karafka_tests::{Fixture, Log, until};
use tracing::Dispatch;

use super::{OUT, TOPIC, forward, forwarders, headers, parent, run_with, traced, untraced};

#[derive(Clone, Default)]
struct Lines(Log<String>);

impl io::Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(String::from_utf8_lossy(line).trim().to_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Lines {
    fn with(&self, text: &str) -> Vec<String> {
        self.0.pick(|line| line.contains(text).then(|| line.clone()))
    }

    async fn wait_for(&self, text: &str) {
        until(text, || !self.with(text).is_empty()).await;
    }
}

fn logging(filter: &str, test: impl AsyncFnOnce(Lines)) {
    let (lines, format) = (Lines::default(), tracing_subscriber::fmt().with_ansi(false).without_time());
    let writer = lines.clone();
    run_with(format.with_env_filter(filter).with_writer(move || writer.clone()).finish(), test(lines));
}

/// Starts a real app whose listener logs to this thread's subscriber.
async fn start(app: AppBuilder) -> Running {
    let (subscriber, once) = (tracing::dispatcher::get_default(Dispatch::clone), Once::new());
    let install = move || std::mem::forget(tracing::dispatcher::set_default(&subscriber));
    app.on_event(move |_| once.call_once(&install)).build().unwrap().start().await.unwrap()
}

#[test]
fn a_handlers_lines_fall_inside_its_jobs_span() {
    for route in forwarders() {
        logging("info", async |lines| {
            let harness = Harness::new(route).await;
            harness.send_all([traced(1), untraced()]).await;
            let span = r#"job{group="harness" topic="orders" partition=0 lane=0 first_offset=0 last_offset=1 messages=2 attempt=1}"#;
            assert_eq!(lines.with("forwarding"), vec![format!("INFO {span}: operations::traces: forwarding"); 2]);
            assert_eq!(headers(&harness.produced(OUT)[0]), format!("traceparent={}", parent(1)));
        });
    }
}

#[test]
fn a_retry_and_a_hook_have_spans_of_their_own() {
    struct Flaky;
    impl BlockingConsumer for Flaky {
        fn consume(&mut self, _: &Batch, ctx: &Context) -> Result<(), Failure> {
            tracing::info!("consuming");
            if ctx.attempt() == 1 { Err("the database is away".into()) } else { Ok(()) }
        }

        fn shutdown(&mut self, _: &Context) -> Result<(), Failure> {
            tracing::info!("closing");
            Ok(())
        }
    }
    logging("info", async |lines| {
        let harness = Harness::new(Route::blocking_consumer(TOPIC, |_| Ok(Flaky))).await;
        harness.send(untraced()).await;
        harness.advance(Duration::from_secs(60)).await;
        harness.stop().await.unwrap();
        assert_eq!(lines.with("attempt=2}: operations::traces::log: consuming").len(), 1);
        assert_eq!(lines.with(r#"hook{group="harness" topic="orders" partition=0 lane=0 hook="shutdown"}"#).len(), 1);
    });
}

#[test]
fn spans_can_be_turned_off_and_context_still_goes_on() {
    logging("info,karafka::job=off", async |lines| {
        let harness = Harness::new(Route::each(TOPIC, forward)).await;
        harness.send(traced(1)).await;
        assert_eq!(lines.with("forwarding"), ["INFO operations::traces: forwarding"]);
        assert_eq!(headers(&harness.produced(OUT)[0]), format!("traceparent={}", parent(1)));
    });
}

fn refusing(topic: &str) -> Route {
    Route::each(topic, |_: Message, _: Context| async { Err(Failure::permanent("it makes no sense")) })
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_stuck_spell_is_logged_from_its_start_to_its_end() {
    logging("karafka=info", async |lines| {
        let fixture = Fixture::new(3);
        let (running, topic) = (start(fixture.app().route(refusing(&fixture.topic))).await, &fixture.topic);
        fixture.fill(1, 1);
        lines.wait_for(&format!("count=3 partitions=\"{topic} 0-2\"")).await;
        lines.wait_for("kind=partition.stuck").await;
        assert_eq!(lines.with("partition.recovered"), [""; 0]);

        running.handle().partition(topic, 1).skip(0).await.unwrap();
        lines.wait_for(&format!("WARN karafka: {topic}/1 at offset 0: skipped")).await;
        lines.wait_for(&format!("INFO karafka: {topic}/1: the commit has passed offset 0, after it was stuck")).await;
        running.stop().await.unwrap();
    });
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_flood_of_dead_letters_is_cut_and_counted() {
    logging("karafka=info", async |lines| {
        let fixture = Fixture::new(1);
        let queue = fixture.another_topic("dlq", 1);
        fixture.fill(0, 30);
        let running =
            start(fixture.app().route(refusing(&fixture.topic).dead_letter_queue(DeadLetterQueue::new(&queue)))).await;
        fixture.caught_up().await;
        running.stop().await.unwrap();
        assert_eq!(lines.with(&format!(": dead-lettered to {queue}")).len(), 20);
        assert_eq!(lines.with("10 more lines of this kind were left out kind=message.dead_lettered").len(), 1);
    });
}
