//! Making and deleting topics, for routes with a pattern.

use karafka_core::Topic;

use super::Harness;

impl Harness {
    /// Makes a topic, with the harness's number of partitions. A route whose pattern matches it
    /// finds it at once. The topics that routes name or defer to exist from the start.
    pub async fn create_topic(&self, topic: impl Into<Topic>) {
        self.add_topic(topic.into());
        self.cluster.lock().announce_topics();
        self.settle().await;
    }

    pub(super) fn add_topic(&self, topic: Topic) {
        self.cluster.lock().grow(&topic, self.settings.partitions);
        let mut topics = self.topics.lock();
        if !topics.contains(&topic) {
            topics.push(topic);
        }
    }

    /// Deletes a topic, with its messages and its commits. The app notices at once.
    ///
    /// # Panics
    /// If there is no such topic.
    pub async fn delete_topic(&self, topic: impl Into<Topic>) {
        let topic = topic.into();
        self.resolve((topic.as_str(), 0));
        self.topics.lock().retain(|other| *other != topic);
        self.cluster.lock().delete(&topic, super::TICK);
        self.cluster.lock().announce_topics();
        self.settle().await;
    }
}
