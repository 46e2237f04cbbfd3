//! Each form of handler in a replay.

use std::time::Duration;

use karafka_core::extension::{Filter, FilterContext, Verdict};
use karafka_pro::prelude::*;

use super::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_letter_whose_unawaited_send_fails_is_not_done() {
    let office = Office::new();
    office.post(0..3);
    let route = Route::each_with(office.topic(), office.fixture.another_topic("out", 1), async |out, message, ctx| {
        drop(ctx.producer().send(Record::to(out).partition(if message.offset() == 1 { 9 } else { 0 })));
        Ok(())
    });
    office.dlq(&route, "replay --yes").await.exits(1, &["offset 1", "did not await", "no such partition"]);
    assert_eq!(office.replayed("").await, [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_send_that_fails_between_jobs_fails_the_unmarked_letter() {
    let office = Office::new();
    office.post(0..3);
    let route = Route::each_with(office.topic(), office.fixture.another_topic("out", 1), async |out, message, ctx| {
        tokio::spawn(async move {
            ctx.stopping().await;
            drop(ctx.producer().send(Record::to(out).partition(9)));
            _ = ctx.mark_as_consumed(&message);
        });
        Ok(())
    });
    let (route, cause) = (route.manual_offsets(), ["failed again", "did not await", "no such partition"]);
    office.dlq(&route, "replay --yes --offset 1").await.exits(1, &cause).exits(1, &["offset 1 of"]);
    office.dlq(&route, "replay --yes --offset 1 --requeue-failed").await.exits(5, &cause);
    assert_eq!(office.replayed("").await, [0, 2, 1]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_send_that_fails_between_jobs_is_not_blamed_on_the_next_letter() {
    let office = Office::new();
    office.post_as(&office.fixture.group, [(0, 1), (1, 2), (0, 3)].map(|(at, offset)| (at, offset.to_string())));
    let state = (office.fixture.another_topic("out", 1), Log::<Context>::default());
    let route = Route::each_with(office.topic(), state, async |(out, contexts), message: Message, ctx: Context| {
        contexts.push(ctx.clone());
        if message.offset() == 2 {
            // Partition 0's lane is idle while partition 1's job runs.
            drop(contexts.all()[0].producer().send(Record::to(out).partition(9)));
        }
        Ok(ctx.mark_as_consumed(&message)?)
    });
    let words = ["Replayed 3 of 3", "nothing left unmarked", "no such partition"];
    office.dlq(&route.manual_offsets(), "replay --yes").await.exits(0, &words);
}

/// Buffers, and writes each flush to `log`. A flush fails while it holds `poison`.
struct Buffer {
    held: Vec<Message>,
    log: Log<Vec<i64>>,
    poison: i64,
}

impl BlockingConsumer for Buffer {
    fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
        self.held.extend(batch.iter().cloned());
        Ok(())
    }

    fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        if self.held.iter().any(|message| message.offset() == self.poison) {
            return Err("cannot flush".into());
        }
        self.log.push(self.held.iter().map(|message| message.offset().get()).collect());
        self.held.last().map_or(Ok(()), |last| ctx.mark_as_consumed(last))?;
        Ok(ctx.commit().wait()?)
    }
}

fn buffering(office: &Office, poison: i64) -> (Route, Log<Vec<i64>>) {
    let flushes = Log::default();
    let log = flushes.clone();
    let route =
        Route::blocking_consumer(office.topic(), move |_| Ok(Buffer { held: Vec::new(), log: log.clone(), poison }));
    (route.manual_offsets(), flushes)
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn an_instance_sees_rising_offsets_of_one_partition() {
    let office = Office::new();
    let places = [(0, 5), (1, 2), (0, 8), (0, 3), (0, 3), (0, 4), (1, 6)];
    office.post_as(&office.fixture.group, places.map(|(partition, offset)| (partition, offset.to_string())));
    let (route, flushes) = buffering(&office, -1);
    office.dlq(&route, "replay --yes").await.exits(0, &["Replayed 7 of 7"]);
    assert_eq!(flushes.all(), [vec![5, 8], vec![3], vec![3, 4], vec![2, 6]]);
    assert_eq!(office.replayed("").await, [0; 0]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_failed_flush_is_narrowed_down_to_its_letter() {
    let office = Office::new();
    office.post(1..=4);
    let (route, flushes) = buffering(&office, 2);
    office.dlq(&route, "replay --yes").await.exits(1, &["offset 2 of", "cannot flush", "Replayed 1 of 4"]);
    office.dlq(&route, "replay --yes --requeue-failed").await.exits(5, &["Replayed 2 of 3"]);
    assert_eq!(flushes.all(), [[1], [3], [4]]);
    assert_eq!(office.replayed("").await, [2]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_flush_that_is_put_off_loses_no_buffered_letter() {
    /// Flushes at three letters. The first flush of all loses them, and asks for a retry.
    struct Uploader(Vec<Message>, Log<Vec<i64>>);

    impl Consumer for Uploader {
        async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
            self.0.extend(batch.iter().cloned());
            if self.0.len() < 3 { Ok(()) } else { self.shutdown(ctx).await }
        }

        async fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
            let held = std::mem::take(&mut self.0);
            if self.1.is_empty() {
                self.1.push(Vec::new());
                return Err(Failure::retry_after(Duration::from_millis(1)));
            }
            self.1.push(held.iter().map(|message| message.offset().get()).collect());
            Ok(held.last().map_or(Ok(()), |last| ctx.mark_as_consumed(last))?)
        }
    }

    let (office, flushes) = (Office::new(), Log::default());
    office.post(1..=4);
    let log = flushes.clone();
    let route = Route::consumer(office.topic(), move |_| std::future::ready(Ok(Uploader(Vec::new(), log.clone()))));
    office.dlq(&route.manual_offsets(), "replay --yes").await.exits(0, &["Replayed 4 of 4"]);
    assert_eq!(flushes.all().concat(), [1, 2, 3, 4]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn with_manual_offsets_only_marks_count_also_late_ones() {
    let office = Office::new();
    office.post(1..=3);
    let route = Route::batch(office.topic(), |batch: Batch, ctx: Context| async move {
        if batch[0].offset() == 2 {
            tokio::spawn(async move {
                ctx.stopping().await;
                ctx.mark_as_consumed(&batch[0]).unwrap();
            });
        }
        Ok(())
    });
    office.dlq(&route.manual_offsets(), "replay --yes --requeue-failed").await.exits(1, &["left 1 letter", "unmarked"]);
    assert_eq!(office.replayed("").await, [3]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_later_mark_does_not_cover_a_letter_at_which_the_handler_sought() {
    let office = Office::new();
    office.post(1..=2);
    let route = Route::each(office.topic(), |message: Message, ctx: Context| async move {
        if message.offset() == 1 {
            drop(ctx.seek(0))
        } else {
            ctx.mark_as_consumed(&message)?
        }
        Ok(())
    });
    office.dlq(&route.manual_offsets(), "replay --yes --requeue-failed").await.exits(5, &["tried to seek"]);
    assert_eq!(office.replayed("").await, [1]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_consumers_hooks_run_and_one_that_cannot_be_made_blames_no_letter() {
    struct Hooked(Log<&'static str>);

    impl Consumer for Hooked {
        async fn consume(&mut self, _: &Batch, _: &Context) -> Result<(), Failure> {
            self.0.push("consume");
            Ok(())
        }

        async fn tick(&mut self, _: &Context) -> Result<(), Failure> {
            self.0.push("tick");
            Ok(())
        }

        async fn eofed(&mut self, _: &Context) -> Result<(), Failure> {
            self.0.push("eofed");
            Err("no matter".into())
        }

        async fn shutdown(&mut self, _: &Context) -> Result<(), Failure> {
            self.0.push("shutdown");
            Ok(())
        }
    }

    let (office, calls) = (Office::new(), Log::default());
    office.post(1..=2);
    let unmade = Route::consumer(office.topic(), |_| async { Err::<Hooked, _>("no database".into()) });
    office.dlq(&unmade, "replay --yes --requeue-failed").await.exits(1, &["cannot start the handler: no database"]);
    let log = calls.clone();
    let route = Route::consumer(office.topic(), move |_| std::future::ready(Ok(Hooked(log.clone()))));
    office.dlq(&route.tick_interval(Duration::from_nanos(1)), "replay --yes").await.exits(0, &["eofed hook", "2 of 2"]);
    assert_eq!(calls.all(), ["consume", "tick", "consume", "tick", "eofed", "shutdown"]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn panics_timeouts_and_fatal_failures_lose_no_letter() {
    let office = Office::new();
    office.post([1]);
    let panicking = Route::each_blocking(office.topic(), |_, _| panic!("out of its mind"));
    office.dlq(&panicking, "replay --yes").await.exits(1, &["panicked: out of its mind"]);
    let hanging = Route::each(office.topic(), |_, _| std::future::pending()).timeout(Duration::from_millis(20));
    office.dlq(&hanging, "replay --yes").await.exits(1, &["timed out after 20ms"]);
    let fatal = Route::each(office.topic(), |_, _| async { Err(Failure::fatal("the disk is full")) });
    office.dlq(&fatal, "replay --yes --requeue-failed").await.exits(1, &["the disk is full"]);
    assert_eq!(office.fixture.kafka.end_offset(&office.queue, 0).unwrap(), 1);
    assert_eq!(office.replayed("").await, [1]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn waits_are_kept_within_bounds_seeks_refused_and_filters_and_lanes_unused() {
    struct DropAll;

    impl Filter for DropAll {
        fn check(&mut self, _: &Message, _: &FilterContext<'_>) -> Verdict {
            Verdict::Drop
        }
    }

    let (office, seen) = (Office::new(), Log::default());
    office.post(1..=4);
    let route =
        Route::each_with(office.topic(), seen.clone(), |seen: Log<i64>, message: Message, ctx: Context| async move {
            let (offset, moment) = (message.offset().get(), Duration::from_millis(1));
            seen.push(offset);
            match offset {
                1 if seen.len() == 1 => Ok(ctx.pause(moment)?),
                1 => Ok(()),
                2 => Err(Failure::retry_after(moment)),
                3 => ctx.seek(0).await.map_or(Ok(()), |()| Err(Failure::fatal("the seek was carried out"))),
                _ => Ok(ctx.pause(Duration::MAX)?),
            }
        });
    let route = route.filter(|_| DropAll).virtual_partitions(VirtualPartitions::by_key());
    let words = ["put it off more than 10 times", "tried to seek", "asked to wait", "Replayed 1 of 4"];
    office.dlq(&route, "replay --yes --requeue-failed").await.exits(1, &words);
    assert_eq!(seen.all(), [&[1; 2][..], &[2; 11], &[3, 4]].concat());
    assert_eq!(office.replayed("").await, [4, 2, 3]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_replay_goes_through_the_layers() {
    let office = Office::new();
    office.post(0..3);
    let (route, seen) = office.recording(&[]);
    let odd_only = async |call: karafka_core::Call, next: karafka_core::Next| {
        assert!(call.context().is_replay());
        if call.messages()[0].offset() == 1 { next.run(call).await } else { Ok(()) }
    };
    let app = office.fixture.app().layer(odd_only).route(route.dead_letter_queue(DeadLetterQueue::new(&office.queue)));
    super::dlq(app, "replay --yes").await.exits(0, &["Replayed 3 of 3"]);
    assert_eq!(seen.all(), [1]);
}
