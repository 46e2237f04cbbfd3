//! Queues each topic's records, and hands them to a client in order.

mod plan;
mod reports;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::plan::SendPlan;
use super::Shared;
use super::client::{Client, InFlight, Profile};
use super::codec::Codec;
use super::settings::Settings;
use super::topic::{PartitionCount, TopicQueue, Waiting};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Offset, Partition, Topic};
use crate::producer::{Receipt, Record};

/// How long to wait beyond one of librdkafka's own timeouts before treating the client as hung.
pub(super) const GRACE: Duration = Duration::from_secs(5);
const RECORD_LIST_TOO_LARGE: ErrorCode = ErrorCode::new(18);

type Outcome = Result<(Partition, Offset), KafkaError>;

/// Records that have failed: how many, and the first one's topic and error.
pub(super) struct Failures {
    pub(super) count: usize,
    pub(super) topic: Topic,
    pub(super) error: KafkaError,
}

#[derive(Default)]
pub(super) struct Dispatcher {
    /// Each is made on first use, and made again after a fatal error.
    pub(super) clients: Vec<Client>,
    topics: Vec<TopicQueue>,
    indexes: HashMap<Topic, usize>,
    /// The topics that have records waiting.
    backlog: Vec<usize>,
    /// librdkafka's queue is full. New records wait too, or a large one might never get room.
    is_full: bool,
    /// Receipts with their outcomes. Completing a receipt runs other code, so it must wait until no lock is held.
    pub(super) settled: Vec<(Receipt, Outcome)>,
    pub(super) failures: Option<Failures>,
}

impl Dispatcher {
    pub(super) fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.clients.iter().all(|client| client.in_flight.is_empty())
    }

    pub(super) fn client(&mut self, profile: Profile, shared: &Shared) -> Result<&mut Client, KafkaError> {
        let index = match self.clients.iter().position(|client| client.profile == profile) {
            Some(index) => index,
            None => {
                let client = Client::new(profile, &shared.settings.properties, &shared.wakeup)?;
                if profile == Profile::Configured {
                    shared.settings.source.set_client_name(&client.native.handle().name());
                }
                self.clients.push(client);
                // Wake the polling thread, which missed any event that came before the client was in the list.
                shared.wakeup.wake();
                self.clients.len() - 1
            }
        };
        Ok(&mut self.clients[index])
    }

    pub(super) fn queue(&mut self, sends: impl IntoIterator<Item = (Record, Receipt)>, shared: &Arc<Shared>) {
        let (now, mut last) = (Instant::now(), None);
        for (record, receipt) in sends {
            last = last.filter(|last: &usize| self.topics[*last].name == *record.topic());
            let topic = *last.get_or_insert_with(|| self.index_of(record.topic(), &shared.settings));
            let send = Waiting { record, receipt, since: now, codec: Codec::Configured };
            let is_first = self.topics[topic].waiting.is_empty();
            let unsent = if is_first { self.try_send(topic, send, now, shared) } else { Some(send) };
            self.backlog.extend(Some(topic).filter(|_| is_first && unsent.is_some()));
            self.topics[topic].waiting.extend(unsent);
        }
    }

    fn index_of(&mut self, topic: &Topic, settings: &Settings) -> usize {
        if let Some(index) = self.indexes.get(topic) {
            return *index;
        }
        self.indexes.insert(topic.clone(), self.topics.len());
        self.topics.push(TopicQueue::new(topic.clone(), settings.app.limit_of(topic)));
        self.topics.len() - 1
    }

    /// Sends the waiting records that can go now, and fails those that have waited too long.
    pub(super) fn send_waiting(&mut self, now: Instant, shared: &Arc<Shared>) {
        self.is_full = false;
        let mut backlog = std::mem::take(&mut self.backlog);
        backlog.sort_by_key(|topic| self.topics[*topic].waiting.front().map(|send| send.since));
        backlog.retain(|&topic| {
            while let Some(send) = self.topics[topic].waiting.pop_front() {
                // Each acknowledgement restarts the timeout: a record in a queue that moves is slow, but not stuck.
                let since = self.topics[topic].last_acknowledged.map_or(send.since, |last| last.max(send.since));
                if now.saturating_duration_since(since) >= shared.settings.message_timeout {
                    let error = KafkaError::new(ErrorCode::TIMED_OUT, "the record timed out in the producer's queue");
                    self.fail(topic, send.receipt, error);
                } else if let Some(unsent) = self.try_send(topic, send, now, shared) {
                    self.topics[topic].waiting.push_front(unsent);
                    return true;
                }
            }
            self.topics[topic].waiting.shrink_to(1024);
            false
        });
        self.backlog = backlog;
    }

    /// Gives the record back if it can't be sent yet.
    fn try_send(&mut self, topic: usize, mut send: Waiting, now: Instant, shared: &Arc<Shared>) -> Option<Waiting> {
        while !self.is_full {
            let (error, codec) = match self.plan(topic, &send, now, shared) {
                Ok(None) => return Some(send),
                Err(error) => (error, None),
                Ok(Some(plan)) => match self.produce(topic, &send.record, &plan, shared) {
                    Ok(true) => {
                        self.track(topic, send, &plan, now);
                        return None;
                    }
                    Ok(false) => return Some(send),
                    Err(error) => (error, Some(plan.codec).filter(|_| plan.fit.oversized)),
                },
            };
            let too_large = codec.filter(|_| is_too_large(&error));
            let Some(codec) = too_large.and_then(|codec| self.next_codec(topic, &send.record, codec, &shared.settings))
            else {
                self.fail(topic, send.receipt, error);
                return None;
            };
            send.codec = codec;
        }
        Some(send)
    }

    /// Returns whether librdkafka had room for the record.
    fn produce(&mut self, topic: usize, record: &Record, plan: &SendPlan, shared: &Shared) -> Result<bool, KafkaError> {
        let client = self.client(plan.profile, shared)?;
        let tag = client.in_flight.vacant_key();
        let Err(error) = client.native.produce(record, plan.partition, tag) else { return Ok(true) };
        match error.code() {
            ErrorCode::QUEUE_FULL if client.in_flight.is_empty() => {
                Err(error.advise("the record is larger than queue.buffering.max.kbytes"))
            }
            ErrorCode::QUEUE_FULL => {
                self.is_full = true;
                Ok(false)
            }
            ErrorCode::UNKNOWN_PARTITION => {
                client.native.refresh_metadata(record.topic());
                // The topic may have been recreated with fewer partitions.
                self.topics[topic].partitions = PartitionCount::Unknown;
                Err(error)
            }
            _ => Err(client.native.handle().with_cause(error)),
        }
    }

    fn track(&mut self, topic: usize, Waiting { record, receipt, .. }: Waiting, plan: &SendPlan, now: Instant) {
        let wire_size = record.wire_size();
        self.topics[topic].add_in_flight(wire_size, plan.fit, plan.profile);
        let oversized = plan.fit.oversized.then(|| Box::new((record, plan.codec)));
        if let Some(client) = self.clients.iter_mut().find(|client| client.profile == plan.profile) {
            client.in_flight.insert(InFlight { receipt, topic, wire_size, since: now, oversized });
        }
    }

    pub(super) fn fail_waiting(&mut self, error: &KafkaError, picks: impl Fn(usize, &Record) -> bool) {
        for topic in std::mem::take(&mut self.backlog) {
            for send in std::mem::take(&mut self.topics[topic].waiting) {
                if picks(topic, &send.record) {
                    self.fail(topic, send.receipt, error.clone());
                } else {
                    self.topics[topic].waiting.push_back(send);
                }
            }
            self.backlog.extend(Some(topic).filter(|_| !self.topics[topic].waiting.is_empty()));
        }
    }

    /// Abandons the clients that `picks` selects, and fails their records. All waiting records fail too, since they
    /// would otherwise be stored after a gap.
    pub(super) fn abandon(&mut self, error: &KafkaError, picks: impl Fn(Profile) -> bool) {
        let abandoned: Vec<_> = self.clients.extract_if(.., |client| picks(client.profile)).collect();
        for InFlight { receipt, topic, wire_size, .. } in abandoned.into_iter().flat_map(Client::abandon) {
            self.topics[topic].remove_in_flight(wire_size);
            self.fail(topic, receipt, error.clone());
        }
        self.topics.iter_mut().for_each(|topic| topic.requested_at = None);
        self.fail_waiting(error, |_, _| true);
    }

    fn fail(&mut self, topic: usize, receipt: Receipt, error: KafkaError) {
        let first = || Failures { count: 0, topic: self.topics[topic].name.clone(), error: error.clone() };
        self.failures.get_or_insert_with(first).count += 1;
        self.settled.push((receipt, Err(error)));
    }
}

/// QUEUE_FULL counts, because it is only returned as an error when the record alone exceeds librdkafka's queue.
fn is_too_large(error: &KafkaError) -> bool {
    matches!(error.code(), ErrorCode::MESSAGE_TOO_LARGE | RECORD_LIST_TOO_LARGE | ErrorCode::QUEUE_FULL)
}
