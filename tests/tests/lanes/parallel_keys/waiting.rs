//! Commits that name the keys that wait, as the done offsets behind those are too many to list.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use karafka_core::ErrorKind;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Journal, Log, until_eq};

use crate::support::*;

const COUNT: usize = 40_000;
const PARKED: usize = COUNT / 10;
const MINUTE: Duration = Duration::from_secs(60);

/// Every tenth message has one of two keys that wait.
fn key(n: usize) -> String {
    if n.is_multiple_of(10) { format!("parked-{}", n / 10 % 2) } else { format!("key-{}", n % 997) }
}

#[derive(Clone, Default)]
struct Shop {
    handled: Log<i64>,
    released: Arc<AtomicBool>,
    /// The key function takes only the last character.
    rekeyed: Arc<AtomicBool>,
}

impl Shop {
    fn route(&self, topic: &str) -> Route {
        let route = Route::each_with(topic, self.clone(), async |shop: Self, message: Message, _| {
            if message.key().unwrap().starts_with(b"parked") && !shop.released.load(SeqCst) {
                return Err(Failure::retry_after(HOUR));
            }
            shop.handled.push(message.offset().get());
            Ok(())
        });
        let rekeyed = Arc::clone(&self.rekeyed);
        route.parallel_keys(ParallelKeys::by(move |message| {
            let key = message.key().unwrap();
            Ok(if rekeyed.load(SeqCst) { key[key.len() - 1..].into() } else { key.into() })
        }))
    }

    async fn parked(&self, adjust: impl FnOnce(Route) -> Route, key: impl Fn(usize) -> String) -> Harness {
        let harness = Harness::new(adjust(self.route("orders"))).await;
        harness.send_all((0..COUNT).map(|n| Record::to("orders").key(key(n)).payload("x"))).await;
        harness.advance(MINUTE).await;
        harness
    }

    fn sorted(&self) -> Vec<i64> {
        let mut handled = self.handled.all();
        handled.sort_unstable();
        handled
    }
}

#[tokio::test]
async fn neither_restarts_nor_a_crash_repeat_anything_behind_keys_that_wait() {
    let shop = Shop::default();
    let harness = shop.parked(|route| route, key).await;
    for crash in [false, true, false] {
        assert_eq!(shop.handled.len(), COUNT - PARKED);
        if crash {
            harness.crash().await;
        }
        harness.restart().await;
        harness.advance(MINUTE).await;
    }
    shop.released.store(true, SeqCst);
    harness.restart().await;
    harness.advance(MINUTE).await;
    assert!(shop.sorted().into_iter().eq(0..COUNT as i64), "each message is handled once");
    assert_eq!(harness.errors_of(ErrorKind::METADATA).len(), 0);
    harness.assert_committed(0, COUNT as i64);
}

#[tokio::test]
async fn a_changed_key_function_leads_to_a_replay_and_says_so() {
    let shop = Shop::default();
    let harness = shop.parked(|route| route, key).await;
    harness.stop().await.unwrap();
    shop.rekeyed.store(true, SeqCst);
    shop.released.store(true, SeqCst);
    harness.restart().await;
    harness.advance(MINUTE).await;
    let mut again = shop.handled.all().split_off(COUNT - PARKED);
    again.sort_unstable();
    assert!(again.into_iter().eq(0..COUNT as i64), "all from the commit on comes again");
    assert!(harness.errors_of(ErrorKind::METADATA)[0].to_string().contains("the key function or the log has changed"));
}

#[tokio::test]
async fn progress_that_no_description_has_room_for_shows_in_status_and_as_an_error() {
    let shop = Shop::default();
    let harness = shop.parked(|route| route, |n| format!("{}-{n}", if n % 5 == 0 { "parked" } else { "key" })).await;
    let error = harness.status(0).unwrap().error.unwrap();
    assert!(error.contains("no room for done offsets"), "{error}");
    assert_eq!(harness.errors_of(ErrorKind::METADATA).len(), 1);
    harness.stop().await.unwrap();
    assert!(harness.errors_of(ErrorKind::METADATA)[1].to_string().contains("comes again"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_restart_on_kafka_repeats_nothing_behind_keys_that_wait() {
    let (fixture, shop, journal) = (Fixture::new(1), Shop::default(), Journal::default());
    fixture.write(&fixture.topic, (0..COUNT).map(|n| (0, key(n), "x")));
    let app = || start(fixture.app().route(shop.route(&fixture.topic)).observer(journal.clone()));
    let running = app().await;
    until_eq("the other keys' messages", COUNT - PARKED, || shop.handled.len()).await;
    running.stop().await.unwrap();
    let commit = fixture.kafka.committed_with_metadata(&fixture.group, &fixture.topic, 0).unwrap().unwrap();
    assert!(commit.metadata.len() < 100, "two keys take little room");
    shop.released.store(true, SeqCst);
    let running = app().await;
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert!(shop.sorted().into_iter().eq(0..COUNT as i64), "each message is handled once");
    assert_eq!(journal.errors(ErrorKind::METADATA).len(), 0);
}

#[tokio::test]
async fn failing_keys_keep_only_the_start_of_their_errors() {
    #[derive(Debug)]
    struct Page(#[expect(dead_code, reason = "it is only counted")] Arc<()>);

    impl std::fmt::Display for Page {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "503: {}", "<p>down</p>".repeat(200))
        }
    }

    impl std::error::Error for Page {}

    let (pages, calls) = (Arc::new(()), Log::default());
    let route =
        Route::each_with("orders", (Arc::clone(&pages), calls.clone()), async |(pages, calls): (_, Log<()>), _, _| {
            calls.push(());
            Err(Page(pages).into())
        });
    let fixture = karafka_testing::EmbeddedBroker::start().unwrap();
    fixture.create_topic("orders", 1).unwrap();
    let route = route.backoff(Backoff::fixed(HOUR)).parallel_keys(ParallelKeys::by_key().concurrency(10));
    let route = route.flood_guard(FloodGuard::off());
    let running = start(App::builder("shop").brokers(fixture.brokers()).route(route)).await;
    let handle = running.handle();
    handle.producer().send_all((0..2000).map(|n| Record::to("orders").key(n.to_string()))).await.unwrap();
    until_eq("a call for each key", 2000, || calls.len()).await;
    let status = handle.status().await.partitions.remove(0);
    assert!(Arc::strong_count(&pages) < 100, "{} errors are kept", Arc::strong_count(&pages));
    assert!(status.held_bytes > 2000 * 400, "failing messages count for more in the budget");
    assert_eq!(status.blocker.unwrap().error.unwrap().len(), 1000);
    running.stop().await.unwrap();
}
