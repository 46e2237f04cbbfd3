//! Transactions that have many jobs, of many partitions.

use karafka_core::ErrorKind;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Gate, TIMEOUT};

use super::Outputs;
use crate::support::{Member, commit_reaches, millis};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn hundreds_of_jobs_take_a_few_transactions() {
    let fixture = Fixture::new(8);
    let outputs = Outputs::new(&fixture);
    fixture.fill_all(200);
    let settings = Transactions::new("test").commit_interval(millis(5000));
    let member = Member::start(fixture.app(), outputs.route(&fixture).max_messages(2).transactional(settings)).await;
    fixture.caught_up().await;
    member.stop().await;
    // Each transaction leaves a marker. Half of the 800 jobs write to this partition.
    let markers = fixture.kafka.end_offset(&outputs.0, 0).unwrap() - 800;
    assert!((0..100).contains(&markers), "{markers} transactions");
    outputs.assert_once_each(&fixture, 200);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_record_that_the_broker_refuses_costs_no_other_partitions_message_an_attempt() {
    let fixture = Fixture::new(8);
    let (outputs, letters) = (Outputs::new(&fixture), fixture.another_topic("dlq", 1));
    let compacted = format!("{}.compacted", fixture.topic);
    fixture.kafka.create_topic_with(&compacted, 1, &[("cleanup.policy", "compact")]).unwrap();
    fixture.fill_all(100);
    let handler = async |(outputs, compacted): (Outputs, String), message: Message, ctx: Context| {
        let is_unfit = message.partition() == 3 && message.offset() == 50;
        let state = if is_unfit { Record::to(&compacted) } else { Record::to(&compacted).key("state") };
        ctx.producer().send_all([outputs.record(&message), state]).await.map_err(Failure::permanent)?;
        Ok(())
    };
    let route = Route::each_with(&fixture.topic, (outputs.clone(), compacted), handler).max_messages(5);
    let route = route.transactional("test").dead_letter_queue(DeadLetterQueue::new(letters));
    let member = Member::start(fixture.app(), route).await;
    fixture.caught_up().await;
    let errors = member.stop().await.errors(ErrorKind::HANDLER);
    let blamed =
        errors.iter().map(|error| (error.partition().unwrap().partition().get(), error.offset().unwrap().get()));
    assert_eq!(Vec::from_iter(blamed), [(3, 50)], "{errors:?}");
    let mut read = outputs.read(&fixture, "read_committed");
    read.sort_by_key(|(partition, _)| *partition);
    let all = (0..8).flat_map(|partition| (0..100).map(move |offset| (partition, offset)));
    assert_eq!(read, Vec::from_iter(all.filter(|place| *place != (3, 50))));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn other_partitions_commit_and_are_read_while_one_hangs_in_the_transaction_that_they_shared() {
    let (fixture, gate) = (Fixture::new(4), Gate::default());
    let outputs = Outputs::new(&fixture);
    fixture.fill_all(100);
    let handler = async |(outputs, gate): (Outputs, Gate), message: Message, ctx: Context| {
        ctx.producer().send(outputs.record(&message)).await?;
        if message.partition() == 0 && message.offset() == 10 {
            gate.pass().await;
        }
        Ok(())
    };
    let route = Route::each_with(&fixture.topic, (outputs.clone(), gate.clone()), handler).max_messages(5);
    let member =
        Member::start(fixture.app(), route.transactional(Transactions::new("test").timeout(5 * TIMEOUT))).await;
    for partition in 1..4 {
        commit_reaches(&fixture, partition, 100).await;
    }
    assert_eq!(outputs.read(&fixture, "read_committed").iter().filter(|(partition, _)| *partition != 0).count(), 300);
    gate.open();
    fixture.caught_up().await;
    assert_eq!(member.stop().await.errors(ErrorKind::HANDLER).len(), 0);
    outputs.assert_once_each(&fixture, 100);
}
