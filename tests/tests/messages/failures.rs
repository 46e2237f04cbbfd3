//! What follows each kind of failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, RunError};
use karafka_tests::{Entry, Fixture, Log, until_eq};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_skip_rule_drops_permanent_failures_at_once_and_others_after_their_retries() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (route, handled) = judging(&fixture.topic, |message, ctx| match message.offset().get() {
        0 => Err(Failure::permanent("poison")),
        3 if ctx.attempt() < 3 => Err("passes on its last retry".into()),
        9 => Err("never passes".into()),
        _ => Ok(()),
    });
    let journal = consume_all(&fixture, route.skip(SkipRule::permanent_failures().max_retries(2))).await;

    assert_eq!(handled.all(), all(1..9));
    assert_eq!(journal.pick(|entry| if let Entry::Skipped(_, at) = entry { Some(*at) } else { None }), [0, 9]);
    let failed: Vec<_> = journal.errors(ErrorKind::HANDLER).iter().map(|error| error.offset().unwrap()).collect();
    assert_eq!(failed, [0, 3, 3, 9, 9, 9]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn without_max_retries_a_retryable_failure_is_never_given_up_on() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 2);
    let (route, handled) = judging(&fixture.topic, |message, ctx| match message.offset().get() {
        0 if ctx.attempt() < 50 => Err("the database is away".into()),
        _ => Ok(()),
    });
    consume_all(&fixture, route.skip(SkipRule::permanent_failures())).await;
    assert_eq!(handled.all(), [0, 1]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_permanent_failure_with_no_way_out_is_stuck_with_a_remedy_and_holds_only_its_partition() {
    let (fixture, mended) = (Fixture::new(2), Arc::new(AtomicBool::new(false)));
    fixture.fill_all(10);
    let (route, handled) = judging(&fixture.topic, {
        let mended = Arc::clone(&mended);
        move |message, _| match (message.partition().get(), message.offset().get()) {
            (0, 4) if !mended.load(SeqCst) => Err(Failure::permanent("poison")),
            _ => Ok(()),
        }
    });
    let backoff = Backoff::exponential(Duration::from_millis(1), Duration::from_secs(3600));
    let (running, journal) = start(fixture.app(), route.backoff(backoff)).await;
    let blocker = stuck_partition(&running.handle()).await.blocker.unwrap();
    assert_eq!((blocker.offset.get(), blocker.attempts, blocker.key.as_deref()), (4, 1, Some("key-4")));
    assert!(blocker.next_retry.unwrap() > Duration::from_secs(1800), "it waits for the longest backoff");
    assert_says(blocker.remedy.unwrap(), &["dead_letter_queue()", "skip()"]);
    assert_says(&journal.errors(ErrorKind::STUCK)[0], &[&fixture.topic, "offset 4", "poison", "dead_letter_queue()"]);
    until_eq("the commits", [Some(4), Some(10)], || [0, 1].map(|partition| fixture.committed(partition))).await;

    mended.store(true, SeqCst);
    running.handle().partition(&fixture.topic, 0).retry_now().await.unwrap();
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!(handled.len(), 20);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_fatal_failure_stops_the_app_and_commits_only_what_came_before() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (route, handled) = judging(&fixture.topic, |message, _| match message.offset().get() {
        4 => Err(Failure::fatal("the disk is full")),
        _ => Ok(()),
    });
    let (running, _) = start(fixture.app(), route.skip(SkipRule::permanent_failures().max_retries(0))).await;
    let Err(RunError::Fatal(why)) = outcome(&running).await else { panic!("expected a fatal error") };
    assert_says(why, &["the disk is full", &fixture.topic]);
    assert_eq!((handled.all(), fixture.committed(0)), (all(0..4), Some(4)));
}

/// Fails offset 2 three times under a rule that drops a message at its first failure, and returns
/// the time between the calls.
async fn spends_no_attempt(failure: Failure, backoff: Backoff) -> Vec<Duration> {
    let (fixture, calls) = (Fixture::new(1), Log::default());
    fixture.fill(0, 5);
    let (route, handled) = judging(&fixture.topic, {
        let calls = calls.clone();
        move |message, ctx| {
            if message.offset() == 2 {
                calls.push((ctx.attempt(), Instant::now()));
            }
            if message.offset() == 2 && calls.len() <= 3 { Err(failure.clone()) } else { Ok(()) }
        }
    });
    let route = route.backoff(backoff).skip(SkipRule::permanent_failures().max_retries(0));
    let journal = consume_all(&fixture, route).await;
    assert_eq!((handled.all(), calls.pick(|(attempt, _)| Some(*attempt))), (all(0..5), vec![1; 4]));
    assert_eq!(journal.errors(ErrorKind::HANDLER).len(), 0);
    calls.all().windows(2).map(|pair| pair[1].1 - pair[0].1).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn retry_after_waits_as_long_as_it_says_and_spends_no_attempt() {
    let wait = Duration::from_millis(150);
    let waits = spends_no_attempt(Failure::retry_after(wait), Backoff::fixed(Duration::from_secs(3600))).await;
    assert!(waits.iter().all(|waited| *waited >= wait), "{waits:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn interrupted_work_comes_again_and_spends_no_attempt() {
    spends_no_attempt(Failure::interrupted(), quickly()).await;
}

/// On their first attempts, offset 1 fails, offset 2 panics and offset 3 outlasts the timeout.
struct Fragile {
    instance: usize,
    handled: Log<(i64, usize)>,
}

impl Fragile {
    fn hangs(batch: &Batch, ctx: &Context) -> bool {
        batch[0].offset() == 3 && ctx.attempt() == 1
    }

    fn handle(&self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        match (batch[0].offset().get(), ctx.attempt()) {
            (1, 1) => return Err("an ordinary error".into()),
            (2, 1) => panic!("a broken invariant"),
            (offset, _) => self.handled.push((offset, self.instance)),
        }
        Ok(())
    }
}

impl Consumer for Fragile {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        if Self::hangs(batch, ctx) {
            std::future::pending::<()>().await;
        }
        self.handle(batch, ctx)
    }
}

impl BlockingConsumer for Fragile {
    fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        if Self::hangs(batch, ctx) {
            wait_until("the retry to overtake this call", || self.handled.len() == 5);
            return Ok(());
        }
        self.handle(batch, ctx)
    }
}

async fn is_recreated(route: impl FnOnce(&str, Box<dyn Fn() -> Fragile + Send + Sync>) -> Route) {
    let (fixture, handled, made) = (Fixture::new(1), Log::default(), AtomicUsize::new(0));
    fixture.fill(0, 5);
    let log = handled.clone();
    let route =
        route(&fixture.topic, Box::new(move || Fragile { instance: made.fetch_add(1, SeqCst), handled: log.clone() }));
    let journal = consume_all(&fixture, route.max_messages(1).timeout(Duration::from_secs(2)).backoff(quickly())).await;

    assert_eq!(handled.all(), [(0, 0), (1, 0), (2, 1), (3, 2), (4, 2)]);
    let [_, panic, timeout] = &journal.errors(ErrorKind::HANDLER)[..] else { panic!("{:?}", complaints(&journal)) };
    assert_says(panic, &["offset 2", "panicked: a broken invariant"]);
    assert_says(timeout, &["offset 3", "2s"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_panic_or_a_timeout_makes_the_consumer_anew_and_an_error_does_not() {
    is_recreated(|topic, make| Route::consumer(topic, move |_| std::future::ready(Ok(make())))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_blocking_consumer_is_recreated_likewise() {
    is_recreated(|topic, make| Route::blocking_consumer(topic, move |_| Ok(make()))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_failing_factory_blames_no_message() {
    struct Recorder(Log<(i64, u32)>);

    impl Consumer for Recorder {
        async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
            self.0.push((batch[0].offset().get(), ctx.attempt()));
            Ok(())
        }
    }

    let (fixture, handled, opened) = (Fixture::new(1), Log::default(), AtomicUsize::new(0));
    fixture.fill(0, 3);
    let log = handled.clone();
    let route = Route::consumer(&fixture.topic, move |_| {
        std::future::ready(match opened.fetch_add(1, SeqCst) {
            0 => Err("no connection".into()),
            1 => Err(Failure::permanent("no such file")),
            2 => panic!("no configuration"),
            _ => Ok(Recorder(log.clone())),
        })
    });
    let route = route.max_messages(1).backoff(quickly()).skip(SkipRule::permanent_failures().max_retries(0));
    let journal = consume_all(&fixture, route).await;

    assert_eq!(handled.all(), [(0, 1), (1, 1), (2, 1)]);
    assert_eq!((journal.errors(ErrorKind::HOOK).len(), journal.errors(ErrorKind::HANDLER).len()), (3, 0));
    assert_says(&journal.errors(ErrorKind::HOOK)[0], &["no connection", "could not be created"]);
}
