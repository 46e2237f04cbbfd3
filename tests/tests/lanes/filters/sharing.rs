//! How a route's throttle divides its rate among partitions.

use super::*;

/// A route with 100 messages a second, and so many waiting in each of its first partitions.
async fn busy(route: Route, partitions: u16, backlogs: i32) -> Harness {
    let harness = with_partitions(app(route.throttle_route(100, SECOND)), partitions).await;
    harness.send_all(backlog(0..backlogs, 3000)).await;
    harness
}

/// Within 2% of the count of 30 periods, and none has too many.
#[track_caller]
fn assert_full_rate(times: &Times, case: impl std::fmt::Debug) {
    let all = times.all().len();
    assert!(all >= 2940 && busiest(times.all(), SECOND) == 100, "{all} with {case:?}");
}

#[tokio::test]
async fn a_routes_partitions_share_its_throttle_evenly() {
    for (count, partitions, batches) in [(100, 4, false), (100, 4, true), (1, 5, false), (3, 10, true)] {
        let times = Times::default();
        let route = if batches { times.batches(at_once) } else { times.each(TOPIC, at_once) };
        let harness = with_partitions(app(route.throttle_route(count, SECOND)), partitions).await;
        harness.send_all(backlog(0..partitions.into(), 20 * count)).await;
        harness.advance(30 * SECOND).await;
        let shares = Vec::from_iter((0..partitions.into()).map(|partition| times.of(partition).len()));
        // The first period's messages go to whoever is first.
        let (all, even) = (times.all().len(), 29 * count / usize::from(partitions));
        assert!(all >= 29 * count && shares.iter().all(|share| *share >= even * 9 / 10), "{shares:?}");
        assert_eq!(busiest(times.all(), SECOND), count);
    }
}

#[tokio::test]
async fn what_one_partition_cannot_use_goes_to_the_others_and_it_hardly_waits() {
    let (times, mut sent) = (Times::default(), Vec::new());
    let harness = busy(times.each(TOPIC, at_once), 10, 1).await;
    for _ in 0..145 {
        sent.push(Instant::now());
        harness.send_all(backlog(1..2, 1)).await;
        harness.advance(millis(196)).await;
    }
    harness.advance(SECOND).await;
    // The first period is used up at once.
    let longest = std::iter::zip(&sent, times.of(1)).skip(10).map(|(sent, handled)| handled - *sent).max().unwrap();
    assert!(times.of(1).len() == 145 && longest <= millis(200), "{} after {longest:?}", times.of(1).len());
    assert_full_rate(&times, "a trickle");
}

#[tokio::test]
async fn a_partition_with_slow_batches_gets_its_share_and_no_room_is_wasted() {
    let takes: [fn(i32) -> Duration; 4] = [
        |partition| millis(1000 * u64::from(partition == 1)),
        |partition| millis(700 * u64::from(partition == 0)),
        |partition| millis([300, 450, 900][partition as usize]),
        |_| SECOND,
    ];
    for (case, (takes, backlogs)) in takes.into_iter().flat_map(|takes| [(takes, 2), (takes, 3)]).enumerate() {
        let times = Times::default();
        busy(times.batches(takes), 4, backlogs).await.advance(30 * SECOND).await;
        assert_full_rate(&times, case);
        let shares = Vec::from_iter((0..backlogs).map(|partition| times.of(partition).len()));
        // The first period's messages go to whoever is first.
        assert!(shares.iter().all(|share| *share >= 2900 / shares.len() * 95 / 100), "{shares:?} in case {case}");
    }
}

#[tokio::test]
async fn handlers_that_take_few_messages_at_once_or_longer_than_a_period_waste_none_either() {
    let routes: [fn(&Times) -> Route; 5] = [
        |times| times.batches(|partition| millis(1500 * u64::from(partition == 1))),
        |times| times.batches(|_| millis(2300)),
        |times| times.batches(|_| millis(150)).max_messages(10),
        |times| times.each(TOPIC, |_| millis(5)),
        |times| times.each(TOPIC, |_| millis(30)),
    ];
    for (case, route) in routes.into_iter().enumerate() {
        let times = Times::default();
        busy(route(&times), 4, 4).await.advance(30 * SECOND).await;
        assert_full_rate(&times, case);
        assert!((0..4).all(|partition| times.of(partition).len() >= 350), "case {case}");
    }
}

#[tokio::test]
async fn a_quick_partition_does_not_crowd_out_those_whose_single_messages_are_slow() {
    let times = Times::default();
    let route = Route::each_with(TOPIC, times.clone(), async |times: Times, message: Message, _| {
        times.note(std::slice::from_ref(&message));
        spend(millis([0, 30, 200][message.partition().get() as usize])).await;
        Ok(())
    });
    busy(route, 3, 3).await.advance(30 * SECOND).await;
    assert_full_rate(&times, "three speeds");
    // Without a throttle they would get through 1000 and 150.
    assert!(times.of(1).len() >= 700 && times.of(2).len() >= 135, "{}, {}", times.of(1).len(), times.of(2).len());
}

#[tokio::test]
async fn the_turn_of_a_partition_that_is_paused_or_gone_passes_to_the_others() {
    let times = Times::default();
    let harness = busy(times.batches(at_once), 3, 3).await;
    harness.advance(millis(5500)).await;
    harness.partition(1).pause().await.unwrap();
    harness.revoke(2).await;
    harness.advance(millis(24_500)).await;
    assert_full_rate(&times, "one partition left");
}

#[tokio::test]
async fn partitions_that_gave_their_memory_back_still_get_their_turns() {
    let times = Times::default();
    let app = app(times.each(TOPIC, at_once).throttle_route(2, 10 * SECOND)).memory_budget(16 << 10);
    let harness = with_partitions(app, 20).await;
    harness.send_all(backlog(0..20, 10).map(|record| record.payload([0; 2000]))).await;
    harness.advance(595 * SECOND).await;
    let shares = Vec::from_iter((0..20).map(|partition| times.of(partition).len()));
    assert!(times.all().len() >= 118 && shares.iter().all(|share| *share >= 5), "{shares:?}");
}
