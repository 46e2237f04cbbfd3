//! Handles delivery reports, and the results of lookups.

use std::num::NonZeroU32;
use std::time::Instant;

use super::{Dispatcher, Outcome, is_too_large};
use crate::kafka::producer_backend::client::{InFlight, Profile};
use crate::kafka::producer_backend::codec::Codec;
use crate::kafka::producer_backend::settings::Settings;
use crate::kafka::producer_backend::topic::{PartitionCount, Waiting};
use crate::model::error::KafkaError;

impl Dispatcher {
    pub(crate) fn on_delivery_reports(
        &mut self,
        profile: Profile,
        reports: Vec<(usize, Outcome)>,
        settings: &Settings,
    ) {
        let Some(client) = self.clients.iter().position(|client| client.profile == profile) else { return };
        let now = Instant::now();
        for (tag, outcome) in reports {
            let Some(sent) = self.clients[client].in_flight.try_remove(tag) else { continue };
            let InFlight { receipt, topic, wire_size, oversized, .. } = sent;
            self.clients[client].has_sequence_gap |= outcome.as_ref().is_err_and(|error| error.code().get() > 0);
            let outcome = outcome.map_err(|error| self.clients[client].native.handle().with_cause(error));
            let queue = &mut self.topics[topic];
            let batch = queue.remove_in_flight(wire_size).unwrap_or(settings.batch_size);
            match (outcome, oversized.map(|boxed| *boxed)) {
                (Ok(position), oversized) => {
                    // A compressed record's size says nothing of whether the next will fit.
                    if !settings.compresses && oversized.is_some_and(|(_, codec)| codec == Codec::Configured) {
                        queue.limit.lock().accepted(wire_size);
                    }
                    queue.last_acknowledged = Some(now);
                    self.settled.push((receipt, Ok(position)));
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

    /// The record was the topic's only one in flight, so resending it from the queue's front keeps the order.
    fn send_again(&mut self, topic: usize, send: Waiting) {
        self.backlog.extend(Some(topic).filter(|_| self.topics[topic].waiting.is_empty()));
        self.topics[topic].waiting.push_front(send);
    }

    pub(crate) fn on_size_limit(&mut self, topic: usize, answer: Result<usize, KafkaError>, now: Instant) {
        if let Some(queue) = self.topics.get_mut(topic) {
            queue.requested_at = None;
            queue.limit.lock().on_response(answer, now);
        }
    }

    /// Stores a topic's partition count. If the lookup failed, so do the records that waited for it.
    pub(super) fn on_partition_count(&mut self, topic: usize, count: Result<NonZeroU32, KafkaError>) {
        self.topics[topic].partitions =
            count.as_ref().map_or(PartitionCount::Unknown, |count| PartitionCount::Known(*count));
        if let Err(error) = count {
            self.fail_waiting(&error, |index, record| index == topic && record.chosen_affinity().is_some());
        }
    }
}
