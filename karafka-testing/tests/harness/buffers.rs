//! Consumers that buffer, under manual offsets.

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_testing::Harness;

use crate::support::{LaneForEachLetter, Log, MINUTE, SECOND, TOPIC, order};

#[derive(Clone, Default)]
struct Uploader {
    /// It flushes in `consume` when it has this many, and otherwise in `tick`.
    flush_at: Option<usize>,
    names_culprits: bool,
    buffer: Vec<Message>,
    uploads: Log<Vec<i64>>,
}

impl Uploader {
    fn route(&self) -> Route {
        let blank = self.clone();
        Route::consumer(TOPIC, move |_| std::future::ready(Ok(blank.clone())))
            .manual_offsets()
            .tick_interval(10 * SECOND)
            .backoff(Backoff::fixed(SECOND))
            .dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(2))
    }

    fn flush(&mut self, ctx: &Context) -> Result<(), Failure> {
        if let Some(bad) = self.buffer.iter().find(|message| message.payload() == Some(b"bad")) {
            let failure = Failure::from("the upload was refused");
            return Err(if self.names_culprits { failure.at(bad) } else { failure });
        }
        if let Some(last) = self.buffer.last() {
            ctx.mark_as_consumed(last)?;
            self.uploads.push(self.buffer.drain(..).map(|message| message.offset().get()).collect());
        }
        Ok(())
    }
}

impl Consumer for Uploader {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        for message in batch {
            self.buffer.push(message.clone());
            if message.payload() == Some(b"until the stop") {
                ctx.stopping().await;
                return Ok(());
            }
        }
        if self.flush_at.is_some_and(|full| self.buffer.len() >= full) { self.flush(ctx) } else { Ok(()) }
    }

    async fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        if self.flush_at.is_none() { self.flush(ctx) } else { Ok(()) }
    }

    async fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.flush(ctx)
    }
}

#[tokio::test]
async fn a_flush_failure_that_names_no_culprit_gives_up_on_no_message_and_is_reported_as_stuck() {
    let harness = Harness::new(Uploader { flush_at: Some(3), ..Uploader::default() }.route().max_messages(1)).await;
    harness.send_all(["good", "bad", "good", "good", "good"].map(order)).await;
    harness.advance(10 * MINUTE).await;

    harness.assert_dead_lettered(0, []);
    harness.assert_committed(0, 0);
    harness.assert_state(0, PartitionState::Stuck);
    let reports = harness.errors_of(ErrorKind::STUCK);
    assert!(matches!(&reports[..], [only] if only.to_string().contains("Failure::at()")), "{reports:?}");
}

async fn a_named_culprit_runs_out_of_attempts_and_is_dead_lettered(flush_at: Option<usize>) {
    let uploader = Uploader { flush_at, names_culprits: true, ..Uploader::default() };
    let harness = Harness::new(uploader.route().max_messages(1)).await;
    harness.send_all(["good", "bad", "good", "good"].map(order)).await;
    harness.advance(10 * MINUTE).await;

    harness.assert_dead_lettered(0, [1]);
    assert_eq!(harness.dead_letters()[0].header("source_attempts").unwrap().text(), Some("3"));
    assert_eq!(uploader.uploads.all(), [[0, 2, 3]]);
    harness.assert_committed(0, 4);
}

#[tokio::test]
async fn a_buffered_culprit_that_consume_names_is_dead_lettered() {
    a_named_culprit_runs_out_of_attempts_and_is_dead_lettered(Some(3)).await;
}

#[tokio::test]
async fn a_buffered_culprit_that_tick_names_is_dead_lettered() {
    a_named_culprit_runs_out_of_attempts_and_is_dead_lettered(None).await;
}

#[tokio::test]
async fn a_seek_makes_the_instances_anew_so_that_no_buffer_has_a_message_twice() {
    let uploader = Uploader::default();
    let harness = Harness::new(uploader.route()).await;
    harness.send_all(["a", "b", "c"].map(order)).await;
    harness.partition(0).seek(Offset::new(1)).await.unwrap();
    harness.advance(MINUTE).await;
    assert_eq!(uploader.uploads.all(), [[1, 2]]);
    harness.assert_committed(0, 3);
}

#[tokio::test]
async fn a_buffer_that_broke_off_for_a_stop_is_not_given_its_messages_again() {
    let uploader = Uploader { flush_at: Some(1), ..Uploader::default() };
    let harness = Harness::new(uploader.route().partitioner(|_| LaneForEachLetter)).await;
    // The other lane's message is done first, so the two below it are holes that a stop would close.
    harness.send_all([order("until the stop").key("a"), order("x").key("a"), order("x").key("b")]).await;
    harness.stop().await.unwrap();
    assert_eq!(uploader.uploads.all(), [[2], [0]]);
    harness.assert_committed(0, 1);
}
