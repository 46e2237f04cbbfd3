//! A backend's settings, and the state that it shares with its transactional producers.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::codec::Codec;
use super::limits::SizeLimit;
use crate::kafka::oauth::TokenSource;
use crate::kafka::properties::Properties;
use crate::model::message::Topic;
use crate::telemetry::events::Source;

/// The limit assumed for a topic whose own can't be read, unless the user has set `batch.size`. Lower limits are
/// rare, and smaller batches would cost much throughput.
const ASSUMED_LIMIT: usize = 64 << 10;
/// Used for `message.timeout.ms=0`, which means no timeout.
const NO_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// What an app's backend shares with the transactional ones that it makes.
#[derive(Default)]
pub(super) struct AppProducers {
    limits: Mutex<HashMap<Topic, Arc<Mutex<SizeLimit>>>>,
    /// Whether any topic has a [`transactional_codec`](SizeLimit::transactional_codec).
    any_compressed: AtomicBool,
    generation: AtomicU64,
}

impl AppProducers {
    pub(super) fn limit_of(&self, topic: &Topic) -> Arc<Mutex<SizeLimit>> {
        Arc::clone(self.limits.lock().entry(topic.clone()).or_default())
    }

    pub(super) fn any_compressed(&self) -> bool {
        self.any_compressed.load(SeqCst)
    }

    /// If that changes the topic's codec, the running producers are retired.
    pub(super) fn raise_transactional_codec(&self, limit: &Mutex<SizeLimit>, codec: Codec) {
        self.any_compressed.store(true, SeqCst);
        let current = &mut limit.lock().transactional_codec;
        if std::mem::replace(current, codec.max(*current)) < codec {
            self.retire_transactional_producers();
        }
    }

    /// A transactional producer that was created in an earlier generation begins no more transactions.
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    pub(super) fn retire_transactional_producers(&self) {
        self.generation.fetch_add(1, SeqCst);
    }
}

pub(super) struct Settings {
    pub(super) properties: Properties,
    pub(super) tokens: Option<TokenSource>,
    pub(super) source: Source,
    pub(super) app: Arc<AppProducers>,
    pub(super) is_transactional: bool,
    pub(super) compresses: bool,
    pub(super) batch_size: usize,
    pub(super) assumed_limit: usize,
    pub(super) message_timeout: Duration,
}

impl Settings {
    pub(super) fn new(
        properties: Properties,
        tokens: Option<TokenSource>,
        source: Source,
        app: Arc<AppProducers>,
    ) -> Self {
        // Read the values back from librdkafka, which resolves aliases and defaults. If it rejects a property, every
        // send will fail with that error.
        let config = properties.to_config().ok();
        let value = |name| config.as_ref()?.get(name);
        let batch_size = value("batch.size").and_then(|bytes| bytes.parse().ok()).unwrap_or(ASSUMED_LIMIT);
        let timeout = value("message.timeout.ms").and_then(|millis| millis.parse().ok()).filter(|millis| *millis > 0);
        let codecs = ["compression.codec", "topic.compression.codec"].into_iter().filter_map(value);
        Self {
            is_transactional: properties.get("transactional.id").is_some(),
            compresses: codecs.into_iter().any(|codec| codec != "none" && codec != "inherit"),
            assumed_limit: if properties.get("batch.size").is_some() { batch_size } else { ASSUMED_LIMIT },
            batch_size,
            message_timeout: timeout.map_or(NO_TIMEOUT, Duration::from_millis),
            properties,
            tokens,
            source,
            app,
        }
    }
}
