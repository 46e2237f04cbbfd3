//! A replay goes by the route's retries and flood guard, and keeps to a rate.

use std::time::{Duration, Instant};

use karafka_core::prelude::*;
use karafka_tests::Log;

use super::{Office, dlq};
use crate::cli::Ran;

/// Replays with a handler that is given the offset and the number of calls before. Returns each call's offset and attempt.
async fn replay(
    office: &Office,
    options: &str,
    judge: fn(i64, usize) -> Result<(), Failure>,
) -> (Ran, Vec<(i64, u32)>) {
    let calls = Log::default();
    let route =
        Route::each_with(office.topic(), calls.clone(), move |calls: Log<_>, message: Message, ctx: Context| {
            let result = judge(message.offset().get(), calls.len());
            calls.push((message.offset().get(), ctx.attempt()));
            std::future::ready(result)
        });
    let queue = DeadLetterQueue::new(&office.queue).max_retries(2);
    let route = route.backoff(Backoff::fixed(Duration::from_millis(1))).dead_letter_queue(queue);
    (dlq(office.fixture.app().route(route), &format!("replay --yes {options}")).await, calls.all())
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_passing_failure_is_retried_unavailable_spends_nothing_and_a_bad_letter_gets_its_retries() {
    let office = Office::new();
    office.post(1..=4);
    let (ran, calls) = replay(&office, "", |offset, before| match (offset, before) {
        (1, 0) | (3, _) => Err("500".into()),
        (2, ..10) => Err(Failure::unavailable("503")),
        _ => Ok(()),
    })
    .await;
    ran.exits(1, &["Replayed 2 of 4", "it is tried again", "outage"]);
    assert_eq!(calls, [&[(1, 1), (1, 2)], &[(2, 1); 9][..], &[(3, 1), (3, 2), (3, 3)]].concat());
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn an_outage_requeues_no_more_than_the_guards_burst() {
    let office = Office::new();
    office.post(0..50);
    let (ran, _) =
        replay(&office, "--requeue-failed", |_, before| if before < 36 { Err("500".into()) } else { Ok(()) }).await;
    ran.exits(5, &["Replayed 41 of 50", "Requeued 9"]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn the_rate_spaces_the_calls() {
    let (office, times) = (Office::new(), Log::default());
    office.post(0..11);
    let route = Route::each_with(office.topic(), times.clone(), async |times: Log<_>, _: Message, _: Context| {
        times.push(Instant::now());
        Ok(())
    });
    office.dlq(&route, "replay --yes --rate 0").await.exits(2, &["--rate"]);
    office.dlq(&route, "replay --yes --rate 4").await.exits(0, &["Replayed 11 of 11"]);
    // Load can only delay a call, and the first by less than the margin.
    assert!(times.all()[10] - times.all()[0] >= Duration::from_millis(1500));
}
