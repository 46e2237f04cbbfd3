//! Messages that kill the process, and processes that die for other reasons.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use karafka_core::extension::{Groups, Split};
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind, LaneId, PartitionState, Source};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Log, eventually};

use crate::process::Process;
use crate::support::*;

const PARTITIONS: i32 = 3;
const EACH: i64 = 300;
const CULPRIT: (i32, i64) = (2, 137);

/// A handler that can bring its process down.
#[derive(Clone, Default)]
struct Fragile {
    died: Arc<AtomicBool>,
    fixed: Arc<AtomicBool>,
    handled: Log<(i32, i64)>,
}

impl Fragile {
    /// The payload says what it does: `die`, or `die` or nothing after so many seconds.
    async fn handle(self, message: Message, _: Context) -> Result<(), Failure> {
        let text = message.text()?;
        let seconds = text.trim_start_matches("die").parse().map(Duration::from_secs);
        tokio::time::sleep(seconds.unwrap_or(millis(1))).await;
        if text.starts_with("die") && !self.fixed.load(SeqCst) {
            self.died.store(true, SeqCst);
        }
        // Nothing goes on in a process that has died, though the harness learns of it a moment later.
        if self.died.load(SeqCst) {
            std::future::pending::<()>().await;
        }
        self.handled.push((message.partition().get(), message.offset().get()));
        Ok(())
    }

    fn each(&self, topic: &str) -> Route {
        Route::each_with(topic, self.clone(), Self::handle)
    }

    fn batch(&self) -> Route {
        Route::batch_with("orders", self.clone(), async |fragile: Self, batch: Batch, ctx: Context| {
            for message in batch {
                fragile.clone().handle(message, ctx.clone()).await?;
            }
            Ok(())
        })
    }

    fn distinct(&self) -> usize {
        BTreeSet::from_iter(self.handled.all()).len()
    }

    /// Restarts the process after each crash, until it has lived for `calm`. Returns how often it died.
    async fn supervise(&self, harness: &Harness, calm: Duration) -> u32 {
        let (mut crashes, mut alive) = (0, Duration::ZERO);
        while alive < calm {
            let step = (alive / 50).clamp(millis(1), millis(200));
            harness.advance(step).await;
            alive += step;
            if self.died.load(SeqCst) {
                (crashes, alive) = (crashes + 1, Duration::ZERO);
                assert!(crashes <= 30, "it never stops crashing");
                harness.crash().await;
                self.died.store(false, SeqCst);
                harness.restart().await;
            }
        }
        crashes
    }
}

async fn start(app: AppBuilder, special: impl Fn((i32, i64)) -> Option<&'static str>) -> Harness {
    let harness = Harness::builder(app).partitions(PARTITIONS as u16).start().await.unwrap();
    let record = |(partition, offset)| {
        let record = Record::to("orders").partition(partition).key(format!("key-{}", offset % 20));
        record.payload(special((partition, offset)).unwrap_or("x"))
    };
    harness.send_all((0..PARTITIONS).flat_map(|partition| (0..EACH).map(move |at| record((partition, at))))).await;
    harness
}

fn with_letters(route: Route) -> AppBuilder {
    App::builder("shop").route(route.dead_letter_queue(DeadLetterQueue::new("orders.dlq")))
}

fn letters(harness: &Harness) -> Vec<(i32, i64)> {
    let number = |letter: &Message, name| letter.header(name).unwrap().text().unwrap().parse::<i64>().unwrap();
    let source = |letter| (number(letter, "source_partition") as i32, number(letter, "source_offset"));
    let mut sources: Vec<_> = harness.dead_letters().iter().map(source).collect();
    sources.sort_unstable();
    sources
}

fn assert_caught_up(harness: &Harness) {
    (0..PARTITIONS).for_each(|partition| harness.assert_committed(partition, EACH));
}

#[tokio::test]
async fn with_any_scheduling_the_culprit_alone_is_dead_lettered_within_ten_crashes() {
    let forms: [fn(&Fragile) -> Route; 6] = [
        |fragile| fragile.each("orders"),
        Fragile::batch,
        |fragile| fragile.each("orders").parallel_keys(ParallelKeys::by_key()),
        |fragile| fragile.batch().parallel_keys(ParallelKeys::by_key().concurrency(4)),
        |fragile| fragile.each("orders").virtual_partitions(VirtualPartitions::by_key()),
        |fragile| fragile.each("orders").transactional("shop"),
    ];
    for (index, form) in forms.into_iter().enumerate() {
        let fragile = Fragile::default();
        let harness = start(with_letters(form(&fragile)), |at| (at == CULPRIT).then_some("die")).await;
        let crashes = fragile.supervise(&harness, Duration::from_secs(120)).await;
        assert!(crashes <= 10, "form {index} crashed {crashes} times");
        assert_eq!(letters(&harness), [CULPRIT], "form {index}");
        assert_eq!(fragile.distinct() as i64, i64::from(PARTITIONS) * EACH - 1, "form {index}");
        assert_caught_up(&harness);
        let error = harness.dead_letters()[0].header("source_error").unwrap().text().unwrap().to_owned();
        assert!(error.contains("the process died"), "{error}");
    }
}

#[tokio::test]
async fn other_lanes_that_fail_and_overtake_do_not_end_the_search() {
    struct LastTwoApart;

    impl Split for LastTwoApart {
        fn split(&mut self, messages: &[Message], _: &Source) -> Groups {
            messages.iter().map(|message| LaneId::new((message.offset().get() - (EACH - 3)).max(0) as u16)).collect()
        }
    }

    let fragile = Fragile::default();
    let route = Route::each_with("orders", fragile.clone(), async |fragile: Fragile, message: Message, ctx| {
        if message.text()? == "fail" { Err("refused".into()) } else { fragile.handle(message, ctx).await }
    });
    let special = |at| [(CULPRIT, "die"), ((CULPRIT.0, EACH - 2), "fail")].iter().find(|it| it.0 == at).map(|it| it.1);
    let harness = start(with_letters(route.partitioner(|_| LastTwoApart)), special).await;
    assert!(fragile.supervise(&harness, Duration::from_secs(120)).await <= 10);
    assert_eq!(letters(&harness), [CULPRIT]);
}

#[tokio::test]
async fn several_culprits_are_all_found_and_so_is_one_that_kills_slowly() {
    let (fragile, culprits) = (Fragile::default(), [(0, 5), (0, 6), (2, 137)]);
    let kill = |at| culprits.contains(&at).then_some(if at.0 == 2 { "die100" } else { "die" });
    let harness = start(with_letters(fragile.each("orders")), kill).await;
    fragile.supervise(&harness, Duration::from_secs(600)).await;
    assert_eq!(letters(&harness), culprits);
    assert_caught_up(&harness);
}

#[tokio::test]
async fn a_handler_that_dies_on_every_message_does_not_drain_its_partition_into_the_queue() {
    let fragile = Fragile::default();
    let harness = start(with_letters(fragile.each("orders")), |(partition, _)| (partition == 0).then_some("die")).await;
    fragile.supervise(&harness, Duration::from_secs(120)).await;
    assert_eq!(letters(&harness), [(0, 0), (0, 1)]);
    assert!(harness.status(0).unwrap().blocker.unwrap().remedy.unwrap().contains("the handler is suspected"));
}

#[tokio::test]
async fn a_slow_message_of_another_client_is_not_blamed_for_the_culprits_crashes() {
    let fragile = Fragile::default();
    let other = fragile.each("slow").consumer_group("other").dead_letter_queue(DeadLetterQueue::new("slow.dlq"));
    let harness = start(with_letters(fragile.each("orders")).route(other), |at| (at == CULPRIT).then_some("die")).await;
    harness.send(Record::to("slow").partition(0).payload("20")).await;
    fragile.supervise(&harness, Duration::from_secs(300)).await;
    assert_eq!(letters(&harness), [CULPRIT]);
    harness.assert_committed(("slow", 0), 1);
}

#[tokio::test]
async fn without_a_queue_only_its_partition_is_held_across_restarts_until_an_operator_acts() {
    for fix in [false, true] {
        let fragile = Fragile::default();
        let harness =
            start(App::builder("shop").route(fragile.each("orders")), |at| (at == CULPRIT).then_some("die")).await;
        fragile.supervise(&harness, Duration::from_secs(120)).await;
        harness.restart().await;
        assert_eq!(fragile.supervise(&harness, Duration::from_secs(120)).await, 0);
        assert_eq!([0, 1, 2].map(|partition| harness.committed(partition).unwrap().get()), [EACH, EACH, CULPRIT.1]);
        let status = harness.status(2).unwrap();
        let blocker = status.blocker.unwrap();
        assert_eq!((status.state, blocker.offset.get(), blocker.next_retry), (PartitionState::Stuck, CULPRIT.1, None));
        assert!(blocker.error.unwrap().contains("the process died") && blocker.remedy.unwrap().contains("skip"));
        assert!(harness.errors_of(ErrorKind::CRASH).iter().any(|error| error.offset() == Some(CULPRIT.1.into())));

        fragile.fixed.store(fix, SeqCst);
        let partition = harness.partition(2);
        if fix { partition.retry_now().await } else { partition.skip(CULPRIT.1).await }.unwrap();
        assert_eq!(fragile.supervise(&harness, Duration::from_secs(120)).await, 0);
        assert_eq!(fragile.handled.all().contains(&CULPRIT), fix);
        assert_caught_up(&harness);
    }
}

#[tokio::test]
async fn a_message_that_only_sets_off_a_buffers_flush_is_not_given_up_on() {
    let fragile = Fragile::default();
    let harness =
        start(with_letters(fragile.each("orders").manual_offsets()), |at| (at == CULPRIT).then_some("die")).await;
    fragile.supervise(&harness, Duration::from_secs(120)).await;
    assert_eq!(letters(&harness), []);
    assert!(harness.status(2).unwrap().blocker.unwrap().remedy.unwrap().contains("unmarked"));
}

#[tokio::test]
async fn a_process_that_is_killed_again_and_again_during_one_slow_message_gets_it_no_blame() {
    for (lifetime, transactional) in
        [(millis(500), false), (millis(7000), false), (millis(50_000), false), (millis(7000), true)]
    {
        let fragile = Fragile::default();
        let route = fragile.each("orders");
        let route = if transactional {
            route.transactional(Transactions::new("shop").timeout(10 * millis(60_000)))
        } else {
            route
        };
        let harness = start(with_letters(route), |at| (at == (1, 3)).then_some("60")).await;
        for _ in 0..40 {
            harness.advance(lifetime).await;
            harness.crash().await;
            harness.restart().await;
        }
        harness.advance(HOUR).await;
        assert_eq!(letters(&harness), [], "killed every {lifetime:?}");
        assert_caught_up(&harness);
    }
}

#[tokio::test]
async fn once_it_has_caught_up_no_job_waits_for_a_commit_any_more() {
    let fragile = Fragile::default();
    let app = with_letters(fragile.batch()).commit_interval(HOUR);
    let harness = start(app, |at| (at == CULPRIT).then_some("die")).await;
    fragile.supervise(&harness, Duration::from_secs(120)).await;
    let reported = harness.errors_of(ErrorKind::CRASH).len();
    harness.send(Record::to("orders").partition(2).payload("60")).await;
    harness.crash().await;
    harness.restart().await;
    assert_eq!(harness.errors_of(ErrorKind::CRASH).len(), reported, "one crash raises no suspicion");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_message_that_aborts_a_real_process_reaches_its_dead_letter_topic() {
    let fixture = Fixture::new(2);
    let topic = fixture.another_topic("dlq", 1);
    let value = |at| if at == (1, 37) { "poison" } else { "x" };
    fixture.write(
        &fixture.topic,
        (0..2).flat_map(|partition| (0..200).map(move |at| (partition, "k", value((partition, at))))),
    );
    let (settings, mut crashes) = (["abort-on=poison", &format!("dead-letters={topic}"), "session.timeout.ms=1000"], 0);
    loop {
        let mut process = Process::start(&fixture, Protocol::Cooperative, &settings);
        let outcome = async || match process.has_ended() {
            true => Some(false),
            false => ([0, 1].map(|partition| fixture.committed(partition)) == [Some(200); 2]).then_some(true),
        };
        if eventually("a crash, or the end of both partitions", outcome).await {
            break;
        }
        crashes += 1;
        assert!(crashes <= 10, "it never stops crashing");
    }
    assert_eq!(fixture.kafka.end_offset(&topic, 0).unwrap(), 1);
}
