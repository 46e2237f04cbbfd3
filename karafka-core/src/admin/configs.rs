//! Reading and changing a topic's configs.

use std::collections::BTreeMap;

use super::call::{Call, Resend};
use super::error::valid_topic;
use super::{Admin, AdminError, ConfigChange, TopicConfig};
use crate::model::message::Topic;

impl TopicConfig {
    /// Compares by meaning, because brokers normalise values: `0.5` for `.50`, `a,b` for `a, b`.
    pub(super) fn has_value(&self, wanted: &str) -> bool {
        let same = |(one, other): (&str, &str)| match (one.parse::<i64>(), other.parse::<i64>()) {
            (Ok(one), Ok(other)) => one == other,
            _ if matches!(one, "true" | "false") => one.eq_ignore_ascii_case(other),
            _ => one == other || one.parse::<f64>().is_ok_and(|one| other.parse() == Ok(one)),
        };
        self.value.as_ref().is_some_and(|value| {
            let (has, wanted) = (value.split(',').map(str::trim), wanted.split(',').map(str::trim));
            has.clone().count() == wanted.clone().count() && has.zip(wanted).all(same)
        })
    }
}

impl ConfigChange {
    fn shows_in(&self, configs: &BTreeMap<String, TopicConfig>) -> bool {
        let own = configs.get(&self.name).filter(|config| config.overridden);
        match &self.value {
            Some(value) => own.is_some_and(|config| config.has_value(value)),
            None => own.is_none(),
        }
    }
}

impl Admin {
    /// All of a topic's configs, by name.
    ///
    /// # Errors
    /// [`UnknownTopic`](AdminError::UnknownTopic).
    pub async fn topic_configs(&self, topic: impl Into<Topic>) -> Result<BTreeMap<String, TopicConfig>, AdminError> {
        let topic = valid_topic(topic)?;
        self.call(format!("read the configs of topic {topic}"), "DescribeConfigs").configs(&topic).await
    }

    /// Makes all these changes or none, and leaves the topic's other configs as they are.
    ///
    /// # Errors
    /// [`UnknownTopic`](AdminError::UnknownTopic), or the broker's reason to refuse a name or a value.
    pub async fn alter_topic_configs(
        &self,
        topic: impl Into<Topic>,
        changes: &[ConfigChange],
    ) -> Result<(), AdminError> {
        let topic = valid_topic(topic)?;
        let call = self.call(format!("change the configs of topic {topic}"), "AlterConfigs");
        let altered = call.send(Resend::IfUnanswered, |client| client.alter_topic_configs(&topic, changes)).await;
        altered.map_err(|error| error.map_unknown_topic(&topic))?;
        let shows = || async {
            let configs = call.configs(&topic).await?;
            Ok(changes.iter().all(|change| change.shows_in(&configs)))
        };
        call.await_propagation(shows).await;
        Ok(())
    }
}

impl Call<'_> {
    pub(super) async fn configs(&self, topic: &Topic) -> Result<BTreeMap<String, TopicConfig>, AdminError> {
        let configs = self.send(Resend::IfUnanswered, |client| client.topic_configs(topic)).await;
        configs.map_err(|error| error.map_unknown_topic(topic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_compared_by_its_meaning() {
        let has_value = |has: &str, wanted| TopicConfig { value: Some(has.into()), overridden: true }.has_value(wanted);
        for (has, wanted) in [("0.5", ".50"), ("1.0", "1"), ("compact,delete", "compact, delete"), ("true", "TRUE")] {
            assert!(has_value(has, wanted), "{has} is {wanted}");
        }
        for (has, wanted) in [("9223372036854775807", "9223372036854775806"), ("compact", "compact,delete"), ("", "0")]
        {
            assert!(!has_value(has, wanted), "{has} is not {wanted}");
        }
    }
}
