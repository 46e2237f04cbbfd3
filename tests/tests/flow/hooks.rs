//! Consumers' hooks, and `start_from`.

use std::time::Instant;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_tests::{Fixture, Gate, Log, until, until_eq};

use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, millis, offsets, under_each_protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    /// With the batch's last offset.
    Consume(i64),
    Tick,
    Eofed,
    Revoked {
        lost: bool,
        marked: bool,
    },
    Shutdown,
}

/// The calls that consumers got, each with its partition.
#[derive(Clone, Debug, Default)]
pub(crate) struct Calls(Log<(i32, Call)>);

impl Calls {
    pub(crate) fn of(&self, partition: i32) -> Vec<Call> {
        self.0.pick(|(which, call)| (*which == partition).then_some(*call))
    }

    fn count(&self, partition: i32, call: Call) -> usize {
        self.of(partition).into_iter().filter(|other| *other == call).count()
    }

    /// Consumers that mark only in their hooks, and tick only if the test sets an interval.
    pub(crate) fn buffering_route(&self, topic: &str) -> Route {
        let calls = self.clone();
        let open = move |_| std::future::ready(Ok(Buffer { calls: calls.clone(), last: None }));
        Route::consumer(topic, open).manual_offsets().tick_interval(HOUR)
    }
}

struct Buffer {
    calls: Calls,
    last: Option<Position>,
}

impl Buffer {
    fn note(&self, call: Call, ctx: &Context) {
        self.calls.0.push((ctx.lane().partition().get(), call));
    }

    fn flush(&mut self, ctx: &Context) -> Result<(), Failure> {
        Ok(self.last.take().map_or(Ok(()), |last| ctx.mark_as_consumed(last))?)
    }
}

impl Consumer for Buffer {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        tokio::time::sleep(millis(2)).await;
        let last = self.last.insert(batch[batch.len() - 1].position()).offset();
        self.note(Call::Consume(last.get()), ctx);
        Ok(())
    }

    async fn eofed(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.note(Call::Eofed, ctx);
        Ok(())
    }

    async fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.note(Call::Tick, ctx);
        self.flush(ctx)
    }

    async fn revoked(&mut self, revocation: Revocation, ctx: &Context) -> Result<(), Failure> {
        assert!(revocation.deadline() > Instant::now());
        let marked = self.flush(ctx).is_ok();
        self.note(Call::Revoked { lost: revocation.is_lost(), marked }, ctx);
        Ok(())
    }

    async fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.note(Call::Shutdown, ctx);
        self.flush(ctx)
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn tick_runs_and_marks_whether_the_partition_is_busy_or_idle() {
    let (fixture, calls) = (Fixture::new(2), Calls::default());
    fixture.fill(0, 200);
    let route = calls.buffering_route(&fixture.topic).max_messages(1).tick_interval(millis(50));
    let member = Member::start(fixture.app(), route).await;
    fixture.caught_up().await;
    until("ticks of the empty partition", || calls.count(1, Call::Tick) >= 3).await;
    member.stop().await;

    let calls = calls.of(0);
    let busy = calls.iter().skip_while(|call| **call != Call::Consume(0));
    let ticks = busy.take_while(|call| **call != Call::Consume(199)).filter(|call| **call == Call::Tick);
    assert!(ticks.count() >= 2, "{calls:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn eofed_runs_each_time_that_everything_is_handled() {
    let (fixture, calls) = (Fixture::new(2), Calls::default());
    fixture.fill(0, 30);
    let member = Member::start(fixture.app(), calls.buffering_route(&fixture.topic).max_messages(1)).await;
    let mut expected: Vec<_> = (0..30).map(Call::Consume).chain([Call::Eofed]).collect();
    until_eq("the first end", expected.clone(), || calls.of(0)).await;
    fixture.fill(0, 1);
    expected.extend([Call::Consume(30), Call::Eofed]);
    until_eq("the second end", expected, || calls.of(0)).await;
    until_eq("the empty partition's end", vec![Call::Eofed], || calls.of(1)).await;
    member.stop().await;
}

async fn marks_of_the_revoked_and_shutdown_hooks_are_committed(protocol: Protocol) {
    let (fixture, calls) = (Fixture::new(2), Calls::default());
    fixture.fill_all(10);
    let resident = Member::start(protocol.app(&fixture), calls.buffering_route(&fixture.topic)).await;
    until("the messages", || (0..2).all(|partition| calls.count(partition, Call::Consume(9)) == 1)).await;
    assert_eq!([0, 1].map(|partition| fixture.committed(partition)), [Some(0); 2]);

    let seen = Seen::default();
    let guest = Member::start(protocol.app(&fixture), seen.route(&fixture.topic)).await;
    let moved = guest.owns(1).await[0];
    assert_eq!(calls.of(moved).last(), Some(&Call::Revoked { lost: false, marked: true }));
    assert_eq!(fixture.committed(moved), Some(10));

    let kept = 1 - moved;
    fixture.fill(kept, 5);
    until("the new messages", || calls.count(kept, Call::Consume(14)) == 1).await;
    resident.stop().await;
    assert_eq!((calls.of(kept).last(), fixture.committed(kept)), (Some(&Call::Shutdown), Some(15)));
    guest.stop().await;
    assert_eq!(seen.len(), 0);
}
under_each_protocol!(marks_of_the_revoked_and_shutdown_hooks_are_committed);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_blocking_consumer_is_recreated_after_a_panic_and_flushes_at_shutdown() {
    struct Fragile(Option<Position>);

    impl BlockingConsumer for Fragile {
        fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
            assert!(batch[0].offset() != 3 || ctx.attempt() > 1, "a bug");
            self.0 = Some(batch[0].position());
            Ok(())
        }

        fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
            ctx.mark_as_consumed(self.0.ok_or("nothing was consumed")?)?;
            Ok(ctx.commit().wait()?)
        }
    }

    let (fixture, opened) = (Fixture::new(1), Log::default());
    fixture.fill(0, 10);
    let counter = opened.clone();
    let route = Route::blocking_consumer(&fixture.topic, move |_| {
        counter.push(());
        Ok(Fragile(None))
    });
    let member =
        Member::start(fixture.app(), route.manual_offsets().max_messages(1).backoff(Backoff::fixed(millis(10)))).await;
    until("the second instance", || opened.len() == 2).await;
    member.reaches(0, PartitionState::Idle).await;
    assert!(member.stop().await.errors(ErrorKind::HOOK).is_empty());
    assert_eq!((opened.len(), fixture.committed(0)), (2, Some(10)));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn start_from_overrides_the_commit_and_its_failure_holds_only_its_partition() {
    let fixture = Fixture::new(3);
    fixture.fill_all(20);
    (0..3).for_each(|partition| fixture.kafka.commit(&fixture.group, &fixture.topic, partition, 10, b"").unwrap());
    let (seen, mended) = (Seen::default(), Gate::default());
    let database = mended.clone();
    let route = seen.route(&fixture.topic).backoff(Backoff::fixed(millis(10))).start_from(move |partition| {
        std::future::ready(match partition.partition().get() {
            0 => Ok(Some(5.into())),
            1 => Ok(None),
            _ if database.is_open() => Ok(Some(15.into())),
            _ => Err("the database is away".into()),
        })
    });
    let member = Member::start(fixture.app(), route).await;
    commit_reaches(&fixture, 0, 20).await;
    commit_reaches(&fixture, 1, 20).await;
    let held = member.reaches(2, PartitionState::Positioning).await;
    assert!(held.error.as_ref().is_some_and(|error| error.contains("the database is away")), "{held:?}");
    mended.open();
    fixture.caught_up().await;
    member.stop().await;
    assert_eq!([0, 1, 2].map(|partition| seen.of(partition)), [5..20, 10..20, 15..20].map(offsets));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn start_from_may_name_the_logs_start_its_end_or_a_time() {
    let (fixture, seen) = (Fixture::new(3), Seen::default());
    fixture.fill_all(20);
    for partition in 0..3 {
        fixture.kafka.commit(&fixture.group, &fixture.topic, partition, 10, b"").unwrap();
        fixture.kafka.delete_records(&fixture.topic, partition, 4).unwrap();
    }
    let targets = [SeekTarget::Start, SeekTarget::End, SeekTarget::Time(std::time::SystemTime::UNIX_EPOCH)];
    let find = move |at: TopicPartition| std::future::ready(Ok(Some(targets[at.partition().get() as usize])));
    let member =
        Member::start(fixture.app(), seen.route(&fixture.topic).out_of_range(OutOfRange::Stop).start_from(find)).await;
    fixture.caught_up().await;
    member.stop().await;
    assert_eq!([0, 1, 2].map(|partition| seen.of(partition)), [4..20, 0..0, 4..20].map(offsets));
}

async fn start_from_is_asked_on_each_assignment(protocol: Protocol) {
    let (fixture, seen) = (Fixture::new(2), Seen::default());
    fixture.fill_all(10);
    let route = seen.route(&fixture.topic).start_from(|_| async { Ok(Some(8.into())) });
    let resident = Member::start(protocol.app(&fixture), route).await;
    fixture.caught_up().await;
    let guest = Member::start(protocol.app(&fixture), Seen::default().route(&fixture.topic)).await;
    let moved = guest.owns(1).await[0];
    guest.stop().await;
    until_eq("both assignments' messages", vec![8, 9, 8, 9], || seen.of(moved)).await;
    resident.stop().await;
}
under_each_protocol!(start_from_is_asked_on_each_assignment);
