//! Scheduled and recurring records, on virtual time, which starts at midnight on 1 January 2030.

use std::time::{Duration, SystemTime};

use karafka_core::prelude::*;
use karafka_core::{PartitionState, Producer};
use karafka_pro::Missed;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;

use super::{DAY, MINUTE};
use crate::support::*;

const MAIL: &str = "mail";

struct Shop {
    harness: Harness,
    schedule: Schedule,
    /// A handler's, from which the tests send their commands.
    producer: Producer,
    midnight: SystemTime,
}

impl Shop {
    async fn open(partitions: u16) -> Self {
        Self::open_with(partitions, |dispatcher| dispatcher).await
    }

    async fn open_with(partitions: u16, adjust: impl FnOnce(Route) -> Route) -> Self {
        let (schedule, producers) = (Schedule::on("schedule"), Log::default());
        let lender = Route::each_with(TOPIC, producers.clone(), async |producers: Log<_>, _: Message, ctx: Context| {
            producers.push(ctx.producer().clone());
            Ok(())
        });
        let harness = Harness::builder(app(adjust(schedule.dispatcher())).route(lender))
            .partitions(partitions)
            .start()
            .await
            .unwrap();
        harness.send(Record::to(TOPIC)).await;
        let midnight = SystemTime::UNIX_EPOCH + Duration::from_secs(1_893_456_000);
        Self { harness, schedule, producer: producers.all().remove(0), midnight }
    }

    async fn send_in(&self, id: &str, wait: Duration, text: &str) {
        let record = Record::to(MAIL).key("ada").payload(text);
        self.schedule.send_at(&self.producer, id, self.midnight + wait, record).await.unwrap();
    }

    async fn every(&self, cron: &Cron) {
        self.schedule.send_every(&self.producer, "report", cron, Record::to(MAIL).payload("report")).await.unwrap();
    }

    /// The hours for which records were sent.
    fn hours(&self) -> Vec<u64> {
        let millis = |it: &Message| it.header("schedule_at").unwrap().text().unwrap().parse::<u64>().unwrap();
        self.harness.produced(MAIL).iter().map(|it| (millis(it) / 1000 - 1_893_456_000) / 3600).collect()
    }

    /// Requires that every key of the schedule's topic ends in a tombstone.
    #[track_caller]
    fn assert_erased(&self) {
        let records = self.harness.produced("schedule");
        let last: std::collections::HashMap<_, _> = records.iter().map(|it| (it.key(), it.payload())).collect();
        assert!(!last.is_empty() && last.values().all(Option::is_none), "{last:?}");
    }
}

#[tokio::test]
async fn records_go_on_time_and_in_order_through_a_crash_unless_replaced_or_cancelled() {
    let shop = Shop::open(1).await;
    for (id, hours, text) in
        [("a", 9, "third"), ("b", 1, "replaced"), ("c", 2, "cancelled"), ("d", 3, "first"), ("e", 3, "second")]
    {
        shop.send_in(id, hours * HOUR, text).await;
    }
    shop.harness.crash().await;
    shop.send_in("b", DAY, "last").await;
    shop.schedule.cancel(&shop.producer, "c").await.unwrap();
    shop.harness.advance(2 * HOUR + MINUTE).await;
    shop.harness.restart().await;
    shop.harness.advance(58 * MINUTE).await;
    let status = shop.harness.status(0).unwrap();
    assert_eq!((status.state, status.deferred, status.lag), (PartitionState::Idle, 4, Some(0)));
    shop.harness.assert_produced(MAIL, []);

    shop.harness.advance(DAY).await;
    shop.harness.assert_produced(MAIL, ["first", "second", "third", "last"]);
    for (sent, hours) in shop.harness.produced(MAIL).iter().zip([3, 3, 9, 24]) {
        assert!(sent.timestamp().unwrap().duration_since(shop.midnight + hours * HOUR).unwrap() < SECOND);
    }
    shop.harness.restart().await;
    shop.harness.advance(MINUTE).await;
    assert_eq!(shop.hours().len(), 4);
    shop.assert_erased();
}

#[tokio::test]
async fn an_ids_commands_meet_in_one_partition() {
    let shop = Shop::open(5).await;
    for id in (0..40).map(|id| id.to_string()) {
        shop.send_in(&id, HOUR, "old").await;
        shop.send_in(&id, 2 * HOUR, "new").await;
    }
    shop.harness.advance(DAY).await;
    shop.harness.assert_produced(MAIL, ["new"; 40]);
    shop.assert_erased();
}

#[tokio::test]
async fn a_record_that_cannot_be_sent_shows_as_failing_holds_up_no_other_key_and_can_be_cancelled() {
    let shop = Shop::open(1).await;
    shop.harness.fail_sends_to("nowhere");
    shop.schedule.send_at(&shop.producer, "lost", shop.midnight, Record::to("nowhere")).await.unwrap();
    shop.harness.send(Record::to("schedule").key("mine").payload("hello")).await;
    shop.send_in("a", MINUTE, "sent").await;
    shop.harness.advance(2 * MINUTE).await;
    shop.harness.assert_produced(MAIL, ["sent"]);
    shop.harness.assert_state(0, PartitionState::Retrying);
    assert!(shop.harness.errors_of(Schedule::ERROR)[0].to_string().contains("it is not a schedule's record"));

    shop.schedule.cancel(&shop.producer, "lost").await.unwrap();
    shop.harness.settle().await;
    shop.harness.heal_sends();
    shop.harness.advance(2 * MINUTE).await;
    shop.harness.assert_produced("nowhere", []);
    shop.harness.assert_state(0, PartitionState::Idle);
}

#[tokio::test]
async fn undeliverable_records_that_would_fill_the_memory_make_room_and_are_not_lost() {
    for has_queue in [false, true] {
        // There is room for about five of them.
        let shop = Shop::open_with(1, |route| {
            let queue = has_queue.then(|| DeadLetterQueue::new("dlq").max_retries(1));
            queue.into_iter().fold(route.max_bytes(25_000), Route::dead_letter_queue)
        })
        .await;
        shop.harness.fail_sends_to("nowhere");
        for id in (0..100).map(|id| id.to_string()) {
            let record = Record::to("nowhere").payload(vec![0; 10_000]);
            shop.schedule.send_at(&shop.producer, &id, shop.midnight, record).await.unwrap();
        }
        shop.send_in("a", 5 * MINUTE, "sent").await;
        shop.send_in("b", 6 * MINUTE, "sent too").await;
        shop.harness.advance(9 * MINUTE).await;
        shop.harness.assert_produced(MAIL, ["sent", "sent too"]);
        assert!(shop.harness.errors_of(karafka_core::ErrorKind::HANDLER).len() < 1500);
        shop.harness.heal_sends();
        shop.harness.advance(MINUTE).await;
        assert_eq!(shop.harness.produced("nowhere").len() + shop.harness.dead_letters().len(), 100);
    }
}

#[tokio::test]
async fn missed_runs_follow_their_policy_though_each_start_declares_them_again() {
    for (missed, sent, reports) in
        [(Missed::Latest, &[1, 2, 5, 6][..], 1), (Missed::All, &[1, 2, 3, 4, 5, 6], 0), (Missed::Skip, &[1, 2, 6], 1)]
    {
        let (shop, hourly) = (Shop::open(1).await, Cron::new("0 * * * *", "UTC").unwrap().missed(missed));
        shop.every(&hourly).await;
        shop.harness.advance(2 * HOUR + 30 * MINUTE).await;
        shop.harness.stop().await.unwrap();
        shop.harness.advance(3 * HOUR).await;
        shop.every(&hourly).await;
        shop.harness.restart().await;
        shop.harness.advance(HOUR).await;
        assert_eq!((&shop.hours()[..], shop.harness.errors_of(Schedule::ERROR).len()), (sent, reports), "{missed:?}");

        shop.schedule.cancel(&shop.producer, "report").await.unwrap();
        shop.harness.advance(DAY).await;
        assert_eq!(shop.hours(), sent);
        shop.assert_erased();
    }
}

#[tokio::test]
async fn new_times_owe_no_runs_from_before_they_were_set() {
    let shop = Shop::open(1).await;
    shop.every(&Cron::new("0 0 1 6 *", "UTC").unwrap()).await;
    shop.harness.advance(DAY + MINUTE).await;
    shop.every(&Cron::new("0 * * * *", "UTC").unwrap().missed(Missed::All)).await;
    shop.harness.advance(HOUR).await;
    assert_eq!(shop.hours(), [25]);
}

#[test]
fn a_nightly_time_comes_once_when_the_clocks_change() {
    let nightly = Cron::new("30 2 * * *", "Europe/Berlin").unwrap();
    let times = |from: &str| {
        let first = nightly.next_after(humantime::parse_rfc3339(from).unwrap());
        let times = std::iter::successors(first, |time| nightly.next_after(*time));
        Vec::from_iter(times.take(2).map(|time| humantime::format_rfc3339_seconds(time).to_string()))
    };
    assert_eq!(times("2030-03-30T12:00:00Z"), ["2030-03-31T01:00:00Z", "2030-04-01T00:30:00Z"]);
    assert_eq!(times("2030-10-26T12:00:00Z"), ["2030-10-27T00:30:00Z", "2030-10-28T01:30:00Z"]);
}

#[test]
fn a_bad_expression_or_zone_is_named() {
    let long = "1,".repeat(600);
    for (expression, zone, says) in [
        ("61 * * * *", "UTC", "is invalid"),
        ("0 0 30 2 *", "UTC", "matches no time"),
        (&long, "UTC", "over 1000 bytes"),
        ("* * * * *", "Mars/Olympus", "Mars/Olympus"),
    ] {
        let error = Cron::new(expression, zone).unwrap_err().to_string();
        assert!(error.contains(says), "{error}");
    }
}
