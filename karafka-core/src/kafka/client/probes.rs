//! Two questions that the client asks because librdkafka reports nothing: whether an outage is over,
//! and whether the topics of a KIP-848 subscription exist.

use std::time::{Duration, Instant};

use super::PROBE_INTERVAL;
use super::backend::{Command, Request};
use super::membership::GroupMembership;
use super::outputs::{OUTAGE_PROBE, Outputs, TOPIC_CHECK};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{SeekTarget, Topic, TopicPartition};
use crate::model::protocol::Answer;

/// How long after subscribing the topics without an assigned partition are checked.
const TOPIC_CHECK_DELAY: Duration = Duration::from_secs(2);

/// Whether every broker is down, or refuses the credentials.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Outage {
    #[default]
    None,
    ProbeAt(Instant),
    Probing,
}

impl Outage {
    pub(super) fn is_on(self) -> bool {
        self != Self::None
    }

    pub(super) fn on_error(&mut self, error: &KafkaError, now: Instant) {
        if [ErrorCode::ALL_BROKERS_DOWN, ErrorCode::AUTHENTICATION].contains(&error.code()) && !self.is_on() {
            *self = Self::ProbeAt(now + PROBE_INTERVAL);
        }
    }

    pub(super) fn deadline(self) -> Option<Instant> {
        if let Self::ProbeAt(at) = self { Some(at) } else { None }
    }

    pub(super) fn probe_if_due(&mut self, membership: &GroupMembership, now: Instant, out: &mut Outputs) {
        if self.deadline().is_some_and(|at| at <= now) {
            let subscribed = || membership.subscription().first().map(|topic| TopicPartition::new(topic, 0));
            let any = membership.assigned().first().cloned().or_else(subscribed);
            out.send(OUTAGE_PROBE, Request::Offsets(Vec::from_iter(any.map(|partition| (partition, SeekTarget::End)))));
            *self = Self::Probing;
        }
    }

    pub(super) fn on_probe_answered(&mut self, answer: &Answer, now: Instant) {
        let reached = answer.iter().flatten().any(|(_, found)| found.is_ok());
        *self = if reached { Self::None } else { Self::ProbeAt(now + PROBE_INTERVAL) };
    }
}

/// A KIP-848 group doesn't say that a subscribed topic is missing.
#[derive(Default)]
pub(super) struct TopicCheck(Option<Instant>);

impl TopicCheck {
    pub(super) fn schedule(&mut self, now: Instant) {
        self.0 = Some(now + TOPIC_CHECK_DELAY);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.0
    }

    pub(super) fn send_if_due(
        &mut self,
        named: &[Topic],
        membership: &GroupMembership,
        now: Instant,
        out: &mut Outputs,
    ) {
        if self.0.take_if(|at| *at <= now).is_none() {
            return;
        }
        for topic in named.iter().filter(|topic| membership.assigned().iter().all(|ours| ours.topic() != *topic)) {
            let request = Request::Offsets(vec![(TopicPartition::new(topic, 0), SeekTarget::End)]);
            out.command(Command::Send { id: TOPIC_CHECK, request, timeout: TOPIC_CHECK_DELAY });
        }
    }

    /// Returns the errors to report.
    pub(super) fn on_answer(&mut self, answer: Answer, now: Instant) -> Vec<KafkaError> {
        let entries = answer.inspect_err(|_| self.schedule(now)).unwrap_or_default();
        let missing = entries.into_iter().filter_map(|(partition, result)| {
            let error = result.err().filter(|error| !error.code().means_no_answer())?;
            Some(error.during(format_args!("subscribed topic not available: {}", partition.topic())))
        });
        missing.collect()
    }
}
