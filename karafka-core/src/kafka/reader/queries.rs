//! A reader's requests to the brokers. Each is repeated until it has an answer or its time is up.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use litemap::LiteMap;
use tokio::sync::oneshot;

use crate::kafka::client::{ClientCore, ClientSettings, Librdkafka, Request, advise};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Offset, Topic, TopicPartition};
use crate::model::protocol::{Answer, RequestId};

const RETRY_AFTER: Duration = Duration::from_millis(200);
/// The timeout once the credentials have been refused. It leaves time for one more connection.
const AFTER_REFUSAL: Duration = Duration::from_secs(3);

pub(super) type Found = BTreeMap<TopicPartition, Option<Commit>>;
pub(super) type Replier = oneshot::Sender<Result<Found, KafkaError>>;

fn explain(request: &Request, error: KafkaError) -> KafkaError {
    match request {
        Request::Partitions(topic) => error.during(format_args!("cannot list the partitions of topic {topic:?}")),
        Request::Offsets(_) | Request::HighWatermark(_) => error.during("cannot look up offsets"),
        _ => error,
    }
}

pub(super) enum Requester {
    Caller(Replier),
    /// The cursor of a partition, which was out of range at this offset.
    Cursor(TopicPartition, Offset),
    /// The cursors of a topic, which want to know whether their partitions exist.
    Topic(Topic),
}

pub(super) type Settled = (Requester, Result<Found, KafkaError>);

struct Query {
    question: Request,
    requester: Requester,
    asked_at: Instant,
    /// `None` while it is in flight.
    send_at: Option<Instant>,
    last_error: Option<KafkaError>,
}

pub(super) struct Queries {
    settings: Arc<ClientSettings>,
    timeout: Duration,
    open: LiteMap<RequestId, Query>,
    requests: u64,
    /// Partitions that a broker has listed.
    known: BTreeSet<TopicPartition>,
    /// The client's last error, if nothing has arrived since.
    client_error: Option<KafkaError>,
}

impl Queries {
    pub(super) fn new(settings: Arc<ClientSettings>, timeout: Duration) -> Self {
        Self { settings, timeout, open: LiteMap::new(), requests: 0, known: BTreeSet::new(), client_error: None }
    }

    pub(super) fn ask(&mut self, question: Request, requester: Requester, now: Instant) {
        self.requests += 1;
        let query = Query { question, requester, asked_at: now, send_at: Some(now), last_error: None };
        self.open.insert(RequestId(self.requests), query);
    }

    /// Asks whether a partition exists. If it doesn't, librdkafka waits for it without a word.
    pub(super) fn verify(&mut self, partition: &TopicPartition, now: Instant) {
        let topic = partition.topic();
        let is_asking = |query: &Query| matches!(&query.requester, Requester::Topic(other) if other == topic);
        if !self.known.contains(partition) && !self.open.values().any(is_asking) {
            self.ask(Request::Partitions(topic.clone()), Requester::Topic(topic.clone()), now);
        }
    }

    /// Sends what is due, and fails the queries whose time is up.
    pub(super) fn serve(&mut self, client: &mut ClientCore<Librdkafka>, now: Instant) -> Vec<Settled> {
        let mut late = Vec::new();
        for (request, mut query) in std::mem::take(&mut self.open) {
            if now - query.asked_at >= self.time_limit() {
                let error = query.last_error.filter(|_| self.client_error.is_none());
                let error = error.unwrap_or_else(|| self.silence("no answer"));
                late.push((query.requester, Err(explain(&query.question, error))));
                continue;
            }
            if query.send_at.take_if(|at| *at <= now).is_some() {
                client.send(request, query.question.clone(), now);
            }
            self.open.insert(request, query);
        }
        late
    }

    pub(super) fn answered(&mut self, request: RequestId, answer: Answer, now: Instant) -> Option<Settled> {
        let each = |(partition, result): (TopicPartition, Result<_, KafkaError>)| match result {
            Ok(found) => Ok((partition, found)),
            Err(error) => Err(error.during(partition)),
        };
        let result: Result<Found, _> = answer.and_then(|entries| entries.into_iter().map(each).collect());
        if result.as_ref().is_ok_and(|found| !found.is_empty()) {
            self.heard();
        }
        let mut query = self.open.remove(&request)?;
        if let (Request::Partitions(_), Ok(found)) = (&query.question, &result) {
            self.known.extend(found.keys().cloned());
        }
        match result.map_err(|error| advise(error, &self.settings.properties)) {
            Err(error) if !is_final(error.code()) => {
                (query.last_error, query.send_at) = (Some(error), Some(now + RETRY_AFTER));
                self.open.insert(request, query);
                None
            }
            result => Some((query.requester, result.map_err(|error| explain(&query.question, error)))),
        }
    }

    /// Something has arrived from a broker.
    pub(super) fn heard(&mut self) {
        self.client_error = None;
    }

    /// Keeps an error of the client's, to explain a later timeout with.
    pub(super) fn note_error(&mut self, error: KafkaError) {
        // "All brokers are down" follows every other error, and says less. Whether the
        // unused group may be used doesn't matter; a query about a group is refused by itself.
        let says_less = error.code() == ErrorCode::ALL_BROKERS_DOWN && self.client_error.is_some();
        if !says_less && error.code() != ErrorCode::GROUP_AUTHORIZATION {
            self.client_error = Some(error);
        }
    }

    fn is_refused(&self) -> bool {
        self.client_error.as_ref().is_some_and(|client_error| client_error.code() == ErrorCode::AUTHENTICATION)
    }

    /// How long the brokers may be silent.
    pub(super) fn time_limit(&self) -> Duration {
        if self.is_refused() { self.timeout.min(AFTER_REFUSAL) } else { self.timeout }
    }

    /// The error for `what` came within that time, such as "no answer".
    pub(super) fn silence(&self, what: impl fmt::Display) -> KafkaError {
        let text = format!("{what} came from {} within {:?}", self.settings.properties.brokers(), self.time_limit());
        match &self.client_error {
            Some(client_error) if self.is_refused() => client_error.clone(),
            Some(client_error) => KafkaError::new(ErrorCode::TIMED_OUT, format!("{text}: {client_error}")),
            None => KafkaError::new(ErrorCode::TIMED_OUT, text),
        }
    }
}

/// Whether asking again would get the same error.
pub(super) fn is_final(code: ErrorCode) -> bool {
    const INVALID_TOPIC: ErrorCode = ErrorCode::new(17);
    matches!(
        code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            | ErrorCode::UNKNOWN_TOPIC
            | ErrorCode::UNKNOWN_PARTITION
            | ErrorCode::INVALID_ARGUMENT
            | ErrorCode::METADATA_TOO_LARGE
            | ErrorCode::UNKNOWN_MEMBER
            | ErrorCode::GROUP_AUTHORIZATION
            | ErrorCode::TOPIC_AUTHORIZATION
            | INVALID_TOPIC
    )
}
