//! What holds for a filter of one's own.

use karafka_core::{ErrorKind, PartitionState, RunError};
use karafka_testing::Harness;

use super::*;

#[tokio::test]
async fn each_partition_has_its_own_filter_which_sees_it_in_order_before_the_lanes() {
    struct Counting(i64);
    impl Filter for Counting {
        fn check(&mut self, message: &Message, cx: &FilterContext<'_>) -> Verdict {
            assert_eq!((message.offset().get(), message.topic_partition()), (self.0, cx.partition()));
            self.0 += 1;
            if self.0 % 3 == 0 { Verdict::Drop } else { Verdict::Pass }
        }
    }
    for mode in MODES {
        let calls = Calls::default();
        let route = mode(calls.taking(|offset| offset as u32 % 4)).max_messages(7).filter(|_| Counting(0));
        let harness = Harness::builder(app(route)).partitions(2).start().await.unwrap();
        harness.send_all(backlog(0..2, 60)).await;
        harness.advance(HOUR).await;
        assert_eq!(calls.done(), Vec::from_iter((0..60).filter(|offset| offset % 3 != 2).flat_map(|at| [at, at])));
        (0..2).for_each(|partition| harness.assert_committed(partition, 60));
    }
}

#[tokio::test]
async fn filters_are_asked_in_order_until_one_drops() {
    let calls = Calls::default();
    let (route, first) = ruled(calls.taking(|_| 0), once_at(1, Verdict::Drop));
    let (route, second) = ruled(route, once_at(2, Verdict::Drop));
    Harness::new(route).await.send_all(distinct(4)).await;
    assert_eq!((first.all(), second.all(), calls.done()), (vec![0, 1, 2, 3], vec![0, 2, 3], vec![0, 3]));
}

#[tokio::test]
async fn a_partition_of_nothing_but_dropped_messages_is_committed() {
    for mode in MODES.into_iter().chain([Route::manual_offsets as fn(Route) -> Route]) {
        let calls = Calls::default();
        let route = ruled(mode(calls.taking(|_| 0)), |_| Verdict::Drop).0;
        let harness = Harness::builder(app(route)).commit_on_interval().start().await.unwrap();
        harness.send_all(distinct(2000)).await;
        harness.advance(10 * SECOND).await;
        harness.assert_committed(0, 2000);
        harness.assert_state(0, PartitionState::Idle);
        assert_eq!(calls.len(), 0);
    }
}

#[tokio::test]
async fn under_manual_offsets_a_drop_needs_no_mark_and_commits_nothing_unmarked() {
    let route = Route::each(TOPIC, |message: Message, ctx: Context| async move {
        if message.key() == Some(b"flush") { Ok(ctx.mark_as_consumed(&message)?) } else { Ok(()) }
    });
    let drops = |offset| if offset % 2 == 0 { Verdict::Drop } else { Verdict::Pass };
    let harness = Harness::new(ruled(route.manual_offsets(), drops).0).await;
    harness.send_all(keyed("- a -")).await;
    harness.assert_committed(0, 1);
    harness.send_all(keyed("flush -")).await;
    harness.assert_committed(0, 5);
}

#[tokio::test]
async fn a_hold_stops_its_message_and_later_ones_and_says_so() {
    for mode in MODES {
        let calls = Calls::default();
        let (route, asked) = ruled(mode(calls.taking(|_| 0)), once_at(2, Verdict::Hold(HOUR)));
        let harness = Harness::new(route).await;
        harness.send_all(distinct(5)).await;
        harness.advance(HOUR - SECOND).await;
        harness.assert_state(0, PartitionState::Held);
        harness.assert_committed(0, 2);
        assert_eq!((asked.all(), calls.done()), (vec![0, 1, 2], vec![0, 1]));
        harness.advance(SECOND).await;
        harness.assert_committed(0, 5);
    }
}

#[tokio::test]
async fn the_shortest_hold_and_the_lowest_seek_win() {
    let calls = Calls::default();
    let verdicts = [(0, Verdict::Hold(HOUR)), (0, Verdict::Hold(SECOND)), (0, Verdict::Hold(2 * HOUR))];
    let seeks = [7, 4, 9].map(|target| (1, Verdict::Seek(target.into())));
    let all = verdicts.into_iter().chain(seeks).chain([(1, Verdict::Hold(HOUR))]);
    let harness =
        Harness::new(all.fold(calls.taking(|_| 0), |route, (at, verdict)| ruled(route, once_at(at, verdict)).0)).await;
    harness.send_all(distinct(10)).await;
    assert_eq!(calls.len(), 0);
    harness.advance(SECOND).await;
    assert_eq!(calls.done(), [0, 4, 5, 6, 7, 8, 9]);
}

#[tokio::test]
async fn a_seek_waits_for_the_messages_before_it() {
    for mode in MODES {
        let calls = Calls::default();
        let route = mode(calls.route(|offset, ctx| async move { fail_if(offset == 0 && ctx.attempt() == 1) }));
        let harness = Harness::new(ruled(route, once_at(3, Verdict::Seek(8.into()))).0).await;
        harness.send_all(distinct(10)).await;
        harness.assert_committed(0, 0);
        harness.advance(BACKOFF).await;
        assert_eq!(calls.done(), [0, 1, 2, 8, 9]);
        harness.assert_committed(0, 10);
    }
}

#[tokio::test]
async fn a_seek_that_waits_for_a_message_does_not_keep_it_from_probing_an_outage() {
    let calls = Calls::default();
    let count = calls.clone();
    let route = calls.route(move |_, _| {
        std::future::ready(if count.len() <= 2 { Err(Failure::unavailable("it is down")) } else { Ok(()) })
    });
    let harness = Harness::new(ruled(route, once_at(1, Verdict::Seek(8.into()))).0).await;
    harness.send_all(distinct(10)).await;
    harness.advance(HOUR).await;
    assert_eq!(calls.done(), [0, 8, 9]);
}

#[tokio::test]
async fn a_handlers_pause_outlasts_a_hold_and_its_seek_replaces_a_filters() {
    let calls = Calls::default();
    let pausing = calls.route(|offset, ctx| async move { if offset == 0 { Ok(ctx.pause(HOUR)?) } else { Ok(()) } });
    let (route, asked) = ruled(pausing, once_at(1, Verdict::Hold(SECOND)));
    let harness = Harness::new(route).await;
    harness.send_all(distinct(3)).await;
    harness.advance(HOUR / 2).await;
    harness.assert_state(0, PartitionState::Paused);
    assert_eq!((calls.begun(), asked.all()), (vec![0], vec![0, 1]));

    let calls = Calls::default();
    let seeking = calls.route(|offset, ctx| async move { if offset == 0 { Ok(ctx.seek(7).await?) } else { Ok(()) } });
    let harness = Harness::new(ruled(seeking, once_at(1, Verdict::Seek(3.into()))).0).await;
    harness.send_all(distinct(9)).await;
    assert_eq!(calls.begun(), [0, 7, 8]);
}

#[tokio::test]
async fn an_operator_gets_past_a_held_message_with_a_skip_or_a_seek() {
    for mode in MODES {
        let calls = Calls::default();
        let holds = |offset| if offset == 1 || offset == 3 { Verdict::Hold(Duration::MAX) } else { Verdict::Pass };
        let harness = Harness::new(ruled(mode(calls.taking(|_| 0)), holds).0).await;
        harness.send_all(distinct(6)).await;
        harness.partition(0).skip(1).await.unwrap();
        harness.settle().await;
        harness.assert_committed(0, 3);
        harness.partition(0).seek(5).await.unwrap();
        harness.settle().await;
        assert_eq!(calls.done(), [0, 2, 5]);
    }
}

#[tokio::test]
async fn a_stop_or_a_revocation_does_not_wait_for_a_hold() {
    let holds: [fn(Route) -> Route; 3] = [
        |route| ruled(route, |offset| if offset < 2 { Verdict::Pass } else { Verdict::Hold(HOUR) }).0,
        |route| route.throttle(2, HOUR),
        |route| route.throttle_route(2, HOUR),
    ];
    for (mode, hold) in MODES.into_iter().flat_map(|mode| holds.map(|hold| (mode, hold))) {
        let harness = Harness::new(hold(mode(Calls::default().taking(|_| 0)))).await;
        harness.send_all(distinct(20)).await;
        let began = Instant::now();
        harness.revoke(0).await;
        assert!(harness.status(0).is_none());
        harness.assert_committed(0, 2);
        harness.reassign().await;
        harness.assert_state(0, PartitionState::Held);
        harness.stop().await.unwrap();
        assert!(began.elapsed() < millis(50) && harness.errors().is_empty(), "{:?}", harness.errors());
    }
}

#[tokio::test]
async fn a_retry_does_not_wait_for_a_later_messages_hold_even_if_it_is_fetched_again() {
    let calls = Calls::default();
    let route = calls.route(|_, ctx| async move { fail_if(ctx.attempt() == 1) }).manual_offsets();
    let harness = Harness::new(ruled(route, once_at(1, Verdict::Hold(HOUR))).0).await;
    harness.send_all(distinct(2)).await;
    harness.advance(2 * BACKOFF).await;
    assert_eq!((calls.begun(), calls.done()), (vec![0, 0], vec![0]));
    harness.assert_state(0, PartitionState::Held);
}

#[tokio::test]
async fn a_batch_does_not_wait_for_messages_that_are_only_unchecked() {
    let times = Times::default();
    let route = MODES[2](times.batches(at_once)).max_messages(10).min_messages(5).max_wait_time(HOUR);
    let harness = Harness::new(ruled(route, |offset| if offset < 8 { Verdict::Drop } else { Verdict::Pass }).0).await;
    harness.send_all(distinct(13)).await;
    assert_eq!(times.offsets(), [8, 9, 10, 11, 12]);
}

#[tokio::test]
async fn a_panic_in_a_filter_stops_the_app_and_commits_nothing_unhandled() {
    let route = ruled(Calls::default().taking(|_| 0), |_| std::panic::resume_unwind(Box::new("no verdict"))).0;
    let harness = Harness::new(route).await;
    harness.send_all(distinct(2)).await;
    assert!(matches!(harness.stop().await, Err(RunError::Fatal(why)) if why.to_string().contains("no verdict")));
    assert_eq!(harness.errors_of(ErrorKind::EXTENSION).len(), 1);
    harness.assert_committed(0, 0);
}

#[tokio::test]
async fn required_insights_hold_a_partition_until_it_has_some() {
    for mode in MODES {
        let calls = Calls::default();
        let route = mode(calls.route(|_, ctx| async move { fail_if(ctx.insights().is_none()) }));
        let harness = Harness::new(route.require_insights()).await;
        harness.send_all(distinct(3)).await;
        harness.advance(60 * SECOND).await;
        harness.assert_state(0, PartitionState::Held);
        harness.set_insights(0, |_| {}).await;
        harness.advance(millis(100)).await;
        assert_eq!((calls.len(), calls.done()), (3, vec![0, 1, 2]));
    }
}
