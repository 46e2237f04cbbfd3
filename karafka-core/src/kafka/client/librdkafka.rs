//! The [`ConsumerBackend`] of real Kafka. It translates, and decides nothing about the group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::REQUEST_TIMEOUT;
use super::backend::{BackendEvent, BackendState, Command, ConsumerBackend, Request};
use super::diagnosis::advise_on_strategy;
use super::fetch_states::FetchStates;
use super::settings::{ClientSettings, GroupProtocol};
use crate::kafka::ffi::{Event, Lookups, NativeConsumer, OnReady, Pinger, probe_partition, spawn_thread};
use crate::kafka::oauth;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::SeekTarget;
use crate::model::message::TopicPartition;
use crate::model::protocol::Drained;
use crate::model::statistics::Statistics;
use crate::model::wakeup::Wakeup;

/// The least time between two lookups of the strategy of a group that refuses this member.
const STRATEGY_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Librdkafka {
    // The partitions' queues must be dropped before the consumer.
    fetches: FetchStates,
    consumer: NativeConsumer,
    lookups: Lookups,
    pinger: Option<Pinger>,
    strategy_asked: Option<Instant>,
    settings: Arc<ClientSettings>,
    wakeup: Arc<Wakeup>,
}

impl Librdkafka {
    /// `wakeup` is woken whenever there is something to poll.
    pub(crate) fn new(settings: &Arc<ClientSettings>, wakeup: &Arc<Wakeup>) -> Result<Self, KafkaError> {
        let waker = Arc::clone(wakeup);
        let wake: OnReady = Arc::new(move || waker.wake());
        let consumer = NativeConsumer::new(settings.properties.to_client_config()?, Arc::clone(&wake))?;
        Ok(Self {
            fetches: FetchStates::new(Arc::clone(wakeup), settings.traits.protocol != GroupProtocol::Eager),
            lookups: Lookups::new(consumer.handle(), Arc::clone(&settings.group), wake),
            consumer,
            pinger: None,
            strategy_asked: None,
            settings: Arc::clone(settings),
            wakeup: Arc::clone(wakeup),
        })
    }

    pub(super) fn on_turn(&self, now: Instant) {
        self.consumer.handle().fetch_waits().on_turn(now);
    }

    /// librdkafka's error for a refused join doesn't name the group's assignment strategy, so the group is described
    /// before the error is reported. The refusals until the next lookup are left out.
    fn explain_strategy(&mut self, error: KafkaError) -> Option<BackendEvent> {
        if self.strategy_asked.is_some_and(|at| at.elapsed() < STRATEGY_INTERVAL) {
            return None;
        }
        self.strategy_asked = Some(Instant::now());
        let (settings, plain) = (Arc::clone(&self.settings), error.clone());
        let explain = move |protocol| advise_on_strategy(error, protocol, &settings.properties);
        self.lookups
            .group_protocol(explain, STRATEGY_INTERVAL)
            .err()
            .map(|_| BackendEvent::Error { error: plain, partition: None })
    }

    /// `None` for an event that is dealt with here.
    fn translate(&mut self, event: Event) -> Option<BackendEvent> {
        Some(match event {
            Event::Consumer(event) => event,
            Event::Other => return None,
            Event::Error { error, .. } if error.code() == ErrorCode::PARTITION_EOF => return None,
            Event::Error { error, .. }
                if error.code() == ErrorCode::INCONSISTENT_GROUP_PROTOCOL
                    && self.consumer.handle().fatal_error().is_none() =>
            {
                return self.explain_strategy(error);
            }
            Event::Error { error, partition } => {
                oauth::replace_if_refused(
                    &error,
                    self.settings.tokens.is_some(),
                    &self.settings.properties,
                    self.consumer.handle(),
                );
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
                oauth::refresh(self.settings.tokens.as_ref(), &self.settings.properties, self.consumer.handle());
                return None;
            }
            // The seek that this causes fetches the dropped message again.
            Event::Stray(partition) => {
                self.fetches.update(&partition, None, None);
                return None;
            }
        })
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
        if let Some(answer) = self.lookups.poll() {
            return Some(answer);
        }
        if self.settings.traits.protocol == GroupProtocol::Consumer {
            let mut notes = self.consumer.handle().notes().lock();
            if std::mem::take(&mut notes.lost_heartbeat) {
                return Some(BackendEvent::HeartbeatTimedOut);
            } else if std::mem::take(&mut notes.has_met_a_broker) && !notes.supported.has_kip_848() {
                let error =
                    KafkaError::new(ErrorCode::UNSUPPORTED_FEATURE, "the broker lacks the group protocol of KIP-848");
                return Some(BackendEvent::Error { error: error.into_fatal(), partition: None });
            }
        }
        self.pinger.as_ref()?.poll().map(BackendEvent::Pong)
    }

    fn take_readable(&mut self) -> Vec<TopicPartition> {
        self.fetches.take_readable()
    }

    fn state(&self, with_member: bool) -> BackendState {
        // The loss is read after the member, since librdkafka doesn't rejoin until a loss has been answered.
        BackendState {
            member: with_member.then(|| self.consumer.group_metadata()).flatten(),
            assignment_lost: self.consumer.assignment_lost(),
            has_events: self.consumer.has_events(),
            has_fatal_error: self.consumer.handle().fatal_error().is_some(),
            is_closed: self.consumer.is_closed(),
        }
    }

    fn execute(&mut self, command: Command) -> Result<(), KafkaError> {
        let Self { consumer, lookups, settings, .. } = self;
        match command {
            Command::Subscribe(topics) => consumer.subscribe(&topics)?,
            Command::Unsubscribe => consumer.unsubscribe()?,
            Command::Assign(partitions) => self.fetches.assign(consumer, &partitions)?,
            Command::Unassign(partitions) => self.fetches.unassign(consumer, &partitions)?,
            Command::Fetch { partition, enabled, from } => self.fetches.update(&partition, enabled, from.as_ref()),
            Command::ForgetPosition(partition) => self.fetches.forget_position(&partition),
            Command::Send { id, request, timeout } => match request {
                Request::Commit(commits) => consumer.commit(id, &commits)?,
                Request::Committed(partitions) => lookups.commits(id, partitions, timeout)?,
                Request::Partitions(topic) => lookups.partitions(id, topic, timeout)?,
                Request::Ping(topic) => lookups.commits(id, vec![probe_partition(&topic)], timeout)?,
                Request::Offsets(of) => consumer.find_offsets(id, of, settings.traits.read_committed, timeout)?,
                Request::HighWatermark(of) => consumer.find_offsets(id, vec![(of, SeekTarget::End)], false, timeout)?,
            },
            Command::RefreshMetadata { query, timeout } => lookups.metadata(query, timeout)?,
            Command::StartPinging { topic, interval } => match &self.pinger {
                Some(pinger) => pinger.set_interval(interval),
                None => self.pinger = Some(Pinger::start(consumer.handle(), &topic, interval)?),
            },
            Command::StopPinging => self.pinger = None,
            Command::FindSessionSettings => {
                consumer.find_session_settings(settings.group.consumer_group(), REQUEST_TIMEOUT)?
            }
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
        let _ = spawn_thread("karafka-close", move || drop((self, alive)));
        let _ = ended.recv_deadline(deadline);
    }
}
