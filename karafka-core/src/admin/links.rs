//! The clients behind an [`Admin`](super::Admin).
//!
//! A request has a client to itself, so the errors that it meets are its own, and the client can
//! be dropped the moment that the request is given up. One that got its answer is kept for a while.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::error::{ErrorCode, KafkaError};
use crate::native::{Event, NativeAdmin, Pending};
use crate::oauth::{self, TokenProvider};
use crate::properties::Properties;

/// Each client has threads and connections of its own. Further requests wait their turn.
const MOST_CLIENTS: usize = 8;
/// Nobody serves an idle client's events, or renews its token.
const LONGEST_IDLE: Duration = Duration::from_secs(60);

pub(super) struct Links {
    properties: Properties,
    tokens: Option<TokenProvider>,
    turns: Semaphore,
    idle: Mutex<Vec<Idle>>,
}

struct Idle {
    link: Link,
    since: Instant,
    _expiry: Expiry,
}

struct Expiry(AbortHandle);

impl Drop for Expiry {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Link {
    /// `None` only once it is being dropped.
    client: Option<NativeAdmin>,
    group: Option<String>,
    ready: Arc<Notify>,
}

impl Drop for Link {
    fn drop(&mut self) {
        // Destroying a client joins its threads, which has no deadline.
        let client = self.client.take();
        let _ = std::thread::Builder::new().name("karafka-admin".into()).spawn(move || drop(client));
    }
}

/// How a request ended, if not with what was asked for.
pub(super) enum Miss {
    /// No request can get through with these credentials.
    Barred(KafkaError),
    Refused(KafkaError),
}

impl Links {
    pub(super) fn new(properties: Properties, tokens: Option<TokenProvider>) -> Self {
        Self { properties, tokens, turns: Semaphore::new(MOST_CLIENTS), idle: Mutex::default() }
    }

    pub(super) fn properties(&self) -> &Properties {
        &self.properties
    }

    /// Sends one request, and waits for as long as it takes. `outage` keeps the telling one of the
    /// connection errors that come meanwhile.
    pub(super) async fn exchange<T>(
        self: &Arc<Self>,
        group: Option<&str>,
        send: &impl Fn(&NativeAdmin) -> Result<Pending<T>, KafkaError>,
        outage: &mut Option<KafkaError>,
    ) -> Result<T, Miss> {
        let _turn = self.turns.acquire().await;
        let link = self.reuse(group).map_or_else(|| self.connect(group), Ok).map_err(Miss::Refused)?;
        let client = link.client.as_ref().expect("a link has its client until it is dropped");
        let pending = send(client).map_err(Miss::Refused)?;
        let answer = loop {
            self.serve(client, outage)?;
            if let Some(answer) = client.answer(&pending) {
                break answer;
            }
            link.ready.notified().await;
        };
        // After an error it may remember a coordinator or a leader that has moved.
        let answer = answer.map_err(Miss::Refused)?;
        self.keep(link);
        Ok(answer)
    }

    fn serve(&self, client: &NativeAdmin, outage: &mut Option<KafkaError>) -> Result<(), Miss> {
        while let Some(event) = client.poll() {
            match event {
                Event::TokenWanted => {
                    let source = self.tokens.as_ref().map(|provider| provider.on(tokio::runtime::Handle::current()));
                    oauth::refresh(source.as_ref(), client.handle());
                }
                Event::Error { error, .. } => match error.code() {
                    ErrorCode::AUTHENTICATION | ErrorCode::TLS_FAILED => return Err(Miss::Barred(error)),
                    // It only counts the brokers, whose own errors say why.
                    ErrorCode::ALL_BROKERS_DOWN => drop(outage.get_or_insert(error)),
                    _ => *outage = Some(error),
                },
                _ => {}
            }
        }
        Ok(())
    }

    fn connect(&self, group: Option<&str>) -> Result<Link, KafkaError> {
        let mut properties = self.properties.clone();
        properties.set("group.id", group.unwrap_or_default());
        properties.set("allow.auto.create.topics", false);
        // A re-bootstrap leaves a request waiting for a coordinator that librdkafka has discarded.
        // Each attempt after an error has a new client, which starts from the bootstrap servers anyway.
        properties.set("metadata.recovery.strategy", "none");
        properties.set("statistics.interval.ms", 0);
        let ready = Arc::new(Notify::new());
        let signal = Arc::clone(&ready);
        let client = NativeAdmin::new(properties.to_config()?, Arc::new(move || signal.notify_one()))?;
        Ok(Link { client: Some(client), group: group.map(str::to_owned), ready })
    }

    /// A client that has had an event while idle has lost a connection, or needs a token.
    fn reuse(&self, group: Option<&str>) -> Option<Link> {
        let mut idle = self.idle.lock();
        let index = idle.iter().rposition(|idle| idle.link.group.as_deref() == group)?;
        Some(idle.remove(index).link).filter(|link| link.client.as_ref().is_some_and(|client| client.poll().is_none()))
    }

    fn keep(self: &Arc<Self>, link: Link) {
        let (links, since) = (Arc::downgrade(self), Instant::now());
        let expiry = tokio::spawn(async move {
            tokio::time::sleep_until(since + LONGEST_IDLE).await;
            if let Some(links) = links.upgrade() {
                links.idle.lock().retain(|idle| idle.since > since);
            }
        });
        let mut idle = self.idle.lock();
        if idle.len() == MOST_CLIENTS {
            idle.remove(0);
        }
        idle.push(Idle { link, since, _expiry: Expiry(expiry.abort_handle()) });
    }
}
