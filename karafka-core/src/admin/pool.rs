//! The pool of librdkafka clients behind an [`Admin`](super::Admin).
//!
//! Each request gets a client to itself, so the client's connection errors belong to that request, and the client can
//! be dropped as soon as the request is abandoned. A client whose request succeeded is kept for reuse.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::AdminError;
use crate::kafka::ffi::{Event, NativeAdmin, Pending};
use crate::kafka::oauth::{self, TokenProvider};
use crate::kafka::properties::Properties;
use crate::model::error::{ErrorCode, KafkaError};

/// Each client has threads and connections of its own. Further requests wait for a free client.
const MAX_CLIENTS: usize = 8;
/// An idle client is dropped after this long, because nothing polls its events or refreshes its OAuth token.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct ClientPool {
    pub(super) properties: Properties,
    pub(super) tokens: Option<TokenProvider>,
    permits: Semaphore,
    idle: Mutex<Vec<Idle>>,
}

struct Idle {
    pooled: PooledClient,
    since: Instant,
    /// The task that drops the client when its time is up. Dropping the set aborts it.
    _expiry: JoinSet<()>,
}

struct PooledClient {
    /// `None` only during the drop.
    client: Option<NativeAdmin>,
    group: Option<String>,
    ready: Arc<Notify>,
}

impl Drop for PooledClient {
    fn drop(&mut self) {
        // Destroying a client joins its threads, which has no deadline.
        let client = self.client.take();
        let _ = std::thread::Builder::new().name("karafka-admin".into()).spawn(move || drop(client));
    }
}

impl ClientPool {
    pub(super) fn new(properties: Properties, tokens: Option<TokenProvider>) -> Self {
        Self { properties, tokens, permits: Semaphore::new(MAX_CLIENTS), idle: Mutex::default() }
    }

    /// Sends one request and waits without a deadline. `outage` keeps the most useful connection error seen meanwhile.
    /// It fails with `Authentication` or `Kafka`, and the caller adds the context.
    pub(super) async fn request<T>(
        self: &Arc<Self>,
        group: Option<&str>,
        send: &impl Fn(&NativeAdmin) -> Result<Pending<T>, KafkaError>,
        outage: &mut Option<KafkaError>,
    ) -> Result<T, AdminError> {
        let _permit = self.permits.acquire().await;
        let pooled = self.check_out(group).map_or_else(|| self.connect(group), Ok).map_err(AdminError::Kafka)?;
        let client = pooled.client.as_ref().expect("the client is only taken on drop");
        let pending = send(client).map_err(AdminError::Kafka)?;
        let answer = loop {
            self.poll_events(client, outage)?;
            if let Some(answer) = client.answer(&pending) {
                break answer;
            }
            pooled.ready.notified().await;
        };
        // A client that failed is not reused: it may have cached a coordinator or a leader that has moved.
        let answer = answer.map_err(AdminError::Kafka)?;
        self.check_in(pooled);
        Ok(answer)
    }

    fn poll_events(&self, client: &NativeAdmin, outage: &mut Option<KafkaError>) -> Result<(), AdminError> {
        while let Some(event) = client.poll() {
            match event {
                Event::TokenWanted => {
                    let source = self.tokens.as_ref().map(|provider| provider.on(tokio::runtime::Handle::current()));
                    oauth::refresh(source.as_ref(), &self.properties, client.handle());
                }
                Event::Error { error, .. } => match error.code() {
                    ErrorCode::AUTHENTICATION | ErrorCode::TLS_FAILED => {
                        oauth::replace_if_refused(&error, self.tokens.is_some(), &self.properties, client.handle());
                        return Err(AdminError::Authentication(error));
                    }
                    // This error only counts the brokers. Each broker's own error has the cause.
                    ErrorCode::ALL_BROKERS_DOWN => drop(outage.get_or_insert(error)),
                    _ => *outage = Some(error),
                },
                _ => {}
            }
        }
        Ok(())
    }

    fn connect(&self, group: Option<&str>) -> Result<PooledClient, KafkaError> {
        let mut properties = self.properties.clone();
        properties.set("group.id", group.unwrap_or_default());
        properties.set("allow.auto.create.topics", false);
        // A re-bootstrap leaves a request waiting for a coordinator that librdkafka has discarded.
        // Each attempt after an error has a new client, which starts from the bootstrap servers anyway.
        properties.set("metadata.recovery.strategy", "none");
        properties.set("statistics.interval.ms", 0);
        let ready = Arc::new(Notify::new());
        let signal = Arc::clone(&ready);
        let client = NativeAdmin::new(properties.to_client_config()?, Arc::new(move || signal.notify_one()))?;
        Ok(PooledClient { client: Some(client), group: group.map(str::to_owned), ready })
    }

    /// An idle client with a pending event has lost a connection or needs a token, so it is not reused.
    fn check_out(&self, group: Option<&str>) -> Option<PooledClient> {
        let mut idle = self.idle.lock();
        let index = idle.iter().rposition(|idle| idle.pooled.group.as_deref() == group)?;
        let pooled = idle.remove(index).pooled;
        pooled.client.as_ref()?.poll().is_none().then_some(pooled)
    }

    fn check_in(self: &Arc<Self>, pooled: PooledClient) {
        let (pool, since, mut expiry) = (Arc::downgrade(self), Instant::now(), JoinSet::new());
        expiry.spawn(async move {
            tokio::time::sleep_until(since + IDLE_TIMEOUT).await;
            if let Some(pool) = pool.upgrade() {
                pool.idle.lock().retain(|idle| idle.since > since);
            }
        });
        let mut idle = self.idle.lock();
        if idle.len() == MAX_CLIENTS {
            idle.remove(0);
        }
        idle.push(Idle { pooled, since, _expiry: expiry });
    }
}
