//! The part of librdkafka's statistics that describes a consumer.

mod prune;

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::model::message::{BrokerId, Offset, Topic, TopicPartition};

/// One report from one client, every `statistics_interval`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Statistics {
    client_name: String,
    received_bytes: u64,
    brokers_up: usize,
    requests: BTreeMap<String, u64>,
    partitions: Vec<PartitionStatistics>,
}

impl Statistics {
    /// A report that no client made, for tests.
    pub fn new(client_name: impl Into<String>, partitions: Vec<PartitionStatistics>) -> Self {
        let client_name = client_name.into();
        Self { client_name, received_bytes: 0, brokers_up: 0, requests: BTreeMap::new(), partitions }
    }

    /// librdkafka's name for the client.
    pub fn client_name(&self) -> &str {
        &self.client_name
    }

    /// All that the client has read from brokers, in bytes on the wire.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    /// How many connections to brokers are up.
    pub fn brokers_up(&self) -> usize {
        self.brokers_up
    }

    /// How many requests of a kind the client has sent to the brokers that it knows, by librdkafka's
    /// name for the kind, such as `Fetch`, `ListOffsets` or `OffsetCommit`.
    pub fn requests_sent(&self, kind: &str) -> u64 {
        self.requests.get(kind).copied().unwrap_or(0)
    }

    /// The assigned partitions, fetched or paused.
    pub fn partitions(&self) -> &[PartitionStatistics] {
        &self.partitions
    }

    /// The same, for a decorator to change.
    pub fn partitions_mut(&mut self) -> &mut [PartitionStatistics] {
        &mut self.partitions
    }

    pub(crate) fn retain(&mut self, keep: impl FnMut(&mut PartitionStatistics) -> bool) {
        self.partitions.retain_mut(keep);
    }

    pub(crate) fn parse(json: &str, read_committed: bool) -> Result<Self, serde_json::Error> {
        let pruned = prune::prune(json.as_bytes()).unwrap_or_default();
        let report: Report<'_> = serde_json::from_slice(&pruned).or_else(|_| serde_json::from_str(json))?;
        let known = |offset: i64| (offset >= 0).then_some(Offset::new(offset));
        let mut partitions = Vec::new();
        for (name, topic) in report.topics {
            let name = Topic::from(name);
            // Partition -1 is librdkafka's internal placeholder, and one that isn't "desired" is not assigned.
            for raw in topic.partitions.into_values().filter(|raw| raw.partition >= 0 && raw.desired) {
                partitions.push(PartitionStatistics {
                    partition: TopicPartition::new(&name, raw.partition),
                    leader: (raw.leader >= 0).then_some(BrokerId::new(raw.leader)),
                    start_offset: known(raw.lo_offset),
                    end_offset: known(raw.ls_offset).filter(|_| read_committed).or(known(raw.hi_offset)),
                    high_watermark: known(raw.hi_offset),
                    committed_offset: known(raw.committed_offset),
                    prefetched_messages: raw.fetchq_cnt.max(0).unsigned_abs(),
                    prefetched_bytes: raw.fetchq_size,
                    fetched_messages: raw.rxmsgs,
                    fetched_bytes: raw.rxbytes,
                });
            }
        }
        partitions.sort_by(|a, b| a.partition.cmp(&b.partition));
        let brokers_up = report.brokers.values().filter(|broker| broker.state == "UP").count();
        let mut requests = BTreeMap::new();
        for (kind, count) in report.brokers.values().flat_map(|broker| &broker.req).filter(|(_, count)| **count > 0) {
            *requests.entry((*kind).to_owned()).or_default() += count;
        }
        Ok(Self { client_name: report.name, received_bytes: report.rx_bytes, brokers_up, requests, partitions })
    }
}

/// One partition's statistics. An offset is `None` until the client has learnt it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PartitionStatistics {
    partition: TopicPartition,
    leader: Option<BrokerId>,
    start_offset: Option<Offset>,
    end_offset: Option<Offset>,
    high_watermark: Option<Offset>,
    committed_offset: Option<Offset>,
    prefetched_messages: u64,
    prefetched_bytes: u64,
    fetched_messages: u64,
    fetched_bytes: u64,
}

impl PartitionStatistics {
    /// Statistics with nothing known, for tests.
    pub fn new(partition: TopicPartition) -> Self {
        Self {
            partition,
            leader: None,
            start_offset: None,
            end_offset: None,
            high_watermark: None,
            committed_offset: None,
            prefetched_messages: 0,
            prefetched_bytes: 0,
            fetched_messages: 0,
            fetched_bytes: 0,
        }
    }

    /// The partition.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// The id of the broker that leads it.
    pub fn leader(&self) -> Option<BrokerId> {
        self.leader
    }

    /// The oldest offset in the log.
    pub fn start_offset(&self) -> Option<Offset> {
        self.start_offset
    }

    /// The end of what this client may read: under `read_committed`, the start of the oldest open transaction. It comes
    /// from fetch replies, so it is frozen while the partition is paused, unless a decorator updates it.
    pub fn end_offset(&self) -> Option<Offset> {
        self.end_offset
    }

    /// The end of the replicated log, open transactions included.
    pub fn high_watermark(&self) -> Option<Offset> {
        self.high_watermark
    }

    /// The group's committed offset.
    pub fn committed_offset(&self) -> Option<Offset> {
        self.committed_offset
    }

    /// The offsets from the commit to the end.
    pub fn lag(&self) -> Option<u64> {
        Some(self.end_offset?.since(self.committed_offset?))
    }

    /// Messages waiting in librdkafka's queue.
    pub fn prefetched_messages(&self) -> u64 {
        self.prefetched_messages
    }

    /// The bytes in their values.
    pub fn prefetched_bytes(&self) -> u64 {
        self.prefetched_bytes
    }

    /// All the messages that the client has fetched, repeats included.
    pub fn fetched_messages(&self) -> u64 {
        self.fetched_messages
    }

    /// The bytes in their keys and values.
    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes
    }

    /// Sets the end, and with it the lag. The high watermark is raised to it if it is lower.
    pub fn set_end_offset(&mut self, end: Offset) {
        self.end_offset = Some(end);
        self.high_watermark = self.high_watermark.max(Some(end));
    }

    /// Sets the committed offset, and with it the lag.
    pub fn set_committed_offset(&mut self, committed: Offset) {
        self.committed_offset = Some(committed);
    }
}

#[derive(Deserialize)]
struct Report<'a> {
    name: String,
    #[serde(default)]
    rx_bytes: u64,
    #[serde(default, borrow)]
    brokers: HashMap<&'a str, RawBroker<'a>>,
    #[serde(default, borrow)]
    topics: HashMap<&'a str, RawTopic<'a>>,
}

#[derive(Deserialize)]
struct RawBroker<'a> {
    state: &'a str,
    #[serde(default, borrow)]
    req: HashMap<&'a str, u64>,
}

#[derive(Deserialize)]
struct RawTopic<'a> {
    #[serde(borrow)]
    partitions: HashMap<&'a str, RawPartition>,
}

#[derive(Deserialize)]
struct RawPartition {
    partition: i32,
    desired: bool,
    leader: i32,
    lo_offset: i64,
    hi_offset: i64,
    ls_offset: i64,
    committed_offset: i64,
    fetchq_cnt: i64,
    fetchq_size: u64,
    rxmsgs: u64,
    rxbytes: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report() -> String {
        let partition = |number: i32, desired: bool, committed: i64| {
            format!(
                r#""{number}": {{"partition": {number}, "desired": {desired}, "leader": 1, "lo_offset": 0, "hi_offset": 50,
                "ls_offset": 40, "committed_offset": {committed}, "fetchq_cnt": 0, "fetchq_size": 0, "rxmsgs": 0, "rxbytes": 0}}"#
            )
        };
        let partitions =
            [partition(-1, true, 0), partition(0, true, 10), partition(1, false, 0), partition(2, true, -1001)];
        format!(
            r#"{{"name": "rdkafka#consumer-1", "topics": {{"unrouted": {{"partitions": {{{}}}}}}}}}"#,
            partitions.join(",")
        )
    }

    #[test]
    fn only_real_assigned_partitions_are_kept() {
        let statistics = Statistics::parse(&report(), true).unwrap();
        let seen: Vec<_> =
            statistics.partitions().iter().map(|figures| (figures.partition().to_string(), figures.lag())).collect();
        assert_eq!(seen, [("unrouted/0".into(), Some(30)), ("unrouted/2".into(), None)]);
    }

    #[test]
    fn requests_are_summed_over_the_brokers() {
        let json = r#"{"name": "c", "brokers": {"a": {"state": "UP", "req": {"Fetch": 2, "Metadata": 1}},
            "b": {"state": "DOWN", "req": {"Fetch": 3}}}}"#;
        let statistics = Statistics::parse(json, true).unwrap();
        assert_eq!(["Fetch", "Metadata", "Produce"].map(|kind| statistics.requests_sent(kind)), [5, 1, 0]);
    }

    #[test]
    fn the_lag_follows_the_isolation_level() {
        assert_eq!(Statistics::parse(&report(), false).unwrap().partitions()[0].lag(), Some(40));
    }
}
