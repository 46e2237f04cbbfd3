//! Consumers that buffer under manual offsets, on virtual partitions: what they flush keeps each key's order.

use std::collections::BTreeMap;

use karafka_core::prelude::*;
use karafka_pro::Key;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Gate, Log, eventually, until};

use crate::support::{HOUR, Member, Protocol, millis, offsets, under_each_protocol};

#[derive(Clone, Debug)]
struct Flushed {
    partition: i32,
    offset: i64,
    key: Vec<u8>,
    lane: u16,
}

/// Flushes when it has three messages, so most calls leave some unmarked. A message's value may
/// tell it to do something else first.
#[derive(Clone, Default)]
struct Writer {
    held: Vec<Message>,
    flushed: Log<Flushed>,
    failed: Log<Position>,
    hurry: Gate,
}

impl Writer {
    fn route(&self, topic: &str, max_ahead: usize) -> Route {
        fn key(message: &Message) -> Result<Key<'_>, Failure> {
            if message.payload() == Some(b"keyless") { Err("no tenant".into()) } else { Ok(message.key().into()) }
        }
        let lanes = VirtualPartitions::by(key).max_partitions(3).reducer(|key, _| Ok(usize::from(key[0] - b'0')));
        let model = self.clone();
        let route = Route::blocking_consumer(topic, move |_| Ok(model.clone())).manual_offsets();
        route.tick_interval(HOUR).backoff(Backoff::fixed(millis(10))).virtual_partitions(lanes.max_ahead(max_ahead))
    }

    fn flush(&mut self, ctx: &Context) -> Result<(), Failure> {
        let Some(last) = self.held.last().map(Message::position) else { return Ok(()) };
        for message in self.held.drain(..) {
            let (partition, offset, lane) = (message.partition().get(), message.offset().get(), ctx.lane().id().get());
            self.flushed.push(Flushed { partition, offset, key: message.key().unwrap().to_vec(), lane });
        }
        Ok(ctx.mark_as_consumed(last)?)
    }

    #[track_caller]
    fn assert_flushed_once_in_key_order(&self, partition: i32, count: i64) {
        let mut flushed = self.flushed.pick(|entry| (entry.partition == partition).then(|| entry.clone()));
        let mut last_of_key = BTreeMap::new();
        for entry in &flushed {
            let before = last_of_key.insert(entry.key.clone(), entry.offset);
            assert!(before < Some(entry.offset), "{entry:?} was flushed after offset {before:?}");
        }
        flushed.sort_by_key(|entry| entry.offset);
        assert_eq!(Vec::from_iter(flushed.iter().map(|entry| entry.offset)), offsets(0..count));
    }
}

impl BlockingConsumer for Writer {
    fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        for message in batch {
            match message.payload().unwrap_or_default() {
                b"fails" if !self.failed.all().contains(&message.position()) => {
                    self.failed.push(message.position());
                    return Err(Failure::from("the disk is full").at(message));
                }
                b"collapses" => ctx.collapse_until(message.offset().get() + 4),
                b"dawdles" if !self.hurry.is_open() => std::thread::sleep(millis(20)),
                _ => {}
            }
            self.held.push(message.clone());
            if self.held.len() == 3 {
                self.flush(ctx)?;
            }
        }
        Ok(())
    }

    fn revoked(&mut self, _: Revocation, ctx: &Context) -> Result<(), Failure> {
        self.flush(ctx)
    }

    fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.flush(ctx)
    }
}

async fn flushes_keep_key_order_around(trouble: &'static str) {
    for seed in 0..30 {
        let (writer, mut random) = (Writer::default(), fastrand::Rng::with_seed(seed));
        let harness = Harness::new(writer.route("orders", 1000)).await;
        let mut count = 0;
        while count < 100 {
            let burst = random.i64(1..8);
            let records = (count..count + burst).map(|offset| {
                let value = if [10, 23, 40].contains(&offset) { trouble } else { "" };
                Record::to("orders").key(random.u8(..3).to_string()).payload(value)
            });
            harness.send_all(records).await;
            harness.advance(millis(20)).await;
            count += burst;
        }
        harness.stop().await.unwrap();
        harness.assert_committed(0, count);
        writer.assert_flushed_once_in_key_order(0, count);
        let strays =
            writer.flushed.pick(|entry| (u16::from(entry.key[0] - b'0') != entry.lane).then_some(entry.offset));
        assert!(strays.iter().all(|offset| *offset < 70), "seed {seed}: the lanes did not spread again: {strays:?}");
    }
}

#[tokio::test]
async fn flushes_keep_key_order_around_a_failure() {
    flushes_keep_key_order_around("fails").await;
}

#[tokio::test]
async fn flushes_keep_key_order_around_a_requested_collapse() {
    flushes_keep_key_order_around("collapses").await;
}

#[tokio::test]
async fn flushes_keep_key_order_around_a_message_whose_key_is_unknown() {
    let writer = Writer::default();
    let harness = Harness::new(writer.route("orders", 1000)).await;
    // Each burst is split as one, so its other messages share the lane of the one without a key.
    for burst in ["1", "1 0:keyless 1 1 1", "1 1 1 1"] {
        let record = |word: &str| Record::to("orders").key(&word[..1]).payload(word.get(2..).unwrap_or_default());
        harness.send_all(burst.split(' ').map(record)).await;
    }
    harness.stop().await.unwrap();
    writer.assert_flushed_once_in_key_order(0, 10);
}

async fn blocking_lanes_flush_each_message_once_and_in_key_order_across_handovers(protocol: Protocol) {
    let (fixture, writer) = (Fixture::new(2), Writer::default());
    // Lane 2 falls behind, so each handover finds holes as well as buffers.
    let message = |partition, n: i32| (partition, (n % 3).to_string(), if n % 3 == 2 { "dawdles" } else { "" });
    fixture.write(&fixture.topic, (0..2).flat_map(|partition| (0..3001).map(move |n| message(partition, n))));
    let route = writer.route(&fixture.topic, 30).max_messages(4);
    let flushed = |partition| writer.flushed.pick(|entry| (entry.partition == partition).then_some(())).len();
    let resident = Member::start(protocol.app(&fixture), route.clone()).await;
    for _ in 0..2 {
        resident.owns(2).await;
        let guest = Member::start(protocol.app(&fixture), route.clone()).await;
        let taken = guest.owns(1).await[0];
        let before = flushed(taken);
        until("the guest to flush", || flushed(taken) >= (before + 30).min(2990)).await;
        guest.stop().await;
    }
    writer.hurry.open();
    let all_handled = async || {
        let partitions = resident.handle.status().await.partitions;
        let handled = partitions.iter().filter(|it| it.fetched_until == Some(3001.into()) && it.unfinished == 0);
        (handled.count() == 2).then_some(())
    };
    eventually("every message to be handled", all_handled).await;
    resident.stop().await;

    (0..2).for_each(|partition| writer.assert_flushed_once_in_key_order(partition, 3001));
    assert_eq!([0, 1].map(|partition| fixture.committed(partition)), [Some(3001); 2]);
}
under_each_protocol!(blocking_lanes_flush_each_message_once_and_in_key_order_across_handovers);
