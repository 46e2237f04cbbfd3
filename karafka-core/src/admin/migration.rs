//! Comparing declared topics with the cluster, and making it match them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::{Admin, AdminError, ConfigChange, TopicConfig, TopicInfo, TopicSpec};
use crate::model::error::ErrorCode;
use crate::model::message::Topic;

/// For a count that is in range, this error means that the topic already has at least that many partitions.
const INVALID_PARTITIONS: ErrorCode = ErrorCode::new(37);

/// What it takes to make the cluster match some declared topics. Nothing is ever deleted, and a
/// config that isn't declared is left as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[must_use = "nothing changes until it is passed to Admin::migrate"]
pub struct TopicPlan {
    changes: Vec<TopicChange>,
    problems: Vec<TopicProblem>,
}

/// A step of a [`TopicPlan`]. It prints without the topic's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "action", rename_all = "snake_case")]
#[non_exhaustive]
pub enum TopicChange {
    /// The topic doesn't exist.
    Create(TopicSpec),
    /// The topic has too few partitions.
    #[non_exhaustive]
    AddPartitions {
        /// The topic.
        topic: Topic,
        /// How many it has.
        from: u32,
        /// How many are declared.
        to: u32,
    },
    /// One of its configs has another value.
    #[non_exhaustive]
    SetConfig {
        /// The topic.
        topic: Topic,
        /// The config's name.
        name: String,
        /// Its value now.
        from: Option<String>,
        /// The declared one.
        to: String,
    },
}

/// A difference that a migration can't fix. It prints without the topic's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "problem", rename_all = "snake_case")]
#[non_exhaustive]
pub enum TopicProblem {
    /// The topic has more partitions than are declared, and Kafka removes none.
    #[non_exhaustive]
    TooManyPartitions {
        /// The topic.
        topic: Topic,
        /// How many it has.
        actual: u32,
        /// How many are declared.
        declared: u32,
    },
    /// The topic has another replication factor, which only a reassignment changes.
    #[non_exhaustive]
    OtherReplication {
        /// The topic.
        topic: Topic,
        /// The factor that it has.
        actual: u16,
        /// The declared one.
        declared: u16,
    },
    /// A route consumes the topic or sends dead letters to it, but it neither exists nor is declared.
    #[non_exhaustive]
    Missing {
        /// The topic.
        topic: Topic,
    },
}

impl TopicPlan {
    /// What [`Admin::migrate`] does, in order.
    pub fn changes(&self) -> &[TopicChange] {
        &self.changes
    }

    /// The differences that a migration can't fix.
    pub fn problems(&self) -> &[TopicProblem] {
        &self.problems
    }

    /// Whether the cluster is as declared.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.problems.is_empty()
    }

    fn compare(&mut self, spec: &TopicSpec, info: &TopicInfo, configs: &BTreeMap<String, TopicConfig>) {
        let topic = || spec.name.clone();
        let (actual, declared) = (u32::try_from(info.partitions.len()).unwrap_or(u32::MAX), spec.partitions);
        if actual < declared {
            self.changes.push(TopicChange::AddPartitions { topic: topic(), from: actual, to: declared });
        } else if actual > declared {
            self.problems.push(TopicProblem::TooManyPartitions { topic: topic(), actual, declared });
        }
        let mut factors = info.partitions.iter().map(|info| u16::try_from(info.replicas.len()).unwrap_or(u16::MAX));
        if let Some(declared) = spec.replication
            && let Some(actual) = factors.find(|actual| *actual != declared)
        {
            self.problems.push(TopicProblem::OtherReplication { topic: topic(), actual, declared });
        }
        for (name, to) in &spec.configs {
            let now = configs.get(name);
            if !now.is_some_and(|config| config.has_value(to)) {
                let (name, from, to) = (name.clone(), now.and_then(|config| config.value.clone()), to.clone());
                self.changes.push(TopicChange::SetConfig { topic: topic(), name, from, to });
            }
        }
    }
}

impl TopicChange {
    /// The topic that it changes.
    pub fn topic(&self) -> &Topic {
        match self {
            Self::Create(spec) => &spec.name,
            Self::AddPartitions { topic, .. } | Self::SetConfig { topic, .. } => topic,
        }
    }

    /// The irreversible effect that this change may have, if any.
    pub fn warning(&self) -> Option<&'static str> {
        match self {
            Self::AddPartitions { .. } => {
                Some("keys move to other partitions, so a key's new messages may be handled before its old ones")
            }
            Self::SetConfig { name, .. } if name.starts_with("retention.") || name == "cleanup.policy" => {
                Some("messages that the new value does not keep are deleted")
            }
            _ => None,
        }
    }
}

impl TopicProblem {
    /// The topic that has it.
    pub fn topic(&self) -> &Topic {
        let (Self::TooManyPartitions { topic, .. } | Self::OtherReplication { topic, .. } | Self::Missing { topic }) =
            self;
        topic
    }
}

impl fmt::Display for TopicChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create(spec) => write!(f, "create with {}", spec.summary()),
            Self::AddPartitions { from, to, .. } => write!(f, "grow from {from} to {to} partitions"),
            Self::SetConfig { name, from: Some(from), to, .. } => write!(f, "change {name} from {from} to {to}"),
            Self::SetConfig { name, from: None, to, .. } => write!(f, "set {name} to {to}"),
        }
    }
}

impl fmt::Display for TopicProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooManyPartitions { actual, declared, .. } => {
                write!(f, "it has {actual} partitions, not {declared}, and Kafka cannot remove any")
            }
            Self::OtherReplication { actual, declared, .. } => {
                write!(f, "its replication factor is {actual}, not {declared}, which only a reassignment can change")
            }
            Self::Missing { .. } => f.write_str("a route uses it, and it neither exists nor is declared"),
        }
    }
}

impl Admin {
    /// Compares these topics with the cluster, and changes nothing. [`App::plan_topics`](crate::App::plan_topics) does
    /// the same for an app's declared topics.
    ///
    /// # Errors
    /// If a topic is invalid or comes twice, or the cluster refuses or doesn't answer.
    pub async fn plan_topics(&self, declared: &[TopicSpec]) -> Result<TopicPlan, AdminError> {
        self.plan_topics_with(declared, BTreeSet::new()).await
    }

    /// `needed` are topics that must exist or be declared.
    pub(crate) async fn plan_topics_with(
        &self,
        declared: &[TopicSpec],
        mut needed: BTreeSet<Topic>,
    ) -> Result<TopicPlan, AdminError> {
        if let Some(flaw) = TopicSpec::check(declared).first() {
            return Err(AdminError::Invalid(flaw.to_string()));
        }
        let call = self.call("compare the topics with the cluster", "Describe and DescribeConfigs");
        needed.extend(declared.iter().map(|spec| spec.name.clone()));
        let (found, mut plan) = (call.describe(&needed).await?, TopicPlan::default());
        for spec in declared {
            needed.remove(&spec.name);
            match found.get(&spec.name) {
                None => plan.changes.push(TopicChange::Create(spec.clone())),
                // Reading configs takes an ACL of its own.
                Some(info) if spec.configs.is_empty() => plan.compare(spec, info, &BTreeMap::new()),
                Some(info) => plan.compare(spec, info, &call.configs(&spec.name).await?),
            }
        }
        let missing = needed.into_iter().filter(|topic| !found.contains_key(topic));
        plan.problems.extend(missing.map(|topic| TopicProblem::Missing { topic }));
        Ok(plan)
    }

    /// Applies a plan's [changes](TopicPlan::changes), each within the timeout. A change that has been applied since
    /// the plan was made counts as done, so this is safe to repeat, and to run from several processes at once.
    ///
    /// # Errors
    /// The first change that fails. Those before it stay.
    pub async fn migrate(&self, plan: &TopicPlan) -> Result<(), AdminError> {
        let is_config = |change: &TopicChange| matches!(change, TopicChange::SetConfig { .. });
        // A topic's configs go together, since some are valid only with others.
        let together =
            |one: &TopicChange, next: &TopicChange| one.topic() == next.topic() && is_config(one) && is_config(next);
        for step in plan.changes.chunk_by(together).collect::<Vec<_>>() {
            match &step[0] {
                TopicChange::Create(spec) => match self.create_topic(spec).await {
                    Err(AdminError::TopicExists(_)) => {}
                    other => other?,
                },
                TopicChange::AddPartitions { topic, to, .. } => match self.grow_topic(topic, *to).await {
                    Err(AdminError::Kafka(error)) if error.code() == INVALID_PARTITIONS => {}
                    other => other?,
                },
                TopicChange::SetConfig { topic, .. } => self.alter_topic_configs(topic, &config_changes(step)).await?,
            }
        }
        Ok(())
    }
}

fn config_changes(changes: &[TopicChange]) -> Vec<ConfigChange> {
    let config = |change: &TopicChange| match change {
        TopicChange::SetConfig { name, to, .. } => Some(ConfigChange::set(name, to)),
        _ => None,
    };
    changes.iter().filter_map(config).collect()
}
