//! The topics that contenders read.

use std::time::Duration;

use anyhow::Result;
use karafka_testing::Kafka;
use karafka_tests::Writer;
use rdkafka::producer::BaseRecord;
use serde::{Deserialize, Serialize};

use crate::avro::Registry;
use crate::meter::monotonic;

/// The time between messages in the latency workload.
const PACE: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Values {
    /// This many random letters.
    Noise(usize),
    /// This many times one letter, compressed with lz4.
    Blank(usize),
    /// An [`Order`] of about 1 KB.
    JsonLz4,
    JsonZstd,
    /// The same order in Avro, with lz4.
    Avro,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Keys {
    None,
    /// This many, in turn.
    Even(u64),
    /// 10,000 at random, by Zipf's law with this exponent.
    Zipf(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Data {
    pub(crate) partitions: i32,
    /// How many of the partitions get no messages.
    pub(crate) empty: i32,
    pub(crate) messages: u64,
    pub(crate) values: Values,
    pub(crate) keys: Keys,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    id: i64,
    customer: String,
    note: String,
    items: Vec<Item>,
}

#[derive(Serialize, Deserialize)]
struct Item {
    sku: String,
    quantity: i32,
    cents: i64,
}

impl Data {
    fn name(&self) -> String {
        let name =
            format!("bench-{}-{}-{}-{:?}-{:?}", self.partitions, self.empty, self.messages, self.values, self.keys);
        name.replace(['(', ')'], "").to_lowercase()
    }

    /// Each message's key, the same on every call.
    pub(crate) fn keys(&self) -> impl Iterator<Item = Option<u64>> + use<> {
        let (keys, mut random) = (self.keys, fastrand::Rng::with_seed(2));
        let exponent = if let Keys::Zipf(exponent) = keys { exponent } else { 0.0 };
        let add = |sum: &mut f64, rank: i32| {
            *sum += f64::from(rank).powf(-exponent);
            Some(*sum)
        };
        let cumulative: Vec<_> = (1..=10_000).scan(0.0, add).collect();
        (0..self.messages).map(move |number| match keys {
            Keys::None => None,
            Keys::Even(count) => Some(number % count),
            Keys::Zipf(_) => {
                let drawn = random.f64() * cumulative[cumulative.len() - 1];
                Some(cumulative.partition_point(|sum| *sum < drawn) as u64)
            }
        })
    }

    fn value(&self, id: i64, noise: &str, random: &mut fastrand::Rng, registry: &Registry) -> Result<Vec<u8>> {
        let item = |random: &mut fastrand::Rng| Item {
            sku: format!("sku-{:06}", random.u32(..50_000)),
            quantity: random.u32(1..9).cast_signed(),
            cents: random.u64(..100_000).cast_signed(),
        };
        Ok(match self.values {
            Values::Noise(bytes) => noise[random.usize(..noise.len() - bytes)..][..bytes].into(),
            Values::Blank(bytes) => vec![b'x'; bytes],
            Values::JsonLz4 | Values::JsonZstd | Values::Avro => {
                let (customer, note) = (
                    format!("customer-{}", random.u32(..100_000)),
                    noise[random.usize(..noise.len() - 200)..][..200].into(),
                );
                let order = Order { id, customer, note, items: (0..16).map(|_| item(random)).collect() };
                if self.values == Values::Avro { registry.encode(&order)? } else { serde_json::to_vec(&order)? }
            }
        })
    }

    /// Writes it, unless the cluster has it from an earlier run. Returns the topic.
    pub(crate) fn write(&self, kafka: &Kafka) -> Result<String> {
        let topic = self.name();
        if let Err(error) = kafka.create_topic(&topic, self.partitions) {
            kafka.end_offset(&topic, 0).map_err(|_| error)?;
            return Ok(topic);
        }
        eprintln!("writing {topic}");
        let codec = match self.values {
            Values::Noise(_) => "none",
            Values::Blank(_) | Values::JsonLz4 | Values::Avro => "lz4",
            Values::JsonZstd => "zstd",
        };
        let writer = Writer::new(
            &kafka.brokers(),
            &[("linger.ms", "50"), ("batch.size", "65536"), ("compression.codec", codec)],
        );
        let (mut random, registry) = (fastrand::Rng::with_seed(1), Registry::start()?);
        let noise: String = std::iter::repeat_with(|| random.alphanumeric()).take(1 << 20).collect();
        for ((number, key), partition) in (0..).zip(self.keys()).zip((self.empty..self.partitions).cycle()) {
            let (key, value) =
                (key.map(|key| format!("key-{key}")), self.value(number, &noise, &mut random, &registry)?);
            let mut record = BaseRecord::to(&topic).partition(partition).payload(&value[..]);
            record.key = key.as_ref().map(String::as_bytes);
            writer.send(record);
        }
        writer.flush();
        Ok(topic)
    }

    /// Writes at a fixed rate. Each value begins with the time that it was due, not the time that
    /// it was sent, so that a stall of the writer's counts too.
    pub(crate) fn write_paced(&self, brokers: &str, topic: &str) {
        let (writer, began) =
            (Writer::new(brokers, &[("linger.ms", "0"), ("socket.nagle.disable", "true")]), monotonic());
        for (number, partition) in (0..self.messages).zip((0..self.partitions).cycle()) {
            let (due, mut value) = (began + PACE.mul_f64(number as f64), [0; 100]);
            std::thread::sleep(due.saturating_sub(monotonic()));
            value[..16].copy_from_slice(&due.as_nanos().to_le_bytes());
            writer.send(BaseRecord::to(topic).partition(partition).payload(&value[..]));
        }
        writer.flush();
    }
}
