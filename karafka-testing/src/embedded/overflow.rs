//! Notices when the mock cluster throws messages away.
//!
//! The mock cluster has no setting or callback for its size cap, but its debug log gives a partition's range of offsets
//! after every append. Reading that works even while the broker is down or slow.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use rdkafka::message::DeliveryResult;
use rdkafka::producer::ProducerContext;

use crate::error::{BrokerError, Result};

/// How many messages each partition has lost.
#[derive(Clone, Default)]
pub(super) struct Overflow(Arc<Mutex<BTreeMap<(String, i32), i64>>>);

impl Overflow {
    pub(super) fn check(&self) -> Result<()> {
        match self.0.lock().first_key_value() {
            Some(((topic, partition), lost)) => Err(messages_lost(topic, *partition, *lost)),
            None => Ok(()),
        }
    }
}

impl ClientContext for Overflow {
    fn log(&self, _: RDKafkaLogLevel, _: &str, line: &str) {
        let Some((topic, partition, lost @ 1..)) = parse_append(line) else {
            return;
        };
        let earlier = self.0.lock().insert((topic.to_owned(), partition), lost);
        if earlier.is_none() {
            // A test that waits for the lost messages may never get as far as a check.
            let error = messages_lost(topic, partition, lost);
            let _ = writeln!(std::io::stderr(), "error: {error}");
        }
    }

    // The client that owns the cluster also connects to it, and would report each staged outage.
    fn error(&self, _: KafkaError, _: &str) {}
}

impl ProducerContext for Overflow {
    type DeliveryOpaque = ();

    fn delivery(&self, _: &DeliveryResult<'_>, (): ()) {}
}

fn messages_lost(topic: &str, partition: i32, lost: i64) -> BrokerError {
    BrokerError::MessagesLost { topic: topic.to_owned(), partition, lost }
}

/// The topic, the partition and its first offset, from a line such as
/// `Log append orders [3] 1 messages, 70 bytes at offset 9 (log now 4..10, original start 3)`.
fn parse_append(line: &str) -> Option<(&str, i32, i64)> {
    let (_, rest) = line.split_once("Log append ")?;
    let (topic, rest) = rest.split_once(" [")?;
    let (partition, rest) = rest.split_once(']')?;
    let (_, rest) = rest.split_once("(log now ")?;
    let (first, _) = rest.split_once("..")?;
    Some((topic, partition.parse().ok()?, first.parse().ok()?))
}
