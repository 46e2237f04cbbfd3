//! What the brokers can do, and what they let this principal do.

use parking_lot::Mutex;

use super::call::Resend;
use super::{Admin, AdminError};
use crate::kafka::api::ApiVersions;
use crate::kafka::cluster::{GroupAccess, TopicAccess};
use crate::model::message::Topic;

impl Admin {
    pub(crate) async fn api_versions(&self) -> Result<ApiVersions, AdminError> {
        // librdkafka has them only for its log.
        let mut properties = self.pool.properties.clone();
        properties.set("debug", "feature");
        let (admin, notes) =
            (Self::new(properties, self.pool.tokens.clone()).with_timeout(self.timeout), Mutex::new(None));
        let ask = |client: &crate::kafka::ffi::NativeAdmin| {
            *notes.lock() = Some(client.handle().notes().clone());
            client.topic_names()
        };
        admin.call("reach the cluster", "Describe").send(Resend::IfUnanswered, ask).await?;
        Ok(notes.into_inner().map(|notes| notes.lock().supported.clone()).unwrap_or_default())
    }

    /// `None` if the topic doesn't exist.
    pub(crate) async fn topic_access(&self, topic: &Topic) -> Result<Option<TopicAccess>, AdminError> {
        self.call(format!("describe topic {topic}"), "Describe")
            .send(Resend::IfUnanswered, |client| client.topic_access(topic))
            .await
    }

    pub(crate) async fn group_access(&self, group: &str) -> Result<GroupAccess, AdminError> {
        let call = self.call(format!("describe group {group:?}"), "Describe");
        call.send_group(group, Resend::IfUnanswered, |client| client.group_access(group)).await
    }
}
