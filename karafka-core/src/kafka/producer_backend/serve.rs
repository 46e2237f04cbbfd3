//! The thread that polls a backend's clients, and enforces its timeouts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Shared;
use super::client::{InFlight, Profile};
use super::dispatch::GRACE;
use crate::kafka::ffi::{Event, NativeProducer, ProducerEvent};
use crate::kafka::oauth;
use crate::model::error::{ErrorCode, KafkaError};
use crate::telemetry::events::{ErrorEvent, ErrorKind};

/// How often timeouts are checked.
const TICK: Duration = Duration::from_secs(1);

impl Shared {
    /// Returns once the backend is closed, and has settled every record.
    pub(super) fn serve(self: &Arc<Self>) {
        let mut checked_at = Instant::now();
        loop {
            let seen = self.wakeup.count();
            let clients: Vec<_> = self.change(|state| {
                state.dispatcher.clients.iter().map(|client| (client.profile, Arc::clone(&client.native))).collect()
            });
            clients.into_iter().for_each(|(profile, native)| self.serve_events(profile, native));
            let now = Instant::now();
            if now - checked_at >= TICK {
                self.replace_hung(now);
                checked_at = now;
            }
            let (deadline, is_idle) = self.change(|state| {
                state.dispatcher.send_waiting(now, self);
                (state.closing.as_ref().map(|closing| closing.deadline), state.dispatcher.is_idle())
            });
            if deadline.is_some_and(|deadline| is_idle || now >= deadline) {
                return self.fail_unacknowledged();
            }
            self.wakeup.wait(seen, deadline.map_or(now + TICK, |deadline| deadline.min(now + TICK)));
        }
    }

    fn serve_events(self: &Arc<Self>, profile: Profile, native: Arc<NativeProducer>) {
        let mut fatal = None;
        while let Some(event) = native.poll() {
            match event {
                ProducerEvent::Reports(reports) => self.change(|state| {
                    state.dispatcher.on_delivery_reports(profile, reports, &self.settings);
                    // Send from inside the loop, which may not end for as long as other topics are busy.
                    state.dispatcher.send_waiting(Instant::now(), self);
                }),
                ProducerEvent::SizeLimit { tag, result } => {
                    self.change(|state| state.dispatcher.on_size_limit(tag, result, Instant::now()));
                }
                ProducerEvent::Other(Event::Error { error, .. }) => match native.handle().fatal_error() {
                    Some(error) => fatal = Some(self.diagnose(profile, native.handle().with_cause(error))),
                    None => {
                        oauth::replace_if_refused(
                            &error,
                            self.settings.tokens.is_some(),
                            &self.settings.properties,
                            native.handle(),
                        );
                        self.settings.source.report(ErrorEvent::new(ErrorKind::PRODUCER, self.diagnose(profile, error)))
                    }
                },
                ProducerEvent::Other(Event::TokenWanted) => {
                    oauth::refresh(self.settings.tokens.as_ref(), &self.settings.properties, native.handle())
                }
                ProducerEvent::Other(_) => {}
            }
        }
        // Destroying a client blocks, so this thread must not hold the last reference once the client is abandoned.
        drop(native);
        fatal.into_iter().for_each(|error| self.abandon_client(profile, error));
    }

    fn diagnose(&self, profile: Profile, error: KafkaError) -> KafkaError {
        self.change(|state| match state.dispatcher.clients.iter_mut().find(|client| client.profile == profile) {
            Some(client) => client.diagnosis.explain(error, &self.settings.properties),
            None => error,
        })
    }

    /// Replaces each client that has given no delivery report for a record well after `message.timeout.ms`.
    fn replace_hung(&self, now: Instant) {
        let limit = self.settings.message_timeout + GRACE;
        let hung: Vec<_> = self.change(|state| {
            let is_late = |(_, record): (_, &InFlight)| now.saturating_duration_since(record.since) > limit;
            let clients = state.dispatcher.clients.iter();
            clients.filter(|client| client.in_flight.iter().any(is_late)).map(|client| client.profile).collect()
        });
        for profile in hung {
            let why = format!("librdkafka has given no delivery report for a record in {limit:?}");
            self.abandon_client(profile, KafkaError::new(ErrorCode::TIMED_OUT, why));
        }
    }

    pub(super) fn abandon_client(&self, profile: Profile, error: KafkaError) {
        self.change(|state| {
            // A replacement client would not be part of the open transaction, so the backend closes instead.
            if self.settings.is_transactional {
                state.begin_close(Instant::now(), error.clone());
            }
            state.dispatcher.abandon(&error, |other| other == profile);
        });
        self.wakeup.wake();
        let event = ErrorEvent::new(ErrorKind::PRODUCER, error);
        self.settings
            .source
            .report(event.with_consequence("unacknowledged sends fail, and the next send creates a new producer"));
    }
}
