//! What a consumer client is made from.

use std::sync::Arc;
use std::time::Duration;

use crate::kafka::oauth::TokenSource;
use crate::kafka::properties::Properties;
use crate::model::subscription::SubscriptionGroup;

pub(crate) struct ClientSettings {
    pub(crate) group: Arc<SubscriptionGroup>,
    pub(crate) properties: Properties,
    pub(crate) traits: ClientTraits,
    pub(crate) tokens: Option<TokenSource>,
}

/// How a consumer group rebalances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::exhaustive_enums, reason = "not API")]
pub enum GroupProtocol {
    /// Classic: every member gives up all its partitions, and then gets a new assignment.
    Eager,
    /// Classic: only the partitions that move are given up.
    Cooperative,
    /// KIP-848: the coordinator assigns, and each partition moves as soon as it is free.
    Consumer,
}

/// What follows from a consumer's properties, with librdkafka's defaults and aliases applied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClientTraits {
    pub(crate) protocol: GroupProtocol,
    pub(crate) static_member: bool,
    pub(crate) read_committed: bool,
    pub(crate) max_poll_interval: Duration,
    /// A classic group's. The brokers set that of a KIP-848 group.
    pub(crate) session_timeout: Duration,
    /// How long the group may have been waiting for a member when that hears of a rebalance.
    pub(crate) rebalance_notice: Duration,
    /// A partition is fetched while its queue holds fewer messages and bytes than these.
    pub(crate) queue_messages: usize,
    pub(crate) queue_bytes: usize,
    /// What one fetch may add to a partition's queue, before decompression.
    pub(crate) fetch_bytes: usize,
}

impl ClientTraits {
    /// If librdkafka refuses the properties, its defaults apply. The builders report that refusal.
    pub(crate) fn of(properties: &Properties) -> Self {
        let config = properties.to_config().unwrap_or_else(|_| crate::kafka::ffi::Config::new());
        let text = |name| config.get(name).unwrap_or_default();
        let number = |name| config.number::<usize>(name);
        let protocol = match text("group.protocol").as_str() {
            "consumer" => GroupProtocol::Consumer,
            _ if text("partition.assignment.strategy").contains("cooperative") => GroupProtocol::Cooperative,
            _ => GroupProtocol::Eager,
        };
        let heartbeat = if protocol == GroupProtocol::Consumer { 0 } else { number("heartbeat.interval.ms") };
        Self {
            protocol,
            static_member: !text("group.instance.id").is_empty(),
            read_committed: text("isolation.level") == "read_committed",
            max_poll_interval: Duration::from_millis(number("max.poll.interval.ms") as u64),
            session_timeout: Duration::from_millis(number("session.timeout.ms") as u64),
            rebalance_notice: Duration::from_millis(heartbeat as u64),
            queue_messages: number("queued.min.messages"),
            queue_bytes: number("queued.max.messages.kbytes").saturating_mul(1024),
            fetch_bytes: number("fetch.message.max.bytes"),
        }
    }
}
