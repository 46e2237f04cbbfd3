//! A reader's settings.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::Reader;
use super::cursors::Cursors;
use super::queries::Queries;
use super::worker::{JoinState, Worker};
use crate::kafka::access::Access;
use crate::kafka::client::{ClientCore, StaleRequests};
use crate::kafka::ffi::spawn_thread;
use crate::kafka::oauth::{OAuthToken, TokenProvider};
use crate::kafka::properties::Properties;
use crate::model::error::{BuildError, InvalidSetting};
use crate::model::failure::Failure;
use crate::model::message::Topic;
use crate::model::subscription::SubscriptionGroup;

/// librdkafka fetches nothing without a group's name. The group is never joined, and needn't be allowed.
const UNUSED_GROUP: &str = "karafka-reader";

/// Builds a [`Reader`].
#[derive(Clone, derive_more::Debug)]
#[debug("ReaderBuilder {{ properties: {:?}, .. }}", access.properties)]
#[must_use = "call build()"]
pub struct ReaderBuilder {
    access: Access,
    memory_budget: usize,
    pub(super) timeout: Duration,
}

impl ReaderBuilder {
    pub(crate) fn new(properties: Properties, tokens: Option<TokenProvider>) -> Self {
        Self { access: Access { properties, tokens }, memory_budget: 64 << 20, timeout: Duration::from_secs(15) }
    }

    /// The brokers to connect to first, as `host:port`, separated by commas.
    pub fn brokers(self, brokers: impl Into<String>) -> Self {
        self.kafka("bootstrap.servers", brokers.into())
    }

    /// Sets a librdkafka property, as for an app's consumers. Properties that concern group membership are ignored.
    pub fn kafka(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.access.properties.set(name, value);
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

    /// The bytes that may be fetched ahead of the caller, whatever the number of partitions. Too
    /// small a budget costs throughput, but a message of any size gets in. Default: 64 MiB.
    ///
    /// Partitions that are behind take turns within the budget. Compressed batches can exceed it when they are
    /// unpacked.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.memory_budget = bytes;
        self
    }

    /// How long the brokers may leave a query or a partition unanswered, before that is an error. Refused credentials
    /// are reported within 3 s. Default: 15 s.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = limit;
        self
    }

    /// Checks the settings, and begins to connect. It doesn't wait for the brokers.
    ///
    /// # Errors
    /// Every invalid setting.
    pub fn build(self) -> Result<Reader, BuildError> {
        self.start(UNUSED_GROUP.into(), None).map(|(reader, _)| reader)
    }

    /// It joins the group only if it has a topic to subscribe to.
    pub(super) fn start(
        self,
        group: String,
        topic: Option<Topic>,
    ) -> Result<(Reader, watch::Receiver<JoinState>), BuildError> {
        let half_budget = self.memory_budget / 2;
        let own = self.access.properties.clone().without_membership();
        let mut properties = Properties::for_consumer(&group, half_budget, &own);
        // With `earliest` or `latest`, librdkafka skips lost offsets with only a log line. With `error` it halts the
        // partition, so the loss can be reported before the partition is assigned again.
        properties.set("auto.offset.reset", "error");
        properties.set("allow.auto.create.topics", false);
        properties.set("statistics.interval.ms", 0);

        let invalid = self.access.check(&properties, None);
        let rules = [
            (self.memory_budget < 1024, "memory_budget", "is in bytes, and must be at least 1024; 64 << 20 is 64 MiB"),
            (self.timeout.is_zero(), "timeout", "must be more than zero"),
        ];
        let group = SubscriptionGroup::new(group.clone(), group, Vec::from_iter(topic));
        let settings = self.access.client_settings(group, properties, invalid, &rules)?;

        let (wakeup, held) = (Arc::default(), Arc::default());
        let client = ClientCore::connect(&settings, &wakeup, StaleRequests::None)
            .map_err(|error| InvalidSetting::new("consumer properties", error.to_string()))?;
        let (instructions, received) = crossbeam_channel::unbounded();
        let (output_sender, outputs) = tokio::sync::mpsc::unbounded_channel();
        let (join_state, watched) = watch::channel(JoinState::Joining(None));
        let worker = Worker {
            client,
            instructions: received,
            outputs: output_sender,
            held: Arc::clone(&held),
            room: half_budget,
            wakeup: Arc::clone(&wakeup),
            cursors: Cursors::new(half_budget, &settings.traits),
            queries: Queries::new(settings, self.timeout),
            join_state,
        };
        spawn_thread("karafka-reader", move || worker.run())
            .map_err(|error| InvalidSetting::new("reader", error.to_string()))?;
        Ok((Reader { instructions, outputs, held, wakeup, reading: BTreeMap::new(), reads: 0 }, watched))
    }
}
