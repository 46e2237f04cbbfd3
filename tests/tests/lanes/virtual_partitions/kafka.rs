//! Virtual partitions on real Kafka.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use karafka_core::prelude::*;
use karafka_core::{Client, CommandError, Event};
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Gate, Journal, Log, Writer, until};
use parking_lot::Mutex;
use rdkafka::producer::BaseRecord;

use crate::support::*;

const PARTITIONS: i32 = 4;
const KEYS: i64 = 23;
const WAVE: i64 = 100;

fn is_poison(offset: i64) -> bool {
    offset % 211 == 50
}

/// Keeps the members supplied, so that each rebalance finds them at work.
struct Feeder<'a> {
    fixture: &'a Fixture,
    writer: Writer,
    calls: &'a Calls,
    written: i64,
}

impl Feeder<'_> {
    async fn feed_until(&mut self, enough: impl Fn(i64) -> bool) {
        while !enough(self.written) {
            assert!(self.written < 100_000, "the group never settles");
            for offset in self.written..self.written + WAVE {
                let key = (offset % KEYS).to_string();
                for partition in 0..PARTITIONS {
                    self.writer.send(BaseRecord::to(&self.fixture.topic).partition(partition).key(key.as_bytes()));
                }
            }
            self.writer.flush();
            self.written += WAVE;
            let due = (self.written - 2 * WAVE) * i64::from(PARTITIONS);
            until("the members to keep up", || self.calls.len() as i64 >= due).await;
        }
    }
}

/// The partitions and offsets that a dead letter topic's messages came from.
fn sources(fixture: &Fixture, topic: &str) -> BTreeSet<(i32, i64)> {
    let client = Client::builder(topic).brokers(fixture.kafka.brokers()).topic(topic).build().unwrap();
    let (count, mut letters) = (fixture.kafka.end_offset(topic, 0).unwrap(), Vec::new());
    let deadline = std::time::Instant::now() + karafka_tests::TIMEOUT;
    while (letters.len() as i64) < count && std::time::Instant::now() < deadline {
        letters.extend(client.batch_poll(|| false).unwrap());
    }
    let number = |letter: &Message, name| letter.header(name).unwrap().text().unwrap().parse::<i64>().unwrap();
    letters.iter().map(|letter| (number(letter, "source_partition") as i32, number(letter, "source_offset"))).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn random_failures_and_rebalances_keep_key_order_and_dead_letter_only_poison() {
    let (fixture, calls) = (Fixture::new(PARTITIONS), Calls::default());
    let letters = fixture.another_topic("dlq", 1);
    let route = calls.route_for(&fixture.topic, |message, _| async move {
        tokio::time::sleep(millis(fastrand::u64(..3))).await;
        fail_if(is_poison(message.offset().get())).permanent()?;
        fail_if(fastrand::u32(..300) == 0)
    });
    let route = route.backoff(Backoff::fixed(millis(10))).dead_letter_queue(DeadLetterQueue::new(&letters));
    let route = route.max_messages(5).virtual_partitions(VirtualPartitions::by_key().max_partitions(4));
    // By partition: how many calls there had been at each assignment.
    let assignments = Arc::new(Mutex::new(HashMap::<i32, Vec<usize>>::new()));
    let member = async |journal: &Journal| {
        let (assignments, calls) = (Arc::clone(&assignments), calls.clone());
        let note = move |event: &Event<'_>| {
            let Event::Assigned { partitions, .. } = event else { return };
            for partition in *partitions {
                assignments.lock().entry(partition.partition().get()).or_default().push(calls.len());
            }
        };
        start(fixture.app().route(route.clone()).on_event(note).observer(journal.clone())).await
    };

    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    let mut feeder = Feeder { fixture: &fixture, writer, calls: &calls, written: 0 };
    let mut current = member(&Journal::default()).await;
    for round in 1..=2 {
        feeder.feed_until(|written| written >= round * 5 * WAVE).await;
        let journal = Journal::default();
        let next = member(&journal).await;
        feeder.feed_until(|_| !journal.assignment().is_empty()).await;
        std::mem::replace(&mut current, next).stop().await.unwrap();
        feeder.feed_until(|_| journal.assignment().len() == PARTITIONS as usize).await;
    }
    fixture.caught_up().await;
    current.stop().await.unwrap();

    let everything = (0..PARTITIONS).flat_map(|partition| (0..feeder.written).map(move |offset| (partition, offset)));
    let (poison, good): (BTreeSet<_>, BTreeSet<_>) = everything.partition(|(_, offset)| is_poison(*offset));
    assert_eq!(sources(&fixture, &letters), poison);

    let (mut finished, mut last_of_key, mut last_of_partition) = (BTreeSet::new(), HashMap::new(), HashMap::new());
    let mut spread_again = BTreeSet::new();
    for (index, call) in calls.all().into_iter().enumerate() {
        let assignment = assignments.lock()[&call.partition].partition_point(|calls| *calls <= index);
        let overtakes = call.offset >= KEYS && !finished.contains(&(call.partition, call.offset - KEYS));
        assert!(!overtakes, "{call:?} came before its key's earlier message");
        if let Some((then, before)) = last_of_key.insert((call.partition, call.key.clone()), (assignment, call.clone()))
        {
            assert!(before.ended.is_some_and(|ended| ended < call.began), "{before:?} overlaps {call:?}");
            let onwards = before.offset + i64::from(before.succeeded) <= call.offset;
            assert!(onwards || then < assignment, "only a new owner may go back: {before:?}, then {call:?}");
        }
        if call.succeeded || (call.collapsed && is_poison(call.offset)) {
            finished.insert((call.partition, call.offset));
        }
        let was_collapsed =
            last_of_partition.insert(call.partition, (assignment, call.collapsed)) == Some((assignment, true));
        spread_again.extend((was_collapsed && !call.collapsed).then_some(call.partition));
    }
    assert_eq!(finished, &good | &poison);
    assert_eq!(spread_again.len(), PARTITIONS as usize, "each partition collapsed and spread again");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_success_that_comes_after_another_lanes_seek_marks_nothing() {
    let fixture = Fixture::new(1);
    fixture.write(&fixture.topic, (0..1000).map(|offset| (0, if offset == 900 { "1" } else { "0" }, "")));
    let (calls, marks, journal) = (Calls::default(), Log::default(), Journal::default());
    let gates: [Gate; 3] = Default::default();
    let state = (gates.clone(), marks.clone());
    let route = calls.route_for(&fixture.topic, move |message, ctx| {
        let ([began, sought, replay], marks) = state.clone();
        async move {
            match message.offset().get() {
                _ if sought.is_open() => replay.pass().await,
                900 => {
                    began.open();
                    sought.pass().await;
                    marks.push(ctx.mark_as_consumed(&message));
                }
                899 => {
                    began.pass().await;
                    ctx.seek(0).await?;
                    sought.open();
                }
                _ => {}
            }
            Ok(())
        }
    });
    let running = start(fixture.app().route(route.virtual_partitions(by_digit(2))).observer(journal.clone())).await;
    until("both lanes to begin again", || {
        marks.len() == 1 && calls.running() == [0, 900] && calls.attempts(900).len() == 2
    })
    .await;
    assert!(matches!(marks.all()[..], [Err(CommandError::Superseded(_))]));
    until("the seek's commit", || fixture.committed(0) == Some(0)).await;
    assert_eq!(running.handle().status().await.partitions[0].done_until, Some(0.into()));

    gates[2].open();
    fixture.caught_up().await;
    running.stop().await.unwrap();
    assert_eq!(calls.done(), sorted((0..=900).chain(0..1000).collect()));
}
