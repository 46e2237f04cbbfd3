//! The fleet's last hour, added up from its processes' samples.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::fleet::report::{HISTORY, RouteHistory, SAMPLE_INTERVAL, Sample};
use crate::fleet::values::Time;

/// The time that a sample takes to arrive from every process.
const SAMPLE_DELAY: Duration = Duration::from_secs(2);
/// Partitions that nobody has counted for longer than this are taken to be gone, and not to be between two owners.
const LONGEST_HANDOVER: Duration = Duration::from_secs(120);

#[derive(Debug, Default, Serialize)]
pub(crate) struct Point {
    time: Time,
    rate: f64,
    remaining: u64,
    deferred: u64,
    #[serde(skip)]
    partitions: u64,
}

/// A time at which a dead process's partitions had no owner is left out, or its backlog would look like a recovery.
pub(super) fn points<'a>(routes: impl Iterator<Item = &'a RouteHistory>, now: Time) -> Vec<Point> {
    let mut sums = BTreeMap::<_, Point>::new();
    let samples = routes.flat_map(|route| &route.samples);
    for &Sample(time, finished, remaining, deferred, partitions) in samples {
        if (now - HISTORY..now - SAMPLE_DELAY).contains(&time) {
            let point = sums.entry(time).or_insert(Point { time, ..Point::default() });
            point.rate += finished as f64 / SAMPLE_INTERVAL.as_secs_f64();
            point.remaining = point.remaining.saturating_add(remaining);
            point.deferred = point.deferred.saturating_add(deferred);
            point.partitions = point.partitions.saturating_add(partitions);
        }
    }
    let mut points = Vec::<Point>::new();
    for point in sums.into_values() {
        let lacks_some =
            |last: &Point| point.partitions < last.partitions && point.time <= last.time + LONGEST_HANDOVER;
        if !points.last().is_some_and(lacks_some) {
            points.push(point);
        }
    }
    points
}
