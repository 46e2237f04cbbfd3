//! Sends that a handler doesn't await.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{CommandError, Delivery, ErrorCode, ErrorKind, RunError};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Gate, Log, eventually, until, until_eq};
use rdkafka::message::Message as _;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

/// Each message names the topic that its copy goes to.
fn copy(message: &Message) -> Record {
    Record::to(message.text().unwrap()).payload(message.offset().to_string())
}

fn forget(message: &Message, ctx: &Context) {
    drop(ctx.producer().send(copy(message)));
}

fn each() -> Route {
    Route::each("orders", async |message, ctx| {
        forget(&message, &ctx);
        Ok(())
    })
}

/// Sends and marks each message.
struct Marker;

impl Consumer for Marker {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        BlockingConsumer::consume(self, batch, ctx)
    }
}

impl BlockingConsumer for Marker {
    fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        for message in batch {
            forget(message, ctx);
            ctx.mark_as_consumed(message)?;
        }
        Ok(())
    }
}

fn every_form() -> Vec<(&'static str, Route)> {
    let blocking = Route::each_blocking("orders", |message, ctx| {
        forget(&message, &ctx);
        Ok(())
    });
    let batch = Route::batch("orders", async |batch, ctx| {
        drop(ctx.producer().send_all(batch.iter().map(copy)));
        Ok(())
    });
    let consumer = Route::consumer("orders", async |_| Ok(Marker));
    vec![
        ("each", each()),
        ("blocking", blocking),
        ("batch", batch.clone()),
        ("consumer", consumer.clone()),
        ("blocking consumer", Route::blocking_consumer("orders", |_| Ok(Marker))),
        ("manual offsets", consumer.manual_offsets()),
        ("parallel keys", each().parallel_keys(ParallelKeys::by_key())),
        ("virtual partitions", each().virtual_partitions(VirtualPartitions::by_key().max_partitions(2))),
        ("transactional", each().transactional("shop")),
        ("transactional batch", batch.transactional("shop")),
    ]
}

/// Five messages, of which the copy of offset 2 goes to a topic that refuses it.
async fn with_one_refused(route: Route) -> Harness {
    with_one_sent_to("closed", route).await
}

async fn with_one_sent_to(topic: &str, route: Route) -> Harness {
    let harness = Harness::new(route).await;
    harness.fail_sends_to("closed");
    let record = |n| Record::to("orders").key(format!("key-{n}")).payload(if n == 2 { topic } else { "copies" });
    harness.send_all((0..5).map(record)).await;
    harness
}

fn committed(harness: &Harness) -> i64 {
    harness.committed(0).map_or(0, |offset| offset.get())
}

#[tokio::test]
async fn a_message_is_done_only_once_its_send_is_acknowledged() {
    for (form, route) in every_form() {
        let harness = with_one_refused(route.backoff(Backoff::fixed(HOUR))).await;
        assert!(committed(&harness) <= 2, "{form} committed {}", committed(&harness));
        // A transaction without an acknowledgement is aborted, at no message's cost.
        let (kind, words) = match form.starts_with("transactional") {
            true => (ErrorKind::TRANSACTION, "one of its records failed"),
            false => (ErrorKind::HANDLER, "did not await"),
        };
        assert_says(harness.errors_of(kind).first().expect(form), &["cannot send to topic closed", words]);

        harness.heal_sends();
        harness.advance(2 * HOUR).await;
        assert_eq!((committed(&harness), harness.produced("closed").len()), (5, 1), "{form}");
    }
}

#[tokio::test]
async fn the_message_whose_send_failed_is_the_one_that_is_dead_lettered() {
    let unacknowledged = every_form().into_iter().filter(|(form, _)| !form.starts_with("transactional"));
    let misnamed = every_form().into_iter().map(|form| (form, "no such name"));
    for ((form, route), topic) in unacknowledged.map(|form| (form, "closed")).chain(misnamed) {
        let route = route.backoff(quickly()).dead_letter_queue(DeadLetterQueue::new("orders.dlq").max_retries(1));
        let harness = with_one_sent_to(topic, route).await;
        harness.advance(Duration::from_secs(60)).await;
        let letters = harness.dead_letters();
        let offsets = letters.iter().map(|letter| letter.header("source_offset").unwrap().text().unwrap());
        assert_eq!((offsets.collect::<Vec<_>>(), committed(&harness)), (vec!["2"], 5), "{form}");
    }
}

#[tokio::test]
async fn a_failure_that_the_handler_saw_and_ignored_fails_nothing() {
    let ignoring = Route::each("orders", async |message, ctx| {
        let _ = ctx.producer().send(copy(&message)).await;
        Ok(())
    });
    let marking_first = Route::batch("orders", async |batch, ctx| {
        let sent = ctx.producer().send_all(batch.iter().map(copy));
        ctx.mark_as_consumed(&batch[batch.len() - 1])?;
        let _ = sent.await;
        Ok(())
    });
    for route in [ignoring, marking_first.manual_offsets()] {
        let harness = with_one_refused(route).await;
        harness.assert_committed(0, 5);
        assert!(harness.errors().is_empty());
    }
}

#[tokio::test]
async fn a_mark_made_before_a_send_fails_the_handler_does_not_count() {
    let route = Route::batch("orders", async |batch, ctx| {
        let mut sent = Vec::new();
        for message in &batch {
            sent.push(ctx.producer().send(copy(message)));
            ctx.mark_as_consumed(message)?;
        }
        for delivery in sent {
            delivery.await?;
        }
        Ok(())
    });
    with_one_refused(route.backoff(Backoff::fixed(HOUR))).await.assert_committed(0, 2);
}

#[tokio::test]
async fn a_commit_or_a_seek_waits_for_earlier_sends_and_is_refused_if_one_fails() {
    for seeks in [false, true] {
        let replies = Log::<Result<(), CommandError>>::default();
        let route = Route::each_with("orders", replies.clone(), move |replies, message: Message, ctx| async move {
            forget(&message, &ctx);
            ctx.mark_as_consumed(&message)?;
            if !seeks || message.offset() == 3 {
                replies.push(if seeks { ctx.seek(Offset::new(5)) } else { ctx.commit() }.await);
            }
            Ok(())
        });
        let harness = with_one_refused(route.backoff(Backoff::fixed(HOUR))).await;
        harness.assert_committed(0, 2);
        let mut replies = replies.all();
        assert_says(replies.pop().unwrap().unwrap_err(), &["cannot send to topic closed"]);
        assert!(replies.iter().all(Result::is_ok));
    }
}

#[tokio::test]
async fn a_per_message_handler_goes_on_while_its_sends_are_on_their_way() {
    let jobs = Log::default();
    let route = Route::each_with("orders", jobs.clone(), async |jobs: Log<_>, message: Message, ctx: Context| {
        forget(&message, &ctx);
        jobs.push(tokio::task::id());
        Ok(())
    });
    let harness = Harness::new(route).await;
    harness.send_all((0..50).map(|_| Record::to("orders").payload("copies"))).await;
    harness.assert_committed(0, 50);
    assert_eq!(jobs.all(), [jobs.all()[0]; 50], "one job handles them all");
}

#[tokio::test]
async fn a_slow_key_holds_no_other_while_earlier_sends_are_on_their_way() {
    let gate = Gate::default();
    let route = Route::each_with("orders", gate.clone(), async |gate: Gate, message: Message, ctx: Context| {
        forget(&message, &ctx);
        if message.offset() == 450 {
            gate.pass().await;
        }
        Ok(())
    });
    let harness = Harness::new(route.parallel_keys(ParallelKeys::by_key().concurrency(2))).await;
    harness.send_all((0..500).map(|n| Record::to("orders").key(n.to_string()).payload("copies"))).await;
    harness.advance(Duration::from_secs(1)).await;
    assert_eq!((harness.produced("copies").len(), committed(&harness)), (500, 450));
    gate.open();
    harness.settle().await;
    assert_eq!((harness.produced("copies").len(), committed(&harness)), (500, 500));
}

#[tokio::test]
async fn the_text_of_a_mark_that_waits_can_be_read_back() {
    let route = Route::each("orders", async |message, ctx| {
        forget(&message, &ctx);
        ctx.mark_with_metadata(&message, "sent")?;
        assert_eq!(ctx.offset_metadata().as_deref(), Some("sent"));
        Ok(())
    });
    let harness = Harness::new(route).await;
    harness.send(Record::to("orders").payload("copies")).await;
    assert_eq!((committed(&harness), harness.errors().len()), (1, 0));
}

/// Buffers, and on each tick sends and marks what it has.
struct Flusher(Vec<Message>);

impl Consumer for Flusher {
    async fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
        self.0.extend(batch.iter().cloned());
        Ok(())
    }

    async fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.0.iter().for_each(|message| forget(message, ctx));
        self.0.drain(..).next_back().map_or(Ok(()), |last| Ok(ctx.mark_as_consumed(&last)?))
    }
}

#[tokio::test]
async fn a_hooks_mark_waits_for_its_sends() {
    let route = Route::consumer("orders", async |_| Ok(Flusher(Vec::new()))).manual_offsets();
    let harness = with_one_refused(route.tick_interval(Duration::from_secs(1)).backoff(quickly())).await;
    harness.advance(Duration::from_secs(5)).await;
    harness.assert_committed(0, 0);
    assert_says(&harness.errors_of(ErrorKind::HOOK)[0], &["cannot send to topic closed"]);
    harness.heal_sends();
    harness.advance(Duration::from_secs(5)).await;
    harness.assert_committed(0, 5);
    harness.assert_produced("closed", ["2"]);
}

#[tokio::test]
async fn a_mark_after_the_jobs_end_waits_for_the_sends_of_earlier_jobs_too() {
    let (to_writer, mut messages) = tokio::sync::mpsc::unbounded_channel::<(Message, Context)>();
    let gate = Gate::default();
    let opened = gate.clone();
    tokio::spawn(async move {
        opened.pass().await;
        while let Some((message, ctx)) = messages.recv().await {
            forget(&message, &ctx);
            let _ = ctx.mark_as_consumed(&message);
        }
    });
    let route = Route::each("orders", move |message, ctx| {
        to_writer.send((message, ctx)).unwrap();
        std::future::ready(Ok(()))
    });
    let harness = with_one_refused(route.manual_offsets().max_messages(1).backoff(Backoff::fixed(HOUR))).await;
    gate.open();
    harness.settle().await;
    harness.assert_committed(0, 2);
    assert_says(&harness.errors_of(ErrorKind::HANDLER)[0], &["cannot send to topic closed"]);
    harness.heal_sends();
    harness.advance(2 * HOUR).await;
    harness.assert_committed(0, 5);
    harness.assert_produced("closed", ["2"]);
}

/// With manual offsets, hands each message to a task that starts once all five jobs have ended.
async fn with_writer(mut write: impl AsyncFnMut(Message, Context) + 'static) -> Harness {
    let (to_writer, mut messages) = tokio::sync::mpsc::unbounded_channel();
    let route = Route::each("orders", move |message, ctx| {
        to_writer.send((message, ctx)).unwrap();
        std::future::ready(Ok(()))
    });
    let harness = with_one_refused(route.manual_offsets().max_messages(1).backoff(Backoff::fixed(HOUR))).await;
    let writing = async {
        while let Some((message, ctx)) = messages.recv().await {
            harness.settle().await;
            write(message, ctx).await;
        }
    };
    tokio::select! {
        () = writing => {}
        () = harness.advance(3 * HOUR / 2) => {}
    }
    harness
}

#[tokio::test]
async fn a_producer_that_is_kept_through_a_rewind_still_holds_marks_back() {
    let mut kept = None;
    let harness = with_writer(async move |message, ctx| {
        drop(kept.get_or_insert_with(|| ctx.producer().clone()).send(copy(&message)));
        let _ = ctx.mark_as_consumed(&message);
    })
    .await;
    assert_eq!((committed(&harness), harness.errors_of(ErrorKind::HANDLER).len()), (2, 2));
}

#[tokio::test]
async fn a_tasks_mark_made_before_it_sees_a_failure_counts_only_if_it_marks_again() {
    for (goes_on, expected) in [(false, 2), (true, 5)] {
        let mut has_failed = false;
        let harness = with_writer(async move |message, ctx| {
            if goes_on || !has_failed {
                let delivery = ctx.producer().send(copy(&message));
                ctx.mark_as_consumed(&message).unwrap();
                has_failed = delivery.await.is_err();
            }
        })
        .await;
        harness.assert_committed(0, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_failed_send_through_the_producer_of_a_revoked_partition_is_reported() {
    let (fixture, kept) = (Fixture::new(2), Log::default());
    (0..2).for_each(|partition| fixture.fill(partition, 1));
    let route = Route::each_with(&fixture.topic, kept.clone(), async |kept: Log<_>, _, ctx: Context| {
        kept.push(ctx.producer().clone());
        Ok(())
    });
    let (first, journal) = start(fixture.app(), route.manual_offsets()).await;
    until_eq("both partitions' jobs", 2, || kept.len()).await;
    let (route, handled) = accepting(&fixture.topic);
    let (second, _) = start(fixture.app(), route).await;
    until("a partition to move", || !handled.is_empty()).await;
    kept.all().iter().for_each(|producer| drop(producer.send(Record::to("no spaces"))));
    let reports = journal.errors(ErrorKind::PRODUCER);
    assert_says(reports.first().expect("a report"), &["cannot send to topic no spaces", "nobody awaited"]);
    first.stop().await.unwrap();
    second.stop().await.unwrap();
}

/// The task stands for a blocking call that has timed out, and still runs.
#[tokio::test]
async fn what_outlives_a_failed_handler_cannot_mark_past_a_failed_send() {
    let route = Route::batch("orders", async |batch, ctx| {
        forget(&batch[0], &ctx);
        ctx.mark_as_consumed(&batch[0])?;
        tokio::spawn(async move {
            for message in batch.iter().skip(1) {
                forget(message, &ctx);
                let _ = ctx.mark_as_consumed(message);
            }
        });
        Err("it gives up".into())
    });
    with_one_refused(route.backoff(Backoff::fixed(HOUR))).await.assert_committed(0, 1);
}

/// Keeps its deliveries, and never looks at them.
struct Hoarder(Vec<Delivery>);

impl Consumer for Hoarder {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        for message in batch {
            self.0.push(ctx.producer().send(copy(message)));
            ctx.mark_as_consumed(message)?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_delivery_that_is_kept_and_never_awaited_counts_too() {
    let route = Route::consumer("orders", async |_| Ok(Hoarder(Vec::new()))).backoff(Backoff::fixed(HOUR));
    for route in [route.clone(), route.manual_offsets()] {
        let harness = with_one_refused(route).await;
        harness.assert_committed(0, 2);
        assert_eq!(harness.errors_of(ErrorKind::HANDLER).len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn of_a_batch_that_the_broker_refuses_only_the_bad_records_message_is_blamed() {
    for transactional in [false, true] {
        let fixture = Fixture::new(1);
        fixture.fill(0, 20);
        let (out, letters) = (format!("{}.out", fixture.topic), fixture.another_topic("dlq", 1));
        fixture.kafka.create_topic_with(&out, 1, &[("cleanup.policy", "compact")]).unwrap();
        let route =
            Route::each_with(&fixture.topic, out.clone(), async |out: String, message: Message, ctx: Context| {
                // A compacted topic takes no record without a key, nor any other of its batch.
                let record = if message.offset() == 7 { Record::to(out) } else { Record::to(out).content_of(&message) };
                drop(ctx.producer().send(record));
                Ok(())
            });
        let route = route.backoff(quickly()).dead_letter_queue(DeadLetterQueue::new(&letters).max_retries(0));
        let journal = consume_all(&fixture, if transactional { route.transactional("test") } else { route }).await;

        assert_eq!(dead_lettered(&journal), [7], "{:#?}", complaints(&journal));
        if !transactional {
            let copies = read(&fixture, &out, 0);
            let has = |n: i64| copies.iter().any(|copy| copy.payload() == Some(n.to_string().as_bytes()));
            assert!(all_but(0..20, &[7]).into_iter().all(has));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn outside_a_job_a_failure_that_nobody_awaits_is_reported() {
    let app = App::builder("shop").brokers(closed_port()).producer_kafka("message.timeout.ms", 300);
    let (running, journal) = start(app, accepting("orders").0).await;
    drop(running.handle().producer().send(Record::to("no spaces")));
    drop(running.handle().producer().send_all([Record::to("invoices")]));
    error_with(&journal, ErrorKind::PRODUCER, &["cannot send to topic no spaces", "nobody awaited"]).await;
    error_with(&journal, ErrorKind::PRODUCER, &["cannot send to topic invoices", "nobody awaited"]).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_that_drops_records_is_an_error() {
    let app = App::builder("shop").brokers(closed_port()).shutdown_timeout(Duration::from_secs(2));
    let (running, _) = start(app, accepting("orders").0).await;
    drop(running.handle().producer().send_all((0..3).map(|_| Record::to("invoices"))));
    let error = running.stop().await.unwrap_err();
    assert!(matches!(error, RunError::Kafka(_)));
    assert_says(error, &["3 records", "invoices"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn unawaited_sends_are_refused_once_they_fill_the_memory_budget() {
    let app = App::builder("shop").brokers(closed_port()).memory_budget(20 << 20);
    let (running, _) = start(app.shutdown_timeout(Duration::from_secs(1)), accepting("orders").0).await;
    let producer = running.handle().producer().clone();
    let record = || Record::to("invoices").payload(vec![0; 1 << 20]);
    (0..25).for_each(|_| drop(producer.send(record())));
    let error = producer.send(record()).await.unwrap_err();
    assert_ne!(error.code(), ErrorCode::TIMED_OUT);
    assert_says(error, &["await", "memory_budget"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_per_message_handler_is_held_back_while_much_of_what_it_sent_is_unacknowledged() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 100);
    let calls = Log::default();
    let route =
        Route::each_with(&fixture.topic, calls.clone(), async |calls: Log<_>, message: Message, ctx: Context| {
            calls.push(message.offset().get());
            drop(ctx.producer().send(Record::to("invoices").payload(vec![0; 300 << 10])));
            Ok(())
        });
    let app = fixture.app().producer_kafka("bootstrap.servers", closed_port());
    let (running, journal) = start(app.producer_kafka("message.timeout.ms", 300), route.backoff(quickly())).await;
    until("a few attempts", || journal.errors(ErrorKind::HANDLER).len() >= 3).await;
    assert!(calls.all().iter().all(|offset| *offset < 4), "{:?}", calls.all());
    until_eq("the commit", Some(0), || fixture.committed(0)).await;
    let blocker = eventually("a blocker", async || running.handle().status().await.partitions.pop()?.blocker).await;
    assert_eq!(blocker.offset, 0);
}
