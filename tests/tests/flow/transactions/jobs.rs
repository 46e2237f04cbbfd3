//! Commits, aborts and dead letters.

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::EmbeddedBroker;
use karafka_tests::{Fixture, Gate, Log, TIMEOUT, Writer, until};
use rdkafka::producer::BaseRecord;

use super::{Outputs, copies};
use crate::support::{HOUR, Member, Protocol, commit_reaches, millis, under_each_protocol};

async fn each_output_is_there_once_while_a_member_comes_and_goes(protocol: Protocol) {
    let mut fixture = Fixture::new(4);
    fixture.group += "-żółw";
    let outputs = Outputs::new(&fixture);
    let route = outputs.route(&fixture).max_messages(20);
    let resident = Member::start(protocol.app(&fixture), route.clone()).await;
    resident.owns(4).await;
    fixture.fill_all(200);
    let guest = Member::start(protocol.app(&fixture), route).await;
    let taken = guest.owns(2).await[0];
    fixture.fill_all(200);
    until("the guest to commit", || guest.journal.commits(taken).iter().any(|offset| *offset > 200)).await;
    guest.stop().await;
    fixture.caught_up().await;
    resident.stop().await;
    outputs.assert_once_each(&fixture, 400);
}
under_each_protocol!(each_output_is_there_once_while_a_member_comes_and_goes);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_failed_jobs_records_are_aborted_whether_or_not_they_had_arrived() {
    let fixture = Fixture::new(1);
    let outputs = Outputs::new(&fixture);
    fixture.fill(0, 12);
    let handler = async |outputs: Outputs, message: Message, ctx: Context| {
        let delivery = ctx.producer().send(outputs.record(&message));
        // The first attempts fail at different stages of the send.
        match (ctx.attempt(), message.offset().get()) {
            (1, 0) | (2.., _) => _ = delivery.await?,
            (_, offset) => tokio::time::sleep(millis(offset.unsigned_abs() - 1)).await,
        }
        if ctx.attempt() == 1 { Err("the database is away".into()) } else { Ok(()) }
    };
    let route = Route::each_with(&fixture.topic, outputs.clone(), handler).max_messages(1).transactional("test");
    let member = Member::start(fixture.app(), route.backoff(Backoff::fixed(millis(1)))).await;
    fixture.caught_up().await;
    let journal = member.stop().await;
    assert_eq!([ErrorKind::HANDLER, ErrorKind::TRANSACTION].map(|kind| journal.errors(kind).len()), [12, 0]);
    outputs.assert_once_each(&fixture, 12);
    assert_eq!(copies(&outputs.read(&fixture, "read_uncommitted"), (0, 0)), 2);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_record_that_is_refused_before_it_is_queued_aborts_its_transaction_though_the_handler_ignores_it() {
    let (fixture, calls) = (Fixture::new(1), Log::default());
    let outputs = Outputs::new(&fixture);
    fixture.fill(0, 1);
    let handler = async |(outputs, calls): (Outputs, Log<()>), message: Message, ctx: Context| {
        let record = outputs.record(&message);
        ctx.producer().send(record.clone()).await?;
        let unfit = [record.clone().partition(7), record.clone().payload(vec![0; 20_000]), Record::to("no topic")];
        match unfit.into_iter().cycle().take(6).nth(calls.len()).map(|record| ctx.producer().send(record)) {
            Some(delivery) if calls.len() < 3 => _ = delivery.await.unwrap_err(),
            unawaited => drop(unawaited),
        }
        calls.push(());
        Ok(())
    };
    let route = Route::each_with(&fixture.topic, (outputs.clone(), calls.clone()), handler).transactional("test");
    let app = fixture.app().producer_kafka("message.max.bytes", 10_000);
    let member = Member::start(app, route.backoff(Backoff::fixed(millis(1)))).await;
    fixture.caught_up().await;
    let journal = member.stop().await;
    for (kind, words) in [(ErrorKind::TRANSACTION, "one of its records failed"), (ErrorKind::HANDLER, "did not await")]
    {
        let errors = journal.errors(kind);
        assert_eq!((calls.len(), errors.len()), (7, 3), "{errors:?}");
        assert!(errors.iter().all(|error| error.to_string().contains(words)), "{errors:?}");
    }
    outputs.assert_once_each(&fixture, 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_dead_letter_waits_for_its_topic_and_then_takes_the_place_of_its_messages_record() {
    let fixture = Fixture::new(1);
    let (outputs, letters) = (Outputs::new(&fixture), format!("{}.dlq", fixture.topic));
    fixture.fill(0, 5);
    let handler = async |outputs: Outputs, message: Message, ctx: Context| {
        ctx.producer().send(outputs.record(&message)).await?;
        if message.offset() == 2 { Err(Failure::permanent("no such customer")) } else { Ok(()) }
    };
    let route = Route::each_with(&fixture.topic, outputs.clone(), handler).backoff(Backoff::fixed(millis(100)));
    let route = route.transactional("test").dead_letter_queue(DeadLetterQueue::new(&letters));
    let member = Member::start(fixture.app(), route).await;
    let remedy = member.reaches(0, PartitionState::Stuck).await.blocker.unwrap().remedy.unwrap();
    assert!(remedy.contains("create the topic"), "{remedy}");
    assert_eq!(fixture.committed(0), Some(2));
    fixture.another_topic("dlq", 1);
    fixture.caught_up().await;
    member.stop().await;
    assert_eq!(outputs.read(&fixture, "read_committed"), [(0, 0), (0, 1), (0, 3), (0, 4)]);

    let sources = Log::<String>::default();
    let note = async |sources: Log<String>, letter: Message, _: Context| {
        sources.push(letter.header("source_offset").and_then(|header| header.text()).unwrap().to_owned());
        Ok(())
    };
    let letters = Fixture { topic: letters, group: format!("{}-reader", fixture.group), ..fixture };
    let reader = Member::start(letters.app(), Route::each_with(&letters.topic, sources.clone(), note)).await;
    until("the dead letter", || !sources.is_empty()).await;
    letters.caught_up().await;
    reader.stop().await;
    assert_eq!(sources.all(), ["2"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn offset_metadata_is_committed_with_the_transaction_and_not_without() {
    let (fixture, read) = (Fixture::new(1), Log::<Option<String>>::default());
    let handler = async |read: Log<_>, message: Message, ctx: Context| {
        read.push(ctx.offset_metadata());
        ctx.mark_with_metadata(&message, message.text()?)?;
        if message.text()? == "aborted" { Err("the database is away".into()) } else { Ok(()) }
    };
    let route = Route::each_with(&fixture.topic, read.clone(), handler).max_messages(1).transactional("test");
    fixture.write(&fixture.topic, [(0, "", "żółw: 1"), (0, "", "aborted")]);
    for _ in 0..2 {
        let member = Member::start(fixture.app(), route.clone().backoff(Backoff::fixed(HOUR))).await;
        until("the failure", || !member.journal.errors(ErrorKind::HANDLER).is_empty()).await;
        member.stop().await;
    }
    assert_eq!(read.all(), [None, Some("żółw: 1".into()), Some("żółw: 1".into())]);
    assert_eq!(fixture.committed(0), Some(1));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_batch_whose_transaction_the_broker_times_out_is_halved_and_no_message_is_blamed() {
    let fixture = Fixture::new(1);
    let (outputs, letters) = (Outputs::new(&fixture), fixture.another_topic("dlq", 1));
    fixture.fill(0, 4);
    let handler = async |outputs: Outputs, batch: Batch, ctx: Context| {
        // All four go on until the broker has ended their transaction.
        while batch.len() == 4 {
            ctx.producer().send(outputs.record(&batch[0])).await.at(&batch[0])?;
            tokio::time::sleep(millis(100)).await;
        }
        ctx.producer().send_all(batch.iter().map(|message| outputs.record(message))).await?;
        Ok(())
    };
    let route = Route::batch_with(&fixture.topic, outputs.clone(), handler)
        .min_messages(4)
        .max_wait_time(millis(500))
        .dead_letter_queue(DeadLetterQueue::new(letters).max_retries(0))
        .transactional(Transactions::new("test").timeout(millis(3000)));
    let member = Member::start(fixture.app(), route).await;
    fixture.caught_up().await;
    let journal = member.stop().await;
    assert_eq!(journal.errors(ErrorKind::HANDLER).first().map(ToString::to_string), None);
    assert!(!journal.errors(ErrorKind::TRANSACTION).is_empty());
    outputs.assert_once_each(&fixture, 4);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_timeout_that_the_broker_does_not_allow_is_reported_with_the_remedy() {
    let fixture = Fixture::new(1);
    let route = Outputs::new(&fixture).route(&fixture).transactional(Transactions::new("test").timeout(HOUR));
    let member = Member::start(fixture.app().shutdown_timeout(millis(500)), route).await;
    until("the report", || !member.journal.errors(ErrorKind::COMMIT).is_empty()).await;
    let error = member.journal.errors(ErrorKind::COMMIT)[0].to_string();
    assert!(error.contains("lower the transactions' timeout()"), "{error}");
    member.running.stop().await.unwrap_err();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stop_aborts_a_hung_jobs_transaction_so_that_readers_need_not_wait_for_its_timeout() {
    let (fixture, gate) = (Fixture::new(1), Gate::default());
    let outputs = Outputs::new(&fixture);
    let handler = async |(outputs, gate): (Outputs, Gate), message: Message, ctx: Context| {
        ctx.producer().send(outputs.record(&message)).await?;
        gate.pass().await;
        Ok(())
    };
    let route = Route::each_with(&fixture.topic, (outputs.clone(), gate.clone()), handler);
    let route = route.transactional(Transactions::new("test").timeout(5 * TIMEOUT));
    let member = Member::start(fixture.app().shutdown_timeout(millis(3000)), route).await;
    commit_reaches(&fixture, 0, 0).await;
    fixture.fill(0, 1);
    until("the record", || gate.waiting() == 1).await;
    member.stop().await;
    outputs.assert_once_each(&fixture, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_does_not_wait_for_a_transaction_whose_broker_is_gone() {
    let (broker, gate) = (EmbeddedBroker::start().unwrap(), Gate::default());
    ["orders", "invoices"].into_iter().for_each(|topic| broker.create_topic(topic, 1).unwrap());
    let writer = Writer::new(&broker.brokers(), &[]);
    writer.send(BaseRecord::to("orders").payload(&b"one"[..]));
    writer.flush();
    let route = Route::each_with("orders", gate.clone(), async |gate: Gate, _: Message, ctx: Context| {
        ctx.producer().send(Record::to("invoices")).await?;
        gate.pass().await;
        Ok(())
    });
    let app = App::builder("shop").brokers(broker.brokers()).shutdown_timeout(millis(1000));
    let member = Member::start(app, route.transactional(Transactions::new("test").timeout(5 * TIMEOUT))).await;
    until("the record", || gate.waiting() == 1).await;
    broker.set_down().unwrap();
    gate.open();
    assert!(tokio::time::timeout(TIMEOUT / 3, member.running.stop()).await.is_ok());
    assert_eq!(member.journal.errors(ErrorKind::ABANDONED).len(), 1);
}
