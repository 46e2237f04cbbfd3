//! A consumer's own text, stored with its marks.

use karafka_core::prelude::*;
use karafka_core::{CommandError, ErrorKind};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Gate, Log, until};

use crate::support::{HOUR, SECOND, TOPIC, distinct, fail_if, keyed, sorted, start};

/// What each call read, by offset.
type Read = Log<(i64, Option<String>)>;

/// Stores each message's value, unless that is `-`.
fn storing(topic: &str, read: &Read) -> Route {
    Route::each_with(topic, read.clone(), async |read: Read, message: Message, ctx: Context| {
        read.push((message.offset().get(), ctx.offset_metadata()));
        match message.text()? {
            "-" => Ok(()),
            text => Ok(ctx.mark_with_metadata(&message, text)?),
        }
    })
}

fn values<const N: usize>(values: [&str; N]) -> [Record; N] {
    values.map(|value| Record::to(TOPIC).payload(value))
}

fn last_read(read: &Read) -> Option<String> {
    read.all().pop().unwrap().1
}

#[tokio::test(start_paused = true)]
async fn the_next_owner_reads_it_and_carries_it_on_until_it_is_replaced_or_removed() {
    let read = Read::default();
    let harness = Harness::new(storing(TOPIC, &read)).await;
    harness.send_all(values(["first", "żółw: 2"])).await;
    assert_eq!(read.all(), [(0, None), (1, Some("first".into()))]);
    for (sent, expected) in [("-", Some("żółw: 2")), ("3", Some("żółw: 2")), ("", Some("3")), ("-", None)] {
        harness.crash().await;
        harness.restart().await;
        harness.send_all(values([sent])).await;
        assert_eq!(last_read(&read).as_deref(), expected, "before {sent:?}");
    }
    harness.assert_committed(0, 6);
}

#[tokio::test(start_paused = true)]
async fn text_that_cannot_be_stored_is_refused_at_the_call_and_marks_nothing() {
    let results = Log::<Result<(), CommandError>>::default();
    let handler = async |results: Log<_>, batch: Batch, ctx: Context| {
        for (message, text) in [(2, "x".repeat(81)), (2, "a\0b".into()), (0, "x".repeat(80))] {
            results.push(ctx.mark_with_metadata(&batch[message], &text));
        }
        assert_eq!(ctx.offset_metadata(), Some("x".repeat(80)));
        Ok(())
    };
    let route = Route::batch_with(TOPIC, results.clone(), handler).manual_offsets().offset_metadata_limit(100);
    let harness = Harness::new(route).await;
    harness.send_all(distinct(3)).await;
    let [long, nul, fits] = results.all().try_into().unwrap();
    assert!(long.unwrap_err().to_string().contains("81 bytes of offset metadata: there is room for 80"));
    assert!(nul.unwrap_err().to_string().contains("NUL"));
    assert_eq!((fits, harness.errors().len()), (Ok(()), 0));
    harness.assert_committed(0, 1);
}

#[tokio::test(start_paused = true)]
async fn a_mark_after_its_job_has_ended_stores_it_too() {
    let (kept, read) = (Log::<(Context, Position)>::default(), Read::default());
    let handler = async |(kept, read): (Log<_>, Read), message: Message, ctx: Context| {
        read.push((message.offset().get(), ctx.offset_metadata()));
        kept.push((ctx, message.position()));
        Ok(())
    };
    let harness = Harness::new(Route::each_with(TOPIC, (kept.clone(), read.clone()), handler).manual_offsets()).await;
    harness.send_all(distinct(2)).await;
    let (ctx, position) = kept.all().remove(0);
    ctx.mark_with_metadata(position, "file-7").unwrap();
    harness.stop().await.unwrap();
    harness.restart().await;
    assert_eq!(read.all()[2..], [(1, Some("file-7".into()))]);
}

#[tokio::test(start_paused = true)]
async fn after_a_seek_back_an_earlier_message_replaces_it() {
    let read = Read::default();
    let harness = Harness::new(storing(TOPIC, &read)).await;
    harness.send_all(values(["a", "-", "b"])).await;
    harness.partition(0).seek(0).await.unwrap();
    harness.settle().await;
    assert_eq!(read.all()[3..5], [(0, Some("b".into())), (1, Some("a".into()))]);
}

#[tokio::test(start_paused = true)]
async fn it_is_stored_beside_the_offsets_that_parallel_keys_have_done() {
    let (read, mended) = (Read::default(), Gate::default());
    let handler = async |(read, mended): (Read, Gate), message: Message, ctx: Context| {
        fail_if(message.offset() == 0 && !mended.is_open())?;
        read.push((message.offset().get(), ctx.offset_metadata()));
        Ok(ctx.mark_with_metadata(&message, &format!("at {}", message.offset()))?)
    };
    let route = Route::each_with(TOPIC, (read.clone(), mended.clone()), handler);
    let harness = Harness::new(route.parallel_keys(ParallelKeys::by_key())).await;
    harness.send_all(keyed("a b c d")).await;
    harness.advance(2 * SECOND).await;
    harness.assert_committed(0, 0);
    harness.crash().await;
    mended.open();
    harness.restart().await;
    assert_eq!(read.all()[3..], [(0, Some("at 3".into()))]);
    harness.assert_committed(0, 4);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_longest_text_survives_a_restart_on_kafka() {
    let (fixture, read, text) = (Fixture::new(1), Read::default(), "é:".repeat(1358) + "!!");
    assert_eq!(text.len(), 4076);
    for value in [text.as_str(), "-"] {
        fixture.write(&fixture.topic, [(0, "key", value)]);
        let running = start(fixture.app().route(storing(&fixture.topic, &read))).await;
        fixture.caught_up().await;
        running.stop().await.unwrap();
    }
    assert_eq!(read.all(), [(0, None), (1, Some(text))]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn text_that_the_broker_has_no_room_for_is_reported_and_the_offset_still_commits() {
    let (fixture, journal) = (Fixture::new(1), karafka_tests::Journal::default());
    fixture.write(&fixture.topic, [(0, "key", "x".repeat(5000))]);
    let route = storing(&fixture.topic, &Read::default()).offset_metadata_limit(10_000);
    let running = start(fixture.app().route(route).observer(journal.clone())).await;
    fixture.caught_up().await;
    assert!(journal.errors(ErrorKind::METADATA)[0].to_string().contains("no room for 5000 bytes"));

    fixture.write(&fixture.topic, [(0, "key", "x".repeat(5000))]);
    until("the call is refused", || !journal.errors(ErrorKind::HANDLER).is_empty()).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn on_kafka_it_shares_a_commit_with_the_offsets_that_parallel_keys_have_done() {
    let (fixture, read, mended) = (Fixture::new(1), Read::default(), Gate::default());
    fixture.fill(0, 6);
    let handler = async |(read, mended): (Read, Gate), message: Message, ctx: Context| {
        if [1, 3].contains(&message.offset().get()) && !mended.is_open() {
            return Err(Failure::retry_after(HOUR));
        }
        read.push((message.offset().get(), ctx.offset_metadata()));
        if message.offset() == 5 { Ok(ctx.mark_with_metadata(&message, "file: żółw")?) } else { Ok(()) }
    };
    let route = Route::each_with(&fixture.topic, (read.clone(), mended.clone()), handler);
    let app = fixture.app().route(route.parallel_keys(ParallelKeys::by_key()));
    let first = start(app.clone()).await;
    until("all but two are done", || read.len() == 4).await;
    first.stop().await.unwrap();
    assert_eq!(fixture.committed(0), Some(1));

    mended.open();
    let second = start(app).await;
    fixture.caught_up().await;
    second.stop().await.unwrap();
    assert_eq!(sorted(read.all()[4..].to_vec()), [1, 3].map(|offset| (offset, Some("file: żółw".to_owned()))));
}
