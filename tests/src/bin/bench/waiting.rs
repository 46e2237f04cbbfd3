//! Fills a deferral topic in its documented format, as an earlier owner would have.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use karafka_testing::Kafka;
use karafka_tests::Writer;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use twox_hash::XxHash3_64;

use crate::trial::Trial;

/// Each message has 1 KB and a key of its own, and is due in about a day.
pub(crate) fn write(kafka: &Kafka, trial: &Trial, count: u64) -> Result<()> {
    let (topic, payload) = (trial.deferral_topic(), [b'x'; 1000]);
    kafka.create_topic_with(&topic, 1, &[("cleanup.policy", "compact")])?;
    let writer = Writer::new(&trial.brokers, &[("linger.ms", "50"), ("batch.size", "65536")]);
    let tomorrow = (SystemTime::UNIX_EPOCH.elapsed()? + Duration::from_secs(24 * 3600)).as_millis();
    for offset in 0..count {
        let (key, due) = (format!("waiting-{offset}"), (tomorrow + fastrand::u128(..3_600_000)).to_string());
        let check = [key.as_bytes(), &payload].into_iter().fold(0, XxHash3_64::oneshot_with_seed) as u32;
        let (source, hash, group) = (&trial.topic, XxHash3_64::oneshot(key.as_bytes()), &trial.group);
        let name = format!("karafka:deferred:1:{source}:0:{offset}:{hash:016x}:{check:08x}:00000001:{group}");
        let headers = [
            ("deferred_key", key.as_str()),
            ("deferred_timestamp", "-1"),
            ("deferred_payload", "value"),
            ("deferred_until", &due),
            ("deferred_attempts", "1"),
            ("deferred_uncounted", "0"),
        ]
        .into_iter()
        .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(value) }));
        writer.send(BaseRecord::to(&topic).key(name.as_bytes()).payload(&payload[..]).headers(headers));
    }
    writer.flush();
    Ok(())
}
