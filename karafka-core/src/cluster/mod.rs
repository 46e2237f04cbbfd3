//! What administration reads from a cluster, and asks of it.

mod spec;

use serde::Serialize;

pub use spec::TopicSpec;

use crate::message::{BrokerId, Partition, Topic};

/// A topic as the cluster has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TopicInfo {
    /// Its name.
    pub name: Topic,
    /// Its partitions, in order.
    pub partitions: Vec<PartitionInfo>,
}

/// Where a partition is kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PartitionInfo {
    /// Its number.
    pub partition: Partition,
    /// The broker that serves it; `None` while it is offline.
    pub leader: Option<BrokerId>,
    /// The brokers that should have a copy.
    pub replicas: Vec<BrokerId>,
    /// Those whose copy is up to date.
    pub in_sync: Vec<BrokerId>,
}

/// What one of a topic's configs is now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TopicConfig {
    /// `None` if it has none, or the broker keeps it secret.
    pub value: Option<String>,
    /// Whether it is set on the topic, and not taken from the cluster's defaults.
    pub overridden: bool,
}

/// A change to one of a topic's configs.
///
/// ```no_run
/// use karafka_core::admin::{Admin, AdminError, ConfigChange};
///
/// async fn compact(admin: &Admin) -> Result<(), AdminError> {
///     let changes = [ConfigChange::set("cleanup.policy", "compact"), ConfigChange::unset("retention.ms")];
///     admin.alter_topic_configs("prices", &changes).await
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "pass it to Admin::alter_topic_configs"]
pub struct ConfigChange {
    pub(crate) name: String,
    pub(crate) value: Option<String>,
}

impl ConfigChange {
    /// Gives the topic a value of its own.
    pub fn set(name: impl Into<String>, value: impl ToString) -> Self {
        Self { name: name.into(), value: Some(value.to_string()) }
    }

    /// Goes back to the cluster's default.
    pub fn unset(name: impl Into<String>) -> Self {
        Self { name: name.into(), value: None }
    }
}

/// A consumer in a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Member {
    /// Its `client.id`.
    pub client_id: String,
    /// The address that it connects from.
    pub host: String,
}
