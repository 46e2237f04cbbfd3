//! Turns a process's snapshots into its reports and its history. It is given the time, and does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use super::record::{Change, Kind};
use super::report::{
    BlockerReport, HISTORY, History, OutageReport, PartitionReport, Report, RouteHistory, RouteReport, SAMPLE_INTERVAL,
    Sample, TopicReport,
};
use super::values::{ProcessId, RouteId, Seconds, Time, shortened};
use crate::model::message::TopicPartition;
use crate::telemetry::status::{OutageStatus, PartitionStatus, RouteStatus, Snapshot};

/// The times over which a route's rate and its drain are measured. End offsets are up to 5 s old, so the drain needs longer.
const RATE_WINDOW: Duration = Duration::from_secs(10);
const DRAIN_WINDOW: Duration = Duration::from_secs(30);
/// Readings that follow sooner than this are not kept, however many people are looking.
const SHORTEST_STEP: Duration = Duration::from_millis(500);
/// Below Kafka's default limit of 1 MB.
const LARGEST_RECORD: usize = 900_000;

/// The name that a state or a phase has in JSON.
pub(crate) fn name_of(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}

/// What is remembered of an owned partition.
#[derive(Clone, Copy)]
struct Tenure {
    since: Time,
    backlog: Option<u64>,
    blocked_since: Option<Time>,
}

/// A route's totals since the process started.
#[derive(Clone, Copy)]
struct Reading {
    time: Time,
    done: u64,
    /// By how much its partitions' backlogs have shrunk while it owned them.
    drained: f64,
}

#[derive(Default)]
struct RouteTrack {
    tenures: BTreeMap<TopicPartition, Tenure>,
    drained: f64,
    readings: VecDeque<Reading>,
    /// The figures of a sample as of the last report, but with all that is done.
    totals: [u64; 4],
    /// What was done at the last sample.
    sampled: u64,
    samples: VecDeque<Sample>,
}

impl RouteTrack {
    fn partition(&mut self, status: &PartitionStatus, before: Option<Tenure>, now: Time) -> PartitionReport {
        let blocker = status.blocker.clone().map(|blocker| {
            // Without this the time would waver from report to report, and with it the order of the page's rows.
            let is_same =
                |old: &Time| old.since(now - blocker.age).max((now - blocker.age).since(*old)) < SHORTEST_STEP;
            Box::new(BlockerReport {
                since: before.and_then(|it| it.blocked_since).filter(is_same).unwrap_or(now - blocker.age),
                next_retry: blocker.next_retry.map(|wait| now + wait),
                offset: blocker.offset,
                lane: blocker.lane,
                key: blocker.key,
                attempts: blocker.attempts,
                error: blocker.error,
                remedy: blocker.remedy,
            })
        });
        let report = PartitionReport {
            partition: status.partition.partition(),
            state: name_of(status.state),
            owned_since: before.map_or(now, |it| it.since),
            paused: status.paused.map(name_of),
            committed: status.committed,
            done_until: status.done_until,
            end: status.end,
            lag_time: status.lag_time.map(Seconds),
            remaining: status.remaining,
            waiting: status.waiting,
            deferred: status.deferred,
            held_bytes: status.held_bytes,
            memory_full: status.memory_full,
            running_jobs: status.running_jobs,
            blocker,
            error: status.error.clone(),
        };
        let (backlog, blocked_since) = (report.backlog(), report.blocker.as_ref().map(|it| it.since));
        self.drained += before.and_then(|it| it.backlog).zip(backlog).map_or(0.0, |(old, new)| old as f64 - new as f64);
        self.tenures.insert(status.partition.clone(), Tenure { since: report.owned_since, backlog, blocked_since });
        report
    }

    /// The change of a figure in a second, since the last reading that is older than `window`, or else the first.
    fn slope(&self, now: Reading, window: Duration, figure: fn(&Reading) -> f64) -> Option<f64> {
        let then = self.readings.iter().rfind(|then| then.time <= now.time - window).or(self.readings.front())?;
        let elapsed = Some(now.time.since(then.time)).filter(|elapsed| *elapsed >= SHORTEST_STEP)?;
        Some(((figure(&now) - figure(then)) / elapsed.as_secs_f64() * 100.0).round() / 100.0)
    }

    fn report(&mut self, id: RouteId, route: &RouteStatus, owned: &[&PartitionStatus], now: Time) -> RouteReport {
        let counted = |(topic, count): (&_, &i32)| {
            (Clone::clone(topic), TopicReport { partition_count: *count, ..Default::default() })
        };
        let mut topics = BTreeMap::from_iter(route.partition_counts.iter().map(counted));
        let before = std::mem::take(&mut self.tenures);
        for status in owned {
            let report = self.partition(status, before.get(&status.partition).copied(), now);
            topics.entry(status.partition.topic().clone()).or_default().partitions.push(report);
        }
        let reading = Reading { time: now, done: route.done, drained: self.drained };
        let rate = self.slope(reading, RATE_WINDOW, |it| it.done as f64).unwrap_or(0.0);
        let drain = self.slope(reading, DRAIN_WINDOW, |it| it.drained);
        self.readings.retain(|then| (now - 3 * DRAIN_WINDOW..=now).contains(&then.time));
        if self.readings.back().is_none_or(|last| now.since(last.time) >= SHORTEST_STEP) {
            self.readings.push_back(reading);
        }
        let sum = |figure: fn(&PartitionStatus) -> u64| owned.iter().map(|it| figure(it)).sum();
        let counted = sum(|it| it.remaining.is_some().into());
        self.totals = [route.done, sum(|it| it.remaining.unwrap_or(0)), sum(|it| it.deferred), counted];
        RouteReport {
            id,
            dead_letter_queue: route.dead_letter_queue.clone(),
            concurrency: route.concurrency,
            manually_assigned: route.is_manually_assigned,
            rate,
            drain,
            outage: None,
            topics,
        }
    }
}

#[derive(Default)]
pub(crate) struct Reporter {
    routes: BTreeMap<RouteId, RouteTrack>,
    last_slot: Option<Time>,
}

impl Reporter {
    pub(crate) fn routes(&mut self, Snapshot { status, routes, .. }: &Snapshot, now: Time) -> Vec<RouteReport> {
        let mut owned = BTreeMap::<_, Vec<_>>::new();
        for partition in &status.partitions {
            owned.entry((&*partition.consumer_group, partition.partition.topic())).or_default().push(partition);
        }
        let report = |route: &RouteStatus| {
            let (id, group) = (RouteId::new(&route.name, &route.consumer_group), &*route.consumer_group);
            let others = route.partition_counts.keys().filter(|topic| **topic != route.name);
            let topics = [&route.name].into_iter().chain(others).filter_map(|topic| owned.get(&(group, topic)));
            let owned = Vec::from_iter(topics.flatten().copied());
            let outage = status.outages.iter().find(|it| it.route == route.name && it.consumer_group == group);
            let report = self.routes.entry(id.clone()).or_default().report(id, route, &owned, now);
            RouteReport { outage: outage.map(|outage| outage_report(outage, now)), ..report }
        };
        routes.iter().map(report).collect()
    }

    /// Takes a sample from the last report, if that was the first since a sample became due. The time in which a process
    /// starts has none, since its partitions' earlier owner has counted them.
    pub(crate) fn sample(&mut self, now: Time) -> Option<History> {
        let slot = now.rounded_down(SAMPLE_INTERVAL);
        self.last_slot.replace(slot).filter(|last| *last < slot)?;
        let history = |(id, track): (&RouteId, &mut RouteTrack)| {
            let [done, remaining, deferred, partitions] = track.totals;
            let finished = done.saturating_sub(std::mem::replace(&mut track.sampled, done));
            track.samples.retain(|sample| (slot - HISTORY..slot).contains(&sample.0));
            track.samples.push_back(Sample(slot, finished, remaining, deferred, partitions));
            RouteHistory { id: id.clone(), samples: track.samples.iter().copied().collect() }
        };
        Some(History { routes: self.routes.iter_mut().map(history).collect() }).filter(|it| !it.routes.is_empty())
    }
}

fn outage_report(outage: &OutageStatus, now: Time) -> OutageReport {
    let next_probe = outage.next_probe.map(|wait| now + wait);
    OutageReport { since: outage.since.into(), error: outage.error.clone(), recovering: outage.recovering, next_probe }
}

/// A report as a record that a broker takes. An outage can give each of thousands of partitions a long error, so texts go
/// first, and then figures, until the state and the remaining work are all that is left of a partition.
pub(crate) fn report_record(mut report: Report) -> Change {
    const KEPT_WHOLE: usize = 20;
    let shorten = |text: &mut Option<String>| *text = text.as_deref().map(|text| shortened(text, 60));
    let steps: [&dyn Fn(&mut PartitionReport); 3] = [
        &|it| {
            it.blocker
                .iter_mut()
                .flat_map(|it| [&mut it.error, &mut it.remedy])
                .chain([&mut it.error])
                .for_each(shorten)
        },
        &|it| (it.blocker, it.error) = (None, None),
        &|it| {
            let (partition, state, remaining) = (it.partition, std::mem::take(&mut it.state), it.remaining);
            *it = PartitionReport { partition, state, remaining, deferred: it.deferred, ..Default::default() };
        },
    ];
    let mut record = Change::put(Kind::Report, &report.process.id, &report);
    for step in steps {
        if record.size() <= LARGEST_RECORD {
            break;
        }
        let topics = report.routes.iter_mut().flat_map(|route| route.topics.values_mut());
        let mut partitions = Vec::from_iter(topics.flat_map(|topic| &mut topic.partitions));
        partitions.sort_by_key(|it| it.blocker.as_ref().map_or(Time::NEVER, |blocker| blocker.since));
        partitions.into_iter().skip(KEPT_WHOLE).for_each(step);
        record = Change::put(Kind::Report, &report.process.id, &report);
    }
    record
}

/// With more than about a hundred routes, the history is shorter.
pub(crate) fn history_record(process: &ProcessId, mut history: History) -> Change {
    loop {
        let record = Change::put(Kind::History, process, &history);
        if record.size() <= LARGEST_RECORD || history.routes.iter().all(|route| route.samples.len() < 4) {
            return record;
        }
        history.routes.iter_mut().for_each(|route| drop(route.samples.drain(..route.samples.len() / 4)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_ten_thousand_failing_partitions_fits_and_keeps_each_and_the_oldest_error() {
        let partition = |number: i32| {
            let (error, since) = (Some("é".repeat(1000)), Time::from(f64::from(20_000 - number)));
            let blocker = Some(Box::new(BlockerReport { error, since, ..Default::default() }));
            let (state, end, remaining) = ("retrying".into(), Some(1_000_000_000.into()), Some(1000));
            let (partition, committed, owned_since) = (number.into(), end, Time::now());
            PartitionReport { partition, state, end, committed, remaining, owned_since, blocker, ..Default::default() }
        };
        let mut route: RouteReport = serde_json::from_str(r#"{"route":"orders","consumer_group":"shop"}"#).unwrap();
        route.topics.entry("orders".into()).or_default().partitions.extend((0..10_000).map(partition));
        let record = report_record(Report { routes: vec![route], ..Default::default() });
        assert!(record.size() <= LARGEST_RECORD, "{}", record.size());
        let read: Report = serde_json::from_slice(&record.value.unwrap()).unwrap();
        let partitions = &read.routes[0].topics["orders"].partitions;
        assert!(partitions.len() == 10_000 && partitions.iter().all(|it| it.remaining == Some(1000)));
        assert_eq!(partitions[9_999].blocker, partition(9_999).blocker);
    }
}
