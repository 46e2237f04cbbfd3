//! The desired state of a topic.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::error::InvalidSetting;
use crate::model::message::Topic;

/// librdkafka's limit.
const MAX_PARTITIONS: u32 = 100_000;

/// A topic to [create](crate::admin::Admin::create_topic), or to [declare](crate::AppBuilder::declare_topic).
///
/// ```
/// use karafka_core::admin::TopicSpec;
///
/// let orders = TopicSpec::new("orders", 12).replication(3).config("cleanup.policy", "compact");
/// assert_eq!((orders.partitions(), orders.replication_factor()), (12, Some(3)));
/// assert_eq!(orders.configs().collect::<Vec<_>>(), [("cleanup.policy", "compact")]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[must_use]
pub struct TopicSpec {
    #[serde(rename = "topic")]
    pub(crate) name: Topic,
    pub(crate) partitions: u32,
    pub(crate) replication: Option<u16>,
    pub(crate) configs: BTreeMap<String, String>,
}

impl TopicSpec {
    /// A topic with this many partitions, and otherwise the cluster's defaults.
    pub fn new(name: impl Into<Topic>, partitions: u32) -> Self {
        Self { name: name.into(), partitions, replication: None, configs: BTreeMap::new() }
    }

    /// Sets the replication factor. Default: the cluster's `default.replication.factor` for a new topic, and whatever
    /// an existing one has.
    pub fn replication(mut self, factor: u16) -> Self {
        self.replication = Some(factor);
        self
    }

    /// Sets one of Kafka's topic configs, such as `retention.ms` or `cleanup.policy`.
    pub fn config(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.configs.insert(name.into(), value.to_string());
        self
    }

    /// The topic's name.
    pub fn name(&self) -> &Topic {
        &self.name
    }

    /// How many partitions it should have.
    pub fn partitions(&self) -> u32 {
        self.partitions
    }

    /// The replication factor, if it was [set](Self::replication).
    pub fn replication_factor(&self) -> Option<u16> {
        self.replication
    }

    /// The configs that were [set](Self::config), as names and values, in the order of the names.
    pub fn configs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.configs.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Validates each topic, and checks that none is declared twice.
    pub(crate) fn check(specs: &[Self]) -> Vec<InvalidSetting> {
        let mut invalid = Vec::new();
        for (index, spec) in specs.iter().enumerate() {
            let unusable = |(name, value): (&String, &String)| {
                name.trim().is_empty() || name.contains(char::is_control) || value.contains('\0')
            };
            let reasons = [
                (!(1..=MAX_PARTITIONS).contains(&spec.partitions), "must have from 1 to 100,000 partitions"),
                (spec.replication == Some(0), "its replication factor must be at least 1"),
                (spec.configs.iter().any(unusable), "a config has no name, or a control character"),
                (specs[..index].iter().any(|other| other.name == spec.name), "is declared twice"),
            ];
            let reasons = reasons.into_iter().filter(|(wrong, _)| *wrong).map(|(_, reason)| reason.to_owned());
            let setting = format!("topic {:.80}", spec.name.escape_debug().to_string());
            invalid.extend(spec.name.flaw().into_iter().chain(reasons).map(|why| InvalidSetting::new(&setting, why)));
        }
        invalid
    }

    /// The partitions, replication and configs as one line.
    pub(crate) fn summary(&self) -> String {
        let mut parts = vec![format!("partitions {}", self.partitions)];
        parts.extend(self.replication.map(|factor| format!("replication {factor}")));
        parts.extend(self.configs.iter().map(|(name, value)| format!("{name}={value}")));
        parts.join(", ")
    }
}
