//! The gauges of a subscription group and of its partitions. Each stops reporting when it is dropped.

use std::time::Duration;

use super::REASONS;
use super::catalogue::{self, Labels, Metric, ScopedGauge};
use crate::model::message::{Offset, TopicPartition};
use crate::model::subscription::SubscriptionGroup;
use crate::telemetry::events::PauseReason;
use crate::telemetry::status::{OutageStatus, PartitionState};

const STATES: [(PartitionState, &str); 13] = [
    (PartitionState::Positioning, "positioning"),
    (PartitionState::Idle, "idle"),
    (PartitionState::Working, "working"),
    (PartitionState::Retrying, "retrying"),
    (PartitionState::Waiting, "waiting"),
    (PartitionState::Stuck, "stuck"),
    (PartitionState::Stalled, "stalled"),
    (PartitionState::Hung, "hung"),
    (PartitionState::Paused, "paused"),
    (PartitionState::Held, "held"),
    (PartitionState::WaitingForMemory, "waiting_for_memory"),
    (PartitionState::Leaving, "leaving"),
    (PartitionState::Quiet, "quiet"),
];

/// The figures of a partition's status that gauges show.
pub(crate) struct Reading {
    /// The route's index among the group's routes.
    pub(crate) route: usize,
    pub(crate) state: PartitionState,
    pub(crate) paused: Option<PauseReason>,
    pub(crate) stuck: bool,
    pub(crate) lag: Option<u64>,
    pub(crate) lag_time: Option<Duration>,
    pub(crate) remaining: Option<u64>,
    pub(crate) committed: Option<Offset>,
    pub(crate) failing_for: Duration,
    pub(crate) waiting: u64,
    pub(crate) deferred: u64,
    pub(crate) held_bytes: usize,
    pub(crate) running_jobs: usize,
}

type Figure = fn(&Reading) -> Option<f64>;

const OF_PARTITION: [(Metric, Figure); 9] = [
    (catalogue::LAG, |reading| reading.lag.map(|lag| lag as f64)),
    (catalogue::LAG_TIME, |reading| reading.lag_time.map(|age| age.as_secs_f64())),
    (catalogue::REMAINING, |reading| reading.remaining.map(|left| left as f64)),
    (catalogue::COMMITTED, |reading| reading.committed.map(|offset| offset.get() as f64)),
    (catalogue::PARTITION_HELD, |reading| Some(reading.held_bytes as f64)),
    (catalogue::FAILING, |reading| Some(reading.failing_for.as_secs_f64())),
    (catalogue::WAITING, |reading| Some(reading.waiting as f64)),
    (catalogue::IN_STORE, |reading| Some(reading.deferred as f64)),
    (catalogue::STUCK, |reading| Some(reading.stuck.into())),
];

pub(crate) struct PartitionGauges([(ScopedGauge, Figure); OF_PARTITION.len()]);

impl PartitionGauges {
    pub(crate) fn new(group: &SubscriptionGroup, partition: &TopicPartition) -> Self {
        let of_topic = Labels::of_group(group.consumer_group()).and("topic", partition.topic());
        let labels = of_topic.and("partition", partition.partition());
        Self(OF_PARTITION.map(|(metric, figure)| (metric.gauge(&labels), figure)))
    }

    pub(crate) fn show(&self, reading: &Reading) {
        self.0.iter().for_each(|(gauge, figure)| gauge.set(figure(reading)));
    }
}

/// The sums over one route's partitions, in the order of [`STATES`] and [`REASONS`].
#[derive(Clone, Default)]
pub(crate) struct Totals {
    states: [usize; STATES.len()],
    paused: [usize; REASONS.len()],
    jobs: usize,
    outage: Option<OutageStatus>,
}

impl Totals {
    pub(crate) fn new(outage: Option<OutageStatus>) -> Self {
        Self { outage, ..Self::default() }
    }

    fn figures(&self) -> impl Iterator<Item = Option<f64>> {
        let counts = self.states.into_iter().chain(self.paused).chain([self.jobs]).map(|count| Some(count as f64));
        let age = self.outage.as_ref().map_or(Duration::ZERO, |outage| outage.age);
        let times = [Some(age), self.outage.as_ref().and_then(|outage| outage.next_probe)];
        counts.chain(times.map(|time| time.map(|time| time.as_secs_f64())))
    }

    pub(crate) fn add(&mut self, reading: &Reading) {
        for (count, (state, _)) in self.states.iter_mut().zip(STATES) {
            *count += usize::from(state == reading.state);
        }
        for (count, (reason, _)) in self.paused.iter_mut().zip(REASONS) {
            *count += usize::from(Some(reason) == reading.paused);
        }
        self.jobs += reading.running_jobs;
    }
}

/// One route's gauges, in the order of its [`Totals`].
fn of_route(labels: &Labels) -> Vec<ScopedGauge> {
    let states = STATES.map(|(_, name)| catalogue::PARTITIONS.gauge(&labels.and("state", name)));
    let paused = REASONS.map(|(_, name)| catalogue::PAUSED.gauge(&labels.and("reason", name)));
    states
        .into_iter()
        .chain(paused)
        .chain([catalogue::JOBS, catalogue::OUTAGE, catalogue::NEXT_PROBE].map(|metric| metric.gauge(labels)))
        .collect()
}

pub(crate) struct GroupGauges {
    routes: Vec<ScopedGauge>,
    held: ScopedGauge,
    budget: ScopedGauge,
}

impl GroupGauges {
    /// Whether a recorder is installed. The `metrics` crate has no API for that. Its no-op recorder is a zero-sized
    /// static, whereas a user's zero-sized recorder is boxed, and so has a dangling address.
    pub(crate) fn has_recorder() -> bool {
        metrics::with_recorder(|recorder| {
            size_of_val(recorder) > 0 || std::ptr::from_ref(recorder).addr() == align_of_val(recorder)
        })
    }

    pub(crate) fn new(group: &SubscriptionGroup) -> Self {
        let labels = Labels::of_group(group.consumer_group());
        let of_client = labels.and("subscription_group", group.name());
        Self {
            routes: group.route_names().flat_map(|topic| of_route(&labels.and("topic", topic))).collect(),
            held: catalogue::HELD.gauge(&of_client),
            budget: catalogue::BUDGET.gauge(&of_client),
        }
    }

    /// `totals` are in the order of the group's routes.
    pub(crate) fn show(&self, totals: &[Totals], held: usize, budget: usize) {
        self.routes.iter().zip(totals.iter().flat_map(Totals::figures)).for_each(|(gauge, figure)| gauge.set(figure));
        self.held.set(held as f64);
        self.budget.set(budget as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_recorder_no_gauge_is_wanted() {
        assert!(!GroupGauges::has_recorder());
    }

    #[test]
    fn labels_are_the_names_that_status_has() {
        STATES.into_iter().for_each(|(state, name)| assert_eq!(serde_json::to_value(state).unwrap(), name));
        REASONS.into_iter().for_each(|(reason, name)| assert_eq!(serde_json::to_value(reason).unwrap(), name));
    }
}
