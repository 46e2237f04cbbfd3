//! The [`ConsumerBackend`] of real Kafka. It translates, and decides nothing about the group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::REQUEST_TIMEOUT;
use super::backend::{BackendEvent, BackendState, Command, ConsumerBackend, Request};
use super::fetch_states::FetchStates;
use super::settings::{ClientSettings, GroupProtocol};
use crate::kafka::ffi::{Event, NativeConsumer, Pinger};
use crate::kafka::oauth;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{SeekTarget, TopicPartition, epoch_millis};
use crate::model::protocol::{Drained, RequestId};
use crate::model::statistics::Statistics;
use crate::model::wakeup::Wakeup;

pub(crate) struct Librdkafka {
    // The partitions' queues must be dropped before the consumer.
    fetches: FetchStates,
    consumer: NativeConsumer,
    pinger: Option<Pinger>,
    settings: Arc<ClientSettings>,
    wakeup: Arc<Wakeup>,
}

impl Librdkafka {
    /// `wakeup` is woken whenever there is something to poll.
    pub(crate) fn new(settings: &Arc<ClientSettings>, wakeup: &Arc<Wakeup>) -> Result<Self, KafkaError> {
        let waker = Arc::clone(wakeup);
        Ok(Self {
            fetches: FetchStates::new(Arc::clone(wakeup), settings.traits.protocol != GroupProtocol::Eager),
            consumer: NativeConsumer::new(settings.properties.to_config()?, Box::new(move || waker.wake()))?,
            pinger: None,
            settings: Arc::clone(settings),
            wakeup: Arc::clone(wakeup),
        })
    }

    /// `None` for an event that is dealt with here.
    fn translate(&mut self, event: Event) -> Option<BackendEvent> {
        Some(match event {
            Event::Assign(partitions) => BackendEvent::Assign(partitions),
            Event::Revoke(partitions) => BackendEvent::Revoke(partitions),
            Event::Answer { request: 0, .. } | Event::Other => return None,
            Event::Answer { request, result } => BackendEvent::Answer { id: RequestId(request), result },
            Event::Metadata(result) => BackendEvent::Metadata(result),
            Event::SessionSettings(result) => BackendEvent::SessionSettings(result),
            Event::Error { error, .. } if error.code() == ErrorCode::PARTITION_EOF => return None,
            Event::Error { error, partition } => {
                // The event of a fatal error carries the code of its cause, like any other.
                let fatal = self.consumer.handle().fatal_error();
                let fatal = fatal.filter(|fatal| [fatal.code(), ErrorCode::FATAL].contains(&error.code()));
                BackendEvent::Error { error: fatal.unwrap_or(error), partition }
            }
            Event::Statistics(json) => match Statistics::parse(&json, self.settings.traits.read_committed) {
                Ok(statistics) => BackendEvent::Statistics(statistics),
                Err(error) => {
                    let text = format!("cannot read librdkafka's statistics: {error}");
                    BackendEvent::Error { error: KafkaError::new(ErrorCode::FAILED, text), partition: None }
                }
            },
            Event::TokenWanted => {
                oauth::refresh(self.settings.tokens.as_ref(), self.consumer.handle());
                return None;
            }
            // The seek that this causes fetches the dropped message again.
            Event::Stray(partition) => {
                self.fetches.update(&partition, None, None);
                return None;
            }
        })
    }

    fn send(&self, RequestId(id): RequestId, request: Request, timeout: Duration) -> Result<(), KafkaError> {
        let (consumer, group) = (&self.consumer, self.settings.group.consumer_group());
        match request {
            Request::Commit(commits) => consumer.commit(id, &commits),
            Request::Committed(partitions) => consumer.find_committed(id, group, &partitions, timeout),
            Request::Partitions(topic) => consumer.find_partitions(id, &topic, timeout),
            Request::Ping(topic) => consumer.ping_coordinator(id, group, &topic, timeout),
            Request::Offsets(targets) => {
                let timestamps = targets.iter().map(|(partition, target)| match *target {
                    SeekTarget::Start => (partition, -2),
                    SeekTarget::Time(time) => (partition, epoch_millis(time)),
                    SeekTarget::End | SeekTarget::Offset(_) => (partition, -1),
                });
                consumer.find_offsets(id, timestamps, self.settings.traits.read_committed, timeout)
            }
        }
    }
}

impl ConsumerBackend for Librdkafka {
    fn name(&self) -> String {
        self.consumer.handle().name()
    }

    fn poll(&mut self) -> Option<BackendEvent> {
        while let Some(event) = self.consumer.poll() {
            if let Some(event) = self.translate(event) {
                return Some(event);
            }
        }
        if self.settings.traits.protocol == GroupProtocol::Consumer && self.consumer.handle().take_lost_heartbeat() {
            return Some(BackendEvent::HeartbeatTimedOut);
        }
        self.pinger.as_ref()?.pongs().next().map(BackendEvent::Pong)
    }

    fn take_readable(&mut self) -> Vec<TopicPartition> {
        self.fetches.take_readable()
    }

    fn state(&self, with_member: bool) -> BackendState {
        // The loss is read after the member, since librdkafka doesn't rejoin until a loss has been answered.
        BackendState {
            member: with_member.then(|| self.consumer.group_metadata().ok()).flatten(),
            assignment_lost: self.consumer.assignment_lost(),
            has_events: self.consumer.has_events(),
            has_fatal_error: self.consumer.handle().fatal_error().is_some(),
            is_closed: self.consumer.is_closed(),
        }
    }

    fn execute(&mut self, command: Command) -> Result<(), KafkaError> {
        let (consumer, group) = (&self.consumer, &self.settings.group);
        match command {
            Command::Subscribe(topics) => consumer.subscribe(&topics)?,
            Command::Unsubscribe => consumer.unsubscribe()?,
            Command::Assign(partitions) => self.fetches.assign(consumer, &partitions)?,
            Command::Unassign(partitions) => self.fetches.unassign(consumer, &partitions)?,
            Command::Fetch { partition, enabled, from } => self.fetches.update(&partition, enabled, from.as_ref()),
            Command::ForgetPosition(partition) => self.fetches.forget_position(&partition),
            Command::Send { id, request, timeout } => self.send(id, request, timeout)?,
            Command::RefreshMetadata { query, timeout } => {
                consumer.refresh_metadata(query, Arc::clone(group), timeout)?
            }
            Command::StartPinging { topic, interval } => match &self.pinger {
                Some(pinger) => pinger.set_interval(interval),
                None => self.pinger = Some(Pinger::start(consumer.handle(), &topic, interval)?),
            },
            Command::StopPinging => self.pinger = None,
            Command::FindSessionSettings => consumer.find_session_settings(group.consumer_group(), REQUEST_TIMEOUT)?,
            Command::Close => consumer.begin_close()?,
        }
        Ok(())
    }

    fn drain(
        &mut self,
        partition: &TopicPartition,
        max_messages: usize,
        max_bytes: usize,
    ) -> (Drained, Vec<KafkaError>) {
        self.fetches.drain(partition, max_messages, max_bytes)
    }

    fn sync(&mut self, may_reassign: bool, now: Instant) -> Result<(), KafkaError> {
        self.fetches.sync(&self.consumer, may_reassign, now)
    }

    fn deadline(&self, now: Instant) -> Option<Instant> {
        self.fetches.deadline(now)
    }

    fn recreate(&mut self) -> Result<(), KafkaError> {
        let new = Self::new(&self.settings, &self.wakeup)?;
        std::mem::replace(self, new).destroy(Instant::now());
        Ok(())
    }

    /// librdkafka's own destruction has no deadline, so it runs on a thread that can be abandoned.
    fn destroy(self, deadline: Instant) {
        let (alive, ended) = crossbeam_channel::bounded::<()>(0);
        // If no thread can be had, the consumer is dropped here.
        let _ = std::thread::Builder::new().name("karafka-close".into()).spawn(move || drop((self, alive)));
        let _ = ended.recv_deadline(deadline);
    }
}
