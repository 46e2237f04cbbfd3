//! Each lane's consumer instance: its life, its hooks, and its buffer under manual offsets.

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;

use crate::support::*;

/// What happened, on which lane.
type Notes = Log<(&'static str, u16)>;

fn lanes(notes: &Notes, what: &str) -> Vec<u16> {
    sorted(notes.pick(|(note, lane)| (*note == what).then_some(*lane)))
}

struct Noting(Notes, u16);

impl Noting {
    fn route(notes: &Notes) -> Route {
        let open = {
            let notes = notes.clone();
            move |lane: Lane| {
                notes.push(("open", lane.id().get()));
                std::future::ready(Ok(Self(notes.clone(), lane.id().get())))
            }
        };
        Route::consumer(TOPIC, open).backoff(Backoff::fixed(BACKOFF)).tick_interval(60 * SECOND)
    }

    fn note(&self, what: &'static str, ctx: &Context) -> Result<(), Failure> {
        self.0.push((what, self.1));
        fail_if(ctx.lane().id() != self.1).fatal()
    }
}

impl Consumer for Noting {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        let has = |key: &str| !ctx.is_collapsed() && batch.iter().any(|message| message.key() == Some(key.as_bytes()));
        assert!(!has("1-panics"), "a bug");
        work(1).await;
        fail_if(has("2-fails"))?;
        self.note("consume", ctx)
    }

    async fn eofed(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.note("eofed", ctx)
    }

    async fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.note("tick", ctx)
    }

    async fn revoked(&mut self, revocation: Revocation, ctx: &Context) -> Result<(), Failure> {
        self.note(if revocation.is_lost() { "lost" } else { "revoked" }, ctx)
    }

    async fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.note("shutdown", ctx)
    }
}

#[tokio::test]
async fn each_lane_in_use_has_one_instance_which_gets_every_hook() {
    for last in ["revoked", "lost", "shutdown"] {
        let notes = Notes::default();
        let harness = Harness::new(Noting::route(&notes).virtual_partitions(by_digit(8))).await;
        for _ in 0..2 {
            harness.send_all(keyed("0 2 5")).await;
            harness.advance(31 * SECOND).await;
        }
        match last {
            "revoked" => harness.revoke(0).await,
            "lost" => harness.lose().await,
            _ => {}
        }
        harness.stop().await.unwrap();
        for once in ["open", "tick", last] {
            assert_eq!(lanes(&notes, once), [0, 2, 5], "{once}");
        }
        assert_eq!(lanes(&notes, "consume"), [0, 0, 2, 2, 5, 5]);
        // The first is for the partition while it was empty.
        assert_eq!(lanes(&notes, "eofed"), [0, 0, 0, 2, 2, 5, 5]);
        assert_eq!(notes.len(), 22, "no instance gets two last hooks");
    }
}

#[tokio::test]
async fn instances_outlive_a_collapse_but_for_one_that_panicked() {
    let notes = Notes::default();
    let harness = Harness::new(Noting::route(&notes).virtual_partitions(by_digit(3))).await;
    for keys in ["0 1-panics 2-fails", "0 1 2"] {
        harness.send_all(keyed(keys)).await;
        harness.advance(2 * BACKOFF).await;
    }
    harness.assert_committed(0, 6);
    assert_eq!(lanes(&notes, "open"), [0, 1, 1, 2]);
}

/// Keeps what it is given until a hook flushes it.
struct Buffer {
    held: Vec<Position>,
    flushed: Log<Vec<i64>>,
}

impl Buffer {
    fn route(flushed: &Log<Vec<i64>>) -> Route {
        let flushed = flushed.clone();
        let open = move |_| std::future::ready(Ok(Self { held: Vec::new(), flushed: flushed.clone() }));
        let route = Route::consumer(TOPIC, open).manual_offsets().tick_interval(60 * SECOND);
        route.backoff(Backoff::fixed(BACKOFF)).virtual_partitions(by_digit(2))
    }

    fn flush(&mut self, ctx: &Context) -> Result<(), Failure> {
        let Some(last) = self.held.last().copied() else { return Ok(()) };
        self.flushed.push(self.held.drain(..).map(|position| position.offset().get()).collect());
        Ok(ctx.mark_as_consumed(last)?)
    }
}

impl Consumer for Buffer {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        for message in batch {
            let command = &message.key().unwrap_or_default()[1..];
            fail_if(command == b"-fails" && ctx.attempt() == 1).at(message)?;
            fail_if(command == b"-poison").permanent().at(message)?;
            self.held.push(message.position());
            if command == b"-flushes" {
                self.flush(ctx)?;
            } else if command == b"-collapses" {
                ctx.collapse_until(100);
            }
        }
        Ok(())
    }

    async fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.flush(ctx)
    }

    async fn revoked(&mut self, _: Revocation, ctx: &Context) -> Result<(), Failure> {
        self.flush(ctx)
    }
}

#[tokio::test]
async fn with_manual_offsets_the_commit_waits_for_every_lanes_buffer() {
    let flushed = Log::default();
    let harness = Harness::new(Buffer::route(&flushed)).await;
    harness.send_all(keyed("0 1 0 1")).await;
    harness.assert_committed(0, 0);
    harness.send_all(keyed("0-flushes")).await;
    harness.assert_committed(0, 1);
    harness.advance(60 * SECOND).await;
    harness.assert_committed(0, 5);

    harness.send_all(keyed("1 0")).await;
    harness.revoke(0).await;
    harness.assert_committed(0, 7);
    assert_eq!(sorted(flushed.all()), [&[0, 2, 4][..], &[1, 3], &[5], &[6]]);
}

#[tokio::test]
async fn with_manual_offsets_a_failure_goes_back_to_the_lowest_unmarked_offset_with_empty_buffers() {
    for (bad, dead) in [("1-fails", None), ("1-poison", Some(5))] {
        let flushed = Log::default();
        let harness = Harness::new(Buffer::route(&flushed).dead_letter_queue(DeadLetterQueue::new("dlq"))).await;
        harness.send_all(keyed("0 0-flushes 1 0 1")).await;
        harness.send_all(keyed(&format!("{bad} 0 1"))).await;
        harness.assert_committed(0, 2);
        harness.advance(130 * SECOND).await;
        harness.assert_dead_lettered(0, dead);
        harness.assert_committed(0, 8);
        assert_eq!(sorted(flushed.all().concat()), Vec::from_iter((0..8).filter(|offset| Some(*offset) != dead)));
    }
}

#[tokio::test]
async fn with_manual_offsets_a_requested_collapse_begins_with_what_other_lanes_had_buffered() {
    let flushed = Log::default();
    let harness = Harness::new(Buffer::route(&flushed)).await;
    harness.send_all(keyed("1-collapses")).await;
    harness.assert_committed(0, 0);
    harness.send_all(keyed("1 1-flushes")).await;
    harness.advance(60 * SECOND).await;
    assert_eq!(flushed.all(), [[0, 1, 2]]);
    harness.assert_committed(0, 3);
}
