//! `InitialOffset::Latest` passes over what was there when the group first read the topic, and nothing else.

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Log, Writer, until_eq};
use rdkafka::producer::BaseRecord;

use crate::support::*;

fn latest(topic: &str, handled: &Log<i32>) -> Route {
    let route = Route::each_with(topic, handled.clone(), async |handled: Log<i32>, message: Message, _| {
        handled.push(message.partition().get());
        Ok(())
    });
    route.initial_offset(InitialOffset::Latest)
}

/// Ten to each partition, stamped in 1970.
fn backfill(fixture: &Fixture) {
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    for partition in (0..fixture.partitions).cycle().take(10 * fixture.partitions as usize) {
        writer.send(BaseRecord::to(&fixture.topic).partition(partition).payload(&b"x"[..]).timestamp(1000));
    }
    writer.flush();
}

fn grow(fixture: &mut Fixture, partitions: i32) {
    fixture.kafka.add_partitions(&fixture.topic, partitions).unwrap();
    fixture.partitions = partitions;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn partitions_that_are_added_while_the_app_is_down_or_running_are_read_from_their_start() {
    let (mut fixture, handled) = (Fixture::new(1), Log::default());
    backfill(&fixture);
    consume_all(&fixture, latest(&fixture.topic, &handled)).await;
    assert_eq!(handled.len(), 0);

    grow(&mut fixture, 3);
    backfill(&fixture);
    let app = fixture.app().consumer_kafka("topic.metadata.refresh.interval.ms", 2000);
    let (running, _) = start(app, latest(&fixture.topic, &handled)).await;
    fixture.caught_up().await;
    assert_eq!(handled.len(), 30);

    grow(&mut fixture, 4);
    backfill(&fixture);
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!(handled.len(), 70);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_second_process_tells_an_old_partition_without_a_commit_from_an_added_one() {
    let (mut fixture, handled) = (Fixture::new(2), Log::default());
    backfill(&fixture);
    let (first, _) = start(fixture.app(), latest(&fixture.topic, &handled).assign([0])).await;
    until_eq("the first partition's commit", Some(10), || fixture.committed(0)).await;
    first.stop().await.unwrap();
    grow(&mut fixture, 3);
    fixture.fill(2, 5);
    // The commit of the first partition is written again before the others are looked at.
    let (first, _) = start(fixture.app(), latest(&fixture.topic, &handled).assign([0])).await;
    fixture.fill(0, 1);
    until_eq("the first partition's commit", Some(11), || fixture.committed(0)).await;
    consume_all(&fixture, latest(&fixture.topic, &handled).assign([1, 2])).await;
    first.stop().await.unwrap();
    assert_eq!(handled.all(), [0, 2, 2, 2, 2, 2]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn beside_another_programs_commits_a_partition_without_one_loses_nothing() {
    let (fixture, handled) = (Fixture::new(2), Log::default());
    backfill(&fixture);
    fixture.kafka.commit(&fixture.group, &fixture.topic, 0, 10, b"").unwrap();
    consume_all(&fixture, latest(&fixture.topic, &handled)).await;
    assert_eq!(handled.all(), [1; 10]);
}
