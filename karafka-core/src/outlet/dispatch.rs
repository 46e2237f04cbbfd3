//! Hands each topic's records to a client whose batches fit the topic, and takes in the reports.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Shared;
use super::affinity::{PartitionCount, count_partitions};
use super::client::{Client, InFlight, Profile};
use super::codec::Codec;
use super::limits::Fit;
use super::settings::Settings;
use super::topic::{TopicQueue, Waiting};
use crate::error::{ErrorCode, KafkaError};
use crate::message::{Offset, Partition, Topic};
use crate::producer::{Receipt, Record};

/// How long a topic's first records wait for its limit.
const LIMIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long after its own timeout librdkafka is given up on.
pub(super) const GRACE: Duration = Duration::from_secs(5);
const RECORD_LIST_TOO_LARGE: ErrorCode = ErrorCode::new(18);

type Outcome = Result<(Partition, Offset), KafkaError>;

/// Receipts with their outcomes. Settling one runs other code, so that waits until no lock is held.
#[derive(Default)]
#[must_use]
pub(super) struct Settled(Vec<(Receipt, Outcome)>);

impl Settled {
    pub(super) fn deliver(self) {
        for (receipt, outcome) in self.0 {
            match outcome {
                Ok((partition, offset)) => receipt.acknowledge(partition, offset),
                Err(error) => receipt.fail(error),
            }
        }
    }
}

/// Records that have failed: how many, and the first one's topic and error.
pub(super) struct Failures {
    pub(super) count: usize,
    pub(super) topic: Topic,
    pub(super) error: KafkaError,
}

#[derive(Default)]
pub(super) struct Dispatcher {
    /// Each is made on first use, and made again after a fatal error.
    clients: Vec<Client>,
    topics: Vec<TopicQueue>,
    indexes: HashMap<Topic, usize>,
    /// The topics that have records waiting, in the order of their turns.
    backlog: Vec<usize>,
    /// A record has found librdkafka's queue full. New ones wait too, or it might never get room.
    is_full: bool,
    settled: Settled,
    failures: Option<Failures>,
}

impl Dispatcher {
    pub(super) fn clients(&mut self) -> &mut [Client] {
        &mut self.clients
    }

    pub(super) fn take_settled(&mut self) -> Settled {
        std::mem::take(&mut self.settled)
    }

    /// Those since the last call.
    pub(super) fn take_failures(&mut self) -> Option<Failures> {
        self.failures.take()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.clients.iter().all(Client::is_idle)
    }

    pub(super) fn client(&mut self, profile: Profile, shared: &Shared) -> Result<&mut Client, KafkaError> {
        let index = match self.clients.iter().position(|client| client.profile == profile) {
            Some(index) => index,
            None => {
                let client = Client::new(profile, &shared.settings.properties, &shared.doorbell)?;
                if profile == Profile::Configured {
                    shared.settings.source.set_client_name(&client.native.handle().name());
                }
                self.clients.push(client);
                // An event that came while it was being made has rung for nobody.
                shared.doorbell.ring();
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
            let (send, is_first) = (
                Waiting { record, receipt, since: now, codec: Codec::Configured },
                self.topics[topic].waiting.is_empty(),
            );
            let unsent = if is_first && !self.is_full { self.try_send(topic, send, now, shared) } else { Some(send) };
            self.backlog.extend(Some(topic).filter(|_| is_first && unsent.is_some()));
            self.topics[topic].waiting.extend(unsent);
        }
    }

    fn index_of(&mut self, topic: &Topic, settings: &Settings) -> usize {
        if let Some(index) = self.indexes.get(topic) {
            return *index;
        }
        self.indexes.insert(topic.clone(), self.topics.len());
        self.topics.push(TopicQueue::new(topic.clone(), settings.family.limits.of(topic)));
        self.topics.len() - 1
    }

    /// Sends the waiting records that can go now, and fails those that have waited too long.
    pub(super) fn send_waiting(&mut self, now: Instant, shared: &Arc<Shared>) {
        self.is_full = false;
        let mut backlog = std::mem::take(&mut self.backlog);
        backlog.sort_by_key(|topic| self.topics[*topic].waiting.front().map(|send| send.since));
        backlog.retain(|&topic| {
            while let Some(send) = self.topics[topic].waiting.pop_front() {
                // A record behind others that are being acknowledged is only slow.
                let since = self.topics[topic].last_acknowledged.map_or(send.since, |last| last.max(send.since));
                if now.saturating_duration_since(since) >= shared.settings.message_timeout {
                    self.fail(
                        topic,
                        send.receipt,
                        KafkaError::new(ErrorCode::TIMED_OUT, "it could not be sent in time"),
                    );
                } else if let Some(unsent) =
                    if self.is_full { Some(send) } else { self.try_send(topic, send, now, shared) }
                {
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
        loop {
            let (error, codec) = match self.route(topic, &send, now, shared) {
                Ok(None) => return Some(send),
                Err(error) => (error, None),
                Ok(Some(route)) => match self.produce(topic, &send.record, &route, shared) {
                    Ok(true) => {
                        self.depart(topic, send, &route, now);
                        return None;
                    }
                    Ok(false) => return Some(send),
                    Err(error) => (error, Some(route.codec).filter(|_| route.fit.doubtful)),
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
    }

    /// How a record goes, if it can go now.
    fn route(
        &mut self,
        index: usize,
        send: &Waiting,
        now: Instant,
        shared: &Arc<Shared>,
    ) -> Result<Option<Route>, KafkaError> {
        let settings = &shared.settings;
        let Some(mut fit) = self.fit(index, &send.record, now, shared)? else { return Ok(None) };
        fit.doubtful |= send.codec > Codec::Configured;
        let codec =
            send.codec.max(if fit.needs_compression && !settings.compresses { Codec::Gzip } else { Codec::Configured });
        let (profile, codec, batch_size) = if settings.is_transactional {
            (Profile::Configured, self.fix_codec(index, codec, shared)?, settings.batch_size)
        } else if codec > Codec::Configured {
            (Profile::Compressing(codec), codec, settings.batch_size)
        } else if fit.batch < settings.batch_size {
            // Powers of two keep the clients few, however many limits there are.
            let batch_size = 1 << fit.batch.max(1).ilog2();
            (Profile::SmallBatches(batch_size), codec, batch_size)
        } else {
            (Profile::Configured, codec, settings.batch_size)
        };
        if !self.topics[index].may_depart(send.record.wire_size(), fit, profile, batch_size) {
            return Ok(None);
        }
        let route = |partition| Route { profile, codec, fit, partition };
        let Some(affinity) = send.record.chosen_affinity() else {
            return Ok(Some(route(send.record.chosen_partition())));
        };
        let native = Arc::clone(&self.client(profile, shared)?.native);
        let TopicQueue { name, partitions, .. } = &mut self.topics[index];
        let ask = || {
            let answered = Arc::clone(shared);
            count_partitions(&native, settings.message_timeout, name, move |count| answered.counted(index, count))
        };
        Ok(partitions.pick(affinity, ask)?.map(|partition| route(Some(partition))))
    }

    /// How a record fits its topic, once that is known. Asks for the topic's limit if that is due.
    fn fit(&mut self, index: usize, record: &Record, now: Instant, shared: &Shared) -> Result<Option<Fit>, KafkaError> {
        // librdkafka may never answer a request that has met a lost connection.
        if self.topics[index].asked.is_some_and(|asked| now.saturating_duration_since(asked) > LIMIT_TIMEOUT + GRACE) {
            self.limit_read(index, Err(KafkaError::new(ErrorCode::TIMED_OUT, "no answer")), now);
        }
        let topic = &self.topics[index];
        let limit = topic.limit.lock();
        let (fit, is_due) = (limit.fit(record, shared.settings.assumed_limit, now), limit.is_due(now));
        drop(limit);
        if is_due && topic.asked.is_none() {
            let name = topic.name.clone();
            self.client(Profile::Configured, shared)?.native.ask_size_limit(&name, index, LIMIT_TIMEOUT)?;
            self.topics[index].asked = Some(now);
        }
        Ok(fit)
    }

    /// In a transactional outlet, the topic's codec. Its first record decides, and `wanted` is that one's.
    fn fix_codec(&mut self, index: usize, wanted: Codec, shared: &Shared) -> Result<Codec, KafkaError> {
        if let Some(codec) = self.topics[index].codec {
            return Ok(codec);
        }
        let (name, codec) =
            (self.topics[index].name.clone(), wanted.max(self.topics[index].limit.lock().transactional_codec));
        if codec > Codec::Configured {
            self.client(Profile::Configured, shared)?.native.configure_topic(&name, codec.settings())?;
        }
        Ok(*self.topics[index].codec.insert(codec))
    }

    /// Returns whether librdkafka had room for the record.
    fn produce(&mut self, topic: usize, record: &Record, route: &Route, shared: &Shared) -> Result<bool, KafkaError> {
        let client = self.client(route.profile, shared)?;
        let Err(error) = client.native.produce(record, route.partition, client.next_tag()) else { return Ok(true) };
        match error.code() {
            ErrorCode::QUEUE_FULL if client.is_idle() => {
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
            _ => Err(error),
        }
    }

    fn depart(&mut self, topic: usize, Waiting { record, receipt, .. }: Waiting, route: &Route, now: Instant) {
        let wire_size = record.wire_size();
        self.topics[topic].departed(wire_size, route.fit, route.profile);
        let doubtful = route.fit.doubtful.then(|| Box::new((record, route.codec)));
        if let Some(client) = self.clients.iter_mut().find(|client| client.profile == route.profile) {
            client.keep(InFlight { receipt, topic, wire_size, since: now, doubtful });
        }
    }

    /// The codec with which to send a record again at once, after it was too large with `tried`.
    fn next_codec(&self, topic: usize, record: &Record, tried: Codec, settings: &Settings) -> Option<Codec> {
        let codec = tried.stronger()?;
        if !settings.is_transactional {
            return Some(codec);
        }
        // The transaction is lost, and the codec will apply to all that transactions send to the
        // topic. So zstd, which not every consumer reads, is kept for dead letter topics.
        let is_allowed = codec == Codec::Gzip || record.is_dead_letter();
        if is_allowed && settings.family.limits.raise_transactional_codec(&self.topics[topic].limit, codec) {
            settings.family.retire_transactional_producers();
        }
        None
    }

    pub(super) fn reported(&mut self, profile: Profile, reports: Vec<(usize, Outcome)>, settings: &Settings) {
        let Some(client) = self.clients.iter().position(|client| client.profile == profile) else { return };
        let now = Instant::now();
        for (tag, outcome) in reports {
            let Some(InFlight { receipt, topic, wire_size, doubtful, .. }) = self.clients[client].take(tag) else {
                continue;
            };
            self.clients[client].has_sequence_gap |= outcome.as_ref().is_err_and(|error| error.code().get() > 0);
            let queue = &mut self.topics[topic];
            let batch = queue.landed(wire_size).unwrap_or(settings.batch_size);
            match (outcome, doubtful.map(|boxed| *boxed)) {
                (Ok(place), doubtful) => {
                    // A compressed record's size says nothing of whether the next will fit.
                    if !settings.compresses && doubtful.is_some_and(|(_, codec)| codec == Codec::Configured) {
                        queue.limit.lock().accepted(wire_size);
                    }
                    queue.last_acknowledged = Some(now);
                    self.settled.0.push((receipt, Ok(place)));
                }
                (Err(error), Some((record, tried))) if is_too_large(&error) => {
                    match self.next_codec(topic, &record, tried, settings) {
                        Some(codec) => self.send_again(topic, Waiting { record, receipt, since: now, codec }),
                        None => self.fail(topic, receipt, error),
                    }
                }
                (Err(error), _) => {
                    if is_too_large(&error) {
                        queue.limit.lock().refused(batch.min(settings.batch_size));
                    }
                    self.fail(topic, receipt, error);
                }
            }
        }
    }

    /// Nothing has overtaken a record that went alone, so it keeps its place.
    fn send_again(&mut self, topic: usize, send: Waiting) {
        self.backlog.extend(Some(topic).filter(|_| self.topics[topic].waiting.is_empty()));
        self.topics[topic].waiting.push_front(send);
    }

    pub(super) fn limit_read(&mut self, topic: usize, answer: Result<usize, KafkaError>, now: Instant) {
        if let Some(queue) = self.topics.get_mut(topic) {
            queue.asked = None;
            queue.limit.lock().answered(answer, now);
        }
    }

    /// Lets the records go on that waited for a topic's partitions to be counted, or fails them.
    pub(super) fn counted(&mut self, topic: usize, count: Result<NonZeroU32, KafkaError>) {
        self.topics[topic].partitions =
            count.as_ref().map_or(PartitionCount::Unknown, |count| PartitionCount::Known(*count));
        if let Err(error) = count {
            self.fail_waiting(&error, |index, record| index == topic && record.chosen_affinity().is_some());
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

    /// Gives up on the clients that `picks` names. Their records fail, and so do all that wait,
    /// which would otherwise be stored behind a gap.
    pub(super) fn abandon(&mut self, error: &KafkaError, picks: impl Fn(Profile) -> bool) {
        let abandoned: Vec<_> = self.clients.extract_if(.., |client| picks(client.profile)).collect();
        for InFlight { receipt, topic, wire_size, .. } in abandoned.into_iter().flat_map(Client::abandon) {
            self.topics[topic].landed(wire_size);
            self.fail(topic, receipt, error.clone());
        }
        self.topics.iter_mut().for_each(|topic| topic.asked = None);
        self.fail_waiting(error, |_, _| true);
    }

    fn fail(&mut self, topic: usize, receipt: Receipt, error: KafkaError) {
        let first = || Failures { count: 0, topic: self.topics[topic].name.clone(), error: error.clone() };
        self.failures.get_or_insert_with(first).count += 1;
        self.settled.0.push((receipt, Err(error)));
    }
}

struct Route {
    profile: Profile,
    codec: Codec,
    fit: Fit,
    partition: Option<Partition>,
}

/// A full queue is an error only if the record alone is too large for it.
fn is_too_large(error: &KafkaError) -> bool {
    matches!(error.code(), ErrorCode::MESSAGE_TOO_LARGE | RECORD_LIST_TOO_LARGE | ErrorCode::QUEUE_FULL)
}
