//! Statistics, as a handler sees them.

use std::time::Duration;

use karafka_core::PartitionStatistics;
use karafka_core::prelude::*;
use karafka_tests::{Fixture, Log};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_handler_reads_its_own_partitions_figures() {
    let (fixture, seen) = (Fixture::new(2), Log::default());
    fixture.fill(0, 30);
    fixture.fill(1, 70);
    let log = seen.clone();
    let route = Route::each_blocking(&fixture.topic, move |message, ctx| {
        if message.offset() == 10 {
            let has_the_commit = |figures: &PartitionStatistics| {
                figures.committed_offset() == Some(Offset::new(10)) && figures.end_offset().is_some()
            };
            let arrived = || ctx.insights().is_some_and(|figures| has_the_commit(&figures));
            wait_until("figures with the commit", arrived);
            let figures = ctx.insights().unwrap();
            let own = figures.partition() == message.topic_partition() && figures.leader().is_some();
            log.push((message.partition().get(), own, figures.end_offset().map(Offset::get), figures.lag()));
        }
        Ok(())
    });
    let (running, _) = start(fixture.app().statistics_interval(Duration::from_millis(50)), route).await;
    fixture.caught_up().await;
    running.stop().await.unwrap();

    let mut seen = seen.all();
    seen.sort();
    assert_eq!(seen, [(0, true, Some(30), Some(20)), (1, true, Some(70), Some(60))]);
}
