//! The values that admin requests take and return.

#[cfg(feature = "cli")]
mod access;
mod spec;

use serde::Serialize;

#[cfg(feature = "cli")]
pub(crate) use access::{GroupAccess, Operation, TopicAccess};
pub use spec::TopicSpec;

use crate::model::message::{BrokerId, Partition, Topic};

/// A topic as the cluster has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TopicInfo {
    /// Its name.
    pub name: Topic,
    /// Its partitions, in order.
    pub partitions: Vec<PartitionInfo>,
}

/// A partition's leader and replicas.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PartitionInfo {
    /// Its number.
    pub partition: Partition,
    /// The leader; `None` while the partition is offline.
    pub leader: Option<BrokerId>,
    /// The assigned replicas.
    pub replicas: Vec<BrokerId>,
    /// The in-sync replicas (ISR).
    pub in_sync: Vec<BrokerId>,
}

/// The current value of a topic config.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TopicConfig {
    /// `None` if it has none, or the config is sensitive.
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
    /// Overrides the config on the topic.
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
