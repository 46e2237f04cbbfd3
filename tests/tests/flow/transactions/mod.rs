//! Transactional routes on real Kafka.

mod jobs;
mod kills;
mod resets;
mod sharing;
mod zombies;

use std::time::{Duration, Instant};

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, TIMEOUT};
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::{ClientConfig, Message as _, TopicPartitionList};

/// An input's partition and offset, which is what its output holds.
type Place = (i32, i64);

/// A topic for outputs. Each input partition writes to one of its two partitions.
#[derive(Clone)]
struct Outputs(String);

impl Outputs {
    fn new(fixture: &Fixture) -> Self {
        Self(fixture.another_topic("out", 2))
    }

    fn record(&self, message: &Message) -> Record {
        let place = format!("{} {}", message.partition(), message.offset());
        Record::to(&self.0).partition(message.partition().get() % 2).payload(place)
    }

    /// A transactional route that sends a record for each message.
    fn route(&self, fixture: &Fixture) -> Route {
        let copy = async |outputs: Self, batch: Batch, ctx: Context| {
            ctx.producer().send_all(batch.iter().map(|message| outputs.record(message))).await?;
            Ok(())
        };
        Route::batch_with(&fixture.topic, self.clone(), copy).transactional("test")
    }

    /// Ends both partitions with a value that is no place, and returns it.
    fn end(&self, fixture: &Fixture) -> String {
        let end = format!("end-{:x}", fastrand::u64(..));
        fixture.write(&self.0, [(0, "", &end), (1, "", &end)]);
        end
    }

    /// All that has been written, for a reader with this `isolation.level`.
    fn read(&self, fixture: &Fixture, isolation: &str) -> Vec<Place> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", fixture.kafka.brokers()).set("isolation.level", isolation);
        let reader: BaseConsumer =
            config.set("group.id", "reader").set("enable.auto.commit", "false").create().unwrap();
        let mut both = TopicPartitionList::new();
        (0..2).for_each(|number| both.add_partition_offset(&self.0, number, rdkafka::Offset::Beginning).unwrap());
        let (end, deadline, mut values) = (self.end(fixture), Instant::now() + TIMEOUT, Vec::new());
        reader.assign(&both).unwrap();
        let mut ends = 0;
        while ends < 2 {
            assert!(Instant::now() < deadline, "a transaction is still open");
            let Some(Ok(message)) = reader.poll(Duration::from_millis(100)) else { continue };
            let value = message.payload_view::<str>().unwrap().unwrap();
            ends += usize::from(value == end);
            values.extend(place(value));
        }
        values
    }

    #[track_caller]
    fn assert_once_each(&self, fixture: &Fixture, count: i64) {
        assert_once_each(&self.read(fixture, "read_committed"), fixture.partitions, count);
    }
}

fn place(text: &str) -> Option<Place> {
    let (partition, offset) = text.split_once(' ')?;
    Some((partition.parse().ok()?, offset.parse().ok()?))
}

/// Requires one output for each of every partition's `count` messages, in order.
#[track_caller]
fn assert_once_each(outputs: &[Place], partitions: i32, count: i64) {
    for partition in 0..partitions {
        let offsets = outputs.iter().filter(|(which, _)| *which == partition).map(|(_, offset)| *offset);
        let stray = offsets.clone().zip(0..).find(|(found, due)| found != due);
        assert_eq!(stray, None, "partition {partition}: the output found, and the one that was due");
        assert_eq!(offsets.count() as i64, count, "outputs for partition {partition}");
    }
}

fn copies(outputs: &[Place], of: Place) -> usize {
    outputs.iter().filter(|output| **output == of).count()
}
