//! What goes into a harness, and what comes out.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, PartitionState};
use karafka_pro::prelude::*;
use karafka_testing::Harness;

use crate::support::{Log, MINUTE, SECOND, TOPIC, app, forwarding, noting, order};

#[tokio::test]
async fn a_handler_gets_keys_headers_tombstones_and_json_as_they_were_sent() {
    let seen = Log::<Option<Message>>::default();
    let route = Route::each_with(TOPIC, seen.clone(), async |seen: Log<_>, message, _| {
        seen.push(Some(message));
        Ok(())
    });
    let harness = Harness::new(route).await;
    let json = Record::to(TOPIC).key("ann").header("trace", "7").null_header("trace").json(&[1, 2]).unwrap();
    harness.send_all([json, Record::to(TOPIC).key("ann"), order("")]).await;

    let [json, tombstone, empty] = &seen.all().into_iter().flatten().collect::<Vec<_>>()[..] else { panic!() };
    assert_eq!((json.key(), json.json::<Vec<u8>>().unwrap()), (Some(&b"ann"[..]), vec![1, 2]));
    assert_eq!(json.headers().map(|header| header.text()).collect::<Vec<_>>(), [Some("7"), None]);
    assert_eq!((tombstone.payload(), empty.payload(), empty.key()), (None, Some(&b""[..]), None));
    harness.assert_committed(0, 3);
}

#[tokio::test]
async fn messages_sent_together_share_a_batch() {
    let sizes = Log::default();
    let route = Route::batch_with(TOPIC, sizes.clone(), async |sizes: Log<_>, batch: Batch, _| {
        sizes.push(batch.len());
        Ok(())
    });
    let harness = Harness::new(route.max_messages(3)).await;
    harness.send_all(["a", "b", "c", "d", "e"].map(order)).await;
    harness.send(order("f")).await;
    assert_eq!(sizes.all(), [3, 2, 1]);
}

#[tokio::test]
async fn a_key_picks_the_partition_that_javas_producer_would_and_each_is_read_back_alone() {
    let refunds = Route::each("refunds", async |_: Message, _: Context| Ok(()));
    let harness = Harness::builder(app(noting().0).route(refunds)).partitions(10).start().await.unwrap();
    // Java's murmur2 of "21" is -973932308, whose low 31 bits end in a decimal 0.
    assert_eq!(harness.send(order("x").key("21")).await.partition(), 0);
    harness.send_all(vec![Record::to("refunds").partition(4); 2]).await;

    harness.assert_committed(0, 1);
    harness.assert_committed(4, 0);
    harness.assert_committed(("refunds", 4), 2);
}

#[tokio::test]
async fn what_a_handler_produces_is_read_back() {
    let harness = Harness::new(forwarding()).await;
    harness.send_all([order("book").key("ann"), order("writer")]).await;
    harness.assert_produced("invoices", ["book", "writer"]);
    assert_eq!(harness.produced("invoices")[0].key(), Some(&b"ann"[..]));
    assert!(harness.produced(TOPIC).is_empty() && harness.dead_letters().is_empty());
}

#[tokio::test]
async fn a_handlers_sleep_and_the_wall_clock_follow_the_virtual_clock() {
    let harness = Harness::new(noting().0).await;
    let sent = harness.send(order("120")).await.timestamp().unwrap();
    harness.advance(119 * SECOND).await;
    harness.assert_state(0, PartitionState::Working);
    harness.advance(SECOND).await;
    harness.assert_committed(0, 1);
    assert_eq!(harness.now().duration_since(sent).unwrap().as_secs(), 120);
}

#[tokio::test]
async fn a_blocking_handler_takes_no_virtual_time() {
    let route = Route::each_blocking(TOPIC, |_, _| {
        std::thread::sleep(Duration::from_millis(20));
        Ok(())
    });
    let harness = Harness::new(route.timeout(Duration::from_millis(10))).await;
    harness.send(order("book")).await;
    harness.assert_committed(0, 1);
}

#[tokio::test]
async fn a_pause_is_read_back_and_ends_on_time() {
    let route = Route::each(TOPIC, async |message: Message, ctx: Context| {
        ctx.mark_as_consumed(&message)?;
        if message.offset() == 0 {
            ctx.pause(MINUTE)?;
        }
        Ok(())
    });
    let harness = Harness::new(route).await;
    harness.send_all(["a", "b"].map(order)).await;
    harness.advance(MINUTE - SECOND).await;
    assert!(harness.is_paused(0));
    harness.assert_committed(0, 1);
    harness.advance(SECOND).await;
    assert!(!harness.is_paused(0));
    harness.assert_committed(0, 2);
}

#[tokio::test]
async fn a_handler_sees_the_insights_that_were_set() {
    let lags = Log::default();
    let note = async |lags: Log<_>, _, ctx: Context| {
        lags.push(ctx.insights().and_then(|insights| insights.lag()));
        Ok(())
    };
    let harness = Harness::new(Route::each_with(TOPIC, lags.clone(), note)).await;
    harness.send(order("a")).await;
    harness.set_insights(0, |insights| insights.set_end_offset(Offset::new(5001))).await;
    harness.send(order("b")).await;
    assert_eq!(lags.all(), [None, Some(5000)]);
}

#[tokio::test]
async fn holes_are_committed_past_and_retention_is_reported() {
    let (route, seen) = noting();
    let harness = Harness::new(route).await;
    harness.skip_offsets(0, 3);
    harness.send(order("a")).await;
    harness.assert_committed(0, 4);

    harness.stop().await.unwrap();
    harness.send_all(["b", "c", "d"].map(order)).await;
    harness.expire(0, 6);
    harness.restart().await;
    assert_eq!(seen.all(), [3, 6]);
    assert_eq!(harness.errors_of(ErrorKind::OUT_OF_RANGE).len(), 1);
}

#[tokio::test]
async fn under_pros_options_a_slow_key_holds_up_only_itself_and_the_commit() {
    let by_letter = VirtualPartitions::by_key().reducer(|key, _| Ok((key[0] - b'a').into()));
    let options: [&dyn Fn(Route) -> Route; 2] =
        [&|route| route.virtual_partitions(by_letter.clone()), &|route| route.parallel_keys(ParallelKeys::by_key())];
    for option in options {
        let (route, seen) = noting();
        let harness = Harness::new(option(route)).await;
        harness.send_all([order("60").key("a"), order("x").key("a"), order("x").key("b")]).await;
        assert_eq!(seen.all(), [0, 2]);
        harness.assert_committed(0, 0);
        harness.advance(MINUTE).await;
        assert_eq!(seen.all(), [0, 2, 1]);
        harness.assert_committed(0, 3);
    }
}
