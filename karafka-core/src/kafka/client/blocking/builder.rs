//! Settings for a [`Client`] used without the rest of the framework.

use std::sync::Arc;
use std::time::Duration;

use super::{Client, Polling};
use crate::kafka::access::Access;
use crate::kafka::oauth::{OAuthToken, TokenProvider};
use crate::kafka::properties::Properties;
use crate::model::error::{BuildError, InvalidSetting};
use crate::model::failure::Failure;
use crate::model::message::Topic;
use crate::model::subscription::{InitialOffset, SubscriptionGroup, check_group_name};
use crate::telemetry::events::{DecorateStatistics, Monitor, Observe};

/// How often the client asks whether its topics were deleted or recreated.
const TOPIC_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// What a client on its own may prefetch, which sets the size of each partition's queue.
const PREFETCH: usize = 128 << 20;

/// Builds a [`Client`].
#[derive(Clone, derive_more::Debug)]
#[debug("ClientBuilder {{ consumer_group: {consumer_group:?}, topics: {topics:?}, .. }}")]
#[must_use = "call build()"]
pub struct ClientBuilder {
    consumer_group: String,
    topics: Vec<Topic>,
    access: Access,
    polling: Polling,
    monitor: Monitor,
}

impl ClientBuilder {
    pub(super) fn new(consumer_group: String) -> Self {
        let (topics, access, polling, monitor) = Default::default();
        Self { consumer_group, topics, access, polling, monitor }
    }

    /// The brokers to connect to first, as `host:port`, separated by commas. This setting is required.
    pub fn brokers(self, brokers: impl Into<String>) -> Self {
        self.kafka("bootstrap.servers", brokers.into())
    }

    /// Subscribes to a topic. Call it once for each topic. At least one is required.
    pub fn topic(mut self, topic: impl Into<Topic>) -> Self {
        self.topics.push(topic.into());
        self
    }

    /// Sets a librdkafka property. The client has the same defaults as an app's consumers, and [`build`](Self::build)
    /// refuses the same properties, such as `enable.auto.commit=true`. Statistics are off until you set
    /// `statistics.interval.ms`.
    pub fn kafka(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.access.properties.set(name, value);
        self
    }

    /// Where a partition starts when it has no commit, and where it goes on when the offset to read is not in the log.
    /// Default: earliest.
    ///
    /// A client's commit metadata is yours alone. So unlike an app, a client can't tell a partition's next owner which
    /// topic id a commit is for, nor which partitions are new to the group. Under [`Latest`](InitialOffset::Latest),
    /// every partition without a commit starts at its end, even one that was added to the topic later.
    pub fn initial_offset(mut self, initial: InitialOffset) -> Self {
        self.polling.initial_offset = initial;
        self
    }

    /// The most that one [`batch_poll`](Client::batch_poll) returns. Default: 500.
    pub fn max_messages(mut self, count: usize) -> Self {
        self.polling.max_messages = count;
        self
    }

    /// The longest that one [`batch_poll`](Client::batch_poll) waits. Default: 1 s.
    pub fn max_wait_time(mut self, wait: Duration) -> Self {
        self.polling.max_wait_time = wait;
        self
    }

    /// How often a waiting call serves events and consults its breaker at the least. Default: 100 ms.
    pub fn tick_interval(mut self, interval: Duration) -> Self {
        self.polling.tick = interval;
        self
    }

    /// Adds an observer. It runs inside the client's calls, so it must not call the client.
    pub fn observer(mut self, observer: impl Observe) -> Self {
        self.monitor.observers.push(Arc::new(observer));
        self
    }

    /// Adds a decorator of statistics. The decorator runs inside the client's calls, so it must not call the client.
    pub fn statistics_decorator(mut self, decorator: impl DecorateStatistics) -> Self {
        self.monitor.decorators.push(Arc::new(decorator));
        self
    }

    /// Supplies tokens for SASL/OAUTHBEARER, on the tokio runtime that `build` is called in.
    pub fn oauth<F, Fut>(mut self, provider: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<OAuthToken, Failure>> + Send + 'static,
    {
        self.access.tokens = Some(TokenProvider::new(provider));
        self
    }

    /// Checks the settings. The client connects when it is first used.
    ///
    /// # Errors
    /// Every invalid setting.
    pub fn build(self) -> Result<Client, BuildError> {
        let own = &self.access.properties;
        let mut properties = Properties::for_consumer(&self.consumer_group, PREFETCH, own);
        // With `earliest` or `latest`, librdkafka skips lost offsets with only a log line. With `error` it halts the
        // partition, so the loss can be reported before the partition is assigned again.
        properties.set("auto.offset.reset", "error");

        let mut invalid = self.access.check(&properties, check_group_name("consumer group", &self.consumer_group));
        invalid.extend(self.topics.iter().filter_map(|topic| Some(InvalidSetting::new("topic", topic.flaw()?))));
        let rules = [
            (self.topics.is_empty(), "topic", "none is given"),
            (self.polling.max_messages == 0, "max_messages", "must be at least 1"),
            (self.polling.tick.is_zero(), "tick_interval", "must be more than zero"),
        ];
        let group = SubscriptionGroup::new(self.consumer_group.clone(), self.consumer_group, self.topics)
            .with_topic_check_interval(TOPIC_CHECK_INTERVAL);
        let settings = self.access.client_settings(group, properties, invalid, &rules)?;
        Ok(Client::new(settings, self.polling, self.monitor))
    }
}
